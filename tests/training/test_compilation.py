"""The step at which a run enables torch.compile, and the fallback without a C++ compiler."""

import math
import signal
from pathlib import Path

import pytest
import torch
import yaml
from forked_python import run_python
from support import write_file

import mltgan
from mltgan.common.errors import TrainingInterrupted
from mltgan.config.presets import load_gan_preset
from mltgan.gan.training_task import GanTrainingTask
from mltgan.runs import resolve_config
from mltgan.runtime.compilation import benefits_from_compilation
from mltgan.runtime.device import DeviceContext
from mltgan.training import trainer

PRESET_VALUES = {"compile": True, "compile_from_step": 2, "compile_from_minutes": 30}


@pytest.fixture
def compiling_run(pretrained_run):
    """A run whose stored config has `PRESET_VALUES`, so that they are not explicit overrides."""
    config_path = pretrained_run / "config.yaml"
    config = yaml.safe_load(config_path.read_text())
    config["train"] |= PRESET_VALUES
    config_path.write_text(yaml.safe_dump(config))
    return pretrained_run


@pytest.fixture
def events(monkeypatch):
    """The task's calls to "compile" and "step", in order. Nothing is compiled."""
    recorded_events = []
    original_train_step = GanTrainingTask.train_step

    def record_train_step(*args):
        recorded_events.append("step")
        original_train_step(*args)

    monkeypatch.setattr(trainer, "can_compile", lambda device: True)
    monkeypatch.setattr(resolve_config, "benefits_from_compilation", lambda device_context: True)
    monkeypatch.setattr(GanTrainingTask, "compile", lambda self: recorded_events.append("compile"))
    monkeypatch.setattr(GanTrainingTask, "train_step", record_train_step)
    monkeypatch.setattr(GanTrainingTask, "render_preview", lambda self, state: None)  # Only to save time.
    return recorded_events


def read_compile_from_step(run):
    return yaml.safe_load((run / "config.yaml").read_text())["train"]["compile_from_step"]


@pytest.mark.parametrize(
    ("options", "expected_step", "expected_events"),
    [
        pytest.param({"steps": 3}, 0, "compile step step step", id="long run"),
        pytest.param({"steps": 2}, 2, "step step", id="short run"),
        pytest.param({"epochs": 1, "batch_size": 8}, 0, "compile step step step", id="long run in epochs"),
        pytest.param({"steps": 3, "minutes": 30}, 0, "compile step step step", id="enough minutes"),
        pytest.param({"steps": 3, "minutes": 29}, 2, "step step compile step", id="too few minutes"),
        pytest.param({"steps": 1, "set": {"compile": True}}, 0, "compile step", id="explicit compile"),
        pytest.param({"steps": 2, "set": {"compile_from_step": 1}}, 1, "step compile step", id="explicit step"),
        pytest.param({"steps": 3, "set": {"compile": False}}, 0, "step step step", id="disabled"),
    ],
)
def test_new_run_stores_and_follows_its_compile_step(compiling_run, events, options, expected_step, expected_events):
    mltgan.train(run_dir=compiling_run, **options)
    assert read_compile_from_step(compiling_run) == expected_step
    assert events == expected_events.split()


@pytest.mark.parametrize(
    ("overrides", "expected_events"), [({}, "step step step"), ({"compile": True}, "compile step step step")]
)
def test_float32_on_a_cpu_compiles_only_on_request(compiling_run, events, monkeypatch, overrides, expected_events):
    monkeypatch.setattr(resolve_config, "benefits_from_compilation", benefits_from_compilation)
    mltgan.train(run_dir=compiling_run, device="cpu", steps=3, set={"precision": "float32", **overrides})
    assert events == expected_events.split()


def test_resumed_run_compiles_at_its_stored_step(compiling_run, events):
    mltgan.train(run_dir=compiling_run, steps=1)
    mltgan.train(run_dir=compiling_run, steps=4)
    assert read_compile_from_step(compiling_run) == 2
    assert events == ["step", "step", "compile", "step", "step"]


def test_run_limited_only_by_minutes_compiles_from_the_start(compiling_run, events, monkeypatch):
    monkeypatch.setattr(GanTrainingTask, "compile", lambda self: signal.raise_signal(signal.SIGINT))
    with pytest.raises(TrainingInterrupted):
        mltgan.train(run_dir=compiling_run, minutes=30)
    assert read_compile_from_step(compiling_run) == 0
    assert events == ["step"]


@pytest.mark.parametrize(
    ("overrides", "step_count", "expected_step"),
    [
        pytest.param({}, 6000, 62_500, id="few images"),
        pytest.param({}, 70_000, 0, id="many images"),
        pytest.param({"train.minutes": 10}, math.inf, 62_500, id="few minutes"),
        pytest.param({"train.minutes": 55}, math.inf, 0, id="many minutes"),
        pytest.param({"train.compile": True}, 10, 0, id="explicit"),
    ],
)
def test_cuda_compiles_only_a_run_that_repays_it(overrides, step_count, expected_step):
    config = load_gan_preset("small", overrides)
    device_context = DeviceContext(torch.device("cuda"), "bfloat16")
    config = resolve_config.resolve_auto_config(config, "train", overrides, device_context, step_count)
    assert (config.train.compile, config.train.compile_from_step) == (True, expected_step)


def test_training_falls_back_to_eager_mode_without_a_compiler(pretrained_run):
    # Inductor reads CXX when it is imported, which is before the fork.
    script = f"""
import mltgan, torch._inductor.config
torch._inductor.config.cpp.cxx = (None, "no-such-compiler")
mltgan.train(run_dir={str(pretrained_run)!r}, device="cpu", steps=4, set={{"compile": True}})
"""
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(Path("inductor-cache").absolute())}
    assert "continues in eager mode" in run_python(write_file("script.py", script), environment=environment)
    assert mltgan.load(pretrained_run).training["step"] == 4
