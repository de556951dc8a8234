"""A frozen convolution followed by ReLU, which cuDNN runs as one kernel."""

import torch
from torch import Tensor, nn


def apply_conv_relu(conv: nn.Conv2d, features: Tensor) -> Tensor:
    """Return `relu(conv(features))`, for a frozen `conv`. Unfused, its bias and ReLU take a third of a GPU's time."""
    # ROCm also has `is_cuda` tensors, but no cuDNN. The fused operator has no gradient, and ignores autocast.
    has_cudnn = features.is_cuda and torch.version.cuda is not None
    is_float32 = features.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    if has_cudnn and is_float32 and not features.requires_grad and not torch.compiler.is_compiling():
        assert isinstance(conv.padding, tuple)
        return torch.cudnn_convolution_relu(
            features, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups
        )
    return conv(features).relu_()
