"""With the `dm-gan` variant, the networks and the losses reproduce outputs of the released DM-GAN code."""

import numpy as np
import pytest
import torch
from support import compute_relative_error, run_cli

import mltgan
from mltgan.backbones.pretrained_weights import read_state_dict
from mltgan.config.schema import STANDARD_ZOOM
from mltgan.data.image_tensors import to_uint8_images
from mltgan.data.vocabulary import PADDING_ID
from mltgan.encoder.damsm_loss import compute_sentence_losses, compute_word_losses
from mltgan.gan.multiscale_discriminator import StageDiscriminator
from mltgan.serialization.convert_dmgan import load_converted_state_dict

TOLERANCE = 1e-4
DISCRIMINATOR_KEY_RENAMES = {
    r"\.module": "",
    r"weight_bar": "weight",
    r"weight_u": "u",
    r"^img_code_s16\.(\d)": lambda match: f"backbone.{int(match[1]) // 2}.0",
    r"^img_code_s32\.": "backbone.4.",
    r"^img_code_(s32_1|s64)\.": "backbone.5.",
    r"^img_code_s64_(\d)": lambda match: f"backbone.{5 + int(match[1])}",
    r"^UNCOND_DNET.outlogits.0": "unconditional_head",
    r"^COND_DNET.outlogits.0": "conditional_head",
    r"^COND_DNET.jointConv": "joint_conv",
}


@pytest.fixture(scope="module")
def oracle_directory(test_data_directory):
    return test_data_directory / "oracle/dmgan"


@pytest.fixture(scope="module")
def expected(oracle_directory):
    with np.load(oracle_directory / "expected.npz") as arrays:
        return {name: array.tolist() if name == "captions" else torch.tensor(array) for name, array in arrays.items()}


@pytest.fixture(scope="module")
def noise(expected):
    return torch.cat([expected["ca_noise"], expected["z"]], 1)


@pytest.fixture(scope="module")
def model(oracle_directory, tmp_path_factory):
    model_path = tmp_path_factory.mktemp("imported") / "model.safetensors"
    args = ["--generator", oracle_directory / "netG.pth"]
    args += ["--text-encoder", oracle_directory / "text_encoder.pth"]
    args += ["--vocabulary", oracle_directory / "captions.pickle"]
    run_cli("import-dmgan", *args, "--out", model_path)
    return mltgan.load(model_path, "cpu", "float32")


def assert_matches_oracle(actual, expected):
    for name, tensor in actual.items():
        assert compute_relative_error(tensor, expected[name]) < TOLERANCE, name


def test_imported_model_records_its_metadata(model):
    assert model.encoder.import_state == "text_only"
    assert model.training["zoom"] == STANDARD_ZOOM
    assert model.training["image_conditioning_fraction"] is None


def test_text_encoder_and_generator_match(model, expected, noise):
    token_ids = torch.from_numpy(model.encoder.vocabulary.encode_batch(expected["captions"], 15))
    assert torch.equal(token_ids, expected["tokens"])
    text = model.encoder.text(token_ids)
    assert torch.equal((~text.padding_mask).sum(1), expected["lengths"])

    output = model.generator(model.encoder.compute_condition(text.sentence), text, noise)

    actual = dict(zip(("image64", "image128", "image256"), output.images, strict=True))
    actual |= {
        "words": text.words.mT,
        "sentence": text.sentence,
        "attention64_mean": output.attention[0].mean(1),
        "ca_mean": output.condition_distribution.mean,
        "ca_logvar": output.condition_distribution.log_variance,
        "kl": output.condition_distribution.compute_kl_divergence(),
    }
    assert_matches_oracle(actual, expected)


def test_sampler_matches(model, expected, noise):
    images_uint8 = model.sampler.sample(expected["tokens"], noise)
    max_pixel_difference = (images_uint8.int() - to_uint8_images(expected["image256"]).int()).abs().max()
    assert max_pixel_difference <= 1


@pytest.mark.parametrize(("stage_index", "resolution"), [(0, 64), (1, 128), (2, 256)])
def test_discriminators_match(oracle_directory, expected, stage_index, resolution):
    state_dict = read_state_dict(oracle_directory / f"netD{stage_index}.pth")
    # `SpectralNormConv2d` derives the right singular vector from `u`.
    state_dict = {key: tensor for key, tensor in state_dict.items() if not key.endswith("_v")}
    discriminator = StageDiscriminator(resolution, base_channels=2, text_dim=256)
    load_converted_state_dict(discriminator, state_dict, DISCRIMINATOR_KEY_RENAMES)

    features = discriminator.backbone(expected[f"image{resolution}"])

    actual = {
        f"d{stage_index}_features": features,
        f"d{stage_index}_unconditional": discriminator.compute_unconditional_logits(features),
        f"d{stage_index}_conditional": discriminator.compute_conditional_logits(features, expected["sentence"]),
    }
    assert_matches_oracle(actual, expected)


@pytest.mark.parametrize(("name", "class_ids"), [("damsm_distinct", [0, 1, 2]), ("damsm_classes_0_0_1", [0, 0, 1])])
def test_damsm_losses_match(expected, name, class_ids):
    class_ids = torch.tensor(class_ids)
    regions = expected["regions"].float().flatten(2).mT
    word_losses = compute_word_losses(regions, expected["words"].mT, expected["tokens"] == PADDING_ID, class_ids)
    sentence_losses = compute_sentence_losses(expected["image_vector"], expected["sentence"], class_ids)
    torch.testing.assert_close(torch.cat([word_losses, sentence_losses]), expected[name], rtol=TOLERANCE, atol=0)
