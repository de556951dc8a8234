"""The other commands, each timed from process start to exit."""

import pickle
import shutil
from collections.abc import Callable

import torch
import torchvision

from helpers.benchmark_runner import BenchmarkRunner
from helpers.measurement import ResourceUsage

CUB_VOCAB_SIZE = 5450  # COCO's is about five times that.
# The real archives have pinned checksums, so the benchmark's archive replaces them.
FETCH_SETUP_CODE = """
import mltgan.cli, mltgan.workflows.fetch_data as fetch
fetch.ARCHIVES["cub"] = [fetch.Archive("birds.zip", "", None)]
"""


def measure_help(runner: BenchmarkRunner) -> ResourceUsage:
    if runner.uses_python_api:
        return runner.run_python("-c", "import mltgan")
    return runner.run_python("-m", "mltgan", "--help")


def measure_config(runner: BenchmarkRunner) -> ResourceUsage:
    if runner.uses_python_api:
        return runner.run_python("-c", f"import mltgan; mltgan.describe_config({runner.preset!r})")
    return runner.run_python("-m", "mltgan", "config", "--preset", runner.preset)


def measure_cache(runner: BenchmarkRunner) -> ResourceUsage:
    runner.ensure_run("pretrain")
    return runner.run_python("-m", "mltgan", "cache")


def measure_data_check(runner: BenchmarkRunner) -> ResourceUsage:
    shutil.rmtree(runner.directory / "cold", ignore_errors=True)
    return runner.run_workflow("check_data", dataset=runner.dataset, cache_name="cold")


def measure_data_fetch(runner: BenchmarkRunner) -> ResourceUsage:
    """Fetch from a local archive, because a download would measure the network."""
    shutil.rmtree(runner.directory / "datasets/cub", ignore_errors=True)
    shutil.make_archive(str(runner.directory / "birds"), "zip", runner.dataset)
    call = "fetch.fetch_data('cub', archives='.')" if runner.uses_python_api else "mltgan.cli.main()"
    return runner.run_python("-c", FETCH_SETUP_CODE + call, "data", "fetch", "cub", "--archives", ".")


def measure_prompt(runner: BenchmarkRunner) -> ResourceUsage:
    run_directory = runner.ensure_run("train")
    if runner.uses_python_api:
        code = f"import mltgan; mltgan.load({str(run_directory)!r}, {runner.device!r}).generate('a bird')"
        return runner.run_python("-c", code)
    output_directory = runner.directory / "prompted"
    shutil.rmtree(output_directory, ignore_errors=True)
    return runner.run_workflow("sample", "a bird", run_dir=run_directory, out=output_directory, device=runner.device)


def measure_report(runner: BenchmarkRunner) -> ResourceUsage:
    return runner.run_workflow("report", runner.ensure_run("train"), device=runner.device)


def measure_import(runner: BenchmarkRunner) -> ResourceUsage:
    """Import encoders of the released sizes, with random weights."""
    words = {token_id: f"word{token_id}" for token_id in range(CUB_VOCAB_SIZE * runner.size_multiplier)}
    (runner.directory / "words.pickle").write_bytes(pickle.dumps([[], [], words, {}], protocol=2))
    text_state = torch.nn.LSTM(300, 128, bidirectional=True).state_dict(prefix="rnn.")
    text_state["encoder.weight"] = torch.randn(len(words), 300)
    torch.save(text_state, runner.directory / "text.pth")
    image_state = torchvision.models.inception_v3(aux_logits=False, init_weights=False).state_dict()
    image_state["emb_features.weight"] = torch.randn(256, 768, 1, 1)
    image_state["emb_cnn_code.weight"] = torch.randn(256, 2048)
    image_state["emb_cnn_code.bias"] = torch.randn(256)
    torch.save(image_state, runner.directory / "image.pth")
    output_path = runner.directory / "imported.safetensors"
    output_path.unlink(missing_ok=True)
    return runner.run_workflow(
        "import_dmgan", text_encoder="text.pth", image_encoder="image.pth", vocabulary="words.pickle", out=output_path
    )


def measure_demo(runner: BenchmarkRunner) -> ResourceUsage:
    for name in ("demo-run", "cold"):
        shutil.rmtree(runner.directory / name, ignore_errors=True)
    return runner.run_workflow("demo", run_dir="demo-run", device=runner.device, cache_name="cold")


LATENCY_JOBS: dict[str, Callable[[BenchmarkRunner], ResourceUsage]] = {
    "help": measure_help,
    "config": measure_config,
    "cache": measure_cache,
    "check": measure_data_check,
    "fetch": measure_data_fetch,
    "prompt": measure_prompt,
    "report": measure_report,
    "import": measure_import,
    "demo": measure_demo,
}
