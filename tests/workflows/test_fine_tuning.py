import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import (
    compute_relative_error,
    load_validated_dataset,
    run_cli,
    write_file,
    write_noise_images,
    write_solid_image,
)

import mltgan
from mltgan.serialization.safetensors_io import load_state_dict
from mltgan.training.logger import read_log
from mltgan.training.run_directory import RunDirectory

OPTIONS = {"dataset": "cats", "preset": "tiny", "set": {"pretrain.steps": 3}}
PROJECTED_VALUES = {
    "pretrain.steps": 1,
    "discriminator.type": "projected",
    "discriminator.word_weight": 0.1,
    "discriminator.width": 4,
    "train.frechet_weight": 1,
    "train.patch_frechet_weight": 1,
    "train.reconstruction_weight": 1,
    "train.reconstruction_steps": 4,
    "train.diffaugment_ramp_epochs": [3, 4],
    "train.orthogonalize_gradients": True,
    "train.export_discriminator": True,
}


@pytest.fixture(autouse=True)
def cat_dataset():
    for index, path in enumerate(sorted(write_noise_images("cats/train", 8).iterdir())):
        write_file(path.with_suffix(".txt"), "a red cat" if index % 2 else "a tabby cat")


def test_existing_embeddings_are_frozen_and_new_ones_are_trained(trained_run):
    base = mltgan.load(trained_run)
    tuned = mltgan.load(mltgan.train(from_model=trained_run, steps=2, **OPTIONS))
    assert tuned.encoder.vocabulary.words == [*base.encoder.vocabulary.words, "cat", "tabby"]
    tuned_state = tuned.encoder.state_dict()
    for key, tensor in base.encoder.state_dict().items():
        assert torch.equal(tuned_state[key][: len(tensor)], tensor), key
    assert tuned_state["text.embedding.weight"][-2:].ne(0).all()
    assert (
        0
        < compute_relative_error(
            tuned.generator.initial_stage.linear.weight, base.generator.initial_stage.linear.weight
        )
        < 0.05
    )
    assert tuned.training["origin_sha256"] == base.checksum


def test_dataset_without_new_words_spends_one_step_on_the_encoder(trained_run):
    for path in Path("cats/train").glob("*.txt"):
        write_file(path, "a red bird")
    run = RunDirectory(mltgan.train(from_model=trained_run, dataset="cats", preset="tiny", steps=1))
    assert [row["step"] for row in read_log(run) if row["phase"] == "pretrain"] == [1]
    assert mltgan.load(run.path).encoder.compute_checksum() == mltgan.load(trained_run).encoder.compute_checksum()


@pytest.mark.parametrize(
    ("new_caption_count", "overrides", "expected_minutes"),
    [(1, {}, 80 / 8), (4, {}, 80 * 0.15), (1, {"pretrain.minutes": 30, "pretrain.steps": 1}, 30)],
)
def test_time_for_new_words_follows_their_share_of_captions(
    trained_run, monkeypatch, new_caption_count, overrides, expected_minutes
):
    for index, path in enumerate(sorted(Path("cats/train").glob("*.txt"))):
        write_file(path, "a red cat" if index < new_caption_count else "a red bird")
    write_solid_image("cats/test/0.png")
    write_file("cats/test/0.txt", "a red bird")
    monkeypatch.setattr("mltgan.runs.pretraining.NEW_WORD_STEPS", 1)
    overrides = overrides | {"data.validation_share": 0}
    run_path = mltgan.train(from_model=trained_run, steps=1, minutes=80, **OPTIONS | {"set": overrides})
    assert RunDirectory(run_path).load_config().pretrain.minutes == pytest.approx(expected_minutes)


def test_fine_tuning_resumes_exactly_without_the_base_model(trained_run):
    mltgan.train(from_model=trained_run, run_dir="uninterrupted", steps=4, seed=1, **OPTIONS)
    for steps in (1, 2):
        mltgan.train(from_model=trained_run, run_dir="resumed", steps=steps, seed=1, **OPTIONS)
    shutil.rmtree(trained_run)
    mltgan.train(run_dir="resumed", steps=4)
    assert Path("resumed/model.safetensors").read_bytes() == Path("uninterrupted/model.safetensors").read_bytes()


def test_first_step_keeps_the_base_models_images_of_a_narrow_dataset(trained_run):
    for path in Path("cats/train").glob("*.txt"):
        write_file(path, "a red bird")
    base_weights = load_file(trained_run / "model.safetensors")
    for key in base_weights:  # Statistics that differ from the dataset's.
        if key.startswith("generator.") and key.endswith("running_mean"):
            base_weights[key] += base_weights[key.replace("mean", "var")].sqrt() / 2
    with safe_open(trained_run / "model.safetensors", "pt") as file:
        save_file(base_weights, "base.safetensors", file.metadata())

    overrides = {"discriminator_only_steps": 1, "bn_calibration_batches": 16}
    options = OPTIONS | {"set": overrides, "batch_size": 8}
    tuned = mltgan.train(from_model="base.safetensors", steps=1, **options)

    actual, expected, unshifted = (
        mltgan.load(path).generate("a red bird", count=8, output_type="tensor")
        for path in (tuned, "base.safetensors", trained_run)
    )
    assert (actual - expected).norm() < 0.2 * (unshifted - expected).norm()


def test_run_that_ends_before_the_generator_trains_warns(trained_run, capsys):
    options = OPTIONS | {"set": {"pretrain.steps": 1, "discriminator_only_steps": 1}}
    for steps, is_warning_expected in [(1, True), (2, False)]:
        mltgan.train(from_model=trained_run, steps=steps, **options)
        assert ("The generator is unchanged" in capsys.readouterr().err) == is_warning_expected


def test_dataset_of_the_base_models_test_images_is_refused_with_the_cause(trained_run, bird_dataset):
    for index, record in enumerate(load_validated_dataset(bird_dataset).get_split("test")):
        write_file(f"held-out/{index}.png", record.image.read_bytes())
        write_file(f"held-out/{index}.txt", "a red bird")
    with pytest.raises(mltgan.UserError, match="base model or encoder did not hold out"):
        mltgan.train(from_model=trained_run, dataset="held-out", preset="tiny", steps=1)


def test_grown_model_starts_from_the_upsampled_images_of_its_base(trained_run):
    def generate_pixels(run_name, **options):
        overrides = {"pretrain.steps": 1, "discriminator_only_steps": 1} | options.pop("set", {})
        options |= OPTIONS | {"set": overrides}
        (image,) = mltgan.load(mltgan.train(from_model=trained_run, run_dir=run_name, steps=1, **options)).generate("a")
        return image

    expected_pixels = np.asarray(generate_pixels("same").resize((64, 64), Image.Resampling.BILINEAR), float)
    pixels = np.asarray(generate_pixels("grown", resolution=64, set={"generator.layout_blocks": True}), float)

    assert np.abs(pixels - expected_pixels).mean() < 0.1 * expected_pixels.std()
    generator = mltgan.load(mltgan.train(run_dir="grown", steps=3)).generator
    assert generator.detail_block.to_rgb.weight.any()
    assert generator.initial_stage.layout_blocks[0].residual_block.conv2.norm.weight.any()


def test_feature_losses_resume_exactly_and_the_discriminator_is_inherited(trained_run):
    options = OPTIONS | {"set": PROJECTED_VALUES | {"log_every": 10}}  # The reconstruction ends between two entries.
    mltgan.train(from_model=trained_run, run_dir="uninterrupted", steps=5, **options)
    for steps in (3, 5):
        mltgan.train(from_model=trained_run, run_dir="resumed", steps=steps, **options)
    base_path = Path("resumed/model.safetensors")
    assert base_path.read_bytes() == Path("uninterrupted/model.safetensors").read_bytes()
    last_row = read_log(RunDirectory("resumed"))[-1]
    assert min(last_row["frechet"], last_row["patch_frechet"], last_row["reconstruction"]) > 0

    def get_head_error(run_name, **options):
        path = mltgan.train(from_model=base_path, dataset="cats", run_dir=run_name, steps=1, batch_size=2, **options)
        weights = [load_state_dict(file, "discriminator.") for file in (path / "model.safetensors", base_path)]
        return compute_relative_error(*(state_dict["heads.0.text_head.weight"] for state_dict in weights))

    overrides = {"pretrain.steps": 1, "check_encoder": False, "export_discriminator": True, "learning_rate": 1e-5}
    assert get_head_error("inherited", set=overrides | {"discriminator.word_weight": 0.2}) < 0.01
    overrides = PROJECTED_VALUES | {"discriminator.normalization": "spectral"}
    assert get_head_error("new", preset="tiny", seed=1, set=overrides) > 0.5


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--from trained", "Pass --dataset"),
        ("--from trained --run-dir trained", "did not start from"),
        ("--from trained --encoder trained --dataset cats", "not both"),
        ("--from trained/encoder.safetensors --dataset cats", "an encoder"),
        ("--from trained --dataset cats --set generator.width=16", "generator.width is 8"),
        ("--from trained --dataset cats --resolution 128", "at 32 or 64 pixels"),
    ],
)
def test_invalid_options_are_refused_and_create_no_run(trained_run, args, message):
    assert message in run_cli("train", *args.split(), expect_success=False).stderr
    assert not Path("output").exists()


def test_run_without_captions_inherits_a_word_loss_and_resumes(trained_run):
    base_run = mltgan.train(from_model=trained_run, steps=1, **OPTIONS | {"set": PROJECTED_VALUES})
    write_noise_images("unlabeled/train", 8)
    mltgan.train(from_model=base_run, dataset="unlabeled", run_dir="tuned", steps=1, batch_size=2)
    run = RunDirectory(mltgan.train(run_dir="tuned", steps=2))
    assert run.load_config().discriminator.word_weight == PROJECTED_VALUES["discriminator.word_weight"]
    assert [(entry["step"], entry["skipped"]) for entry in read_log(run)] == [(1, 0), (2, 0)]
