"""Van der Laan, Polley and Hubbard's Super Learner: the best weighted mean of the members."""

import math

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base.algebra import gram, solve_non_negative
from gpuensemble.base.docstrings import document
from gpuensemble.data.weights import Weights
from gpuensemble.stacking.combiners import base

_DOC = """
Attributes
----------
weights_ : ndarray of shape (n_members,)
    Non-negative, with a sum of 1.
"""


class _SuperLearner(base.Combiner):
    def __init__(self, *, n_members: int | None = None) -> None:
        self._keep_parameters(locals())

    def _fit(
        self, backend: Backend, inputs: base.CombinerInput, target: Array, weights: Weights
    ) -> None:
        if inputs.features.shape[0]:
            raise ValueError(
                f"{type(self).__name__} has no use for features. Set passthrough=False, or take "
                "a FeatureWeighted or DynamicSelection combiner."
            )
        xp = backend.xp
        errors = inputs.members - target
        largest = xp.max(xp.abs(errors), axis=(1, 2), keepdims=True)
        errors = errors / xp.where(largest > 0.0, largest, 1.0)
        products = gram(backend, errors, base.row_weights(backend, weights, target.shape[1]))
        self.weights_ = _best_mean(products, backend.to_host(largest)[:, 0, 0])

    def _member_weights(self, backend: Backend, inputs: base.CombinerInput) -> Array:
        weights = backend.from_host(self.weights_[:, None])
        return backend.xp.zeros_like(inputs.members[:, 0, :]) + weights


def _best_mean(products: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The weights of least squared error, given the products of errors in units of their own."""
    norms = np.sqrt(products.diagonal())
    if norms.all():
        # Minimising |Eu|^2 + (sum(u) - 1)^2 over u >= 0 gives a multiple of the best weights. Each
        # member's errors are scaled to length 1, so that a wild member does not drown the others.
        lengths = norms * units
        merit = lengths.min() / lengths
        cosines = products / norms / norms[:, None]
        weights = merit * solve_non_negative(cosines + merit * merit[:, None], merit)
    else:
        weights = (norms == 0.0).astype(np.float64)
    return weights / math.fsum(weights)


@document(base.DOC, base.CLASSES_DOC, _DOC)
class SuperLearnerClassifier(base.CombiningClassifier, _SuperLearner):
    """The weighted mean of the members' probabilities with the least Brier score.

    Examples
    --------
    >>> from gpuensemble import SuperLearnerClassifier
    >>> X = [[0.9, 0.6], [0.2, 0.7], [0.8, 0.4], [0.1, 0.3]]  # two members' probabilities of 1
    >>> combiner = SuperLearnerClassifier().fit(X, [1, 0, 1, 0])
    >>> combiner.weights_
    array([1., 0.])
    """


@document(base.DOC, _DOC)
class SuperLearnerRegressor(base.CombiningRegressor, _SuperLearner):
    """The weighted mean of the members' predictions with the least squared error.

    Examples
    --------
    >>> from gpuensemble import SuperLearnerRegressor
    >>> X = [[1.5, 0.0], [2.5, 1.0], [3.5, 2.0], [4.5, 3.0]]  # two members' predictions
    >>> combiner = SuperLearnerRegressor().fit(X, [1.0, 2.0, 3.0, 4.0])
    >>> combiner.weights_.round(2)
    array([0.67, 0.33])
    """
