"""Weights by class."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TypeAlias

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.data.columns import Cell
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.weights import read_weights

ClassWeight: TypeAlias = str | Mapping[Cell, float] | Sequence[Mapping[Cell, float] | None]


def class_factors(backend: Backend, data: Dataset, class_weight: ClassWeight) -> Array:
    """Return each row's factor under "balanced", a dict, or a list with a dict for each output."""
    xp, n_outputs = backend.xp, len(data.classes)
    if isinstance(class_weight, str):
        class_weight = [None] * n_outputs
    elif isinstance(class_weight, Mapping):
        class_weight = [class_weight]
    if len(class_weight) != n_outputs:
        raise ValueError(f"class_weight must have a dict for each of y's {n_outputs} output(s).")
    product = 1.0
    for output, (classes, chosen) in enumerate(zip(data.classes, class_weight, strict=True)):
        labels = to_int(data.target[output, :])
        if chosen is None:
            weights = data.weights.as_integers()
            weights = xp.ones_like(labels) if weights is None else weights
            totals = backend.to_host(sum_by_key(labels, weights[:, None], len(classes)))[:, 0]
            factors = totals.sum() / (len(classes) * totals)
        else:
            factors = _listed_factors(classes, chosen)
        product = product * xp.take(backend.from_host(factors), labels)
    return product


def member_factors(backend: Backend, data: Dataset, class_weight: ClassWeight) -> Array:
    """`class_factors` for a tree in an ensemble, which cannot drop rows."""
    factors = class_factors(backend, data, class_weight)
    if float(backend.xp.min(factors)) == 0.0:
        raise ValueError(
            "The class_weight of a tree in an ensemble must be positive. "
            "To leave a class out, give its rows a sample_weight of 0."
        )
    return factors


def weigh_classes(backend: Backend, data: Dataset, class_weight: ClassWeight | None) -> Dataset:
    """Multiply the weights by those of the classes. A class of weight 0 keeps only its name."""
    if class_weight is None:
        return data
    product = data.weights.times(class_factors(backend, data, class_weight))
    weights, rows = read_weights(product, "class_weight", product.shape[0], backend)
    if rows is None:
        return data._replace(weights=weights)
    kept = rows if data.kept is None else backend.xp.take(data.kept, rows)
    n_dropped = data.n_given - rows.shape[0]
    return data.take(backend, rows)._replace(weights=weights, kept=kept, n_dropped=n_dropped)


def _listed_factors(classes: np.ndarray, chosen: Mapping[Cell, float]) -> np.ndarray:
    labels = classes.tolist()
    unknown = [label for label in chosen if label not in labels]
    # A fold may lack a class. With a class left unlisted as well, it is likelier a misspelling.
    if unknown and any(label not in chosen for label in labels):
        raise ValueError(f"class_weight names {unknown}, but the classes of y are {labels}.")
    if not all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in chosen.values()):
        raise ValueError(f"class_weight must hold finite numbers from 0 up; got {dict(chosen)}.")
    return np.array([chosen.get(label, 1.0) for label in labels], dtype=np.float64)
