"""Walking a table of trees on the host, a level of all of them at a time."""

import numpy as np

from gpuensemble.backends.protocol.forest import GrownNodes
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import LEAF

# For each depth, the places of the splits and of their left children.
Levels = list[tuple[np.ndarray, np.ndarray]]


def levels_of(nodes: Nodes | GrownNodes) -> Levels:
    levels: Levels = []
    frontier = roots = nodes.start[:-1]
    while (is_split := nodes.feature[frontier] != LEAF).any():
        parents, roots = frontier[is_split], roots[is_split]
        children = roots + nodes.left[parents]
        levels.append((parents, children))
        frontier, roots = (children[:, None] + (0, 1)).ravel(), roots.repeat(2)
    return levels


def add_up(levels: Levels, amounts: np.ndarray) -> np.ndarray:
    """Add to each node's amount those of all the nodes below it, in place."""
    for parents, children in reversed(levels):
        amounts[parents] += amounts[children] + amounts[children + 1]
    return amounts


def depths(levels: Levels, n_nodes: int) -> np.ndarray:
    """Each node's distance from its root."""
    depth = np.zeros(n_nodes, dtype=np.int64)
    for level, (_, children) in enumerate(levels, 1):
        depth[children] = depth[children + 1] = level
    return depth


def by_node(start: np.ndarray, by_tree: np.ndarray) -> np.ndarray:
    """Each tree's entry, repeated for each of its nodes."""
    return np.repeat(by_tree, np.diff(start))


def left_children(start: np.ndarray, is_split: np.ndarray) -> np.ndarray:
    """`Nodes.left` at splits, which the order of the levels implies; 0 at leaves."""
    before = np.cumsum(is_split) - is_split
    return ((2 * (before - by_node(start, before[start[:-1]])) + 1) * is_split).astype(np.int32)
