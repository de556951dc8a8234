"""The trainable half of the image encoder: projections from a frozen backbone's features to the text's space."""

from typing import NamedTuple

from torch import Tensor, nn

from mltgan.backbones.base import BackboneFeatures
from mltgan.layers.eca import ChannelAttention


class ImageEmbeddings(NamedTuple):
    """The result of `ImageEncoder`."""

    regions: Tensor  # [batch, regions, text_dim]: one embedding per cell of the backbone's feature map
    pooled: Tensor  # [batch, text_dim]: the global image embedding


class ImageEncoder(nn.Module):
    """The two linear layers of AttnGAN's CNN_ENCODER, each followed by optional channel attention."""

    def __init__(self, region_channels: int, pooled_channels: int, text_dim: int, use_channel_attention: bool) -> None:
        super().__init__()
        self.region_projection = nn.Linear(region_channels, text_dim, bias=False)
        self.global_projection = nn.Linear(pooled_channels, text_dim)
        self.channel_attention = ChannelAttention() if use_channel_attention else nn.Identity()
        nn.init.uniform_(self.region_projection.weight, -0.1, 0.1)
        nn.init.uniform_(self.global_projection.weight, -0.1, 0.1)

    def forward(self, features: BackboneFeatures) -> ImageEmbeddings:
        """Project `features` of any float dtype."""
        return ImageEmbeddings(self.project_regions(features.regions.float()), self.project_pooled(features.pooled))

    def project_regions(self, regions: Tensor) -> Tensor:
        """Map `regions` [batch, region_channels, height, width] to [batch, height * width, text_dim]."""
        return self.channel_attention(self.region_projection(regions.flatten(2).mT))

    def project_pooled(self, pooled: Tensor) -> Tensor:
        """Map `pooled` [batch, pooled_channels] to [batch, text_dim]."""
        return self.channel_attention(self.global_projection(pooled.float()))
