"""Sample weights."""

import math
from dataclasses import dataclass
from functools import cached_property

from array_api_compat import array_namespace

from gpuensemble.aliases import Array, ArrayLike
from gpuensemble.backends import move
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules.cuts import WEIGHT_BITS
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.data.arrays import as_finite

MAX_REPEATS = 2**31


@dataclass(frozen=True)
class Weights:
    """Positive row weights: none, whole `repeats`, or `values` below 2 in units of `scale`."""

    values: Array | None = None
    repeats: Array | None = None
    scale: float = 1.0
    shard: Shard | None = None  # if given, `as_integers` and `mean` are over all shards

    def on(self, backend: Backend, shard: Shard | None = None) -> "Weights":
        """These weights on a backend's device."""
        values, repeats = (
            x if x is None else move(x, backend) for x in (self.values, self.repeats)
        )
        return Weights(values, repeats, self.scale, shard)

    def as_integers(self, bits: int = WEIGHT_BITS) -> Array | None:
        """Positive int64 weights in proportion, summing to less than 2**bits."""
        if self.values is None:
            return self.repeats
        xp = array_namespace(self.values)
        factor = 2.0 ** (bits - 1) / exact_sum(self.values, self.shard)
        return xp.maximum(xp.astype(self.values * factor, xp.int64), 1)

    @cached_property
    def integers(self) -> Array | None:
        """`as_integers`, kept for use in every round."""
        return self.as_integers()

    def times(self, factors: Array) -> Array:
        """The weights times a float64 vector."""
        if self.values is not None:
            return self.values * self.scale * factors
        return factors if self.repeats is None else to_float(self.repeats) * factors

    def total(self, n_rows: int) -> float:
        if self.values is not None:
            return exact_sum(self.values) * self.scale
        if self.repeats is None:
            return n_rows
        return int(array_namespace(self.repeats).sum(self.repeats))

    def count(self, n_rows: int) -> int:
        """Return the number of rows, with whole weights as repeats."""
        return n_rows if self.repeats is None else int(self.total(n_rows))

    def spread_bits(self) -> int:
        """About how many binary orders of magnitude the values span."""
        if self.values is None:
            return 0
        return 1 - math.frexp(float(array_namespace(self.values).min(self.values)))[1]

    def mean(self, x: Array) -> float:
        """The weighted mean of a float64 vector."""
        if (weights := self._as_floats()) is None:
            return exact_sum(x, self.shard) / (self.shard.n_rows if self.shard else x.shape[0])
        return exact_sum(x * weights, self.shard) / exact_sum(weights, self.shard)

    def deferred_means(self, backend: Backend, x: Array) -> Deferred[list[float]]:
        """The `mean` of each row of a matrix."""
        if self.shard is not None:  # the shards wait for each other anyway
            means = [self.mean(x[k, :]) for k in range(x.shape[0])]
            return lambda: means
        weights, (n_means, length) = self._as_floats(), x.shape
        terms = (x[k, :] if weights is None else x[k, :] * weights for k in range(n_means))
        sums = list(map(backend.deferred_sum, terms))
        total = (lambda: length) if weights is None else backend.deferred_sum(weights)
        return lambda: [one() / total() for one in sums]

    def _as_floats(self) -> Array | None:
        return self.values if self.repeats is None else to_float(self.repeats)


def read_weights(
    sample_weight: ArrayLike, name: str, n_rows: int, backend: Backend
) -> tuple[Weights, Array | None]:
    """Return the positive weights, and the indices of their rows unless that is all of them."""
    if sample_weight is None:
        return Weights(), None
    xp = backend.xp
    weights = as_finite(sample_weight, name, n_rows, backend)
    smallest, largest = float(xp.min(weights)), float(xp.max(weights))
    if smallest < 0.0:
        raise ValueError(f"Negative values in {name} are not allowed.")
    if largest == 0.0:
        raise ValueError(f"{name} is all zero: at least one weight must be positive.")
    rows = None
    if smallest == 0.0:
        rows = xp.nonzero(weights)[0]
        weights = xp.take(weights, rows)
    # Dividing by the largest first makes equal weights exactly 1.
    relative = weights / largest
    relative_mean = Weights().mean(relative)
    if relative_mean * largest < 1.0:
        weights, largest = relative / relative_mean, 1.0 / relative_mean
    total = relative_mean * largest * weights.shape[0]
    if total < MAX_REPEATS and xp.all(weights == xp.floor(weights)):
        return Weights(repeats=None if largest == 1.0 else xp.astype(weights, xp.int64)), rows
    scale = math.ldexp(0.5, math.frexp(largest)[1])
    return Weights(values=weights / scale, scale=scale), rows
