"""Counts and lists in messages."""

from collections.abc import Sequence


def format_count(count: int, noun: str) -> str:
    """Return the count with its noun, such as `1 image` or `2,000 images`."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_truncated_list(items: Sequence[str], max_items: int = 5) -> str:
    """Join the first `max_items` items with commas, and count the others."""
    text = ", ".join(items[:max_items])
    if len(items) > max_items:
        text += f" and {len(items) - max_items:,} more"
    return text
