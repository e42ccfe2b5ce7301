"""Reductions by key. The standard cannot scatter: sort, accumulate, and take differences."""

from array_api_compat import array_namespace, device

from gpuensemble.backends.protocol import Array


def sum_by_key(keys: Array, values: Array, n_keys: int) -> Array:
    """Row k of the result sums the rows of int64 `values` (n, m) whose key is k.

    Keys outside range(n_keys) are left out.
    """
    xp = array_namespace(keys, values)
    order = xp.argsort(keys)
    running = xp.cumulative_sum(xp.take(values, order, axis=0), axis=0, include_initial=True)
    bounds = xp.searchsorted(xp.take(keys, order), xp.arange(n_keys + 1, device=device(keys)))
    at_bounds = xp.take(running, bounds, axis=0)
    return at_bounds[1:, :] - at_bounds[:-1, :]


def first_of_largest(keys: Array, values: Array, n_keys: int) -> Array:
    """For each key, the first place that has it and its largest value; any place if none has."""
    xp = array_namespace(keys, values)
    order = _order_by(keys, -values)
    firsts = xp.searchsorted(xp.take(keys, order), xp.arange(n_keys, device=device(keys)))
    return xp.take(order, xp.minimum(firsts, keys.shape[0] - 1))


def quantile_by_key(
    keys: Array, values: Array, weights: Array | None, n_keys: int, level: float
) -> Array:
    """As `Backend.group_quantiles` says."""
    xp = array_namespace(keys, values)
    order = _order_by(keys, values)
    ordered = xp.take(values, order)
    weights = xp.ones_like(order) if weights is None else xp.take(weights, order)
    running = xp.cumulative_sum(weights, include_initial=True)
    bounds = xp.searchsorted(xp.take(keys, order), xp.arange(n_keys + 1, device=device(keys)))
    before = xp.take(running, bounds[:-1])
    wanted = level * xp.astype(xp.take(running, bounds[1:]) - before, xp.float64)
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
