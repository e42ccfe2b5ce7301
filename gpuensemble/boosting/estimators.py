"""The scikit-learn face of gradient boosting."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np

from gpuensemble.backends import choose_backend
from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.backends.rules.elementary import sigmoid
from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import Classifier, Estimator, Regressor, all_or_nothing
from gpuensemble.base.metrics import CLASSIFICATION_METRICS, REGRESSION_METRICS, Metric, best_class
from gpuensemble.boosting import problem as problems
from gpuensemble.boosting.loop import Settings, boost, start_scores
from gpuensemble.boosting.monitor import Monitor
from gpuensemble.data.dataset import Dataset, read_classification, read_regression
from gpuensemble.data.labels import labels_at
from gpuensemble.tree.binning import MAX_BINS

# Turns raw scores into what a method returns.
Finish = Callable[[Backend, Array], Array]

_VALID = {
    "n_estimators": valid.integer(1),
    "learning_rate": valid.POSITIVE,
    "max_depth": valid.integer(1) | valid.NONE,
    "min_child_weight": valid.NON_NEGATIVE,
    "reg_lambda": valid.NON_NEGATIVE,
    "reg_alpha": valid.NON_NEGATIVE,
    "gamma": valid.NON_NEGATIVE,
    "subsample": valid.SHARE,
    "colsample_bytree": valid.SHARE,
    "colsample_bynode": valid.SHARE,
    "max_bins": valid.integer(2, MAX_BINS),
    "early_stopping_rounds": valid.integer(1) | valid.NONE,
    "random_state": valid.RANDOM_STATE,
    "n_jobs": valid.N_JOBS,
}

_SHARED_DOC = """
    n_estimators : int, default=100
        Boosting rounds: exactly this many, unless `early_stopping_rounds` is set.
    learning_rate : float, default=0.1
        The factor on every leaf value.
    max_depth : int or None, default=6
        The most splits from root to leaf. None sets no limit.
    min_child_weight : float, default=1.0
        The least sum of Hessians in a leaf.
    reg_lambda : float, default=1.0
        The L2 penalty on leaf values.
    reg_alpha : float, default=0.0
        The L1 penalty on leaf values.
    gamma : float, default=0.0
        The least gain for which a node is split, on XGBoost's scale.
    subsample : float, default=1.0
        Each row's chance of being used for a tree.
    colsample_bytree : float, default=1.0
        The share of the columns that a tree may use.
    colsample_bynode : float, default=1.0
        The share of its tree's columns that a node may use.
    max_bins : int, default=256
        Bins per column, from 2 to 256. Missing values have a bin of their own, so that at most
        255 hold values.
    early_stopping_rounds : int or None, default=None
        Stop after this many rounds without improvement on `X_val`, and keep the best round.
    eval_metric : str, list of str or None, default=None
        What to measure on `X_val` after each round; by default the loss. The last one decides
        early stopping.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the sampling of rows and columns.
    n_jobs : int or None, default=None
        CPU threads. None and -1 take all the cores that the process may use.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to fit. The model is the same everywhere, and predicts wherever `X` lives.

    Attributes
    ----------
    best_iteration_ : int
        The last round that the model keeps, counted from 0.
    n_estimators_ : int
        The rounds that the model keeps.
    evals_result_ : dict
        ``{"validation": {metric: [value after each round]}}``; empty without `X_val`.
    feature_importances_ : ndarray of shape (n_features,)
        Each feature's share of the total gain.
    device_ : str
        Where the model was fitted.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only when `X` had column names.
    """


class _GradientBoosting(Estimator):
    _losses: ClassVar[dict[str, Callable[[Backend, Dataset], problems.Problem]]]
    _metrics: ClassVar[dict[str, Metric]]  # the first is the default

    loss: str
    early_stopping_rounds: int | None
    eval_metric: str | list[str] | None
    random_state: Any
    device: str
    n_estimators: int

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        for name in (*_VALID, "loss", "eval_metric", "device"):
            setattr(self, name, arguments[name])

    def _read(self, backend: Backend, X: Array, y: Any, weights: Any, suffix: str = "") -> Dataset:
        raise NotImplementedError

    @all_or_nothing
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fit the model. If that fails, the estimator stays as it was.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            On the host or a GPU. NaN is missing; infinity is a value.
        y : array of shape (n_rows,)
        sample_weight : array of shape (n_rows,), optional
            A row of weight 0 is dropped, and whole weights count as repeated rows. Weights whose
            positive mean is below 1 are scaled up to it.
        X_val, y_val, sample_weight_val : optional
            Rows on which `eval_metric` is measured after each round.
        """
        valid.check_parameters(self, {"loss": valid.one_of(*self._losses), **_VALID})
        metrics = self._chosen_metrics()
        self._check_validation_arguments(X_val, y_val, sample_weight_val)
        X = self._read_training_features(X, y)
        backend = choose_backend(self.device, X, self.n_estimators, self.n_jobs)
        with backend.active():
            data = self._read(backend, X, y, sample_weight)
            problem = self._losses[self.loss](backend, data)
            monitor = None
            if X_val is not None:
                X_val = self._read_features(X_val, "X_val")
                validation = self._read(backend, X_val, y_val, sample_weight_val, "_val")
                monitor = Monitor(validation, metrics, self.early_stopping_rounds)
            settings = Settings(*(getattr(self, name) for name in Settings._fields))
            seed = valid.draw_seed(self.random_state)
            self._trees = boost(backend, data, problem, settings, seed, monitor)
        self._baseline = problem.baseline
        self.n_estimators_ = self._trees.n_trees // len(self._baseline)
        self.best_iteration_ = self.n_estimators_ - 1
        self.evals_result_ = {} if monitor is None else {"validation": monitor.history}
        self.device_ = backend.name
        return self

    def _chosen_metrics(self) -> dict[str, Metric]:
        name = valid.one_of(*self._metrics)
        names = valid.Valid(
            "a list of those",
            lambda x: isinstance(x, list | tuple) and len(x) > 0 and all(map(name.holds, x)),
        )
        valid.check_parameters(self, {"eval_metric": name | names | valid.NONE})
        chosen = self.eval_metric or next(iter(self._metrics))
        return {n: self._metrics[n] for n in ([chosen] if isinstance(chosen, str) else chosen)}

    def _check_validation_arguments(self, X_val: Any, y_val: Any, weights: Any) -> None:
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be passed together.")
        dependants = {
            "sample_weight_val": weights,
            "early_stopping_rounds": self.early_stopping_rounds,
            "eval_metric": self.eval_metric,
        }
        for name, value in dependants.items():
            if X_val is None and value is not None:
                raise ValueError(f"{name} needs validation rows: pass X_val and y_val to fit.")

    @property
    def feature_importances_(self) -> np.ndarray:
        self._check_fitted()
        return self._trees.gain_shares(self.n_features_in_)

    def apply(self, X: Any) -> Array:
        """The node number of the leaf that each row reaches in each tree.

        The shape is (n_rows, n_estimators_), with a last axis of n_classes for more than two.
        """
        backend, X = self._prepare(X)
        with backend.active():
            leaves = self._trees.predictor(backend).leaves(backend, X, 0, self._trees.n_trees)
            if len(self._baseline) == 1:
                return leaves
            return backend.xp.reshape(leaves, (X.shape[0], self.n_estimators_, -1))

    def _raw_scores(self, backend: Backend, X: Array) -> Array:
        raw = start_scores(backend, self._baseline, X.shape[0])
        self._trees.predictor(backend).add(backend, X, raw, 0, self._trees.n_trees)
        return raw

    def _answer(self, X: Any, finish: Finish) -> Array:
        backend, X = self._prepare(X)
        with backend.active():
            return finish(backend, self._raw_scores(backend, X))

    def _answer_by_round(self, X: Any, finish: Finish) -> Iterator[Array]:
        backend, X = self._prepare(X)
        trees, n_outputs = self._trees, len(self._baseline)
        with backend.active():
            raw = start_scores(backend, self._baseline, X.shape[0])
        for first in range(0, trees.n_trees, n_outputs):
            with backend.active():
                trees.predictor(backend).add(backend, X, raw, first, first + n_outputs)
                answer = finish(backend, backend.xp.asarray(raw, copy=True))
            yield answer


def _by_row(backend: Backend, raw: Array) -> Array:
    return raw[0, :] if raw.shape[0] == 1 else raw.T


def _probabilities(backend: Backend, raw: Array) -> Array:
    if raw.shape[0] > 1:
        return backend.softmax(raw).T
    second = backend.map(sigmoid, raw[0, :])
    return backend.xp.stack([1.0 - second, second], axis=1)


class GradientBoostingRegressor(Regressor, _GradientBoosting):
    __doc__ = f"""Second-order histogram gradient boosting for a numeric target.

    The metrics are "rmse" and "mae".

    Parameters
    ----------
    loss : "squared_error"{_SHARED_DOC}"""

    _losses: ClassVar = {"squared_error": problems.squared_error}
    _metrics = REGRESSION_METRICS

    def __init__(
        self,
        *,
        loss: str = "squared_error",
        n_estimators: int = 100,
        learning_rate: float = 0.1,
        max_depth: int | None = 6,
        min_child_weight: float = 1.0,
        reg_lambda: float = 1.0,
        reg_alpha: float = 0.0,
        gamma: float = 0.0,
        subsample: float = 1.0,
        colsample_bytree: float = 1.0,
        colsample_bynode: float = 1.0,
        max_bins: int = 256,
        early_stopping_rounds: int | None = None,
        eval_metric: str | list[str] | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _read(self, backend: Backend, X: Array, y: Any, weights: Any, suffix: str = "") -> Dataset:
        return read_regression(backend, X, y, weights, suffix)

    def predict(self, X: Any) -> Array:
        """The predicted target: float64 of shape (n_rows,), on the device of X."""
        return self._answer(X, _by_row)

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """`predict` after each round."""
        return self._answer_by_round(X, _by_row)


class GradientBoostingClassifier(Classifier, _GradientBoosting):
    __doc__ = f"""Second-order histogram gradient boosting for two or more classes.

    The metrics are "log_loss", "error" and "auc".

    Parameters
    ----------
    loss : "log_loss"{_SHARED_DOC}classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    """

    _losses: ClassVar = {"log_loss": problems.log_loss}
    _metrics = CLASSIFICATION_METRICS

    def __init__(
        self,
        *,
        loss: str = "log_loss",
        n_estimators: int = 100,
        learning_rate: float = 0.1,
        max_depth: int | None = 6,
        min_child_weight: float = 1.0,
        reg_lambda: float = 1.0,
        reg_alpha: float = 0.0,
        gamma: float = 0.0,
        subsample: float = 1.0,
        colsample_bytree: float = 1.0,
        colsample_bynode: float = 1.0,
        max_bins: int = 256,
        early_stopping_rounds: int | None = None,
        eval_metric: str | list[str] | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _read(self, backend: Backend, X: Array, y: Any, weights: Any, suffix: str = "") -> Dataset:
        known = self.classes_ if suffix else None
        data = read_classification(backend, X, y, weights, suffix, known)
        assert data.classes is not None
        self.classes_ = data.classes
        return data

    def _labels(self, backend: Backend, raw: Array) -> Array:
        return labels_at(self.classes_, best_class(backend, raw), backend)

    def _predict_indices(self, backend: Backend, X: Array) -> Array:
        return best_class(backend, self._raw_scores(backend, X))

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row, on the device of X; text comes as a NumPy array."""
        return self._answer(X, self._labels)

    def predict_proba(self, X: Any) -> Array:
        """Probabilities of shape (n_rows, n_classes), in the order of `classes_`."""
        return self._answer(X, _probabilities)

    def decision_function(self, X: Any) -> Array:
        """Raw scores: the second class's log odds (n_rows,), or logits (n_rows, n_classes)."""
        return self._answer(X, _by_row)

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """`predict` after each round."""
        return self._answer_by_round(X, self._labels)

    def staged_predict_proba(self, X: Any) -> Iterator[Array]:
        """`predict_proba` after each round."""
        return self._answer_by_round(X, _probabilities)

    def staged_decision_function(self, X: Any) -> Iterator[Array]:
        """`decision_function` after each round."""
        return self._answer_by_round(X, _by_row)
