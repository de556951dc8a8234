"""Batches of generated images, and their transfer from a GPU while it generates the next batch."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mltgan.common.errors import UserError, validate_range
from mltgan.visualization.image_encoding import ImageArray

MAX_IMAGE_COUNT = 1_000_000


class GeneratedBatch(NamedTuple):
    """Generated images, each with its index and the PNG metadata that reproduces it."""

    images_uint8: Tensor  # [batch, height, width, 3]
    image_indices: Sequence[int]
    metadata_by_image: list[dict[str, object]]

    def to_arrays(self) -> list[ImageArray]:
        """Return each image with its metadata. The batch must be on the CPU."""
        return [ImageArray(*pair) for pair in zip(self.images_uint8.numpy(), self.metadata_by_image, strict=True)]


def get_sample_caption(captions: Sequence[str], image_index: int) -> str:
    """Return the caption of the sample at `image_index`. The samples cycle through `captions`."""
    return captions[image_index % len(captions)]


def expand_prompts(
    prompts: Sequence[str], count: int | None, images_per_prompt: int, latent_count: int | None
) -> list[str]:
    """Return the prompt of each image of `Model.generate`, whose arguments these are."""
    validate_range("images_per_prompt", images_per_prompt, 1, MAX_IMAGE_COUNT // max(1, len(prompts)))
    if count is not None and images_per_prompt > 1:
        raise UserError("Pass count or images_per_prompt, not both.")
    if count is None and images_per_prompt == 1 and len(prompts) == 1:
        count = latent_count
    image_prompts = [prompt for prompt in prompts for _ in range(images_per_prompt)]
    if count is not None and prompts:
        validate_range("count", count, 1, MAX_IMAGE_COUNT)
        image_prompts = [get_sample_caption(prompts, image_index) for image_index in range(count)]
    if latent_count not in (None, len(image_prompts)):
        raise UserError(f"latents needs one row for each of the {len(image_prompts):,} images, got {latent_count:,}.")
    return image_prompts


def iter_cpu_batches(batches: Iterable[GeneratedBatch]) -> Iterator[GeneratedBatch]:
    """Yield `batches` in order, on the CPU.

    A CUDA batch is copied asynchronously into pinned memory, and is awaited only after the kernels of the next batch
    are queued, so the GPU does not idle while the caller handles a batch.
    """
    pending_copies: deque[tuple[torch.cuda.Event, GeneratedBatch]] = deque()

    def wait_for_oldest_copy() -> GeneratedBatch:
        copy_event, cpu_batch = pending_copies.popleft()
        copy_event.synchronize()
        return cpu_batch

    for batch in batches:
        images_uint8 = batch.images_uint8
        if not images_uint8.is_cuda:
            yield batch._replace(images_uint8=images_uint8.cpu())
            continue
        cpu_batch = batch._replace(images_uint8=images_uint8.to("cpu", non_blocking=True))
        pending_copies.append((torch.cuda.current_stream(images_uint8.device).record_event(), cpu_batch))
        if len(pending_copies) > 1:
            yield wait_for_oldest_copy()
    while pending_copies:
        yield wait_for_oldest_copy()
