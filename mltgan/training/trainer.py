"""The training loop of every model.

A step depends only on the seed, its index and the previous state. The clock and signals decide only when to save and
when to stop, so a resumed run equals an uninterrupted one.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from torch import nn

from mltgan.common.errors import TrainingInterrupted
from mltgan.config.fields import Phase
from mltgan.config.gan_schema import TrainConfig
from mltgan.config.schema import PhaseConfig, RunConfig
from mltgan.data.loader import BatchSource
from mltgan.runtime import distributed
from mltgan.runtime.compilation import can_compile
from mltgan.runtime.device import DeviceContext, enable_cudnn_benchmark
from mltgan.runtime.memory import translate_oom_error
from mltgan.runtime.seeding import fork_seeded_rng, set_seed
from mltgan.training.batch_stream import BatchStream
from mltgan.training.callbacks import Callback, TrainingEvent
from mltgan.training.logger import TrainingLogger
from mltgan.training.loss_tracker import LossTracker
from mltgan.training.optimizer_step import OptimizerStepper
from mltgan.training.progress_bar import TrainingProgressBar
from mltgan.training.run_directory import RunDirectory
from mltgan.training.signals import DeferredSignals
from mltgan.training.snapshots import SnapshotStore
from mltgan.training.task import TrainingState, TrainingTask
from mltgan.training.time_budget import WARMUP_STEPS, TimeBudget

logger = logging.getLogger(__name__)

FIRST_SAVE_SECONDS = 30  # A new phase saves this early, so that its model can be tried while it trains.
SLOW_RUN_DAYS = 2
SECONDS_PER_DAY = 24 * 3600


def count_remaining_steps(phase_config: PhaseConfig, state: TrainingState, epoch_size: int) -> float:
    """Return the steps until the phase's `steps` or `epochs`, or infinity if it has only a time limit."""
    if phase_config.epochs:
        remaining_samples = phase_config.epochs * epoch_size - state.samples_seen
        return math.ceil(remaining_samples / phase_config.batch_size)
    if phase_config.steps:
        return phase_config.steps - state.step
    return math.inf


class _StepDecision(NamedTuple):
    """What follows a step. It is the same on every rank."""

    is_final_step: bool
    is_save_due: bool
    signal_number: int  # A signal that any rank received, or 0.


class Trainer:
    """Trains a task until its step limit, its time limit or a signal, with logging, validation and checkpoints.

    Args:
        task: The model, with its optimizers and losses.
        batch_source: This rank's training batches.
        run: The locked directory that receives all output.
        config: The run's resolved config.
        phase: The section of `config` that applies.
        device_context: The device and the mixed precision dtype.
        state: The progress to resume from. It is updated in place.
        output_path: Where the model is exported with each checkpoint.
        export_model: Writes the model to a path, in the format that users load.
        start_time: When the command started, by `time.monotonic`.
        callbacks: Called in order, on rank 0 only.
    """

    def __init__(
        self,
        task: TrainingTask,
        batch_source: BatchSource,
        run: RunDirectory,
        config: RunConfig,
        phase: Phase,
        device_context: DeviceContext,
        state: TrainingState,
        output_path: Path,
        export_model: Callable[[Path, TrainingState], None],
        start_time: float,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.task = task
        self.batch_source = batch_source
        self.run = run
        self.config = config
        self.phase = phase
        self.phase_config = config.get_phase_config(phase)
        self.device_context = device_context
        self.state = state
        self.output_path = output_path
        self.export_model = export_model
        self.callbacks = callbacks if distributed.is_main_process() else ()
        self.stepper = OptimizerStepper(device_context)
        if state.grad_scaler:
            self.stepper.scaler.load_state_dict(state.grad_scaler)
        self.loss_tracker = LossTracker(state, phase, uses_loss_scaling=self.stepper.scaler.is_enabled())
        self.time_budget = TimeBudget(start_time, self.phase_config.minutes, 1 + task.validation_batch_count)
        self.has_checkpoint = state.step > 0
        self.signals = DeferredSignals()
        self.is_compile_pending = self.phase_config.compile
        self.training_logger: TrainingLogger | None = None  # Only rank 0 has one.

    def fit(self) -> None:
        """Train at least one step, and save. This runs collectives, so every rank must call it.

        Raises `TrainingInterrupted` after saving if SIGINT or SIGTERM arrived.
        """
        oom_hint = f"Lower --batch-size from {self.phase_config.batch_size}. {self.task.oom_hint}".rstrip()
        with ExitStack() as stack:
            stack.enter_context(fork_seeded_rng(self.config.seed))
            stack.enter_context(translate_oom_error(oom_hint))
            stack.enter_context(enable_cudnn_benchmark())
            if distributed.is_main_process():
                self.training_logger = TrainingLogger(self.run, self.phase, self.state.step, self.config)
                stack.enter_context(self.training_logger)
            if self.state.step == 0:
                self.task.initialize_from_data()
            batches = BatchStream(self.batch_source, self.state.samples_seen, self.device_context, self.config.data)
            stack.enter_context(closing(batches))
            stack.enter_context(self.signals)
            progress_bar = stack.enter_context(closing(TrainingProgressBar(self.phase, self.state.step)))
            signal_number = self._run_steps(batches, lambda losses: self._report_progress(progress_bar, losses))
            distributed.barrier()  # If a rank exited while rank 0 is saving, torchrun would terminate rank 0.
        signal_number = signal_number or self.signals.signal_number  # One may arrive during the final save.
        if signal_number:
            logger.info(f"Stopped and saved at step {self.state.step:,}. Run the same command to resume.")
            raise TrainingInterrupted(signal_number)

    def _run_steps(self, batches: BatchStream, on_step_end: Callable[[dict[str, float]], None]) -> int:
        """The step loop. Returns the number of the signal that ended it, or 0."""
        while True:
            self._compile_if_due()
            batches.move_to_device_if_due(self._estimate_remaining_steps)
            with self.time_budget.time_step():
                self._train_step(batches.load_next_batch())
            self.state.seconds += self.time_budget.pop_elapsed_seconds()
            decision = self._all_reduce_decision()
            mean_losses = self._log_if_due(decision)
            self._save_snapshot_if_due()
            self._save_if_due(decision)
            on_step_end(mean_losses)
            if decision.is_final_step:
                return decision.signal_number

    def _train_step(self, batch: object) -> None:
        set_seed(self.config.seed, self.state.step, distributed.get_rank())
        self.stepper.results = []
        self.task.train_step(batch, self.state, self.stepper)
        self.state.step += 1
        self.state.samples_seen += self.phase_config.batch_size
        self.loss_tracker.add_step(self.stepper.results)
        if self.time_budget.step_count < WARMUP_STEPS or self.state.step % self.config.log_every == 0:
            self.loss_tracker.flush()  # Synchronizes with the device, so that the measured step time is accurate.
        for callback in self.callbacks:
            losses = {name: loss for result in self.stepper.results for name, loss in result.losses.items()}
            callback.on_step_end(self._build_event(), losses)

    def _build_event(self) -> TrainingEvent:
        modules = {name: item for name, item in self.task.checkpoint_objects.items() if isinstance(item, nn.Module)}
        return TrainingEvent(self.phase, self.state.step, self.state.samples_seen, self.run.path, modules)

    def _all_reduce_decision(self) -> _StepDecision:
        """Each rank has a separate clock and signals, but all must stop and save at the same step."""
        is_local_save_due = self._is_save_due()
        steps = (self.state.step, self.state.step + 1)  # This step's validation and snapshot are still to come.
        spare_seconds = self.time_budget.estimate_spare_seconds(
            self._is_compile_due(),
            save_count=is_local_save_due + sum(map(self._is_snapshot_due, steps)),
            validation_count=sum(map(self._is_validation_due, steps)),
        )
        is_out_of_time, signal_number, is_save_due = distributed.all_reduce_max(
            spare_seconds <= 0, self.signals.signal_number, is_local_save_due
        )
        is_final_step = self._count_remaining_steps() <= 0 or bool(is_out_of_time) or bool(signal_number)
        return _StepDecision(is_final_step, bool(is_save_due), signal_number)

    def _log_if_due(self, decision: _StepDecision) -> dict[str, float]:
        """Log the mean losses and any validation metrics. Returns the losses, or none at a step without an entry."""
        is_validation_due = self._is_validation_due(self.state.step)
        is_log_due = is_validation_due or decision.is_final_step or self.state.step % self.config.log_every == 0
        if not is_log_due:
            return {}
        self.loss_tracker.flush(decision.is_final_step)
        mean_losses = self.loss_tracker.pop_mean_losses()
        if self.training_logger:
            metrics = {}
            if is_validation_due:
                with self.time_budget.time_validation():
                    metrics = self._validate_model()
            self.training_logger.log_scalars(self.state, mean_losses | metrics)
        return mean_losses

    def _is_validation_due(self, step: int) -> bool:
        return step % self.phase_config.validate_every == 0

    def _validate_model(self) -> dict[str, float]:
        """Return the validation metrics, and export the model if it is the best so far. The later wins a tie."""
        metrics = self.task.validate(self.state)
        value = metrics.get(self.task.best_metric_name or "", math.inf)
        if math.isfinite(value) and (self.state.best_metric is None or value <= self.state.best_metric):
            self.state.best_metric = value
            self.export_model(self.run.best_model_path, self.state)
        for callback in self.callbacks:
            callback.on_validation_end(self._build_event(), dict(metrics))
        return metrics

    def _is_snapshot_due(self, step: int) -> bool:
        """Whether `step` completes a multiple of `train.snapshot_epochs`."""
        config = self.phase_config
        if not (isinstance(config, TrainConfig) and config.snapshot_budget_gb):
            return False
        samples_seen = self.state.samples_seen + (step - self.state.step) * config.batch_size
        interval = max(1, round(config.snapshot_epochs * len(self.batch_source.records)))
        return samples_seen // interval > (samples_seen - config.batch_size) // interval

    def _save_snapshot_if_due(self) -> None:
        if not self._is_snapshot_due(self.state.step):
            return
        assert isinstance(self.phase_config, TrainConfig)
        if distributed.is_main_process() and self.time_budget.can_afford_snapshot():
            with self.time_budget.time_snapshot():
                SnapshotStore(self.run.snapshot_directory).save(
                    self.state.step,
                    lambda path: self.export_model(path, self.state),
                    self.phase_config.snapshot_budget_gb,
                )

    def _is_save_due(self) -> bool:
        # When one rank is killed, the others fail in mid-step without saving. Such a job saves after its first step,
        # so that it is never without a checkpoint.
        if distributed.get_world_size() > 1 and self.state.step == 1:
            return True
        interval_seconds = 60 * self.config.checkpoint_minutes
        if not self.has_checkpoint:
            interval_seconds = min(interval_seconds, FIRST_SAVE_SECONDS)
        if self.time_budget.get_seconds_since_save() > interval_seconds:
            return True
        return self.state.step % self.phase_config.checkpoint_every == 0

    def _save_if_due(self, decision: _StepDecision) -> None:
        """Write a preview and a checkpoint, each if it is due."""
        if decision.is_save_due:
            self.loss_tracker.flush(decision.is_final_step)
        # A run that may be diverging must not replace its last valid checkpoint.
        should_save = decision.is_final_step or (decision.is_save_due and not self.loss_tracker.consecutive_failures)
        if not should_save:
            self._log_preview_if_due(is_final_step=False)
            return
        self.has_checkpoint = True
        with self.time_budget.time_save():
            self._log_preview_if_due(decision.is_final_step)
            if distributed.is_main_process():
                self.state.grad_scaler = self.stepper.scaler.state_dict()
                self.run.get_checkpoint_store(self.phase).save(self.task, self.state)
                self.export_model(self.output_path, self.state)
            for callback in self.callbacks:
                callback.on_save(self._build_event(), self.output_path)

    def _log_preview_if_due(self, is_final_step: bool) -> None:
        interval = self.task.preview_every
        is_due = is_final_step or (interval is not None and self.state.step % interval == 0)
        if not (is_due and self.training_logger):
            return
        try:
            preview = self.task.render_preview(self.state)
            if preview is not None:
                self.training_logger.log_image(self.state, preview)
        except Exception as error:  # A preview is optional, so its failure must not end the run.
            logger.warning(f"The preview of step {self.state.step:,} failed, and training continues: {error}")

    def _is_compile_due(self) -> bool:
        return self.is_compile_pending and self.state.step >= self.phase_config.compile_from_step

    def _compile_if_due(self) -> None:
        if not self._is_compile_due():
            return
        self.is_compile_pending = False
        logger.info("Compiling with torch.compile. That takes up to four minutes the first time, and is cached.")
        if can_compile(self.device_context.device):
            self.task.compile()

    def _report_progress(self, progress_bar: TrainingProgressBar, mean_losses: dict[str, float]) -> None:
        if self.time_budget.step_count == WARMUP_STEPS:
            self._warn_if_slow()
        if mean_losses:
            progress_bar.show_losses(mean_losses)
        spare_seconds = self.time_budget.estimate_spare_seconds(self._is_compile_due())
        progress_bar.advance_step(self._count_remaining_steps(), spare_seconds, self.time_budget.step_seconds)

    def _warn_if_slow(self) -> None:
        remaining_seconds = self._count_remaining_steps() * self.time_budget.step_seconds
        days = min(remaining_seconds, self.time_budget.total_seconds) / SECONDS_PER_DAY
        if days < SLOW_RUN_DAYS:
            return
        throughput = "uncompiled throughput" if self.is_compile_pending else "throughput"
        message = f"At the current {throughput} on {self.device_context}, training will take about {days:,.0f} days."
        logger.warning(f"{message} {self.task.slow_run_hint}".rstrip())

    def _count_remaining_steps(self) -> float:
        return count_remaining_steps(self.phase_config, self.state, len(self.batch_source.records))

    def _estimate_remaining_steps(self) -> float:
        """Return the steps until the step limit or the time limit, whichever is earlier."""
        spare_seconds = self.time_budget.estimate_spare_seconds(self._is_compile_due())
        return min(self._count_remaining_steps(), spare_seconds / self.time_budget.step_seconds)
