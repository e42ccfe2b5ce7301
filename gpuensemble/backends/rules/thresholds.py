"""Where in the gap between two sides of a node its threshold goes. These are table rules.

`below`, `above` and `edges` are the flat tables of `Bins`, and a column's entries start at `at`.
Entry b - 1 describes the cut between bins b and b + 1.
"""

from gpuensemble.backends.rules.ops import Number, to_float, where
from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw
from gpuensemble.backends.rules.splits import MISSING_BIN


def count_below(table: Number, at: Number, length: Number, value: Number) -> Number:
    """How many of the ascending entries from `at` on, of `length` in all, lie below the value."""
    found = 0
    n_open = length + 1
    while n_open > 1:
        half = n_open >> 1
        found = where(table[at + found + half - 1] < value, found + half, found)
        n_open -= half
    return found


def bin_of(edges: Number, at: Number, n_edges: Number, value: Number) -> Number:
    """The bin of a float64."""
    return where(value == value, 1 + count_below(edges, at, n_edges, value), MISSING_BIN)


def point_between(
    below: Number, above: Number, at: Number, first: Number, last: Number, share: Number
) -> Number:
    """The value that far from the top of bin `first` to the bottom of the later bin `last`."""
    return below[at + first - 1] * (1.0 - share) + above[at + last - 2] * share


def last_bin_below(below: Number, at: Number, first: Number, last: Number, point: Number) -> Number:
    """The last bin before `last` that lies wholly at or below the point; at least `first`."""
    found = first
    length = last - first
    while length > 1:
        half = length >> 1
        found = where(below[at + found + half - 1] <= point, found + half, found)
        length -= half
    return found


def threshold_after(
    below: Number,
    above: Number,
    edges: Number,
    at: Number,
    high: Number,
    point: Number,
    is_exact: Number,
) -> Number:
    """The point itself if that is asked for and it separates bin `high` from the next."""
    cut = at + high - 1
    if is_exact and below[cut] <= point and point < above[cut]:
        return point + 0.0
    return edges[cut]


def threshold_between(
    below: Number,
    above: Number,
    edges: Number,
    at: Number,
    first: Number,
    last: Number,
    is_exact: Number,
) -> Number:
    """Halfway between two bins that have none of the node's rows between them, or an edge there."""
    point = point_between(below, above, at, first, last, 0.5)
    if is_exact and below[at + first - 1] <= point and point < above[at + last - 2]:
        return point + 0.0
    return edges[at + last_bin_below(below, at, first, last, point) - 1]


def random_share(key: Number, position: Number) -> Number:
    """Where a random splitter cuts the range of a node's column at that position: in (0, 1)."""
    return (to_float(draw(key ^ 0x5BD1E995, position)) + 0.5) / DRAW_RANGE


def random_low(key: Number, position: Number) -> Number:
    """Whether a random splitter sends missing values left (0) or right (1)."""
    return draw(key ^ 0x2545F491, position) & 1
