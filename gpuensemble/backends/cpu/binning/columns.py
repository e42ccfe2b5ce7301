"""Columns of bins in memory, and the buffers through which `paged` moves them to a file."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import DType
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.protocol import memory
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.pages import Pages, blocks_of

# Rows that are handled together. Columns of bin indices are padded to a multiple of it.
BLOCK = 256
# Bins pass to and from a file through a *stage* of this size. Binning takes a larger one if it may.
STAGE_BYTES = 8 << 20
LARGEST_STAGE_BYTES = 64 << 20
# A column's tables for binning, and a block of it on the stage.
COLUMN_BYTES = 8 << 10
# Without a limit, a streamed fit keeps this many bytes of bins in memory, and maps the others.
UNLIMITED_BYTES = 2 << 30

# Writes the bins of some rows to columns[:, first_row:], given those three.
Binner = Callable[[np.ndarray, np.ndarray, int], None]


class RowRange(NamedTuple):
    """Where the rows from `begin` to `end` of some columns can be read, in whole blocks."""

    columns: np.ndarray
    places: np.ndarray  # int64 by column: its row of `columns`
    offset: int  # of row `begin` in one of those
    begin: int
    end: int


def padded_length(n_rows: int) -> int:
    """Whole blocks, and an odd number of cache lines so that columns use different cache sets."""
    return -(-n_rows // BLOCK) * BLOCK + buffers.CACHE_LINE


def fixed_bytes(n_columns: int) -> int:
    """What is held beside the bins and their window: two stages, and the tables."""
    return 2 * STAGE_BYTES + n_columns * COLUMN_BYTES


def mapping_bytes(size: int) -> int:
    """The most that reading so many consecutive bytes of a file brings into the process."""
    return size + 2 * memory.PIECE_BYTES


def make_stage(n_columns: int, n_rows: int, dtype: DType, size: int) -> np.ndarray:
    # Narrow rows count as if they had a word, since their numbers may be listed beside them.
    n_blocks = max(size // (BLOCK * max(n_columns * np.dtype(dtype).itemsize, 8)), 1)
    return buffers.empty((n_columns, padded_length(min(max(n_rows, 1), n_blocks * BLOCK))), dtype)


def staged(X: np.ndarray | Pages, binner: Binner, stage: np.ndarray) -> Iterator[tuple[int, int]]:
    """Fill the stage with the bins of X again and again. Yields the rows that it holds."""
    length, begin, filled = stage.shape[1] - buffers.CACHE_LINE, 0, 0
    for _, block in blocks_of(X, np.asarray):
        while len(block) > 0:
            some, block = block[: length - filled], block[length - filled :]
            binner(some, stage, filled)
            filled += len(some)
            if filled == length or begin + filled == X.shape[0]:
                yield begin, begin + filled
                begin, filled = begin + filled, 0


class BinnedMatrix:
    """The bins of a dense matrix, column by column."""

    budget: memory.MemoryBudget | None = None  # only streamed rows have one
    window: int | None = None  # the bytes of a file that may be in the process; None if all may

    def __init__(
        self, blocks: Iterable[tuple[int, np.ndarray]], n_rows: int, binner: Binner, edges: Edges
    ) -> None:
        """`blocks` are consecutive rows, each with the index of its first."""
        self.n_rows, self.n_bins = n_rows, edges.n_bins()
        self.columns = buffers.empty((len(self.n_bins), padded_length(n_rows)), edges.bin_dtype())
        self.columns[:, n_rows:] = 0
        for first, block in blocks:
            binner(block, self.columns, first)

    def with_columns(self, columns: np.ndarray, n_bins: np.ndarray) -> "BinnedMatrix":
        """Other columns of the same rows, in memory."""
        other = copy(self)
        other.columns, other.n_bins = columns, n_bins
        return other

    def whole(self) -> RowRange:
        return RowRange(self.columns, np.arange(len(self.columns)), 0, 0, self.n_rows)

    # `PagedBins` documents these, which have nothing to do for rows in memory.

    def keep_within(self, window: int) -> None: ...

    def release(self) -> None: ...

    def groups(self, used: np.ndarray) -> Iterator[np.ndarray]:
        if len(used) > 0:
            yield used

    def row_ranges(self, used: np.ndarray) -> Iterator[RowRange]:
        yield self.whole()
