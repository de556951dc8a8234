"""The EMA of parameters, and BatchNorm recalibration."""

import pytest
import torch
from support import load_last_checkpoint
from torch import nn

import mltgan
from mltgan.training.ema import compute_ema_decay, reset_batch_norm_stats, update_ema


def test_ema_rampup_discards_initial_weights():
    ema_model = nn.Linear(1, 1, bias=False)
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(ema_model.weight)
    nn.init.zeros_(model.weight)
    for step in range(1, 11):
        update_ema(ema_model, model, compute_ema_decay(step, max_decay=0.999, rampup=0.05))
    assert ema_model.weight.item() == pytest.approx(0, abs=1e-6)


def test_ema_half_life_is_a_fraction_of_the_steps_up_to_the_maximum_decay():
    assert compute_ema_decay(2000, max_decay=0.999, rampup=0.05) ** 100 == pytest.approx(0.5)
    assert compute_ema_decay(10**6, max_decay=0.999, rampup=0.05) == 0.999


@pytest.mark.parametrize(("layer_type", "batch_shape"), [(nn.BatchNorm1d, (4, 2)), (nn.BatchNorm2d, (4, 2, 3, 3))])
def test_recalibration_discards_old_statistics_and_weights_batches_equally(layer_type, batch_shape):
    rng = torch.Generator().manual_seed(0)
    layer = layer_type(2)
    model = nn.Sequential(layer)
    model(100 + torch.randn(batch_shape, generator=rng))
    reset_batch_norm_stats(model.eval())
    batches = [scale * (1 + torch.randn(batch_shape, generator=rng)) for scale in (1, 2, 5)]
    for batch in batches:
        model(batch)
    channel_values = torch.stack(batches).transpose(1, 2).flatten(2)  # [batch index, channel, value]
    torch.testing.assert_close(layer.running_mean, channel_values.mean(2).mean(0))
    torch.testing.assert_close(layer.running_var, channel_values.var(2).mean(0))


def test_exported_generator_has_ema_parameters_and_recalibrated_statistics(trained_run):
    mltgan.train(run_dir=trained_run, steps=4, set={"bn_calibration_batches": 3})
    objects = load_last_checkpoint(trained_run, "train")["objects"]
    generator = mltgan.load(trained_run, device="cpu").generator
    for name, parameter in generator.named_parameters():
        assert torch.equal(parameter, objects["ema_generator"][name])
    buffers = dict(generator.named_buffers())
    batch_counts = {int(buffer) for name, buffer in buffers.items() if name.endswith("num_batches_tracked")}
    assert batch_counts == {3}
    for name in filter(lambda name: name.endswith("running_var"), buffers):
        assert not torch.equal(buffers[name], objects["generator"][name])
        assert not torch.equal(buffers[name], objects["ema_generator"][name])
