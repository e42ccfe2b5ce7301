"""Searching one node in a *strip* of up to LANES columns, a column to a SIMD lane.

Every search is a histogram and a scan over its *slots*. For a large node with byte codes the slots
are the bins. Otherwise the codes are renumbered first: by rank, so that a node of n rows scans
about n slots, or, for a random splitter, as left and right. Slot 0 is for missing values.
"""

from typing import Any

import numpy as np

from gpuensemble.backends.cpu.forest.state import (
    AMOUNT,
    CHANNEL,
    ITEM_WORDS,
    LANES,
    ROW,
    WEIGHT,
    WEIGHT_PLANE,
    Search,
)
from gpuensemble.backends.cpu.intrinsics import (
    count,
    count_bits,
    get,
    lane,
    load,
    prefetch,
    put,
    repeat,
    splat,
)
from gpuensemble.backends.cpu.jit import inlined, routine
from gpuensemble.backends.rules.impurity import allowed_gain
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, where
from gpuensemble.backends.rules.splits import MISSING_BIN, NO_SPLIT, goes_left
from gpuensemble.backends.rules.thresholds import (
    last_bin_below,
    point_between,
    random_low,
    random_share,
)

# Items are asked for this far ahead. Their list has as much room after its end.
PREFETCH_ITEMS = 16
# Items whose ranks are counted at once.
GROUP = 4
GROUP_LANES = GROUP * LANES
LEFT_SLOT, RIGHT_SLOT = 1, 2
NO_CODE = 0xFFFF


@inlined
def gather_codes(
    w: Search, items: np.ndarray, n: int, features: np.ndarray, out: np.ndarray
) -> None:
    codes, row_step = w.codes, w.row_step
    offsets = load(features, 0, LANES) * w.column_step
    for i in range(n):
        # Near a node's end this fetches for the next one, which is searched next.
        ahead = get(items, (i + PREFETCH_ITEMS) * ITEM_WORDS + ROW) * row_step
        prefetch(codes, ahead + lane(offsets, 0))
        at = get(items, i * ITEM_WORDS + ROW) * row_step
        for j in range(LANES):
            put(out, i * LANES + j, get(codes, at + lane(offsets, j)))


@inlined
def rank_by_comparing(codes: np.ndarray, n: int, slots: np.ndarray) -> None:
    """1 + the number of smaller codes. That takes n * n steps, but none of them branches."""
    for i in range(0, n * LANES, GROUP_LANES):
        own = load(codes, i, GROUP_LANES)
        rank = splat(np.uint16(1), GROUP_LANES)
        for j in range(n):
            rank = where(repeat(load(codes, j * LANES, LANES), GROUP) < own, rank + 1, rank)
        put(slots, i, where(own == MISSING_BIN, own, rank))


@routine
def rank_by_marking(
    codes: np.ndarray, n: int, n_bins: int, occupied: np.ndarray, slots: np.ndarray
) -> int:
    """The number of smaller bins that are occupied or missing. Returns the slots used."""
    marks, before = occupied[0], occupied[1]
    n_slots = 0
    for j in range(LANES):
        for word in range(n_bins // 64 + 1):
            put(marks, word, word == 0)
        for i in range(n):
            code = get(codes, i * LANES + j)
            put(marks, code >> 6, get(marks, code >> 6) | (1 << (code & 63)))
        n_marked = 0
        for word in range(n_bins // 64 + 1):
            put(before, word, n_marked)
            n_marked += count_bits(get(marks, word))
        for i in range(n):
            code = get(codes, i * LANES + j)
            within = count_bits(get(marks, code >> 6) & ((1 << (code & 63)) - 1))
            put(slots, i * LANES + j, get(before, code >> 6) + within)
        n_slots = maximum(n_slots, n_marked)
    return n_slots


@routine
def cut_at_random(w: Search, key: int, position: int, n_lanes: int, n: int, thread: int) -> None:
    """Choose each lane's `high` and point, and give each item the slot of its side."""
    scratch = w.forest.scratch
    codes, slots = scratch.codes[thread], scratch.slots[thread]
    # Less one, the missing bin wraps around to NO_CODE, and so never is the least.
    firsts = splat(np.uint16(NO_CODE), LANES)
    lasts = splat(np.uint16(0), LANES)
    for i in range(n):
        firsts = minimum(firsts, load(codes, i * LANES, LANES) - 1)
        lasts = maximum(lasts, load(codes, i * LANES, LANES))
    ranges = slots[(n + GROUP) * LANES :]
    for j in range(n_lanes):
        first, last = lane(firsts, j) + 1, np.int64(lane(lasts, j))
        low = MISSING_BIN
        high = MISSING_BIN
        if first < last:
            at = scratch.features[thread, j] * w.edges.shape[1]
            below, share = w.below.reshape(-1), random_share(key, position + j)
            point = point_between(below, w.above.reshape(-1), at, first, last, share)
            scratch.points[thread, j] = point
            low = random_low(key, position + j)
            high = last_bin_below(below, at, first, last, point)
        scratch.highs[thread, j] = high
        put(ranges, j, low)
        put(ranges, LANES + j, high)
    lows, highs = load(ranges, 0, LANES), load(ranges, LANES, LANES)
    for i in range(n):
        is_left = goes_left(load(codes, i * LANES, LANES), lows, highs)
        put(slots, i * LANES, where(is_left, splat(np.uint16(LEFT_SLOT), LANES), RIGHT_SLOT))


@inlined
def add_to_plane(
    histogram: np.ndarray, slots: np.ndarray, i: int, slot_words: int, plane: int, amount: int
) -> None:
    for j in range(LANES):
        cell = get(slots, i * LANES + j) * slot_words + plane * LANES + j
        put(histogram, cell, get(histogram, cell) + amount)


@inlined
def fill_histogram(
    w: Search, tree: int, items: np.ndarray, n: int, slots: np.ndarray, n_planes: int, thread: int
) -> None:
    batch, scratch = w.forest.batch, w.forest.scratch
    histogram, plane_of, slot_words = (
        scratch.histogram[thread],
        scratch.plane_of[thread],
        n_planes * LANES,
    )
    for i in range(n):
        weight, amount = get(items, i * ITEM_WORDS + WEIGHT), get(items, i * ITEM_WORDS + AMOUNT)
        # A channel that this node lacks maps to the first plane, where its zeros do no harm.
        plane = get(plane_of, get(items, i * ITEM_WORDS + CHANNEL))
        for j in range(LANES):
            cell = get(slots, i * LANES + j) * slot_words + j
            put(histogram, cell, get(histogram, cell) + weight)
            put(histogram, cell + plane * LANES, get(histogram, cell + plane * LANES) + amount)
    for i in range(n if w.min_rows_leaf > 1 else 0):
        add_to_plane(histogram, slots, i, slot_words, n_planes - 1, 1)
    for output in range(1, batch.amounts.shape[1]):
        for i in range(n):
            row = get(items, i * ITEM_WORDS + ROW)
            amount = batch.amounts[row, output] * batch.counts[tree, row]
            add_to_plane(
                histogram, slots, i, slot_words, plane_of[batch.channels[row, output]], amount
            )


@inlined
def scan(w: Search, tree: int, n: int, n_slots: int, n_planes: int, thread: int) -> tuple[Any, Any]:
    """Each lane's best gain, and its slot times two plus its `low`. Clears the histogram."""
    batch, scratch = w.forest.batch, w.forest.scratch
    histogram, running, totals = (
        scratch.histogram[thread],
        scratch.running[thread],
        scratch.plane_totals[thread],
    )
    slot_words, min_weight = n_planes * LANES, batch.min_weight[tree]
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
                total = total + w.term(
                    to_float(left),
                    to_float(right),
                    weights[0],
                    weights[1],
                    batch.lambda_,
                    batch.alpha,
                )
            fewer = splat(1, LANES)
            if counts_rows:
                left_rows = left_rows + load(histogram, at + slot_words - LANES, LANES)
                fewer = minimum(left_rows, n - left_rows)
            gain = w.finish(total, weights[0], weights[1])
            gain = allowed_gain(
                gain, minimum(left_weight, right_weight), fewer, min_weight, w.min_rows_leaf
            )
            best_place = where(gain > best, 2 * slot + low, best_place)
            best = maximum(gain, best)
    for cell in range(0, n_slots * slot_words, LANES):
        put(histogram, cell, splat(0, LANES))
    return best, best_place
