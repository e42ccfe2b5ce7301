"""Searching and splitting a node of a dense matrix."""

import numpy as np

from gpuensemble.aliases import Int
from gpuensemble.backends.cpu.forest import histogram, split, state
from gpuensemble.backends.cpu.forest.matrix import SHORT_ROW_BYTES, DenseMatrix, bin_at
from gpuensemble.backends.cpu.forest.partition import partition_by_lane
from gpuensemble.backends.cpu.forest.state import LANES, ForestState, OpenNode, Splitter
from gpuensemble.backends.cpu.forest.wide import search_wide_group
from gpuensemble.backends.cpu.runtime import intrinsics as simd
from gpuensemble.backends.cpu.runtime.intrinsics import get, lane, load, prefetch, put, splat
from gpuensemble.backends.cpu.runtime.jit import routine
from gpuensemble.backends.rules.ops import maximum, minimum, to_int, where
from gpuensemble.backends.rules.sampling import column_at
from gpuensemble.backends.rules.splits import N_BINS, goes_left

# Up to this many items, ranking their bin indices is cheaper than scanning or marking all bins.
MAX_COMPARED = 128
COMPARED_PER_WIDE_LANE = 12
# A table of more cuts than this does not stay in the cache, so the first steps of a binary search
# in it are prefetched.
MOST_CACHED_CUTS = 1 << 16
PREFETCHED_STEPS = 3
LANE_BYTES = 2 * LANES


def prefetch_row(matrix: DenseMatrix, row: int) -> None:
    prefetch(matrix.data, row * matrix.row_step * matrix.itemsize)


def gather_group(forest: ForestState, matrix: DenseMatrix, node: OpenNode) -> int:
    """Gather the bin indices of the node's next feature group, and return its size.

    Spare lanes repeat its last column.
    """
    plan, scratch, progress, items = forest.plan, forest.scratch, node.progress, node.items
    n_lanes = minimum(LANES, split.positions_left(forest, node.n_rows, progress))
    positions = progress.position + minimum(load(state.LANE_NUMBERS, 0, LANES), n_lanes - 1)
    progress.position += n_lanes
    columns = column_at(node.key, positions, plan.n_tree_columns, plan.n_node_columns)
    features = simd.gather(forest.trees.columns[node.tree], columns)
    put(scratch.positions[node.thread], 0, positions)
    put(scratch.features[node.thread], 0, features)

    out, row_step, size = scratch.bins[node.thread], matrix.row_step, matrix.itemsize
    offsets, picks = features * matrix.column_step, scratch.slots[node.thread]
    # A short row is one register, from which a single shuffle picks both bytes of every lane.
    is_short = matrix.column_step == 1 and row_step * size <= SHORT_ROW_BYTES
    put(picks, 0, simd.to_uint16(offsets * size * 0x101 + (size - 1) * 0x100))
    put(picks, LANES, splat(np.uint16((1 << 8 * size) - 1), LANES))
    for i in range(node.n_rows):
        ahead = items[i + state.PREFETCH_ITEMS].row * row_step + lane(offsets, 0)
        prefetch(matrix.data, ahead * size)
        at = items[i].row * row_step
        if is_short:
            # LLVM sees the shuffle only if its indices and the mask are loaded within the loop.
            order = load(picks.view(np.uint8), 0, LANE_BYTES)
            picked = simd.look_up(load(matrix.data, at * size, SHORT_ROW_BYTES), order)
            put(out, i * LANES, simd.as_pairs(picked) & load(picks, LANES, LANES))
        elif size == 1:
            for j in range(LANES):
                put(out, i * LANES + j, get(matrix.data, at + lane(offsets, j)))
        else:
            for j in range(LANES):
                put(out, i * LANES + j, get(matrix.wide_data, at + lane(offsets, j)))
    split.spend(forest, node.thread, node.n_rows * plan.n_outputs)
    return n_lanes


def add_to_left(cells: np.ndarray, n_planes: int, plane: int, amounts: Int) -> None:
    cell = (split.LEFT_SLOT * n_planes + plane) * LANES
    put(cells, cell, load(cells, cell, LANES) + amounts)


@routine
def cut_at_random(forest: ForestState, node: OpenNode) -> None:
    """Draw each lane's cut, and sum the items on its left. The scan needs no more than that."""
    plan, scratch, thread, n_planes = forest.plan, forest.scratch, node.thread, node.n_planes
    bins, cells, plane_of = (
        scratch.bins[thread],
        scratch.histogram[thread],
        scratch.plane_of[thread],
    )
    before, lasts = histogram.value_range(bins, node.n_rows)
    first, last = to_int(before) + 1, to_int(lasts)
    at = simd.gather(forest.bins.start, load(scratch.features[thread], 0, LANES))
    for part in range(1, 1 << PREFETCHED_STEPS if len(forest.bins.below) > MOST_CACHED_CUTS else 0):
        entries = at + first - 1 + ((last - first) * part >> PREFETCHED_STEPS)
        for j in range(LANES):
            prefetch(forest.bins.below, lane(entries, j))
    positions = load(scratch.positions[thread], 0, LANES)
    low, high = split.draw_cuts(forest, node, 0, positions, at, first, last)
    lows, highs = simd.to_uint16(low), simd.to_uint16(high)
    weights = amounts = n_rows = splat(0, LANES)
    for i in range(node.n_rows):
        is_left, item = goes_left(load(bins, i * LANES, LANES), lows, highs), node.items[i]
        weights = where(is_left, weights + item.weight, weights)
        amounts = where(is_left, amounts + item.amount, amounts)
        if plan.min_rows_leaf > 1:
            n_rows = where(is_left, n_rows + 1, n_rows)
        if plan.n_channels > 1:
            add_to_left(cells, n_planes, get(plane_of, item.channel), amounts)
            amounts = splat(0, LANES)
            for output in range(1, plan.n_outputs):
                amount = histogram.amount_of(forest, node.tree, node.exponent, item.row, output)
                plane = plane_of[forest.rows.channels[item.row, output]]
                add_to_left(cells, n_planes, plane, where(is_left, amount, 0))
    add_to_left(cells, n_planes, state.WEIGHT_PLANE, weights)
    add_to_left(cells, n_planes, get(plane_of, 0), amounts)
    add_to_left(cells, n_planes, n_planes - 1, n_rows)


def search_group(splitter: Splitter, node: OpenNode, n_lanes: int) -> None:
    forest, scratch, n = splitter.forest, splitter.forest.scratch, node.n_rows
    bins, slots = scratch.bins[node.thread], scratch.slots[node.thread]
    n_slots, is_ranked = split.RIGHT_SLOT + 1, False
    if forest.plan.is_random:
        cut_at_random(forest, node)
    else:
        for j in range(LANES):
            n_slots = maximum(n_slots, split.count_bins(forest, scratch.features[node.thread, j]))
        most_compared = MAX_COMPARED + where(n_slots > N_BINS, COMPARED_PER_WIDE_LANE * n_lanes, 0)
        if n < n_slots and n <= most_compared:
            histogram.rank_by_comparing(bins, n, slots)
            n_slots, is_ranked = n + 1, True
        elif n_slots > N_BINS:
            search_wide_group(splitter, node, n_lanes)
            return
        histogram.fill_histogram(forest, node, slots if is_ranked else bins, (1 << n_lanes) - 1)
    features = load(scratch.features[node.thread], 0, LANES)
    gains, choices = split.scan(splitter, node, features, n_slots)
    winner = split.take_best(forest, node, n_lanes, gains, choices)
    if winner >= 0 and is_ranked:
        split.restore_high(forest, node, winner, n)


def try_columns(splitter: Splitter, node: OpenNode) -> None:
    while split.goes_on(splitter.forest, node):
        search_group(splitter, node, gather_group(splitter.forest, splitter.matrix, node))


def gather_winner(forest: ForestState, matrix: DenseMatrix, node: OpenNode) -> None:
    """Put the best column's bin indices in the first lane."""
    out, offset = forest.scratch.bins[node.thread], node.progress.best.feature * matrix.column_step
    for i in range(node.n_rows):
        simd.keep_scalar()
        put(out, i * LANES, bin_at(matrix, node.items[i].row * matrix.row_step + offset))


def apply_split(forest: ForestState, matrix: DenseMatrix, node: OpenNode) -> None:
    # The last feature group's bin indices are still at hand.
    j = node.progress.best.position - forest.scratch.positions[node.thread, 0]
    if j < 0:
        gather_winner(forest, matrix, node)
    partition_by_lane(forest, node, maximum(j, 0))
