"""Conversions between uint8 image tensors, float image tensors and PIL images."""

from PIL import Image
from torch import Tensor


def to_float_images(images_uint8: Tensor) -> Tensor:
    """Convert uint8 [batch, height, width, 3] to float [batch, 3, height, width] in [-1, 1]."""
    return images_uint8.permute(0, 3, 1, 2) / 127.5 - 1


def to_uint8_images(images: Tensor) -> Tensor:
    """Convert float [batch, 3, height, width] in [-1, 1] to uint8 [batch, height, width, 3], clamping the range."""
    return ((images + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous()


def to_pil_images(images_uint8: Tensor) -> list[Image.Image]:
    """Convert uint8 [batch, height, width, 3] on any device to PIL images."""
    return [Image.fromarray(image_uint8) for image_uint8 in images_uint8.cpu().numpy()]
