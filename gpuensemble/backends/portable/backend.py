"""The primitives in the Array API standard alone: their definition, and the tests' oracle."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from gpuensemble.aliases import Array, Device, Namespace
from gpuensemble.backends.portable import neighbours, pointwise, ranking, reductions, survival
from gpuensemble.backends.portable.binning import cuts, encode
from gpuensemble.backends.portable.boosting.shard import PortableShard
from gpuensemble.backends.portable.boosting.workspace import PortableBoosting
from gpuensemble.backends.portable.forest import bootstrap
from gpuensemble.backends.portable.forest.workspace import PortableForest
from gpuensemble.backends.portable.predict.predictor import PortablePredictor
from gpuensemble.backends.portable.shap.explainer import PortableExplainer
from gpuensemble.backends.protocol.backend import Backend, BinnedMatrix, Deferred, Work
from gpuensemble.backends.protocol.boosting import BoostingWorkspace, Objective, TreeParameters
from gpuensemble.backends.protocol.forest import Bins, ForestPlan, ForestWorkspace
from gpuensemble.backends.protocol.matrices import Matrix, slice_rows
from gpuensemble.backends.protocol.pages import Use
from gpuensemble.backends.protocol.predict import Nodes, Predictor
from gpuensemble.backends.protocol.shap import Explainer
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.reductions import exact_sum


class PortableBackend:
    """Runs on any Array API library with float64 and writable arrays.

    The other backends derive from it, so a new primitive works on them before they have a kernel.
    """

    map = pointwise.map_rule
    complements = pointwise.complements
    softmax = pointwise.softmax
    group_sums = reductions.group_sums
    clipped_sums = reductions.clipped_sums
    group_quantiles = reductions.group_quantiles
    curve_areas = reductions.curve_areas
    neighbour_sums = neighbours.neighbour_sums
    accumulate = survival.accumulate
    cox_terms = survival.cox_terms
    interval_terms = survival.interval_terms
    dominance_sums = survival.dominance_sums
    sort_queries = ranking.sort_queries
    lambdas = ranking.lambdas
    count_draws = bootstrap.count_draws
    find_cuts = cuts.find_cuts
    encode = encode.encode

    def __init__(self, xp: Namespace, device: Device) -> None:
        self.xp, self.device = xp, device
        self.name = f"{xp.__name__.removeprefix('array_api_compat.')}:{device}"

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def for_work(self, work: Work, X: Matrix, n_trees: int) -> Backend:
        return self

    def from_host(self, x: np.ndarray) -> Array:
        return self.xp.asarray(x, device=self.device, copy=True)

    def to_host(self, x: Array) -> np.ndarray:
        return np.from_dlpack(x, device="cpu", copy=True)

    def free_bytes(self) -> int:
        return sys.maxsize

    def from_host_for_cuts(self, X: np.ndarray) -> Matrix:
        return self.from_host(X)

    def deferred_to_host(self, x: Array) -> Deferred[np.ndarray]:
        on_host = self.to_host(x)
        return lambda: on_host

    def deferred_sum(self, x: Array) -> Deferred[float]:
        total = exact_sum(x)
        return lambda: total

    def node_weights(self, workspace: BoostingWorkspace) -> Array:
        return self.from_host(workspace.current_tree().weights)

    def map_rows(
        self, work: Callable[[Backend, Matrix], Array], X: Matrix, out: Array, most_rows: int
    ) -> None:
        for begin in range(0, X.shape[0], most_rows):
            rows = slice(begin, min(begin + most_rows, X.shape[0]))
            out[rows, ...] = work(self, slice_rows(X, rows))

    def least_memory(self, shape: tuple[int, int], n_outputs: int, use: Use) -> int:
        return 2 * shape[0] * shape[1]  # the standard has no memory outside the device

    def boosting_workspace(
        self,
        binned: BinnedMatrix,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: list[tuple[BinnedMatrix, Array]],
        shard: Shard | None = None,
    ) -> BoostingWorkspace:
        if shard is not None:
            return PortableShard(shard, self, binned, raw, objective, params, validation)
        return PortableBoosting(self, binned, raw, objective, params, validation)

    def forest_workspace(self, X: Array, bins: Bins, plan: ForestPlan) -> ForestWorkspace:
        return PortableForest(self, X, bins, plan)

    def predictor(self, nodes: Nodes) -> Predictor:
        return PortablePredictor(self, nodes)

    def explainer(self) -> Explainer:
        return PortableExplainer(self)
