"""From the parameter `eval_metric` to metrics."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from itertools import product
from typing import NoReturn

from sklearn.metrics import get_scorer, get_scorer_names

from gpuensemble.aliases import Array, EstimatorLike
from gpuensemble.backends import move
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.base.sklearn_private import Scorer, scorer_parts
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import BaseLoss, by_row
from gpuensemble.objectives.classification_metrics import Counts, auc, by_counts
from gpuensemble.objectives.custom import CustomMetric
from gpuensemble.objectives.metrics import (
    METRICS,
    Measure,
    Metric,
    Prepare,
    default_metric,
    named_metric,
)
from gpuensemble.objectives.regression_metrics import mean_rmse, rmsle
from gpuensemble.objectives.scorers import name_of, of_function, of_scorer

# The tasks that scikit-learn has scorers for.
SCORED_TASKS = "regression", "binary", "multiclass"


def _custom(
    function: Callable[..., float], home: Backend, backend: Backend, loss: BaseLoss, data: Dataset
) -> Measure:
    xp, weights = backend.xp, data.weights
    y = to_int(data.target) if data.target.dtype == xp.float32 else data.target
    takes_groups = data.queries is not None and "groups" in signature(function).parameters

    def measure(raw: Array) -> Deferred[float]:
        # Copies, since the function may keep or change them.
        pair = [move(xp.asarray(by_row(x), copy=True), home) for x in (y, loss.link(backend, raw))]
        keywords = {}
        if weights.values is not None or weights.repeats is not None:
            keywords["sample_weight"] = move(weights.times(xp.ones_like(raw[0, :])), home)
        if takes_groups:
            keywords["groups"] = move(xp.asarray(data.queries, copy=True), home)
        return lambda: float(function(*pair, **keywords))

    return measure


def _negated(prepare: Prepare, backend: Backend, loss: BaseLoss, data: Dataset) -> Measure:
    measure = prepare(backend, loss, data)

    def negated(raw: Array) -> Deferred[float]:
        result = measure(raw)
        return lambda: -result()

    return negated


def _on_device(loss: BaseLoss) -> dict[str, Metric]:
    """By their names in scikit-learn, the scorers that measure the same as a metric of ours."""
    own = METRICS[loss.task]
    if loss.task == "regression":
        scores, losses = (
            {},
            {
                "mean_squared_error": own["mse"],
                "root_mean_squared_error": Metric(mean_rmse),
                "mean_absolute_error": own["mae"],
                "mean_absolute_percentage_error": own["mape"],
                "mean_squared_log_error": Metric(partial(rmsle, squared=True)),
                "root_mean_squared_log_error": own["rmsle"],
            },
        )
    else:
        has_labels = loss.n_outputs > 1 and not loss.is_softmax
        losses = {} if has_labels else {"log_loss": own["log_loss"]}
        scores = {"roc_auc": own["auc"], "roc_auc_ovr": own["auc"]}
        scores["roc_auc_ovr_weighted"] = Metric(partial(auc, average="weighted"), True)
        ratios = Counts.precision, Counts.recall, Counts.f1
        for ratio, average in product(ratios, ["binary", "macro", "micro", "weighted"]):
            name = f"{ratio.__name__}_{average}".removesuffix("_binary")
            scores[name] = Metric(partial(by_counts, ratio, average=average), True)
    return scores | {
        f"neg_{name}": Metric(partial(_negated, metric.prepare), True, metric.is_linear)
        for name, metric in losses.items()
    }


def _read_metric(given: object, loss: BaseLoss, home: Backend) -> tuple[str, Metric] | None:
    """One entry of `eval_metric` with its name, or None if it is no metric of this task."""
    if isinstance(given, CustomMetric):
        name = given.name or getattr(given.function, "__name__", "custom")
        return name, Metric(partial(_custom, given.function, home), given.greater_is_better)
    if isinstance(given, str):
        found = default_metric(loss) if given == loss.metric else named_metric(loss.task, given)
        if found is None and loss.task in SCORED_TASKS and given in get_scorer_names():
            found = _on_device(loss).get(given) or of_scorer(get_scorer(given))
        return found and (given, found)
    if loss.task not in SCORED_TASKS or not callable(given) or isinstance(given, type):
        return None
    if isinstance(given, Scorer):
        function, arguments = scorer_parts(given)
        name = "neg_" * (not arguments["greater_is_better"]) + name_of(function)
        return name, of_scorer(given)
    return name_of(given), of_function(given)


def _refuse(given: object, loss: BaseLoss) -> NoReturn:
    names = [name + "[@k]" * own.takes_cutoff for name, own in METRICS[loss.task].items()]
    choices = [*map(repr, dict.fromkeys([*names, loss.metric])), "a CustomMetric"]
    if loss.task in SCORED_TASKS:
        choices += ["a scorer of scikit-learn or its name", "a function f(y_true, y_pred)"]
    raise ValueError(
        f"eval_metric must be {', '.join(choices)}, a list or a dict of those, or None; "
        f"got {given!r}."
    )


def choose_metrics(estimator: EstimatorLike, loss: BaseLoss, home: Backend) -> dict[str, Metric]:
    """Those of `eval_metric`, by name. `home` is where the user's arrays live."""
    chosen = loss.metric if estimator.eval_metric is None else estimator.eval_metric
    if isinstance(chosen, Mapping):
        entries = list(chosen.items())
    else:
        entries = [(None, x) for x in (chosen if isinstance(chosen, list | tuple) else [chosen])]
    if not entries or not all(isinstance(key, str | None) for key, _ in entries):
        _refuse(chosen, loss)
    metrics = {}
    for key, given in entries:
        name, found = _read_metric(given, loss, home) or _refuse(given, loss)
        if (name := key or name) in metrics:
            raise ValueError(f"eval_metric has two metrics named {name!r}. Name them in a dict.")
        metrics[name] = found
    return metrics
