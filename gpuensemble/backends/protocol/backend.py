"""The primitives that every backend provides. `portable` is their definition.

`Array` is an array of the backend's own; anything typed `np.ndarray` is on the host. Raw scores are
float64, C-contiguous, of shape (n_outputs, n_rows). The CPU and CUDA backends also take a `Sparse`
matrix, in time and memory that follow its entries, and answer as they would for its dense form.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.forest import Bins, BootstrapSampler, ForestPlan, ForestWorkspace
from gpuensemble.backends.protocol.matrices import Cuts, Edges, Matrix
from gpuensemble.backends.protocol.pages import Use
from gpuensemble.backends.protocol.shap import Explainer
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.protocol.workspace import Workspace
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.losses import Loss
from gpuensemble.backends.rules.splits import BITSET_WORDS

# Binned rows, in a layout that only their backend knows.
BinnedMatrix = Any
# Up to this many rows are not worth a thread, or being binned.
FEW_ROWS = 24
# Array code that works in chunks takes one value for this many `free_bytes`. That leaves room for a
# dozen temporaries of its size.
FREE_BYTES_PER_VALUE = 128

Result = TypeVar("Result")
# A result that may still be on the device. Calling it waits, once for all deferred so far.
Deferred = Callable[[], Result]


class Objective(NamedTuple):
    """What the gradients are taken of. All arrays are C-contiguous.

    A row's statistics are `to_statistic(gradient, weight * gradient_factor)` and
    `to_statistic(hessian, weight * hessian_factor)`, and its loss is `fixed_loss(value, weight)`
    with `loss_factor` as the value's factor. With `repeats`, the weight is 1, and the row counts
    that many times among the magnitudes and in every sum of what was rounded.

    The contents of `scores`, `target` and `parameters` may change between rounds.
    """

    loss: Loss
    scores: Array  # what the loss is applied to: the raw scores themselves, except under GIVEN
    target: Array  # (1 or n_outputs, n_rows): float64, or float32 for class indices
    parameters: Array  # (n_outputs,), float64
    weights: Array | None  # (n_rows,), float64
    repeats: Array | None  # (n_rows,), int64, summing to at most 2**31; never with `weights`
    gradient_factor: float
    hessian_factor: float
    loss_factor: float
    extra_bits: int  # for `choose_unit`


class TreeParameters(NamedTuple):
    """What holds for every tree of a fit."""

    penalties: np.ndarray  # float64, for `write_penalties`
    feature_metadata: np.ndarray  # int64 (n_columns, GROUPS + n_words), as `rules.record` says
    max_depth: int  # at least 1, at most n_rows; for shards, less than `max_leaves` if that is set
    max_leaves: int  # at least 2 for best-first growth; 0 otherwise
    # For `with_enough_rows`, which applies only if `count_bits` is not 0. Those bits are spare in
    # the Hessians' `choose_unit`, and `write_penalties` gets their `counting_unit`.
    min_rows: int
    count_bits: int
    row_threshold: int  # for `is_sampled`; DRAW_RANGE takes all rows
    n_tree_columns: int  # the length of every `Sample.columns`
    n_tree_features: int  # the length of every `Sample.features`
    # A node's `cutoff` for `may_try` has this rank among `draw(node key, f)` of those features.
    n_node_features: int


class Sample(NamedTuple):
    """The random choices of one tree."""

    row_key: int
    root_key: int
    features: np.ndarray  # int64, ascending
    columns: np.ndarray  # int64, ascending: those of the features, the last repeated to fill up


class GrownTree(NamedTuple):
    """A tree as `rules.record` has it, its nodes level by level and left to right."""

    nodes: np.ndarray  # (n_nodes, NODE_FIELDS), int64
    gains: np.ndarray  # (n_nodes,): GAIN
    values: np.ndarray  # (n_nodes,): what each node adds to the raw score if it is a leaf
    terms: np.ndarray  # (TERM_FIELDS,), float64

    @property
    def weights(self) -> np.ndarray:
        """Each node's sum of Hessians, of at least one unit."""
        return np.maximum(self.nodes[:, record.HESSIAN], 1) * self.terms[record.HESSIAN_UNIT]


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


class Clipping(NamedTuple):
    """The arguments of `clipped_amount` beside the values, and whole factors on its result."""

    centres: Array  # float64, by group
    limit: float
    weights: Array | None  # float64, by row
    repeats: Array | None  # int64, by row


class References(NamedTuple):
    """Points among which neighbours are sought. Each array has a column for each."""

    places: np.ndarray  # finite float64 (n_axes, n)
    counts: np.ndarray  # positive int64 (n,): how many neighbours it stands for
    amounts: np.ndarray  # int64 (n_kinds, n)


class BoostingWorkspace(Workspace, Protocol):
    """Grows one tree at a time on the gradients of an objective at given raw scores.

    Candidates are scored by `split_score` or `monotone_gain`, in the columns that a node `may_try`,
    which count in the order of their numbers.

    A categorical column is tried only if its `category_evidence` has a positive sum. Its bins of
    values are ranked from 1 by `category_key`, equals in their own order, and empty ones join the
    missing bin. It is then searched and recorded like any other, followed by `write_bitset`.

    `split` calls `write_gain` on each frontier node, then `choose_best_first` if leaves are
    limited, then `write_split` and `constrain_children` on those that have a gain.
    """

    def take_gradients(self) -> None:
        """Compute the statistics of every output, and log the loss, as the scores now stand."""

    def init_root(self, output: int, sample: Sample) -> None:
        """Start a tree, at most once per output and round, with its root as the frontier.

        The units come from the magnitudes of all rows; the root holds the sampled ones.
        """

    def finish_tree(self) -> None:
        """If leaves are limited, `undo_unchosen`. Each node's value is its step times STEP."""

    def current_tree(self) -> GrownTree:
        """The finished tree."""

    def leaves(self) -> Array:
        """Each row's leaf in the finished tree, or -1 outside the sample: int32 (n_rows,).

        The array may be reused for the next tree.
        """

    def keep_tree(self, values: Array | None) -> None:
        """Store the finished tree, with other values if given, and add it to its raw scores.

        That includes the rows outside the sample, and the validation rows. `values` may have the
        spare entries of `Backend.node_weights`.
        """

    def trees(self) -> list[GrownTree]:
        """The trees kept so far."""

    def losses(self) -> list[int]:
        """For each `take_gradients` so far, the sum of `fixed_loss` over all rows and outputs."""


class Predictor(Protocol):
    """A node table laid out for one backend. Several threads may use it at once."""

    def add(self, backend: "Backend", X: Matrix, raw: Array, first: int, stop: int) -> None:
        """Add the leaf values of trees `first` to `stop - 1` to `raw`, in the trees' order."""

    def leaves(self, backend: "Backend", X: Matrix, first: int, stop: int) -> Array:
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

    def from_host_for_cuts(self, X: np.ndarray) -> Matrix:
        """As `from_host`, or a `PendingMatrix`, which only `find_cuts` and `arrived` take."""

    def deferred_to_host(self, x: Array) -> Deferred[np.ndarray]:
        """`to_host` of an array that will not change."""

    def deferred_sum(self, x: Array) -> Deferred[float]:
        """`reductions.exact_sum`."""

    def free_bytes(self) -> int:
        """The device memory that temporaries must fit in. The host's counts as unlimited."""

    def map_rows(
        self, work: Callable[["Backend", Matrix], Array], X: Matrix, out: Array, most_rows: int
    ) -> None:
        """Set `out[rows] = work(backend, X[rows])` by chunks. `work` may get another backend."""

    def map(self, rule: Callable[[Any], Any], x: Array) -> Array:
        """A pointwise rule of `rules.elementary` over a one-dimensional float64 array."""

    def complements(self, rule: Callable[[Any], Any], raw: Array) -> Array:
        """For raw scores of one output, the columns 1 - p and p, where p is `map` of the rule."""

    def softmax(self, raw: Array) -> Array:
        """Probabilities of the shape of `raw`: exp(raw - max) over its sum in output order."""

    def find_cuts(self, X: Matrix, weights: Array | None, n_bins: int) -> Cuts:
        """Cut every column as `rules.cuts` says, leaving out NaN. `weights` are positive int64.

        `n_bins` is at most 65,535. -0.0 and 0.0 are one value, and may be reported as either.
        """

    def encode(self, X: Matrix, edges: Edges) -> BinnedMatrix:
        """Bin X: MISSING_BIN for NaN, else 1 + the number of its column's edges below the value.

        A column has fewer than LAST_BIN edges. Values are compared exactly, whatever their dtype.
        X may be `Pages`, here and for `forest_workspace`, and is then read once. The limit of
        training rows covers their workspace too, but for the nodes of trees.
        """

    def least_memory(self, shape: tuple[int, int], n_outputs: int, use: Use) -> int:
        """The least limit that `Pages` of this shape may have, if a byte holds a feature's bins."""

    def group_sums(self, groups: Array, amounts: Array, n_groups: int) -> np.ndarray:
        """The sum of the int64 amounts in each group. `groups` is int32, and -1 is no group."""

    def clipped_sums(self, groups: Array, values: Array, clipping: Clipping) -> Array:
        """`group_sums` of the `clipped_amount` of each float64 value, left on the device."""

    def group_quantiles(
        self, groups: Array, values: Array, weights: Array | None, n_groups: int, level: float
    ) -> Array:
        """A weighted quantile of each group's finite float64 values; 0 for an empty group.

        `weights` are positive int64 that sum to less than 2**53, and 0 < level < 1. The quantile
        is `a / 2 + b / 2 + 0.0`, where a is the first value whose cumulative weight reaches
        `level * total` and b the first whose weight exceeds it, or the last if none does.
        """

    def neighbour_sums(self, points: Array, references: References, wanted: int) -> Array:
        """The amounts near each of the points (n_axes, n_points), summed: (n_kinds, n_points).

        Squared gaps are added axis by axis. The radius is the least within which the counts reach
        `wanted`, or else takes in all references.
        """

    def boosting_workspace(
        self,
        codes: BinnedMatrix,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: tuple[BinnedMatrix, Array] | None,
        shard: Shard | None = None,
    ) -> BoostingWorkspace:
        """A workspace that updates `raw`, and the validation rows' raw scores, in place.

        Those of the shards of a fit are made and used side by side, and wait for each other.
        """

    def node_weights(self, workspace: BoostingWorkspace) -> Array:
        """`GrownTree.weights` of the finished tree. Spare entries of 1.0 may follow."""

    def count_draws(self, sampler: BootstrapSampler, keys: np.ndarray) -> Array:
        """How often each row is drawn under each int64 key: int32 (n_keys, n_rows)."""

    def forest_workspace(self, X: Matrix, bins: Bins, plan: ForestPlan) -> ForestWorkspace:
        """Bin X as `encode` would, in 16 bits if need be, for growing trees by impurity."""

    def predictor(self, nodes: Nodes) -> Predictor:
        """Lay out fitted trees for prediction."""

    def explainer(self) -> Explainer:
        """The kernels of SHAP values and of permutation importance."""
