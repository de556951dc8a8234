"""DiffAugment: differentiable augmentation of both real and fake images (Zhao et al. 2020).

Hue and saturation are not augmented, because captions name colors. Images are [batch, 3, size, size] in [-1, 1].
"""

import torch
from torch import Tensor
from torch.nn import functional


def compute_augment_probability(epoch: float, start_epoch: float, end_epoch: float) -> float:
    """Return a probability that rises linearly from 0 at `start_epoch` to 1 at `end_epoch`.

    Augmentation slows learning, so it helps only once the discriminator can overfit the training set.
    """
    if epoch >= end_epoch:
        return 1
    if epoch <= start_epoch:
        return 0
    return (epoch - start_epoch) / (end_epoch - start_epoch)


def apply_diff_augment(images: Tensor, probability: Tensor) -> Tensor:
    """Apply brightness, translation and cutout to each image, each independently with the scalar `probability`."""
    for augment in (apply_random_brightness, apply_random_translation, apply_random_cutout):
        is_selected = torch.rand(len(images), 1, 1, 1, device=images.device) < probability
        images = torch.where(is_selected, augment(images), images)
    return images


def apply_random_brightness(images: Tensor) -> Tensor:
    """Add one offset in [-0.25, 0.25) to each image."""
    offsets = 0.5 * (torch.rand(len(images), 1, 1, 1, device=images.device) - 0.5)
    return images + offsets


def apply_random_translation(images: Tensor) -> Tensor:
    """Translate each image by up to `size // 8` pixels along each axis, and fill with 0 (gray)."""
    batch_size, _, image_size, _ = images.shape
    max_shift = image_size // 8
    offsets = torch.randint(2 * max_shift + 1, (2, batch_size, 1, 1, 1), device=images.device)
    row_indices, column_indices = offsets + torch.arange(image_size, device=images.device)
    padded = functional.pad(images, [max_shift] * 4)
    return padded.take_along_dim(row_indices.mT, 2).take_along_dim(column_indices, 3)


def apply_random_cutout(images: Tensor) -> Tensor:
    """Fill a random square of each image with 0 (gray). Its side is about `size / 3`."""
    batch_size, _, image_size, _ = images.shape
    centers = torch.randint(image_size, (2, batch_size, 1, 1, 1), device=images.device)
    distances = (torch.arange(image_size, device=images.device) - centers).abs()
    row_mask, column_mask = distances <= image_size // 6
    return images.masked_fill(row_mask.mT & column_mask, 0)
