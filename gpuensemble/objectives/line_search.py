"""Friedman's line search for the values of leaves, where Newton steps are not valid."""

import math

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Clipping
from gpuensemble.backends.protocol.boosting import (
    BoostingWorkspace,
    GrownTree,
    Objective,
    TreeParameters,
)
from gpuensemble.backends.reductions import group_quantiles
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.fixed_point import PARTS_OF_LIMIT
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import NewtonSteps, of_output
from gpuensemble.objectives.outliers import Outliers


class QuantileLineSearch(NewtonSteps):
    """Each leaf takes the quantile of its rows' residuals."""

    def __init__(self, backend: Backend, data: Dataset, objective: Objective) -> None:
        super().__init__(backend, data, objective)
        self.weights = data.weights.as_integers()
        self.parameters = backend.to_host(objective.parameters).tolist()
        outputs = range(len(self.parameters))
        self.outliers = [
            Outliers.of(backend, data, output, self._leaf_quantile(output)) for output in outputs
        ]

    def _leaf_quantile(self, output: int) -> float:
        return self.parameters[output]

    def _residual(self, output: int) -> Array:
        return of_output(self.data.target, output) - self.raw[output, :]

    def line_search(
        self, workspace: BoostingWorkspace, output: int, params: TreeParameters
    ) -> Array:
        backend, is_monotone = self.backend, params.is_monotone
        if not is_monotone and self.data.shard is None:  # the tree need not come to the host
            return self._best_steps(backend.node_weights(workspace), workspace.leaves(), output)
        tree = workspace.current_tree()
        steps = self._best_steps(backend.from_host(tree.weights), workspace.leaves(), output)
        if is_monotone:
            directions = params.feature_metadata[:, record.DIRECTION]
            return backend.from_host(made_monotone(tree, backend.to_host(steps), directions))
        return steps

    def _best_steps(self, node_weights: Array, leaves: Array, output: int) -> Array:
        return self._robust_quantiles(
            leaves, self._residual(output), node_weights.shape[0], output
        )[0]

    def _robust_quantiles(
        self, leaves: Array, residual: Array, n_nodes: int, output: int
    ) -> tuple[Array, Array]:
        """Of each leaf, and `leaves` without the outliers that were left out for them."""
        steps = self._quantiles(leaves, residual, n_nodes, self._leaf_quantile(output))
        fewer = self.outliers[output].without_isolated(
            self.backend, self.data, output, leaves, steps, residual
        )
        if fewer is None:
            return steps, leaves
        return self._quantiles(fewer, residual, n_nodes, self._leaf_quantile(output)), fewer

    def _quantiles(self, groups: Array, values: Array, n_groups: int, q: float) -> Array:
        shard = self.data.shard
        return group_quantiles(self.backend, shard, groups, values, self.weights, n_groups, q)


class HuberLineSearch(QuantileLineSearch):
    """Each leaf takes one step of Huber's iteration from the median of its residuals."""

    def __init__(self, backend: Backend, data: Dataset, objective: Objective, q: float) -> None:
        super().__init__(backend, data, objective)
        self.delta_quantile = q

    def _leaf_quantile(self, output: int) -> float:
        return 0.5

    def prepare(self, this_round: int) -> None:
        """Set delta in rounds 0, 1, 2, 3, 4, 6, 8, 12, 16, ..., as it settles ever more."""
        if this_round % (1 << max(this_round.bit_length() - 2, 0)):
            return
        xp = self.backend.xp
        for output in range(len(self.parameters)):
            size = xp.abs(self._residual(output))
            # Exact rows are left out: were they most, delta would be 0 and nothing be learned.
            groups = -xp.astype(size == 0.0, xp.int32)
            deltas = self._quantiles(groups, size, 1, self.delta_quantile)
            self.parameters[output] = float(deltas[0])
        self.objective.parameters[...] = self.backend.from_host(np.array(self.parameters))

    def _best_steps(self, node_weights: Array, leaves: Array, output: int) -> Array:
        backend, weights, shard = self.backend, self.data.weights, self.data.shard
        residual, delta = self._residual(output), self.parameters[output]
        medians, leaves = self._robust_quantiles(leaves, residual, node_weights.shape[0], output)
        if delta == 0.0:
            return medians
        clipping = Clipping(medians, delta, weights.values, weights.repeats)
        sums = backend.clipped_sums(leaves, residual, clipping)
        if shard is not None:
            sums = backend.from_host(shard.sum(backend.to_host(sums)))
        return medians + delta * (to_float(sums) / PARTS_OF_LIMIT / node_weights)


def made_monotone(tree: GrownTree, steps: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The leaves' steps, moved as far as the directions of the columns demand.

    A split takes the weighted mean of its children. Where its column has a direction, that mean
    bounds one side from above and the other from below, down to the leaves.
    """
    columns, lefts, weights = tree.nodes[
        :, [record.FEATURE, record.LEFT, record.HESSIAN]
    ].T.tolist()
    splits = [(node, lefts[node]) for node, column in enumerate(columns) if column != LEAF]
    values = steps.tolist()
    for node, left in reversed(splits):
        fraction = weights[left] / weights[node]
        values[node] = fraction * values[left] + (1.0 - fraction) * values[left + 1]
    lower, upper = [-math.inf] * len(values), [math.inf] * len(values)
    for node, left in splits:
        lower[left] = lower[left + 1] = lower[node]
        upper[left] = upper[left + 1] = upper[node]
        if direction := directions[columns[node]]:
            lesser, greater = (left, left + 1) if direction > 0 else (left + 1, left)
            upper[lesser] = lower[greater] = min(max(values[node], lower[node]), upper[node])
    return np.clip(values, lower, upper)
