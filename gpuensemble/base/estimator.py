"""The base classes of all estimators: input validation and `score`."""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import wraps
from typing import Any, Self, TypeVar, cast

import numpy as np
from array_api_compat import is_array_api_obj
from narwhals.dependencies import is_pandas_dataframe
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends import backend_of, choose_backend, is_device_dtype, prediction_backend
from gpuensemble.backends.dlpack import adopt, is_cupy_sparse, is_tensor, like
from gpuensemble.backends.portable.empty import EmptyBackend
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.base.constraints import MonotonicConstraints, check_directions, read_directions
from gpuensemble.base.dask import predict_for_score
from gpuensemble.base.docstrings import document
from gpuensemble.base.metrics import accuracy, r_squared
from gpuensemble.base.parameters import HANDLE_UNKNOWN, CategoricalFeatures, check_argument
from gpuensemble.base.peer_names import HINTS, refuse_peer_names
from gpuensemble.data import column_labels, records
from gpuensemble.data.arrays import (
    as_finite,
    as_matrix,
    check_shape,
    has_no_rows,
    target_columns,
    target_names,
)
from gpuensemble.data.categories.encoder import Purpose, encode_categories
from gpuensemble.data.categories.order import settle_orders
from gpuensemble.data.column_labels import Label
from gpuensemble.data.columns import FLOATS
from gpuensemble.data.copies import Copies
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import PLAIN, CategoryEncoding, Encoding
from gpuensemble.data.features import check_all_seen, learn_features, read_features
from gpuensemble.data.frames import column_names, is_dask, is_frame, unbatched, warn_if_misaligned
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


class Estimator(BaseEstimator):
    """An estimator that reads its input through `gpuensemble.data`."""

    n_features_in_: int
    n_jobs: int | None = None
    categorical_features: CategoricalFeatures = None
    handle_unknown: str = "missing"
    _encoding: Encoding = PLAIN
    _target_names: list[str] | None = None
    _categorical_mask: list[int | str | bool] | None = None  # the categorical_features of the fit
    _frame_labels: list[Label] | None = None  # of the columns, if they are not all text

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
    def _refuses_unseen(self) -> bool:
        if self.handle_unknown != "missing":
            check_argument("handle_unknown", self.handle_unknown, HANDLE_UNKNOWN)
        return self.handle_unknown == "error"

    @property
    def _device(self) -> str:
        """The `device` that applies."""
        return getattr(self, "device", "auto")

    def _learn_table(self, X: TableLike) -> tuple[Matrix, Encoding]:
        """X in the form that a first fit computes on."""
        return learn_features(X, self._categorical_features)

    def _as_table(self, X: TableLike, name: str, fitting: bool) -> Matrix:
        """X in the form that the fitted model computes on."""
        return read_features(X, name, self._encoding, fitting=fitting)

    def _read_training_features(self, X: TableLike, y: ArrayLike, goes_on: bool = False) -> Matrix:
        """X for `_encode_categories`. A warm start (`goes_on`) keeps its columns and categories."""
        is_plain = type(X) is np.ndarray and X.dtype in FLOATS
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

    def _refuse_dask(self, X: TableLike, name: str, purpose: str) -> None:
        if is_dask(X):
            raise TypeError(
                f"{type(self).__name__} takes no Dask collection as {name} for {purpose}. "
                "Compute it first, if it fits in memory."
            )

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
            validate_data(self, _if_named(X), y, skip_check_array=True)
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

    def _check_fitted(self) -> None:
        if not hasattr(self, "n_features_in_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _read_features(self, X: TableLike, name: str = "X", fitting: bool = False) -> Matrix:
        """X as a matrix whose columns are those of the fit."""
        self._check_fitted()
        if not fitting and (rows := self._read_cells(X, name)) is not None:
            return rows
        self._refuse_dask(X, name, "this method")
        X = self._match_columns(X, name)
        # Columns that are read one by one would be blamed for standing in the wrong place.
        if not self._encoding.is_plain and len(getattr(X, "shape", ())) == 2:
            self._check_width(X.shape[1], name)
        try:
            matrix = self._as_table(X, name, fitting)
            self._check_width(matrix.shape[1], name)
            if name == "X" and not fitting:
                self._check_all_seen(X)
        except ValueError:
            if fitting or not self._is_probe(X):
                raise
            matrix = np.zeros((1, self.n_features_in_))
            matrix[0, [*self._encoding.categories, *self._encoding.datetimes]] = np.nan
            return self._as_table(matrix, name, fitting)
        return matrix

    def _is_probe(self, X: TableLike) -> bool:
        """Whether X is the bare row of zeros by which MAPIE and others ask if a model is fitted.

        Where the fit had a frame with text or times, a zero there is then a missing value.
        """
        is_row = type(X) is np.ndarray and X.dtype in FLOATS and X.shape == (1, self.n_features_in_)
        is_categorical = self._column_labels is not None or not self._refuses_unseen
        return is_row and is_categorical and not X.any()

    def _read_cells(self, X: TableLike, name: str = "X") -> np.ndarray | None:
        """The matrix of dicts or of a small pandas frame, if `records.read_cells` can tell it."""
        if type(X) is np.ndarray:
            return None
        if (conventions := self._encoding.conventions) and not self._encoding.has_plain_cells:
            return None
        if records.is_records(X):
            labels = self._column_labels
            if conventions:
                labels = self._labels_among(X[0] if isinstance(X, list | tuple) else X)
            rows = records.match(X, labels, self.n_features_in_, name).rows
        elif is_pandas_dataframe(X) and 0 < len(X) <= records.FEW_ROWS:
            if self._encoding.is_plain and X.size > records.FEW_CELLS:
                return None
            has_lists = conventions and conventions.frame_categories
            if has_lists or column_names(X) != self._column_labels:
                return None
            rows = X.to_numpy(dtype=object).tolist()
        else:
            return None
        return records.read_cells(rows, self._encoding, not self._refuses_unseen) if rows else None

    def _encodings(self) -> Iterator[tuple[Encoding, np.ndarray | None]]:
        """Its own or its members', each with the columns of X that it is for; None for all."""
        yield self._encoding, None

    def _check_all_seen(self, X: TableLike) -> None:
        """Under handle_unknown="error", refuse a category that no member has seen."""
        if not self._refuses_unseen:
            return
        if self._encoding.conventions and not (is_frame(X) or isinstance(X, records.Records)):
            return  # an array holds codes, of which the original takes any
        by_feature: dict[int, list[CategoryEncoding]] = {}
        identifiers = set()
        for encoding, columns in self._encodings():
            for own, known in encoding.categories.items():
                feature = own if columns is None else int(columns[own])
                by_feature.setdefault(feature, []).append(known)
                if own in encoding.identifiers:
                    identifiers.add(feature)
        if seen := {
            f: CategoryEncoding.union(by_feature[f]) for f in by_feature.keys() - identifiers
        }:
            check_all_seen(X, "X", seen)

    def _check_width(self, n_features: int, name: str) -> None:
        if n_features != self.n_features_in_:
            raise ValueError(
                f"{name} has {n_features} features, but {type(self).__name__} "
                f"is expecting {self.n_features_in_} features as input."
            )

    @property
    def _column_labels(self) -> list[Label] | None:
        """Those of the frame that was fitted, if it was one."""
        names = self.__dict__.get("feature_names_in_")
        return self._frame_labels if names is None else names.tolist()

    def _labels_among(self, given: Iterable[Hashable]) -> list[Label] | None:
        """`_column_labels`, with the given ones' spaces where LightGBM saved underscores."""
        wanted, conventions = self._column_labels, self._encoding.conventions
        if not wanted or conventions is None or conventions.library != "LightGBM":
            return wanted
        spaced = {x.replace(" ", "_"): x for x in given if isinstance(x, str) and " " in x}
        return [spaced.get(str(label), label) for label in wanted]

    def _match_columns(self, X: TableLike, name: str) -> TableLike:
        """A frame or dicts with just the columns of the fit, in their order; all else as it is."""
        if records.is_records(X):
            wanted = self._labels_among(X[0] if isinstance(X, list | tuple) else X)
            return records.match(X, wanted, self.n_features_in_, name)
        wanted, given = self._column_labels, column_names(X) if is_frame(X) else None
        # scikit-learn's check takes as long as predicting a row.
        if given == wanted or (given is None and self._frame_labels is not None):
            return X
        wanted = self._labels_among(given or ())
        if given and wanted and column_labels.are_comparable(column_labels.labels_of(X), wanted):
            return column_labels.match(X, wanted, name)
        # It warns if only one side has names.
        validate_data(self, _if_named(X), reset=False, skip_check_array=True, ensure_2d=False)
        return X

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

    def _is_empty(self, X: TableLike) -> bool:
        """Whether X has no rows. If it has columns then, they must be those of the fit."""
        if not has_no_rows(X):
            return False
        if any(getattr(X, "shape", ())[1:]) and hasattr(self, "n_features_in_"):
            self._check_width(self._match_columns(X, "X").shape[1], "X")
        return True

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


def _if_named(X: TableLike) -> TableLike:
    """X for scikit-learn's check of names, which must all be text; else a stand-in with none."""
    is_named = is_frame(X) and all(type(label) is str for label in column_names(X))
    return unbatched(X) if is_named else np.empty((1, 1))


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
