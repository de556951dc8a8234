"""Distributed jobs of two ranks on the loopback interface. This file is also the script that torchrun starts."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import click
import numpy as np
import pytest
import torch
from forked_python import run_python, start_python
from support import compute_relative_error, load_last_checkpoint, read_json_lines, read_sample_pixels
from torch import nn
from torch.distributed.run import get_args_parser

import mltgan
from mltgan.cli import main
from mltgan.config.gan_schema import MIN_INCEPTION_IMAGE_SIZE
from mltgan.encoder.damsm_loss import compute_sentence_losses, compute_word_losses
from mltgan.gan.frechet_loss import FrechetLosses
from mltgan.gan.projected_discriminator import compute_text_contrastive_loss
from mltgan.gan.reconstruction import LatentEncoder
from mltgan.metrics import protocols
from mltgan.runtime import distributed
from mltgan.runtime.device import DeviceContext
from mltgan.training.optimizer_step import OptimizerStepper
from mltgan.training.trainer import Trainer

# With --run-path and fork, the ranks inherit the modules that the fork server has imported.
TORCHRUN_ARGS = [
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--run-path", "--start-method=fork"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": ""}
MLTGAN_SCRIPT = Path(mltgan.__file__).with_name("__main__.py")


class GradientRecorder(torch.optim.SGD):
    def step(self):
        self.gradients = [parameter.grad.clone() for parameter in self.param_groups[0]["params"]]


def compute_contrastive_gradients():
    """Return the gradients of the losses that all-gather, on this rank's slice of one fixed batch."""
    torch.manual_seed(0)
    image_encoder = nn.Linear(5, 8)
    text_encoder = nn.Linear(5, 8)
    local_slice = distributed.get_local_slice(6)
    token_counts = torch.tensor([1, 2, 1, 4, 3, 4])  # The two ranks have different maximum lengths.
    padding_mask = torch.arange(4) >= token_counts[local_slice, None]
    class_ids = torch.tensor([0, 1, 2, 0, 3, 3])[local_slice]
    regions = image_encoder(torch.randn(6, 3, 5)[local_slice])
    words = text_encoder(torch.randn(6, 4, 5)[local_slice])
    losses = {
        "word": compute_word_losses(regions, words, padding_mask, class_ids).sum(),
        "sentence": compute_sentence_losses(regions.mean(1), words[:, 0], class_ids).sum(),
        "head": compute_text_contrastive_loss(regions[:, 0], words[:, 0], class_ids),
    }
    optimizer = GradientRecorder([*image_encoder.parameters(), *text_encoder.parameters()])
    OptimizerStepper(DeviceContext.select("cpu", "float32")).step(losses, optimizer)
    return optimizer.gradients


def score_run():
    """Score ./run with Inception at its smallest input size. The ranks divide images in the same way at any size."""
    with mock.patch.object(protocols, "INCEPTION_IMAGE_SIZE", MIN_INCEPTION_IMAGE_SIZE):
        return mltgan.score(run_dir="run", metrics="r_precision,fid")


def run_all_commands(dataset):
    """The script of each rank, which saves that rank's parameters, gradients and scores."""
    parameters_by_phase = {}
    original_fit = Trainer.fit

    def fit_and_record_parameters(self):
        original_fit(self)
        parameters = []
        for stateful in self.task.checkpoint_objects.values():
            if isinstance(stateful, nn.Module):
                parameters.extend(parameter.detach() for parameter in stateful.parameters())
            if isinstance(stateful, FrechetLosses | LatentEncoder):
                parameters.extend(stateful.buffers())
        parameters_by_phase[str(self.run), self.phase] = parameters

    Trainer.fit = fit_and_record_parameters
    mltgan.pretrain_encoder(dataset=dataset, preset="tiny", run_dir="run", steps=3, set={"data.validation_share": 0.3})
    mltgan.train(run_dir="run", steps=6)
    discriminator = {"type": "projected", "normalization": "batch", "random_projection": True, "pixel_head": True}
    losses = {"frechet_weight": 1, "patch_frechet_weight": 1, "reconstruction_weight": 1}
    losses |= {"diffaugment_ramp_epochs": [0.01, 0.02]}  # The first step reconstructs, and the second augments.
    mltgan.train(encoder="run", run_dir="projected", steps=2, set={"discriminator": discriminator} | losses)
    mltgan.load_plugin(Path(__file__).parents[1] / "fixtures/every_component.py")
    options = {"generator.refinement_blocks": ["gain"], "extra_losses": ["brightness"], "r1_weight": 1}
    mltgan.train(encoder="run", run_dir="plugin", steps=2, batch_size=8, set=options | {"micro_batches": 2})
    mltgan.vl_train(task="pretrain", dataset=dataset, preset="tiny", run_dir="albef", steps=3)
    mltgan.sample(run_dir="run", count=70)
    scores = score_run()
    with distributed.distributed_context():
        results = {"parameters": parameters_by_phase, "gradients": compute_contrastive_gradients(), "scores": scores}
        torch.save(results, f"rank-{distributed.get_rank()}.pt")


def test_two_ranks_agree_with_each_other_and_with_one_process(bird_dataset, monkeypatch):
    monkeypatch.setenv("MLTGAN_CACHE", str(Path("cache").absolute()))
    output = run_python(*TORCHRUN_ARGS, __file__, bird_dataset, environment=CPU_ENVIRONMENT)
    assert output.count("Wrote run/model.safetensors") == 1
    rank_0 = torch.load("rank-0.pt")
    rank_1 = torch.load("rank-1.pt")
    assert len(rank_0["parameters"]) == 5
    torch.testing.assert_close(rank_0["parameters"], rank_1["parameters"], rtol=0, atol=0)
    torch.testing.assert_close(rank_0["gradients"], rank_1["gradients"], rtol=0, atol=0)
    for actual, expected in zip(rank_0["gradients"], compute_contrastive_gradients(), strict=True):
        assert compute_relative_error(actual, expected) < 1e-5
    assert [entry["images"] for entry in read_json_lines("run/log.jsonl")] == [8, 16, 24, 4, 8, 12, 16, 20, 24]

    mltgan.sample(run_dir="run", count=70, out="reference")
    assert np.abs(read_sample_pixels("run/samples") - read_sample_pixels("reference")).max() <= 3
    assert read_json_lines("run/samples/metadata.jsonl") == read_json_lines("reference/metadata.jsonl")

    monkeypatch.setenv("MLTGAN_CACHE", "empty-cache")
    reference_scores = score_run()
    assert rank_0["scores"] == rank_1["scores"]
    for metric in ("fid", "r_precision"):
        assert rank_0["scores"][metric] == pytest.approx(reference_scores[metric], rel=1e-5)


def test_killed_rank_ends_the_job_and_the_run_resumes_at_any_world_size(pretrained_run):
    log_path = pretrained_run / "log.jsonl"
    args = [*TORCHRUN_ARGS, MLTGAN_SCRIPT, "train", "--run-dir", pretrained_run, "--steps"]
    with start_python(*args, 100_000, environment=CPU_ENVIRONMENT) as torchrun:
        torchrun.wait_until(lambda: log_path.read_text().count('"train"') >= 3)
        rank_pids = subprocess.run(["pgrep", "-P", str(torchrun.pid)], capture_output=True, check=True).stdout.split()
        # torchrun is suspended, because its SIGTERM would race with the remaining rank's error message.
        os.kill(torchrun.pid, signal.SIGSTOP)
        os.kill(int(rank_pids[-1]), signal.SIGKILL)
        torchrun.wait_until(lambda: "Communication failed on rank" in torchrun.read_output())
        os.kill(torchrun.pid, signal.SIGCONT)
        assert torchrun.wait_for_exit() != 0
    saved_step = load_last_checkpoint(pretrained_run, "train")["state"]["step"]
    mltgan.train(run_dir=pretrained_run, steps=saved_step + 2)
    output = run_python(*args, saved_step + 4, environment=CPU_ENVIRONMENT)
    assert f"Resuming from {pretrained_run}/checkpoints/train/step-{saved_step + 2:09}.pt" in output
    logged_steps = [entry["step"] for entry in read_json_lines(log_path) if entry["phase"] == "train"]
    assert logged_steps == list(range(1, saved_step + 5))


def test_indivisible_batch_size_is_rejected_with_a_valid_one(pretrained_run, monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 4)
    with pytest.raises(mltgan.UserError, match="--batch-size 12"):
        mltgan.train(run_dir=pretrained_run, batch_size=11)


def test_no_flag_is_a_prefix_of_a_torchrun_flag():
    """argparse would treat such a flag as an abbreviation of torchrun's."""
    torchrun_flags = get_args_parser()._option_string_actions
    mltgan_flags = set()
    for command_name in ("pretrain-encoder", "train", "sample", "score"):
        for parameter in main.commands[command_name].params:
            if isinstance(parameter, click.Option):
                mltgan_flags.update(parameter.opts)
    assert "--run-dir" in mltgan_flags
    for flag in mltgan_flags:
        assert not [torchrun_flag for torchrun_flag in torchrun_flags if torchrun_flag.startswith(flag)]


if __name__ == "__main__":
    run_all_commands(sys.argv[1])
