"""Bin edges: exact weighted quantiles, placed midway between neighbouring values."""

import numpy as np

from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.backends.rules.splits import LAST_BIN
from gpuensemble.data.weights import Weights


def find_edges(backend: Backend, X: Array, weights: Weights, max_bins: int) -> np.ndarray:
    """Edges as `Backend.encode` takes them. Bin b holds the values up to edge b - 1."""
    below, above, count = backend.find_cuts(X, weights.as_integers(), min(max_bins, LAST_BIN))
    with np.errstate(invalid="ignore", under="ignore"):
        middle = below / 2 + above / 2
    # Beside an infinity, or between adjacent floats, nothing lies midway. Adding 0.0 turns -0.0,
    # which a sort may or may not have put first, into 0.0.
    cuts = np.where((below <= middle) & (middle < above), middle, below) + 0.0
    edges = np.full((len(count), LAST_BIN), np.inf)
    n_cuts = cuts.shape[1]
    np.copyto(edges[:, :n_cuts], cuts, where=np.arange(n_cuts) < count[:, None])
    return edges
