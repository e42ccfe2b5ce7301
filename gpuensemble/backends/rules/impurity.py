"""How much a split lowers a node's impurity, times the node's weight.

A node's rows add up to a weight and to some *channels*: one for each class, or for each numeric
target. A candidate's gain is `finish` of the sum of each channel's `term`, taken in the channels'
order from 0.0. A channel that is 0 on both sides has a term of 0, so it may be skipped. All
arguments are floats, converted from the integer sums of each side; the weights are at least 1.
Swapping the sides changes no bit, so mirrored candidates tie.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.ops import Number, maximum, minimum, power_of_two, to_float, where
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.backends.rules.splits import NO_SPLIT, category_key

FORBIDDEN = -1e300


class Criterion(NamedTuple):
    term: Callable[..., Number]  # of left, right, left_weight, right_weight
    finish: Callable[..., Number]  # of total, left_weight, right_weight; negative if not allowed


def variance_term(left: Number, right: Number, left_weight: Number, right_weight: Number) -> Number:
    """The squared difference of the two means, times both weights squared."""
    difference = left * right_weight - right * left_weight
    return difference * difference


def variance_finish(total: Number, left_weight: Number, right_weight: Number) -> Number:
    return total / (left_weight * right_weight * (left_weight + right_weight))


def divergence(part: Number, part_weight: Number, whole: Number, weight: Number) -> Number:
    """part * log(the part's mean / the whole's mean), and 0 for an empty part."""
    return part * log(maximum(part, 1.0) * weight / (maximum(whole, 1.0) * part_weight))


def entropy_term(left: Number, right: Number, left_weight: Number, right_weight: Number) -> Number:
    """In nats."""
    whole = left + right
    weight = left_weight + right_weight
    return divergence(left, left_weight, whole, weight) + divergence(
        right, right_weight, whole, weight
    )


def poisson_term(left: Number, right: Number, left_weight: Number, right_weight: Number) -> Number:
    """Half the fall in Poisson deviance. No child's mean may drop to 0."""
    term = entropy_term(left, right, left_weight, right_weight)
    return where((minimum(left, right) <= 0.0) & (left + right > 0.0), FORBIDDEN, term)


def divergence_finish(total: Number, left_weight: Number, right_weight: Number) -> Number:
    # Rounding can leave a gain of nothing slightly negative.
    return where(total < 0.5 * FORBIDDEN, NO_SPLIT, maximum(total, 0.0))


def allowed_gain(
    gain: Number, lighter: Number, fewer: Number, min_weight: Number, min_rows: Number
) -> Number:
    """The gain, or NO_SPLIT if a side has too little weight or too few rows. These are integers."""
    return where((lighter >= min_weight) & (fewer >= min_rows), gain, NO_SPLIT)


def in_node_unit(amount: Number, exponent: Number, node_exponent: Number) -> Number:
    """An amount in units of 2**exponent, in the node's. Rounding up keeps it positive if it is."""
    return -(-amount >> minimum(node_exponent - exponent, 62))


def in_common_unit(gain: Number, node_exponent: Number, power: Number) -> Number:
    """A gain from the amounts of `in_node_unit`, as if they had been in units of 1."""
    return gain * power_of_two(maximum(node_exponent * power, -1022))


def lead_score(total: Number, weight: Number) -> Number:
    """A channel's claim to order a node's levels, from integer sums.

    A class that has all of the weight, as one of several outputs may, tells no levels apart.
    """
    return to_float(where(total == weight, 0, abs(total)))


def category_order(
    code: Number,
    category_sum: Number,
    category_weight: Number,
    total: Number,
    weight: Number,
    min_weight: Number,
    is_random: Number,
    key: Number,
    position: Number,
) -> Number:
    """What a node sorts its levels by: their mean in the leading channel, or a draw.

    For one numeric target or two classes, the best of all sets is among the first so many levels
    by their means. But sorting many light levels so would fit any noise, even with smoothed means.
    Those below `min_weight` therefore count as having the node's mean. `is_random` is a scalar.
    """
    if is_random:
        return to_float(draw(draw(key ^ 0x3C6EF372, position), code))
    distance = category_key(category_sum, category_weight, total, weight, 0.0, 1.0)
    return where(category_weight >= min_weight, distance, 0.0)


# Gini impurity is the variance of one-hot labels.
VARIANCE = Criterion(variance_term, variance_finish)
ENTROPY = Criterion(entropy_term, divergence_finish)
POISSON = Criterion(poisson_term, divergence_finish)
