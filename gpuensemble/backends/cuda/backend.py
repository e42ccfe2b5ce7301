"""The `Backend` protocol on one CUDA device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda import exact_sums, pointwise
from gpuensemble.backends.cuda.binning import cuts, encode, ragged_cuts, streamed
from gpuensemble.backends.cuda.binning.sparse import encode_sparse
from gpuensemble.backends.cuda.boosting.workspace import CudaBoosting
from gpuensemble.backends.cuda.forest.bootstrap import count_draws
from gpuensemble.backends.cuda.forest.workspace import CudaForest
from gpuensemble.backends.cuda.predict.predictor import CudaPredictor
from gpuensemble.backends.cuda.reductions import sum_groups
from gpuensemble.backends.cuda.runtime import namespace, transfers
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.shap.explainer import CudaExplainer
from gpuensemble.backends.portable import reductions
from gpuensemble.backends.portable.neighbours import neighbour_sums
from gpuensemble.backends.protocol.backend import BinnedMatrix, Clipping, Deferred, References
from gpuensemble.backends.protocol.boosting import Objective, TreeParameters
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
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.splits import LAST_BIN
from gpuensemble.backends.synchronous import Synchronous


class CudaBackend(Synchronous):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.xp: Any = namespace
        self.device = gpu.device
        self.name = f"cuda:{gpu.index}"
        self._downloads = transfers.Downloads()

    def active(self) -> AbstractContextManager[Any]:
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
        words, length = self._downloads.defer(exact_sums.sum_words(self.gpu, x)), x.shape[0]
        return lambda: exact_sums.read_sum(words(), length)

    def free_bytes(self) -> int:
        return self.gpu.free_bytes()

    def map(self, rule: Callable[[Any], Any], x: Array) -> Array:
        return pointwise.map_rule(self.gpu, rule, x)

    def complements(self, rule: Callable[[Any], Any], raw: Array) -> Array:
        chances = self.map(rule, raw[0, :])
        return self.xp.stack([1.0 - chances, chances], axis=1)

    def softmax(self, raw: Array) -> Array:
        n_outputs, n_rows = raw.shape
        scores = pointwise.Scores(raw, n_outputs, n_rows)
        normalisers = self.xp.empty((2, n_rows), dtype=raw.dtype, device=self.device)
        out = self.xp.empty_like(raw)
        launch_over(self.gpu, pointwise.find_normalisers, n_rows, scores, normalisers)()
        launch_over(self.gpu, pointwise.write_probabilities, n_rows, scores, normalisers, out)()
        return out

    def find_cuts(self, X: Matrix, weights: Array | None, n_bins: int) -> Cuts:
        # The kernel of `cuts` has a thread per cut, and columns of equal length.
        if isinstance(X, Sparse) or n_bins > LAST_BIN:
            return ragged_cuts.find_cuts(self.gpu, arrived(X), weights, n_bins)
        return cuts.find_cuts(self.gpu, X, weights, n_bins)

    def encode(self, X: Matrix, edges: Edges) -> BinnedMatrix:
        if isinstance(X, Sparse):
            return encode_sparse(self.gpu, X, edges)
        if isinstance(X, Pages):
            return streamed.StreamedCodes(self.gpu, X, edges)
        return encode.encode(self.gpu, X, edges)

    def least_memory(self, shape: tuple[int, int], n_outputs: int, use: Use) -> int:
        return streamed.least_memory(shape, n_outputs, use)

    def group_sums(self, groups: Array, amounts: Array, n_groups: int) -> np.ndarray:
        return self.to_host(sum_groups(self.gpu, groups, amounts, n_groups))

    def clipped_sums(self, groups: Array, values: Array, clipping: Clipping) -> Array:
        amounts = reductions.clipped_amounts(groups, values, clipping)
        return sum_groups(self.gpu, groups, amounts, len(clipping.centres))

    def group_quantiles(
        self, groups: Array, values: Array, weights: Array | None, n_groups: int, level: float
    ) -> Array:
        return reductions.quantile_by_key(to_int(groups), values, weights, n_groups, level)

    def neighbour_sums(self, points: Array, references: References, wanted: int) -> Array:
        return neighbour_sums(self, points, references, wanted)

    def boosting_workspace(
        self,
        codes: BinnedMatrix,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: tuple[BinnedMatrix, Array] | None,
        shard: Shard | None = None,
    ) -> CudaBoosting:
        return CudaBoosting(self.gpu, codes, raw, objective, params, validation, shard)

    def node_weights(self, workspace: Any) -> Array:
        return workspace.node_weights()

    def count_draws(self, sampler: BootstrapSampler, keys: np.ndarray) -> Array:
        return count_draws(self.gpu, sampler, keys)

    def forest_workspace(self, X: Array, bins: Bins, plan: ForestPlan) -> CudaForest:
        return CudaForest(self.gpu, X, bins, plan, self._downloads)

    def predictor(self, nodes: Nodes) -> CudaPredictor:
        return CudaPredictor(self.gpu, nodes)

    def explainer(self) -> CudaExplainer:
        return CudaExplainer(self.gpu)
