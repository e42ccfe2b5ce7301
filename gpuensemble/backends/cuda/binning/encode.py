"""Bin a matrix, and copy the bins of a tree's columns to the layout that histograms read."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, FloatPointer, IntPointer
from gpuensemble.backends.cuda.runtime.buffers import allocate
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import WARP, kernel, uint8, unrolled
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.matrix import Matrix, cell, dtype_of, matrix_of, round_down
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size
from gpuensemble.backends.cuda.runtime.transfers import Uploads
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.pages import Pages, blocks_of
from gpuensemble.backends.rules import thresholds
from gpuensemble.backends.rules.splits import N_BINS

BIN_BITS = 8
# A thread bins this many neighbouring columns, so that it uses all it fetches of a row-major X.
COLUMNS_PER_THREAD = 16
# The bins of a row this short stay together, so that one or two fetches bring any of them.
SHORT_ROW_BYTES = 64

# A feature block holds a column for each bank of shared memory, four to an int32 word.
BLOCK_COLUMNS = WARP
WORD_COLUMNS = 4
BLOCK_WORDS = BLOCK_COLUMNS // WORD_COLUMNS
# Its histogram in boosting is indexed [bin][gradient or Hessian][column], on chip and off.
BIN_CELLS = 2 * BLOCK_COLUMNS
BLOCK_CELLS = N_BINS * BIN_CELLS
# The most signed digits in which boosting stores a row's int64 statistic.
MAX_DIGITS = 3


class EdgeTable(NamedTuple):
    """`Edges` on the device, with values of the dtype of X."""

    values: FloatPointer
    start: IntPointer
    features: IntPointer
    n_columns: int


class ColumnBins(NamedTuple):
    """The `BinnedMatrix` of a dense matrix."""

    bins: IntPointer  # uint8 (n_columns, n_rows)
    n_rows: int
    n_columns: int
    is_sparse: bool = False


class StridedBins(NamedTuple):
    """Bins of one byte or two, the low one first, so that one kernel serves both widths."""

    data: IntPointer  # uint8
    row_step: int  # in bytes, like `column_step`
    column_step: int
    n_bytes: int


class FeatureBlocks(NamedTuple):
    """The bins of one tree's columns, row by row."""

    words: IntPointer  # int32 (n_blocks, n_rows, BLOCK_WORDS)
    columns: IntPointer  # int64 (n_columns,)
    n_columns: int
    n_blocks: int


def encode(gpu: Gpu, X: Array, edges: Edges, is_pinned: bool = False) -> ColumnBins:
    n_rows, n_columns = X.shape[0], len(edges.features)
    bins = allocate(gpu, (n_columns, n_rows), "uint8", is_pinned)
    _write_bins(gpu, X, edges, StridedBins(bins, 1, n_rows, 1))
    return ColumnBins(bins, n_rows, n_columns)


def encode_for_gathers(gpu: Gpu, X: Array, edges: Edges, is_pinned: bool = False) -> StridedBins:
    """Bin X for readers that want a few columns of scattered rows."""
    n_rows, n_columns = X.shape[0], len(edges.features)
    n_bytes = edges.bin_dtype().itemsize
    data = allocate(gpu, (n_rows * n_columns * n_bytes,), "uint8", is_pinned)
    if n_columns * n_bytes <= SHORT_ROW_BYTES:
        binned = StridedBins(data, n_columns * n_bytes, n_bytes, n_bytes)
    else:
        binned = StridedBins(data, n_bytes, n_rows * n_bytes, n_bytes)
    _write_bins(gpu, X, edges, binned)
    return binned


def edge_table(gpu: Gpu, edges: Edges, dtype: np.dtype) -> EdgeTable:
    arrays = round_down(edges.values, dtype), edges.start, edges.features
    values, start, features = (gpu.upload(np.ascontiguousarray(array)) for array in arrays)
    return EdgeTable(values, start, features, len(edges.features))


def _write_bins(gpu: Gpu, X: Array, edges: Edges, binned: StridedBins) -> None:
    table_for = cache(partial(edge_table, gpu, edges))

    def write(first: int, block: Array) -> None:
        table = table_for(dtype_of(block))
        n_items = block.shape[0] * -(-table.n_columns // COLUMNS_PER_THREAD)
        launch_over(gpu, find_bins, n_items, matrix_of(gpu, block), table, binned, first, n_items)()

    if not isinstance(X, Pages):
        write(0, X)
        return
    with Uploads() as uploads:
        for first, block in blocks_of(X, lambda rows: uploads.send([rows])[0], gpu.chunk_bytes()):
            write(first, block)


def bin_of(table: EdgeTable, column: int, value: float) -> int:
    start = table.start[column]
    return thresholds.bin_of(table.values, start, table.start[column + 1] - start, value)


def strided_bin(binned: StridedBins, row: int, column: int) -> int:
    at = row * binned.row_step + column * binned.column_step
    index = binned.data[at]
    if binned.n_bytes == 2:
        index |= binned.data[at + 1] << BIN_BITS
    return index


@kernel(threads=256)
def find_bins(
    X: Matrix, table: EdgeTable, binned: StridedBins, first_row: int, n_items: int
) -> None:
    for item in range(grid_index(), n_items, grid_size()):
        row = item % X.n_rows
        first = item // X.n_rows * COLUMNS_PER_THREAD
        for column in range(first, min(first + COLUMNS_PER_THREAD, table.n_columns)):
            index = bin_of(table, column, cell(X, row, table.features[column]))
            at = (first_row + row) * binned.row_step + column * binned.column_step
            binned.data[at] = uint8(index)
            if binned.n_bytes == 2:
                binned.data[at + 1] = uint8(index >> BIN_BITS)


@kernel(threads=256)
def fill_blocks(binned: ColumnBins, blocks: FeatureBlocks) -> None:
    for item in range(grid_index(), blocks.n_blocks * binned.n_rows, grid_size()):
        row = item % binned.n_rows
        first = item // binned.n_rows * BLOCK_COLUMNS
        for word in unrolled(BLOCK_WORDS):
            packed = 0
            for byte in unrolled(WORD_COLUMNS):
                position = first + word * WORD_COLUMNS + byte
                if position < blocks.n_columns:
                    index = binned.bins[blocks.columns[position] * binned.n_rows + row]
                    packed |= index << (byte * BIN_BITS)
            blocks.words[item * BLOCK_WORDS + word] = packed
