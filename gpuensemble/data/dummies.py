"""A large frame that is mostly dummies, binned a block at a time.

As one matrix of floats it would take up to eight times its own memory, and making that copy could
take longer than growing the trees.
"""

import sys
from collections.abc import Iterator

import numpy as np

from gpuensemble.aliases import Array, TableLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Cuts
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.data import frames
from gpuensemble.data.features import common_dtype, plain_columns
from gpuensemble.data.matrix import Features

MIN_ROWS = 1 << 14
MIN_COLUMNS = 32
MIN_SHARE = 0.8
# A column counts as a dummy if this many first rows are 0 or 1. Only the speed depends on it.
TESTED_ROWS = 64
BLOCK_CELLS = 1 << 20
MIN_BLOCK_ROWS = 2048


class DummyFeatures(Features):
    """The frame's own columns. Any use but binning on the CPU turns them into a matrix first."""

    def __init__(self, columns: list[np.ndarray], is_dummy: np.ndarray) -> None:
        shape = len(columns[0]), len(columns)
        super().__init__(np.broadcast_to(common_dtype(np, columns)(0), shape))
        self._columns, self._is_dummy, self._is_only_binned = columns, is_dummy, False

    @classmethod
    def of(cls, X: TableLike) -> "DummyFeatures | None":
        """Return None unless X is such a frame."""
        n_rows, n_columns = getattr(X, "shape", (0, 0)) if frames.is_frame(X) else (0, 0)
        if n_rows < MIN_ROWS or n_columns < MIN_COLUMNS or not (columns := plain_columns(X)):
            return None
        heads = np.stack([column[:TESTED_ROWS] for column in columns])
        is_dummy = ((heads == 0) | (heads == 1)).all(axis=1)
        if is_dummy.mean() < MIN_SHARE or not all(column.flags.contiguous for column in columns):
            return None
        return cls(columns, is_dummy)

    def as_dense(self) -> Features:
        return Features(_stack(self._columns, np.empty(self.shape[::-1], self.dtype)))

    def on(self, backend: Backend) -> Features:
        return self if self._is_only_binned else self.as_dense().on(backend)

    def for_binning(self, backend: Backend) -> Features:
        self._is_only_binned = backend.name == "cpu"
        return self if self._is_only_binned else self.as_dense().for_binning(backend)

    def take(self, backend: Backend, rows: Array) -> Features:
        return self.as_dense().take(backend, rows)

    @property
    def matrix(self) -> Pages:
        n_rows, n_columns = self.shape
        step = MIN_BLOCK_ROWS * max(BLOCK_CELLS // (n_columns * MIN_BLOCK_ROWS), 1)

        def blocks() -> Iterator[np.ndarray]:
            buffer = np.empty((n_columns, step), self.dtype)
            for begin in range(0, n_rows, step):
                yield _stack([column[begin : begin + step] for column in self._columns], buffer)

        # As for any table in memory, the bins never go to a file.
        return Pages(blocks, self.shape, MemoryBudget(sys.maxsize))

    def find_cuts(
        self, backend: Backend, weights: Array | None, n_bins: int, features: np.ndarray | None
    ) -> Cuts:
        """Of all features. Those that are no dummies come together, for threads to sort."""
        n_rows, n_columns = self.shape
        others, dummies = np.flatnonzero(~self._is_dummy), np.flatnonzero(self._is_dummy)
        step = max(BLOCK_CELLS // n_rows, 1)
        buffer = np.empty((max(step, len(others)), n_rows), self.dtype)
        below, above = [np.empty(0)] * n_columns, [np.empty(0)] * n_columns
        for group in filter(len, [others, *np.split(dummies, range(step, len(dummies), step))]):
            block = _stack([self._columns[feature] for feature in group], buffer)
            cuts = backend.find_cuts(block, weights, n_bins)
            for feature, begin, end in zip(group, cuts.start[:-1], cuts.start[1:], strict=True):
                below[feature], above[feature] = cuts.below[begin:end], cuts.above[begin:end]
        start = np.cumulative_sum(list(map(len, below)), include_initial=True)
        return Cuts(np.concatenate(below), np.concatenate(above), start)


def _stack(columns: list[np.ndarray], buffer: np.ndarray) -> np.ndarray:
    """Return the columns as a matrix that is a view of the buffer."""
    return np.stack(columns, out=buffer[: len(columns), : len(columns[0])], casting="unsafe").T
