"""Where a threshold goes in the gap between the two sides of a split. These are table rules.

A column's entries in the tables of `bins` start at `at`. Entry b - 1 describes the cut between bins
b and b + 1. Without `bins.exact_thresholds`, every threshold is an edge.
"""

from typing import Any, TypeAlias

from gpuensemble.aliases import Bool, Float, FloatPointer, Int
from gpuensemble.backends.rules.ops import to_float, where
from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw
from gpuensemble.backends.rules.splits import MISSING_BIN

Bins: TypeAlias = Any  # the protocol's, on the host or as a kernel's record


def count_below(table: FloatPointer, at: Int, length: Int, value: Float) -> Int:
    """How many of the `length` ascending entries from `at` on lie below the value."""
    found = 0
    n_open = length + 1
    while n_open > 1:
        half = n_open >> 1
        found = where(table[at + found + half - 1] < value, found + half, found)
        n_open -= half
    return found


def bin_of(edges: FloatPointer, at: Int, n_edges: Int, value: Float) -> Int:
    return where(value == value, 1 + count_below(edges, at, n_edges, value), MISSING_BIN)


def point_between(bins: Bins, at: Int, first: Int, last: Int, fraction: Float) -> Float:
    """The value that far from the top of bin `first` to the bottom of the later bin `last`."""
    return bins.below[at + first - 1] * (1.0 - fraction) + bins.above[at + last - 2] * fraction


def random_point(bins: Bins, at: Int, first: Int, last: Int, key: Int, position: Int) -> Float:
    """Where a random splitter cuts the range of a node's column at that position."""
    fraction = (to_float(draw(key ^ 0x5BD1E995, position)) + 0.5) / DRAW_RANGE
    return point_between(bins, at, first, last, fraction)


def random_low(key: Int, position: Int) -> Int:
    """Whether a random splitter sends missing values left (0) or right (1)."""
    return draw(key ^ 0x2545F491, position) & 1


def last_bin_below(bins: Bins, at: Int, first: Int, last: Int, point: Float) -> Int:
    """The last bin before `last` that lies wholly at or below the point; at least `first`."""
    found = first
    length = last - first
    while length > 1:
        half = length >> 1
        found = where(bins.below[at + found + half - 1] <= point, found + half, found)
        length -= half
    return found


def threshold_after(bins: Bins, at: Int, high: Int, point: Float) -> Float:
    """The point itself if it separates bin `high` from the next, or else the edge between them."""
    cut = at + high - 1
    if bins.exact_thresholds != 0 and bins.below[cut] <= point and point < bins.above[cut]:
        return point + 0.0
    return bins.edges[cut]


def threshold_between(bins: Bins, at: Int, first: Int, last: Int) -> Float:
    """Halfway between two bins that have none of the node's rows between them, or an edge there."""
    point = point_between(bins, at, first, last, 0.5)
    is_exact = bins.exact_thresholds != 0
    if is_exact and bins.below[at + first - 1] <= point and point < bins.above[at + last - 2]:
        return point + 0.0
    return bins.edges[at + last_bin_below(bins, at, first, last, point) - 1]


def missing_go_left(has_missing: Bool, low: Int, left_weight: Int, weight: Int) -> Bool:
    """A node that has no missing values in the column sends them to its heavier child."""
    if has_missing:
        return low == MISSING_BIN
    return left_weight >= weight - left_weight
