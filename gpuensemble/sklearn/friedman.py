"""Friedman's gradient boosting as he gave it: least-squares trees, and a step for each leaf."""

import copy
import math

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.data.dataset import Dataset
from gpuensemble.forest.trees import DecisionTreeRegressor
from gpuensemble.model.trees import Leaves, Trees
from gpuensemble.objectives.base import BaseLoss
from gpuensemble.tree.sampling import ColumnSample
from gpuensemble.tree.statistics import RowWeights

# scikit-learn doubles these losses, beside the log loss of two classes.
DOUBLED = "squared_error", "absolute_error"
# A quantile just below the wanted one is the lower of two values that tie for it.
JUST_BELOW = 1.0 - 2.0**-40


class Stages:
    """Adds trees to the raw scores of its rows, which it bins once."""

    def __init__(
        self,
        backend: Backend,
        loss: BaseLoss,
        data: Dataset,
        raw: Array,
        tree: DecisionTreeRegressor,
        seed: int,
    ) -> None:
        self.backend, self.loss, self.data, self.raw = backend, copy.copy(loss), data, raw
        self.tree, self.weights = tree, RowWeights.of(backend, data.weights, data.n_rows)
        self.host_weights = backend.to_host(to_float(self.weights.integers))
        targets = data._replace(target=to_float(data.target), classes=[])
        statistics = tree._statistics(backend, targets, self.weights)
        columns = ColumnSample.whole(seed, data.features.shape[1])
        self.grower = tree._grower(backend, targets, statistics, columns, 1)

    def losses(self, raw: Array, data: Dataset) -> np.ndarray:
        """Each row's, on scikit-learn's scale."""
        loss = self.loss
        factor = (
            2 if loss.name in DOUBLED or (loss.name, loss.task) == ("log_loss", "binary") else 1
        )
        return factor * self.backend.to_host(loss.value(self.backend, raw, data)).sum(axis=0)

    def add(self, number: int, counts: Array, rate: float) -> tuple[Trees, np.ndarray]:
        """Grow a round's trees on the rows that `counts` marks. Also return `node_statistics_`."""
        backend, xp, loss, grown = self.backend, self.backend.xp, self.loss, []
        gradients, hessians = self._derivatives()
        for output in range(loss.n_outputs):
            residuals = self.data._replace(target=-gradients[output : output + 1, :], classes=[])
            self.grower.statistics = self.tree._statistics(backend, residuals, self.weights)
            first = number * loss.n_outputs + output
            table = self.grower.grow(range(first, first + 1), counts)
            leaves = backend.predictor(table.nodes).leaves(backend, self.data.X, 0, 1)[:, 0]
            steps = table.nodes.value[table.nodes.value_row, 0]
            if loss.name != "squared_error":
                groups = xp.where(counts[0, :] > 0, leaves, -1)
                own = None if hessians is None else hessians[output, :]
                steps = self._line_search(groups, steps, own)
            self.raw[output, :] += xp.take(backend.from_host(steps * rate), leaves)
            grown.append(_as_boosted(table, steps * rate, output))
        trees, statistics = zip(*grown, strict=True)
        return Trees.concatenate(trees), np.concatenate(statistics)

    def _derivatives(self) -> tuple[Array, Array | None]:
        backend, xp, loss, data = self.backend, self.backend.xp, self.loss, self.data
        if loss.name == "huber":
            sizes = xp.abs(data.target - self.raw)[0, :]
            everything = xp.zeros_like(sizes, dtype=xp.int32)
            loss.parameters = self._quantiles(everything, sizes, 1, loss.quantile)  # type: ignore[attr-defined]
        elif loss.is_robust:  # an exact prediction counts as too low
            gradients = to_float(self.raw > data.target) - float(loss.parameters[0])
            return gradients * (2.0 if loss.name in DOUBLED else 1.0), None
        hessians = loss.hessian(backend, self.raw, data) if data.classes else None
        return loss.gradient(backend, self.raw, data), hessians

    def _line_search(self, groups: Array, means: np.ndarray, hessians: Array | None) -> np.ndarray:
        """Each leaf's step. `means` are those of the negated gradients."""
        backend, loss, n_nodes = self.backend, self.loss, len(means)
        if hessians is not None:  # ours of the softmax are doubled
            factor = 2 * (loss.n_outputs - 1) / loss.n_outputs if loss.is_softmax else 1.0
            curvature = self._means(groups, hessians, n_nodes)
            return np.divide(factor * means, curvature, np.zeros(n_nodes), where=curvature > 1e-150)
        residuals = (self.data.target - self.raw)[0, :]
        if loss.name != "huber":
            return self._quantiles(groups, residuals, n_nodes, float(loss.parameters[0]))
        medians, delta = self._quantiles(groups, residuals, n_nodes, 0.5), float(loss.parameters[0])
        centres = backend.xp.take(backend.from_host(medians), backend.xp.maximum(groups, 0))
        clipped = backend.xp.clip(residuals - centres, -delta, delta)
        return medians + self._means(groups, clipped, n_nodes)

    def _quantiles(self, groups: Array, values: Array, n_groups: int, q: float) -> np.ndarray:
        weights = self.data.weights.integers
        found = self.backend.group_quantiles(groups, values, weights, n_groups, q * JUST_BELOW)
        return np.array(self.backend.to_host(found))

    def _means(self, groups: Array, values: Array, n_groups: int) -> np.ndarray:
        """On the host, where the order of the sums is fixed."""
        bins, weights = self.backend.to_host(groups) + 1, self.host_weights
        amounts = weights * self.backend.to_host(values), weights
        sums, totals = (np.bincount(bins, x, n_groups + 1)[1:] for x in amounts)
        return sums / np.maximum(totals, 1.0)


def _as_boosted(table: Trees, values: np.ndarray, output: int) -> tuple[Trees, np.ndarray]:
    """The tree with those values, and each node's rows and, at a leaf, its loss."""
    is_leaf, (weight_unit, impurity_unit) = table.nodes.is_leaf, table.units[0]
    outputs, losses = np.array([output], np.int32), np.zeros(len(is_leaf))
    nodes = table.nodes._replace(output=outputs, value=values[is_leaf, None])
    losses[np.flatnonzero(is_leaf)[table.leaves.is_mixed]] = table.leaves.loss
    cover, gain = table.cover.astype(np.float64), table.gain.astype(np.float64) * impurity_unit
    trees = Trees(nodes, cover, gain, units=np.array([[weight_unit, 1.0]]))
    return trees, np.column_stack([table.n_rows, losses * impurity_unit])


def as_grown(tree: Trees, statistics: np.ndarray, rate: float) -> Trees:
    """The inverse of `_as_boosted`, with the steps before the learning rate as the values."""
    nodes = tree.nodes._replace(
        output=np.zeros(1, np.int32), value=tree.nodes.value / (rate or 1.0)
    )
    losses = statistics[nodes.is_leaf, 1]
    unit = math.ldexp(1.0, math.frexp(max(tree.gain.max(), losses.max()))[1])  # to fit float32
    mixed = np.ones(len(losses), np.bool_), (losses / unit).astype(np.float32)
    leaves = Leaves(nodes.value, *mixed, np.empty((len(losses), 0)))
    cover, gain = tree.cover.astype(np.int64), (tree.gain / unit).astype(np.float32)
    return Trees(
        nodes, cover, gain, statistics[:, 0].astype(np.int32), leaves, tree.units * (1, unit)
    )
