"""Training gives the weights that release 0.2.0 gives, both from that release's checkpoints and from scratch."""

import shutil

import numpy as np
import pytest
import torch
from fixtures import format_1
from fixtures.format_1 import SCRATCH_RUNS, STORED_RUNS, extract_fixtures, load_raw_checkpoint
from fixtures.format_2 import assert_keys_are_pinned
from support import assert_same_state

from mltgan.training.checkpoint import CheckpointStore

EXPECTED = format_1.load_expected()

NEW_OBJECT_NAMES = {
    "generator": "generator",
    "average": "ema_generator",
    "adversary": "discriminator",
    "generator_optimiser": "generator_optimizer",
    "adversary_optimiser": "discriminator_optimizer",
    "encoder": "encoder",
    "optimiser": "optimizer",
    "momentum": "teacher",
    "network": "model",
    "queues": "queue",
}
NEW_STATE_FIELDS = {
    "step": "step",
    "images": "samples_seen",
    "seconds": "seconds",
    "skipped": "skipped_updates",
    "best": "best_metric",
    "loss_scaling": "grad_scaler",
}

# One Adam step moves a weight by about the learning rate, which is at least 2e-4 here.
WEIGHT_TOLERANCE = 1e-5
# Some parameters have a gradient of zero plus rounding error, such as a bias before BatchNorm. Adam scales that error
# up to a full step, whose sign depends on the CPU. They are up to 14% of the recorded values, and affect no output.
MAX_OUTLIER_FRACTION = 0.2


def assert_same_training_result(name, phase):
    """Compare a run's losses, weights and generated images with those of release 0.2.0."""
    if format_1.sample_dropout_mask() != EXPECTED["dropout_mask"]:
        pytest.skip("This build of PyTorch samples other dropout masks than the build that recorded the weights")
    expected = EXPECTED["training"][name]
    log_rows = format_1.read_logged_values(name, phase)
    for row, expected_row in zip(log_rows, expected["log"], strict=True):
        assert row == pytest.approx(expected_row, rel=5e-4, abs=1e-5)

    objects = load_raw_checkpoint(name, phase)["objects"]
    for old_name, expected_values in expected["weights"].items():
        values = format_1.subsample_tensors(objects[NEW_OBJECT_NAMES[old_name]])
        outlier_fraction = np.mean(np.abs(values - expected_values) > WEIGHT_TOLERANCE)
        assert outlier_fraction < MAX_OUTLIER_FRACTION, NEW_OBJECT_NAMES[old_name]

    if phase == "train":
        assert np.abs(format_1.generate_pixels(name) - expected["pixels"]).max() <= 1


def assert_restored_completely(task, state, checkpoint):
    """Assert that `task` and `state` hold every value of the format-1 `checkpoint`, each tensor in its position."""
    assert vars(state) == {NEW_STATE_FIELDS[field]: value for field, value in checkpoint["progress"].items()}
    stored_objects = {NEW_OBJECT_NAMES[name]: state_dict for name, state_dict in checkpoint["parts"].items()}
    assert task.checkpoint_objects.keys() == stored_objects.keys()
    for name, restored in task.checkpoint_objects.items():
        if isinstance(restored, torch.optim.Optimizer):
            assert_same_state(restored.state_dict()["state"], stored_objects[name]["state"])
        else:
            tensor_pairs = zip(restored.state_dict().items(), stored_objects[name].values(), strict=True)
            for (key, tensor), stored_tensor in tensor_pairs:
                assert torch.equal(tensor, stored_tensor), f"{name}: {key}"


@pytest.mark.parametrize("name", STORED_RUNS)
def test_stored_run_is_restored_completely_and_resumes_to_the_same_weights(name, monkeypatch):
    extract_fixtures("datasets", name)
    phase = STORED_RUNS[name].phase
    stored_checkpoint = load_raw_checkpoint(name, phase)
    restore = CheckpointStore.restore
    restored_steps = []

    def restore_and_verify(store, task):
        state, path = restore(store, task)
        assert_restored_completely(task, state, stored_checkpoint)
        restored_steps.append(state.step)
        return state, path

    monkeypatch.setattr(CheckpointStore, "restore", restore_and_verify)
    format_1.resume_run(name)
    assert restored_steps == [STORED_RUNS[name].step]

    checkpoint = load_raw_checkpoint(name, phase)
    assert checkpoint["format_version"] == 2
    assert checkpoint["state"].keys() == set(NEW_STATE_FIELDS.values())
    for object_name in checkpoint["objects"].keys() & {"discriminator", "queue"}:
        assert_keys_are_pinned(checkpoint["objects"][object_name], object_name)
    assert_same_training_result(name, phase)


@pytest.fixture(scope="module")
def encoder_run_directory(tmp_path_factory):
    """A directory with the datasets, the configs and the trained run `tiny-encoder`."""
    directory = tmp_path_factory.mktemp("format-1")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        extract_fixtures("datasets", "configs")
        format_1.train_from_scratch("tiny-encoder")
    return directory


@pytest.mark.parametrize("name", SCRATCH_RUNS)
def test_seeded_training_from_a_stored_config_gives_the_same_weights(name, encoder_run_directory):
    shutil.copytree(encoder_run_directory, ".", dirs_exist_ok=True)
    if name != "tiny-encoder":
        format_1.train_from_scratch(name)
    assert_same_training_result(name, SCRATCH_RUNS[name].phase)
