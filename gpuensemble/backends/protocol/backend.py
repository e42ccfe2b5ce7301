"""The primitives that every backend provides. `portable` is their definition.

`Array` is an array of the backend's own; anything typed `np.ndarray` is on the host. Raw scores are
float64, C-contiguous, of shape (n_outputs, n_rows). The CPU and CUDA backends also take a `Sparse`
matrix, in time and memory that follow its entries, and answer as they would for its dense form.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from gpuensemble.aliases import Array, Device, Float, Namespace
from gpuensemble.backends.protocol.boosting import BoostingWorkspace, Objective, TreeParameters
from gpuensemble.backends.protocol.forest import Bins, BootstrapSampler, ForestPlan, ForestWorkspace
from gpuensemble.backends.protocol.matrices import Cuts, Edges, Matrix
from gpuensemble.backends.protocol.pages import Use
from gpuensemble.backends.protocol.predict import Nodes, Predictor
from gpuensemble.backends.protocol.ranking import PairWeights, QueryLayout
from gpuensemble.backends.protocol.shap import Explainer
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.survival import CoxTerms, IntervalLoss, RiskSets, Terms

# Binned rows, in a layout that only their backend knows.
BinnedMatrix: TypeAlias = Array
# Up to this many rows are not worth a thread, or being binned.
FEW_ROWS = 24
# Array code that works in chunks takes one value for this many `free_bytes`. That allows for a
# dozen temporaries of its size.
FREE_BYTES_PER_VALUE = 128

Work = Literal["boosting", "forest", "predict", "shap"]
Result = TypeVar("Result")
# A result that may still be on the device. Calling it waits, once for all deferred so far.
Deferred = Callable[[], Result]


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


class Backend(Protocol):
    """A device and its primitives, for one call. They are used inside `with backend.active():`."""

    xp: Namespace
    device: Device  # for its `device=` arguments
    name: str  # "cpu", "cuda:0", ...

    def active(self) -> AbstractContextManager[object]:
        """Make the device current, or keep the thread pool alive."""

    def for_work(self, work: Work, X: Matrix, n_trees: int) -> "Backend":
        """The backend for the rest of a call that grows or reads about that many trees on X.

        That is this one, or one with the same arrays that spares a small call the compiler.
        """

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

    def map(self, rule: Callable[[Float], Float], x: Array) -> Array:
        """A pointwise rule of `rules.elementary` over a one-dimensional float64 array."""

    def complements(self, rule: Callable[[Float], Float], raw: Array) -> Array:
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
        self, groups: Array, values: Array, weights: Array | None, n_groups: int, q: float
    ) -> Array:
        """A weighted quantile of each group's finite float64 values; 0 for an empty group.

        `weights` are positive int64 that sum to less than 2**53, and 0 < q < 1. The quantile
        is `a / 2 + b / 2 + 0.0`, where a is the first value whose cumulative weight reaches
        `q * total` and b the first whose weight exceeds it, or the last if none does.
        """

    def curve_areas(self, rule: Callable[..., Float], scores: Array, weights: Array) -> Array:
        """By descending float64 score: a rule of `rules.curves` where a run of equals ends, else 0.

        `weights` are int64, negated for negative rows. Their sizes sum to less than 2**62.
        """

    def neighbour_sums(self, points: Array, references: References, wanted: int) -> Array:
        """The amounts near each of the points (n_axes, n_points), summed: (n_kinds, n_points).

        Squared gaps are added axis by axis. The radius is the least within which the counts reach
        `wanted`, or else takes in all references.
        """

    def sort_queries(self, layout: QueryLayout, scores: Array) -> Array:
        """The layout's rows, each query's by descending `sort_key`. Equals keep their order."""

    def lambdas(
        self,
        ranked: QueryLayout,
        scores: Array,
        weights: PairWeights,
        gradients: Array,
        hessians: Array,
    ) -> Array:
        """Write the derivatives of `rules.ranking`, as (1, n_rows). `ranked` is in score order.

        Return the sum over the positions of `to_int(gain * credit)`, as int64 (1,).
        """

    def accumulate(self, x: Array) -> None:
        """Turn a contiguous float64 vector into its running sums, as `rules.survival` adds them."""

    def cox_terms(self, sets: RiskSets, raw: Array) -> CoxTerms:
        """The partial likelihood of raw scores (1, n_rows), with sums by `accumulate`."""

    def interval_terms(self, loss: IntervalLoss, raw: Array, out: Terms) -> None:
        """Write each row's terms of the loss. All arrays have the shape (1, n_rows)."""

    def dominance_sums(self, ranks: Array, weights: Array, stops: Array, bounds: Array) -> Array:
        """By query, the weight of the items that come before its stop and rank below its bound.

        All are int64. The stops ascend. No stop or bound exceeds the number of items.
        """

    def boosting_workspace(
        self,
        binned: BinnedMatrix,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: list[tuple[BinnedMatrix, Array]],
        shard: Shard | None = None,
    ) -> BoostingWorkspace:
        """A workspace that updates `raw`, and each validation set's raw scores, in place.

        Those of the shards of a fit are made and used side by side, and wait for each other.
        """

    def node_weights(self, workspace: BoostingWorkspace) -> Array:
        """`GrownTree.weights` of the finished tree. Spare entries of 1.0 may follow."""

    def count_draws(self, sampler: BootstrapSampler, keys: np.ndarray) -> Array:
        """How often each row is drawn under each int64 key: int32 (n_keys, n_rows)."""

    def forest_workspace(self, X: Matrix, bins: Bins, plan: ForestPlan) -> ForestWorkspace:
        """Bin X as `encode` would, in 16 bits if need be, for growing trees by impurity."""

    def predictor(self, nodes: Nodes) -> Predictor["Backend"]:
        """Lay out fitted trees for prediction."""

    def explainer(self) -> Explainer:
        """The kernels of SHAP values and of permutation importance."""
