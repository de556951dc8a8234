"""The wall-clock time and peak memory of a subprocess. It needs Linux or macOS."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# A process inherits its parent's peak resident size, so the command starts from one that has imported nothing.
_LAUNCHER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)


class ResourceUsage(NamedTuple):
    seconds: float
    gigabytes: float  # Peak resident size, in 10^9 bytes.
    stdout: str


def measure_command(args: Sequence[str], cache_directory: Path, working_directory: Path | None = None) -> ResourceUsage:
    """Run a command with `MLTGAN_CACHE` at `cache_directory`. If it fails, exit with its standard error."""
    environment = os.environ | {"MLTGAN_CACHE": str(cache_directory)}
    start_time = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *args], cwd=working_directory, env=environment, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start_time
    if result.returncode:
        sys.exit(f"{' '.join(args)} failed:\n{result.stderr}")
    stdout, _, max_rss = result.stdout.rstrip().rpartition("\n")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return ResourceUsage(seconds, int(max_rss) * bytes_per_unit / 1e9, stdout)
