"""The trainer's batches: from DataLoader workers at first, and from GPU memory if the dataset fits there."""

import logging
from collections.abc import Callable, Generator

import torch

from mltgan.config.schema import DataConfig
from mltgan.data.caption_batches import CaptionBatchSource
from mltgan.data.device_batches import DeviceBatchSource
from mltgan.data.loader import BatchSource
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.workers import get_cores_per_rank

logger = logging.getLogger(__name__)

MAX_AUTO_WORKER_COUNT = 12  # Each worker holds two batches in shared memory.
# By this step the model and its CUDA graphs have reserved their memory, so the dataset cannot take it from them.
MOVE_TO_DEVICE_STEP = 12
MIN_EPOCHS_ON_DEVICE = 2  # Loading reads every image once, which a shorter command does not repay.
AVAILABLE_MEMORY_FRACTION = 0.8


def select_worker_count(data_config: DataConfig, device: torch.device) -> int:
    """Return `data.workers`. On CUDA, auto is this rank's share of the cores, less one for the training process."""
    if data_config.workers != "auto":
        return data_config.workers
    if device.type != "cuda":
        return 0
    return max(1, min(MAX_AUTO_WORKER_COUNT, get_cores_per_rank() - 1))


def get_available_device_bytes(device: torch.device) -> float:
    """Return the memory that a dataset may use on `device`, which is 0 unless it is a CUDA device."""
    if device.type != "cuda":
        return 0
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return AVAILABLE_MEMORY_FRACTION * free_bytes


class BatchStream:
    """Consecutive batches of `source` from `sample_offset`. Their values do not depend on where the dataset is."""

    def __init__(
        self, source: BatchSource, sample_offset: int, device_context: DeviceContext, data_config: DataConfig
    ) -> None:
        self.source = source
        self.sample_offset = sample_offset
        self.device = device_context.device
        self.batch_count = 0
        worker_count = select_worker_count(data_config, self.device)
        self._batches: Generator[object] = source.iter_batches(sample_offset, worker_count)

    def load_next_batch(self) -> object:
        """Return the next batch, on the CPU or on the device."""
        self.batch_count += 1
        self.sample_offset += self.source.batch_size
        return next(self._batches)

    def move_to_device_if_due(self, estimate_remaining_steps: Callable[[], float]) -> None:
        """After `MOVE_TO_DEVICE_STEP` batches, move the dataset to the device if it fits, and stop the workers."""
        if self.batch_count != MOVE_TO_DEVICE_STEP or not isinstance(self.source, CaptionBatchSource):
            return
        available_bytes = get_available_device_bytes(self.device)
        if not available_bytes:
            return
        if estimate_remaining_steps() * self.source.batch_size < MIN_EPOCHS_ON_DEVICE * len(self.source.records):
            return
        device_source = DeviceBatchSource.load(self.source, self.device, available_bytes)
        if device_source is None:
            logger.info("The dataset does not fit in the free GPU memory, so DataLoader workers load its images.")
            return
        logger.info(f"The dataset is in GPU memory ({device_source.pixels.nbytes / 1e9:.2f} GB).")
        self._batches.close()
        self._batches = device_source.iter_batches(self.sample_offset)

    def close(self) -> None:
        """Stop the DataLoader's workers."""
        self._batches.close()
