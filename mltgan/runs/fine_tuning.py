"""The config and the initial weights of a GAN run of `train --from`."""

from dataclasses import replace
from typing import Any

from mltgan.common.errors import UserError
from mltgan.config.fields import get_immutable_phases
from mltgan.config.gan_schema import DiscriminatorConfig
from mltgan.config.keys import FlatConfig, flatten
from mltgan.config.presets import load_preset
from mltgan.config.resolution import DETAIL_KEY, RESOLUTION_KEY, scale_training_values
from mltgan.gan.recalibration import build_rescaled_generator
from mltgan.gan.training_task import GanTrainingTask
from mltgan.inference.text_to_image import Model
from mltgan.runs.base_model import BaseModelSource
from mltgan.runs.request import TrainingRequest
from mltgan.serialization.gan_files import read_discriminator_config
from mltgan.serialization.safetensors_io import load_state_dict

MAX_SMALL_PRESET_RESOLUTION = 128
DEFAULT_DETAIL_WIDTH = 8
# A preset's values are for a new generator. A trained one loses quality to large, noisy updates.
FINE_TUNING_VALUES = {
    "train.generator_lr_multiplier": 1.2,
    "train.discriminator_only_steps": 4,
    "train.warmup_steps": 8,
    "train.ema_rampup": 0.12,
}
# A trained generator's images are already plausible, and the Frechet losses move them toward a new dataset fastest.
FAST_FINE_TUNING_VALUES = {"train.frechet_weight": 200, "train.patch_frechet_weight": 5}


def apply_fine_tuning_defaults(request: TrainingRequest, base: BaseModelSource[Model]) -> TrainingRequest:
    """Give a new run the values that suit `base`: its growth, and without a named preset, its training recipe."""
    if request.stored_config:
        return request
    # Encoding real images would give a trained generator's latents another meaning.
    defaults = {"train.reconstruction_weight": 0} | _get_growth_values(request.overrides, base)
    if request.preset:
        return replace(request, overrides=defaults | request.overrides)
    resolution = defaults.get(RESOLUTION_KEY, base.weights.size)
    preset = "small" if resolution <= MAX_SMALL_PRESET_RESOLUTION else "fast"
    # The preset's discriminator would downsample larger images, and so ignore their detail.
    defaults |= FINE_TUNING_VALUES | scale_training_values(load_preset(preset), resolution)
    if preset == "fast" and resolution == base.weights.size:
        defaults |= FAST_FINE_TUNING_VALUES
    if resolution == base.weights.size and (discriminator_config := read_discriminator_config(base.path)):
        defaults |= flatten({"discriminator": _get_architecture_values(discriminator_config)})
    return replace(request, preset=preset, overrides=defaults | request.overrides)


def load_base_weights(task: GanTrainingTask, base: BaseModelSource[Model]) -> None:
    """Initialize the generator, its EMA, and the discriminator if `base` has one of the same architecture.

    Collective: every rank must call it.
    """
    base_generator = build_rescaled_generator(
        base.weights.generator, task.encoder, task.train_batches, task.config, task.device_context
    )
    for generator in (task.generator, task.ema_generator):
        # The blocks that the run adds keep their initial weights. `base.validate_config` has checked all others.
        generator.load_state_dict(base_generator.state_dict(), strict=False)
    stored_config = read_discriminator_config(base.path)
    if stored_config and _has_same_architecture(stored_config, task.config.discriminator):
        task.discriminator.load_state_dict(load_state_dict(base.path, "discriminator."))


def _get_growth_values(overrides: FlatConfig, base: BaseModelSource[Model]) -> FlatConfig:
    """Return the values that add a detail block, if `overrides` doubles the resolution of `base` or names its width."""
    size = base.weights.size
    can_grow = DETAIL_KEY not in base.required_values
    resolution = overrides.get(RESOLUTION_KEY, 2 * size if can_grow and overrides.get(DETAIL_KEY) else size)
    if resolution == size:
        return {}
    if not can_grow or resolution != 2 * size:
        choices = f"{size} or {2 * size}" if can_grow else str(size)
        raise UserError(f"In {base.path}, {RESOLUTION_KEY} is {size}. Fine-tune it at {choices} pixels.")
    return {RESOLUTION_KEY: resolution, DETAIL_KEY: DEFAULT_DETAIL_WIDTH}


def _has_same_architecture(first: DiscriminatorConfig, second: DiscriminatorConfig) -> bool:
    """`word_weight` adds heads if it is positive, and its value changes no shape."""
    first_values, second_values = (
        _get_architecture_values(config) | {"word_weight": config.word_weight > 0} for config in (first, second)
    )
    return first_values == second_values


def _get_architecture_values(config: DiscriminatorConfig) -> dict[str, Any]:
    """Return the values that the discriminator's weights depend on."""
    fields = DiscriminatorConfig.model_fields
    return config.model_dump(exclude={key for key, field in fields.items() if not get_immutable_phases(field)})
