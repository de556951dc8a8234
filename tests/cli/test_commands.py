"""The commands end to end, and their error messages."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from support import MLTGAN_COMMAND, read_json_lines, run_cli, write_file, write_solid_image

import mltgan
from mltgan.gan.training_task import GanTrainingTask


def test_each_of_the_four_commands_finds_the_previous_output(bird_dataset):
    shutil.copytree(bird_dataset, "datasets/cub")
    run_cli("pretrain-encoder", "--preset", "tiny", "--steps", 2, "--seed", 5, "--set", "variant=tdm-gan")
    run_cli("train", "--dataset", "cub", "--steps", 3, "--batch-size", 6)
    assert "newest run, output/cub" in run_cli("sample", "--count", 4).stderr
    scores = json.loads(run_cli("score", "--json").stdout)
    model_checksum = mltgan.load("output/cub").checksum
    for metric in ("fid", "is"):
        samples = scores["provenance"][metric]["samples"]
        assert (samples["set"], samples["count"], samples["model_sha256"]) == ("samples", 4, model_checksum)
    assert scores["provenance"]["fid"]["real"]["count"] == 7
    assert scores["fid"] > 0
    # Identical predictions give 1. A split of two images gives at most 2.
    assert 1.001 < scores["is"] <= 2
    config = yaml.safe_load(Path("output/cub/config.yaml").read_text())
    assert (config["seed"], config["variant"], config["preset"]) == (5, "tdm-gan", "tiny")
    assert (config["pretrain"]["steps"], config["pretrain"]["batch_size"]) == (2, 8)
    assert (config["train"]["steps"], config["train"]["batch_size"]) == (3, 6)
    assert "auto" not in (config["pretrain"]["precision"], config["train"]["precision"])


@pytest.mark.parametrize("variant", ["dm-gan", "tdm-gan", "mdm-gan", "mlt-gan"])
def test_every_variant_trains_on_fewer_images_than_the_batch_size(variant):
    for color in ("red", "lime", "blue"):
        write_solid_image(f"colors/{color}.png", color)
        write_file(f"colors/{color}.txt", color)
    mltgan.pretrain_encoder(dataset="colors", preset="tiny", epochs=1, batch_size=8, set={"variant": variant})
    run = mltgan.train(epochs=1, batch_size=8)
    assert [(entry["step"], entry["skipped"]) for entry in read_json_lines(run / "log.jsonl")] == [(1, 0), (1, 0)]
    assert mltgan.load(run).encoder.variant == variant


def test_paper_preset_generates_256_pixel_images(bird_dataset, monkeypatch):
    # At this size, previews, checkpoints and QR decompositions take most of the time. Other tests check them.
    monkeypatch.setattr(GanTrainingTask, "render_preview", lambda self, state: None)
    monkeypatch.setattr("mltgan.training.checkpoint.CheckpointStore.save", lambda self, task, state: None)
    monkeypatch.setattr("torch.nn.init.orthogonal_", torch.nn.init.kaiming_normal_)
    mltgan.pretrain_encoder(dataset=bird_dataset, steps=1, batch_size=2)
    mltgan.train(steps=1, batch_size=2, set={"bn_calibration_batches": 1, "check_encoder": False})
    assert mltgan.load("output/birds").generate("a bird")[0].size == (256, 256)


def test_help_of_every_command_imports_neither_torch_nor_pydantic():
    script = """
import sys
from mltgan.cli import main

def show_help(command, args):
    main([*args, "--help"], standalone_mode=False)
    for name, subcommand in getattr(command, "commands", {}).items():
        show_help(subcommand, [*args, name])

show_help(main, [])
print("Imported:", sorted({"torch", "pydantic"} & sys.modules.keys()))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "pretrain-encoder [OPTIONS]" in output
    assert "vl ask [OPTIONS]" in output
    assert output.endswith("Imported: []\n")


def test_sampling_a_prompt_imports_no_slow_library_that_it_does_not_use():
    script = """
import sys
from mltgan.cli import main

main(["sample", "a red bird", "--out", "birds"], standalone_mode=False)
slow_modules = {"scipy", "sympy", "torchvision", "transformers", "triton", "huggingface_hub.hf_api"}
print("Imported:", sorted(slow_modules & sys.modules.keys()))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert Path("birds/000000.png").exists()
    assert output.endswith("Imported: []\n")


def test_non_ascii_captions_work_in_the_c_locale():
    for name, caption in (("a", "\ufeffun café\r\n"), ("b", "一只鸟")):
        write_solid_image(f"unicode/train/{name}.png", (ord(name), 0, 0))
        write_file(f"unicode/train/{name}.txt", caption)
    # Python reads the locale at startup, so this needs a new interpreter.
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    args = ["pretrain-encoder", "--dataset", "unicode", "--preset", "tiny", "--steps", "1"]
    subprocess.run([*MLTGAN_COMMAND, *args], env=environment, check=True)
    run_cli("train", "--steps", 1)
    assert Path("output/unicode/previews/step-000000001.png").exists()  # Rendering the captions did not fail.
    assert sorted(mltgan.load("output/unicode").encoder.vocabulary.words) == ["café", "un", "一", "只", "鸟"]


def test_encoder_can_be_reused_but_not_replaced(trained_run, bird_dataset):
    run_cli("train", "--encoder", trained_run, "--run-dir", "second", "--steps", 3)
    assert Path("second/model.safetensors").read_bytes() == (trained_run / "model.safetensors").read_bytes()
    assert {entry["phase"] for entry in read_json_lines("second/log.jsonl")} == {"train"}
    mltgan.pretrain_encoder(dataset=bird_dataset, preset="tiny", run_dir="other", steps=3, seed=1)
    args = ["train", "--run-dir", "second"]
    assert "another encoder" in run_cli(*args, "--encoder", "other", expect_success=False).output
    shutil.copy("other/encoder.safetensors", "second")
    assert "not the encoder that" in run_cli(*args, "--steps", 4, expect_success=False).output


def read_working_directory():
    """Return the content of every file but the locks, and None for every directory."""
    paths = [path for path in Path().rglob("*") if path.name != ".lock"]
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("pretrain-encoder", "mltgan data fetch cub"),
        ("pretrain-encoder --dataset missing", "Dataset not found"),
        ("pretrain-encoder --preset huge", "not found: 'huge'"),
        ("pretrain-encoder --run-dir trained --device cuda:99", "Device not found: 'cuda:99'"),
        ("pretrain-encoder --run-dir trained --steps 9", "depends on its encoder"),
        ("train --dataset cub --preset tiny", "mltgan data fetch cub"),
        ("train --run-dir trained --set generator.width=16", "generator.width is 8 in the run, not 16"),
        ("train --run-dir trained --set variant=dm-gan", "variant is mlt-gan in the run, not dm-gan"),
        ("train --run-dir trained --preset small", "encoder.image_size"),
        ("train --run-dir trained --seed 1", "seed is 0 in the run, not 1"),
        ("train --run-dir trained --steps 5 --epochs 5", "not both"),
        ("train --run-dir trained --batch-size 1", "train.batch_size"),
        ("train --encoder trained --run-dir new --set variant=dm-gan", "variant is mlt-gan"),
        ("sample", "No run found"),
        ("sample --run-dir trained --count 0", "count must be"),
        ("sample --run-dir trained --seed -1", "seed must be"),
        ("sample --run-dir trained --prompts missing.txt", "Prompts file not found: missing.txt"),
        ("sample bird --model trained/config.yaml", "not written by mltgan"),
        ("sample --run-dir trained --split validation", "has no image"),
        ("sample --run-dir trained --split train", "test or validation"),
        ("sample bird --truncation nan", "truncation must be"),
        ("sample bird --best-of 0", "best_of must be"),
        ("sample bird --interpolate captions", "at least two"),
        ("sample bird --run-dir trained --reference trained/config.yaml", "not an image"),
        ("export --run-dir trained --out model.txt", ".onnx"),
        ("serve --run-dir missing", "Run or model file not found"),
        ("score --run-dir trained", "no samples yet"),
        ("report missing", "not a run"),
    ],
)
def test_invalid_command_prints_an_error_and_changes_no_file(trained_run, command_line, expected_message):
    expected_files = read_working_directory()
    assert expected_message in run_cli(*command_line.split(), expect_success=False).stderr
    assert read_working_directory() == expected_files
