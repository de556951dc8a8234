"""Finds each sample's nearest training image, which reveals memorization."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from mltgan.backbones.pretrained_weights import RESNET
from mltgan.backbones.resnet import ResNet
from mltgan.data.dataset import Dataset
from mltgan.layers.contrastive_loss import compute_cosine_similarities
from mltgan.metrics.feature_extraction import FeatureExtractor
from mltgan.metrics.image_sets import ImageSet
from mltgan.metrics.protocols import RESNET_NETWORK, build_backbone_spec

IMAGE_SIZE = 128


class NearestNeighbor(NamedTuple):
    """A training image, cropped like the samples."""

    name: str
    image: Image.Image
    similarity: float  # Cosine, in [-1, 1].


def find_nearest_training_images(
    samples: list[Image.Image], dataset: Dataset, zoom: float, device: str | None
) -> list[NearestNeighbor]:
    """Search the whole training split of a validated `dataset`, by the cosine of ResNet-18's pooled features.

    Training flips images horizontally, so each sample is compared in both orientations. `zoom` is the model's.
    """
    spec = build_backbone_spec(RESNET_NETWORK, RESNET.sha256, IMAGE_SIZE, lambda: ResNet(IMAGE_SIZE, RESNET.load()))
    training_set, _ = ImageSet("training split", dataset.get_split("train"), samples[0].width, zoom).sort_by_content()
    training_features = FeatureExtractor(device).extract(training_set, [spec])[spec]

    images = torch.from_numpy(np.stack([spec.preprocess(sample) for sample in samples]))
    network = spec.build_network()
    with torch.no_grad():
        similarities = compute_cosine_similarities(network(images), training_features)
        flipped_similarities = compute_cosine_similarities(network(images.flip(2)), training_features)
    best_similarities, best_indices = torch.maximum(similarities, flipped_similarities).max(1)

    neighbors = []
    for index, similarity in zip(best_indices.tolist(), best_similarities.tolist(), strict=True):
        name = training_set.records[index].image.name
        neighbors.append(NearestNeighbor(name, training_set.create_loader(index)(), similarity))
    return neighbors
