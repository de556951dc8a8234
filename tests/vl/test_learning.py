"""Every model learns every task that it supports, on images of colored squares."""

import json

import pytest
from helpers.synthetic_vl_data import COLORS, generate_vl_dataset
from PIL import Image
from support import read_json_lines, write_file

import mltgan
from mltgan.config.task_specs import TASK_SPECS, VL_MODEL_NAMES
from mltgan.training.logger import read_log
from mltgan.training.run_directory import RunDirectory

# The accuracy, in percent, of a model that ignores the image.
CHANCE_ACCURACY = {
    "vqa": 100 / 6,
    "multiple-choice": 100 / 3,
    "entailment": 50,
    "assignment": 100 / 3,
    "nlvr": 50,
    "grounding": 50,
}
# With 6 colors, an image's hardest negative has the same caption. Only the test of hard negatives enables them.
MODEL_OVERRIDES = {"albef": {"albef.hard_negatives": False, "albef.dropout": 0}, "mcb": {}}
# Most of MCB's time goes to the ResNet's first pass over each image.
TRAIN_IMAGE_COUNTS = {"albef": 120, "mcb": 60}
NARROW_OVERRIDES = {
    "albef": {"albef.random_init_hidden_size": 16, "albef.projection_size": 16},
    "mcb": {"mcb.lstm_size": 32, "mcb.hidden_size": 32},
}
MODELS_AND_TASKS = [(model, spec.name) for spec in TASK_SPECS.values() for model in spec.models]


def train_model(dataset, model, task, steps, overrides=None, batch_size=16, **options):
    overrides = {
        "log_every": steps,
        "validate_every": steps,
        "precision": "float32",
        **MODEL_OVERRIDES[model],
        **(overrides or {}),
    }
    return mltgan.vl_train(
        model=model,
        task=task,
        dataset=dataset,
        run_dir=dataset.with_name("run"),
        preset="tiny",
        steps=steps,
        batch_size=batch_size,
        set=overrides,
        **options,
    )


def generate_dataset(directory, model, task):
    return generate_vl_dataset(directory / "squares", task, {"train": TRAIN_IMAGE_COUNTS[model], "test": 40})


def assert_accuracy_is_above_chance(run, task):
    assert mltgan.vl_evaluate(run_dir=run)["accuracy"] > (CHANCE_ACCURACY[task] + 100) / 2


def assert_recall_is_above_chance(run):
    # About 7 of the 40 images share each caption, so the top 10 can include them all. Chance is 25%.
    assert mltgan.vl_evaluate(run_dir=run)["image_recall_at_10"] > 85


def assert_ask_chooses_the_true_color(run):
    model = mltgan.VlModel(run)
    for color in ("red", "green", "blue"):
        image = Image.new("RGB", (90, 30), color)
        (prediction,) = model.ask(image, "what color is the square", choices=["red", "green", "blue"])
        assert prediction.answer == color


def assert_ask_chooses_the_true_box(run, dataset):
    """Stretch the test images, so that the boxes must be in the pixels of the given image."""
    model = mltgan.VlModel(run)
    rows = read_json_lines(dataset / "test/metadata.jsonl")[:20]
    boxes_by_file_name = {}
    for row in rows:
        left, top, width, height = row["box"]
        boxes_by_file_name.setdefault(row["file_name"], {})[row["text"]] = (12 * left, top, 12 * width, height)
    correct_count = 0
    for file_name, box_by_phrase in boxes_by_file_name.items():
        image = Image.open(dataset / "test" / file_name).resize((12 * 64, 64))
        for phrase, box in box_by_phrase.items():
            (prediction,) = model.ask(image, phrase, boxes=list(box_by_phrase.values()))
            if prediction.box == box:
                correct_count += 1
    # A model that ignores the phrase gets exactly half.
    assert correct_count >= 14


@pytest.fixture(scope="module")
def retrieval_run(tmp_path_factory):
    dataset = generate_dataset(tmp_path_factory.mktemp("retrieval"), "albef", "retrieval")
    return train_model(dataset, "albef", "retrieval", steps=100)


def test_albef_learns_retrieval(retrieval_run):
    assert_recall_is_above_chance(retrieval_run)


@pytest.mark.parametrize(
    ("task", "steps"), [("entailment", 70), ("assignment", 140), ("nlvr", 140), ("grounding", 150)]
)
def test_albef_learns_a_task_from_a_retrieval_model(tmp_path, retrieval_run, task, steps):
    dataset = generate_dataset(tmp_path, "albef", task)
    # At full brightness, most test squares would be excluded as copies of the retrieval model's training squares.
    for image_path in dataset.glob("test/*.png"):
        Image.open(image_path).point(lambda value: round(0.9 * value)).save(image_path)
    run = train_model(dataset, "albef", task, steps, {"learning_rate": 0.001}, from_model=retrieval_run)
    assert_accuracy_is_above_chance(run, task)
    if task == "grounding":
        assert_ask_chooses_the_true_box(run, dataset)


@pytest.mark.parametrize(("task", "steps"), [("entailment", 60), ("nlvr", 60), ("grounding", 150)])
def test_albef_learns_a_matching_task_from_scratch_with_itc(tmp_path, task, steps):
    dataset = generate_dataset(tmp_path, "albef", task)
    overrides = {"albef.itc_classifier": True, "albef.grounding_method": "itc", "albef.fusion_layers": 1}
    run = train_model(dataset, "albef", task, steps, overrides)
    assert_accuracy_is_above_chance(run, task)
    if task == "grounding":
        assert_ask_chooses_the_true_box(run, dataset)


def test_albef_pretraining_learns_retrieval(tmp_path):
    dataset = generate_dataset(tmp_path, "albef", "pretrain")
    assert_recall_is_above_chance(train_model(dataset, "albef", "pretrain", steps=80))


@pytest.mark.parametrize(
    ("model", "task", "steps"),
    [
        ("albef", "vqa", 40),
        ("albef", "multiple-choice", 50),
        ("mcb", "vqa", 50),
        ("mcb", "multiple-choice", 50),
        ("mcb", "entailment", 120),
        ("mcb", "grounding", 100),
    ],
)
def test_model_learns_a_task_from_scratch(tmp_path, model, task, steps):
    dataset = generate_dataset(tmp_path, model, task)
    run = train_model(dataset, model, task, steps)
    assert_accuracy_is_above_chance(run, task)
    if task == "multiple-choice":
        assert_ask_chooses_the_true_color(run)
    if task == "grounding":
        assert_ask_chooses_the_true_box(run, dataset)


def test_albef_learns_with_hard_negatives(tmp_path):
    """Each split keeps one image per caption, so that no hard negative is a true match."""
    dataset = generate_vl_dataset(tmp_path / "squares", "retrieval", {"train": 40, "test": 40})
    for metadata_path in dataset.glob("*/metadata.jsonl"):
        row_by_caption = {row["text"]: row for row in read_json_lines(metadata_path)}
        assert len(row_by_caption) == len(COLORS)
        write_file(metadata_path, "\n".join(json.dumps(row) for row in row_by_caption.values()))
    # All candidates are re-ranked, so the recall depends only on the ITM head, which the negatives train.
    overrides = {"albef.hard_negatives": True, "albef.rerank_top_k": len(COLORS), "albef.rerank_itc_weight": 0}
    run = train_model(dataset, "albef", "retrieval", steps=100, overrides=overrides, batch_size=len(COLORS))
    metrics = mltgan.vl_evaluate(run_dir=run)
    assert metrics["image_recall_at_1"] > 80
    assert metrics["text_recall_at_1"] > 80


@pytest.mark.parametrize("model", VL_MODEL_NAMES)
def test_text_only_baseline_stays_at_chance(tmp_path, model):
    run = train_model(generate_dataset(tmp_path, model, "vqa"), model, "vqa", steps=40, overrides={"text_only": True})
    assert mltgan.vl_evaluate(run_dir=run)["accuracy"] < 35


@pytest.mark.parametrize(("model", "task"), MODELS_AND_TASKS)
def test_paper_preset_takes_a_finite_step(tmp_path, model, task):
    """The models have the paper's depth and image size, but are narrow. tools/benchmark_vl.py runs the full width."""
    dataset = generate_vl_dataset(tmp_path / "squares", task, {"train": 3, "test": 3})
    run = mltgan.vl_train(model=model, task=task, dataset=dataset, steps=1, batch_size=2, set=NARROW_OVERRIDES[model])
    (log_entry,) = read_log(RunDirectory(run))
    assert log_entry["skipped"] == 0
    assert None not in log_entry.values()
