"""Integer sums by group."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.runtime.buffers import zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import (
    Pointer,
    atomic_add,
    block_size,
    kernel,
    shared_add,
    shared_array,
    sync_block,
    thread_index,
)
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size

# The first groups are summed in shared memory: where there are few, all threads meet on them.
SHARED_GROUPS = 1024


def sum_groups(gpu: Gpu, groups: Array, amounts: Array, n_groups: int) -> Array:
    totals, n_rows = zeros(gpu, n_groups, "int64"), groups.shape[0]
    rows = gpu.contiguous(groups), gpu.contiguous(amounts), n_rows
    launch_over(gpu, add_by_group, n_rows, *rows, totals)()
    return totals


@kernel(threads=256)
def add_by_group(groups: Pointer, amounts: Pointer, n_rows: int, totals: Pointer) -> None:
    sums = shared_array(np.int64, SHARED_GROUPS)
    for group in range(thread_index(), SHARED_GROUPS, block_size()):
        sums[group] = 0
    sync_block()
    for row in range(grid_index(), n_rows, grid_size()):
        if groups[row] >= SHARED_GROUPS:
            atomic_add(totals, groups[row], amounts[row])
        elif groups[row] >= 0:
            shared_add(sums, groups[row], amounts[row])
    sync_block()
    for group in range(thread_index(), SHARED_GROUPS, block_size()):
        if sums[group] != 0:
            atomic_add(totals, group, sums[group])
