"""A tree in the arrays that scikit-learn's `tree_` has, derived when they are first read."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from gpuensemble.aliases import TableLike
from gpuensemble.backends import prediction_backend
from gpuensemble.data.encoding import PLAIN
from gpuensemble.data.features import read_features
from gpuensemble.model.structure import (
    Layers,
    add_up,
    depths,
    layers_of,
    node_means,
    parents_of,
    unpack_bitsets,
)
from gpuensemble.model.trees import Trees

UNDEFINED = -2


class TreeArrays:
    """Nodes are numbered breadth first, as `apply` numbers them. The arrays are copies."""

    def __init__(self, trees: Trees, n_features: int, criterion: str) -> None:
        self.trees, self.criterion = trees, criterion
        self.n_features = n_features
        self.n_outputs = trees.outputs.n_outputs
        self.n_classes = np.array(trees.outputs.n_classes or (1,) * self.n_outputs)
        self.max_n_classes = int(self.n_classes.max())
        self.node_count = len(trees.cover)
        self.n_leaves = (self.node_count + 1) // 2

    def __reduce__(self) -> tuple[object, ...]:
        return TreeArrays, (self.trees, self.n_features, self.criterion)

    @cached_property
    def layers(self) -> Layers:
        return layers_of(self.trees.nodes)

    @property
    def max_depth(self) -> int:
        return len(self.layers)

    @cached_property
    def children_left(self) -> np.ndarray:
        return self.trees.nodes.left_child.astype(np.intp)

    @cached_property
    def children_right(self) -> np.ndarray:
        return self.children_left + ~self.trees.nodes.is_leaf

    @cached_property
    def feature(self) -> np.ndarray:
        return np.where(self.trees.nodes.is_leaf, UNDEFINED, self.trees.nodes.feature).astype(
            np.intp
        )

    @cached_property
    def threshold(self) -> np.ndarray:
        """NaN at a categorical split, which has `left_levels` instead."""
        nodes = self.trees.nodes
        return np.select([nodes.is_leaf, nodes.has_bitset], [UNDEFINED, np.nan], nodes.threshold)

    @cached_property
    def left_levels(self) -> dict[int, np.ndarray]:
        """For each categorical split, whether it sends each of the categories 0 to 254 left."""
        flags = unpack_bitsets(self.trees.nodes.sets)[:, 1:]
        return dict(zip(np.flatnonzero(self.trees.nodes.has_bitset).tolist(), flags, strict=True))

    @cached_property
    def missing_go_to_left(self) -> np.ndarray:
        return self.trees.nodes.missing_left.astype(np.uint8)

    @cached_property
    def n_node_samples(self) -> np.ndarray:
        return self.trees.n_rows.astype(np.intp)

    @cached_property
    def weighted_n_node_samples(self) -> np.ndarray:
        return self.trees.cover * self.trees.units[0, 0]

    @cached_property
    def value(self) -> np.ndarray:
        """Class probabilities or means: (node_count, n_outputs, max_n_classes)."""
        means = node_means(self.trees.nodes, self.layers, self.trees.cover)
        value = np.zeros((self.node_count, self.n_outputs, self.max_n_classes))
        for output, part in enumerate(self.trees.outputs.by_output(means.T)):
            value[:, output, : len(part)] = part.T
        return value

    @cached_property
    def impurity(self) -> np.ndarray:
        trees = self.trees
        if trees.outputs.n_classes and len(trees.leaves.loss) == 0:
            p = self.value
            if self.criterion == "gini":
                return (p * (1.0 - p)).sum(axis=2).mean(axis=1)
            logs = np.log2(p, out=np.zeros_like(p), where=p > 0.0)
            return 0.0 - (p * logs).sum(axis=2).mean(axis=1)
        loss = trees.gain.astype(np.float64)
        is_mixed = trees.leaves.is_mixed[trees.outputs.n_shared :]
        loss[np.flatnonzero(trees.nodes.is_leaf)[is_mixed]] = trees.leaves.loss
        impurity = add_up(self.layers, loss) / trees.cover
        with np.errstate(over="ignore"):
            return np.multiply(impurity, trees.units[0, 1], out=impurity, where=impurity > 0.0)

    def compute_node_depths(self) -> np.ndarray:
        """Each node's depth, with the root at 1."""
        return depths(self.layers, self.node_count) + 1

    def paths_to(self, leaves: np.ndarray) -> csr_array:
        """For each of the leaves, a row that marks the nodes from the root to it."""
        parent = parents_of(self.trees.nodes)
        ends = np.cumsum(self.compute_node_depths()[leaves])
        path = np.zeros(ends.max(initial=0), dtype=np.intp)
        node, position = leaves, ends - 1
        while len(node):
            path[position] = node
            node, position = parent[node[node > 0]], position[node > 0] - 1
        entries = np.ones_like(path), path, np.concatenate([[0], ends])
        return csr_array(entries, shape=(len(leaves), self.node_count))

    def apply(self, X: TableLike) -> np.ndarray:
        """The leaf that each row reaches. X has numbers, as the tree sees them."""
        matrix = read_features(X, "X", PLAIN)
        if matrix.shape[1] != self.n_features:
            raise ValueError(f"X has {matrix.shape[1]} features; the tree has {self.n_features}.")
        with (backend := prediction_backend("auto", matrix, None)).active():
            leaves = self.trees.predictor(backend).leaves(backend, matrix, 0, 1)
            return backend.to_host(leaves)[:, 0].astype(np.intp)

    def decision_path(self, X: TableLike) -> csr_array:
        """For each row, the nodes that it passes."""
        return self.paths_to(self.apply(X))

    def predict(self, X: TableLike) -> np.ndarray:
        """The `value` of each row's leaf, with an axis for the outputs if there are several."""
        values = self.value[self.apply(X)]
        return values[:, 0] if self.n_outputs == 1 else values

    def compute_feature_importances(self, normalize: bool = True) -> np.ndarray:
        """Each feature's decrease in the tree's impurity, or its fraction of the total."""
        if normalize:
            return self.trees.importances(self.n_features)
        cover, gain = self.trees.cover_and_gain()
        is_split = self.feature >= 0
        return np.bincount(self.feature[is_split], gain[is_split], self.n_features) / cover[0]
