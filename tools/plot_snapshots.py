#!/usr/bin/env python3
"""Plot FID and FD-DINOv2 on the validation split against the training images seen.

Each run's snapshots and final model are scored. Pass several runs if each was fine-tuned from the one before it: their
image counts then add up. Features are cached, so repeating the command costs only the generation of the samples.
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from helpers.curve_plot import Curve, plot_curves

import mltgan
from mltgan.common.paths import find_writable_path
from mltgan.training.logger import read_log
from mltgan.training.run_directory import RunDirectory

METRIC_NAMES = ["fid", "fd_dinov2"]


def score_snapshots(run: RunDirectory, image_offset: float, sample_count: int) -> Curve:
    """Return a point for each snapshot of `run`, and one for its final model."""
    if not run.exists():
        raise mltgan.UserError(f"{run} is not a run: it has no config.yaml. Check the path.")
    entries = [entry for entry in read_log(run) if entry["phase"] == "train"]
    if not entries:
        raise mltgan.UserError(f"{run} has no trained GAN. Pass the directory of a run of mltgan train.")
    final_step = entries[-1]["step"]
    # The log maps steps to images, also if a resumed run changed its batch size.
    logged_steps, logged_images = ([0, *(entry[key] for entry in entries)] for key in ("step", "images"))
    steps = [step for step in sorted(run.list_snapshot_paths()) if step < final_step]
    points = []
    for step, model in [*((step, f"{run.path}@{step}") for step in steps), (final_step, str(run.path))]:
        scores = mltgan.score(model=model, split="validation", count=sample_count, metrics=METRIC_NAMES)
        image_count = image_offset + float(np.interp(step, logged_steps, logged_images))
        points.append({"images": image_count} | {name: scores[name] for name in METRIC_NAMES})
        print(run.path.name, points[-1])
    return points


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run directories, in the order of their training")
    parser.add_argument("--count", type=int, default=500, help="samples per point")
    parser.add_argument("--out", type=Path, default=Path("snapshots.png"), help="the PNG file to write")
    args = parser.parse_args(argv)
    points: list[Mapping[str, float]] = []
    try:
        for path in args.runs:
            points += score_snapshots(RunDirectory(path), points[-1]["images"] if points else 0, args.count)
    except mltgan.UserError as error:
        sys.exit(f"Error: {error}")
    plot_path = find_writable_path(args.out)
    plot_curves({"validation split": points}, "images", METRIC_NAMES, plot_path)
    print(plot_path)


if __name__ == "__main__":
    main()
