"""Ridge regression on columns of small integers, with the penalty that the evidence favours.

BLAS multiplies only integers here, whose sums are exact in any order. So the result has the same
bits on every processor.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules.elementary import log
from gpuensemble.base.algebra import pairwise_sum

# A column's entries have at most this many bits, and there are at most 2**ROW_BITS rows.
ENTRY_BITS, ROW_BITS = 8, 16
EXACT_BITS = 53


class RidgeFit(NamedTuple):
    coefficients: np.ndarray
    penalty: float


def as_integers(x: np.ndarray, bits: int) -> tuple[np.ndarray, float]:
    """Round to integers of that many bits, as floats. Also return what 1 stands for."""
    unit = math.ldexp(1.0, max(math.frexp(np.abs(x).max())[1] - bits, -1000))
    return np.rint(x / unit), unit


def product(design: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`design @ x`, with x rounded just enough for the sums to be exact."""
    whole, unit = as_integers(x, EXACT_BITS - ENTRY_BITS - len(x).bit_length())
    return (design @ whole) * unit


def fit_ridge(
    design: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    variances: np.ndarray,
    penalties: np.ndarray,
    n_observations: float | None,
) -> RidgeFit:
    """Weighted least squares plus a penalty times the sum of `variances * coefficients**2`.

    The first column is the intercept's, and has a variance of 0. The noise has the variance
    1 / weight, or an unknown multiple of that if the number of observations is given.
    """
    whole, unit = as_integers(weights, EXACT_BITS - 2 * ENTRY_BITS - ROW_BITS)
    gram, weighted = (design.T * whole) @ design * unit, whole * unit * target
    size = len(gram)
    rows = np.repeat(np.column_stack([gram, product(design.T, weighted)])[None], len(penalties), 0)
    rows[:, range(size), range(size)] += penalties[:, None] * variances
    for i in range(size - 1):  # Gaussian elimination, for all penalties at once
        factors = rows[:, i, i + 1 : size] / rows[:, i, i, None]
        rows[:, i + 1 :, i + 1 :] -= factors[:, :, None] * rows[:, None, i, i + 1 :]
    pivots, right = rows[:, range(size), range(size)], rows[:, :, size]
    total = exact_sum(weighted * target)
    unexplained = np.maximum(total - pairwise_sum(right * right / pivots), total * 2.0**-40)
    misfit = unexplained if n_observations is None else n_observations * log(unexplained)
    best = int(np.argmin(misfit + pairwise_sum(log(pivots)) - (size - 1) * log(penalties)))
    upper, coefficients = rows[best], right[best].copy()
    for i in reversed(range(size)):
        coefficients[i] /= upper[i, i]
        coefficients[:i] -= upper[:i, i] * coefficients[i]
    return RidgeFit(coefficients, float(penalties[best]))
