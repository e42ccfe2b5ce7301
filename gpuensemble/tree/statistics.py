"""Targets as the integers that the grower adds up, and their sums as the values of leaves."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import ForestWorkspace, NodeMedians, RowStatistics
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules import impurity
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.fixed_point import MAX_SUM_BITS
from gpuensemble.backends.rules.ops import exponent_of, power_of_two, to_float, to_int
from gpuensemble.data.weights import Weights
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.trees import Leaves

CLASS_CRITERIA = {
    "gini": impurity.VARIANCE,
    "entropy": impurity.ENTROPY,
    "log_loss": impurity.ENTROPY,
}
VALUE_CRITERIA = {
    "squared_error": impurity.VARIANCE,
    "friedman_mse": impurity.VARIANCE,
    "poisson": impurity.POISSON,
}
LN_2 = 0.6931471805599453
SMALLEST_LOGGED = 1e-299
SHARED_UNIT_BITS = 8
LEAST_EXPONENT = -1000
# Rows get units of their own if more than one in so many gaps between successive targets would be
# less than so many of a common unit.
GAPS_PER_BLURRED, LEAST_GAP = 64, 16
# Then the leaves sum the rows in bands of sizes that are within this many bits of each other.
BAND_BITS = 12


class RowWeights(NamedTuple):
    """Weights as the grower takes them."""

    integers: Array  # positive int64
    unit: float  # the weight that 1 stands for
    is_whole: bool  # whether they count repeated rows

    @classmethod
    def of(cls, backend: Backend, weights: Weights, n_rows: int) -> "RowWeights":
        xp, integers = backend.xp, weights.as_integers()
        if integers is None:
            integers = xp.ones(n_rows, dtype=xp.int64, device=backend.device)
        if weights.values is None:
            return cls(integers, 1.0, is_whole=True)
        unit = exact_sum(weights.values) / int(xp.sum(integers)) * weights.scale
        return cls(integers, unit, is_whole=False)


class GrownLeaves(NamedTuple):
    """The leaves of a finished batch."""

    nodes: np.ndarray  # their indices in the workspace
    weight: np.ndarray
    constant: np.ndarray
    medians: NodeMedians  # of all the workspace's nodes, if it has them


class TargetStatistics(Protocol):
    """What the rows of a fit add up, and what the sums mean."""

    rows: RowStatistics
    n_channels: int
    criterion: impurity.Criterion
    outputs: Outputs
    weight_unit: float  # as in `Trees.units`
    impurity_unit: float
    extra: Array | None  # the amounts that `leaves` asks `summarise` for

    def leaves(self, workspace: ForestWorkspace, grown: GrownLeaves) -> tuple[np.ndarray, Leaves]:
        """Each leaf's row of the values, and those."""


class ClassStatistics:
    """A channel for each class and output; under Gini, two classes need only the second's."""

    extra = None

    def __init__(
        self, backend: Backend, target: Array, outputs: Outputs, criterion: str, weights: RowWeights
    ) -> None:
        xp, labels = backend.xp, to_int(target)
        self.outputs, self.weight_unit = outputs, weights.unit
        self.criterion = CLASS_CRITERIA[criterion]
        is_gini = self.criterion is impurity.VARIANCE
        if is_gini and outputs.is_binary:
            self.n_channels, unit = outputs.n_outputs, 2.0
            channels = xp.zeros_like(labels) + xp.arange(self.n_channels, device=backend.device)
            amounts = labels * weights.integers[:, None]
        else:
            self.n_channels, unit = sum(outputs.n_classes), 1.0 if is_gini else 1.0 / LN_2
            channels = labels + backend.from_host(np.cumsum((0, *outputs.n_classes[:-1])))
            amounts = xp.ones_like(labels) * weights.integers[:, None]
        self.impurity_unit = unit / outputs.n_outputs
        self.rows = RowStatistics(weights.integers, xp.astype(channels, xp.int32), amounts, target)

    def leaves(self, workspace: ForestWorkspace, grown: GrownLeaves) -> tuple[np.ndarray, Leaves]:
        shared = self.outputs.pure_values()
        own = np.flatnonzero(np.isnan(grown.constant) | (len(shared) == 0))
        value = np.empty((len(shared) + len(own), self.outputs.width))
        value[: len(shared)] = shared
        if len(own):
            sums = workspace.summarise(grown.nodes[own], None, 0).sums
            sums = sums if self.n_channels == self.outputs.width else sums[:, 1::2]
            np.divide(sums, grown.weight[own, None], out=value[len(shared) :])
        grown.constant[own] = np.arange(len(shared), len(value))
        return grown.constant.astype(np.int32), Leaves.of(value)

    def binary_losses(self, fraction: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Of leaves with that fraction of the second class: the gain of parting the classes."""
        (term, finish), second = self.criterion, np.rint(fraction * weight)
        first = weight - second
        sides = np.maximum(first, 1.0), np.maximum(second, 1.0)
        terms = term(0.0 * first, second, *sides)
        if self.n_channels == 2:
            terms += term(first, 0.0 * first, *sides)
        return np.where(first * second > 0.0, finish(terms, *sides), 0.0)


class ValueStatistics:
    """A channel for each numeric target, in fixed point.

    Targets are brought into [-1, 1] by a power of two, and then get all the bits that a tree's
    total weight leaves. Where that is too few, as beside a wild target, each row gets a power of
    its own. `n_draws` bounds the rows of a tree that repeats some.
    """

    def __init__(
        self,
        backend: Backend,
        target: Array,
        criterion: str,
        weights: RowWeights,
        n_draws: int | None = None,
        n_samples: int = 0,
    ) -> None:
        xp, n_outputs = backend.xp, target.shape[1]
        self.backend, self.weights, self.weight_unit = backend, weights, weights.unit
        self.outputs, self.n_channels = Outputs(n_outputs), n_outputs
        self.criterion, self.n_samples = VALUE_CRITERIA[criterion], n_samples
        low, high = (backend.to_host(extreme(target, axis=0)) for extreme in (xp.min, xp.max))
        if self.criterion is impurity.POISSON:
            if low.min() < 0.0 or high.max() == 0.0:
                raise ValueError("criterion='poisson' needs y to be non-negative and not all 0.")
            self.offset, self.power = np.zeros(n_outputs), 1
        else:
            # Within a factor of two of each other, floats subtract exactly.
            is_far = ((low > 0) & (high <= 2 * low)) | ((high < 0) & (low >= 2 * high))
            self.offset, self.power = np.where(is_far, low, 0.0), 2
        largest = np.maximum(high - self.offset, self.offset - low)
        exponents = np.maximum(np.frexp(largest)[1], LEAST_EXPONENT).tolist()
        self.exponent = max(math.frexp(largest.max())[1], LEAST_EXPONENT)
        total = n_draws * int(xp.max(weights.integers)) if n_draws else xp.sum(weights.integers)
        self.bits = MAX_SUM_BITS - int(total).bit_length()
        with np.errstate(over="ignore", under="ignore"):
            unit = np.ldexp(1.0 / n_outputs, self.power * (self.exponent - self.bits))
        self.impurity_unit = float(unit)

        channels = xp.zeros_like(target, dtype=xp.int32) + xp.arange(
            n_outputs, dtype=xp.int32, device=backend.device
        )
        self.target, self.extra = target, None
        self.is_spread = self._merges_targets(int(total) if weights.is_whole else target.shape[0])
        if self.is_spread:
            centred = target - backend.from_host(self.offset)
            own = xp.maximum(exponent_of(xp.max(xp.abs(centred), axis=1)) + 1, LEAST_EXPONENT)
            amounts = self._fixed(centred * power_of_two(-own)[:, None])
            units = own - self.exponent, self.power
            self.rows = RowStatistics(weights.integers, channels, amounts, target, *units)
        else:
            self.rows = RowStatistics(
                weights.integers, channels, self._fixed(self._scaled()), target
            )
            self.extra = self._fixed(self._losses()[:, None])[:, 0]
        # Gains need one unit for all outputs. A much smaller one gets its own for its leaves.
        self.summed_apart = [
            k
            for k, own in enumerate(exponents)
            if self.is_spread or own < self.exponent - SHARED_UNIT_BITS
        ]

    def _merges_targets(self, total: int) -> bool:
        """Whether one unit for all rows of that total weight would blur many targets together."""
        xp, bits = self.backend.xp, MAX_SUM_BITS - total.bit_length()
        ordered = xp.sort(self.target, axis=0, stable=False)
        gaps = ordered[1:, :] - ordered[:-1, :]
        is_blurred = (gaps > 0.0) & (gaps < math.ldexp(LEAST_GAP, self.exponent - bits))
        n_blurred, n_gaps = (xp.count_nonzero(x, axis=0) for x in (is_blurred, gaps > 0.0))
        return bool(xp.any(n_blurred * GAPS_PER_BLURRED > n_gaps))

    def _scaled(self) -> Array:
        return (self.target - self.backend.from_host(self.offset)) * 2.0**-self.exponent

    def _losses(self) -> Array:
        columns = self.backend.xp.unstack(self._scaled(), axis=1)
        losses = [self._convex(column, self.backend) for column in columns]
        return sum(losses[1:], losses[0]) / len(losses)

    def _sum_apart(self, workspace: ForestWorkspace, nodes: np.ndarray, x: Array) -> np.ndarray:
        """The weighted sums of a vector in those nodes. Each band of its sizes has its own unit."""
        xp, sums = self.backend.xp, np.zeros(len(nodes))
        while (largest := float(xp.max(xp.abs(x)))) > 0.0:
            exponent = max(math.frexp(largest)[1], LEAST_EXPONENT)
            is_last = not self.is_spread or exponent == LEAST_EXPONENT
            least = 0.0 if is_last else 2.0 ** (exponent - BAND_BITS)
            band = xp.where(xp.abs(x) >= least, x, 0.0)
            amounts = self._fixed(band[:, None] * 2.0**-exponent)[:, 0]
            sums += np.ldexp(workspace.summarise(nodes, amounts, 0).extra, exponent - self.bits)
            x = x - band
        return sums

    def _fixed(self, x: Array) -> Array:
        xp, weights = self.backend.xp, self.weights.integers[:, None]
        if self.weights.is_whole:
            return to_int(xp.round(x * 2.0**self.bits)) * weights
        return to_int(xp.round(x * 2.0**self.bits * to_float(weights)))

    def _convex(self, x: Array, backend: Backend | None = None) -> Array:
        """An impurity is the mean of this function less the function of the mean."""
        if self.criterion is not impurity.POISSON:
            return x * x
        if backend is None:
            return x * log(np.maximum(x, SMALLEST_LOGGED))
        return x * backend.map(log, backend.xp.maximum(x, SMALLEST_LOGGED))

    def leaves(self, workspace: ForestWorkspace, grown: GrownLeaves) -> tuple[np.ndarray, Leaves]:
        n_outputs, is_mixed = self.outputs.n_outputs, np.isnan(grown.constant)
        rows = np.arange(len(is_mixed), dtype=np.int32)
        # `constant` has the first output only. The others are read from a row of the leaf.
        summed = np.flatnonzero(is_mixed | (n_outputs > 1))
        value = np.repeat(grown.constant[:, None], n_outputs, axis=1)
        if len(summed) == 0:
            return rows, Leaves.of(value, self.n_samples)
        n_samples = max(self.n_samples, int(n_outputs > 1))
        nodes, weight, mixed = grown.nodes[summed], grown.weight[summed], is_mixed[summed]
        summary = workspace.summarise(nodes, self.extra, n_samples)
        mean = np.ldexp(summary.sums / weight[:, None], -self.bits)
        samples = targets_at(self.backend, self.target, summary.samples)
        value[summed] = np.ldexp(mean, self.exponent) + self.offset
        for k in self.summed_apart:
            centred = self.target[:, k] - float(self.offset[k])
            centre = self._sum_apart(workspace, nodes, centred) / weight
            value[summed, k], mean[:, k] = centre + self.offset[k], np.ldexp(centre, -self.exponent)
        if n_outputs > 1:
            value[~mixed] = samples[~mixed, 0]
        loss = np.ldexp(summary.extra, -self.bits)
        if self.is_spread:
            loss = self._sum_apart(workspace, nodes, self._losses())
        loss -= weight * self._convex(mean).mean(axis=1)
        loss = np.ldexp(np.maximum(loss[mixed], 0.0) * n_outputs, self.power * self.bits)
        kept = samples[mixed, : self.n_samples, 0]
        return rows, Leaves(value, is_mixed, loss.astype(np.float32), kept)


def targets_at(backend: Backend, target: Array, rows: np.ndarray) -> np.ndarray:
    """On the host, with the outputs on a further axis."""
    targets = backend.xp.take(target, backend.from_host(rows.ravel()), axis=0)
    return backend.to_host(targets).reshape(*rows.shape, target.shape[1])
