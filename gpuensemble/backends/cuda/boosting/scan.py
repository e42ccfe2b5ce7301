"""Accumulate a summed node's histogram, derive its sibling's, and find the best candidates of both.

A thread block takes one feature group of one node. A level keeps its cumulative histograms for the
next to subtract from. There a narrow node's two sums share a cell, and unused bins are left out.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.binning.encode import BIN_CELLS, BLOCK_CELLS, BLOCK_COLUMNS
from gpuensemble.backends.cuda.boosting import categorical, state
from gpuensemble.backends.cuda.boosting.candidates import (
    SCRATCH_CELLS,
    Layout,
    Scan,
    is_categorical,
    open_column,
    propose,
)
from gpuensemble.backends.cuda.boosting.segments import (
    GROUP_COLUMNS,
    N_SEGMENTS,
    SEGMENT_BINS,
    THREADS,
    Column,
    Segment,
    first_bin,
    take_sums,
)
from gpuensemble.backends.cuda.boosting.state import Pool, Sums
from gpuensemble.backends.cuda.runtime.language import (
    Pointer,
    ballot,
    block_count,
    block_index,
    int32,
    kernel,
    quotient,
    register_array,
    shared_array,
    thread_index,
    unrolled,
)
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.record import CANDIDATE_BITSETS
from gpuensemble.backends.rules.splits import N_BINS


class Place(NamedTuple):
    """A thread's segment of the histograms."""

    position: int  # of its column among the tree's
    first_bin: int
    is_used: bool  # whether any row of the tree lies in its bins or later ones


def usage_flag(pool: Pool, position: int, first_bin: int) -> Pointer:
    segment = quotient(position, BLOCK_COLUMNS) * N_SEGMENTS + quotient(first_bin, SEGMENT_BINS)
    return pool.used + segment * BLOCK_COLUMNS + (position & (BLOCK_COLUMNS - 1))


def place_of(scan: Scan, level: int, position: int, first_bin: int) -> Place:
    is_used = level == 0 or first_bin == 0 or usage_flag(scan.pool, position, first_bin)[0]
    return Place(position, first_bin, is_used and position < scan.blocks.n_columns)


def note_usage(pool: Pool, place: Place, root: Segment) -> None:
    """Each thread answers for the segment after its own."""
    following = place.first_bin + SEGMENT_BINS
    if following < N_SEGMENTS * SEGMENT_BINS:
        is_used = root.hessians[SEGMENT_BINS - 1] != root.total.hessian
        usage_flag(pool, place.position, following)[0] = is_used


def kept_column(scan: Scan, level: int, index: int, position: int) -> Pointer:
    slot = (level & 1) * scan.pool.n_kept + index
    block = slot * scan.blocks.n_blocks + quotient(position, BLOCK_COLUMNS)
    return scan.pool.kept + block * BLOCK_CELLS + (position & (BLOCK_COLUMNS - 1))


def keep(
    scan: Scan, level: int, node: int, place: Place, segment: Segment, fits_int32: bool
) -> None:
    """Store a segment, if the next level will want it."""
    index = node - scan.tree.state.first
    has_slot = level < scan.last_level and index < scan.pool.n_kept
    if not (has_slot and place.is_used) or state.is_resummed(scan.tree, scan.pool, node):
        return
    cells = kept_column(scan, level, index, place.position) + place.first_bin * BIN_CELLS
    is_packed = fits_int32 or state.is_narrow(scan.tree, scan.pool, node)
    for k in unrolled(SEGMENT_BINS):
        if is_packed:
            cells[k * BIN_CELLS] = state.pair_of(segment.gradients[k], segment.hessians[k])
        else:
            cells[k * BIN_CELLS] = segment.gradients[k]
            cells[k * BIN_CELLS + BLOCK_COLUMNS] = segment.hessians[k]


def kept_sums(cells: Pointer, bin_: int, is_packed: bool) -> Sums:
    first = cells[bin_ * BIN_CELLS]
    if is_packed:
        return Sums(to_int(int32(first)), first >> 32)
    return Sums(first, cells[bin_ * BIN_CELLS + BLOCK_COLUMNS])


def derive(
    scan: Scan, level: int, node: int, place: Place, sibling: Segment, fits_int32: bool
) -> Sums:
    """Turn a sibling's sums into the node's, by way of their parent's. Returns its `missing`."""
    tree = scan.tree
    parent = state.parent_of(tree, node)
    cells = kept_column(scan, level - 1, parent - tree.state.first_parent, place.position)
    is_packed = fits_int32 or state.is_narrow(tree, scan.pool, parent)
    both = state.total_of(tree, parent)
    for k in unrolled(SEGMENT_BINS):
        if place.is_used:
            both = kept_sums(cells, place.first_bin + k, is_packed)
        sibling.gradients[k] = both.gradient - sibling.gradients[k]
        sibling.hessians[k] = both.hessian - sibling.hessians[k]
    if place.position >= scan.blocks.n_columns:
        return Sums(0, 0)
    return state.minus(kept_sums(cells, 0, is_packed), sibling.missing)


def propose_with_categories(
    scan: Scan, node: int, column: int, at: int, segment: Segment, layout: Layout
) -> None:
    """`propose` for a group that may have categorical columns. The segment is left unchanged."""
    gradients = register_array(np.int64, SEGMENT_BINS)
    hessians = register_array(np.int64, SEGMENT_BINS)
    ranks = register_array(np.int32, SEGMENT_BINS)
    for k in unrolled(SEGMENT_BINS):
        gradients[k] = segment.gradients[k]
        hessians[k] = segment.hessians[k]
    by_rank = Segment(gradients, hessians, segment.missing, segment.total, True)
    # Every warp has lanes on all the group's columns, so the whole block agrees.
    has_categories = ballot(is_categorical(scan, column)) != 0
    if has_categories:
        by_rank = categorical.rearrange(
            by_rank, scan.tree.penalties, is_categorical(scan, column), ranks
        )
    best = propose(scan, node, column, at, by_rank, layout)
    if has_categories:
        out = scan.candidates.bitsets + at * CANDIDATE_BITSETS
        categorical.write_bitsets(ranks, best // state.COLUMN_RANKS, best % N_BINS, out)


def scan_batch(scan: Scan, level: int, first_summed: int) -> None:
    tree = scan.tree
    pool = scan.pool
    gradients = register_array(np.int64, SEGMENT_BINS)
    hessians = register_array(np.int64, SEGMENT_BINS)
    first_rank = int32(thread_index() % GROUP_COLUMNS * state.COLUMN_RANKS + first_bin())
    layout = Layout(first_rank, shared_array(np.int32, SCRATCH_CELLS))
    n_items = state.count_summed(tree, pool, first_summed) * scan.candidates.n_groups
    for item in range(block_index(), n_items, block_count()):
        slot = item // scan.candidates.n_groups
        group = item - slot * scan.candidates.n_groups
        position = int32(group * GROUP_COLUMNS + thread_index() % GROUP_COLUMNS)
        node = state.summed_node(tree, pool, first_summed + slot)
        if state.is_fused(tree, pool, node):
            continue
        place = place_of(scan, level, position, int32(first_bin()))
        block = slot * scan.blocks.n_blocks + position // BLOCK_COLUMNS
        summed = Column(pool.summed + block * BLOCK_CELLS + position % BLOCK_COLUMNS, BLOCK_COLUMNS)
        segment = take_sums(summed, place.is_used, gradients, hessians)
        if level == 0:
            note_usage(pool, place, segment)
            if item == 0 and thread_index() == 0:
                tree.nodes[0].gradient = segment.total.gradient
                tree.nodes[0].hessian = segment.total.hessian
        for sibling in range(2 if first_summed + slot < tree.state.n_derived else 1):
            if sibling == 1:
                node = state.sibling_of(node)
                missing = derive(scan, level, node, place, segment, False)
                segment = Segment(gradients, hessians, missing, state.total_of(tree, node), True)
            keep(scan, level, node, place, segment, False)
            column = open_column(scan, node, position)
            at = group * scan.candidates.width + node - tree.state.first
            if scan.options.has_categories:
                propose_with_categories(scan, node, column, at, segment, layout)
            else:
                propose(scan, node, column, at, segment, layout)


@kernel(threads=THREADS, registers=128)
def scan_histograms(scan: Scan, level: int, first_summed: int) -> None:
    scan_batch(scan, level, first_summed)


@kernel(threads=THREADS, registers=255)
def scan_with_options(scan: Scan, level: int, first_summed: int) -> None:
    """The same with more registers, which categories and monotonic constraints need."""
    scan_batch(scan, level, first_summed)
