"""Growing trees by impurity, a batch at a time, on rows that are binned once."""

import math
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import (
    Bins,
    ForestPlan,
    GrownNodes,
    NodeMedians,
    TreeBatch,
)
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.model.structure import bitset_splits, layers_of, node_means, with_bitsets
from gpuensemble.model.trees import Leaves, Trees, averaged_nodes
from gpuensemble.tree import monotonic, pruning
from gpuensemble.tree.grower import grow
from gpuensemble.tree.medians import MedianStatistics
from gpuensemble.tree.sampling import ROOT, ColumnSample, tree_keys
from gpuensemble.tree.statistics import ClassStatistics, GrownLeaves, TargetStatistics

# A limit that a tree meets exactly must not be missed by rounding.
JUST_BELOW = 1.0 - 2.0**-48
# A node ranks a category by its mean only if it has enough of its rows: this many for each category
# of the feature, since more categories fit more noise, but no more than the second number.
ROWS_PER_CATEGORY = 0.25
MAX_CATEGORY_ROWS = 8
NO_MEDIANS = NodeMedians(None, None, None, None, None)


class ForestParameters(NamedTuple):
    """The estimators' parameters of the same names."""

    splitter: str = "best"
    max_depth: int | None = None
    min_samples_split: float = 2
    min_samples_leaf: float = 1
    min_weight_fraction_leaf: float = 0.0
    max_features: float | str | None = None
    max_leaf_nodes: int | None = None
    min_impurity_decrease: float = 0.0
    ccp_alpha: float = 0.0


def count_features(max_features: float | str | None, n_features: int) -> int:
    """How many of the features a `max_features` asks for."""
    if max_features is None:
        return n_features
    if isinstance(max_features, str):
        by_name = {"sqrt": math.isqrt(n_features), "log2": n_features.bit_length() - 1}
        return max(by_name[max_features], 1)
    if not isinstance(max_features, Integral):
        return max(int(max_features * n_features), 1)
    return min(int(max_features), n_features)


class ForestGrower:
    """Grows up to `n_trees` trees at once. `statistics` may be replaced by others of its shape."""

    def __init__(
        self,
        backend: Backend,
        X: Matrix,
        bins: Bins,
        statistics: TargetStatistics,
        params: ForestParameters,
        columns: ColumnSample,
        n_trees: int,
        is_categorical: np.ndarray | None = None,
        monotonic_cst: np.ndarray | None = None,
    ) -> None:
        self.backend, self.statistics = backend, statistics
        self.params, self.columns = params, columns
        n_rows = X.shape[0]
        min_rows_leaf = _count_rows(params.min_samples_leaf, n_rows)
        deepest = min(params.max_depth or n_rows, (params.max_leaf_nodes or math.inf) - 1, n_rows)
        self.plan = ForestPlan(
            criterion=statistics.criterion,
            is_random=params.splitter == "random",
            n_trees=n_trees,
            n_outputs=statistics.outputs.n_outputs,
            n_channels=statistics.n_channels,
            max_depth=int(deepest),
            min_rows_split=max(_count_rows(params.min_samples_split, n_rows), 2 * min_rows_leaf),
            min_rows_leaf=min_rows_leaf,
            n_tree_columns=columns.n_chosen,
            n_node_columns=count_features(params.max_features, columns.n_chosen),
            uses_medians=isinstance(statistics, MedianStatistics),
        )
        if monotonic_cst is not None and monotonic_cst.any():
            self.plan = self.plan._replace(monotonic_cst=monotonic_cst)
        if is_categorical is not None and is_categorical.any():
            self.plan = self.plan._replace(is_categorical=is_categorical)
        n_categories = np.diff(bins.start) + 1
        self.category_rows = np.minimum(n_categories * ROWS_PER_CATEGORY, MAX_CATEGORY_ROWS)
        self.workspace = backend.forest_workspace(X, bins, self.plan)

    def batches(self, trees: range, counts_of: Callable[[range], Array]) -> Iterator[Trees]:
        """Yield the trees in batches. `counts_of` gives a batch's sample counts by tree and row."""
        size = self.workspace.batch_size
        for first in range(0, len(trees), size):
            batch = trees[first : first + size]
            yield self.grow(batch, counts_of(batch))

    def grow(self, trees: range, counts: Array) -> Trees:
        statistics = self.statistics
        self.workspace.init_root(statistics.rows, self._tree_batch(trees, counts))
        grow(self.workspace, self.plan.max_depth)
        grown, medians = self.workspace.nodes(), NO_MEDIANS
        if isinstance(statistics, MedianStatistics):
            medians = self.workspace.medians()
            grown = grown._replace(gain=statistics.gains(grown, medians))
        grown, indices = self._pruned(grown)
        at_leaves = np.flatnonzero(grown.feature == LEAF)
        grown_leaves = GrownLeaves(
            at_leaves if indices is None else indices[at_leaves],
            grown.weight[at_leaves],
            grown.constant[at_leaves],
            medians,
        )
        grown.left[at_leaves], leaves = statistics.leaves(self.workspace, grown_leaves)
        nodes = averaged_nodes(*grown[:5], leaves.value)
        if self.plan.is_monotonic:
            kept = slice(None) if indices is None else indices
            by_node = medians.median[kept] if self.plan.uses_medians else None
            nodes, leaves = self._clipped(nodes, leaves, grown.weight, by_node)
        is_categorical = self.plan.is_categorical
        bitsets = grown.bitsets[bitset_splits(grown.feature, is_categorical)]
        nodes = with_bitsets(nodes, is_categorical, bitsets)
        units = np.array([(statistics.weight_unit, statistics.impurity_unit)]).repeat(len(trees), 0)
        gain = grown.gain.astype(np.float32)
        return Trees(nodes, grown.weight, gain, grown.n_rows, leaves, units, statistics.outputs)

    def _clipped(
        self, nodes: Nodes, leaves: Leaves, weight: np.ndarray, medians: np.ndarray | None
    ) -> tuple[Nodes, Leaves]:
        """The trees with their leaves' values within the bounds of the monotonic constraints."""
        statistics, layers, is_leaf = self.statistics, layers_of(nodes), nodes.is_leaf
        values = node_means(nodes, layers, weight) if medians is None else medians
        clipped = monotonic.clip_values(nodes, layers, values[:, 0], self.plan.monotonic_cst)
        if isinstance(statistics, ClassStatistics):
            loss = statistics.binary_losses(values[is_leaf, 0], weight[is_leaf])
            shared = statistics.outputs.pure_values()
            leaves = monotonic.with_probabilities(shared, clipped[is_leaf], loss)
            nodes.left[is_leaf] = np.flatnonzero(leaves.is_mixed)
        else:
            leaves = monotonic.with_values(leaves, clipped[is_leaf])
        return nodes._replace(value=leaves.value), leaves

    def _tree_batch(self, trees: range, counts: Array) -> TreeBatch:
        """The trees' seeds and limits, computed on the device without synchronising."""
        params, backend, xp = self.params, self.backend, self.backend.xp
        weight = xp.zeros(len(trees), dtype=xp.float64, device=backend.device)
        has_categories = bool(self.plan.bitset_words)
        if params.min_weight_fraction_leaf or params.min_impurity_decrease or has_categories:
            weight = to_float(xp.sum(to_int(counts) * self.statistics.rows.weights, axis=1))
        min_weight = xp.ceil(weight * (float(params.min_weight_fraction_leaf) * JUST_BELOW))
        decrease = 0.0 if self.plan.uses_medians else params.min_impurity_decrease
        min_category_weight = xp.zeros((0, 0), dtype=xp.int64, device=backend.device)
        if has_categories:
            row_weight = weight / to_float(xp.maximum(self._count_rows_drawn(counts), 1))
            category_rows = backend.from_host(self.category_rows)
            min_category_weight = to_int(xp.ceil(row_weight[:, None] * category_rows))
        return TreeBatch(
            counts=counts,
            keys=tree_keys(self.columns.seed, trees, ROOT),
            columns=self.columns.of(trees),
            min_weight=xp.maximum(to_int(min_weight), 1),
            min_gain=self._as_gain(decrease, weight) * JUST_BELOW,
            min_category_weight=min_category_weight,
            extra=self.statistics.extra,
        )

    def _count_rows_drawn(self, counts: Array) -> Array:
        """Each tree's rows. One counts once however often it was drawn, or as its whole weight."""
        statistics, drawn = self.statistics, to_int(counts > 0)
        if statistics.weight_unit == 1.0:
            drawn = drawn * statistics.rows.weights
        return self.backend.xp.sum(drawn, axis=1)

    def _as_gain(self, decrease: float, tree_weight: Array) -> Array:
        """The gain that lowers the impurity of a whole tree by that much."""
        if not decrease:
            return tree_weight * 0.0
        with np.errstate(over="ignore", divide="ignore"):
            return tree_weight * float(decrease) / self.statistics.impurity_unit

    def _pruned(self, nodes: GrownNodes) -> tuple[GrownNodes, np.ndarray | None]:
        max_leaves, alpha = self.params.max_leaf_nodes, self.params.ccp_alpha
        # The search does not know the gains in absolute error, so it cannot stop at small ones.
        decrease = self.params.min_impurity_decrease if self.plan.uses_medians else 0.0
        if max_leaves is None and not alpha and not decrease:
            return nodes, None
        chosen = nodes.feature != LEAF
        if decrease:
            least = self._as_gain(decrease, nodes.weight[nodes.start[:-1]]) * JUST_BELOW
            chosen = pruning.stop_below(nodes, least)
        if max_leaves:
            allowed = nodes._replace(feature=np.where(chosen, nodes.feature, LEAF))
            chosen = pruning.best_first(allowed, max_leaves)
        if alpha:
            cost = self._as_gain(alpha, nodes.weight[nodes.start[:-1]])
            chosen = pruning.cost_complexity(nodes, chosen, cost)
        return pruning.keep_splits(nodes, chosen)


def _count_rows(limit: float, n_rows: int) -> int:
    return min(int(limit), n_rows + 1) if isinstance(limit, Integral) else math.ceil(limit * n_rows)
