"""The registry of validation metrics. Each of ours gives the same bits on every backend."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, TypeVar

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import bounds_of_runs
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.reductions import largest_or_one
from gpuensemble.backends.rules.elementary import log, softplus
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base.metrics import SMALLEST_PROBABILITY
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.links import pointwise
from gpuensemble.objectives.base import BaseLoss, deferred_average

# Of one set's raw scores. The result is deferred, so that a round's metrics share one wait.
Measure = Callable[[Array], Deferred[float]]
# Of (backend, loss, data). It does what is the same in every round, and refuses unfit rows.
Prepare = Callable[..., Measure]
Function = TypeVar("Function", bound=Callable[..., Deferred[float]])


class Metric(NamedTuple):
    prepare: Prepare
    greater_is_better: bool = False
    # Whether, under a robust loss, an outlier adds the same to it whatever the model.
    is_linear: bool = False
    takes_cutoff: bool = False  # whether "name@10" passes it k=10

    @property
    def sign(self) -> float:
        """The factor that makes lower better."""
        return -1.0 if self.greater_is_better else 1.0


# By task, and then by the name that `eval_metric` takes.
METRICS: dict[str, dict[str, Metric]] = defaultdict(dict)


def prepared_metric(*tasks: str, **properties: bool) -> Callable[[Prepare], Prepare]:
    """Register a `Prepare`, under its own name, as a `Metric` of those tasks."""

    def register(prepare: Prepare) -> Prepare:
        for task in tasks:
            METRICS[task][prepare.__name__] = Metric(prepare, **properties)
        return prepare

    return register


def metric(*tasks: str, **properties: bool) -> Callable[[Function], Function]:
    """Likewise, a function of (backend, loss, raw, data) that has nothing to prepare."""

    def register(function: Function) -> Function:
        def prepare(backend: Backend, loss: BaseLoss, data: Dataset, **options: int) -> Measure:
            return lambda raw: function(backend, loss, raw, data, **options)

        prepare.__name__ = function.__name__
        prepared_metric(*tasks, **properties)(prepare)
        return function

    return register


def _mean_loss(backend: Backend, loss: BaseLoss, data: Dataset) -> Measure:
    return lambda raw: loss.deferred_mean(backend, raw, data)


MEAN_LOSS = Metric(_mean_loss, is_linear=True)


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
    if loss.is_softmax:
        return backend.xp.argmax(raw, axis=0)[None, :]
    if loss.link.name == "sigmoid":
        return to_int(raw > 0.0)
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


def default_metric(loss: BaseLoss) -> Metric:
    return named_metric(loss.task, loss.metric) or MEAN_LOSS


@cache
def named_metric(task: str, name: str) -> Metric | None:
    """A registered metric, perhaps with a cutoff."""
    stem, at, k = name.partition("@")
    found = METRICS[task].get(stem)
    if found is None or not at:
        return found
    if found.takes_cutoff and k.isdecimal() and int(k) > 0:
        return found._replace(prepare=partial(found.prepare, k=int(k)))
    return None
