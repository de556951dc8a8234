"""The generator's convolution blocks.

Every convolution stores DM-GAN's 3x3 kernel as its parameter, and computes DM-GAN's result with fewer operations.
Features are [batch, channels, height, width], in channels-last memory format.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.layers import sparse_winograd
from mltgan.layers.average_pooling import apply_padded_avg_pool
from mltgan.layers.batch_norm_glu import apply_batch_norm_glu
from mltgan.layers.saved_tensors import is_eager_cpu_float32_with_grad
from mltgan.layers.winograd import winograd_conv2d

# Below these, Winograd's extra additions cost more than the multiplications that it saves.
WINOGRAD_MIN_CHANNELS = 64
FLOAT32_WINOGRAD_MIN_RESOLUTION = 16
BFLOAT16_WINOGRAD_MIN_RESOLUTION = 64
# From this many values per image, the memory that `apply_batch_norm_glu` saves is worth its extra operations.
BATCH_NORM_GLU_MIN_ELEMENTS = 2**20
# From this ratio of input channels to input pixels, transforming the kernel costs more than applying it.
TAPWISE_MIN_CHANNELS_PER_PIXEL = 1


def apply_glu(features: Tensor) -> Tensor:
    """Return `functional.glu(features, dim=1)`, preserving the channels-last memory format."""
    values, gates = features.chunk(2, 1)
    if torch.compiler.is_compiling():
        # The compiled backward pass of `glu` makes two float32 copies of the input.
        return values * gates.sigmoid()
    if features.is_cpu and features.shape[1] % 128 != 0:
        # The CPU kernel of `glu` falls back to scalar code on runs of fewer than 64 channels, which is 5x slower.
        return values * gates.contiguous(memory_format=torch.channels_last).sigmoid()
    return functional.glu(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def apply_tapwise_upsample_conv(features: Tensor, kernel: Tensor) -> Tensor:
    """Return nearest-neighbor 2x upsampling followed by `conv2d(kernel, padding=1)`, for a wide layer on few pixels.

    Each of the nine taps of `kernel` [out_channels, in_channels, 3, 3] is applied at the input resolution, and the
    results are then upsampled and summed. The kernel needs no transform.
    """
    tap_weights = kernel.permute(2, 3, 0, 1).flatten(0, 2)
    tap_outputs = functional.linear(features.permute(0, 2, 3, 1), tap_weights).unflatten(3, (3, 3, -1))
    upsampled = _upsample_and_sum_taps(tap_outputs.float(), dim=2)
    upsampled = _upsample_and_sum_taps(upsampled, dim=1)
    return upsampled.to(tap_outputs.dtype).permute(0, 3, 1, 2)


def _upsample_and_sum_taps(tap_outputs: Tensor, dim: int) -> Tensor:
    """Double dimension `dim` of `tap_outputs` [batch, height, width, ..., 3, channels], and sum its 3 taps."""
    previous_tap, center_tap, next_tap = tap_outputs.unbind(-2)
    trailing_padding = [0, 0] * (center_tap.ndim - 1 - dim)
    even_outputs = functional.pad(previous_tap, [*trailing_padding, 1, -1]) + center_tap + next_tap
    odd_outputs = previous_tap + center_tap + functional.pad(next_tap, [*trailing_padding, -1, 1])
    return torch.stack([even_outputs, odd_outputs], dim + 1).flatten(dim, dim + 1)


class ConvBatchNorm(nn.Module):
    """A 3x3 convolution with padding 1 and no bias, followed by BatchNorm."""

    upsamples = False

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, 3, 3))
        # `fuse_batch_norm` replaces the norm with a bias.
        self.norm: nn.BatchNorm2d | None = nn.BatchNorm2d(out_channels)
        self.bias: nn.Parameter | None = None
        self.has_winograd_weight = False

    def get_kernel(self) -> Tensor:
        """Return the 3x3 kernel that applies to the input of `forward`."""
        return self.weight

    def transform_kernel(self, kernel: Tensor) -> Tensor:
        """Convert a 3x3 kernel to the form that `convolve` takes."""
        return kernel

    def convolve(self, features: Tensor, transformed_kernel: Tensor) -> Tensor:
        return functional.conv2d(features, transformed_kernel, self.bias, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        if self.has_winograd_weight:
            # The first call of a custom operator imports the compiler, which takes over a second.
            return sparse_winograd.convolve_tiles(features, self.weight, self.bias, (3, 3), (1, 1), self.upsamples)
        if self.norm is None:
            return self.convolve(features, self.weight)
        return self.norm(self._dispatch_convolution(features, self.get_kernel()))

    def forward_with_glu(self, features: Tensor) -> Tensor:
        """Return `apply_glu(self(features))`."""
        if self.norm is None or not self.training or not is_eager_cpu_float32_with_grad(features):
            return apply_glu(self(features))
        features = self._dispatch_convolution(features, self.get_kernel())
        if features.shape[1:].numel() < BATCH_NORM_GLU_MIN_ELEMENTS:
            return apply_glu(self.norm(features))
        return apply_batch_norm_glu(features, self.norm)

    def _dispatch_convolution(self, features: Tensor, kernel: Tensor) -> Tensor:
        _, channels, resolution, _ = features.shape
        # These algorithms trade multiplications for additions, which is faster only on a CPU. In bfloat16,
        # multiplications are so fast that the compiler must also fuse the additions.
        is_float32 = sparse_winograd.is_cpu_float32(features)
        is_compiled = features.is_cpu and torch.compiler.is_compiling()
        is_wide = channels >= WINOGRAD_MIN_CHANNELS
        if is_float32 and is_wide and resolution >= FLOAT32_WINOGRAD_MIN_RESOLUTION:
            kernel = sparse_winograd.transform_kernel(kernel, self.upsamples)
            return sparse_winograd.sparse_winograd_conv2d(features, kernel, None, (3, 3), (1, 1), self.upsamples)
        if is_compiled and is_wide and resolution >= BFLOAT16_WINOGRAD_MIN_RESOLUTION:
            return winograd_conv2d(features, kernel, self.upsamples)
        prefers_tapwise = self.upsamples and channels >= TAPWISE_MIN_CHANNELS_PER_PIXEL * resolution**2
        if (is_float32 or is_compiled) and prefers_tapwise:
            return apply_tapwise_upsample_conv(features, kernel)
        return self.convolve(features, self.transform_kernel(kernel))

    @torch.no_grad()
    def fuse_batch_norm(self, dtype: torch.dtype, use_winograd: bool = False) -> None:
        """Fold BatchNorm's running statistics into the convolution, in place. The result is for inference only.

        With `use_winograd`, it runs only in float32 on a CPU, and cannot be traced.
        """
        norm: Any = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        kernel = self.get_kernel() * scale.view(-1, 1, 1, 1)
        self.has_winograd_weight = use_winograd and kernel.shape[1] >= WINOGRAD_MIN_CHANNELS
        if self.has_winograd_weight:
            kernel = sparse_winograd.transform_kernel(kernel, self.upsamples)
        else:
            kernel = self.transform_kernel(kernel)
        bias = norm.bias - norm.running_mean * scale
        self.weight = nn.Parameter(kernel.to(dtype), requires_grad=False)
        self.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
        self.norm = None


class DuplicatedInputConv(ConvBatchNorm):
    """Equals `ConvBatchNorm` on `cat([features, features], 1)`, by summing the two halves of the kernel."""

    def get_kernel(self) -> Tensor:
        first_half, second_half = self.weight.chunk(2, 1)
        return first_half + second_half


class UpsampleConv(ConvBatchNorm):
    """Equals nearest-neighbor 2x upsampling followed by `ConvBatchNorm`, with 4/9 of the multiplications.

    It is a stride-2 transposed convolution, whose 4x4 kernel is the sum of four shifted copies of the 3x3 kernel.
    """

    upsamples = True

    def transform_kernel(self, kernel: Tensor) -> Tensor:
        flipped_kernel = kernel.transpose(0, 1).flip(2, 3).contiguous(memory_format=torch.channels_last)
        return 4 * apply_padded_avg_pool(flipped_kernel, 2, stride=1, padding=1)

    def convolve(self, features: Tensor, transformed_kernel: Tensor) -> Tensor:
        return functional.conv_transpose2d(features, transformed_kernel, self.bias, stride=2, padding=1)


class UpsampleBlock(nn.Module):
    """DM-GAN's upBlock: 2x upsampling, convolution, BatchNorm and GLU.

    With a `gate_dim`, a gate in (0, 2) that is computed from the conditioned latent also scales each output channel.
    """

    def __init__(self, in_channels: int, out_channels: int, gate_dim: int | None) -> None:
        super().__init__()
        self.conv = UpsampleConv(in_channels, 2 * out_channels)
        self.channel_gate = nn.Linear(gate_dim, out_channels) if gate_dim else None

    def forward(self, features: Tensor, conditioned_latent: Tensor) -> Tensor:
        """Return [batch, out_channels, 2 * height, 2 * width]. `conditioned_latent` is [batch, gate_dim]."""
        features = self.conv.forward_with_glu(features)
        if self.channel_gate is None:
            return features
        gates = 2 * self.channel_gate(conditioned_latent).sigmoid()
        return features * gates[..., None, None]


class ResidualBlock(nn.Module):
    """DM-GAN's ResBlock: convolution, BatchNorm, GLU, convolution and BatchNorm, plus the input.

    With `duplicate_input`, the input has `channels / 2` channels and stands for `cat([features, features], 1)`.
    """

    def __init__(self, channels: int, duplicate_input: bool) -> None:
        super().__init__()
        self.duplicate_input = duplicate_input
        first_conv_class = DuplicatedInputConv if duplicate_input else ConvBatchNorm
        self.conv1 = first_conv_class(channels, 2 * channels)
        self.conv2 = ConvBatchNorm(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        residual = self.conv2(self.conv1.forward_with_glu(features))
        shortcut = torch.cat([features, features], 1) if self.duplicate_input else features
        return residual + shortcut


def fuse_batch_norms[Module: nn.Module](model: Module, dtype: torch.dtype, use_winograd: bool = False) -> Module:
    """Return a faster copy of `model` for inference only. See `ConvBatchNorm.fuse_batch_norm`."""
    fused_model = copy.deepcopy(model).eval().requires_grad_(False)
    for module in list(fused_model.modules()):
        if isinstance(module, ConvBatchNorm):
            module.fuse_batch_norm(dtype, use_winograd)
    return fused_model


def initialize_weights(model: nn.Module) -> None:
    """Apply DM-GAN's initialization: orthogonal weights, zero biases, and BatchNorm scales from N(1, 0.02^2)."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.normal_(module.weight, 1, 0.02)
        elif isinstance(module, nn.Linear | nn.Conv2d | ConvBatchNorm):
            nn.init.orthogonal_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
