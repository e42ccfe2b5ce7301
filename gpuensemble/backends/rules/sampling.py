"""Random draws as a hash of (key, index), so that no draw depends on the order of the work."""

from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.ops import Number, maximum, minimum, to_float, to_int, where

# Keys and draws are below this. The multipliers are below 2**31, so int64 never overflows.
DRAW_RANGE = 1 << 32
DRAW_MASK = DRAW_RANGE - 1
CHILD_INDEX = 1 << 31
COLUMN_SHUFFLE_ROUNDS = 6
TICKET_STEP = 2.0**-53


def scramble(x: Number) -> Number:
    """A one-to-one mixing of 32-bit values."""
    once = ((x ^ (x >> 16)) * 0x21F0AAAD) & DRAW_MASK
    twice = ((once ^ (once >> 15)) * 0x735A2D97) & DRAW_MASK
    return twice ^ (twice >> 15)


def draw(key: Number, index: Number) -> Number:
    """A uniform value below DRAW_RANGE. Under one key, different indices never tie."""
    return scramble((scramble(index ^ key) + key + 1) & DRAW_MASK)


def child_key(key: Number, side: Number) -> Number:
    """The key of a node's left (0) or right (1) child, apart from its draws for columns."""
    return draw(key, CHILD_INDEX + side)


def is_sampled(key: Number, row: Number, threshold: Number) -> Number:
    """Whether a row is in a sample that takes threshold / DRAW_RANGE of the rows."""
    return draw(key, row) < threshold


def ticket(key: Number, index: Number, n_tickets: Number) -> Number:
    """A uniform integer below `n_tickets`, which may be as large as 2**46."""
    bits = (draw(key, index) << 21) | (draw(key ^ DRAW_MASK, index) >> 11)
    return minimum(to_int(to_float(bits) * TICKET_STEP * to_float(n_tickets)), n_tickets - 1)


def shuffled(key: Number, position: Number, size: Number, n_rounds: Number) -> Number:
    """The item at a position of a random order of range(size), for size <= 2**30.

    Each round pairs every item with its mirror image about a random point, and swaps half of the
    pairs. A last rotation makes each position exactly uniform. `n_rounds` is a scalar from 0 up.
    """
    item = position
    for this_round in range(n_rounds):
        round_key = draw(key, this_round + 1)
        mirror = ((round_key * size) >> 32) - item
        mirror = where(mirror < 0, mirror + size, mirror)
        coin = (((maximum(item, mirror) + 1) * (round_key | 1)) >> 15) & 1
        item = where(coin == 1, mirror, item)
    turned = item + ((draw(key, 0) * size) >> 32)
    return where(turned >= size, turned - size, turned)


def column_at(
    key: Number, position: Number, n_tree_columns: Number, n_node_columns: Number
) -> Number:
    """Which of its tree's columns a node tries at that position. The two counts are scalars."""
    n_rounds = 0  # where all are tried, the order only breaks ties
    if n_node_columns < n_tree_columns:
        n_rounds = COLUMN_SHUFFLE_ROUNDS
    return shuffled(key, position, n_tree_columns, n_rounds)


def arrival(key: Number, row: Number, weight: Number) -> Number:
    """An exponential waiting time: the row that arrives first is drawn in proportion to weight."""
    return -log((to_float(draw(key, row)) + 0.5) / DRAW_RANGE) / to_float(weight)
