"""The split history of a model file or a run, recovered from the run directory if the file has no fingerprints."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mltgan.common.errors import UserError
from mltgan.common.files import read_json
from mltgan.config.schema import DataConfig
from mltgan.config.vl_schema import VisionLanguageConfig
from mltgan.data.dataset import Dataset, compute_record_checksum, load_configured_dataset
from mltgan.data.records import Record, Split
from mltgan.data.split_history import SplitHistory, stack_file_keys
from mltgan.data.splits import assign_splits
from mltgan.serialization.model_paths import find_owning_run
from mltgan.serialization.safetensors_io import read_metadata, read_split_history
from mltgan.training.run_directory import RunDirectory


def load_split_history(path: Path, dataset: Dataset) -> SplitHistory:
    """Return the history of the model or encoder file at `path`. `dataset` is validated, and may have its images."""
    history = read_split_history(path)
    run = find_owning_run(path)
    if not history.is_empty or run is None or not run.fingerprints_path.exists():
        return history
    if run.model_path.exists() and not (latest_history := read_split_history(run.model_path)).is_empty:
        return latest_history
    history = _recover_history(run, dataset)
    metadata = read_metadata(path)
    has_ancestor = metadata["training"].get("origin_sha256") or metadata.get("import_state")
    return replace(history, is_complete=history.is_complete and not (has_ancestor or run.base_model_path.exists()))


def load_run_history(run: RunDirectory, dataset: Dataset) -> SplitHistory:
    """Return the history of everything that `run` has trained so far."""
    for path in (run.model_path, run.encoder_path):  # A model's history includes its encoder's.
        if path.exists():
            return load_split_history(path, dataset)
    if run.fingerprints_path.exists() and (run.has_started("pretrain") or run.has_started("vl")):
        return _recover_history(run, dataset)  # The process ended between its first checkpoint and its first file.
    return SplitHistory()


def count_seen_images(model_path: Path, dataset: Dataset, split: Split) -> int:
    """Return how many images in the held-out `split` of a validated dataset the model was trained or selected on."""
    history = load_split_history(model_path, dataset)
    return int(history.find_seen(stack_file_keys(dataset.get_split(split), dataset.fingerprints), split).sum())


def _recover_history(run: RunDirectory, dataset: Dataset) -> SplitHistory:
    """Identify the records of the run's dataset.json in `dataset` and, if some are missing, in the run's dataset."""
    config = run.load_config()
    checksum_by_name = read_json(run.fingerprints_path)
    task = config.vl.task if isinstance(config, VisionLanguageConfig) else None
    is_run_dataset = dataset.path == Path(config.dataset)
    history = _match_checksums(dataset, config.data, checksum_by_name, is_run_dataset)
    if history.is_complete or (is_run_dataset and dataset.task == task):
        return history
    with suppress(UserError):  # The run's dataset may have been moved or deleted.
        run_dataset = load_configured_dataset(config.dataset, task, config.data).assign_splits(config.data)
        run_history = _match_checksums(run_dataset.validate_images(), config.data, checksum_by_name, True)
        return replace(history.merge(run_history), is_complete=run_history.is_complete)
    return history


def _match_checksums(
    dataset: Dataset, data_config: DataConfig, checksum_by_name: dict[str, str], is_run_dataset: bool
) -> SplitHistory:
    """Return the history that a run with `data_config` and these record checksums would have stored.

    A checksum covers the bytes, the annotations and the split, so it identifies a renamed record. In the run's own
    dataset, the name identifies an edited one.
    """
    split_by_name = {record.image.name: record.split for record in assign_splits(dataset.source_records, data_config)}
    has_all_names = checksum_by_name.keys() <= split_by_name.keys()
    stored_checksums = set(checksum_by_name.values())
    missing_checksums = set(stored_checksums)
    known_records: list[Record] = []
    other_held_out_records: list[Record] = []
    for dataset_record in dataset.records:
        name = dataset_record.image.name
        record = replace(dataset_record, split=split_by_name[name])
        candidates = [replace(record, split="train"), replace(record, split="validation")]
        candidate_by_checksum = {compute_record_checksum(candidate): candidate for candidate in candidates}
        matches = candidate_by_checksum.keys() & {checksum_by_name.get(name)}
        if not matches and not has_all_names:
            matches = candidate_by_checksum.keys() & stored_checksums
        if matches:
            known_records += [candidate_by_checksum[checksum] for checksum in matches]
            missing_checksums -= matches
        elif is_run_dataset and name in checksum_by_name:
            known_records.append(candidates[0] if record.split == "test" else record)
            missing_checksums.discard(checksum_by_name[name])
        elif record.split != "train":
            other_held_out_records.append(record)
    if has_all_names and known_records:  # The names are unchanged, so they give the run's own test split.
        known_records += other_held_out_records
    history = replace(dataset, records=known_records).get_split_history()
    return replace(history, is_complete=not missing_checksums)
