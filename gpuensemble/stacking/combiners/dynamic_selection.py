"""Woods, Kegelmeyer and Bowyer's choice of members by their accuracy near each row."""

import math
from typing import ClassVar

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, References
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base import parameters as valid
from gpuensemble.data.weights import Weights
from gpuensemble.stacking.combiners import base

# Errors count up to this many times the largest error of the steadiest member.
ERROR_RANGE = 16.0

_DOC = f"""

    Nearness is Euclidean distance in the standardised features that the stack passes through, or,
    without any, in the members' predictions. Rows and members that tie are all taken.

    Parameters
    ----------
    n_neighbors : int, default=30
        The training rows on which members are judged. Whole weights count as repeated rows.
    n_selected : int, default=1
        How many of the best members are averaged.
    max_references : int or None, default=10000
        The most training rows to keep, evenly spaced. Predicting takes time in proportion.\
{base.DOC}
    """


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

    def _learn(
        self, backend: Backend, inputs: base.Inputs, target: Array, weights: Weights
    ) -> None:
        xp, (n_members, _, n_rows) = backend.xp, inputs.members.shape
        if self.n_selected > n_members:
            raise ValueError(f"n_selected is {self.n_selected}, but there are {n_members} members.")
        n_kept = min(n_rows, int(self.max_references or n_rows))
        kept = backend.from_host(np.arange(n_kept) * n_rows // n_kept)
        places = _places(backend, inputs)
        self._scaler = base.Scaler.of(backend, places, weights)
        references = self._scaler.apply(backend, xp.take(places, kept, axis=1))
        self._references = np.ascontiguousarray(backend.to_host(references))
        losses = self._losses(backend, inputs.members, target)
        # In integers, so that the sum over a neighbourhood has no order.
        unit = 2.0 ** (62 - math.frexp(weights.total(n_rows))[1])
        if weights.repeats is None:
            costs = to_int(losses * base.row_weights(backend, weights, n_rows) * unit)
            counts = xp.ones_like(costs[0, :])
        else:
            costs, counts = to_int(losses * unit) * weights.repeats, weights.repeats
        self._costs = backend.to_host(xp.take(costs, kept, axis=1))
        self._counts = backend.to_host(xp.take(counts, kept))

    def _weigh(self, backend: Backend, inputs: base.Inputs) -> Array:
        xp = backend.xp
        places = self._scaler.apply(backend, _places(backend, inputs))
        references = References(self._references, self._counts, self._costs)
        cost = backend.neighbour_sums(places, references, int(self.n_neighbors))
        is_chosen = cost <= xp.sort(cost, axis=0)[int(self.n_selected) - 1, :]
        return to_float(is_chosen) / to_float(xp.count_nonzero(is_chosen, axis=0))


def _places(backend: Backend, inputs: base.Inputs) -> Array:
    """The coordinates of the rows: (n_coordinates, n_rows)."""
    if inputs.features.shape[0]:
        return inputs.features
    return backend.xp.reshape(inputs.members, (-1, inputs.members.shape[-1]))


class DynamicSelectionClassifier(base.CombiningClassifier, _DynamicSelection):
    __doc__ = f"For each row, the probabilities of the member most often right nearby.{_DOC}"

    def _losses(self, backend: Backend, members: Array, target: Array) -> Array:
        return to_float(backend.xp.argmax(members, axis=1) != backend.xp.argmax(target, axis=0))


class DynamicSelectionRegressor(base.CombiningRegressor, _DynamicSelection):
    __doc__ = f"For each row, the prediction of the member of least squared error nearby.{_DOC}"

    def _losses(self, backend: Backend, members: Array, target: Array) -> Array:
        errors = members[:, 0, :] - target
        xp = backend.xp
        # The cap keeps a wild member from rounding the others' errors to nothing.
        cap = ERROR_RANGE * float(xp.min(xp.max(xp.abs(errors), axis=1)))
        if cap == 0.0:
            return to_float(errors != 0.0)
        errors = xp.minimum(xp.abs(errors), cap) / cap
        return errors * errors
