import pytest

from mltgan.config.presets import load_vl_preset
from mltgan.config.task_specs import TASK_SPECS
from mltgan.data.records import Example
from mltgan.vl.factory import MODEL_CLASSES, build_answer_vocabulary


def test_registry_has_a_class_for_every_supported_model_and_head():
    supported = set()
    for spec in TASK_SPECS.values():
        supported.update((model, spec.head) for model in spec.models)
    assert MODEL_CLASSES.keys() == supported


@pytest.mark.parametrize(
    ("task", "expected"), [("vqa", ["red", "blue"]), ("multiple-choice", []), ("nlvr", ["false", "true"])]
)
def test_answer_vocabulary_is_ordered_by_frequency_then_alphabetically(task, expected):
    examples = [Example("", (), answers=("green", "red")), Example("", (), answers=("red", "blue"))]
    config = load_vl_preset("tiny", "albef", task, {"vl.answer_vocab_size": 2})
    assert build_answer_vocabulary(config.vl, examples) == expected
