"""`train.reconstruction_weight`: the latent encoder, the perceptual loss and their schedule."""

import pytest
import torch

from mltgan.diagnostics.single_step import load_random_weight_config
from mltgan.gan.reconstruction import (
    MAX_ENCODED_VARIANCE,
    LatentEncoder,
    compute_reconstruction_loss,
    compute_reconstruction_strength,
    pool_encoder_inputs,
)
from mltgan.training.task import TrainingState

CHANNELS = 4
TEXT_DIM = 40
LATENT_DIM = 2
NOISE_DIM = 5


def build_encoder(feature_map, sentence):
    inputs = pool_encoder_inputs([feature_map], sentence)
    encoder = LatentEncoder(CHANNELS, TEXT_DIM, LATENT_DIM)
    encoder.fit_projection(inputs)
    return encoder, inputs


def get_correlation(first, second):
    return torch.stack([first, second]).corrcoef()[0, 1].abs().item()


@pytest.mark.parametrize("seed", range(3))
def test_latents_encode_what_the_caption_does_not_predict(seed):
    torch.manual_seed(seed)
    color, pose, background = torch.randn(3, 1000)
    factors = torch.stack([3 * color, 2 * pose, background], 1)
    patterns = torch.eye(CHANNELS)[:3, :, None, None].expand(-1, -1, 6, 6)
    encoder, inputs = build_encoder(torch.tensordot(factors, patterns, 1), color[:, None] * torch.randn(TEXT_DIM))
    noise = torch.randn(1000, NOISE_DIM)

    encoded_noise = encoder(inputs, noise, torch.tensor(1.0))

    assert torch.equal(encoded_noise[:, :-LATENT_DIM], noise[:, :-LATENT_DIM])
    for latent, factor in zip(encoded_noise[:, -LATENT_DIM:].T, (pose, background), strict=True):
        assert get_correlation(latent, factor) == pytest.approx(MAX_ENCODED_VARIANCE**0.5, abs=0.05)
        assert get_correlation(latent, color) < 0.12
        assert latent.var() == pytest.approx(1, abs=0.12)
    assert torch.equal(encoder(inputs, noise, torch.tensor(0.0)), noise)


@pytest.mark.parametrize("image_count", [1, 2, 20])
def test_identical_images_without_captions_leave_the_noise_unchanged(image_count):
    encoder, inputs = build_encoder(torch.ones(image_count, CHANNELS, 2, 2), torch.ones(image_count, TEXT_DIM))
    noise = torch.randn(image_count, NOISE_DIM)
    assert torch.equal(encoder(inputs, noise, torch.tensor(1.0)), noise)


def test_loss_compares_each_image_with_its_own_target_at_any_feature_scale():
    torch.manual_seed(0)
    images, maps = torch.randn(8, 3, 16, 16), torch.randn(8, CHANNELS, 7, 7)
    assert compute_reconstruction_loss(images, images, [maps], [maps]) == 0
    assert compute_reconstruction_loss(images.flip(0), images, [maps], [maps]) == pytest.approx(1, rel=0.15)
    for scale in (0.01, 100):
        loss = compute_reconstruction_loss(images, images, [scale * maps.flip(0)], [scale * maps])
        assert loss == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize(
    ("step", "epoch_size", "augment_start_epoch", "expected_strength"),
    [(0, 1000, 10, 1), (25, 1000, 10, 0.75), (101, 1000, 10, 0), (25, 20, 10, 0.5), (50, 20, 10, 0), (0, 20, 0, 0)],
)
def test_strength_ends_at_its_step_or_where_augmentation_starts(
    step, epoch_size, augment_start_epoch, expected_strength
):
    overrides = {"train.reconstruction_steps": 100, "train.diffaugment_ramp_epochs": [augment_start_epoch, 60]}
    config = load_random_weight_config("tiny", overrides).train
    state = TrainingState(step, samples_seen=4 * step)
    assert compute_reconstruction_strength(config, state, epoch_size) == pytest.approx(expected_strength)
