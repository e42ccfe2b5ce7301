"""Rows with their labels, weights and queries: the base of `DMatrix` and `Dataset`."""

import copy
import math
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.utils import _safe_indexing

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.data.frames import column_names, is_frame

# A sparse matrix of up to this many cells, and a column that has this fraction of its entries, can
# afford to store its missing values.
SMALL_MATRIX, FULL_COLUMN = 1 << 18, 0.1
# In the other columns 0 stands for missing, and this for 0.
STORED_ZERO = 1e-30


def on_host(x: ArrayLike) -> np.ndarray:
    return backend_of(x).to_host(x) if hasattr(x, "__cuda_array_interface__") else np.asarray(x)


def as_floats(x: ArrayLike) -> ArrayLike:
    """None, or float64 on the host, with a single column as a vector."""
    if x is None:
        return None
    x = on_host(x).astype(np.float64, copy=False)
    return x[:, 0] if x.ndim == 2 and x.shape[1] == 1 else x


class Data:
    def __init__(
        self,
        data: TableLike,
        label: ArrayLike = None,
        weight: ArrayLike = None,
        offset: ArrayLike = None,
        group: ArrayLike = None,
        feature_names: Iterable[str] | None = None,
    ) -> None:
        if isinstance(data, str | PathLike):
            raise ValueError("Data files are not supported. Read the file, and pass the table.")
        self.data: TableLike = data if hasattr(data, "shape") else np.asarray(data)
        if len(self.data.shape) == 1:
            self.data = on_host(data)[:, None]
        self.label, self.weight, self.offset = map(as_floats, (label, weight, offset))
        self.set_group(group)
        if feature_names is None and is_frame(data):
            feature_names = column_names(data)
        self.feature_names = None if feature_names is None else list(map(str, feature_names))

    def get_label(self) -> np.ndarray:
        """The labels."""
        return self.label

    def set_label(self, label: ArrayLike) -> Self:
        """Replace the labels."""
        self.label = as_floats(label)
        return self

    def set_weight(self, weight: ArrayLike) -> Self:
        """Replace the weights."""
        self.weight = as_floats(weight)
        return self

    def get_group(self) -> np.ndarray | None:
        """The number of rows of each query."""
        return self.group

    def set_group(self, group: ArrayLike) -> Self:
        """Set the number of rows of each query. A query's rows are consecutive."""
        self.group: ArrayLike = None if group is None else on_host(group).astype(np.int64).ravel()
        if self.group is not None and self.group.sum() != self.data.shape[0]:
            raise ValueError(
                f"group adds up to {self.group.sum()} rows, but there are {self.data.shape[0]}."
            )
        return self

    def get_data(self) -> TableLike:
        """The features."""
        return self.data

    @property
    def queries(self) -> np.ndarray | None:
        """The number of each row's query."""
        return None if self.group is None else np.repeat(np.arange(len(self.group)), self.group)

    @property
    def row_weights(self) -> np.ndarray | None:
        """The weight of each row."""
        return self.weight

    def positions(self, features: Iterable[int | str]) -> list[int]:
        """Of features that are given by position or name."""
        names, features = self.feature_names or [], list(features)
        if unknown := [f for f in features if isinstance(f, str) and f not in names]:
            raise ValueError(f"The data has no features named {unknown}.")
        return [names.index(f) if isinstance(f, str) else int(f) for f in features]

    def check(self) -> None:
        """Refuse labels and weights from which no initial score could be computed."""
        n_rows, weights = self.data.shape[0], self.row_weights
        if self.label is None:
            raise ValueError("Training requires y to be passed, but the target y is None.")
        for name, x in {"labels": self.label, "weights": weights}.items():
            if x is not None and (x.shape[:1] != (n_rows,) or not n_rows):
                raise ValueError(f"There are {n_rows} rows, and {name} of shape {x.shape}.")
        if np.isnan(self.label).any() or (self.label.ndim == 1 and np.isinf(self.label).any()):
            raise ValueError("The labels have NaN or infinity.")
        if weights is not None and not (weights.min() >= 0 and 0 < weights.max() < np.inf):
            raise ValueError("The weights must be finite, not negative, and not all zero.")

    def _take(self, rows: ArrayLike) -> Self:
        part, rows = copy.copy(self), np.asarray(rows)
        part.data = _safe_indexing(self.data.tocsr() if issparse(self.data) else self.data, rows)
        part.label, part.weight, part.offset, queries = (
            x if x is None else x[rows]
            for x in (self.label, self.row_weights, self.offset, self.queries)
        )
        return part.set_group(None if queries is None else run_lengths(queries))


def run_lengths(x: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(x[1:] != x[:-1]) + 1, prepend=0, append=len(x))


def with_nan_for(missing: float | None, X: TableLike) -> TableLike:
    if missing is None or math.isnan(missing):
        return X
    if issparse(X):
        X = X.tocsr()
        return csr_array((with_nan_for(missing, X.data), X.indices, X.indptr), shape=X.shape)
    if not is_frame(X):
        return np.where(missing == X, np.nan, X)
    frame = nw.from_native(X, eager_only=True)
    numbers = [nw.col(name) for name, dtype in frame.schema.items() if dtype.is_numeric()]
    return frame.with_columns([nw.when(x != missing).then(x) for x in numbers]).to_native()


def columns_to_fill(X: TableLike) -> list[int] | None:
    """Those in which `unstored_as_missing` should store NaN; None for all.

    A column whose entries are equal needs none: its only split is between those and the rest.
    """
    if not issparse(X) or math.prod(X.shape) <= SMALL_MATRIX:
        return None
    X, (n_rows, n_columns) = X.tocsr(), X.shape
    some_value = np.zeros(n_columns, X.dtype)
    some_value[X.indices] = X.data
    varies = np.bincount(X.indices[X.data != some_value[X.indices]], minlength=n_columns) > 0
    is_filled = varies & (np.bincount(X.indices, minlength=n_columns) >= FULL_COLUMN * n_rows)
    return None if is_filled.mean() > 0.5 else np.flatnonzero(is_filled).tolist()


def unstored_as_missing(X: TableLike, filled: Sequence[int] | None) -> TableLike:
    """X with its missing and unstored entries as NaN in those columns, and as 0 in the others."""
    if filled is None and not issparse(X):
        return X
    X = X.tocoo(copy=True) if issparse(X) else on_host(X)
    dtype = np.result_type(X.dtype, np.float32)
    if issparse(X):
        X.sum_duplicates()
        rows, columns, values = X.row, X.col, X.data.astype(dtype)
    else:
        rows, columns = np.nonzero(~np.isnan(X))
        values = X[rows, columns].astype(dtype)
    if filled is None:
        dense = np.full(X.shape, np.nan, dtype)
        dense[rows, columns] = values
        return dense
    values[values == 0] = STORED_ZERO
    values[np.isnan(values)] = 0
    X = csr_array((values, (rows, columns)), shape=X.shape)
    rows, columns = np.nonzero(X[:, filled].toarray() == 0)
    holes = np.full(len(rows), np.nan, dtype), (rows, np.array(filled, np.int32)[columns])
    return X + csr_array(holes, shape=X.shape)
