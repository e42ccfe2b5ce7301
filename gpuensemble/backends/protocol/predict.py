"""Fitted trees, and the primitives that predict with them."""

from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF

BackendT = TypeVar("BackendT", contravariant=True)


class Nodes(NamedTuple):
    """Fitted trees as one flat table. A tree's nodes are in breadth-first order.

    To keep a node small, `left` and `threshold` each hold one of two things. Kernels read those
    fields, and code on the host the properties that name their meanings.
    """

    start: np.ndarray  # (n_trees + 1,), int64: tree t has the nodes from start[t] to start[t + 1]
    output: np.ndarray  # (n_trees,), int32: the first raw score that the tree adds to
    feature: np.ndarray  # int32, LEAF at a leaf
    threshold: np.ndarray  # float64: for `value_goes_left`, or a categorical split's `bitset_row`
    missing_left: np.ndarray  # bool
    left: np.ndarray  # int32: a split's left child, counted from its root, or a leaf's `value_row`
    value: np.ndarray  # (n_values, width), float64: what a leaf adds to `width` raw scores
    is_categorical: np.ndarray = np.zeros(0, dtype=np.bool_)  # by feature; empty if none is
    # A row goes left if its `bitset_bin` is in the bitset, whose first bit is `missing_left`. Only
    # an imported model can have longer bitsets than this.
    sets: np.ndarray = np.zeros((0, BITSET_WORDS), dtype=np.int64)

    @property
    def is_leaf(self) -> np.ndarray:
        return self.feature == LEAF

    @property
    def left_child(self) -> np.ndarray:
        """Its index in the table, or -1 at a leaf. The right child is the next node."""
        roots = np.repeat(self.start[:-1], np.diff(self.start))
        return np.where(self.is_leaf, -1, roots + self.left)

    @property
    def value_row(self) -> np.ndarray:
        """A leaf's row of `value`, which leaves may share; 0 at a split."""
        return self.left * self.is_leaf

    @property
    def has_bitset(self) -> np.ndarray:
        """Whether a node splits on a categorical feature."""
        if not self.is_categorical.any():
            return np.zeros(len(self.feature), dtype=np.bool_)
        return np.append(self.is_categorical, False)[self.feature]  # LEAF indexes the last

    @property
    def bitset_row(self) -> np.ndarray:
        """A categorical split's row of `sets`, or -1 at any other node: int32."""
        return np.where(self.has_bitset, self.threshold, -1).astype(np.int32)

    def slice(self, trees: range) -> "Nodes":
        """A view of consecutive trees, which shares all the values and bitsets."""
        start = self.start[trees.start : trees.stop + 1]
        by_node = (part[start[0] : start[-1]] for part in self[2:6])
        output = self.output[trees.start : trees.stop]
        return Nodes._make((start - start[0], output, *by_node, *self[6:]))


class Predictor(Protocol[BackendT]):
    """A node table laid out for one backend. Several threads may use it at once."""

    def add(self, backend: BackendT, X: Matrix, raw: Array, first: int, stop: int) -> None:
        """Add the leaf values of trees `first` to `stop - 1` to `raw`, in the trees' order."""

    def leaves(self, backend: BackendT, X: Matrix, first: int, stop: int) -> Array:
        """The leaf that each row reaches, counted from the root: int32 (n_rows, stop - first)."""
