"""Inference with a trained ALBEF or MCB: `VlModel.ask`."""

import logging
import os
from collections.abc import Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from mltgan.common.errors import UserError, validate_range
from mltgan.common.files import PathLike
from mltgan.common.formatting import format_truncated_list
from mltgan.data.images import read_image
from mltgan.data.records import BoundingBox, Example
from mltgan.data.vl_batches import VlBatch, resize_to_square
from mltgan.data.vl_formats.grounding import MAX_CANDIDATES, to_bounding_box, to_candidate_boxes
from mltgan.data.vl_formats.tabular import MAX_CHOICES
from mltgan.data.vocabulary import MAX_CAPTION_LENGTH, has_words
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.memory import translate_oom_error
from mltgan.serialization.model_paths import resolve_vl_model_path
from mltgan.serialization.released_albef import is_released_checkpoint, load_released_model
from mltgan.serialization.safetensors_io import read_metadata
from mltgan.serialization.vl_files import load_vl_model
from mltgan.visualization.vl_outputs import VlPrediction
from mltgan.vl.albef.retrieval import MATCH_LABEL
from mltgan.vl.base import VisionLanguageModel
from mltgan.vl.mcb.model import McbModel
from mltgan.vl.metrics.boxes import compute_iou
from mltgan.vl.runner import ModelRunner

logger = logging.getLogger(__name__)

ImageSource = PathLike | Image.Image | np.ndarray

MAX_IMAGE_COUNT = 256
BOX_GRID_SIZE = 6
MAX_THUMBNAIL_SIZE = 640  # In pixels.


def load_inference_model(path: Path, task: str | None = None) -> VisionLanguageModel:
    """Return the frozen model of a model file or a released ALBEF checkpoint, whose task `task` selects."""
    task = task and task.lower()
    model = load_released_model(path, task) if is_released_checkpoint(path) else load_vl_model(path)
    if task not in (None, model.config.task):
        raise UserError(f"{path} was trained for {model.config.task}, not {task}. Remove --task.")
    return model.requires_grad_(False)


class VlModel:
    """A trained ALBEF or MCB, loaded once for any number of queries.

    Args:
        path: A run directory of `vl_train`, one of its model files, or a released ALBEF checkpoint.
        device: auto, cpu, mps, cuda or cuda:N.
        task: For a released checkpoint, another task that its head serves, such as `grounding`.
    """

    def __init__(self, path: PathLike, device: str | None = None, *, task: str | None = None) -> None:
        self.path = resolve_vl_model_path(path)
        device_context = DeviceContext.select(device)
        with translate_oom_error("Free some memory, or pass --device cpu."):
            self.model = load_inference_model(self.path, task)
            self.runner = ModelRunner(self.model, device_context, use_cache=False)
        self.config = self.model.config
        self.convert_to_srgb = False  # ALBEF's code ignores color profiles.
        if not is_released_checkpoint(self.path):
            self.convert_to_srgb = read_metadata(self.path)["training"]["convert_to_srgb"]

    def __repr__(self) -> str:
        return f"<{self.config.model} for {self.config.task}, on {self.runner.device_context}>"

    def ask(
        self,
        pictures: ImageSource | Sequence[ImageSource],
        text: str,
        *,
        choices: Sequence[str] = (),
        boxes: Sequence[Sequence[float]] = (),
    ) -> list[VlPrediction]:
        """Return one prediction per image or, if the model's task takes image pairs, one for the pair.

        Args:
            pictures: One image or up to 256, as paths, PIL images, or uint8 arrays [height, width] or
                [height, width, 3 or 4]. A four-dimensional array is a batch of images.
            text: The question, statement, caption or phrase.
            choices: The candidate answers, for a multiple-choice model.
            boxes: The candidate boxes as (x, y, width, height) in pixels, for a grounding model. MCB needs them.
                ALBEF's default is every box on a 6 x 6 grid.
        """
        sources = _list_image_sources(pictures)
        images_per_example = self.config.task_spec.image_count
        takes_image_pairs = images_per_example > 1
        max_image_count = images_per_example if takes_image_pairs else MAX_IMAGE_COUNT
        validate_range("The number of images", len(sources), 1, max_image_count)
        self._validate_text(text)
        self._validate_choices(choices)
        candidates = self._parse_boxes(boxes)
        source_groups = [sources] if takes_image_pairs else [[source] for source in sources]
        predictions = []
        for source_group in source_groups:
            images = [read_image(source, self.convert_to_srgb) for source in source_group]
            example = self._build_example(text, tuple(choices), candidates, images[0].size)
            predictions.append(self._predict_example(example, images))
        return predictions

    def _validate_text(self, text: str) -> None:
        if not isinstance(text, str) or not has_words(text) or len(text) > MAX_CAPTION_LENGTH:
            raise UserError(
                f"The text must be one string, with at least one word and at most {MAX_CAPTION_LENGTH:,} characters."
            )
        # ALBEF's WordPiece tokenizer splits an out-of-vocabulary word, or maps it to [UNK].
        if isinstance(self.model, McbModel):
            if not self.model.vocabulary.has_known_token(text):
                vocabulary = format_truncated_list(self.config.vocabulary, 12)
                raise UserError(f"The text has no in-vocabulary token. The model's vocabulary has {vocabulary}.")
            unknown_tokens = self.model.vocabulary.find_unknown_tokens(text)
            if unknown_tokens:
                logger.warning(f"Out-of-vocabulary words are skipped: {format_truncated_list(unknown_tokens, 10)}.")
        max_tokens = self.model.max_prediction_tokens
        if self.model.count_tokens(text) > max_tokens:
            logger.warning(f"The text is truncated to the model's limit of {max_tokens} tokens. Shorten it.")

    def _validate_choices(self, choices: Sequence[str]) -> None:
        if not self.config.task_spec.has_choices:
            if choices:
                raise UserError(f"Choices are for a multiple-choice model. This model's task is {self.config.task}.")
            return
        if isinstance(choices, str) or not 2 <= len(choices) <= MAX_CHOICES:
            raise UserError(f"Pass a list of 2 to {MAX_CHOICES:,} choices, or --choice once for each.")
        if isinstance(self.model, McbModel):
            unknown_tokens = self.model.vocabulary.find_unknown_tokens(" ".join(choices))
            if unknown_tokens:
                token_list = format_truncated_list(unknown_tokens, 10)
                logger.warning(f"Out-of-vocabulary words in the choices are skipped: {token_list}.")

    def _parse_boxes(self, boxes: Sequence[Sequence[float]]) -> tuple[BoundingBox, ...]:
        if len(boxes) and not self.config.task_spec.has_boxes:
            raise UserError(f"Boxes are for a grounding model. This model's task is {self.config.task}.")
        if not len(boxes) and self.config.task_spec.has_boxes and isinstance(self.model, McbModel):
            raise UserError(
                "MCB ranks only boxes like those that it was trained on. Pass the candidate objects as boxes, or "
                "--box X,Y,W,H once for each. ALBEF needs none."
            )
        validate_range("The number of boxes", len(boxes), 0, MAX_CANDIDATES)
        try:
            return to_candidate_boxes(to_bounding_box(box) for box in boxes)
        except ValueError, TypeError:
            raise UserError("A box must be four numbers: x, y, width and height, in pixels.") from None

    def _build_example(
        self, text: str, choices: tuple[str, ...], candidates: tuple[BoundingBox, ...], image_size: tuple[int, int]
    ) -> Example:
        width, height = image_size
        for box in candidates:
            has_normalized_coordinates = max(box) <= 1
            if has_normalized_coordinates or not compute_iou(box, BoundingBox(0, 0, width, height)):
                raise UserError(
                    f"The box {tuple(box)} covers no pixel of the {width}x{height} image. Pass coordinates in pixels."
                )
        if self.config.task_spec.has_boxes and not candidates:
            candidates = generate_grid_boxes(width, height)
        return Example(text, (), choices=choices, candidates=candidates, image_size=image_size)

    def _predict_example(self, example: Example, images: list[Image.Image]) -> VlPrediction:
        """Run the model on one example. `images` are downscaled in place, and become the prediction's."""
        squares = [resize_to_square(image, self.config.image_size, self.config.text_only) for image in images]
        images_uint8 = torch.from_numpy(np.stack([np.asarray(square) for square in squares]))
        first_and_last_index = torch.tensor([[0], [len(images) - 1]])
        batch = VlBatch([example], images_uint8, first_and_last_index, class_ids=torch.zeros(1))
        scores, heatmap = self.runner.predict(batch, with_heatmap=True)
        attention = None if heatmap is None else heatmap[0].float().cpu().numpy()
        for image in images:
            image.thumbnail((MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE))

        option_index = int(scores.argmax())
        if self.config.task_spec.has_boxes:
            scale = images[0].width / example.image_size[0]
            return VlPrediction(example.text, None, None, example.candidates[option_index], images, attention, scale)
        if self.config.task_spec.is_retrieval:
            answer = "match" if option_index == MATCH_LABEL else "no match"
        else:
            answer = self.model.get_options(example)[option_index]
        probability = float(scores[0].softmax(0)[option_index])
        return VlPrediction(example.text, answer, probability, None, images, attention)


def _list_image_sources(pictures: ImageSource | Sequence[ImageSource]) -> list[PathLike | Image.Image]:
    """Return one image or several as a list, with each array converted to a PIL image."""
    is_single_array = isinstance(pictures, np.ndarray) and pictures.ndim != 4
    is_single_image = is_single_array or isinstance(pictures, str | os.PathLike | Image.Image)
    sources: list[Any] = [pictures] if is_single_image else list(pictures)  # type: ignore[arg-type]
    return [_convert_array_to_image(source) if isinstance(source, np.ndarray) else source for source in sources]


def _convert_array_to_image(array: np.ndarray) -> Image.Image:
    has_image_shape = array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,)) and array.size > 0
    if array.dtype != np.uint8 or not has_image_shape:
        raise UserError(
            "An image array must be uint8 [height, width] or [height, width, 3 or 4], "
            f"got {array.dtype} {list(array.shape)}."
        )
    return Image.fromarray(array)


def generate_grid_boxes(width: int, height: int) -> tuple[BoundingBox, ...]:
    """Return every box whose edges lie on a coarse grid over the image, in place of a detector's proposals."""
    x_edges = [width * index // BOX_GRID_SIZE for index in range(BOX_GRID_SIZE + 1)]
    y_edges = [height * index // BOX_GRID_SIZE for index in range(BOX_GRID_SIZE + 1)]
    boxes = []
    for (left, right), (top, bottom) in product(combinations(x_edges, 2), combinations(y_edges, 2)):
        # In an image that is smaller than the grid, edges coincide.
        if left < right and top < bottom:
            boxes.append(BoundingBox(left, top, right - left, bottom - top))
    return to_candidate_boxes(boxes)
