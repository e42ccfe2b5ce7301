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
    by_value = xp.argsort(-values, stable=True)
    order = xp.take(by_value, xp.argsort(xp.take(keys, by_value), stable=True))
    firsts = xp.searchsorted(xp.take(keys, order), xp.arange(n_keys, device=device(keys)))
    return xp.take(order, xp.minimum(firsts, keys.shape[0] - 1))
