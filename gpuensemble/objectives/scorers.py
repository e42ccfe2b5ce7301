"""scikit-learn's scorers and plain functions `f(y_true, y_pred)` as metrics. All run on the host.

Nothing says what a plain function takes or which way it points. So it is tried on the validation
targets, with perfect predictions and with several kinds of bad ones.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import make_scorer

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.base.log_probabilities import log_probabilities
from gpuensemble.base.sklearn_private import scorer_parts
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import BaseLoss, by_row
from gpuensemble.objectives.metrics import Measure, Metric, best_classes

Function = Callable[..., float]

# Differences below this fraction of the largest one count as none.
TOLERANCE = 1e-6
# How far perfect probabilities lie from 0 and 1, and perfect values from their targets.
DOUBT, SHRINKAGE = 1e-7, 1e-12
_ADVICE = "Pass make_scorer(...) or CustomMetric(function, greater_is_better=...) instead."


class _Regressor(RegressorMixin, BaseEstimator):
    """Stands in for a model before a scorer. Its X is a round's answers, by method."""

    def predict(self, X: Callable[[str], np.ndarray]) -> np.ndarray:
        return X("predict")


class _Classifier(ClassifierMixin, BaseEstimator):
    def __init__(self, classes: list[np.ndarray]) -> None:
        self.classes, self.classes_ = classes, classes[0] if len(classes) == 1 else classes

    def predict(self, X: Callable[[str], np.ndarray]) -> np.ndarray:
        return self.classes[0][X("predict")]

    def predict_proba(self, X: Callable[[str], np.ndarray]) -> np.ndarray:
        proba = X("predict_proba")
        return np.column_stack([1.0 - proba, proba]) if proba.ndim == 1 else proba

    def predict_log_proba(self, X: Callable[[str], np.ndarray]) -> np.ndarray:
        return X("predict_log_proba")

    def decision_function(self, X: Callable[[str], np.ndarray]) -> np.ndarray:
        return X("decision_function")


class _Scoring:
    """A scorer with one set's targets and weights. If `by_index`, it sees 0, 1, ... for labels."""

    def __init__(self, scorer: Function, by_index: bool, backend: Backend, data: Dataset) -> None:
        self.scorer, self.y = scorer, by_row(backend.to_host(data.target))
        classes = [np.arange(len(own)) for own in data.classes] if by_index else data.classes
        self.model = _Classifier(classes) if classes else _Regressor()
        if classes:
            self.y = classes[0][self.y.astype(np.intp)]
        self.keywords = {}
        if data.weights.values is not None or data.weights.repeats is not None:
            weights = data.weights.times(backend.from_host(np.ones(data.n_rows)))
            self.keywords["sample_weight"] = backend.to_host(weights)

    def __call__(self, answers: Callable[[str], np.ndarray]) -> float:
        # Copies, since the function may keep or change them.
        keywords = {name: value.copy() for name, value in self.keywords.items()}
        return float(
            self.scorer(self.model, lambda x: answers(x).copy(), self.y.copy(), **keywords)
        )


def _answer(backend: Backend, loss: BaseLoss, raw: Array, method: str) -> np.ndarray:
    if method == "predict_log_proba":
        return backend.to_host(log_probabilities(backend, loss.link, raw))
    if method == "predict" and loss.task in ("binary", "multiclass"):
        raw = best_classes(backend, loss, raw)
    elif method != "decision_function":
        raw = loss.link(backend, raw)
    return by_row(backend.to_host(raw))


def _prepare(
    scorer: Function, by_index: bool, backend: Backend, loss: BaseLoss, data: Dataset
) -> Measure:
    function, arguments = scorer_parts(scorer)
    if not data.classes and "predict" not in np.array(arguments["response_method"], ndmin=1):
        raise ValueError(f"eval_metric {name_of(function)!r} is for classifiers.")
    _check_weights(function, data)
    scoring = _Scoring(scorer, by_index, backend, data)

    def measure(raw: Array) -> Deferred[float]:
        return partial(scoring, partial(_answer, backend, loss, raw))

    return measure


def _parameters(function: Function) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _check_weights(function: Function, data: Dataset) -> None:
    takes = any(p.name == "sample_weight" or p.kind == p.VAR_KEYWORD for p in _parameters(function))
    if not takes and (data.weights.values is not None or data.weights.repeats is not None):
        raise ValueError(
            f"The validation rows have weights, from sample_weight or class_weight, but "
            f"eval_metric {name_of(function)!r} has no parameter sample_weight."
        )


def name_of(function: Function) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def of_scorer(scorer: Function) -> Metric:
    return Metric(partial(_prepare, scorer, False), greater_is_better=True)


def of_function(function: Function) -> Metric:
    prepare = partial(_prepare, make_scorer(function), False)
    return Metric(prepare, resolve=partial(_resolve, function))


def _resolve(
    function: Function, backend: Backend, loss: BaseLoss, data: Dataset, decides: bool
) -> Metric:
    """Take the first form of call that tells perfect predictions from bad ones."""
    _check_weights(function, data)
    name, runs, errors = name_of(function), [], []
    trials = list(_trials(backend.to_host(data.target), loss, bool(data.classes)))
    for method, by_index in _forms(function, bool(data.classes)):
        scorer = make_scorer(function, response_method=method)
        scoring = _Scoring(scorer, by_index, backend, data)
        try:
            with warnings.catch_warnings(action="ignore"):
                perfect, *others = (scoring(answers.__getitem__) for answers in trials)
        except Exception as error:  # whatever it is, this form does not suit the function
            errors.append(error)
            continue
        runs.append(Metric(partial(_prepare, scorer, by_index)))
        gaps = [perfect - other for other in others if not math.isnan(perfect - other)]
        largest = max((abs(gap) for gap in gaps if math.isfinite(gap)), default=0.0)
        rounding = 1e-9 * max(abs(perfect) if math.isfinite(perfect) else 0, bool(data.classes))
        signs = {gap > 0.0 for gap in gaps if abs(gap) > max(TOLERANCE * largest, rounding)}
        if len(signs) == 2 and decides:
            raise ValueError(
                f"eval_metric {name!r} is neither highest nor lowest for perfect predictions, so "
                f"its direction is unknown. {_ADVICE}"
            )
        if signs:
            return runs[-1]._replace(greater_is_better=True in signs)
    if not runs:
        causes = " Or: ".join(dict.fromkeys(str(error).rstrip(".") + "." for error in errors))
        message = f"eval_metric {name!r} fails when called as f(y_true, y_pred): {causes}"
        raise ValueError(message) from errors[0]
    if decides:
        raise ValueError(
            f"eval_metric {name!r} does not tell perfect predictions from bad ones, so its "
            f"direction is unknown. Do the validation rows have a single class or value? {_ADVICE}"
        )
    return runs[0]


def _forms(function: Function, has_classes: bool) -> list[tuple[str, bool]]:
    """The response methods to try, each with the labels as they are and then `by_index`."""
    if not has_classes:
        return [("predict", False)]
    takes_margins = any(p.name == "pred_decision" for p in _parameters(function))  # `hinge_loss`
    methods = ["decision_function"] if takes_margins else ["predict_proba", "predict"]
    return [(method, by_index) for by_index in (False, True) for method in methods]


def _trials(target: np.ndarray, loss: BaseLoss, has_classes: bool) -> Iterator[dict[str, Array]]:
    """Answers that are perfect, too high, too low, the wrong way round, and shuffled.

    All lie strictly within the targets' range, where any metric is defined.
    """
    right, n_rows = target.astype(np.float64), target.shape[1]
    if not has_classes:
        right += SHRINKAGE * (right.mean(axis=1, keepdims=True) - right)
        right = np.broadcast_to(right, (loss.n_outputs, n_rows))
    order, opposite = np.argsort(right, axis=1), np.empty(right.shape)
    np.put_along_axis(opposite, order, np.sort(right, axis=1)[:, ::-1], axis=1)
    shuffled = right[:, np.random.default_rng(0).permutation(n_rows)]
    # No two probabilities are equal, so that they mean nothing to a function of labels.
    doubt = DOUBT * np.arange(1, n_rows + 1) / n_rows
    high, low = np.maximum(right, opposite), np.minimum(right, opposite)
    for values in (right, high, low, opposite, shuffled):
        if not has_classes:
            yield {"predict": by_row(values)}
            continue
        is_chosen = values == (np.arange(loss.n_outputs)[:, None] if loss.is_softmax else 1.0)
        n_others = loss.n_outputs - 1 if loss.is_softmax else 1
        yield {
            "predict": by_row(values).astype(np.intp),
            "predict_proba": by_row(np.where(is_chosen, 1.0 - doubt, doubt / n_others)),
            "decision_function": by_row(np.where(is_chosen, 1.0, -1.0)),
        }
