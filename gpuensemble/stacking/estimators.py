"""The scikit-learn face of stacking."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.utils.metaestimators import available_if

from gpuensemble.aliases import Array
from gpuensemble.backends import move
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.base import parameters as valid
from gpuensemble.base import progress
from gpuensemble.base.estimator import Classifier, Regressor
from gpuensemble.data.arrays import as_finite, target_columns
from gpuensemble.data.frames import warn_if_misaligned
from gpuensemble.data.labels import labels_at, positions_among, read_labels
from gpuensemble.stacking.members import Reader
from gpuensemble.stacking.named import is_estimator
from gpuensemble.stacking.stack import Stack, combiners_in
from gpuensemble.stacking.tables import home_of

METHODS: tuple[str, ...] = "predict_proba", "decision_function", "predict"

_VALID = {
    "final_estimator": valid.NONE | valid.Valid("an instance of an estimator", is_estimator),
    "cv": valid.NONE
    | valid.integer(2)
    | valid.one_of("prefit")
    | valid.Valid(
        "a splitter or a list of (train, test) rows",
        lambda x: (
            not isinstance(x, str | type) and (hasattr(x, "split") or isinstance(x, Iterable))
        ),
    ),
    "passthrough": valid.BOOLEAN
    | valid.Valid(
        "a list of column names or positions",
        lambda x: (
            isinstance(x, list | tuple)
            and all(isinstance(c, str) or valid.is_integer(c) for c in x)
        ),
    ),
    "refit": valid.BOOLEAN,
    "n_jobs": valid.N_JOBS,
}
_DOC = f"""
    cv : int, splitter, list of (train, test) rows, "prefit" or None, default=None
        The folds; None means 5. The final estimator learns from the rows that some fold holds out.
        With `groups`, a number makes folds that keep each group together. "prefit" takes the
        members as they are, so `X` must be new to them.
    passthrough : bool or list of column names or positions, default=False
        The columns of `X` that the final estimator also gets.
    refit : bool, default=True
        Whether members are fitted again to all rows. If not, their folds' models are averaged.
    n_jobs : int or None, default=None
        How many fits run at once. None means one, which may use the threads of its own `n_jobs`.\
{progress.DOC}
        A step is one fit. A member that has begun is finished, and later ones are dropped.

    Attributes
    ----------
    estimators_ : list
        The fitted members. With `refit=False`, each is the list of its folds' models.
    named_estimators_ : Bunch
        The same by name, with "drop" for the others.
    final_estimator_ : estimator
    stack_method_ : list of str
        The method that each member answers with.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only when `X` had column names.
    """


def _final_has(method: str) -> Callable[[Any], bool]:
    return lambda stack: hasattr(
        getattr(stack, "final_estimator_", stack._final_template()), method
    )


def _moved(backend: Backend, answer: Any, X: Any) -> Any:
    """An array, or a tuple of them such as a mean and its deviation, where X lives."""
    if isinstance(answer, tuple):
        return tuple(_moved(backend, part, X) for part in answer)
    with backend.active():
        return like(move(answer, backend), X)


class StackingClassifier(Classifier, Stack):
    __doc__ = f"""A classifier that learns from its members' out-of-fold predictions.

    Parameters
    ----------
    estimators : list of (str, estimator or "drop")
        Any mix of gpuensemble's estimators and others. They learn the indices of the classes.
    final_estimator : classifier or None, default=None
        None means scikit-learn's `LogisticRegression`.
    stack_method : {{"auto", "predict_proba", "decision_function", "predict"}}, default="auto"
        What to ask the members for; "auto" takes the first that each has. gpuensemble's combiners
        take probabilities, and count a label as certainty.{_DOC}"""

    _valid = _VALID | {"stack_method": valid.one_of("auto", *METHODS)}

    stack_method: str

    def __init__(
        self,
        estimators: Any,
        final_estimator: Any = None,
        *,
        cv: Any = None,
        stack_method: str = "auto",
        n_jobs: int | None = None,
        passthrough: Any = False,
        verbose: int = 0,
        refit: bool = True,
        callbacks: Any = None,
        time_limit: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _default_final(self) -> Any:
        return LogisticRegression()

    def _check_kinds(self) -> None:
        if not is_classifier(self._final_template()):
            raise ValueError(f"final_estimator must be a classifier; got {self.final_estimator!r}.")

    def _read_target(self, backend: Backend, y: Any, n_rows: int, kept: Array | None) -> Array:
        xp, columns = backend.xp, target_columns(y)
        classes, indices = [], []
        for column in columns if len(columns) > 1 else [y]:
            labels, index = read_labels(column, "y", n_rows, None, backend)
            if kept is not None:
                present = labels[backend.to_host(xp.sort(xp.unique_values(xp.take(index, kept))))]
                renumbered = np.maximum(positions_among(labels, present), 0)
                labels, index = present, xp.take(backend.from_host(renumbered), index)
            classes.append(labels)
            indices.append(index)
        if len(classes) == 1:
            self.classes_ = classes[0]
            return indices[0]
        if max(map(len, classes)) > 2:
            raise ValueError("y has several columns, so each must be a label of two classes.")
        self.classes_ = classes
        return xp.stack(indices, axis=1)

    def _check_held_out(self, y: Array) -> None:
        if y.ndim > 1:
            return
        backend = home_of(y)
        with backend.active():
            present = backend.to_host(backend.xp.unique_values(y))
        if absent := np.delete(self.classes_, present).tolist():
            raise ValueError(
                f"cv holds out no row of the classes {absent}, so the stack could never predict "
                "them. Hold out more rows, or use a stratified splitter."
            )

    def _reader(self, name: str, template: Any) -> Reader:
        methods = METHODS if self.stack_method == "auto" else (self.stack_method,)
        as_probabilities = bool(combiners_in(self._final_template()))
        if as_probabilities:
            methods = tuple(method for method in methods if method != "decision_function")
            if not methods or not is_classifier(template):
                raise ValueError(
                    f"gpuensemble's combiners need probabilities or labels from {name}, not "
                    "decision_function or a regressor's values."
                )
        method = next((method for method in methods if hasattr(template, method)), None)
        if method is None:
            raise ValueError(f"The stack's {name} has no method {' or '.join(methods)}.")
        classes = self._classes_by_output()
        votes = method == "predict" and is_classifier(template) and len(classes) == 1
        return Reader(name, method, classes, votes, as_probabilities, self._is_prefit)

    def _indices(self, X: Any, **arguments: Any) -> tuple[Backend, Array]:
        backend, answer = self._ask_final("predict", X, **arguments)
        with backend.active():
            return backend, to_int(move(answer, backend))

    @available_if(_final_has("predict"))
    def predict(self, X: Any, **arguments: Any) -> Array:
        """Each row's label, on the device of X. The arguments go to the final estimator."""
        backend, indices = self._indices(X, **arguments)
        with backend.active():
            if not isinstance(self.classes_, list):
                return like(labels_at(self.classes_, indices, backend), X)
            labels = [labels_at(c, indices[:, i], backend) for i, c in enumerate(self.classes_)]
            return like(home_of(labels[0]).xp.stack(labels, axis=1), X)

    @available_if(_final_has("predict_proba"))
    def predict_proba(self, X: Any) -> Array:
        """Probabilities (n_rows, n_classes); for several labels, that of each one's last class."""
        backend, shares = self._ask_final("predict_proba", X)
        if not isinstance(shares, list):
            return _moved(backend, shares, X)
        with backend.active():
            last = [move(part, backend)[:, -1] for part in shares]
            return like(backend.xp.stack(last, axis=1), X)

    @available_if(_final_has("decision_function"))
    def decision_function(self, X: Any) -> Array:
        """The final estimator's decision function, on the device of X."""
        return _moved(*self._ask_final("decision_function", X), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that are predicted right, computed on the device of X."""
        warn_if_misaligned(X, {"y": y, "sample_weight": sample_weight})
        backend, indices = self._indices(X)
        with backend.active():
            return self._score(backend, indices, y, sample_weight)


class StackingRegressor(Regressor, Stack):
    __doc__ = f"""A regressor that learns from its members' out-of-fold predictions.

    Parameters
    ----------
    estimators : list of (str, estimator or "drop")
        Any mix of gpuensemble's regressors and others.
    final_estimator : regressor or None, default=None
        None means scikit-learn's `RidgeCV`.{_DOC}"""

    _valid = _VALID

    def __init__(
        self,
        estimators: Any,
        final_estimator: Any = None,
        *,
        cv: Any = None,
        n_jobs: int | None = None,
        passthrough: Any = False,
        verbose: int = 0,
        refit: bool = True,
        callbacks: Any = None,
        time_limit: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _default_final(self) -> Any:
        return RidgeCV()

    def _check_kinds(self) -> None:
        parts = {f"Member {name!r}": member for name, member in self._templates().items()}
        for name, part in (parts | {"final_estimator": self._final_template()}).items():
            if not is_regressor(part):
                raise ValueError(f"{name} must be a regressor; got {part!r}.")

    def _read_target(self, backend: Backend, y: Any, n_rows: int, kept: Array | None) -> Array:
        return as_finite(y, "y", n_rows, backend)

    def _reader(self, name: str, template: Any) -> Reader:
        return Reader(name, "predict", [], False, False, self._is_prefit)

    def predict(self, X: Any, **arguments: Any) -> Array:
        """The predicted target, on the device of X. The arguments go to the final estimator."""
        return _moved(*self._ask_final("predict", X, **arguments), X)
