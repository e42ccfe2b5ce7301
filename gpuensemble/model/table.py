"""The fitted form of trees: host arrays, with real feature values as thresholds."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import few_rows
from gpuensemble.backends.protocol.backend import FREE_BYTES_PER_VALUE, Backend
from gpuensemble.backends.protocol.boosting import GrownTree
from gpuensemble.backends.protocol.matrices import Edges, Matrix
from gpuensemble.backends.protocol.predict import Nodes, Predictor
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.splits import LEAF, MISSING_BIN, N_BINS

# The most that `add_in_turn` looks ahead.
LEAVES_AT_ONCE, TREES_AT_ONCE = 1 << 24, 128


class TreeTable:
    """Trees as one flat node table.

    Beside `nodes`, each node has its `cover` (its sum of Hessians) and the `gain` of its split.
    Both are on the scale of the fit, so they compare within one model.
    """

    def __init__(self, nodes: Nodes, cover: np.ndarray, gain: np.ndarray) -> None:
        self.nodes = nodes
        self.cover = cover
        self.gain = gain
        self._predictors: dict[str, Predictor] = {}
        self._gain_shares: dict[int, np.ndarray] = {}

    @classmethod
    def from_grown(
        cls,
        trees: list[GrownTree],
        edges: Edges,
        is_categorical: np.ndarray,
        n_outputs: int,
        ranks: dict[int, np.ndarray] | None = None,
    ) -> "TreeTable":
        """Boosted trees, which take turns among the outputs.

        `ranks` has each code's rank, for the columns of categorical features that reorder them.
        """
        sizes = [len(tree.nodes) for tree in trees]
        fields = np.concatenate([tree.nodes for tree in trees]).T
        terms = np.stack([tree.terms for tree in trees], axis=1)
        column, high = fields[record.FEATURE], fields[record.HIGH]
        inner, by_set = column != LEAF, high == record.BY_SET
        edge = edges.start[column] + high - 1
        has_edge = inner & ~by_set & (edge < edges.start[column + 1])
        threshold = np.where(inner, np.inf, 0.0)
        threshold[has_edge] = edges.values[edge[has_edge]]
        has_set = inner & is_categorical[edges.features[column]]
        threshold[has_set] = np.arange(np.count_nonzero(has_set))
        nodes = Nodes(
            start=np.cumulative_sum(sizes, include_initial=True, dtype=np.int64),
            output=np.arange(len(trees), dtype=np.int32) % n_outputs,
            feature=np.where(inner, edges.features[column], LEAF).astype(np.int32),
            threshold=threshold,
            missing_left=inner & (fields[record.LOW] == MISSING_BIN),
            left=np.where(inner, fields[record.LEFT], np.cumsum(~inner) - 1).astype(np.int32),
            value=np.concatenate([tree.values for tree in trees])[~inner, None],
            is_categorical=is_categorical if is_categorical.any() else is_categorical[:0],
            sets=_sets_of(fields[:, has_set], ranks),
        )
        gain_unit = terms[record.GRADIENT_UNIT] ** 2 / terms[record.HESSIAN_UNIT]
        gain = np.where(inner, np.concatenate([tree.gains for tree in trees]), 0.0)
        cover = fields[record.HESSIAN] * np.repeat(terms[record.HESSIAN_UNIT], sizes)
        return cls(nodes, cover, gain * np.repeat(gain_unit, sizes))

    @property
    def n_trees(self) -> int:
        return len(self.nodes.output)

    def predictor(self, backend: Backend) -> Predictor:
        """The trees laid out for a backend, kept for the next call."""
        if backend.name not in self._predictors:
            self._predictors[backend.name] = backend.predictor(self.nodes)
        return self._predictors[backend.name]

    @cached_property
    def few_rows(self) -> Any:
        """The trees laid out for a few rows in a NumPy matrix: a `FewRows`."""
        return few_rows(self.predictor)

    def add_in_turn(self, backend: Backend, X: Matrix, raw: Array, step: int) -> Iterator[None]:
        """Add the trees to `raw`, and pause after every `step` of them.

        The leaves of many trees are found at once, since each pass over X has its price.
        """
        xp, nodes = backend.xp, self.nodes
        n_leaves = min(LEAVES_AT_ONCE, backend.free_bytes() // FREE_BYTES_PER_VALUE)
        size = min(max(n_leaves // X.shape[0], 1), TREES_AT_ONCE)
        for tree, output in enumerate(nodes.output.tolist()):
            if tree % size == 0:
                stop = min(tree + size, self.n_trees)
                leaves = self.predictor(backend).leaves(backend, X, tree, stop)
            own = slice(nodes.start[tree], nodes.start[tree + 1])
            value_rows = np.where(nodes.feature[own] == LEAF, nodes.left[own], 0)
            by_node = backend.from_host(nodes.value[value_rows].T)
            values = xp.take(by_node, leaves[:, tree % size], axis=1)
            raw[output : output + values.shape[0], :] += values
            if (tree + 1) % step == 0:
                yield

    def gain_importances(self, n_features: int) -> np.ndarray:
        """Each feature's share of the total gain; zeros if no tree has a split."""
        if n_features not in self._gain_shares:
            inner = self.nodes.feature != LEAF
            gains = np.bincount(self.nodes.feature[inner], self.gain[inner], minlength=n_features)
            self._gain_shares[n_features] = gains / (gains.sum() or 1.0)
        return self._gain_shares[n_features].copy()

    def __getstate__(self) -> dict[str, Any]:
        return {"nodes": self.nodes._asdict(), "cover": self.cover, "gain": self.gain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TreeTable.__init__(self, Nodes(**state["nodes"]), state["cover"], state["gain"])


def _sets_of(fields: np.ndarray, ranks: dict[int, np.ndarray] | None) -> np.ndarray:
    """For splits on categorical features. A threshold becomes the set of the codes up to it."""
    sets = np.ascontiguousarray(fields[record.SET :].T)
    column, high, bins = fields[record.FEATURE], fields[record.HIGH], np.arange(N_BINS)
    by_threshold = high != record.BY_SET
    for own in np.unique(column[by_threshold]).tolist():
        by_code = np.append(MISSING_BIN, ranks[own] + 1) if ranks and own in ranks else bins
        up_to = np.packbits(by_code <= bins[:, None], axis=1, bitorder="little").view("<i8")
        nodes = by_threshold & (column == own)
        sets[nodes] = up_to[high[nodes]]
        sets[nodes, 0] -= fields[record.LOW, nodes]
    return sets
