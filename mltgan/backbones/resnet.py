"""Frozen ResNets (He et al. 2016), for the image encoder, the projected discriminator and MCB."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from torch import Tensor, nn

from mltgan.backbones.base import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    BackboneFeatures,
    FeatureLevel,
    FeaturePyramid,
    PyramidBackbone,
    build_frozen_network,
    get_normalization_buffers,
)
from mltgan.backbones.pretrained_weights import RESNET
from mltgan.backbones.state_dicts import StateDict

ResNetArchitecture = Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]
ARCHITECTURES: tuple[ResNetArchitecture, ...] = get_args(ResNetArchitecture)


class ResNet(PyramidBackbone):
    """A frozen ResNet without its classifier. `levels` and `region_channels` are ResNet-18's.

    Args:
        image_size: The input resolution.
        state_dict: Weights with torchvision's keys, or None for fixed random ones.
        architecture: The name of the model in torchvision.
    """

    levels = (FeatureLevel(64, stride=4), FeatureLevel(128, stride=8), FeatureLevel(256, stride=16))
    region_channels = embedding_dim = levels[2].channels
    pooled_channels = 512
    scale: Tensor
    shift: Tensor

    def __init__(
        self, image_size: int, state_dict: Mapping[str, Tensor] | None, architecture: ResNetArchitecture = "resnet18"
    ) -> None:
        import torchvision  # The import takes two seconds, and sampling does not need it.

        super().__init__(image_size)
        network: Any = build_frozen_network(getattr(torchvision.models, architecture), state_dict)
        self.pooled_channels = network.fc.in_features
        # Max pooling commutes with the ReLU, which then processes a quarter of the values.
        first_stage = nn.Sequential(network.conv1, network.maxpool, nn.ReLU(), network.layer1)
        self.stages = nn.ModuleList([first_stage, network.layer2, network.layer3, network.layer4])
        for name, buffer in get_normalization_buffers(IMAGENET_MEAN, IMAGENET_STD).items():
            self.register_buffer(name, buffer)

    @classmethod
    def load_pretrained_weights(cls) -> StateDict:
        """Return ResNet-18's ImageNet weights."""
        return RESNET.load()

    def extract_pyramid(self, images: Tensor, depth: int) -> list[Tensor]:
        """Return the feature maps of the first `depth` stages (1 to 4), at 1/4, 1/8, ... of `image_size`."""
        features = self.preprocess(images * self.scale + self.shift)
        pyramid = []
        for stage in self.stages[:depth]:
            features = stage(features)
            pyramid.append(features)
        return pyramid

    def extract_levels(self, images: Tensor) -> FeaturePyramid:
        levels = self.extract_pyramid(images, len(self.levels))
        return FeaturePyramid(levels, levels[-1].mean((2, 3)))

    def forward(self, images: Tensor) -> BackboneFeatures:
        """Return the third stage's feature map, at 1/16 of `image_size`, and the last stage's spatial mean."""
        pyramid = self.extract_pyramid(images, depth=4)
        return BackboneFeatures(regions=pyramid[2], pooled=pyramid[3].mean((2, 3)))


class DeepResNet(ResNet):
    """A `ResNet` whose regions come from the last stage."""

    def forward(self, images: Tensor) -> BackboneFeatures:
        """Return the last stage's feature map, at 1/32 of `image_size`, and its spatial mean."""
        regions = self.extract_pyramid(images, depth=4)[-1]
        return BackboneFeatures(regions, pooled=regions.mean((2, 3)))
