"""Forms of data that cross the backends' interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuensemble.aliases import Array, DType
from gpuensemble.backends.rules.splits import N_BINS


class Sparse(NamedTuple):
    """A CSR matrix on a backend's device.

    A row's entries have ascending, distinct columns. They may be 0 or NaN.
    """

    data: Array  # float32 or float64, C-contiguous
    indices: Array  # int32
    indptr: Array  # int64
    shape: tuple[int, int]
    unstored: float = 0.0  # the value of the other cells. Only predictions take NaN instead.

    @property
    def dtype(self) -> DType:
        return self.data.dtype


# Of shape (n_rows, n_features). A dense one has dtype float32 or float64, and any strides.
Matrix: TypeAlias = Array  # or a Sparse


@dataclass(frozen=True)
class PendingMatrix:
    """A dense matrix whose upload has yet to happen, so that `find_cuts` can work beside it."""

    array: Array  # filled as `blocks` is consumed
    # The rows and columns that have just arrived: all rows of a group of columns, then the next's.
    blocks: Iterator[tuple[slice, slice]]
    group_size: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape

    @property
    def dtype(self) -> DType:
        return self.array.dtype


def arrived(X: Matrix | PendingMatrix) -> Matrix:
    """X itself, or a `PendingMatrix`'s array once all of it is under way."""
    if not isinstance(X, PendingMatrix):
        return X
    for _ in X.blocks:
        pass
    return X.array


def slice_rows(X: Matrix, rows: slice) -> Matrix:
    """Consecutive rows, without a copy of their values."""
    if not isinstance(X, Sparse):
        return X[rows, ...]
    indptr = X.indptr[rows.start : rows.stop + 1]
    own = slice(int(indptr[0]), int(indptr[-1]))
    shape = indptr.shape[0] - 1, X.shape[1]
    return Sparse(X.data[own], X.indices[own], indptr - own.start, shape, X.unstored)


class Cuts(NamedTuple):
    """The distinct values on either side of each cut (see `rules.cuts`), as float64.

    Feature f has the entries from start[f] to start[f + 1], in ascending order.
    """

    below: np.ndarray
    above: np.ndarray
    start: np.ndarray  # int64 (n_features + 1,)


class Edges(NamedTuple):
    """Columns of bins: column c bins feature features[c] by values[start[c] : start[c + 1]]."""

    values: np.ndarray  # float64, ascending within a column
    start: np.ndarray  # int64 (n_columns + 1,)
    features: np.ndarray  # int64 (n_columns,), ascending; a feature may have several or none

    def n_bins(self) -> np.ndarray:
        """By column, with the bin of missing values."""
        return 2 + np.diff(self.start)

    def bin_dtype(self) -> np.dtype:
        """The narrowest type that holds every bin index."""
        return np.dtype(np.uint8 if self.n_bins().max() <= N_BINS else np.uint16)

    def padded(self, width: int) -> np.ndarray:
        """The edges as (n_columns, width), filled up with infinity."""
        table = np.full((len(self.features), width), np.inf)
        table[np.arange(width) < np.diff(self.start)[:, None]] = self.values
        return table
