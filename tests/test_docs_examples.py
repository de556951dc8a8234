"""Runs the examples of the manual, and checks their output.

Each page's examples run in their own directory, on synthetic data, with `tiny` networks for one step. bash parses the
shell examples and passes each command to this process, which avoids starting Python for each.
"""

import argparse
import functools
import json
import math
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from docs_support import (
    MANUAL_PAGES,
    ROOT,
    get_page_id,
    read_code_blocks,
    read_table_rows,
)
from helpers.synthetic_vl_data import generate_vl_dataset
from PIL import Image
from plugin_support import restored_registry  # noqa: F401
from support import (
    load_captions,
    read_json_lines,
    run_cli,
    write_file,
    write_image_encoder,
    write_pickle,
    write_solid_image,
)

import mltgan
from mltgan.backbones.state_dicts import rename_keys
from mltgan.common.logging import package_logger
from mltgan.config import presets
from mltgan.config.overrides import merge_overrides
from mltgan.data import synthetic_birds
from mltgan.gan.base_generator import GeneratorOutput
from mltgan.gan.generator import Generator
from mltgan.metrics import preprocessors, protocols
from mltgan.serialization import convert_dmgan
from mltgan.training.run_directory import RunDirectory
from mltgan.workflows.fetch_data import ARCHIVES

FORWARDED_PROGRAMS = ("mltgan", "torchrun", "srun", "python", "make", "hf")
BASH_PRELUDE = r"""
set -e
exec 3>&1 1>&2
forward_command() { printf '%s\t' "$@" >&3; echo >&3; read -r; }
scontrol() { echo localhost; }
mkdir -p .venv/bin; touch .venv/bin/activate
""" + "".join(f'{name}() {{ forward_command {name} "$@"; }}\n' for name in FORWARDED_PROGRAMS)
SAMPLE_COUNT = 4
EXTRA_TOOL_ARGS = {
    "tools/plot_quality.py": ["--points", "1", "--count", "2"],
    "tools/plot_snapshots.py": ["--count", "2"],
}
# Of each built-in study, only this variant runs.
VARIANT_BY_STUDY = {
    "paper-ablation": "MDM-GAN",
    "text-encoder": "BiLSTM",
    "encoder-ablation": "albef",
    "mcb-ablation": "mfb",
    "albef-ablation": "no-contrastive",
}
TIMING_TOOL_PREFIXES = ("tools/benchmark",)  # These only parse their options.

read_original_preset_file = presets.read_preset_file


@pytest.fixture(scope="module")
def low_resolution_networks(tmp_path_factory):
    """Run the real feature networks on small inputs, with a cache of their own, and build each of them once."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MLTGAN_CACHE", str(tmp_path_factory.mktemp("docs-cache")))
        monkeypatch.setattr(protocols, "INCEPTION_IMAGE_SIZE", 75)
        monkeypatch.setattr(preprocessors, "DINOV2_IMAGE_SIZE", 56)
        monkeypatch.setattr("mltgan.metrics.nearest_neighbors.IMAGE_SIZE", 32)
        for name in ("_build_imagenet_features", "_build_imagenet_classifier"):
            monkeypatch.setattr(protocols, name, functools.cache(getattr(protocols, name)))
        yield


@pytest.fixture
def short_jobs(monkeypatch, low_resolution_networks):
    """Overlay every built-in preset with `tiny`, and end every phase after one step."""
    tiny_values = read_original_preset_file("tiny")
    tiny_values |= {"data.validation_share": 0.2, "data.test_share": 0.2, "train.validate_every": 1}
    tiny_values |= {"train.batch_size": 2, "train.bn_calibration_batches": 1}

    def read_tiny_preset_file(preset):
        values = read_original_preset_file(preset)
        return merge_overrides(values, tiny_values) if preset in presets.PRESETS else values

    def load_import_preset(preset, overrides, **options):
        """Imported networks need the real `paper` preset, whose backbone is Inception."""
        with mock.patch.object(presets, "read_preset_file", read_original_preset_file):
            return presets.load_gan_preset(preset, overrides | {"encoder.image_size": 75}, **options)

    def count_remaining_steps(phase_config, state, epoch_size):
        return 1 - state.step

    monkeypatch.setattr(presets, "read_preset_file", read_tiny_preset_file)
    monkeypatch.setattr(convert_dmgan, "load_gan_preset", load_import_preset)
    monkeypatch.setattr("mltgan.training.trainer.count_remaining_steps", count_remaining_steps)
    monkeypatch.setattr("mltgan.runs.session.count_remaining_steps", count_remaining_steps)
    monkeypatch.setattr("mltgan.training.trainer.can_compile", lambda device: False)  # tests/gan compiles a real step.
    default_counts = {"test": SAMPLE_COUNT, "validation": SAMPLE_COUNT}
    monkeypatch.setattr("mltgan.runs.sample_captions.DEFAULT_SAMPLE_COUNTS", default_counts)
    # Short batches are padded to these sizes.
    monkeypatch.setattr("mltgan.gan.sampler.MAX_MICRO_BATCH_SIZE", SAMPLE_COUNT)
    monkeypatch.setattr("mltgan.metrics.feature_extraction.CPU_BATCH_SIZE", SAMPLE_COUNT)
    monkeypatch.setattr("mltgan.web.report.PREVIEW_COUNT", SAMPLE_COUNT)
    monkeypatch.setattr("mltgan.gan.validation.PREVIEW_COUNT", SAMPLE_COUNT)
    monkeypatch.setattr(synthetic_birds, "SPLIT_SIZES", {"train": 20, "test": 4})
    monkeypatch.setattr("uvicorn.Server.run", lambda self, sockets: None)


@pytest.fixture
def restored_logger(monkeypatch):
    """Undo the logging example of docs/python.md."""
    level = package_logger.level
    monkeypatch.setattr(package_logger, "handlers", list(package_logger.handlers))
    monkeypatch.setattr(package_logger, "propagate", package_logger.propagate)
    yield
    package_logger.setLevel(level)


@pytest.fixture
def user_datasets(bird_dataset):
    """Write datasets/cub and datasets/coco as if downloaded, photos/ with sidecar captions, and unlabeled/."""
    for name, archives in ARCHIVES.items():
        shutil.copytree(bird_dataset, f"datasets/{name}")
        for archive in archives:
            write_file(f"datasets/{name}/.{archive.name}.unpacked", "")
    for row in read_json_lines(bird_dataset / "train/metadata.jsonl"):
        image_bytes = (bird_dataset / "train" / row["file_name"]).read_bytes()
        image_path = write_file(Path("photos", row["file_name"]), image_bytes)
        write_file(image_path.with_suffix(".txt"), "\n".join(row["text"]))
        write_file(Path("unlabeled", image_path.name), image_bytes)
    write_solid_image("photos/robin.jpg")
    write_file("photos/robin.txt", "a red bird")


def write_dmgan_checkpoints():
    """Write narrow random networks with the file names and state-dict keys of DM-GAN's release."""
    words = ["<end>", "a", "bird", "red", "wings", "with"]
    write_pickle("captions.pickle", [[], [], dict(enumerate(words)), {}])
    lstm = torch.nn.LSTM(6, 4, bidirectional=True)
    text_state_dict = {f"rnn.{key}": tensor for key, tensor in lstm.state_dict().items()}
    torch.save({"encoder.weight": torch.randn(len(words), 6)} | text_state_dict, "text_encoder200.pth")
    write_image_encoder("image_encoder200.pth", "text_encoder200.pth")

    layers = ["ca_net.fc", "h_net1.fc.0", "h_net1.fc.1", "img_net1.img.0"]
    for block in range(1, 5):
        layers += [f"h_net1.upsample{block}.1", f"h_net1.upsample{block}.2"]
    refinement_layers = ["A", "B", "M_r.0", "M_w.0", "key.0", "value.0", "response_gate.0", "upsample.1", "upsample.2"]
    refinement_layers += [f"residual.0.block.{index}" for index in (0, 1, 3, 4)]
    for stage in (2, 3):
        layers += [f"h_net{stage}.{layer}" for layer in refinement_layers]
        layers.append(f"img_net{stage}.img.0")
    released_keys = {}
    for layer in layers:
        for name in ("weight", "bias", "running_mean", "running_var"):
            released_keys[f"{layer}.{name}"] = f"{layer}.{name}"
    released_key_by_key = rename_keys(released_keys, convert_dmgan.GENERATOR_KEY_RENAMES)
    generator_config = presets.load_gan_preset("tiny", {"generator": {"initial_widths": [4] * 4, "width": 4}}).generator
    state_dict = Generator(generator_config, text_dim=8).state_dict()
    released_state_dict = {}
    for key, released_key in released_key_by_key.items():
        if key in state_dict:
            released_state_dict[released_key] = state_dict[key]
    torch.save(released_state_dict, "bird_DMGAN.pth")


def forward_stub_generator(generator, condition, text, noise, all_stages=True):
    """Depends on the caption and the noise, and exports quickly. tests/workflows/test_export.py exports a real one."""
    images = torch.tanh(condition[:, :3, None, None] + noise[:, None, :8, None] * noise[:, None, None, :8])
    return GeneratorOutput([images], [], [], None)


def write_prerequisites(code):
    """Create the files that the examples in `code` use without creating them."""
    if "pretrain-encoder" not in code and re.search("output/cub|birds.safetensors|external-samples", code):
        run = mltgan.train(run_dir=mltgan.pretrain_encoder(dataset="cub"))
        shutil.copy(run / "model.safetensors", "birds.safetensors")
        write_file("prompts.txt", "a red bird\n")
    if "external-samples" in code:
        shutil.copytree(mltgan.sample(), "external-samples", ignore=shutil.ignore_patterns("samples.json"))
        mltgan.score(metrics="fid", save_real_stats="bird_val.npz")
        for name in ("first", "second"):
            shutil.copytree("output/cub", f"output/{name}")
    if "--dataset questions" in code:
        generate_vl_dataset(Path("questions"), "vqa", {"train": 12, "test": 4})
    if "import-dmgan" in code:
        write_dmgan_checkpoints()


def run_tool(script, *args):
    original_parse_args = argparse.ArgumentParser.parse_args

    def parse_args(parser, argv=None):
        parsed_args = original_parse_args(parser, argv)
        if script.startswith(TIMING_TOOL_PREFIXES):
            sys.exit(0)
        return parsed_args

    argv = [script, *args, *EXTRA_TOOL_ARGS.get(script, [])]
    with mock.patch("sys.argv", argv), mock.patch("argparse.ArgumentParser.parse_args", parse_args):
        try:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        except SystemExit as exit_request:
            if exit_request.code:
                raise
    if script == "tools/convert_to_fp16.py":
        source_path, target_path = map(Path, args)
        assert target_path.stat().st_size < source_path.stat().st_size
        assert mltgan.load(target_path).size == mltgan.load(source_path).size


def run_study(name, *args):
    """Run the first seed only, without the slower metrics."""
    args = ["--seed", 0, *shlex.split(re.sub(r"--seed \d+", "", shlex.join(args)))]
    if name in VARIANT_BY_STUDY:
        args += ["--variant", VARIANT_BY_STUDY[name]]
    if name not in ("mcb-ablation", "albef-ablation"):
        args += ["--count", SAMPLE_COUNT, "--metrics", "fid"]
    run_cli("study", name, *args)
    assert re.search(r"& (\\textbf\{)?\d+\.\d", Path("output", Path(name).stem, "table.tex").read_text("utf-8"))


def run_mltgan(*args):
    """Run one command, and check the output that the manual describes."""
    extra_args = []
    if args[0] == "serve":
        extra_args += ["--port", 0]
    if "--count" in args:
        extra_args += ["--count", SAMPLE_COUNT]
    stdout = run_cli(*args, *extra_args).stdout

    if "--out" in args:
        assert Path(args[args.index("--out") + 1]).exists()
    if args[0] == "sample":
        assert_samples_are_complete(Path(stdout.strip()), args)
    elif args[0] == "score" or args[:2] == ("vl", "evaluate"):
        assert re.search(r"\d\.\d", stdout)
        assert not re.search(r"\b(nan|inf)", stdout, re.IGNORECASE)


def assert_samples_are_complete(directory, args):
    rows = read_json_lines(directory / "metadata.jsonl")
    assert [row["file_name"] for row in rows] == sorted(path.name for path in directory.glob("*.png"))
    if "--count" in args:
        assert len(rows) == SAMPLE_COUNT
    prompt = args[1] if len(args) > 1 and not args[1].startswith("--") else rows[0].get("text")
    assert (prompt is None) == ("output/unlabeled" in args)
    assert Image.open(directory / rows[0]["file_name"]).info.get("caption") == prompt
    for option, file_names, _ in read_table_rows("docs/sampling.md", "Visualizations"):
        if option.strip("`") in shlex.join(args):
            assert (directory / "views" / file_names.split("`")[1]).is_file()


def assert_runs_are_trained():
    """Every run under the working directory has logged finite losses, and has a model or encoder file."""
    for config_path in Path().rglob("config.yaml"):
        run = RunDirectory(config_path.parent)
        assert run.model_path.is_file() or run.encoder_path.is_file()
        log_entries = read_json_lines(run.log_path)
        assert log_entries
        for entry in log_entries:
            assert entry["skipped"] == 0
            assert all(math.isfinite(value) for value in entry.values() if isinstance(value, float))


def run_command(program, *args):
    if program in ("torchrun", "srun"):  # tests/runtime/test_distributed.py starts real processes.
        run_mltgan(*args[args.index("mltgan") + 1 :])
    elif (program, *args[:1]) == ("mltgan", "study"):
        run_study(*args[1:])
    elif (program, *args[:1]) == ("mltgan", "doctor"):  # tests/diagnostics runs it whole.
        run_cli(*args, "--help")
    elif program == "mltgan":
        run_mltgan(*args)
    elif program == "python":
        run_tool(*args)
    elif program == "make":  # `make test` would call itself.
        subprocess.run(["make", "--dry-run", *args], cwd=ROOT, check=True)
    else:
        subprocess.run([Path(sys.executable).with_name(program), *args], check=True)


def run_shell_example(code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["bash", "-c", BASH_PRELUDE + code], env={"PATH": os.defpath}, text=True, **pipes) as shell:
        for line in shell.stdout:
            run_command(*line.split("\t")[:-1])
            print(file=shell.stdin, flush=True)
    assert shell.returncode == 0, code


def run_python_example(code, namespace):
    if plugin_name := re.match(r"# (\w+\.py)\n", code):
        assert len(code.splitlines()) < 60
        write_file(plugin_name[1], code)
        return
    exec(code, namespace)
    for file_name in re.findall(r'\.save\("(.+?)"\)', code):
        assert np.ptp(Image.open(file_name)) > 0
    if "onnxruntime" in code:
        expected_image = mltgan.load(precision="float32").generate(["A red bird"], seed=0)[0]
        assert np.abs(namespace["pixels"][0] - np.asarray(expected_image, int)).max() <= 1


def load_preset_example(code):
    """Write a study or preset file, which its first line names. A preset is resolved against the real built-in ones."""
    path = write_file(code.splitlines()[0].removeprefix("# "), code)
    if "\nvariants:" in code:
        return
    with mock.patch.object(presets, "read_preset_file", read_original_preset_file):
        presets.load_gan_preset(str(path), is_coco=True)


def load_table_example(code):
    write_file("table/metadata.csv", code)
    file_names = [line.partition(",")[0] for line in code.splitlines()[1:]]
    for file_name in file_names:
        write_solid_image(Path("table", file_name))
    assert sorted(load_captions("table")) == sorted(file_names)


@pytest.mark.usefixtures("short_jobs", "user_datasets", "restored_logger")
@pytest.mark.parametrize("page", list(filter(read_code_blocks, MANUAL_PAGES)), ids=get_page_id)
def test_examples_run(page, monkeypatch):
    code_blocks = read_code_blocks(page)
    page_code = "".join(code for _, code in code_blocks)
    write_prerequisites(page_code)
    if "mltgan export" in page_code:
        monkeypatch.setattr(Generator, "forward", forward_stub_generator)
    namespace = {}
    for language, code in code_blocks:
        if language == "sh":
            run_shell_example(code)
        elif language == "python":
            run_python_example(code, namespace)
        elif language == "yaml":
            load_preset_example(code)
        elif language == "csv":
            load_table_example(code)
        else:
            assert language == "text"
    assert_runs_are_trained()


@pytest.mark.usefixtures("short_jobs")
def test_notebook_runs(monkeypatch):
    original_score = mltgan.score
    monkeypatch.setattr(mltgan, "score", lambda **options: original_score(**options | {"count": SAMPLE_COUNT}))
    cells = json.loads((ROOT / "docs/quickstart.ipynb").read_text("utf-8"))["cells"]
    namespace = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    assert len(namespace["images"]) == 2
    assert math.isfinite(namespace["scores"]["fid"])
    assert_runs_are_trained()

    hosted_recipe = "".join(cells[-1]["source"])
    run_cli(*shlex.split(re.search(r"bin/mltgan (.+)", hosted_recipe)[1]))
    assert Path(re.search(r'Image\("(.+)"\)', hosted_recipe)[1]).is_file()
