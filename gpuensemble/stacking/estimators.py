"""StackingClassifier and StackingRegressor."""

from collections.abc import Callable, Iterable

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.utils.metaestimators import available_if

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends import move
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.base import parameters as valid
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import Classifier, Regressor
from gpuensemble.base.log_probabilities import logarithm
from gpuensemble.base.progress import Callbacks
from gpuensemble.data.arrays import as_finite, target_columns
from gpuensemble.data.frames import warn_if_misaligned
from gpuensemble.data.labels import labels_at, positions_among, read_labels
from gpuensemble.stacking.folds import CrossValidation
from gpuensemble.stacking.members import PredictionReader
from gpuensemble.stacking.named import NamedEstimators
from gpuensemble.stacking.stack import X_DOC, Stack, combiners_in
from gpuensemble.stacking.tables import Passthrough, table_backend

METHODS: tuple[str, ...] = "predict_proba", "decision_function", "predict"

_VALID = {
    "final_estimator": valid.NONE | valid.Valid("an instance of an estimator", valid.is_estimator),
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
_DOC = """
Parameters
----------
cv : int, splitter, list of (train, test) rows or "prefit"
    The folds; None means 5. The final estimator learns from the rows that some fold holds out.
    With `groups`, a number makes folds that keep each group together. "prefit" takes the
    members as they are, so `X` must be new to them.
passthrough : bool or list of column names or positions
    The columns of `X` that the final estimator also gets.
refit : bool
    Whether members are fitted again to all rows. If not, their folds' models are averaged.
n_jobs : int
    How many fits run at once. None means one, which may use the threads of its own `n_jobs`.
time_limit : float
    Seconds after which no further member is begun. Those that are left are dropped.

Attributes
----------
estimators_ : list
    The fitted members. With `refit=False`, each is the list of its folds' models.
named_estimators_ : Bunch
    The same by name, with "drop" for the others.
final_estimator_ : estimator
    The fitted final estimator.
stack_method_ : list of str
    The method by which each member predicts.
oof_scores_ : dict of str to float
    Each member's weighted accuracy or R² on the rows that were held out. NaN where its
    predictions do not tell that, as a regressor's do not in a classifier's stack.
oof_predictions_ : array of shape (n_samples, n_columns)
    The members' out-of-fold predictions, in the columns of `transform`. NaN for a row that has
    weight 0 or that no fold holds out. Neither `save` nor pickle keeps them.
"""


def _final_has(method: str) -> Callable[[Stack], bool]:
    return lambda stack: hasattr(
        getattr(stack, "final_estimator_", stack._final_template()), method
    )


def _like_input(backend: Backend, output: Array, X: TableLike) -> Array:
    """An array, or a tuple of them such as a mean and its deviation, where X lives."""
    if isinstance(output, tuple):
        return tuple(_like_input(backend, part, X) for part in output)
    with backend.active():
        return like(move(output, backend), X)


@document(_DOC)
class StackingClassifier(Classifier, Stack):
    """A classifier that learns from its members' out-of-fold predictions.

    Parameters
    ----------
    estimators : list of (str, estimator or "drop")
        Any mix of gpuensemble's estimators and others. They learn the indices of the classes.
    final_estimator : classifier
        None means scikit-learn's `LogisticRegression`.
    stack_method : {"auto", "predict_proba", "decision_function", "predict"}
        The members' method; "auto" takes the first that each has. gpuensemble's combiners
        take probabilities, and count a label as certainty.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list of them by output
        The sorted labels.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import gpuensemble as ge
    >>> X, y = load_iris(return_X_y=True)
    >>> stump, tree = (ge.DecisionTreeClassifier(max_depth=d, random_state=0) for d in (1, 3))
    >>> members = [("stump", stump), ("tree", tree)]
    >>> stack = ge.StackingClassifier(members).fit(X, y)
    >>> stack.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    _valid = _VALID | {"stack_method": valid.one_of("auto", *METHODS)}
    _default_final = LogisticRegression
    _class_of_label = -1  # whose probability `predict_proba` gives, for each of several labels

    stack_method: str

    def __init__(
        self,
        estimators: NamedEstimators,
        final_estimator: EstimatorLike | None = None,
        *,
        cv: CrossValidation = None,
        stack_method: str = "auto",
        n_jobs: int | None = None,
        passthrough: Passthrough = False,
        verbose: int = 0,
        refit: bool = True,
        handle_unknown: str = "missing",
        callbacks: Callbacks = None,
        time_limit: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _check_kinds(self) -> None:
        if not is_classifier(self._final_template()):
            raise ValueError(f"final_estimator must be a classifier; got {self.final_estimator!r}.")

    def _read_target(
        self, backend: Backend, y: ArrayLike, n_rows: int, kept: Array | None
    ) -> Array:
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
        with (backend := table_backend(y)).active():
            present = backend.to_host(backend.xp.unique_values(y))
        if absent := np.delete(self.classes_, present).tolist():
            raise ValueError(
                f"cv holds out no row of the classes {absent}, so the stack could never predict "
                "them. Hold out more rows, or use a stratified splitter."
            )

    def _reader(self, name: str, template: EstimatorLike) -> PredictionReader:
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
        return PredictionReader(name, method, classes, votes, as_probabilities, self._is_prefit)

    def _indices(self, X: TableLike, **arguments: object) -> tuple[Backend, Array]:
        backend, output = self._call_final("predict", X, **arguments)
        with backend.active():
            return backend, to_int(move(output, backend))

    @available_if(_final_has("predict"))
    @document(X_DOC)
    def predict(self, X: TableLike, **arguments: object) -> Array:
        """Predict the class of each row.

        Parameters
        ----------
        **arguments : dict
            For the final estimator's `predict`.

        Returns
        -------
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            The labels, on the device of X. Strings come as a NumPy array.
        """
        backend, indices = self._indices(X, **arguments)
        with backend.active():
            if not isinstance(self.classes_, list):
                return like(labels_at(self.classes_, indices, backend), X)
            labels = [labels_at(c, indices[:, i], backend) for i, c in enumerate(self.classes_)]
            return like(table_backend(labels[0]).xp.stack(labels, axis=1), X)

    @available_if(_final_has("predict_proba"))
    @document(X_DOC)
    def predict_proba(self, X: TableLike) -> Array:
        """Predict class probabilities.

        Returns
        -------
        proba : array of shape (n_samples, n_classes) or (n_samples, n_outputs)
            On the device of X. For several outputs, the probability of each one's last class.
        """
        return _like_input(*self._by_class("predict_proba", X), X)

    @available_if(_final_has("predict_proba"))
    @document(X_DOC)
    def predict_log_proba(self, X: TableLike) -> Array:
        """Predict the logarithms of the class probabilities, by the final estimator if it can.

        Returns
        -------
        log_proba : array of shape (n_samples, n_classes) or (n_samples, n_outputs)
            The columns are those of `predict_proba`.
        """
        if _final_has("predict_log_proba")(self):
            with np.errstate(divide="ignore"):
                return _like_input(*self._by_class("predict_log_proba", X), X)
        backend, proba = self._by_class("predict_proba", X)
        with backend.active():
            return like(logarithm(backend, move(proba, backend)), X)

    def _by_class(self, method: str, X: TableLike) -> tuple[Backend, Array]:
        """As `_call_final`. A list by output becomes a column for each."""
        backend, proba = self._call_final(method, X)
        if not isinstance(proba, list):
            return backend, proba
        with backend.active():
            chosen = [move(part, backend)[:, self._class_of_label] for part in proba]
            return backend, backend.xp.stack(chosen, axis=1)

    @available_if(_final_has("decision_function"))
    @document(X_DOC)
    def decision_function(self, X: TableLike) -> Array:
        """Compute the final estimator's decision function.

        Returns
        -------
        scores : array of shape (n_samples, n_classes), or (n_samples,) for two classes
            On the device of X.
        """
        return _like_input(*self._call_final("decision_function", X), X)

    @document(X_DOC)
    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy on the given rows, computed on the device of X.

        Returns
        -------
        score : float
            The weighted fraction of rows whose labels are all predicted correctly.
        """
        warn_if_misaligned(X, {"y": y, "sample_weight": sample_weight})
        backend, indices = self._indices(X)
        with backend.active():
            return self._score(backend, indices, y, sample_weight)


@document(_DOC)
class StackingRegressor(Regressor, Stack):
    """A regressor that learns from its members' out-of-fold predictions.

    Parameters
    ----------
    estimators : list of (str, estimator or "drop")
        Any mix of gpuensemble's regressors and others.
    final_estimator : regressor
        None means scikit-learn's `RidgeCV`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> import gpuensemble as ge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> stump, tree = (ge.DecisionTreeRegressor(max_depth=d, random_state=0) for d in (1, 3))
    >>> members = [("stump", stump), ("tree", tree)]
    >>> stack = ge.StackingRegressor(members).fit(X[:350], y[:350])
    >>> round(stack.score(X[350:], y[350:]), 2)
    0.39
    """

    _valid, _default_final = _VALID, RidgeCV

    def __init__(
        self,
        estimators: NamedEstimators,
        final_estimator: EstimatorLike | None = None,
        *,
        cv: CrossValidation = None,
        n_jobs: int | None = None,
        passthrough: Passthrough = False,
        verbose: int = 0,
        refit: bool = True,
        handle_unknown: str = "missing",
        callbacks: Callbacks = None,
        time_limit: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _check_kinds(self) -> None:
        parts = {f"Member {name!r}": member for name, member in self._templates().items()}
        for name, part in (parts | {"final_estimator": self._final_template()}).items():
            if not is_regressor(part):
                raise ValueError(f"{name} must be a regressor; got {part!r}.")

    def _read_target(
        self, backend: Backend, y: ArrayLike, n_rows: int, kept: Array | None
    ) -> Array:
        return as_finite(y, "y", n_rows, backend)

    def _reader(self, name: str, template: EstimatorLike) -> PredictionReader:
        return PredictionReader(name, "predict", [], False, False, self._is_prefit)

    @document(X_DOC)
    def predict(self, X: TableLike, **arguments: object) -> Array:
        """Predict the target of each row.

        Parameters
        ----------
        **arguments : dict
            For the final estimator's `predict`.

        Returns
        -------
        y : array of shape (n_samples,)
            The final estimator's predictions, on the device of X.
        """
        return _like_input(*self._call_final("predict", X, **arguments), X)
