"""The primitives as Numba kernels, for NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuensemble.backends.cpu import columns, cuts, drawing, encoding, grouping, pointwise, sparse
from gpuensemble.backends.cpu.boosting import room as boosting_room
from gpuensemble.backends.cpu.boosting.dense import DenseBoosting
from gpuensemble.backends.cpu.boosting.shard import ShardBoosting
from gpuensemble.backends.cpu.boosting.sparse import SparseBoosting
from gpuensemble.backends.cpu.forest import CpuForest
from gpuensemble.backends.cpu.forest import room as forest_room
from gpuensemble.backends.cpu.forest.paged import PagedForest
from gpuensemble.backends.cpu.neighbours import neighbour_sums
from gpuensemble.backends.cpu.predict import CpuPredictor
from gpuensemble.backends.cpu.shap import CpuExplainer
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.forest_protocol import Bins, ForestPlan, Urn
from gpuensemble.backends.matrices import Cuts, Edges, Matrix, Sparse
from gpuensemble.backends.pages import Use
from gpuensemble.backends.protocol import Clipping, Codes, Limits, Nodes, Objective, References
from gpuensemble.backends.shards import Shard
from gpuensemble.backends.synchronous import Synchronous


class CpuBackend(Synchronous):
    xp: Any = np
    device: Any = "cpu"
    name = "cpu"

    def __init__(self, n_jobs: int | None) -> None:
        self.team = Team(n_jobs)

    def active(self) -> Team:
        return self.team

    def from_host(self, x: np.ndarray) -> np.ndarray:
        return x

    def to_host(self, x: np.ndarray) -> np.ndarray:
        return x

    def map(self, rule: Callable[[Any], Any], x: np.ndarray) -> np.ndarray:
        return pointwise.map_rule(self.team, rule, x)

    def complements(self, rule: Callable[[Any], Any], raw: np.ndarray) -> np.ndarray:
        return pointwise.complements(self.team, rule, raw)

    def softmax(self, raw: np.ndarray) -> np.ndarray:
        return pointwise.softmax(self.team, raw)

    def find_cuts(self, X: Matrix, weights: np.ndarray | None, n_bins: int) -> Cuts:
        if isinstance(X, Sparse):
            return sparse.find_cuts(X, weights, n_bins)
        return cuts.find_cuts(X, weights, n_bins, self.team)

    def encode(self, X: Matrix, edges: Edges) -> Codes:
        return (
            sparse.encode(X, edges)
            if isinstance(X, Sparse)
            else encoding.encode(self.team, X, edges)
        )

    def least_memory(self, shape: tuple[int, int], n_outputs: int, use: Use) -> int:
        if use == "boosting":
            return boosting_room.least_memory(shape, n_outputs, self.team.size)
        if use == "forest":
            return forest_room.least_memory(shape, n_outputs, self.team.size, code_bytes=1)
        if use == "any forest":
            return forest_room.least_for_any_bins(shape, n_outputs, self.team.size)
        return columns.fixed_bytes(shape[1])

    def group_sums(self, groups: np.ndarray, amounts: np.ndarray, n_groups: int) -> np.ndarray:
        return grouping.group_sums(groups, amounts, n_groups)

    def clipped_sums(
        self, groups: np.ndarray, values: np.ndarray, clipping: Clipping
    ) -> np.ndarray:
        return grouping.clipped_sums(self.team, groups, values, clipping)

    def group_quantiles(
        self,
        groups: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray | None,
        n_groups: int,
        level: float,
    ) -> np.ndarray:
        return grouping.group_quantiles(self.team, groups, values, weights, n_groups, level)

    def neighbour_sums(self, points: np.ndarray, references: References, wanted: int) -> np.ndarray:
        return neighbour_sums(self.team, points, references, wanted)

    def boosting_workspace(
        self,
        codes: Codes,
        raw: np.ndarray,
        objective: Objective,
        limits: Limits,
        validation: tuple[Codes, np.ndarray] | None,
        shard: Shard | None = None,
    ) -> DenseBoosting | SparseBoosting:
        if shard is not None:
            return ShardBoosting(self.team, codes, raw, objective, limits, validation, shard)
        kind = SparseBoosting if isinstance(codes, sparse.SparseCodes) else DenseBoosting
        return kind(self.team, codes, raw, objective, limits, validation)

    def count_draws(self, urn: Urn, keys: np.ndarray) -> np.ndarray:
        return drawing.count_draws(self.team, urn.with_known_end(), keys)

    def forest_workspace(self, X: Matrix, bins: Bins, plan: ForestPlan) -> CpuForest:
        room = forest_room.make_room(X, bins, plan, self.team)
        return (PagedForest if room.n_loaded else CpuForest)(self.team, X, bins, plan, room)

    def predictor(self, nodes: Nodes) -> CpuPredictor:
        return CpuPredictor(nodes)

    def explainer(self) -> CpuExplainer:
        return CpuExplainer(self.team)
