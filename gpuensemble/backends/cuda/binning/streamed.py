"""What of a streamed fit stays on the device. The rest is pinned, and kernels read it in place.

Feature blocks are read at every level and columns only where a tree splits, so columns leave first.
"""

import sys
from typing import NamedTuple

from gpuensemble.backends.cuda.binning.encode import (
    BLOCK_CELLS,
    BLOCK_COLUMNS,
    MAX_DIGITS,
    ColumnBins,
    encode,
)
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.backends.protocol.pages import Pages, Use

# Two uploads while binning; later, the logs and a tree's nodes.
FIXED_BYTES = 64 << 20
# Without a limit a fit plans for this part of the free memory, and its temporaries get the rest.
UNLIMITED_FRACTION = 3 / 4
# Boosting: a row's two places, its digits and its leaf; its statistics; a softmax's normalisers.
ROW_BYTES = 8 + 8 * MAX_DIGITS + 4
OUTPUT_BYTES = 8
SOFTMAX_BYTES = 16
# Bins leave memory for the histograms of a tree of depth 6, if that is under a quarter of all.
LEAST_HISTOGRAMS = 48
# Forests: a count and two items, and a share of the histograms.
FOREST_ROW_BYTES = 30


class MemoryPlan(NamedTuple):
    """Where boosting puts its feature blocks, and the most bytes that its histograms may take."""

    pins_blocks: bool = False
    pool_bytes: int = sys.maxsize


def least_memory(shape: tuple[int, int], n_outputs: int, use: Use) -> int:
    if use == "boosting":
        row_bytes = ROW_BYTES + OUTPUT_BYTES * n_outputs + SOFTMAX_BYTES * (n_outputs > 1)
        return FIXED_BYTES + shape[0] * row_bytes + _histogram_bytes(shape[1])
    return FIXED_BYTES + shape[0] * FOREST_ROW_BYTES * (use == "forest")


def usable_bytes(gpu: Gpu, budget: MemoryBudget) -> int:
    free = int(gpu.free_bytes() * UNLIMITED_FRACTION)
    return free if budget.limit is None else min(budget.limit, free)


class StreamedBins:
    """The `BinnedMatrix` of `Pages`."""

    def __init__(self, gpu: Gpu, X: Pages, edges: Edges) -> None:
        self._gpu, self._budget, self._usable = gpu, X.budget, usable_bytes(gpu, X.budget)
        self._shape = n_rows, n_columns = X.shape[0], len(edges.features)
        X.budget.require(FIXED_BYTES)
        # Training rows will need as much again for their feature blocks.
        self._is_pinned = 2 * n_rows * n_columns > self._usable - FIXED_BYTES
        self.columns: ColumnBins = encode(gpu, X, edges, self._is_pinned)

    def plan_memory(self, n_outputs: int, n_tree_columns: int) -> MemoryPlan:
        """Share out the budget of training rows. That may move their bins to the host."""
        least = least_memory(self._shape, n_outputs, "boosting")
        self._budget.require(least)
        n_rows, n_columns = self._shape
        free, blocks = self._usable - least, n_rows * BLOCK_COLUMNS * _count_blocks(n_tree_columns)
        for_bins = free - min(free // 4, LEAST_HISTOGRAMS * _histogram_bytes(n_tree_columns))
        pins_blocks = blocks > for_bins
        on_device = 0 if pins_blocks else blocks
        if not self._is_pinned and on_device + n_rows * n_columns > for_bins:
            bins = self._gpu.pinned((n_columns, n_rows), "uint8")
            bins[...] = self.columns.bins
            self.columns, self._is_pinned = self.columns._replace(bins=bins), True
        if not self._is_pinned:
            on_device += n_rows * n_columns
        return MemoryPlan(pins_blocks, max(free - on_device, 0))


def _count_blocks(n_columns: int) -> int:
    return -(-n_columns // BLOCK_COLUMNS)


def _histogram_bytes(n_columns: int) -> int:
    return _count_blocks(n_columns) * 8 * BLOCK_CELLS
