"""Rows as boosting takes them."""

from typing import Any

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.data.arrays import as_finite, target_columns
from gpuensemble.data.examples import Examples, take_rows
from gpuensemble.data.labels import positions_among, read_labels
from gpuensemble.data.weights import Weights, read_weights
from gpuensemble.objectives.base import Targets

Rows = Targets


def n_counted(weights: Weights, n_rows: int) -> int:
    """The number of rows, with whole weights as repeats."""
    return n_rows if weights.repeats is None else int(weights.total(n_rows))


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
