"""Ridge canonical correlation analysis (CCA), which aligns the features of frozen image and text networks.

It lets images be compared with captions on any dataset.
"""

from typing import NamedTuple

import torch
from torch import Tensor

COMPONENT_COUNT = 24
# The ridge term, as a multiple of the mean variance. A few thousand pairs cannot determine low-variance directions.
SHRINKAGE = 3
EPSILON = 1e-12


class Projection(NamedTuple):
    """An affine map, from [batch, input_dim] to [batch, output_dim]."""

    mean: Tensor  # [input_dim]
    matrix: Tensor  # [input_dim, output_dim]

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.matrix


def fit_cca(image_features: Tensor, text_features: Tensor) -> tuple[Projection, Projection]:
    """Return the image and text projections into a shared space of up to `COMPONENT_COUNT` dimensions.

    `image_features` [pair_count, image_dim] and `text_features` [pair_count, text_dim] are paired by row.
    """
    image_whitening = _fit_whitening(image_features)
    text_whitening = _fit_whitening(text_features)
    cross_covariance = image_whitening(image_features).T @ text_whitening(text_features)
    image_directions, singular_values, text_directions = torch.linalg.svd(cross_covariance, full_matrices=False)
    # Components are weighted by correlation, so that noise does not dominate a dataset with few correlated ones.
    component_weights = (singular_values / singular_values[0].clamp(min=EPSILON))[:COMPONENT_COUNT].sqrt()
    image_matrix = image_whitening.matrix @ image_directions[:, :COMPONENT_COUNT] * component_weights
    text_matrix = text_whitening.matrix @ text_directions.T[:, :COMPONENT_COUNT] * component_weights
    return Projection(image_whitening.mean, image_matrix), Projection(text_whitening.mean, text_matrix)


def _fit_whitening(features: Tensor) -> Projection:
    variances, eigenvectors = torch.linalg.eigh(features.T.cov())
    regularized_variances = variances.clamp(min=0) + SHRINKAGE * variances.mean() + EPSILON
    return Projection(features.mean(0), eigenvectors * regularized_variances.rsqrt())
