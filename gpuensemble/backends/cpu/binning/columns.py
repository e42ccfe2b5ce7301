"""Columns of bins, in memory or in a mapped file of which the process holds only a *window*."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import DType
from gpuensemble.backends import spill
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.pages import Budget, Pages, blocks_of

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


class Stretch(NamedTuple):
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
    return size + 2 * spill.PIECE_BYTES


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

    def __init__(self, X: np.ndarray | Pages, binner: Binner, edges: Edges, in_file: bool) -> None:
        n_rows, n_bins, dtype = X.shape[0], edges.n_bins(), edges.bin_dtype()
        self.n_rows, self.n_bins = n_rows, n_bins
        self.budget = X.budget if isinstance(X, Pages) else None
        # The bytes of a file that may be in the process at once. None if all columns may.
        self.window: int | None = None
        shape, (limit, folder, *_) = (len(n_bins), padded_length(n_rows)), self.budget or Budget()
        if not in_file:
            self.columns = buffers.empty(shape, dtype)
            self.columns[:, n_rows:] = 0
            for first, block in blocks_of(X, np.asarray):
                binner(block, self.columns, first)
            return
        self.columns = spill.mapped(shape, dtype, folder)
        size = min(max((limit or UNLIMITED_BYTES) // 4, STAGE_BYTES), LARGEST_STAGE_BYTES)
        stage = make_stage(len(n_bins), n_rows, dtype, size)
        for begin, end in staged(X, binner, stage):
            spill.write(self.columns[:, begin:end], stage[:, : end - begin])

    def with_columns(self, columns: np.ndarray, n_bins: np.ndarray) -> "BinnedMatrix":
        """Other columns of the same rows, in memory."""
        other = copy(self)
        other.columns, other.n_bins = columns, n_bins
        return other

    def keep_within(self, window: int) -> None:
        """From now on hold at most that many bytes of the columns."""
        if self.columns.nbytes <= window:
            self.window = None
            return
        self.window = window
        if not spill.is_mapped(self.columns):
            folder = (self.budget or Budget()).folder
            in_memory = self.columns
            self.columns = spill.mapped(in_memory.shape, in_memory.dtype, folder)
            spill.write(self.columns, in_memory)

    def groups(self, used: np.ndarray) -> Iterator[np.ndarray]:
        """The ascending columns `used`, as many at a time as may be read whole, or else one."""
        while len(used) > 0:
            n = max(self._count_fitting(used), 1)
            yield used[:n]
            used = used[n:]
            self.release()

    def release(self) -> None:
        """Drop what has been read of the file, unless all of it may stay."""
        if self.window is not None:
            spill.release(self.columns)

    def whole(self) -> Stretch:
        return Stretch(self.columns, np.arange(len(self.columns)), 0, 0, self.n_rows)

    def stretches(self, used: np.ndarray) -> Iterator[Stretch]:
        """All rows of the ascending columns `used`, as many at a time as may be read."""
        stretch, length = self.whole(), self.n_rows
        if self.window is None:
            yield stretch
            return
        if self._count_fitting(used) < len(used):
            length = (self.window // len(used) - mapping_bytes(0)) // BLOCK * BLOCK
            # Mapping a piece to read a sliver of it would cost more than a copy.
            if length < spill.PIECE_BYTES // 8:
                yield from self._copied(used)
                return
        for begin in range(0, self.n_rows, length):
            yield stretch._replace(offset=begin, begin=begin, end=min(begin + length, self.n_rows))
            spill.release(self.columns)

    def _copied(self, used: np.ndarray) -> Iterator[Stretch]:
        stage = make_stage(len(used), self.n_rows, self.columns.dtype, STAGE_BYTES)
        places = np.zeros(len(self.columns), dtype=np.int64)
        places[used] = np.arange(len(used))
        length = stage.shape[1] - buffers.CACHE_LINE
        for begin in range(0, self.n_rows, length):
            lines = self.columns[:, begin : begin + length]
            spill.read(lines, used, stage[:, : lines.shape[1]])
            yield Stretch(stage, places, 0, begin, min(begin + length, self.n_rows))

    def _count_fitting(self, used: np.ndarray) -> int:
        """How many of the first columns lie in no more pieces than the window holds."""
        if self.window is None:
            return len(used)
        size = self.columns.strides[0]
        first, stop = used * size // spill.PIECE_BYTES, -(-(used + 1) * size // spill.PIECE_BYTES)
        n_new = stop - np.maximum(first, np.append(0, stop[:-1]))
        return int(np.searchsorted(np.cumsum(n_new), self.window // spill.PIECE_BYTES, "right"))
