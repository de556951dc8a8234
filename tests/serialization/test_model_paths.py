"""Model name resolution, and the bundled model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import read_json_lines, run_cli, write_file

import mltgan
from mltgan import UserError
from mltgan.runs.discovery import find_model
from mltgan.serialization.model_paths import (
    BUNDLED_MODEL_PATH,
    get_model_run,
    resolve_model_path,
    resolve_vl_model_path,
)


@pytest.fixture(scope="module")
def bundled_model():
    return mltgan.load()


def test_bundled_model_is_used_and_reported_without_run(bundled_model, monkeypatch):
    monkeypatch.setenv("MLTGAN_WEIGHTS", "missing")
    result = run_cli("sample", "a small yellow bird with black wings")
    assert "bundled" in result.stderr
    (row,) = read_json_lines(Path(result.stdout.strip(), "metadata.jsonl"))
    assert row["model_sha256"] == bundled_model.checksum
    assert BUNDLED_MODEL_PATH.stat().st_size <= 25 * 10**6


def test_newest_run_takes_precedence_over_bundled_model(trained_run):
    Path("output").mkdir()
    trained_run.rename("output/custom")
    assert "bundled" not in run_cli("sample", "a red bird").stderr
    assert "bundled" in run_cli("sample", "a red bird", "--model", "bundled").stderr


@pytest.mark.parametrize(("color", "channel"), [("red", 0), ("green", 1), ("blue", 2)])
def test_bundled_model_follows_color_word(bundled_model, color, channel):
    center = slice(bundled_model.size // 3, -bundled_model.size // 3)

    def compute_channel_excess(color_word):
        """Return how far `channel` exceeds the mean of all channels, in the center of each image."""
        images = np.stack(bundled_model.generate([f"this bird is all {color_word}"] * 16))
        mean_colors = images[:, center, center].mean(axis=(1, 2))
        return mean_colors[:, channel] - mean_colors.mean(axis=1)

    # The training captions use the British spelling.
    assert (compute_channel_excess(color) > compute_channel_excess("grey")).mean() >= 0.8


def test_hub_id_is_downloaded_and_mistyped_path_is_not(trained_run, monkeypatch):
    downloads = []

    def record_download(repository, file_name, revision):
        downloads.append((repository, file_name, revision))
        return trained_run / file_name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", record_download)
    expected_checksum = mltgan.load(trained_run).checksum
    assert mltgan.load("hf://owner/birds").checksum == expected_checksum
    assert mltgan.load("hf://owner/birds@v2").checksum == expected_checksum
    for path in ("output/birds", "trained/modle", "runs/model.safetensors", "./owner/birds", "outptu/birds@best"):
        with pytest.raises(UserError, match="Run or model file not found"):
            mltgan.load(path)
    with pytest.raises(UserError, match="For a model on the hub, pass hf://owner/birds"):
        mltgan.load("owner/birds")
    with pytest.raises(UserError, match="A model on the hub is hf://OWNER/NAME"):
        mltgan.load("hf://birds")
    assert downloads == [("owner/birds", "model.safetensors", None), ("owner/birds", "model.safetensors", "v2")]


@pytest.mark.parametrize(
    ("name", "expected_path"),
    [
        ("run@500", "run/snapshots/step-00000500.safetensors"),
        ("run@00000500", "run/snapshots/step-00000500.safetensors"),
        ("run/@1,000", "run/snapshots/step-00001000.safetensors"),
        ("run@best", "run/best.safetensors"),
        ("run", "run/model.safetensors"),
    ],
)
def test_snapshot_name_resolves_to_its_file_and_back_to_its_run(name, expected_path):
    for file_name in ("model", "best", "snapshots/step-00000500", "snapshots/step-00001000"):
        write_file(f"run/{file_name}.safetensors", "")
    assert find_model(name, None) == find_model(None, name) == Path(expected_path)
    assert get_model_run(Path(expected_path)).path == Path("run")


def test_unknown_snapshot_lists_the_existing_ones():
    write_file("run/model.safetensors", "")
    with pytest.raises(UserError, match=r"run@best. It has no snapshots"):
        resolve_model_path("run@best")
    for file_name in ("best", "snapshots/step-00001000", "snapshots/step-00000500"):
        write_file(f"run/{file_name}.safetensors", "")
    for name in ("run@750", "run@bset", "run@"):
        with pytest.raises(UserError, match="Its snapshots are: 500, 1000, best"):
            resolve_model_path(name)


def test_existing_path_with_at_sign_is_not_a_snapshot_name():
    write_file("run/snapshots/step-00000256.safetensors", "")
    model_path = write_file("run@256/model.safetensors", "")
    assert resolve_model_path("run@256") == model_path


def test_sample_uses_the_named_snapshot(trained_run, bundled_model):
    (trained_run / "snapshots").mkdir(exist_ok=True)
    shutil.copy(BUNDLED_MODEL_PATH, trained_run / "snapshots/step-00000002.safetensors")
    directory = mltgan.sample("a red bird", model=f"{trained_run}@2")
    (row,) = read_json_lines(directory / "metadata.jsonl")
    assert row["model_sha256"] == bundled_model.checksum
    assert directory.parent == trained_run / "prompts"


def test_gan_run_resolves_to_latest_model_and_vl_run_to_best():
    latest_path = write_file("run/model.safetensors", "")
    assert resolve_vl_model_path("run") == latest_path
    best_path = write_file("run/best.safetensors", "")
    assert resolve_model_path("run") == latest_path
    assert resolve_vl_model_path("run") == best_path
    assert resolve_vl_model_path(latest_path) == latest_path


@pytest.mark.parametrize(
    ("resolve_path", "train_command"),
    [(resolve_model_path, "mltgan train --run-dir run"), (resolve_vl_model_path, "mltgan vl train")],
)
def test_directory_without_model_is_rejected(resolve_path, train_command):
    Path("run").mkdir()
    with pytest.raises(UserError, match="run is not a run"):
        resolve_path("run")
    write_file("run/config.yaml", "")
    with pytest.raises(UserError, match=f"has no model yet. Train one with: {train_command}"):
        resolve_path("run")


def test_newest_run_without_a_model_suggests_the_bundled_one(trained_run):
    write_file("output/new/config.yaml", (trained_run / "config.yaml").read_text())
    with pytest.raises(UserError, match=r"new has no model yet.*--model bundled"):
        find_model(None, None)
