"""What keeps a robust loss robust: to wild targets in a small leaf, and among held-out rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.protocol import Array, Backend, Deferred
from gpuensemble.backends.reductions import group_sums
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
    n_beyond: np.ndarray  # by exponent e less the lowest: the rows at a distance of 2**e or more

    @classmethod
    def of(cls, backend: Backend, rows: Rows, output: int, centre: float) -> "Tail | None":
        """None if no target does. The rows are all of a fit's, not a shard."""
        xp, distance = backend.xp, abs(residuals(rows, output) - centre)
        # Rows at the centre are left out, as they may be most.
        groups = -xp.astype(distance == 0.0, xp.int32)

        def quantile(level: float) -> float:
            return float(backend.group_quantiles(groups, distance, None, 1, level)[0])

        fence, largest = FENCE_FACTOR * quantile(0.5), float(xp.max(distance))
        if largest <= fence or largest <= (fence := max(fence, quantile(1 - MOST_FAR_SHARE))):
            return None
        exponents = xp.astype(exponent_of(distance) - LOWEST_EXPONENT, xp.int32)
        counts = backend.group_sums(exponents, xp.ones_like(groups, dtype=xp.int64), N_EXPONENTS)
        return cls(centre, fence, rows.n_rows, np.cumsum(counts[::-1])[::-1])

    def without_strays(
        self, backend: Backend, rows: Rows, output: int, leaves: Array, steps: np.ndarray
    ) -> Array | None:
        """`leaves`, less the far rows of those whose long step they could have caused by chance.

        A tree can isolate any few rows, so a leaf must hold too many far ones for that. Returns
        None if all leaves with a long step do.
        """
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
        is_stray = xp.take(put(is_doubted), own_leaf) & (distance > self.fence)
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
        xp, targets = backend.xp, range(rows.target.shape[0])
        everyone = xp.zeros(rows.n_rows, dtype=xp.int32, device=backend.device)
        medians = [
            backend.group_quantiles(everyone, residuals(rows, k), None, 1, 0.5) for k in targets
        ]
        tails = [Tail.of(backend, rows, k, float(medians[k][0])) for k in targets]
        if not any(tails):
            return None
        centres = backend.from_host(np.array(medians))
        if rows.offset is not None:
            centres = centres + rows.offset[: len(targets), :]
        fences = np.array([[tail.fence if tail else np.inf] for tail in tails])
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
