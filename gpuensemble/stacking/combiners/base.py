"""What the combiners fraction: the layout of their input, `fit` and `predict`."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.utils import Tags

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.backends import prediction_backend
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.base import parameters as valid
from gpuensemble.base.algebra import sum_first_axis
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import Classifier, Estimator, Regressor, all_or_nothing
from gpuensemble.base.log_probabilities import logarithm
from gpuensemble.base.metrics import root_mean_square
from gpuensemble.data.dataset import read_dataset
from gpuensemble.data.labels import labels_at
from gpuensemble.data.weights import Weights

# How far from [0, 1] a float32 member's probabilities may stray.
ROUNDING = 1e-5

DOC = """
Parameters
----------
n_members : int
    How many members' predictions stand at the start of `X`; the other columns are features.
    None means that there are no features. A stack sets it.
X : array-like of shape (n_samples, n_columns)
    The members' predictions, then any features: a stack's `transform`. A classifier takes a
    probability for each member and class, or for two classes only the second's.
y : array-like of shape (n_samples,)
    The class labels or numeric targets.
"""
CLASSES_DOC = """
Attributes
----------
classes_ : ndarray of shape (n_classes,)
    The sorted labels.
"""


class CombinerInput(NamedTuple):
    """A combiner's X, split into predictions and features."""

    members: Array  # (n_members, n_outputs, n_rows): values, or the probability of each class
    features: Array  # (n_features, n_rows)

    def rows(self, begin: int, size: int) -> "CombinerInput":
        rows = slice(begin, min(begin + size, self.members.shape[-1]))
        return CombinerInput(self.members[..., rows], self.features[:, rows])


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
            if fraction := weights.mean(to_float(is_finite)):
                low = float(xp.min(xp.where(is_finite, values, math.inf))) + 0.0
                high = float(xp.max(xp.where(is_finite, values, -math.inf))) + 0.0
                mean = low + weights.mean(xp.where(is_finite, values - low, 0.0)) / fraction
                deviations = xp.where(is_finite, values - mean, 0.0)
                spread = root_mean_square(deviations, weights) / math.sqrt(fraction)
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
    state_: Any = None  # what a combiner keeps beside its documented attributes
    classes_: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # Features may be missing, and predictions may not.
        tags.input_tags.allow_nan = tags.input_tags.sparse = False
        return tags

    def _fit(
        self, backend: Backend, inputs: CombinerInput, target: Array, weights: Weights
    ) -> None:
        """`target` is (n_outputs, n_rows): values, or 1 for each row's class."""
        raise NotImplementedError

    def _member_weights(self, backend: Backend, inputs: CombinerInput) -> Array:
        """Each member's weight in each row: (n_members, n_rows)."""
        raise NotImplementedError

    def _combine(self, backend: Backend, inputs: CombinerInput) -> Array:
        """The predictions: (n_outputs, n_rows)."""
        return sum_first_axis(inputs.members * self._member_weights(backend, inputs)[:, None, :])

    @document(DOC)
    @all_or_nothing
    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the members' weights from their out-of-fold predictions.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        valid.check_parameters(self, self._valid | {"n_members": valid.NONE | valid.integer(1)})
        X = self._read_training_features(X, y)
        if self._encoding.categories:
            raise ValueError(
                f"{type(self).__name__} takes no categorical columns, such as "
                f"{list(self._encoding.categories)} of X. List other columns in passthrough."
            )
        backend, labelled = prediction_backend("auto", X, None), isinstance(self, Classifier)
        with backend.active():
            data = read_dataset(backend, X, y, sample_weight, labelled=labelled, multi_output=False)
            target = data.y.T
            if labelled:
                (self.classes_,) = data.classes
                numbers = np.arange(float(len(self.classes_)))[:, None]
                target = to_float(target == backend.from_host(numbers))
            self._fit(backend, self._split_columns(backend, data.X), target, data.weights)
        return self

    def _split_columns(self, backend: Backend, X: Array) -> CombinerInput:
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
        return CombinerInput(
            members, xp.take(columns, xp.arange(end, n_columns, device=X.device), axis=0)
        )

    @document(DOC)
    def member_weights(self, X: TableLike) -> Array:
        """Compute the weight of each member in each row.

        Returns
        -------
        weights : array of shape (n_samples, n_members)
            On the device of X.
        """
        return self._compute(
            X, lambda on, X: self._member_weights(on, self._split_columns(on, X)).T
        )


class CombiningClassifier(Classifier, Combiner):
    def _probabilities(self, backend: Backend, X: Array) -> Array:
        proba = self._combine(backend, self._split_columns(backend, X))
        return (proba / sum_first_axis(proba)).T

    def _predict_indices(self, backend: Backend, X: Array) -> Array:
        return backend.xp.argmax(self._probabilities(backend, X), axis=1)

    @document(DOC)
    def predict_proba(self, X: TableLike) -> Array:
        """Combine the members' probabilities.

        Returns
        -------
        proba : array of shape (n_samples, n_classes)
            In the order of `classes_`, on the device of X.
        """
        return self._compute(X, self._probabilities)

    @document(DOC)
    def predict_log_proba(self, X: TableLike) -> Array:
        """Compute the logarithms of the combined probabilities.

        Returns
        -------
        log_proba : array of shape (n_samples, n_classes)
            In the order of `classes_`, on the device of X.
        """
        return self._compute(X, lambda on, X: logarithm(on, self._probabilities(on, X)))

    @document(DOC)
    def predict(self, X: TableLike) -> Array:
        """Predict the most probable class of each row.

        Returns
        -------
        y : array of shape (n_samples,)
            The labels, on the device of X. Strings come as a NumPy array.
        """
        return self._compute(
            X, lambda on, X: labels_at(self.classes_, self._predict_indices(on, X), on)
        )


class CombiningRegressor(Regressor, Combiner):
    @document(DOC)
    def predict(self, X: TableLike) -> Array:
        """Combine the members' predictions.

        Returns
        -------
        y : array of shape (n_samples,)
            On the device of X.
        """
        return self._compute(X, lambda on, X: self._combine(on, self._split_columns(on, X))[0, :])


def row_weights(backend: Backend, weights: Weights, n_rows: int) -> Array:
    """The weights as a float64 vector."""
    xp = backend.xp
    return weights.times(xp.ones(n_rows, dtype=xp.float64, device=backend.device))
