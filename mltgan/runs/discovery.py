"""Finds the run or model that a command means when its options do not name one."""

import logging
from pathlib import Path

from mltgan.common.errors import UserError
from mltgan.common.files import PathLike
from mltgan.config.gan_schema import GanConfig
from mltgan.config.presets import load_gan_preset
from mltgan.config.schema import DataConfig, RunConfig
from mltgan.config.vl_schema import VisionLanguageConfig
from mltgan.data.dataset import get_canonical_dataset_name
from mltgan.data.hub_datasets import get_hub_dataset_title, is_hub_dataset
from mltgan.serialization.model_paths import BUNDLED_MODEL_NAME, BUNDLED_MODEL_PATH, resolve_model_path
from mltgan.training.run_directory import OUTPUT_DIRECTORY, RunDirectory

logger = logging.getLogger(__name__)


def get_default_run(dataset_name: str, *suffixes: str) -> RunDirectory:
    """Return output/DATASET, with each of `suffixes` appended after a hyphen."""
    path = Path(dataset_name)
    if is_hub_dataset(dataset_name):
        title = get_hub_dataset_title(dataset_name)
    elif path.is_file():
        # A zip file is a whole dataset. An annotation file or a shard belongs to its directory's.
        title = path.stem if path.suffix.lower() == ".zip" else path.parent.name
    else:
        title = path.name
    return RunDirectory(OUTPUT_DIRECTORY / "-".join([title, *suffixes]))


def find_newest_run(config_class: type[RunConfig] = GanConfig, dataset_name: str | None = None) -> RunDirectory | None:
    """Return the most recently trained run under ./output with a `config_class`, other than the demo's."""
    runs = [RunDirectory(path.parent) for path in OUTPUT_DIRECTORY.glob("*/config.yaml") if path.parent.name != "demo"]
    runs.sort(key=lambda run: run.config_path.stat().st_mtime_ns, reverse=True)
    for run in runs:
        config = run.load_config()
        if isinstance(config, config_class) and config.preset != "demo" and dataset_name in (None, config.dataset):
            logger.info(f"Using the newest run, {run}.")
            return run
    return None


def find_run(run_dir: PathLike | None, dataset: PathLike | None) -> RunDirectory:
    """Return the GAN run at `run_dir`, or else `dataset`'s default run, or else the newest."""
    if run_dir:
        return RunDirectory(run_dir)
    if dataset:
        return get_default_run(get_canonical_dataset_name(dataset))
    run = find_newest_run()
    if run is None:
        has_demo = get_default_run("demo").path.exists()
        hint = "For the demo's, pass --run-dir output/demo." if has_demo else "Or try `mltgan demo`."
        raise UserError(f"No run found under ./{OUTPUT_DIRECTORY}. Pass --run-dir, or train one. {hint}")
    return run


def find_vl_run(run_dir: PathLike | None, dataset: str | None = None) -> RunDirectory:
    """Return the ALBEF or MCB run at `run_dir`, or else the newest on `dataset`, or else the newest."""
    if run_dir:
        return RunDirectory(run_dir)
    run = find_newest_run(VisionLanguageConfig, dataset) or find_newest_run(VisionLanguageConfig)
    if run is None:
        raise UserError(f"No run of `mltgan vl train` found under ./{OUTPUT_DIRECTORY}. Pass --run-dir, or train one.")
    return run


def find_model(run_dir: PathLike | None, model: PathLike | None) -> Path:
    """Return the model file of `run_dir` or `model`, or else of the newest run, or else the bundled one.

    Either argument may name a snapshot, as RUN@STEP or RUN@best.
    """
    if run_dir and model:
        raise UserError("Pass --run-dir or --model, not both.")
    if run_dir:
        return resolve_model_path(Path(run_dir))
    if not model:
        newest_run = find_newest_run()
        if newest_run and not newest_run.model_path.exists():
            raise UserError(
                f"{newest_run} has no model yet. Train one with `mltgan train --run-dir {newest_run}`, "
                f"or pass --model {BUNDLED_MODEL_NAME} for the bird model."
            )
        model = newest_run.path if newest_run else BUNDLED_MODEL_NAME
    path = resolve_model_path(model)
    if path == BUNDLED_MODEL_PATH:
        logger.info("Using the bundled bird model, which is for research only. For another, pass --run-dir or --model.")
    return path


def get_data_config(run: RunDirectory | None) -> DataConfig:
    """Return the run's `data` section, or the default one if there is no run."""
    if run and run.exists():
        return run.load_config().data
    return load_gan_preset().data
