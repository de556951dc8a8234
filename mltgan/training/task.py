"""The interface between the trainer and the model that it trains."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from torch import nn
from torch.optim import Optimizer

from mltgan.training.optimizer_step import OptimizerStepper


@dataclass
class TrainingState:
    """The progress of a phase. Checkpoints store these fields by name, so a rename needs a migration.

    Attributes:
        step: Completed training steps.
        samples_seen: Training examples in those steps, summed over all ranks.
        seconds: Wall-clock training time, summed over all commands.
        skipped_updates: Optimizer updates skipped for a non-finite gradient.
        best_metric: The lowest value so far of the task's `best_metric_name`.
        grad_scaler: The state dict of `GradScaler` in float16 training, and otherwise empty.
    """

    step: int = 0
    samples_seen: int = 0
    seconds: float = 0.0
    skipped_updates: int = 0
    best_metric: float | None = None
    grad_scaler: dict[str, Any] = field(default_factory=dict)


class TrainingTask[Batch](ABC):
    """A model with its optimizers and losses, which `Trainer` can train.

    Attributes:
        checkpoint_objects: Everything whose state dict a checkpoint must store, by its name in the checkpoint.
        best_metric_name: The key of `validate`'s result whose lowest value selects best.safetensors.
        preview_every: Steps between calls to `render_preview`. It is also called at the final step.
        validation_batch_count: The batches that `validate` evaluates, from which its duration is first estimated.
        oom_hint: A sentence for the out-of-memory error, on what saves memory other than a smaller batch.
        slow_run_hint: A sentence for the warning that training will take days, on what is faster.
    """

    checkpoint_objects: dict[str, nn.Module | Optimizer]
    best_metric_name: str | None = None
    preview_every: int | None = None
    validation_batch_count = 0
    oom_hint = ""
    slow_run_hint = ""

    def initialize_from_data(self) -> None:  # noqa: B027
        """Called on every rank before step 1, and not on resuming. A checkpoint must store whatever it computes."""

    @abstractmethod
    def train_step(self, batch: Batch, state: TrainingState, stepper: OptimizerStepper) -> None:
        """Compute the losses and call `stepper.step` for each update, without synchronizing with the device.

        Args:
            batch: This rank's slice of the global batch, on the CPU or on the device.
            state: The progress before this step.
            stepper: Runs each update's backward pass, all-reduce, gradient clipping and optimizer step.
        """

    @abstractmethod
    def compile(self) -> None:
        """Apply torch.compile to the modules that benefit from it."""

    @abstractmethod
    def validate(self, state: TrainingState) -> dict[str, float]:
        """Return metrics of the validation split, if there is one.

        Only rank 0 calls this, so it must not run a collective. It must not change any state that training reads.
        """

    def render_preview(self, state: TrainingState) -> Image.Image | None:
        """Return an image for the log, if the task has one. The constraints of `validate` apply."""
        return None
