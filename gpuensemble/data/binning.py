"""Bin edges: exact weighted quantiles, placed midway between neighbouring values."""

import numpy as np

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Edges, Matrix
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.splits import LAST_BIN, N_BINS, category_bin
from gpuensemble.data.matrix import Features, as_features
from gpuensemble.data.weights import Weights

MAX_BINS = 65_535
# Edges are placed this many at a time, so that Ctrl-C is answered and temporaries stay small.
EDGES_PER_CHUNK = 1 << 16


def find_bins(
    backend: Backend,
    X: Matrix | Features,
    weights: Weights,
    max_bins: int,
    is_categorical: np.ndarray | None = None,
) -> Bins:
    """Find at most `max_bins` bins a column; at 256, 255, so that a bin index still is a byte.

    A categorical feature gets the bins of `category_bin`, whatever `max_bins` is.
    """
    X = as_features(X)
    n_bins = LAST_BIN if max_bins == N_BINS else min(max_bins, max(X.shape[0], N_BINS))
    below, above, start = X.find_cuts(backend, weights.as_integers(), n_bins, None)
    if is_categorical is not None and is_categorical.any():
        lows, highs = np.split(below, start[1:-1]), np.split(above, start[1:-1])
        for feature in np.flatnonzero(is_categorical).tolist():
            indices = category_bin(to_float(X.categorical(backend, feature)))
            lows[feature] = np.arange(float(backend.xp.max(indices)) - 1)
            highs[feature] = lows[feature] + 1
        below, above = np.concatenate(lows), np.concatenate(highs)
        start = np.cumulative_sum([len(cuts) for cuts in lows], include_initial=True)
    return _with_edges(below, above, start, exact_thresholds=max_bins > N_BINS)


def refine_bins(
    backend: Backend, X: Features, weights: Weights, bins: Bins, features: np.ndarray
) -> Bins:
    """Give those features as many bins as there can be."""
    if len(features) == 0:
        return bins
    fine = X.find_cuts(backend, weights.as_integers(), min(MAX_BINS, X.shape[0]), features)
    lows, highs = (np.split(values, bins.start[1:-1]) for values in bins[:2])
    for feature, begin, end in zip(features, fine.start[:-1], fine.start[1:], strict=True):
        lows[feature], highs[feature] = fine.below[begin:end], fine.above[begin:end]
    start = np.cumulative_sum([len(cuts) for cuts in lows], include_initial=True)
    return _with_edges(np.concatenate(lows), np.concatenate(highs), start, exact_thresholds=True)


def _with_edges(
    below: np.ndarray, above: np.ndarray, start: np.ndarray, exact_thresholds: bool
) -> Bins:
    edges = np.empty_like(below)
    for first in range(0, len(edges), EDGES_PER_CHUNK):
        chunk = slice(first, first + EDGES_PER_CHUNK)
        # Adding 0.0 turns -0.0, which a sort may or may not have put first, into 0.0.
        below[chunk] += 0.0
        above[chunk] += 0.0
        edges[chunk] = midway(below[chunk], above[chunk]) + 0.0
    return Bins(below, above, edges, start, exact_thresholds)


def midway(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Thresholds that part neighbouring values."""
    with np.errstate(invalid="ignore", under="ignore"):
        middle = below / 2 + above / 2
    # Beside an infinity, or between adjacent floats, nothing lies midway.
    return np.where((below <= middle) & (middle < above), middle, below)


def byte_columns(bins: Bins) -> Edges:
    """Lay the bins out in columns of a byte: a feature with too many for one gets several.

    Values outside a column's share of the edges fall in its first or last bin, so the columns
    together offer exactly the splits that the feature does.
    """
    n_columns = np.maximum(-(-np.diff(bins.start) // (LAST_BIN - 1)), 1)
    features = np.repeat(np.arange(len(n_columns)), n_columns)
    part = np.arange(len(features)) - np.searchsorted(features, features)
    start = np.append(bins.start[features] + part * (LAST_BIN - 1), len(bins.edges))
    return Edges(bins.edges, start, features)
