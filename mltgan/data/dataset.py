"""Loading a dataset by name, assigning its splits and validating its images."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from mltgan.common.errors import UserError
from mltgan.common.files import PathLike, hash_values
from mltgan.common.formatting import format_count
from mltgan.common.paths import expand_path
from mltgan.config.schema import DataConfig
from mltgan.config.task_specs import TASK_SPECS, VlTask
from mltgan.data import coco_detection, splits, synthetic_birds
from mltgan.data.builder import UNANNOTATED_CAUSE, UNCAPTIONED_CAUSE, DatasetBuilder
from mltgan.data.content_splits import HELD_OUT_SPLITS, resolve_splits
from mltgan.data.file_index import FileIndex
from mltgan.data.formats import read_captions
from mltgan.data.hub_datasets import download_hub_dataset, is_hub_dataset
from mltgan.data.image_validation import ImageInspection, inspect_images
from mltgan.data.images import get_square_crop_box
from mltgan.data.problems import group_problems
from mltgan.data.records import Example, Problem, Record, Split
from mltgan.data.split_history import SPLITS, SplitHistory, build_split_history
from mltgan.data.vl_examples import (
    collect_examples,
    describe_excluded_pairs,
    describe_out_of_bounds_box,
    list_image_splits,
)
from mltgan.data.vl_formats import read_annotations

logger = logging.getLogger(__name__)

DATASETS_DIRECTORY = Path("datasets")
STANDARD_DATASET_NAMES = ("cub", "coco")
INCOMPLETE_MARKER = ".fetching"  # Exists in a dataset's directory while `mltgan data fetch` extracts into it.
MIN_TRAIN_IMAGES = 2
MAX_LISTED_PROBLEMS = 20
MAX_LISTED_NOTES = 3
KEEP_UNCAPTIONED_HINT = "To train on the images without a caption too, pass --set data.keep_uncaptioned=true."


@dataclass(frozen=True)
class Dataset:
    """An immutable list of records, with the problems found while reading and validating them.

    Attributes:
        path: The dataset's directory, or the annotation file that the user named.
        format_name: The name of the `DatasetFormat` that read it.
        records: One record per image, sorted by image name.
        problems: Errors, broken records and notes.
        image_sizes: (width, height) by image name. Empty until `validate_images`.
        task: The vision-language task that it was read for, or None for text-to-image training.
        source_records: The records with the dataset's own splits. Empty until `assign_splits`.
        fingerprints: The perceptual fingerprint by image name. Empty until `validate_images`.
        excluded_records: The held-out records that `resolve_splits` removed.
        seen_counts: For each held-out split, the images that `resolve_splits` took from it because of the history.
    """

    path: Path
    format_name: str
    records: list[Record]
    problems: list[Problem]
    image_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    task: VlTask | None = None
    source_records: list[Record] = field(default_factory=list)
    fingerprints: dict[str, bytes] = field(default_factory=dict)
    excluded_records: list[Record] = field(default_factory=list)
    seen_counts: dict[Split, int] = field(default_factory=dict)

    @property
    def is_coco(self) -> bool:
        """Whether the presets' COCO values apply."""
        return coco_detection.is_coco(self.records)

    @property
    def is_uncaptioned(self) -> bool:
        """Whether the dataset has images, and none has a caption."""
        return bool(self.records) and not any(record.captions for record in self.records)

    def get_split(self, split: Split) -> list[Record]:
        """Return the records of `split`."""
        return [record for record in self.records if record.split == split]

    def get_examples(self, split: Split) -> list[Example]:
        """Return the vision-language examples of `split`. Call `validate_images` first."""
        return collect_examples(self.records, self.image_sizes, split)

    def assign_splits(self, data_config: DataConfig) -> Self:
        """Return a copy in which every record has a split, by its name. `resolve_splits` corrects it by content."""
        return replace(self, records=splits.assign_splits(self.records, data_config), source_records=self.records)

    def validate_images(self, convert_to_srgb: bool = False) -> Self:
        """Return a copy with only the records whose images decode, with their digests, sizes and fingerprints.

        Each other record adds a problem. With `convert_to_srgb`, decoding a record applies its color profile.
        """
        inspections = inspect_images([record.image for record in self.records], self.path)
        problems = list(self.problems)
        image_sizes = {}
        fingerprints = {}
        records = []
        for record, inspection in zip(self.records, inspections, strict=True):
            problem = _find_image_problem(record, inspection)
            if problem:
                problems.append(problem)
                continue
            image = replace(record.image, digest=inspection.digest, convert_to_srgb=convert_to_srgb)
            records.append(replace(record, image=image))
            image_sizes[image.name] = (inspection.width, inspection.height)
            fingerprints[image.name] = bytes.fromhex(inspection.fingerprint_hex)
        return replace(self, records=records, problems=problems, image_sizes=image_sizes, fingerprints=fingerprints)

    def resolve_splits(self, history: SplitHistory) -> Self:
        """Return a copy whose splits hold by content, for a model with `history`. Call `validate_images` first."""
        resolution = resolve_splits(self.records, self.source_records, self.fingerprints, history)
        return replace(
            self,
            records=resolution.records,
            problems=self.problems + resolution.notes,
            excluded_records=resolution.excluded_records,
            seen_counts=resolution.seen_counts,
        )

    def prepare_for_training(self, data_config: DataConfig) -> Self:
        """Split and validate the dataset as a new run without a base model does."""
        dataset = self.assign_splits(data_config).validate_images(data_config.convert_to_srgb)
        return dataset.resolve_splits(SplitHistory()).check_split_sizes(data_config)

    def check_split_sizes(self, data_config: DataConfig, has_ancestor: bool = False) -> Self:
        """Return a copy with a problem added if a split has too few images."""
        if self.get_blocking_problems(data_config):
            return self
        problems = list(self.problems)
        pairs_message = describe_excluded_pairs(self.records, self.image_sizes)
        if pairs_message:
            problems.append(Problem("note", str(self.path), pairs_message))

        total = format_count(len(self.records), "image")
        train_count = len(self.get_split("train"))
        if self.source_records and all(record.split in HELD_OUT_SPLITS for record in self.source_records):
            message = "has only validation or test images; add the training split"
            problems.append(Problem("error", str(self.path), message))
        elif train_count < MIN_TRAIN_IMAGES:
            message = (
                f"too small to split: the training split has {train_count} of {total} and needs {MIN_TRAIN_IMAGES}; "
                "add images"
            )
            if has_ancestor:
                message += " that the base model or encoder did not hold out, since those that it did stay held out"
            problems.append(Problem("error", str(self.path), message))
        elif not self.get_split("test"):
            message = f"too small to split: none of {total} is held out for testing, so it has no test scores"
            if self.seen_counts.get("test"):
                message = "has no test scores, because the model or an ancestor has seen all of its test images"
            problems.append(Problem("note", str(self.path), message))
        return replace(self, problems=problems)

    def get_blocking_problems(self, data_config: DataConfig) -> list[Problem]:
        """Return the problems that stop training under `data_config.skip_broken`."""
        blocking_severities = ("error",) if data_config.skip_broken else ("error", "broken")
        return [problem for problem in self.problems if problem.severity in blocking_severities]

    def raise_on_errors(self, data_config: DataConfig, can_skip: bool = True, *, logs_notes: bool = True) -> None:
        """Raise `UserError` if any problem stops training, and log the others.

        Args:
            data_config: Decides whether broken records are skipped.
            can_skip: Whether the calling command accepts --set, which selects the hint in the error message.
            logs_notes: False if the command has already logged this dataset's problems.
        """
        check_command = f"`mltgan data check --task {self.task}`" if self.task else "`mltgan data check`"
        blocking_problems = self.get_blocking_problems(data_config)
        if blocking_problems:
            raise UserError(self._format_problems(blocking_problems, check_command, can_skip))
        if not logs_notes:
            return
        skipped_count = sum(problem.severity == "broken" for problem in self.problems)
        if skipped_count:
            skipped = format_count(skipped_count, "broken or uncaptioned record")
            logger.warning(f"Skipping {skipped} (data.skip_broken=true). {check_command} lists them.")
        notes = [problem for problem in self.problems if problem.severity == "note"]
        note_groups = group_problems(notes)
        for note_group in note_groups[-MAX_LISTED_NOTES:]:
            logger.info(f"Note: {note_group}")
        if can_skip and not self.task and any(note.cause == UNANNOTATED_CAUSE for note in notes):
            logger.info(KEEP_UNCAPTIONED_HINT)
        if len(note_groups) > MAX_LISTED_NOTES:
            logger.info(f"{check_command} lists all {len(notes):,} notes.")

    def _format_problems(self, problems: list[Problem], check_command: str, can_skip: bool) -> str:
        lines = [f"{self.path} has {format_count(len(problems), 'problem')}:"]
        lines += [f"  {problem}" for problem in problems[:MAX_LISTED_PROBLEMS]]
        if len(problems) > MAX_LISTED_PROBLEMS:
            lines.append(f"  ... {check_command} lists them all.")
        if all(problem.severity == "broken" for problem in problems):
            hint = "--set data.skip_broken=true" if can_skip else "`skip_broken: true` in the run's config.yaml"
            lines.append(f"Fix these, or skip them with {hint}.")
        if can_skip and not self.task and any(problem.cause == UNCAPTIONED_CAUSE for problem in problems):
            lines.append(KEEP_UNCAPTIONED_HINT)
        return "\n".join(lines)

    def get_split_history(self) -> SplitHistory:
        """Return what training on this dataset adds to a model's history."""
        records_by_split: dict[Split | None, list[Record]] = {split: [] for split in (*SPLITS, None)}
        for record, split in zip(self.records, list_image_splits(self.records), strict=True):
            records_by_split[split].append(record)
        # An excluded copy is recorded, so that it is excluded again instead of joining the training split.
        published_names = {record.image.name for record in self.source_records if record.split in HELD_OUT_SPLITS}
        for record in self.excluded_records:
            if record.image.name not in published_names:
                records_by_split[record.split].append(record)
        return build_split_history(records_by_split, self.fingerprints)

    def get_record_checksums(self) -> dict[str, str]:
        """Return, by image name, a hash of each training and validation record. Call `validate_images` first."""
        return {record.image.name: compute_record_checksum(record) for record in self.records if record.split != "test"}


def compute_record_checksum(record: Record) -> str:
    """Return a hash of a validated record's bytes, annotations and split. It does not depend on the image's name."""
    # Frozen: the hash is stored in each run's dataset.json, and a run does not resume if it changes.
    image = record.image
    annotations = [
        (example.answers, example.choices, example.targets, example.candidates) for example in record.examples
    ]
    return hash_values(image.digest, image.box, record.captions, record.split, record.label, *annotations)[:16]


def _find_image_problem(record: Record, inspection: ImageInspection) -> Problem | None:
    """Return why the record's image is unusable, or None if it is valid."""
    name = record.image.name
    if inspection.error:
        return Problem("broken", name, f"cannot be read: {inspection.error}", cause="unreadable image")
    image_size = (inspection.width, inspection.height)
    if record.image.box:
        left, top, right, bottom = get_square_crop_box(record.image.box, image_size)
        if left >= right or top >= bottom:
            return Problem("broken", name, "cannot be read: its bounding box is empty or outside the image")
    message = describe_out_of_bounds_box(record, image_size)
    return Problem("broken", name, message, cause="box out of bounds") if message else None


def get_canonical_dataset_name(dataset: PathLike) -> str:
    """Return `demo`, a hub id or an absolute path: a name that does not depend on the working directory."""
    if dataset == "demo":
        return "demo"
    if is_hub_dataset(dataset):
        return str(dataset).rstrip("/")
    path = expand_path(dataset)
    if dataset in STANDARD_DATASET_NAMES and ((DATASETS_DIRECTORY / path).exists() or not path.exists()):
        path = DATASETS_DIRECTORY / path
    if path.name in ("", ".."):
        return str(path.resolve())
    # The last component is not resolved, so a symbolic link keeps its own name.
    return str(path.parent.resolve() / path.name)


def load_dataset(
    name: str, task: VlTask | None = None, *, read_all_annotations: bool = True, keep_uncaptioned: bool = False
) -> Dataset:
    """Read a dataset's annotations and image names, without opening the images.

    Args:
        name: The result of `get_canonical_dataset_name`.
        task: The vision-language task whose annotations are read. None reads captions.
        read_all_annotations: The value of `data.read_all_annotations`.
        keep_uncaptioned: Whether the images without a caption in a partly captioned dataset become records.
    """
    path = _locate_dataset(name)
    _validate_dataset_path(path)
    root, selected_file = (path.parent, path.name) if path.is_file() else (path, None)
    index = FileIndex(root, selected_file, read_all_annotations=read_all_annotations)
    builder = DatasetBuilder(index)
    if task is None or TASK_SPECS[task].uses_captions:
        format_name = read_captions(builder)
    else:
        format_name = read_annotations(builder, TASK_SPECS[task])
    records = builder.build_records(keep_uncaptioned=keep_uncaptioned)
    if task and {record.split for record in records} == {"validation", "test"}:
        logger.info(f"{path} has no training split, so its validation split is used for training.")
        records = [replace(record, split="train") if record.split == "validation" else record for record in records]
    return Dataset(path, format_name, records, builder.problems, task=task)


def load_configured_dataset(name: str, task: VlTask | None, data_config: DataConfig) -> Dataset:
    """Read a dataset as a run with `data_config` does."""
    keep_uncaptioned = data_config.keep_uncaptioned and task is None
    return load_dataset(
        name, task, read_all_annotations=data_config.read_all_annotations, keep_uncaptioned=keep_uncaptioned
    )


def _locate_dataset(name: str) -> Path:
    if is_hub_dataset(name):
        return download_hub_dataset(name)
    return synthetic_birds.get_or_generate_demo_dataset() if name == "demo" else Path(name)


def _validate_dataset_path(path: Path) -> None:
    if not path.exists():
        if path.name in STANDARD_DATASET_NAMES and path.parent.name == DATASETS_DIRECTORY.name:
            hint = f"Run `mltgan data fetch {path.name}`, or pass a directory of images to --dataset."
        else:
            hint = "Pass a directory of images to --dataset. If a run's dataset has moved, pass both it and --run-dir."
        raise UserError(f"Dataset not found: {path}. {hint}")
    if (path / INCOMPLETE_MARKER).exists():
        raise UserError(
            f"{path} is only partly fetched. Run `mltgan data fetch {path.name}` to finish. "
            f"If you extracted the remaining archives yourself, delete {path / INCOMPLETE_MARKER}."
        )
