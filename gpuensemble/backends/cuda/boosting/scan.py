"""Accumulate each build's histogram, derive its sibling's, and find the best candidates of both.

A block takes a group of columns of one build.
"""

import numpy as np

from gpuensemble.backends.cuda.binning.encode import TILE_COLUMNS
from gpuensemble.backends.cuda.boosting import categorical
from gpuensemble.backends.cuda.boosting.candidates import BOTH_SETS, COLUMN_RANKS, total_of
from gpuensemble.backends.cuda.boosting.segments import (
    GROUP_COLUMNS,
    SEGMENT_BINS,
    THREADS,
    Column,
    Segment,
    first_bin,
    take_sums,
)
from gpuensemble.backends.cuda.boosting.split import (
    SCRATCH_CELLS,
    Layout,
    Scan,
    is_categorical,
    open_column,
    propose,
)
from gpuensemble.backends.cuda.boosting.state import (
    N_DERIVED,
    START,
    TILE_CELLS,
    built_node,
    count_builds,
    is_fused,
    sibling_of,
)
from gpuensemble.backends.cuda.boosting.subtraction import derive, keep, note_usage, place_of
from gpuensemble.backends.cuda.runtime.language import (
    ballot,
    block_count,
    block_index,
    int32,
    kernel,
    register_array,
    shared_array,
    thread_index,
    unrolled,
)
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.splits import N_BINS


def propose_sets(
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
    has_sets = ballot(is_categorical(scan, column)) != 0
    if has_sets:
        by_rank = categorical.rearrange(
            by_rank, scan.tree.terms, is_categorical(scan, column), ranks
        )
    best = propose(scan, node, column, at, by_rank, layout)
    if has_sets:
        out = scan.candidates.sets + at * BOTH_SETS
        categorical.write_sets(ranks, best // COLUMN_RANKS, best % N_BINS, out)


def scan_batch(scan: Scan, level: int, first_build: int) -> None:
    tree = scan.tree
    pool = scan.pool
    gradients = register_array(np.int64, SEGMENT_BINS)
    hessians = register_array(np.int64, SEGMENT_BINS)
    first_rank = int32(thread_index() % GROUP_COLUMNS * COLUMN_RANKS + first_bin())
    layout = Layout(first_rank, shared_array(np.int32, SCRATCH_CELLS))
    n_items = count_builds(tree, pool, first_build) * scan.candidates.n_groups
    for item in range(block_index(), n_items, block_count()):
        slot = item // scan.candidates.n_groups
        group = item - slot * scan.candidates.n_groups
        position = int32(group * GROUP_COLUMNS + thread_index() % GROUP_COLUMNS)
        node = built_node(tree, pool, first_build + slot)
        if is_fused(tree, pool, node):
            continue
        place = place_of(scan, level, position, int32(first_bin()))
        tile = slot * scan.tiles.n_tiles + position // TILE_COLUMNS
        built = Column(pool.built + tile * TILE_CELLS + position % TILE_COLUMNS, TILE_COLUMNS)
        segment = take_sums(built, place.is_used, gradients, hessians)
        if level == 0:
            note_usage(pool, place, segment)
            if item == 0 and thread_index() == 0:
                tree.nodes[record.GRADIENT] = segment.total.gradient
                tree.nodes[record.HESSIAN] = segment.total.hessian
        for sibling in range(2 if first_build + slot < tree.state[N_DERIVED] else 1):
            if sibling == 1:
                node = sibling_of(node)
                missing = derive(scan, level, node, place, segment, False)
                segment = Segment(gradients, hessians, missing, total_of(tree, node), True)
            keep(scan, level, node, place, segment, False)
            column = open_column(scan, node, position)
            at = group * scan.candidates.width + node - tree.state[START]
            if scan.options.has_sets:
                propose_sets(scan, node, column, at, segment, layout)
            else:
                propose(scan, node, column, at, segment, layout)


@kernel(threads=THREADS, registers=128)
def scan_histograms(scan: Scan, level: int, first_build: int) -> None:
    scan_batch(scan, level, first_build)


@kernel(threads=THREADS, registers=255)
def scan_with_options(scan: Scan, level: int, first_build: int) -> None:
    """The same with more registers, which sets and monotonic constraints need."""
    scan_batch(scan, level, first_build)
