"""Gradient orthogonalization, as in Muon (Jordan et al. 2024), ahead of an Adam update.

A few directions dominate a layer's gradient. Equalizing its singular values lets the others learn too, and allows a
higher learning rate. `torch.optim.Muon` takes no convolutions, and computes in bfloat16, which most CPUs emulate.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mltgan.runtime.precision import disable_reduced_precision

# Of Muon's Newton-Schulz iteration, which maps singular values above 0.2% of the norm to between 0.6 and 1.3.
COEFFICIENTS = (3.4445, -4.775, 2.0315)
ITERATION_COUNT = 5
MIN_MATRIX_SIZE = 8
MIN_NORM = 1e-20


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return a matrix with the singular vectors of `matrix`, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=MIN_NORM)
    # Iterating on the Gram matrix needs only two products with `matrix`, which is up to nine times larger.
    gram_matrix = matrix @ matrix.T
    transform = torch.eye(len(matrix), device=matrix.device)
    for _ in range(ITERATION_COUNT):
        factor = gram_matrix.addmm(gram_matrix, gram_matrix, beta=COEFFICIENTS[1], alpha=COEFFICIENTS[2])
        factor.diagonal().add_(COEFFICIENTS[0])
        transform = factor @ transform
        gram_matrix = factor @ gram_matrix @ factor
    return transform @ matrix


def orthogonalize_gradients(optimizer: Optimizer, *_arguments: Any) -> None:
    """A hook for `register_step_pre_hook`. A convolution's gradient is one row per output channel."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # The Gram matrix squares the condition number, so TF32 would diverge.
    with disable_reduced_precision(parameters[0].device):
        for parameter in parameters:
            if parameter.grad is None or parameter.ndim < 2:
                continue
            gradient = parameter.grad.movedim(1, -1)  # Flattening a channels-last kernel then copies nothing.
            matrix = gradient.flatten(1)
            if min(matrix.shape) >= MIN_MATRIX_SIZE:
                gradient.copy_(orthogonalize_matrix(matrix).unflatten(1, gradient.shape[1:]))
