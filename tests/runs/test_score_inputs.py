"""Detection of the standard test splits, which decides whether a report shows published FIDs."""

import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import write_file, write_noise_images, write_pickle, write_solid_image

import mltgan
from mltgan.common.files import hash_values
from mltgan.config.schema import STANDARD_ZOOM
from mltgan.data.dataset import Dataset
from mltgan.data.records import BoundingBox, ImageRef, Record
from mltgan.metrics import protocols
from mltgan.runs import score_inputs
from mltgan.runs.score_inputs import detect_standard_dataset

BOX = BoundingBox(0, 0, 40, 40)
ORIGINAL_SIZES = {"first": (500, 375), "second": (320, 480)}


def detect_from_names(names, box=None, image_sizes=ORIGINAL_SIZES, split="test", zoom=STANDARD_ZOOM):
    records = [Record(ImageRef(name, name, box=box), ("a caption",), "test") for name in names]
    dataset = Dataset(Path("dataset"), "attngan", records, [])
    samples = SimpleNamespace(split=split, zoom=zoom)
    return detect_standard_dataset(dataset, replace(dataset, image_sizes=image_sizes), samples)


def generate_coco_names(count, prefix="COCO_val2014_"):
    return [f"val2014/{prefix}{index:012}.jpg" for index in range(count)]


@pytest.mark.parametrize(("count", "expected"), [(40_470, "coco"), (40_504, "coco"), (40_503, None), (5000, None)])
def test_coco_is_detected_by_its_image_count(count, expected):
    assert detect_from_names(generate_coco_names(count)) == expected


def test_coco_needs_val2014_names():
    assert detect_from_names(generate_coco_names(40_470, prefix="COCO_train2014_")) is None


@pytest.mark.parametrize(
    "deviation",
    [{"split": "validation"}, {"zoom": 1.0}, {"image_sizes": {"first": (227, 227), "second": (227, 227)}}],
    ids=["validation split", "other zoom", "resized copy"],
)
def test_deviation_from_the_published_method_is_not_standard(deviation):
    assert detect_from_names(generate_coco_names(40_470), **deviation) is None


def test_cub_is_detected_by_its_published_test_names(test_data_directory):
    content = (test_data_directory / "data/cub-split-pickles/test/filenames.pickle").read_bytes()
    names = [f"{name}.jpg" for name in pickle.loads(content, encoding="latin1")]
    assert detect_from_names(names, BOX) == "cub"
    assert detect_from_names(names[1:], BOX) is None
    assert detect_from_names(names, box=None) is None


def test_standard_dataset_reaches_the_provenance_unless_real_is_given(monkeypatch):
    monkeypatch.setenv("MLTGAN_CACHE", "cache")
    monkeypatch.setattr(protocols, "INCEPTION_IMAGE_SIZE", 75)
    monkeypatch.setattr(score_inputs, "CUB_TEST_NAMES_SHA256_PREFIX", hash_values(["bird2", "bird3"])[:16])
    names = [f"001.Gull/bird{index}" for index in range(4)]
    for index, name in enumerate(names):
        write_solid_image(f"cub/CUB_200_2011/images/{name}.jpg", (60 * index, 0, 0), (40 + index, 40))
        write_file(f"cub/text/{name}.txt", "a red bird\n")
    write_file("cub/CUB_200_2011/images.txt", "".join(f"{index} {name}.jpg\n" for index, name in enumerate(names, 1)))
    write_file("cub/CUB_200_2011/bounding_boxes.txt", "".join(f"{index} 0 0 30 30\n" for index in range(1, 5)))
    write_pickle("cub/train/filenames.pickle", names[:2])
    write_pickle("cub/test/filenames.pickle", names[2:])
    options = {"dataset": Path("cub").absolute(), "metrics": "fid"}
    samples = write_noise_images("samples", 2)

    assert mltgan.score(samples, **options)["provenance"]["fid"]["real"]["standard"] == "cub"
    assert mltgan.score(samples, real=samples, **options)["provenance"]["fid"]["real"]["standard"] is None
