"""Non-finite gradients: skipped updates, loss scaling, and stopping a run that has diverged."""

import itertools
import math

import torch
from support import load_last_checkpoint, read_json_lines, run_cli

from mltgan.gan.conditioning_augmentation import DiagonalGaussian
from mltgan.training.optimizer_step import INITIAL_LOSS_SCALE

SKIPPED_UPDATE_WARNING = "skipped an update"


def inject_nan_kl(monkeypatch, step_count=math.inf):
    """Make the KL loss NaN in the next `step_count` steps."""
    original_function = DiagonalGaussian.compute_kl_divergence
    call_indices = itertools.count()

    def compute_kl_divergence(self):
        factor = torch.nan if next(call_indices) < step_count else 1
        return factor * original_function(self)

    monkeypatch.setattr(DiagonalGaussian, "compute_kl_divergence", compute_kl_divergence)


def test_one_nonfinite_gradient_is_skipped_and_counted(trained_run, monkeypatch):
    inject_nan_kl(monkeypatch, step_count=1)
    assert f"Step 4 {SKIPPED_UPDATE_WARNING}" in run_cli("train", "--run-dir", trained_run, "--steps", 6).output
    checkpoint = load_last_checkpoint(trained_run, "train")
    assert checkpoint["state"]["skipped_updates"] == 1
    assert read_json_lines(trained_run / "log.jsonl")[-1]["skipped"] == 1
    assert all(tensor.isfinite().all() for tensor in checkpoint["objects"]["generator"].values())


def test_repeated_nonfinite_gradients_stop_the_run_and_preserve_the_checkpoint(trained_run, monkeypatch):
    inject_nan_kl(monkeypatch)
    args = ["train", "--run-dir", trained_run, "--steps", 99, "--set", "checkpoint_every=1"]
    assert "from kl in 10 consecutive steps (step=13)" in run_cli(*args, expect_success=False).output
    assert load_last_checkpoint(trained_run, "train")["state"]["step"] == 3


def test_failures_between_log_entries_are_counted_and_stop_the_run(trained_run, monkeypatch):
    inject_nan_kl(monkeypatch)
    args = ["train", "--run-dir", trained_run, "--steps", 999, "--set", "log_every=500", "--set", "validate_every=500"]
    output = run_cli(*args, expect_success=False).output
    assert f"Step 4 {SKIPPED_UPDATE_WARNING}" in output
    # The three warmup steps are read immediately, and the next ten together.
    assert "from kl in 13 consecutive steps (step=16)" in output


def test_float16_scales_losses_and_resumes_with_the_same_scale(pretrained_run, monkeypatch):
    inject_nan_kl(monkeypatch, step_count=1)
    for steps in (2, 3):
        result = run_cli("train", "--run-dir", pretrained_run, "--steps", steps, "--set", "precision=float16")
        assert SKIPPED_UPDATE_WARNING not in result.output
    state = load_last_checkpoint(pretrained_run, "train")["state"]
    assert 1 <= state["skipped_updates"] < 3
    assert state["grad_scaler"]["scale"] == INITIAL_LOSS_SCALE / 2 ** state["skipped_updates"]
