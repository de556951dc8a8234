"""The dataset of a training command: reading it, splitting it by the run's history, and detecting changes."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from mltgan.common.errors import UserError
from mltgan.common.files import read_json
from mltgan.common.formatting import format_truncated_list
from mltgan.config.fields import Phase
from mltgan.config.overrides import ACCEPT_CHANGES_KEY
from mltgan.config.schema import RunConfig
from mltgan.config.vl_schema import VisionLanguageConfig
from mltgan.data.dataset import Dataset, compute_record_checksum, load_configured_dataset
from mltgan.data.split_history import UNKNOWN_HISTORY, SplitHistory
from mltgan.runs.request import TrainingRequest
from mltgan.runs.split_history import load_run_history, load_split_history
from mltgan.runtime import distributed


def read_training_dataset(config: RunConfig, phase: Phase) -> Dataset:
    """Read the annotations of the run's dataset. Every rank must call this."""
    task = config.vl.task if isinstance(config, VisionLanguageConfig) else None
    dataset = distributed.run_main_process_first(lambda: load_configured_dataset(config.dataset, task, config.data))
    if phase != "train" and dataset.is_uncaptioned:
        message = (
            f"No captions found in {dataset.path}. Put each image's captions in a .txt file of the same name, or list "
            "them in a metadata.csv with the columns file_name and text."
        )
        if phase == "pretrain":
            command = shlex.join(["mltgan", "train", "--dataset", config.dataset, "--preset", config.preset])
            message += f" Or train an unconditional model, which needs no encoder:\n  {command}"
        raise UserError(message)
    return dataset


def split_training_dataset(
    request: TrainingRequest, config: RunConfig, raw_dataset: Dataset, ancestor_paths: Sequence[Path | None]
) -> tuple[Dataset, SplitHistory]:
    """Return the validated dataset with its final splits, and the history after training on it."""
    dataset = raw_dataset.assign_splits(config.data).validate_images(config.data.convert_to_srgb)
    history = load_run_history(request.run, dataset)
    for path in ancestor_paths:
        history = history.merge(load_split_history(path, dataset) if path else UNKNOWN_HISTORY)
    dataset = dataset.resolve_splits(history).check_split_sizes(config.data, has_ancestor=bool(ancestor_paths))
    return dataset, history.merge(dataset.get_split_history())


def validate_unchanged_data(request: TrainingRequest, dataset: Dataset) -> None:
    """Raise `UserError` if the training or validation records differ from those that the run has trained on."""
    run = request.run
    has_started = any(run.has_started(phase) for phase in get_args(Phase))
    if request.accepts_data_changes or not has_started or not run.fingerprints_path.exists():
        return
    stored = read_json(run.fingerprints_path)
    current = dataset.get_record_checksums()
    # A renamed record keeps its checksum, and an excluded copy is still in the dataset.
    stored_checksums = set(stored.values())
    current_checksums = {*current.values(), *map(compute_record_checksum, dataset.excluded_records)}
    new_names = [name for name, checksum in current.items() if checksum not in stored_checksums]
    names_by_change = {
        "edited": [name for name in new_names if name in stored],
        "added": [name for name in new_names if name not in stored],
        "removed": [name for name in stored if name not in current and stored[name] not in current_checksums],
    }
    changes = [f"{change}: {format_truncated_list(names)}" for change, names in names_by_change.items() if names]
    if changes:
        raise UserError(
            f"The images or captions in {dataset.path} differ from those that {run} has trained on "
            f"({'; '.join(changes)}). Start a new run with --run-dir, or continue on the new data with "
            f"--set {ACCEPT_CHANGES_KEY}=true."
        )
