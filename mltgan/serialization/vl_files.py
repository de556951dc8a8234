"""Saves and loads ALBEF and MCB model files. A file holds all its weights, so loading one downloads nothing."""

from pathlib import Path
from typing import Any

from mltgan.common.errors import UserError
from mltgan.data.split_history import UNKNOWN_HISTORY, SplitHistory
from mltgan.runtime.meta_device import use_meta_device
from mltgan.serialization.safetensors_io import load_weights, read_metadata, save_safetensors, translate_load_errors
from mltgan.vl.base import AlbefModelConfig, McbModelConfig, VisionLanguageModel
from mltgan.vl.factory import build_model


def save_vl_model(
    path: Path, model: VisionLanguageModel, training: dict[str, Any], history: SplitHistory = UNKNOWN_HISTORY
) -> None:
    """Write `model` and its config. `training` is stored as JSON metadata."""
    metadata = {"model_config": model.config.model_dump(), "training": training}
    save_safetensors(path, model.state_dict(), metadata, history)


def read_model_config(path: Path) -> AlbefModelConfig | McbModelConfig:
    """Return the config in a model file. Raises `UserError` if the file is corrupt or belongs to a GAN."""
    metadata = read_metadata(path)
    if "model_config" not in metadata:
        raise UserError(f"{path} belongs to a GAN. Pass a run or model file from `mltgan vl train`.")
    with translate_load_errors(path):
        config_class = McbModelConfig if metadata["model_config"]["model"] == "mcb" else AlbefModelConfig
        return config_class.model_validate(metadata["model_config"])


def load_vl_model(path: Path) -> VisionLanguageModel:
    """Return the model in a file, on the CPU, in float32 and in eval mode."""
    model_config = read_model_config(path)
    with translate_load_errors(path):
        # The metadata is untrusted, so no memory is allocated for the dimensions that it declares.
        with use_meta_device():
            model = build_model(model_config)
        load_weights(model, path)
    return model.eval()
