"""Loading model files: invalid files, half precision, and a file that is replaced during the load."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from convert_to_fp16 import convert_to_fp16
from support import write_file

import mltgan
from mltgan import UserError
from mltgan.common.files import hash_file
from mltgan.inference import text_to_image
from mltgan.migrations import FORMAT_VERSION
from mltgan.serialization.model_paths import BUNDLED_MODEL_PATH
from mltgan.serialization.safetensors_io import load_state_dict, read_metadata


@pytest.fixture
def model_path(template_runs):
    return template_runs / "trained" / "model.safetensors"


def copy_with_metadata(source_path, target_path, metadata):
    safetensors.torch.save_file(safetensors.torch.load_file(source_path), target_path, {"mltgan": json.dumps(metadata)})
    return Path(target_path)


@pytest.mark.parametrize("read_file", [mltgan.load, read_metadata, load_state_dict])
def test_newer_format_is_rejected(model_path, read_file):
    newer_version = FORMAT_VERSION + 1
    metadata = read_metadata(model_path) | {"format_version": newer_version}
    with pytest.raises(UserError, match=f"format version {newer_version}, from a newer mltgan"):
        read_file(copy_with_metadata(model_path, "newer.safetensors", metadata))


def test_invalid_files_are_rejected(model_path):
    safetensors.torch.save_file({"weight": torch.zeros(1)}, "foreign.safetensors")
    write_file("truncated.safetensors", model_path.read_bytes()[:-100])
    # This fails inside the migration.
    malformed_metadata = {"format_version": 1, "settings": {"encoder": {"backbone_weights": ""}}, "training": []}
    copy_with_metadata(model_path, "malformed.safetensors", malformed_metadata)
    expected_messages = {
        "foreign.safetensors": "not written by mltgan",
        "truncated.safetensors": "is corrupt",
        "malformed.safetensors": "is corrupt",
        model_path.with_name("encoder.safetensors"): "is an encoder file",
        "missing.safetensors": "Run or model file not found",
    }
    for path, expected_message in expected_messages.items():
        with pytest.raises(UserError, match=expected_message):
            mltgan.load(path)


def test_float16_file_generates_same_image(model_path):
    fp16_path = Path("fp16.safetensors")
    convert_to_fp16(model_path, fp16_path)
    assert fp16_path.stat().st_size < 0.6 * model_path.stat().st_size
    (expected,) = mltgan.load(model_path, "cpu", "float32").generate("a bird")
    (actual,) = mltgan.load(fp16_path, "cpu", "float32").generate("a bird")
    assert np.abs(np.asarray(actual, int) - np.asarray(expected, int)).max() <= 2


def test_file_replaced_during_load_is_read_again(model_path, monkeypatch):
    path = Path(shutil.copy(BUNDLED_MODEL_PATH, "model.safetensors"))
    original_load_generator = text_to_image.load_generator

    def load_generator_then_replace_file(*args):
        generator = original_load_generator(*args)
        shutil.copy(model_path, path)
        return generator

    monkeypatch.setattr(text_to_image, "load_generator", load_generator_then_replace_file)
    model = mltgan.load(path)
    assert model.checksum == hash_file(model_path)
    assert model.size == 32
