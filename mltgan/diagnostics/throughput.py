"""The throughput of the four main commands, through the Python API, with random backbones."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mltgan.config.fields import Phase
from mltgan.diagnostics.single_step import RANDOM_WEIGHT_OVERRIDES
from mltgan.training.logger import read_log
from mltgan.training.run_directory import RunDirectory
from mltgan.workflows.pretrain_encoder import pretrain_encoder
from mltgan.workflows.sample import sample
from mltgan.workflows.score import score
from mltgan.workflows.train import train


class Workload(NamedTuple):
    """The length of each measurement."""

    step_count: int  # Of each training phase. The first half is warmup.
    log_every: int
    # Of consecutive `sample` and `score` calls: a warmup, and two whose difference excludes startup.
    image_counts: tuple[int, int, int]


CUDA_WORKLOAD = Workload(step_count=200, log_every=20, image_counts=(512, 2560, 17920))
DEFAULT_WORKLOAD = Workload(step_count=6, log_every=1, image_counts=(4, 4, 84))


class ThroughputMeter:
    """Runs the jobs of one preset in `directory`. Each method returns images per second, and needs the one before."""

    def __init__(self, directory: Path, dataset: Path, preset: str, device: str, use_compile: bool) -> None:
        self.directory = directory
        self.run = RunDirectory(directory / "run")
        self.device = device
        self.workload = CUDA_WORKLOAD if torch.device(device).type == "cuda" else DEFAULT_WORKLOAD
        self.training_options: dict[str, Any] = {
            "dataset": dataset,
            "preset": preset,
            "run_dir": self.run.path,
            "device": device,
            "steps": self.workload.step_count,
        }
        self.overrides = RANDOM_WEIGHT_OVERRIDES | {"log_every": self.workload.log_every, "compile": use_compile}

    def measure_pretraining(self) -> float:
        """Measure `pretrain-encoder`."""
        pretrain_encoder(**self.training_options, set=self.overrides)
        return self._read_throughput("pretrain")

    def measure_training(self) -> float:
        """Measure `train`."""
        train(**self.training_options, set=self.overrides | {"check_encoder": False})
        return self._read_throughput("train")

    def measure_sampling(self) -> float:
        """Measure `sample`, including its PNG files."""

        def write_samples(index: int, count: int) -> None:
            sample(
                run_dir=self.run.path, count=count, seed=index, out=self._get_samples_path(index), device=self.device
            )

        return self._measure_marginal_throughput(write_samples)

    def measure_scoring(self) -> float:
        """Measure `score` with FID and IS, on files whose features are not cached."""
        return self._measure_marginal_throughput(
            lambda index, _count: score(self._get_samples_path(index), device=self.device)
        )

    def _get_samples_path(self, index: int) -> Path:
        return self.directory / f"samples-{index}"

    def _read_throughput(self, phase: Phase) -> float:
        entries = [entry for entry in read_log(self.run) if entry["phase"] == phase]
        return statistics.median(
            (entry["images"] - previous["images"]) / (entry["seconds"] - previous["seconds"])
            for previous, entry in pairwise(entries[len(entries) // 2 - 1 :])
        )

    def _measure_marginal_throughput(self, run_job: Callable[[int, int], object]) -> float:
        durations = []
        for index, count in enumerate(self.workload.image_counts):
            start_time = time.perf_counter()
            run_job(index, count)
            durations.append(time.perf_counter() - start_time)
        _, small_count, large_count = self.workload.image_counts
        _, small_seconds, large_seconds = durations
        if large_seconds <= small_seconds:  # The images took less time than startup varies by.
            return large_count / large_seconds
        return (large_count - small_count) / (large_seconds - small_seconds)
