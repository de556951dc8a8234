"""The crops and checksums of image sets."""

from dataclasses import replace

import numpy as np
from support import write_noise_images

from mltgan.data.image_directory import read_image_directory
from mltgan.data.images import decode_image, resize_for_cropping
from mltgan.metrics.image_sets import AugmentedImageSet, ImageSet


def test_augmented_set_cycles_through_shifted_and_flipped_crops_and_captions():
    records = read_image_directory(write_noise_images("images", 2))
    source = ImageSet("", [replace(record, captions=("first", "second")) for record in records], crop_size=16)
    image_set = AugmentedImageSet.from_image_set("", source, count=20)
    resized = np.asarray(resize_for_cropping(decode_image(records[0].image), 16, source.zoom))
    transform_by_pixels = {
        resized[top : top + 16, left : left + 16][:, ::direction].tobytes(): (top, left, direction)
        for top, left in np.ndindex(4, 4)
        for direction in (1, -1)
    }

    transforms = [transform_by_pixels[image_set.create_loader(index)().tobytes()] for index in range(0, 20, 2)]

    assert all(len(set(values)) > 1 for values in zip(*transforms, strict=True))
    assert image_set.create_loader(2)() == AugmentedImageSet.from_image_set("", source, count=3).create_loader(2)()
    assert [record.captions[0] for record in image_set.records[:6:2]] == ["first", "second", "first"]
    checksums = {image_set.compute_checksum([0]), image_set.compute_checksum([2]), source.compute_checksum([0])}
    assert len(checksums) == 3


def test_checksum_depends_on_color_conversion():
    (record,) = read_image_directory(write_noise_images("images", 1))
    converted_record = replace(record, image=replace(record.image, convert_to_srgb=True))
    image_set = ImageSet("", [record, converted_record])
    assert image_set.compute_checksum([0]) != image_set.compute_checksum([1])
