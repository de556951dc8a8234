"""`mltgan train`. The training step itself is in gan/training_task.py."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from mltgan.common.errors import UserError
from mltgan.common.files import PathLike
from mltgan.config.gan_schema import GanConfig
from mltgan.config.keys import flatten
from mltgan.encoder.encoder import Encoder
from mltgan.gan.training_task import GanTrainingTask
from mltgan.inference.text_to_image import Model
from mltgan.runs.base_model import (
    BaseModelSource,
    copy_base_model,
    get_encoder_values,
    load_gan_base,
    read_data_defaults,
    select_inherited_data_values,
)
from mltgan.runs.encoder_check import check_encoder
from mltgan.runs.fine_tuning import apply_fine_tuning_defaults, load_base_weights
from mltgan.runs.pretraining import build_new_word_request, run_pretraining
from mltgan.runs.request import TrainingOptions, TrainingRequest, parse_request
from mltgan.runs.session import logs_finished_phase, open_session
from mltgan.runs.unconditional import (
    UNCONDITIONAL_VALUES,
    build_unconditional_encoder,
    is_unconditional_run,
    validate_conditioning,
)
from mltgan.runtime import distributed
from mltgan.runtime.seeding import fork_seeded_rng
from mltgan.serialization.gan_files import StoredDiscriminator, load_encoder, save_gan_file
from mltgan.serialization.safetensors_io import read_metadata
from mltgan.training.run_directory import RunDirectory
from mltgan.training.task import TrainingState

logger = logging.getLogger(__name__)


@distributed.distributed_context()
def train(
    *, encoder: PathLike | None = None, from_model: PathLike | None = None, **options: Unpack[TrainingOptions]
) -> Path:
    """Train or resume the GAN against a frozen encoder, and return the run directory.

    A dataset without captions needs no encoder, and gives an unconditional model.

    Args:
        encoder: Another run, or an encoder or model file, whose encoder to reuse.
        from_model: A run, model file, hub id or `bundled` to fine-tune.
        options: The command's flags, as `TrainingOptions` lists them.
    """
    if encoder and from_model:
        raise UserError("Pass --encoder or --from, not both: a model includes its encoder.")
    request = parse_request("train", options)
    run = request.run
    if from_model and request.stored_config is None and "dataset" not in request.overrides:
        raise UserError("Pass --dataset with the images to fine-tune on.")
    base = load_gan_base(run, from_model)
    is_new = not run.has_started("train")
    if base:
        request = apply_fine_tuning_defaults(request, base)
    is_unconditional = not encoder and is_unconditional_run(request, base)
    # A pretrained text model's subwords cover new words, so its encoder is reused as it is.
    trains_new_words = base is not None and is_new and not is_unconditional and not base.weights.encoder.text_checkpoint
    if trains_new_words:
        with logs_finished_phase.set(False):
            run_pretraining(build_new_word_request(request), base)
        request = replace(request, stored_config=run.load_config(), preset=None)

    source, ancestor = _select_encoder_source(run, encoder, base, is_unconditional)
    if source is None and not is_unconditional:
        raise UserError(
            f"{run} has no encoder yet. Pass --encoder RUN, or run:\n  {_format_pretraining_command(options)}"
        )
    if encoder and source:
        request = _inherit_from_encoder_run(request, RunDirectory(encoder))
        is_unconditional = source.weights.vocabulary.is_empty

    inherited = ancestor.get_inherited_values(is_new_run=request.stored_config is None) if ancestor else {}
    if is_unconditional:
        inherited = inherited | UNCONDITIONAL_VALUES
    ancestor_paths = [ancestor.path] if ancestor else []
    with open_session(request, inherited, ancestor_paths, logs_notes=not trains_new_words) as session:
        config = session.config
        assert isinstance(config, GanConfig)
        for model_source in filter(None, (source, base)):
            model_source.validate_config(config)
        frozen_encoder = source.weights if source else build_unconditional_encoder(config, base)
        validate_conditioning(session, frozen_encoder)
        resolution = config.generator.resolution
        train_batches = session.build_caption_batches("train", frozen_encoder.vocabulary, resolution)
        validation_batches = session.build_caption_batches("validation", frozen_encoder.vocabulary, resolution)
        if is_new and config.train.check_encoder:
            distributed.run_on_main_process(lambda: check_encoder(session, frozen_encoder, base is not None))
        with fork_seeded_rng(config.seed):
            task = GanTrainingTask(frozen_encoder, config, session.device_context, train_batches, validation_batches)
        if base and is_new:  # Otherwise `session.fit` restores a checkpoint, or refuses to continue.
            load_base_weights(task, base)

        def export_model(path: Path, state: TrainingState) -> None:
            training_metadata = session.build_training_metadata(state) | _build_gan_metadata(config, task, base)
            generator = task.get_calibrated_ema_generator()
            discriminator = None
            if config.train.export_discriminator:
                discriminator = StoredDiscriminator(config.discriminator, task.discriminator.state_dict())
            save_gan_file(path, frozen_encoder, generator, training_metadata, session.history, discriminator)

        def copy_inputs() -> None:
            copy_base_model(run, base)
            if not run.encoder_path.exists():
                untrained_metadata = session.build_training_metadata(TrainingState())
                training_metadata = read_metadata(source.path)["training"] if source else untrained_metadata
                save_gan_file(run.encoder_path, frozen_encoder, None, training_metadata, session.history)

        session.fit(task, train_batches, export_model, write_inputs=copy_inputs)
        distributed.run_on_main_process(lambda: _warn_about_untrained_generator(run, config))
    return run.path


def _warn_about_untrained_generator(run: RunDirectory, config: GanConfig) -> None:
    step_count = config.train.discriminator_only_steps
    if step_count and read_metadata(run.model_path)["training"]["step"] <= step_count:
        logger.warning(
            f"The generator is unchanged, because its training starts after train.discriminator_only_steps="
            f"{step_count}. To continue, repeat the command with more --minutes or --steps."
        )


def _select_encoder_source(
    run: RunDirectory, encoder: PathLike | None, base: BaseModelSource[Model] | None, is_unconditional: bool
) -> tuple[BaseModelSource[Encoder] | None, BaseModelSource[Any] | None]:
    """Return the run's frozen encoder, and the ancestor whose config values and splits the run inherits.

    The encoder is None if no file has it, as in an unconditional run that has not written its own yet.
    """
    if encoder:
        encoder_run = RunDirectory(encoder)
        source = _load_frozen_encoder(run, encoder_run.encoder_path if encoder_run.path.is_dir() else encoder_run.path)
        return source, source
    if run.encoder_path.exists():
        return _load_frozen_encoder(run, run.encoder_path), None
    if base and not is_unconditional:
        return _load_frozen_encoder(run, base.path), base
    return None, base


def _inherit_from_encoder_run(request: TrainingRequest, encoder_run: RunDirectory) -> TrainingRequest:
    """Give a new run the dataset, `data` values and preset of the run whose encoder it reuses, as defaults."""
    if request.stored_config or not encoder_run.exists():
        return request
    config = encoder_run.load_config()
    data_values = config.data.model_dump()
    # Under another preset, only the values that describe the dataset carry over.
    defaults = select_inherited_data_values(data_values) if request.preset else flatten({"data": data_values})
    defaults["dataset"] = config.dataset
    return replace(request, preset=request.preset or config.preset, overrides=defaults | request.overrides)


def _load_frozen_encoder(run: RunDirectory, path: Path) -> BaseModelSource[Encoder]:
    """Load the encoder at `path`, which must equal any that `run` has already trained or used."""
    encoder = load_encoder(path)
    checksum = encoder.compute_checksum()

    def has_same_encoder(other_path: Path) -> bool:
        return other_path.exists() and load_encoder(other_path).compute_checksum() == checksum

    if path != run.encoder_path and run.has_started("pretrain") and not has_same_encoder(run.encoder_path):
        raise UserError(f"{run} already has another encoder. Remove --encoder, or pass a new --run-dir.")
    if run.model_path.exists() and not has_same_encoder(run.model_path):
        raise UserError(f"{path} is not the encoder that {run.model_path} was trained with. Restore that one.")
    return BaseModelSource(path, checksum, encoder, get_encoder_values(encoder), read_data_defaults(path))


def _build_gan_metadata(
    config: GanConfig, task: GanTrainingTask, base: BaseModelSource[Model] | None
) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "zoom": config.data.zoom,
        "image_conditioning_fraction": config.train.image_conditioning_fraction,
        "backbones": _list_pretrained_backbones(config, task, base),
    }
    if task.encoder.text_checkpoint is not None:
        metadata["text_model"] = task.encoder.text_checkpoint.repository
    if base:
        metadata["origin_sha256"] = base.checksum
    return metadata


def _list_pretrained_backbones(
    config: GanConfig, task: GanTrainingTask, base: BaseModelSource[Model] | None
) -> list[str]:
    """Name the pretrained networks that took part in training. A metric on their features is not independent."""
    backbones = set(task.discriminator.pretrained_backbones)
    if base:
        backbones.update(base.weights.training["backbones"])
    if config.encoder.backbone_weights == "pretrained":
        backbones.add(config.encoder.backbone)
    return sorted(backbones)


def _format_pretraining_command(options: TrainingOptions) -> str:
    args = ["mltgan", "pretrain-encoder"]
    for name in ("dataset", "preset", "run_dir"):
        if options.get(name):
            args += [f"--{name.replace('_', '-')}", str(options.get(name))]
    return shlex.join(args)
