"""Bin a matrix, and copy the bins of a tree's columns to the layout that histograms read."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.jit.language import WARP, Pointer, kernel, uint8, unrolled
from gpuensemble.backends.cuda.jit.launch import launch_over
from gpuensemble.backends.cuda.matrix import Matrix, cell, matrix_of, round_down
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.cuda.threads import grid_index, grid_size
from gpuensemble.backends.protocol import Array
from gpuensemble.backends.rules.splits import LAST_BIN, MISSING_BIN

BIN_BITS = 8
# A thread bins this many neighbouring columns, so that it uses all it fetches of a row-major X.
COLUMNS_PER_THREAD = 16

# A tile holds a column for each bank of shared memory, four to an int32 word.
TILE_COLUMNS = WARP
WORD_COLUMNS = 4
TILE_WORDS = TILE_COLUMNS // WORD_COLUMNS


class ColumnCodes(NamedTuple):
    """This backend's `Codes`."""

    bins: Pointer  # uint8 (n_features, n_rows)
    n_rows: int
    n_features: int


class Tiles(NamedTuple):
    """The bins of one tree's columns, row by row."""

    words: Pointer  # int32 (n_tiles, n_rows, TILE_WORDS)
    columns: Pointer  # int64 (n_columns,)
    n_columns: int
    n_tiles: int


def encode(gpu: Gpu, X: Array, edges: np.ndarray) -> ColumnCodes:
    n_rows, n_features = X.shape
    bins = gpu.xp.empty((n_features, n_rows), dtype=gpu.xp.uint8, device=gpu.device)
    table = gpu.upload(np.ascontiguousarray(round_down(edges, gpu.layout(X).dtype)))
    n_items = n_rows * -(-n_features // COLUMNS_PER_THREAD)
    launch_over(gpu, find_bins, n_items, matrix_of(gpu, X), table, bins, n_items)()
    return ColumnCodes(bins, n_rows, n_features)


@kernel(threads=256)
def find_bins(X: Matrix, edges: Pointer, bins: Pointer, n_items: int) -> None:
    for item in range(grid_index(), n_items, grid_size()):
        row = item % X.n_rows
        first = item // X.n_rows * COLUMNS_PER_THREAD
        for column in range(first, min(first + COLUMNS_PER_THREAD, X.n_columns)):
            value = cell(X, row, column)
            column_edges = edges + column * LAST_BIN
            n_below = 0
            for halving in unrolled(BIN_BITS):
                step = 1 << (BIN_BITS - 1 - halving)
                if column_edges[n_below + step - 1] < value:
                    n_below += step
            bins[column * X.n_rows + row] = uint8(n_below + 1 if value == value else MISSING_BIN)


@kernel(threads=256)
def fill_tiles(codes: ColumnCodes, tiles: Tiles) -> None:
    for item in range(grid_index(), tiles.n_tiles * codes.n_rows, grid_size()):
        row = item % codes.n_rows
        first = item // codes.n_rows * TILE_COLUMNS
        for word in unrolled(TILE_WORDS):
            packed = 0
            for byte in unrolled(WORD_COLUMNS):
                position = first + word * WORD_COLUMNS + byte
                if position < tiles.n_columns:
                    code = codes.bins[tiles.columns[position] * codes.n_rows + row]
                    packed |= code << (byte * BIN_BITS)
            tiles.words[item * TILE_WORDS + word] = packed
