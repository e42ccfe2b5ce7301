"""Sums and quantiles of floats that come out the same in any order, on any device.

Given a `shard`, they are those of the rows of all shards, which must all ask for them.
"""

import math

import numpy as np
from array_api_compat import array_namespace

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.ops import exponent_of, power_of_two, to_int, where

FRACTION_BITS = 52
LOWEST_EXPONENT = -1022
DIGIT_BITS = 8
N_DIGITS = 1 << DIGIT_BITS


def exact_sum(x: Array, shard: Shard | None = None) -> float:
    """The sum of a float64 vector, taken in integers, to 2**-60 of its largest entry or better."""
    xp = array_namespace(x)
    largest = max(float(xp.max(x)), -float(xp.min(x))) if x.shape[0] else 0.0
    if shard is not None:
        largest = float(shard.gather(np.float64(largest)).max())
    if largest == 0.0 or not math.isfinite(largest):
        total = float(xp.sum(x))
        return total if shard is None else sum(shard.gather(np.float64(total)).tolist())
    bits = part_bits(x.shape[0] if shard is None else shard.n_rows)
    shift = bits - math.frexp(largest)[1]
    # In two steps, as the whole factor need not be a float.
    scaled = x * 2.0 ** (shift // 2)
    scaled *= 2.0 ** (shift - shift // 2)
    whole = int(xp.sum(xp.astype(scaled, xp.int64)))
    scaled -= xp.trunc(scaled)
    scaled *= 2.0**bits
    rest = int(xp.sum(xp.astype(scaled, xp.int64)))
    if shard is not None:
        whole, rest = shard.sum(np.array([whole, rest])).tolist()
    return join_parts(whole, rest, largest, bits)


def part_bits(length: int) -> int:
    """The bits of each of an entry's two integers, such that their sums fit an int64."""
    return 62 - length.bit_length()


def join_parts(whole: int, rest: int, largest: float, bits: int) -> float:
    """An exact sum, from the sums of those integers and the size of the largest entry."""
    return math.ldexp(((whole << bits) + rest) / 2**bits, math.frexp(largest)[1] - bits)


def largest_or_one(sizes: Array, axis: int | None = None) -> Array:
    """A divisor that brings sizes into [0, 1]. It stays on their device."""
    largest = array_namespace(sizes).max(sizes, axis=axis)
    return where(largest == 0.0, 1.0, largest)


def group_sums(
    backend: Backend, shard: Shard | None, groups: Array, amounts: Array, n_groups: int
) -> np.ndarray:
    """As `Backend.group_sums` says."""
    sums = backend.group_sums(groups, amounts, n_groups)
    return sums if shard is None else shard.sum(sums)


def group_quantiles(
    backend: Backend,
    shard: Shard | None,
    groups: Array,
    values: Array,
    weights: Array | None,
    n_groups: int,
    quantile: float,
) -> Array:
    """As `Backend.group_quantiles` says."""
    if shard is None:
        return backend.group_quantiles(groups, values, weights, n_groups, quantile)
    xp = backend.xp
    weights = xp.ones_like(groups, dtype=xp.int64) if weights is None else weights
    totals = group_sums(backend, shard, groups, weights, n_groups)
    filled, quantiles = np.flatnonzero(totals), np.zeros(n_groups)
    if len(filled) > 0:
        wanted = quantile * totals[filled]
        needed = np.concatenate([np.ceil(wanted), np.minimum(wanted // 1 + 1, totals[filled])])
        searches = np.tile(filled, 2), needed.astype(np.int64)
        keys = _select(backend, shard, groups, _as_keys(values), weights, n_groups, *searches)
        halves = np.copysign(np.abs(keys).view(np.float64), keys) / 2
        quantiles[filled] = halves[: len(filled)] + halves[len(filled) :] + 0.0
    return backend.from_host(quantiles)


def _as_keys(values: Array) -> Array:
    """Integers in the order of finite floats: the bits of their sizes, with their signs."""
    xp, size = array_namespace(values), abs(values)
    exponent = xp.maximum(exponent_of(size), LOWEST_EXPONENT)
    digits = to_int(size / power_of_two(exponent) * 2.0**FRACTION_BITS)
    bits = ((exponent - LOWEST_EXPONENT) << FRACTION_BITS) + digits
    return xp.where(values < 0.0, -bits, bits)


def _select(
    backend: Backend,
    shard: Shard,
    cells: Array,
    keys: Array,
    weights: Array,
    n_cells: int,
    searched: np.ndarray,
    needed: np.ndarray,
) -> np.ndarray:
    """For each search, the first key of its cell at which the cumulative weight reaches `needed`.

    The shards add up the weights of each next digit. The rows that have the digit where a search
    ends make up its new cell, and the rows in no such cell are dropped.
    """
    xp, found = backend.xp, np.zeros(len(searched), dtype=np.int64)
    for shift in range(64 - DIGIT_BITS, -1, -DIGIT_BITS):
        live, searched = np.unique(searched, return_inverse=True)
        numbers = np.full(n_cells + 1, -1, dtype=np.int32)  # the first is for rows in no cell
        numbers[live + 1] = np.arange(len(live))
        cells = xp.take(backend.from_host(numbers), cells + 1)
        (rows,) = xp.nonzero(cells >= 0)
        if rows.shape[0] < cells.shape[0]:
            cells, keys, weights = (xp.take(x, rows) for x in (cells, keys, weights))
        lowest = -N_DIGITS // 2 if shift == 64 - DIGIT_BITS else 0  # the first digit has a sign
        cells = cells * N_DIGITS + xp.astype(((keys >> shift) - lowest) & (N_DIGITS - 1), xp.int32)
        n_cells = len(live) * N_DIGITS
        counts = group_sums(backend, shard, cells, weights, n_cells).reshape(-1, N_DIGITS)[searched]
        is_before = np.cumsum(counts, axis=1) < needed[:, None]
        digits = is_before.sum(axis=1)
        needed = needed - (counts * is_before).sum(axis=1)
        found += (digits + lowest) << shift
        searched = searched * N_DIGITS + digits
    return found
