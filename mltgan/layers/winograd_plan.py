"""Divides a Winograd convolution into blocks of tiles, and builds the transforms of each block as sparse matrices.

Channels-last features are a matrix [pixels, channels]. Padding, tiling, cropping and the Winograd transforms are linear
maps of its rows, so together they are a product with one sparse matrix per axis.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mltgan.layers.toom_cook import OUTPUT_TILE_SIZE_BY_KERNEL_SIZE, build_axis_algorithm

# Enough for efficient matrix products, and few enough that a block's transformed tiles stay in the CPU cache.
TILES_PER_BLOCK = 256
MAX_CACHED_PLANS = 256


class AxisGeometry(NamedTuple):
    """What determines a convolution's transforms along one axis."""

    input_size: int
    kernel_size: int
    padding: int
    upsample: bool

    @property
    def output_size(self) -> int:
        return self.input_size * (2 if self.upsample else 1) + 2 * self.padding - self.kernel_size + 1

    @property
    def tile_count(self) -> int:
        return math.ceil(self.output_size / OUTPUT_TILE_SIZE_BY_KERNEL_SIZE[self.kernel_size])


class SparseMatrix:
    """A float32 matrix in CSR form, built from the coordinates and values of its nonzero elements.

    SciPy has one, but its import would add a quarter of a second to every `mltgan sample`.
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> None:
        order = rows.argsort(kind="stable")
        self.shape = shape
        self.offsets = np.searchsorted(rows[order], np.arange(shape[0] + 1)).astype(np.int32)
        self.columns = columns[order].astype(np.int32)
        self.values = values[order].astype(np.float32)

    @cached_property
    def transposed(self) -> SparseMatrix:
        rows = np.repeat(np.arange(self.shape[0]), np.diff(self.offsets))
        return SparseMatrix(self.columns, rows, self.values, (self.shape[1], self.shape[0]))

    def multiply(self, dense: Tensor) -> Tensor:
        """Return `self @ dense`. `embedding_bag` computes it in one vectorized pass over the result."""
        columns, offsets, values = map(torch.from_numpy, (self.columns, self.offsets, self.values))
        return functional.embedding_bag(
            columns, dense, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        )


class TileTransform(NamedTuple):
    """A linear map between the pixels of some image rows and the Winograd domain."""

    image_rows: slice
    product_count: int
    passes: Sequence[SparseMatrix]

    def apply(self, pixels: Tensor) -> Tensor:
        """Map `image_rows` of `pixels` [images, height, width, channels] to [products, tiles, channels]."""
        result = pixels[:, self.image_rows].flatten(0, 2).contiguous()
        for matrix in self.passes:
            result = matrix.multiply(result)
        return result.unflatten(0, (self.product_count, -1))

    def apply_transposed(self, tiles: Tensor) -> Tensor:
        """Map `tiles` [products, tiles, channels] to the pixels of `image_rows`, as [pixels, channels]."""
        result = tiles.flatten(0, 1)
        for matrix in reversed(self.passes):
            result = matrix.transposed.multiply(result)
        return result


class Block(NamedTuple):
    """Tiles that are transformed and multiplied together: some whole images, or some rows of one image."""

    input_transform: TileTransform  # B^T
    output_transform: TileTransform  # A


def _build_kronecker_product(factors: Sequence[np.ndarray], row_positions: np.ndarray | None = None) -> SparseMatrix:
    """Return the Kronecker product of dense `factors`, with row i moved to `row_positions[i]`."""
    rows = columns = np.zeros(1, np.int64)
    values = np.ones(1)
    for factor in factors:
        factor_rows, factor_columns = factor.nonzero()
        rows = np.add.outer(rows * factor.shape[0], factor_rows).ravel()
        columns = np.add.outer(columns * factor.shape[1], factor_columns).ravel()
        values = np.outer(values, factor[factor_rows, factor_columns]).ravel()
    shape = math.prod(factor.shape[0] for factor in factors), math.prod(factor.shape[1] for factor in factors)
    return SparseMatrix(rows if row_positions is None else row_positions[rows], columns, values, shape)


def _tile_axis(geometry: AxisGeometry) -> tuple[np.ndarray, np.ndarray]:
    """Return B^T and A for a whole axis, each as [products, tiles, pixels]."""
    algorithm = build_axis_algorithm(geometry.kernel_size, geometry.upsample)

    def repeat_matrix(matrix: np.ndarray, stride: int) -> np.ndarray:
        product_count, tile_size = matrix.shape
        repeated = np.zeros((product_count, geometry.tile_count, stride * (geometry.tile_count - 1) + tile_size))
        for tile_index in range(geometry.tile_count):
            repeated[:, tile_index, stride * tile_index : stride * tile_index + tile_size] = matrix
        return repeated

    # Dropping the columns outside the image is zero padding for the input, and cropping for the output.
    input_matrix = repeat_matrix(algorithm.input_matrix, algorithm.input_stride)[..., geometry.padding :]
    output_matrix = repeat_matrix(algorithm.output_matrix.T, len(algorithm.output_matrix))
    return input_matrix[..., : geometry.input_size], output_matrix[..., : geometry.output_size]


def _combine_axes(vertical: np.ndarray, horizontal: np.ndarray, image_count: int) -> TileTransform:
    """Return the transform of `image_count` images, from those of their axes, each [products, tiles, pixels]."""
    (used_rows,) = vertical.any((0, 1)).nonzero()
    image_rows = slice(int(used_rows[0]), int(used_rows[-1]) + 1)
    vertical_matrix = np.concatenate(vertical[..., image_rows])
    horizontal_matrix = np.concatenate(horizontal)
    # The Kronecker product's rows are ordered by image and then by axis. The matrix products need [products, tiles].
    shape = (len(vertical), len(horizontal), image_count, vertical.shape[1], horizontal.shape[1])
    row_positions = np.arange(math.prod(shape)).reshape(shape).transpose(2, 0, 3, 1, 4).ravel()
    images = np.eye(image_count)
    if len(vertical) == 1 or len(horizontal) == 1:  # A separate pass for a kernel size of 1 would only copy.
        passes = [_build_kronecker_product([images, vertical_matrix, horizontal_matrix], row_positions)]
    else:
        passes = [
            _build_kronecker_product([images, vertical_matrix, np.eye(horizontal.shape[2])]),
            _build_kronecker_product([images, np.eye(len(vertical_matrix)), horizontal_matrix], row_positions),
        ]
    return TileTransform(image_rows, len(vertical) * len(horizontal), passes)


@lru_cache(MAX_CACHED_PLANS)
def _plan_blocks(vertical: AxisGeometry, horizontal: AxisGeometry, image_count: int, block_count: int) -> list[Block]:
    """Divide the tile rows of `image_count` images into `block_count` blocks."""
    vertical_input, vertical_output = _tile_axis(vertical)
    horizontal_input, horizontal_output = _tile_axis(horizontal)
    blocks = []
    for tile_rows in np.array_split(np.arange(vertical.tile_count), block_count):
        input_transform = _combine_axes(vertical_input[:, tile_rows], horizontal_input, image_count)
        output_transform = _combine_axes(vertical_output[:, tile_rows], horizontal_output, image_count)
        blocks.append(Block(input_transform, output_transform))
    return blocks


def iter_blocks(batch_size: int, vertical: AxisGeometry, horizontal: AxisGeometry) -> Iterator[tuple[slice, Block]]:
    """Yield the blocks of a batch, each with the slice of its images. A block has about `TILES_PER_BLOCK` tiles."""
    blocks_per_image = vertical.tile_count * horizontal.tile_count / TILES_PER_BLOCK
    block_count = min(vertical.tile_count, max(1, round(blocks_per_image)))
    group_count = max(1, round(batch_size * min(1, blocks_per_image)))
    group_size = math.ceil(batch_size / group_count)
    for start in range(0, batch_size, group_size):
        image_count = min(group_size, batch_size - start)
        for block in _plan_blocks(vertical, horizontal, image_count, block_count):
            yield slice(start, start + image_count), block
