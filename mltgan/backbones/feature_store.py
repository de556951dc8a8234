"""Disk storage for backbone features, which training and scoring share. Each caller derives its own keys."""

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from mltgan.common.cache import Cache


class FeatureStore:
    """Named CPU tensors by key, in the `features` directory of the disk cache."""

    def __init__(self) -> None:
        self.cache = Cache("features")

    def get(self, key: str) -> dict[str, Tensor] | None:
        """Return the tensors stored under `key`, or None if the entry is missing or corrupt."""
        content = self.cache.get(key)
        if content is None:
            return None
        try:
            return safetensors.torch.load(content)
        except SafetensorError:
            return None

    def put(self, key: str, tensors: dict[str, Tensor]) -> None:
        """Store contiguous `tensors` under `key`, if the cache has space."""
        self.cache.put(key, safetensors.torch.save(tensors))
