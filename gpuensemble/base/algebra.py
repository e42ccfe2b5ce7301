"""Least squares from single float64 operations in a fixed order: no two BLAS agree to the bit."""

import numpy as np
from array_api_compat import array_namespace

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend

# In a system with a diagonal near 1, a smaller slope or pivot is rounding noise.
NOISE = 1e-12


def pairwise_sum(x: Array) -> Array:
    """The sum over the last axis, whose halves are added until one entry is left."""
    while (length := x.shape[-1]) > 1:
        half = length // 2
        folded = x[..., :half] + x[..., half : 2 * half]
        if length % 2:
            folded[..., 0] = folded[..., 0] + x[..., -1]
        x = folded
    return x[..., 0]


def sum_first_axis(x: Array) -> Array:
    """The sum over the first axis."""
    return pairwise_sum(array_namespace(x).moveaxis(x, 0, -1))


def gram(backend: Backend, vectors: Array, weights: Array) -> np.ndarray:
    """The weighted inner products of vectors (n_vectors, n_outputs, n_rows), on the host."""
    xp, size = backend.xp, vectors.shape[0]
    flat = xp.reshape(vectors, (size, -1))
    weighted = xp.reshape(vectors * weights, (size, -1))
    upper = backend.to_host(
        xp.concat([pairwise_sum(flat[i:, :] * weighted[i, :]) for i in range(size)])
    )
    products = np.zeros((size, size))
    products[np.triu_indices(size)] = products.T[np.triu_indices(size)] = upper
    return products


def solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve a positive semi-definite system. An unknown that earlier ones make redundant is 0."""
    rows = np.column_stack([matrix, right])
    for i in range(len(right)):
        is_redundant = rows[i, i] <= NOISE * matrix[i, i]
        pivot = np.zeros(len(right) + 1) if is_redundant else rows[i] / rows[i, i]
        rows -= rows[:, i, None] * pivot
        rows[i] = pivot
    return rows[:, -1]


def solve_non_negative(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Minimise x'Ax / 2 - b'x over x >= 0, by Lawson and Hanson's active sets."""
    x, is_free = np.zeros(len(right)), np.zeros(len(right), dtype=bool)
    # It takes about a step an unknown. The bound ends cycles that rounding may cause.
    for _ in range(10 * len(right)):
        descent = np.where(is_free, 0.0, right - pairwise_sum(matrix * x))
        if descent.max() <= NOISE:
            break
        is_free[descent.argmax()] = True
        while True:
            goal = np.zeros(len(right))
            goal[is_free] = solve(matrix[np.ix_(is_free, is_free)], right[is_free])
            (negative,) = np.nonzero(goal < 0.0)
            if len(negative) == 0:
                break
            reach = x[negative] / (x[negative] - goal[negative])
            x = np.maximum(x + reach.min() * (goal - x), 0.0)
            is_free[negative[reach.argmin()]] = False
        x, is_free = goal, goal > 0.0
    return x
