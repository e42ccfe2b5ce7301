"""Random draws as a hash of (key, index), so that no draw depends on the order of the work."""

from gpuensemble.backends.rules.ops import Number

# Keys and draws are below this. The multipliers are below 2**31, so int64 never overflows.
DRAW_RANGE = 1 << 32
DRAW_MASK = DRAW_RANGE - 1
CHILD_INDEX = 1 << 31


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
