"""Reads state dicts in torch's format from before 1.6, which the released DM-GAN and FID weights have.

This replaces `torch.load`, which opens that format only with a loader that executes code from the file. A file is five
consecutive pickles, followed by each storage as its element count and its raw data.
"""

import pickle
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mltgan.backbones.state_dicts import StateDict
from mltgan.common.safe_pickle import RestrictedUnpickler

MAGIC_NUMBER = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
HEADER_PICKLE_COUNT = 3  # The magic number, the protocol version and the system information.
STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _TensorView(NamedTuple):
    """A placeholder for a tensor, whose storage comes later in the file."""

    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# What each global that a file may name resolves to. A storage class resolves to its name.
_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor"): lambda *args: _TensorView(*args),
    ("torch._utils", "_rebuild_tensor_v2"): lambda *args: _TensorView(*args[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda view, *_flags: view,
    **{("torch", name): name for name in STORAGE_DTYPES},
    **{("torch.cuda", name): name for name in STORAGE_DTYPES},
}


class _TensorViewUnpickler(RestrictedUnpickler):
    """Unpickles tensors as `_TensorView`, and records the dtype of each storage."""

    def __init__(self, file: BufferedReader) -> None:
        super().__init__(file, _ALLOWED_GLOBALS)
        self.storage_dtypes: dict[str, torch.dtype] = {}

    def persistent_load(self, persistent_id: Any) -> str:
        _, storage_class_name, storage_key, _device, _element_count, view_metadata = persistent_id
        if view_metadata is not None:
            raise pickle.UnpicklingError(f"storage {storage_key} is a view of another storage, which is unsupported")
        self.storage_dtypes[storage_key] = STORAGE_DTYPES[storage_class_name]
        return storage_key


def has_legacy_format(path: Path) -> bool:
    """Return whether the file starts with the legacy format's magic number."""
    with path.open("rb") as file:
        return file.read(len(MAGIC_NUMBER)) == MAGIC_NUMBER


def load_legacy_state_dict(path: Path) -> StateDict:
    """Return the file's state dict, or a training checkpoint's `model` entry. No code from the file is executed."""
    with path.open("rb") as file:
        for _ in range(HEADER_PICKLE_COUNT):
            _TensorViewUnpickler(file).load()
        unpickler = _TensorViewUnpickler(file)
        saved_object = unpickler.load()
        storage_keys = _TensorViewUnpickler(file).load()
        storages = {key: _read_storage(file, unpickler.storage_dtypes[key]) for key in storage_keys}
    views: dict[str, _TensorView] = saved_object.get("model", saved_object)
    return {
        key: storages[view.storage_key].as_strided(view.shape, view.strides, view.offset) for key, view in views.items()
    }


def _read_storage(file: BufferedReader, dtype: torch.dtype) -> Tensor:
    element_count = int.from_bytes(file.read(8), "little")
    storage = torch.empty(element_count, dtype=dtype)
    byte_count = file.readinto(storage.view(torch.uint8).numpy())
    if byte_count != storage.nbytes:
        raise EOFError(f"expected {storage.nbytes} bytes of storage, got {byte_count}")
    return storage
