"""Accumulate each build's histogram, derive its sibling's, and find the best candidates of both.

A block takes a group of columns of one build.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda import sets
from gpuensemble.backends.cuda.candidates import (
    BOTH_SETS,
    COLUMN_RANKS,
    Candidates,
    Options,
    Sums,
    is_open,
    minus,
    score_of,
    scoring_of,
    traits_of,
    write_details,
)
from gpuensemble.backends.cuda.encode import TILE_COLUMNS, Tiles
from gpuensemble.backends.cuda.frontier import (
    N_DERIVED,
    PARENTS_START,
    START,
    TILE_CELLS,
    Plan,
    Pool,
    Tree,
    built_node,
    count_builds,
    parent_of,
)
from gpuensemble.backends.cuda.jit.language import (
    Pointer,
    ballot,
    block_count,
    block_index,
    int32,
    kernel,
    register_array,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.ranking import Choice, best_in_block
from gpuensemble.backends.cuda.segments import (
    GROUP_COLUMNS,
    SEGMENT_BINS,
    THREADS,
    Column,
    Segment,
    derive_sibling,
    first_bin,
    left_of,
    store_segment,
    take_sums,
)
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.splits import N_BINS, NO_SPLIT


class Scan(NamedTuple):
    tree: Tree
    plan: Plan
    tiles: Tiles
    pool: Pool
    candidates: Candidates
    options: Options
    last_level: int


def open_column(scan: Scan, node: int, position: int) -> int:
    """The column at a position among the tree's, or -1 if the node has none to try there."""
    if position >= scan.tiles.n_columns:
        return -1
    column = scan.tiles.columns[position]
    return column if is_open(scan.tree, scan.plan, scan.candidates, node, column) else -1


def propose(scan: Scan, node: int, column: int, at: int, segment: Segment) -> int:
    """Record the block's best candidate at `at`, and return its rank within the group."""
    # Without missing values, leaving them out of the left side gives the same scores again.
    n_lows = 1 if segment.missing.hessian == 0 else 2
    if column < 0:
        n_lows = 0
    scoring = scoring_of(scan.tree, scan.plan, node, column, segment.total)
    first_rank = int32(thread_index() % GROUP_COLUMNS * COLUMN_RANKS + first_bin())
    own = Choice(NO_SPLIT, first_rank)
    left_out = Sums(0, 0)
    for low in range(n_lows):
        for k in unrolled(SEGMENT_BINS):
            left = minus(Sums(segment.gradients[k], segment.hessians[k]), left_out)
            score = score_of(scoring, scan.plan, scan.options, left)
            if score > own.score:
                own = Choice(score, int32(first_rank + low * N_BINS + k))
        left_out = segment.missing
    best = best_in_block(own).rank
    if best == own.rank:
        scan.candidates.scores[at] = own.score
        rank = column * COLUMN_RANKS + best % COLUMN_RANKS
        left = left_of(segment, best - first_rank)
        write_details(scan.candidates, at, rank, left, segment.missing)
    return best


def propose_sets(scan: Scan, node: int, column: int, at: int, segment: Segment) -> None:
    """The same for a group that may have categorical columns. The segment is left unchanged."""
    gradients = register_array(np.int64, SEGMENT_BINS)
    hessians = register_array(np.int64, SEGMENT_BINS)
    ranks = register_array(np.int32, SEGMENT_BINS)
    for k in unrolled(SEGMENT_BINS):
        gradients[k] = segment.gradients[k]
        hessians[k] = segment.hessians[k]
    by_rank = Segment(gradients, hessians, segment.missing, segment.total)
    is_categorical = column >= 0 and traits_of(scan.plan, column)[record.IS_CATEGORICAL] != 0
    # Every warp has lanes on all the group's columns, so the whole block agrees.
    has_sets = ballot(is_categorical) != 0
    if has_sets:
        by_rank = sets.rearrange(by_rank, scan.tree.terms, is_categorical, ranks)
    best = propose(scan, node, column, at, by_rank)
    if has_sets:
        out = scan.candidates.sets + at * BOTH_SETS
        sets.write_sets(ranks, best // COLUMN_RANKS, best % N_BINS, out)


def column_in(histograms: Pointer, tiles: Tiles, slot: int, position: int) -> Column:
    tile = slot * tiles.n_tiles + position // TILE_COLUMNS
    return Column(histograms + tile * TILE_CELLS + position % TILE_COLUMNS, TILE_COLUMNS)


def scan_batch(scan: Scan, level: int, first_build: int) -> None:
    tree = scan.tree
    pool = scan.pool
    gradients = register_array(np.int64, SEGMENT_BINS)
    hessians = register_array(np.int64, SEGMENT_BINS)
    n_items = count_builds(tree, pool, first_build) * scan.candidates.n_groups
    for item in range(block_index(), n_items, block_count()):
        slot = item // scan.candidates.n_groups
        group = item - slot * scan.candidates.n_groups
        position = int32(group * GROUP_COLUMNS + thread_index() % GROUP_COLUMNS)
        build = first_build + slot
        index = int32(built_node(tree, pool, build) - tree.state[START])
        segment = take_sums(column_in(pool.built, scan.tiles, slot, position), gradients, hessians)
        if level == 0 and item == 0 and thread_index() == 0:
            tree.nodes[record.GRADIENT] = segment.total.gradient
            tree.nodes[record.HESSIAN] = segment.total.hessian
        for sibling in range(2 if build < tree.state[N_DERIVED] else 1):
            if sibling == 1:
                parent = parent_of(tree, tree.state[START] + index) - tree.state[PARENTS_START]
                slot = (level - 1) % 2 * pool.n_kept + parent
                segment = derive_sibling(column_in(pool.kept, scan.tiles, slot, position), segment)
                index ^= 1
            if level < scan.last_level and index < pool.n_kept:
                slot = level % 2 * pool.n_kept + index
                store_segment(column_in(pool.kept, scan.tiles, slot, position), segment)
            node = tree.state[START] + index
            column = open_column(scan, node, position)
            at = group * scan.candidates.width + index
            if scan.options.has_sets:
                propose_sets(scan, node, column, at, segment)
            else:
                propose(scan, node, column, at, segment)


@kernel(threads=THREADS, registers=128)
def scan_histograms(scan: Scan, level: int, first_build: int) -> None:
    scan_batch(scan, level, first_build)


@kernel(threads=THREADS, registers=255)
def scan_with_options(scan: Scan, level: int, first_build: int) -> None:
    """The same with more registers, which sets and monotonic constraints need."""
    scan_batch(scan, level, first_build)
