"""Sums of floats that come out the same in any order, on any device."""

import math

from array_api_compat import array_namespace

from gpuensemble.backends.protocol import Array


def exact_sum(x: Array) -> float:
    """The sum of a float64 vector, taken in integers, to 2**-60 of its largest entry or better."""
    xp = array_namespace(x)
    largest = max(float(xp.max(x)), -float(xp.min(x)))
    if largest == 0.0 or not math.isfinite(largest):
        return float(xp.sum(x))
    bits = 62 - x.shape[0].bit_length()
    shift = bits - math.frexp(largest)[1]
    # In two steps, as the whole factor need not be a float.
    scaled = x * 2.0 ** (shift // 2)
    scaled *= 2.0 ** (shift - shift // 2)
    whole = int(xp.sum(xp.astype(scaled, xp.int64)))
    scaled -= xp.trunc(scaled)
    scaled *= 2.0**bits
    rest = int(xp.sum(xp.astype(scaled, xp.int64)))
    return math.ldexp(((whole << bits) + rest) / 2**bits, -shift)
