"""Perceptual fingerprints: 15 bytes per image that change little when it is re-encoded or rescaled.

A fingerprint holds the image's mean color and 12 low-frequency DCT coefficients as int8. The coefficients keep their
magnitudes, unlike the sign bits of a perceptual hash, which are noise for a flat or symmetric image.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from PIL import Image

FINGERPRINT_BYTES = 15
MAX_MATCH_DISTANCE = 6  # Euclidean. docs/training.md gives the measured rates of misses and false matches.

# Frozen: model files store fingerprints, so another value of any constant below would make their images unknown.
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
# The (channel, vertical frequency, horizontal frequency) of each byte, starting with the three channel means.
_COEFFICIENTS = (
    *((0, 0, 0), (1, 0, 0), (2, 0, 0)),
    *((0, 0, 1), (0, 1, 0), (0, 1, 1), (0, 0, 2), (0, 2, 0), (0, 1, 2), (0, 2, 1), (0, 2, 2), (0, 0, 3), (0, 3, 0)),
    *((1, 1, 0), (2, 1, 0)),
)
_CHANNELS, _VERTICAL_FREQUENCIES, _HORIZONTAL_FREQUENCIES = np.array(_COEFFICIENTS).T
_GAINS = np.array([1] * 3 + [3] * 12)  # Quantization steps per 8-bit intensity level.
_OFFSETS = np.array([128] + [0] * 14)
_FREQUENCY_COUNT = 4
# The fraction of each side that is ignored at each edge, where a JPEG's padding amplifies a one-pixel frame.
_MARGIN = 1 / 32
_MIN_REDUCED_SIZE = 64  # In pixels. A larger image is reduced first, for speed.

type Box = tuple[float, float, float, float]


@lru_cache(maxsize=1024)
def _integrate_cosines(pixel_count: int, start: float, end: float) -> np.ndarray:
    """Return float32 [frequency, pixel]: each pixel's integral of the DCT basis on [start, end], less the margins."""
    positions = (np.arange(pixel_count + 1) - start) / (end - start)
    edges = np.clip((positions - _MARGIN) / (1 - 2 * _MARGIN), 0, 1)
    frequencies = np.arange(_FREQUENCY_COUNT)[:, None]
    integrals = np.diff(edges * np.sinc(frequencies * edges))
    integrals[1:] *= np.sqrt(2)
    return integrals.astype(np.float32)


def compute_fingerprint(rgb_image: Image.Image, box: Box | None = None) -> bytes:
    """Return the `FINGERPRINT_BYTES` bytes of an upright RGB image, or of its region (left, top, right, bottom)."""
    factor = max(1, min(rgb_image.size) // _MIN_REDUCED_SIZE)
    left, top, right, bottom = (edge / factor for edge in box or (0, 0, *rgb_image.size))
    pixels = np.asarray(rgb_image.reduce(factor), np.float32)
    height, width, _ = pixels.shape
    rows = _integrate_cosines(height, top, bottom) @ pixels.reshape(height, -1)
    dct = _integrate_cosines(width, left, right) @ rows.reshape(-1, width, 3) @ _RGB_TO_YCBCR.T
    values = _GAINS * dct[_VERTICAL_FREQUENCIES, _HORIZONTAL_FREQUENCIES, _CHANNELS] - _OFFSETS
    return values.round().clip(-128, 127).astype(np.int8).tobytes()


def stack_fingerprints(fingerprints: Iterable[bytes]) -> np.ndarray:
    """Return int8 [count, FINGERPRINT_BYTES]."""
    return np.frombuffer(b"".join(fingerprints), np.int8).reshape(-1, FINGERPRINT_BYTES)


def deduplicate_fingerprints(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of `fingerprints`, sorted by their bytes, and the index of each first occurrence."""
    rows = np.ascontiguousarray(fingerprints).view(f"V{FINGERPRINT_BYTES}").ravel()
    _, first_indices = np.unique(rows, return_index=True)
    return fingerprints[first_indices], first_indices


def find_matches(queries: np.ndarray, references: np.ndarray, count: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Find the `count` nearest distinct references within `MAX_MATCH_DISTANCE` of each query, in linear memory.

    Returns:
        The distances and the indices into `references`, both [len(queries), count] and nearest first. A missing match
        has an infinite distance and the index `len(references)`. Of equal references, the first is returned.
    """
    from scipy.spatial import KDTree  # It is slow to import, and sampling does not need it.

    distinct_references, first_indices = deduplicate_fingerprints(references)
    # The bound is exclusive, and a squared distance is an integer.
    upper_bound = np.sqrt(MAX_MATCH_DISTANCE**2 + 0.5)
    tree = KDTree(distinct_references)
    distances, indices = tree.query(queries, list(range(1, count + 1)), distance_upper_bound=upper_bound)
    return distances, np.append(first_indices, len(references))[indices]
