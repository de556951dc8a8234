"""Frozen timm models as feature pyramids for the projected discriminator."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.backbones.base import (
    FeatureLevel,
    FeaturePyramid,
    PyramidBackbone,
    fuse_frozen_batch_norms,
    get_normalization_buffers,
)
from mltgan.backbones.pretrained_weights import WEIGHTS_FILE, PretrainedWeights
from mltgan.common.errors import UserError
from mltgan.config.gan_schema import BackboneWeights

TRANSFORMER_LEVEL_COUNT = 4
MIXED_CHANNELS_BY_STRIDE = {4: 64, 8: 128, 16: 256, 32: 512}  # Projected GAN's.
EVALUATION_ONLY_FAMILY = "dinov2"

_PINNED_WEIGHTS = (
    PretrainedWeights(
        "timm/vit_small_patch16_224.dino",
        revision="10e440b8a34dfd657a90f2fcaa988c6b6a2f0da4",
        sha256="8d4795b8e4e327c6d841e15a2e3e6d88c45346256a43f8cdae8c26d92c806f7a",
    ),
    PretrainedWeights(
        "timm/efficientnet_lite0.ra_in1k",
        revision="29046ba6cc39eacfd5c7e6ffc1ae6188cfaa7609",
        sha256="96c33bc4ce15e6f834b0f7da41d4bae33547fff1e88e0ba1e812a148693d5dd4",
    ),
)


class _TimmPyramid(PyramidBackbone):
    scale: Tensor
    shift: Tensor

    def __init__(self, network: Any, image_size: int) -> None:
        super().__init__(image_size)
        self.network = network
        mean, std = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
        for name, buffer in get_normalization_buffers(mean, std).items():
            self.register_buffer(name, buffer)


class TransformerPyramid(_TimmPyramid):
    """The patch tokens of a ViT, each plus the class token, after evenly spaced blocks of the first `block_count`.

    These are the features of StyleGAN-T's discriminator (Sauer et al. 2023).
    """

    def __init__(self, network: Any, image_size: int, block_count: int | None) -> None:
        super().__init__(network, image_size)
        network.blocks = network.blocks[:block_count]
        depth = len(network.blocks)
        level_count = min(TRANSFORMER_LEVEL_COUNT, depth)
        self.block_indices = [depth * (level + 1) // level_count - 1 for level in range(level_count)]
        self.levels = [FeatureLevel(network.embed_dim, network.patch_embed.patch_size[0], is_tokens=True)] * level_count
        self.embedding_dim = network.head_hidden_size

    def extract_levels(self, images: Tensor) -> FeaturePyramid:
        images = functional.interpolate(images.float(), self.image_size, mode="bilinear", antialias=True)
        output, intermediates = self.network.forward_intermediates(
            self.preprocess(images * self.scale + self.shift),
            self.block_indices,
            return_prefix_tokens=True,
            output_fmt="NLC",
        )
        levels = []
        for tokens in intermediates:
            if self.network.num_prefix_tokens:
                patch_tokens, prefix_tokens = tokens
                tokens = patch_tokens + prefix_tokens[:, :1]
            levels.append(tokens.unflatten(1, self.network.patch_embed.grid_size).permute(0, 3, 1, 2))
        return FeaturePyramid(levels, self.network.forward_head(output, pre_logits=True))


class MixedPyramid(_TimmPyramid):
    """A hierarchical network's maps at strides 4 to 32, after Projected GAN's cross-channel and cross-scale mixing.

    The mixing is by fixed random 1x1 convolutions. Without it, a discriminator attends to a few features only.
    """

    def __init__(self, network: Any, image_size: int, name: str) -> None:
        super().__init__(network, image_size)
        with torch.no_grad():
            output, feature_maps = network.forward_intermediates(torch.zeros(1, 3, image_size, image_size))
            self.embedding_dim = network.forward_head(output, pre_logits=True).shape[1]
        index_by_stride = _index_last_map_per_stride(feature_maps, image_size)
        if not index_by_stride:
            raise UserError(f"discriminator.backbones: {name} has no feature map at a stride of 4, 8, 16 or 32.")
        self.map_indices = list(index_by_stride.values())
        self.levels = [FeatureLevel(MIXED_CHANNELS_BY_STRIDE[stride], stride) for stride in index_by_stride]
        self.channel_mixers = nn.ModuleList(
            nn.Conv2d(feature_maps[index].shape[1], level.channels, 1)
            for index, level in zip(self.map_indices, self.levels, strict=True)
        )
        self.scale_mixers = nn.ModuleList(
            nn.Conv2d(coarse.channels, fine.channels, 1) for fine, coarse in pairwise(self.levels)
        )

    def extract_levels(self, images: Tensor) -> FeaturePyramid:
        output, feature_maps = self.network.forward_intermediates(
            self.preprocess(images * self.scale + self.shift), self.map_indices
        )
        levels = [mixer(feature_map) for mixer, feature_map in zip(self.channel_mixers, feature_maps, strict=True)]
        for index in reversed(range(len(self.scale_mixers))):
            coarse_level = self.scale_mixers[index](levels[index + 1])
            levels[index] = levels[index] + functional.interpolate(coarse_level, levels[index].shape[2:])
        return FeaturePyramid(levels, self.network.forward_head(output, pre_logits=True))


def _index_last_map_per_stride(feature_maps: Sequence[Tensor], image_size: int) -> dict[int, int]:
    index_by_stride = {}
    for stride in MIXED_CHANNELS_BY_STRIDE:
        for index, feature_map in enumerate(feature_maps):
            if feature_map.shape[-1] == -(-image_size // stride):
                index_by_stride[stride] = index
    return index_by_stride


def build_timm_pyramid(
    name: str,
    weights: BackboneWeights,
    image_size: int,
    block_count: int | None,
    transformer_image_size: int | None = None,
) -> PyramidBackbone:
    """Return the frozen timm model `name`, such as `vit_small_patch16_224.dino`, on the CPU.

    Random weights and the mixing convolutions come from a fixed seed, so checkpoints need not store them.
    """
    import timm  # The import takes seconds, and only training needs it.

    if EVALUATION_ONLY_FAMILY in name:
        raise UserError(f"discriminator.backbones: training against {name} would invalidate FD-DINOv2. Choose another.")
    if name not in timm.list_pretrained():
        raise UserError(
            f"discriminator.backbones: {name!r} is neither resnet18 nor a pretrained timm model. Give the architecture "
            "and its tag, as in efficientnet_lite0.ra_in1k. timm.list_pretrained() lists them."
        )
    options: dict[str, Any] = {"num_classes": 0}
    if timm.get_pretrained_cfg(name).fixed_input_size:  # type: ignore[union-attr]
        image_size = transformer_image_size or image_size
        options["img_size"] = image_size
    if weights == "pretrained":
        weights_path = _get_weights(name).get_directory() / WEIGHTS_FILE
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights_path), "custom_load": False}}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = timm.create_model(name, **options).eval()
        # Other families may register a pre-activation BatchNorm directly after a convolution that it does not follow.
        if isinstance(network, timm.models.EfficientNet):
            fuse_frozen_batch_norms(network)
        torch.default_generator.manual_seed(0)
        pyramid: PyramidBackbone
        if isinstance(network, timm.models.VisionTransformer):
            pyramid = TransformerPyramid(network, image_size, block_count)
        elif hasattr(network, "forward_intermediates"):
            pyramid = MixedPyramid(network, image_size, name)
        else:
            raise UserError(f"discriminator.backbones: timm does not expose the feature maps of {name}.")
    return pyramid.eval().requires_grad_(False)


def _get_weights(name: str) -> PretrainedWeights:
    repository = f"timm/{name}"
    pinned_weights = {weights.repository: weights for weights in _PINNED_WEIGHTS}
    return pinned_weights.get(repository, PretrainedWeights(repository, revision=None, sha256=None))
