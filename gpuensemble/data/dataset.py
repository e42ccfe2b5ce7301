"""Rows that are ready for the engine."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.data.arrays import as_finite
from gpuensemble.data.examples import take_rows
from gpuensemble.data.labels import check_class_count, positions_among, read_labels
from gpuensemble.data.weights import Weights, read_weights


class Dataset(NamedTuple):
    """The rows of positive weight, on one backend's device."""

    X: Array
    target: Array  # float64 values, or float32 indices into `classes`
    weights: Weights
    classes: np.ndarray | None = None


def read_regression(
    backend: Backend, X: Array, y: Any, sample_weight: Any, suffix: str = ""
) -> Dataset:
    """X comes from `as_matrix`. `suffix` ends the names of the arguments in messages."""
    weights, rows = read_weights(sample_weight, f"sample_weight{suffix}", X.shape[0], backend)
    target = as_finite(y, f"y{suffix}", X.shape[0], backend)
    return Dataset(take_rows(backend, X, rows), take_rows(backend, target, rows), weights)


def read_classification(
    backend: Backend,
    X: Array,
    y: Any,
    sample_weight: Any,
    suffix: str = "",
    classes: np.ndarray | None = None,
) -> Dataset:
    """As `read_regression`. If `classes` are given, y may hold no other label."""
    xp, name = backend.xp, f"y{suffix}"
    weights, rows = read_weights(sample_weight, f"sample_weight{suffix}", X.shape[0], backend)
    labels, indices = read_labels(y, name, X.shape[0], rows, backend)
    check_class_count(labels, name)
    if classes is None:
        classes = labels
    else:
        positions = positions_among(labels, classes)
        if (positions < 0).any():
            raise ValueError(f"{name} has labels that y lacks: {labels[positions < 0].tolist()}.")
        indices = xp.take(backend.from_host(positions), indices)
    return Dataset(take_rows(backend, X, rows), xp.astype(indices, xp.float32), weights, classes)
