"""How much a split lowers a node's impurity, times the node's weight.

A node's rows add up to a weight and to some *channels*: one for each class, or for each numeric
target. A candidate's gain is `finish` of the sum of each channel's `term`, taken in the channels'
order from 0.0. A channel that is 0 on both sides has a term of 0, so it may be skipped. The weights
are at least 1. Swapping the sides changes no bit, so mirrored candidates tie.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.aliases import Float, Int
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.ops import maximum, minimum, power_of_two, to_float, where
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.backends.rules.splits import NO_SPLIT, category_key

FORBIDDEN = -1e300


class Criterion(NamedTuple):
    term: Callable[..., Float]  # of left, right, left_weight, right_weight
    finish: Callable[..., Float]  # of total, left_weight, right_weight; negative if not allowed


def variance_term(left: Float, right: Float, left_weight: Float, right_weight: Float) -> Float:
    """The squared difference of the two means, times both weights squared."""
    difference = left * right_weight - right * left_weight
    return difference * difference


def variance_finish(total: Float, left_weight: Float, right_weight: Float) -> Float:
    return total / (left_weight * right_weight * (left_weight + right_weight))


def divergence(part: Float, part_weight: Float, whole: Float, weight: Float) -> Float:
    """part * log(the part's mean / the whole's mean), and 0 for an empty part."""
    return part * log(maximum(part, 1.0) * weight / (maximum(whole, 1.0) * part_weight))


def entropy_term(left: Float, right: Float, left_weight: Float, right_weight: Float) -> Float:
    """In nats."""
    whole = left + right
    weight = left_weight + right_weight
    of_left = divergence(left, left_weight, whole, weight)
    return of_left + divergence(right, right_weight, whole, weight)


def poisson_term(left: Float, right: Float, left_weight: Float, right_weight: Float) -> Float:
    """Half the fall in Poisson deviance. No child's mean may drop to 0."""
    term = entropy_term(left, right, left_weight, right_weight)
    return where((minimum(left, right) <= 0.0) & (left + right > 0.0), FORBIDDEN, term)


def divergence_finish(total: Float, left_weight: Float, right_weight: Float) -> Float:
    # Rounding can leave a gain of nothing slightly negative.
    return where(total < 0.5 * FORBIDDEN, NO_SPLIT, maximum(total, 0.0))


def allowed_gain(gain: Float, lighter: Int, fewer: Int, min_weight: Int, min_rows: Int) -> Float:
    """The gain, or NO_SPLIT if a side has too little weight or too few rows."""
    return where((lighter >= min_weight) & (fewer >= min_rows), gain, NO_SPLIT)


def in_node_unit(amount: Int, exponent: Int, node_exponent: Int) -> Int:
    """An amount in units of 2**exponent, in the node's. Rounding up keeps it positive if it is."""
    return -(-amount >> minimum(node_exponent - exponent, 62))


def in_common_unit(gain: Float, node_exponent: Int, power: Int) -> Float:
    """A gain from the amounts of `in_node_unit`, as if they had been in units of 1."""
    return gain * power_of_two(maximum(node_exponent * power, -1022))


def lead_score(total: Int, weight: Int) -> Float:
    """The channel of the highest score orders a node's categories.

    A class that has all of the weight, as one of several outputs may, tells no categories apart.
    """
    return to_float(where(total == weight, 0, abs(total)))


def category_order(
    bin_index: Int,
    category_sum: Int,
    category_weight: Int,
    total: Int,
    weight: Int,
    min_weight: Int,
    is_random: int,
    key: Int,
    position: Int,
) -> Float:
    """What a node sorts its categories by: their mean in the leading channel, or a draw.

    For one numeric target or two classes, the best subset is a prefix of the categories sorted by
    their means. But sorting many rare categories so would fit any noise, even with smoothed means.
    Those below `min_weight` therefore count as having the node's mean.
    """
    if is_random != 0:
        return to_float(draw(draw(key ^ 0x3C6EF372, position), bin_index))
    distance = category_key(category_sum, category_weight, total, weight, 0.0, 1.0)
    return where(category_weight >= min_weight, distance, 0.0)


# Gini impurity is the variance of one-hot labels.
VARIANCE = Criterion(variance_term, variance_finish)
ENTROPY = Criterion(entropy_term, divergence_finish)
POISSON = Criterion(poisson_term, divergence_finish)
