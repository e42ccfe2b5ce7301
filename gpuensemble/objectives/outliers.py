"""What keeps a robust loss robust: to wild targets in a small leaf, and among held-out rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.reductions import group_quantiles, group_sums
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.ops import exponent_of
from gpuensemble.boosting.rows import Rows, of_output

# A target is far out beyond this many median distances from the centre (5.4 standard deviations of
# a normal distribution), unless more than the given share of the rows lie there.
FENCE_FACTOR = 8.0
MOST_FAR_SHARE = 0.15
LOWEST_EXPONENT = -1023
N_EXPONENTS = 2047


class Tail(NamedTuple):
    """The targets of one output that lie far out. Distances are after any offset."""

    centre: float
    fence: float  # the distance beyond which they lie
    n_rows: int
    # By exponent e less the lowest, the rows at a distance of 2**e or more. None if no row is far.
    n_beyond: np.ndarray | None

    @classmethod
    def of(cls, backend: Backend, rows: Rows, output: int, level: float = 0.5) -> "Tail":
        """About the quantile of that level. Rows count once each, whatever their weight."""
        xp, shard, residual = backend.xp, rows.shard, residuals(rows, output)
        ones = xp.ones_like(residual, dtype=xp.int64)

        def quantile(values: Array, is_left_out: Array, level: float) -> float:
            groups = -xp.astype(is_left_out, xp.int32)
            return float(group_quantiles(backend, shard, groups, values, None, 1, level)[0])

        centre = quantile(residual, ones == 0, level)
        distance = abs(residual - centre)
        # Rows at the centre are left out, as they may be most.
        median, high = (quantile(distance, distance == 0.0, q) for q in (0.5, 1 - MOST_FAR_SHARE))
        fence = max(FENCE_FACTOR * median, high)
        n_near, n_far = group_sums(backend, shard, xp.astype(distance > fence, xp.int32), ones, 2)
        if n_far == 0:
            return cls(centre, fence, int(n_near), None)
        exponents = xp.astype(exponent_of(distance) - LOWEST_EXPONENT, xp.int32)
        counts = group_sums(backend, shard, exponents, ones, N_EXPONENTS)
        return cls(centre, fence, int(n_near + n_far), np.cumsum(counts[::-1])[::-1])

    def without_strays(
        self, backend: Backend, rows: Rows, output: int, leaves: Array, steps: Array, errors: Array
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
        distance = abs(residuals(rows, output) - self.centre)
        reach = np.frexp(np.where(is_long, steps, self.fence))[1] - 2  # a quarter to half the step
        own_leaf = xp.maximum(leaves, 0)
        is_far = distance >= xp.take(put(np.ldexp(1.0, reach)), own_leaf)
        n_rows, n_far = (
            group_sums(backend, rows.shard, leaves, xp.astype(counted, xp.int64), len(steps))
            for counted in (leaves >= 0, is_far)
        )
        share = self.n_beyond[np.maximum(reach - LOWEST_EXPONENT, 0)] / self.n_rows
        is_chance = _surprise(n_far, n_rows, share) < 3 * log(np.float64(self.n_rows))
        if not (is_doubted := is_long & is_chance & (n_far > 0)).any():
            return None
        # A target towards which the model has come a good way is vouched for by other rows.
        is_unreached = (distance > self.fence) & (abs(errors) > 0.75 * distance)
        is_stray = xp.take(put(is_doubted), own_leaf) & is_unreached
        return xp.where(is_stray, -xp.ones_like(leaves), leaves)


class Fenced(NamedTuple):
    """Validation rows with far targets, which would dwarf the differences in a linear loss.

    Beyond both the fence and the prediction, a target's excess costs every model the same.
    """

    rows: Rows
    centres: Array  # by target, and by row if there is an offset
    fences: Array

    @classmethod
    def of(cls, backend: Backend, rows: Rows) -> "Fenced | None":
        """None if no target lies far out."""
        tails = [Tail.of(backend, rows, k) for k in range(rows.target.shape[0])]
        if all(tail.n_beyond is None for tail in tails):
            return None
        centres = backend.from_host(np.array([[tail.centre] for tail in tails]))
        if rows.offset is not None:
            centres = centres + rows.offset[: len(tails), :]
        fences = np.array([[tail.fence] for tail in tails])
        return cls(rows, centres, backend.from_host(fences))

    def measure(
        self, backend: Backend, raw: Array, metric: Callable[[Array, Rows], Deferred[float]]
    ) -> Deferred[float]:
        """The metric, less a constant: what the excess over the fences costs at the centres."""
        xp, rows, centres = backend.xp, self.rows, self.centres
        low, high, least, most = centres - self.fences, centres + self.fences, raw, raw
        if raw.shape[0] > rows.target.shape[0]:  # quantiles of one target
            least, most = xp.min(raw, axis=0, keepdims=True), xp.max(raw, axis=0, keepdims=True)

        def clipped(low: Array, high: Array) -> Rows:
            return rows._replace(target=xp.minimum(xp.maximum(rows.target, low), high))

        reached, start = (
            clipped(xp.minimum(low, least), xp.maximum(high, most)),
            raw * 0.0 + centres,
        )
        own, with_excess = metric(raw, reached), metric(start, reached)
        without = metric(start, clipped(low, high))
        return lambda: own() - (with_excess() - without())


def residuals(rows: Rows, output: int) -> Array:
    target = of_output(rows.target, output)
    return target if rows.offset is None else target - of_output(rows.offset, output)


def _surprise(n_hits: np.ndarray, n_draws: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """Chernoff's bound on minus the logarithm of the probability of at least so many hits."""

    def term(count: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return count * log(np.maximum(count, 1) / np.maximum(expected, 2.0**-60))

    expected = n_draws * chance
    both = term(n_hits, expected) + term(n_draws - n_hits, n_draws - expected)
    return np.where(n_hits > expected, both, 0.0)
