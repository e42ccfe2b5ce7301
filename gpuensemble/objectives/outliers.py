"""What keeps a robust loss robust: to outliers in a small leaf, and among held-out rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.reductions import group_quantiles, group_sums
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.ops import exponent_of
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import residual_of

# A target is far out beyond this many median distances from the centre (5.4 standard deviations of
# a normal distribution), unless more than the given fraction of the rows lie there.
FENCE_FACTOR = 8.0
MOST_FAR_FRACTION = 0.15
LOWEST_EXPONENT = -1023
N_EXPONENTS = 2047


class Outliers(NamedTuple):
    """The targets of one output that lie far out. Distances are after any offset."""

    centre: float
    fence: float  # the distance beyond which they lie
    n_rows: int
    # By exponent e less the lowest, the rows at a distance of 2**e or more. None if no row is far.
    n_beyond: np.ndarray | None

    @classmethod
    def of(cls, backend: Backend, data: Dataset, output: int, q: float = 0.5) -> "Outliers":
        """About the quantile q. Rows count once each, whatever their weight."""
        xp, shard, residual = backend.xp, data.shard, residual_of(data, output)
        ones = xp.ones_like(residual, dtype=xp.int64)

        def quantile(values: Array, is_left_out: Array, q: float) -> float:
            groups = -xp.astype(is_left_out, xp.int32)
            return float(group_quantiles(backend, shard, groups, values, None, 1, q)[0])

        centre = quantile(residual, ones == 0, q)
        distance = abs(residual - centre)
        # Rows at the centre are left out, as they may be most.
        median, high = (
            quantile(distance, distance == 0.0, q) for q in (0.5, 1 - MOST_FAR_FRACTION)
        )
        fence = max(FENCE_FACTOR * median, high)
        n_near, n_far = group_sums(backend, shard, xp.astype(distance > fence, xp.int32), ones, 2)
        if n_far == 0:
            return cls(centre, fence, int(n_near), None)
        exponents = xp.astype(exponent_of(distance) - LOWEST_EXPONENT, xp.int32)
        counts = group_sums(backend, shard, exponents, ones, N_EXPONENTS)
        return cls(centre, fence, int(n_near + n_far), np.cumsum(counts[::-1])[::-1])

    def without_isolated(
        self,
        backend: Backend,
        data: Dataset,
        output: int,
        leaves: Array,
        steps: Array,
        errors: Array,
    ) -> Array | None:
        """`leaves`, less the far rows of those whose long step they could have caused by chance.

        A tree can isolate any few rows, so a leaf must hold too many far ones for that. Returns
        None if all leaves with a long step do. `errors` are the targets less the raw scores.
        """
        if self.n_beyond is None:
            return None
        steps = backend.to_host(steps)
        if not (is_long := np.abs(steps) > self.fence).any():
            return None
        xp, put = backend.xp, backend.from_host
        distance = abs(residual_of(data, output) - self.centre)
        reach = np.frexp(np.where(is_long, steps, self.fence))[1] - 2  # a quarter to half the step
        own_leaf = xp.maximum(leaves, 0)
        is_far = distance >= xp.take(put(np.ldexp(1.0, reach)), own_leaf)
        n_rows, n_far = (
            group_sums(backend, data.shard, leaves, xp.astype(counted, xp.int64), len(steps))
            for counted in (leaves >= 0, is_far)
        )
        rate = self.n_beyond[np.maximum(reach - LOWEST_EXPONENT, 0)] / self.n_rows
        is_chance = _surprise(n_far, n_rows, rate) < 3 * log(np.float64(self.n_rows))
        if not (is_doubted := is_long & is_chance & (n_far > 0)).any():
            return None
        # A target towards which the model has come a good way is vouched for by other rows.
        is_unreached = (distance > self.fence) & (abs(errors) > 0.75 * distance)
        is_isolated = xp.take(put(is_doubted), own_leaf) & is_unreached
        return xp.where(is_isolated, -xp.ones_like(leaves), leaves)


class ClippedTargets(NamedTuple):
    """Validation rows with far targets, which would dwarf the differences in a linear loss.

    Beyond both the fence and the prediction, a target's excess costs every model the same.
    """

    data: Dataset
    centres: Array  # by target, and by row if there is an offset
    fences: Array

    @classmethod
    def of(cls, backend: Backend, data: Dataset) -> "ClippedTargets | None":
        """None if no target lies far out."""
        outliers = [Outliers.of(backend, data, k) for k in range(data.target.shape[0])]
        if all(own.n_beyond is None for own in outliers):
            return None
        centres = backend.from_host(np.array([[own.centre] for own in outliers]))
        if data.offset is not None:
            centres = centres + data.offset[: len(outliers), :]
        fences = np.array([[own.fence] for own in outliers])
        return cls(data, centres, backend.from_host(fences))

    def measure(
        self, backend: Backend, raw: Array, metric: Callable[[Array, Dataset], Deferred[float]]
    ) -> Deferred[float]:
        """The metric, less a constant: what the excess over the fences costs at the centres."""
        xp, data, centres = backend.xp, self.data, self.centres
        low, high, least, most = centres - self.fences, centres + self.fences, raw, raw
        if raw.shape[0] > data.target.shape[0]:  # quantiles of one target
            least, most = xp.min(raw, axis=0, keepdims=True), xp.max(raw, axis=0, keepdims=True)

        def clipped(low: Array, high: Array) -> Dataset:
            return data._replace(target=xp.minimum(xp.maximum(data.target, low), high))

        reached, start = (
            clipped(xp.minimum(low, least), xp.maximum(high, most)),
            raw * 0.0 + centres,
        )
        own, with_excess = metric(raw, reached), metric(start, reached)
        without = metric(start, clipped(low, high))
        return lambda: own() - (with_excess() - without())


def _surprise(n_hits: np.ndarray, n_draws: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Chernoff's bound on minus the logarithm of the probability of at least so many hits."""

    def term(count: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return count * log(np.maximum(count, 1) / np.maximum(expected, 2.0**-60))

    expected = n_draws * rate
    both = term(n_hits, expected) + term(n_draws - n_hits, n_draws - expected)
    return np.where(n_hits > expected, both, 0.0)
