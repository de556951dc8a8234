"""Plots scores against the amount of training, with one panel per metric."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from mltgan.common.metric_format import METRIC_TITLES
from mltgan.common.paths import OUTPUT_MARKER

X_LABELS = {"minutes": "Minutes of training", "images": "Training images seen"}

type Curve = Sequence[Mapping[str, float]]  # Each point has a key of `X_LABELS`, and a score per metric.


def plot_curves(curves: Mapping[str, Curve], x_key: str, metric_names: Sequence[str], path: Path) -> None:
    """Write a PNG file to `path`, in which each panel has a labelled line per entry of `curves`."""
    figure = Figure((8, 3), layout="constrained")
    all_axes = figure.subplots(1, len(metric_names))
    for axes, name in zip(all_axes, metric_names, strict=True):
        for label, points in curves.items():
            axes.plot([point[x_key] for point in points], [point[name] for point in points], "o-", label=label)
        direction = "lower" if METRIC_TITLES[name].is_lower_better else "higher"
        axes.set(xlabel=X_LABELS[x_key], title=f"{METRIC_TITLES[name].text}, {direction} is better", xlim=0)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[-1].legend()
    figure.savefig(path, dpi=110, metadata={"Software": OUTPUT_MARKER})
