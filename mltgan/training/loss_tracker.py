"""Accumulates losses and counts skipped updates.

Reading a value from the device synchronizes with it, so results are read several steps at a time.
"""

import logging

import torch

from mltgan.common.errors import UserError
from mltgan.config.fields import Phase
from mltgan.training.optimizer_step import Losses, UpdateResult
from mltgan.training.task import TrainingState

logger = logging.getLogger(__name__)

# A step fails if one of its updates is skipped for a non-finite (NaN or infinite) gradient.
MAX_CONSECUTIVE_FAILURES = 10
MAX_FINAL_FAILURES = 2


class LossTracker:
    """Averages losses between log entries, updates `state.skipped_updates`, and stops a run that has diverged."""

    def __init__(self, state: TrainingState, phase: Phase, uses_loss_scaling: bool) -> None:
        self.state = state
        self.phase = phase
        self.uses_loss_scaling = uses_loss_scaling
        self.pending_steps: list[tuple[int, list[UpdateResult]]] = []
        self.unlogged_losses: list[Losses] = []
        self.consecutive_failures = 0  # Up to the last flushed step.
        self.nonfinite_loss_names = ""

    def add_step(self, results: list[UpdateResult]) -> None:
        """Record the updates of step `state.step`."""
        self.pending_steps.append((self.state.step, results))
        step_losses: Losses = {}
        for result in results:
            step_losses.update(result.losses)
        self.unlogged_losses.append(step_losses)
        if len(self.pending_steps) >= MAX_CONSECUTIVE_FAILURES:
            self.flush()

    def flush(self, is_final_step: bool = False) -> None:
        """Count the pending steps' skipped updates. This synchronizes with the device.

        Raises `UserError` after `MAX_CONSECUTIVE_FAILURES` failed steps, or `MAX_FINAL_FAILURES` at the final step.
        """
        for step, results in self.pending_steps:
            self._record_skipped_updates(step, results)
        self.pending_steps.clear()
        # With loss scaling, a few overflows are expected while the scale adapts.
        is_strict = is_final_step and not self.uses_loss_scaling
        failure_limit = MAX_FINAL_FAILURES if is_strict else MAX_CONSECUTIVE_FAILURES
        if self.consecutive_failures >= failure_limit:
            raise UserError(
                f"Non-finite gradients from {self.nonfinite_loss_names} in {self.consecutive_failures} consecutive "
                f"steps (step={self.state.step}). The last valid checkpoint is kept. "
                f"Lower {self.phase}.learning_rate, or pass --set {self.phase}.precision=float32."
            )

    def pop_mean_losses(self) -> dict[str, float]:
        """Return each loss's mean since the last call, ignoring NaN. This synchronizes with the device."""
        mean_losses = {}
        for name in self.unlogged_losses[0]:
            # A loss may end between two log entries.
            values = torch.stack([step_losses[name] for step_losses in self.unlogged_losses if name in step_losses])
            mean_losses[name] = values.nanmean().item()
        self.unlogged_losses.clear()
        return mean_losses

    def _record_skipped_updates(self, step: int, results: list[UpdateResult]) -> None:
        skipped_results = [result for result in results if result.is_skipped]
        if not skipped_results:
            self.consecutive_failures = 0
            return
        self.state.skipped_updates += len(skipped_results)
        self.consecutive_failures += 1
        self.nonfinite_loss_names = " and ".join(skipped_results[0].get_nonfinite_loss_names())
        if self.consecutive_failures == 1 and not self.uses_loss_scaling:
            logger.warning(f"Step {step:,} skipped an update: non-finite gradients from {self.nonfinite_loss_names}.")
