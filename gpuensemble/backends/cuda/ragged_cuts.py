"""Cuts by array operations on many columns at once: for sparse matrices, and for many bins.

Sums that run across columns may wrap around. Only differences within a column are used.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.pointwise import map_rule
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.matrices import Cuts, Sparse
from gpuensemble.backends.portable.sums import sum_by_key
from gpuensemble.backends.protocol import Array
from gpuensemble.backends.rules.cuts import CAP_ROUNDS, quantile_weight, weight_cap
from gpuensemble.backends.rules.ops import to_float, to_int

# A batch of a dense matrix has at most this many cells, or one for this many bytes of the GPU's
# memory. A cell takes about 150 bytes.
BATCH_CELLS = 1 << 24
MEMORY_PER_CELL = 1024


class Values(NamedTuple):
    """Weighted values of the columns."""

    columns: Array
    values: Array
    weights: Array


def find_cuts(gpu: Gpu, X: Array | Sparse, weights: Array | None, n_bins: int) -> Cuts:
    n_rows, n_features = X.shape
    if weights is None:
        weights = gpu.xp.ones(n_rows, dtype=gpu.xp.int64, device=gpu.device)
    if isinstance(X, Sparse):
        return _cut(gpu, _sparse_values(gpu, X, weights), n_features, n_bins)
    n_cells = min(BATCH_CELLS, gpu.capacity.memory_bytes // MEMORY_PER_CELL)
    step = max(n_cells // n_rows, 1)
    batches = (X[:, first : min(first + step, n_features)] for first in range(0, n_features, step))
    found = [_cut(gpu, _dense_values(gpu, x, weights), x.shape[1], n_bins) for x in batches]
    below, above, starts = zip(*found, strict=True)
    n_cuts = np.concatenate([np.diff(start) for start in starts])
    start = np.cumulative_sum(n_cuts, include_initial=True)
    return Cuts(np.concatenate(below), np.concatenate(above), start)


def _widen(gpu: Gpu, values: Array) -> Array:
    """CuPy's own conversion would flush a subnormal float32 to zero."""
    return map_rule(gpu, to_float, values)


def _dense_values(gpu: Gpu, X: Array, weights: Array) -> Values:
    xp = gpu.xp
    cells = xp.arange(X.size, device=gpu.device)
    values = _widen(gpu, xp.reshape(X, (-1,)))
    return _present(gpu, Values(cells % X.shape[1], values, xp.take(weights, cells // X.shape[1])))


def _sparse_values(gpu: Gpu, X: Sparse, weights: Array) -> Values:
    """The stored values, and a zero for the other rows of each column."""
    xp, n_features = gpu.xp, X.shape[1]
    rows = xp.searchsorted(X.indptr, xp.arange(X.data.shape[0], device=gpu.device), side="right")
    columns, stored_weights = to_int(X.indices), xp.take(weights, rows - 1)
    absent = xp.sum(weights) - sum_by_key(columns, stored_weights[:, None], n_features)[:, 0]
    zeros = xp.zeros(n_features, dtype=xp.float64, device=gpu.device)
    joined = Values(
        xp.concat([columns, xp.arange(n_features, device=gpu.device)]),
        xp.concat([_widen(gpu, X.data), zeros]),
        xp.concat([stored_weights, absent]),
    )
    return _present(gpu, joined)


def _present(gpu: Gpu, listed: Values) -> Values:
    is_present = ~gpu.xp.isnan(listed.values) & (listed.weights > 0)
    return Values(*(part[is_present] for part in listed))


def _cut(gpu: Gpu, listed: Values, n_columns: int, n_bins: int) -> Cuts:
    xp = gpu.xp
    if listed.values.shape[0] == 0:
        return Cuts(np.empty(0), np.empty(0), np.zeros(n_columns + 1, dtype=np.int64))
    listed = _merge_equals(gpu, listed)
    start = xp.searchsorted(listed.columns, xp.arange(n_columns + 1, device=gpu.device))
    is_cut = _is_cut(gpu, listed, start, n_bins)
    n_before = xp.cumulative_sum(to_int(is_cut), include_initial=True)
    (cuts,) = xp.nonzero(is_cut)
    below, above = (gpu.download(xp.take(listed.values, cuts + side)) for side in (0, 1))
    return Cuts(below, above, gpu.download(xp.take(n_before, start)))


def _merge_equals(gpu: Gpu, listed: Values) -> Values:
    """Each column's distinct values, in order."""
    xp = gpu.xp
    order = xp.argsort(listed.values)
    order = xp.take(order, xp.argsort(xp.take(listed.columns, order), stable=True))
    columns, values = xp.take(listed.columns, order), xp.take(listed.values, order)
    running = xp.cumulative_sum(xp.take(listed.weights, order), include_initial=True)
    is_bound = xp.ones(running.shape, dtype=xp.bool, device=gpu.device)
    is_bound[1:-1] = (columns[1:] != columns[:-1]) | (values[1:] != values[:-1])
    is_first = is_bound[:-1]
    at_bounds = running[is_bound]
    return Values(columns[is_first], values[is_first], at_bounds[1:] - at_bounds[:-1])


def _is_cut(gpu: Gpu, distinct: Values, start: Array, n_bins: int) -> Array:
    """Whether a cut follows each distinct value."""
    xp, weights = gpu.xp, distinct.weights
    first, stop = xp.take(start, distinct.columns), xp.take(start, distinct.columns + 1)

    def column_total(amounts: Array) -> Array:
        running = xp.cumulative_sum(amounts, include_initial=True)
        return xp.take(running, stop) - xp.take(running, first)

    has_many = stop - first > n_bins
    heavy = xp.zeros_like(weights)
    for _ in range(CAP_ROUNDS):
        cap = weight_cap(column_total(weights * (1 - heavy)), column_total(heavy), n_bins)
        heavy = to_int(has_many & (weights >= cap))
    capped = xp.minimum(weights, cap)
    running = xp.cumulative_sum(capped, include_initial=True)
    before, total = running[:-1] - xp.take(running, first), column_total(capped)
    # The first quantile that the values before this one do not reach.
    k = before * n_bins // total + 1
    ends_bin = (k < n_bins) & (quantile_weight(k, total, n_bins) <= before + capped)
    is_last = xp.arange(1, weights.shape[0] + 1, device=gpu.device) == stop
    return (ends_bin | ~has_many) & ~is_last
