"""An image set that a model generates while it is scored, without writing a file."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Self

import torch

from mltgan.data.records import ImageRef, Record
from mltgan.inference.batches import GeneratedBatch, get_sample_caption, iter_cpu_batches
from mltgan.inference.sampling_options import SamplingOptions
from mltgan.inference.text_to_image import Model
from mltgan.metrics.feature_extraction import prefetch_items
from mltgan.metrics.image_sets import ImageChunk, ImageSet
from mltgan.runtime import distributed
from mltgan.runtime.workers import IMAGES_PER_TASK
from mltgan.visualization.image_encoding import ImageArray

DIGEST_BYTE_COUNT = 32


@dataclass(frozen=True, kw_only=True)
class GeneratedImageSet(ImageSet):
    """The images that `mltgan sample` would write, a few chunks at a time.

    Iterating fills in each record's digest, which is that of the PNG file. The order by content, the checksum and the
    cache keys are therefore those of the samples directory, and so is every score.
    """

    model: Model
    seed: int
    options: SamplingOptions

    @classmethod
    def from_captions(
        cls, name: str, captions: Sequence[str], count: int, model: Model, seed: int, options: SamplingOptions
    ) -> Self:
        """Return a set of `count` images that cycle through `captions`. None is generated yet."""
        records = [Record(ImageRef(str(index), ""), (get_sample_caption(captions, index),)) for index in range(count)]
        return cls(name, records, model=model, seed=seed, options=options)

    def iter_chunks(self, index_ranges: Iterable[range], executor: Executor) -> Iterator[ImageChunk]:
        """Generate each range, while the workers of `executor` compute the digests of the previous one."""
        batches = iter_cpu_batches(self._generate_batch(indices) for indices in index_ranges)
        # `Executor.map` submits every call at once, and waits only when its result is iterated.
        pending_batches = (
            (batch, executor.map(ImageArray.compute_png_digest, batch.to_arrays(), chunksize=IMAGES_PER_TASK))
            for batch in batches
        )
        for batch, digests in prefetch_items(pending_batches):
            indices = range(batch.image_indices[0], batch.image_indices[-1] + 1)
            for index, digest in zip(indices, digests, strict=True):
                self._set_digest(index, digest)
            loaders = [array.to_pil_image for array in batch.to_arrays()]
            yield ImageChunk(indices, self.compute_checksum(indices), loaders)

    def sort_by_content(self) -> tuple[Self, list[int]]:
        """All-reduce the digests of each rank's chunks, and sort by them. Call it once, after the extraction."""
        local_digests = [bytes.fromhex(record.image.digest).ljust(DIGEST_BYTE_COUNT, b"\0") for record in self.records]
        digests = torch.frombuffer(bytearray(b"".join(local_digests)), dtype=torch.uint8).view(len(self), -1)
        for index, digest in enumerate(distributed.all_reduce_sum(digests).numpy()):
            self._set_digest(index, digest.tobytes().hex())
        return super().sort_by_content()

    def _generate_batch(self, indices: range) -> GeneratedBatch:
        prompts = [self.records[index].captions[0] for index in indices]
        return self.model.generate_on_device(prompts, indices, self.seed, self.options)

    def _set_digest(self, index: int, digest: str) -> None:
        record = self.records[index]
        self.records[index] = replace(record, image=replace(record.image, digest=digest))
