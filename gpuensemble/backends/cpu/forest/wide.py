"""Searching a large node in a strip where some column has more than 256 bins.

Each column's slots start at the node's least bin. Those that then have few share a histogram, as
usual. Each of the others has one to itself, with its slots cut into a *segment* for each lane. So
no lane idles, and the histogram is an eighth as long. In a lane, slot 0 has the missing values,
slot 1 the sums of the earlier segments, and the rest the lane's own segment.
"""

from typing import Any

import numpy as np

from gpuensemble.backends.cpu.forest.feature_groups import (
    NO_CODE,
    rank_by_marking,
    restore_high,
    scan,
    take_best,
)
from gpuensemble.backends.cpu.forest.histogram import add_item, fill_histogram
from gpuensemble.backends.cpu.forest.state import LANE_NUMBERS, LANES, Search, Visit
from gpuensemble.backends.cpu.runtime.intrinsics import get, lane, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import inlined, routine
from gpuensemble.backends.rules.ops import maximum, minimum, to_int, where
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS, NO_SPLIT

EARLIER_SLOT, FIRST_OWN_SLOT = 1, 2
# Up to this many slots an item, scanning the empty ones is cheaper than ranking.
SLOTS_PER_ITEM = 3
# A division by a segment's length is a multiplication and this shift.
SHIFT = 40
LOW_RANK = 1 << 20


@inlined
def shift_codes(codes: np.ndarray, n: int, slots: np.ndarray) -> Any:
    """Number each lane's bins from 1 at its least. Returns the lanes' last slots."""
    # Less one, the missing bin wraps around to NO_CODE, and so never is the least.
    before, last = splat(np.uint16(NO_CODE), LANES), splat(np.uint16(0), LANES)
    for i in range(0, n * LANES, LANES):
        before = minimum(before, load(codes, i, LANES) - 1)
        last = maximum(last, load(codes, i, LANES))
    for i in range(0, n * LANES, LANES):
        own = load(codes, i, LANES)
        put(slots, i, where(own == MISSING_BIN, own, own - before))
    return to_int(last - before)


@inlined
def fill_segments(w: Search, v: Visit, j: int, length: int) -> None:
    histogram, slots = w.forest.scratch.histogram[v.thread], w.forest.scratch.slots[v.thread]
    slot_words, inverse = v.n_planes * LANES, (1 << SHIFT) // length + 1
    for i in range(v.n):
        rank = to_int(get(slots, i * LANES + j)) - 1
        segment = rank * inverse >> SHIFT
        cell = (FIRST_OWN_SLOT + rank - segment * length) * slot_words + segment
        add_item(w, v, where(rank < 0, 0, cell), v.items, i)
    for plane in range(0, slot_words, LANES):
        put(histogram, plane, splat(get(histogram, plane), LANES))
        sums = splat(0, LANES)
        for slot in range(FIRST_OWN_SLOT, FIRST_OWN_SLOT + length):
            sums = sums + load(histogram, slot * slot_words + plane, LANES)
        earlier = 0
        for segment in range(LANES):
            put(histogram, EARLIER_SLOT * slot_words + plane + segment, earlier)
            earlier += lane(sums, segment)


@inlined
def search_segments(w: Search, v: Visit, j: int, last_slot: int) -> tuple[float, int]:
    """What `scan` would give in lane j."""
    if last_slot > SLOTS_PER_ITEM * v.n:
        slots = w.forest.scratch.slots[v.thread]
        last_slot = rank_by_marking(w, slots, j, v.n, last_slot + 1, v.thread) - 1
    length = last_slot // LANES + 1
    fill_segments(w, v, j, length)
    gains, places = scan(w, v, FIRST_OWN_SLOT + length + 1)
    own_slots = load(LANE_NUMBERS, 0, LANES) * length + (places >> 1) - EARLIER_SLOT
    # Of equal gains, the lower `low` wins, and then the earlier slot.
    ranks = (places & 1) * LOW_RANK + where(places >> 1 == MISSING_BIN, places >> 1, own_slots)
    gain, rank = lane(gains, 0), lane(ranks, 0)
    for segment in range(1, LANES):
        own_gain, own_rank = lane(gains, segment), lane(ranks, segment)
        rank = where((own_gain > gain) | ((own_gain == gain) & (own_rank < rank)), own_rank, rank)
        gain = maximum(gain, own_gain)
    return gain, 2 * (rank % LOW_RANK) + rank // LOW_RANK


@routine
def search_wide_strip(w: Search, v: Visit, n_lanes: int) -> None:
    codes, slots = w.forest.scratch.codes[v.thread], w.forest.scratch.slots[v.thread]
    last_slots = shift_codes(codes, v.n, slots)
    shared_lanes, n_slots = 0, 0
    for j in range(n_lanes):
        if lane(last_slots, j) < N_BINS:
            shared_lanes |= 1 << j
            n_slots = maximum(n_slots, lane(last_slots, j) + 1)
    gains, places = splat(NO_SPLIT, LANES), splat(0, LANES)
    if shared_lanes != 0:
        fill_histogram(w, v, slots, shared_lanes)
        gains, places = scan(w, v, n_slots)
    for j in range(n_lanes):
        if lane(last_slots, j) >= N_BINS:
            gain, place = search_segments(w, v, j, lane(last_slots, j))
            is_own = load(LANE_NUMBERS, 0, LANES) == j
            gains, places = where(is_own, gain, gains), where(is_own, place, places)
    winner = take_best(w, v, n_lanes, gains, places)
    if winner >= 0:
        restore_high(w, v, winner, v.n)
