"""The config values that follow `generator.resolution`."""

from typing import get_args

from mltgan.config.gan_schema import Resolution, compute_resolution
from mltgan.config.keys import FlatConfig

RESOLUTION_KEY = "generator.resolution"
WIDTHS_KEY = "generator.initial_widths"
DETAIL_KEY = "generator.detail_width"
# Above this resolution, the batch size and the multiscale discriminator's width are halved at each doubling.
MAX_PRESET_RESOLUTION = 256
MIN_SCALED_BATCH_SIZE = 8
MAX_LOGIT_MAP_INPUT_SIZE = 128  # Without extra downsampling layers, this backbone input gives a logit map of 8 x 8.


def derive_resolution_values(base: FlatConfig, overrides: FlatConfig) -> FlatConfig:
    """Return the values of `base` that change with the resolution or the widths in `overrides`.

    An invalid value derives nothing, so that `build_config` reports it.
    """
    resolution = overrides.get(RESOLUTION_KEY)
    base_resolution = _compute_output_resolution(base | overrides)
    if WIDTHS_KEY in overrides or (DETAIL_KEY in overrides and resolution is None):
        return {RESOLUTION_KEY: base_resolution}
    if not isinstance(resolution, int) or resolution not in get_args(Resolution) or base_resolution is None:
        return {}
    # Blocks are added or removed at the 4 x 4 end, so the channel counts relative to the output stay the same.
    doubling_count = _count_doublings(base_resolution, resolution)
    widths = base[WIDTHS_KEY]
    if doubling_count == -len(widths):  # The first stage needs one block, so the detail block is removed instead.
        return {WIDTHS_KEY: widths[-1:], DETAIL_KEY: None}
    widths = widths[:1] * doubling_count + widths if doubling_count > 0 else widths[-doubling_count:]
    return {WIDTHS_KEY: widths} | scale_training_values(base | overrides, resolution)


def scale_training_values(values: FlatConfig, resolution: int) -> FlatConfig:
    """Return the batch size and the discriminator's values for `resolution`, if it is above that of `values`."""
    base_resolution = _compute_output_resolution(values)
    if base_resolution is None or resolution <= base_resolution:
        return {}
    divisor = max(1, resolution // max(base_resolution, MAX_PRESET_RESOLUTION))
    rules = {"train.batch_size": lambda size: max(size // divisor, min(size, MIN_SCALED_BATCH_SIZE))}
    if values["discriminator.type"] == "multiscale":
        # Its channels double at each block, so this keeps the size of its widest layer.
        rules["discriminator.width"] = lambda width: max(1, width // divisor)
    elif values["discriminator.type"] == "projected":
        # Detail that the backbones' input lacks gets no gradient.
        layer_count = _count_doublings(MAX_LOGIT_MAP_INPUT_SIZE, resolution)
        rules["discriminator.backbone_image_size"] = lambda size: max(size, resolution)
        rules["discriminator.extra_downsampling_layers"] = lambda count: max(count, layer_count)
    return {key: rule(values[key]) for key, rule in rules.items() if isinstance(values[key], int)}


def _compute_output_resolution(values: FlatConfig) -> int | None:
    return compute_resolution(values.get(WIDTHS_KEY), values.get(DETAIL_KEY))


def _count_doublings(start: int, end: int) -> int:
    """Return log2(end / start) for two powers of two."""
    return end.bit_length() - start.bit_length()
