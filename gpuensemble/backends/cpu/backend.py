"""The primitives as Numba kernels, for NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuensemble.backends.cpu import pointwise, reductions
from gpuensemble.backends.cpu.binning import columns, cuts, sparse
from gpuensemble.backends.cpu.binning import encode as encoding
from gpuensemble.backends.cpu.boosting import memory as boosting_room
from gpuensemble.backends.cpu.boosting.shard import ShardBoosting
from gpuensemble.backends.cpu.boosting.sparse import SparseBoosting
from gpuensemble.backends.cpu.boosting.workspace import DenseBoosting
from gpuensemble.backends.cpu.forest import bootstrap
from gpuensemble.backends.cpu.forest import memory as forest_memory
from gpuensemble.backends.cpu.forest.paged import PagedForest
from gpuensemble.backends.cpu.forest.workspace import CpuForest
from gpuensemble.backends.cpu.neighbours import neighbour_sums
from gpuensemble.backends.cpu.predict.predictor import CpuPredictor
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.cpu.shap.explainer import CpuExplainer
from gpuensemble.backends.protocol.backend import BinnedMatrix, Clipping, References
from gpuensemble.backends.protocol.boosting import Objective, TreeParameters
from gpuensemble.backends.protocol.forest import Bins, BootstrapSampler, ForestPlan
from gpuensemble.backends.protocol.matrices import Cuts, Edges, Matrix, Sparse
from gpuensemble.backends.protocol.pages import Use
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.synchronous import Synchronous


class CpuBackend(Synchronous):
    xp: Any = np
    device: Any = "cpu"
    name = "cpu"

    def __init__(self, n_jobs: int | None) -> None:
        self.thread_pool = ThreadPool(n_jobs)

    def active(self) -> ThreadPool:
        return self.thread_pool

    def from_host(self, x: np.ndarray) -> np.ndarray:
        return x

    def to_host(self, x: np.ndarray) -> np.ndarray:
        return x

    def map(self, rule: Callable[[Any], Any], x: np.ndarray) -> np.ndarray:
        return pointwise.map_rule(self.thread_pool, rule, x)

    def complements(self, rule: Callable[[Any], Any], raw: np.ndarray) -> np.ndarray:
        return pointwise.complements(self.thread_pool, rule, raw)

    def softmax(self, raw: np.ndarray) -> np.ndarray:
        return pointwise.softmax(self.thread_pool, raw)

    def find_cuts(self, X: Matrix, weights: np.ndarray | None, n_bins: int) -> Cuts:
        if isinstance(X, Sparse):
            return sparse.find_cuts(X, weights, n_bins)
        return cuts.find_cuts(X, weights, n_bins, self.thread_pool)

    def encode(self, X: Matrix, edges: Edges) -> BinnedMatrix:
        return (
            sparse.encode(X, edges)
            if isinstance(X, Sparse)
            else encoding.encode(self.thread_pool, X, edges)
        )

    def least_memory(self, shape: tuple[int, int], n_outputs: int, use: Use) -> int:
        if use == "boosting":
            return boosting_room.least_memory(shape, n_outputs, self.thread_pool.size)
        if use == "forest":
            return forest_memory.least_memory(shape, n_outputs, self.thread_pool.size, itemsize=1)
        if use == "any forest":
            return forest_memory.least_for_any_bins(shape, n_outputs, self.thread_pool.size)
        return columns.fixed_bytes(shape[1])

    def group_sums(self, groups: np.ndarray, amounts: np.ndarray, n_groups: int) -> np.ndarray:
        return reductions.group_sums(groups, amounts, n_groups)

    def clipped_sums(
        self, groups: np.ndarray, values: np.ndarray, clipping: Clipping
    ) -> np.ndarray:
        return reductions.clipped_sums(self.thread_pool, groups, values, clipping)

    def group_quantiles(
        self,
        groups: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray | None,
        n_groups: int,
        level: float,
    ) -> np.ndarray:
        return reductions.group_quantiles(
            self.thread_pool, groups, values, weights, n_groups, level
        )

    def neighbour_sums(self, points: np.ndarray, references: References, wanted: int) -> np.ndarray:
        return neighbour_sums(self.thread_pool, points, references, wanted)

    def boosting_workspace(
        self,
        codes: BinnedMatrix,
        raw: np.ndarray,
        objective: Objective,
        params: TreeParameters,
        validation: tuple[BinnedMatrix, np.ndarray] | None,
        shard: Shard | None = None,
    ) -> DenseBoosting | SparseBoosting:
        if shard is not None:
            return ShardBoosting(shard, self.thread_pool, codes, raw, objective, params, validation)
        kind = SparseBoosting if isinstance(codes, sparse.SparseCodes) else DenseBoosting
        return kind(self.thread_pool, codes, raw, objective, params, validation)

    def count_draws(self, sampler: BootstrapSampler, keys: np.ndarray) -> np.ndarray:
        return bootstrap.count_draws(self.thread_pool, sampler.with_known_end(), keys)

    def forest_workspace(self, X: Matrix, bins: Bins, plan: ForestPlan) -> CpuForest:
        memory = forest_memory.plan_memory(X, bins, plan, self.thread_pool)
        kind = PagedForest if memory.n_loaded else CpuForest
        return kind(self.thread_pool, X, bins, plan, memory)

    def predictor(self, nodes: Nodes) -> CpuPredictor:
        return CpuPredictor(nodes)

    def explainer(self) -> CpuExplainer:
        return CpuExplainer(self.thread_pool)
