"""`mltgan import-dmgan` on encoder files with the keys and layout of AttnGAN's."""

from pathlib import Path

import pytest
import torch
from support import run_cli, write_image_encoder, write_pickle

from mltgan.serialization.gan_files import load_encoder

WORDS = ["<end>", "a", "bird", "red", "wings", "with"]


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    """A directory with the encoders text.pth and image.pth."""
    directory = tmp_path_factory.mktemp("attngan")
    torch.manual_seed(0)
    lstm_state_dict = torch.nn.LSTM(6, 4, bidirectional=True).state_dict()
    state_dict = {f"rnn.{key}": tensor for key, tensor in lstm_state_dict.items()}
    torch.save({"encoder.weight": torch.randn(len(WORDS), 6)} | state_dict, directory / "text.pth")
    write_image_encoder(directory / "image.pth", directory / "text.pth")
    return directory


@pytest.fixture
def import_args(checkpoint_directory):
    """The command that writes ./encoder.safetensors, with the vocabulary in ./captions.pickle."""
    write_pickle("captions.pickle", [[], [], dict(enumerate(WORDS)), {}])
    return [
        "import-dmgan",
        *("--text-encoder", checkpoint_directory / "text.pth"),
        *("--image-encoder", checkpoint_directory / "image.pth"),
        *("--vocabulary", "captions.pickle"),
        *("--out", "encoder.safetensors"),
    ]


def test_imported_encoder_starts_run_and_keeps_batch_norm_statistics(import_args, bird_dataset):
    run_cli(*import_args)
    train_args = ["--preset", "tiny", "--encoder", "encoder.safetensors", "--steps", 1, "--batch-size", 2]
    run_cli("train", "--dataset", bird_dataset, *train_args)
    encoder = load_encoder(Path("output/birds/model.safetensors"))
    assert encoder.variant == "dm-gan"
    # `write_image_encoder` sets the running mean of these channels to -50.
    assert encoder.load_backbone()(torch.zeros(1, 3, 8, 8)).pooled[0, :320].min() > 10
    assert "already exists" in run_cli(*import_args, expect_success=False).output


def test_mismatched_files_are_rejected(import_args, checkpoint_directory):
    result = run_cli(*import_args, "--generator", checkpoint_directory / "text.pth", expect_success=False)
    assert "not a DM-GAN generator" in result.output
    write_pickle("captions.pickle", [[], [], dict(enumerate(WORDS[:2])), {}])
    assert "has 6 words, but captions.pickle has 2" in run_cli(*import_args, expect_success=False).output
