"""Bin a matrix, and copy the bins of a tree's columns to the layout that histograms read."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.jit.language import WARP, Pointer, int32, kernel, uint8, unrolled
from gpuensemble.backends.cuda.jit.launch import launch_over
from gpuensemble.backends.cuda.matrix import Matrix, cell, matrix_of, round_down
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.cuda.threads import grid_index, grid_size
from gpuensemble.backends.protocol import Array
from gpuensemble.backends.rules.splits import LAST_BIN, MISSING_BIN

BIN_BITS = 8
# A thread bins this many neighbouring columns, so that it uses all it fetches of a row-major X.
COLUMNS_PER_THREAD = 16
# The bins of a row this short stay together, so that one or two fetches bring any of them.
SHORT_ROW_BYTES = 64

# A tile holds a column for each bank of shared memory, four to an int32 word.
TILE_COLUMNS = WARP
WORD_COLUMNS = 4
TILE_WORDS = TILE_COLUMNS // WORD_COLUMNS


class ColumnCodes(NamedTuple):
    """This backend's `Codes`."""

    bins: Pointer  # uint8 (n_features, n_rows)
    n_rows: int
    n_features: int


class StridedCodes(NamedTuple):
    """Bins of one byte or two, the low one first, so that one kernel serves both widths."""

    data: Pointer  # uint8
    row_step: int  # in bytes, like `column_step`
    column_step: int
    n_bytes: int


class Tiles(NamedTuple):
    """The bins of one tree's columns, row by row."""

    words: Pointer  # int32 (n_tiles, n_rows, TILE_WORDS)
    columns: Pointer  # int64 (n_columns,)
    n_columns: int
    n_tiles: int


def encode(gpu: Gpu, X: Array, edges: np.ndarray) -> ColumnCodes:
    n_rows, n_features = X.shape
    bins = gpu.xp.empty((n_features, n_rows), dtype=gpu.xp.uint8, device=gpu.device)
    _write_codes(gpu, X, edges, StridedCodes(bins, 1, n_rows, 1))
    return ColumnCodes(bins, n_rows, n_features)


def encode_for_gathers(gpu: Gpu, X: Array, edges: np.ndarray) -> StridedCodes:
    """Bin X for readers that want a few columns of scattered rows."""
    n_rows, n_features = X.shape
    n_bytes = 1 if edges.shape[1] <= LAST_BIN else 2
    data = gpu.xp.empty(X.size * n_bytes, dtype=gpu.xp.uint8, device=gpu.device)
    if n_features * n_bytes <= SHORT_ROW_BYTES:
        codes = StridedCodes(data, n_features * n_bytes, n_bytes, n_bytes)
    else:
        codes = StridedCodes(data, n_bytes, n_rows * n_bytes, n_bytes)
    _write_codes(gpu, X, edges, codes)
    return codes


def _write_codes(gpu: Gpu, X: Array, edges: np.ndarray, codes: StridedCodes) -> None:
    table = gpu.upload(np.ascontiguousarray(round_down(edges, gpu.layout(X).dtype)))
    n_items = X.shape[0] * -(-X.shape[1] // COLUMNS_PER_THREAD)
    launch_over(gpu, find_bins, n_items, matrix_of(gpu, X), table, edges.shape[1], codes, n_items)()


def code_at(codes: StridedCodes, row: int, column: int) -> int:
    place = row * codes.row_step + column * codes.column_step
    code = codes.data[place]
    if codes.n_bytes == 2:
        code |= codes.data[place + 1] << BIN_BITS
    return code


@kernel(threads=256)
def find_bins(X: Matrix, edges: Pointer, width: int, codes: StridedCodes, n_items: int) -> None:
    for item in range(grid_index(), n_items, grid_size()):
        row = item % X.n_rows
        first = item // X.n_rows * COLUMNS_PER_THREAD
        for column in range(first, min(first + COLUMNS_PER_THREAD, X.n_columns)):
            value = cell(X, row, column)
            column_edges = edges + column * width
            # The last edge is infinite, so fewer than `width` lie below the value.
            n_below = int32(0)
            length = int32(width)
            while length > 1:
                half = int32(length >> 1)
                if column_edges[n_below + half - 1] < value:
                    n_below += half
                length -= half
            code = n_below + 1 if value == value else MISSING_BIN
            place = row * codes.row_step + column * codes.column_step
            codes.data[place] = uint8(code)
            if codes.n_bytes == 2:
                codes.data[place + 1] = uint8(code >> BIN_BITS)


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
