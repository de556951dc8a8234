"""Resolves a model name to its file: a path, a run or its snapshot, a Hugging Face hub id or the bundled model."""

import re
from collections.abc import Sequence
from pathlib import Path

from mltgan.backbones.pretrained_weights import HUB_PREFIX, WEIGHTS_FILE, download_hub_file
from mltgan.common.errors import UserError
from mltgan.common.files import PathLike
from mltgan.common.paths import validate_utf8_path
from mltgan.training.run_directory import RunDirectory

BUNDLED_MODEL_NAME = "bundled"
BUNDLED_MODEL_PATH = Path(__file__).with_name("birds.safetensors")
BEST_SNAPSHOT_NAME = "best"
# OWNER/NAME or OWNER/NAME@REVISION.
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(@[\w.-]+)?", re.ASCII)


def resolve_model_path(name: PathLike) -> Path:
    """Return the file of a GAN model. A run resolves to its latest model, and RUN@STEP or RUN@best to that snapshot.

    A `str` may also be `bundled`, or hf://OWNER/NAME, whose file is downloaded. No other name reaches the network.
    """
    if isinstance(name, str) and name.startswith(HUB_PREFIX):
        return _download_hub_model(name)
    run, snapshot_name = parse_snapshot_name(name)
    if snapshot_name is not None:
        return _resolve_snapshot_path(run, snapshot_name)
    if name == BUNDLED_MODEL_NAME and not run.path.is_file() and not run.exists():
        return BUNDLED_MODEL_PATH
    if isinstance(name, str) and HUB_ID_PATTERN.fullmatch(name) and not run.path.parent.exists():
        raise UserError(f"Run or model file not found: {name}. For a model on the hub, pass {HUB_PREFIX}{name}.")
    return _resolve_local_path(run, [run.model_path], train_command=f"mltgan train --run-dir {run}")


def parse_snapshot_name(name: PathLike) -> tuple[RunDirectory, str | None]:
    """Split RUN@SNAPSHOT into its parts. A path that exists, or whose RUN does not, is returned whole with None."""
    whole_path = RunDirectory(name)
    run_name, _, snapshot_name = str(whole_path).rpartition("@")
    run = RunDirectory(run_name)
    if not run_name or whole_path.path.exists() or not run.path.is_dir():
        return whole_path, None
    return run, snapshot_name


def get_model_run(model_path: Path) -> RunDirectory:
    """Return the run that holds a model file, as a snapshot or directly. The result may not be an existing run."""
    outer_run = RunDirectory(model_path.parent.parent)
    is_snapshot = model_path in outer_run.list_snapshot_paths().values()
    return outer_run if is_snapshot else RunDirectory(model_path.parent)


def find_owning_run(path: Path) -> RunDirectory | None:
    """Return the run that trained the model or encoder file at `path`, if the file is still in it.

    Another file in a run's directory, such as its base model, was not trained with its config.
    """
    run = get_model_run(path)
    own_paths = (run.model_path, run.best_model_path, run.encoder_path, *run.list_snapshot_paths().values())
    return run if run.exists() and path in own_paths else None


def resolve_vl_model_path(name: PathLike) -> Path:
    """Return the file of an ALBEF or MCB model.

    A run directory resolves to its best model on the validation split, or else to its latest.
    """
    run = RunDirectory(name)
    return _resolve_local_path(run, [run.best_model_path, run.model_path], train_command="mltgan vl train")


def _resolve_local_path(run: RunDirectory, candidate_paths: Sequence[Path], train_command: str) -> Path:
    """Return `run.path` if it is a file, and otherwise the first of `candidate_paths` that exists."""
    validate_utf8_path(run.path)
    if not run.path.exists():
        raise UserError(f"Run or model file not found: {run}")
    if not run.path.is_dir():
        return run.path
    for path in candidate_paths:
        if path.exists():
            return path
    if not run.exists():
        raise UserError(f"{run} is not a run: it has no config.yaml or model.safetensors. Check the path.")
    raise UserError(f"{run} has no model yet. Train one with: {train_command}")


def _resolve_snapshot_path(run: RunDirectory, snapshot_name: str) -> Path:
    validate_utf8_path(run.path)
    path_by_name = {str(step): path for step, path in sorted(run.list_snapshot_paths().items())}
    if run.best_model_path.exists():
        path_by_name[BEST_SNAPSHOT_NAME] = run.best_model_path
    # A step may be copied from a file name, with leading zeros, or from a message, with thousands separators.
    path = path_by_name.get(snapshot_name.lower().replace(",", "").lstrip("0"))
    if path is None:
        available = f"Its snapshots are: {', '.join(path_by_name)}." if path_by_name else "It has no snapshots."
        raise UserError(f"Snapshot not found: {run}@{snapshot_name}. {available} For the latest model, pass {run}.")
    return path


def _download_hub_model(name: str) -> Path:
    hub_id = name.removeprefix(HUB_PREFIX)
    if not HUB_ID_PATTERN.fullmatch(hub_id):
        raise UserError(f"A model on the hub is {HUB_PREFIX}OWNER/NAME or {HUB_PREFIX}OWNER/NAME@REVISION, not {name}.")
    repository, _, revision = hub_id.partition("@")
    return download_hub_file(repository, WEIGHTS_FILE, revision or None, "Check the id, or pass the path of a model.")
