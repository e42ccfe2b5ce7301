"""The primitives in the Array API standard alone: their definition, and the tests' oracle."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable import reductions
from gpuensemble.backends.portable.binning import cuts, encode
from gpuensemble.backends.portable.boosting.shard import PortableShard
from gpuensemble.backends.portable.boosting.workspace import PortableBoosting
from gpuensemble.backends.portable.forest.bootstrap import count_draws
from gpuensemble.backends.portable.forest.workspace import PortableForest
from gpuensemble.backends.portable.neighbours import neighbour_sums
from gpuensemble.backends.portable.predict.predictor import PortablePredictor
from gpuensemble.backends.portable.shap.explainer import PortableExplainer
from gpuensemble.backends.protocol.backend import BinnedMatrix, Clipping, References
from gpuensemble.backends.protocol.boosting import Objective, TreeParameters
from gpuensemble.backends.protocol.forest import Bins, BootstrapSampler, ForestPlan
from gpuensemble.backends.protocol.matrices import Cuts, Edges
from gpuensemble.backends.protocol.pages import Use
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.elementary import exp
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.synchronous import Synchronous


class PortableBackend(Synchronous):
    """Runs on any Array API library with float64 and writable arrays."""

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device
        self.name = f"{xp.__name__.removeprefix('array_api_compat.')}:{device}"

    def active(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def from_host(self, x: np.ndarray) -> Array:
        return self.xp.asarray(x, device=self.device, copy=True)

    def to_host(self, x: Array) -> np.ndarray:
        return np.from_dlpack(x, device="cpu", copy=True)

    def map(self, rule: Callable[[Any], Any], x: Array) -> Array:
        return rule(x)

    def complements(self, rule: Callable[[Any], Any], raw: Array) -> Array:
        chances = self.map(rule, raw[0, :])
        return self.xp.stack([1.0 - chances, chances], axis=1)

    def softmax(self, raw: Array) -> Array:
        odds = exp(raw - self.xp.max(raw, axis=0))
        total = odds[0, :]
        for output in range(1, raw.shape[0]):
            total = total + odds[output, :]
        return odds / total

    def find_cuts(self, X: Array, weights: Array | None, n_bins: int) -> Cuts:
        return cuts.find_cuts(self, X, weights, n_bins)

    def encode(self, X: Array, edges: Edges) -> BinnedMatrix:
        return encode.encode(self, X, edges)

    def least_memory(self, shape: tuple[int, int], n_outputs: int, use: Use) -> int:
        return 2 * shape[0] * shape[1]  # the standard has no memory outside the device

    def group_sums(self, groups: Array, amounts: Array, n_groups: int) -> np.ndarray:
        return self.to_host(reductions.sum_by_key(to_int(groups), amounts[:, None], n_groups)[:, 0])

    def clipped_sums(self, groups: Array, values: Array, clipping: Clipping) -> Array:
        amounts = reductions.clipped_amounts(groups, values, clipping)
        return reductions.sum_by_key(to_int(groups), amounts[:, None], clipping.centres.shape[0])[
            :, 0
        ]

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
    ) -> PortableBoosting:
        if shard is not None:
            return PortableShard(shard, self, codes, raw, objective, params, validation)
        return PortableBoosting(self, codes, raw, objective, params, validation)

    def count_draws(self, sampler: BootstrapSampler, keys: np.ndarray) -> Array:
        return count_draws(self, sampler, keys)

    def forest_workspace(self, X: Array, bins: Bins, plan: ForestPlan) -> PortableForest:
        return PortableForest(self, X, bins, plan)

    def predictor(self, nodes: Nodes) -> PortablePredictor:
        return PortablePredictor(self, nodes)

    def explainer(self) -> PortableExplainer:
        return PortableExplainer(self)
