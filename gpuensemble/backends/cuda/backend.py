"""The `Backend` protocol on one CUDA device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import cast

import numpy as np

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.cuda import (
    namespace,
    neighbours,
    pointwise,
    ranking,
    reductions,
    survival,
)
from gpuensemble.backends.cuda.binning import cuts, encode, ragged_cuts, streamed
from gpuensemble.backends.cuda.binning.sparse import encode_sparse
from gpuensemble.backends.cuda.boosting.workspace import CudaBoosting
from gpuensemble.backends.cuda.forest.bootstrap import count_draws
from gpuensemble.backends.cuda.forest.workspace import CudaForest
from gpuensemble.backends.cuda.predict.predictor import CudaPredictor
from gpuensemble.backends.cuda.runtime import transfers
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.shap.explainer import CudaExplainer
from gpuensemble.backends.portable.backend import PortableBackend
from gpuensemble.backends.portable.reductions import clipped_amounts
from gpuensemble.backends.protocol.backend import BinnedMatrix, Clipping, Deferred
from gpuensemble.backends.protocol.boosting import BoostingWorkspace, Objective, TreeParameters
from gpuensemble.backends.protocol.forest import Bins, BootstrapSampler, ForestPlan
from gpuensemble.backends.protocol.matrices import (
    Cuts,
    Edges,
    Matrix,
    PendingMatrix,
    Sparse,
    arrived,
)
from gpuensemble.backends.protocol.pages import Pages, Use
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.ranking import PairWeights, QueryLayout
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.splits import LAST_BIN
from gpuensemble.backends.rules.survival import IntervalLoss, Terms


class CudaBackend(PortableBackend):
    neighbour_sums = neighbours.neighbour_sums

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.xp, self.device, self.name = gpu, namespace, gpu.device, f"cuda:{gpu.index}"
        self._downloads = transfers.Downloads()

    def active(self) -> AbstractContextManager[object]:
        return self.gpu.active()

    def from_host(self, x: np.ndarray) -> Array:
        return self.gpu.upload(x)

    def to_host(self, x: Array) -> np.ndarray:
        return self.gpu.download(x)

    def from_host_for_cuts(self, X: np.ndarray) -> PendingMatrix:
        return transfers.upload_by_columns(X, self.gpu.chunk_bytes())

    def deferred_to_host(self, x: Array) -> Deferred[np.ndarray]:
        return self._downloads.defer(x)

    def deferred_sum(self, x: Array) -> Deferred[float]:
        words, length = self._downloads.defer(reductions.sum_words(self.gpu, x)), x.shape[0]
        return lambda: reductions.read_sum(words(), length)

    def free_bytes(self) -> int:
        return self.gpu.free_bytes()

    def map(self, rule: Callable[[Float], Float], x: Array) -> Array:
        return pointwise.map_rule(self.gpu, rule, x)

    def softmax(self, raw: Array) -> Array:
        return pointwise.softmax(self.gpu, raw)

    def find_cuts(self, X: Matrix, weights: Array | None, n_bins: int) -> Cuts:
        # The kernel of `cuts` has a thread per cut, and columns of equal length.
        if isinstance(X, Sparse) or n_bins > LAST_BIN:
            return ragged_cuts.find_cuts(self.gpu, arrived(X), weights, n_bins)
        return cuts.find_cuts(self.gpu, X, weights, n_bins)

    def encode(self, X: Matrix, edges: Edges) -> BinnedMatrix:
        if isinstance(X, Sparse):
            return encode_sparse(self.gpu, X, edges)
        if isinstance(X, Pages):
            return streamed.StreamedBins(self.gpu, X, edges)
        return encode.encode(self.gpu, X, edges)

    def least_memory(self, shape: tuple[int, int], n_outputs: int, use: Use) -> int:
        return streamed.least_memory(shape, n_outputs, use)

    def group_sums(self, groups: Array, amounts: Array, n_groups: int) -> np.ndarray:
        return self.to_host(reductions.sum_groups(self.gpu, groups, amounts, n_groups))

    def clipped_sums(self, groups: Array, values: Array, clipping: Clipping) -> Array:
        amounts = clipped_amounts(groups, values, clipping)
        return reductions.sum_groups(self.gpu, groups, amounts, len(clipping.centres))

    def sort_queries(self, layout: QueryLayout, scores: Array) -> Array:
        return ranking.sort_queries(self.gpu, layout, scores)

    def lambdas(
        self,
        ranked: QueryLayout,
        scores: Array,
        weights: PairWeights,
        gradients: Array,
        hessians: Array,
    ) -> Array:
        return ranking.lambdas(self.gpu, ranked, scores, weights, gradients, hessians)

    def accumulate(self, x: Array) -> None:
        survival.accumulate(self.gpu, x)

    def interval_terms(self, loss: IntervalLoss, raw: Array, out: Terms) -> None:
        survival.interval_terms(self.gpu, loss, raw, out)

    def boosting_workspace(
        self,
        binned: BinnedMatrix,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: list[tuple[BinnedMatrix, Array]],
        shard: Shard | None = None,
    ) -> CudaBoosting:
        return CudaBoosting(self.gpu, binned, raw, objective, params, validation, shard)

    def node_weights(self, workspace: BoostingWorkspace) -> Array:
        return cast(CudaBoosting, workspace).node_weights()

    def count_draws(self, sampler: BootstrapSampler, keys: np.ndarray) -> Array:
        return count_draws(self.gpu, sampler, keys)

    def forest_workspace(self, X: Array, bins: Bins, plan: ForestPlan) -> CudaForest:
        return CudaForest(self.gpu, X, bins, plan, self._downloads)

    def predictor(self, nodes: Nodes) -> CudaPredictor:
        return CudaPredictor(self.gpu, nodes)

    def explainer(self) -> CudaExplainer:
        return CudaExplainer(self.gpu)
