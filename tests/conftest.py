import copy
import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import mltgan
from mltgan.backbones import resnet
from mltgan.data.synthetic_birds import generate_dataset

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Collect garbage less often: the imported libraries hold so many objects that each pass is slow.
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def memoized_resnets():
    """Build each frozen ResNet once per process and copy it. Hundreds of commands load the same one."""
    original_build = resnet.build_frozen_network
    networks = {}

    def build_or_copy(build_network, state_dict):
        if torch.get_default_device().type == "meta":
            return original_build(build_network, state_dict)
        first_values = [(key, tensor.flatten()[0].item()) for key, tensor in (state_dict or {}).items()]
        cache_key = (build_network, state_dict is None, *first_values)
        if cache_key not in networks:
            networks[cache_key] = original_build(build_network, state_dict).to(memory_format=torch.channels_last)
        return copy.deepcopy(networks[cache_key])

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(resnet, "build_frozen_network", build_or_copy)
        yield


@pytest.fixture(scope="session", autouse=True)
def disabled_fsync():
    """No test cuts the power, so none needs to wait for the disk."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MLTGAN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def test_data_directory(request):
    """Real datasets in data/ and reference outputs in oracle/, which are not part of the repository."""
    directory = os.environ.get("MLTGAN_TEST_DATA")
    if not directory:
        pytest.skip("MLTGAN_TEST_DATA does not name a directory with data/ and oracle/")
    return (request.config.invocation_params.dir / directory).resolve()


@pytest.fixture(scope="session")
def bird_dataset(tmp_path_factory):
    """A synthetic dataset that all tests share. Do not modify it."""
    directory = tmp_path_factory.mktemp("data") / "birds"
    generate_dataset(directory, {"train": 24, "test": 7})
    return directory


@pytest.fixture
def bird_dataset_copy(bird_dataset):
    """A modifiable copy of `bird_dataset` at ./birds."""
    return Path(shutil.copytree(bird_dataset, "birds"))


@pytest.fixture(scope="session")
def template_runs(bird_dataset, tmp_path_factory):
    """A directory with the runs `pretrained` and `trained`. Do not modify them."""
    directory = tmp_path_factory.mktemp("runs")
    mltgan.pretrain_encoder(dataset=bird_dataset, preset="tiny", run_dir=directory / "pretrained", steps=3)
    shutil.copytree(directory / "pretrained", directory / "trained")
    mltgan.train(run_dir=directory / "trained", steps=3)
    return directory


@pytest.fixture
def pretrained_run(template_runs):
    """A `tiny` run at ./pretrained, after 3 steps of encoder pretraining."""
    return Path(shutil.copytree(template_runs / "pretrained", "pretrained"))


@pytest.fixture
def trained_run(template_runs):
    """A `tiny` run at ./trained, after 3 steps of encoder pretraining and 3 of GAN training."""
    return Path(shutil.copytree(template_runs / "trained", "trained"))
