"""Moving rows down a tree."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules import record, splits
from gpuensemble.backends.rules.ops import to_int


def descend(backend: Backend, nodes: list[record.Node], bins: Array, node_of_row: Array) -> Array:
    """Each row's node after it has left a split node for the child. `bins` has a line per row."""
    xp, rows = backend.xp, backend.xp.arange(bins.shape[0], device=backend.device)
    tests = backend.from_host(np.array([(n.feature, n.low, n.high, n.left) for n in nodes]))
    tests = xp.take(tests, node_of_row, axis=0)
    column, low, high, left = (tests[:, field] for field in range(4))
    bin_ = to_int(bins[rows, xp.maximum(column, 0)])
    is_left = splits.goes_left(bin_, low, high)
    if any(node.high == record.BY_BITSET for node in nodes):
        word = backend.from_host(np.array([node.bitset for node in nodes]))[node_of_row, bin_ >> 6]
        is_left = xp.where(high == record.BY_BITSET, splits.is_in_bitset(word, bin_), is_left)
    return xp.where(column == splits.LEAF, node_of_row, left + to_int(~is_left))
