"""The features that trees test, as a dense matrix of their own."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.splits import LEAF


def on_own_columns(nodes: Nodes) -> tuple[Nodes, np.ndarray]:
    """The trees for a matrix of just the features that they test, and those: at least one."""
    features = np.flatnonzero(np.bincount(nodes.feature - LEAF)[1:])
    if len(features) == 0:
        features = np.zeros(1, dtype=np.int64)
    position = np.full(features[-1] + 2, LEAF, dtype=np.int32)  # LEAF indexes the last
    position[features] = np.arange(len(features))
    is_categorical = nodes.is_categorical[features if len(nodes.is_categorical) else slice(0)]
    return nodes._replace(feature=position[nodes.feature], is_categorical=is_categorical), features


def dense_columns(backend: Backend, X: Matrix, features: np.ndarray) -> Array:
    """Some ascending features of X, as float64 in C order."""
    xp, wanted = backend.xp, backend.from_host(features)
    shape = X.shape[0], len(features)
    if not isinstance(X, Sparse):
        values = xp.astype(xp.take(X, wanted, axis=1), xp.float64)
        return xp.reshape(xp.reshape(values, (-1,)), shape)
    if X.data.shape[0] == 0:
        return xp.full(shape, X.unstored, dtype=xp.float64, device=backend.device)
    # Cells are numbered row by row, which is the order of the entries.
    entries = xp.arange(X.data.shape[0], device=backend.device)
    stored = xp.searchsorted(X.indptr[1:], entries, side="right") * X.shape[1] + to_int(X.indices)
    rows = xp.arange(X.shape[0], device=backend.device)
    cells = xp.reshape(rows[:, None] * X.shape[1] + wanted, (-1,))
    found = xp.minimum(xp.searchsorted(stored, cells), stored.shape[0] - 1)
    values = xp.astype(xp.take(X.data, found), xp.float64)
    values = xp.where(xp.take(stored, found) == cells, values, X.unstored)
    return xp.reshape(values, shape)
