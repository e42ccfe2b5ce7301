"""The rows of a fit: their features, targets, weights, offsets and groups."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, ArrayLike
from gpuensemble.backends import backend_of, move
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.data.arrays import as_finite, target_columns
from gpuensemble.data.labels import check_class_count, positions_among, read_labels
from gpuensemble.data.matrix import Features, as_features, take_rows
from gpuensemble.data.weights import Weights, read_weights

# Low enough for differences of targets, and for their sums over all rows.
LARGEST_TARGET = 1e290


class _NoFeatures(Features):
    """For rows whose features are not needed, and should be neither copied nor kept alive."""

    def take(self, backend: Backend, rows: Array) -> Features:
        return self


NO_FEATURES = _NoFeatures(None)


class Dataset(NamedTuple):
    """The rows of positive weight. All but `features` are arrays on one backend's device."""

    features: Features
    # (n_targets, n_rows): float64 values, or indices into `classes`, for boosting as float32.
    target: Array
    weights: Weights
    offset: Array | None = None  # (1 or n_outputs, n_rows), added to the raw scores
    # An int64 id from 0 up, equal for rows that must stay on one side of a split. None if every
    # row is alone. `data.groups.with_groups` sets this and `n_copies`.
    groups: Array | None = None
    n_copies: float = 1.0  # how often a row occurs, on average
    classes: list[np.ndarray] = []  # noqa: RUF012  # each target's labels; empty for numbers
    kept: Array | None = None  # the indices of these rows among those given; None if they are all
    n_dropped: int = 0
    # By feature, whether trees split it on sets of categories; empty if they do so for none.
    is_categorical: np.ndarray = np.zeros(0, dtype=np.bool_)
    queries: Array | None = None  # for ranking: an int64 id from 0 up
    monotonic_cst: np.ndarray | None = None  # a forest's: int64 by feature

    @property
    def X(self) -> Matrix:
        """The features as a backend takes them."""
        return self.features.matrix

    @property
    def y(self) -> Array:
        """The targets as (n_rows, n_targets)."""
        return self.target.T

    @property
    def n_rows(self) -> int:
        return self.target.shape[1]

    @property
    def n_given(self) -> int:
        return self.n_rows + self.n_dropped

    @property
    def shard(self) -> Shard | None:
        return self.weights.shard

    @property
    def is_weighted(self) -> bool:
        return any(x is not None for x in (self.weights.values, self.weights.repeats, self.kept))

    def without_features(self) -> "Dataset":
        return self._replace(features=NO_FEATURES)

    def take(self, backend: Backend, rows: Array) -> "Dataset":
        """Select rows as a dataset of their own. With features, the indices must ascend."""
        by_row = self.target, self.offset, self.groups, self.queries
        values, repeats, target, offset, groups, queries = (
            None if x is None else backend.xp.take(x, rows, axis=x.ndim - 1)
            for x in (self.weights.values, self.weights.repeats, *by_row)
        )
        features = self.features.take(backend, rows)
        weights = Weights(values, repeats, self.weights.scale)
        return Dataset(
            features, target, weights, offset, groups, self.n_copies, self.classes, queries=queries
        )

    def on(self, backend: Backend, shard: Shard | None = None) -> "Dataset":
        """Move all but the features to a backend's device, perhaps as one shard of a fit."""
        by_row = self.target, self.offset, self.groups, self.queries
        target, offset, groups, queries = (None if x is None else move(x, backend) for x in by_row)
        weights = self.weights.on(backend, shard)
        return self._replace(
            target=target, weights=weights, offset=offset, groups=groups, queries=queries
        )

    def means(self, x: Array) -> np.ndarray:
        """Return the weighted means of float64 values (n_outputs, n_rows)."""
        return np.array([self.weights.mean(x[k, :]) for k in range(x.shape[0])])

    def kept_on_host(self) -> np.ndarray | None:
        return None if self.kept is None else backend_of(self.kept).to_host(self.kept)

    def among_given(self, by_row: np.ndarray, fill: float) -> np.ndarray:
        """Expand a host array to all given rows, with `fill` for those that were dropped."""
        if self.kept is None:
            return by_row
        full = np.full((self.n_given, *by_row.shape[1:]), fill)
        full[self.kept_on_host()] = by_row
        return full


def read_dataset(
    backend: Backend,
    X: Matrix | Features,
    y: ArrayLike,
    sample_weight: ArrayLike,
    *,
    labelled: bool = False,
    multi_output: bool = True,
    like: Dataset | None = None,
) -> Dataset:
    """Validate the targets and weights, and drop the rows of weight 0. X has been validated.

    Validation rows are read `like` the training rows: with their targets, and no other labels.
    """
    xp, features, suffix = backend.xp, as_features(X), "" if like is None else "_val"
    n_rows, name = features.shape[0], f"y{suffix}"
    weights, rows = read_weights(sample_weight, f"sample_weight{suffix}", n_rows, backend)
    given = [] if y is None else target_columns(y) if multi_output else [y]
    if like is not None and len(given) != like.target.shape[0]:
        raise ValueError(f"y_val has {len(given)} outputs, but y has {like.target.shape[0]}.")
    classes, columns = [], []
    for output, column in enumerate(given):
        if labelled or (like is not None and like.classes):
            labels, indices = read_labels(column, name, n_rows, rows, backend)
            if like is not None:
                known = like.classes[output]
                labels, indices = known, _among(backend, labels, indices, known)
            check_class_count(labels, name)
            classes.append(labels)
            columns.append(xp.astype(indices, xp.float64))
        else:
            values = take_rows(backend, as_finite(column, name, n_rows, backend), rows)
            if like is None and float(xp.max(xp.abs(values))) > LARGEST_TARGET:
                raise ValueError(f"y has values beyond ±{LARGEST_TARGET:g}. Rescale it.")
            columns.append(values + 0.0)  # -0.0 becomes 0.0
    features = features.on(backend) if rows is None else features.take(backend, rows)
    n_kept = features.shape[0]
    target = xp.stack(columns, axis=1).T if columns else xp.empty((0, n_kept))
    return Dataset(features, target, weights, classes=classes, kept=rows, n_dropped=n_rows - n_kept)


def _among(backend: Backend, labels: np.ndarray, indices: Array, classes: np.ndarray) -> Array:
    """Turn indices into `labels` into indices into `classes`."""
    positions = positions_among(labels, classes)
    if (positions < 0).any():
        raise ValueError(f"y_val has labels that y lacks: {labels[positions < 0].tolist()}.")
    return backend.xp.take(backend.from_host(positions), indices)


def read_offset(
    backend: Backend, offset: ArrayLike, name: str, n_rows: int, n_outputs: int, can_share: bool
) -> Array | None:
    """Validate an offset, as (n_outputs, n_rows), or (1, n_rows) if the outputs `can_share` it."""
    if offset is None:
        return None
    columns = target_columns(offset)
    if len(columns) != n_outputs and not (len(columns) == 1 and can_share):
        raise ValueError(
            f"{name} has {len(columns)} column(s), but the model has {n_outputs} raw score(s)."
        )
    return backend.xp.stack([as_finite(column, name, n_rows, backend) for column in columns])
