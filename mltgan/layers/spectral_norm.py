"""Spectral normalization (spectral norm, Miyato et al. 2018) of the discriminators' convolutions.

`torch.nn.utils.parametrizations.spectral_norm` runs a power iteration in every forward pass. Here the caller runs one
per optimizer step, with `run_power_iteration`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.layers.sparse_winograd import apply_strided_winograd_conv, is_cpu_float32

# The CPU convolution reorders its kernel in every call. For a large kernel on a small input, that costs more than the
# convolution, so im2col and a matrix product are faster.
IM2COL_MIN_KERNEL_ELEMENTS = 2**21
IM2COL_MAX_INPUT_PIXELS = 8 * 8
# Below either of these, Winograd's transforms cost more than the multiplications that they save.
WINOGRAD_MIN_CHANNELS = 64
WINOGRAD_MIN_RESOLUTION = 16


def _flatten_kernel(kernel: Tensor) -> Tensor:
    """Reshape a kernel to [out_channels, height * width * in_channels], which is a view of a channels-last kernel."""
    return kernel.permute(0, 2, 3, 1).flatten(1)


class _SpectralNormalize(torch.autograd.Function):
    """`weight / norm(u @ weight)`, with a manual backward. Autograd would allocate five temporary kernels.

    Autograd also rounds differently, so replacing this would change the weights that a seed gives.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, u: Tensor, dtype: torch.dtype) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            unnormalized_v = u @ _flatten_kernel(weight)
        inverse_sigma = unnormalized_v.norm().reciprocal()
        ctx.save_for_backward(weight, u, unnormalized_v, inverse_sigma)
        return (weight * inverse_sigma).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        """Return (G - <G, W / sigma> u v^T) / sigma, for the output gradient G."""
        weight, u, unnormalized_v, inverse_sigma = ctx.saved_tensors
        grad_weight = grad_output.to(weight.dtype, memory_format=torch.channels_last, copy=True)
        grad_weight.mul_(inverse_sigma)
        inner_product = _flatten_kernel(grad_weight).flatten() @ _flatten_kernel(weight).flatten()
        _flatten_kernel(grad_weight).addr_(-inner_product * inverse_sigma**2 * u, unnormalized_v)
        return grad_weight, None, None


class SpectralNormConv2d(nn.Conv2d):
    """A convolution with padding 1, whose kernel is divided by an estimate of its largest singular value."""

    u: Tensor  # [out_channels]: the estimate of the first left singular vector.
    allows_winograd = True

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding=1)
        self.register_buffer("u", functional.normalize(torch.randn(out_channels), dim=0))

    @torch.no_grad()
    def update_singular_vector(self) -> None:
        """Apply one power iteration to `u`."""
        matrix = _flatten_kernel(self.weight)
        self.u.copy_(functional.normalize(matrix @ (self.u @ matrix), dim=0))

    def forward(self, features: Tensor) -> Tensor:
        """Convolve `features` [batch, in_channels, size, size], which must be square."""
        device_type = features.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else self.weight.dtype
        is_large_kernel = self.weight.numel() >= IM2COL_MIN_KERNEL_ELEMENTS
        is_small_input = features.shape[2:].numel() <= IM2COL_MAX_INPUT_PIXELS
        prefers_im2col = features.is_cpu and is_large_kernel and is_small_input
        if prefers_im2col and is_cpu_float32(features):
            # Dividing the output by sigma avoids a copy of the kernel, which is far larger.
            matrix = _flatten_kernel(self.weight)
            output = functional.linear(self._extract_patches(features), matrix) / (self.u @ matrix).norm()
            return (output + self.get_parameter("bias")).permute(0, 3, 1, 2)
        kernel = _SpectralNormalize.apply(self.weight, self.u, dtype)
        if prefers_im2col:
            patches = self._extract_patches(features)
            return functional.linear(patches, _flatten_kernel(kernel), self.bias).permute(0, 3, 1, 2)
        _, channels, resolution, _ = features.shape
        is_halving = self.kernel_size == (4, 4) and self.stride == (2, 2) and resolution % 2 == 0
        is_large_layer = channels >= WINOGRAD_MIN_CHANNELS and resolution >= WINOGRAD_MIN_RESOLUTION
        if self.allows_winograd and is_halving and is_large_layer and is_cpu_float32(features):
            return apply_strided_winograd_conv(features, kernel, self.bias)
        return functional.conv2d(features, kernel, self.bias, self.stride, self.padding)

    def _extract_patches(self, features: Tensor) -> Tensor:
        """im2col, in the order of `_flatten_kernel`: [batch, out_size, out_size, kernel_size^2 * in_channels]."""
        padded = functional.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        kernel_size = self.kernel_size[0]
        stride = self.stride[0]
        extent = padded.shape[1] - kernel_size + 1
        shifted_inputs = []
        for row in range(kernel_size):
            for column in range(kernel_size):
                shifted_inputs.append(padded[:, row : row + extent : stride, column : column + extent : stride])
        return torch.cat(shifted_inputs, 3)


def enable_double_backward(model: nn.Module) -> None:
    """Disable Winograd convolutions in every `SpectralNormConv2d` of `model`. Their gradient is not differentiable."""
    for module in model.modules():
        if isinstance(module, SpectralNormConv2d):
            module.allows_winograd = False


def run_power_iteration(model: nn.Module) -> None:
    """Apply one power iteration to every `SpectralNormConv2d` in `model`."""
    for module in model.modules():
        if isinstance(module, SpectralNormConv2d):
            module.update_singular_vector()
