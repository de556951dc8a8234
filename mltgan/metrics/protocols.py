"""The feature networks of the metrics, each with its preprocessing."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from pytorch_fid.inception import FID_WEIGHTS_URL
from torch import Tensor, nn
from torch.nn import functional

from mltgan.backbones.base import IMAGENET_MEAN, IMAGENET_STD, Backbone
from mltgan.backbones.inception import Inception, build_pytorch_fid_inception, build_torchvision_inception
from mltgan.backbones.pretrained_weights import (
    DINOV2,
    INCEPTION,
    WEIGHTS_DIRECTORY_VARIABLE,
    hash_weights_file,
    read_state_dict,
)
from mltgan.backbones.sentence_encoder import load_transformer
from mltgan.common.errors import UserError
from mltgan.common.files import PathLike
from mltgan.common.paths import expand_path
from mltgan.metrics.preprocessors import (
    INCEPTION_IMAGE_SIZE,
    PillowResize,
    Preprocessor,
    compute_color_histogram,
    preprocess_for_dinov2,
    preprocess_for_pytorch_fid,
)

# These strings are data: do not reword them. They are stored in .npz files and scores.json, and compared with the
# current ones, so a change makes every saved statistics file invalid. They are also part of the feature cache's keys,
# and network names are looked up in a model file's `training.backbones`.
INCEPTION_NETWORK = "inception_v3"
PYTORCH_FID_NETWORK = "pytorch-fid inception"
DINOV2_NETWORK = "dinov2-small"
COLOR_HISTOGRAM_NETWORK = "colour histogram"
RESNET_NETWORK = "resnet18"
ALBEF_NETWORK = "albef"
DMGAN_PREPROCESSING = "Pillow bilinear to 299; (x std + mean - 0.5) / 0.5"
PYTORCH_FID_PREPROCESSING = "torch bilinear to 299; [-1, 1]"
INCEPTION_LOGITS_PREPROCESSING = "Pillow bilinear to 299; [-1, 1]; logits"
CUSTOM_CLASSIFIER_PREPROCESSING = "Pillow bilinear to 299; [0, 1]"
SIGNED_RANGE_PREPROCESSING = "Pillow bilinear to {image_size}; [-1, 1]"
DINOV2_PREPROCESSING = "Pillow bicubic to 224; ImageNet's scaling"
COLOR_HISTOGRAM_PREPROCESSING = "125 bins over the middle"

TENSORFLOW_CLASS_COUNT = 1008
PYTORCH_FID_SHA256_PREFIX = "6726825d"  # By torch.hub's convention, it is part of the released file's name.


@dataclass(frozen=True)
class FeatureExtractorSpec:
    """A network and its preprocessing, which together map an image to a feature vector.

    Attributes:
        network: The network's name.
        weights_sha256: Identifies its weights. None if they are unknown, which disables the feature cache.
        preprocessing: Identifies the resizing and the normalization.
        preprocess: Maps an RGB image to the network's input, usually uint8 [height, width, 3]. It runs in workers,
            and uses NumPy: with torch, each would start its own thread pool and slow the network by a quarter.
        build_network: Returns the module, from a batch of inputs to [batch, feature_dim]. It is not called if all
            features are cached.
    """

    network: str
    weights_sha256: str | None
    preprocessing: str
    preprocess: Preprocessor
    build_network: Callable[[], nn.Module]

    def get_identity(self) -> dict[str, str | None]:
        """Return the values that determine the features, as .npz files store them."""
        return {"network": self.network, "weights_sha256": self.weights_sha256, "preprocessing": self.preprocessing}


@dataclass(frozen=True)
class FidProtocol:
    """The Inception features of FID, KID, precision and recall.

    Attributes:
        name: The value of `--protocol`.
        spec: The network and its preprocessing.
        load_classifier_weight: Returns the weight of that network's final layer, [class_count, 2048].
        has_reference_weights: Whether the weights are those that the protocol's published scores used.
        provides_inception_score: Whether IS uses these features and that layer's weight, without its bias.
    """

    name: str
    spec: FeatureExtractorSpec
    load_classifier_weight: Callable[[], Tensor]
    has_reference_weights: bool = True
    provides_inception_score: bool = False


class NormalizedNetwork(nn.Module):
    """Takes uint8 [batch, height, width, 3], and runs `network` on (images / 255 - mean) / std, channels first.

    Normalizing on the device quarters the bytes that are copied to it. The defaults give pixels in [-1, 1].
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float] = (0.5,), std: Sequence[float] = (0.5,)) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images_uint8: Tensor) -> Tensor:
        return self.network((images_uint8.permute(0, 3, 1, 2) / 255 - self.mean) / self.std)


class PooledFeatures(nn.Module):
    """Outputs a backbone's pooled features, [batch, pooled_channels]."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images).pooled


class ClassifierLogits(nn.Module):
    """Outputs the logits [batch, class_count] of the `fc` layer in `state_dict`, on a backbone's pooled features."""

    def __init__(self, backbone: Backbone, state_dict: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.backbone = backbone
        self.weight = nn.Parameter(state_dict["fc.weight"].float())
        self.bias = nn.Parameter(state_dict["fc.bias"].float())

    def forward(self, images: Tensor) -> Tensor:
        return functional.linear(self.backbone(images).pooled, self.weight, self.bias)


class Dinov2ClassToken(nn.Module):
    """Outputs DINOv2-small's class token, [batch, 384]."""

    def __init__(self) -> None:
        super().__init__()
        self.model = load_transformer(DINOV2)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).pooler_output


def load_fid_protocol(name: str, weights_path: PathLike | None = None) -> FidProtocol:
    """Return the protocol `name`. For `pytorch-fid`, this downloads the weights unless `weights_path` is given."""
    if name not in FID_PROTOCOL_LOADERS:
        raise UserError(f"Unknown protocol {name!r}. Use {' or '.join(FID_PROTOCOL_LOADERS)}.")
    return FID_PROTOCOL_LOADERS[name](weights_path)


def build_classifier_spec(classifier: PathLike | nn.Module | None) -> FeatureExtractorSpec:
    """Return the spec of the logits for IS.

    Args:
        classifier: None for ImageNet's InceptionV3, the path of another InceptionV3's state dict, or any module that
            maps images [batch, 3, 299, 299] in [0, 1] to logits.
    """
    if isinstance(classifier, nn.Module):
        return FeatureExtractorSpec(
            network=type(classifier).__name__,
            weights_sha256=None,
            preprocessing=CUSTOM_CLASSIFIER_PREPROCESSING,
            preprocess=PillowResize(INCEPTION_IMAGE_SIZE),
            build_network=lambda: NormalizedNetwork(classifier, mean=(0.0,), std=(1.0,)),
        )
    preprocess = PillowResize(INCEPTION_IMAGE_SIZE)
    if not classifier:
        return FeatureExtractorSpec(
            INCEPTION_NETWORK, INCEPTION.sha256, INCEPTION_LOGITS_PREPROCESSING, preprocess, _build_imagenet_classifier
        )
    path = expand_path(classifier)
    return FeatureExtractorSpec(
        path.name, hash_weights_file(path), INCEPTION_LOGITS_PREPROCESSING, preprocess, partial(_load_classifier, path)
    )


def build_backbone_spec(
    network: str, weights_sha256: str | None, image_size: int, build_backbone: Callable[[], Backbone]
) -> FeatureExtractorSpec:
    """Return the spec of a backbone's pooled features."""
    return build_module_spec(network, weights_sha256, image_size, lambda: PooledFeatures(build_backbone()))


def build_module_spec(
    network: str, weights_sha256: str | None, image_size: int, build_network: Callable[[], nn.Module]
) -> FeatureExtractorSpec:
    """Return the spec of a module that takes images [batch, 3, image_size, image_size] in [-1, 1]."""
    preprocessing = SIGNED_RANGE_PREPROCESSING.format(image_size=image_size)
    return FeatureExtractorSpec(
        network, weights_sha256, preprocessing, PillowResize(image_size), lambda: NormalizedNetwork(build_network())
    )


def list_related_networks(network: str, training_networks: Sequence[str]) -> list[str]:
    """Return the other pretrained `training_networks` whose use in training biases a metric on `network`.

    Every pretrained network that a run can use has seen ImageNet, as has every metric's network but DINOv2. That one
    is related to DINO.
    """
    other_networks = [name for name in training_networks if name != network]
    if network == DINOV2_NETWORK:
        return [name for name in other_networks if "dino" in name.lower()]
    return other_networks


def _load_dmgan_protocol(weights_path: PathLike | None) -> FidProtocol:
    if weights_path:
        raise UserError(
            f"--weights applies to --protocol pytorch-fid. For a local InceptionV3, set {WEIGHTS_DIRECTORY_VARIABLE}."
        )
    preprocess = PillowResize(INCEPTION_IMAGE_SIZE)
    spec = FeatureExtractorSpec(
        INCEPTION_NETWORK, INCEPTION.sha256, DMGAN_PREPROCESSING, preprocess, _build_imagenet_features
    )
    return FidProtocol("dmgan", spec, lambda: INCEPTION.load()["fc.weight"])


def _load_pytorch_fid_protocol(weights_path: PathLike | None) -> FidProtocol:
    path = expand_path(weights_path) if weights_path else _download_pytorch_fid_weights()
    sha256 = hash_weights_file(path)
    build_network = partial(_load_pytorch_fid_features, path)
    return FidProtocol(
        "pytorch-fid",
        FeatureExtractorSpec(
            PYTORCH_FID_NETWORK, sha256, PYTORCH_FID_PREPROCESSING, preprocess_for_pytorch_fid, build_network
        ),
        load_classifier_weight=lambda: read_state_dict(path)["fc.weight"],
        has_reference_weights=sha256.startswith(PYTORCH_FID_SHA256_PREFIX),
        provides_inception_score=True,
    )


def _download_pytorch_fid_weights() -> Path:
    """Return the path of pytorch-fid's weights in `MLTGAN_WEIGHTS`, or else in torch.hub's cache."""
    file_name = FID_WEIGHTS_URL.rpartition("/")[2]
    weights_directory = os.environ.get(WEIGHTS_DIRECTORY_VARIABLE)
    path = expand_path(weights_directory or Path(torch.hub.get_dir()) / "checkpoints") / file_name
    if path.exists():
        return path
    offline_hint = f"Download {FID_WEIGHTS_URL} on a machine with network access, and pass it to --weights."
    if weights_directory:
        raise UserError(f"{WEIGHTS_DIRECTORY_VARIABLE} is set, but {path} is missing. {offline_hint}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        torch.hub.download_url_to_file(FID_WEIGHTS_URL, str(path), hash_prefix=PYTORCH_FID_SHA256_PREFIX)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot download pytorch-fid's weights ({error}). {offline_hint}") from error
    return path


def _build_imagenet_features() -> nn.Module:
    # DM-GAN's code inverts an ImageNet normalization that it never applied: (x std + mean - 0.5) / 0.5. Its published
    # scores depend on that.
    mean = [(0.5 - mean) / std for mean, std in zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)]
    std = [0.5 / std for std in IMAGENET_STD]
    return NormalizedNetwork(PooledFeatures(Inception(INCEPTION_IMAGE_SIZE, INCEPTION.load())), mean, std)


def _build_imagenet_classifier() -> nn.Module:
    state_dict = INCEPTION.load()
    return NormalizedNetwork(ClassifierLogits(Inception(INCEPTION_IMAGE_SIZE, state_dict), state_dict))


def _load_pytorch_fid_features(path: Path) -> nn.Module:
    state_dict = read_state_dict(path)
    with _translate_inception_errors(path):
        return PooledFeatures(Inception(INCEPTION_IMAGE_SIZE, state_dict, build_pytorch_fid_inception))


def _load_classifier(path: Path) -> nn.Module:
    state_dict = read_state_dict(path)
    with _translate_inception_errors(path):
        is_from_tensorflow = len(state_dict["fc.bias"]) == TENSORFLOW_CLASS_COUNT
        build_network = build_pytorch_fid_inception if is_from_tensorflow else build_torchvision_inception
        backbone = Inception(INCEPTION_IMAGE_SIZE, state_dict, build_network)
        return NormalizedNetwork(ClassifierLogits(backbone, state_dict))


@contextmanager
def _translate_inception_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{path} is not an InceptionV3 state dict with torchvision's keys.") from error


def _build_dinov2() -> nn.Module:
    return NormalizedNetwork(Dinov2ClassToken(), IMAGENET_MEAN, IMAGENET_STD)


FID_PROTOCOL_LOADERS = {"dmgan": _load_dmgan_protocol, "pytorch-fid": _load_pytorch_fid_protocol}
DINOV2_SPEC = FeatureExtractorSpec(
    DINOV2_NETWORK, DINOV2.sha256, DINOV2_PREPROCESSING, preprocess_for_dinov2, _build_dinov2
)
COLOR_HISTOGRAM_SPEC = FeatureExtractorSpec(
    COLOR_HISTOGRAM_NETWORK, "", COLOR_HISTOGRAM_PREPROCESSING, compute_color_histogram, nn.Identity
)
