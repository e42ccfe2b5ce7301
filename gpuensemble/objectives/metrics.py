"""The registry of validation metrics. Each of ours gives the same bits on every backend."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpuensemble.aliases import Array, EstimatorLike
from gpuensemble.backends import move
from gpuensemble.backends.portable.reductions import bounds_of_runs
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.reductions import largest_or_one
from gpuensemble.backends.rules.elementary import log, softplus
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base import parameters as valid
from gpuensemble.base.metrics import SMALLEST_PROBABILITY
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.links import pointwise
from gpuensemble.objectives.base import BaseLoss, by_row, deferred_average
from gpuensemble.objectives.custom import CustomMetric

# It takes the raw scores. The result is deferred, so that a round's metrics share one wait.
Measure = Callable[[Backend, BaseLoss, Array, Dataset], Deferred[float]]


class Metric(NamedTuple):
    measure: Measure
    greater_is_better: bool = False
    # Whether, under a robust loss, an outlier adds the same to it whatever the model.
    is_linear: bool = False


# By task, and then by the name that `eval_metric` takes.
METRICS: dict[str, dict[str, Metric]] = defaultdict(dict)


def metric(*tasks: str, **properties: bool) -> Callable[[Measure], Measure]:
    """Register a function, under its own name, as a `Metric` of those tasks."""

    def register(measure: Measure) -> Measure:
        for task in tasks:
            METRICS[task][measure.__name__] = Metric(measure, **properties)
        return measure

    return register


MEAN_LOSS = Metric(lambda backend, loss, *at: loss.deferred_mean(backend, *at), is_linear=True)


@metric("regression")
def rmse(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    errors = loss.link(backend, raw) - data.target
    # Scaled first, so that the squares neither overflow nor vanish.
    largest = largest_or_one(abs(errors), axis=1)
    errors /= largest[:, None]
    errors *= errors
    scales = backend.deferred_to_host(largest)
    means = data.weights.deferred_means(backend, errors)

    def result() -> float:
        sizes = [a * math.sqrt(b) for a, b in zip(scales().tolist(), means(), strict=True)]
        return math.hypot(*sizes) / math.sqrt(len(sizes))

    return result


@metric("regression", is_linear=True)
def mae(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    return deferred_average(backend, data, abs(loss.link(backend, raw) - data.target))


@metric("binary", "multiclass")
def log_loss(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    xp, link, target = backend.xp, loss.link, data.target
    if link.name == "sigmoid":
        wrong_way = link.scaled(raw) * (1.0 - 2.0 * target)
        return deferred_average(backend, data, pointwise(backend, softplus, wrong_way))
    p = link(backend, raw)
    if loss.is_softmax:
        own = xp.take_along_axis(p, to_int(target), axis=0)
    else:
        own = xp.where(target == 1.0, p, 1.0 - p)
    logs = pointwise(backend, log, xp.maximum(own, SMALLEST_PROBABILITY))
    mean = deferred_average(backend, data, logs)
    return lambda: -mean()


def best_classes(backend: Backend, loss: BaseLoss, raw: Array) -> Array:
    """The index of the likeliest class, with a row for each label."""
    if loss.link.name == "sigmoid":
        return to_int(raw > 0.0)
    if loss.is_softmax:
        return backend.xp.argmax(raw, axis=0)[None, :]
    return to_int(loss.link(backend, raw) > 0.5)


@metric("binary", "multiclass")
def error(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    is_wrong = best_classes(backend, loss, raw) != to_int(data.target)
    return deferred_average(backend, data, to_float(is_wrong))


@metric("binary", "multiclass", greater_is_better=True)
def auc(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    """The mean over the labels, or over each class against the rest, where it is defined."""
    scores, target, areas = backend.softmax(raw) if loss.is_softmax else raw, data.target, []
    for k in range(raw.shape[0]):
        positive = target[0, :] == k if loss.is_softmax else target[k, :] == 1.0
        areas.append(_area_under_roc(backend, scores[k, :], positive, data.weights.integers))

    def result() -> float:
        defined = [value for area in areas if (value := area()) is not None]
        if not defined:
            raise ValueError("eval_metric='auc' needs at least two classes in the validation rows.")
        return math.fsum(defined) / len(defined)

    return result


def _area_under_roc(
    backend: Backend, score: Array, positive: Array, weights: Array | None
) -> Deferred[float | None]:
    """The probability that a positive row outranks a negative one, ties counting half."""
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


def _custom(
    function: Callable[..., float],
    home: Backend,
    backend: Backend,
    loss: BaseLoss,
    raw: Array,
    data: Dataset,
) -> Deferred[float]:
    xp, weights = backend.xp, data.weights
    y = to_int(data.target) if data.target.dtype == xp.float32 else data.target
    # Copies, since the function may keep or change them.
    y, prediction = (
        move(xp.asarray(by_row(x), copy=True), home) for x in (y, loss.link(backend, raw))
    )
    keywords = {}
    if weights.values is not None or weights.repeats is not None:
        keywords["sample_weight"] = move(weights.times(xp.ones_like(raw[0, :])), home)
    return lambda: float(function(y, prediction, **keywords))


def default_metric(loss: BaseLoss) -> Metric:
    return METRICS[loss.task].get(loss.metric, MEAN_LOSS)


def choose_metrics(estimator: EstimatorLike, loss: BaseLoss, home: Backend) -> dict[str, Metric]:
    """Those of `eval_metric`, by name. `home` is where the user's arrays live."""
    named = METRICS[loss.task] | {loss.metric: default_metric(loss)}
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
            name, found = given, named[given]
        else:
            name = given.name or getattr(given.function, "__name__", "custom")
            found = Metric(partial(_custom, given.function, home), given.greater_is_better)
        if name in metrics:
            raise ValueError(f"eval_metric has two metrics named {name!r}.")
        metrics[name] = found
    return metrics
