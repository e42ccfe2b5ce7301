"""Accumulate each build's histogram, derive its sibling's, and find the best candidates of both.

A block takes a *group* of columns of one build, and a thread a *segment* of one column's bins.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.encode import TILE_COLUMNS, Tiles
from gpuensemble.backends.cuda.frontier import (
    BIN_CELLS,
    N_DERIVED,
    PARENTS_START,
    START,
    STOP,
    TILE_CELLS,
    Pool,
    Tree,
    built_node,
    count_builds,
)
from gpuensemble.backends.cuda.jit.language import (
    WARP,
    Pointer,
    block_count,
    block_index,
    int32,
    kernel,
    register_array,
    shared_array,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.ranking import Choice, best_in_block
from gpuensemble.backends.cuda.threads import (
    lane_index,
    warp_count,
    warp_index,
    warp_prefix,
)
from gpuensemble.backends.rules import splits
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw
from gpuensemble.backends.rules.splits import KEY, LAST_BIN, N_BINS, NO_SPLIT, NODE_FIELDS

GROUP_COLUMNS = 8
SEGMENT_BINS = 8
N_SEGMENTS = N_BINS // SEGMENT_BINS
THREADS = GROUP_COLUMNS * N_SEGMENTS

# Fields of `Candidates.details`.
RANK = 0  # (position among the tree's columns * 2 + low) * N_BINS + high: the lowest wins a tie
LEFT_GRADIENT = 1
LEFT_HESSIAN = 2
MISSING_HESSIAN = 3
DETAIL_FIELDS = 4
COLUMN_RANKS = 2 * N_BINS


class Candidates(NamedTuple):
    """The best candidate of each group of columns, for each node of the frontier."""

    scores: Pointer  # float64 (n_groups, width)
    details: Pointer  # int64 (n_groups, width, DETAIL_FIELDS)
    last_draws: Pointer | None  # int64 (width,): a node considers the columns that draw no more
    n_groups: int
    width: int


class Sums(NamedTuple):
    gradient: int
    hessian: int


class Segment(NamedTuple):
    """A thread's part of a cumulative histogram."""

    gradients: Pointer  # in registers, like `hessians`
    hessians: Pointer
    missing: Sums  # of the whole column, like `total`
    total: Sums


@kernel(threads=256)
def choose_columns(tree: Tree, tiles: Tiles, last_draws: Pointer, n_wanted: int) -> None:
    """A warp per node bisects for a bound that exactly `n_wanted` of its draws do not exceed."""
    width = tree.state[STOP] - tree.state[START]
    for index in range(warp_index(), width, warp_count()):
        key = tree.nodes[(tree.state[START] + index) * NODE_FIELDS + KEY]
        low = 0
        high = DRAW_RANGE
        bound = 0
        n_within = 0
        while n_within != n_wanted:
            bound = (low + high) >> 1
            n_within = 0
            for position in range(lane_index(), tiles.n_columns, WARP):
                n_within += draw(key, tiles.columns[position]) <= bound
            n_within = warp_prefix(n_within).total
            if n_within > n_wanted:
                high = bound
            else:
                low = bound + 1
        if lane_index() == 0:
            last_draws[index] = bound


def first_bin() -> int:
    return thread_index() // GROUP_COLUMNS * SEGMENT_BINS


def sums_at(column: Pointer, bin_: int) -> Sums:
    return Sums(column[bin_ * BIN_CELLS], column[bin_ * BIN_CELLS + TILE_COLUMNS])


def store_sums(column: Pointer, bin_: int, gradient: int, hessian: int) -> None:
    column[bin_ * BIN_CELLS] = gradient
    column[bin_ * BIN_CELLS + TILE_COLUMNS] = hessian


def plus(a: Sums, b: Sums) -> Sums:
    return Sums(a.gradient + b.gradient, a.hessian + b.hessian)


def minus(a: Sums, b: Sums) -> Sums:
    return Sums(a.gradient - b.gradient, a.hessian - b.hessian)


def take_built(column: Pointer, gradients: Pointer, hessians: Pointer) -> Segment:
    """Accumulate a built histogram into registers, and leave zeros for the next batch."""
    # One entry per thread, and after them each column's missing bin.
    gradient_sums = shared_array(np.int64, THREADS + GROUP_COLUMNS)
    hessian_sums = shared_array(np.int64, THREADS + GROUP_COLUMNS)
    thread = thread_index()
    running = Sums(0, 0)
    for k in unrolled(SEGMENT_BINS):
        running = plus(running, sums_at(column, first_bin() + k))
        gradients[k] = running.gradient
        hessians[k] = running.hessian
    for k in unrolled(SEGMENT_BINS):
        store_sums(column, first_bin() + k, 0, 0)
    gradient_sums[thread] = running.gradient
    hessian_sums[thread] = running.hessian
    if thread < GROUP_COLUMNS:
        gradient_sums[THREADS + thread] = gradients[0]
        hessian_sums[THREADS + thread] = hessians[0]
    sync_block()
    before = Sums(0, 0)
    total = Sums(0, 0)
    for other in range(thread % GROUP_COLUMNS, THREADS, GROUP_COLUMNS):
        if other == thread:
            before = total
        total = plus(total, Sums(gradient_sums[other], hessian_sums[other]))
    at = THREADS + thread % GROUP_COLUMNS
    missing = Sums(gradient_sums[at], hessian_sums[at])
    sync_block()
    for k in unrolled(SEGMENT_BINS):
        gradients[k] += before.gradient
        hessians[k] += before.hessian
    return Segment(gradients, hessians, missing, total)


def derive_sibling(parent: Pointer, built: Segment) -> Segment:
    """Subtract a segment from its parent's, in place."""
    for k in unrolled(SEGMENT_BINS):
        both = sums_at(parent, first_bin() + k)
        built.gradients[k] = both.gradient - built.gradients[k]
        built.hessians[k] = both.hessian - built.hessians[k]
    missing = minus(sums_at(parent, 0), built.missing)
    total = minus(sums_at(parent, LAST_BIN), built.total)
    return Segment(built.gradients, built.hessians, missing, total)


def left_of(segment: Segment, rank: int) -> Sums:
    """The sums that go left under one of a segment's candidates, ranked from its first."""
    left = Sums(0, 0)
    # Registers cannot be indexed at run time. With `==` the compiler would try, and spill them.
    for k in unrolled(SEGMENT_BINS):
        if k <= rank % N_BINS:
            left = Sums(segment.gradients[k], segment.hessians[k])
    if rank >= N_BINS:
        return minus(left, segment.missing)
    return left


def propose(
    tree: Tree, tiles: Tiles, candidates: Candidates, index: int, position: int, segment: Segment
) -> None:
    """Record the block's best candidate for node `index` of the frontier."""
    # Without missing values, leaving them out of the left side gives the same scores again.
    n_lows = 1 if segment.missing.hessian == 0 else 2
    if position >= tiles.n_columns:
        n_lows = 0
    elif candidates.last_draws is not None:
        key = tree.nodes[(tree.state[START] + index) * NODE_FIELDS + KEY]
        if draw(key, tiles.columns[position]) > candidates.last_draws[index]:
            n_lows = 0
    first_rank = int32(thread_index() % GROUP_COLUMNS * COLUMN_RANKS + first_bin())
    own = Choice(NO_SPLIT, first_rank)
    left_out = Sums(0, 0)
    for low in range(n_lows):
        for k in unrolled(SEGMENT_BINS):
            left = minus(Sums(segment.gradients[k], segment.hessians[k]), left_out)
            score = splits.split_score(
                to_float(left.gradient),
                to_float(left.hessian),
                to_float(segment.total.gradient),
                to_float(segment.total.hessian),
                tree.terms[splits.LAMBDA],
                tree.terms[splits.ALPHA],
                tree.terms[splits.MIN_HESSIAN],
            )
            if score > own.score:
                own = Choice(score, int32(first_rank + low * N_BINS + k))
        left_out = segment.missing
    if best_in_block(own).rank == own.rank:
        group = position // GROUP_COLUMNS
        at = group * candidates.width + index
        candidates.scores[at] = own.score
        details = candidates.details + at * DETAIL_FIELDS
        details[RANK] = group * GROUP_COLUMNS * COLUMN_RANKS + own.rank
        left = left_of(segment, own.rank - first_rank)
        details[LEFT_GRADIENT] = left.gradient
        details[LEFT_HESSIAN] = left.hessian
        details[MISSING_HESSIAN] = segment.missing.hessian


@kernel(threads=THREADS, registers=128)
def scan_histograms(
    tree: Tree,
    tiles: Tiles,
    pool: Pool,
    candidates: Candidates,
    last_level: int,
    level: int,
    first_build: int,
) -> None:
    gradients = register_array(np.int64, SEGMENT_BINS)
    hessians = register_array(np.int64, SEGMENT_BINS)
    size = tiles.n_tiles * TILE_CELLS
    n_items = count_builds(tree, pool, first_build) * candidates.n_groups
    for item in range(block_index(), n_items, block_count()):
        slot = item // candidates.n_groups
        group = item - slot * candidates.n_groups
        position = int32(group * GROUP_COLUMNS + thread_index() % GROUP_COLUMNS)
        column = position // TILE_COLUMNS * TILE_CELLS + position % TILE_COLUMNS
        build = first_build + slot
        index = int32(built_node(tree, build) - tree.state[START])
        segment = take_built(pool.built + slot * size + column, gradients, hessians)
        if level == 0 and item == 0 and thread_index() == 0:
            tree.nodes[splits.GRADIENT] = segment.total.gradient
            tree.nodes[splits.HESSIAN] = segment.total.hessian
        for sibling in range(2 if build < tree.state[N_DERIVED] else 1):
            if sibling == 1:
                parent = tree.parents[build] - tree.state[PARENTS_START]
                above = pool.kept + ((level - 1) % 2 * pool.n_kept + parent) * size
                segment = derive_sibling(above + column, segment)
                index ^= 1
            if level < last_level and index < pool.n_kept:
                kept = pool.kept + (level % 2 * pool.n_kept + index) * size
                for k in unrolled(SEGMENT_BINS):
                    store_sums(kept + column, first_bin() + k, gradients[k], hessians[k])
            propose(tree, tiles, candidates, index, position, segment)
