"""Drawing rows with replacement: a thread per draw."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, IntPointer
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import atomic_add, kernel
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import first_above, grid_index, grid_size
from gpuensemble.backends.protocol.forest import LAST_END, BootstrapSampler
from gpuensemble.backends.rules.sampling import random_index


class DeviceSampler(NamedTuple):
    begin: IntPointer  # of each stratum, like the next two
    size: IntPointer
    draws_through: IntPointer
    n_strata: int
    n_rows: int
    order: IntPointer  # or None, like `ends`
    ends: IntPointer
    n_ends: int


def count_draws(gpu: Gpu, sampler: BootstrapSampler, keys: np.ndarray) -> Array:
    begin, end, n_draws = sampler.strata.T
    order, ends = (x if x is None else gpu.contiguous(x) for x in (sampler.order, sampler.ends))
    begins, sizes, through = gpu.upload(np.stack([begin, end - begin, np.cumsum(n_draws)]))
    if ends is not None and end[0] == LAST_END:
        sizes = ends[-1:]
    n_ends, per_key = 0 if ends is None else len(ends), int(n_draws.sum())
    own = DeviceSampler(begins, sizes, through, len(begin), sampler.n_rows, order, ends, n_ends)
    counts = gpu.xp.zeros((len(keys), sampler.n_rows), dtype=gpu.xp.int32, device=gpu.device)
    on_device = gpu.upload(np.ascontiguousarray(keys))
    launch_over(gpu, draw_rows, len(keys) * per_key, own, on_device, counts)(len(keys), per_key)
    return counts


@kernel(threads=256)
def draw_rows(
    sampler: DeviceSampler, keys: IntPointer, counts: IntPointer, n_keys: int, n_draws: int
) -> None:
    """The grid takes the keys in order, so the counts that it is adding to stay in the cache."""
    for task in range(grid_index(), n_keys * n_draws, grid_size()):
        tree = task // n_draws
        index = task - tree * n_draws
        stratum = first_above(sampler.draws_through, 0, sampler.n_strata - 1, index)
        row = sampler.begin[stratum] + random_index(keys[tree], index, sampler.size[stratum])
        if sampler.ends is not None:
            row = first_above(sampler.ends, 0, sampler.n_ends, row)
        if sampler.order is not None:
            row = sampler.order[row]
        atomic_add(counts, tree * sampler.n_rows + row, 1)
