"""`CudaGraphRunner` and its guard on the CPU, with a fake CUDA graph. `mltgan doctor` tests them on a GPU."""

from typing import NamedTuple

import pytest
import torch
from fake_cuda_graph import FakeGraph, install_fake_cuda, use_tensor_learning_rates
from step_support import CPU_FLOAT32
from support import assert_same_state
from torch import nn

from mltgan.diagnostics.single_step import build_task_and_batch, load_random_weight_config
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.seeding import fork_seeded_rng
from mltgan.training.cuda_graph import WARMUP_STEPS, CudaGraphRunner
from mltgan.training.optimizer_step import OptimizerStepper
from mltgan.training.optimizers import assign_learning_rate
from mltgan.training.task import TrainingState

FALLBACK_WARNING = "continues without CUDA graphs"


@pytest.fixture(autouse=True)
def fake_cuda(monkeypatch):
    install_fake_cuda(monkeypatch)


class Batch(NamedTuple):
    inputs: torch.Tensor


class Regression:
    """A step that depends on its batch, on noise and on a changing learning rate. `fault` breaks it under a graph."""

    def __init__(self, fault=None):
        self.fault = fault
        with fork_seeded_rng(0):
            self.model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 32))
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True)
        self.checkpoint_objects = {"model": self.model, "optimizer": self.optimizer}
        if fault != "frozen learning rate":
            use_tensor_learning_rates(self.checkpoint_objects)
        self.latest_batch = None
        self.call_count = 0

    def run_step(self, batch, stepper, graph_key):
        self.call_count += 1
        inputs = self.latest_batch.inputs if self.fault == "stale input" else batch.inputs
        targets = torch.randn(inputs.shape)
        if self.fault == "frozen random numbers":
            generator = torch.Generator().manual_seed(torch.initial_seed())
            with torch.utils._python_dispatch._disable_current_modes():
                targets = torch.randn(inputs.shape, generator=generator)
        loss = graph_key * (self.model(inputs) - targets).square().mean()
        if self.fault == "synchronization":
            self.optimizer.register_step_pre_hook(lambda *_: loss.item() and None)
        stepper.step({"error": loss}, self.optimizer)

    def train(self, step_function, graph_keys, device_context=CPU_FLOAT32, nan_step=None):
        """Return the losses, read after the last step as the loss tracker reads them, and the final state."""
        stepper = OptimizerStepper(device_context)
        for step, graph_key in enumerate(graph_keys):
            with fork_seeded_rng(step):
                self.latest_batch = Batch(torch.randn(8, 32) * (torch.nan if step == nan_step else 1))
                assign_learning_rate(self.optimizer.param_groups[0], 0.01 * (step + 1))
                step_function(self.latest_batch, stepper, graph_key)
        losses = torch.stack([result.losses["error"] for result in stepper.results]).nan_to_num()
        return {
            "losses": losses,
            "weights": dict(self.model.named_parameters()),
            "batch_count": self.model[1].num_batches_tracked,
            "moments": self.optimizer.state_dict()["state"],
            "scaler": stepper.scaler.state_dict(),
        }


def train_with_runner(fault, graph_keys, **options):
    """Return the runner, after asserting that it trained exactly as the plain step does."""
    plain = Regression(fault)
    expected = plain.train(plain.run_step, graph_keys, **options)
    regression = Regression(fault)
    runner = CudaGraphRunner(regression.run_step, regression.checkpoint_objects)
    assert_same_state(regression.train(runner, graph_keys, **options), expected)
    return runner


@pytest.mark.parametrize("graph_keys", [[1] * 8, [1, 2] * 8, [1] * 6 + [2] * 6 + [1]])
def test_replayed_steps_equal_uncaptured_steps(graph_keys, capsys):
    runner = train_with_runner(None, graph_keys)
    assert FALLBACK_WARNING not in capsys.readouterr().err
    replay_counts = {key: captured.graph.replay_count for key, captured in runner.captured_graphs.items()}
    assert replay_counts == {key: graph_keys.count(key) - WARMUP_STEPS for key in graph_keys}


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [
        ("stale input", "optimizer gradient"),
        ("frozen random numbers", "optimizer gradient"),
        ("frozen learning rate", "optimizer update norm"),
        ("synchronization", "synchronizing"),
    ],
)
def test_faulty_graph_is_discarded_without_changing_the_run(fault, expected_reason, precision, capsys):
    runner = train_with_runner(fault, [1] * 7, device_context=DeviceContext.select("cpu", precision))
    assert expected_reason in runner.failure_reason
    assert not runner.captured_graphs
    assert capsys.readouterr().err.count(FALLBACK_WARNING) == 1


def test_verification_is_postponed_past_a_skipped_update():
    runner = train_with_runner(None, [1] * 7, nan_step=WARMUP_STEPS)
    assert runner.captured_graphs[1].graph.replay_count == 7 - WARMUP_STEPS - 1


def test_guard_accepts_nondeterministic_gradients_that_flip_adam_updates():
    regression = Regression()
    unseeded_generator = torch.Generator().manual_seed(0)  # The guard does not restore it.
    # The true gradient of the first bias is 0, because BatchNorm follows it, so this noise decides its updates.
    for parameter in regression.model.parameters():
        parameter.register_hook(
            lambda gradient: gradient + 2e-3 * torch.randn(gradient.shape, generator=unseeded_generator)
        )
    runner = CudaGraphRunner(regression.run_step, regression.checkpoint_objects)
    regression.train(runner, [1] * 6)
    assert runner.failure_reason is None
    assert max(comparison.error for comparison in runner.comparisons) > 0.1


FEATURE_LOSS_VALUES = {
    "train.frechet_weight": 1,
    "train.patch_frechet_weight": 1,
    "train.reconstruction_weight": 1,
    "train.orthogonalize_gradients": True,
    "train.diffaugment_ramp_epochs": [5000, 6000],
}


def train_task(phase, overrides, use_graph):
    task, batch = build_task_and_batch(phase, load_random_weight_config("tiny", overrides), CPU_FLOAT32)
    use_tensor_learning_rates(task.checkpoint_objects)
    if use_graph:
        task.run_update_networks = CudaGraphRunner(task.update_networks, task.checkpoint_objects)
    stepper = OptimizerStepper(CPU_FLOAT32)
    for step in range(WARMUP_STEPS + 2):
        with fork_seeded_rng(step):
            step_batch = batch._replace(images_uint8=batch.images_uint8.roll(step, 0))
            task.train_step(step_batch, TrainingState(step, samples_seen=400 * step), stepper)
    return task


@pytest.mark.parametrize(
    ("phase", "overrides"),
    [
        ("pretrain", {"pretrain.distillation_weight": 0.4}),
        ("train", {}),
        ("train", {"discriminator.type": "projected", "train.damsm_weight": 0, **FEATURE_LOSS_VALUES}),
        ("train", {"train.r1_weight": 1, "train.micro_batches": 2, "train.damsm_weight": 0, "variant": "dm-gan"}),
    ],
    ids=["encoder", "multiscale", "projected", "r1-and-accumulation"],
)
def test_both_phases_pass_the_guard_and_replay_exactly(phase, overrides):
    expected_task = train_task(phase, overrides, use_graph=False)
    task = train_task(phase, overrides, use_graph=True)
    assert task.run_update_networks.failure_reason is None
    (captured,) = task.run_update_networks.captured_graphs.values()
    assert isinstance(captured.graph, FakeGraph)
    assert captured.graph.replay_count == 2
    for name, stateful in task.checkpoint_objects.items():
        if isinstance(stateful, nn.Module):
            torch.testing.assert_close(stateful.state_dict(), expected_task.checkpoint_objects[name].state_dict())
