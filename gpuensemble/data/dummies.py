"""A large frame that is mostly dummies, binned a piece at a time.

As one matrix of floats it would take up to eight times its own memory, and making that copy could
take longer than growing the trees.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Cuts
from gpuensemble.backends.protocol.pages import Budget, Pages
from gpuensemble.data import frames
from gpuensemble.data.features import common_dtype, plain_columns

MIN_ROWS = 1 << 14
MIN_COLUMNS = 32
MIN_SHARE = 0.8
# A column counts as a dummy if this many first rows are 0 or 1. Only the speed depends on it.
TESTED_ROWS = 64
PIECE_CELLS = 1 << 20
MIN_PIECE_ROWS = 2048


@dataclass(frozen=True)
class DummyFrame:
    columns: list[np.ndarray]
    is_dummy: np.ndarray
    dtype: Any  # of the matrix that it stands for

    @classmethod
    def of(cls, X: Any) -> "DummyFrame | None":
        if not frames.is_frame(X):
            return None
        n_rows, n_columns = getattr(X, "shape", (0, 0))
        if n_rows < MIN_ROWS or n_columns < MIN_COLUMNS or not (columns := plain_columns(X)):
            return None
        heads = np.stack([column[:TESTED_ROWS] for column in columns])
        is_dummy = ((heads == 0) | (heads == 1)).all(axis=1)
        if is_dummy.mean() < MIN_SHARE or not all(column.flags.contiguous for column in columns):
            return None
        return cls(columns, is_dummy, common_dtype(np, columns))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.columns[0]), len(self.columns)

    def whole(self) -> np.ndarray:
        return _joined(self.columns, np.empty(self.shape[::-1], self.dtype))

    @property
    def pages(self) -> Pages:
        n_rows, n_columns = self.shape
        step = MIN_PIECE_ROWS * max(PIECE_CELLS // (n_columns * MIN_PIECE_ROWS), 1)

        def blocks() -> Iterator[np.ndarray]:
            room = np.empty((n_columns, step), self.dtype)
            for begin in range(0, n_rows, step):
                yield _joined([column[begin : begin + step] for column in self.columns], room)

        # As for any table in memory, the bins never go to a file.
        return Pages(blocks, self.shape, Budget(sys.maxsize))

    def find_cuts(self, backend: Backend, weights: np.ndarray | None, n_bins: int) -> Cuts:
        """As `Backend.find_cuts`. The other columns come together, for threads to sort."""
        n_rows, n_columns = self.shape
        others, dummies = np.flatnonzero(~self.is_dummy), np.flatnonzero(self.is_dummy)
        step = max(PIECE_CELLS // n_rows, 1)
        room = np.empty((max(step, len(others)), n_rows), self.dtype)
        below, above = [np.empty(0)] * n_columns, [np.empty(0)] * n_columns
        for group in filter(len, [others, *np.split(dummies, range(step, len(dummies), step))]):
            piece = _joined([self.columns[feature] for feature in group], room)
            cuts = backend.find_cuts(piece, weights, n_bins)
            for feature, begin, end in zip(group, cuts.start[:-1], cuts.start[1:], strict=True):
                below[feature], above[feature] = cuts.below[begin:end], cuts.above[begin:end]
        start = np.cumulative_sum(list(map(len, below)), include_initial=True)
        return Cuts(np.concatenate(below), np.concatenate(above), start)


def _joined(columns: list[np.ndarray], room: np.ndarray) -> np.ndarray:
    """The columns as a matrix, in a corner of that array."""
    return np.stack(columns, out=room[: len(columns), : len(columns[0])], casting="unsafe").T
