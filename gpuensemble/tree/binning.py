"""Bin edges: exact weighted quantiles, placed midway between neighbouring values."""

import numpy as np

from gpuensemble.backends.forest_protocol import Bins
from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.backends.rules.splits import LAST_BIN, N_BINS
from gpuensemble.data.weights import Weights

MAX_BINS = 65_535


def find_bins(backend: Backend, X: Array, weights: Weights, max_bins: int) -> Bins:
    """At most `max_bins` bins of values a column; at 256, 255, so that a code still is a byte."""
    n_bins = LAST_BIN if max_bins == N_BINS else min(max_bins, max(X.shape[0], N_BINS))
    below, above, n_cuts = backend.find_cuts(X, weights.as_integers(), n_bins)
    with np.errstate(invalid="ignore", under="ignore"):
        middle = below / 2 + above / 2
    # Beside an infinity, or between adjacent floats, nothing lies midway.
    edges = np.where((below <= middle) & (middle < above), middle, below)
    used = np.arange(n_bins - 1) < n_cuts[:, None]
    tables = np.full((3, len(n_cuts), max(int(n_cuts.max()) + 1, LAST_BIN)), np.inf)
    width = min(n_bins - 1, tables.shape[2])
    for table, values in zip(tables, (below, above, edges), strict=True):
        # Adding 0.0 turns -0.0, which a sort may or may not have put first, into 0.0.
        np.add(values[:, :width], 0.0, out=table[:, :width], where=used[:, :width])
    return Bins(*tables, exact_thresholds=max_bins > N_BINS)
