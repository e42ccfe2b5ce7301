"""The primitives that every backend provides. `portable` is their definition.

`Array` is an array of the backend's own; anything typed `np.ndarray` is on the host. A matrix `X`
has shape (n_rows, n_features), dtype float32 or float64 and any strides. Raw scores are float64,
C-contiguous, of shape (n_outputs, n_rows).
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpuensemble.backends.forest_protocol import Bins, ForestPlan, ForestWorkspace, Urn
from gpuensemble.backends.rules.losses import Loss
from gpuensemble.backends.workspace import Array, Workspace

# Binned rows, in a layout that only their backend knows.
Codes = Any


class Cuts(NamedTuple):
    """The distinct values on either side of each cut (see `rules.cuts`), as float64.

    The first `n_cuts[f]` entries of row f are in use.
    """

    below: np.ndarray  # (n_features, n_bins - 1)
    above: np.ndarray  # (n_features, n_bins - 1)
    n_cuts: np.ndarray  # (n_features,), int64


class Objective(NamedTuple):
    """What the gradients are taken of.

    A row's statistics are `to_statistic(gradient, weight * gradient_factor)` and
    `to_statistic(hessian, weight)`. With `repeats`, the weight is 1, and the row counts that many
    times among the magnitudes and in every sum of its rounded statistics.
    """

    loss: Loss
    target: Array  # (n_rows,): float64 for a regression, float32 class indices otherwise
    weights: Array | None  # (n_rows,), float64
    repeats: Array | None  # (n_rows,), int64, summing to at most 2**31; never with `weights`
    gradient_factor: float
    extra_bits: int  # for `choose_unit`


class Limits(NamedTuple):
    """What holds for every tree of a fit."""

    penalties: np.ndarray  # float64, for `write_terms`
    max_depth: int  # at least 1, at most n_rows
    row_threshold: int  # for `is_sampled`; DRAW_RANGE takes all rows
    n_tree_columns: int  # the length of every `Sample.columns`
    # A node considers this many of its tree's columns: those of smallest `draw(node key, column)`.
    n_node_columns: int


class Sample(NamedTuple):
    """The random choices of one tree."""

    row_key: int
    root_key: int
    columns: np.ndarray  # ascending int64


class GrownTree(NamedTuple):
    """A tree as `rules.splits` records it, its nodes level by level and left to right."""

    nodes: np.ndarray  # (n_nodes, NODE_FIELDS), int64
    terms: np.ndarray  # (TERM_FIELDS,), float64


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


class BoostingWorkspace(Workspace, Protocol):
    """Grows one tree at a time on the gradients of an objective at given raw scores.

    Candidates are ranked by `split_score`, and columns by their number.
    """

    def take_gradients(self) -> None:
        """Compute the statistics of every output at the raw scores as they now stand."""

    def plant(self, output: int, sample: Sample) -> None:
        """Start a tree, once per output and `take_gradients`, with its root as the frontier.

        The units come from the magnitudes of all rows; the root holds the sampled ones.
        """

    def keep_tree(self) -> None:
        """Store the finished tree, and add it to its output's raw scores for all rows.

        That includes the rows outside the sample, and the validation rows.
        """

    def trees(self) -> list[GrownTree]:
        """The trees kept so far."""


class Predictor(Protocol):
    """A node table laid out for one backend. Several threads may use it at once."""

    def add(self, backend: "Backend", X: Array, raw: Array, first: int, stop: int) -> None:
        """Add the leaf values of trees `first` to `stop - 1` to `raw`, in the trees' order."""

    def leaves(self, backend: "Backend", X: Array, first: int, stop: int) -> Array:
        """The leaf that each row reaches, counted from the root: int32 (n_rows, stop - first)."""


class Backend(Protocol):
    """A device and its primitives, for one call. They are used inside `with backend.active():`."""

    xp: Any  # the Array API namespace
    device: Any  # for its `device=` arguments
    name: str  # "cpu", "cuda:0", ...: backends of one name can share a Predictor

    def active(self) -> AbstractContextManager[Any]:
        """Make the device current, or gather the threads."""

    def from_host(self, x: np.ndarray) -> Array:
        """A host array's values on this device."""

    def to_host(self, x: Array) -> np.ndarray:
        """An array's values on the host."""

    def map(self, rule: Callable[[Any], Any], x: Array) -> Array:
        """A pointwise rule of `rules.elementary` over a one-dimensional float64 array."""

    def softmax(self, raw: Array) -> Array:
        """Probabilities of the shape of `raw`: exp(raw - max) over its sum in output order."""

    def find_cuts(self, X: Array, weights: Array | None, n_bins: int) -> Cuts:
        """Cut every column as `rules.cuts` says, leaving out NaN. `weights` are positive int64.

        `n_bins` is at most 65,535. -0.0 and 0.0 are one value, and may be reported as either.
        """

    def encode(self, X: Array, edges: np.ndarray) -> Codes:
        """Bin X: MISSING_BIN for NaN, else 1 + the number of its column's edges below the value.

        `edges` is float64 (n_features, LAST_BIN), each row ascending and padded with at least one
        infinity. Values are compared with it exactly, whatever their dtype.
        """

    def boosting_workspace(
        self,
        codes: Codes,
        raw: Array,
        objective: Objective,
        limits: Limits,
        validation: tuple[Codes, Array] | None,
    ) -> BoostingWorkspace:
        """A workspace that updates `raw`, and the validation rows' raw scores, in place."""

    def count_draws(self, urn: Urn, keys: np.ndarray) -> Array:
        """How often each row is drawn under each int64 key: int32 (n_keys, n_rows)."""

    def forest_workspace(self, X: Array, bins: Bins, plan: ForestPlan) -> ForestWorkspace:
        """Bin X as `encode` would, in 16 bits if need be, for growing trees by impurity."""

    def predictor(self, nodes: Nodes) -> Predictor:
        """Lay out fitted trees for prediction."""
