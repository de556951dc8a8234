"""`vl train`, `vl evaluate` and `vl ask`, and the uses of a trained ALBEF by the GAN."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from fixtures.format_1 import extract_fixtures
from helpers.synthetic_vl_data import generate_vl_dataset
from PIL import Image
from safetensors import safe_open
from support import (
    assert_same_state,
    load_last_checkpoint,
    read_json_lines,
    run_cli,
    write_file,
    write_noise_images,
    write_solid_image,
)

import mltgan
from mltgan.config.task_specs import VL_MODEL_NAMES
from mltgan.data.dataset import load_dataset
from mltgan.data.vl_batches import VlBatchSource
from mltgan.runtime.device import DeviceContext
from mltgan.serialization.gan_files import load_encoder
from mltgan.serialization.safetensors_io import load_state_dict
from mltgan.serialization.vl_files import load_vl_model, read_model_config
from mltgan.training.feature_cache import BackboneFeatureCache
from mltgan.training.run_directory import RunDirectory
from mltgan.vl.base import ModelOutput
from mltgan.vl.metrics.retrieval import evaluate_retrieval
from mltgan.vl.runner import ModelRunner

SPLIT_SIZES = {"train": 12, "test": 4}


def train_tiny_model(model, task, run_dir="run", steps=2, **options):
    """Train on the dataset at ./`task`, which is generated unless it exists."""
    if not Path(task).exists():
        generate_vl_dataset(Path(task), task, SPLIT_SIZES)
    return mltgan.vl_train(model=model, task=task, dataset=task, run_dir=run_dir, preset="tiny", steps=steps, **options)


@pytest.fixture(scope="module")
def albef_run(bird_dataset, tmp_path_factory):
    """A `tiny` ALBEF after 3 steps of pretraining. Do not modify it."""
    run_directory = tmp_path_factory.mktemp("albef")
    return mltgan.vl_train(task="pretrain", dataset=bird_dataset, preset="tiny", steps=3, run_dir=run_directory)


@pytest.mark.parametrize(
    ("model", "task", "overrides"),
    [
        ("albef", "pretrain", {"smallest_crop": 0.5}),
        ("albef", "vqa", {"albef.frozen_vision": True, "albef.frozen_layers": 1, "albef.pooled_grid_size": 1}),
        ("albef", "nlvr", {"albef.itc_classifier": True}),
        ("mcb", "multiple-choice", {"mcb.standardize_inputs": True}),
    ],
)
def test_resuming_is_exact(model, task, overrides):
    uninterrupted_run = train_tiny_model(model, task, "uninterrupted", steps=4, set=overrides)
    resumed_run = train_tiny_model(model, task, "resumed", steps=2, set=overrides)
    mltgan.vl_train(run_dir=resumed_run, steps=4)
    assert_same_state(load_last_checkpoint(resumed_run, "vl"), load_last_checkpoint(uninterrupted_run, "vl"))


def test_itc_classifier_has_one_heatmap_of_probabilities_per_image():
    model = mltgan.VlModel(train_tiny_model("albef", "nlvr", set={"albef.itc_classifier": True}))
    images = sorted(Path("nlvr/test").glob("*.png"))[:2]
    (prediction,) = model.ask(images, "a red square")
    (swapped_prediction,) = model.ask(images[::-1], "a red square")
    assert prediction.attention.sum((1, 2)) == pytest.approx([1, 1])
    assert swapped_prediction.attention[::-1] == pytest.approx(prediction.attention, abs=1e-5)
    assert prediction.attention[0] != pytest.approx(prediction.attention[1], abs=1e-5)


def test_mcb_without_attention_has_no_heatmap():
    model = mltgan.VlModel(train_tiny_model("mcb", "entailment", set={"mcb.glimpses": 0}))
    assert model.ask(next(Path("entailment/test").glob("*.png")), "a red square")[0].attention is None


def test_a_resumed_run_reads_the_features_that_it_cached(monkeypatch):
    run = train_tiny_model("albef", "vqa", steps=2, set={"albef.frozen_vision": True})  # This is over one epoch.
    monkeypatch.setattr(BackboneFeatureCache, "run_backbone", lambda *_: pytest.fail("cache miss"))
    mltgan.vl_train(run_dir=run, steps=3)


def test_vl_commands_and_gan_commands_each_find_their_newest_run(trained_run):
    generate_vl_dataset(Path("shapes"), "vqa", SPLIT_SIZES)
    assert "vl train --task vqa" in run_cli("data", "check", "--dataset", "shapes", "--task", "vqa").stdout
    shutil.copytree(trained_run, "output/gan")
    run_cli("vl", "train", "--model", "mcb", "--task", "vqa", "--dataset", "shapes", "--preset", "tiny", "--steps", 2)
    assert "generator" in Path("output/gan/config.yaml").read_text()
    assert "generator" not in Path("output/shapes-mcb-vqa/config.yaml").read_text()
    assert "output/gan" in run_cli("sample", "a red bird").stderr

    metrics = json.loads(run_cli("vl", "evaluate", "--json", "--predictions", "predictions.json").stdout)
    predicted_answers = [row["answer"] for row in json.loads(Path("predictions.json").read_text())]
    true_answers = [row["answer"] for row in read_json_lines("shapes/test/metadata.jsonl")]
    is_correct = np.array(predicted_answers) == np.array(true_answers)
    assert metrics["accuracy"] == 100 * is_correct.mean()

    image_paths = ["shapes/test/0.png", "shapes/test/1.png"]
    result = run_cli("vl", "ask", *image_paths, "what color is the square", "--out", "grid.png")
    assert result.stdout.splitlines()[1].startswith(f"shapes/test/1.png: {predicted_answers[1]} (")
    assert Image.open("grid.png").width > 512


def test_evaluation_prints_a_note_only_if_the_dataset_has_one():
    generate_vl_dataset(Path("vqa"), "vqa", SPLIT_SIZES)
    write_noise_images("vqa/test", SPLIT_SIZES["test"])  # A generated test image looks the same as a training image.
    train_tiny_model("mcb", "vqa")
    assert "Note" not in run_cli("vl", "evaluate", "--run-dir", "run").stderr
    write_solid_image("vqa/test/unlisted.png")
    assert "Note" in run_cli("vl", "evaluate", "--run-dir", "run").stderr


@pytest.mark.parametrize("model", VL_MODEL_NAMES)
def test_ask_returns_the_best_choice_with_its_probability(model, monkeypatch):
    vl_model = mltgan.VlModel(train_tiny_model(model, "multiple-choice"))
    image = Image.new("RGB", (900, 300), "red")
    choices = ["blue", "red one", "green"]
    (prediction,) = vl_model.ask(image, "what color", choices=choices)
    (reversed_prediction,) = vl_model.ask(image, "what color", choices=choices[::-1])
    assert prediction.attention.shape == (1, 2, 2)
    assert reversed_prediction.probability == pytest.approx(prediction.probability, abs=0.01)

    logits = torch.tensor([[0.2, 0.7, 0.1]]).log() + 5
    monkeypatch.setattr(vl_model.model, "predict", lambda *_: ModelOutput(logits, None))
    (prediction,) = vl_model.ask(image, "what color", choices=choices)
    assert prediction.answer == "red one"
    assert prediction.probability == pytest.approx(0.7)


@pytest.mark.parametrize("model", VL_MODEL_NAMES)
def test_ask_returns_a_box_in_the_pixels_of_the_input_image(model):
    vl_model = mltgan.VlModel(train_tiny_model(model, "grounding"))
    image = Image.new("RGB", (900, 300), "red")
    boxes = [(0, 0, 450, 300), (600, 0, 300, 100)]
    (prediction,) = vl_model.ask(image, "red", boxes=boxes)
    assert prediction.box in boxes
    assert prediction.scale == 640 / 900
    assert image.size == (900, 300)
    assert "<img" in prediction._repr_html_()

    if model == "albef":
        (grid_prediction,) = vl_model.ask(image, "red")
        assert (np.array(grid_prediction.box) % [150, 50, 150, 50]).tolist() == [0, 0, 0, 0]
    else:
        with pytest.raises(mltgan.UserError, match="--box X,Y,W,H"):
            vl_model.ask(image, "red")
    with pytest.raises(mltgan.UserError, match="covers no pixel"):
        vl_model.ask(image, "red", boxes=[(900, 0, 50, 50)])


def test_paired_layers_and_the_decoder_start_as_copies_of_the_fusion_layers(albef_run):
    options = {"from_model": albef_run, "set": {"learning_rate": 1e-9}}
    nlvr_weights = load_state_dict(train_tiny_model("albef", "nlvr", "nlvr-run", **options) / "model.safetensors")
    vqa_weights = load_state_dict(train_tiny_model("albef", "vqa", "vqa-run", **options) / "model.safetensors")
    expected = load_state_dict(albef_run / "model.safetensors")["fusion.layers.1.intermediate.weight"]
    assert nlvr_weights["fusion.layers.2.intermediate.weight"].allclose(expected, atol=1e-6)
    assert nlvr_weights["fusion.layers.3.intermediate.weight"].allclose(expected, atol=1e-6)
    assert vqa_weights["decoder.fusion.layers.1.intermediate.weight"].allclose(expected, atol=1e-6)

    (prediction,) = mltgan.vl_ask(["nlvr/test/0.png", "nlvr/test/1.png"], "red is left", run_dir="nlvr-run")
    assert len(prediction.pictures()) == 2
    with pytest.raises(mltgan.UserError, match="fusion layers are paired"):
        train_tiny_model("albef", "vqa", "other-run", from_model="nlvr-run")


@pytest.mark.parametrize(("validation_size", "expected_file_stem"), [(4, "model"), (100, "best")])
def test_best_model_is_selected_only_with_enough_validation_examples(validation_size, expected_file_stem):
    generate_vl_dataset(Path("vqa"), "vqa", SPLIT_SIZES | {"validation": validation_size})
    run = train_tiny_model("albef", "vqa", steps=6)
    assert Path(mltgan.vl_evaluate(run_dir=run)["provenance"]["file"]).stem == expected_file_stem
    assert mltgan.vl_evaluate(run_dir=run, latest=True)["provenance"]["step"] == 6


@pytest.mark.parametrize(
    ("model", "removed_keys", "expected_values"),
    [
        ("albef", ["dropout", "cosine_weight"], {"dropout": 0.1, "rerank_itc_weight": 0}),
        (
            "mcb",
            ["factorised_root", "projection_rate", "pooled_length", "embedding_range"],
            {
                "mfb_signed_sqrt": True,
                "projection_lr_multiplier": 1,
                "pooling_output_scale": 1,
                "embedding_init_range": 0.08,
            },
        ),
    ],
    ids=VL_MODEL_NAMES,
)
def test_format_1_file_without_the_later_keys_gets_the_paper_values(model, removed_keys, expected_values):
    extract_fixtures(f"{model}-vqa")
    complete_path = Path(f"{model}-vqa/model.safetensors")
    with safe_open(complete_path, "pt") as file:
        metadata = json.loads(file.metadata()["mltgan"])
    for key in removed_keys:
        del metadata["blueprint"]["settings"][key]
    early_path = Path("early.safetensors")
    safetensors.torch.save_file(
        safetensors.torch.load_file(complete_path), early_path, {"mltgan": json.dumps(metadata)}
    )

    expected = read_model_config(complete_path).model_dump()
    expected[model] |= expected_values
    assert load_vl_model(early_path).config.model_dump() == expected


def test_a_large_rerank_itc_weight_keeps_the_itc_ranking(albef_run):
    model = load_vl_model(albef_run / "model.safetensors")
    runner = ModelRunner(model, DeviceContext.select("cpu", "float32"), use_cache=False)
    dataset = generate_vl_dataset(Path("squares"), "retrieval", {"train": 30})
    examples = load_dataset(str(dataset)).validate_images().get_examples("train")
    batches = VlBatchSource(examples, RunDirectory(albef_run).load_config().vl)

    def evaluate_with_reranking(itc_weight):
        albef = model.config.albef.model_copy(update={"rerank_top_k": 30, "rerank_itc_weight": itc_weight})
        model.config = model.config.model_copy(update={"albef": albef})
        return evaluate_retrieval(runner, batches, rerank=True)

    itc_recalls = evaluate_retrieval(runner, batches, rerank=False)
    assert evaluate_with_reranking(itc_weight=0) != itc_recalls
    assert evaluate_with_reranking(itc_weight=1e9) == itc_recalls


def test_evaluation_prefers_the_run_that_trained_on_the_dataset():
    train_tiny_model("albef", "vqa", "output/older")
    train_tiny_model("albef", "entailment", "output/newer")
    assert mltgan.vl_evaluate(dataset="vqa")["provenance"]["task"] == "vqa"
    assert mltgan.vl_evaluate()["provenance"]["task"] == "entailment"


@pytest.mark.parametrize(("model", "task"), [("albef", "retrieval"), ("mcb", "vqa")])
def test_truncation_is_reported(model, task, capsys):
    vl_model = mltgan.VlModel(train_tiny_model(model, task, set={"max_tokens": 3}))
    assert "100% of the texts are truncated" in capsys.readouterr().err
    for text, is_truncated in (("what color", False), ("what color is the", True)):
        vl_model.ask(f"{task}/test/0.png", text)
        assert ("The text is truncated" in capsys.readouterr().err) == is_truncated


def test_invalid_arguments_are_reported(albef_run, trained_run):
    train_tiny_model("mcb", "vqa")
    expected_messages = {
        "vl train --dataset vqa": "Pass --task",
        "vl train --task vqa --run-dir new": "Pass --dataset",
        "vl train --model mcb --task retrieval --dataset vqa": "use albef",
        "vl train --task grounding --dataset vqa --preset tiny": "x, y, width and height",
        "vl train --run-dir run --task entailment": "vl.task is vqa",
        "vl train --run-dir run --set albef.pooled_grid_size=3": "not a config key of mcb",
        "vl train --task vqa --dataset vqa --from run": "is an MCB",
        "vl train --task vqa --run-dir trained": "run of a GAN",
        "vl evaluate --run-dir trained": "mltgan score",
        f"vl evaluate --run-dir {albef_run} --split validation": "no validation examples",
        "vl ask --run-dir run missing.png square": "not found: missing.png",
        "vl ask --run-dir run vqa/test/0.png vqa/test/1.png": "in quotes",
        "vl ask --run-dir run vqa/test/0.png what color": "in quotes",
        "data check --dataset vqa --task nlvr": "Fix the problems",
        "vl ask --run-dir run vqa/test/0.png zebra": "no in-vocabulary token",
        "vl ask --run-dir run vqa/test/0.png square --box 1,2,3,4": "for a grounding model",
        "train --run-dir run": "run of mcb",
        "sample bird --run-dir run": "mltgan vl",
        "sample bird --run-dir trained --best-of 2 --judge run": "pretrain or retrieval",
        f"sample bird --run-dir trained --judge {albef_run}": "--best-of too",
    }
    for command, expected_message in expected_messages.items():
        assert expected_message in run_cli(*command.split(), expect_success=False).stderr, command

    metadata_path = Path("vqa/train/metadata.jsonl")
    write_file(metadata_path, metadata_path.read_text().replace('"red"', '"pink"'))
    assert "edited" in run_cli("vl", "train", "--run-dir", "run", "--steps", 3, expect_success=False).stderr


def test_encoder_on_albef_with_mcb_and_distillation_resumes_trains_a_gan_and_exports(albef_run, bird_dataset):
    overrides = {"encoder.pooling": "mcb", "encoder.sketch_size": 64, "distillation_weight": 0.4}
    options = {"dataset": bird_dataset, "preset": "tiny", "albef": albef_run, "set": overrides}
    uninterrupted_run = mltgan.pretrain_encoder(run_dir="uninterrupted", steps=4, **options)
    run = mltgan.pretrain_encoder(run_dir="resumed", steps=2, **options)
    mltgan.pretrain_encoder(run_dir=run, steps=4)
    assert_same_state(load_last_checkpoint(run, "pretrain"), load_last_checkpoint(uninterrupted_run, "pretrain"))

    encoder = load_encoder(run / "encoder.safetensors")
    token_ids = torch.from_numpy(encoder.vocabulary.encode_batch(["a red bird"], 5))
    cls_states = []
    sentence_projection = encoder.text.sequence_encoder.sentence_projection
    sentence_projection.register_forward_pre_hook(lambda _, inputs: cls_states.append(inputs[0]))
    encoder.text(token_ids)
    albef = load_vl_model(albef_run / "model.safetensors")
    expected_text = albef.encode_text(albef.tokenizer.encode_texts(["a red bird"]))
    torch.testing.assert_close(cls_states[0], expected_text.hidden_states[:, 0])

    model = mltgan.load(mltgan.train(run_dir=run, steps=2), "cpu", "float32")
    session = onnxruntime.InferenceSession(mltgan.export(run_dir=run, out="model.onnx"))
    noise = torch.randn(1, model.generator.noise_dim)
    (onnx_pixels,) = session.run(["pixels"], {"tokens": token_ids.numpy(), "noise": noise.numpy()})
    expected_pixels = model.sampler.sample(token_ids, noise).numpy()
    assert np.abs(onnx_pixels.astype(int) - expected_pixels).max() <= 1


def test_albef_scores_best_of_and_text_match(albef_run, trained_run):
    model = mltgan.load(trained_run)
    best_of_2 = model.generate(["a red bird"] * 4, best_of=2, judge=albef_run)
    best_of_6 = model.generate(["a red bird"] * 4, best_of=6, judge=albef_run)
    for image_of_2, image_of_6 in zip(best_of_2, best_of_6, strict=True):
        assert image_of_6.info["match"] >= image_of_2.info["match"]
    assert best_of_2[0].info["match"] != model.generate("a red bird", best_of=2)[0].info["match"]

    samples_directory = mltgan.sample(run_dir=trained_run, count=4, best_of=2, judge=albef_run)
    scores = mltgan.score(samples_directory, metrics="text_match", judge=albef_run)
    assert scores["provenance"]["text_match"]["weights_sha256"] == best_of_2[0].info["judge_sha256"]
    assert "also selected the samples" in scores["notes"][0]


def test_score_notes_a_scorer_that_trained_on_test_images(bird_dataset):
    shutil.copytree(bird_dataset / "train", "unsplit")
    options = {"dataset": "unsplit", "preset": "tiny", "steps": 1}
    run = mltgan.pretrain_encoder(**options, set={"data.test_share": 0.4})
    mltgan.train(run_dir=run, steps=1)
    samples_directory = mltgan.sample(run_dir=run, count=4)
    for test_share, has_leak in ((0.4, False), (0.1, True)):
        overrides = {"data.test_share": test_share}
        scorer_run = mltgan.vl_train(task="retrieval", run_dir=f"scorer-{test_share}", **options, set=overrides)
        notes = mltgan.score(samples_directory, metrics="text_match", judge=scorer_run)["notes"]
        assert any("same split" in note for note in notes) == has_leak
