"""The `Backend` protocol as Numba kernels, for NumPy arrays."""

import numpy as np

from gpuensemble.aliases import Namespace
from gpuensemble.backends.cpu import (
    metrics,
    neighbours,
    pointwise,
    ranking,
    reductions,
    startup,
    survival,
)
from gpuensemble.backends.cpu.binning import columns, cuts, encode, sparse
from gpuensemble.backends.cpu.boosting import memory as boosting_memory
from gpuensemble.backends.cpu.boosting.sparse import SparseBoosting
from gpuensemble.backends.cpu.boosting.workspace import DenseBoosting
from gpuensemble.backends.cpu.forest import bootstrap
from gpuensemble.backends.cpu.forest import memory as forest_memory
from gpuensemble.backends.cpu.forest.workspace import CpuForest
from gpuensemble.backends.cpu.predict.predictor import CpuPredictor
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.cpu.shap.explainer import CpuExplainer
from gpuensemble.backends.portable.backend import PortableBackend
from gpuensemble.backends.protocol.backend import Backend, BinnedMatrix, Work
from gpuensemble.backends.protocol.boosting import Objective, TreeParameters
from gpuensemble.backends.protocol.forest import Bins, BootstrapSampler, ForestPlan
from gpuensemble.backends.protocol.matrices import Cuts, Edges, Matrix, Sparse
from gpuensemble.backends.protocol.pages import Use
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shards import Shard


class NumpyBackend(PortableBackend):
    """The portable backend on host arrays, for the calls that `startup.py` spares the compiler."""

    xp: Namespace = np
    device, name = "cpu", "cpu"

    def __init__(self) -> None:
        pass

    def from_host(self, x: np.ndarray) -> np.ndarray:
        return x

    to_host = from_host

    def from_host_for_cuts(self, X: np.ndarray) -> np.ndarray:
        return X


class CpuBackend(NumpyBackend):
    map = pointwise.map_rule
    complements = pointwise.complements
    softmax = pointwise.softmax
    group_sums = reductions.group_sums
    clipped_sums = reductions.clipped_sums
    group_quantiles = reductions.group_quantiles
    curve_areas = metrics.curve_areas
    deferred_sum = metrics.deferred_sum
    neighbour_sums = neighbours.neighbour_sums
    accumulate = survival.accumulate
    cox_terms = survival.cox_terms
    interval_terms = survival.interval_terms
    dominance_sums = survival.dominance_sums
    sort_queries = ranking.sort_queries
    lambdas = ranking.lambdas

    def __init__(self, n_jobs: int | None) -> None:
        self.thread_pool = ThreadPool(n_jobs)

    def active(self) -> ThreadPool:
        return self.thread_pool

    def for_work(self, work: Work, X: Matrix, n_trees: int) -> Backend:
        is_new = startup.spent.get(work, 0) < startup.ALLOWANCE
        return NumpyBackend() if is_new and startup.runs_uncompiled(work, X, n_trees) else self

    def find_cuts(self, X: Matrix, weights: np.ndarray | None, n_bins: int) -> Cuts:
        if isinstance(X, Sparse):
            return sparse.find_cuts(X, weights, n_bins)
        return cuts.find_cuts(X, weights, n_bins, self.thread_pool)

    def encode(self, X: Matrix, edges: Edges) -> BinnedMatrix:
        if isinstance(X, Sparse):
            return sparse.encode(X, edges)
        return encode.encode(self.thread_pool, X, edges)

    def least_memory(self, shape: tuple[int, int], n_outputs: int, use: Use) -> int:
        if use == "boosting":
            return boosting_memory.least_memory(shape, n_outputs, self.thread_pool.size)
        if use == "forest":
            return forest_memory.least_memory(shape, n_outputs, self.thread_pool.size, itemsize=1)
        if use == "any forest":
            return forest_memory.least_for_any_bins(shape, n_outputs, self.thread_pool.size)
        return columns.fixed_bytes(shape[1])

    def boosting_workspace(
        self,
        binned: BinnedMatrix,
        raw: np.ndarray,
        objective: Objective,
        params: TreeParameters,
        validation: list[tuple[BinnedMatrix, np.ndarray]],
        shard: Shard | None = None,
    ) -> DenseBoosting | SparseBoosting:
        if shard is not None:
            from gpuensemble.backends.cpu.boosting.shard import ShardBoosting

            return ShardBoosting(
                shard, self.thread_pool, binned, raw, objective, params, validation
            )
        kind = SparseBoosting if isinstance(binned, sparse.SparseBins) else DenseBoosting
        return kind(self.thread_pool, binned, raw, objective, params, validation)

    def count_draws(self, sampler: BootstrapSampler, keys: np.ndarray) -> np.ndarray:
        return bootstrap.count_draws(self.thread_pool, sampler.with_known_end(), keys)

    def forest_workspace(self, X: Matrix, bins: Bins, plan: ForestPlan) -> CpuForest:
        memory = forest_memory.plan_memory(X, bins, plan, self.thread_pool)
        if not memory.n_loaded:
            return CpuForest(self.thread_pool, X, bins, plan, memory)
        from gpuensemble.backends.cpu.forest.paged import PagedForest

        return PagedForest(self.thread_pool, X, bins, plan, memory)

    def predictor(self, nodes: Nodes) -> CpuPredictor:
        return CpuPredictor(nodes)

    def explainer(self) -> CpuExplainer:
        return CpuExplainer(self.thread_pool)
