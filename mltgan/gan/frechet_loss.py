"""A generator loss: the Frechet distance between real and generated images' features.

The features are either embeddings [batch, dim], or maps [batch, dim, height, width] whose every patch is one sample.
One batch is too small for a covariance, so the moments are moving averages. With the optimal transport map T between
the two Gaussians held fixed, the gradient of the distance is that of the mean of |x - T(x)|^2.

A map that is a few steps old misleads a generator that changes quickly, and the exact one takes an eigendecomposition,
which no CUDA graph can capture. So each step approximates T in the eigenbasis of the real covariance, which changes
slowly. That is exact if the covariances commute, and otherwise to first order in their difference.
"""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.runtime.distributed import all_reduce_mean, get_world_size

# In images. A long window lags behind the generator, and an image has many patches but one embedding.
REAL_WINDOW = 16_000
FAKE_EMBEDDING_WINDOW = 256
FAKE_PATCH_WINDOW = 48
WARMUP_IMAGES = 128  # The loss is ramped up over these, whose moments are noisy.
MAX_BASIS_INTERVAL = 256  # In steps.
RIDGE = 0.05  # Added to both covariances' diagonals, relative to the real features' mean variance.
MIN_VALUE = 1e-8


def flatten_patches(features: Tensor) -> Tensor:
    """Return float32 [samples, dim] for embeddings or maps."""
    return features.float().movedim(1, -1).flatten(0, -2)


class MovingMoments(nn.Module):
    """The mean and the covariance of all features so far, and from `window` images on, their moving averages."""

    count: Tensor
    mean: Tensor
    covariance: Tensor

    def __init__(self, dim: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("covariance", torch.zeros(dim, dim))

    def add_features(self, features: Tensor) -> None:
        """Add every rank's batch, which must all have one size. Collective: every rank must call it."""
        deviations = flatten_patches(features.detach()) - self.mean
        batch_moments = [deviations.mean(0), deviations.T @ deviations / len(deviations)]
        all_reduce_mean(batch_moments)
        # The optimizer skips a step that overflows, but a NaN in the moments would be permanent.
        mean_shift, second_moment = (moment.nan_to_num(0, 0, 0) for moment in batch_moments)
        image_count = len(features) * get_world_size()
        self.count.add_(image_count).clamp_(max=max(self.window, image_count))
        fraction = image_count / self.count
        self.mean.add_(fraction * mean_shift)
        self.covariance.lerp_(second_moment - fraction * mean_shift.outer(mean_shift), fraction)


class FrechetLoss(nn.Module):
    """The loss for one kind of features. It is divided by the distance, so that all kinds have equal weight."""

    basis: Tensor
    real_variances: Tensor  # Along each column of `basis`.

    def __init__(self, dim: int, fake_window: int) -> None:
        super().__init__()
        self.real = MovingMoments(dim, REAL_WINDOW)
        self.fake = MovingMoments(dim, fake_window)
        self.register_buffer("basis", torch.eye(dim))
        self.register_buffer("real_variances", torch.ones(dim))

    def forward(self, fake_features: Tensor) -> Tensor:
        """Return the scalar loss of `fake_features`, and add them to the moments.

        Call it outside autocast. Collective: every rank must call it.
        """
        # Embeddings are fewer than their dimensions. Each would see itself as excess variance, and shrink to the mean.
        if fake_features.ndim == 2:
            loss = self.compute_loss(fake_features) * (self.fake.count > 0)
            self.fake.add_features(fake_features)
            return loss
        self.fake.add_features(fake_features)
        return self.compute_loss(fake_features)

    def compute_loss(self, fake_features: Tensor) -> Tensor:
        """Return the scalar loss of `fake_features` under the current moments."""
        contraction, distance = self.compute_transport()
        samples = flatten_patches(fake_features)
        deviations = samples.detach() - self.fake.mean
        corrections = torch.linalg.multi_dot([deviations, self.basis, contraction, self.basis.T])
        targets = deviations.sub_(corrections).add_(self.real.mean)
        transport_cost = functional.mse_loss(samples, targets, reduction="sum") / len(samples)
        # The exact map's cost is `distance`. Where the approximation overshoots, this keeps the exact gradient's norm.
        normalizer = distance.sqrt() * (transport_cost.detach() + MIN_VALUE).sqrt()
        return (self.real.count / WARMUP_IMAGES).clamp(max=1) * transport_cost / normalizer

    def compute_transport(self) -> tuple[Tensor, Tensor]:
        """Return I - T as [dim, dim] in the coordinates of `basis`, and the Frechet distance."""
        difference = self.basis.T @ (self.fake.covariance - self.real.covariance) @ self.basis
        ridge = RIDGE * self.real_variances.mean() + MIN_VALUE
        real_stds = (self.real_variances + ridge).sqrt()
        fake_stds = ((self.real_variances + difference.diagonal()).relu() + ridge).sqrt()
        # On the diagonal, this gives 1 - real_std / fake_std.
        scales = fake_stds * (fake_stds + real_stds) / 2
        contraction = difference / (scales[:, None] + scales)
        mean_term = (self.real.mean - self.fake.mean).square().sum()
        covariance_term = (contraction * fake_stds).square().sum()
        return contraction, mean_term + covariance_term + MIN_VALUE

    def update_basis(self) -> None:
        """Recompute the eigendecomposition of the real covariance. It synchronizes, so no CUDA graph may capture it."""
        device = self.basis.device if self.basis.is_cuda else torch.device("cpu")  # MPS has no float64.
        eigenvalues, eigenvectors = torch.linalg.eigh(self.real.covariance.to(device).double())
        self.real_variances.copy_(eigenvalues.relu().float())
        self.basis.copy_(eigenvectors.float())


class FrechetLosses(nn.ModuleList):
    """One `FrechetLoss` per entry of `dims`. Each method takes a list of features of those sizes."""

    def __init__(self, dims: Sequence[int], fake_window: int) -> None:
        super().__init__(FrechetLoss(dim, fake_window) for dim in dims)

    def __iter__(self) -> Iterator[FrechetLoss]:
        return cast(Iterator[FrechetLoss], super().__iter__())

    def add_real_features(self, real_features: list[Tensor]) -> None:
        """Update the real moments. Collective: every rank must call it."""
        for loss, batch in zip(self, real_features, strict=True):
            loss.real.add_features(batch)

    def forward(self, fake_features: list[Tensor]) -> Tensor:
        return torch.stack([loss(batch) for loss, batch in zip(self, fake_features, strict=True)]).sum()

    def update_bases_if_due(self, step: int) -> None:
        """Call this after `step` steps. The interval doubles up to `MAX_BASIS_INTERVAL`, as the real moments settle."""
        if step.bit_count() == 1 or (step > 0 and step % MAX_BASIS_INTERVAL == 0):
            for loss in self:
                loss.update_basis()
