"""The standard errors of an accelerated failure time model, as rules that hold far into the tails.

Each takes a point z and a side: 1.0 for the mass above z, and -1.0 for the mass below.
"""

from typing import NamedTuple

from gpuensemble.aliases import Float
from gpuensemble.backends.rules.elementary import exp, log
from gpuensemble.backends.rules.ops import maximum, minimum, where

LOG_SQRT_2PI = 0.9189385332046728
# Smaller exponents count as this one, since products of their powers would be subnormal and slow.
LOWEST_LOG = -300.0
# Beyond this z, the extreme-value hazard grows no further.
LARGEST_LOG_HAZARD = 30.0


class Tail(NamedTuple):
    log_density: Float
    slope: Float  # the derivative of minus that
    curvature: Float  # and its own
    log_mass: Float
    hazard: Float  # the density over the mass


def mills_ratio(x: Float) -> Float:
    """The normal mass above x >= 0 over the density at x, to a relative 3e-14.

    The polynomial interpolates (x + 4) times the ratio at 20 Chebyshev points in t.
    """
    inverse = 1.0 / (x + 4.0)
    t = 1.0 - 8.0 * inverse
    t2 = t * t
    t4 = t2 * t2
    a = (1.8932190633084482 - t * 1.5237709108199795) + t2 * (
        0.9704095548750004 - t * 0.4675409629992497
    )
    b = (0.15139176206592744 - t * 0.01890045082743761) + t2 * (
        t * 0.00408785521867685 - 0.008722292079301041
    )
    c = (0.00033422345531164405 - t * 0.0005792662402086536) + t2 * (
        t * 8.808429033706489e-05 - 4.7020082092785735e-06
    )
    d = (1.6036567103583363e-06 - t * 1.481764120399021e-05) + t2 * (
        t * 2.5337445549666887e-06 - 1.2887896446045483e-06
    )
    e = (4.0694576455280167e-07 - t * 3.7232530303299454e-07) + t2 * (
        t * 3.296881914138794e-08 - 5.6799035519361493e-08
    )
    return (a + t4 * (b + t4 * (c + t4 * (d + t4 * e)))) * inverse


def normal(z: Float, side: Float) -> Tail:
    log_density = -0.5 * z * z - LOG_SQRT_2PI
    density = exp(maximum(log_density, LOWEST_LOG))
    ratio = mills_ratio(abs(z))
    is_small = side * z > 0.0
    # The mass, or where that is small its ratio to the density.
    part = where(is_small, ratio, 1.0 - density * ratio)
    log_mass = log(part) + where(is_small, log_density, 0.0)
    return Tail(log_density, z, 0.0 * z + 1.0, log_mass, where(is_small, 1.0, density) / part)


def logistic(z: Float, side: Float) -> Tail:
    odds = exp(maximum(-abs(z), LOWEST_LOG))
    large = 1.0 / (1.0 + odds)
    log_large = log(large)
    slope = where(z > 0.0, 1.0 - odds, odds - 1.0) * large
    log_mass = log_large - maximum(side * z, 0.0)
    hazard = where(side * z > 0.0, 1.0, odds) * large
    return Tail(2.0 * log_large - abs(z), slope, 2.0 * odds * large * large, log_mass, hazard)


def extreme(z: Float, side: Float) -> Tail:
    """Gumbel's distribution of a minimum, under which the times are Weibull."""
    rate = exp(minimum(maximum(z, LOWEST_LOG), LARGEST_LOG_HAZARD))
    cumulative = rate * (1.0 + maximum(z - LARGEST_LOG_HAZARD, 0.0))
    above = exp(maximum(-rate, LOWEST_LOG))
    # The mass below z over the rate; by its series where the subtraction would cancel.
    series = 1.0 - rate * (1.0 / 2.0 - rate * (1.0 / 6.0 - rate * (1.0 / 24.0)))
    ratio = where(rate < 1e-3, series, (1.0 - above) / rate)
    log_below = log(where(z < 0.0, ratio, 1.0 - above)) + minimum(z, 0.0)
    log_mass = where(side > 0.0, -cumulative, log_below)
    return Tail(z - cumulative, rate - 1.0, rate, log_mass, where(side > 0.0, rate, above / ratio))


DISTRIBUTIONS = {"normal": normal, "logistic": logistic, "extreme": extreme}
