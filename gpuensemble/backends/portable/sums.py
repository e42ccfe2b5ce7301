"""Sums by key. The standard has no scatter-add: sort, accumulate, and take differences."""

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
