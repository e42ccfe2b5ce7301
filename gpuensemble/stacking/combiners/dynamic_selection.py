"""Woods, Kegelmeyer and Bowyer's choice of members by their accuracy near each row."""

import math
from typing import ClassVar, NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, References
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base import parameters as valid
from gpuensemble.base.docstrings import document
from gpuensemble.data.weights import Weights
from gpuensemble.stacking.combiners import base

# Errors count up to this many times the largest error of the steadiest member.
ERROR_RANGE = 16.0

_DOC = """
Parameters
----------
n_neighbors : int
    The training rows on which members are judged. They are the nearest by Euclidean distance in
    the standardised features that the stack passes through, or without any, in the members'
    predictions. Rows that tie are all taken, and whole weights count as repeated rows.
n_selected : int
    How many of the best members are averaged. Those that tie are all taken.
max_references : int or None
    The most training rows to keep, evenly spaced. Predicting takes time in proportion.

Attributes
----------
state_ : tuple
    The features' scaler, and the reference rows with each member's loss in them.
"""


class Competence(NamedTuple):
    """The rows on which members are judged. Each array has a column for each."""

    scaler: base.Scaler
    references: np.ndarray  # their standardised coordinates
    counts: np.ndarray  # how many rows each stands for
    costs: np.ndarray  # each member's loss


class _DynamicSelection(base.Combiner):
    _valid: ClassVar[dict[str, valid.Valid]] = {
        "n_neighbors": valid.integer(1),
        "n_selected": valid.integer(1),
        "max_references": valid.integer(1) | valid.NONE,
    }

    n_neighbors: int
    n_selected: int
    max_references: int | None

    def __init__(
        self,
        n_neighbors: int = 30,
        *,
        n_selected: int = 1,
        max_references: int | None = 10_000,
        n_members: int | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _losses(self, backend: Backend, members: Array, target: Array) -> Array:
        """Each member's loss in each row, from 0 to 1: (n_members, n_rows)."""
        raise NotImplementedError

    def _fit(
        self, backend: Backend, inputs: base.CombinerInput, target: Array, weights: Weights
    ) -> None:
        xp, (n_members, _, n_rows) = backend.xp, inputs.members.shape
        if self.n_selected > n_members:
            raise ValueError(f"n_selected is {self.n_selected}, but there are {n_members} members.")
        n_kept = min(n_rows, int(self.max_references or n_rows))
        kept = backend.from_host(np.arange(n_kept) * n_rows // n_kept)
        coordinates = _coordinates(backend, inputs)
        scaler = base.Scaler.of(backend, coordinates, weights)
        references = scaler.apply(backend, xp.take(coordinates, kept, axis=1))
        references = np.ascontiguousarray(backend.to_host(references))
        losses = self._losses(backend, inputs.members, target)
        # In integers, so that the sum over a neighbourhood has no order.
        unit = 2.0 ** (62 - math.frexp(weights.total(n_rows))[1])
        if weights.repeats is None:
            costs = to_int(losses * base.row_weights(backend, weights, n_rows) * unit)
            counts = xp.ones_like(costs[0, :])
        else:
            costs, counts = to_int(losses * unit) * weights.repeats, weights.repeats
        costs = backend.to_host(xp.take(costs, kept, axis=1))
        counts = backend.to_host(xp.take(counts, kept))
        self.state_ = Competence(scaler, references, counts, costs)

    def _member_weights(self, backend: Backend, inputs: base.CombinerInput) -> Array:
        xp = backend.xp
        coordinates = self.state_.scaler.apply(backend, _coordinates(backend, inputs))
        references = References(*self.state_[1:])
        cost = backend.neighbour_sums(coordinates, references, int(self.n_neighbors))
        is_chosen = cost <= xp.sort(cost, axis=0)[int(self.n_selected) - 1, :]
        return to_float(is_chosen) / to_float(xp.count_nonzero(is_chosen, axis=0))


def _coordinates(backend: Backend, inputs: base.CombinerInput) -> Array:
    """The coordinates of the rows: (n_coordinates, n_rows)."""
    if inputs.features.shape[0]:
        return inputs.features
    return backend.xp.reshape(inputs.members, (-1, inputs.members.shape[-1]))


@document(base.DOC, base.CLASSES_DOC, _DOC)
class DynamicSelectionClassifier(base.CombiningClassifier, _DynamicSelection):
    """For each row, the probabilities of the member most often right nearby.

    Examples
    --------
    >>> from gpuensemble import DynamicSelectionClassifier
    >>> X = [[0.9, 0.6], [0.2, 0.7], [0.8, 0.4], [0.1, 0.3]]  # two members' probabilities of 1
    >>> combiner = DynamicSelectionClassifier(n_neighbors=3).fit(X, [1, 0, 1, 0])
    >>> combiner.member_weights([[0.3, 0.6]])
    array([[1., 0.]])
    """

    def _losses(self, backend: Backend, members: Array, target: Array) -> Array:
        return to_float(backend.xp.argmax(members, axis=1) != backend.xp.argmax(target, axis=0))


@document(base.DOC, _DOC)
class DynamicSelectionRegressor(base.CombiningRegressor, _DynamicSelection):
    """For each row, the prediction of the member of least squared error nearby.

    Examples
    --------
    >>> from gpuensemble import DynamicSelectionRegressor
    >>> X = [[1.5, 0.0], [2.5, 1.0], [3.5, 2.0], [4.5, 3.0]]  # two members' predictions
    >>> combiner = DynamicSelectionRegressor(n_neighbors=3).fit(X, [1.0, 2.0, 3.0, 4.0])
    >>> combiner.predict([[3.0, 1.5]])
    array([3.])
    """

    def _losses(self, backend: Backend, members: Array, target: Array) -> Array:
        errors = members[:, 0, :] - target
        xp = backend.xp
        # The cap keeps a wild member from rounding the others' errors to nothing.
        cap = ERROR_RANGE * float(xp.min(xp.max(xp.abs(errors), axis=1)))
        if cap == 0.0:
            return to_float(errors != 0.0)
        errors = xp.minimum(xp.abs(errors), cap) / cap
        return errors * errors
