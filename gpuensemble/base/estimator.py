"""The base classes of all estimators: input validation and `score`."""

import inspect
import sys
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Self, TypeVar, cast

import numpy as np
from array_api_compat import is_array_api_obj
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends import backend_of, choose_backend, is_device_dtype, prediction_backend
from gpuensemble.backends.dlpack import adopt, is_cupy_sparse, is_tensor, like
from gpuensemble.backends.empty import EmptyBackend
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.base.constraints import MonotonicConstraints, check_directions, read_directions
from gpuensemble.base.dask import predict_for_score
from gpuensemble.base.docstrings import document
from gpuensemble.base.metrics import accuracy, r_squared
from gpuensemble.base.parameters import HANDLE_UNKNOWN, CategoricalFeatures, check_argument
from gpuensemble.base.peer_names import HINTS, refuse_peer_names
from gpuensemble.base.reading import FittedReader, if_named
from gpuensemble.data import column_labels
from gpuensemble.data.arrays import (
    as_finite,
    as_matrix,
    check_shape,
    target_columns,
    target_names,
)
from gpuensemble.data.categories.encoder import Purpose, encode_categories
from gpuensemble.data.categories.order import settle_orders
from gpuensemble.data.columns import FLOATS
from gpuensemble.data.copies import Copies
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import PLAIN, Encoding
from gpuensemble.data.features import learn_features
from gpuensemble.data.frames import column_names, is_frame, warn_if_misaligned
from gpuensemble.data.labels import positions_among, read_labels
from gpuensemble.data.matrix import take_rows
from gpuensemble.data.weights import Weights, read_weights
from gpuensemble.model.ensemble import Columns

Fit = TypeVar("Fit", bound=Callable[..., Any])


def all_or_nothing(fit: Fit) -> Fit:
    """Run `fit` on a copy, so that an error or an interrupt leaves the estimator as it was."""
    names = list(inspect.signature(fit).parameters)[1:]

    @wraps(fit)
    def fit_a_copy(self: EstimatorLike, *args: object, **kwargs: object) -> object:
        if not HINTS.keys().isdisjoint(kwargs):
            refuse_peer_names(TypeError, type(self), kwargs, fit)
        if "mlflow.sklearn" in sys.modules:
            from gpuensemble.base.mlflow_private import join_autolog

            # A subclass's own `fit` must not run twice.
            if join_autolog() and type(self).__module__.startswith("gpuensemble."):
                return self.fit(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        for_validation = {name: given.pop(name) for name in list(given) if name.endswith("_val")}
        for name, own in {"X": given, "X_val": for_validation}.items():
            if not isinstance(own.get(name), np.ndarray | None):
                warn_if_misaligned(own[name], own, name)
        draft = object.__new__(type(self))  # `copy.copy` would go by the methods of pickling
        draft.__dict__.update(self.__dict__)
        with np.errstate(under="ignore"):  # as in the kernels, should the fit run on NumPy
            fit(draft, *args, **kwargs)
        self.__dict__ = draft.__dict__
        return self

    return cast(Fit, fit_a_copy)


class Estimator(FittedReader):
    """An estimator that reads its input through `gpuensemble.data`."""

    n_jobs: int | None = None
    categorical_features: CategoricalFeatures = None
    _target_names: list[str] | None = None
    _categorical_mask: list[int | str | bool] | None = None  # the categorical_features of the fit

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        if not HINTS.keys().isdisjoint(kwargs):
            refuse_peer_names(TypeError, cls, kwargs)
        return super().__new__(cls)

    @wraps(BaseEstimator.set_params)
    def set_params(self, **params: object) -> Self:
        if not HINTS.keys().isdisjoint(params):
            refuse_peer_names(ValueError, type(self), params)
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _keep_parameters(self, arguments: dict[str, object]) -> None:
        """Store the `locals()` of `__init__`."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    @property
    def _categorical_features(self) -> CategoricalFeatures:
        return self.categorical_features

    @property
    def _device(self) -> str:
        """The `device` that applies."""
        return getattr(self, "device", "auto")

    def _learn_table(self, X: TableLike) -> tuple[Matrix, Encoding]:
        """X in the form that a first fit computes on."""
        return learn_features(X, self._categorical_features)

    def _read_training_features(self, X: TableLike, y: ArrayLike, goes_on: bool = False) -> Matrix:
        """X for `_encode_categories`. A warm start (`goes_on`) keeps its columns and categories."""
        is_plain = type(X) is np.ndarray and X.dtype in FLOATS and X.ndim == 2
        if is_plain and self._categorical_features is None and not goes_on:
            matrix = as_matrix(X, fitting=True)
            self._note_columns(X, matrix.shape[1], PLAIN, y)
            return matrix
        self._refuse_dask(X, "X", "fit")
        if self._device not in ("auto", "cpu") and self._are_plain_integers(X):
            X = choose_backend(self._device, X, None).from_host(X)  # the GPU converts them
        if goes_on:
            self._check_same_categorical()
            return self._read_features(X, fitting=True)
        matrix, encoding = self._learn_table(X)
        self._note_columns(X, matrix.shape[1], encoding, y)
        return matrix

    def _are_plain_integers(self, X: TableLike) -> bool:
        is_integers = type(X) is np.ndarray and X.dtype.kind != "f" and is_device_dtype(X.dtype)
        return is_integers and self._categorical_features is None

    def _check_same_categorical(self) -> None:
        if _as_list(self._categorical_features) != self._categorical_mask:
            raise ValueError("warm_start needs the categorical_features of the earlier fit.")

    def _note_columns(
        self, X: TableLike, n_features: int, encoding: Encoding, y: ArrayLike
    ) -> None:
        """Begin a first fit. Of X, only the names are read."""
        self._note_labels(X, y)
        self.n_features_in_, self._encoding = n_features, encoding
        self._categorical_mask = _as_list(self._categorical_features)

    def _note_labels(self, X: TableLike, y: ArrayLike) -> None:
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.pop("_frame_labels", None)
        check_argument("handle_unknown", self.handle_unknown, HANDLE_UNKNOWN)
        self._target_names = target_names(y)
        names = column_names(X) if type(X) is not np.ndarray and is_frame(X) else []
        # Only then has scikit-learn something to refuse, and asking it slows a tiny fit.
        if y is None or len(set(names)) < len(names):
            validate_data(self, if_named(X), y, skip_check_array=True)
        if set(map(type, names)) == {str}:
            self.feature_names_in_ = np.array(names, dtype=object)
        elif names:
            self._frame_labels = column_labels.labels_of(X)

    def _encode_categories(
        self,
        backend: Backend,
        data: Dataset,
        purpose: Purpose = "forest",
        copies: Callable[[], Copies | None] | None = None,
        monotonic_cst: MonotonicConstraints = None,
    ) -> Dataset:
        """The training rows as trees take them, with the directions of any constraints."""
        names, directions = list(getattr(self, "feature_names_in_", [])), np.zeros(0, np.int64)
        if monotonic_cst is not None:
            directions = read_directions(monotonic_cst, names, self.n_features_in_)
        encoding = settle_orders(backend, data, self._encoding, np.flatnonzero(directions).tolist())
        if directions.any():
            if data.target.shape[0] > 1:
                raise ValueError("monotonic_cst needs y to have a single output.")
            n_classes = len(data.classes[0]) if data.classes else 0
            check_directions(directions, names, encoding, n_classes > 2)
            data = data._replace(monotonic_cst=None if n_classes == 1 else directions)
        data, self._encoding = encode_categories(backend, data, encoding, purpose, copies)
        return data

    @property
    def categories_(self) -> dict[int, list[Hashable]]:
        """Each categorical feature's categories, by its index, in order of first appearance."""
        self._check_fitted()
        return {feature: list(one.names) for feature, one in self._encoding.categories.items()}

    @property
    def is_categorical_(self) -> np.ndarray | None:
        """Which features are categorical; None if none is."""
        features = list(self.categories_)
        return np.isin(np.arange(self.n_features_in_), features) if features else None

    @property
    def columns_(self) -> Columns:
        """What the fit learnt of the columns of X and y. `gpuensemble.io` reads and sets it."""
        self._check_fitted()
        own = self.__dict__
        classes = own.get("classes_", [])
        return Columns(
            own.get("n_features_in_", 0),
            own.get("feature_names_in_"),
            self._frame_labels,
            self._categorical_mask,
            self._encoding,
            classes if isinstance(classes, list) else [classes],
            self._target_names,
        )

    @columns_.setter
    def columns_(self, columns: Columns) -> None:
        n_features, names, self._frame_labels, self._categorical_mask, self._encoding = columns[:5]
        y, self._target_names = columns.classes, columns.target_names
        if n_features:
            self.n_features_in_ = n_features
        if names is not None:
            self.feature_names_in_ = np.asarray(names, dtype=object)
        if y:
            self.classes_: Any = list(y) if len(y) > 1 else y[0]

    def _for_trees(self, backend: Backend, data: Dataset, n_trees: int) -> Backend:
        """`Backend.for_work`. Every four numbers in a leaf cost about as much as another tree."""
        width = sum(map(len, data.classes)) or data.target.shape[0]
        return data.features.for_work(backend, "forest", n_trees * (1 + width // 4))

    def _prepare(self, X: TableLike) -> tuple[Backend, Array]:
        """The backend that predicts for X, whose arrays are where X is, and X as a matrix."""
        self._check_fitted()
        if self._is_empty(X):
            backend = EmptyBackend(self._home(X))
            with backend.active():
                return backend, backend.from_host(np.empty((0, self.n_features_in_)))
        matrix = self._read_features(X)
        return self._predicting_backend(X, matrix), matrix

    def _predicting_backend(self, X: TableLike, matrix: Matrix) -> Backend:
        return prediction_backend(self._device, matrix, self.n_jobs)

    def _home(self, X: TableLike) -> Backend:
        """The backend on which X lives, whatever it is."""
        X = adopt(X, "X") if is_tensor(X) else X
        home = X.data if is_cupy_sparse(X) else X if is_array_api_obj(X) else np.empty(0)
        return backend_of(home, self.n_jobs)

    def _compute(self, X: TableLike, function: Callable[[Backend, Array], Array]) -> Array:
        """`function` of the backend and the matrix of X, as an array of the library of X."""
        backend, matrix = self._prepare(X)
        with backend.active():
            return like(function(backend, matrix), X)


class Classifier(ClassifierMixin, Estimator):
    classes_: Any  # an array of labels, or for several outputs a list of them

    @document()
    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy on the given rows, computed on the device of X.

        Returns
        -------
        score : float
            The weighted fraction of rows whose labels are all predicted correctly.
        """
        warn_if_misaligned(X, {"y": y, "sample_weight": sample_weight})
        predicted, y, sample_weight = predict_for_score(self, "_class_indices", X, y, sample_weight)
        with (backend := backend_of(predicted, self.n_jobs)).active():
            return self._score(backend, predicted, y, sample_weight)

    def _class_indices(self, X: TableLike) -> Array:
        backend, matrix = self._prepare(X)
        with backend.active():
            return self._predict_indices(backend, matrix)

    def _score(
        self, backend: Backend, predicted: Array, y: ArrayLike, sample_weight: ArrayLike
    ) -> float:
        xp = backend.xp
        predicted, columns, weights, rows = _scoring_inputs(backend, predicted, y, sample_weight)
        truth = []
        for column, classes in zip(columns, self._classes_by_output(), strict=True):
            labels, indices = read_labels(column, "y", predicted.shape[0], rows, backend)
            if isinstance(labels.item(0), str) != isinstance(classes.item(0), str):
                raise ValueError(f"y has labels like {labels[0]!r}, not like {classes[0]!r}.")
            truth.append(xp.take(backend.from_host(positions_among(labels, classes)), indices))
        return accuracy(take_rows(backend, predicted, rows), xp.stack(truth, axis=1), weights)

    def _classes_by_output(self) -> list[np.ndarray]:
        return self.classes_ if isinstance(self.classes_, list) else [self.classes_]

    def _predict_indices(self, backend: Backend, X: Array) -> Array:
        """The index in `classes_` of each row's class, with a column an output if need be."""
        raise NotImplementedError


class Regressor(RegressorMixin, Estimator):
    @document()
    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The coefficient of determination on the given rows, computed on the device of X.

        Returns
        -------
        score : float
            The weighted R², averaged over the outputs.
        """
        warn_if_misaligned(X, {"y": y, "sample_weight": sample_weight})
        X = adopt(X, "X") if is_tensor(X) else X
        predicted, y, sample_weight = predict_for_score(self, "predict", X, y, sample_weight)
        with (backend := backend_of(predicted)).active():
            return self._score(backend, predicted, y, sample_weight)

    def _score(
        self, backend: Backend, predicted: Array, y: ArrayLike, sample_weight: ArrayLike
    ) -> float:
        predicted, columns, weights, rows = _scoring_inputs(backend, predicted, y, sample_weight)
        values = [as_finite(column, "y", predicted.shape[0], backend) for column in columns]
        target = take_rows(backend, backend.xp.stack(values, axis=1), rows)
        return r_squared(take_rows(backend, predicted, rows), target, weights)


def _as_list(features: CategoricalFeatures) -> list[int | str | bool] | None:
    return None if features is None else list(features)


def _scoring_inputs(
    backend: Backend, predicted: Array, y: ArrayLike, sample_weight: ArrayLike
) -> tuple[Array, list[Array], Weights, Array | None]:
    """The predictions with a column an output, y's outputs, and what `read_weights` gives."""
    check_shape((n_rows := predicted.shape[0], 1), "X", fitting=False)
    predicted, columns = backend.xp.reshape(predicted, (n_rows, -1)), target_columns(y)
    if len(columns) != predicted.shape[1]:
        raise ValueError(f"y has {len(columns)} outputs, but the model has {predicted.shape[1]}.")
    return predicted, columns, *read_weights(sample_weight, "sample_weight", n_rows, backend)
