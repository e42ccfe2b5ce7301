"""Sum and search one feature block of a small node at once, with its histogram on the chip.

All sums fit an int32 here. A lane holds a column, and a warp a segment of the bins.
"""

import numpy as np

from gpuensemble.backends.cuda.binning.encode import BIN_CELLS, BLOCK_COLUMNS, BLOCK_WORDS
from gpuensemble.backends.cuda.boosting import state
from gpuensemble.backends.cuda.boosting.candidates import (
    SCRATCH_CELLS,
    Layout,
    Scan,
    open_column,
    propose,
)
from gpuensemble.backends.cuda.boosting.histogram import THREADS, Pass, add_rows, clear_cells
from gpuensemble.backends.cuda.boosting.scan import derive, keep, place_of
from gpuensemble.backends.cuda.boosting.segments import GROUP_COLUMNS, SEGMENT_BINS, Segment
from gpuensemble.backends.cuda.boosting.state import COLUMN_RANKS, RowBuffers, Sums
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    block_index,
    dynamic_shared,
    int32,
    kernel,
    quotient,
    register_array,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import WARP_BITS, lane_index, warp_prefix
from gpuensemble.backends.rules.splits import NO_SPLIT

BLOCK_GROUPS = BLOCK_COLUMNS // GROUP_COLUMNS
# Once the histogram is in registers, shared memory holds the threads' segments, the segments'
# totals, and what `propose` needs. Odd strides spare bank conflicts.
THREAD_CELLS = 2 * SEGMENT_BINS + 1
TOTALS = THREADS * THREAD_CELLS
STRIDE = WARP + 1
TOTAL_CELLS = WARP * STRIDE
SCRATCH = TOTALS + 2 * TOTAL_CELLS
SHARED_BYTES = 4 * (SCRATCH + SCRATCH_CELLS)


def accumulate(cells: Pointer, gradients: Pointer, hessians: Pointer) -> Sums:
    """Replace the shared histogram by the threads' cumulative sums. Returns the missing bin's."""
    warp = int32(thread_index() >> WARP_BITS)
    running = register_array(np.int32, 2 * SEGMENT_BINS)
    bins = cells + warp * (SEGMENT_BINS * BIN_CELLS) + lane_index()
    gradient = int32(0)
    hessian = int32(0)
    for k in unrolled(SEGMENT_BINS):
        gradient += int32(bins[k * BIN_CELLS])
        hessian += int32(bins[k * BIN_CELLS + BLOCK_COLUMNS])
        running[2 * k] = gradient
        running[2 * k + 1] = hessian
    missing = Sums(cells[lane_index()], cells[BLOCK_COLUMNS + lane_index()])
    own = cells + TOTALS + warp * STRIDE + lane_index()
    own[0] = gradient
    own[TOTAL_CELLS] = hessian
    sync_block()
    across = cells + TOTALS + lane_index() * STRIDE + warp
    across[0] = warp_prefix(int32(across[0])).before
    across[TOTAL_CELLS] = warp_prefix(int32(across[TOTAL_CELLS])).before
    sync_block()
    before = Sums(own[0], own[TOTAL_CELLS])
    for k in unrolled(SEGMENT_BINS):
        gradients[k] = before.gradient + running[2 * k]
        hessians[k] = before.hessian + running[2 * k + 1]
    return missing


def as_int32(sums: Sums) -> Sums:
    return Sums(int32(sums.gradient), int32(sums.hessian))


def sum_block(scan: Scan, rows: RowBuffers, level: int, node: int, block: int) -> None:
    begin = scan.tree.begin[node]
    job = Pass(
        state.row_order(rows, level) + begin,
        state.count_rows(scan.tree, node),
        scan.blocks.words + block * rows.n_rows * BLOCK_WORDS,
        state.ordered_digits(rows, level) + begin,
        True,
        None,
        0,
    )
    clear_cells(dynamic_shared(rows.digits))
    add_rows(job)


@kernel(threads=THREADS)
def sum_and_scan(scan: Scan, rows: RowBuffers, level: int, first_summed: int) -> None:
    """A thread block per node and feature block. The GPU hands them out evenly."""
    tree = scan.tree
    pool = scan.pool
    slot = quotient(block_index(), scan.blocks.n_blocks)
    if slot >= state.count_summed(tree, pool, first_summed):
        return
    node = int32(state.summed_node(tree, pool, first_summed + slot))
    if not state.is_fused(tree, pool, node):
        return
    block = int32(block_index() - slot * scan.blocks.n_blocks)
    position = int32(block * BLOCK_COLUMNS + lane_index())
    first_bin = int32((thread_index() >> WARP_BITS) * SEGMENT_BINS)
    cells = dynamic_shared(rows.orders)
    layout = Layout(int32(lane_index() * COLUMN_RANKS + first_bin), cells + SCRATCH)
    # A thread has only 64 registers.
    gradients = cells + thread_index() * THREAD_CELLS
    hessians = gradients + SEGMENT_BINS
    missing = as_int32(Sums(0, 0))
    for sibling in range(int32(2 if first_summed + slot < tree.state.n_derived else 1)):
        place = place_of(scan, level, position, first_bin)
        if sibling == 0 or state.is_resummed(tree, pool, state.parent_of(tree, node)):
            sum_block(scan, rows, level, node, block)
            missing = as_int32(accumulate(cells, gradients, hessians))
        else:
            summed = Segment(gradients, hessians, missing, missing, False)
            missing = as_int32(derive(scan, level, node, place, summed, True))
        segment = Segment(gradients, hessians, missing, as_int32(state.total_of(tree, node)), False)
        keep(scan, level, node, place, segment, True)
        # The feature block's best candidate stands for its first group.
        at = block * BLOCK_GROUPS * scan.candidates.width + node - tree.state.first
        n_groups = min(BLOCK_GROUPS, scan.candidates.n_groups - block * BLOCK_GROUPS)
        if thread_index() > 0 and thread_index() < n_groups:
            scan.candidates.scores[at + thread_index() * scan.candidates.width] = NO_SPLIT
        column = open_column(scan, node, position) if place.is_used else -1
        propose(scan, node, column, at, segment, layout)
        node = int32(state.sibling_of(node))
