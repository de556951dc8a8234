"""The base model of fine-tuning (`--from`), for the GAN and for ALBEF."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mltgan.common.errors import UserError
from mltgan.common.files import PathLike, hash_file, write_bytes
from mltgan.config.keys import FlatConfig, flatten, to_flat_config
from mltgan.config.schema import RunConfig
from mltgan.encoder.encoder import Encoder
from mltgan.inference.text_to_image import Model, load
from mltgan.serialization.model_paths import resolve_model_path, resolve_vl_model_path
from mltgan.serialization.safetensors_io import load_state_dict, read_metadata
from mltgan.serialization.vl_files import read_model_config
from mltgan.training.run_directory import RunDirectory
from mltgan.vl.albef.convert_weights import InitialWeights, count_layers, read_released_checkpoint
from mltgan.vl.base import AlbefModelConfig

ALBEF_ARCHITECTURE_KEYS = {
    "vision_model",
    "text_model",
    "random_init_hidden_size",
    "vision_layers",
    "text_layers",
    "fusion_layers",
    "projection_size",
}
DATASET_SPECIFIC_VALUES = {"flip": False, "keep_uncaptioned": True, "skip_broken": True}
# Fine-tuning may add the blocks that the first key of a group enables, which changes the group's other keys too.
GROWTH_KEYS = (("generator.layout_blocks",), ("generator.detail_width", "generator.resolution"))


@dataclass(frozen=True)
class BaseModelSource[Weights]:
    """A trained model that a run is initialized from.

    Attributes:
        checksum: The SHA-256 of the file at `path`. For --encoder, it is `Encoder.compute_checksum()`, which is equal
            in an encoder file and in the model files that contain that encoder.
        required_values: The config values that its architecture fixes.
        default_values: Config values that the run inherits unless the command overrides them.
    """

    path: Path
    checksum: str
    weights: Weights
    required_values: FlatConfig
    default_values: FlatConfig = field(default_factory=dict)

    def get_inherited_values(self, is_new_run: bool) -> FlatConfig:
        """Return the config values that a run takes from this model. A stored run keeps its own defaults."""
        return self.default_values | self.required_values if is_new_run else self.required_values

    def validate_config(self, config: RunConfig) -> None:
        """Raise `UserError` if `config` describes another architecture."""
        actual_values = to_flat_config(config)
        mismatches = [
            f"{key} is {value}" for key, value in self.required_values.items() if actual_values.get(key) != value
        ]
        if mismatches:
            raise UserError(f"In {self.path}, {' and '.join(mismatches)}. Keep that value, or train without this file.")

    def validate_checksum(self, run: RunDirectory, recorded_checksum: str | None, flag: str = "--from") -> None:
        """Raise `UserError` unless this is the file that `run` recorded when it started."""
        if recorded_checksum != self.checksum:
            raise UserError(
                f"{run} did not start from {self.path} in its current state. Remove {flag}, or pass a new --run-dir."
            )


def get_encoder_values(encoder: Encoder) -> FlatConfig:
    """Return the config values that `encoder` was built with."""
    return flatten({"variant": encoder.variant, "encoder": encoder.config.model_dump()})


def read_data_defaults(path: Path) -> FlatConfig:
    """Return the `data` values that a run inherits from the model or encoder file that it builds on."""
    return select_inherited_data_values(read_metadata(path)["training"]["data"])


def select_inherited_data_values(data_values: Mapping[str, Any]) -> FlatConfig:
    """Return the values that describe the dataset rather than a preset: its splits, and `DATASET_SPECIFIC_VALUES`."""
    inherited = {key: data_values[key] for key in ("test_share", "validation_share") if key in data_values}
    inherited |= {key: value for key, value in DATASET_SPECIFIC_VALUES.items() if (key, value) in data_values.items()}
    return flatten({"data": inherited})


def load_gan_base(run: RunDirectory, name: PathLike | None = None) -> BaseModelSource[Model] | None:
    """Load the model `name`, which a started `run` must have started from, or else the run's copy of its base model."""
    if name is None and not run.base_model_path.exists():
        return None
    path = run.base_model_path if name is None else resolve_model_path(name)
    model = load(path, "cpu")
    generator_values = flatten({"generator": model.generator.config.model_dump(mode="json")})
    optional_keys = [key for keys in GROWTH_KEYS if not generator_values[keys[0]] for key in keys]
    default_values = {key: generator_values.pop(key) for key in optional_keys}
    required_values = get_encoder_values(model.encoder) | generator_values
    source = BaseModelSource(path, model.checksum, model, required_values, default_values)
    if name is not None and run.exists():
        source.validate_checksum(run, hash_file(run.base_model_path) if run.base_model_path.exists() else None)
    return source


def copy_base_model(run: RunDirectory, base: BaseModelSource[Model] | None) -> None:
    """Copy the file of `base`, if any, into `run`, where `load_gan_base` finds it when the run resumes."""
    if base and not run.base_model_path.exists():
        write_bytes(run.base_model_path, base.path.read_bytes())


def load_albef_base(name: PathLike) -> BaseModelSource[InitialWeights]:
    """Load an ALBEF run, one of its model files, or a released ALBEF checkpoint."""
    path = resolve_vl_model_path(name)
    if path.suffix != ".safetensors":
        weights = read_released_checkpoint(path)
        return BaseModelSource(path, hash_file(path), weights, flatten({"albef": count_layers(weights)}))
    model_config = read_model_config(path)
    if not isinstance(model_config, AlbefModelConfig):
        raise UserError(f"{name} is an MCB model. Pass an ALBEF model to --from.")
    weights = InitialWeights(path, load_state_dict(path), model_config)
    required_values = flatten({"albef": model_config.albef.model_dump(include=ALBEF_ARCHITECTURE_KEYS)})
    return BaseModelSource(path, hash_file(path), weights, required_values, read_data_defaults(path))
