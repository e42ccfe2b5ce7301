"""Monotonic constraints in trees that are grown by impurity, as scikit-learn has them.

Each node has bounds on its value. A split on a constrained feature needs both children within them
and in the right order, and the middle of their values then bounds each on the side of the other.
"""

from gpuensemble.aliases import Float, Int
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, where
from gpuensemble.backends.rules.splits import NO_SPLIT


def side_value(total: Int, weight: Int, offset: Float, unit: Float) -> Float:
    """The mean of one side's amounts, in terms that all nodes share."""
    return offset + to_float(total) / to_float(maximum(weight, 1)) * unit


def constrained_gain(
    gain: Float, left: Float, right: Float, direction: Int, lower: Float, upper: Float
) -> Float:
    """The gain, or NO_SPLIT if the children's values break the constraint."""
    is_ordered = (right - left) * to_float(direction) >= 0.0
    is_within = (minimum(left, right) >= lower) & (maximum(left, right) <= upper)
    return where((direction == 0) | (is_ordered & is_within), gain, NO_SPLIT)


def split_direction(direction: Int, threshold: Float) -> Int:
    """A split of the missing values from all others, whose threshold is infinite, has none."""
    return where(threshold > 1.7976931348623157e308, 0, direction)


def middle_of(left: Float, right: Float) -> Float:
    return 0.5 * left + 0.5 * right


def child_lower(lower: Float, middle: Float, direction: Int, side: Int) -> Float:
    """The lower bound of the left (0) or right (1) child."""
    return where(direction * (2 * side - 1) > 0, middle, lower)


def child_upper(upper: Float, middle: Float, direction: Int, side: Int) -> Float:
    return where(direction * (2 * side - 1) < 0, middle, upper)
