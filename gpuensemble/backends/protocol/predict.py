"""Fitted trees, and the primitives that predict with them."""

from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.rules.splits import BITSET_WORDS

BackendT = TypeVar("BackendT", contravariant=True)


class Nodes(NamedTuple):
    """Fitted trees as one flat table. A tree's nodes stand level by level, left to right."""

    start: np.ndarray  # (n_trees + 1,), int64: tree t has the nodes from start[t] to start[t + 1]
    output: np.ndarray  # (n_trees,), int32: the first raw score that the tree adds to
    feature: np.ndarray  # int32, LEAF at a leaf
    threshold: np.ndarray  # float64, for `value_goes_left`
    missing_left: np.ndarray  # bool
    # int32. At a split, the left child, counted from the tree's root; the right child is the next
    # node. At a leaf, its row of `value`, which leaves may share.
    left: np.ndarray
    value: np.ndarray  # (n_values, width), float64: what a leaf adds to `width` raw scores
    # A split on a categorical feature has no threshold: that field holds its row of `sets`, and a
    # row goes left if its `category_bin` is in the set. `missing_left` repeats the set's first bit.
    is_categorical: np.ndarray = np.zeros(0, dtype=np.bool_)  # by feature; empty if none is
    sets: np.ndarray = np.zeros((0, BITSET_WORDS), dtype=np.int64)


class Predictor(Protocol[BackendT]):
    """A node table laid out for one backend. Several threads may use it at once."""

    def add(self, backend: BackendT, X: Matrix, raw: Array, first: int, stop: int) -> None:
        """Add the leaf values of trees `first` to `stop - 1` to `raw`, in the trees' order."""

    def leaves(self, backend: BackendT, X: Matrix, first: int, stop: int) -> Array:
        """The leaf that each row reaches, counted from the root: int32 (n_rows, stop - first)."""
