"""Searching one node in a *strip* of up to LANES columns, a column to a SIMD lane.

Every search is a histogram and a scan over its *slots*. For a large node with byte codes the slots
are the bins. Otherwise the codes are renumbered first: by rank, so that a node of n rows scans
about n slots, or, for a random splitter, as left and right. Slot 0 is for missing values.
"""

from typing import Any

import numpy as np

from gpuensemble.backends.cpu.forest.state import (
    FEATURE,
    GAIN,
    HIGH,
    ITEM_WORDS,
    LANES,
    LOW,
    POINT,
    POSITION,
    WEIGHT_PLANE,
    WON_AT,
    Search,
    Visit,
)
from gpuensemble.backends.cpu.runtime.intrinsics import (
    count,
    count_bits,
    get,
    lane,
    load,
    prefetch,
    put,
    splat,
)
from gpuensemble.backends.cpu.runtime.jit import inlined, routine
from gpuensemble.backends.rules.impurity import allowed_gain
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, where
from gpuensemble.backends.rules.splits import MISSING_BIN, NO_SPLIT
from gpuensemble.backends.rules.thresholds import (
    last_bin_below,
    point_between,
    random_low,
    random_share,
    threshold_after,
    threshold_between,
)

LEFT_SLOT, RIGHT_SLOT = 1, 2
ABOVE_ALL = 1 << 16
NO_CODE = 0xFFFF
# Words of `Scratch.unfinished`. A PLACE counts from 1, and is 0 if there is no such node.
PLACE, FIRST_BIN, LAST_BIN = range(3)


@inlined
def count_wanted(w: Search, v: Visit) -> int:
    """The positions that are all tried. Past them, the first that has a candidate wins."""
    # With two rows, every candidate has the same gain.
    return where(v.n > 2, w.n_node_columns, 0)


@inlined
def positions_left(w: Search, v: Visit) -> int:
    """How many of the wanted positions are to come, or else of the further ones that may be."""
    position = get(v.progress, POSITION)
    if position < count_wanted(w, v):
        return count_wanted(w, v) - position
    has_candidate = get(v.progress.view(np.float64), GAIN) >= 0
    return where(has_candidate, 0, w.forest.batch.columns.shape[1] - position)


@inlined
def budget_left(w: Search, v: Visit) -> int:
    return get(w.forest.scratch.budget[v.thread], 0)


@inlined
def spend(w: Search, v: Visit, work: int) -> None:
    put(w.forest.scratch.budget[v.thread], 0, budget_left(w, v) - work)


@inlined
def count_bins(w: Search, feature: int) -> int:
    return get(w.start, feature + 1) - get(w.start, feature) + 2


@routine
def rank_by_marking(w: Search, codes: np.ndarray, j: int, n: int, n_bins: int, thread: int) -> int:
    """Give lane j's codes the number of smaller occupied bins, the missing bin always among them.

    Returns the number of slots. `codes` may be the thread's slots, which this writes.
    """
    scratch, slots = w.forest.scratch, w.forest.scratch.slots[thread]
    marks, before = scratch.occupied[thread][0], scratch.occupied[thread][1]
    n_words = n_bins // 64 + 1
    for word in range(n_words):
        put(marks, word, word == 0)
    for i in range(n):
        code = get(codes, i * LANES + j)
        put(marks, code >> 6, get(marks, code >> 6) | (1 << (code & 63)))
    n_marked = 0
    for word in range(n_words):
        put(before, word, n_marked)
        n_marked += count_bits(get(marks, word))
    for i in range(n):
        code = get(codes, i * LANES + j)
        within = count_bits(get(marks, code >> 6) & ((1 << (code & 63)) - 1))
        put(slots, i * LANES + j, get(before, code >> 6) + within)
    return n_marked


@inlined
def draw_cuts(w: Search, v: Visit, j: int, position: Any, at: Any, first: Any, last: Any) -> Any:
    """A random splitter's `low` and `high`, given the node's extreme bins of values.

    The last four arguments are lane j's, or vectors for all lanes. `at` is as in the rules.
    """
    scratch, has_range = w.forest.scratch, first < last
    # A lane without a range reads the tables' first entries instead.
    at = where(has_range, at, 0)
    first = where(has_range, first, 1)
    last = where(has_range, last, 2)
    point = point_between(w.below, w.above, at, first, last, random_share(v.key, position))
    low = where(has_range, random_low(v.key, position), MISSING_BIN)
    high = where(has_range, last_bin_below(w.below, at, first, last, point), MISSING_BIN)
    put(scratch.points[v.thread], j, point)
    put(scratch.highs[v.thread], j, high)
    return low, high


@inlined
def scan(w: Search, v: Visit, n_slots: int) -> tuple[Any, Any]:
    """Each lane's best gain, and its slot times two plus its `low`. Clears the histogram."""
    scratch, n_planes = w.forest.scratch, v.n_planes
    histogram, running = scratch.histogram[v.thread], scratch.running[v.thread]
    totals = scratch.plane_totals[v.thread]
    slot_words, min_weight = n_planes * LANES, w.forest.batch.min_weight[v.tree]
    counts_rows = w.min_rows_leaf > 1
    weight = get(totals, WEIGHT_PLANE)
    best = splat(NO_SPLIT, LANES)
    best_place = splat(0, LANES)
    # Without missing values, sending them right is the same candidate as sending them left.
    has_missing = count(load(histogram, 0, LANES) > 0) > 0
    for low in range(1 - has_missing, 2):
        left_weight = splat(0, LANES)
        left_rows = splat(0, LANES)
        for plane in range(1, n_planes):
            put(running, plane * LANES, splat(0, LANES))
        for slot in range(low, n_slots - (not has_missing)):
            at = slot * slot_words
            left_weight = left_weight + load(histogram, at, LANES)
            right_weight = weight - left_weight
            weights = to_float(maximum(left_weight, 1)), to_float(maximum(right_weight, 1))
            total = splat(0.0, LANES)
            for plane in range(1, n_planes - counts_rows):
                left = load(running, plane * LANES, LANES) + load(
                    histogram, at + plane * LANES, LANES
                )
                put(running, plane * LANES, left)
                right = get(totals, plane) - left
                total = total + w.term(to_float(left), to_float(right), weights[0], weights[1])
            fewer = splat(1, LANES)
            if counts_rows:
                left_rows = left_rows + load(histogram, at + slot_words - LANES, LANES)
                fewer = minimum(left_rows, v.n - left_rows)
            gain = w.finish(total, weights[0], weights[1])
            gain = allowed_gain(
                gain, minimum(left_weight, right_weight), fewer, min_weight, w.min_rows_leaf
            )
            best_place = where(gain > best, 2 * slot + low, best_place)
            best = maximum(gain, best)
    for cell in range(0, n_slots * slot_words, LANES):
        put(histogram, cell, splat(0, LANES))
    spend(w, v, n_slots * n_planes)
    return best, best_place


@inlined
def take_best(w: Search, v: Visit, n_lanes: int, gains: Any, places: Any) -> int:
    """Note the best of a scan's candidates if it leads. Returns its lane, or else -1.

    The best splitter's HIGH is left as a slot.
    """
    scratch, floats = w.forest.scratch, v.progress.view(np.float64)
    positions = scratch.positions[v.thread]
    is_further = get(positions, 0) >= count_wanted(w, v)
    best_gain = get(floats, GAIN)
    winner = -1
    for j in range(n_lanes):
        wins = (lane(gains, j) > best_gain) & ~(is_further & (best_gain >= 0))
        winner = where(wins, j, winner)
        best_gain = where(wins, lane(gains, j), best_gain)
    if winner >= 0:
        put(floats, GAIN, best_gain)
        put(v.progress, FEATURE, get(scratch.features[v.thread], winner))
        put(v.progress, WON_AT, get(positions, winner))
        put(v.progress, LOW, lane(places, winner) & 1)
        put(v.progress, HIGH, lane(places, winner) >> 1)
        if w.is_random:
            put(v.progress, LOW, random_low(v.key, get(positions, winner)))
            put(v.progress, HIGH, get(scratch.highs[v.thread], winner))
            put(floats, POINT, get(scratch.points[v.thread], winner))
    return winner


@inlined
def restore_high(w: Search, v: Visit, j: int, n: int) -> None:
    """Turn HIGH from a slot into the code that has it among the n of lane j."""
    codes, slots = w.forest.scratch.codes[v.thread], w.forest.scratch.slots[v.thread]
    slot = get(v.progress, HIGH)
    high = slot
    for i in range(j, n * LANES, LANES):
        high = where(get(slots, i) == slot, get(codes, i), high)
    put(v.progress, HIGH, high)


@inlined
def finish_threshold(w: Search, thread: int) -> None:
    """Write the threshold that `record_split` has left open, if there is one."""
    unfinished, nodes = w.forest.scratch.unfinished[thread], w.forest.nodes
    place = get(unfinished, PLACE) - 1
    if place >= 0:
        at = get(w.start, get(nodes.feature, place))
        first, last = get(unfinished, FIRST_BIN), get(unfinished, LAST_BIN)
        is_exact = w.exact_thresholds
        threshold = threshold_between(w.below, w.above, w.edges, at, first, last, is_exact)
        put(nodes.threshold, place, threshold)
        put(unfinished, PLACE, 0)


@inlined
def record_split(
    w: Search, v: Visit, n_left: int, left_weight: int, least: int, following: int
) -> None:
    """Write the winner's test, given the node's least code and the one that follows HIGH.

    The best splitter's threshold needs two entries of tables that may be far larger than the cache.
    They are only asked for here, and `finish_threshold` reads them a node later.
    """
    nodes, floats = w.forest.nodes, v.progress.view(np.float64)
    place = v.tree * nodes.key.shape[1] + v.node
    feature, high, point = get(v.progress, FEATURE), get(v.progress, HIGH), get(floats, POINT)
    threshold = np.inf
    if following < ABOVE_ALL:
        at, is_exact = get(w.start, feature), w.exact_thresholds
        if w.is_random:
            threshold = threshold_after(w.below, w.above, w.edges, at, high, point, is_exact)
        else:
            finish_threshold(w, v.thread)
            unfinished = w.forest.scratch.unfinished[v.thread]
            put(unfinished, PLACE, place + 1)
            put(unfinished, FIRST_BIN, high)
            put(unfinished, LAST_BIN, following)
            prefetch(w.below, at + high - 1)
            prefetch(w.above, at + following - 2)
    missing_left = left_weight >= get(nodes.weight, place) - left_weight
    if least == MISSING_BIN:
        missing_left = get(v.progress, LOW) == MISSING_BIN
    put(nodes.feature, place, feature)
    put(nodes.gain, place, get(floats, GAIN))
    put(nodes.threshold, place, threshold)
    put(nodes.missing_left.view(np.uint8), place, missing_left)
    put(nodes.left, place, n_left)
    put(nodes.constant.view(np.int64), place, left_weight)


@inlined
def swap_items(items: np.ndarray, one: int, other: int) -> None:
    item = load(items, one * ITEM_WORDS, ITEM_WORDS)
    put(items, one * ITEM_WORDS, load(items, other * ITEM_WORDS, ITEM_WORDS))
    put(items, other * ITEM_WORDS, item)
