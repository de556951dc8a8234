import numpy as np
import pytest
import torch
from PIL import Image
from step_support import CPU_FLOAT32
from torch.nn import functional

from mltgan import UserError
from mltgan.data.caption_batches import UNCAPTIONED_CLASS_ID
from mltgan.diagnostics.single_step import load_random_weight_config
from mltgan.encoder.text_encoder import TextEmbeddings
from mltgan.gan.factory import build_discriminator

BATCH_SIZE = 4
CONTRASTIVE_WEIGHT = 0.3


@pytest.fixture
def discriminator():
    torch.manual_seed(0)
    overrides = {
        "discriminator.type": "projected",
        "discriminator.contrastive_weight": CONTRASTIVE_WEIGHT,
        "train.batch_size": BATCH_SIZE,
    }
    return build_discriminator(load_random_weight_config("tiny", overrides), CPU_FLOAT32)


def compute_reference_text_loss(predicted_embeddings, sentence):
    logits = 8 * functional.cosine_similarity(predicted_embeddings[:, None], sentence, dim=2)
    return -(logits.log_softmax(0).diag().mean() + logits.log_softmax(1).diag().mean()) / 2


def test_losses_equal_the_hinge_loss_plus_the_text_contrastive_loss(discriminator):
    real_images, fake_images = 2 * torch.rand(2, BATCH_SIZE, 3, 32, 32) - 1
    real_features = discriminator.extract_features([real_images], None)
    fake_features = discriminator.extract_features([fake_images], None)
    sentence = torch.randn(BATCH_SIZE, 16)
    class_ids = torch.arange(BATCH_SIZE)

    expected_discriminator_loss = 0
    expected_generator_loss = 0
    margins = []
    for head, real_level, fake_level in zip(discriminator.heads, real_features, fake_features, strict=True):
        head.logit_head.weight.data *= 10  # Puts logits on both sides of each hinge.
        real_logits, real_predictions, _ = head(real_level)
        fake_logits, fake_predictions, _ = head(fake_level)
        margins.append(torch.stack([real_logits, -fake_logits]).flatten(1))
        # Lim and Ye 2017: L_D = -E[min(0, -1 + D(real))] - E[min(0, -1 - D(fake))], and L_G = -E[D(fake)].
        expected_discriminator_loss -= (real_logits - 1).clamp(max=0).mean() + (-1 - fake_logits).clamp(max=0).mean()
        expected_discriminator_loss += CONTRASTIVE_WEIGHT * compute_reference_text_loss(real_predictions, sentence)
        expected_generator_loss -= fake_logits.mean()
        expected_generator_loss += CONTRASTIVE_WEIGHT * compute_reference_text_loss(fake_predictions, sentence)
    is_beyond_margin = torch.cat(margins, 1) > 1
    assert is_beyond_margin.any(1).all()
    assert not is_beyond_margin.all(1).any()

    text = TextEmbeddings(words=None, padding_mask=None, sentence=sentence)
    discriminator_loss = discriminator.compute_discriminator_loss(real_features, fake_features, text, class_ids)
    generator_loss = discriminator.compute_generator_loss(fake_features, text, class_ids)
    torch.testing.assert_close(discriminator_loss, expected_discriminator_loss, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(generator_loss, expected_generator_loss, rtol=1e-4, atol=1e-4)


def resize_with_pillow(images, size):
    resized_channels = []
    for channel in images.detach().flatten(0, 1):
        resized = Image.fromarray(channel.numpy()).resize((size, size), Image.Resampling.BILINEAR)
        resized_channels.append(torch.tensor(np.asarray(resized)))
    return torch.stack(resized_channels).unflatten(0, images.shape[:2])


def test_earlier_stages_get_an_l1_loss_against_the_detached_final_image(discriminator):
    stage_images = [torch.randn(2, 3, size, size, requires_grad=True) for size in (8, 16, 32)]
    first_images, second_images, final_images = stage_images

    losses = discriminator.compute_auxiliary_losses(stage_images)

    first_loss = (first_images - resize_with_pillow(final_images, 8)).abs().mean()
    second_loss = (second_images - resize_with_pillow(final_images, 16)).abs().mean()
    torch.testing.assert_close(losses, {"earlier_stages": (first_loss + second_loss) / 2})
    losses["earlier_stages"].backward()
    assert [images.grad is not None for images in stage_images] == [True, True, False]


@pytest.mark.parametrize(("preset", "resolution", "sizes"), [("small", 64, [6] * 3), ("fast", 256, [7] * 4 + [8] * 4)])
def test_heads_of_a_backbone_share_a_logit_map_size_and_normalize_real_and_fake_separately(preset, resolution, sizes):
    torch.manual_seed(0)
    discriminator = build_discriminator(load_random_weight_config(preset, {"train.batch_size": 2}), CPU_FLOAT32)
    real_images, fake_images = torch.rand(2, 2, 3, resolution, resolution)
    real_features = discriminator.extract_features([real_images], None)
    fake_features = discriminator.extract_features([fake_images], None)
    for index, (head, logit_map_size) in enumerate(zip(discriminator.heads, sizes, strict=True)):
        real_level, fake_level = real_features[index], fake_features[index]
        joint_logits, _, _ = head(torch.cat([real_level, 5 * fake_level]))
        real_logits, _, _ = head(real_level)
        assert real_logits.shape == (2, 1, logit_map_size, logit_map_size)
        torch.testing.assert_close(joint_logits[:2], real_logits, atol=1e-4, rtol=1e-4)


def test_config_with_an_empty_logit_map_is_rejected():
    with pytest.raises(UserError, match="backbone_image_size >= 128"):
        load_random_weight_config("small", {"discriminator.extra_downsampling_layers": 3})


@pytest.mark.parametrize(("backbone_weights", "expected_backbones"), [(None, ()), ("pretrained", ("resnet18",))])
def test_backbone_weights_default_to_those_of_the_encoder(backbone_weights, expected_backbones):
    overrides = {"discriminator.type": "projected", "discriminator.backbone_weights": backbone_weights}
    discriminator = build_discriminator(load_random_weight_config("tiny", overrides), CPU_FLOAT32)
    assert discriminator.pretrained_backbones == expected_backbones


def test_each_level_of_several_backbones_has_a_head_that_trains_the_generator():
    overrides = {
        "discriminator.type": "projected",
        "discriminator.backbones": ["resnet18", "test_efficientnet.r160_in1k", "test_vit.r160_in1k"],
        "discriminator.transformer_blocks": 2,
        "discriminator.backbone_image_size": 64,
        "discriminator.extra_downsampling_layers": 1,
    }
    discriminator = build_discriminator(load_random_weight_config("tiny", overrides), CPU_FLOAT32)
    images = torch.rand(BATCH_SIZE, 3, 32, 32, requires_grad=True)

    features = discriminator.extract_features([images], None)

    logit_maps = [head(level).logits for head, level in zip(discriminator.heads, features, strict=True)]
    assert [logits.shape[-1] for logits in logit_maps] == [2] * 7 + [4] * 2
    for logits in logit_maps:
        (gradient,) = torch.autograd.grad(logits.square().sum(), images, retain_graph=True)
        assert gradient.abs().sum() > 0
    assert all(key.startswith("heads.") for key in discriminator.state_dict())


@pytest.mark.parametrize("is_captioned", [True, False])
def test_word_loss_is_linear_in_its_weight_and_zero_without_captions(is_captioned):
    torch.manual_seed(0)
    images = torch.rand(BATCH_SIZE, 3, 32, 32)
    words = torch.randn(BATCH_SIZE, 3, 16)
    text = TextEmbeddings(words, torch.zeros(BATCH_SIZE, 3, dtype=torch.bool), words.mean(1))
    class_ids = torch.arange(BATCH_SIZE) if is_captioned else torch.full((BATCH_SIZE,), UNCAPTIONED_CLASS_ID)
    losses = []
    for weight in (0, 1, 2):
        torch.manual_seed(0)
        overrides = {"discriminator.type": "projected", "discriminator.word_weight": weight}
        discriminator = build_discriminator(load_random_weight_config("tiny", overrides), CPU_FLOAT32)
        features = discriminator.extract_features([images], None)
        losses.append(discriminator.compute_generator_loss(features, text, class_ids).item())
    word_loss = losses[1] - losses[0]
    assert word_loss > 0.1 if is_captioned else word_loss == 0
    assert losses[2] == pytest.approx(losses[0] + 2 * word_loss, rel=1e-4)
