"""The interface of image backbones, and the construction of frozen ones."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from mltgan.backbones.state_dicts import StateDict, add_missing_batch_counters
from mltgan.common.errors import UserError
from mltgan.runtime.meta_device import use_meta_device

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class BackboneFeatures(NamedTuple):
    """A backbone's local and global features."""

    regions: Tensor  # [batch, region_channels, height, width]
    pooled: Tensor  # [batch, pooled_channels]


class Backbone(nn.Module):
    """Maps images [batch, 3, height, width] in [-1, 1] to `BackboneFeatures`, in the dtype of its parameters.

    Images of any resolution are accepted, and are resized to `image_size`. A registered backbone's constructor takes
    `image_size` and `state_dict`, which is the result of `load_pretrained_weights`, or None for random weights.
    """

    region_channels: int
    pooled_channels: int

    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.image_size = image_size

    @classmethod
    def load_pretrained_weights(cls) -> StateDict:
        """Return the constructor's `state_dict` for `backbone_weights=pretrained`."""
        raise UserError(
            f"{cls.__name__} does not define load_pretrained_weights. Pass --set encoder.backbone_weights=random."
        )

    def preprocess(self, images: Tensor) -> Tensor:
        """Resize `images` to `image_size`, and convert them to the parameters' dtype and to channels-last."""
        if images.shape[2:] != (self.image_size, self.image_size):
            images = functional.interpolate(images.float(), self.image_size, mode="bilinear", align_corners=True)
        dtype = next(self.parameters()).dtype
        return images.to(dtype, memory_format=torch.channels_last)


class FeatureLevel(NamedTuple):
    """The shape of one feature map of a `PyramidBackbone`."""

    channels: int
    stride: int  # Input pixels per position, along each side.
    is_tokens: bool = False  # Whether the positions are a transformer's tokens, which attend to the whole image.


class FeaturePyramid(NamedTuple):
    """The result of `PyramidBackbone.extract_levels`."""

    levels: list[Tensor]  # Per entry of `PyramidBackbone.levels`: [batch, channels, height, width]
    embedding: Tensor  # [batch, embedding_dim]: of the whole image


class PyramidBackbone(Backbone):
    """A backbone with several feature maps, on which the projected discriminator has its heads."""

    levels: Sequence[FeatureLevel]
    embedding_dim: int

    def extract_levels(self, images: Tensor) -> FeaturePyramid:
        raise NotImplementedError


def get_normalization_buffers(mean: Sequence[float], std: Sequence[float]) -> StateDict:
    """Return `scale` and `shift`, each [3, 1, 1], such that `images * scale + shift` normalizes images in [-1, 1].

    `mean` and `std` are per channel, for pixels in [0, 1].
    """
    channel_mean = torch.tensor(mean).view(3, 1, 1)
    channel_std = torch.tensor(std).view(3, 1, 1)
    return {"scale": 0.5 / channel_std, "shift": (0.5 - channel_mean) / channel_std}


def build_frozen_network(build_network: Callable[[], nn.Module], state_dict: Mapping[str, Tensor] | None) -> nn.Module:
    """Build a network in eval mode, without gradients, and with each BatchNorm fused into its convolution.

    Fusing saves a pass over every activation, and leaves no running statistics that training could update.

    Args:
        build_network: Constructs the architecture.
        state_dict: The weights, or None for random weights from a fixed seed. Unused keys are ignored, and a missing
            key raises `KeyError`.
    """
    if state_dict is None:
        network = _build_with_random_weights(build_network)
    else:
        network = _build_from_state_dict(build_network, state_dict)
    fuse_frozen_batch_norms(network.eval())
    return network.requires_grad_(False)


def _build_with_random_weights(build_network: Callable[[], nn.Module]) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = build_network()
        for module in network.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)  # Keeps activations out of the slow subnormal range.
    return network


def _build_from_state_dict(build_network: Callable[[], nn.Module], state_dict: Mapping[str, Tensor]) -> nn.Module:
    with use_meta_device():
        network = build_network()
    complete_state_dict = add_missing_batch_counters(state_dict, network)
    network.load_state_dict({key: complete_state_dict[key].float() for key in network.state_dict()}, assign=True)
    return network


def fuse_frozen_batch_norms(network: nn.Module) -> None:
    """Fold each BatchNorm into the convolution that is registered before it. timm's keeps its activation, `act`."""
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (name, module), (next_name, next_module) in pairwise(children):
            if isinstance(module, nn.Conv2d) and isinstance(next_module, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(module, next_module))
                setattr(parent, next_name, getattr(next_module, "act", nn.Identity()))
