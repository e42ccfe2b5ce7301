"""The fitted form of trees: host arrays, with real feature values as thresholds."""

from typing import Any

import numpy as np

from gpuensemble.backends.protocol import Backend, GrownTree, Nodes, Predictor
from gpuensemble.backends.rules import splits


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

    @classmethod
    def from_grown(cls, trees: list[GrownTree], edges: np.ndarray, n_outputs: int) -> "TreeTable":
        """Boosted trees, which take turns among the outputs."""
        sizes = [len(tree.nodes) for tree in trees]
        start = np.cumulative_sum(sizes, include_initial=True, dtype=np.int64)
        record = np.concatenate([tree.nodes for tree in trees]).T
        terms = np.repeat(np.stack([tree.terms for tree in trees], axis=1), sizes, axis=1)
        feature, left = record[splits.FEATURE], record[splits.LEFT]
        inner = feature != splits.LEAF
        sums = record[splits.GRADIENT].astype(np.float64), record[splits.HESSIAN].astype(np.float64)
        penalties = terms[splits.LAMBDA], terms[splits.ALPHA]
        nodes = Nodes(
            start=start,
            output=np.arange(len(trees), dtype=np.int32) % n_outputs,
            feature=feature.astype(np.int32),
            threshold=np.where(inner, edges[feature, record[splits.HIGH] - 1], 0.0),
            missing_left=inner & (record[splits.LOW] == splits.MISSING_BIN),
            left=np.where(inner, left, np.cumsum(~inner) - 1).astype(np.int32),
            value=splits.leaf_value(*sums, *penalties, terms[splits.STEP])[~inner, None],
        )
        score = splits.node_score(*sums, *penalties)
        child = (np.repeat(start[:-1], sizes) + left)[inner]
        gain = np.zeros_like(score)
        gain[inner] = score[child] + score[child + 1] - score[inner]
        gain *= terms[splits.GRADIENT_UNIT] ** 2 / terms[splits.HESSIAN_UNIT]
        return cls(nodes, cover=sums[1] * terms[splits.HESSIAN_UNIT], gain=gain)

    @property
    def n_trees(self) -> int:
        return len(self.nodes.output)

    def predictor(self, backend: Backend) -> Predictor:
        """The trees laid out for a backend, kept for the next call."""
        if backend.name not in self._predictors:
            self._predictors[backend.name] = backend.predictor(self.nodes)
        return self._predictors[backend.name]

    def gain_shares(self, n_features: int) -> np.ndarray:
        """Each feature's share of the total gain; zeros if no tree has a split."""
        inner = self.nodes.feature != splits.LEAF
        gains = np.bincount(self.nodes.feature[inner], self.gain[inner], minlength=n_features)
        return gains / (gains.sum() or 1.0)

    def __getstate__(self) -> dict[str, Any]:
        return {"nodes": self.nodes._asdict(), "cover": self.cover, "gain": self.gain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TreeTable.__init__(self, Nodes(**state["nodes"]), state["cover"], state["gain"])
