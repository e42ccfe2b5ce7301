"""The `Backend` protocol on one CUDA device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpuensemble.backends.cuda import cuts, encode, pointwise
from gpuensemble.backends.cuda.boosting import CudaBoosting
from gpuensemble.backends.cuda.forest.drawing import count_draws
from gpuensemble.backends.cuda.forest.workspace import CudaForest
from gpuensemble.backends.cuda.jit.launch import launch_over
from gpuensemble.backends.cuda.predict import CudaPredictor
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.forest_protocol import Bins, ForestPlan, Urn
from gpuensemble.backends.portable import binning
from gpuensemble.backends.protocol import Array, Codes, Cuts, Limits, Nodes, Objective
from gpuensemble.backends.rules.ops import to_float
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

    def find_cuts(self, X: Array, weights: Array | None, n_bins: int) -> Cuts:
        if n_bins <= LAST_BIN:
            return cuts.find_cuts(self.gpu, X, weights, n_bins)
        # That kernel has a thread per cut, so finer cuts are left to array operations. They get
        # float64, since CuPy's own conversion flushes a subnormal float32 to zero.
        columns = (self.map(to_float, X[:, feature])[:, None] for feature in range(X.shape[1]))
        found = [binning.find_cuts(self, column, weights, n_bins) for column in columns]
        return Cuts(*map(np.concatenate, zip(*found, strict=True)))

    def encode(self, X: Array, edges: np.ndarray) -> Codes:
        return encode.encode(self.gpu, X, edges)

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
