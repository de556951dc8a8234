"""Runs Python scripts and modules in processes forked from a server that has already imported torch and mltgan.

A new interpreter spends about 5 seconds on those imports. A forked one starts in milliseconds, and is still a separate
process that can receive signals and be killed.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL

PRELOADED_MODULES = [
    "mltgan.cli",
    "mltgan.workflows.pretrain_encoder",
    "mltgan.workflows.sample",
    "mltgan.workflows.score",
    "mltgan.workflows.train",
    "mltgan.workflows.vl_train",
    "torch._dynamo",  # Every optimizer imports it.
    "torch.distributed.run",
    "torchvision",
]
TIMEOUT_SECONDS = 300
POLL_SECONDS = 0.0005


class ForkedPython:
    """A running process, which leads its own process group."""

    def __init__(self, process, output_path):
        self.process = process
        self.pid = process.pid
        self.output_path = output_path

    def read_output(self):
        """Return what the process has written to standard output and standard error."""
        return self.output_path.read_text("utf-8")

    def wait_until(self, condition):
        """Poll `condition`, and fail if the process exits first."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert self.process.is_alive(), self.read_output()
            assert time.monotonic() < deadline, self.read_output()
            time.sleep(POLL_SECONDS)

    def wait_for_exit(self):
        """Return the exit code."""
        self.process.join(TIMEOUT_SECONDS)
        assert self.process.exitcode is not None, self.read_output()
        return self.process.exitcode


@contextmanager
def start_python(*args, environment=None):
    """Start the equivalent of `python ARGS`, with `environment` added. It is killed if it outlives the context."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    full_environment = os.environ | (environment or {})
    with tempfile.NamedTemporaryFile() as output_file:
        process = context.Process(target=_run_main, args=(list(map(str, args)), full_environment, output_file.name))
        process.start()
        try:
            yield ForkedPython(process, Path(output_file.name))
        finally:
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, SIGKILL)
                process.kill()
            process.join()


def run_python(*args, environment=None):
    """Run `python ARGS` to its end, assert that it succeeded, and return its output."""
    with start_python(*args, environment=environment) as child:
        assert child.wait_for_exit() == 0, child.read_output()
        return child.read_output()


def _run_main(args, environment, output_path):
    gc.freeze()  # A collection would copy every page of the preloaded modules.
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    output_descriptor = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(output_descriptor, sys.stdout.fileno())
    os.dup2(output_descriptor, sys.stderr.fileno())
    if args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = args
        runpy.run_path(args[0], run_name="__main__")
