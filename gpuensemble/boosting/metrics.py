"""Measures of raw scores on validation rows. Each of ours gives the same bits on every backend."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpuensemble.backends import move
from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules import elementary
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base import parameters as valid
from gpuensemble.base.metrics import SMALLEST_PROBABILITY, root_mean_square
from gpuensemble.boosting.custom import CustomMetric
from gpuensemble.boosting.losses import BoostingLoss, pointwise
from gpuensemble.boosting.rows import Rows, by_row
from gpuensemble.data.weights import Weights


class Metric(NamedTuple):
    measure: Callable[[Backend, Any, Array, Rows], float]  # given the loss and the raw scores
    greater_is_better: bool = False


def _mean_of_outputs(rows: Rows, x: Array) -> float:
    return math.fsum(rows.means(x)) / x.shape[0]


def rmse(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> float:
    errors = loss.predict(backend, raw) - rows.target
    sizes = [root_mean_square(errors[k, :], rows.weights) for k in range(errors.shape[0])]
    return math.hypot(*sizes) / math.sqrt(len(sizes))


def mae(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> float:
    return _mean_of_outputs(rows, abs(loss.predict(backend, raw) - rows.target))


def own_loss(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> float:
    return loss.mean(backend, raw, rows)


def best_classes(backend: Backend, loss: BoostingLoss, raw: Array) -> Array:
    """The index of the likeliest class, with a row for each label."""
    return backend.xp.argmax(raw, axis=0)[None, :] if loss.is_softmax else to_int(raw > 0.0)


def log_loss(backend: Backend, loss: Any, raw: Array, rows: Rows) -> float:
    xp = backend.xp
    if not loss.is_softmax:
        wrong_way = loss.log_odds(raw) * (1.0 - 2.0 * rows.target)
        return _mean_of_outputs(rows, pointwise(backend, elementary.softplus, wrong_way))
    own = xp.take_along_axis(backend.softmax(raw), to_int(rows.target), axis=0)[0, :]
    return -rows.weights.mean(backend.map(elementary.log, xp.maximum(own, SMALLEST_PROBABILITY)))


def error(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> float:
    return _mean_of_outputs(rows, to_float(best_classes(backend, loss, raw) != to_int(rows.target)))


def auc(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> float:
    """The mean over the labels, or over each class against the rest, where it is defined."""
    scores, areas = backend.softmax(raw) if loss.is_softmax else raw, []
    for k in range(raw.shape[0]):
        positive = rows.target[0, :] == k if loss.is_softmax else rows.target[k, :] == 1.0
        areas.append(_area_under_roc(backend, scores[k, :], positive, rows.weights))
    defined = [area for area in areas if area is not None]
    if not defined:
        raise ValueError("eval_metric='auc' needs at least two classes in the validation rows.")
    return math.fsum(defined) / len(defined)


def _area_under_roc(
    backend: Backend, score: Array, positive: Array, weights: Weights
) -> float | None:
    """The chance that a positive row outranks a negative one, ties counting half."""
    xp = backend.xp
    integers = weights.as_integers()
    order = xp.argsort(score, stable=False)
    weight = 1 if integers is None else xp.take(integers, order)
    score, positive = xp.take(score, order), to_int(xp.take(positive, order))
    negatives = xp.cumulative_sum((1 - positive) * weight, include_initial=True)
    n_pairs = int(negatives[-1]) * int(xp.sum(positive * weight))
    if n_pairs == 0:
        return None
    # A run of equal scores wins half a pair for each negative before either of its bounds.
    is_new = score[1:] != score[:-1]
    bounds = xp.concat([negatives[:1], negatives[1:-1][is_new], negatives[-1:]])
    run = xp.cumulative_sum(to_int(is_new), include_initial=True)
    halves = xp.take(bounds[:-1] + bounds[1:], run)
    return exact_sum(to_float(halves) * to_float(positive * weight)) / (2 * n_pairs)


REGRESSION_METRICS = {"rmse": Metric(rmse), "mae": Metric(mae)}
CLASSIFICATION_METRICS = {
    "log_loss": Metric(log_loss),
    "error": Metric(error),
    "auc": Metric(auc, greater_is_better=True),
}


def _custom(
    function: Callable[..., Any],
    home: Backend,
    backend: Backend,
    loss: BoostingLoss,
    raw: Array,
    rows: Rows,
) -> float:
    xp, weights = backend.xp, rows.weights
    y = to_int(rows.target) if rows.target.dtype == xp.float32 else rows.target
    # Copies, since the function may keep or change them.
    y, prediction = (
        move(xp.asarray(by_row(x), copy=True), home) for x in (y, loss.predict(backend, raw))
    )
    if weights.values is None and weights.repeats is None:
        return float(function(y, prediction))
    sample_weight = move(weights.times(xp.ones_like(raw[0, :])), home)
    return float(function(y, prediction, sample_weight=sample_weight))


def choose_metrics(
    estimator: Any, named: dict[str, Metric], loss: BoostingLoss, home: Backend
) -> dict[str, Metric]:
    """Those of `eval_metric`, by name. `home` is where the user's arrays live."""
    named = named | ({"loss": Metric(own_loss)} if loss.metric == "loss" else {})
    one = valid.one_of(*named) | valid.Valid(
        "CustomMetric(function, greater_is_better=...)", lambda x: isinstance(x, CustomMetric)
    )
    several = valid.Valid(
        "a list of those",
        lambda x: isinstance(x, list | tuple) and len(x) > 0 and all(map(one.holds, x)),
    )
    valid.check_parameters(estimator, {"eval_metric": one | several | valid.NONE})
    chosen, metrics = estimator.eval_metric or loss.metric, {}
    for given in chosen if isinstance(chosen, list | tuple) else [chosen]:
        if isinstance(given, str):
            name, metric = given, named[given]
        else:
            name = given.name or getattr(given.function, "__name__", "custom")
            metric = Metric(partial(_custom, given.function, home), given.greater_is_better)
        if name in metrics:
            raise ValueError(f"eval_metric has two metrics named {name!r}.")
        metrics[name] = metric
    return metrics
