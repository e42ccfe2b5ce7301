"""Searching and splitting a node of a dense matrix."""

from typing import Any

import numpy as np

from gpuensemble.backends.cpu.forest.bins import SHORT_ROW_BYTES
from gpuensemble.backends.cpu.forest.feature_groups import (
    LEFT_SLOT,
    NO_CODE,
    RIGHT_SLOT,
    budget_left,
    count_bins,
    draw_cuts,
    positions_left,
    record_split,
    restore_high,
    scan,
    spend,
    swap_items,
    take_best,
)
from gpuensemble.backends.cpu.forest.histogram import fill_histogram, further_amount
from gpuensemble.backends.cpu.forest.state import (
    AMOUNT,
    CHANNEL,
    FEATURE,
    HIGH,
    ITEM_WORDS,
    LANE_NUMBERS,
    LANES,
    LOW,
    POSITION,
    ROW,
    WEIGHT,
    WEIGHT_PLANE,
    WON_AT,
    Search,
    Visit,
)
from gpuensemble.backends.cpu.forest.wide import search_wide_strip
from gpuensemble.backends.cpu.runtime.intrinsics import (
    as_pairs,
    gather,
    get,
    keep_scalar,
    lane,
    load,
    look_up,
    prefetch,
    put,
    repeat,
    splat,
    to_uint16,
)
from gpuensemble.backends.cpu.runtime.jit import inlined, routine
from gpuensemble.backends.rules.ops import maximum, minimum, to_int, where
from gpuensemble.backends.rules.sampling import column_at
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS, goes_left

# Items are asked for this far ahead. Their list has as much room after its end.
PREFETCH_ITEMS = 16
# Items whose ranks are counted at once.
GROUP = 4
GROUP_LANES = GROUP * LANES
# Up to this many items, ranking their codes is cheaper than scanning or marking all bins.
MAX_COMPARED = 128
COMPARED_PER_WIDE_LANE = 12
# A table of more cuts than this does not stay in the cache.
MOST_CACHED_CUTS = 1 << 16
FETCHED_STEPS = 3
FETCHED_PARTS = 1 << FETCHED_STEPS
LANE_BYTES = 2 * LANES


@inlined
def fetch_row(w: Search, row: int) -> None:
    prefetch(w.matrix.codes, row * w.matrix.row_step)


@inlined
def gather_strip(w: Search, v: Visit) -> int:
    """Take the node's next columns, the last also in spare lanes, and their codes. Counts them."""
    scratch, columns = w.forest.scratch, w.forest.batch.columns[v.tree]
    position, n_lanes = get(v.progress, POSITION), minimum(LANES, positions_left(w, v))
    put(v.progress, POSITION, position + n_lanes)
    positions = position + minimum(load(LANE_NUMBERS, 0, LANES), n_lanes - 1)
    features = gather(columns, column_at(v.key, positions, len(columns), w.n_node_columns))
    put(scratch.positions[v.thread], 0, positions)
    put(scratch.features[v.thread], 0, features)

    codes, row_step, out = w.matrix.codes, w.matrix.row_step, scratch.codes[v.thread]
    offsets = features * w.matrix.column_step
    # A short row is one register, from which a single shuffle picks both bytes of every lane.
    size, picks = codes.itemsize, scratch.slots[v.thread]
    is_short = w.matrix.column_step == 1 and row_step * size <= SHORT_ROW_BYTES
    put(picks, 0, to_uint16(offsets * size * 0x101 + (size - 1) * 0x100))
    put(picks, LANES, splat(np.uint16((1 << 8 * size) - 1), LANES))
    for i in range(v.n):
        ahead = get(v.items, (i + PREFETCH_ITEMS) * ITEM_WORDS + ROW) * row_step
        prefetch(codes, ahead + lane(offsets, 0))
        at = get(v.items, i * ITEM_WORDS + ROW) * row_step
        if is_short:
            row = load(codes.view(np.uint8), at * size, SHORT_ROW_BYTES)
            # LLVM sees the shuffle only if its indices and the mask are loaded within the loop.
            picked = look_up(row, load(picks.view(np.uint8), 0, LANE_BYTES))
            put(out, i * LANES, as_pairs(picked) & load(picks, LANES, LANES))
        else:
            for j in range(LANES):
                put(out, i * LANES + j, get(codes, at + lane(offsets, j)))
    spend(w, v, v.n * w.forest.batch.amounts.shape[1])
    return n_lanes


@inlined
def rank_by_comparing(codes: np.ndarray, n: int, slots: np.ndarray) -> None:
    """1 + the number of smaller codes. That takes n * n steps, but none of them branches."""
    for i in range(0, n * LANES, GROUP_LANES):
        own = load(codes, i, GROUP_LANES)
        rank = splat(np.uint16(1), GROUP_LANES)
        for j in range(n):
            rank = where(repeat(load(codes, j * LANES, LANES), GROUP) < own, rank + 1, rank)
        put(slots, i, where(own == MISSING_BIN, own, rank))


@inlined
def add_to_left(histogram: np.ndarray, v: Visit, plane: int, amounts: Any) -> None:
    cell = (LEFT_SLOT * v.n_planes + plane) * LANES
    put(histogram, cell, load(histogram, cell, LANES) + amounts)


@inlined
def fetch_cuts(w: Search, begins: Any, lengths: Any) -> None:
    """Ask at once for what the first steps of the lanes' binary searches would wait for in turn."""
    for part in range(1, FETCHED_PARTS):
        places = begins + ((lengths * part) >> FETCHED_STEPS)
        for j in range(LANES):
            prefetch(w.below, lane(places, j))


@routine
def cut_at_random(w: Search, v: Visit) -> None:
    """Draw each lane's cut, and sum the items on its left. The scan needs no more than that."""
    batch, scratch, n, thread = w.forest.batch, w.forest.scratch, v.n, v.thread
    codes = scratch.codes[thread]
    # Less one, the missing bin wraps around to NO_CODE, and so never is the least.
    firsts = splat(np.uint16(NO_CODE), LANES)
    lasts = splat(np.uint16(0), LANES)
    for i in range(n):
        firsts = minimum(firsts, load(codes, i * LANES, LANES) - 1)
        lasts = maximum(lasts, load(codes, i * LANES, LANES))
    positions = load(scratch.positions[thread], 0, LANES)
    at = gather(w.start, load(scratch.features[thread], 0, LANES))
    first, last = to_int(firsts) + 1, to_int(lasts)
    if len(w.below) > MOST_CACHED_CUTS:
        fetch_cuts(w, at + first - 1, last - first)
    low, high = draw_cuts(w, v, 0, positions, at, first, last)
    lows, highs = to_uint16(low), to_uint16(high)
    histogram, plane_of = scratch.histogram[thread], scratch.plane_of[thread]
    n_outputs, has_one_channel = batch.amounts.shape[1], w.forest.n_channels == 1
    weights, amounts, rows = splat(0, LANES), splat(0, LANES), splat(0, LANES)
    for i in range(n):
        is_left, item = goes_left(load(codes, i * LANES, LANES), lows, highs), i * ITEM_WORDS
        weights = where(is_left, weights + get(v.items, item + WEIGHT), weights)
        amounts = where(is_left, amounts + get(v.items, item + AMOUNT), amounts)
        if w.min_rows_leaf > 1:
            rows = where(is_left, rows + 1, rows)
        if not has_one_channel:
            add_to_left(histogram, v, get(plane_of, get(v.items, item + CHANNEL)), amounts)
            amounts, row = splat(0, LANES), get(v.items, item + ROW)
            for output in range(1, n_outputs):
                amount = further_amount(w, v, row, output)
                plane = plane_of[batch.channels[row, output]]
                add_to_left(histogram, v, plane, where(is_left, amount, 0))
    add_to_left(histogram, v, WEIGHT_PLANE, weights)
    add_to_left(histogram, v, get(plane_of, 0), amounts)
    if w.min_rows_leaf > 1:
        add_to_left(histogram, v, v.n_planes - 1, rows)


@inlined
def search_strip(w: Search, v: Visit, n_lanes: int) -> None:
    scratch, n = w.forest.scratch, v.n
    codes, slots = scratch.codes[v.thread], scratch.slots[v.thread]
    n_slots, is_ranked = RIGHT_SLOT + 1, False
    for j in range(0 if w.is_random else LANES):
        n_slots = maximum(n_slots, count_bins(w, get(scratch.features[v.thread], j)))
    most_compared = MAX_COMPARED + where(n_slots > N_BINS, COMPARED_PER_WIDE_LANE * n_lanes, 0)
    if w.is_random:
        cut_at_random(w, v)
    elif n < n_slots and n <= most_compared:
        rank_by_comparing(codes, n, slots)
        n_slots, is_ranked = n + 1, True
    elif n_slots > N_BINS:
        search_wide_strip(w, v, n_lanes)
        return
    else:
        slots = codes
    if not w.is_random:
        fill_histogram(w, v, slots, (1 << n_lanes) - 1)
    gains, places = scan(w, v, n_slots)
    winner = take_best(w, v, n_lanes, gains, places)
    if winner >= 0 and is_ranked:
        restore_high(w, v, winner, n)


@inlined
def try_columns(w: Search, v: Visit) -> None:
    while positions_left(w, v) > 0 and budget_left(w, v) > 0:
        search_strip(w, v, gather_strip(w, v))


@inlined
def gather_winner(w: Search, v: Visit) -> None:
    """Put the winning column's codes in the first lane."""
    matrix, out = w.matrix, w.forest.scratch.codes[v.thread]
    offset = get(v.progress, FEATURE) * matrix.column_step
    for i in range(v.n):
        keep_scalar()
        row = get(v.items, i * ITEM_WORDS + ROW)
        put(out, i * LANES, get(matrix.codes, row * matrix.row_step + offset))


@inlined
def split_by_lane(w: Search, v: Visit, j: int) -> None:
    """Move the items that go left to the front, and record the test."""
    items, codes = v.items, w.forest.scratch.codes[v.thread]
    low, high = get(v.progress, LOW), get(v.progress, HIGH)
    n_left = 0
    left_weight = 0
    least = splat(np.uint16(NO_CODE), LANES)
    gap = least
    for i in range(v.n):
        is_left = goes_left(get(codes, i * LANES + j), low, high)
        left_weight += where(is_left, get(items, i * ITEM_WORDS + WEIGHT), 0)
        least = minimum(least, load(codes, i * LANES, LANES))
        # Codes up to `high` wrap around, to gaps that end at ABOVE_ALL or beyond.
        gap = minimum(gap, load(codes, i * LANES, LANES) - (high + 1))
        # Swapping with the first item that goes right is harmless if this one does too.
        swap_items(items, i, n_left)
        n_left += is_left
    record_split(w, v, n_left, left_weight, lane(least, j), high + 1 + lane(gap, j))


@inlined
def apply_split(w: Search, v: Visit) -> None:
    # The last strip's codes are still at hand.
    j = get(v.progress, WON_AT) - get(w.forest.scratch.positions[v.thread], 0)
    if j < 0:
        gather_winner(w, v)
    split_by_lane(w, v, maximum(j, 0))
