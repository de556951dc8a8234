"""Caption batches, their DataLoader workers and the caches behind them."""

import os
from itertools import islice

import torch
from support import load_validated_dataset, write_file, write_solid_image

from mltgan.data import caption_batches, image_validation
from mltgan.data.caption_batches import CaptionBatchSource
from mltgan.data.vocabulary import Vocabulary


def build_batch_source(directory, batch_size=4):
    records = load_validated_dataset(directory).get_split("train")
    vocabulary = Vocabulary.from_captions(caption for record in records for caption in record.captions)
    return CaptionBatchSource(records, vocabulary, image_size=16, max_tokens=6, batch_size=batch_size, seed=0)


def test_images_match_their_captions_and_each_epoch_has_each_image_once():
    colors = ["red", "lime", "blue"]  # In the order of the RGB channels.
    for color, caption_count in zip(colors, (2, 1, 3), strict=True):
        write_solid_image(f"dataset/{color}.png", color)
        write_file(f"dataset/{color}.txt", f"{color}\n\n?!\n" * caption_count)
    batch_source = build_batch_source("dataset", batch_size=8)

    sampled_colors = []
    for batch in islice(batch_source.iter_batches(0), 3):
        image_colors = [colors[channel] for channel in batch.images_uint8[:, 0, 0].argmax(1)]
        caption_colors = [batch_source.vocabulary.words[token_id - 1] for token_id in batch.token_ids[:, 0]]
        assert image_colors == caption_colors
        sampled_colors += image_colors
    for epoch_start in range(0, 24, 3):
        assert set(sampled_colors[epoch_start : epoch_start + 3]) == set(colors)


def test_spawned_workers_and_the_cache_give_the_same_batches(bird_dataset, monkeypatch):
    monkeypatch.setenv("MLTGAN_CACHE", "cache")
    batch_source = build_batch_source(bird_dataset)
    expected_batches = list(islice(batch_source.iter_batches(0), 7))
    worker_batches = list(islice(batch_source.iter_batches(0, worker_count=2, start_method="spawn"), 7))
    torch.testing.assert_close(worker_batches, expected_batches)

    monkeypatch.setattr(caption_batches, "decode_image", None)  # So the images must come from the cache.
    cached_batches = list(islice(batch_source.iter_batches(8), 5))
    torch.testing.assert_close(cached_batches, expected_batches[2:])


def test_edited_image_is_reloaded_even_with_its_old_size_and_mtime(monkeypatch):
    monkeypatch.setattr(image_validation, "MIN_FILE_AGE_SECONDS", -1)
    for color in ("red", "blue"):
        write_solid_image(f"dataset/{color}.bmp", color)
        write_file(f"dataset/{color}.txt", color)
    assert build_batch_source("dataset")[0].images_uint8[..., 1].max() == 0

    with monkeypatch.context() as patch:
        patch.setattr(image_validation, "_inspect_image", None)  # So the second validation must come from the cache.
        assert len(load_validated_dataset("dataset").records) == 2

    original_stat = os.stat("dataset/red.bmp")
    write_solid_image("dataset/red.bmp", "lime")
    os.utime("dataset/red.bmp", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert build_batch_source("dataset")[0].images_uint8[..., 1].max() == 255
