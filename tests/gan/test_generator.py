from contextlib import nullcontext

import pytest
import torch
from step_support import CPU_FLOAT32

from mltgan.config.presets import load_gan_preset
from mltgan.diagnostics.single_step import build_task_and_batch, load_random_weight_config
from mltgan.encoder.text_encoder import TextEmbeddings
from mltgan.gan.blocks import initialize_weights
from mltgan.gan.generator import Generator

OPTIONAL_BLOCKS = {"generator.layout_blocks": True, "generator.detail_width": 4}


def test_paper_generator_has_the_published_parameter_count():
    with torch.device("meta"):
        generator = Generator(load_gan_preset("paper").generator, text_dim=256)
    parameter_count = sum(parameter.numel() for parameter in generator.parameters())
    assert round(parameter_count / 1e6, 1) == 21.4


def test_refined_widths_set_the_channels_of_the_later_stages():
    generator = Generator(load_gan_preset("small").generator, text_dim=256)
    assert [layer.in_channels for layer in generator.to_rgb] == [32, 32, 16]


@pytest.mark.parametrize("overrides", [{}, {"generator.resolution": 128} | OPTIONAL_BLOCKS])
def test_image_is_independent_of_padding_batch_and_batch_norm_fusion(overrides):
    torch.manual_seed(0)
    generator = Generator(load_gan_preset("tiny", {"generator.channel_gates": True} | overrides).generator, text_dim=16)
    initialize_weights(generator)
    padding_mask = torch.arange(6) >= torch.tensor([[2], [6]])
    text = TextEmbeddings(torch.randn(2, 6, 16), padding_mask, torch.randn(2, 16))
    noise = torch.randn(2, generator.noise_dim)
    generator(text.sentence, text, noise)  # Changes BatchNorm's running statistics from their initial values.
    generator.eval()

    def generate_images(model, rows, token_count=6):
        words = text.words[rows, :token_count]
        selected_text = TextEmbeddings(words, padding_mask[rows, :token_count], text.sentence[rows])
        return model(selected_text.sentence, selected_text, noise[rows]).images[-1]

    output = generator(text.sentence, text, noise)
    expected_images = output.images[-1]
    for attention in output.attention:
        assert attention[0, :, 2:].eq(0).all()
    torch.testing.assert_close(generate_images(generator, [0], token_count=2), expected_images[:1])
    torch.testing.assert_close(generate_images(generator, [1, 0]).flip(0), expected_images)
    torch.testing.assert_close(generate_images(generator.fuse_batch_norm(), [0, 1]), expected_images)


@pytest.mark.parametrize(
    ("overrides", "expected_resolutions"),
    [
        ({}, [32, 64, 256]),
        ({"generator.resolution": 512}, [64, 128, 512]),
        ({"generator.resolution": 64}, [8, 16, 64]),
        ({"generator.resolution": 32}, [8, 16, 32]),
        ({"generator.detail_width": None}, [32, 64, 128]),
        ({"generator.detail_width": None, "generator.resolution": 256}, [64, 128, 256]),
    ],
)
def test_detail_block_doubles_the_last_stage(overrides, expected_resolutions):
    config = load_gan_preset("fast", overrides).generator
    assert config.stage_resolutions == expected_resolutions
    assert config.resolution == expected_resolutions[-1]


def count_saved_elements(gradient_checkpointing):
    """Return the number of tensor elements that the generator's forward pass saves for the backward pass."""
    config = load_random_weight_config("tiny", {"train.gradient_checkpointing": gradient_checkpointing})
    task, batch = build_task_and_batch("train", config, CPU_FLOAT32)
    element_counts = []

    def record_size(tensor):
        element_counts.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        text = task.encoder.text(batch.token_ids)
        noise = torch.zeros(len(batch.token_ids), task.generator.noise_dim)
        task.generator(task.encoder.compute_condition(text.sentence), text, noise)
    return sum(element_counts)


def test_gradient_checkpointing_saves_fewer_activations(monkeypatch):
    # Its hooks would take precedence over those that count.
    monkeypatch.setattr("mltgan.gan.generator.recompute_marked_tensors", lambda inputs: nullcontext())
    assert count_saved_elements(gradient_checkpointing=True) < count_saved_elements(gradient_checkpointing=False) / 2
