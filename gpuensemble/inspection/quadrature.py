"""Gauss-Legendre quadrature from IEEE arithmetic alone, which every platform rounds alike."""

import math
from functools import cache

import numpy as np

TAYLOR_TERMS = 12
NEWTON_STEPS = 6


@cache
def gauss_legendre(n: int) -> tuple[np.ndarray, np.ndarray]:
    """The n ascending points in (0, 1) and their weights, exact up to degree 2n - 1."""
    x = _sine(math.pi * (np.arange(n) - (n - 1) / 2) / (n + 0.5))
    for _ in range(NEWTON_STEPS):
        value, slope = _legendre(n, x)
        x = x - value / slope
    slope = _legendre(n, x)[1]
    return (1.0 + x) / 2, 1.0 / ((1.0 - x) * (1.0 + x) * slope * slope)


def _sine(angle: np.ndarray) -> np.ndarray:
    """Within a quarter turn of 0."""
    series = np.ones_like(angle)
    for k in range(2 * TAYLOR_TERMS, 0, -2):
        series = 1.0 - series * angle * angle / (k * (k + 1))
    return angle * series


def _legendre(n: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The polynomial of degree n and its derivative, by Bonnet's recursion."""
    before, value = np.ones_like(x), x
    for k in range(1, n):
        before, value = value, ((2 * k + 1) * x * value - k * before) / (k + 1)
    return value, n * (before - x * value) / ((1.0 - x) * (1.0 + x))
