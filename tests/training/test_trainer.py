"""The trainer's logs, previews, model selection and error messages."""

from pathlib import Path

import pytest
import torch
from support import load_last_checkpoint, read_json_lines, run_cli
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mltgan
from mltgan.gan.conditioning_augmentation import DiagonalGaussian
from mltgan.gan.generator import Generator
from mltgan.gan.training_task import GanTrainingTask


def test_run_has_a_log_tensorboard_events_and_a_preview(trained_run):
    log = read_json_lines(trained_run / "log.jsonl")
    assert [(entry["phase"], entry["images"]) for entry in log[2:4]] == [("pretrain", 24), ("train", 4)]
    assert {"step", "seconds", "discriminator", "generator", "kl", "damsm"} <= log[-1].keys()
    events = EventAccumulator(str(trained_run / "tensorboard/train")).Reload()
    assert events.Scalars("train/kl")[-1].value == pytest.approx(log[-1]["kl"])
    assert events.Tags()["images"] == ["preview"]
    assert (trained_run / "previews/step-000000003.png").exists()


def test_previews_follow_the_interval_and_the_final_step(pretrained_run):
    mltgan.train(run_dir=pretrained_run, steps=3, set={"preview_every": 2})
    preview_names = sorted(path.name for path in (pretrained_run / "previews").iterdir())
    assert preview_names == ["step-000000002.png", "step-000000003.png"]


def test_mode_collapse_is_reported_and_the_best_model_is_retained(bird_dataset, monkeypatch):
    original_forward = Generator.forward

    def generate_constant_images(*args, **kwargs):
        output = original_forward(*args, **kwargs)
        return output._replace(images=[0 * images + 1 for images in output.images])

    mltgan.pretrain_encoder(dataset=bird_dataset, preset="tiny", steps=1, set={"data.validation_share": 0.3})
    assert "collapse" not in run_cli("train", "--steps", 5).output
    monkeypatch.setattr(Generator, "forward", generate_constant_images)
    assert "collapse" in run_cli("train", "--steps", 10).output
    entries = [entry for entry in read_json_lines("output/birds/log.jsonl") if "validation_distance" in entry]
    assert [entry["step"] for entry in entries] == [5, 10]
    best_entry = min(entries, key=lambda entry: entry["validation_distance"])
    assert mltgan.load("output/birds/best.safetensors").training["step"] == best_entry["step"]
    assert mltgan.load("output/birds").training["step"] == 10


def test_failed_preview_does_not_end_training(trained_run, monkeypatch):
    def raise_error(self, state):
        raise ValueError("injected error")

    monkeypatch.setattr(GanTrainingTask, "render_preview", raise_error)
    assert "training continues: injected error" in run_cli("train", "--run-dir", trained_run, "--steps", 4).output
    assert mltgan.load(trained_run).training["step"] == 4


def test_training_restores_the_callers_rng_state(trained_run):
    expected_state = torch.get_rng_state()
    mltgan.train(run_dir=trained_run, steps=4)
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_out_of_memory_error_names_the_options_that_save_memory(trained_run, monkeypatch):
    monkeypatch.setattr(DiagonalGaussian, "compute_kl_divergence", lambda self: torch.empty(2**60, dtype=torch.uint8))
    output = run_cli("train", "--run-dir", trained_run, "--steps", 4, "--device", "cpu", expect_success=False).output
    assert "out of memory. Lower --batch-size from 4. " in output
    assert "train.gradient_checkpointing=true" in output


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_is_reported_and_the_checkpoint_is_preserved(trained_run, monkeypatch):
    original_open = Path.open

    def open_on_full_disk(path, *args, **kwargs):
        is_checkpoint = path.parent.name == "train" and path.suffix == ".unfinished"
        return original_open(Path("/dev/full") if is_checkpoint else path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    assert "No space left" in run_cli("train", "--run-dir", trained_run, "--steps", 4, expect_success=False).output
    assert load_last_checkpoint(trained_run, "train")["state"]["step"] == 3
