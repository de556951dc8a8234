"""Spawned workers, in a script without a `__main__` guard."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from support import load_validated_dataset, write_file

from mltgan.data.caption_batches import CaptionBatchSource
from mltgan.data.vocabulary import Vocabulary
from mltgan.runtime.workers import WorkerProcessPool, create_image_executor


def test_spawned_worker_does_not_run_the_script_again(bird_dataset, monkeypatch):
    script = ModuleType("__main__")
    script.__file__ = str(write_file("script.py", "open('marker', 'w').close()").absolute())
    monkeypatch.setitem(sys.modules, "__main__", script)
    records = load_validated_dataset(bird_dataset).get_split("train")
    vocabulary = Vocabulary.from_captions(caption for record in records for caption in record.captions)
    source = CaptionBatchSource(records, vocabulary, image_size=16, max_tokens=6, batch_size=4, seed=0)

    batches = source.iter_batches(0, worker_count=1, start_method="spawn")
    assert torch.equal(next(batches)[0], source[0][0])
    batches.close()
    assert not Path("marker").exists()
    assert sys.modules["__main__"] is script


@pytest.mark.parametrize(
    ("device_type", "image_count", "rank_count", "expected_class"),
    [
        ("cuda", 30_000, 1, WorkerProcessPool),
        ("cuda", 16, 1, ThreadPoolExecutor),
        ("cuda", 30_000, 8, ThreadPoolExecutor),
        ("cpu", 30_000, 1, ThreadPoolExecutor),
    ],
)
def test_only_a_large_cuda_job_uses_processes(device_type, image_count, rank_count, expected_class, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    with create_image_executor(device_type, image_count) as executor:
        assert type(executor) is expected_class


def test_pool_worker_imports_neither_torch_nor_the_script_and_exits_with_its_killed_parent(monkeypatch):
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    script = """
import os, signal
from mltgan.runtime.workers import WorkerProcessPool

print("started", flush=True)
imports = "import sys, mltgan.metrics.image_sets, mltgan.visualization.image_encoding"
pool = WorkerProcessPool(1)
pool.submit(exec, f"{imports}; print('torch' in sys.modules, flush=True)", {}).result()
os.kill(os.getpid(), signal.SIGKILL)
"""
    # A surviving worker would keep the pipe open until the timeout.
    result = subprocess.run([sys.executable, write_file("script.py", script)], capture_output=True, timeout=60)
    assert result.stdout.split() == [b"started", b"False"]
    assert not list(Path().glob("mltgan-workers-*"))


def test_pool_returns_arrays_and_leaves_no_file():
    array = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    with WorkerProcessPool(1) as pool:
        result_directory = Path(pool.result_directory.name)
        np.testing.assert_array_equal(pool.submit(np.transpose, array).result(), array.T, strict=True)
        assert not list(result_directory.iterdir())
    assert not result_directory.exists()
