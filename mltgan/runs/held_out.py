"""A model's validation or test split, and its captions and examples in the order in which they are evaluated."""

import logging
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from mltgan.common.errors import UserError
from mltgan.common.files import hash_values
from mltgan.common.formatting import format_count
from mltgan.config.presets import ROOT_PRESET, load_gan_preset
from mltgan.config.schema import DataConfig
from mltgan.config.task_specs import TASK_SPECS, VlTask
from mltgan.data.dataset import Dataset, load_configured_dataset
from mltgan.data.records import Example, Record, Split
from mltgan.data.split_history import SplitHistory
from mltgan.data.vocabulary import EMPTY_CAPTION, Vocabulary
from mltgan.runs.split_history import load_split_history
from mltgan.serialization.model_paths import find_owning_run
from mltgan.serialization.safetensors_io import read_metadata, translate_load_errors
from mltgan.vl.evaluation import add_distractors

logger = logging.getLogger(__name__)

MAX_VALIDATION_IMAGES = 2000
# Stored data: samples.json holds a checksum of the caption order, so another salt would make all samples stale.
CAPTION_ORDER_SALT = "order"


@dataclass(frozen=True)
class HeldOutSplit:
    """One split of a dataset, without the images that a model was trained or selected on.

    Attributes:
        dataset: The validated dataset, with the model's splits.
        unvalidated_dataset: The dataset with its splits by name, before any image was validated or excluded.
        data_config: The model's `data` section.
        excluded_count: The images that their names or the dataset put in `split`, and that the model has seen.
        is_verified: False if the model was trained on images that it has no fingerprints of.
    """

    split: Split
    dataset: Dataset
    unvalidated_dataset: Dataset
    data_config: DataConfig
    excluded_count: int
    is_verified: bool

    @property
    def records(self) -> list[Record]:
        """The held-out records."""
        return self.dataset.get_split(self.split)


def load_held_out_split(
    dataset_name: str,
    model_path: Path | None,
    split: Split = "test",
    *,
    task: VlTask | None = None,
    skip_broken: bool = False,
) -> HeldOutSplit:
    """Load and validate a dataset, split it for a model, and log its notes and exclusions.

    Args:
        dataset_name: The result of `get_canonical_dataset_name`.
        model_path: A model or encoder file. With None, the splits are those of a new run of the default preset.
        split: test or validation.
        task: The vision-language task whose annotations are read.
        skip_broken: Skip broken records even if the model was not trained with `data.skip_broken`.
    """
    data_config = read_data_config(model_path)
    if skip_broken:
        data_config = data_config.model_copy(update={"skip_broken": True})
    unvalidated_dataset = load_configured_dataset(dataset_name, task, data_config).assign_splits(data_config)
    # A vision-language model is given these images. A GAN's real images stay unconverted, as in pytorch-fid.
    dataset = unvalidated_dataset.validate_images(convert_to_srgb=task is not None and data_config.convert_to_srgb)
    history = load_split_history(model_path, dataset) if model_path else SplitHistory()
    dataset = dataset.resolve_splits(history)
    dataset.raise_on_errors(data_config, can_skip=False)
    if data_config.keep_uncaptioned and not dataset.is_uncaptioned:
        # Samples are generated from the held-out captions, so they are compared with the images that have those.
        records = [record for record in dataset.records if record.captions or record.split == "train"]
        dataset = replace(dataset, records=records)
    log_seen_images(dataset, split)
    if not history.is_complete:
        logger.warning(
            f"{model_path} does not record all the images that it was trained on, so the {split} split cannot be "
            "checked against them."
        )
    seen_count = dataset.seen_counts[split]
    return HeldOutSplit(split, dataset, unvalidated_dataset, data_config, seen_count, history.is_complete)


def log_seen_images(dataset: Dataset, split: Split) -> None:
    """Log how many images `Dataset.resolve_splits` took from `split` because the model has seen them."""
    if dataset.seen_counts[split]:
        images = format_count(dataset.seen_counts[split], "image")
        usage = "trained or selected" if split == "test" else "trained"
        logger.info(f"Excluded {images} from the {split} split, which the model or an ancestor was {usage} on.")


def read_data_config(model_path: Path | None) -> DataConfig:
    """Return the file's `data` section. A value that it lacks is that of its run, or else of the default preset."""
    data_values = load_gan_preset(ROOT_PRESET).data.model_dump()
    if model_path is None:
        return DataConfig(**data_values)
    with translate_load_errors(model_path):
        stored_values = read_metadata(model_path)["training"]["data"]
        run = find_owning_run(model_path)
        if run and run.fingerprints_path.exists() and "skip_broken" not in stored_values:
            data_values = run.load_config().data.model_dump()
        return DataConfig(**data_values | stored_values)


def get_held_out_captions(dataset: Dataset, vocabulary: Vocabulary, split: Split = "test") -> list[str]:
    """Return the split's captions in a fixed shuffled order, with one of every image before any image's second.

    Captions with no token in `vocabulary` are excluded. An unconditional model has only `EMPTY_CAPTION`.
    """
    if vocabulary.is_empty:
        return [EMPTY_CAPTION]
    records = sorted(dataset.get_split(split), key=lambda record: hash_values(CAPTION_ORDER_SALT, record.image.name))
    if not records:
        raise UserError(f"The {split} split of {dataset.path} has no image. Pass prompts instead.")
    captions_by_image = []
    excluded_count = 0
    for record in records:
        captions = sorted(record.captions, key=lambda caption: hash_values(CAPTION_ORDER_SALT, caption))
        captions_by_image.append(list(filter(vocabulary.has_known_token, captions)))
        excluded_count += len(captions) - len(captions_by_image[-1])
    if not any(captions_by_image):
        raise UserError(f"The {split} captions of {dataset.path} have no in-vocabulary token. Pass prompts instead.")
    if excluded_count:
        logger.warning(f"Excluded {format_count(excluded_count, f'{split} caption')} with no in-vocabulary token.")
    return [caption for captions in zip_longest(*captions_by_image) for caption in captions if caption]


def get_held_out_examples(dataset: Dataset, task: str, split: Split, max_count: int | None = None) -> list[Example]:
    """Return the split's examples for a vision-language `task`, subsampled to about `max_count`."""
    examples = dataset.get_examples(split)
    if max_count:
        # Subsample by image, because encoding an image costs more than encoding all its texts.
        images = list(dict.fromkeys(example.images[0] for example in examples))
        selected_images = set(images[:: 1 + len(examples) // max_count])
        examples = [example for example in examples if example.images[0] in selected_images]
    return add_distractors(examples) if TASK_SPECS[task].samples_distractors else examples
