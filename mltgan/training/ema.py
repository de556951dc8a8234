"""The exponential moving average (EMA) of a model's parameters, and BatchNorm recalibration for the EMA model."""

import torch
from torch import Tensor, nn


def compute_ema_decay(step: int, max_decay: float, rampup: float) -> float:
    """Return the EMA decay for a half-life of `rampup * step` steps, capped at `max_decay`. `step` starts at 1.

    The short half-life of the first steps discards the random initialization.
    """
    half_life_steps = rampup * step
    return min(max_decay, 0.5 ** (1 / half_life_steps))


@torch.no_grad()
def update_ema(ema_model: nn.Module, model: nn.Module, decay: float) -> None:
    """Set each EMA parameter to `decay * ema + (1 - decay) * parameter`. Buffers and shared parameters are skipped."""
    ema_parameters: list[Tensor] = []
    parameters: list[Tensor] = []
    for ema_parameter, parameter in zip(ema_model.parameters(), model.parameters(), strict=True):
        if ema_parameter is not parameter:
            ema_parameters.append(ema_parameter)
            parameters.append(parameter)
    torch._foreach_lerp_(ema_parameters, parameters, 1 - decay)


def reset_batch_norm_stats(model: nn.Module) -> None:
    """Begin BatchNorm recalibration: reset the running statistics, and weight all later batches equally.

    EMA parameters produce different activations than the trained ones, so they need separate statistics. This puts
    `model` in training mode.
    """
    model.train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.reset_running_stats()
            module.momentum = None
