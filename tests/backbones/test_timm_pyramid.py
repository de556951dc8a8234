import pytest
import timm
import torch
from safetensors.torch import save_file
from support import compute_relative_error

from mltgan import UserError
from mltgan.backbones.timm_pyramid import build_timm_pyramid

# timm's own miniature models.
VIT_NAME = "test_vit.r160_in1k"
CNN_NAME = "test_efficientnet.r160_in1k"


def test_transformer_levels_are_patch_tokens_plus_the_class_token():
    pyramid = build_timm_pyramid(VIT_NAME, "random", image_size=48, block_count=4)
    network = pyramid.network
    images = 2 * torch.rand(2, 3, 48, 48) - 1
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    levels, embedding = pyramid.extract_levels(images)

    tokens = network._pos_embed(network.patch_embed(((images + 1) / 2 - mean) / std))
    assert len(network.blocks) == len(levels) == 4
    for block, level in zip(network.blocks, levels, strict=True):
        tokens = block(tokens)
        expected_level = (tokens[:, 1:] + tokens[:, :1]).mT.unflatten(2, (3, 3))
        torch.testing.assert_close(level, expected_level, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(embedding, network.norm(tokens)[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [VIT_NAME, CNN_NAME])
def test_levels_have_the_declared_shapes_and_pass_gradients_to_the_images_only(name):
    pyramid = build_timm_pyramid(name, "random", image_size=64, block_count=None)
    images = torch.rand(2, 3, 32, 32, requires_grad=True)

    levels, embedding = pyramid.extract_levels(images)

    assert embedding.shape == (2, pyramid.embedding_dim)
    expected_shapes = [(2, level.channels, 64 // level.stride, 64 // level.stride) for level in pyramid.levels]
    assert [level.shape for level in levels] == expected_shapes
    levels[0].square().sum().backward()
    assert images.grad.abs().sum() > 0
    assert not any(parameter.requires_grad for parameter in pyramid.parameters())
    assert not any(module.training for module in pyramid.modules())


def test_coarse_levels_are_mixed_into_the_finest():
    pyramid = build_timm_pyramid(CNN_NAME, "random", image_size=64, block_count=None)
    images = torch.rand(1, 3, 64, 64)
    finest_level = pyramid.extract_levels(images).levels[0]
    pyramid.channel_mixers[-1].bias += 1
    assert not torch.allclose(pyramid.extract_levels(images).levels[0], finest_level)


def test_mixing_weights_ignore_and_preserve_the_global_random_state():
    state_dicts = []
    for seed in (1, 2):
        rng_state = torch.manual_seed(seed).get_state()
        state_dicts.append(build_timm_pyramid(CNN_NAME, "random", image_size=64, block_count=None).state_dict())
        assert torch.equal(torch.get_rng_state(), rng_state)
    torch.testing.assert_close(*state_dicts, atol=0, rtol=0)


def test_pretrained_weights_are_read_from_the_weights_directory(tmp_path, monkeypatch):
    network = timm.create_model(CNN_NAME)
    images = 2 * torch.rand(2, 3, 64, 64) - 1
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    inputs = ((images + 1) / 2 - mean) / std
    network(inputs)  # Changes BatchNorm's running statistics, which the pyramid folds into its convolutions.
    (tmp_path / "timm" / CNN_NAME).mkdir(parents=True)
    save_file(network.state_dict(), tmp_path / "timm" / CNN_NAME / "model.safetensors")
    monkeypatch.setenv("MLTGAN_WEIGHTS", str(tmp_path))
    pyramid = build_timm_pyramid(CNN_NAME, "pretrained", image_size=64, block_count=None)
    expected_embedding = network.eval().forward_head(network.forward_features(inputs), pre_logits=True)
    assert compute_relative_error(pyramid.extract_levels(images).embedding, expected_embedding) < 1e-4
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in pyramid.modules())


@pytest.mark.parametrize(("name", "expected_size"), [(VIT_NAME, 32), (CNN_NAME, 64)])
def test_transformer_image_size_applies_to_transformers_only(name, expected_size):
    assert build_timm_pyramid(name, "random", 64, None, transformer_image_size=32).image_size == expected_size


@pytest.mark.parametrize(
    ("name", "message"),
    [("efficientnet", "neither resnet18 nor"), ("vit_small_patch14_dinov2.lvd142m", "invalidate FD-DINOv2")],
)
def test_unusable_names_are_rejected(name, message):
    with pytest.raises(UserError, match=message):
        build_timm_pyramid(name, "random", image_size=64, block_count=None)
