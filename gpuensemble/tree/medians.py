"""Trees under the absolute error: leaves of weighted medians, and the gains of their splits."""

import math

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import (
    ForestWorkspace,
    GrownNodes,
    NodeMedians,
    RowStatistics,
)
from gpuensemble.backends.rules.fixed_point import MAX_SUM_BITS
from gpuensemble.backends.rules.impurity import VARIANCE
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.structure import by_node
from gpuensemble.model.trees import Leaves
from gpuensemble.tree.statistics import GrownLeaves, RowWeights, targets_at

# The unit of the gains is no smaller, so that its inverse is finite.
LEAST_UNIT_EXPONENT = -1000


class MedianStatistics:
    """A channel for each target. Its amounts are each node's own, as `rules.medians` says."""

    criterion = VARIANCE
    extra = None

    def __init__(
        self, backend: Backend, target: Array, weights: RowWeights, n_samples: int
    ) -> None:
        xp, n_outputs = backend.xp, target.shape[1]
        self.backend, self.n_samples, self.weight_unit = backend, n_samples, weights.unit
        self.outputs, self.n_channels = Outputs(n_outputs), n_outputs
        # With this unit, no loss overflows a float32.
        exponent = math.frexp(float(xp.max(target) - xp.min(target)))[1] - MAX_SUM_BITS
        self.impurity_unit = 2.0 ** max(exponent, LEAST_UNIT_EXPONENT)
        amounts = xp.zeros(target.shape, dtype=xp.int64, device=backend.device)
        channels = xp.astype(amounts + xp.arange(n_outputs, device=backend.device), xp.int32)
        self.rows = RowStatistics(weights.integers, channels, amounts, target)

    def _total(self, means: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Weight times the mean over the outputs, in the unit of the gains."""
        with np.errstate(under="ignore"):
            return sum(means.T / self.impurity_unit) / self.n_channels * weight

    def gains(self, nodes: GrownNodes, medians: NodeMedians) -> np.ndarray:
        """By node, how much its split lowers the absolute error."""
        saved, gain = self._total(medians.saved, nodes.weight), np.zeros_like(nodes.gain)
        splits = np.flatnonzero(nodes.feature != LEAF)
        left = (by_node(nodes.start, nodes.start[:-1]) + nodes.left)[splits]
        gain[splits] = np.maximum(saved[left] + saved[left + 1], 0.0)
        return gain

    def leaves(self, workspace: ForestWorkspace, grown: GrownLeaves) -> tuple[np.ndarray, Leaves]:
        value, losses = grown.medians.median[grown.nodes], grown.medians.loss[grown.nodes]
        is_mixed = losses.any(axis=1)
        loss = self._total(losses[is_mixed], grown.weight[is_mixed]).astype(np.float32)
        samples = np.empty((len(loss), self.n_samples))
        if samples.size > 0:
            drawn = workspace.summarise(grown.nodes[is_mixed], None, self.n_samples).samples
            samples = targets_at(self.backend, self.rows.target, drawn)[..., 0]
        return np.arange(len(value), dtype=np.int32), Leaves(value, is_mixed, loss, samples)
