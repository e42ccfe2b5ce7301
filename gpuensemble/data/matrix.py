"""The features of a `Dataset`, and all that a trainer may ask of them.

`Features` is a dense matrix in memory. Sparse matrices, frames of dummies (`data.dummies`), streams
(`data.streams`) and Dask collections (`gpuensemble.distributed`) override what differs for them.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from scipy.sparse import csr_array, issparse

from gpuensemble.aliases import Array, TableLike
from gpuensemble.backends import backend_of, choose_backend, move
from gpuensemble.backends.protocol.backend import FREE_BYTES_PER_VALUE, Backend, Work
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Cuts, Matrix, PendingMatrix, Sparse, arrived
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.data import frames, sparse
from gpuensemble.data.hashing import feature_hashes

CHUNK_VALUES = 1 << 22

Result = TypeVar("Result")
# Given (backend, matrix, scores, first, stop), adds those members' scores to `scores`.
AddScores = Callable[[Backend, Matrix, Array, int, int], None]
# Given (backend, matrix), returns a function that grows the trees of the numbers it is given.
MakeGrower = Callable[[Backend, Matrix], Callable[[range], Iterable[Result]]]


class Source:
    """Stands for X where `fit` has to read the rows in batches. See `data.streams`."""


class Features:
    """A dense matrix (n_rows, n_features). Functions passed to its methods must be picklable."""

    budget = MemoryBudget()

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix

    @property
    def shape(self) -> tuple[int, int]:
        return self._matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self._matrix.dtype

    @property
    def matrix(self) -> Matrix:
        """The features as `Backend.encode` and `Backend.forest_workspace` take them."""
        return arrived(self._matrix)

    @property
    def placeholder(self) -> Matrix:
        """A matrix of this shape on the device that the rows came from. Its values may be false."""
        return self._matrix

    @property
    def values_per_row(self) -> int:
        return self.shape[1]

    def choose_backend(self, device: str, n_jobs: int | None) -> Backend:
        return choose_backend(device, self.placeholder, n_jobs)

    def for_work(self, backend: Backend, work: Work, n_trees: int) -> Backend:
        """`Backend.for_work`. Only a plain matrix can count as small."""
        return backend.for_work(work, self._matrix if type(self) is Features else None, n_trees)

    def device_name(self, backend: Backend) -> str:
        """Return where the trees were grown, for `device_`."""
        return backend.name

    def on(self, backend: Backend) -> "Features":
        """Return the features on the backend's device."""
        is_under_way = isinstance(self._matrix, PendingMatrix)
        return self if is_under_way else type(self)(take_rows(backend, self._matrix, None))

    def for_binning(self, backend: Backend) -> "Features":
        """Like `on`, for a fit that reads the features only to bin them, which can be quicker."""
        if isinstance(self._matrix, np.ndarray):
            return Features(backend.from_host_for_cuts(self._matrix))
        return self.on(backend)

    def with_budget(self, budget: MemoryBudget) -> "Features":
        """Return the features with another memory budget for their bins, if they have any."""
        return self

    def conform(self, backend: Backend, validation: "Features") -> "Features":
        """Return validation features in a form that kernels can walk beside these."""
        if isinstance(validation, SparseFeatures):
            raise ValueError("X_val is sparse, but X is not. Pass both in one form.")
        return validation

    def take(self, backend: Backend, rows: Array) -> "Features":
        """Select rows by their ascending indices."""
        return type(self)(take_rows(backend, self.matrix, rows))

    def host_rows(self, rows: np.ndarray) -> np.ndarray | csr_array:
        """Copy a few ascending rows to the host."""
        home = backend_of(self.matrix)
        return home.to_host(take_rows(home, self.matrix, home.from_host(rows)))

    def columns(self, backend: Backend, features: list[int]) -> list[Array]:
        """Copy whole columns to the backend's device."""
        return [backend.xp.asarray(self.matrix[:, feature], copy=True) for feature in features]

    def categorical(self, backend: Backend, feature: int) -> Array:
        """Return a categorical column on the backend's device."""
        return self.matrix[:, feature]

    def set_categorical(self, backend: Backend, feature: int, values: Array) -> None:
        self.matrix[:, feature] = backend.xp.astype(values, self.dtype)

    def for_recoding(self) -> "Features":
        """Return features whose `set_categorical` disturbs no trainer that has been started."""
        return self

    def transform(
        self, backend: Backend, function: Callable[[Backend, Array], Array], n_columns: int
    ) -> Matrix:
        """Return `matrix` with each block of rows replaced by `function(its backend, block)`."""
        return function(backend, self.matrix)

    def row_hashes(self) -> np.ndarray | None:
        """Return a uint64 for each row that only equal rows share, or None if all rows differ."""
        return feature_hashes(self.matrix)

    def find_cuts(
        self, backend: Backend, weights: Array | None, n_bins: int, features: np.ndarray | None
    ) -> Cuts:
        """`Backend.find_cuts`, of some ascending features or of all."""
        X = self._matrix
        if features is not None and len(features) < self.shape[1]:
            X = backend.xp.take(move(X, backend), backend.from_host(features), axis=1)
        return backend.find_cuts(X, weights, n_bins)

    def add_scores(self, backend: Backend, add: AddScores, scores: Array, members: range) -> None:
        """Add those members' scores to `scores`, of shape (width, n_rows)."""
        add(backend, self.matrix, scores, members.start, members.stop)

    def masked_scores(
        self, backend: Backend, add: AddScores, width: int, members: range, masks: Iterable[Array]
    ) -> Iterator[tuple[Array, Array]]:
        """Yield each member's mask, and scores (width, n_rows) that are right where it is true."""
        xp = backend.xp
        for member, mask in zip(members, masks, strict=True):
            (rows,) = xp.nonzero(mask)
            shape = width, max(rows.shape[0], 1)
            scores = xp.zeros(shape, dtype=xp.float64, device=backend.device)
            if rows.shape[0]:
                add(backend, take_rows(backend, self.matrix, rows), scores, member, member + 1)
            positions = xp.cumulative_sum(xp.astype(mask, xp.int64)) - 1
            yield mask, xp.take(scores, xp.maximum(positions, 0), axis=1)

    def run(self, backend: Backend, function: Callable[[Backend, Matrix], Result]) -> Result:
        """Call `function(backend, matrix)` where trees are grown. The rows must be few."""
        return function(backend, self.matrix)

    def make_trainer(self, trainer: Callable[..., Result], *arguments: object) -> Result:
        """Return `trainer(*arguments)`, or a proxy for one such on each worker that holds rows."""
        return trainer(*arguments)

    def grow_trees(
        self,
        backend: Backend,
        bins: Bins,
        make_grower: MakeGrower[Result],
        trees: range,
        batches: Iterable[range],
    ) -> Iterator[Result]:
        """Grow independent `trees` on all rows, in order. One process takes them in `batches`."""
        grow = make_grower(backend, self.matrix)
        for batch in batches:
            yield from grow(batch)


class SparseFeatures(Features):
    @property
    def values_per_row(self) -> int:
        return self.matrix.data.shape[0] // self.shape[0] + 1

    def conform(self, backend: Backend, validation: Features) -> Features:
        if isinstance(validation, SparseFeatures):
            return validation
        return SparseFeatures(sparse.from_dense(backend, validation.matrix))

    def host_rows(self, rows: np.ndarray) -> csr_array:
        home = backend_of(self.matrix)
        part = take_rows(home, self.matrix, home.from_host(rows))
        return csr_array(tuple(map(home.to_host, part[:3])), part.shape)

    def find_cuts(
        self, backend: Backend, weights: Array | None, n_bins: int, features: np.ndarray | None
    ) -> Cuts:
        cuts = backend.find_cuts(self.matrix, weights, n_bins)
        if features is None:
            return cuts
        sizes = np.diff(cuts.start)
        is_kept = np.repeat(np.isin(np.arange(len(sizes)), features), sizes)
        start = np.cumulative_sum(sizes[features], include_initial=True)
        return Cuts(cuts.below[is_kept], cuts.above[is_kept], start)


def as_features(X: Matrix | Features) -> Features:
    if isinstance(X, Features):
        return X
    return SparseFeatures(X) if isinstance(X, Sparse) else Features(X)


def take_rows(backend: Backend, x: TableLike, rows: Array | slice | None) -> TableLike:
    """Select rows of an array, on the backend's device, or of a frame or a SciPy matrix."""
    if not isinstance(x, np.ndarray) and (frames.is_frame(x) or issparse(x)):
        return x if rows is None else host_rows(x, rows)
    x = move(x, backend)
    if rows is None:
        return x
    if isinstance(x, Sparse):
        return sparse.take_rows(backend, x, rows)
    return x[rows, ...] if isinstance(rows, slice) else backend.xp.take(x, rows, axis=0)


def host_rows(table: TableLike, rows: np.ndarray | slice) -> TableLike:
    """Select rows of what `as_host_table` returns."""
    return frames.frame_rows(table, rows) if frames.is_frame(table) else table[rows]


def row_chunks(backend: Backend, X: TableLike, n_values: int) -> Iterator[TableLike]:
    """Yield X in chunks that are small enough for work that takes `n_values` values a row."""
    most_values = min(CHUNK_VALUES, backend.free_bytes() // FREE_BYTES_PER_VALUE)
    n_rows, size = X.shape[0], max(most_values // n_values, 1)
    for begin in range(0, max(n_rows, 1), size):
        yield take_rows(backend, X, slice(begin, min(begin + size, n_rows)))
