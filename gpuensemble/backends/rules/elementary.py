"""exp and log from IEEE operations alone: no two math libraries agree in the last bit."""

from gpuensemble.aliases import Float
from gpuensemble.backends.rules.ops import (
    exponent_of,
    maximum,
    minimum,
    power_of_two,
    rint,
    to_float,
    to_int,
    where,
)

LOG2_E = 1.4426950408889634
SQRT_2 = 1.4142135623730951
# ln 2 in two parts. The first is short enough for its product with an exponent to be exact.
LN2_HIGH = 0.693145751953125
LN2_LOW = 1.4286068203094173e-06


def exp(x: Float) -> Float:
    """e ** x to about two units in the last place, with x held within +-700."""
    bounded = minimum(maximum(x, -700.0), 700.0)
    twos = rint(bounded * LOG2_E)
    r = (bounded - twos * LN2_HIGH) - twos * LN2_LOW
    # Taylor's series on |r| <= ln(2) / 2, in groups of terms that do not wait on each other.
    r2 = r * r
    r4 = r2 * r2
    low = (1.0 / 2.0 + r * (1.0 / 6.0)) + r2 * (1.0 / 24.0 + r * (1.0 / 120.0))
    middle = (1.0 / 720.0 + r * (1.0 / 5040.0)) + r2 * (1.0 / 40320.0 + r * (1.0 / 362880.0))
    high = (1.0 / 3628800.0 + r * (1.0 / 39916800.0)) + r2 * (1.0 / 479001600.0)
    series = 1.0 + (r + r2 * (low + r4 * (middle + r4 * high)))
    return series * power_of_two(to_int(twos))


def log(x: Float) -> Float:
    """The natural logarithm of x, for 1e-300 < x < 1e300."""
    twos = exponent_of(x * SQRT_2)
    mantissa = x * power_of_two(-twos)
    # log(m) = 2 atanh(s), with |s| < 0.172.
    s = (mantissa - 1.0) / (mantissa + 1.0)
    s2 = s * s
    s4 = s2 * s2
    s8 = s4 * s4
    low = (1.0 / 3.0 + s2 * (1.0 / 5.0)) + s4 * (1.0 / 7.0 + s2 * (1.0 / 9.0))
    middle = (1.0 / 11.0 + s2 * (1.0 / 13.0)) + s4 * (1.0 / 15.0 + s2 * (1.0 / 17.0))
    series = 2.0 * (s + s * s2 * (low + s8 * (middle + s8 * (1.0 / 19.0))))
    return to_float(twos) * LN2_HIGH + (series + to_float(twos) * LN2_LOW)


def log1p(x: Float) -> Float:
    """log(1 + x), without losing a small x, for -1 < x < 1e300."""
    rounded = 1.0 + x
    return log(rounded) + (x - (rounded - 1.0)) / rounded


def sigmoid(x: Float) -> Float:
    """1 / (1 + e ** -x)."""
    return 1.0 / (1.0 + exp(-x))


def log_sigmoid(x: Float) -> Float:
    """The logarithm of `sigmoid`, accurate at both ends."""
    return minimum(x, 0.0) - log1p(exp(-abs(x)))


def softplus(x: Float) -> Float:
    """log(1 + e ** x), without overflow and without losing a tiny result."""
    small = exp(-abs(x))
    return maximum(x, 0.0) + where(small < 1e-8, small, log(1.0 + small))
