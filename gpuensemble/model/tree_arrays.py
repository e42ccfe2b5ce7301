"""A tree in the arrays that scikit-learn's `tree_` has, derived when they are first read."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuensemble.backends.rules.splits import LEAF, category_bin, value_goes_left
from gpuensemble.model.bitsets import as_flags, set_splits
from gpuensemble.model.forest_table import ForestTable
from gpuensemble.model.structure import Levels, add_up, depths, levels_of

NO_CHILD = -1
UNDEFINED = -2


class TreeArrays:
    """Nodes are numbered level by level, as `apply` numbers them. The arrays are copies."""

    def __init__(self, table: ForestTable, n_features: int, criterion: str) -> None:
        self._table, self._criterion = table, criterion
        self.n_features = n_features
        self.n_outputs = table.outputs.n_outputs
        self.n_classes = np.array(table.outputs.n_classes or (1,) * self.n_outputs)
        self.max_n_classes = int(self.n_classes.max())
        self.node_count = len(table.cover)
        self.n_leaves = (self.node_count + 1) // 2

    def __reduce__(self) -> tuple[Any, ...]:
        return TreeArrays, (self._table, self.n_features, self._criterion)

    @cached_property
    def levels(self) -> Levels:
        return levels_of(self._table.nodes)

    @cached_property
    def _is_leaf(self) -> np.ndarray:
        return self._table.nodes.feature == LEAF

    @cached_property
    def _set_splits(self) -> np.ndarray:
        return set_splits(self._table.nodes.feature, self._table.nodes.is_categorical)

    @property
    def max_depth(self) -> int:
        return len(self.levels)

    @cached_property
    def children_left(self) -> np.ndarray:
        return np.where(self._is_leaf, NO_CHILD, self._table.nodes.left).astype(np.intp)

    @cached_property
    def children_right(self) -> np.ndarray:
        return self.children_left + ~self._is_leaf

    @cached_property
    def feature(self) -> np.ndarray:
        return np.where(self._is_leaf, UNDEFINED, self._table.nodes.feature).astype(np.intp)

    @cached_property
    def threshold(self) -> np.ndarray:
        """NaN at a categorical split, which has `left_levels` instead."""
        threshold = np.where(self._is_leaf, UNDEFINED, self._table.nodes.threshold)
        threshold[self._set_splits] = np.nan
        return threshold

    @cached_property
    def left_levels(self) -> dict[int, np.ndarray]:
        """For each categorical split, whether it sends each of the levels 0 to 254 left."""
        flags = as_flags(self._table.nodes.sets)[:, 1:]
        return dict(zip(self._set_splits.tolist(), flags, strict=True))

    @cached_property
    def missing_go_to_left(self) -> np.ndarray:
        return self._table.nodes.missing_left.astype(np.uint8)

    @cached_property
    def n_node_samples(self) -> np.ndarray:
        return self._table.n_rows.astype(np.intp)

    @cached_property
    def weighted_n_node_samples(self) -> np.ndarray:
        return self._table.cover * self._table.units[0, 0]

    @cached_property
    def value(self) -> np.ndarray:
        """Class shares or means: (node_count, n_outputs, max_n_classes)."""
        nodes, cover = self._table.nodes, self._table.cover[:, None]
        means = nodes.value[nodes.left * self._is_leaf]
        for parents, children in reversed(self.levels):
            left, right = means[children], means[children + 1]
            means[parents] = left + (right - left) * (cover[children + 1] / cover[parents])
        value = np.zeros((self.node_count, self.n_outputs, self.max_n_classes))
        for output, part in enumerate(self._table.outputs.by_output(means.T)):
            value[:, output, : len(part)] = part.T
        return value

    @cached_property
    def impurity(self) -> np.ndarray:
        table = self._table
        if table.outputs.n_classes:
            shares = self.value
            if self._criterion == "gini":
                return (shares * (1.0 - shares)).sum(axis=2).mean(axis=1)
            logs = np.log2(shares, out=np.zeros_like(shares), where=shares > 0.0)
            return 0.0 - (shares * logs).sum(axis=2).mean(axis=1)
        loss = table.gain.astype(np.float64)
        loss[np.flatnonzero(self._is_leaf)[table.leaves.is_mixed]] = table.leaves.loss
        impurity = add_up(self.levels, loss) / table.cover
        with np.errstate(over="ignore"):
            return np.multiply(impurity, table.units[0, 1], out=impurity, where=impurity > 0.0)

    def compute_node_depths(self) -> np.ndarray:
        """Each node's depth, with the root at 1."""
        return depths(self.levels, self.node_count) + 1

    def paths_to(self, leaves: np.ndarray) -> csr_array:
        """For each of the leaves, a row that marks the nodes from the root to it."""
        parent = np.zeros(self.node_count, dtype=np.intp)
        for parents, children in self.levels:
            parent[children] = parent[children + 1] = parents
        ends = np.cumsum(self.compute_node_depths()[leaves])
        path = np.zeros(ends[-1], dtype=np.intp)
        node, place = leaves, ends - 1
        while len(node):
            path[place] = node
            node, place = parent[node[node > 0]], place[node > 0] - 1
        entries = np.ones_like(path), path, np.concatenate([[0], ends])
        return csr_array(entries, shape=(len(leaves), self.node_count))

    def mean_given(self, features: np.ndarray, values: np.ndarray) -> float:
        """The mean prediction with some features fixed, and the others spread as in training."""
        nodes, cover = self._table.nodes, self._table.cover
        given, is_given = np.zeros(self.n_features), np.zeros(self.n_features, dtype=bool)
        given[features], is_given[features] = values, True
        goes_left = value_goes_left(given[nodes.feature], nodes.threshold, nodes.missing_left)
        codes = category_bin(given[nodes.feature[self._set_splits]])
        goes_left[self._set_splits] = as_flags(nodes.sets)[np.arange(len(codes)), codes]
        reach = np.ones(self.node_count)
        for parents, children in self.levels:
            by_cover = cover[children] / cover[parents]
            share = np.where(is_given[nodes.feature[parents]], goes_left[parents], by_cover)
            reach[children] = reach[parents] * share
            reach[children + 1] = reach[parents] * (1.0 - share)
        return float(reach[self._is_leaf] @ self.value[self._is_leaf, 0, 0])
