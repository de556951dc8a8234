"""Resolves a preset, a stored config and overrides into the one frozen config of a command."""

from collections.abc import Collection
from pathlib import Path
from typing import get_args

from pydantic_core import to_jsonable_python

from mltgan.config.fields import Phase, get_immutable_phases
from mltgan.config.keys import FlatConfig, build_config, get_config_class, get_fields, to_flat_config
from mltgan.config.overrides import LENGTH_UNITS, Overrides, apply_overrides, parse_overrides, validate_model_keys
from mltgan.config.presets import PRESETS, ROOT_PRESET, load_preset, read_preset_file
from mltgan.config.schema import DataConfig, RunConfig
from mltgan.runtime.compilation import CUDA_COMPILE_MIN_IMAGES, CUDA_COMPILE_MIN_MINUTES, benefits_from_compilation
from mltgan.runtime.device import DeviceContext


def resolve_config(
    stored: RunConfig | None,
    preset: str | None,
    inherited: FlatConfig,
    overrides: FlatConfig,
    is_coco: bool,
    applied_preset_values: FlatConfig | None = None,
) -> RunConfig:
    """Return a command's config. Later sources win: `stored` or `preset`, then `inherited`, then `overrides`.

    Args:
        stored: The run's config.yaml, or None for a new run.
        preset: The preset that the command names. Another one than the run's replaces `stored`, except for the seed
            and the device. The run's own changes nothing, except for the values that were edited in a preset file.
        inherited: Values that come with a reused encoder or base model.
        overrides: The values of `--set` and of the flags. `vl.model` and `vl.task` select a vision-language run.
        is_coco: Whether the preset's `for-coco` values apply.
        applied_preset_values: What `load_preset_file_values` returned when the run last read its preset file.
    """
    model = overrides.get("vl.model")
    task = overrides.get("vl.task")
    config_class = get_config_class(model, task)
    validate_model_keys(overrides)

    if stored and isinstance(stored, config_class) and (preset is None or _is_same_preset(preset, stored.preset)):
        values = to_flat_config(stored)
        if preset and preset.lower() not in PRESETS:
            values |= _find_preset_edits(preset, applied_preset_values, overrides, is_coco)
    else:
        preset = preset or (stored.preset if stored else _get_default_preset(overrides.get("dataset"), task))
        values = load_preset(preset, model=model, task=task, is_coco=is_coco)
        if stored:
            values |= {"seed": stored.seed, "device": stored.device}
    return apply_overrides(values | inherited, overrides)


def load_preset_file_values(preset: str, overrides: FlatConfig, is_coco: bool) -> FlatConfig:
    """Return the values of `preset`, as JSON types, for the model and task in `overrides`."""
    values = load_preset(preset, model=overrides.get("vl.model"), task=overrides.get("vl.task"), is_coco=is_coco)
    del values["preset"]
    return to_jsonable_python(values)


def _is_same_preset(preset: str, stored_preset: str) -> bool:
    if preset.lower() in PRESETS:
        return preset.lower() == stored_preset
    return stored_preset not in PRESETS and Path(preset).resolve() == Path(stored_preset).resolve()


def _find_preset_edits(
    preset: str, applied_values: FlatConfig | None, overrides: FlatConfig, is_coco: bool
) -> FlatConfig:
    """Return the values of a preset file that differ from `applied_values`, or else from the preset that it extends."""
    values = load_preset_file_values(preset, overrides, is_coco)
    if applied_values is None:
        parent = str(read_preset_file(preset).get("extends", ROOT_PRESET))
        applied_values = load_preset_file_values(parent, overrides, is_coco)
    edited_keys = {key for key in values | applied_values if values.get(key) != applied_values.get(key)}
    for phase in get_args(Phase):
        length_keys = {f"{phase}.{unit}" for unit in LENGTH_UNITS}
        if edited_keys & length_keys:  # The three units are one value.
            edited_keys |= length_keys
    fields = get_fields()
    return {key: values[key] if key in values else fields[key].default for key in edited_keys - {"seed", "device"}}


def describe_dataset_values(config: RunConfig, overrides: FlatConfig, is_coco: bool) -> str | None:
    """Return a message that says whether the preset's COCO values apply, or None if the preset has none."""
    default_values = load_preset_file_values(config.preset, overrides, is_coco=False)
    coco_values = load_preset_file_values(config.preset, overrides, is_coco=True)
    values = to_flat_config(config)
    keys = [key for key in values if default_values.get(key) != coco_values.get(key)]
    if not keys:
        return None
    settings = ", ".join(f"{key}={values[key]}" for key in keys if values[key] is not None)
    if is_coco:
        return f"The dataset is COCO, so the preset's COCO values apply: {settings}."
    return f"The dataset is not COCO, so the preset's general values apply: {settings}."


def resolve_data_config(preset: str, overrides: Overrides, task: str | None) -> DataConfig:
    """Return the `data` section that a new run of the GAN, or of `task`, would have."""
    values = parse_overrides(overrides, None)
    if task:
        values = {"vl.model": "albef"} | values | {"vl.task": task}
    return resolve_config(None, preset, {}, values, is_coco=False).data


def resolve_auto_config(
    config: RunConfig, phase: Phase, overrides: FlatConfig, device_context: DeviceContext, new_step_count: float | None
) -> RunConfig:
    """Fix the precision and the compilation. Both change the arithmetic, so resuming must find them stored.

    Args:
        device_context: The selected device and precision.
        new_step_count: The length of a new phase, infinite if only minutes limit it. None for a resumed phase.
    """
    values = to_flat_config(config) | {f"{phase}.precision": device_context.precision}
    has_compile_override = any(key.startswith(f"{phase}.compile") for key in overrides)
    if new_step_count is not None and not has_compile_override:
        values |= _get_device_compile_values(values, phase, device_context)
    if new_step_count is not None and f"{phase}.compile_from_step" not in overrides:
        phase_config = build_config(values).get_phase_config(phase)
        has_enough_steps = new_step_count > phase_config.compile_from_step
        has_enough_minutes = not phase_config.minutes or phase_config.minutes >= phase_config.compile_from_minutes
        if (has_enough_steps and has_enough_minutes) or overrides.get(f"{phase}.compile"):
            values[f"{phase}.compile_from_step"] = 0
    return build_config(values)


def _get_device_compile_values(values: FlatConfig, phase: Phase, device_context: DeviceContext) -> FlatConfig:
    """Return the device's changes to the `compile` keys of `values`, which suit a CPU with bfloat16."""
    if not benefits_from_compilation(device_context):
        return {f"{phase}.compile": False}
    if device_context.device.type != "cuda" or phase != "train":
        return {}
    min_values = {
        "train.compile_from_step": CUDA_COMPILE_MIN_IMAGES // values["train.batch_size"],
        "train.compile_from_minutes": CUDA_COMPILE_MIN_MINUTES,
    }
    return {key: max(values[key], min_value) for key, min_value in min_values.items()}


def find_immutable_changes(
    stored: RunConfig, requested: RunConfig, phase: Phase, started_phases: Collection[Phase]
) -> list[str]:
    """Describe each key that differs in `requested`, although the saved state of `started_phases` depends on it."""
    stored_values = to_flat_config(stored)
    requested_values = to_flat_config(requested)
    changes = []
    for key, field in get_fields(type(stored)).items():
        immutable_phases = set(get_immutable_phases(field))
        if key == "seed" and phase == "train":
            immutable_phases.discard("pretrain")  # Several GAN seeds may share one encoder.
        is_changed = key in requested_values and key in stored_values and requested_values[key] != stored_values[key]
        if is_changed and not immutable_phases.isdisjoint(started_phases):
            changes.append(f"{key} is {stored_values[key]} in the run, not {requested_values[key]}")
    return changes


def _get_default_preset(dataset_name: str | None, task: str | None) -> str:
    if dataset_name != "demo":
        return ROOT_PRESET
    return "small" if task else "demo"
