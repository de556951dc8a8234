import pytest
import torch

from mltgan.gan.diff_augment import apply_diff_augment, apply_random_translation, compute_augment_probability


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def test_probability_ramps_between_the_start_and_end_epochs():
    probabilities = [compute_augment_probability(epoch, 10, 60) for epoch in (0, 10, 20, 60, 99)]
    assert probabilities == [0, 0, 0.2, 1, 1]
    assert compute_augment_probability(0, start_epoch=0, end_epoch=0) == 1


@pytest.mark.parametrize(("probability", "expected_fraction"), [(0, 1), (0.5, 0.125), (1, 0)])
def test_three_augmentations_are_applied_independently(probability, expected_fraction):
    images = torch.rand(2000, 3, 16, 16)
    is_unchanged = apply_diff_augment(images, torch.tensor(probability)).eq(images).flatten(1).all(1)
    assert is_unchanged.float().mean().item() == pytest.approx(expected_fraction, abs=0.03)


def test_each_image_has_its_own_translation():
    images = torch.zeros(50, 3, 16, 16)
    images[:, :, 8, 8] = 1
    coordinates = apply_random_translation(images)[:, 0].nonzero()[:, 1:]
    assert len(coordinates) == 50
    assert coordinates.min() == 6
    assert coordinates.max() == 10


def test_augmentation_preserves_hue():
    images = torch.tensor([0.5, 0.0, -0.5]).view(1, 3, 1, 1).expand(8, 3, 16, 16)
    red, green, blue = apply_diff_augment(images, torch.tensor(1)).unbind(1)
    torch.testing.assert_close(red - green, green - blue)
