"""The absolute error of a node's targets about their weighted median.

A node is split by the variance of Huber's residuals: its rows' distances from its median, clipped
at twice the median of those that are not 0. Its loss and gain are those of the absolute error.
"""

from gpuensemble.aliases import Float, Int
from gpuensemble.backends.rules.ops import (
    exponent_of,
    maximum,
    minimum,
    power_of_two,
    rint,
    to_float,
    to_int,
)

# Twice the median absolute deviation is Huber's 1.345 standard deviations, for normal noise.
CLIPPED_DEVIATIONS = 2.0
SMALLEST_NORMAL = 2.0**-1022


def clip(x: Float, lower: Float, upper: Float) -> Float:
    return minimum(maximum(x, lower), upper)


def clipping_radius(median_deviation: Float) -> Float:
    return maximum(CLIPPED_DEVIATIONS * median_deviation, SMALLEST_NORMAL)


def fixed_point_scale(weight: Int) -> Float:
    """The largest power of two whose product with a node's weight is below 2**62."""
    return power_of_two(61 - exponent_of(to_float(maximum(weight, 1))))


def clipped_residual(target: Float, median: Float, radius: Float, scale: Float) -> Int:
    """What a unit of a row's weight adds to the sums that are searched: from -scale to scale."""
    return to_int(rint(clip(target - median, 0.0 - radius, radius) / radius * scale))


def error_saved(target: Float, median: Float, parent_median: Float) -> Float:
    """How much nearer a target is to the median than to its parent's, exactly even if it is far."""
    near = clip(target, minimum(median, parent_median), maximum(median, parent_median))
    return abs(near - parent_median) - abs(near - median)


def mean_term(x: Float, bound: Float, weight: Int, scale: Float) -> Int:
    """A row's term in the fixed-point sum for a mean of values within the bound."""
    return to_int(rint(x / maximum(bound, SMALLEST_NORMAL) * scale * to_float(weight)))


def mean_of_terms(total: Int, bound: Float, weight: Int, scale: Float) -> Float:
    return to_float(total) / scale / to_float(maximum(weight, 1)) * maximum(bound, SMALLEST_NORMAL)
