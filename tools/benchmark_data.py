#!/usr/bin/env python3
"""Benchmark the data layer: reading large caption files, the cached loader, and memory over a long run."""

import argparse
import json
import math
import os
import random
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from helpers.measurement import measure_command

from mltgan.config.presets import load_gan_preset
from mltgan.data.caption_batches import CaptionBatchSource
from mltgan.data.dataset import load_dataset
from mltgan.data.synthetic_birds import generate_dataset, sample_bird
from mltgan.data.vocabulary import Vocabulary

CAPTIONS_PER_IMAGE = 5  # As in COCO.
LOADER_BATCH_SIZE = 16
LOADER_IMAGE_COUNT = 1024
CACHED_LOADER_STEPS = 200
COUNT_CAPTIONS_CODE = """
import sys
from mltgan.config.presets import load_gan_preset
from mltgan.data.dataset import load_dataset
dataset = load_dataset(sys.argv[1]).assign_splits(load_gan_preset().data)
print(sum(len(record.captions) for record in dataset.records))
"""


def print_result(**values: object) -> None:
    rounded_values = {key: round(value, 2) if isinstance(value, float) else value for key, value in values.items()}
    print(json.dumps(rounded_values), flush=True)


def measure_listing(directory: Path, caption_count: int) -> None:
    """Time `load_dataset` on COCO's JSON and on a CSV table. It opens no image, so the image files are empty."""
    root = directory / f"listing-{caption_count}"
    (root / "train2017").mkdir(parents=True)
    rng = random.Random(0)
    images = []
    annotations: list[dict[str, object]] = []
    csv_lines = ["file_name,text\n"]
    for image_id in range(caption_count // CAPTIONS_PER_IMAGE):
        file_name = f"{image_id:012}.jpg"
        (root / "train2017" / file_name).touch()
        images.append({"id": image_id, "file_name": file_name, "width": 640, "height": 480})
        for caption in sample_bird(rng).generate_captions(rng):
            annotations.append({"id": len(annotations), "image_id": image_id, "caption": caption})
            csv_lines.append(f'train2017/{file_name},"{caption}"\n')
    contents = {
        "captions_train2017.json": json.dumps({"images": images, "annotations": annotations}),
        "metadata.csv": "".join(csv_lines),
    }
    for name, content in contents.items():
        (root / name).write_text(content)
        usage = measure_command([sys.executable, "-c", COUNT_CAPTIONS_CODE, str(root)], directory / "cache")
        print_result(
            job="listing", file=name, captions=int(usage.stdout), seconds=usage.seconds, gigabytes=usage.gigabytes
        )
        (root / name).unlink()


def measure_loader(dataset_path: Path, image_size: int) -> None:
    dataset = load_dataset(str(dataset_path)).assign_splits(load_gan_preset().data).validate_images()
    records = dataset.get_split("train")[:LOADER_IMAGE_COUNT]
    vocabulary = Vocabulary.from_captions(caption for record in records for caption in record.captions)
    batches = CaptionBatchSource(
        records, vocabulary, image_size=image_size, max_tokens=18, batch_size=LOADER_BATCH_SIZE, seed=0
    ).iter_batches(0)

    def measure_images_per_second(step_count: int) -> float:
        start_time = time.perf_counter()
        image_count = sum(len(batch.images) for batch in islice(batches, step_count))
        return image_count / (time.perf_counter() - start_time)

    cold_throughput = measure_images_per_second(math.ceil(len(records) / LOADER_BATCH_SIZE))  # This fills the cache.
    cached_throughput = measure_images_per_second(CACHED_LOADER_STEPS)
    print_result(job="loader", size=image_size, cold_per_second=cold_throughput, cached_per_second=cached_throughput)


def measure_training_memory(directory: Path, dataset_path: Path, steps: int) -> None:
    def build_command(*args: object) -> list[str]:
        return [sys.executable, "-m", "mltgan", *map(str, args), "--run-dir", str(directory / f"run-{steps}")]

    measure_command(
        build_command("pretrain-encoder", "--dataset", dataset_path, "--preset", "tiny"), directory / "cache"
    )
    cheap_step_args = ["--batch-size", 2, "--set", "validate_every=100", "--set", "damsm_weight=0"]
    usage = measure_command(build_command("train", "--steps", steps, *cheap_step_args), directory / "cache")
    print_result(job="memory", steps=steps, gigabytes=usage.gigabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, help="for the loader and the long run; default: synthetic birds")
    parser.add_argument("--captions", type=int, default=1_200_000, help="captions in the larger listing")
    parser.add_argument("--steps", type=int, default=5000, help="steps of the longer run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        os.environ["MLTGAN_CACHE"] = str(directory / "cache")
        if args.dataset is None:
            generate_dataset(directory / "birds", {"train": 200, "test": 20}, image_size=384)
        dataset_path = (args.dataset or directory / "birds").absolute()
        for caption_count in (args.captions // 10, args.captions):
            measure_listing(directory, caption_count)
        for image_size in (64, 256):
            measure_loader(dataset_path, image_size)
        for steps in (args.steps // 10, args.steps):
            measure_training_memory(directory, dataset_path, steps)


if __name__ == "__main__":
    main()
