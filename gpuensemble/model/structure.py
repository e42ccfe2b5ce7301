"""Walking a table of trees on the host, one depth of all of them at a time."""

from collections.abc import Mapping

import numpy as np

from gpuensemble.backends.protocol.forest import GrownNodes
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF
from gpuensemble.data.encoding import CategoryEncoding

# For each depth, the indices of the splits and of their left children.
Layers = list[tuple[np.ndarray, np.ndarray]]


def layers_of(nodes: Nodes | GrownNodes) -> Layers:
    layers: Layers = []
    frontier = roots = nodes.start[:-1]
    while (is_split := nodes.feature[frontier] != LEAF).any():
        parents, roots = frontier[is_split], roots[is_split]
        children = roots + nodes.left[parents]
        layers.append((parents, children))
        frontier, roots = (children[:, None] + (0, 1)).ravel(), roots.repeat(2)
    return layers


def add_up(layers: Layers, amounts: np.ndarray) -> np.ndarray:
    """Add to each node's amount those of all the nodes below it, in place."""
    for parents, children in reversed(layers):
        amounts[parents] += amounts[children] + amounts[children + 1]
    return amounts


def depths(layers: Layers, n_nodes: int) -> np.ndarray:
    """Each node's distance from its root."""
    depth = np.zeros(n_nodes, dtype=np.int64)
    for parents, children in layers:
        depth[children] = depth[children + 1] = depth[parents] + 1
    return depth


def by_node(start: np.ndarray, by_tree: np.ndarray) -> np.ndarray:
    """Each tree's entry, repeated for each of its nodes."""
    return np.repeat(by_tree, np.diff(start))


def left_children(start: np.ndarray, is_split: np.ndarray) -> np.ndarray:
    """`Nodes.left` at splits, which the breadth-first order implies; 0 at leaves."""
    before = np.cumsum(is_split) - is_split
    return ((2 * (before - by_node(start, before[start[:-1]])) + 1) * is_split).astype(np.int32)


def parents_of(nodes: Nodes) -> np.ndarray:
    """The index of each node's parent, or -1 at a root."""
    splits, parent = np.flatnonzero(~nodes.is_leaf), np.full(len(nodes.feature), -1)
    left = nodes.left_child[splits]
    parent[left] = parent[left + 1] = splits
    return parent


def node_means(nodes: Nodes, layers: Layers, cover: np.ndarray) -> np.ndarray:
    """Each leaf's value, and at a split the mean of its leaves by cover: (n_nodes, width)."""
    means = nodes.value[nodes.value_row]
    for parents, left in reversed(layers):
        right_fraction = cover[left + 1] / (cover[left] + cover[left + 1])
        means[parents] = means[left] + (means[left + 1] - means[left]) * right_fraction[:, None]
    return means


def bitset_splits(feature: np.ndarray, is_categorical: np.ndarray) -> np.ndarray:
    """The indices of the nodes that split on a categorical feature."""
    if not is_categorical.any():
        return np.zeros(0, dtype=np.intp)
    return np.flatnonzero(np.append(is_categorical, False)[feature])  # LEAF indexes the last


def count_words(categories: Mapping[int, CategoryEncoding]) -> int:
    """The length of the bitsets of a model with those categorical features."""
    native = (one for one in categories.values() if one.is_native)
    largest = (np.nanmax(np.append(np.asarray(one.numbers), [one.unseen, 0.0])) for one in native)
    return max(int(max(largest, default=0) + 1) // 64 + 1, BITSET_WORDS)


def with_bitsets(nodes: Nodes, is_categorical: np.ndarray, bitsets: np.ndarray) -> Nodes:
    """The nodes with a bitset for each categorical split. `threshold` is changed in place."""
    if not is_categorical.any():
        return nodes
    nodes.threshold[bitset_splits(nodes.feature, is_categorical)] = np.arange(len(bitsets))
    return nodes._replace(is_categorical=is_categorical, sets=bitsets)


def unpack_bitsets(bitsets: np.ndarray) -> np.ndarray:
    """Whether each bin goes left: bool (n_bitsets, n_bins)."""
    return np.unpackbits(bitsets.astype("<i8").view(np.uint8), axis=1, bitorder="little") == 1
