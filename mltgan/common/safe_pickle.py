"""Loads the pickles of AttnGAN and DM-GAN datasets without executing code from them.

`pickle.load` calls any function that a file names, and NumPy's own unpickling trusts the file's dtype and shape.
"""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mltgan.common.errors import InvalidFileError

NUMERIC_TYPE_CODES = {"i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"}


class _DtypeStub:
    """Replaces `numpy.dtype`, and accepts only integer and floating-point types."""

    def __init__(self, type_code: str, *_flags: object) -> None:
        if type_code not in NUMERIC_TYPE_CODES:
            raise pickle.UnpicklingError(f"it contains NumPy values of type {type_code!r}")
        self.type_code = type_code
        self.byte_order = "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = ">" if state[1] == ">" else "<"

    def decode_values(self, content: str | bytes) -> list[Any]:
        return np.frombuffer(_encode_latin1(content), self.byte_order + self.type_code).tolist()


class _ArrayStub(list[Any]):
    """Replaces a numeric `numpy.ndarray` with a flat list."""

    def __init__(self, *_type_and_shape: object) -> None:
        super().__init__()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, _shape, dtype, _is_fortran, content = state
        self.extend(dtype.decode_values(content))


def _decode_scalar(dtype: _DtypeStub, content: str | bytes) -> Any:
    return dtype.decode_values(content)[0]


def _encode_latin1(content: str | bytes, _encoding: str = "latin1") -> bytes:
    return content.encode("latin1") if isinstance(content, str) else content


_NUMPY_STUBS = {
    ("numpy", "dtype"): _DtypeStub,
    ("numpy", "ndarray"): _ArrayStub,
    ("numpy.core.multiarray", "_reconstruct"): _ArrayStub,
    ("numpy.core.multiarray", "scalar"): _decode_scalar,
    ("_codecs", "encode"): _encode_latin1,
}


class RestrictedUnpickler(pickle.Unpickler):
    """Resolves each `(module, name)` global from `allowed_globals`, and rejects all others."""

    def __init__(self, file: BinaryIO, allowed_globals: Mapping[tuple[str, str], object]) -> None:
        super().__init__(file, encoding="latin1")
        self.allowed_globals = allowed_globals

    def find_class(self, module: str, name: str) -> Any:
        replacement = self.allowed_globals.get((module.replace("numpy._core", "numpy.core"), name))
        if replacement is None:
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return replacement


def load_pickle(path: Path) -> Any:
    """Load lists, dictionaries, strings and numbers from a Python 2 or 3 pickle. NumPy arrays become flat lists."""
    with path.open("rb") as file:
        try:
            return RestrictedUnpickler(file, _NUMPY_STUBS).load()
        except Exception as error:  # A corrupt pickle can raise almost any exception.
            raise InvalidFileError(
                path, f"is not a data-only pickle: {error}. Replace it with a valid copy."
            ) from error
