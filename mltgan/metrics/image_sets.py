"""The sets of images that metrics compare, and how their images are cropped."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageOps

from mltgan.common.files import hash_values
from mltgan.common.provenance import ImageSetProvenance
from mltgan.config.schema import STANDARD_ZOOM
from mltgan.data.images import center_crop, decode_image, resize_for_cropping
from mltgan.data.records import ImageRef, Record
from mltgan.metrics.preprocessors import ImageLoader

# The values of `crop` in provenance. They are public JSON output: do not reword them.
NO_CROP_DESCRIPTION = "none"
BOX_CROP_DESCRIPTION = "cut to its box, "
CENTER_CROP_DESCRIPTION = "shorter side to {resized_size}, centre {crop_size}"
RANDOM_CROP_DESCRIPTION = "shorter side to {resized_size}, random {crop_size}, random flip"


class ImageChunk(NamedTuple):
    """Consecutive images of a set. No image is decoded until its loader is called, which any worker may do."""

    indices: range
    checksum: str
    loaders: Sequence[ImageLoader]


@dataclass(frozen=True)
class ImageSet:
    """Images to evaluate, and how they are cropped.

    Attributes:
        name: Identifies the set in messages and provenance.
        records: The images, with their digests.
        crop_size: The side of the center crop, in pixels. None leaves the images uncropped.
        zoom: The shorter side is resized to `crop_size * zoom` before cropping.
    """

    name: str
    records: list[Record]
    crop_size: int | None = None
    zoom: float = STANDARD_ZOOM

    crop_description = CENTER_CROP_DESCRIPTION

    def __len__(self) -> int:
        return len(self.records)

    @property
    def has_repeated_records(self) -> bool:
        """Whether the set has several crops of one record."""
        return False

    def sort_by_content(self) -> tuple[Self, list[int]]:
        """Return a copy in an order that is independent of file names, and each of its images' index in `self`."""
        sort_keys = [(record.image.digest, record.captions) for record in self.records]
        indices = sorted(range(len(self)), key=sort_keys.__getitem__)
        return replace(self, records=[self.records[index] for index in indices]), indices

    def create_loader(self, index: int) -> ImageLoader:
        """Return a function that decodes and crops the image at `index`. It holds no other record."""
        if self.crop_size:
            return partial(_load_center_crop, self.records[index].image, self.crop_size, self.zoom)
        return partial(decode_image, self.records[index].image)

    def iter_chunks(self, index_ranges: Iterable[range], executor: Executor) -> Iterator[ImageChunk]:
        """Yield the chunk of each range. A subclass may use `executor` to compute the checksums."""
        for indices in index_ranges:
            yield ImageChunk(indices, self.compute_checksum(indices), [self.create_loader(index) for index in indices])

    def compute_checksum(self, indices: Sequence[int]) -> str:
        """Return a SHA-256 of the crop and of the content of the images at `indices`."""
        crop = (self.crop_size, self.zoom) if self.crop_size else None
        return hash_values(crop, [self.records[index].image.content_key for index in indices])

    def get_provenance(self) -> ImageSetProvenance:
        """Return the set's name, size, crop and checksum."""
        checksum = self.compute_checksum(range(len(self)))
        return ImageSetProvenance(name=self.name, count=len(self), crop=self._describe_crop(), sha256=checksum)

    def _describe_crop(self) -> str:
        if not self.crop_size:
            return NO_CROP_DESCRIPTION
        resized_size = int(self.crop_size * self.zoom)
        description = self.crop_description.format(resized_size=resized_size, crop_size=self.crop_size)
        if self.records[0].image.box:
            return BOX_CROP_DESCRIPTION + description
        return description


@dataclass(frozen=True)
class AugmentedImageSet(ImageSet):
    """Random crops and flips, as in training. Each depends only on the image's content and its repetition index."""

    crop_description = RANDOM_CROP_DESCRIPTION

    @classmethod
    def from_image_set(cls, name: str, source: ImageSet, count: int) -> Self:
        """Return `count` crops that cycle through `source`. Each repetition puts an image's next caption first."""
        records = []
        for index in range(count):
            repetition_index, source_index = divmod(index, len(source))
            record = source.records[source_index]
            offset = repetition_index % len(record.captions)
            records.append(replace(record, captions=record.captions[offset:] + record.captions[:offset]))
        return cls(name, records, source.crop_size, source.zoom)

    @cached_property
    def source_count(self) -> int:
        """The number of distinct images."""
        return len({record.image for record in self.records})

    @property
    def has_repeated_records(self) -> bool:
        return len(self) > self.source_count

    def sort_by_content(self) -> tuple[Self, list[int]]:
        """Keep the order, which is that of the source. Sorting would put an image's crops in one split of IS."""
        return self, list(range(len(self)))

    def create_loader(self, index: int) -> ImageLoader:
        assert self.crop_size is not None
        repetition_index = index // self.source_count
        return partial(_load_random_crop, self.records[index].image, self.crop_size, self.zoom, repetition_index)

    def compute_checksum(self, indices: Sequence[int]) -> str:
        repetition_indices = [index // self.source_count for index in indices]
        return hash_values(super().compute_checksum(indices), repetition_indices)


def _load_center_crop(image_ref: ImageRef, crop_size: int, zoom: float) -> Image.Image:
    return center_crop(decode_image(image_ref), crop_size, zoom)


def _load_random_crop(image_ref: ImageRef, crop_size: int, zoom: float, repetition_index: int) -> Image.Image:
    image = resize_for_cropping(decode_image(image_ref), crop_size, zoom)
    rng = np.random.default_rng([int(image_ref.digest, 16), repetition_index])
    left = int(rng.integers(image.width - crop_size + 1))
    top = int(rng.integers(image.height - crop_size + 1))
    image = image.crop((left, top, left + crop_size, top + crop_size))
    return ImageOps.mirror(image) if rng.integers(2) else image
