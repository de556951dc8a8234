"""The search for a sample's nearest training image."""

import pytest
from PIL import Image
from support import load_validated_dataset

from mltgan.data.images import center_crop, decode_image
from mltgan.metrics.nearest_neighbors import find_nearest_training_images


def test_flipped_copy_finds_its_original(bird_dataset):
    dataset = load_validated_dataset(bird_dataset)
    original = dataset.get_split("train")[5].image
    flipped_copy = center_crop(decode_image(original), 64).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    (neighbor,) = find_nearest_training_images([flipped_copy], dataset, 76 / 64, "cpu")
    assert neighbor.name == original.name
    assert neighbor.similarity == pytest.approx(1, abs=1e-3)
