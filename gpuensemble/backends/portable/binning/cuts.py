"""Exact weighted quantiles, a column at a time."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Cuts
from gpuensemble.backends.rules.cuts import CAP_ROUNDS, quantile_weight, weight_cap
from gpuensemble.backends.rules.ops import to_float, to_int


def find_cuts(backend: Backend, X: Array, weights: Array | None, n_bins: int) -> Cuts:
    xp = backend.xp
    n_rows, n_features = X.shape
    if weights is None:
        weights = xp.ones(n_rows, dtype=xp.int64, device=backend.device)
    below, above = [], []
    for feature in range(n_features):
        column = to_float(X[:, feature])
        present = ~xp.isnan(column)
        values = xp.sort(xp.unique_values(column[present]))
        keys = xp.searchsorted(values, column[present])
        value_weights = sum_by_key(keys, weights[present][:, None], values.shape[0])[:, 0]
        cut_after = _cut_positions(backend, value_weights, n_bins)
        below.append(backend.to_host(xp.take(values, cut_after)))
        above.append(backend.to_host(xp.take(values, cut_after + 1)))
    start = np.cumulative_sum([len(cuts) for cuts in below], include_initial=True)
    return Cuts(np.concatenate(below), np.concatenate(above), start)


def _cut_positions(backend: Backend, weights: Array, n_bins: int) -> Array:
    xp = backend.xp
    n_values = weights.shape[0]
    if n_values <= n_bins:
        return xp.arange(max(n_values - 1, 0), device=backend.device)
    heavy = xp.zeros_like(weights, dtype=xp.bool)
    for _ in range(CAP_ROUNDS):
        cap = weight_cap(xp.sum(weights[~heavy]), xp.sum(to_int(heavy)), n_bins)
        heavy = weights >= cap
    running = xp.cumulative_sum(xp.minimum(weights, cap))
    wanted = quantile_weight(xp.arange(1, n_bins, device=backend.device), running[-1], n_bins)
    positions = xp.sort(xp.unique_values(xp.searchsorted(running, wanted)))
    return positions[positions < n_values - 1]
