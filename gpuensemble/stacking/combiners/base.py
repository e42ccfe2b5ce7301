"""What the combiners share: the layout of their input, and the frame of fit and predict."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.utils import Tags

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import Classifier, Estimator, Regressor, all_or_nothing
from gpuensemble.base.metrics import root_mean_square
from gpuensemble.data.examples import read_examples
from gpuensemble.data.labels import labels_at
from gpuensemble.data.weights import Weights
from gpuensemble.stacking.combiners.algebra import add_members

# How far from [0, 1] a float32 member's probabilities may stray.
ROUNDING = 1e-5

DOC = """
    n_members : int or None, default=None
        How many members' predictions stand at the start of `X`; the other columns are features.
        None means that there are no features. A stack sets it."""


class Inputs(NamedTuple):
    """A combiner's X, taken apart."""

    members: Array  # (n_members, n_outputs, n_rows): values, or the probability of each class
    features: Array  # (n_features, n_rows)

    def rows(self, begin: int, size: int) -> "Inputs":
        rows = slice(begin, min(begin + size, self.members.shape[-1]))
        return Inputs(self.members[..., rows], self.features[:, rows])


class Scaler(NamedTuple):
    """Standardises features. Values are held within the training range, and NaN is the mean."""

    low: np.ndarray  # (n_features, 1), as are the others
    high: np.ndarray
    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, backend: Backend, features: Array, weights: Weights) -> "Scaler":
        xp, table = backend.xp, np.zeros((4, features.shape[0], 1))
        for i in range(features.shape[0]):
            values = features[i, :]
            is_finite = xp.isfinite(values)
            low = high = mean = spread = 0.0
            if share := weights.mean(to_float(is_finite)):
                low = float(xp.min(xp.where(is_finite, values, math.inf))) + 0.0
                high = float(xp.max(xp.where(is_finite, values, -math.inf))) + 0.0
                mean = low + weights.mean(xp.where(is_finite, values - low, 0.0)) / share
                deviations = xp.where(is_finite, values - mean, 0.0)
                spread = root_mean_square(deviations, weights) / math.sqrt(share)
            table[:, i, 0] = low, high, mean, spread or 1.0
        return cls(*table)

    def apply(self, backend: Backend, features: Array) -> Array:
        xp = backend.xp
        low, high, mean, spread = map(backend.from_host, self)
        known = xp.where(xp.isnan(features), mean, features)
        return (xp.minimum(xp.maximum(known, low), high) - mean) / spread


class Combiner(Estimator):
    _valid: ClassVar[dict[str, valid.Valid]] = {}

    n_members: int | None
    classes_: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # Features may be missing, and predictions may not.
        tags.input_tags.allow_nan = tags.input_tags.sparse = False
        return tags

    def _learn(self, backend: Backend, inputs: Inputs, target: Array, weights: Weights) -> None:
        """`target` is (n_outputs, n_rows): values, or 1 for each row's class."""
        raise NotImplementedError

    def _weigh(self, backend: Backend, inputs: Inputs) -> Array:
        """Each member's weight in each row: (n_members, n_rows)."""
        raise NotImplementedError

    def _combine(self, backend: Backend, inputs: Inputs) -> Array:
        """The predictions: (n_outputs, n_rows)."""
        return add_members(inputs.members * self._weigh(backend, inputs)[:, None, :])

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from members' predictions for rows that they were not fitted to."""
        valid.check_parameters(self, self._valid | {"n_members": valid.NONE | valid.integer(1)})
        X = self._read_training_features(X, y)
        if self._encoding.categories:
            raise ValueError(
                f"{type(self).__name__} takes no categorical columns, such as "
                f"{list(self._encoding.categories)} of X. List other columns in passthrough."
            )
        backend, labelled = backend_of(X), isinstance(self, Classifier)
        with backend.active():
            data = read_examples(
                backend, X, y, sample_weight, labelled=labelled, multi_output=False
            )
            target = data.target.T
            if labelled:
                (self.classes_,) = data.classes
                numbers = np.arange(float(len(self.classes_)))[:, None]
                target = to_float(target == backend.from_host(numbers))
            self._learn(backend, self._take_apart(backend, data.X), target, data.weights)
        return self

    def _take_apart(self, backend: Backend, X: Array) -> Inputs:
        if isinstance(X, Sparse):
            raise TypeError(f"{type(self).__name__} takes no sparse X. Pass X.toarray().")
        xp, n_columns = backend.xp, X.shape[1]
        n_classes = len(getattr(self, "classes_", ()))
        width = n_classes if n_classes > 2 else 1
        n_members = self.n_members or max(round(n_columns / width), 1)
        end = n_members * width
        if end > n_columns or (end < n_columns and self.n_members is None):
            raise ValueError(
                f"X has {n_columns} column(s), but {n_members} member(s) take {width} each."
            )
        # Through one dimension, which lays each column out in one piece.
        columns = xp.reshape(xp.astype(xp.reshape(X.T, (-1,)), xp.float64), (n_columns, -1))
        members = xp.reshape(columns[:end, :], (n_members, width, -1))
        if not xp.all(xp.isfinite(members)):
            raise ValueError("The members' predictions in X contain NaN or infinity.")
        if n_classes and xp.any(xp.abs(members - 0.5) > 0.5 + ROUNDING):
            raise ValueError(f"{type(self).__name__} takes probabilities, which lie in [0, 1].")
        if n_classes == 2:
            members = xp.concat([1.0 - members, members], axis=1)
        return Inputs(members, xp.take(columns, xp.arange(end, n_columns, device=X.device), axis=0))

    def _answer(self, X: Any, answer: Callable[[Backend, Array], Array]) -> Array:
        backend, matrix = self._prepare(X)
        with backend.active():
            return like(answer(backend, matrix), X)

    def member_weights(self, X: Any) -> Array:
        """The weight of each member in each row: (n_rows, n_members), on the device of X."""
        return self._answer(X, lambda on, X: self._weigh(on, self._take_apart(on, X)).T)


class CombiningClassifier(Classifier, Combiner):
    def _probabilities(self, backend: Backend, X: Array) -> Array:
        shares = self._combine(backend, self._take_apart(backend, X))
        return (shares / add_members(shares)).T

    def _predict_indices(self, backend: Backend, X: Array) -> Array:
        return backend.xp.argmax(self._probabilities(backend, X), axis=1)

    def predict_proba(self, X: Any) -> Array:
        """Probabilities (n_rows, n_classes) in the order of `classes_`, on the device of X."""
        return self._answer(X, self._probabilities)

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row, on the device of X; text comes as a NumPy array."""
        return self._answer(
            X, lambda on, X: labels_at(self.classes_, self._predict_indices(on, X), on)
        )


class CombiningRegressor(Regressor, Combiner):
    def predict(self, X: Any) -> Array:
        """The combined prediction of each row, on the device of X."""
        return self._answer(X, lambda on, X: self._combine(on, self._take_apart(on, X))[0, :])


def row_weights(backend: Backend, weights: Weights, n_rows: int) -> Array:
    """The weights as a float64 vector."""
    xp = backend.xp
    return weights.times(xp.ones(n_rows, dtype=xp.float64, device=backend.device))
