"""Laying trees out for the walk of `rules.shap`."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import PreorderLayout, set_rows
from gpuensemble.backends.rules import shap
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.inspection.columns import on_own_columns
from gpuensemble.inspection.quadrature import gauss_legendre
from gpuensemble.model.structure import Levels, add_up, depths, levels_of
from gpuensemble.model.table import TreeTable


class Layout(NamedTuple):
    preorder: PreorderLayout
    features: np.ndarray  # that its columns stand for
    mean: np.ndarray  # by output: the sum of the trees when no feature is known
    bound: np.ndarray  # by output: no sum of the trees is larger in size


_LAYOUTS: WeakKeyDictionary[TreeTable, Layout] = WeakKeyDictionary()


def layout_of(table: TreeTable, n_outputs: int) -> Layout:
    """It is kept for as long as the table is."""
    if table not in _LAYOUTS:
        _LAYOUTS[table] = _lay_out(table, n_outputs)
    return _LAYOUTS[table]


def _lay_out(table: TreeTable, n_outputs: int) -> Layout:
    nodes, features = on_own_columns(table.nodes)
    levels, n_nodes = levels_of(nodes), len(nodes.feature)
    parent, place = np.arange(n_nodes), np.arange(n_nodes)
    size = add_up(levels, np.ones(n_nodes, dtype=np.int64))
    share, reach = np.ones(n_nodes), np.ones(n_nodes)
    for splits, left in levels:
        place[left] = place[splits] + 1
        place[left + 1] = place[left] + size[left]
        cover = table.cover[left] + table.cover[left + 1]
        for child in (left, left + 1):
            parent[child] = splits
            share[child] = table.cover[child] / cover
            reach[child] = reach[splits] * share[child]

    depth, share_before = depths(levels, n_nodes), np.ones(n_nodes)
    earlier_depth, n_distinct = np.zeros_like(depth), np.zeros_like(depth)
    for (splits, left), earlier in zip(levels, _earlier_edges(nodes, levels, parent), strict=True):
        for child in (left, left + 1):
            earlier_depth[child] = depth[earlier]
            share_before[child] = share_before[earlier] * share[earlier]
            n_distinct[child] = n_distinct[splits] + (depth[earlier] == 0)

    fields = np.empty((n_nodes, shap.NODE_FIELDS), dtype=np.int32)
    fields[:, shap.COLUMN] = nodes.feature
    fields[:, shap.MISSING_LEFT] = nodes.missing_left
    fields[:, shap.ROW] = np.where(nodes.feature == LEAF, nodes.left, set_rows(nodes))
    fields[:, shap.PARENT] = place[parent]
    fields[:, shap.END] = place + size
    fields[:, shap.DEPTH] = depth
    fields[:, shap.EARLIER] = earlier_depth
    order = np.empty_like(place)
    order[place] = np.arange(n_nodes)
    # The integrand has a factor for each other feature of a path, and n points take degree 2n - 1.
    points, weights = gauss_legendre(max((int(n_distinct.max()) + 1) // 2, 1))
    preorder = PreorderLayout(
        start=nodes.start,
        output=nodes.output,
        nodes=fields.take(order, axis=0),
        threshold=nodes.threshold[order],
        value=nodes.value,
        sets=nodes.sets,
        share=share[order],
        share_before=share_before[order],
        depth=len(levels),
        n_columns=len(features),
        points=points.copy(),
        weights=weights.copy(),
    )
    return Layout(preorder, features, *_mean_and_bound(nodes, reach, n_outputs))


def _earlier_edges(nodes: Nodes, levels: Levels, parent: np.ndarray) -> list[np.ndarray]:
    """For each level's splits, the last edge above that tests their column; if none, the root."""
    tested = nodes.feature[parent]
    found = []
    for depth, (splits, _) in enumerate(levels):
        edge, column = splits, nodes.feature[splits]
        for _ in range(depth):
            if (is_found := tested[edge] == column).all():
                break
            edge = np.where(is_found, edge, parent[edge])
        found.append(edge)
    return found


def _mean_and_bound(nodes: Nodes, reach: np.ndarray, n_outputs: int) -> np.ndarray:
    is_leaf = nodes.feature == LEAF
    rows, reach = nodes.left[is_leaf], reach[is_leaf]
    first_leaves = np.cumulative_sum(is_leaf, include_initial=True)[nodes.start[:-1]]
    sums = np.zeros((2, n_outputs))
    for channel, values in enumerate(nodes.value.T):
        values = values[rows]
        np.add.at(sums[0], nodes.output + channel, np.add.reduceat(values * reach, first_leaves))
        np.add.at(sums[1], nodes.output + channel, np.maximum.reduceat(abs(values), first_leaves))
    return sums
