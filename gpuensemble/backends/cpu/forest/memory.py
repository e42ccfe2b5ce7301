"""How a forest on dense data spends a memory limit.

While the bins fit, the limit only bounds the trees that grow at once. Otherwise they go to a file,
and one tree grows at a time, as `paged` says.
"""

import sys
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning import columns
from gpuensemble.backends.cpu.binning.columns import BLOCK, mapping_bytes, padded_length
from gpuensemble.backends.cpu.forest.matrix import row_length
from gpuensemble.backends.cpu.forest.state import LANES
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.forest import Bins, ForestPlan
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.rules.splits import N_BINS

# For each row of a tree: an item, a count, and its share of the threads' scratch.
ROW_BYTES = 32 + 4 + 18
# A node's record, in the workspace and as it is handed over.
NODE_BYTES = 100
# With medians: what selection takes for each row, and for each output a row's and a node's part.
SELECTED_BYTES, RESIDUAL_BYTES, MEDIAN_BYTES = 16, 8, 120
# A node's bounds, and what clipping its value takes on the host.
BOUNDS_BYTES = 100
# A thread's other scratch, with a histogram of up to this many bytes.
THREAD_BYTES = 2 << 20
HISTOGRAM_BYTES = 1 << 19
# Beside its bins, a loaded row has its number, count and temporaries, and each output's statistics.
LOADED_BYTES = 36
LOADED_OUTPUT_BYTES = 20
# Loaded rows get at least this much for each row of X.
LEAST_LOAD_BYTES = 4
# A large node reads a feature group of columns, and then the one that splits it.
WINDOW_COLUMNS = LANES + 1


class MemoryPlan(NamedTuple):
    n_trees: int = sys.maxsize  # the most that may grow at once, each with scratch for its rows
    in_file: bool = False
    window: int = 0  # for `BinnedMatrix`, if trees are paged
    n_loaded: int = 0  # the rows whose bins are in memory at once if trees are paged, or else 0


def least_memory(shape: tuple[int, int], n_outputs: int, n_threads: int, itemsize: int) -> int:
    n_rows, n_features = shape
    one_block = BLOCK * _loaded_bytes(2 * n_features * itemsize, n_outputs)
    load = max(n_rows * LEAST_LOAD_BYTES, one_block)
    return _state_bytes(shape, n_threads) + _least_window(shape, itemsize) + load


def least_for_any_bins(shape: tuple[int, int], n_channels: int, n_threads: int) -> int:
    """A limit that `plan_memory` accepts however fine the bins are."""
    n_edges = min(max(shape[0], N_BINS), np.iinfo(np.uint16).max)
    extra = n_threads * _excess_bytes(n_edges, n_channels) + _slot_bytes(shape[0], itemsize=2)
    return least_memory(shape, n_channels, n_threads, itemsize=2) + extra


def plan_memory(X: Matrix, bins: Bins, plan: ForestPlan, thread_pool: ThreadPool) -> MemoryPlan:
    if not isinstance(X, Pages):
        return MemoryPlan()
    (n_rows, n_features), limit, n_threads = X.shape, X.budget.limit, thread_pool.size
    itemsize = bins.as_edges().bin_dtype().itemsize
    row_bytes = itemsize * (row_length(n_features, itemsize, plan) or n_features)
    if limit is None:
        return MemoryPlan(in_file=n_rows * row_bytes > columns.UNLIMITED_BYTES)

    per_tree = _slot_bytes(n_rows, itemsize)
    per_tree += plan.uses_medians * n_rows * (SELECTED_BYTES + RESIDUAL_BYTES * plan.n_outputs)
    extra = n_threads * _excess_bytes(int(np.diff(bins.start).max()), plan.n_channels) + per_tree
    least = least_memory(X.shape, plan.n_outputs, n_threads, itemsize) + extra
    X.budget.require(least)
    free = limit - _state_bytes(X.shape, n_threads) - extra
    node_bytes = NODE_BYTES + 2 * 8 * plan.bitset_words + plan.is_monotonic * BOUNDS_BYTES
    node_bytes += plan.uses_medians * plan.n_outputs * MEDIAN_BYTES
    all_nodes = 2 * plan.max_leaves(n_rows) * node_bytes
    # The first tree's nodes get what can be spared. Few trees come near their greatest size.
    free -= min(all_nodes, (limit - least) // 3)
    if (rest := free - n_rows * row_bytes) >= 0:
        return MemoryPlan(1 + rest // (n_rows * ROW_BYTES + per_tree + all_nodes))
    window = _least_window(X.shape, itemsize) + (limit - least) // 8
    return MemoryPlan(1, True, window, (free - window) // _loaded_bytes(row_bytes, plan.n_outputs))


def count_slots(n_bins: int) -> int:
    """Of a dense matrix's histogram. That of many bins is cut into segments, as `wide` says."""
    return max(min(n_bins, N_BINS) + 1, n_bins // LANES + 4)


def _excess_bytes(n_edges: int, n_channels: int) -> int:
    """What a thread's histogram takes beyond HISTOGRAM_BYTES."""
    return max(count_slots(n_edges + 2) * (n_channels + 2) * LANES * 8 - HISTOGRAM_BYTES, 0)


def _slot_bytes(n_rows: int, itemsize: int) -> int:
    return n_rows * LANES * 2 * (itemsize > 1)


def _state_bytes(shape: tuple[int, int], n_threads: int) -> int:
    return shape[0] * ROW_BYTES + columns.fixed_bytes(shape[1]) + n_threads * THREAD_BYTES


def _least_window(shape: tuple[int, int], itemsize: int) -> int:
    column_bytes = padded_length(shape[0]) * itemsize
    return min(WINDOW_COLUMNS * mapping_bytes(column_bytes), shape[1] * column_bytes)


def _loaded_bytes(row_bytes: int, n_outputs: int) -> int:
    return row_bytes + LOADED_BYTES + LOADED_OUTPUT_BYTES * n_outputs
