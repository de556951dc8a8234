"""Adapts BatchNorm to other activations: those of averaged parameters, or of another dataset's captions."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from mltgan.config.gan_schema import GanConfig
from mltgan.data.caption_batches import CaptionBatchSource
from mltgan.encoder.encoder import Encoder
from mltgan.gan.base_generator import BaseGenerator
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.distributed import all_reduce_mean
from mltgan.runtime.seeding import fork_seeded_rng
from mltgan.training.ema import reset_batch_norm_stats


@torch.no_grad()
def build_recalibrated_generator(
    ema_generator: BaseGenerator,
    trained_generator: BaseGenerator,
    encoder: Encoder,
    train_batches: CaptionBatchSource,
    config: GanConfig,
    device_context: DeviceContext,
) -> BaseGenerator:
    """Return a copy of `ema_generator` in eval mode, with the statistics of the calibration batches."""
    generator = copy.deepcopy(ema_generator)
    # The EMA covers parameters only, and a plugin's buffers may also change in training.
    for buffer, trained_buffer in zip(generator.buffers(), trained_generator.buffers(), strict=True):
        buffer.copy_(trained_buffer)
    reset_batch_norm_stats(generator)
    _run_calibration_batches(generator, encoder, train_batches, config, device_context)
    return generator.eval()


@torch.no_grad()
def build_rescaled_generator(
    base_generator: BaseGenerator,
    encoder: Encoder,
    train_batches: CaptionBatchSource,
    config: GanConfig,
    device_context: DeviceContext,
) -> BaseGenerator:
    """Return a copy that computes with the statistics of `train_batches` what `base_generator` computes with its own.

    Training normalizes by each batch's statistics. On a narrower dataset, that would remove what its captions have in
    common, so this moves the difference into BatchNorm's scales and biases. Collective: every rank must call it.
    """
    generator = device_context.move_module(copy.deepcopy(base_generator)).eval()
    moments_by_norm: dict[Any, list[Tensor]] = defaultdict(list)

    def record_moments(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features_by_channel = inputs[0].float().transpose(0, 1).flatten(1)
        moments_by_norm[norm].append(torch.stack(torch.var_mean(features_by_channel, 1)))

    norms = [module for module in generator.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]
    hooks = [
        norm.register_forward_pre_hook(record_moments) for norm in norms if norm.affine and norm.track_running_stats
    ]
    _run_calibration_batches(generator, encoder, train_batches, config, device_context)
    for hook in hooks:
        hook.remove()

    for norm, batch_moments in moments_by_norm.items():
        variance, mean = moments = torch.stack(batch_moments).mean(0)
        all_reduce_mean([moments])
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        norm.bias += scale * (mean - norm.running_mean)
        norm.weight.copy_(scale * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
    return generator


def _run_calibration_batches(
    generator: BaseGenerator,
    encoder: Encoder,
    train_batches: CaptionBatchSource,
    config: GanConfig,
    device_context: DeviceContext,
) -> None:
    """Generate `train.bn_calibration_batches` batches, from text-only conditions and normal latents, as in sampling."""
    with fork_seeded_rng(config.seed):
        for batch_index in range(config.train.bn_calibration_batches):
            token_ids = train_batches.get_token_ids(batch_index * config.train.batch_size).to(device_context.device)
            text = encoder.text(token_ids)
            condition = encoder.compute_condition(text.sentence)
            noise = torch.randn(len(token_ids), generator.noise_dim, device=token_ids.device)
            with device_context.autocast():
                generator(condition, text, noise, all_stages=False)
