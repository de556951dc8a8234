"""The metrics' titles, and scores as text. `--help` imports this module, so it must not import pydantic or torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from mltgan.common.provenance import Provenance


class MetricTitle(NamedTuple):
    """How a metric is displayed. A table ranks its rows only by a metric whose `is_lower_better` is not None."""

    text: str
    decimals: int
    is_lower_better: bool | None = None


# By metric name, in display order. runs/built_in_metrics.py defines how each one is computed.
METRIC_TITLES = {
    "fid": MetricTitle("FID", 2, is_lower_better=True),
    "is": MetricTitle("IS", 2, is_lower_better=False),
    "kid": MetricTitle("KID", 4, is_lower_better=True),
    "precision": MetricTitle("Precision", 3, is_lower_better=False),
    "recall": MetricTitle("Recall", 3, is_lower_better=False),
    "fd_dinov2": MetricTitle("FD-DINOv2", 1, is_lower_better=True),
    "r_precision": MetricTitle("R-precision %", 1, is_lower_better=False),
    "text_match": MetricTitle("Text match %", 1, is_lower_better=False),
    "clip_score": MetricTitle("CLIP score", 3, is_lower_better=False),
}
TITLE_COLUMN_WIDTH = 14
MAX_VALUE_LENGTH = 15  # Checksums and option values are truncated to this.


def get_metric_title(name: str) -> MetricTitle:
    """Return how `name` is displayed. Stored scores may have a metric of a plugin that is not loaded."""
    return METRIC_TITLES.get(name, MetricTitle(name, 3))


def format_score(values: Mapping[str, float], name: str) -> str:
    """Return metric `name` with its deviation, real images' score and chance level, where `values` has them."""
    decimals = get_metric_title(name).decimals
    text = f"{values[name]:.{decimals}f}"
    # A deviation that rounds to zero, such as that of identical KID subsets, would claim an exact score.
    if round(values.get(f"{name}_deviation", 0), decimals):
        text += f" +/- {values[f'{name}_deviation']:.{decimals}f}"
    levels = [level for level in ("real", "chance") if f"{name}_{level}" in values]
    references = [f"{level}: {values[f'{name}_{level}']:.{decimals}f}" for level in levels]
    return f"{text} ({', '.join(references)})" if references else text


def format_provenance(provenance: Provenance) -> str:
    """Return one line with the protocol, the network, the samples and the real set."""
    clauses = []
    if provenance.protocol is not None:
        clauses.append(f"protocol {provenance.protocol}")
    checksum = (provenance.weights_sha256 or "unknown weights")[:MAX_VALUE_LENGTH]
    clauses.append(f"{provenance.network} {checksum}, {_describe_training_role(provenance)}")

    samples = provenance.samples
    seed_text = "" if samples.seed is None else f", seed {samples.seed}"
    clauses.append(f"{samples.count:,} samples{seed_text}")
    for option, value in (samples.sampling_options or {}).items():
        clauses.append(f"{option.replace('_', ' ')} {str(value)[:MAX_VALUE_LENGTH]}")

    real = provenance.real
    if real is not None:
        count_text = f"{real.count:,} " if real.count else ""
        clauses.append(f"{count_text}real from {real.label}, crop: {real.crop}")
    return "; ".join(clauses)


def _describe_training_role(provenance: Provenance) -> str:
    if provenance.was_used_in_training is None:
        return "role in training unknown"
    if provenance.was_used_in_training:
        return "used in training"
    if provenance.related_networks is None:
        return "not itself used in training"
    if provenance.related_networks:
        return f"related to {', '.join(provenance.related_networks)}, which training used"
    return "independent"


def format_scores(scores: dict[str, Any]) -> str:
    """Format the result of `mltgan.score`, with two lines per metric: its value and its provenance."""
    from mltgan.common.provenance import Scores  # It imports pydantic.

    parsed_scores = Scores.from_json(scores)
    lines = []
    for name, provenance in parsed_scores.provenance.items():
        lines.append(f"{get_metric_title(name).text:<{TITLE_COLUMN_WIDTH}} {format_score(parsed_scores.values, name)}")
        lines.append(f"{'':<{TITLE_COLUMN_WIDTH}} {format_provenance(provenance)}")
    return "\n".join(lines)
