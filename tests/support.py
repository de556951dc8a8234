"""Helpers that several test files use."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image

from mltgan.backbones.pretrained_weights import INCEPTION, read_state_dict
from mltgan.cli import main
from mltgan.config.presets import load_gan_preset
from mltgan.data.dataset import load_dataset

MLTGAN_COMMAND = [sys.executable, "-m", "mltgan"]


def run_cli(*args, expect_success=True):
    result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
    assert (result.exit_code == 0) == expect_success, result.output
    return result


def compute_relative_error(actual, expected):
    actual = torch.as_tensor(actual).detach().double()
    expected = torch.as_tensor(expected).detach().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def write_file(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_pickle(path, value):
    return write_file(path, pickle.dumps(value, protocol=2))


def write_image_encoder(path, text_encoder_path):
    """Write an image encoder with AttnGAN's keys, and one BatchNorm statistic far from ImageNet's."""
    text_dim = 2 * read_state_dict(text_encoder_path)["rnn.weight_hh_l0"].shape[1]
    state_dict = {key: tensor for key, tensor in INCEPTION.load().items() if not key.startswith("fc")}
    state_dict["Mixed_7c.branch1x1.bn.running_mean"] = torch.full((320,), -50.0)
    head_shapes = {"emb_features.weight": (768, 1, 1), "emb_cnn_code.weight": (2048,), "emb_cnn_code.bias": ()}
    for key, shape in head_shapes.items():
        state_dict[key] = torch.randn(text_dim, *shape) / 30
    torch.save(state_dict, path)


def write_solid_image(path, color="red", size=(40, 40), **save_options):
    path = write_file(path, b"")
    Image.new("RGB", size, color).save(path, **save_options)
    return path


def write_noise_images(directory, count, seed=0, image_size=32):
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    images_uint8 = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), np.uint8)
    for index, image_uint8 in enumerate(images_uint8):
        Image.fromarray(image_uint8).resize((image_size, image_size)).save(directory / f"{index}.png")
    return directory


def load_captions(path):
    """Return the captions by image name, and assert that the dataset has no problem other than notes."""
    dataset = load_dataset(str(Path(path).absolute()))
    assert not [problem for problem in dataset.problems if problem.severity != "note"]
    return {record.image.name: record.captions for record in dataset.records}


def load_validated_dataset(path, **data_overrides):
    data_config = load_gan_preset("paper", {"data": data_overrides}).data
    return load_dataset(str(Path(path).absolute())).prepare_for_training(data_config)


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def read_sample_pixels(directory):
    """Return the images of a samples directory as integers [count, height, width, 3]."""
    rows = read_json_lines(Path(directory) / "metadata.jsonl")
    return np.stack([np.asarray(Image.open(Path(directory) / row["file_name"]), int) for row in rows])


def load_last_checkpoint(run_directory, phase):
    """Return the newest checkpoint without its wall-clock time."""
    checkpoint = torch.load(max(Path(run_directory, "checkpoints", phase).glob("*.pt")), weights_only=True)
    del checkpoint["state"]["seconds"]
    return checkpoint


def assert_same_state(actual, expected):
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        for key in actual:
            assert_same_state(actual[key], expected[key])
    elif isinstance(actual, torch.Tensor):
        assert torch.equal(actual, expected)
    else:
        assert actual == expected


class MaliciousPickle:
    """Unpickling this creates `marker_file` in the working directory."""

    marker_file = Path("marker")

    def __reduce__(self):
        return Path.touch, (self.marker_file,)
