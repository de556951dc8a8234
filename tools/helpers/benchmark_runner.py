"""The throughput of pretraining, training, sampling and scoring, each measured in a process of its own."""

import json
import shutil
import statistics
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from helpers.measurement import ResourceUsage, measure_command
from mltgan.runtime.compilation import benefits_from_compilation
from mltgan.runtime.device import DeviceContext

Measurements = dict[str, float]

THROUGHPUT_JOBS = ("pretrain", "pretrain-cached", "train", "sample", "score")
WARMUP_LOG_ENTRIES = 4
GPU_STEP_MULTIPLIER = 10  # A GPU needs more work to reach a stable throughput.
# By preset: the log entries of the two training phases, and the images of `sample` and `score`.
JOB_LENGTHS = {
    "paper": {"pretrain": 8, "train": 8, "sample": 160, "score": 200},
    "fast": {"pretrain": 10, "train": 12, "sample": 600, "score": 600},
    "small": {"pretrain": 40, "train": 40, "sample": 5000, "score": 600},
    "tiny": {"pretrain": 8, "train": 8, "sample": 15_000, "score": 300},
}
# Run before the measured code on a GPU. Its last line of output is then the peak of allocated GPU memory.
GPU_MEMORY_HOOK = "import atexit, torch; atexit.register(lambda: print(torch.cuda.max_memory_allocated() / 1e9)); "


@dataclass
class BenchmarkRunner:
    """Runs mltgan's jobs for one preset and dataset in `directory`.

    Attributes:
        uses_python_api: Call the Python functions instead of the commands.
        size_multiplier: Multiplies the image counts of `sample` and `score`.
        overrides: `KEY=VALUE` strings for both training phases.
    """

    directory: Path
    dataset: Path
    preset: str
    device: str
    uses_python_api: bool
    size_multiplier: int
    overrides: list[str] = field(default_factory=list)

    @property
    def is_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def step_multiplier(self) -> int:
        return GPU_STEP_MULTIPLIER if self.is_cuda else 1

    def run_python(self, *args: object, cache_name: str = "cache") -> ResourceUsage:
        return measure_command([sys.executable, *map(str, args)], self.directory / cache_name, self.directory)

    def run_workflow(self, name: str, *args: object, cache_name: str = "cache", **options: object) -> ResourceUsage:
        """Run the Python function `name`, or its command."""
        options = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
        positional_args = list(map(str, args))
        hook = GPU_MEMORY_HOOK if self.is_cuda else ""
        if self.uses_python_api:
            code = f"{hook}import mltgan; mltgan.{name}(*{positional_args!r}, **{options!r})"
            return self.run_python("-c", code, cache_name=cache_name)
        command_args = ["data", "check"] if name == "check_data" else [name.replace("_", "-")]
        command_args += positional_args
        for key, value in options.items():
            for item in value if isinstance(value, list) else [value]:
                command_args += [f"--{key.replace('_', '-')}", str(item)]
        code = f"{hook}from mltgan.cli import main; main()"
        return self.run_python("-c", code, *command_args, cache_name=cache_name)

    def ensure_run(self, phase: str) -> Path:
        """Return a run that has trained `phase` for at least one step."""
        if not (self.directory / phase).exists():
            self._train_phase(phase, 1)
        return self.directory / phase

    def measure_throughput(self, job: str) -> Measurements:
        """Measure one of `THROUGHPUT_JOBS`."""
        length = JOB_LENGTHS[self.preset][job.removesuffix("-cached")]
        if job == "pretrain":
            shutil.rmtree(self.directory / "cache/pictures", ignore_errors=True)
            return self._measure_phase(job, length)
        if job == "pretrain-cached":
            if not (self.directory / "cache/features").exists():
                self._train_phase("pretrain", length, "cached_crops=4")
            return self._measure_phase("pretrain", length, "cached_crops=4")
        if job == "train":
            # Where a run of realistic length compiles from step 0, this short one does too.
            use_compile = self.preset != "tiny" and benefits_from_compilation(DeviceContext.select(self.device))
            return self._measure_phase(job, length, f"compile={use_compile}")
        # The difference between two image counts excludes startup, and shows whether memory grows with the count.
        large_count = length * self.size_multiplier * self.step_multiplier
        small_count = large_count // 10
        run_job = self._generate_samples if job == "sample" else self._score_samples
        small_usage = run_job(small_count)
        large_usage = run_job(large_count)
        throughput = (large_count - small_count) / (large_usage.seconds - small_usage.seconds)
        measurements = self._build_measurements(throughput, large_count, large_usage)
        return measurements | {"gigabytes_at_a_tenth": small_usage.gigabytes}

    def _train_phase(self, phase: str, entry_count: int, *overrides: str) -> ResourceUsage:
        run_directory = self.directory / phase
        shutil.rmtree(run_directory, ignore_errors=True)
        options: dict[str, Any] = {
            "dataset": self.dataset,
            "preset": self.preset,
            "run_dir": run_directory,
            "device": self.device,
            "steps": entry_count * self.step_multiplier,
            "set": [f"log_every={self.step_multiplier}", *self.overrides, *overrides],
        }
        if phase == "pretrain":
            return self.run_workflow("pretrain_encoder", **options)
        options["set"].append("check_encoder=false")  # The encoder has trained for one step.
        return self.run_workflow("train", encoder=self.ensure_run("pretrain"), **options)

    def _measure_phase(self, phase: str, entry_count: int, *overrides: str) -> Measurements:
        """The throughput is the median over the log entries after the warm-up. It includes loading and logging."""
        usage = self._train_phase(phase, entry_count, *overrides)
        entries = [json.loads(line) for line in (self.directory / phase / "log.jsonl").read_text().splitlines()]
        throughputs = [
            (entry["images"] - previous["images"]) / (entry["seconds"] - previous["seconds"])
            for previous, entry in pairwise(entries[WARMUP_LOG_ENTRIES - 1 :])
        ]
        return self._build_measurements(statistics.median(throughputs), entries[-1]["images"], usage)

    def _get_samples_directory(self, count: int) -> Path:
        return self.directory / f"samples-{count}"

    def _generate_samples(self, count: int) -> ResourceUsage:
        directory = self._get_samples_directory(count)
        shutil.rmtree(directory, ignore_errors=True)
        return self.run_workflow(
            "sample", run_dir=self.ensure_run("train"), count=count, out=directory, device=self.device
        )

    def _score_samples(self, count: int) -> ResourceUsage:
        """Compute FID and IS from files, with an empty cache, against stored statistics."""
        statistics_path = self.directory / "real.npz"
        if not statistics_path.exists():
            self._generate_samples(2)
            samples = self._get_samples_directory(2)
            self.run_workflow("score", samples, metrics="is", save_stats=statistics_path, device=self.device)
        samples = self._get_samples_directory(count)
        if not samples.exists():
            self._generate_samples(count)
        shutil.rmtree(self.directory / "cold", ignore_errors=True)
        return self.run_workflow(
            "score", samples, real=statistics_path, metrics="fid,is", device=self.device, cache_name="cold"
        )

    def _build_measurements(self, throughput: float, image_count: int, usage: ResourceUsage) -> Measurements:
        """`overhead_seconds` is what the throughput excludes: startup, compilation and saving."""
        measurements = {
            "images_per_second": throughput,
            "overhead_seconds": usage.seconds - image_count / throughput,
            "gigabytes": usage.gigabytes,
        }
        if self.is_cuda:
            measurements["gpu_gigabytes"] = float(usage.stdout.splitlines()[-1])
        return measurements
