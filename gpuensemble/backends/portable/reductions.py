"""Reductions by key. The standard cannot scatter: sort, accumulate, and take differences."""

import math

import numpy as np
from array_api_compat import array_namespace, device

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Clipping
from gpuensemble.backends.rules.curves import AreaRule
from gpuensemble.backends.rules.fixed_point import clipped_amount
from gpuensemble.backends.rules.ops import to_int


def sum_by_key(keys: Array, values: Array, n_keys: int) -> Array:
    """Row k of the result sums the rows of int64 `values` (n, m) whose key is k.

    `keys` are int64 (n,), or (c, n) for c keys a row. Those outside range(n_keys) are left out.
    """
    if isinstance(keys, np.ndarray):
        return _scatter(keys, values, n_keys)
    xp = array_namespace(keys, values)
    keys = xp.reshape(keys, (-1,))
    order = xp.argsort(keys)
    ordered = xp.take(values, order % max(values.shape[0], 1), axis=0)
    running = xp.cumulative_sum(ordered, axis=0, include_initial=True)
    bounds = xp.searchsorted(xp.take(keys, order), xp.arange(n_keys + 1, device=device(keys)))
    at_bounds = xp.take(running, bounds, axis=0)
    return at_bounds[1:, :] - at_bounds[:-1, :]


def _scatter(keys: np.ndarray, values: np.ndarray, n_keys: int) -> np.ndarray:
    """NumPy can scatter, which makes a small fit several times as fast."""
    # Read as unsigned, a negative key is too large as well. Both kinds go to a spare slot.
    slots = np.minimum(keys.ravel().view(np.uint64), n_keys).view(np.int64)
    sums = np.zeros((values.shape[1], n_keys + 1), dtype=np.int64)
    for total, amounts in zip(sums, values.T, strict=True):
        np.add.at(total, slots, amounts[None].repeat(math.prod(keys.shape[:-1]), axis=0).ravel())
    return sums[:, :n_keys].T.copy()


def sum_spans(amounts: Array, starts: Array) -> Array:
    """The sum of the int64 amounts from each start to the next. Only these sums need to fit."""
    xp = array_namespace(amounts)
    at_starts = xp.take(xp.cumulative_sum(amounts, include_initial=True), starts)
    return at_starts[1:] - at_starts[:-1]


def bounds_of_runs(ordered: Array) -> tuple[Array, Array]:
    """For each entry of a sorted vector, where its run of equals begins and where it ends."""
    xp = array_namespace(ordered)
    if not isinstance(ordered, np.ndarray):
        return xp.searchsorted(ordered, ordered), xp.searchsorted(ordered, ordered, side="right")
    # Listing the runs is faster, but a device would have to be asked how many there are.
    bounds = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    sizes = np.diff(bounds)
    return bounds[:-1].repeat(sizes), bounds[1:].repeat(sizes)


def curve_areas(backend: Backend, rule: AreaRule, scores: Array, weights: Array) -> Array:
    xp, negated = backend.xp, -scores
    order = xp.argsort(negated, stable=False)
    weights, (begins, ends) = xp.take(weights, order), bounds_of_runs(xp.take(negated, order))
    true, false = (
        xp.cumulative_sum(xp.maximum(x, 0), include_initial=True) for x in (weights, -weights)
    )
    areas = rule(xp.take(true, begins), xp.take(false, begins), true[1:], false[1:])
    return xp.where(ends == xp.arange(1, order.shape[0] + 1, device=backend.device), areas, 0.0)


def first_of_largest(keys: Array, values: Array, n_keys: int) -> Array:
    """For each key, the first place that has it and its largest value; any place if none has."""
    xp = array_namespace(keys, values)
    order = _order_by(keys, -values)
    firsts = xp.searchsorted(xp.take(keys, order), xp.arange(n_keys, device=device(keys)))
    return xp.take(order, xp.minimum(firsts, keys.shape[0] - 1))


def group_sums(backend: Backend, groups: Array, amounts: Array, n_groups: int) -> np.ndarray:
    return backend.to_host(sum_by_key(to_int(groups), amounts[:, None], n_groups)[:, 0])


def clipped_sums(backend: Backend, groups: Array, values: Array, clipping: Clipping) -> Array:
    amounts = clipped_amounts(groups, values, clipping)
    return sum_by_key(to_int(groups), amounts[:, None], clipping.centres.shape[0])[:, 0]


def group_quantiles(
    backend: Backend, groups: Array, values: Array, weights: Array | None, n_groups: int, q: float
) -> Array:
    xp, keys = array_namespace(groups, values), to_int(groups)
    order = _order_by(keys, values)
    ordered = xp.take(values, order)
    weights = xp.ones_like(order) if weights is None else xp.take(weights, order)
    running = xp.cumulative_sum(weights, include_initial=True)
    bounds = xp.searchsorted(xp.take(keys, order), xp.arange(n_groups + 1, device=device(keys)))
    before = xp.take(running, bounds[:-1])
    wanted = q * xp.astype(xp.take(running, bounds[1:]) - before, xp.float64)
    halves = []
    for needed in (xp.ceil(wanted), xp.floor(wanted) + 1.0):
        after = xp.minimum(
            xp.searchsorted(running, before + xp.astype(needed, xp.int64)), bounds[1:]
        )
        halves.append(xp.take(ordered, xp.maximum(after - 1, 0)) / 2)
    return xp.where(wanted > 0.0, halves[0] + halves[1] + 0.0, 0.0)


def _order_by(keys: Array, values: Array) -> Array:
    """The stable order by key and then by value."""
    xp = array_namespace(keys, values)
    by_value = xp.argsort(values, stable=True)
    return xp.take(by_value, xp.argsort(xp.take(keys, by_value), stable=True))


def clipped_amounts(groups: Array, values: Array, clipping: Clipping) -> Array:
    """What `Backend.clipped_sums` adds up."""
    centres, limit, weights, repeats = clipping
    own_centres = array_namespace(centres).take(centres, groups)
    amounts = clipped_amount(values, own_centres, limit, 1.0 if weights is None else weights)
    return amounts if repeats is None else amounts * repeats
