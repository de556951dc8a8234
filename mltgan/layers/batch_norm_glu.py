"""Training-mode BatchNorm followed by GLU, as one operation for uncompiled training on a CPU.

Autograd would store the normalized features, which are the generator's largest tensors. This recomputes them, in chunks
that stay in the CPU cache.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mltgan.layers.saved_tensors import mark_recomputable

ELEMENTS_PER_CHUNK = 2**19


def _iter_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the same pixels [pixels, channels] of each tensor. Those of a channels-last tensor are views."""
    pixels_per_chunk = max(1, ELEMENTS_PER_CHUNK // tensors[0].shape[1])
    return zip(*(tensor.permute(0, 2, 3, 1).flatten(0, 2).split(pixels_per_chunk) for tensor in tensors), strict=True)


@torch.no_grad()
def _compute_output(features: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
    scale = weight * inverse_std
    shift = bias - mean * scale
    output = torch.empty_like(features.chunk(2, 1)[0], memory_format=torch.channels_last)
    for chunk, output_chunk in _iter_chunks(features, output):
        values, gates = torch.addcmul(shift, chunk, scale).chunk(2, 1)
        output_chunk.copy_(gates).sigmoid_().mul_(values)
    return output


def _compute_glu_gradient(inputs: Tensor, grad_output: Tensor) -> Tensor:
    """Overwrite GLU's `inputs` [pixels, channels] with their gradient, and return them."""
    values, gates = inputs.chunk(2, 1)
    sigmoids = gates.contiguous().sigmoid_()
    grad_values = grad_output * sigmoids
    torch.mul(grad_values, values.addcmul_(values, sigmoids, value=-1), out=gates)
    values.copy_(grad_values)
    return inputs


class _BatchNormGlu(torch.autograd.Function):
    """`mean` and `inverse_std` [channels] must be the statistics of `features`: the backward pass accounts for that."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
        ctx.save_for_backward(features, weight, bias, mean, inverse_std)
        return _compute_output(features, weight, bias, mean, inverse_std)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        features, weight, bias, mean, inverse_std = ctx.saved_tensors
        scale = weight * inverse_std
        grad_scale = torch.zeros_like(weight)
        grad_bias = torch.zeros_like(bias)
        for chunk, grad_output_chunk in _iter_chunks(features, grad_output):
            centered = chunk - mean
            grad_normalized = _compute_glu_gradient(torch.addcmul(bias, centered, scale), grad_output_chunk)
            grad_bias += grad_normalized.sum(0)
            grad_scale += centered.mul_(grad_normalized).sum(0)

        # The gradient through the statistics is an affine function of the features.
        pixel_count = features.numel() // len(weight)
        slope = -scale * inverse_std**2 * grad_scale / pixel_count
        intercept = -scale * grad_bias / pixel_count - slope * mean
        shift = bias - mean * scale
        # The gradient replaces the features unless `retain_graph` is set. A new tensor would enlarge the heap.
        is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph()
        grad_features = features.detach().to(memory_format=torch.channels_last, copy=is_graph_retained)
        for chunk, grad_output_chunk in _iter_chunks(grad_features, grad_output):
            grad_normalized = _compute_glu_gradient(torch.addcmul(shift, chunk, scale), grad_output_chunk)
            torch.addcmul(intercept, chunk, slope, out=chunk).addcmul_(grad_normalized, scale)
        return grad_features, grad_scale * inverse_std, grad_bias, None, None


def apply_batch_norm_glu(features: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Return `glu(norm(features), dim=1)`, and update the running statistics of `norm`, which must have a momentum.

    The backward pass overwrites `features`, so nothing else may use them.
    """
    assert norm.momentum is not None
    assert norm.num_batches_tracked is not None
    norm.num_batches_tracked += 1
    mean, variance = torch.batch_norm_update_stats(
        features.detach(), norm.running_mean, norm.running_var, norm.momentum
    )
    inputs = (features, norm.weight, norm.bias, mean, (variance + norm.eps).rsqrt())
    output = _BatchNormGlu.apply(*inputs)
    mark_recomputable(output, partial(_compute_output, *inputs))
    return output
