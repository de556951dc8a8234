"""The base class of the discriminators, and the blocks that they share."""

from abc import ABC, abstractmethod
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from mltgan.common.errors import UserError
from mltgan.encoder.text_encoder import TextEmbeddings
from mltgan.layers.spectral_norm import SpectralNormConv2d

LEAKY_RELU_SLOPE = 0.2


class Discriminator(nn.Module, ABC):
    """A discriminator and its adversarial losses. `GanTrainingTask` uses only the methods below.

    Every batch is this rank's slice of the global batch. `text` encodes the captions, and examples with equal
    `class_ids` [batch] must not be each other's negatives. Every rank calls each method, so it may run collectives.
    No method may synchronize with the device (`.item()`, indexing by a mask), because a CUDA graph can capture it.

    Attributes:
        pretrained_backbones: The pretrained networks that it uses. The model file records them, so that `score` can
            report which metrics are not independent of training.
        embedding_dims: The sizes of the results of `get_embeddings`.
        feature_map_channels: Those of the results of `get_feature_maps`.
    """

    pretrained_backbones: tuple[str, ...] = ()
    embedding_dims: tuple[int, ...] = ()
    feature_map_channels: tuple[int, ...] = ()

    @abstractmethod
    def extract_features(self, images: list[Tensor], augment_probability: Tensor | None) -> list[Tensor]:
        """Return the inputs of the trainable layers, which may be `images` itself.

        `images` has one batch [batch, 3, size, size] in [-1, 1] per generator stage, lowest resolution first.
        `augment_probability` is DiffAugment's scalar probability, or None if that is 0.

        This must use no trainable parameter, because one call on the fake images serves both updates of a step.
        """

    @abstractmethod
    def compute_discriminator_loss(
        self, real_features: list[Tensor], fake_features: list[Tensor], text: TextEmbeddings, class_ids: Tensor
    ) -> Tensor:
        """Return the discriminator's scalar loss. The features are results of `extract_features`."""

    @abstractmethod
    def compute_generator_loss(self, fake_features: list[Tensor], text: TextEmbeddings, class_ids: Tensor) -> Tensor:
        """Return the generator's scalar adversarial loss. `fake_features` is a result of `extract_features`."""

    def compute_scores(self, features: list[Tensor], text: TextEmbeddings) -> Tensor:
        """Return each example's sum of logits [batch], which R1 differentiates. It must run no collective."""
        raise UserError(f"{type(self).__name__} does not define compute_scores, which R1 needs. Set train.r1_weight=0.")

    def get_embeddings(self, features: list[Tensor]) -> list[Tensor]:
        """Return the entries of `features` that embed whole images, each [batch, dim], for `train.frechet_weight`."""
        return []

    def get_feature_maps(self, features: list[Tensor]) -> list[Tensor]:
        """Return the entries of `features` that are a frozen network's maps, with the most abstract one last.

        `train.patch_frechet_weight` and `train.reconstruction_weight` apply to them.
        """
        return []

    def compute_auxiliary_losses(self, fake_images: list[Tensor]) -> dict[str, Tensor]:
        """Return further generator losses by log key, such as one for the stages that have no adversarial loss."""
        return {}


def downsample_images(images: Tensor, resolution: int) -> Tensor:
    """Resize square `images` or feature maps to [batch, channels, resolution, resolution], with antialiasing."""
    if images.shape[-1] == resolution:
        return images
    return functional.interpolate(images, resolution, mode="bilinear", antialias=True)


def build_downsample_block(in_channels: int, out_channels: int) -> nn.Module:
    """Return a spectrally normalized 4x4 convolution with stride 2, and LeakyReLU."""
    conv = SpectralNormConv2d(in_channels, out_channels, 4, stride=2)
    return nn.Sequential(conv, nn.LeakyReLU(LEAKY_RELU_SLOPE, inplace=True))


def build_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    """Return a spectrally normalized 3x3 convolution, and LeakyReLU."""
    conv = SpectralNormConv2d(in_channels, out_channels, 3)
    return nn.Sequential(conv, nn.LeakyReLU(LEAKY_RELU_SLOPE, inplace=True))


class DiscriminatorBackbone(nn.Sequential):
    """DM-GAN's network from images [batch, 3, resolution, resolution] to features [batch, out_channels, 4, 4].

    The channels double at each downsampling block. Further blocks then halve them, down to `8 * base_channels`.
    """

    def __init__(self, resolution: int, base_channels: int) -> None:
        downsample_count = (resolution // 4).bit_length() - 1
        level_channels = [base_channels * 2**level for level in range(downsample_count)]
        blocks = []
        for in_channels, out_channels in pairwise([3, *level_channels]):
            blocks.append(build_downsample_block(in_channels, out_channels))
        channels = level_channels[-1]
        while channels > 8 * base_channels:
            blocks.append(build_conv_block(channels, channels // 2))
            channels //= 2
        super().__init__(*blocks)
        self.out_channels = channels
