"""`mltgan sample`, `mltgan serve` and `mltgan export`."""

import gc
import sys
from typing import Any

import click

import mltgan
from mltgan.cli.common import dataset_option, device_option, echo, model_option, run_option


@click.command("sample")
@click.argument("captions", metavar="[PROMPT]...", nargs=-1)
@click.option("--prompts", metavar="FILE", help="A file with one prompt per line.")
@run_option
@model_option
@click.option("--checksum", metavar="HEX", help="Refuse a model whose SHA-256 does not start with these digits.")
@dataset_option
@click.option("--split", metavar="SPLIT", default="test", show_default=True, help="Captions from test or validation.")
@click.option(
    "--count",
    type=int,
    metavar="N",
    help="Total images.  [default: one per prompt; 30,000 for the test split, 2,000 for validation]",
)
@click.option("--index", type=int, metavar="I", help="The index of the first image. The default --count is then 1.")
@click.option("--seed", type=int, metavar="S", default=0, show_default=True, help="Random seed of the latent noise.")
@click.option("--batch-size", type=int, metavar="B", help="Images per write. It does not affect their pixels.")
@click.option("--out", metavar="DIR", help="The output directory.  [default: in the run directory]")
@device_option
@click.option("--precision", metavar="P", default="auto", show_default=True, help="auto, float32, bfloat16 or float16.")
@click.option("--truncation", type=float, metavar="T", default=1, help="0 to 1. Lower is more typical, less diverse.")
@click.option("--reference", metavar="IMAGE", help="An image to fuse with each caption, if the model supports it.")
@click.option("--best-of", type=int, metavar="N", default=1, help="Re-rank N candidates per image, and keep the best.")
@click.option(
    "--judge",
    metavar="RUN",
    help="An ALBEF run that ranks the candidates of --best-of.  [default: the model's encoder]",
)
@click.option("--blend", metavar="PROMPT", help="Interpolate each image toward this prompt.")
@click.option("--blend-weight", type=float, metavar="W", default=0.5, show_default=True, help="0 to 1, for --blend.")
@click.option("--sheet", is_flag=True, help="Also write a captioned grid of the first 64 images.")
@click.option("--stages", is_flag=True, help="Also write the three generator stages of the first 16.")
@click.option("--attention", is_flag=True, help="Also write the word attention maps and gates of the first 16.")
@click.option("--interpolate", metavar="captions|seeds", help="Also write an animated interpolation between them.")
def sample_images(**options: Any) -> None:
    """Generate images from prompts or from the test captions.

    Prints the output directory. If there is no run, prompts use the bundled bird model.
    An unconditional model takes no prompt, only --count.
    """
    imports_torch = "torch" not in sys.modules
    sample = mltgan.sample
    # Collecting torch's objects takes half a second, mostly at exit. Those of a plugin or a caller must be finalized.
    if imports_torch:
        gc.freeze()
    echo(sample(**options))


@click.command("serve")
@click.option("--run-dir", metavar="DIR", help="A run, which may still be training.")
@model_option
@click.option("--port", type=int, metavar="N", default=7860, show_default=True, help="0 selects any free port.")
@device_option
def serve_playground(**options: Any) -> None:
    """Serve a web playground for a model.

    Without --run-dir or --model, it serves the bundled bird model.
    """
    mltgan.serve(**options)


@click.command("export")
@click.option("--run-dir", metavar="DIR", help="The run directory.  [default: the newest]")
@model_option
@click.option("--out", metavar="FILE.onnx", required=True, help="The output file.")
def export_model(**options: Any) -> None:
    """Export a model to ONNX.

    The graph maps token ids and noise to images.
    """
    mltgan.export(**options)
