"""Checkpoints, and resuming exactly after a step limit, a signal or a kill."""

import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from forked_python import run_python, start_python
from support import assert_same_state, load_last_checkpoint, read_json_lines, run_cli, write_file

import mltgan
from mltgan.common.locks import lock_directory

PROJECTED_OVERRIDES = {
    "discriminator.type": "projected",
    "discriminator.normalization": "batch",
    "discriminator.random_projection": False,
    "discriminator.pixel_head": True,
    "generator.channel_gates": True,
    "data.validation_share": 0.3,
    "train.diffaugment_ramp_epochs": [0.5, 2],
    "pretrain.validate_every": 2,
    "train.validate_every": 2,
    "train.preview_every": 2,
}


def start_training(run, *args):
    return start_python("-m", "mltgan", "train", "--run-dir", run, *args)


def read_log_without_times(run):
    return [entry | {"seconds": 0} for entry in read_json_lines(f"{run}/log.jsonl")]


@pytest.mark.parametrize(
    ("overrides", "model_names"),
    [
        pytest.param({}, ["encoder", "model"], id="multiscale"),
        pytest.param(PROJECTED_OVERRIDES, ["encoder", "model", "best"], id="projected"),
    ],
)
def test_resumed_run_is_bit_identical_to_an_uninterrupted_one(bird_dataset, overrides, model_names):
    for run, step_limits in (("uninterrupted", [6]), ("resumed", [3, 6])):
        for train_phase in (mltgan.pretrain_encoder, mltgan.train):
            for steps in step_limits:
                train_phase(dataset=bird_dataset, preset="tiny", run_dir=run, steps=steps, device="cpu", set=overrides)
    for phase in ("pretrain", "train"):
        assert_same_state(load_last_checkpoint("resumed", phase), load_last_checkpoint("uninterrupted", phase))
    for name in model_names:
        expected_content = Path(f"uninterrupted/{name}.safetensors").read_bytes()
        assert Path(f"resumed/{name}.safetensors").read_bytes() == expected_content
    assert read_log_without_times("resumed") == read_log_without_times("uninterrupted")


def kill_training(run, is_during_save, delay_seconds):
    """Start training, and send SIGKILL during its first save, or `delay_seconds` after it."""
    directory = run / "checkpoints/train"
    # A temporary file's name starts with a dot.
    pattern = ".*" if is_during_save else "*.pt"
    existing_paths = set(directory.glob(pattern))
    with start_training(run, "--steps", 10_000, "--device", "cpu", "--set", "checkpoint_every=2") as child:
        child.wait_until(lambda: set(directory.glob(pattern)) - existing_paths)
        if not is_during_save:
            time.sleep(delay_seconds)
        os.kill(child.pid, signal.SIGKILL)
        assert child.wait_for_exit() == -signal.SIGKILL


def test_twenty_kills_do_not_change_the_result(pretrained_run):
    reference_run = Path(shutil.copytree(pretrained_run, "reference"))
    rng = random.Random(0)
    interrupted_save_count = 0
    for kill_index in range(20):
        kill_training(pretrained_run, is_during_save=kill_index % 2 == 1, delay_seconds=rng.uniform(0, 0.25))
        if any(pretrained_run.glob("checkpoints/train/.*")):
            interrupted_save_count += 1
    assert interrupted_save_count > 0
    final_step = load_last_checkpoint(pretrained_run, "train")["state"]["step"] + 3
    for run in (pretrained_run, reference_run):
        run_cli("train", "--run-dir", run, "--steps", final_step, "--device", "cpu")
    assert_same_state(load_last_checkpoint(pretrained_run, "train"), load_last_checkpoint(reference_run, "train"))
    assert (pretrained_run / "model.safetensors").read_bytes() == (reference_run / "model.safetensors").read_bytes()
    log = read_json_lines(pretrained_run / "log.jsonl")
    assert [entry["step"] for entry in log if entry["phase"] == "train"] == list(range(1, final_step + 1))
    assert not list(pretrained_run.glob("**/*.unfinished"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_the_process_group_saves_and_exits(pretrained_run, signal_number):
    log_path = pretrained_run / "log.jsonl"
    with start_training(pretrained_run, "--steps", 10_000, "--set", "data.workers=1") as child:
        child.wait_until(lambda: '"train"' in log_path.read_text())
        os.killpg(child.pid, signal_number)
        assert child.wait_for_exit() == 128 + signal_number
        assert "Stopped and saved" in child.read_output()
    assert mltgan.load(pretrained_run).training["step"] == read_json_lines(log_path)[-1]["step"]


@pytest.mark.skipif(sys.platform != "linux", reason="On other platforms, workers import the script when they start.")
def test_script_with_workers_needs_no_main_guard(pretrained_run):
    script = f"""
import mltgan
print("script executed", flush=True)
mltgan.train(run_dir={str(pretrained_run)!r}, steps=2, set=["data.workers=1"])
"""
    assert run_python(write_file("script.py", script)).count("script executed") == 1


@pytest.mark.parametrize("corruption", ["truncated", "overwritten"])
def test_corrupt_checkpoint_is_named_and_skipped(trained_run, corruption):
    run_cli("train", "--run-dir", trained_run, "--steps", 5)
    expected_model = (trained_run / "model.safetensors").read_bytes()
    checkpoint_path = trained_run / "checkpoints/train/step-000000005.pt"
    with checkpoint_path.open("r+b") as file:
        file.seek(checkpoint_path.stat().st_size // 2)
        if corruption == "truncated":
            file.truncate()
        else:
            file.write(b"\xff" * 999)
    output = run_cli("train", "--run-dir", trained_run).output
    assert "step-000000005.pt is corrupt" in output
    assert "Resuming from trained/checkpoints/train/step-000000003.pt" in output
    assert (trained_run / "model.safetensors").read_bytes() == expected_model


def test_finished_run_is_reported_and_resumes_with_a_higher_limit(trained_run):
    assert "has finished" in run_cli("train", "--run-dir", trained_run).output
    assert "has finished" in run_cli("pretrain-encoder", "--run-dir", trained_run).output
    assert "at step 6" in run_cli("train", "--run-dir", trained_run, "--epochs", 1).output  # 24 images, 4 per step.


def test_locked_run_is_rejected(trained_run):
    with lock_directory(trained_run):
        result = run_cli("train", "--run-dir", trained_run, "--steps", 5, expect_success=False)
    assert "Another mltgan process" in result.output


def test_model_without_checkpoints_is_not_overwritten(trained_run):
    shutil.rmtree(trained_run / "checkpoints")
    assert "would be overwritten" in run_cli("train", "--run-dir", trained_run, expect_success=False).output


def test_moved_dataset_is_accepted_and_changed_images_are_named(trained_run, bird_dataset_copy):
    assert "has finished" in run_cli("train", "--run-dir", trained_run, "--dataset", bird_dataset_copy).output
    rows = read_json_lines("birds/train/metadata.jsonl")
    rows[5]["text"] = "a bird with a new word"
    write_file("birds/train/metadata.jsonl", "\n".join(map(json.dumps, rows[1:])))
    args = ["train", "--run-dir", trained_run, "--steps", 5]
    assert "edited: train/0005.png; removed: train/0000.png" in run_cli(*args, expect_success=False).output
    assert "23 images" in run_cli(*args, "--set", "data.accept_changes=true").output
