"""Rows as boosting takes them."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import move
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.data.arrays import as_finite, target_columns
from gpuensemble.data.examples import Examples, take_rows
from gpuensemble.data.labels import positions_among, read_labels
from gpuensemble.data.weights import Weights, read_weights


class Rows(NamedTuple):
    """What a loss needs to know of the rows of positive weight."""

    target: Array  # (n_targets, n_rows): float64 values, or float32 class indices
    weights: Weights
    offset: Array | None  # (1 or n_outputs, n_rows), added to the raw scores
    groups: Array | None = None  # as in `Examples`, though some ids may be absent
    n_copies: float = 1.0

    @classmethod
    def of(cls, backend: Backend, data: Examples, offset: Array | None) -> "Rows":
        """`offset` comes from `read_offset`, for all the given rows."""
        xp = backend.xp
        target = xp.stack([data.target[:, k] for k in range(data.target.shape[1])])
        if offset is not None and data.kept is not None:
            offset = xp.take(offset, move(data.kept, backend), axis=1)
        target = xp.astype(target, xp.float32) if data.classes else target
        return cls(target, data.weights, offset, data.groups, data.n_copies)

    @property
    def n_rows(self) -> int:
        return self.target.shape[1]

    @property
    def shard(self) -> Shard | None:
        return self.weights.shard

    def take(self, backend: Backend, rows: Array) -> "Rows":
        by_row = self.target, self.weights.values, self.weights.repeats, self.offset, self.groups
        target, values, repeats, offset, groups = (
            None if x is None else backend.xp.take(x, rows, axis=x.ndim - 1) for x in by_row
        )
        weights = Weights(values, repeats, self.weights.scale)
        return Rows(target, weights, offset, groups, self.n_copies)

    def on_device(self, backend: Backend, shard: Shard | None) -> "Rows":
        """These host rows on a backend, perhaps as a shard of a fit."""
        offset = None if self.offset is None else backend.from_host(self.offset)
        return Rows(backend.from_host(self.target), self.weights.on(backend, shard), offset)

    def means(self, x: Array) -> np.ndarray:
        """The weighted mean of each output's float64 values."""
        return np.array([self.weights.mean(x[k, :]) for k in range(x.shape[0])])


def n_counted(weights: Weights, n_rows: int) -> int:
    """The number of rows, with whole weights as repeats."""
    return n_rows if weights.repeats is None else int(weights.total(n_rows))


def of_output(x: Array, output: int) -> Array:
    """An output's row of an array that has one for each, or one for all."""
    return x[output if x.shape[0] > 1 else 0, :]


def by_row(x: Array) -> Array:
    """Scores as users see them: (n_rows,), or (n_rows, n_outputs) if there are several."""
    return x[0, :] if x.shape[0] == 1 else x.T


def read_offset(
    backend: Backend, offset: Any, name: str, n_rows: int, n_outputs: int, can_share: bool
) -> Array | None:
    """An offset as (1 or n_outputs, n_rows). If outputs `can_share`, one column serves them all."""
    if offset is None:
        return None
    columns = target_columns(offset)
    if len(columns) != n_outputs and not (len(columns) == 1 and can_share):
        raise ValueError(
            f"{name} has {len(columns)} column(s), but the model has {n_outputs} raw score(s)."
        )
    return backend.xp.stack([as_finite(column, name, n_rows, backend) for column in columns])


def read_validation(backend: Backend, X: Array, y: Any, weights: Any, like: Examples) -> Examples:
    """Validation rows, which must have the outputs of the training rows and no other labels."""
    xp, n_rows = backend.xp, X.shape[0]
    weights, rows = read_weights(weights, "sample_weight_val", n_rows, backend)
    given, columns = target_columns(y), []
    if len(given) != like.target.shape[1]:
        raise ValueError(f"y_val has {len(given)} outputs, but y has {like.target.shape[1]}.")
    for output, column in enumerate(given):
        if not like.classes:
            columns.append(take_rows(backend, as_finite(column, "y_val", n_rows, backend), rows))
            continue
        labels, indices = read_labels(column, "y_val", n_rows, rows, backend)
        positions = positions_among(labels, like.classes[output])
        if (positions < 0).any():
            raise ValueError(f"y_val has labels that y lacks: {labels[positions < 0].tolist()}.")
        columns.append(to_float(xp.take(backend.from_host(positions), indices)))
    return like._replace(
        X=take_rows(backend, X, rows),
        target=xp.stack(columns, axis=1),
        weights=weights,
        kept=rows,
        n_given=n_rows,
    )
