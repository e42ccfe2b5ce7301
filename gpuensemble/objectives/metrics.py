"""Measures of raw scores on validation rows. Each of ours gives the same bits on every backend."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpuensemble.aliases import Array
from gpuensemble.backends import move
from gpuensemble.backends.portable.reductions import bounds_of_runs
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.reductions import largest_or_one
from gpuensemble.backends.rules import elementary
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base import parameters as valid
from gpuensemble.base.metrics import SMALLEST_PROBABILITY
from gpuensemble.boosting.rows import Rows, by_row
from gpuensemble.objectives.custom import CustomMetric
from gpuensemble.objectives.losses import BoostingLoss, pointwise


class Metric(NamedTuple):
    # Given the loss and the raw scores. The result is deferred, so a round's metrics share a wait.
    measure: Callable[[Backend, Any, Array, Rows], Deferred[float]]
    greater_is_better: bool = False


def _mean_of_outputs(backend: Backend, rows: Rows, x: Array) -> Deferred[float]:
    means, n_outputs = rows.weights.deferred_means(backend, x), x.shape[0]
    return lambda: math.fsum(means()) / n_outputs


def rmse(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> Deferred[float]:
    errors = loss.predict(backend, raw) - rows.target
    # Scaled first, so that the squares neither overflow nor vanish.
    largest = largest_or_one(abs(errors), axis=1)
    errors /= largest[:, None]
    errors *= errors
    scales, means = backend.deferred_to_host(largest), rows.weights.deferred_means(backend, errors)

    def result() -> float:
        sizes = [a * math.sqrt(b) for a, b in zip(scales().tolist(), means(), strict=True)]
        return math.hypot(*sizes) / math.sqrt(len(sizes))

    return result


def mae(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> Deferred[float]:
    return _mean_of_outputs(backend, rows, abs(loss.predict(backend, raw) - rows.target))


def own_loss(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> Deferred[float]:
    return loss.deferred_mean(backend, raw, rows)


def best_classes(backend: Backend, loss: BoostingLoss, raw: Array) -> Array:
    """The index of the likeliest class, with a row for each label."""
    return backend.xp.argmax(raw, axis=0)[None, :] if loss.is_softmax else to_int(raw > 0.0)


def log_loss(backend: Backend, loss: Any, raw: Array, rows: Rows) -> Deferred[float]:
    xp = backend.xp
    if not loss.is_softmax:
        wrong_way = loss.log_odds(raw) * (1.0 - 2.0 * rows.target)
        return _mean_of_outputs(backend, rows, pointwise(backend, elementary.softplus, wrong_way))
    own = xp.take_along_axis(backend.softmax(raw), to_int(rows.target), axis=0)
    logs = pointwise(backend, elementary.log, xp.maximum(own, SMALLEST_PROBABILITY))
    mean = _mean_of_outputs(backend, rows, logs)
    return lambda: -mean()


def error(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> Deferred[float]:
    is_wrong = best_classes(backend, loss, raw) != to_int(rows.target)
    return _mean_of_outputs(backend, rows, to_float(is_wrong))


def auc(backend: Backend, loss: BoostingLoss, raw: Array, rows: Rows) -> Deferred[float]:
    """The mean over the labels, or over each class against the rest, where it is defined."""
    scores, areas = backend.softmax(raw) if loss.is_softmax else raw, []
    for k in range(raw.shape[0]):
        positive = rows.target[0, :] == k if loss.is_softmax else rows.target[k, :] == 1.0
        areas.append(_area_under_roc(backend, scores[k, :], positive, rows.weights.integers))

    def result() -> float:
        defined = [value for area in areas if (value := area()) is not None]
        if not defined:
            raise ValueError("eval_metric='auc' needs at least two classes in the validation rows.")
        return math.fsum(defined) / len(defined)

    return result


def _area_under_roc(
    backend: Backend, score: Array, positive: Array, weights: Array | None
) -> Deferred[float | None]:
    """The chance that a positive row outranks a negative one, ties counting half."""
    xp = backend.xp
    order = xp.argsort(score, stable=False)
    weight = 1 if weights is None else xp.take(weights, order)
    score, positives = xp.take(score, order), to_int(xp.take(positive, order)) * weight
    negatives = xp.cumulative_sum(weight - positives, include_initial=True)
    totals = backend.deferred_to_host(xp.stack([negatives[-1], xp.sum(positives)]))
    # A run of equal scores wins half a pair for each negative before either of its bounds.
    before, through = (xp.take(negatives, bound) for bound in bounds_of_runs(score))
    halves = backend.deferred_sum(to_float(before + through) * to_float(positives))

    def result() -> float | None:
        n_pairs = math.prod(totals().tolist())
        return halves() / (2 * n_pairs) if n_pairs else None

    return result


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
) -> Deferred[float]:
    xp, weights = backend.xp, rows.weights
    y = to_int(rows.target) if rows.target.dtype == xp.float32 else rows.target
    # Copies, since the function may keep or change them.
    y, prediction = (
        move(xp.asarray(by_row(x), copy=True), home) for x in (y, loss.predict(backend, raw))
    )
    keywords = {}
    if weights.values is not None or weights.repeats is not None:
        keywords["sample_weight"] = move(weights.times(xp.ones_like(raw[0, :])), home)
    return lambda: float(function(y, prediction, **keywords))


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
