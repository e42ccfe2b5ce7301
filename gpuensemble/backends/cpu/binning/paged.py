"""The bins of streamed rows, which may lie in a mapped file of which only a *window* is held."""

from collections.abc import Iterator

import numpy as np

from gpuensemble.backends import spill
from gpuensemble.backends.cpu.binning import columns as storage
from gpuensemble.backends.cpu.binning.columns import (
    BLOCK,
    BinnedMatrix,
    Binner,
    RowRange,
    make_stage,
    mapping_bytes,
)
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.protocol import memory
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.pages import Pages, blocks_of


class PagedBins(BinnedMatrix):
    budget: memory.MemoryBudget

    def __init__(self, X: Pages, binner: Binner, edges: Edges, in_file: bool) -> None:
        n_rows, self.budget = X.shape[0], X.budget
        if not in_file:
            super().__init__(blocks_of(X, np.asarray), n_rows, binner, edges)
            return
        self.n_rows, self.n_bins, dtype = n_rows, edges.n_bins(), edges.bin_dtype()
        shape = len(self.n_bins), storage.padded_length(n_rows)
        self.columns = spill.mapped(shape, dtype, X.budget.folder)
        size = max((X.budget.limit or storage.UNLIMITED_BYTES) // 4, storage.STAGE_BYTES)
        stage = make_stage(shape[0], n_rows, dtype, min(size, storage.LARGEST_STAGE_BYTES))
        for begin, end in storage.staged(X, binner, stage):
            spill.write(self.columns[:, begin:end], stage[:, : end - begin])

    def keep_within(self, window: int) -> None:
        """From now on hold at most that many bytes of the columns."""
        if self.columns.nbytes <= window:
            self.window = None
            return
        self.window = window
        if not spill.is_mapped(self.columns):
            in_memory = self.columns
            self.columns = spill.mapped(in_memory.shape, in_memory.dtype, self.budget.folder)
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

    def row_ranges(self, used: np.ndarray) -> Iterator[RowRange]:
        """All rows of the ascending columns `used`, as many at a time as may be read."""
        whole, length = self.whole(), self.n_rows
        if self.window is None:
            yield whole
            return
        if self._count_fitting(used) < len(used):
            length = (self.window // len(used) - mapping_bytes(0)) // BLOCK * BLOCK
            # Mapping a piece to read a sliver of it would cost more than a copy.
            if length < memory.PIECE_BYTES // 8:
                yield from self._copied(used)
                return
        for begin in range(0, self.n_rows, length):
            yield whole._replace(offset=begin, begin=begin, end=min(begin + length, self.n_rows))
            spill.release(self.columns)

    def _copied(self, used: np.ndarray) -> Iterator[RowRange]:
        stage = make_stage(len(used), self.n_rows, self.columns.dtype, storage.STAGE_BYTES)
        places = np.zeros(len(self.columns), dtype=np.int64)
        places[used] = np.arange(len(used))
        length = stage.shape[1] - buffers.CACHE_LINE
        for begin in range(0, self.n_rows, length):
            lines = self.columns[:, begin : begin + length]
            spill.read(lines, used, stage[:, : lines.shape[1]])
            yield RowRange(stage, places, 0, begin, min(begin + length, self.n_rows))

    def _count_fitting(self, used: np.ndarray) -> int:
        """How many of the first columns lie in no more pieces than the window holds."""
        if self.window is None:
            return len(used)
        size = self.columns.strides[0]
        first, stop = used * size // memory.PIECE_BYTES, -(-(used + 1) * size // memory.PIECE_BYTES)
        n_new = stop - np.maximum(first, np.append(0, stop[:-1]))
        return int(np.searchsorted(np.cumsum(n_new), self.window // memory.PIECE_BYTES, "right"))
