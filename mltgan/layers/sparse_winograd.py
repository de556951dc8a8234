"""Winograd convolutions with large tiles, for float32 on a CPU. They need no compiler.

Each block of tiles is transformed with sparse matrices (winograd_plan.py), multiplied with the transformed kernel, and
transformed back. The backward pass applies the transposed matrices. The relative error is about 2e-6, and 1e-5 for a
kernel size of 7. In bfloat16 these tiles would be too imprecise, so that dtype uses winograd.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.layers.toom_cook import KERNEL_MATRICES
from mltgan.layers.winograd_plan import AxisGeometry, iter_blocks

# On a smaller input, reading the transformed kernel costs more than the multiplications that it saves.
FROZEN_CONV_MIN_RESOLUTION = 8


def _get_geometries(
    features: Tensor, kernel_size: Sequence[int], padding: Sequence[int], upsample: bool
) -> list[AxisGeometry]:
    return [AxisGeometry(features.shape[2 + axis], kernel_size[axis], padding[axis], upsample) for axis in range(2)]


def _allocate_output(
    features: Tensor,
    transformed_kernel: Tensor,
    bias: Tensor | None,
    kernel_size: Sequence[int],
    padding: Sequence[int],
    upsample: bool,
) -> Tensor:
    height, width = (geometry.output_size for geometry in _get_geometries(features, kernel_size, padding, upsample))
    shape = (len(features), transformed_kernel.shape[2], height, width)
    return torch.empty(shape, dtype=features.dtype, device=features.device, memory_format=torch.channels_last)


def convolve_tiles(
    features: Tensor,
    transformed_kernel: Tensor,
    bias: Tensor | None,
    kernel_size: Sequence[int],
    padding: Sequence[int],
    upsample: bool,
) -> Tensor:
    """Return `conv2d(features, kernel, bias, padding=padding)` in channels-last memory format, without gradients.

    Args:
        features: [batch, in_channels, height, width].
        transformed_kernel: The result of `transform_kernel(kernel, upsample)`.
        bias: [out_channels], or None.
        kernel_size: The height and the width of `kernel`.
        padding: The vertical and the horizontal zero padding.
        upsample: Whether nearest-neighbor 2x upsampling precedes the convolution, which must be 3x3 with padding 1.
    """
    output = _allocate_output(features, transformed_kernel, bias, kernel_size, padding, upsample)
    input_pixels = features.permute(0, 2, 3, 1)
    output_pixels = output.permute(0, 2, 3, 1)
    for images, block in iter_blocks(len(features), *_get_geometries(features, kernel_size, padding, upsample)):
        products = block.input_transform.apply(input_pixels[images]).bmm(transformed_kernel)
        output_block = output_pixels[images, block.output_transform.image_rows]
        result = block.output_transform.apply_transposed(products).view_as(output_block)
        torch.add(result, 0 if bias is None else bias, out=output_block)
    return output


# These are custom operators, because the compiler would otherwise trace the plan and unroll the loop over blocks.
sparse_winograd_conv2d = torch.library.custom_op(
    "mltgan::sparse_winograd_conv2d", convolve_tiles, mutates_args=(), device_types="cpu"
)
sparse_winograd_conv2d.register_fake(_allocate_output)


def _allocate_gradients(
    grad_output: Tensor,
    features: Tensor,
    transformed_kernel: Tensor,
    kernel_size: Sequence[int],
    padding: Sequence[int],
    upsample: bool,
    needs_grad_kernel: bool,
) -> tuple[Tensor, Tensor]:
    grad_features = torch.zeros_like(features, memory_format=torch.channels_last)
    return grad_features, transformed_kernel.new_zeros(transformed_kernel.shape if needs_grad_kernel else 0)


@torch.library.custom_op("mltgan::sparse_winograd_conv2d_backward", mutates_args=(), device_types="cpu")
def _sparse_winograd_conv2d_backward(
    grad_output: Tensor,
    features: Tensor,
    transformed_kernel: Tensor,
    kernel_size: Sequence[int],
    padding: Sequence[int],
    upsample: bool,
    needs_grad_kernel: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `features` and `transformed_kernel`. The latter is empty unless `needs_grad_kernel`."""
    grad_features, grad_kernel = _allocate_gradients(
        grad_output, features, transformed_kernel, kernel_size, padding, upsample, needs_grad_kernel
    )
    input_pixels = features.permute(0, 2, 3, 1)
    grad_input_pixels = grad_features.permute(0, 2, 3, 1)
    grad_output_pixels = grad_output.permute(0, 2, 3, 1)
    for images, block in iter_blocks(len(features), *_get_geometries(features, kernel_size, padding, upsample)):
        grad_products = block.output_transform.apply(grad_output_pixels[images])
        grad_tiles = grad_products.bmm(transformed_kernel.mT)
        grad_block = grad_input_pixels[images, block.input_transform.image_rows]
        grad_block += block.input_transform.apply_transposed(grad_tiles).view_as(grad_block)
        if needs_grad_kernel:
            grad_kernel.baddbmm_(block.input_transform.apply(input_pixels[images]).mT, grad_products)
    return grad_features, grad_kernel


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, transformed_kernel, _, *ctx.options = inputs
    ctx.save_for_backward(features, transformed_kernel)


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    _, needs_grad_kernel, needs_grad_bias = ctx.needs_input_grad[:3]
    grad_features, grad_kernel = _sparse_winograd_conv2d_backward(
        grad_output, *ctx.saved_tensors, *ctx.options, needs_grad_kernel
    )
    grad_bias = grad_output.sum((0, 2, 3)) if needs_grad_bias else None
    return grad_features, grad_kernel if needs_grad_kernel else None, grad_bias, None, None, None


_sparse_winograd_conv2d_backward.register_fake(_allocate_gradients)
sparse_winograd_conv2d.register_autograd(_compute_gradients, setup_context=_setup_context)


def transform_kernel(kernel: Tensor, upsample: bool = False) -> Tensor:
    """Map `kernel` [out_channels, in_channels, height, width] to [products, in_channels, out_channels]."""
    out_channels, in_channels, height, width = kernel.shape
    kernel_matrix = torch.kron(*(kernel.new_tensor(KERNEL_MATRICES[size, upsample]) for size in (height, width)))
    taps = kernel.permute(2, 3, 1, 0).reshape(height * width, -1)
    return (kernel_matrix @ taps).view(-1, in_channels, out_channels)


def apply_strided_winograd_conv(features: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Return `conv2d(features, kernel, bias, stride=2, padding=1)`, for a 4x4 `kernel` and an even height and width.

    Moving each 2x2 patch of the padded input to the channels (space-to-depth) leaves a 2x2 convolution with stride 1.
    """
    padded = functional.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    patches = padded.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3).permute(0, 3, 1, 2)
    patch_kernel = kernel.unflatten(3, (2, 2)).unflatten(2, (2, 2)).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
    return sparse_winograd_conv2d(patches, transform_kernel(patch_kernel), bias, (2, 2), (0, 0), False)


def is_cpu_float32(features: Tensor) -> bool:
    """Whether a convolution of `features` runs in float32 on a CPU."""
    return features.is_cpu and features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class FrozenWinogradConv2d(nn.Conv2d):
    """Equals `conv`, a frozen convolution with stride 1 whose parameters it shares, and is faster in float32 on a CPU.

    The first call there caches the transformed kernel, so the weight must not change afterwards.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        height, width = conv.kernel_size
        super().__init__(conv.in_channels, conv.out_channels, (height, width), device="meta")
        self.padding = conv.padding
        self.weight = conv.weight
        self.bias = conv.bias
        self.transformed_kernel: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        if not is_cpu_float32(features) or features.shape[2] < FROZEN_CONV_MIN_RESOLUTION:
            return super().forward(features)
        kernel = self._get_transformed_kernel()
        return sparse_winograd_conv2d(features, kernel, self.bias, self.kernel_size, self.padding, False)

    def _get_transformed_kernel(self) -> Tensor:
        if self.transformed_kernel is not None:
            return self.transformed_kernel
        if torch.compiler.is_compiling():  # Caching the result would cause a recompilation.
            return transform_kernel(self.weight)
        with torch.inference_mode(False):  # A later call may save the result for its backward pass.
            self.transformed_kernel = transform_kernel(self.weight)
        return self.transformed_kernel
