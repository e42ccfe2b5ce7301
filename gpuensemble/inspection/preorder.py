"""Laying trees out for the walk of `rules.shap`."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import PreorderLayout
from gpuensemble.backends.rules import shap
from gpuensemble.inspection.columns import on_own_columns
from gpuensemble.inspection.quadrature import gauss_legendre
from gpuensemble.model.structure import Layers, add_up, depths, layers_of
from gpuensemble.model.trees import Trees


class Layout(NamedTuple):
    preorder: PreorderLayout
    features: np.ndarray  # that its columns stand for
    mean: np.ndarray  # by output: the sum of the trees when no feature is known
    bound: np.ndarray  # by output: no sum of the trees is larger in size


_LAYOUTS: WeakKeyDictionary[Trees, Layout] = WeakKeyDictionary()


def layout_of(trees: Trees, n_outputs: int) -> Layout:
    """It is kept for as long as the trees are."""
    if trees not in _LAYOUTS:
        _LAYOUTS[trees] = _lay_out(trees, n_outputs)
    return _LAYOUTS[trees]


def _lay_out(trees: Trees, n_outputs: int) -> Layout:
    nodes, features = on_own_columns(trees.nodes)
    layers, n_nodes = layers_of(nodes), len(nodes.feature)
    parent, position = np.arange(n_nodes), np.arange(n_nodes)
    size = add_up(layers, np.ones(n_nodes, dtype=np.int64))
    fraction, reach = np.ones(n_nodes), np.ones(n_nodes)
    for splits, left in layers:
        position[left] = position[splits] + 1
        position[left + 1] = position[left] + size[left]
        cover = trees.cover[left] + trees.cover[left + 1]
        for child in (left, left + 1):
            parent[child] = splits
            fraction[child] = trees.cover[child] / cover
            reach[child] = reach[splits] * fraction[child]

    depth, fraction_before = depths(layers, n_nodes), np.ones(n_nodes)
    earlier_depth, n_distinct = np.zeros_like(depth), np.zeros_like(depth)
    for (splits, left), earlier in zip(layers, _earlier_edges(nodes, layers, parent), strict=True):
        for child in (left, left + 1):
            earlier_depth[child] = depth[earlier]
            fraction_before[child] = fraction_before[earlier] * fraction[earlier]
            n_distinct[child] = n_distinct[splits] + (depth[earlier] == 0)

    fields = np.empty((n_nodes, shap.NODE_FIELDS), dtype=np.int32)
    fields[:, shap.COLUMN] = nodes.feature
    fields[:, shap.MISSING_LEFT] = nodes.missing_left
    fields[:, shap.ROW] = np.where(nodes.is_leaf, nodes.value_row, nodes.bitset_row)
    fields[:, shap.PARENT] = position[parent]
    fields[:, shap.END] = position + size
    fields[:, shap.DEPTH] = depth
    fields[:, shap.EARLIER] = earlier_depth
    order = np.empty_like(position)
    order[position] = np.arange(n_nodes)
    # The integrand has a factor for each other feature of a path, and n points take degree 2n - 1.
    points, weights = gauss_legendre(max((int(n_distinct.max()) + 1) // 2, 1))
    preorder = PreorderLayout(
        start=nodes.start,
        output=nodes.output,
        nodes=fields.take(order, axis=0),
        threshold=nodes.threshold[order],
        value=nodes.value,
        sets=nodes.sets,
        fraction=fraction[order],
        fraction_before=fraction_before[order],
        depth=len(layers),
        n_columns=len(features),
        points=points.copy(),
        weights=weights.copy(),
    )
    return Layout(preorder, features, *_mean_and_bound(nodes, reach, n_outputs))


def _earlier_edges(nodes: Nodes, layers: Layers, parent: np.ndarray) -> list[np.ndarray]:
    """By depth, the last edge above each split that tests its column; if none, the root."""
    tested = nodes.feature[parent]
    found = []
    for depth, (splits, _) in enumerate(layers):
        edge, column = splits, nodes.feature[splits]
        for _ in range(depth):
            if (is_found := tested[edge] == column).all():
                break
            edge = np.where(is_found, edge, parent[edge])
        found.append(edge)
    return found


def _mean_and_bound(nodes: Nodes, reach: np.ndarray, n_outputs: int) -> np.ndarray:
    is_leaf = nodes.is_leaf
    rows, reach = nodes.value_row[is_leaf], reach[is_leaf]
    first_leaves = np.cumulative_sum(is_leaf, include_initial=True)[nodes.start[:-1]]
    sums = np.zeros((2, n_outputs))
    for channel, values in enumerate(nodes.value.T):
        values = values[rows]
        np.add.at(sums[0], nodes.output + channel, np.add.reduceat(values * reach, first_leaves))
        np.add.at(sums[1], nodes.output + channel, np.maximum.reduceat(abs(values), first_leaves))
    return sums
