"""The procedurally generated dataset of `mltgan demo`."""

import hashlib

import pytest
from PIL import Image
from support import read_json_lines

from mltgan.data.images import center_crop
from mltgan.data.synthetic_birds import COLORS, detect_body_color, generate_dataset


@pytest.fixture(scope="module")
def split_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("birds")
    generate_dataset(directory, {"test": 60})
    return directory / "test"


def test_detected_body_color_matches_the_rendered_one(split_directory):
    rows = read_json_lines(split_directory / "metadata.jsonl")
    assert {row["body"] for row in rows} == set(COLORS)
    for row in rows:
        image = center_crop(Image.open(split_directory / row["file_name"]), 64)
        assert detect_body_color(image) == row["body"]
    assert detect_body_color(Image.new("RGB", (64, 64), "white")) == "none"


def test_captions_and_pixels_are_pinned(split_directory):
    """Runs on `demo` store fingerprints of these, and do not resume if they change."""
    metadata = (split_directory / "metadata.jsonl").read_text("utf-8")
    assert hashlib.sha256(metadata.encode()).hexdigest()[:16] == "8ea8497735354e0d"
    pixels = b"".join(Image.open(path).tobytes() for path in sorted(split_directory.glob("*.png")))
    assert hashlib.sha256(pixels).hexdigest()[:16] == "3300e5fd5d88ac99"
