"""Drawing rows with replacement."""

import numpy as np

from gpuensemble.backends.forest_protocol import Urn
from gpuensemble.backends.portable.sums import sum_by_key
from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.backends.rules.sampling import ticket


def count_draws(backend: Backend, urn: Urn, keys: np.ndarray) -> Array:
    xp = backend.xp
    begin, end, n_draws = urn.with_known_end().strata.T
    first, size = (backend.from_host(np.repeat(x, n_draws)) for x in (begin, end - begin))
    index = xp.arange(first.shape[0], device=backend.device)
    counts = []
    for key in keys.tolist():
        rows = first + ticket(key, index, size)
        if urn.ends is not None:
            rows = xp.searchsorted(urn.ends, rows, side="right")
        if urn.order is not None:
            rows = xp.take(urn.order, rows)
        counts.append(sum_by_key(rows, xp.ones_like(rows)[:, None], urn.n_rows)[:, 0])
    return xp.astype(xp.stack(counts), xp.int32)
