"""A user's matrix as kernels read it: in place, whatever its strides."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cuda.jit.language import Pointer
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.protocol import Array


class Matrix(NamedTuple):
    origin: Pointer
    n_rows: int
    n_columns: int
    row_step: int  # in elements, like `column_step`
    column_step: int


def matrix_of(gpu: Gpu, X: Array) -> Matrix:
    layout = gpu.layout(X)
    row_step, column_step = (stride // layout.dtype.itemsize for stride in layout.strides)
    return Matrix(X[:1, :1], X.shape[0], X.shape[1], row_step, column_step)


def cell(X: Matrix, row: int, column: int) -> float:
    return X.origin[row * X.row_step + column * X.column_step]


def round_down(bounds: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Bounds of `dtype`, such that `value <= bound` is unchanged for every value of that dtype.

    Most GPUs compare float64 many times slower than float32.
    """
    with np.errstate(over="ignore", under="ignore"):
        nearest = bounds.astype(dtype, order="C")
        return np.where(nearest > bounds, np.nextafter(nearest, dtype.type(-np.inf)), nearest)
