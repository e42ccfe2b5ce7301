"""The fitted form of trees that were grown by impurity."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.model import packing
from gpuensemble.model.bitsets import restore_sets, set_splits, shrink_sets, with_sets
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.structure import add_up, by_node, left_children, levels_of
from gpuensemble.model.table import TreeTable


class Leaves(NamedTuple):
    """The values of leaves, and more about the *mixed* ones, whose numeric targets differ."""

    value: np.ndarray  # `Nodes.value`: the shared rows, then one for each other leaf in order
    is_mixed: np.ndarray  # bool, for each row of `value`
    loss: np.ndarray  # float32 (n_mixed,): weight times impurity, in the unit of the gains
    samples: np.ndarray  # float64 (n_mixed, n_samples): targets drawn from the leaf's rows

    @classmethod
    def of(cls, value: np.ndarray, n_samples: int = 0) -> "Leaves":
        """Leaves of which none is mixed."""
        return cls(
            value, np.zeros(len(value), bool), np.empty(0, np.float32), np.empty((0, n_samples))
        )


class ForestTable(TreeTable):
    """Trees whose leaves hold means, as `outputs` describes.

    A node's `cover` is its integer weight, and its `gain` the fall in cover times impurity, as
    float32. Row t of `units` has what 1 stands for in tree t: as a weight, and as an impurity.
    """

    def __init__(
        self,
        nodes: Nodes,
        cover: np.ndarray,
        gain: np.ndarray,
        n_rows: np.ndarray,
        leaves: Leaves,
        units: np.ndarray,
        outputs: Outputs,
    ) -> None:
        super().__init__(nodes, cover, gain)
        self.n_rows, self.leaves, self.units, self.outputs = n_rows, leaves, units, outputs

    def __len__(self) -> int:
        return self.n_trees

    def add(self, backend: Backend, X: Matrix, raw: Array, first: int, stop: int) -> None:
        """Add the values of some trees to scores of shape (width, n_rows)."""
        self.predictor(backend).add(backend, X, raw, first, stop)

    @classmethod
    def join(cls, tables: Sequence["ForestTable"]) -> "ForestTable":
        if len(tables) == 1:
            return tables[0]
        outputs = tables[0].outputs
        n_shared = outputs.n_shared
        sizes = np.concatenate([np.diff(table.nodes.start) for table in tables])
        start = np.cumulative_sum(sizes, include_initial=True)
        left = np.concatenate([table.nodes.left for table in tables])
        parts, n_nodes, n_values = [tables[0].leaves], len(tables[0].cover), 0
        for table in tables[1:]:
            n_values += len(parts[-1].value) - (n_shared if len(parts) == 1 else 0)
            if n_values and len(table.leaves.value) > n_shared:
                has_own = _has_own_value(table.nodes, n_shared)
                left[n_nodes : n_nodes + len(has_own)] += has_own * np.int32(n_values)
            n_nodes += len(table.cover)
            value, is_mixed, *rest = table.leaves
            parts.append(Leaves(value[n_shared:], is_mixed[n_shared:], *rest))
        leaves = Leaves(*map(np.concatenate, zip(*parts, strict=True)))
        feature, threshold, missing_left, cover, gain, n_rows, units = map(
            np.concatenate,
            zip(
                *((*t.nodes[2:5], t.cover, t.gain, t.n_rows, t.units) for t in tables), strict=True
            ),
        )
        nodes = averaged_nodes(start, feature, threshold, missing_left, left, leaves.value)
        sets = np.concatenate([table.nodes.sets for table in tables])
        nodes = with_sets(nodes, tables[0].nodes.is_categorical, sets)
        return cls(nodes, cover, gain, n_rows, leaves, units, outputs)

    def tree(self, index: int, columns: np.ndarray) -> "ForestTable":
        """One tree, for a matrix that has only the given columns."""
        n_shared, whole = self.outputs.n_shared, self.leaves
        own = slice(*self.nodes.start[index : index + 2])
        feature, threshold, missing_left, left = (part[own] for part in self.nodes[2:6])
        position = np.full(columns.max() + 2, LEAF, dtype=np.int32)  # LEAF indexes the last
        position[columns] = np.arange(len(columns))
        start = np.array([0, len(feature)])
        nodes = averaged_nodes(
            start, position[feature], threshold.copy(), missing_left, left.copy(), whole.value
        )
        if len(marks := self.nodes.is_categorical):
            numbers = threshold[set_splits(feature, marks)].astype(np.intp)
            nodes = with_sets(nodes, marks[columns], self.nodes.sets[numbers])
        has_own = _has_own_value(nodes, n_shared)
        rows = np.concatenate([np.arange(n_shared), left[has_own]])
        nodes.left[has_own] = np.arange(n_shared, len(rows))
        is_mixed = whole.is_mixed[rows]
        stop = np.count_nonzero(whole.is_mixed[: rows[-1] + 1])
        mixed = slice(stop - np.count_nonzero(is_mixed), stop)
        leaves = Leaves(whole.value[rows], is_mixed, whole.loss[mixed], whole.samples[mixed, :0])
        statistics = self.cover[own], self.gain[own], self.n_rows[own]
        nodes = nodes._replace(value=leaves.value)
        return ForestTable(nodes, *statistics, leaves, self.units[index, None], self.outputs)

    def scoring(self, votes: bool, factors: np.ndarray | None) -> TreeTable:
        """The trees with leaves that vote for their best class, or scaled by a factor a tree."""
        if not votes and factors is None:
            return self
        nodes, value = self.nodes, self.nodes.value
        if votes:
            value = self.outputs.one_hot(self.outputs.best(value.T))
        if factors is not None:
            is_leaf = nodes.feature == LEAF
            value = value[nodes.left[is_leaf]] * by_node(nodes.start, factors)[is_leaf, None]
            left = np.where(is_leaf, np.cumsum(is_leaf, dtype=np.int32) - 1, nodes.left)
            nodes = nodes._replace(left=left)
        return TreeTable(nodes._replace(value=value), self.cover, self.gain)

    def importances(self, n_features: int, factors: np.ndarray | None = None) -> np.ndarray:
        """Each feature's share of a tree's gain, averaged over the trees that gain anything."""
        shares = np.zeros(n_features)
        for index in range(self.n_trees):
            own = slice(*self.nodes.start[index : index + 2])
            gains = np.bincount(self.nodes.feature[own] - LEAF, self.gain[own], n_features + 1)[1:]
            shares += gains / (gains.sum() or 1.0) * (1.0 if factors is None else factors[index])
        return shares / (shares.sum() or 1.0)

    def __getstate__(self) -> dict[str, Any]:
        """Only what cannot be derived: of splits their tests, and of leaves their sums."""
        nodes, n_shared = self.nodes, self.outputs.n_shared
        is_leaf = nodes.feature == LEAF
        arrays = {
            "start": nodes.start,
            "feature": nodes.feature,
            "threshold": nodes.threshold[_has_threshold(nodes.feature, nodes.is_categorical)],
            "missing_left": nodes.missing_left[~is_leaf],
            "gain": self.gain[~is_leaf],
            "cover": self.cover[is_leaf],
            "n_rows": self.n_rows[is_leaf],
            "units": self.units,
        } | shrink_sets(nodes)
        if self.outputs.n_classes:
            # Covers are below 2**50, so the sums behind the shares can be had back exactly.
            shares = nodes.value[n_shared:]
            row, column = np.nonzero(shares)
            cover = self.cover[_has_own_value(nodes, n_shared)]
            arrays["pure_class"] = np.minimum(nodes.left[is_leaf], n_shared)
            arrays["n_sums"] = np.bincount(row, minlength=len(shares))
            arrays["column"] = column
            arrays["sum"] = np.rint(shares[row, column] * cover[row]).astype(np.int64)
        else:
            arrays |= self.leaves._asdict()
        packed = {name: packing.pack(array) for name, array in arrays.items()}
        return {"outputs": tuple(self.outputs), "arrays": packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        outputs = Outputs(*state["outputs"])
        arrays = {name: packing.unpack(packed) for name, packed in state["arrays"].items()}
        start, feature = arrays["start"], arrays["feature"]
        is_leaf = feature == LEAF
        has_threshold = _has_threshold(feature, arrays["is_categorical"])
        threshold = packing.spread(arrays["threshold"], has_threshold)
        missing_left, gain = (
            packing.spread(arrays[name], ~is_leaf) for name in ("missing_left", "gain")
        )
        left = left_children(start, ~is_leaf)
        if outputs.n_classes:
            n_shared, rows = outputs.n_shared, arrays["pure_class"]
            has_own = rows == n_shared
            row = np.repeat(np.arange(len(arrays["n_sums"])), arrays["n_sums"])
            shares = np.zeros((len(arrays["n_sums"]), outputs.width))
            shares[row, arrays["column"]] = arrays["sum"] / arrays["cover"][has_own][row]
            leaves = Leaves.of(np.concatenate([outputs.pure_values(), shares]))
            rows[has_own] += np.arange(len(shares))
        else:
            leaves = Leaves(*(arrays[name] for name in Leaves._fields))
            rows = np.arange(len(leaves.value))
        left[is_leaf] = rows
        nodes = averaged_nodes(start, feature, threshold, missing_left, left, leaves.value)
        nodes = restore_sets(nodes, arrays)
        levels = levels_of(nodes)
        cover, n_rows = (
            add_up(levels, packing.spread(arrays[name], is_leaf)) for name in ("cover", "n_rows")
        )
        ForestTable.__init__(self, nodes, cover, gain, n_rows, leaves, arrays["units"], outputs)


def averaged_nodes(start: np.ndarray, *fields: np.ndarray) -> Nodes:
    """Trees that all add to the same scores. `fields` are those of `Nodes` from `feature` on."""
    return Nodes(start, np.zeros(len(start) - 1, dtype=np.int32), *fields)


def _has_threshold(feature: np.ndarray, is_categorical: np.ndarray) -> np.ndarray:
    mask = feature != LEAF
    mask[set_splits(feature, is_categorical)] = False
    return mask


def _has_own_value(nodes: Nodes, n_shared: int) -> np.ndarray:
    return (nodes.feature == LEAF) & (nodes.left >= n_shared)
