"""Measures of raw scores against a data set. Each gives the same bits on every backend."""

import math
from collections.abc import Callable
from typing import NamedTuple

from array_api_compat import array_namespace

from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules import elementary
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.weights import Weights

SMALLEST_PROBABILITY = 1e-299


class Metric(NamedTuple):
    measure: Callable[[Backend, Array, Dataset], float]
    greater_is_better: bool = False


def root_mean_square(x: Array, weights: Weights) -> float:
    xp = array_namespace(x)
    # Scaled first, so that the squares neither overflow nor vanish.
    scale = float(xp.max(xp.abs(x))) or 1.0
    scaled = x / scale
    return scale * math.sqrt(weights.mean(scaled * scaled))


def r_squared(predicted: Array, target: Array, weights: Weights) -> float:
    """The coefficient of determination, averaged over the columns."""
    scores = []
    for output in range(target.shape[1]):
        values = target[:, output]
        error = root_mean_square(predicted[:, output] - values, weights)
        spread = root_mean_square(values - weights.mean(values), weights)
        scores.append(1.0 - (error / spread) ** 2 if spread else float(error == 0.0))
    return math.fsum(scores) / len(scores)


def accuracy(predicted: Array, target: Array, weights: Weights) -> float:
    """The share of the rows in which the two agree on every column."""
    right = array_namespace(target).all(predicted == target, axis=1)
    if weights.values is None and weights.repeats is None:
        return int(array_namespace(right).count_nonzero(right)) / right.shape[0]
    return weights.mean(to_float(right))


def best_class(backend: Backend, raw: Array) -> Array:
    """The index of the likeliest class. A single raw score is the log odds of class 1."""
    return to_int(raw[0, :] > 0.0) if raw.shape[0] == 1 else backend.xp.argmax(raw, axis=0)


def rmse(backend: Backend, raw: Array, data: Dataset) -> float:
    return root_mean_square(raw[0, :] - data.target, data.weights)


def mae(backend: Backend, raw: Array, data: Dataset) -> float:
    return data.weights.mean(abs(raw[0, :] - data.target))


def log_loss(backend: Backend, raw: Array, data: Dataset) -> float:
    xp = backend.xp
    if raw.shape[0] == 1:
        wrong_way = raw[0, :] * (1.0 - 2.0 * data.target)
        return data.weights.mean(backend.map(elementary.softplus, wrong_way))
    own = xp.take_along_axis(backend.softmax(raw), to_int(data.target)[None, :], axis=0)[0, :]
    return -data.weights.mean(backend.map(elementary.log, xp.maximum(own, SMALLEST_PROBABILITY)))


def error(backend: Backend, raw: Array, data: Dataset) -> float:
    return data.weights.mean(to_float(best_class(backend, raw) != to_int(data.target)))


def auc(backend: Backend, raw: Array, data: Dataset) -> float:
    """For more than two classes, the mean over those present of each against the rest."""
    if raw.shape[0] == 1:
        areas = [_area_under_roc(backend, raw[0, :], data.target == 1.0, data.weights)]
    else:
        probabilities = backend.softmax(raw)
        areas = [
            _area_under_roc(backend, probabilities[k, :], data.target == k, data.weights)
            for k in range(raw.shape[0])
        ]
    defined = [area for area in areas if area is not None]
    if not defined:
        raise ValueError("eval_metric='auc' needs at least two classes in y_val.")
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
    below = xp.take(negatives, xp.searchsorted(score, score, side="left"))
    not_above = xp.take(negatives, xp.searchsorted(score, score, side="right"))
    return exact_sum(to_float(below + not_above) * to_float(positive * weight)) / (2 * n_pairs)


REGRESSION_METRICS = {"rmse": Metric(rmse), "mae": Metric(mae)}
CLASSIFICATION_METRICS = {
    "log_loss": Metric(log_loss),
    "error": Metric(error),
    "auc": Metric(auc, greater_is_better=True),
}
