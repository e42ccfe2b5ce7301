"""Random draws as a hash of (key, index), so that no draw depends on the order of the work."""

from gpuensemble.aliases import Bool, Float, Int
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, to_int, where

# Keys and draws are below this. The multipliers are below 2**31, so int64 never overflows.
DRAW_RANGE = 1 << 32
DRAW_MASK = DRAW_RANGE - 1
CHILD_INDEX = 1 << 31
COLUMN_SHUFFLE_ROUNDS = 6
FLOAT_STEP = 2.0**-53


def scramble(x: Int) -> Int:
    """A one-to-one mixing of 32-bit values."""
    once = ((x ^ (x >> 16)) * 0x21F0AAAD) & DRAW_MASK
    twice = ((once ^ (once >> 15)) * 0x735A2D97) & DRAW_MASK
    return twice ^ (twice >> 15)


def draw(key: Int, index: Int) -> Int:
    """A uniform value below DRAW_RANGE. Under one key, different indices never tie."""
    return scramble((scramble(index ^ key) + key + 1) & DRAW_MASK)


def child_key(key: Int, side: Int) -> Int:
    """The key of a node's left (0) or right (1) child, apart from its draws for columns."""
    return draw(key, CHILD_INDEX + side)


def is_sampled(key: Int, row: Int, threshold: Int) -> Bool:
    """Whether a row is in a sample that takes threshold / DRAW_RANGE of the rows."""
    return draw(key, row) < threshold


def random_index(key: Int, index: Int, size: Int) -> Int:
    """A uniform integer below `size`, which may be as large as 2**46."""
    bits = (draw(key, index) << 21) | (draw(key ^ DRAW_MASK, index) >> 11)
    return minimum(to_int(to_float(bits) * FLOAT_STEP * to_float(size)), size - 1)


def shuffled(key: Int, position: Int, size: Int, n_rounds: Int) -> Int:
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


def column_at(key: Int, position: Int, n_tree_columns: Int, n_node_columns: Int) -> Int:
    """Which of its tree's columns a node tries at that position. The two counts are scalars."""
    n_rounds = 0  # where all are tried, the order only breaks ties
    if n_node_columns < n_tree_columns:
        n_rounds = COLUMN_SHUFFLE_ROUNDS
    return shuffled(key, position, n_tree_columns, n_rounds)


def arrival(key: Int, row: Int, weight: Int) -> Float:
    """An exponential waiting time: the row that arrives first is drawn in proportion to weight."""
    return -log((to_float(draw(key, row)) + 0.5) / DRAW_RANGE) / to_float(weight)
