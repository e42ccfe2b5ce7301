"""SciPy's and CuPy's sparse matrices, in time and memory that follow their entries."""

import numpy as np
from scipy.sparse import csr_array, csr_matrix, issparse

from gpuensemble.aliases import Array, Namespace, TableLike
from gpuensemble.backends import backend_of, move
from gpuensemble.backends.dlpack import is_cupy_sparse
from gpuensemble.backends.protocol.backend import FEW_ROWS, Backend
from gpuensemble.backends.protocol.matrices import Sparse, slice_rows
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.data.arrays import check_real, check_told_apart, fits_float32

SMALL_CELLS = 1 << 16


def is_sparse(x: object) -> bool:
    return issparse(x) or is_cupy_sparse(x)


def as_sparse(X: TableLike, name: str, fitting: bool) -> Sparse:
    """Return X in canonical CSR form, sharing its memory where it has that form already."""
    home = backend_of(np.empty(0) if issparse(X) else X.data)
    xp = home.xp
    with home.active():
        check_real(xp, X.dtype, name)
        rows = X.tocsr()
        if not _is_canonical(xp, rows):
            rows = rows.copy()
            rows.has_sorted_indices = rows.has_canonical_format = False
            rows.sum_duplicates()
        n_entries = int(rows.indptr[-1])
        data, indices = rows.data[:n_entries], rows.indices[:n_entries]
        if n_entries and not 0 <= int(xp.min(indices)) <= int(xp.max(indices)) < X.shape[1]:
            raise ValueError(f"{name} has entries outside its {X.shape[1]} columns.")
        if fitting:
            check_told_apart(xp, data, name)
        dtype = xp.float32 if fits_float32(xp, data.dtype) else xp.float64
        parts = (data, dtype), (indices, xp.int32), (rows.indptr, xp.int64)
        data, indices, indptr = (_packed(xp.astype(x, to, copy=False)) for x, to in parts)
    return Sparse(data, indices, indptr, (int(X.shape[0]), int(X.shape[1])))


def small_as_dense(X: TableLike) -> np.ndarray | None:
    """Return a few short CSR rows as an array, which is quicker than `as_sparse`; else None."""
    if type(X) is not csr_matrix and type(X) is not csr_array:
        return None
    shape = X.shape
    if shape[0] > FEW_ROWS or shape[0] * shape[-1] > SMALL_CELLS:
        return None
    # SciPy would write outside the array for a column that does not exist.
    columns = X.indices.tolist() or [0]
    return X.toarray() if min(columns) >= 0 and max(columns) < shape[-1] else None


def _packed(x: Array) -> Array:
    is_strided = hasattr(x, "flags") and not x.flags.c_contiguous
    return x.copy() if is_strided else x


def _is_canonical(xp: Namespace, rows: TableLike) -> bool:
    """Whether columns ascend within each row. The matrix's own flag may be stale."""
    indices, starts = rows.indices[: int(rows.indptr[-1])], to_int(rows.indptr)
    if indices.shape[0] < 2:
        return True
    falls = xp.nonzero(indices[1:] <= indices[:-1])[0] + 1
    return bool(xp.all(xp.take(starts, xp.searchsorted(starts, falls)) == falls))


def take_rows(backend: Backend, X: Sparse, rows: Array | slice) -> Sparse:
    """Select rows of a matrix that is on the backend's device."""
    xp = backend.xp
    if isinstance(rows, slice):
        return slice_rows(X, rows)
    first = xp.take(X.indptr, rows)
    sizes = xp.take(X.indptr, rows + 1) - first
    indptr = xp.cumulative_sum(sizes, include_initial=True)
    entries = xp.arange(int(indptr[-1]), device=backend.device)
    # CuPy's `repeat` takes its counts from the host.
    row = xp.searchsorted(indptr[1:], entries, side="right")
    entries += xp.take(first - indptr[:-1], row)
    shape = rows.shape[0], X.shape[1]
    return Sparse(xp.take(X.data, entries), xp.take(X.indices, entries), indptr, shape, X.unstored)


def from_dense(backend: Backend, X: Array) -> Sparse:
    xp, (n_rows, n_columns) = backend.xp, X.shape
    cells = xp.reshape(move(X, backend), (-1,))
    # Widened, as a GPU may take a tiny float32 for 0.
    stored = xp.nonzero(xp.astype(cells, xp.float64, copy=False))[0]
    starts = xp.arange(n_rows + 1, device=backend.device) * n_columns
    indices, indptr = xp.astype(stored % n_columns, xp.int32), xp.searchsorted(stored, starts)
    return Sparse(xp.take(cells, stored), indices, indptr, (n_rows, n_columns))
