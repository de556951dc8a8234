"""Seeds torch's random number generators from a tuple of integers, such as (seed, step, rank)."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def set_seed(*entropy: int) -> None:
    """Seed torch on every device from the non-negative integers `entropy`."""
    seed = np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]
    torch.manual_seed(int(seed))


@contextmanager
def fork_seeded_rng(*entropy: int) -> Iterator[None]:
    """Call `set_seed`, and restore the caller's RNG state on exit."""
    cuda_devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(cuda_devices):
        set_seed(*entropy)
        yield
