"""`mltgan export`, checked with ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support import run_cli, write_file

import mltgan
from mltgan.gan.generator import Generator, GeneratorOutput


class StubGenerator(torch.nn.Module):
    """Tiles the condition and the noise into an image. It exports in a fraction of a real generator's time."""

    def forward(self, condition, text, noise, all_stages):
        images = (condition[:, :3] + noise[:, :3])[:, :, None, None]
        return GeneratorOutput([images], [], [], None)


def export_with_stub_generator(output_path):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Generator, "fuse_batch_norm", lambda generator, dtype: StubGenerator())
        return mltgan.export(model="bundled", out=output_path)


def test_onnx_runtime_matches_pytorch_at_any_batch_size_and_length():
    first_stub_path = export_with_stub_generator("first_stub.onnx")
    onnx_path = Path("birds.onnx")
    run_cli("export", "--model", "bundled", "--out", onnx_path)
    assert str(Path(mltgan.__file__).parent).encode() not in onnx_path.read_bytes()
    session = onnxruntime.InferenceSession(onnx_path)
    model = mltgan.load("bundled", "cpu", "float32")
    token_to_id = json.loads(session.get_modelmeta().custom_metadata_map["vocabulary"])
    assert [token_to_id["red"], token_to_id["bird"]] == model.encoder.vocabulary.encode("red bird")

    noise_dim = session.get_inputs()[1].shape[1]
    rng = np.random.default_rng(0)
    for batch_size, sequence_length in ((1, 1), (3, 9), (8, 25)):
        token_ids = rng.integers(1, 200, (batch_size, sequence_length))
        token_ids[0, 4:] = 0
        noise = rng.standard_normal((batch_size, noise_dim), np.float32)
        (actual,) = session.run(["pixels"], {"tokens": token_ids, "noise": noise})
        expected = model.sampler.sample(torch.from_numpy(token_ids), torch.from_numpy(noise)).numpy()
        assert (actual.dtype, actual.shape) == (np.uint8, expected.shape)
        assert np.abs(actual.astype(int) - expected).max() <= 1

    # State that earlier exports leave in the process must not change the text encoder's graph.
    assert export_with_stub_generator("second_stub.onnx").stat().st_size == first_stub_path.stat().st_size


def test_existing_file_is_not_overwritten():
    write_file("birds.onnx", "existing content")
    assert "already exists" in run_cli("export", "--out", "birds.onnx", expect_success=False).stderr
