"""Gradient clipping."""

import pytest
import torch
from torch import nn

import mltgan
from mltgan.runtime.device import DeviceContext
from mltgan.training.optimizer_step import OptimizerStepper
from mltgan.training.trainer import Trainer


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(("max_grad_norm", "expected_gradient"), [(1, [0.6, 0.8]), (10, [3, 4])])
def test_gradient_clipping_limits_the_unscaled_norm_of_one_module(precision, max_grad_norm, expected_gradient):
    clipped_module = nn.Linear(2, 1, bias=False)
    other_module = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(clipped_module.weight)
    nn.init.zeros_(other_module.weight)
    optimizer = torch.optim.SGD([clipped_module.weight, other_module.weight], lr=1, fused=True)
    inputs = torch.tensor([3.0, 4.0])  # Each module's gradient, whose norm is 5.
    losses = {"clipped": clipped_module(inputs).sum(), "other": other_module(inputs).sum()}
    OptimizerStepper(DeviceContext.select("cpu", precision)).step(losses, optimizer, clipped_module, max_grad_norm)
    assert (-clipped_module.weight[0]).tolist() == pytest.approx(expected_gradient, rel=1e-5)
    assert (-other_module.weight[0]).tolist() == [3, 4]


def test_text_max_grad_norm_clips_only_the_text_encoder(bird_dataset, monkeypatch):
    max_grad_norm = 1e-3
    trainers = []
    original_fit = Trainer.fit

    def record_trainer(self):
        trainers.append(self)
        original_fit(self)

    monkeypatch.setattr(Trainer, "fit", record_trainer)
    mltgan.pretrain_encoder(dataset=bird_dataset, preset="tiny", steps=1, set={"text_max_grad_norm": max_grad_norm})
    encoder = trainers[0].task.checkpoint_objects["encoder"]
    optimizer = trainers[0].task.checkpoint_objects["optimizer"]

    def compute_gradient_norm(module):
        """After one step, Adam's first moment is (1 - beta1) times the gradient."""
        moments = [
            optimizer.state[parameter]["exp_avg"] for parameter in module.parameters() if parameter.requires_grad
        ]
        return nn.utils.get_total_norm(moments).item() / (1 - optimizer.param_groups[0]["betas"][0])

    assert compute_gradient_norm(encoder.text) == pytest.approx(max_grad_norm, rel=1e-3)
    assert compute_gradient_norm(encoder.image) > 100 * max_grad_norm
