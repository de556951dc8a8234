"""`mltgan data check`: a dataset's statistics, problems and contact sheet, with a recommended training command."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, cast, get_args

import numpy as np
from PIL import Image

from mltgan.common.files import PathLike, hash_values
from mltgan.config.keys import FlatConfig
from mltgan.config.overrides import Overrides, parse_overrides
from mltgan.config.presets import load_preset
from mltgan.config.task_specs import TASK_SPECS, VlTask
from mltgan.data.dataset import Dataset, get_canonical_dataset_name, load_configured_dataset
from mltgan.data.file_index import CONTACT_SHEET_SUFFIX
from mltgan.data.images import center_crop, decode_image
from mltgan.data.problems import group_problems
from mltgan.data.records import Example, Record, Split
from mltgan.data.task_suggestions import find_annotated_tasks, find_tasks_of_captioned_table
from mltgan.data.vl_batches import resize_to_square
from mltgan.data.vocabulary import Vocabulary, tokenize
from mltgan.runs.discovery import get_default_run
from mltgan.runs.resolve_config import resolve_data_config
from mltgan.runtime.device import has_usable_gpu
from mltgan.training.run_directory import OUTPUT_DIRECTORY
from mltgan.visualization.image_encoding import write_marked_png
from mltgan.visualization.image_grid import render_image_grid
from mltgan.visualization.vl_outputs import draw_box

PREVIEW_COUNT = 24
PREVIEW_IMAGE_SIZE = 128
# The `fast` preset generates at this resolution, for which a smaller dataset seldom has enough detail.
FAST_PRESET_RESOLUTION = 256
FAST_PRESET_MIN_IMAGES = 2000
# Steps, since what a minute achieves depends on the machine's load. The encoder overfits a small dataset quickly.
PRETRAIN_STEP_RANGE = (300, 1200)
PRETRAIN_STEPS_PER_IMAGE = 0.25
TRAIN_STEP_RANGE = (1500, 6000)
TRAIN_STEPS_PER_IMAGE = 1
VL_STEPS = 1000


def check_data(
    dataset: PathLike, *, task: str | None = None, preset: PathLike | None = None, set: Overrides = ()
) -> dict[str, Any]:
    """Validate a dataset as training would, and write its contact sheet to ./output.

    Args:
        dataset: `cub`, `coco`, `demo`, or the path of a directory or annotation file.
        task: Read the annotations of this vision-language task instead of captions.
        preset: The preset whose `data` section assigns the splits. The default is the recommended preset.
        set: Config overrides, as a mapping or as `KEY=VALUE` strings.

    Returns:
        The statistics and every problem, as JSON-compatible values. `can_train` is false if a problem stops training.
    """
    dataset_name = get_canonical_dataset_name(dataset)
    overrides = parse_overrides(set, None)
    data_config = resolve_data_config(str(preset or "small"), overrides, task)  # This also validates `task`.
    raw_dataset = load_configured_dataset(dataset_name, cast(VlTask | None, task), data_config)
    # `fast`, the other preset that may be recommended, has the splits of `small`.
    loaded_dataset = raw_dataset.prepare_for_training(data_config)
    can_train = not loaded_dataset.get_blocking_problems(data_config)

    records = loaded_dataset.records
    train_records = loaded_dataset.get_split("train")
    vocabulary = Vocabulary.from_captions(caption for record in train_records for caption in record.captions)
    caption_lengths = [len(tokenize(caption)) for record in records for caption in record.captions]
    recommendation = _recommend_training(loaded_dataset, str(dataset), overrides)
    zoom = overrides.get("data.zoom") or load_preset(str(preset or recommendation["preset"]))["data.zoom"]
    # Frozen: the keys are the public output of `mltgan data check --json`.
    return {
        "dataset": str(loaded_dataset.path),
        "layout": loaded_dataset.format_name,
        "images": len(records),
        "captions": len(caption_lengths),
        "examples": _count_examples(loaded_dataset),
        "classes": len({record.label for record in records} - {None}),
        "splits": {split: len(loaded_dataset.get_split(split)) for split in get_args(Split)},
        "shorter_side": _summarize_shorter_sides(loaded_dataset),
        "caption_words": _summarize_values(caption_lengths),
        "vocabulary": len(vocabulary.words),
        "test_words_known": _compute_vocabulary_coverage(vocabulary, loaded_dataset.get_split("test")),
        "contact_sheet": _write_contact_sheet(loaded_dataset, dataset_name, float(zoom)),
        "problems": [asdict(problem) for problem in loaded_dataset.problems],
        "problem_counts": [
            {"severity": group.severity, "cause": group.cause, "count": len(group.problems)}
            for group in group_problems(loaded_dataset.problems)
        ],
        "can_train": can_train,
        "suggested_tasks": [] if task else _suggest_tasks(loaded_dataset, can_train),
        "recommendation": recommendation,
    }


def _suggest_tasks(dataset: Dataset, can_train: bool) -> list[VlTask]:
    has_written_captions = can_train and any(record.captions not in ((), (record.label,)) for record in dataset.records)
    return find_tasks_of_captioned_table(dataset) if has_written_captions else find_annotated_tasks(dataset.path)


def _count_examples(dataset: Dataset) -> dict[str, int] | None:
    """Return the number of examples in each split, or None unless the task has annotations other than captions."""
    if dataset.task is None or TASK_SPECS[dataset.task].uses_captions:
        return None
    return {split: len(dataset.get_examples(split)) for split in get_args(Split)}


def _summarize_values(values: Sequence[int]) -> dict[str, int] | None:
    if not values:
        return None
    return {"least": min(values), "median": int(np.median(values)), "most": max(values)}  # Frozen: public JSON keys.


def _summarize_shorter_sides(dataset: Dataset) -> dict[str, int] | None:
    return _summarize_values([min(image_size) for image_size in dataset.image_sizes.values()])


def _compute_vocabulary_coverage(vocabulary: Vocabulary, records: Sequence[Record]) -> float | None:
    """Return the percentage of the records' tokens that are in `vocabulary`, or None if they have no tokens."""
    token_counts = Counter(token for record in records for token in tokenize(" ".join(record.captions)))
    if not token_counts:
        return None
    in_vocabulary_count = sum(token_counts[word] for word in vocabulary.words)
    return 100 * in_vocabulary_count / token_counts.total()


def _write_contact_sheet(dataset: Dataset, dataset_name: str, zoom: float) -> str | None:
    """Write a grid of training images, preprocessed as for the model, and return its path. None if there are none."""
    shuffled_records = sorted(dataset.get_split("train"), key=lambda record: hash_values(record.image.name))
    previews = [_render_preview(record, dataset, zoom) for record in shuffled_records[:PREVIEW_COUNT]]
    if not previews:
        return None
    images, captions = zip(*previews, strict=True)
    path = OUTPUT_DIRECTORY / f"{get_default_run(dataset_name).path.name}{CONTACT_SHEET_SUFFIX}"
    return str(write_marked_png(path, render_image_grid(images, captions)))


def _render_preview(record: Record, dataset: Dataset, zoom: float) -> tuple[Image.Image, str]:
    """Return the record's image and first text. For a task, they include that example's boxes and first answer."""
    image = decode_image(record.image, min_size=2 * PREVIEW_IMAGE_SIZE)
    caption = record.captions[0] if record.captions else ""
    if not dataset.task:
        return center_crop(image, PREVIEW_IMAGE_SIZE, zoom), caption
    example = record.examples[0] if record.examples else Example(caption, ())
    original_width, _ = dataset.image_sizes[record.image.name]
    for box in example.targets:
        draw_box(image, box, image.width / original_width)
    return resize_to_square(image, PREVIEW_IMAGE_SIZE), " = ".join([example.text, *example.answers[:1]])


def _recommend_training(dataset: Dataset, dataset_argument: str, overrides: FlatConfig) -> dict[str, Any]:
    """Return a preset, its duration and the commands that train it on this machine."""
    dataset_option = f"--dataset {shlex.quote(dataset_argument)}"
    set_options = ""
    for key, value in overrides.items():
        assignment = f"{key}={json.dumps(value)}"
        set_options += f" --set {shlex.quote(assignment)}"
    if dataset.task:
        command = (
            f"mltgan vl train --task {dataset.task} {dataset_option} --preset small --steps {VL_STEPS}{set_options}"
        )
        return {"preset": "small", "duration": f"{VL_STEPS:,} steps", "commands": [command]}

    train_count = len(dataset.get_split("train"))
    shorter_sides = _summarize_shorter_sides(dataset)
    has_large_images = shorter_sides is not None and shorter_sides["median"] >= FAST_PRESET_RESOLUTION
    if train_count >= FAST_PRESET_MIN_IMAGES and has_large_images and has_usable_gpu():
        preset = "fast"
        duration = "about an hour"
        pretrain_option = train_option = ""
    else:
        pretrain_steps = _choose_step_count(train_count * PRETRAIN_STEPS_PER_IMAGE, PRETRAIN_STEP_RANGE)
        train_steps = _choose_step_count(train_count * TRAIN_STEPS_PER_IMAGE, TRAIN_STEP_RANGE)
        preset = "small"
        duration = f"{train_steps:,} steps"
        pretrain_option = f" --steps {pretrain_steps}"
        train_option = f" --steps {train_steps}"
    if any(record.captions for record in dataset.records):
        commands = [
            f"mltgan pretrain-encoder {dataset_option} --preset {preset}{pretrain_option}{set_options}",
            f"mltgan train {dataset_option}{train_option}",
        ]
    else:
        commands = [f"mltgan train {dataset_option} --preset {preset}{train_option}{set_options}"]
    return {"preset": preset, "duration": duration, "commands": commands}


def _choose_step_count(estimate: float, step_range: tuple[int, int]) -> int:
    """Return `estimate` rounded to hundreds and clamped to `step_range`."""
    min_steps, max_steps = step_range
    return min(max_steps, max(min_steps, int(round(estimate, -2))))
