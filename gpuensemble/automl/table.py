"""The user's table is read once, into a matrix on the host that all members share."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.base.estimator import Estimator
from gpuensemble.data.categories.encoder import encode_ordinals
from gpuensemble.data.categories.order import settle_orders
from gpuensemble.data.columns import DATETIMES
from gpuensemble.data.dataset import NO_FEATURES, Dataset, read_dataset
from gpuensemble.data.matrix import take_rows


class Schema(NamedTuple):
    """Which columns of the matrix do not hold plain numbers."""

    categorical: list[int]  # whole numbers from 0, or NaN
    dates: Mapping[int, int]  # seconds, each column after its own origin


class Rows(NamedTuple):
    """Some rows of the matrix, with their targets."""

    X: np.ndarray
    y: np.ndarray  # float64 values, or int64 indices of classes
    weights: np.ndarray | None

    @property
    def n_classes(self) -> int:
        return 0 if self.y.dtype.kind == "f" else int(self.y.max()) + 1

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(
            self.X[rows], self.y[rows], None if self.weights is None else self.weights[rows]
        )

    def sample(self, size: int, seed: int) -> "Rows":
        return self if len(self.y) <= size else self.take(sample_rows(self.y, size, seed))

    def relative_weights(self) -> np.ndarray:
        """The weights, with a mean of 1."""
        if self.weights is None:
            return np.ones(len(self.y))
        weights = self.weights / self.weights.max()
        return weights / weights.mean()

    def centre_and_scale(self) -> tuple[float, float]:
        """The mean and the deviation of a numeric target."""
        if self.n_classes:
            return 0.0, 1.0
        unit, weights = np.abs(self.y).max() or 1.0, self.relative_weights()
        mean = np.average(self.y / unit, weights=weights)
        deviation = np.sqrt(np.average((self.y / unit - mean) ** 2, weights=weights))
        return float(mean * unit), float(deviation * unit)

    def outputs(self, most: int) -> np.ndarray:
        """A row of standardised targets, or of indicators for each of the commonest classes."""
        if not self.n_classes:
            centre, scale = self.centre_and_scale()
            return (self.y[None] - centre) / (scale or 1.0)
        commonest = np.argsort(-np.bincount(self.y), kind="stable")[
            : most if self.n_classes > 2 else 1
        ]
        return (self.y == commonest[:, None]).astype(np.float64)


def sample_rows(y: np.ndarray, size: int, seed: int) -> np.ndarray:
    """About that many ascending rows, among them one of each class."""
    bounds = np.arange(size + 1) * len(y) // size
    rows = bounds[:-1] + draw(seed, np.arange(size)) % np.diff(bounds)
    if y.dtype.kind == "f":
        return rows
    absent = np.flatnonzero(np.bincount(y[rows], minlength=y.max() + 1)[y] == 0)
    return np.union1d(rows, absent[np.unique(y[absent], return_index=True)[1]])


def host_backend() -> Backend:
    return backend_of(np.empty(0), 1)


def host_matrix(X: Matrix) -> np.ndarray | csr_array:
    X = take_rows(host_backend(), X, None)
    return csr_array(X[:3], X.shape) if isinstance(X, Sparse) else X


def rows_of(data: Dataset) -> Rows:
    """Their X is None if the dataset is `without_features`."""
    y, weights = target_of(data), data.weights
    is_plain = weights.values is None and weights.repeats is None
    X = None if data.features is NO_FEATURES else host_matrix(data.X)
    return Rows(X, y, None if is_plain else weights.times(np.ones(len(y))))  # type: ignore[arg-type]


def target_of(data: Dataset) -> np.ndarray:
    return data.target[0].astype(np.int64 if data.classes else np.float64)


class TableReader(Estimator):
    def _read_dataset(
        self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike, labelled: bool
    ) -> Dataset:
        """From the result of `_read_training_features`. Categories become their indices."""
        with (host := host_backend()).active():
            data = read_dataset(host, X, y, sample_weight, labelled=labelled, multi_output=False)
            self._encoding = encode_ordinals(host, data, settle_orders(host, data, self._encoding))
        return data

    def _read_matrix(self, X: TableLike) -> np.ndarray | csr_array:
        self._check_fitted()
        if self._is_empty(X):
            return np.empty((0, self.n_features_in_))
        return host_matrix(self._read_features(X))

    @property
    def _schema(self) -> Schema:
        categories, times = self._encoding.categories, self._encoding.datetimes
        return Schema(
            [feature for feature, one in categories.items() if not one.is_ordered],
            {feature: one.origin for feature, one in times.items() if one.kind == DATETIMES},
        )
