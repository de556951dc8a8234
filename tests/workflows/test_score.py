"""`score`, end to end. tests/metrics/test_protocols.py checks the networks at their real resolution."""

import functools
import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import read_json_lines, run_cli, write_file, write_noise_images

import mltgan
from mltgan.common.metric_format import METRIC_TITLES, format_scores
from mltgan.common.versions import get_versions
from mltgan.config.components import list_component_names
from mltgan.data.image_directory import read_image_directory
from mltgan.data.synthetic_birds import generate_dataset
from mltgan.metrics import feature_extraction, image_sets, preprocessors, protocols
from mltgan.metrics.feature_extraction import FeatureExtractor
from mltgan.metrics.image_sets import ImageSet
from mltgan.runs import sample_store, score_store
from mltgan.runs.score_store import load_score_history
from mltgan.runtime.workers import WorkerProcessPool

METRIC_NAMES = [name for name in list_component_names("metric") if name != "clip_score"]  # Those of `all`.


@pytest.fixture(scope="module", autouse=True)
def low_resolution_networks():
    """Run the real networks on small inputs, and build each Inception once."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(protocols, "INCEPTION_IMAGE_SIZE", 75)
        monkeypatch.setattr(preprocessors, "DINOV2_IMAGE_SIZE", 56)
        for name in ("_build_imagenet_features", "_build_imagenet_classifier"):
            monkeypatch.setattr(protocols, name, functools.cache(getattr(protocols, name)))
        yield


@pytest.fixture(autouse=True)
def private_cache(monkeypatch):
    """Keep low-resolution features out of the session's cache, where they would have the real features' keys."""
    monkeypatch.setenv("MLTGAN_CACHE", "cache")


def read_stored_scores(run_directory):
    return json.loads((run_directory / "scores.json").read_text())


def test_every_metric_has_a_title():
    assert list(METRIC_TITLES) == list_component_names("metric")


def test_all_metrics_have_provenance_and_each_image_is_decoded_once(trained_run, monkeypatch):
    mltgan.sample(run_dir=trained_run, count=5, seed=7)
    decode_spy = mock.Mock(wraps=image_sets.decode_image)
    monkeypatch.setattr(image_sets, "decode_image", decode_spy)

    scores = json.loads(run_cli("score", "--run-dir", trained_run, "--metrics", "all", "--json").stdout)

    decoded_files = [call.args[0].file for call in decode_spy.call_args_list]
    assert len(decoded_files) == len(set(decoded_files)) == 5 + 7 + 24
    for name in (*METRIC_NAMES, "r_precision_real", "text_match_real", "kid_deviation"):
        assert isinstance(scores[name], float)
    provenance = scores["provenance"]
    assert provenance["fid"]["protocol"] == "dmgan"
    assert provenance["fid"]["samples"]["seed"] == 7
    assert provenance["fid"]["samples"]["count"] == 5
    assert provenance["fid"]["real"]["count"] == 7
    assert provenance["fid"]["real"]["crop"] == "shorter side to 38, centre 32"
    assert [name for name in METRIC_NAMES if provenance[name]["took_part_in_training"]] == ["r_precision"]
    assert any("sample is small" in note for note in scores["notes"])
    assert any("IS cannot exceed the size of its splits" in note for note in scores["notes"])

    assert f"{scores['fid']:.2f}" in run_cli("score", "--run-dir", trained_run).stdout
    assert len(decode_spy.call_args_list) == len(decoded_files)
    assert read_stored_scores(trained_run) == scores


def test_provenance_has_the_public_json_keys():
    provenance = mltgan.score(write_noise_images("fake", 2), real="fake")["provenance"]
    common_keys = ["network", "weights_sha256", "preprocessing", "samples", "took_part_in_training"]
    common_keys += ["related_networks", "versions"]
    image_set_keys = ["set", "count", "crop", "sha256"]
    origin_keys = ["seed", "model_sha256", "step", "from_test_captions", "steering"]
    assert list(provenance["fid"]) == [*common_keys, "protocol", "real", "notes"]
    assert list(provenance["is"]) == [*common_keys, "splits", "notes"]
    assert list(provenance["fid"]["real"]) == [*image_set_keys, "standard"]
    assert list(provenance["fid"]["samples"]) == [*image_set_keys, "size", *origin_keys]


def test_all_skips_the_metrics_that_the_inputs_do_not_allow():
    scores = mltgan.score(write_noise_images("fake", 3), real="fake", metrics="all")
    assert list(scores["provenance"]) == ["fid", "is", "kid", "fd_dinov2"]
    skipped_names = [note.split()[0] for note in scores["notes"] if "is skipped" in note]
    assert skipped_names == ["precision", "recall", "r_precision", "text_match"]


def test_mode_collapse_lowers_recall_but_not_precision():
    write_noise_images("real", 5)
    for index in range(4):
        write_file(f"fake/{index}.png", Path("real/0.png").read_bytes())
    scores = mltgan.score("fake", real="real", metrics="precision,recall")
    assert scores["precision"] == 1
    assert scores["recall"] <= 1 / 5


def test_scores_ignore_file_names_and_the_callers_precision(monkeypatch):
    monkeypatch.setenv("MLTGAN_CACHE_GB", "0")
    write_noise_images("real", 3, seed=1)
    write_noise_images("fake", 5)
    expected = mltgan.score("fake", real="real")
    assert expected["provenance"]["fid"]["real"]["crop"] == "none"
    assert expected["provenance"]["fid"]["took_part_in_training"] is None

    Path("fake/0.png").rename("fake/last.PNG")
    conv_backend = torch.backends.mkldnn.conv
    original_precision = conv_backend.fp32_precision
    conv_backend.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu"):
            actual = mltgan.score("fake", real="real")
        assert conv_backend.fp32_precision == "bf16"
    finally:
        conv_backend.fp32_precision = original_precision
    assert actual["fid"] == expected["fid"]
    assert actual["is"] == expected["is"]


def test_interrupted_score_reuses_its_completed_chunks(monkeypatch):
    monkeypatch.setattr(feature_extraction, "CPU_CHUNK_SIZE", 2)
    write_noise_images("fake", 6, seed=5)
    expected = mltgan.score("fake", metrics="is")
    shutil.rmtree("cache")
    original_run_network = FeatureExtractor._run_network
    call_count = 0

    def interrupt_third_call(*args):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            raise KeyboardInterrupt
        return original_run_network(*args)

    monkeypatch.setattr(FeatureExtractor, "_run_network", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        mltgan.score("fake", metrics="is")
    assert mltgan.score("fake", metrics="is") == expected
    assert call_count == 4


def test_image_has_the_same_features_in_memory_and_from_its_file(trained_run):
    spec = protocols.load_fid_protocol("dmgan").spec
    (image,) = mltgan.load(trained_run).generate("a bird")
    expected = spec.build_network()(torch.tensor(spec.preprocess(image))[None])
    image_set = ImageSet("", read_image_directory(mltgan.sample("a bird", run_dir=trained_run)))
    actual = FeatureExtractor("cpu").extract(image_set, [spec])[spec]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_saved_statistics_give_the_same_fid():
    write_noise_images("real", 3, seed=1)
    write_noise_images("fake", 4)
    expected = mltgan.score("fake", real="real", metrics="fid", save_real_stats="real.npz", save_stats="fake.npz")
    assert mltgan.score("fake", real="real.npz", metrics="fid")["fid"] == pytest.approx(expected["fid"])
    assert mltgan.score("fake", real="fake.npz", metrics="fid")["fid"] == pytest.approx(0, abs=1e-3)


def test_text_match_separates_matching_from_shuffled_captions_on_external_samples():
    generate_dataset(Path("dataset"), {"train": 90, "test": 24})
    metadata_path = Path(shutil.copytree("dataset/test", "external")) / "metadata.jsonl"
    rows = read_json_lines(metadata_path)
    rotated_rows = rows[1:] + rows[:1]
    shuffled_rows = [row | {"text": next_row["text"]} for row, next_row in zip(rows, rotated_rows, strict=True)]
    write_file(metadata_path, "\n".join(map(json.dumps, shuffled_rows)))
    scores = mltgan.score("external", dataset="dataset", metrics="text_match")
    assert scores["text_match"] < 60
    assert scores["text_match_real"] > 65


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ("empty --real fake", "empty is empty"),
        ("nowhere --real fake", "not found: nowhere"),
        ("single --real fake", "at least 2 images"),
        ("fake", "--real or --dataset"),
        ("fake --real fake --metrics fid,lpips", "Unknown metric 'lpips'"),
        ("fake --real fake --protocol clean", "Unknown protocol 'clean'"),
        ("fake --real fake --metrics text_match", "pass --dataset"),
        ("fake --real real.npz --metrics kid", "needs the real images"),
        ("fake --real fake --save-stats single", "already exists"),
        ("corrupt --real fake", "Cannot read truncated.png"),
        ("fake/0.png --real fake", "is a file, not a directory"),
        ("fake --real fake/0.png", "is a file, not a directory"),
        ("fake --model bundled", "or else --model"),
        ("--model bundled", "Pass --dataset"),
        ("--model bundled --count 1", "count"),
        ("fake --real fake --count 5", "--count applies to"),
        ("--training-images --dataset demo --seed 1", "--seed applies to"),
        ("fake --real fake --real-set dfgan", "not both"),
        ("fake --real-set galip", "center or dfgan"),
        ("fake --real fake --save-stats a.npz --save-real-stats a.npz", "Pass two files"),
    ],
)
def test_invalid_inputs_are_rejected(args, expected_message):
    for directory, image_count in {"empty": 0, "single": 1, "fake": 2, "corrupt": 2}.items():
        write_noise_images(directory, image_count)
    write_file("corrupt/truncated.png", Path("fake/0.png").read_bytes()[:200])
    Path("real.npz").touch()
    assert expected_message in run_cli("score", *args.split(), expect_success=False).output


def test_run_directory_means_its_samples_and_another_real_set_keeps_the_earlier_score(trained_run):
    mltgan.sample(run_dir=trained_run, count=3)
    default_scores = mltgan.score(trained_run, metrics="fid")
    assert default_scores["provenance"]["fid"]["samples"]["count"] == 3

    other_scores = mltgan.score(trained_run, metrics="fid", real=write_noise_images("real", 2))

    stored_scores = read_stored_scores(trained_run)
    assert stored_scores["fid"] == other_scores["fid"]
    assert stored_scores["replaced"] == [
        {"fid": default_scores["fid"], "provenance": default_scores["provenance"]["fid"]}
    ]
    assert stored_scores["notes"] == other_scores["notes"] != default_scores["notes"]


def test_config_file_of_another_program_beside_the_samples_is_ignored():
    write_file("project/config.yaml", "learning_rate: 0.1\n")
    samples = write_noise_images("project/images", 2)
    assert mltgan.score(samples, real=samples, metrics="fid")["fid"] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("option", ["real", "weights", "classifier", "save_stats"])
def test_missing_file_or_wrong_suffix_is_named_in_the_error(option):
    with pytest.raises(mltgan.UserError, match="absent"):
        mltgan.score(write_noise_images("fake", 2), **{option: "absent"})


def test_model_scores_equal_those_of_its_sample_files(trained_run, monkeypatch):
    monkeypatch.setenv("MLTGAN_CACHE_GB", "0")
    monkeypatch.setattr(feature_extraction, "CPU_CHUNK_SIZE", 4)
    options = {"count": 9, "seed": 3, "truncation": 0.8}
    metrics = "fid,is,kid,recall,r_precision"
    existing_images = set(Path().rglob("*.png"))

    actual = mltgan.score(model=trained_run, metrics=metrics, **options)

    assert set(Path().rglob("*.png")) == existing_images
    expected = mltgan.score(mltgan.sample(run_dir=trained_run, **options), metrics=metrics)
    for scores in (actual, expected):
        for provenance in scores["provenance"].values():
            del provenance["samples"]["set"]
    assert actual == expected


def test_worker_processes_give_the_files_and_scores_of_threads(trained_run, bird_dataset, monkeypatch):
    monkeypatch.setenv("MLTGAN_CACHE_GB", "0")

    def run_jobs(output_directory):
        samples = mltgan.sample(run_dir=trained_run, count=9, out=output_directory)
        sources = [{"samples": samples}, {"model": trained_run, "count": 9}, {"training_images": True, "count": 3}]
        fids = [mltgan.score(dataset=bird_dataset, metrics="fid", **source)["fid"] for source in sources]
        return fids, {path.name: path.read_bytes() for path in samples.glob("*.png")}

    expected = run_jobs("threads")
    with WorkerProcessPool(1) as pool:
        for module in (sample_store, feature_extraction):
            monkeypatch.setattr(module, "create_image_executor", lambda *_: nullcontext(pool))
        assert run_jobs("processes") == expected


def test_model_generates_only_a_few_chunks_ahead_of_the_network(trained_run, monkeypatch):
    monkeypatch.setattr(feature_extraction, "CPU_CHUNK_SIZE", 2)
    generated_counts = []
    classifier = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    model_class = type(mltgan.load(trained_run))
    with mock.patch.object(
        model_class, "generate_on_device", autospec=True, side_effect=model_class.generate_on_device
    ) as generate_spy:
        classifier.register_forward_hook(lambda *_: generated_counts.append(generate_spy.call_count))
        mltgan.score(model=trained_run, count=12, metrics="is", classifier=classifier)
    assert generated_counts == [3, 4, 5, 6, 6, 6]


def test_history_keeps_the_scores_of_earlier_models_and_of_snapshots(trained_run):
    options = {"count": 2, "metrics": "is"}
    snapshot_path = write_file(trained_run / "snapshots/step-00000003.safetensors", b"")
    shutil.copy(trained_run / "model.safetensors", snapshot_path)
    first_scores = mltgan.score(model=trained_run, **options)
    mltgan.train(run_dir=trained_run, steps=4)
    latest_scores = mltgan.score(model=trained_run, **options)
    snapshot_scores = mltgan.score(f"{trained_run}@3", count=2, metrics="fid")

    earlier, latest = load_score_history(trained_run / "scores.json")
    assert (earlier.samples.step, latest.samples.step) == (3, 4)
    assert earlier.samples.model_sha256 == mltgan.load(snapshot_path).checksum
    assert earlier.values == {"is": first_scores["is"], "fid": snapshot_scores["fid"]}
    assert read_stored_scores(trained_run) == latest_scores | {"history": [earlier.to_json()]}


def test_score_that_cannot_be_stored_is_printed(trained_run, monkeypatch):
    monkeypatch.setattr(score_store, "write_json", mock.Mock(side_effect=PermissionError("read-only file system")))
    result = run_cli("score", "--model", trained_run, "--count", 2, "--metrics", "is")
    assert result.stdout.startswith("IS ")
    assert "not stored. read-only file system" in result.stderr


def test_r_precision_reports_its_chance_level(trained_run):
    scores = mltgan.score(model=trained_run, count=2, metrics="r_precision")
    assert scores["r_precision_chance"] > 1
    assert f"chance: {scores['r_precision_chance']:.1f})" in format_scores(scores)
    assert any("fewer than 99 negative captions" in note for note in scores["notes"])


def test_real_set_has_the_median_size_of_the_samples(bird_dataset):
    write_noise_images("fake/large", 3, image_size=32)
    for image_size in (8, 64):
        write_noise_images(f"fake/{image_size}", 1, image_size=image_size)
    scores = mltgan.score("fake", dataset=bird_dataset, metrics="fid")
    assert scores["provenance"]["fid"]["real"]["crop"].endswith("centre 32")
    assert any("from 8 to 64 pixels" in note for note in scores["notes"])


def test_fid_is_not_independent_of_another_imagenet_network(trained_run, monkeypatch):
    options = {"model": trained_run, "count": 2, "metrics": "fid"}
    text = format_scores(mltgan.score(**options))
    assert "related to resnet18" in text
    assert "independent" not in text
    model = mltgan.load(trained_run)
    model.training["backbones"] = []
    monkeypatch.setattr("mltgan.runs.score_inputs.load", lambda *_: model)
    assert "independent" in format_scores(mltgan.score(**options))


def test_scores_and_statistics_have_versions_and_no_directories(trained_run, bird_dataset):
    samples = mltgan.sample(run_dir=trained_run.absolute(), count=2)
    paths = {"save_stats": Path("fake.npz").absolute(), "save_real_stats": Path("real.npz").absolute()}
    scores = mltgan.score(samples, metrics="fid", **paths)
    mltgan.score(samples, metrics="fid", real=paths["save_real_stats"])

    assert scores["provenance"]["fid"]["versions"] == get_versions()
    assert scores["provenance"]["fid"]["real"]["set"] == "test part of birds"
    assert read_stored_scores(trained_run)["provenance"]["fid"]["real"]["file"] == "real.npz"
    stored_text = json.dumps(read_stored_scores(trained_run))
    for path in paths.values():
        with np.load(path) as arrays:
            stored_text += str(arrays["provenance"])
    assert Path.cwd().name not in stored_text
    assert bird_dataset.parent.name + "/" not in stored_text


def test_model_file_is_not_scored_on_its_training_images_whatever_config_is_beside_it(trained_run, bird_dataset_copy):
    model_path = write_file("shared/model.safetensors", (trained_run / "model.safetensors").read_bytes())
    write_file("shared/config.yaml", "learning_rate: 0.1\n")
    row = read_json_lines("birds/train/metadata.jsonl")[0]
    Path("birds/train", row["file_name"]).rename("birds/test/moved.png")
    write_file(
        "birds/train/metadata.jsonl", "\n".join(map(json.dumps, read_json_lines("birds/train/metadata.jsonl")[1:]))
    )
    test_rows = [*read_json_lines("birds/test/metadata.jsonl"), row | {"file_name": "moved.png"}]
    write_file("birds/test/metadata.jsonl", "\n".join(map(json.dumps, test_rows)))

    scores = mltgan.score(model=model_path, dataset=bird_dataset_copy, count=2, metrics="fid")

    real = scores["provenance"]["fid"]["real"]
    assert (real["count"], real["excluded_count"]) == (7, 1)
    assert any("excludes 1 image" in note for note in scores["notes"])
    assert not Path("shared/scores.json").exists()


def test_dfgan_real_set_has_ten_crops_per_image_and_keeps_its_name_in_a_statistics_file():
    generate_dataset(Path("birds"), {"train": 2, "test": 2})
    options = {"dataset": "birds", "real_set": "dfgan"}
    scores = mltgan.score(write_noise_images("fake", 2), metrics="fid", save_real_stats="real.npz", **options)
    real = scores["provenance"]["fid"]["real"]
    assert (real["set"], real["count"]) == ("test part of birds with flips and shifts", 20)
    assert real.items() < mltgan.score("fake", metrics="fid", real="real.npz")["provenance"]["fid"]["real"].items()
    with pytest.raises(mltgan.UserError, match="one crop per real image"):
        mltgan.score("fake", metrics="precision", **options)


def test_training_images_have_every_metric_and_are_not_stored(trained_run):
    scores = mltgan.score(run_dir=trained_run, training_images=True, metrics="all")
    assert list(scores["provenance"]) == METRIC_NAMES
    provenance = scores["provenance"]["fid"]
    assert (provenance["samples"]["set"], provenance["samples"]["count"]) == ("train part of birds", 24)
    assert provenance["samples"]["crop"] == "shorter side to 38, random 32, random flip"
    assert (provenance["real"]["set"], provenance["real"]["count"]) == ("test part of birds", 7)
    assert any("the 12 crops whose images its CCA was not fitted to" in note for note in scores["notes"])
    assert not (trained_run / "scores.json").exists()
