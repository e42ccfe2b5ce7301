"""Sill, Takács, Mackey and Lin's feature-weighted linear stacking."""

from typing import ClassVar

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base import parameters as valid
from gpuensemble.base.algebra import gram, solve, sum_first_axis
from gpuensemble.base.docstrings import document
from gpuensemble.base.metrics import root_mean_square
from gpuensemble.data.weights import Weights
from gpuensemble.stacking.combiners import base

# Values of the design matrix at a time. It orders the sums, so all devices share it.
CHUNK_VALUES = 1 << 21

_DOC = """
Parameters
----------
alpha : float
    The L2 penalty that pulls the weights towards the plain mean.

Attributes
----------
coef_ : ndarray of shape (n_members, 1 + n_features)
    Each member's weight at the mean row, then its change per standard deviation of a feature.
state_ : tuple
    The features' training range, mean and standard deviation.
"""


class _FeatureWeighted(base.Combiner):
    _valid: ClassVar[dict[str, valid.Valid]] = {"alpha": valid.POSITIVE}

    alpha: float
    coef_: np.ndarray

    def __init__(self, alpha: float = 1.0, *, n_members: int | None = None) -> None:
        self._keep_parameters(locals())

    def _regress(
        self, backend: Backend, terms: base.CombinerInput, residual: Array, weights: Weights
    ) -> np.ndarray:
        """Ridge regression on each term times 1 and each feature: (n_terms, 1 + n_features)."""
        xp, (n_terms, n_outputs, n_rows) = backend.xp, terms.members.shape
        self.state_ = base.Scaler.of(backend, terms.features, weights)
        by_row = base.row_weights(backend, weights, n_rows)
        size = n_terms * (1 + terms.features.shape[0])
        products, step = np.zeros((size + 1, size + 1)), max(CHUNK_VALUES // (size * n_outputs), 1)
        for begin in range(0, n_rows, step):
            rows, part = slice(begin, min(begin + step, n_rows)), terms.rows(begin, step)
            crossed = part.members[:, None, ...] * self._factors(backend, part)[:, None, :]
            design = xp.reshape(crossed, (size, n_outputs, -1))
            products += gram(backend, xp.concat([design, residual[None, :, rows]]), by_row[rows])
        penalised = products[:-1, :-1] + float(self.alpha) * np.eye(size)
        return solve(penalised, products[:-1, -1]).reshape(n_terms, -1)

    def _factors(self, backend: Backend, inputs: base.CombinerInput) -> Array:
        """1 and the standardised features: (1 + n_features, n_rows)."""
        ones = backend.xp.ones_like(inputs.members[0, :1, :])
        return backend.xp.concat([ones, self.state_.apply(backend, inputs.features)])

    def _linear(
        self, backend: Backend, coefficients: np.ndarray, inputs: base.CombinerInput
    ) -> Array:
        factors, slopes = self._factors(backend, inputs), backend.from_host(coefficients)
        return sum(slopes[:, j : j + 1] * factors[j, :] for j in range(factors.shape[0]))

    def _member_weights(self, backend: Backend, inputs: base.CombinerInput) -> Array:
        return self._linear(backend, self.coef_, inputs)


@document(base.DOC, base.CLASSES_DOC, _DOC)
class FeatureWeightedClassifier(base.CombiningClassifier, _FeatureWeighted):
    """A mean of the members' probabilities, with weights that follow the features.

    The weights sum to 1 and minimise the Brier score. They may be negative, so each probability is
    held between the members' lowest and highest.

    Each member's weight is a linear function of the features that the stack passes through.
    Without any, this is linear stacking.

    Examples
    --------
    >>> from gpuensemble import FeatureWeightedClassifier
    >>> X = [[0.9, 0.6], [0.2, 0.7], [0.8, 0.4], [0.1, 0.3]]  # two members' probabilities of 1
    >>> combiner = FeatureWeightedClassifier().fit(X, [1, 0, 1, 0])
    >>> combiner.predict([[0.9, 0.4]])
    array([1])
    """

    def _fit(
        self, backend: Backend, inputs: base.CombinerInput, target: Array, weights: Weights
    ) -> None:
        n_members = float(inputs.members.shape[0])
        mean = sum_first_axis(inputs.members) / n_members
        terms = inputs._replace(members=inputs.members - mean)
        change = self._regress(backend, terms, target - mean, weights)
        self.coef_ = change - sum_first_axis(change) / n_members
        self.coef_[:, 0] += 1.0 / n_members

    def _combine(self, backend: Backend, inputs: base.CombinerInput) -> Array:
        xp = backend.xp
        proba = xp.maximum(super()._combine(backend, inputs), xp.min(inputs.members, axis=0))
        return xp.minimum(proba, xp.max(inputs.members, axis=0))


@document(base.DOC, _DOC)
class FeatureWeightedRegressor(base.CombiningRegressor, _FeatureWeighted):
    """A sum of the members' predictions, with weights that follow the features.

    Each member's weight is a linear function of the features that the stack passes through.
    Without any, this is linear stacking.

    Attributes
    ----------
    intercept_ : ndarray of shape (1 + n_features,)
        What is added to the weighted sum, as a function of the features like a row of `coef_`.

    Examples
    --------
    >>> from gpuensemble import FeatureWeightedRegressor
    >>> X = [[1.5, 0.0], [2.5, 1.0], [3.5, 2.0], [4.5, 3.0]]  # two members' predictions
    >>> combiner = FeatureWeightedRegressor(alpha=1e-6).fit(X, [1.0, 2.0, 3.0, 4.0])
    >>> combiner.predict([[5.5, 4.0]]).round(2)
    array([5.])
    """

    def _fit(
        self, backend: Backend, inputs: base.CombinerInput, target: Array, weights: Weights
    ) -> None:
        xp, n_members = backend.xp, float(inputs.members.shape[0])
        centre = weights.mean(target[0, :])
        unit = root_mean_square(target[0, :] - centre, weights) or abs(centre) or 1.0
        members = (inputs.members - centre) / unit
        terms = inputs._replace(members=xp.concat([members, xp.ones_like(members[:1, ...])]))
        residual = (target - centre) / unit - sum_first_axis(members) / n_members
        change = self._regress(backend, terms, residual, weights)
        self.coef_ = change[:-1].copy()
        self.intercept_ = change[-1] * unit - centre * sum_first_axis(self.coef_)
        self.coef_[:, 0] += 1.0 / n_members

    def _combine(self, backend: Backend, inputs: base.CombinerInput) -> Array:
        intercept = self._linear(backend, self.intercept_[None, :], inputs)
        return super()._combine(backend, inputs) + intercept
