#!/usr/bin/env python3
"""Plot quality against minutes of training, for `small` and for the paper's losses on the same generator.

Training pauses at intervals to be scored on the validation split, which does not count as training time.
Repeating the command resumes it. The plot has every recipe that has been trained into --out.
"""

import argparse
import sys
from pathlib import Path

from helpers.curve_plot import plot_curves

import mltgan
from mltgan.common.files import read_json, write_json
from mltgan.common.paths import find_writable_path
from mltgan.config.keys import to_flat_config
from mltgan.config.presets import load_gan_preset
from mltgan.training.logger import read_log
from mltgan.training.run_directory import RunDirectory

LOSS_KEYS = (
    "discriminator.type",
    "train.damsm_weight",
    "train.image_conditioning_fraction",
    "train.learning_rate",
    "train.betas",
    "train.generator_lr_multiplier",
    "train.orthogonalize_gradients",
    "train.patch_frechet_weight",
    "train.reconstruction_weight",
)
RECIPES = {"small": {}, "paper-losses": {key: to_flat_config(load_gan_preset("paper"))[key] for key in LOSS_KEYS}}
METRIC_NAMES = ["fd_dinov2", "text_match"]
CURVE_FILE_NAME = "curve.json"


def train_and_score(recipe: str, args: argparse.Namespace) -> None:
    """Train `recipe` until its curve has `args.points` points."""
    run = RunDirectory(args.out / recipe)
    curve_path = run.path / CURVE_FILE_NAME
    points = read_json(curve_path) if curve_path.exists() else []
    while len(points) < args.points:
        overrides = RECIPES[recipe] | {"compile": False}
        mltgan.train(encoder=args.encoder, run_dir=run.path, minutes=args.minutes / args.points, set=overrides)
        scores = mltgan.score(model=run.path, split="validation", count=args.count, metrics=METRIC_NAMES)
        last_entry = read_log(run)[-1]
        point = {"minutes": last_entry["seconds"] / 60, "images": last_entry["images"]}
        points.append(point | {name: scores[name] for name in METRIC_NAMES})
        write_json(curve_path, points)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("encoder", type=Path, help="a pretrained run, which also sets the dataset and the preset")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="recipes to train")
    parser.add_argument("--minutes", type=float, default=10, help="training time per recipe")
    parser.add_argument("--points", type=int, default=4, help="scored points per curve")
    parser.add_argument("--count", type=int, default=500, help="samples per point")
    parser.add_argument("--out", type=Path, default=Path("output/curves"), help="directory of the runs and quality.png")
    args = parser.parse_args(argv)
    try:
        for recipe in args.recipes:
            train_and_score(recipe, args)
    except mltgan.UserError as error:
        sys.exit(f"Error: {error}")
    curve_paths = {recipe: args.out / recipe / CURVE_FILE_NAME for recipe in RECIPES}
    plot_path = find_writable_path(args.out / "quality.png")
    curves = {recipe: read_json(path) for recipe, path in curve_paths.items() if path.exists()}
    plot_curves(curves, "minutes", METRIC_NAMES, plot_path)
    print(plot_path)


if __name__ == "__main__":
    main()
