"""`mltgan export`: writes a model as an ONNX file."""

import logging
from pathlib import Path

from mltgan.common.files import PathLike, validate_output_path, write_bytes
from mltgan.inference.onnx_export import export_to_onnx
from mltgan.inference.text_to_image import load
from mltgan.runs.discovery import find_model

logger = logging.getLogger(__name__)


def export(*, out: PathLike, run_dir: PathLike | None = None, model: PathLike | None = None) -> Path:
    """Write the model of `run_dir` or `model` to `out`, a new path that ends in .onnx, and return that path."""
    output_path = validate_output_path(out, ".onnx")
    loaded_model = load(find_model(run_dir, model), "cpu", "float32")
    logger.info("Tracing the model, which takes 15 seconds or more.")
    write_bytes(output_path, export_to_onnx(loaded_model))
    logger.info(f"Wrote {output_path}.")
    return output_path
