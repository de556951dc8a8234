"""What every training command does: resolve the config, validate the data, lock the run, resume and fit."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from mltgan.common.errors import UserError
from mltgan.common.files import remove_temporary_files, write_json
from mltgan.common.formatting import format_count
from mltgan.common.locks import lock_directory
from mltgan.common.versions import get_versions
from mltgan.config.fields import Phase
from mltgan.config.gan_schema import GanConfig
from mltgan.config.keys import FlatConfig, to_flat_config
from mltgan.config.plugins import get_plugin_checksums
from mltgan.config.presets import PRESETS
from mltgan.config.schema import RunConfig
from mltgan.config.vl_schema import VisionLanguageConfig
from mltgan.data.caption_batches import CaptionBatchSource
from mltgan.data.dataset import MIN_TRAIN_IMAGES, Dataset
from mltgan.data.loader import BatchSource
from mltgan.data.records import Example, Split
from mltgan.data.split_history import SplitHistory
from mltgan.data.vocabulary import EMPTY_CAPTION, Vocabulary
from mltgan.runs.held_out import MAX_VALIDATION_IMAGES, log_seen_images
from mltgan.runs.request import TrainingRequest
from mltgan.runs.resolve_config import (
    describe_dataset_values,
    find_immutable_changes,
    load_preset_file_values,
    resolve_auto_config,
    resolve_config,
)
from mltgan.runs.run_info import RunInfo
from mltgan.runs.training_data import read_training_dataset, split_training_dataset, validate_unchanged_data
from mltgan.runtime import distributed
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.memory import disable_malloc_trim, translate_oom_error
from mltgan.runtime.precision import has_native_bfloat16
from mltgan.serialization.safetensors_io import read_metadata
from mltgan.training.task import TrainingState, TrainingTask
from mltgan.training.trainer import Trainer, count_remaining_steps

logger = logging.getLogger(__name__)

# A study and fine-tuning's encoder phase turn it off: --steps does not apply to them, and they repeat by design.
logs_finished_phase = ContextVar("logs_finished_phase", default=True)

type ModelExporter = Callable[[Path, TrainingState], None]


@dataclass(frozen=True)
class TrainingSession:
    """One training command, with its resolved config and validated dataset. `open_session` creates it.

    Attributes:
        train_examples: The examples of the training split in the `vl` phase, and otherwise empty.
        history: What the phase's files store: the images of the dataset, of the run so far and of its ancestors.
        run_info: The run.json that starting the phase writes.
    """

    request: TrainingRequest
    config: RunConfig
    dataset: Dataset
    train_examples: list[Example]
    history: SplitHistory
    run_info: RunInfo
    device_context: DeviceContext
    locks: ExitStack

    def build_training_metadata(self, state: TrainingState) -> dict[str, Any]:
        """Return the `training` metadata that the files of every phase have."""
        data_values = self.config.data.model_dump(exclude={"workers"})
        return {
            "step": state.step,
            "seed": self.config.seed,
            "data": data_values,
            "plugins": get_plugin_checksums(to_flat_config(self.config)),
            "convert_to_srgb": self.config.data.convert_to_srgb,
        }

    def build_caption_batches(self, split: Split, vocabulary: Vocabulary, image_size: int) -> CaptionBatchSource:
        """Return batches of `split`, without the captions that have no token in a reused `vocabulary`.

        An uncaptioned image has `EMPTY_CAPTION`, as does every image if `vocabulary` is empty. Pretraining omits it.
        """
        config = self.config
        assert isinstance(config, GanConfig)
        split_records = self.dataset.get_split(split)
        if self.request.phase == "pretrain":
            split_records = [record for record in split_records if record.captions]
        if split == "validation":
            split_records = split_records[:: 1 + len(split_records) // MAX_VALIDATION_IMAGES]
        records = []
        for record in split_records:
            if vocabulary.is_empty or not record.captions:
                records.append(replace(record, captions=(EMPTY_CAPTION,)))
            elif captions := tuple(filter(vocabulary.has_known_token, record.captions)):
                records.append(replace(record, captions=captions))
        if split == "train":
            _report_excluded_images(len(records), len(split_records))
        phase_config = config.get_phase_config(self.request.phase)
        return CaptionBatchSource(
            records,
            vocabulary,
            image_size=image_size,
            max_tokens=vocabulary.get_sequence_length(phase_config.max_tokens),
            batch_size=phase_config.batch_size,
            seed=config.seed,
            flip=config.data.flip,
            zoom=config.data.zoom,
            cached_crops=config.pretrain.cached_crops if self.request.phase == "pretrain" else 0,
            local_slice=distributed.get_local_slice(phase_config.batch_size),
        )

    def fit(
        self,
        task: TrainingTask,
        batch_source: BatchSource,
        export_model: ModelExporter,
        write_inputs: Callable[[], None] = lambda: None,
    ) -> None:
        """Resume `task` from the run's newest checkpoint, if any, and train it. Every rank must call this.

        Args:
            export_model: Writes the phase's model file to a path.
            write_inputs: Copies the files that resuming needs into the run directory, before the first step.
        """
        run, phase = self.request.run, self.request.phase
        output_path = run.get_output_path(phase)
        state, checkpoint_path = run.get_checkpoint_store(phase).restore(task)
        if count_remaining_steps(self.config.get_phase_config(phase), state, len(batch_source.records)) <= 0:
            distributed.run_on_main_process(lambda: self._repair_finished_run(export_model, state))
            if logs_finished_phase.get():
                logger.info(
                    f"{run} has finished this phase, at step {state.step:,}. To continue, raise --steps or --epochs."
                )
            return
        if phase == "pretrain" and run.has_started("train"):
            raise UserError(
                f"The GAN in {run} depends on its encoder as it is. To train another, pass a new --run-dir."
            )
        if checkpoint_path is None and output_path.exists():
            raise UserError(
                f"{output_path} has no checkpoint to resume from, and would be overwritten. Pass a new --run-dir."
            )
        distributed.run_on_main_process(self._initialize_run_directory)
        distributed.run_on_main_process(write_inputs)
        action = f"Resuming from {checkpoint_path}" if checkpoint_path else f"Starting {run}"
        logger.info(f"{action}: {self._format_summary(len(batch_source.records))}.")
        Trainer(
            task,
            batch_source,
            run,
            self.config,
            phase,
            self.device_context,
            state,
            output_path,
            export_model,
            self.request.start_time,
            self.request.callbacks,
        ).fit()
        logger.info(f"Wrote {output_path} at step {state.step:,}.")

    def _initialize_run_directory(self) -> None:
        """Called after all validation, so that a refused command leaves no partial run."""
        run = self.request.run
        if self.request.stored_config is None:
            self.locks.enter_context(lock_directory(run.path))
        remove_temporary_files(run.path)
        run.save_config(self.config)
        self.run_info.save(run)
        write_json(run.fingerprints_path, self.dataset.get_record_checksums())

    def _repair_finished_run(self, export_model: ModelExporter, state: TrainingState) -> None:
        run, stored_config = self.request.run, self.request.stored_config
        output_path = run.get_output_path(self.request.phase)
        if not output_path.exists() or read_metadata(output_path)["training"]["step"] < state.step:
            export_model(output_path, state)  # The process ended between its last checkpoint and this file.
        if stored_config and stored_config.dataset != self.config.dataset:
            run.save_config(stored_config.model_copy(update={"dataset": self.config.dataset}))

    def _format_summary(self, epoch_size: int) -> str:
        config = self.config
        if isinstance(config, VisionLanguageConfig):
            workload = f"{config.vl.model} for {config.vl.task}, {format_count(epoch_size, 'example')}"
        else:
            assert isinstance(config, GanConfig)
            network = "encoder" if self.request.phase == "pretrain" else "GAN"
            workload = f"the {network} of {config.variant}, {format_count(epoch_size, 'image')}"
        summary = f"preset {config.preset}, {workload}, on {self.device_context}"
        if distributed.get_world_size() > 1:
            summary += f", in {distributed.get_world_size()} processes"
        return summary


@contextmanager
def open_session(
    request: TrainingRequest,
    inherited: FlatConfig | None = None,
    ancestor_paths: Sequence[Path | None] = (),
    *,
    logs_notes: bool = True,
) -> Iterator[TrainingSession]:
    """Validate `request` and its dataset, and hold the run's lock. Every rank must call this.

    Args:
        inherited: The config values that come with a reused encoder or base model.
        ancestor_paths: The files of that encoder or base model, whose images keep their splits. None stands for a
            base model that mltgan did not write.
        logs_notes: False if an earlier session of the same command has logged the dataset's notes.
    """
    phase = request.phase
    with ExitStack() as locks:
        if request.stored_config:
            distributed.run_on_main_process(lambda: locks.enter_context(lock_directory(request.run.path)))
        overrides = request.overrides | {"dataset": request.dataset_name}
        stored_info = RunInfo.load(request.run)

        def resolve(is_coco: bool) -> RunConfig:
            return resolve_config(
                request.stored_config, request.preset, inherited or {}, overrides, is_coco, stored_info.preset_values
            )

        # The config says how the dataset is read, and the dataset's content selects the config's COCO values.
        raw_dataset = read_training_dataset(resolve(is_coco=False), phase)
        is_coco = raw_dataset.is_coco
        config = resolve(is_coco)
        _validate_immutable_keys(request, config)
        _report_removed_limit(request, config)
        _validate_batch_size(config.get_phase_config(phase).batch_size)
        device_context = _select_device(config, phase)
        is_new_preset = request.stored_config is None or request.stored_config.preset != config.preset
        # A run that builds on another model reports only the unusual case.
        reports_values = is_new_preset and (is_coco or not ancestor_paths)
        if reports_values and (message := describe_dataset_values(config, overrides, is_coco)):
            logger.info(message)

        dataset, history = distributed.run_main_process_first(
            lambda: split_training_dataset(request, config, raw_dataset, ancestor_paths)
        )
        dataset.raise_on_errors(config.data, logs_notes=logs_notes)
        if logs_notes:
            log_seen_images(dataset, "validation")
        validate_unchanged_data(request, dataset)
        train_examples = dataset.get_examples("train") if phase == "vl" else []
        epoch_size = len(train_examples if phase == "vl" else dataset.get_split("train"))
        new_step_count = _count_new_steps(request, config, epoch_size)
        config = resolve_auto_config(config, phase, overrides, device_context, new_step_count)
        run_info = _update_run_info(stored_info, request, is_coco)
        disable_malloc_trim()
        with translate_oom_error("Use a smaller preset or smaller networks, or free some memory."):
            yield TrainingSession(request, config, dataset, train_examples, history, run_info, device_context, locks)


def _update_run_info(info: RunInfo, request: TrainingRequest, is_coco: bool) -> RunInfo:
    if get_versions() not in info.versions:
        info = replace(info, versions=[*info.versions, get_versions()])
    if request.preset is None:
        return info
    if request.preset.lower() in PRESETS:
        return replace(info, preset_values=None)
    return replace(info, preset_values=load_preset_file_values(request.preset, request.overrides, is_coco))


def _select_device(config: RunConfig, phase: Phase) -> DeviceContext:
    device_context = DeviceContext.select(config.device, config.get_phase_config(phase).precision)
    if device_context.precision == "bfloat16" and not has_native_bfloat16(device_context.device):
        logger.warning(f"This device has no native bfloat16, so it is slow. Pass --set {phase}.precision=float32.")
    return device_context


def _count_new_steps(request: TrainingRequest, config: RunConfig, epoch_size: int) -> float | None:
    """Return the length of a new phase in steps, or None if the phase has a checkpoint."""
    if request.run.get_checkpoint_store(request.phase).list_paths():
        return None
    return count_remaining_steps(config.get_phase_config(request.phase), TrainingState(), epoch_size)


def _validate_immutable_keys(request: TrainingRequest, config: RunConfig) -> None:
    if request.stored_config is None:
        return
    started_phases = [phase for phase in get_args(Phase) if request.run.has_started(phase)]
    changes = find_immutable_changes(request.stored_config, config, request.phase, started_phases)
    if changes:
        hint = "Keep the run's values, or start a new run with --run-dir."
        encoder_changes = find_immutable_changes(request.stored_config, config, request.phase, ["pretrain"])
        if request.phase == "train" and not encoder_changes:
            hint += f" To reuse the encoder there, add --encoder {request.run}."
        raise UserError(
            "\n  ".join([f"The config does not match the saved state of {request.run}:", *changes]) + f"\n{hint}"
        )


def _report_removed_limit(request: TrainingRequest, config: RunConfig) -> None:
    if request.stored_config is None or not request.run.has_started(request.phase):
        return
    stored = request.stored_config.get_phase_config(request.phase)
    requested = config.get_phase_config(request.phase)
    if (stored.steps or stored.epochs) and not (requested.steps or requested.epochs):
        flag = f"--steps {stored.steps}" if stored.steps else f"--epochs {stored.epochs}"
        logger.info(f"--minutes replaces the run's stored length. To keep both limits, also pass {flag}.")


def _validate_batch_size(batch_size: int) -> None:
    """BatchNorm needs two examples on each rank."""
    world_size = distributed.get_world_size()
    if batch_size % world_size or batch_size < 2 * world_size:
        nearest_batch_size = max(2, round(batch_size / world_size)) * world_size
        raise UserError(
            f"batch_size={batch_size} does not divide into {world_size} equal per-rank batches of at least 2. "
            f"Pass --batch-size {nearest_batch_size}, or a larger multiple of {world_size}."
        )


def _report_excluded_images(usable_count: int, total_count: int) -> None:
    if total_count < MIN_TRAIN_IMAGES:
        raise UserError(f"The encoder needs {MIN_TRAIN_IMAGES} captioned training images, got {total_count}.")
    if usable_count == total_count:
        return
    message = f"The captions of {total_count - usable_count:,} of {total_count:,} images have no in-vocabulary token"
    if usable_count < max(2, total_count / 2):
        raise UserError(f"{message}. Pretrain an encoder on this dataset.")
    logger.warning(f"{message}, so those images are excluded.")
