"""What a training command keeps, inherits, records, reports and refuses."""

import json
import shlex
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from support import run_cli, write_file, write_noise_images, write_solid_image

import mltgan
from mltgan.common.files import read_json
from mltgan.common.versions import get_versions
from mltgan.runs import encoder_check
from mltgan.runs.request import parse_request
from mltgan.runs.session import open_session
from mltgan.serialization.safetensors_io import read_metadata
from mltgan.training.run_directory import RunDirectory


def test_naming_a_preset_file_again_keeps_set_values_and_applies_only_its_edits(bird_dataset):
    write_file("custom.yaml", "extends: tiny\nlog_every: 2\ndata: {flip: true}\ntrain: {kl_weight: 3}")
    options = {"dataset": bird_dataset, "run_dir": "run"}
    mltgan.pretrain_encoder(**options, preset="custom.yaml", steps=1, set={"data.flip": False, "log_every": 5})
    write_file("custom.yaml", "extends: tiny\nlog_every: 3\ndata: {flip: true}\ntrain: {epochs: 7}")
    with open_session(parse_request("train", options | {"preset": "./custom.yaml"})) as session:
        config = session.config
    assert (config.data.flip, config.pretrain.steps) == (False, 1)
    assert (config.log_every, config.train.kl_weight, config.train.epochs, config.train.steps) == (3, 1, 7, None)


@pytest.mark.parametrize("options", [{"encoder": "base"}, {"encoder": "base/encoder.safetensors", "preset": "tiny"}])
def test_reused_encoder_passes_on_data_flip(bird_dataset, options):
    mltgan.pretrain_encoder(dataset=bird_dataset, run_dir="base", preset="tiny", steps=1, set={"data.flip": False})
    run = mltgan.train(dataset=bird_dataset, run_dir="run", steps=1, **options)
    assert RunDirectory(run).load_config().data.flip is False


@pytest.mark.parametrize(
    ("name_format", "expected_weight", "expected_message"),
    [("COCO_train2014_{:012}.png", 50, "The dataset is COCO"), ("flower_{}.png", 5, "The dataset is not COCO")],
)
def test_coco_values_follow_the_content_and_are_printed(name_format, expected_weight, expected_message, capsys):
    directory = write_noise_images("dataset", 3)
    images = []
    for index in range(3):
        path = (directory / f"{index}.png").rename(directory / name_format.format(index))
        images.append({"id": index, "file_name": path.name})
    annotations = [{"image_id": index, "caption": "a flower"} for index in range(3)]
    write_file("dataset/captions_train2014.json", json.dumps({"images": images, "annotations": annotations}))
    with open_session(parse_request("pretrain", {"dataset": "dataset"})) as session:
        assert session.config.train.damsm_weight == expected_weight
    output = capsys.readouterr().err
    assert expected_message in output
    assert f"train.damsm_weight={expected_weight}" in output


def test_encoder_at_chance_stops_training_until_the_printed_command_has_run(monkeypatch):
    for color in ("red", "lime", "blue", "yellow", "black", "white", "purple", "cyan", "orange", "gray"):
        write_solid_image(f"colors/train/{color}.png", color)
        write_file(f"colors/train/{color}.txt", color)
    monkeypatch.setattr(encoder_check, "MIN_RECOMMENDED_STEPS", 60)
    overrides = {"train.check_encoder": True, "pretrain.cached_crops": 1, "pretrain.learning_rate": 0.005}
    mltgan.pretrain_encoder(dataset="colors", run_dir="run", preset="tiny", steps=1, set=overrides)
    with pytest.raises(mltgan.UserError, match="--run-dir other --dataset"):
        mltgan.train(run_dir="other", encoder="run", steps=1, set={"train.check_encoder": True})
    assert not Path("other").exists()
    with pytest.raises(mltgan.UserError, match="chance is 50%") as error:
        mltgan.train(run_dir="run", steps=1)

    run_cli(*shlex.split(str(error.value).splitlines()[-1])[1:])
    mltgan.train(run_dir="run", steps=1)
    assert read_metadata(Path("run/encoder.safetensors"))["training"]["step"] == 60
    assert Path("run/model.safetensors").exists()


def test_fine_tuning_continues_if_the_encoder_is_at_chance(bird_dataset, template_runs, monkeypatch):
    monkeypatch.setattr(encoder_check, "measure_pairwise_accuracy", lambda *args: 50)
    args = ["--dataset", bird_dataset, "--preset", "tiny", "--run-dir", "tuned", "--steps", 1]
    output = run_cli("train", "--from", template_runs / "trained", *args, "--set", "check_encoder=true").output
    assert "mltgan pretrain-encoder --run-dir tuned-pretrained --dataset" in output
    assert Path("tuned/model.safetensors").exists()


def test_run_and_files_record_versions_and_no_absolute_path(trained_run, bird_dataset):
    (versions,) = read_json(trained_run / "run.json")["versions"]
    assert versions.keys() == get_versions().keys()
    assert versions["mltgan"] == mltgan.__version__
    assert versions["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    for name in ("encoder", "model"):
        metadata = read_metadata(trained_run / f"{name}.safetensors")
        assert metadata["training"]["versions"] == versions
        assert str(bird_dataset.parents[1]) not in json.dumps(metadata)


@pytest.mark.parametrize(
    ("settings", "tensors", "expected"),
    [
        ({"depth": 3}, {}, "unknown setting 'depth'"),
        ({"width": -1}, {}, "setting 'width' is -1"),
        ({}, {"generator.extra": torch.ones(1)}, "unknown tensor 'generator.extra'"),
        ({"latent_dim": 9}, {}, r"tensor 'generator\..*' has shape"),
    ],
)
def test_unexpected_content_of_a_model_file_is_named(template_runs, settings, tensors, expected):
    path = template_runs / "trained/model.safetensors"
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["mltgan"])
    metadata["settings"]["generator"] |= settings
    tensors = safetensors.torch.load_file(path) | tensors
    safetensors.torch.save_file(tensors, "edited.safetensors", {"mltgan": json.dumps(metadata)})
    with pytest.raises(mltgan.UserError, match=expected):
        mltgan.load("edited.safetensors")


def test_run_directory_may_be_named_demo_but_not_be_the_dataset():
    assert parse_request("pretrain", {"dataset": "demo", "run_dir": "demo"}).run.path == Path("demo")
    with pytest.raises(mltgan.UserError, match="is the dataset itself"):
        parse_request("pretrain", {"dataset": "./demo", "run_dir": "demo"})


def test_fine_tuning_prints_each_note_once(bird_dataset_copy, template_runs):
    write_noise_images(bird_dataset_copy / "unused", 1)
    args = ["--dataset", "birds", "--preset", "tiny", "--steps", 1, "--set", "pretrain.steps=1"]
    output = run_cli("train", "--from", template_runs / "trained", *args).output
    assert output.count("unused/0.png") == 1


def test_run_json_of_the_user_is_not_overwritten(pretrained_run):
    path = write_file(pretrained_run / "run.json", '{"notes": "mine"}')
    with pytest.raises(mltgan.UserError, match="was not written by mltgan"):
        mltgan.train(run_dir=pretrained_run, steps=1)
    assert read_json(path) == {"notes": "mine"}
