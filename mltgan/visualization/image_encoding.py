"""Encodes PIL images as PNG bytes and data URLs, and attaches PNG text metadata."""

import base64
import hashlib
import io
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo, putchunk

from mltgan.common.files import write_bytes
from mltgan.common.paths import OUTPUT_MARKER, find_writable_path

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_RGB_FORMAT = bytes([8, 2, 0, 0, 0])  # 8-bit RGB, the standard compression and filters, and no interlacing.
PNG_UP_FILTER = 2  # Each byte is stored as its difference from the byte above.


class ImageArray(NamedTuple):
    """An image with its PNG metadata. Unlike a PIL image, it is created without a copy and pickled whole."""

    pixels: np.ndarray  # uint8 [height, width, 3]
    metadata: Mapping[str, object]

    def to_pil_image(self) -> Image.Image:
        return attach_png_metadata(Image.fromarray(self.pixels), self.metadata)

    def to_png(self) -> bytes:
        return _encode_pixels(self.pixels, _build_text_chunks(self.metadata))

    def write_png(self, path: Path) -> None:
        """Write the file atomically, without fsync."""
        write_bytes(path, self.to_png(), durable=False)

    def compute_png_digest(self) -> str:
        """Return the SHA-256 of the file that `write_png` writes."""
        return hashlib.sha256(self.to_png()).hexdigest()


def attach_png_metadata(image: Image.Image, metadata: Mapping[Any, object]) -> Image.Image:
    """Add `metadata` to `image.info` and to every PNG file that `image` is saved as. Returns `image` itself."""
    image.info.update(metadata)
    image.encoderinfo = {"pnginfo": _build_text_chunks(metadata)}
    return image


def _build_text_chunks(metadata: Mapping[Any, object]) -> PngInfo:
    text_chunks = PngInfo()
    for key, value in metadata.items():
        # A PNG text chunk can hold neither lone surrogates nor NUL.
        text = str(value).encode(errors="replace").decode().replace("\0", " ")
        text_chunks.add_text(key, text)
    return text_chunks


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as an RGB PNG file, with any text of `attach_png_metadata`."""
    text_chunks = getattr(image, "encoderinfo", {}).get("pnginfo", PngInfo())
    return _encode_pixels(np.asarray(image.convert("RGB")), text_chunks)


def _encode_pixels(pixels: np.ndarray, text_chunks: PngInfo) -> bytes:
    """Return uint8 `pixels` [height, width, 3] as a PNG file.

    Pillow always tries several filters on each row, which limits sampling on a GPU. One filter and Huffman coding alone
    take 40% of its time, for files that are a tenth larger.
    """
    height, width, _ = pixels.shape
    differences = np.diff(pixels.reshape(height, -1), axis=0, prepend=np.uint8(0))
    scanlines = np.insert(differences, 0, PNG_UP_FILTER, axis=1)
    compressor = zlib.compressobj(1, strategy=zlib.Z_HUFFMAN_ONLY)
    buffer = io.BytesIO()
    buffer.write(PNG_SIGNATURE)
    putchunk(buffer, b"IHDR", struct.pack(">II", width, height), PNG_RGB_FORMAT)
    for chunk_type, content, _ in text_chunks.chunks:
        putchunk(buffer, chunk_type, content)
    putchunk(buffer, b"IDAT", compressor.compress(scanlines.tobytes()), compressor.flush())
    putchunk(buffer, b"IEND")
    return buffer.getvalue()


def write_marked_png(default_path: Path, image: Image.Image) -> Path:
    """Write `image` with `OUTPUT_MARKER`, and return its path: `default_path`, unless a user's file is there."""
    path = find_writable_path(default_path)
    write_bytes(path, encode_png(attach_png_metadata(image, {"Software": OUTPUT_MARKER})))
    return path


def encode_data_url(content: bytes, media_type: str) -> str:
    """Return a base64 data URL of `content`, with a `media_type` such as `image/gif`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def to_data_url(image: Image.Image) -> str:
    """Return `image` as a PNG data URL, for the `src` of an HTML <img>."""
    return encode_data_url(encode_png(image), "image/png")
