"""`mltgan demo`, shortened. docs/results.md measures what the full demo learns."""

from pathlib import Path
from types import SimpleNamespace

from PIL import Image
from support import run_cli

import mltgan
from mltgan.config import presets
from mltgan.data import synthetic_birds
from mltgan.workflows import demo


def shorten_demo(monkeypatch):
    original_read_preset_file = presets.read_preset_file

    def read_shortened_preset_file(preset):
        values = original_read_preset_file(preset)
        if preset == "demo":
            return values | {"pretrain.steps": 2, "train.steps": 2}
        return values

    monkeypatch.setattr(presets, "read_preset_file", read_shortened_preset_file)
    monkeypatch.setattr(synthetic_birds, "SPLIT_SIZES", {"train": 20, "test": 4})
    monkeypatch.setattr(demo, "SAMPLE_COUNT", 4)
    monkeypatch.setenv("MLTGAN_CACHE", "cache")  # The demo's dataset is generated into the cache.


def stub_model_with_one_wrong_color(monkeypatch):
    """Make the demo's last step generate solid images of the captions' body colors, except for the first caption."""
    birds = []

    def sample_and_record_bird(rng):
        birds.append(synthetic_birds.sample_bird(rng))
        return birds[-1]

    def generate_solid_images(captions):
        color_names = [bird.body_color for bird in birds]
        assert all(color_name in caption for color_name, caption in zip(color_names, captions, strict=True))
        color_names[0] = "red" if color_names[0] == "blue" else "blue"
        return [Image.new("RGB", (64, 64), synthetic_birds.COLORS[color_name]) for color_name in color_names]

    monkeypatch.setattr(demo, "sample_bird", sample_and_record_bird)
    monkeypatch.setattr(demo, "load", lambda path, device: SimpleNamespace(generate=generate_solid_images))


def test_demo_runs_all_four_steps_and_is_repeatable(monkeypatch):
    shorten_demo(monkeypatch)
    output = run_cli("demo").stdout
    for expected_text in ("FID", "IS", "Body color", "output/demo/sheet.png"):
        assert expected_text in output
    assert Image.open("output/demo/sheet.png").width > 4 * 128

    model_path = Path("output/demo/model.safetensors")
    expected_model_bytes = model_path.read_bytes()
    stub_model_with_one_wrong_color(monkeypatch)
    assert mltgan.demo()["body_colour_match"] == 75
    assert model_path.read_bytes() == expected_model_bytes

    # The demo's run is never selected implicitly.
    assert "--run-dir output/demo" in run_cli("sample", expect_success=False).output
