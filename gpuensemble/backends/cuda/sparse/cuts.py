"""The cuts of all the columns of a sparse matrix at once, by sorts and cumulative sums.

Sums that run across columns may wrap around. Only differences within a column are used.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.matrices import Cuts, Sparse
from gpuensemble.backends.portable.sums import sum_by_key
from gpuensemble.backends.protocol import Array
from gpuensemble.backends.rules.cuts import CAP_ROUNDS, quantile_weight, weight_cap
from gpuensemble.backends.rules.ops import to_int


class Values(NamedTuple):
    """Weighted values of the columns."""

    columns: Array
    values: Array
    weights: Array


def find_sparse_cuts(gpu: Gpu, X: Sparse, weights: Array | None, n_bins: int) -> Cuts:
    """X holds float64."""
    xp = gpu.xp
    stored = _with_zeros(gpu, X, weights)
    if stored.values.shape[0] == 0:
        return Cuts(np.empty(0), np.empty(0), np.zeros(X.shape[1] + 1, dtype=np.int64))
    distinct = _merge_equals(gpu, stored)
    del stored
    start = xp.searchsorted(distinct.columns, xp.arange(X.shape[1] + 1, device=gpu.device))
    (cuts,) = xp.nonzero(_is_cut(gpu, distinct, start, n_bins))
    below, above = (gpu.download(xp.take(distinct.values, cuts + side)) for side in (0, 1))
    return Cuts(below, above, gpu.download(xp.searchsorted(cuts, start)))


def _with_zeros(gpu: Gpu, X: Sparse, weights: Array | None) -> Values:
    """The stored values other than NaN, and a zero for the other rows of each column."""
    xp, (n_rows, n_features) = gpu.xp, X.shape
    if weights is None:
        weights = xp.ones(n_rows, dtype=xp.int64, device=gpu.device)
    rows = xp.searchsorted(X.indptr, xp.arange(X.data.shape[0], device=gpu.device), side="right")
    columns, stored_weights = to_int(X.indices), xp.take(weights, rows - 1)
    del rows
    absent = xp.sum(weights) - sum_by_key(columns, stored_weights[:, None], n_features)[:, 0]
    joined = Values(
        xp.concat([columns, xp.arange(n_features, device=gpu.device)]),
        xp.concat([X.data, xp.zeros(n_features, dtype=xp.float64, device=gpu.device)]),
        xp.concat([stored_weights, absent]),
    )
    is_present = ~xp.isnan(joined.values) & (joined.weights > 0)
    return Values(*(part[is_present] for part in joined))


def _merge_equals(gpu: Gpu, stored: Values) -> Values:
    """Each column's distinct values, in order."""
    xp = gpu.xp
    order = xp.argsort(stored.values)
    order = xp.take(order, xp.argsort(xp.take(stored.columns, order), stable=True))
    columns, values = xp.take(stored.columns, order), xp.take(stored.values, order)
    running = xp.cumulative_sum(xp.take(stored.weights, order), include_initial=True)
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
