"""Fitting one estimator to some rows, and reading its predictions as columns of numbers."""

import inspect
from functools import cached_property
from typing import NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends import move
from gpuensemble.backends.dlpack import is_tensor
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.base.estimator import Estimator
from gpuensemble.base.foreign import take_columns
from gpuensemble.data.arrays import as_array
from gpuensemble.data.frames import is_series
from gpuensemble.data.labels import positions_among
from gpuensemble.stacking.tables import as_table, on_host, table_backend, take

FitArguments = dict[str, ArrayLike]


class HostCache:
    """A table or vector. The first estimator that needs it on the host has it copied there."""

    def __init__(self, values: TableLike) -> None:
        self.values = values

    @cached_property
    def _host_values(self) -> TableLike:
        return on_host(self.values)

    def read_by(self, estimator: EstimatorLike) -> TableLike:
        return self.values if isinstance(estimator, Estimator) else self._host_values


class FitData(NamedTuple):
    """The rows of positive weight."""

    X: HostCache
    y: HostCache  # values, or indices into the classes
    columns: np.ndarray  # each row's number among those given: its column if X is a kernel


def row_arguments(
    name: str, estimator: EstimatorLike, weights: ArrayLike, groups: ArrayLike
) -> FitArguments:
    """The arguments through which an estimator's `fit` takes the weights and the groups."""
    if isinstance(estimator, Pipeline) and not get_config()["enable_metadata_routing"]:
        step, last = estimator.steps[-1]
        inner = row_arguments(name, last, weights, groups)
        return {f"{step}__{key}": value for key, value in inner.items()}
    parameters, arguments = inspect.signature(estimator.fit).parameters, {}
    if weights is not None:
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        if "sample_weight" not in parameters and not takes_any:
            raise ValueError(
                f"{name} ({type(estimator).__name__}) takes no sample_weight. "
                "Wrap it in a Bagging estimator, which draws rows by weight, or pass none."
            )
        arguments["sample_weight"] = weights
    if groups is not None:
        splitter = get_routing_for_object(getattr(estimator, "cv", None))
        takes_groups = "groups" in parameters or splitter.consumes("split", ["groups"])
        if takes_groups and not _has_given_folds(estimator):
            arguments["groups"] = groups
    return arguments


def _has_given_folds(estimator: EstimatorLike) -> bool:
    return isinstance(getattr(estimator, "cv", None), str | list | tuple)


def take_arguments(arguments: FitArguments, n_rows: int, rows: np.ndarray | None) -> FitArguments:
    """Arguments of `fit` for some rows. Those without an entry for each row stay as they are."""

    def for_rows(value: ArrayLike) -> ArrayLike:
        is_list = isinstance(value, list) and len(value) == n_rows
        value = as_table(value) if is_list or is_series(value) or is_tensor(value) else value
        return take(value, rows) if getattr(value, "shape", ())[:1] == (n_rows,) else value

    return {key: for_rows(value) for key, value in arguments.items()}


class FittedModel(NamedTuple):
    """A fitted estimator, and the columns of X that it takes."""

    estimator: EstimatorLike
    columns: np.ndarray | None  # of X, if X is a kernel: those of the rows that it was fitted to

    def features(self, X: HostCache, rows: np.ndarray | None) -> TableLike:
        table = take(X.read_by(self.estimator), rows)
        return table if self.columns is None else take_columns(table, self.columns)


def fit_model(
    template: EstimatorLike, data: FitData, arguments: FitArguments, rows: np.ndarray | None
) -> FittedModel:
    """A clone, fitted to some rows or all."""
    is_kernel = get_tags(template).input_tags.pairwise
    model = FittedModel(clone(template), take(data.columns, rows) if is_kernel else None)
    arguments = take_arguments(arguments, len(data.columns), rows)
    arguments = {key: HostCache(value).read_by(template) for key, value in arguments.items()}
    X, y = model.features(data.X, rows), take(data.y.read_by(template), rows)
    model.estimator.fit(X, y, **arguments)
    return model


class PredictionReader(NamedTuple):
    """Turns the predictions of a member's models into columns for the final estimator."""

    name: str
    method: str
    classes: list[np.ndarray]  # the stack's, by output; empty for a regressor
    votes: bool  # whether the predictions are labels of one output
    as_probabilities: bool  # whether votes stay fractions, rather than becoming the winner's index
    is_prefit: bool

    def scores(self, model: FittedModel, X: HostCache, rows: np.ndarray | None) -> Array:
        """Columns that may be averaged over models: float64 (n_rows, width), where X lives."""
        output = getattr(model.estimator, self.method)(model.features(X, rows))
        with (backend := table_backend(X.values)).active():
            if isinstance(output, list):
                known = zip(output, model.estimator.classes_, self.classes, strict=True)
                parts = [self._align_classes(backend, *each)[:, 1:] for each in known]
                return backend.xp.concat(parts, axis=1)
            output = as_array(output, f"The prediction of {self.name}")
            if len(self.classes) != 1 or not is_classifier(model.estimator):
                return _as_columns(backend, output)
            labels, (classes,) = model.estimator.classes_, self.classes
            if self.votes:
                own = labels if isinstance(output, np.ndarray) else backend.from_host(labels)
                output = output[:, None] == own
            elif self.method == "decision_function":
                return self._margins(backend, _as_columns(backend, output), labels)
            return self._align_classes(backend, output, labels, classes)

    def finish(self, backend: Backend, scores: Array) -> Array:
        """The columns that the final estimator gets, from mean `scores`."""
        if self.votes and not self.as_probabilities:
            return to_float(backend.xp.argmax(scores, axis=1, keepdims=True))
        is_pair = len(self.classes) == 1 and len(self.classes[0]) == 2 == scores.shape[1]
        # The first class's probability says nothing that the second's does not.
        return scores[:, 1:] if is_pair and self.method != "decision_function" else scores

    def _margins(self, backend: Backend, margins: Array, labels: np.ndarray) -> Array:
        (classes,), xp = self.classes, backend.xp
        if len(labels) == len(classes):
            return margins
        if len(labels) == 2:
            margins = xp.concat([-margins, margins], axis=1)
        if margins.shape[1] != len(labels):
            raise ValueError(
                f"A fold of {self.name} lacks a class, and its decision_function has no column "
                "for each class. Use a stratified cv, or another stack_method."
            )
        return self._align_classes(
            backend, margins, labels, classes, xp.min(margins, axis=1)[:, None]
        )

    def _align_classes(
        self,
        backend: Backend,
        output: Array,
        labels: ArrayLike,
        classes: np.ndarray,
        fill: Array = None,
    ) -> Array:
        """A column for each of the stack's classes, from one for each that a model has seen."""
        xp, output = backend.xp, _as_columns(backend, output)
        position = np.asarray(labels)
        if position.tolist() == list(range(len(classes))):
            return output
        if self.is_prefit or position.dtype.kind not in "iu" or len(labels) == len(classes):
            position = self._positions(position, classes)
        if np.array_equal(position, np.arange(len(classes))):
            return output
        source = np.full(len(classes), len(labels))
        source[position] = np.arange(len(labels))
        padded = xp.concat([output, xp.zeros_like(output[:, :1]) if fill is None else fill], axis=1)
        return xp.take(padded, backend.from_host(source), axis=1)

    def _positions(self, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
        position = positions_among(labels, classes)
        if (position < 0).any():
            raise ValueError(
                f"{self.name} knows classes that y lacks: {labels[position < 0].tolist()}."
            )
        return position


def _as_columns(backend: Backend, output: Array) -> Array:
    columns = backend.xp.astype(move(output, backend), backend.xp.float64, copy=False)
    return columns[:, None] if columns.ndim == 1 else columns


class StackMember(NamedTuple):
    """A fitted member of a stack."""

    reader: PredictionReader
    models: list[FittedModel]  # one that has seen all rows, or those of the folds

    def columns(self, X: HostCache) -> Array:
        scores = [self.reader.scores(model, X, None) for model in self.models]
        with (backend := table_backend(X.values)).active():
            mean = sum(scores[1:], scores[0]) / float(len(scores)) if scores[1:] else scores[0]
            return self.reader.finish(backend, mean)
