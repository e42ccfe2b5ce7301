"""The `Backend` protocol on one CUDA device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpuensemble.backends.cuda import cuts, encode, pointwise
from gpuensemble.backends.cuda.boosting import CudaBoosting
from gpuensemble.backends.cuda.forest.drawing import count_draws
from gpuensemble.backends.cuda.forest.workspace import CudaForest
from gpuensemble.backends.cuda.groups import sum_groups
from gpuensemble.backends.cuda.jit.launch import launch_over
from gpuensemble.backends.cuda.predict import CudaPredictor
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.cuda.sparse.codes import encode_sparse
from gpuensemble.backends.cuda.sparse.cuts import find_sparse_cuts
from gpuensemble.backends.forest_protocol import Bins, ForestPlan, Urn
from gpuensemble.backends.matrices import Cuts, Edges, Matrix, Sparse
from gpuensemble.backends.portable import binning, sums
from gpuensemble.backends.protocol import Array, Codes, Limits, Nodes, Objective
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.splits import LAST_BIN


class CudaBackend:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.xp = gpu.xp
        self.device = gpu.device
        self.name = f"cuda:{gpu.index}"

    def active(self) -> AbstractContextManager[Any]:
        return self.gpu.active()

    def from_host(self, x: np.ndarray) -> Array:
        return self.gpu.upload(x)

    def to_host(self, x: Array) -> np.ndarray:
        return self.gpu.download(x)

    def map(self, rule: Callable[[Any], Any], x: Array) -> Array:
        values = self.gpu.contiguous(x)
        out = self.xp.empty(x.shape, dtype=self.xp.float64, device=self.device)
        launch_over(self.gpu, pointwise.apply_rule, x.size, rule, values, out, x.size)()
        return out

    def softmax(self, raw: Array) -> Array:
        n_outputs, n_rows = raw.shape
        scores = pointwise.Scores(raw, n_outputs, n_rows)
        normalisers = self.xp.empty((2, n_rows), dtype=raw.dtype, device=self.device)
        out = self.xp.empty_like(raw)
        launch_over(self.gpu, pointwise.find_normalisers, n_rows, scores, normalisers)()
        launch_over(self.gpu, pointwise.write_probabilities, n_rows, scores, normalisers, out)()
        return out

    def find_cuts(self, X: Matrix, weights: Array | None, n_bins: int) -> Cuts:
        # Array operations get float64 from `map`, since CuPy's own conversion flushes a subnormal
        # float32 to zero.
        if isinstance(X, Sparse):
            widened = X._replace(data=self.map(to_float, X.data))
            return find_sparse_cuts(self.gpu, widened, weights, n_bins)
        if n_bins <= LAST_BIN:
            return cuts.find_cuts(self.gpu, X, weights, n_bins)
        # That kernel has a thread per cut, so finer cuts are left to the portable code.
        columns = (self.map(to_float, X[:, feature])[:, None] for feature in range(X.shape[1]))
        found = [binning.find_cuts(self, column, weights, n_bins) for column in columns]
        below, above, _ = zip(*found, strict=True)
        start = np.cumulative_sum([len(values) for values in below], include_initial=True)
        return Cuts(np.concatenate(below), np.concatenate(above), start)

    def encode(self, X: Matrix, edges: Edges) -> Codes:
        if isinstance(X, Sparse):
            return encode_sparse(self.gpu, X, edges)
        return encode.encode(self.gpu, X, edges)

    def group_sums(self, groups: Array, amounts: Array, n_groups: int) -> np.ndarray:
        return sum_groups(self.gpu, groups, amounts, n_groups)

    def group_quantiles(
        self, groups: Array, values: Array, weights: Array | None, n_groups: int, level: float
    ) -> np.ndarray:
        return self.to_host(sums.quantile_by_key(to_int(groups), values, weights, n_groups, level))

    def boosting_workspace(
        self,
        codes: Codes,
        raw: Array,
        objective: Objective,
        limits: Limits,
        validation: tuple[Codes, Array] | None,
    ) -> CudaBoosting:
        return CudaBoosting(self.gpu, codes, raw, objective, limits, validation)

    def count_draws(self, urn: Urn, keys: np.ndarray) -> Array:
        return count_draws(self.gpu, urn, keys)

    def forest_workspace(self, X: Array, bins: Bins, plan: ForestPlan) -> CudaForest:
        return CudaForest(self.gpu, X, bins, plan)

    def predictor(self, nodes: Nodes) -> CudaPredictor:
        return CudaPredictor(self.gpu, nodes)
