"""Sums over the items of the frontier's nodes. An *item* is a row in one tree."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.forest.medians import find_medians
from gpuensemble.backends.portable.reductions import first_of_largest, sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import (
    Bins,
    ForestPlan,
    NodeMedians,
    RowStatistics,
    TreeBatch,
)
from gpuensemble.backends.rules.impurity import (
    category_order,
    in_common_unit,
    in_node_unit,
    lead_score,
)
from gpuensemble.backends.rules.medians import clipped_residual
from gpuensemble.backends.rules.monotonic import side_value
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS

# Columns of an item's statistics.
N_ROWS, WEIGHT, FIRST_CHANNEL = range(3)


class ForestState(NamedTuple):
    backend: Backend
    binned: Array
    bins: Bins
    plan: ForestPlan
    rows: RowStatistics  # with a column of amounts for each channel
    trees: TreeBatch  # with its limits on the host


class Items(NamedTuple):
    node: Array
    row: Array
    n_draws: Array


class Frontier:
    """A level's nodes, on the host, and their items, which number the nodes from 0."""

    def __init__(
        self, forest: ForestState, nodes: np.ndarray, items: Items, parent_medians: Array
    ) -> None:
        xp, rows = forest.backend.xp, forest.rows
        self.forest, self.backend, self.nodes, self.items = forest, forest.backend, nodes, items
        amounts = xp.take(rows.amounts, items.row, axis=0)
        weights = xp.take(rows.weights, items.row)[:, None]
        self.exponents = np.zeros(len(nodes), dtype=np.int64)
        self.medians = NodeMedians(*[parent_medians] * len(NodeMedians._fields))
        if rows.exponents is not None and items.row.shape[0] > 0:
            own = xp.take(rows.exponents, items.row)
            self.exponents = self.largest(own)
            amounts = in_node_unit(amounts, own[:, None], self.by_item(self.exponents)[:, None])
        if forest.plan.uses_medians and items.row.shape[0] > 0:
            targets, in_tree = (
                xp.take(rows.target, items.row, axis=0),
                weights[:, 0] * items.n_draws,
            )
            self.medians = own = find_medians(items.node, targets, in_tree, parent_medians)
            clipping = (xp.take(x, items.node, axis=0) for x in (own.median, own.radius, own.scale))
            amounts = clipped_residual(targets, *clipping) * weights
        drawn = xp.concat([weights, amounts], axis=1) * items.n_draws[:, None]
        self.statistics = xp.concat([xp.ones_like(weights), drawn], axis=1)
        self.totals = sum_by_key(items.node, self.statistics, len(nodes))
        nodes["n_rows"], nodes["weight"] = self.backend.to_host(self.totals[:, :FIRST_CHANNEL]).T

    def by_item(self, by_node: np.ndarray) -> Array:
        return self.backend.xp.take(self.backend.from_host(by_node.copy()), self.items.node)

    def largest(self, values: Array) -> np.ndarray:
        """By node, the largest of its items' values."""
        best = first_of_largest(self.items.node, values, len(self.nodes))
        return self.backend.to_host(self.backend.xp.take(values, best))

    def sums_where(self, is_summed: Array) -> Array:
        """By node, the statistics of those of its items."""
        keys = self.backend.xp.where(is_summed, self.items.node, -1)
        return sum_by_key(keys, self.statistics, len(self.nodes))

    def side_values(self, node: Array, left: Array) -> tuple[Array, Array]:
        """For monotonic constraints, the values of both sides of candidates of those nodes."""
        xp, own = self.backend.xp, self.medians
        unit = self.backend.from_host(in_common_unit(1.0, self.exponents, 1))
        offset = xp.zeros_like(unit)
        if self.forest.plan.uses_medians:
            offset, unit = own.median[:, 0], own.radius[:, 0] / own.scale[:, 0]
        terms = xp.take(offset, node), xp.take(unit, node)
        right = xp.take(self.totals, node, axis=0) - left
        of_left, of_right = (side_value(x[:, -1], x[:, WEIGHT], *terms) for x in (left, right))
        return of_left, of_right

    def bins_in(self, features: np.ndarray, positions: np.ndarray) -> tuple[Array, np.ndarray]:
        """Each item's bin or category rank in its node's feature, and each node's ranks by bin."""
        xp, is_categorical = self.backend.xp, self.forest.plan.is_categorical[features]
        indices = to_int(self.forest.binned[self.items.row, self.by_item(features)])
        if not is_categorical.any():
            return indices, np.zeros((len(features), 0))
        is_category = self.by_item(is_categorical)
        cells = self.items.node * N_BINS + xp.where(is_category, indices, MISSING_BIN)
        ranks = self._rank_categories(cells, features, positions)
        ranked = xp.take(self.backend.from_host(ranks.ravel()), cells)
        return xp.where(is_category, ranked, indices), ranks

    def _rank_categories(
        self, cells: Array, features: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """For each node and bin, its rank; 0 unless it is a category that the node has."""
        xp, nodes, totals = self.backend.xp, self.nodes, self.backend.to_host(self.totals)
        weight = totals[:, WEIGHT, None]
        lead = FIRST_CHANNEL + lead_score(totals[:, FIRST_CHANNEL:], weight).argmax(axis=1)
        amounts = xp.take_along_axis(self.statistics, self.by_item(lead)[:, None], axis=1)
        both = xp.concat([amounts, self.statistics[:, WEIGHT : WEIGHT + 1]], axis=1)
        histogram = self.backend.to_host(sum_by_key(cells, both, len(nodes) * N_BINS))
        sums, weights = histogram.T.reshape(2, len(nodes), N_BINS)
        total, indices = np.take_along_axis(totals, lead[:, None], axis=1), np.arange(N_BINS)
        min_weight = self.forest.trees.min_category_weight[nodes["tree"], features, None]
        draws = self.forest.plan.is_random, nodes["key"][:, None], positions[:, None]
        order = category_order(indices, sums, weights, total, weight, min_weight, *draws)
        is_present = (weights > 0) & (indices != MISSING_BIN)
        ranks = np.where(is_present, order, np.inf).argsort(axis=1, stable=True).argsort(axis=1)
        return np.where(is_present, ranks + 1, 0)
