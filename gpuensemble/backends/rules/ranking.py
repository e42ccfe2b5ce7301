"""LambdaMART's gradients, with the two normalisations that LightGBM and XGBoost apply.

A pair's weight is divided by the distance between its scores, and a query's gradients are scaled
to the logarithm of their sum. A pair's derivatives are whole numbers, so their sums are exact.
"""

import sys
from typing import NamedTuple

from gpuensemble.aliases import Float, Int
from gpuensemble.backends.rules.elementary import LOG2_E, exp, log
from gpuensemble.backends.rules.ops import (
    exponent_of,
    maximum,
    minimum,
    power_of_two,
    to_float,
    where,
)

LOWEST_KEY = -sys.float_info.max
LEAST_DISTANCE = 0.01
# A pair's gradient is below 32 / LEAST_DISTANCE, which leaves this many bits of a float64.
SUM_BITS = 40
# Adding and subtracting this rounds to a whole number, in two instructions on any processor.
ROUNDER = 1.5 * 2.0**52


class Item(NamedTuple):
    """A row of a query."""

    score: Float
    odds: Float  # by `odds_against`
    gain: Float


class Pair(NamedTuple):
    """Whole numbers. The lower row of the two has the same Hessian and the opposite gradient."""

    gradient: Float
    hessian: Float


def sort_key(score: Float) -> Float:
    """The NaN of a fit that has diverged comes last."""
    return where(score > LOWEST_KEY, score, LOWEST_KEY)


def odds_against(score: Float, highest: Float) -> Float:
    """With these, a pair needs no exponential of its own."""
    return exp(score - highest)


def least_distance(highest: Float, lowest: Float) -> Float:
    """What is added to the distance of two scores. While all are equal, none divides a weight."""
    return where(highest == lowest, 1.0, LEAST_DISTANCE)


def resolution(size: Int, truncation: Int) -> Float:
    """The whole number that stands for 1. A row's sum fits a float64, and its query's an int64."""
    n_terms = size * (1 + (minimum(size, truncation) >> 10))
    return power_of_two(SUM_BITS - 1 - exponent_of(to_float(n_terms)))


def pair_derivatives(upper: Item, lower: Item, stake: Float, least: Float) -> Pair:
    """Those of the logistic loss. `stake` is `upper - lower` of `PairWeights`, in whole units."""
    gap = lower.gain - upper.gain
    distance = least + (upper.score - lower.score)
    worse = where(gap > 0.0, upper.odds, lower.odds)
    # The probability of the wrong order, over the distance: one division serves for both.
    pull = worse / ((upper.odds + lower.odds) * distance)
    gradient = minimum(maximum(gap, -1.0), 1.0) * stake * pull
    hessian = abs(gradient) * (1.0 - pull * distance)
    return Pair((gradient + ROUNDER) - ROUNDER, (hessian + ROUNDER) - ROUNDER)


def query_factor(total: Int, unit: Float) -> Float:
    """What turns a query's sums into derivatives, given that of its pairs' absolute gradients."""
    size = maximum(2.0 * unit * to_float(total), 1e-8)
    return unit * (LOG2_E * log(1.0 + size) / size)
