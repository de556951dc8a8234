"""Momentum distillation (ALBEF, Li et al. 2021, section 3.3): an EMA copy of a model provides its soft targets."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from mltgan.training.ema import update_ema


class MomentumTeacher[Model: nn.Module]:
    """An EMA copy of `student`, in evaluation mode. The two share the student's frozen parameters.

    Args:
        student: The model that is trained.
        ema_decay: The EMA decay (momentum), in [0, 1).
        distillation_weight: The final weight of the soft targets, in [0, 1).
        ramp_samples: The number of training examples over which the weight rises linearly from 0.

    Attributes:
        model: The EMA copy. A task must add it to its checkpoint objects.
        weight: The weight of the soft targets in the current step.
    """

    def __init__(self, student: Model, ema_decay: float, distillation_weight: float, ramp_samples: float) -> None:
        self.student = student
        self.ema_decay = ema_decay
        self.distillation_weight = distillation_weight
        self.ramp_samples = ramp_samples
        # deepcopy does not copy the objects that are already in its memo.
        memo = {id(parameter): parameter for parameter in student.parameters() if not parameter.requires_grad}
        self.model = copy.deepcopy(student, memo).requires_grad_(False).eval()
        self.weight = 0.0

    def update(self, samples_seen: int) -> None:
        """Update the EMA and `weight`. Call it before each step, with the number of examples in the earlier steps."""
        update_ema(self.model, self.student, self.ema_decay)
        ramp_fraction = samples_seen / self.ramp_samples if samples_seen < self.ramp_samples else 1
        self.weight = self.distillation_weight * ramp_fraction

    @torch.no_grad()
    def predict[Output](self, function: Callable[[Model], Output]) -> Output | None:
        """Return `function(model)` without gradients, or None while `weight` is 0."""
        return function(self.model) if self.weight else None
