"""Friedman's partial dependence, by a weighted walk of the trees."""

import numpy as np

from gpuensemble.backends.rules.splits import category_bin, value_goes_left
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.features import read_features
from gpuensemble.model.structure import unpack_bitsets
from gpuensemble.model.trees import Trees

# Of the grid's points, as many are walked at once as can reach this many nodes.
NODES_AT_ONCE = 1 << 22


def partial_dependence(
    trees: Trees, encoding: Encoding, grid: np.ndarray, features: list[int]
) -> np.ndarray:
    """The sum of the trees by output and point, with the other features spread as in training."""
    points = np.asarray(read_features(grid, "The grid", encoding.of_columns(features)), np.float64)
    size = max(NODES_AT_ONCE // len(trees.cover), 1)
    parts = (_walk(trees, features, points[i : i + size]) for i in range(0, len(points), size))
    return np.hstack(list(parts))


def _walk(trees: Trees, features: list[int], points: np.ndarray) -> np.ndarray:
    nodes, cover, bitsets = trees.nodes, trees.cover, unpack_bitsets(trees.nodes.sets)
    column = np.full(max(nodes.feature.max(), *features) + 1, -1)
    column[features] = np.arange(len(features))
    is_leaf, bitset_row = nodes.is_leaf, nodes.bitset_row
    sums = np.zeros((nodes.output.max() + 1, len(points)))
    tree, point = (x.ravel() for x in np.indices((len(trees), len(points))))
    node, reach = nodes.start[tree], np.ones(len(tree))
    while len(node):
        ends = is_leaf[node]
        amounts = reach[ends] * nodes.value[nodes.left[node[ends]], 0]
        np.add.at(sums, (nodes.output[tree[ends]], point[ends]), amounts)
        tree, point, node, reach = (x[~ends] for x in (tree, point, node, reach))
        left, own = nodes.start[tree] + nodes.left[node], column[nodes.feature[node]]
        values, by_set = points[point, own], bitset_row[node] >= 0
        goes_left = value_goes_left(values, nodes.threshold[node], nodes.missing_left[node])
        goes_left[by_set] = bitsets[bitset_row[node[by_set]], category_bin(values[by_set])]
        share = np.where(own >= 0, goes_left, cover[left] / (cover[left] + cover[left + 1]))
        reach = np.concatenate([reach * share, reach * (1.0 - share)])
        node, tree, point = np.concatenate([left, left + 1]), np.tile(tree, 2), np.tile(point, 2)
        goes_on = reach > 0.0
        tree, point, node, reach = tree[goes_on], point[goes_on], node[goes_on], reach[goes_on]
    return sums
