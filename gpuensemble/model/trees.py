"""The table of fitted trees: host arrays, with real feature values as thresholds."""

import builtins
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import few_rows
from gpuensemble.backends.protocol.backend import FREE_BYTES_PER_VALUE, Backend
from gpuensemble.backends.protocol.boosting import GrownTree
from gpuensemble.backends.protocol.matrices import Edges, Matrix
from gpuensemble.backends.protocol.predict import Nodes, Predictor
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.splits import LEAF, MISSING_BIN, N_BINS
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.structure import by_node, with_bitsets

# The most that `add_in_turn` looks ahead.
LEAVES_AT_ONCE, TREES_AT_ONCE = 1 << 24, 128
# The targets that a regression forest keeps of each mixed leaf, for quantiles.
LEAF_SAMPLES = 4


class Leaves(NamedTuple):
    """The values of leaves, and more about the *mixed* ones, whose numeric targets differ."""

    value: np.ndarray  # `Nodes.value`: the shared rows, then one for each other leaf in order
    is_mixed: np.ndarray  # bool, for each row of `value`
    loss: np.ndarray  # float32 (n_mixed,): weight times impurity, in the unit of the gains
    samples: np.ndarray  # float64 (n_mixed, n_samples): targets drawn from the leaf's rows

    @classmethod
    def of(cls, value: np.ndarray, n_samples: int = 0) -> "Leaves":
        """Leaves of which none is mixed."""
        is_mixed = np.zeros(len(value), dtype=np.bool_)
        return cls(value, is_mixed, np.empty(0, np.float32), np.empty((0, n_samples)))


class Trees:
    """Trees as one flat table of nodes, with each node's `cover` and the `gain` of its split.

    Boosted trees need no more: a cover is a sum of Hessians, and a leaf adds to one raw score.

    In trees grown by impurity a cover is an integer weight, and a gain the float32 fall in cover
    times impurity. Row t of `units` has what 1 stands for in tree t, as a weight and as an
    impurity. `n_rows` counts each node's rows, and `outputs` describes the leaves' values.
    """

    def __init__(
        self,
        nodes: Nodes,
        cover: np.ndarray,
        gain: np.ndarray,
        n_rows: np.ndarray | None = None,
        leaves: Leaves | None = None,
        units: np.ndarray | None = None,
        outputs: Outputs | None = None,
    ) -> None:
        self.nodes, self.cover, self.gain = nodes, cover, gain
        self.n_rows = np.empty(0, np.int32) if n_rows is None else n_rows
        self.leaves = leaves or Leaves.of(nodes.value)
        self.units = np.ones((len(nodes.output), 2)) if units is None else units
        self.outputs = outputs or Outputs(nodes.value.shape[1])
        self._predictors: dict[tuple[type, str], Predictor] = {}
        self._gain_importances: dict[int, np.ndarray] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """For copies and Dask's workers, without the caches. `io.trees` has the stored form."""
        statistics = self.cover, self.gain, self.n_rows, self.leaves, self.units
        return Trees, (self.nodes, *statistics, self.outputs)

    def __len__(self) -> int:
        return len(self.nodes.output)

    @property
    def n_trees(self) -> int:
        return len(self.nodes.output)

    @property
    def is_boosted(self) -> bool:
        return len(self.n_rows) == 0

    @classmethod
    def from_grown(
        cls,
        trees: list[GrownTree],
        edges: Edges,
        is_categorical: np.ndarray,
        n_outputs: int,
        ranks: dict[int, np.ndarray] | None = None,
    ) -> "Trees":
        """Boosted trees, which take turns among the outputs.

        `ranks` has each bin's rank, for the columns of categorical features that reorder them.
        """
        sizes = [len(tree.nodes) for tree in trees]
        fields = np.concatenate([tree.nodes for tree in trees]).T
        gradient_unit = np.array([tree.gradient_unit for tree in trees])
        hessian_unit = np.array([tree.hessian_unit for tree in trees])
        column, high = fields[record.FEATURE], fields[record.HIGH]
        inner, by_bitset = column != LEAF, high == record.BY_BITSET
        edge = edges.start[column] + high - 1
        has_edge = inner & ~by_bitset & (edge < edges.start[column + 1])
        threshold = np.where(inner, np.inf, 0.0)
        threshold[has_edge] = edges.values[edge[has_edge]]
        has_bitset = inner & is_categorical[edges.features[column]]
        threshold[has_bitset] = np.arange(np.count_nonzero(has_bitset))
        nodes = Nodes(
            start=np.cumulative_sum(sizes, include_initial=True, dtype=np.int64),
            output=np.arange(len(trees), dtype=np.int32) % n_outputs,
            feature=np.where(inner, edges.features[column], LEAF).astype(np.int32),
            threshold=threshold,
            missing_left=inner & (fields[record.LOW] == MISSING_BIN),
            left=np.where(inner, fields[record.LEFT], np.cumsum(~inner) - 1).astype(np.int32),
            value=np.concatenate([tree.values for tree in trees])[~inner, None],
            is_categorical=is_categorical if is_categorical.any() else is_categorical[:0],
            sets=_bitsets_of(fields[:, has_bitset], ranks),
        )
        gain_unit = gradient_unit**2 / hessian_unit
        gain = np.where(inner, np.concatenate([tree.gains for tree in trees]), 0.0)
        cover = fields[record.HESSIAN] * np.repeat(hessian_unit, sizes)
        return cls(nodes, cover, gain * np.repeat(gain_unit, sizes))

    @classmethod
    def concatenate(cls, tables: Sequence["Trees"]) -> "Trees":
        """The trees of tables with the same features and outputs, in that order."""
        if len(tables) == 1:
            return tables[0]
        first, n_shared = tables[0], tables[0].outputs.n_shared
        sizes = np.concatenate([np.diff(table.nodes.start) for table in tables])
        parts = ((*t.nodes[1:6], t.nodes.sets, t.cover, t.gain, t.n_rows, t.units) for t in tables)
        output, feature, threshold, missing_left, left, bitsets, cover, gain, n_rows, units = map(
            np.concatenate, zip(*parts, strict=True)
        )
        own_leaves, n_nodes, n_values = [first.leaves], len(first.cover), len(first.leaves.value)
        for table in tables[1:]:
            value, is_mixed, *rest = table.leaves
            if min(n_values, len(value)) > n_shared:
                shift = _has_own_value(table.nodes, n_shared) * np.int32(n_values - n_shared)
                left[n_nodes : n_nodes + len(shift)] += shift
            own_leaves.append(Leaves(value[n_shared:], is_mixed[n_shared:], *rest))
            n_nodes, n_values = n_nodes + len(table.cover), n_values + len(value) - n_shared
        n_samples = min(own.samples.shape[1] for own in own_leaves)  # imported trees have none
        own_leaves = [own._replace(samples=own.samples[:, :n_samples]) for own in own_leaves]
        leaves = Leaves(*map(np.concatenate, zip(*own_leaves, strict=True)))
        start = np.cumulative_sum(sizes, include_initial=True)
        nodes = Nodes(start, output, feature, threshold, missing_left, left, leaves.value)
        nodes = with_bitsets(nodes, first.nodes.is_categorical, bitsets)
        return cls(nodes, cover, gain, n_rows, leaves, units, first.outputs)

    def slice(self, numbers: range, columns: np.ndarray) -> "Trees":
        """Consecutive trees, for a matrix of only those columns, without the leaves' samples."""
        n_shared, whole, view = self.outputs.n_shared, self.leaves, self.nodes.slice(numbers)
        position = np.full(columns.max() + 2, LEAF, dtype=np.int32)  # LEAF indexes the last
        position[columns] = np.arange(len(columns))
        has_own, left = _has_own_value(view, n_shared), view.left.copy()
        rows = np.concatenate([np.arange(n_shared), left[has_own]])
        left[has_own] = np.arange(n_shared, len(rows))
        is_mixed = whole.is_mixed[rows]
        stop = np.count_nonzero(whole.is_mixed[: rows[-1] + 1])
        mixed = np.s_[stop - np.count_nonzero(is_mixed) : stop]
        leaves = Leaves(whole.value[rows], is_mixed, whole.loss[mixed], whole.samples[mixed, :0])
        tests = position[view.feature], view.threshold.copy(), view.missing_left
        nodes = Nodes(view.start, view.output, *tests, left, leaves.value)
        if len(view.is_categorical):
            bitsets = view.sets[view.bitset_row[view.has_bitset]]
            nodes = with_bitsets(nodes, view.is_categorical[columns], bitsets)
        own = np.s_[self.nodes.start[numbers.start] : self.nodes.start[numbers.stop]]
        statistics = self.cover[own], self.gain[own], self.n_rows[own], leaves
        return Trees(nodes, *statistics, self.units[numbers.start : numbers.stop], self.outputs)

    def select(self, parts: Sequence[range]) -> "Trees":
        """Those ranges of trees, in that order."""
        columns = np.arange(max(len(self.nodes.is_categorical), self.nodes.feature.max() + 1, 1))
        return Trees.concatenate([self.slice(part, columns) for part in parts if part])

    def scoring(self, votes: bool, factors: np.ndarray | None) -> "Trees":
        """The trees with leaves that vote for their best class, or scaled by a factor a tree."""
        if not votes and factors is None:
            return self
        nodes, value = self.nodes, self.nodes.value
        if votes:
            value = self.outputs.one_hot(self.outputs.best(value.T))
        if factors is not None:
            is_leaf = nodes.is_leaf
            value = value[nodes.value_row[is_leaf]] * by_node(nodes.start, factors)[is_leaf, None]
            left = np.where(is_leaf, np.cumsum(is_leaf, dtype=np.int32) - 1, nodes.left)
            nodes = nodes._replace(left=left)
        statistics = self.cover, self.gain, self.n_rows, None, self.units
        return Trees(nodes._replace(value=value), *statistics, self.outputs)

    def predictor(self, backend: Backend) -> Predictor:
        """The trees laid out for a backend, kept for the next call."""
        if (key := (type(backend), backend.name)) not in self._predictors:
            self._predictors[key] = backend.predictor(self.nodes)
        return self._predictors[key]

    @cached_property
    def few_rows(self) -> Any:
        """The trees laid out for a few rows in a NumPy matrix."""
        return few_rows(self.predictor)

    def add(self, backend: Backend, X: Matrix, raw: Array, first: int, stop: int) -> None:
        """Add the values of trees `first` to `stop - 1` to scores of shape (width, n_rows)."""
        self.predictor(backend).add(backend, X, raw, first, stop)

    def add_in_turn(self, backend: Backend, X: Matrix, raw: Array, step: int) -> Iterator[None]:
        """Add the trees to `raw`, and yield after every `step` of them.

        The leaves of many trees are found at once, since each pass over X has its price.
        """
        xp, nodes, value_row = backend.xp, self.nodes, self.nodes.value_row
        n_leaves = min(LEAVES_AT_ONCE, backend.free_bytes() // FREE_BYTES_PER_VALUE)
        size = min(max(n_leaves // max(X.shape[0], 1), 1), TREES_AT_ONCE)
        for tree, output in enumerate(nodes.output.tolist()):
            if tree % size == 0:
                stop = min(tree + size, self.n_trees)
                leaves = self.predictor(backend).leaves(backend, X, tree, stop)
            own_values = nodes.value[value_row[nodes.start[tree] : nodes.start[tree + 1]]]
            values = xp.take(backend.from_host(own_values.T), leaves[:, tree % size], axis=1)
            raw[output : output + values.shape[0], :] += values
            if (tree + 1) % step == 0:
                yield

    def cover_and_gain(self) -> tuple[np.ndarray, np.ndarray]:
        """By node, as float64 in units that all the trees share."""
        weight, impurity = (by_node(self.nodes.start, unit) for unit in self.units.T)
        gain = self.gain * weight
        with np.errstate(over="ignore"):
            return self.cover * weight, np.multiply(gain, impurity, out=gain, where=gain > 0.0)

    def importances(self, n_features: int, factors: np.ndarray | None = None) -> np.ndarray:
        """Each feature's fraction of the gain: of all boosted trees, or else by tree, averaged."""
        if not self.is_boosted:
            total = np.zeros(n_features)
            for tree in range(self.n_trees):
                own = np.s_[self.nodes.start[tree] : self.nodes.start[tree + 1]]
                total += self._gains(own, n_features) * (1.0 if factors is None else factors[tree])
            return total / (total.sum() or 1.0)
        if n_features not in self._gain_importances:
            self._gain_importances[n_features] = self._gains(np.s_[:], n_features)
        return self._gain_importances[n_features].copy()

    def _gains(self, nodes: builtins.slice, n_features: int) -> np.ndarray:
        gains = np.bincount(self.nodes.feature[nodes] - LEAF, self.gain[nodes], n_features + 1)[1:]
        return gains / (gains.sum() or 1.0)


def averaged_nodes(start: np.ndarray, *fields: np.ndarray) -> Nodes:
    """Trees that all add to the same scores. `fields` are those of `Nodes` from `feature` on."""
    return Nodes(start, np.zeros(len(start) - 1, dtype=np.int32), *fields)


def _has_own_value(nodes: Nodes, n_shared: int) -> np.ndarray:
    return nodes.is_leaf & (nodes.left >= n_shared)


def _bitsets_of(fields: np.ndarray, ranks: dict[int, np.ndarray] | None) -> np.ndarray:
    """For splits on categorical features. A threshold becomes the bitset of the bins up to it."""
    bitsets = np.ascontiguousarray(fields[record.BITSET :].T)
    column, high, bins = fields[record.FEATURE], fields[record.HIGH], np.arange(N_BINS)
    by_threshold = high != record.BY_BITSET
    for own in np.unique(column[by_threshold]).tolist():
        by_bin = np.append(MISSING_BIN, ranks[own] + 1) if ranks and own in ranks else bins
        up_to = np.packbits(by_bin <= bins[:, None], axis=1, bitorder="little").view("<i8")
        nodes = by_threshold & (column == own)
        bitsets[nodes] = up_to[high[nodes]]
        bitsets[nodes, 0] -= fields[record.LOW, nodes]
    return bitsets
