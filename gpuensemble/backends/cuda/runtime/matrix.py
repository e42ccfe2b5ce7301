"""A user's matrix as kernels read it: in place, whatever its strides."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, FloatPointer, IntPointer
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.threads import first_above
from gpuensemble.backends.protocol.matrices import Sparse


class Matrix(NamedTuple):
    origin: FloatPointer  # the first cell, or the stored values
    n_rows: int
    n_columns: int
    row_step: int  # in elements, like `column_step`
    column_step: int
    indices: IntPointer  # as in `Sparse`, like `indptr`; None for a dense matrix
    indptr: IntPointer | None
    unstored: FloatPointer | None  # to a sparse matrix's other cells' value, unless that is 0


def matrix_of(gpu: Gpu, X: Array | Sparse) -> Matrix:
    if isinstance(X, Sparse):
        unstored = gpu.upload(np.full(1, X.unstored, X.dtype)) if X.unstored else None
        indices, indptr = gpu.contiguous(X.indices), gpu.contiguous(X.indptr)
        return Matrix(X.data, *X.shape, 0, 0, indices, indptr, unstored)
    row_step, column_step = (stride // X.itemsize for stride in X.strides)
    return Matrix(X[:1, :1], X.shape[0], X.shape[1], row_step, column_step, None, None, None)


def dtype_of(X: Array | Sparse) -> np.dtype:
    return (X.data if isinstance(X, Sparse) else X).dtype


def entry_at(indptr: IntPointer, indices: IntPointer, row: int, column: int) -> int:
    """Where a CSR matrix stores a cell, or -1."""
    entry = first_above(indices, indptr[row], indptr[row + 1], column) - 1
    return entry if entry >= indptr[row] and indices[entry] == column else -1


def cell(X: Matrix, row: int, column: int) -> float:
    if X.indptr is None:
        return X.origin[row * X.row_step + column * X.column_step]
    entry = entry_at(X.indptr, X.indices, row, column)
    if X.unstored is not None:
        return X.origin[entry] if entry >= 0 else X.unstored[0]
    return X.origin[entry] if entry >= 0 else 0.0


def round_down(bounds: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Bounds of `dtype`, such that `value <= bound` is unchanged for every value of that dtype.

    Most GPUs compare float64 many times slower than float32.
    """
    with np.errstate(over="ignore", under="ignore"):
        nearest = bounds.astype(dtype, order="C")
        return np.where(nearest > bounds, np.nextafter(nearest, dtype.type(-np.inf)), nearest)
