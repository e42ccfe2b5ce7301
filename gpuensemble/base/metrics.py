"""Scores of predictions. Each gives the same bits on every backend."""

import math

from array_api_compat import array_namespace

from gpuensemble.aliases import Array
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.data.weights import Weights

SMALLEST_PROBABILITY = 1e-299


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
        # A product overflows to infinity, where a power would raise.
        scores.append(1.0 - (error / spread) * (error / spread) if spread else float(error == 0.0))
    return math.fsum(scores) / len(scores)


def accuracy(predicted: Array, target: Array, weights: Weights) -> float:
    """The weighted fraction of the rows in which the two agree on every column."""
    right = array_namespace(target).all(predicted == target, axis=1)
    if weights.values is None and weights.repeats is None:
        return int(array_namespace(right).count_nonzero(right)) / right.shape[0]
    return weights.mean(to_float(right))
