"""`mltgan sample`: caption order, determinism, resuming, output directories and previews."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support import (
    load_validated_dataset,
    read_json_lines,
    read_sample_pixels,
    run_cli,
    write_file,
    write_noise_images,
    write_solid_image,
)

import mltgan
from mltgan.common.files import hash_file
from mltgan.inference.text_to_image import Model
from mltgan.runs.sample_store import SampleDirectory
from mltgan.serialization.safetensors_io import read_metadata
from mltgan.training.run_directory import RunDirectory


def test_count_is_exact_and_captions_are_interleaved_by_image(trained_run, bird_dataset):
    directory = mltgan.sample(run_dir=trained_run, count=37, batch_size=4)
    rows = read_json_lines(directory / "metadata.jsonl")
    assert [row["file_name"] for row in rows] == sorted(path.name for path in directory.glob("*.png"))
    assert {(row["seed"], row["model_sha256"]) for row in rows} == {(0, hash_file(trained_run / "model.safetensors"))}

    # The test split has 7 images with 5 captions each.
    sampled_captions = [row["text"] for row in rows]
    test_captions = []
    for test_row in read_json_lines(bird_dataset / "test/metadata.jsonl"):
        assert set(sampled_captions[:7]) & set(test_row["text"])
        test_captions += test_row["text"]
    assert sorted(sampled_captions[:35]) == sorted(test_captions)
    assert sampled_captions[35:] == sampled_captions[:2]


def test_pixels_are_independent_of_batch_size_and_interface(trained_run):
    prompts = ["a bird", "a red bird with blue wings", "green"]
    small_batches = mltgan.sample(prompts, run_dir=trained_run, count=39, batch_size=1, out="small")
    large_batches = mltgan.sample(prompts, run_dir=trained_run, count=39, batch_size=64, out="large")
    assert [row["text"] for row in read_json_lines(large_batches / "metadata.jsonl")] == 13 * prompts
    pixels = read_sample_pixels(small_batches)
    assert np.array_equal(pixels, read_sample_pixels(large_batches))
    assert np.array_equal(pixels[:3], np.stack(mltgan.load(trained_run).generate(prompts)))


def test_test_split_does_not_leak_into_model_or_samples(bird_dataset, bird_dataset_copy):
    def train_and_read_files(dataset, run_directory):
        mltgan.pretrain_encoder(
            dataset=dataset, preset="tiny", run_dir=run_directory, steps=2, set={"data.validation_share": 0.3}
        )
        mltgan.train(run_dir=run_directory, steps=5, set={"image_conditioning_fraction": 1})
        return [read_file_content(Path(run_directory, f"{name}.safetensors")) for name in ("encoder", "model", "best")]

    def read_file_content(path):
        # The fingerprints of the test images only keep them in their split.
        arrays = {key: array.tobytes() for key, array in load_file(path).items() if key != "fingerprints.test"}
        return arrays, read_metadata(path)

    expected_files = train_and_read_files(bird_dataset, "original")
    for image_index, image_path in enumerate(bird_dataset_copy.glob("test/*.png")):
        write_solid_image(image_path, (image_index, 0, 0))
    assert train_and_read_files(bird_dataset_copy, "changed_images") == expected_files
    expected_pixels = read_sample_pixels(mltgan.sample(run_dir="original", count=14))
    assert np.array_equal(read_sample_pixels(mltgan.sample(run_dir="changed_images", count=14)), expected_pixels)

    captions_path = bird_dataset_copy / "test/metadata.jsonl"
    write_file(captions_path, captions_path.read_text().replace("bird", "zzyzx"))
    assert train_and_read_files(bird_dataset_copy, "changed_captions") == expected_files


def test_interrupted_sampling_resumes(trained_run, monkeypatch):
    expected_pixels = read_sample_pixels(mltgan.sample(run_dir=trained_run, count=70, out="uninterrupted"))
    original_generate_batch = Model.generate_on_device
    batch_starts = []

    def interrupt_third_batch(model, prompts, image_indices, *args):
        batch_starts.append(image_indices[0])
        if len(batch_starts) == 3:
            raise KeyboardInterrupt
        return original_generate_batch(model, prompts, image_indices, *args)

    monkeypatch.setattr(Model, "generate_on_device", interrupt_third_batch)
    with pytest.raises(KeyboardInterrupt):
        mltgan.sample(run_dir=trained_run, count=70)
    assert "incomplete" in run_cli("score", "--run-dir", trained_run, expect_success=False).output
    assert np.array_equal(read_sample_pixels(mltgan.sample(run_dir=trained_run, count=70)), expected_pixels)
    assert batch_starts == [0, 32, 64, 64]


def test_summary_counts_existing_images_of_a_regenerated_batch(trained_run, capsys):
    (mltgan.sample(run_dir=trained_run, count=5) / "000003.png").unlink()
    mltgan.sample(run_dir=trained_run, count=5)
    assert "(4 already existed)" in capsys.readouterr().err


def test_stale_run_samples_are_not_scored_and_are_regenerated(trained_run, bird_dataset_copy):
    stale_pixels = read_sample_pixels(mltgan.sample(run_dir=trained_run, count=6))
    mltgan.train(run_dir=trained_run, dataset=bird_dataset_copy, steps=4)
    for args in (["--run-dir", trained_run], [trained_run / "samples"]):
        assert "the model has changed" in run_cli("score", *args, expect_success=False).output

    pixels = read_sample_pixels(mltgan.sample(run_dir=trained_run, count=4))
    assert len(list(trained_run.glob("samples/*.png"))) == 4
    assert not np.array_equal(pixels, stale_pixels[:4])
    assert not np.array_equal(pixels, read_sample_pixels(mltgan.sample(run_dir=trained_run, count=4, seed=1)))

    write_file(bird_dataset_copy / "test/metadata.jsonl", json.dumps({"file_name": "0000.png", "text": "a bird"}))
    assert "captions have changed" in run_cli("score", "--run-dir", trained_run, expect_success=False).output


def test_existing_files_are_not_overwritten(trained_run):
    prompt_directory = mltgan.sample("a red bird", run_dir=trained_run)
    assert prompt_directory.parent == trained_run / "prompts"
    assert mltgan.sample("a red bird!", run_dir=trained_run) != prompt_directory
    expected_messages = {
        prompt_directory: "contains samples of another",
        write_noise_images("photos", 1): "contains other files",
        write_file("foreign/samples.json", '{"count": 1}').parent: "contains other files",
        trained_run / "samples": "is reserved for",
    }
    for directory, expected_message in expected_messages.items():
        result = run_cli("sample", "a bird", "--run-dir", trained_run, "--out", directory, expect_success=False)
        assert expected_message in result.output


def test_directory_name_and_manifest_keys_are_stable(monkeypatch):
    """Both are stored: with other values, a repeated command would not find its earlier samples."""
    model_checksum = "f03098ba9213c7c626039177871b12698ac5e7609585977e7fcc6b83796bb4e0"  # Part of the name's hash.
    monkeypatch.setattr("mltgan.inference.text_to_image.hash_file", lambda path: model_checksum)
    directory = mltgan.sample("A red bird!", model="bundled", precision="float32", truncation=0.5, seed=3)
    assert directory == Path("output/prompts/a-red-bird-b82267a1")
    assert json.loads((directory / "samples.json").read_text()).keys() == {
        *("model_sha256", "seed", "captions_sha256", "precision", "count", "model", "dataset", "test_share"),
        *("is_complete", "split", "validation_share", "zoom", "steering", "first_index", "plugins"),
    }


def test_moved_run_is_still_scored(trained_run):
    mltgan.sample(run_dir=trained_run, count=3)
    shutil.move(trained_run, "moved")
    provenance = mltgan.score(run_dir="moved", metrics="fid")["provenance"]["fid"]
    assert provenance["took_part_in_training"] is False


def test_validation_samples_are_separate_and_scored_against_validation_split(bird_dataset):
    overrides = {"data.validation_share": 0.3, "data.zoom": 1}
    run_directory = mltgan.pretrain_encoder(dataset=bird_dataset, preset="tiny", steps=1, set=overrides)
    mltgan.train(run_dir=run_directory, steps=1)
    directory = mltgan.sample(run_dir=run_directory, split="validation", count=4)
    assert not (run_directory / "samples").exists()

    records = load_validated_dataset(bird_dataset, validation_share=0.3).get_split("validation")
    validation_captions = {caption for record in records for caption in record.captions}
    assert {row["text"] for row in read_json_lines(directory / "metadata.jsonl")} <= validation_captions

    provenance = mltgan.score(directory, metrics="fid")["provenance"]["fid"]
    assert provenance["real"]["count"] == len(records)
    assert provenance["real"]["crop"] == "shorter side to 32, centre 32"
    assert not provenance["samples"]["from_test_captions"]


def test_sampling_options_are_recorded_and_previews_are_not_scored(trained_run):
    args = ["--count", 3, "--truncation", 0.5, "--best-of", 2, "--sheet", "--stages", "--attention"]
    directory = Path(run_cli("sample", "--run-dir", trained_run, *args).stdout.strip())
    assert directory.parent == trained_run / "prompts"
    row = read_json_lines(directory / "metadata.jsonl")[2]
    assert (row["truncation"], row["best_of"]) == (0.5, 2)
    png_text = Image.open(directory / row["file_name"]).text
    assert (png_text["caption"], png_text["seed"], float(png_text["match"])) == (row["text"], "0", row["match"])
    assert len(list(directory.glob("views/*.png"))) == 7
    assert "3 samples, seed 0; truncation 0.5; best of 2" in run_cli("score", directory, "--metrics", "is").stdout
    result = run_cli("sample", "--run-dir", trained_run, "--out", directory, expect_success=False)
    assert "another model" in result.stderr


def test_previews_are_removed_when_samples_change(trained_run):
    directory = mltgan.sample(run_dir=trained_run, count=2, sheet=True, interpolate="seeds")
    assert Image.open(directory / "views/seeds.gif").n_frames > 16
    mltgan.sample(run_dir=trained_run, count=2, interpolate="captions")
    assert Image.open(directory / "views/captions.gif").n_frames <= 32
    assert len(list(directory.glob("views/*"))) == 3
    for changed_options in ({"count": 3}, {"count": 3, "seed": 1}):
        mltgan.sample(run_dir=trained_run, **changed_options)
        assert not list(directory.glob("views/*"))
        mltgan.sample(run_dir=trained_run, sheet=True, **changed_options)


def test_model_file_generates_from_prompts_beside_an_unrelated_config_file(trained_run):
    model_path = write_file("project/model.safetensors", (trained_run / "model.safetensors").read_bytes())
    write_file("project/config.yaml", "unrelated_key: 1")
    assert len(read_sample_pixels(mltgan.sample("a red bird", model=model_path))) == 1


def test_model_file_samples_a_dataset_regardless_of_an_adjacent_config_file(trained_run, bird_dataset):
    expected_pixels = read_sample_pixels(mltgan.sample(run_dir=trained_run, count=9))
    model_path = write_file("project/model.safetensors", (trained_run / "model.safetensors").read_bytes())
    write_file("project/config.yaml", "unrelated_key: 1")
    directory = mltgan.sample(model=model_path, dataset=bird_dataset, count=9)
    assert np.array_equal(read_sample_pixels(directory), expected_pixels)
    assert sorted(os.listdir("project")) == ["config.yaml", "model.safetensors"]
    assert "--dataset" in run_cli("sample", "--model", model_path, expect_success=False).stderr


def test_manifest_has_no_absolute_path_and_resolves_after_a_move(trained_run, bird_dataset_copy):
    Path("before").mkdir()
    for path in (trained_run, bird_dataset_copy):
        shutil.move(path, "before")
    mltgan.sample(model="before/trained/model.safetensors", dataset="before/birds", count=2, out="before/images")
    stored_values = json.loads(Path("before/images/samples.json").read_text())
    assert (stored_values["model"], stored_values["dataset"]) == ("../trained/model.safetensors", "../birds")

    root = Path(shutil.move("before", "after")).resolve()
    manifest = SampleDirectory(root / "images").read_manifest()
    assert (Path(manifest.model), Path(manifest.dataset)) == (root / "trained/model.safetensors", root / "birds")


def test_manifest_outside_the_home_directory_omits_the_user_name(trained_run, monkeypatch):
    model_path = write_file("alice/birds.safetensors", (trained_run / "model.safetensors").read_bytes()).resolve()
    monkeypatch.setenv("HOME", str(model_path.parent))
    directory = mltgan.sample("a bird", model=model_path, out="shared")
    assert "alice" not in (directory / "samples.json").read_text()
    assert Path(SampleDirectory(directory).read_manifest().model) == model_path


@pytest.mark.parametrize(
    ("file_name", "options"),
    [
        ("000003.png", {"count": 6}),
        ("000001.png", {"count": 2, "seed": 1}),
        ("000001.png", {"count": 1}),
        ("metadata.jsonl", {"count": 2}),
        ("views/sheet.png", {"count": 3, "sheet": True}),
        ("views/seeds.gif", {"count": 3, "interpolate": "seeds"}),
    ],
)
def test_foreign_file_under_a_generated_name_is_kept(trained_run, file_name, options):
    path = mltgan.sample(run_dir=trained_run, count=2) / file_name
    content = write_solid_image("photo.png").read_bytes()
    write_file(path, content)
    with pytest.raises(mltgan.UserError, match=path.name):
        mltgan.sample(run_dir=trained_run, **options)
    assert path.read_bytes() == content


def test_empty_image_of_a_power_failure_is_regenerated(trained_run):
    path = mltgan.sample(run_dir=trained_run, count=2) / "000001.png"
    content = path.read_bytes()
    path.write_bytes(b"")
    mltgan.sample(run_dir=trained_run, count=2)
    assert path.read_bytes() == content


def test_index_selects_images_of_a_larger_count(trained_run):
    prompts = ["a bird", "a red bird", "green"]
    all_images = mltgan.sample(prompts, run_dir=trained_run, count=40, seed=2)
    directories = [mltgan.sample(prompts, run_dir=trained_run, index=index, seed=2) for index in (4, 35)]
    for directory, expected_name in zip(directories, ["000004.png", "000035.png"], strict=True):
        (path,) = directory.glob("*.png")
        assert path.read_bytes() == (all_images / expected_name).read_bytes()
        assert Image.open(path).text["model_sha256"] == hash_file(trained_run / "model.safetensors")


def test_checksum_refuses_other_weights(trained_run):
    checksum = hash_file(trained_run / "model.safetensors")[:12]
    run_cli("sample", "a bird", "--run-dir", trained_run, "--checksum", checksum)
    result = run_cli("sample", "a bird", "--run-dir", trained_run, "--checksum", 12 * "0", expect_success=False)
    assert f"starts with {checksum}" in result.stderr


def test_trained_images_in_a_test_split_are_excluded_and_counted(trained_run, bird_dataset_copy):
    metadata_path = bird_dataset_copy / "test/metadata.jsonl"
    rows = read_json_lines(metadata_path)
    for training_path in sorted(bird_dataset_copy.glob("train/*.png"))[:2]:
        path = training_path.rename(metadata_path.with_name(f"moved-{training_path.name}"))
        rows.append({"file_name": path.name, "text": "a bird from training"})
    shutil.rmtree(bird_dataset_copy / "train")
    write_file(metadata_path, "\n".join(map(json.dumps, rows)))

    result = run_cli("sample", "--run-dir", trained_run, "--dataset", bird_dataset_copy, "--count", 18)
    assert re.search(r"Excluded 2 ", result.stderr)
    captions = {row["text"] for row in read_json_lines(trained_run / "samples/metadata.jsonl")}
    assert "a bird from training" not in captions


def test_samples_of_snapshots_and_latest_model_do_not_collide(trained_run):
    run = RunDirectory(trained_run)
    checksums = {}
    for step in (3, 4):
        mltgan.train(run_dir=trained_run, steps=step)
        write_file(trained_run / f"snapshots/step-{step:08}.safetensors", run.model_path.read_bytes())
        checksums[step] = hash_file(run.model_path)
    directories = {step: mltgan.sample(model=f"{trained_run}@{step}", count=2) for step in checksums}
    assert mltgan.sample(run_dir=trained_run, count=2) == run.samples_directory
    for step, directory in directories.items():
        assert directory.parent == run.prompts_directory
        assert Image.open(directory / "000001.png").text["model_sha256"] == checksums[step]
    assert directories[3] != directories[4]
