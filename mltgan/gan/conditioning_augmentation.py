"""Conditioning augmentation (StackGAN, Zhang et al. 2017), which is CA_NET in DM-GAN's code."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional


class DiagonalGaussian(NamedTuple):
    """A batch of Gaussian distributions with diagonal covariance."""

    mean: Tensor  # [batch, condition_dim]
    log_variance: Tensor  # [batch, condition_dim]

    def sample(self, noise: Tensor) -> Tensor:
        """Reparameterize standard normal `noise` [batch, condition_dim] to a sample."""
        std = (self.log_variance / 2).exp()
        return self.mean + std * noise

    def compute_kl_divergence(self) -> Tensor:
        """Return L_CA: the KL divergence from N(0, I), averaged over the batch and the dimensions."""
        return (self.mean.square() + self.log_variance.exp() - self.log_variance - 1).mean() / 2


class ConditioningAugmentation(nn.Module):
    """Maps each text condition to a Gaussian, so that few captions still cover the conditioning space smoothly."""

    def __init__(self, text_dim: int, condition_dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(text_dim, 4 * condition_dim)

    def forward(self, condition: Tensor) -> DiagonalGaussian:
        """Return the float32 distribution for `condition` [batch, text_dim]."""
        mean, log_variance = functional.glu(self.linear(condition).float()).chunk(2, 1)
        return DiagonalGaussian(mean, log_variance)
