"""A warm start for a new generator: each latent z encodes a real image, which a perceptual loss has it reconstruct.

A paired target gives a less noisy gradient than a discriminator. The encoder is linear and fixed: the principal
components of the image's last feature map, after removing what the caption predicts, so that the text keeps control of
that. Loss and encoding fade out together, which leaves a GAN with standard normal latents.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.config.gan_schema import TrainConfig
from mltgan.gan.discriminator import downsample_images
from mltgan.runtime.distributed import all_gather_with_grad
from mltgan.training.task import TrainingState

FIT_IMAGE_COUNT = 512
ENCODER_GRID_SIZE = 3
LOSS_GRID_SIZE = 6  # Pooling leaves the exact position of a texture free.
PIXEL_GRID_SIZE = 8
PIXEL_WEIGHT = 0.5
MAX_ENCODED_VARIANCE = 0.64  # The rest of a latent is noise, so that the generator also learns the prior's latents.
RIDGE = 3  # Of the regression on the sentence embedding, relative to the mean diagonal of its Gram matrix.
MIN_RELATIVE_VARIANCE = 0.01
EPSILON = 1e-8


def compute_reconstruction_strength(config: TrainConfig, state: TrainingState, epoch_size: int) -> float:
    """Return a factor that falls linearly from 1 to 0. It reaches 0 before DiffAugment, which would unpair images."""
    augment_start_sample = config.diffaugment_ramp_epochs[0] * epoch_size
    if state.samples_seen >= augment_start_sample:
        return 0
    return max(0, 1 - max(state.step / config.reconstruction_steps, state.samples_seen / augment_start_sample))


def pool_encoder_inputs(feature_maps: list[Tensor], sentence: Tensor) -> Tensor:
    """Return float32 [batch, input_dim]: the last of `feature_maps` on a coarse grid, followed by `sentence`."""
    cells = downsample_images(feature_maps[-1].float(), ENCODER_GRID_SIZE)
    return torch.cat([cells.flatten(1), sentence.float()], 1)


class LatentEncoder(nn.Module):
    """Maps a real image's features and its caption's embedding to a latent. Call `fit_projection` first."""

    mean: Tensor
    projection: Tensor

    def __init__(self, feature_channels: int, text_dim: int, latent_dim: int) -> None:
        super().__init__()
        self.input_dims = [feature_channels * ENCODER_GRID_SIZE**2, text_dim]
        self.register_buffer("mean", torch.zeros(sum(self.input_dims)))
        self.register_buffer("projection", torch.zeros(sum(self.input_dims), latent_dim))

    def fit_projection(self, local_inputs: Tensor) -> None:
        """Fit to results of `pool_encoder_inputs`. Collective: every rank must call it."""
        inputs = all_gather_with_grad(local_inputs).nan_to_num(0, 0, 0).cpu().double()
        self.mean.copy_(inputs.mean(0).float())
        features, sentences = (inputs - inputs.mean(0)).split(self.input_dims, 1)
        gram_matrix = sentences.T @ sentences
        gram_matrix.diagonal().add_(RIDGE * gram_matrix.diagonal().mean() + EPSILON)
        coefficients = torch.linalg.solve(gram_matrix, sentences.T @ features)
        residuals = features - sentences @ coefficients
        # There are fewer images than features, so their Gram matrix is the faster route to the components.
        eigenvectors = torch.linalg.eigh(residuals @ residuals.T).eigenvectors.flip(1)[:, : self.projection.shape[1]]
        components = functional.normalize(residuals.T @ eigenvectors, dim=0)
        self.projection[:, : components.shape[1]] = torch.cat([components, -coefficients @ components]).float()

    def forward(self, inputs: Tensor, noise: Tensor, strength: Tensor) -> Tensor:
        """Return `noise` [batch, noise_dim] with `inputs` encoded in its latent columns, whose variance stays 1."""
        codes = (inputs - self.mean) @ self.projection
        # The fitted images overestimate each component's variance, so the batch's own is used.
        codes = codes * (MAX_ENCODED_VARIANCE * strength / (codes.square().mean(0) + EPSILON)).sqrt()
        codes = functional.pad(codes, (noise.shape[1] - codes.shape[1], 0))
        return codes + noise * (1 - codes.square().mean(0)).sqrt()


def compute_reconstruction_loss(
    fake_images: Tensor, real_images: Tensor, fake_maps: list[Tensor], real_maps: list[Tensor]
) -> Tensor:
    """Return the sum of the relative squared errors of each pooled feature map and of the pooled pixels."""
    errors = [PIXEL_WEIGHT * _compute_relative_error(fake_images, real_images, PIXEL_GRID_SIZE)]
    for fake_map, real_map in zip(fake_maps, real_maps, strict=True):
        errors.append(_compute_relative_error(fake_map, real_map, LOSS_GRID_SIZE))
    return torch.stack(errors).sum()


def _compute_relative_error(fake_map: Tensor, real_map: Tensor, grid_size: int) -> Tensor:
    """Return the mean squared error of about `grid_size` cells per side, relative to the real images' variance."""
    cell_size = max(1, real_map.shape[-1] // grid_size)
    fake_cells, real_cells = (functional.avg_pool2d(maps.float(), cell_size) for maps in (fake_map, real_map))
    variance = real_cells.var(0).mean() + MIN_RELATIVE_VARIANCE * real_cells.square().mean() + EPSILON
    return functional.mse_loss(fake_cells, real_cells) / variance
