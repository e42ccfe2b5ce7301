"""How boosting on dense data spends a memory budget.

Each row's state stays in memory. The rest goes, in this order, to a window of one feature block, as
wide as may be; to kept histograms; and to blocks that need not be mapped anew at each level.
"""

import math
import sys
from typing import NamedTuple

from gpuensemble.backends.cpu.binning import columns
from gpuensemble.backends.cpu.binning.columns import BinnedMatrix, mapping_bytes
from gpuensemble.backends.cpu.boosting.feature_blocks import blocks_shape
from gpuensemble.backends.cpu.boosting.state import LANES, MAX_GROUPS

# A row's Hessian and its place in two lists, and then its statistics for each output.
ROW_BYTES = 16
OUTPUT_BYTES = 8
# Mostly partial histograms.
THREAD_BYTES = 3 << 20
# The blocks that are searched together take at most this much, so that a disk is read in order.
SEARCH_BYTES = 256 << 20


class MemoryPlan(NamedTuple):
    pool_bytes: int = sys.maxsize  # the most for kept histograms
    max_groups: int = MAX_GROUPS  # of a feature block
    in_file: bool = False  # whether the blocks are, and then:
    folder: str | None = None
    search_bytes: int = 0  # the most that is searched at once, but at least one block is
    resident_bytes: int = 0  # the first blocks stay in the process between searches


def least_memory(shape: tuple[int, int], n_outputs: int, n_threads: int) -> int:
    return _state_bytes(shape, n_outputs, n_threads) + mapping_bytes(_block_bytes(shape[0], LANES))


def plan_memory(
    binned: BinnedMatrix, n_outputs: int, n_tree_columns: int, pool_bytes: int, n_threads: int
) -> MemoryPlan:
    """Divide the budget of streamed rows, given what the pool could use. This sets their window."""
    assert binned.budget is not None
    (limit, folder, *_), shape = binned.budget, (binned.n_rows, len(binned.columns))
    all_blocks = _block_bytes(binned.n_rows, n_tree_columns)
    if limit is None:
        if binned.columns.nbytes + all_blocks <= columns.UNLIMITED_BYTES:
            return MemoryPlan()
        return MemoryPlan(sys.maxsize, MAX_GROUPS, True, folder, SEARCH_BYTES, all_blocks)

    binned.budget.require(least_memory(shape, n_outputs, n_threads))
    free = limit - _state_bytes(shape, n_outputs, n_threads)
    least_pool = min(pool_bytes, free // 4)
    if (rest := free - binned.columns.nbytes - all_blocks) >= least_pool:
        binned.keep_within(binned.columns.nbytes)
        return MemoryPlan(rest)
    for n_groups in (MAX_GROUPS, MAX_GROUPS // 2, 1):
        window = mapping_bytes(_block_bytes(binned.n_rows, min(n_groups * LANES, n_tree_columns)))
        if window + least_pool <= free:
            break
    pool_bytes = min(pool_bytes, free - window)
    free -= pool_bytes
    if all_blocks + window <= free:
        binned.keep_within(free - all_blocks)
        return MemoryPlan(pool_bytes, n_groups)
    window = max(window, min(free // 2, SEARCH_BYTES))
    # Blocks and columns take turns in the window, so the columns may not all stay.
    binned.keep_within(min(window, binned.columns.nbytes - 1))
    search_bytes = min(window - mapping_bytes(0), SEARCH_BYTES)
    return MemoryPlan(pool_bytes, n_groups, True, folder, search_bytes, free - window)


def _state_bytes(shape: tuple[int, int], n_outputs: int, n_threads: int) -> int:
    row_bytes = ROW_BYTES + OUTPUT_BYTES * n_outputs
    return shape[0] * row_bytes + columns.fixed_bytes(shape[1]) + n_threads * THREAD_BYTES


def _block_bytes(n_rows: int, n_columns: int) -> int:
    return math.prod(blocks_shape(n_rows, n_columns)) * LANES
