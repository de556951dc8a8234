"""A Projected GAN discriminator (Sauer et al. 2021): small heads on frozen pretrained features.

It is the discriminator of the presets that train quickly. It takes the final stage's images only, and its
default loss is the hinge loss.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.backbones.base import FeatureLevel, PyramidBackbone
from mltgan.backbones.factory import load_backbone_weights
from mltgan.backbones.resnet import ResNet
from mltgan.backbones.timm_pyramid import build_timm_pyramid
from mltgan.config.gan_schema import GanConfig
from mltgan.encoder.damsm_loss import compute_word_losses
from mltgan.encoder.text_encoder import TextEmbeddings
from mltgan.gan.adversarial_loss import ADVERSARIAL_LOSSES
from mltgan.gan.diff_augment import apply_diff_augment
from mltgan.gan.discriminator import LEAKY_RELU_SLOPE, Discriminator, DiscriminatorBackbone, downsample_images
from mltgan.layers.contrastive_loss import compute_contrastive_losses, compute_cosine_similarities
from mltgan.layers.spectral_norm import SpectralNormConv2d
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.distributed import all_gather_with_grad, get_world_size

BUILT_IN_BACKBONE = "resnet18"  # Its levels are not mixed, and it needs no timm.
LOGIT_MAP_STRIDE = 16  # Of a CNN's heads, in the backbone's input pixels, before `extra_downsampling_layers`.
LOGIT_SCALE = 8  # The inverse temperature of the text contrastive loss.


def compute_text_contrastive_loss(predicted_embeddings: Tensor, sentence: Tensor, class_ids: Tensor) -> Tensor:
    """Return the symmetric InfoNCE loss between `predicted_embeddings` and `sentence`, both [batch, text_dim].

    Collective: all-gathers its three arguments, so every rank must call it.
    """
    global_predictions = all_gather_with_grad(predicted_embeddings)
    global_sentence = all_gather_with_grad(sentence)
    global_class_ids = all_gather_with_grad(class_ids)
    logits = LOGIT_SCALE * compute_cosine_similarities(global_predictions, global_sentence).float()
    return compute_contrastive_losses(logits, global_class_ids).mean()


class SplitBatchNorm(nn.BatchNorm2d):
    """BatchNorm with separate statistics for every `split_size` examples, so real and fake images can share a pass."""

    def __init__(self, channels: int, split_size: int) -> None:
        super().__init__(channels, track_running_stats=False)
        self.split_size = split_size

    def forward(self, features: Tensor) -> Tensor:
        normalize = super().forward
        return torch.cat([normalize(split) for split in features.split(self.split_size)])


class HeadOutput(NamedTuple):
    """The result of `DiscriminatorHead`."""

    logits: Tensor  # float32 [batch, 1, size, size]: positive where a patch is classified as real
    predicted_sentence: Tensor  # float32 [batch, text_dim]
    hidden: Tensor  # [batch, channels, size, size]


class DiscriminatorHead(nn.Module):
    """Classifies each patch as real or fake, and predicts the sentence embedding of the image's caption."""

    def __init__(self, body: nn.Module, logit_head: nn.Conv2d, text_dim: int) -> None:
        super().__init__()
        self.body = body
        self.logit_head = logit_head
        self.text_head = nn.Linear(logit_head.in_channels, text_dim)

    def forward(self, features: Tensor) -> HeadOutput:
        hidden = self.body(features)
        logits = self.logit_head(hidden).float()
        return HeadOutput(logits, self.text_head(hidden.mean((2, 3))).float(), hidden)


class ProjectedDiscriminator(Discriminator):
    """One `DiscriminatorHead` per feature level of `backbones`, which must be frozen and already on the device."""

    def __init__(self, backbones: Sequence[PyramidBackbone], config: GanConfig) -> None:
        super().__init__()
        self.backbones = tuple(backbones)  # A tuple is no submodule, which keeps the frozen weights out of checkpoints.
        self.config = config.discriminator
        if config.train.frechet_weight > 0:
            self.embedding_dims = tuple(backbone.embedding_dim for backbone in backbones)
        self.local_batch_size = config.train.batch_size // (get_world_size() * config.train.micro_batches)
        self.loss = ADVERSARIAL_LOSSES[config.train.adversarial_loss or "hinge"]
        text_dim = config.encoder.width
        projected_channels = 2 * self.config.width
        levels = [level for backbone in backbones for level in backbone.levels]

        # Projected GAN's cross-channel mixing: a fixed random 1x1 convolution per level.
        self.projections = nn.ModuleList()
        for level in levels:
            if self.config.random_projection:
                self.projections.append(nn.Conv2d(level.channels, projected_channels, 1, bias=False))
            else:
                self.projections.append(nn.Identity())
        self.projections.requires_grad_(False)

        self.feature_map_channels = tuple(
            projected_channels if self.config.random_projection else level.channels for level in levels
        )

        self.heads = nn.ModuleList()
        if self.config.pixel_head:
            pixel_body = DiscriminatorBackbone(config.generator.resolution, self.config.width)
            pixel_logit_head = SpectralNormConv2d(pixel_body.out_channels, 1, 3)
            self.heads.append(DiscriminatorHead(pixel_body, pixel_logit_head, text_dim))
        for level, channels in zip(levels, self.feature_map_channels, strict=True):
            body = self._build_body(level, channels)
            logit_head = self._build_conv(4 * self.config.width, 1, kernel_size=3, stride=1)
            self.heads.append(DiscriminatorHead(body, logit_head, text_dim))

        self.region_heads = nn.ModuleList()
        if self.config.word_weight > 0:
            for head in self._get_heads():
                self.region_heads.append(nn.Conv2d(head.logit_head.in_channels, text_dim, 1, bias=False))

    def extract_features(self, images: list[Tensor], augment_probability: Tensor | None) -> list[Tensor]:
        """Apply DiffAugment to the final stage's images, and return the input of each head, then any embeddings."""
        final_images = images[-1]
        if augment_probability is not None:
            final_images = apply_diff_augment(final_images, augment_probability)
        final_images = final_images.contiguous(memory_format=torch.channels_last)
        pyramids = [backbone.extract_levels(final_images) for backbone in self.backbones]
        levels = [level for pyramid in pyramids for level in pyramid.levels]
        features = [projection(level) for projection, level in zip(self.projections, levels, strict=True)]
        if self.embedding_dims:
            features += [pyramid.embedding for pyramid in pyramids]
        if self.config.pixel_head:
            return [final_images, *features]
        return features

    def get_embeddings(self, features: list[Tensor]) -> list[Tensor]:
        return features[len(self.heads) :]

    def get_feature_maps(self, features: list[Tensor]) -> list[Tensor]:
        return features[int(self.config.pixel_head) : len(self.heads)]

    def compute_discriminator_loss(
        self, real_features: list[Tensor], fake_features: list[Tensor], text: TextEmbeddings, class_ids: Tensor
    ) -> Tensor:
        """Sum over the heads of the adversarial loss and the real images' text losses.

        Collective: the text losses all-gather, so every rank must call it.
        """
        batch_size = len(class_ids)
        losses = []
        real_hidden_maps = []
        for head, real_level, fake_level in zip(self.heads, real_features, fake_features, strict=False):
            output = head(torch.cat([real_level, fake_level]))
            real_logits, fake_logits = output.logits.chunk(2)
            adversarial_loss = self.loss.real(real_logits).mean() + self.loss.fake(fake_logits).mean()
            text_loss = compute_text_contrastive_loss(output.predicted_sentence[:batch_size], text.sentence, class_ids)
            losses.append(adversarial_loss + self.config.contrastive_weight * text_loss)
            real_hidden_maps.append(output.hidden[:batch_size])
        if self.region_heads:
            losses.append(self._compute_word_loss(real_hidden_maps, text, class_ids))
        return torch.stack(losses).sum()

    def compute_generator_loss(self, fake_features: list[Tensor], text: TextEmbeddings, class_ids: Tensor) -> Tensor:
        """Sum over the heads of the fake images' text losses and the generator's adversarial loss.

        Collective: the text losses all-gather, so every rank must call it.
        """
        losses = []
        hidden_maps = []
        for head, fake_level in zip(self.heads, fake_features, strict=False):
            output = head(fake_level)
            text_loss = compute_text_contrastive_loss(output.predicted_sentence, text.sentence, class_ids)
            losses.append(self.config.contrastive_weight * text_loss + self.loss.generator(output.logits).mean())
            hidden_maps.append(output.hidden)
        if self.region_heads:
            losses.append(self._compute_word_loss(hidden_maps, text, class_ids))
        return torch.stack(losses).sum()

    def compute_scores(self, features: list[Tensor], text: TextEmbeddings) -> Tensor:
        """Sum over the heads of the mean logit of an image's patches."""
        head_scores = [head(level).logits.mean((1, 2, 3)) for head, level in zip(self.heads, features, strict=False)]
        return torch.stack(head_scores).sum(0)

    def compute_auxiliary_losses(self, fake_images: list[Tensor]) -> dict[str, Tensor]:
        """The earlier stages have no adversarial loss, so they get an L1 loss against the downsampled final image."""
        *earlier_images, final_images = fake_images
        stage_losses = []
        for images in earlier_images:
            target_images = downsample_images(final_images.detach(), images.shape[-1])
            stage_losses.append(functional.l1_loss(images, target_images))
        return {"earlier_stages": torch.stack(stage_losses).mean()}

    def _compute_word_loss(self, hidden_maps: list[Tensor], text: TextEmbeddings, class_ids: Tensor) -> Tensor:
        """Return DAMSM's word loss on regions that all heads predict together, weighted once per head."""
        grid_size = max(hidden.shape[-1] for hidden in hidden_maps)
        region_maps = []
        for region_head, hidden in zip(self.region_heads, hidden_maps, strict=True):
            region_maps.append(functional.interpolate(region_head(hidden), grid_size))
        regions = torch.stack(region_maps).mean(0).permute(0, 2, 3, 1).flatten(1, 2)
        word_loss = compute_word_losses(regions, text.words, text.padding_mask, class_ids).mean()
        return self.config.word_weight * len(self.heads) * word_loss

    def _get_heads(self) -> list[DiscriminatorHead]:
        return cast(list[DiscriminatorHead], list(self.heads))

    def _build_body(self, level: FeatureLevel, in_channels: int) -> nn.Module:
        """Return the blocks from a level to a head's hidden map. A CNN's level is downsampled to the logit map."""
        head_channels = 4 * self.config.width
        if level.is_tokens:
            return nn.Sequential(
                self._build_block(in_channels, head_channels, kernel_size=1, stride=1),
                self._build_block(head_channels, head_channels, kernel_size=3, stride=1),
            )
        blocks = []
        stride = level.stride
        while stride < LOGIT_MAP_STRIDE * 2**self.config.extra_downsampling_layers:
            stride *= 2
            out_channels = head_channels if stride >= LOGIT_MAP_STRIDE else head_channels // 2
            blocks.append(self._build_block(in_channels, out_channels, kernel_size=4, stride=2))
            in_channels = out_channels
        if not blocks:
            blocks.append(self._build_block(in_channels, head_channels, kernel_size=3, stride=1))
        return nn.Sequential(*blocks)

    def _build_block(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
        block = nn.Sequential(self._build_conv(in_channels, out_channels, kernel_size, stride))
        if self.config.normalization == "batch":
            block.append(SplitBatchNorm(out_channels, self.local_batch_size))
        block.append(nn.LeakyReLU(LEAKY_RELU_SLOPE, inplace=True))
        return block

    def _build_conv(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Conv2d:
        if self.config.normalization == "spectral":
            return SpectralNormConv2d(in_channels, out_channels, kernel_size, stride)
        return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=(kernel_size - 1) // 2)


def build_projected_discriminator(config: GanConfig, device_context: DeviceContext) -> ProjectedDiscriminator:
    """Build the discriminator of `discriminator.type=projected`, and load its backbones onto the device."""
    section = config.discriminator
    weights = section.backbone_weights or config.encoder.backbone_weights
    backbones = []
    for name in section.backbones:
        backbone: PyramidBackbone
        if name == BUILT_IN_BACKBONE:
            backbone = ResNet(section.backbone_image_size, load_backbone_weights(name, weights))
        else:
            backbone = build_timm_pyramid(
                name, weights, section.backbone_image_size, section.transformer_blocks, section.transformer_image_size
            )
        backbones.append(device_context.move_frozen_module(backbone))
    discriminator = ProjectedDiscriminator(backbones, config)
    if weights == "pretrained":
        discriminator.pretrained_backbones = tuple(section.backbones)
    return discriminator
