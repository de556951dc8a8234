"""Locating, verifying and safely reading weights files."""

import hashlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, strategies
from safetensors.torch import save_file
from support import MaliciousPickle, run_cli, write_file

from mltgan import UserError
from mltgan.backbones import pretrained_weights
from mltgan.backbones.legacy_torch_format import STORAGE_DTYPES
from mltgan.backbones.pretrained_weights import RESNET, hash_weights_file, read_state_dict


@pytest.fixture
def hash_file_spy(monkeypatch):
    spy = mock.Mock(wraps=pretrained_weights.hash_file)
    monkeypatch.setattr(pretrained_weights, "hash_file", spy)
    return spy


def test_local_weights_load_only_if_their_checksum_matches(monkeypatch):
    content = (RESNET.get_directory() / "model.safetensors").read_bytes()
    monkeypatch.setenv("MLTGAN_WEIGHTS", "weights")
    path = write_file("weights/timm/resnet18.a1_in1k/model.safetensors", content)
    assert "conv1.weight" in RESNET.load()
    write_file(path, content[:-4] + bytes(4))
    with pytest.raises(UserError, match="does not match the SHA-256"):
        RESNET.load()


def test_weights_file_is_hashed_once_until_it_changes(monkeypatch, hash_file_spy):
    monkeypatch.setattr(pretrained_weights, "TIMESTAMP_RESOLUTION_SECONDS", -1)
    path = write_file("weights.bin", b"first")
    os.utime(path, (1000, 1000))
    assert hash_weights_file(path) == hashlib.sha256(b"first").hexdigest()
    assert hash_weights_file(path) == hashlib.sha256(b"first").hexdigest()
    assert hash_file_spy.call_count == 1
    write_file(path, b"other")
    assert hash_weights_file(path) == hashlib.sha256(b"other").hexdigest()


def test_checksum_of_a_recently_changed_file_is_not_cached(monkeypatch, hash_file_spy):
    monkeypatch.setattr(pretrained_weights, "TIMESTAMP_RESOLUTION_SECONDS", 3600)
    path = write_file("weights.bin", b"first")
    hash_weights_file(path)
    hash_weights_file(path)
    assert hash_file_spy.call_count == 2


def test_failed_download_stops_before_training_unless_weights_are_random(bird_dataset, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=ConnectionError))
    args = ["pretrain-encoder", "--dataset", bird_dataset, "--preset", "tiny", "--steps", 1]
    assert "MLTGAN_WEIGHTS" in run_cli(*args, expect_success=False).output
    assert not Path("output").exists()
    run_cli(*args, "--set", "encoder.backbone_weights=random")
    assert "backbone_weights: random" in Path("output/birds/config.yaml").read_text()


@pytest.mark.parametrize("is_zip_format", [True, False])
def test_reading_weights_executes_no_code(is_zip_format):
    torch.save({"weight": MaliciousPickle()}, "malicious.pth", _use_new_zipfile_serialization=is_zip_format)
    with pytest.raises(UserError, match="not a plain dictionary"):
        read_state_dict("malicious.pth")
    assert not MaliciousPickle.marker_file.exists()


@given(
    dtype=strategies.sampled_from(list(STORAGE_DTYPES.values())),
    shape=strategies.lists(strategies.integers(0, 4), min_size=2, max_size=4),
    is_checkpoint=strategies.booleans(),
)
def test_legacy_format_round_trips(dtype, shape, is_checkpoint):
    tensor = torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)
    state_dict = torch.nn.BatchNorm1d(2).state_dict(keep_vars=True)
    state_dict |= {"tensor": tensor, "view": tensor[1:].transpose(0, 1)}
    saved_object = {"model": state_dict, "epoch": 3} if is_checkpoint else state_dict
    torch.save(saved_object, "legacy.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_state_dict("legacy.pth"), dict(state_dict), rtol=0, atol=0)


def test_legacy_file_truncated_at_any_length_is_rejected():
    torch.save({"weight": torch.ones(3)}, "legacy.pth", _use_new_zipfile_serialization=False)
    content = Path("legacy.pth").read_bytes()
    for length in range(len(content)):
        with pytest.raises(UserError, match="not a plain dictionary"):
            read_state_dict(write_file("truncated.pth", content[:length]))


def test_safetensors_file_is_read_without_the_data_parallel_prefix():
    save_file({"module.weight": torch.ones(3)}, "weights.safetensors")
    torch.testing.assert_close(read_state_dict("weights.safetensors"), {"weight": torch.ones(3)})
