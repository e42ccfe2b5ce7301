"""The metrics of classifiers.

Most are made of binary problems: the one of two classes, each class against the rest, or each
label. Their `average` is as in scikit-learn; "binary" is "macro" where there are several.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.rules.curves import AreaRule, precision_area, roc_area
from gpuensemble.backends.rules.elementary import log, softplus
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base.metrics import SMALLEST_PROBABILITY
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.links import pointwise
from gpuensemble.objectives.base import BaseLoss, deferred_average
from gpuensemble.objectives.metrics import Measure, best_classes, metric, prepared_metric

TASKS = "binary", "multiclass"
# Weights that are not whole become integers of this many bits in all.
WEIGHT_BITS = 61


@metric(*TASKS)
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


@metric(*TASKS)
def error(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    is_wrong = best_classes(backend, loss, raw) != to_int(data.target)
    return deferred_average(backend, data, to_float(is_wrong))


@metric(*TASKS, greater_is_better=True)
def accuracy(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    """The fraction of the rows that are right in all their labels."""
    is_right = best_classes(backend, loss, raw) == to_int(data.target)
    return deferred_average(backend, data, to_float(backend.xp.all(is_right, axis=0))[None, :])


class _Problems:
    """A set's binary problems, one for each raw score, with weights as integers."""

    def __init__(self, backend: Backend, loss: BaseLoss, data: Dataset) -> None:
        self.xp, self.weights = backend.xp, data.weights.as_integers(WEIGHT_BITS)
        self.is_positive = loss.encode(backend, data) == 1.0
        self.total = data.n_rows if self.weights is None else int(self.xp.sum(self.weights))
        self.positives: list[int] = backend.to_host(self.weigh(self.is_positive)).tolist()

    def weigh(self, mask: Array) -> Array:
        """For each problem, the weight of its rows in the mask."""
        if self.weights is not None:
            return self.xp.sum(to_int(mask) * self.weights, axis=1)
        # NumPy counts a whole vector many times as fast as along an axis.
        counts = [self.xp.count_nonzero(mask[k, :]) for k in range(mask.shape[0])]
        return self.xp.stack(counts)


def _positive_class(data: Dataset) -> int:
    """Of two, the index of the one labelled 1, as in scikit-learn, or else of the second."""
    return 0 if data.classes[0].dtype.kind in "iuf" and data.classes[0][0] == 1 else 1


def _average(values: list[float], supports: list[int], average: str) -> float:
    if average == "weighted" and any(supports):
        return math.fsum(a * b for a, b in zip(values, supports, strict=True)) / sum(supports)
    return math.fsum(values) / len(values)


def _area(
    rule: AreaRule, backend: Backend, loss: BaseLoss, data: Dataset, average: str, flips: bool
) -> Measure:
    """The area under a curve. If it `flips`, the first of two classes is the positive one."""
    problems = _Problems(backend, loss, data)
    total, signs = problems.total, 2 * to_int(problems.is_positive != flips) - 1
    weights = signs if problems.weights is None else signs * problems.weights
    positives = [total - own if flips else own for own in problems.positives]
    if not any(0 < own < total for own in positives):
        name = "AUC" if rule is roc_area else "Average precision"
        raise ValueError(f"{name} needs at least two classes in the validation rows.")
    wholes = [own * (total - own) if rule is roc_area else own for own in positives]
    # Problems without a curve are left out, but scikit-learn gives such a label a precision of 0.
    keeps_all = rule is precision_area and not loss.is_softmax
    kept = [k for k, whole in enumerate(wholes) if whole or keeps_all]

    def measure(raw: Array) -> Deferred[float]:
        scores = backend.softmax(raw) if loss.is_softmax else -raw if flips else raw
        areas = (backend.curve_areas(rule, scores[k, :], weights[k, :]) for k in kept)
        sums = list(zip(kept, map(backend.deferred_sum, areas), strict=True))
        return lambda: _average(
            [area() / (wholes[k] or 1) for k, area in sums], [positives[k] for k in kept], average
        )

    return measure


@prepared_metric(*TASKS, greater_is_better=True)
def auc(backend: Backend, loss: BaseLoss, data: Dataset, average: str = "macro") -> Measure:
    """The probability that a positive row outranks a negative one, ties counting half."""
    return _area(roc_area, backend, loss, data, average, False)


@prepared_metric(*TASKS, greater_is_better=True)
def average_precision(backend: Backend, loss: BaseLoss, data: Dataset) -> Measure:
    flips = loss.n_outputs == 1 and _positive_class(data) == 0
    return _area(precision_area, backend, loss, data, "macro", flips)


class Counts(NamedTuple):
    """The weights of a problem's rows that are positive, that are predicted so, and both."""

    actual: int
    predicted: int
    both: int

    def of_negatives(self, total: int) -> "Counts":
        neither = total - self.actual - self.predicted + self.both
        return Counts(total - self.actual, total - self.predicted, neither)

    # As in scikit-learn, each is 0 where it would divide by zero.
    def precision(self) -> float:
        return self.both / (self.predicted or 1)

    def recall(self) -> float:
        return self.both / (self.actual or 1)

    def f1(self) -> float:
        return 2 * self.both / (self.actual + self.predicted or 1)


def _counting(
    backend: Backend, loss: BaseLoss, problems: _Problems, score: Callable[[list[Counts]], float]
) -> Measure:
    xp = backend.xp
    classes = xp.arange(loss.n_outputs, device=backend.device)[:, None] if loss.is_softmax else 1

    def measure(raw: Array) -> Deferred[float]:
        is_predicted = best_classes(backend, loss, raw) == classes
        masks = is_predicted, is_predicted & problems.is_positive
        sums = backend.deferred_to_host(xp.stack(list(map(problems.weigh, masks))))
        return lambda: score(list(map(Counts, problems.positives, *sums().tolist())))

    return measure


def by_counts(
    ratio: Callable[[Counts], float],
    backend: Backend,
    loss: BaseLoss,
    data: Dataset,
    average: str = "binary",
) -> Measure:
    """The `ratio` of each problem, averaged."""
    problems, has_two = _Problems(backend, loss, data), loss.n_outputs == 1

    def chosen(counts: list[Counts]) -> list[Counts]:
        if has_two:
            counts = [counts[0].of_negatives(problems.total), counts[0]]
            if average == "binary":
                return [counts[_positive_class(data)]]
        if has_two or loss.is_softmax:  # a class counts if it is there or predicted
            counts = [own for own in counts if own.actual or own.predicted]
        return [Counts(*map(sum, zip(*counts, strict=True)))] if average == "micro" else counts

    def score(counts: list[Counts]) -> float:
        counts = chosen(counts)
        return _average(list(map(ratio, counts)), [own.actual for own in counts], average)

    if not any(own.actual for own in chosen([Counts(n, n, n) for n in problems.positives])):
        raise ValueError(
            f"eval_metric {ratio.__name__!r} needs the positive class in the validation rows."
        )
    return _counting(backend, loss, problems, score)


@prepared_metric(*TASKS, greater_is_better=True)
def f1(backend: Backend, loss: BaseLoss, data: Dataset) -> Measure:
    return by_counts(Counts.f1, backend, loss, data)


@prepared_metric(*TASKS, greater_is_better=True)
def balanced_accuracy(backend: Backend, loss: BaseLoss, data: Dataset) -> Measure:
    """The mean recall of the classes that have rows; for several labels, the mean of that."""
    problems = _Problems(backend, loss, data)

    def mean_recall(counts: list[Counts]) -> float:
        return _average([own.recall() for own in counts if own.actual], [], "macro")

    def over_labels(counts: list[Counts]) -> float:
        pairs = ([own, own.of_negatives(problems.total)] for own in counts)
        return _average(list(map(mean_recall, pairs)), [], "macro")

    return _counting(backend, loss, problems, mean_recall if loss.is_softmax else over_labels)
