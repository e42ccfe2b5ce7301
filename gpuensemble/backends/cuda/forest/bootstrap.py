"""Drawing rows with replacement: a thread per draw."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import Pointer, atomic_add, kernel
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import first_above, grid_index, grid_size
from gpuensemble.backends.protocol.forest import LAST_END, BootstrapSampler
from gpuensemble.backends.rules.sampling import ticket


class Tickets(NamedTuple):
    """An `BootstrapSampler` on the device."""

    n_rows: int
    order: Pointer | None
    ends: Pointer | None
    n_runs: int
    begin: Pointer  # of each stratum, like `size` and `draws_through`
    size: Pointer
    draws_through: Pointer
    n_strata: int


def count_draws(gpu: Gpu, sampler: BootstrapSampler, keys: np.ndarray) -> Array:
    begin, end, n_draws = sampler.strata.T
    strata = gpu.upload(np.concatenate([begin, end - begin, np.cumsum(n_draws)]))
    tickets = Tickets(
        n_rows=sampler.n_rows,
        order=None if sampler.order is None else gpu.contiguous(sampler.order),
        ends=None if sampler.ends is None else gpu.contiguous(sampler.ends),
        n_runs=0 if sampler.ends is None else sampler.ends.shape[0],
        begin=strata,
        size=sampler.ends[-1:]
        if sampler.ends is not None and end[0] == LAST_END
        else strata[len(begin) :],
        draws_through=strata[2 * len(begin) :],
        n_strata=len(begin),
    )
    counts = gpu.xp.zeros((len(keys), sampler.n_rows), dtype=gpu.xp.int32, device=gpu.device)
    per_key = int(n_draws.sum())
    on_device = gpu.upload(np.ascontiguousarray(keys))
    launch = launch_over(gpu, draw_rows, len(keys) * per_key, tickets, on_device, counts)
    launch(len(keys), per_key)
    return counts


@kernel(threads=256)
def draw_rows(tickets: Tickets, keys: Pointer, counts: Pointer, n_keys: int, n_draws: int) -> None:
    """The grid takes the keys in order, so the counts that it is adding to stay in the cache."""
    for item in range(grid_index(), n_keys * n_draws, grid_size()):
        tree = item // n_draws
        index = item - tree * n_draws
        stratum = first_above(tickets.draws_through, 0, tickets.n_strata - 1, index)
        row = tickets.begin[stratum] + ticket(keys[tree], index, tickets.size[stratum])
        if tickets.ends is not None:
            row = first_above(tickets.ends, 0, tickets.n_runs, row)
        if tickets.order is not None:
            row = tickets.order[row]
        atomic_add(counts, tree * tickets.n_rows + row, 1)
