"""`mltgan doctor`: runs every check and measurement in a temporary directory. One failure does not stop the others."""

import gc
import logging
import math
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from mltgan.common.errors import describe_error
from mltgan.common.logging import package_logger
from mltgan.common.versions import get_versions
from mltgan.config.fields import Phase
from mltgan.config.presets import ROOT_PRESET
from mltgan.data.synthetic_birds import generate_dataset
from mltgan.diagnostics.baseline import measure_baseline
from mltgan.diagnostics.checks import check_cpu_agreement, check_runs, check_steps
from mltgan.diagnostics.single_step import load_random_weight_config
from mltgan.diagnostics.throughput import ThroughputMeter
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.seeding import fork_seeded_rng
from mltgan.training.graph_guard import Comparison

logger = logging.getLogger(__name__)

PHASES: tuple[Phase, ...] = ("pretrain", "train")
SPLIT_SIZES = {"train": 96, "test": 8}
DRIVER_QUERY_TIMEOUT_SECONDS = 10

type Row = dict[str, Any]


def doctor(
    *,
    device: str | None = None,
    preset: str = ROOT_PRESET,
    compile: bool = False,
    checks: bool = True,
    benchmark: bool = True,
) -> dict[str, Any]:
    """Check that a device trains correctly, and measure its throughput. It needs no dataset.

    Args:
        device: A torch device. The default is a GPU, if there is one.
        preset: The preset that is checked and measured. The baseline does the work of `paper`.
        compile: Measure both training phases with torch.compile, which adds minutes.
        checks: Run the correctness checks.
        benchmark: Measure the throughput.

    Returns:
        `environment`, the rows of `checks` and of `throughput`, and `passed`, which is true if every row's is.
    """
    device_context = DeviceContext.select(device)
    resolution = load_random_weight_config(preset).generator.resolution
    result: dict[str, Any] = {
        "environment": describe_environment(device_context) | {"preset": preset, "compile": compile},
        "checks": [],
        "throughput": [],
    }
    with _open_workspace() as directory:
        dataset = directory / "birds"
        generate_dataset(dataset, SPLIT_SIZES, resolution)
        if checks:
            result["checks"] = _run_checks(directory, dataset, preset, device_context)
        if benchmark:
            meter = ThroughputMeter(directory, dataset, preset, str(device_context.device), compile)
            result["throughput"] = _measure_jobs(meter, preset, device_context.device)
    return result | {"passed": all(row["passed"] for row in result["checks"] + result["throughput"])}


def describe_environment(device_context: DeviceContext) -> dict[str, Any]:
    """Return the versions of the software, and the hardware."""
    environment: dict[str, Any] = {
        **get_versions(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": os.process_cpu_count(),
        "device": str(device_context),
    }
    if device_context.device.type == "cuda":
        properties = torch.cuda.get_device_properties(device_context.device)
        environment |= {
            "gpu_gigabytes": round(properties.total_memory / 1e9, 1),
            "compute_capability": f"{properties.major}.{properties.minor}",
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "driver": _query_driver_version(),
        }
    return environment


def _query_driver_version() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown"
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=DRIVER_QUERY_TIMEOUT_SECONDS).stdout
    return output.partition("\n")[0] or "unknown"


@contextmanager
def _open_workspace() -> Iterator[Path]:
    """Yield a temporary directory with an empty cache. Of other modules' messages, only warnings are shown."""
    original_level = package_logger.level
    logger.setLevel(original_level)
    package_logger.setLevel(max(original_level, logging.WARNING))
    try:
        with (
            tempfile.TemporaryDirectory(prefix="mltgan-doctor-") as directory,
            mock.patch.dict(os.environ, MLTGAN_CACHE=str(Path(directory, "cache"))),
            fork_seeded_rng(0),
        ):
            yield Path(directory)
    finally:
        package_logger.setLevel(original_level)


def _run_checks(directory: Path, dataset: Path, preset: str, device_context: DeviceContext) -> list[Row]:
    device = str(device_context.device)
    if device == "cpu":
        logger.info("The device is the CPU, so the checks against the CPU show only that a step is repeatable.")
    checks: dict[str, Callable[[], Iterator[Comparison]]] = {}
    for phase in PHASES:
        config = load_random_weight_config(preset, {f"{phase}.cuda_graphs": True})
        checks[f"{phase} against the CPU"] = partial(check_cpu_agreement, phase, preset, device)
        checks[f"{phase} in {device_context.precision}"] = partial(check_steps, phase, config, device_context)
    if device_context.device.type == "cuda":
        config = load_random_weight_config("tiny", {"train.cuda_graphs": True, "train.gradient_checkpointing": True})
        float16_context = DeviceContext.select(device, "float16")
        checks["tiny in float16 with gradient checkpointing"] = partial(check_steps, "train", config, float16_context)
    checks["tiny run"] = partial(check_runs, directory, dataset, device)

    rows = []
    for group, run_check in checks.items():
        logger.info(f"Checking {group}.")
        try:
            for comparison in run_check():
                row = {"name": f"{group}: {comparison.name}", "passed": comparison.has_passed}
                value = comparison.error if math.isfinite(comparison.error) else None  # JSON has no NaN.
                rows.append(row | {"value": value, "limit": comparison.tolerance})
        except Exception as error:
            rows.append({"name": group} | _report_failure(group, error))
    return rows


def _measure_jobs(meter: ThroughputMeter, preset: str, device: torch.device) -> list[Row]:
    jobs = [
        ("pretrain-encoder", meter.measure_pretraining, "pretrain"),
        ("train", meter.measure_training, "train"),
        ("sample", meter.measure_sampling, "sample"),
        ("score", meter.measure_scoring, "score"),
    ]
    rows = []
    for name, measure_job, baseline_job in jobs:
        logger.info(f"Measuring {name}.")
        row: Row = {"name": name, "passed": True}
        try:
            row |= _measure_with_peak_memory(measure_job, device, prefix="")
            if preset == ROOT_PRESET or name == "score":  # Otherwise the two would not do the same work.
                row |= _measure_with_peak_memory(partial(measure_baseline, baseline_job, device), device, "baseline_")
                row["speedup"] = row["images_per_second"] / row["baseline_images_per_second"]
        except Exception as error:
            row |= _report_failure(name, error)
        rows.append(row)
    return rows


def _measure_with_peak_memory(measure_job: Callable[[], float], device: torch.device, prefix: str) -> Row:
    gc.collect()  # An earlier job's task is in a reference cycle with its CUDA graphs.
    if device.type != "cuda":
        return {f"{prefix}images_per_second": measure_job()}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    row = {f"{prefix}images_per_second": measure_job()}
    return row | {f"{prefix}gpu_gigabytes": torch.cuda.max_memory_allocated(device) / 1e9}


def _report_failure(name: str, error: Exception) -> Row:
    logger.warning(f"{name} failed.", exc_info=error)
    return {"passed": False, "error": describe_error(error)}
