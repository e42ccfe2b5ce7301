"""Drawing rows with replacement."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import BootstrapSampler
from gpuensemble.backends.rules.sampling import random_index


def count_draws(backend: Backend, sampler: BootstrapSampler, keys: np.ndarray) -> Array:
    xp = backend.xp
    begin, end, n_draws = sampler.with_known_end().strata.T
    first, size = (backend.from_host(np.repeat(x, n_draws)) for x in (begin, end - begin))
    index = xp.arange(first.shape[0], device=backend.device)
    counts = []
    for key in keys.tolist():
        rows = first + random_index(key, index, size)
        if sampler.ends is not None:
            rows = xp.searchsorted(sampler.ends, rows, side="right")
        if sampler.order is not None:
            rows = xp.take(sampler.order, rows)
        counts.append(sum_by_key(rows, xp.ones_like(rows)[:, None], sampler.n_rows)[:, 0])
    return xp.astype(xp.stack(counts), xp.int32)
