"""Suggestions for an unknown config key, by meaning and by spelling."""

import difflib
import re
from collections.abc import Mapping

from pydantic.fields import FieldInfo

MAX_SUGGESTIONS = 4
MIN_TYPO_SIMILARITY = 0.8


def suggest_keys(unknown_key: str, fields: Mapping[str, FieldInfo], default_section: str | None) -> list[str]:
    """Return the keys of `fields` that `unknown_key` most likely means, preferring those of its own section.

    The first of these with any match wins: the words of a key's name or of the synonyms in its description's
    parentheses (`lr`), a near spelling, and the words of its description.
    """
    section, _, name = unknown_key.lower().rpartition(".")
    query_words = _split_words(name)
    same_term, misspelled, described = [], [], []
    for key, field in fields.items():
        key_name = key.rpartition(".")[2]
        description = field.description or ""
        synonyms = " ".join(re.findall(r"\((.*?)\)", description))
        if query_words and query_words <= _split_words(f"{key_name} {synonyms}"):
            same_term.append(key)
        if difflib.get_close_matches(name, [key_name], cutoff=MIN_TYPO_SIMILARITY):
            misspelled.append(key)
        if query_words and query_words <= _split_words(f"{key} {description}"):
            described.append(key)
    matches = same_term or misspelled or described
    for preferred_section in (section, default_section):
        matches_in_section = [key for key in matches if key.startswith(f"{preferred_section}.")]
        if matches_in_section:
            return matches_in_section[:MAX_SUGGESTIONS]
    return matches[:MAX_SUGGESTIONS]


def _split_words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))
