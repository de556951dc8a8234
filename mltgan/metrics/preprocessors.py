"""The functions from an image to a feature network's input. Worker processes run them, without importing torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

INCEPTION_IMAGE_SIZE = 299
DINOV2_IMAGE_SIZE = 224

# Both are picklable. Specs with equal preprocessors share one array per image, and its copy on the device.
type Preprocessor = Callable[[Image.Image], np.ndarray]
type ImageLoader = Callable[[], Image.Image]


@dataclass(frozen=True)
class PillowResize:
    """A preprocessor that returns uint8 [image_size, image_size, 3]."""

    image_size: int
    resampling: Image.Resampling = Image.Resampling.BILINEAR

    def __call__(self, image: Image.Image) -> np.ndarray:
        return np.array(image.resize((self.image_size, self.image_size), self.resampling))


def load_and_preprocess(preprocessors: Sequence[Preprocessor], loaders: Sequence[ImageLoader]) -> list[np.ndarray]:
    """Decode each RGB image once, and return the stacked outputs of each preprocessor."""
    images = (load_image() for load_image in loaders)
    outputs_by_image = [[preprocess(image) for preprocess in preprocessors] for image in images]
    return [np.stack(outputs) for outputs in zip(*outputs_by_image, strict=True)]


def preprocess_for_pytorch_fid(image: Image.Image) -> np.ndarray:
    """Return float32 [3, 299, 299] in [-1, 1]."""
    # Unlike Pillow's `resize`, its `transform` does not antialias, and so equals torch's bilinear interpolation.
    output_size = (INCEPTION_IMAGE_SIZE, INCEPTION_IMAGE_SIZE)
    extent = (0, 0, *image.size)
    channels = []
    for channel in image.split():
        resized = channel.convert("F").transform(output_size, Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR)
        channels.append(np.asarray(resized))
    return np.stack(channels) / 127.5 - 1


def preprocess_for_dinov2(image: Image.Image) -> np.ndarray:
    """Return uint8 [224, 224, 3]."""
    return PillowResize(DINOV2_IMAGE_SIZE, Image.Resampling.BICUBIC)(image)


def compute_color_histogram(image: Image.Image) -> np.ndarray:
    """Return the square root of the normalized 5 x 5 x 5 RGB histogram of the image's center, [125]."""
    center = PillowResize(48)(image)[10:38, 10:38].transpose(2, 0, 1) / np.float32(255)
    red, green, blue = (center * 5).astype(int).clip(max=4).reshape(3, -1)
    bin_counts = np.bincount(25 * red + 5 * green + blue, minlength=125)
    return np.sqrt(bin_counts / len(red), dtype=np.float32)
