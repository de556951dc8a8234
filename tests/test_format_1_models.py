"""The model files, samples, scores and statistics of release 0.2.0 load completely and give that release's results."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures import format_1
from fixtures.format_1 import extract_fixtures, hash_tensors
from fixtures.format_2 import assert_keys_are_pinned
from safetensors import safe_open
from support import read_sample_pixels

import mltgan
from mltgan.common.provenance import Scores
from mltgan.config.stored import read_config_file
from mltgan.migrations import migrate_metadata, migrate_state_dict
from mltgan.runs.base_model import read_data_defaults
from mltgan.runs.score_store import load_score_history
from mltgan.runtime import precision
from mltgan.serialization.gan_files import load_encoder
from mltgan.serialization.vl_files import load_vl_model
from mltgan.vl.base import AlbefModelConfig, McbModelConfig
from mltgan.vl.factory import build_model

EXPECTED = format_1.load_expected()
GAN_FILES = [path for path, record in EXPECTED["files"].items() if "encoder" in record]
IMPORT_STATES = {"imported/model.safetensors": "text_only", "imported-encoder.safetensors": "complete"}


def extract_fixture_of(path):
    """Extract the archive that contains `path`."""
    name = Path(Path(path).parts[0]).stem
    extract_fixtures("early" if name == "early-model" else name)


def count_stored_tensors(path, prefix=""):
    with safe_open(path, "pt") as file:
        keys = file.keys()
    return sum(key.startswith(prefix) for key in keys)


def assert_same_pixels(actual, expected):
    """Rounding to 8 bits may differ between CPUs, by one level in a few pixels."""
    difference = np.abs(actual - np.array(expected))
    assert difference.max() <= 1
    assert difference.mean() < 0.01


@pytest.mark.parametrize("path", GAN_FILES)
def test_every_tensor_of_a_gan_file_is_loaded_in_its_position(path):
    extract_fixture_of(path)
    expected = EXPECTED["files"][path]
    encoder = load_encoder(Path(path))
    assert hash_tensors(encoder.state_dict()) == expected["encoder"]
    assert_keys_are_pinned(encoder.state_dict(), "encoder")
    # The checksum covers the vocabulary and the backbone too.
    assert encoder.compute_checksum() == expected["encoder_checksum"]
    assert len(encoder.backbone_state_dict) == count_stored_tensors(path, "backbone.")
    assert encoder.import_state == IMPORT_STATES.get(path)
    if "generator" in expected:
        state_dict = mltgan.load(path, "cpu").generator.state_dict()
        assert hash_tensors(state_dict) == expected["generator"]
        assert_keys_are_pinned(state_dict, "generator")


@pytest.mark.parametrize(
    ("name", "zoom", "image_conditioning_fraction"),
    [("early", 1.1875, None), ("multiscale", 1.1875, 0.5), ("projected", 1, 0), ("albef-gan", 1.1875, 0.25)],
)
def test_metadata_of_a_gan_model_agrees_with_its_run(name, zoom, image_conditioning_fraction):
    extract_fixtures(name)
    model = mltgan.load(name, "cpu")
    config = read_config_file(Path(name, "config.yaml"))
    assert model.encoder.variant == config.variant
    assert model.encoder.config == config.encoder
    assert model.generator.config == config.generator
    assert model.training["step"] == format_1.STORED_RUNS[name].step
    assert model.zoom == zoom
    assert model.training["image_conditioning_fraction"] == image_conditioning_fraction


@pytest.mark.parametrize("name", format_1.GAN_MODEL_PATHS)
def test_gan_model_generates_the_same_pixels(name):
    path = format_1.GAN_MODEL_PATHS[name]
    extract_fixture_of(path)
    assert_same_pixels(format_1.generate_pixels(path), EXPECTED["pixels"][name])


def test_early_model_generates_the_pixels_of_the_version_that_saved_it():
    directory = format_1.FIXTURE_DIRECTORY / "early"
    (image,) = mltgan.load(directory / "model.safetensors", "cpu", "float32").generate("a red bird with blue wings")
    assert_same_pixels(np.asarray(image, int), np.load(directory / "pixels.npy"))


@pytest.mark.parametrize("name", format_1.VL_QUERIES)
def test_vl_model_loads_completely_and_gives_the_same_predictions(name, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: False)
    extract_fixtures("datasets", name)
    path = Path(name, "model.safetensors")
    model = load_vl_model(path)
    assert hash_tensors(model.state_dict()) == EXPECTED["files"][path.as_posix()]["model"]
    config = read_config_file(Path(name, "config.yaml"))
    assert getattr(model.config, config.vl.model) == getattr(config, config.vl.model)
    for key in ("model", "task", "image_size", "max_tokens", "text_only"):
        assert getattr(model.config, key) == getattr(config.vl, key)
    split_fractions = {"data.test_share": config.data.test_share, "data.validation_share": config.data.validation_share}
    assert read_data_defaults(path) == split_fractions

    actual = format_1.predict_with_vl_run(name)
    expected = EXPECTED["predictions"][name]
    assert actual["scores"]["provenance"].pop("excluded_images") == 0
    assert actual["scores"] == expected["scores"]
    assert actual["answer"] == expected["answer"]
    assert actual["probability"] == pytest.approx(expected["probability"], abs=1e-5)
    np.testing.assert_allclose(actual["attention"], expected["attention"], atol=1e-4 * np.max(expected["attention"]))


@pytest.mark.parametrize("name", EXPECTED["vl_architectures"])
def test_keys_of_every_vl_architecture_migrate_in_order(name):
    metadata = EXPECTED["vl_architectures"][name]["metadata"]
    expected_shapes = migrate_state_dict(EXPECTED["vl_architectures"][name]["shapes"], metadata)
    model_config = migrate_metadata(metadata)["model_config"]
    config_class = AlbefModelConfig if model_config["model"] == "albef" else McbModelConfig
    with torch.device("meta"):
        state_dict = build_model(config_class(**model_config)).state_dict()
    assert [(key, list(tensor.shape)) for key, tensor in state_dict.items()] == list(expected_shapes.items())
    assert_keys_are_pinned(state_dict, "model")


def test_stored_samples_are_kept_and_extended():
    extract_fixtures("datasets", "multiscale")
    first_image = Path("multiscale/samples/000000.png")
    stored_manifest = json.loads(Path("multiscale/samples/samples.json").read_bytes())
    stored_inode = first_image.stat().st_ino
    first_image.with_name("link").hardlink_to(first_image)  # So that a rewritten file cannot reuse the inode.

    # Generation proceeds in whole batches, so only a complete directory is left untouched.
    options = {"run_dir": "multiscale", "dataset": "birds", "precision": "float32", "device": "cpu"}
    mltgan.sample(count=4, **options)
    assert first_image.stat().st_ino == stored_inode

    directory = mltgan.sample(count=6, **options)
    assert_same_pixels(read_sample_pixels(directory), EXPECTED["samples"])
    manifest = json.loads((directory / "samples.json").read_bytes())
    paths = {"model": "../model.safetensors", "dataset": "../../birds"}
    assert manifest == stored_manifest | paths | {"count": 6, "first_index": 0, "plugins": {}}


def test_stored_scores_and_statistics_are_reproduced():
    extract_fixtures("datasets", "multiscale", "statistics")
    scores_path = Path("multiscale/scores.json")
    stored = json.loads(scores_path.read_bytes())
    (stored_scores,) = load_score_history(scores_path)
    assert stored_scores.to_json() == json.loads(re.sub("/former/project/|multiscale/", "", json.dumps(stored)))
    options = {"run_dir": "multiscale", "dataset": "birds", "device": "cpu"}

    scores = mltgan.score(metrics="fid,is,kid,precision,recall,r_precision", **options)
    assert scores.keys() == {*stored, "r_precision_chance"}
    # Format 1's KID deviation is that of identical subsets.
    for key in stored.keys() - {"provenance", "notes", "kid_deviation"}:
        assert scores[key] == pytest.approx(stored[key], rel=1e-4, abs=1e-7), key
    for metric, provenance in Scores.from_json(scores).provenance.items():
        # Notes are messages, whose wording may change. The other excluded fields are not in format 1.
        excluded = {"notes": True, "related_networks": True, "versions": True, "samples": {"step"}}
        assert provenance.model_dump(exclude=excluded) == stored_scores.provenance[metric].model_dump(exclude=excluded)
    assert not {"replaced", "history"} & json.loads(scores_path.read_bytes()).keys()

    scores = mltgan.score(metrics="fid", real="statistics.npz", **options)
    assert scores["fid"] == pytest.approx(EXPECTED["statistics_fid"], rel=1e-4)
    assert scores["provenance"]["fid"]["real"]["count"] == 4
    assert "/former" not in scores_path.read_text()
    updated = json.loads(scores_path.read_bytes())
    assert [entry["fid"] for entry in updated["replaced"]] == pytest.approx([stored["fid"]], rel=1e-4)
