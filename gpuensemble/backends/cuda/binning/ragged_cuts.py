"""Cuts by array operations on many columns at once: for sparse matrices, and for many bins.

Sums that run across columns may wrap around. Only differences within a column are used.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.namespace import astype
from gpuensemble.backends.cuda.reductions import sum_groups
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.portable.reductions import sum_by_key
from gpuensemble.backends.protocol.matrices import Cuts, Sparse
from gpuensemble.backends.rules.cuts import CAP_ROUNDS, quantile_weight, weight_cap
from gpuensemble.backends.rules.ops import to_int

# A batch of columns has at most this many values and takes at most this part of the free memory,
# unless it is a single column.
BATCH_CELLS = 1 << 24
MEMORY_FRACTION = 1 / 2
VALUE_BYTES = 150


class WeightedValues(NamedTuple):
    """Weighted values of the columns."""

    columns: Array
    values: Array
    weights: Array


def find_cuts(gpu: Gpu, X: Array | Sparse, weights: Array | None, n_bins: int) -> Cuts:
    if weights is None:
        weights = gpu.xp.ones(X.shape[0], dtype=gpu.xp.int64, device=gpu.device)
    most = min(BATCH_CELLS, int(gpu.free_bytes() * MEMORY_FRACTION) // VALUE_BYTES)
    values_of = _sparse_values if isinstance(X, Sparse) else _dense_values
    found = [
        _cut(gpu, values_of(gpu, X, columns, weights), len(columns), n_bins)
        for columns in _batches(gpu, X, most)
    ]
    below, above, starts = zip(*found, strict=True)
    n_cuts = np.concatenate([np.diff(start) for start in starts])
    start = np.cumulative_sum(n_cuts, include_initial=True)
    return Cuts(np.concatenate(below), np.concatenate(above), start)


def _batches(gpu: Gpu, X: Array | Sparse, most_values: int) -> Iterator[range]:
    n_rows, n_features = X.shape
    if not isinstance(X, Sparse):
        sizes = np.full(n_features, n_rows)
    elif X.data.size + n_features <= most_values:
        yield range(n_features)
        return
    else:
        ones = gpu.xp.ones(X.data.size, dtype=np.int8)
        sizes = gpu.download(sum_groups(gpu, X.indices, ones, n_features)) + 1
    before, first = np.cumulative_sum(sizes, include_initial=True), 0
    while first < n_features:
        stop = int(np.searchsorted(before, before[first] + most_values, side="right")) - 1
        yield range(first, first := max(stop, first + 1))


def _dense_values(gpu: Gpu, X: Array, batch: range, weights: Array) -> WeightedValues:
    xp, width = gpu.xp, len(batch)
    values = xp.reshape(astype(X[:, batch.start : batch.stop], xp.float64), (-1,))
    cells = xp.arange(values.size, device=gpu.device)
    return _present(gpu, WeightedValues(cells % width, values, xp.take(weights, cells // width)))


def _sparse_values(gpu: Gpu, X: Sparse, batch: range, weights: Array) -> WeightedValues:
    """The stored values, and a zero for the other rows of each column."""
    xp, n_features = gpu.xp, len(batch)
    (entries,) = xp.nonzero((X.indices >= batch.start) & (X.indices < batch.stop))
    rows = xp.searchsorted(X.indptr, entries, side="right")
    columns = to_int(xp.take(X.indices, entries)) - batch.start
    stored_weights = xp.take(weights, rows - 1)
    absent = xp.sum(weights) - sum_by_key(columns, stored_weights[:, None], n_features)[:, 0]
    zeros = xp.zeros(n_features, dtype=xp.float64, device=gpu.device)
    joined = WeightedValues(
        xp.concat([columns, xp.arange(n_features, device=gpu.device)]),
        xp.concat([astype(xp.take(X.data, entries), xp.float64), zeros]),
        xp.concat([stored_weights, absent]),
    )
    return _present(gpu, joined)


def _present(gpu: Gpu, listed: WeightedValues) -> WeightedValues:
    is_present = ~gpu.xp.isnan(listed.values) & (listed.weights > 0)
    return WeightedValues(*(part[is_present] for part in listed))


def _cut(gpu: Gpu, listed: WeightedValues, n_columns: int, n_bins: int) -> Cuts:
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


def _merge_equals(gpu: Gpu, listed: WeightedValues) -> WeightedValues:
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
    return WeightedValues(columns[is_first], values[is_first], at_bounds[1:] - at_bounds[:-1])


def _is_cut(gpu: Gpu, distinct: WeightedValues, start: Array, n_bins: int) -> Array:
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
