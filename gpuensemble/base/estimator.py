"""The frame of fit, predict and score."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.base.metrics import root_mean_square
from gpuensemble.data.arrays import as_finite, as_matrix
from gpuensemble.data.labels import positions_among, read_labels
from gpuensemble.data.weights import read_weights

Fit = TypeVar("Fit", bound=Callable[..., Any])


def all_or_nothing(fit: Fit) -> Fit:
    """Run `fit` on a copy, so that an error or an interrupt leaves the estimator as it was."""

    @wraps(fit)
    def fit_a_copy(self: Any, *args: Any, **kwargs: Any) -> Any:
        draft = copy.copy(self)
        fit(draft, *args, **kwargs)
        self.__dict__ = draft.__dict__
        return self

    return cast(Fit, fit_a_copy)


class Estimator(BaseEstimator):
    """An estimator that reads its input through `gpuensemble.data`."""

    n_features_in_: int
    n_jobs: int | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read_training_features(self, X: Any, y: Any) -> Array:
        matrix = as_matrix(X, fitting=True)
        validate_data(self, X, y, skip_check_array=True)
        self.n_features_in_ = matrix.shape[1]
        return matrix

    def _check_fitted(self) -> None:
        if not hasattr(self, "n_features_in_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _read_features(self, X: Any, name: str = "X") -> Array:
        """X as a matrix whose columns are those of the fit."""
        self._check_fitted()
        matrix = as_matrix(X, name)
        # scikit-learn's check takes as long as predicting a row, and a bare array has no names.
        if not isinstance(X, np.ndarray) or hasattr(self, "feature_names_in_"):
            self._check_names(X, name)
        if matrix.shape[1] != self.n_features_in_:
            raise ValueError(
                f"{name} has {matrix.shape[1]} features, but {type(self).__name__} "
                f"is expecting {self.n_features_in_} features as input."
            )
        return matrix

    def _check_names(self, X: Any, name: str) -> None:
        try:
            validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=False)
        except ValueError as error:
            expected, given = self.feature_names_in_.tolist(), list(X.columns)
            detail = ""
            if sorted(expected) == sorted(given):
                moved = [a for a, b in zip(given, expected, strict=True) if a != b]
                detail = f"Out of place in {name}: {moved}."
            raise ValueError(f"{error}{detail}") from None

    def _prepare(self, X: Any) -> tuple[Backend, Array]:
        """The backend that predicts for X, which is wherever X lives, and X as a matrix."""
        matrix = self._read_features(X)
        return backend_of(matrix, self.n_jobs), matrix


class Classifier(ClassifierMixin, Estimator):
    classes_: np.ndarray

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that are predicted right, computed on the device of X."""
        backend, matrix = self._prepare(X)
        xp, n_rows = backend.xp, matrix.shape[0]
        with backend.active():
            weights, rows = read_weights(sample_weight, "sample_weight", n_rows, backend)
            labels, indices = read_labels(y, "y", n_rows, rows, backend)
            positions = positions_among(labels, self.classes_)
            if isinstance(labels.item(0), str) != isinstance(self.classes_.item(0), str):
                raise ValueError(f"y has labels like {labels[0]!r}, not like {self.classes_[0]!r}.")
            predicted = self._predict_indices(backend, matrix)
            if rows is not None:
                predicted = xp.take(predicted, rows)
            right = predicted == xp.take(backend.from_host(positions), indices)
            return weights.mean(xp.astype(right, xp.float64))

    def _predict_indices(self, backend: Backend, X: Array) -> Array:
        """The index in `classes_` of each row's class."""
        raise NotImplementedError


class Regressor(RegressorMixin, Estimator):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination R², computed on the device of X."""
        predicted = self.predict(X)
        backend = backend_of(predicted)
        n_rows = predicted.shape[0]
        with backend.active():
            weights, rows = read_weights(sample_weight, "sample_weight", n_rows, backend)
            target = as_finite(y, "y", n_rows, backend)
            errors = predicted - target
            if rows is not None:
                target, errors = backend.xp.take(target, rows), backend.xp.take(errors, rows)
            error = root_mean_square(errors, weights)
            spread = root_mean_square(target - weights.mean(target), weights)
        return 1.0 - (error / spread) ** 2 if spread else float(error == 0.0)
