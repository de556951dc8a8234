"""Split assignment by a hash of the image name."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltgan.config.presets import load_gan_preset
from mltgan.data.records import ImageRef, Record
from mltgan.data.splits import assign_splits

DATA_CONFIG = load_gan_preset("paper", {"data.validation_share": 0.05}).data


def get_assigned_splits(image_count):
    records = [Record(ImageRef(f"{index}.jpg", ""), ("a",)) for index in range(image_count)]
    return [record.split for record in assign_splits(records, DATA_CONFIG)]


@given(st.integers(1, 200), st.integers(1, 200))
def test_adding_images_does_not_change_existing_splits(image_count, added_count):
    assert get_assigned_splits(image_count + added_count)[:image_count] == get_assigned_splits(image_count)


def test_split_sizes_match_the_configured_fractions():
    split_sizes = Counter(get_assigned_splits(10_000))
    assert split_sizes == pytest.approx({"train": 8550, "validation": 450, "test": 1000}, rel=0.1)
