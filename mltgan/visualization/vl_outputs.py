"""The prediction of an ALBEF or MCB for one example, and its rendering with a heatmap and a box."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageDraw

from mltgan.data.records import BoundingBox
from mltgan.visualization.image_encoding import to_data_url
from mltgan.visualization.image_grid import render_image_grid
from mltgan.visualization.outputs import overlay_heatmap

BOX_COLOR = (255, 40, 120)


def draw_box(image: Image.Image, box: BoundingBox, scale: float) -> None:
    """Draw the outline of `box` on `image`, in place. `scale` converts the box's coordinates to the image's."""
    left, top, width, height = (scale * coordinate for coordinate in box)
    line_width = max(1, image.width // 100)
    ImageDraw.Draw(image).rectangle((left, top, left + width, top + height), outline=BOX_COLOR, width=line_width)


@dataclass
class VlPrediction:
    """The result of `VlModel.ask` for one image or one pair. A notebook displays it as an image grid.

    Attributes:
        text: The input text.
        answer: The predicted answer or class. None for grounding.
        probability: The answer's softmax probability among the scored options. None for grounding.
        box: For grounding, the predicted (x, y, width, height), in pixels of the input image.
        images: Thumbnails of the input images.
        attention: [image, row, column]: the mean of MCB's glimpses, or ALBEF's heatmap. None for MCB without attention.
        scale: The size of the thumbnails relative to the input images.
    """

    text: str
    answer: str | None
    probability: float | None
    box: BoundingBox | None
    images: list[Image.Image] = field(repr=False)
    attention: np.ndarray | None = field(repr=False)
    scale: float = field(default=1, repr=False)

    def __str__(self) -> str:
        if self.box is not None:
            coordinates = ",".join(f"{coordinate:g}" for coordinate in self.box)
            return f"box {coordinates}"
        return f"{self.answer} ({self.probability:.0%})"

    def pictures(self) -> list[Image.Image]:
        """Return a copy of each image with its heatmap overlaid, and with the predicted box if there is one."""
        annotated_images = []
        for index, image in enumerate(self.images):
            if self.attention is None:
                annotated_images.append(image.copy())
            else:
                annotated_images.append(overlay_heatmap(image, self.attention[index]))
        if self.box is not None:
            draw_box(annotated_images[0], self.box, self.scale)
        return annotated_images

    def _repr_html_(self) -> str:
        return f'<img alt="{html.escape(str(self))}" src="{to_data_url(render_prediction_grid([self]))}">'


def render_prediction_grid(predictions: Sequence[VlPrediction], cell_size: int = 256) -> Image.Image:
    """Return a grid with each input image beside its annotated copy, because the heatmap darkens most of the image."""
    images = []
    captions = []
    for prediction in predictions:
        result_caption = str(prediction)
        if prediction.attention is not None:
            result_caption += ", with attention heatmap"
        for image, annotated_image in zip(prediction.images, prediction.pictures(), strict=True):
            images += [image, annotated_image]
            captions += [prediction.text, result_caption]
    return render_image_grid(images, captions, column_count=4, cell_size=cell_size)
