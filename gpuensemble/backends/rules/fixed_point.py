"""From per-row floats to integers whose sums are exact in any order.

Each round, a statistic is weighted and stored as float32, its exponents are counted, the count
decides the size of the integer unit, and every row is rounded to that unit.
"""

from gpuensemble.aliases import Float, Int, IntPointer
from gpuensemble.backends.rules.ops import (
    exponent_of,
    maximum,
    minimum,
    power_of_two,
    rint,
    to_float,
    to_int,
    to_single,
)

N_MAGNITUDES = 256
MAGNITUDE_BIAS = 127
# Keeps a diverging fit finite.
LARGEST_STATISTIC = 2.0**100

# Bits kept below the mean value, and below the value that one in SMALL_ONE_IN falls short of.
MEAN_BITS = 12
SMALL_BITS = 6
SMALL_ONE_IN = 64
# Sums of this many bits cost no more than shorter ones, so small tables get finer units.
FREE_SUM_BITS = 30
MAX_SUM_BITS = 61

LOSS_UNIT = 2.0**-44
LARGEST_LOSS = 2.0**16
LOSS_LOW_BITS = 30
LOSS_LOW_MASK = (1 << LOSS_LOW_BITS) - 1

# Huber's clipped residuals are summed as integers, in this many parts of their limit.
PARTS_OF_LIMIT = 2.0**30


def to_statistic(derivative: Float, factor: Float) -> Float:
    """A row's weighted derivative, as float32."""
    return to_single(minimum(maximum(derivative * factor, -LARGEST_STATISTIC), LARGEST_STATISTIC))


def magnitude(statistic: Float) -> Int:
    """The biased exponent of a float32, below N_MAGNITUDES; 0 for zero and subnormals."""
    return maximum(exponent_of(to_float(statistic)) + MAGNITUDE_BIAS, 0)


def choose_unit(counts: IntPointer, start: int, extra_bits: int, spare_bits: int) -> Float:
    """The power of two that stands for 1 (a table rule).

    `counts[start + m]` is the number of rows of magnitude m. The unit resolves the mean value
    and, by up to `extra_bits` more, the small ones. The rounded values' absolute sum stays below
    2**(62 - spare_bits).
    """
    n_rows = 0
    total = 0.0
    for m in range(1, N_MAGNITUDES):
        count = counts[start + m]
        if count > 0:
            n_rows += count
            total += to_float(count) * power_of_two(m - MAGNITUDE_BIAS)
    if n_rows == 0:
        return 1.0
    small = 0
    n_smaller = 0
    while n_smaller * SMALL_ONE_IN <= n_rows:
        small += 1
        n_smaller += counts[start + small]
    # `total` counted each value at the bottom of its octave: the true sum is less than twice it.
    sum_exponent = exponent_of(total) + 2
    for_mean = exponent_of(total / to_float(n_rows)) - MEAN_BITS
    for_small = maximum(small - MAGNITUDE_BIAS - SMALL_BITS, for_mean - extra_bits)
    wanted = minimum(minimum(for_mean, for_small), sum_exponent - FREE_SUM_BITS)
    return power_of_two(maximum(wanted, sum_exponent - MAX_SUM_BITS + spare_bits))


def dispersion(counts: IntPointer) -> Float:
    """The sum of squared gradients over the sum of Hessians (a table rule).

    `counts` has the gradients' magnitudes, then the Hessians'. Each value counts as the bottom of
    its octave.
    """
    squares = 0.0
    hessians = 0.0
    for m in range(1, N_MAGNITUDES):
        if counts[m] > 0:
            squares += to_float(counts[m]) * power_of_two(2 * (m - MAGNITUDE_BIAS))
        if counts[N_MAGNITUDES + m] > 0:
            hessians += to_float(counts[N_MAGNITUDES + m]) * power_of_two(m - MAGNITUDE_BIAS)
    return squares / maximum(hessians, 1.0 / LARGEST_STATISTIC)


def fixed_gradient(statistic: Float, inverse_unit: Float) -> Int:
    """A gradient in whole units."""
    return to_int(rint(to_float(statistic) * inverse_unit))


def fixed_hessian(statistic: Float, inverse_unit: Float, count_bits: int) -> Int:
    """A Hessian in whole units. It is at least 1, so only an empty set of rows sums to 0.

    With `count_bits`, that many low bits hold a 1, so that sums count their rows on the side. The
    unit is then finer by as many bits, as `counting_unit` says. `count_bits` is a scalar.
    """
    whole = maximum(fixed_gradient(statistic, inverse_unit), 1)
    if count_bits == 0:
        return whole
    return (whole << count_bits) + 1


def counting_unit(unit: Float, count_bits: int) -> Float:
    return unit * power_of_two(-count_bits)


def fixed_loss(value: Float, weight: Float) -> Int:
    """A row's weighted loss in units of LOSS_UNIT.

    Backends sum its two parts, `>> LOSS_LOW_BITS` and `& LOSS_LOW_MASK`, apart.
    """
    return to_int(rint(minimum(maximum(value * weight, 0.0), LARGEST_LOSS) * (1.0 / LOSS_UNIT)))


def join_loss(high: int, low: int) -> int:
    return (high << LOSS_LOW_BITS) + low


def clipped_amount(value: Float, centre: Float, limit: Float, weight: Float) -> Int:
    """A value's distance from the centre, held within the limit, in `PARTS_OF_LIMIT` of that."""
    clipped = minimum(maximum(value - centre, -limit), limit)
    return to_int(clipped / limit * (PARTS_OF_LIMIT * weight))
