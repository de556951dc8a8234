"""Average pooling with explicit zero padding."""

from torch import Tensor
from torch.nn import functional


def apply_padded_avg_pool(features: Tensor, kernel_size: int, stride: int, padding: int) -> Tensor:
    """Return `avg_pool2d(features, kernel_size, stride, padding)` for `features` [batch, channels, height, width].

    The padding is a separate operation, because torch's CUDA backward pass for channels-last features is suspected of
    ignoring the `padding` argument (see "Checking a GPU" in docs/clusters.md).
    """
    padded = functional.pad(features, [padding] * 4)
    return functional.avg_pool2d(padded, kernel_size, stride)
