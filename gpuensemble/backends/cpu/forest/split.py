"""Finding each frontier node's best split. Its items are partitioned at once, while in the cache.

A thread stops when it has spent its budget, even within a node, so that Python can answer Ctrl-C.
The next run takes each task up where it stopped.
"""

import numpy as np

from gpuensemble.aliases import Float, Int
from gpuensemble.backends.cpu.forest import state
from gpuensemble.backends.cpu.forest.histogram import assign_planes, rescale_items
from gpuensemble.backends.cpu.forest.partition import write_pending_threshold
from gpuensemble.backends.cpu.forest.state import LANES, ForestState, OpenNode, Splitter
from gpuensemble.backends.cpu.runtime import intrinsics
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, lane, load, prefetch, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.rules.impurity import allowed_gain, in_common_unit
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, to_int, where
from gpuensemble.backends.rules.splits import MISSING_BIN, NO_SPLIT
from gpuensemble.backends.rules.thresholds import last_bin_below, random_low, random_point

# A random splitter's slots for values.
LEFT_SLOT, RIGHT_SLOT = 1, 2
# While a node is searched, this many rows are prefetched for the one that lies this far ahead.
PREFETCHED_ROWS = 8
NODES_AHEAD = 2


def count_tried(forest: ForestState, n_rows: int) -> int:
    """The positions that are all tried. Past them, the first that has a candidate wins."""
    # With two rows, every candidate has the same gain.
    return where(n_rows > 2, forest.plan.n_node_columns, 0)


def positions_left(forest: ForestState, n_rows: int, progress: np.record) -> int:
    """How many of those positions are to come, or else of the further ones that may be needed."""
    if progress.position < count_tried(forest, n_rows):
        return count_tried(forest, n_rows) - progress.position
    return where(progress.best.gain >= 0, 0, forest.plan.n_tree_columns - progress.position)


def goes_on(forest: ForestState, node: OpenNode) -> bool:
    has_budget = forest.scratch.threads[node.thread].budget > 0
    return has_budget and positions_left(forest, node.n_rows, node.progress) > 0


def spend(forest: ForestState, thread: int, work: int) -> None:
    forest.scratch.threads[thread].budget -= work


def count_bins(forest: ForestState, feature: int) -> int:
    return get(forest.bins.start, feature + 1) - get(forest.bins.start, feature) + 2


def draw_cuts(
    forest: ForestState, node: OpenNode, j: int, position: Int, at: Int, first: Int, last: Int
) -> tuple[Int, Int]:
    """A random splitter's `low` and `high`, given the node's extreme bins of values.

    The last four arguments are lane j's, or vectors for all lanes. `at` is as in the rules.
    """
    has_range = first < last
    # A lane without a range reads the tables' first entries instead.
    at, first, last = where(has_range, at, 0), where(has_range, first, 1), where(has_range, last, 2)
    point = random_point(forest.bins, at, first, last, node.key, position)
    high = where(has_range, last_bin_below(forest.bins, at, first, last, point), MISSING_BIN)
    put(forest.scratch.points[node.thread], j, point)
    put(forest.scratch.highs[node.thread], j, high)
    return where(has_range, random_low(node.key, position), MISSING_BIN), high


def scan(splitter: Splitter, node: OpenNode, features: Int, n_slots: int) -> tuple[Float, Int]:
    """Each lane's best gain, and its slot times two plus its `low`. Clears the histogram."""
    forest, scratch, n_planes = splitter.forest, splitter.forest.scratch, node.n_planes
    histogram, running = scratch.histogram[node.thread], scratch.running[node.thread]
    totals, slot_words = scratch.plane_totals[node.thread], n_planes * LANES
    min_weight, min_rows = forest.trees.min_weight[node.tree], forest.plan.min_rows_leaf
    weight, counts_rows = get(totals, state.WEIGHT_PLANE), min_rows > 1
    best, best_choice = splat(NO_SPLIT, LANES), splat(0, LANES)
    # Without missing values, sending them right is the same candidate as sending them left.
    has_missing = count(load(histogram, 0, LANES) > 0) > 0
    for low in range(1 - has_missing, 2):
        left_weight = left_rows = splat(0, LANES)
        for plane in range(1, n_planes):
            put(running, plane * LANES, splat(0, LANES))
        for slot in range(low, n_slots - (not has_missing)):
            at = slot * slot_words
            left_weight = left_weight + load(histogram, at, LANES)
            right_weight = weight - left_weight
            weights = to_float(maximum(left_weight, 1)), to_float(maximum(right_weight, 1))
            terms = splat(0.0, LANES)
            for plane in range(1, n_planes - counts_rows):
                cell = plane * LANES
                left = load(running, cell, LANES) + load(histogram, at + cell, LANES)
                put(running, cell, left)
                sums = to_float(left), to_float(get(totals, plane) - left)
                terms = terms + splitter.term(sums[0], sums[1], weights[0], weights[1])
            fewer = splat(1, LANES)
            if counts_rows:
                left_rows = left_rows + load(histogram, at + slot_words - LANES, LANES)
                fewer = minimum(left_rows, node.n_rows - left_rows)
            gain = splitter.finish(terms, weights[0], weights[1])
            gain = allowed_gain(
                gain, minimum(left_weight, right_weight), fewer, min_weight, min_rows
            )
            gain = splitter.constrain(forest, node, features, left_weight, gain)
            best_choice = where(gain > best, 2 * slot + low, best_choice)
            best = maximum(gain, best)
    for cell in range(0, n_slots * slot_words, LANES):
        put(histogram, cell, splat(0, LANES))
    spend(forest, node.thread, n_slots * n_planes)
    return best, best_choice


def take_best(forest: ForestState, node: OpenNode, n_lanes: int, gains: Float, choices: Int) -> int:
    """Keep the best of a scan's candidates if it beats the node's. Returns its lane, or else -1.

    The best splitter's `high` is left as a slot.
    """
    scratch, thread, best = forest.scratch, node.thread, node.progress.best
    is_further = scratch.positions[thread, 0] >= count_tried(forest, node.n_rows)
    best_gain, winner = best.gain, -1
    for j in range(n_lanes):
        wins = (lane(gains, j) > best_gain) & ~(is_further & (best_gain >= 0))
        winner = where(wins, j, winner)
        best_gain = where(wins, lane(gains, j), best_gain)
    if winner >= 0:
        best.gain, best.feature = best_gain, scratch.features[thread, winner]
        best.position = scratch.positions[thread, winner]
        best.low, best.high = lane(choices, winner) & 1, lane(choices, winner) >> 1
        if forest.plan.is_random:
            best.low = random_low(node.key, best.position)
            best.high, best.point = scratch.highs[thread, winner], scratch.points[thread, winner]
    return winner


def restore_high(forest: ForestState, node: OpenNode, j: int, n: int) -> None:
    """Turn the best `high` from a slot into the bin that has it among the n of lane j."""
    bins, slots = forest.scratch.bins[node.thread], forest.scratch.slots[node.thread]
    slot = high = node.progress.best.high
    for i in range(j, n * LANES, LANES):
        intrinsics.keep_scalar()
        high = where(get(slots, i) == slot, get(bins, i), high)
    node.progress.best.high = high


def look_ahead(splitter: Splitter, items: np.ndarray, number: int, last: int) -> None:
    """A small node would spend much of its time waiting for its items and then for their rows."""
    begin, target = splitter.forest.nodes.begin, splitter.forest.rows.target
    later = get(begin, minimum(number + 3 * NODES_AHEAD, last))
    sooner = get(begin, minimum(number + NODES_AHEAD, last))
    for i in range(PREFETCHED_ROWS):
        prefetch(items, later + i)
        row = items[np.uint64(sooner + i)].row
        prefetch(target, row * target.shape[1])
        splitter.prefetch_row(splitter.matrix, row)


def is_open(forest: ForestState, number: int, items: np.ndarray, n: int) -> bool:
    """Whether a node is to be searched. A pure one gets its constant."""
    plan, target = forest.plan, forest.rows.target
    first = items[0].row * plan.n_outputs
    for i in range(1, n):
        for output in range(plan.n_outputs):
            if get(target, items[i].row * plan.n_outputs + output) != get(target, first + output):
                return n >= plan.min_rows_split and n >= 2 * plan.min_rows_leaf
    if n > 0:
        forest.nodes.constant[number] = get(target, first) + 0.0
    return False


@routine
def first_node_of_part(forest: ForestState, tree: int, part: int) -> int:
    """Parts hold about equally many of a frontier's items; a node goes by its middle one."""
    begin, n_rows = forest.nodes.begin, forest.nodes.n_rows
    low, high = forest.frontiers[tree].first, forest.frontiers[tree].stop
    if low == high:
        return low
    n_items = begin[high - 1] + n_rows[high - 1] - begin[low]
    boundary = begin[low] + n_items * part // forest.n_parts
    while low < high:
        middle = (low + high) >> 1
        if begin[middle] + (n_rows[middle] >> 1) < boundary:
            low = middle + 1
        else:
            high = middle
    return low


@Kernel
def search_part(splitter: Splitter, task: int, thread: int) -> int:
    """A task is a part of one tree's frontier."""
    forest, nodes = splitter.forest, splitter.forest.nodes
    progress, best = forest.progress[task], forest.progress[task].best
    tree, part = task // forest.n_parts, task % forest.n_parts
    first, stop = first_node_of_part(forest, tree, part), first_node_of_part(forest, tree, part + 1)
    for number in range(first + progress.n_done, stop):
        look_ahead(splitter, forest.items[tree], number, stop - 1)
        begin, n = to_int(nodes.begin[number]), to_int(nodes.n_rows[number])
        key, items = to_int(nodes.key[number]), forest.items[tree][begin:]
        if is_open(forest, number, items, n):
            if progress.position == 0:
                best.gain = NO_SPLIT
            exponent = rescale_items(forest, tree, items, n)
            n_planes = assign_planes(forest, tree, number, items, exponent, thread)
            node = OpenNode(
                tree, number, key, begin, items, n, n_planes, exponent, progress, thread
            )
            splitter.try_columns(splitter, node)
            if positions_left(forest, n, progress) > 0:
                break
            best.gain = in_common_unit(best.gain, exponent, forest.rows.gain_power)
            if best.gain >= forest.trees.min_gain[tree]:
                if best.high == MISSING_BIN:
                    # The missing values are alone on the left, so the sides change places.
                    best.low, best.high = 1, state.ABOVE_ALL
                splitter.apply_split(forest, splitter.matrix, node)
            progress.position = 0
        progress.n_done = number + 1 - first
    write_pending_threshold(forest, thread)
    return 0
