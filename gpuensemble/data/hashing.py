"""Hashes of rows, on any device, that are the same for dense and sparse matrices."""

import numpy as np

from gpuensemble.aliases import Array, Namespace
from gpuensemble.backends import backend_of, cuda
from gpuensemble.backends.protocol.backend import FREE_BYTES_PER_VALUE, Backend
from gpuensemble.backends.protocol.matrices import Matrix, Sparse, slice_rows

BLOCK_VALUES, GPU_BLOCK_VALUES = 1 << 15, 1 << 24
# So many columns tell most tables' rows apart, and the others are then not read.
SCREENED_COLUMNS = 8


def has_repeats(hashes: Array) -> bool:
    ordered = hashes.copy()
    ordered.sort()
    return bool((ordered[1:] == ordered[:-1]).any())


def feature_hashes(X: Matrix) -> np.ndarray | None:
    """By row, a uint64 that only rows with the same features share. None if no two do."""
    with (home := backend_of(X)).active():
        is_foreign = not isinstance(X, np.ndarray | Sparse) and not cuda.owns(X)
        if is_foreign and _has_distinct_column(home, X):
            return None
        is_screened = not isinstance(X, Sparse) and X.shape[1] > SCREENED_COLUMNS
        for step in [-(-X.shape[1] // SCREENED_COLUMNS)] * is_screened + [1]:
            if not has_repeats(hashes := _hashes(home, X[:, ::step] if step > 1 else X)):
                return None
        return home.to_host(hashes) if cuda.owns(hashes) else hashes


def _has_distinct_column(home: Backend, X: Array) -> bool:
    """For arrays that only the host could hash: most tables need not go there."""
    xp = home.xp
    columns = (xp.sort(X[:, feature]) for feature in range(min(X.shape[1], SCREENED_COLUMNS)))
    return any(xp.all(column[:-1] < column[1:]) for column in columns)


def row_hashes(X: Matrix) -> np.ndarray:
    """By row of a matrix on any device, a uint64 on the host that only equal rows share."""
    with (home := backend_of(X)).active():
        hashes = _hashes(home, X)
        return home.to_host(hashes) if cuda.owns(hashes) else hashes


def _hashes(home: Backend, X: Matrix) -> Array:
    """On X's GPU, or else on the host, as the standard cannot read the bits of a float."""
    (n_rows, n_columns), is_sparse = X.shape, isinstance(X, Sparse)
    xp, read, n_values = np, home.to_host, BLOCK_VALUES
    if cuda.owns(X.data if is_sparse else X):
        xp, read = home.xp, home.xp.asarray
        n_values = min(GPU_BLOCK_VALUES, home.free_bytes() // FREE_BYTES_PER_VALUE)
    width = X.data.shape[0] // n_rows + 1 if is_sparse else n_columns
    hashes, size = xp.empty(n_rows, dtype=np.uint64), max(n_values // width, 1)
    for begin in range(0, n_rows, size):
        rows = slice(begin, min(begin + size, n_rows))
        block = slice_rows(X, rows)
        if is_sparse:
            values, columns, starts = map(read, block[:3])
            sums = xp.cumulative_sum(entry_hashes(values, columns, xp), include_initial=True)
            hashes[rows] = xp.diff(sums[starts])
        else:
            hashes[rows] = entry_hashes(read(block), xp.arange(n_columns), xp).sum(axis=1)
    return hashes


def entry_hashes(values: Array, columns: Array, xp: Namespace = np) -> Array:
    """Of values in those columns: 0 for either zero, and the same for every NaN."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        doubles = xp.astype(values, np.float64)
        doubles += 0.0
    xp.copyto(doubles, np.nan, where=xp.isnan(doubles))
    odd_factors = _mixed(columns.astype(np.uint64) + np.uint64(1)) | np.uint64(1)
    return _mixed(_mixed(doubles.view(np.uint64)) * odd_factors)


def _mixed(x: Array) -> Array:
    """A one-to-one mixing of uint64 values that keeps 0."""
    x = x ^ (x >> np.uint64(32))
    x *= np.uint64(0x9E3779B97F4A7C15)
    x ^= x >> np.uint64(29)
    return x
