"""Values to bin indices, a column at a time."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.pages import blocks_of
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.splits import MISSING_BIN


def encode(backend: Backend, X: Array, edges: Edges) -> Array:
    """The bin indices, as uint16 (n_rows, n_columns)."""
    xp = backend.xp
    values = backend.from_host(np.append(edges.values, np.inf))
    binned = xp.empty((X.shape[0], len(edges.features)), dtype=xp.uint16, device=backend.device)
    for first, block in blocks_of(X, backend.from_host):
        for c, feature in enumerate(edges.features.tolist()):
            column = to_float(block[:, feature])
            below = xp.searchsorted(values[int(edges.start[c]) : int(edges.start[c + 1])], column)
            indices = xp.where(xp.isnan(column), MISSING_BIN, below + 1)
            binned[first : first + block.shape[0], c] = xp.astype(indices, xp.uint16)
    return binned
