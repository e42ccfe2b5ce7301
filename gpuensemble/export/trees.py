"""Finding one's way in a table of nodes."""

from collections.abc import Iterator
from itertools import pairwise, starmap

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.model.structure import by_node


def tree_slices(nodes: Nodes) -> Iterator[slice]:
    """Where each tree stands in the table."""
    return starmap(slice, pairwise(nodes.start.tolist()))


def parents_of(nodes: Nodes) -> np.ndarray:
    """The place of each node's parent, or -1 at a root."""
    splits = np.flatnonzero(nodes.feature != LEAF)
    left = by_node(nodes.start, nodes.start[:-1])[splits] + nodes.left[splits]
    parent = np.full(len(nodes.feature), -1)
    parent[left] = parent[left + 1] = splits
    return parent
