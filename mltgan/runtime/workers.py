"""Worker processes, which may start from a script that has no `if __name__ == "__main__"` guard.

This module does not import torch, so that a worker that only decodes or encodes images starts in half a second.
"""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

import numpy as np

MAX_IMAGE_WORKER_COUNT = 24
# With fewer images or workers, starting processes costs more than the GIL does.
MIN_PROCESS_IMAGE_COUNT = 2000
MIN_PROCESS_WORKER_COUNT = 4
IMAGES_PER_TASK = 8


@contextmanager
def hide_main_module() -> Iterator[None]:
    """Keep the processes that are spawned in this context from running the user's script again.

    The `spawn` start method imports `__main__` in each child, so that objects defined there can be unpickled. mltgan's
    workers receive only mltgan's own classes.
    """
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def get_cores_per_rank() -> int:
    """Return this rank's share of the cores that the job may use on this node, at least 1."""
    return max(1, (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def create_image_executor(device_type: str, image_count: int) -> Executor:
    """Return workers that decode or encode `image_count` images while a network runs. Their tasks must be picklable.

    Threads keep up with any network but one on CUDA, where the GIL would limit the throughput.
    """
    worker_count = min(MAX_IMAGE_WORKER_COUNT, get_cores_per_rank())
    if device_type == "cuda" and image_count >= MIN_PROCESS_IMAGE_COUNT and worker_count >= MIN_PROCESS_WORKER_COUNT:
        return WorkerProcessPool(worker_count)
    return ThreadPoolExecutor(worker_count)


class WorkerProcessPool(ProcessPoolExecutor):
    """Spawned processes, which leave Ctrl-C to their parent and exit if it is killed.

    They return NumPy arrays through temporary files. The pool's one pipe is too slow for the images of a GPU, and
    shared memory is limited to 64 MB in a container.
    """

    def __init__(self, worker_count: int) -> None:
        self.result_directory = tempfile.TemporaryDirectory(prefix="mltgan-workers-")
        # CUDA cannot be used after a fork.
        context = multiprocessing.get_context("spawn")
        super().__init__(worker_count, context, _initialize_worker, (self.result_directory.name,))

    def submit[Result](self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        with hide_main_module():  # The pool spawns its processes on demand.
            return super().submit(function, *args, **kwargs)

    def __exit__(self, *exception_info: object) -> None:
        with self.result_directory:
            self.shutdown()


def _initialize_worker(result_directory: str) -> None:
    ForkingPickler.register(np.ndarray, partial(_reduce_array_to_file, result_directory))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_after, args=(multiprocessing.parent_process(), result_directory), daemon=True).start()


def _reduce_array_to_file(directory: str, array: np.ndarray) -> tuple[Callable[[str], np.ndarray], tuple[str]]:
    with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
        np.save(file, array)
    return _consume_array_file, (file.name,)


def _consume_array_file(path: str) -> np.ndarray:
    array = np.load(path)
    os.unlink(path)
    return array


def _exit_after(parent: BaseProcess, result_directory: str) -> None:
    parent.join()
    shutil.rmtree(result_directory, ignore_errors=True)
    os._exit(1)
