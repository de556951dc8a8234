"""Efficient channel attention (ECA, Wang et al. 2020)."""

from torch import Tensor, nn


class ChannelAttention(nn.Module):
    """Scales each channel by a sigmoid gate on the means of the `kernel_size` channels centered on it."""

    def __init__(self, kernel_size: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv1d(1, 1, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Gate `features` [batch, positions, channels] or [batch, channels]. The result has the same shape."""
        sequence = features if features.ndim == 3 else features[:, None]
        channel_means = sequence.mean(1, keepdim=True)
        gates = self.conv(channel_means).sigmoid()
        return (sequence * gates).view_as(features)
