"""Rows with one or several targets."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of, move
from gpuensemble.backends.protocol.backend import FREE_BYTES_PER_VALUE, Backend
from gpuensemble.backends.protocol.matrices import PendingMatrix, Sparse
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.data import frames
from gpuensemble.data.arrays import as_finite, target_columns
from gpuensemble.data.dummies import DummyFrame
from gpuensemble.data.labels import check_class_count, read_labels
from gpuensemble.data.sparse import sparse_rows
from gpuensemble.data.streams.stream import Stream
from gpuensemble.data.weights import Weights, read_weights

# Leaves room for differences of targets, and for sums of them over all rows.
LARGEST_TARGET = 1e290
CHUNK_VALUES = 1 << 22


class Examples(NamedTuple):
    """The rows of positive weight, on one backend's device."""

    X: Array
    target: Array  # float64 (n_rows, n_outputs): values, or indices into `classes`
    weights: Weights
    classes: list[np.ndarray]  # each output's labels; empty for numeric targets
    kept: Array | None  # where these rows stood among those given; None if they are all
    n_given: int
    # By feature, whether trees split it on sets of levels; empty if they do so for none.
    is_categorical: np.ndarray = np.zeros(0, dtype=np.bool_)
    # These two are set by `data.groups.with_groups`. By row, an int64 id that is equal for rows
    # that must stay on one side of a split, counted from 0; None if every row is alone.
    groups: Array | None = None
    n_copies: float = 1.0  # how often a row is there, on average

    @property
    def is_weighted(self) -> bool:
        return any(x is not None for x in (self.weights.values, self.weights.repeats, self.kept))

    def kept_on_host(self) -> np.ndarray | None:
        return None if self.kept is None else backend_of(self.kept).to_host(self.kept)

    def among_given(self, by_row: np.ndarray, fill: float) -> np.ndarray:
        """A host array with an entry for each given row: `fill` for those that were dropped."""
        if self.kept is None:
            return by_row
        full = np.full((self.n_given, *by_row.shape[1:]), fill)
        full[self.kept_on_host()] = by_row
        return full


def read_examples(
    backend: Backend, X: Array, y: Any, sample_weight: Any, *, labelled: bool, multi_output: bool
) -> Examples:
    """X comes from `data.features` or `as_host_table`."""
    xp, n_rows = backend.xp, X.shape[0]
    weights, rows = read_weights(sample_weight, "sample_weight", n_rows, backend)
    classes, columns = [], []
    for column in target_columns(y) if multi_output else [y]:
        if labelled:
            labels, indices = read_labels(column, "y", n_rows, rows, backend)
            check_class_count(labels, "y")
            classes.append(labels)
            columns.append(to_float(indices))
        else:
            values = take_rows(backend, as_finite(column, "y", n_rows, backend), rows)
            if float(xp.max(xp.abs(values))) > LARGEST_TARGET:
                raise ValueError(f"y has values beyond ±{LARGEST_TARGET:g}. Rescale it.")
            columns.append(values + 0.0)  # -0.0 becomes 0.0
    X = take_rows(backend, X, rows)
    return Examples(X, xp.stack(columns, axis=1), weights, classes, rows, n_rows)


def take_rows(backend: Backend, x: Any, rows: Array | slice | None) -> Any:
    """Some rows of an array, on the backend's device, or of a frame, sparse matrix or stream."""
    if isinstance(x, Stream):
        return x if rows is None else x.take(backend.to_host(rows))
    if isinstance(x, PendingMatrix | DummyFrame) and rows is None:
        return x
    if isinstance(x, DummyFrame):
        x = x.whole()
    if frames.is_frame(x) or issparse(x):
        return x if rows is None else host_rows(x, rows)
    x = move(x, backend)
    if rows is None:
        return x
    if isinstance(x, Sparse):
        return sparse_rows(backend, x, rows)
    return x[rows, ...] if isinstance(rows, slice) else backend.xp.take(x, rows, axis=0)


def host_rows(table: Any, rows: np.ndarray | slice) -> Any:
    """Some rows of what `as_host_table` gives."""
    return frames.frame_rows(table, rows) if frames.is_frame(table) else table[rows]


def row_chunks(backend: Backend, X: Any, n_values: int) -> Iterator[Any]:
    """X in pieces, small enough for work that takes that many values a row."""
    most_values = min(CHUNK_VALUES, backend.free_bytes() // FREE_BYTES_PER_VALUE)
    n_rows, size = X.shape[0], max(most_values // n_values, 1)
    for begin in range(0, n_rows, size):
        yield take_rows(backend, X, slice(begin, min(begin + size, n_rows)))
