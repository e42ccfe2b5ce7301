"""Device functions that several kernels use: a thread's place, searches, sums over threads."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    atomic_add,
    ballot,
    block_count,
    block_index,
    block_size,
    count_bits,
    int32,
    shared_array,
    shuffle,
    shuffle_up,
    shuffle_xor,
    sync_block,
    thread_index,
    unrolled,
)

WARP_BITS = 5
SIGNLESS = (1 << 63) - 1
# A warp takes rows in chunks, of which each lane holds every 32nd: 8 or 16 of them.
ROWS_PER_LANE = 16
CHUNK_ROWS = WARP * ROWS_PER_LANE


class Prefix(NamedTuple):
    before: int  # the sum over the threads of lower index
    total: int


def lane_index() -> int:
    return thread_index() & (WARP - 1)


def grid_index() -> int:
    return block_index() * block_size() + thread_index()


def grid_size() -> int:
    return block_count() * block_size()


def warp_index() -> int:
    """Which warp of the grid this is."""
    return grid_index() >> WARP_BITS


def warp_count() -> int:
    return grid_size() >> WARP_BITS


def ordered_bits(bits: int) -> int:
    """An integer that rises with the float64 that has these bits; -0.0 and 0.0 share one."""
    return -(bits & SIGNLESS) if bits < 0 else bits


def first_above(keys: IntPointer, low: int, high: int, key: int) -> int:
    """The first position from `low` whose key is greater, or `high` if none before it is."""
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] > key:
            high = middle
        else:
            low = middle + 1
    return low


def warp_prefix(value: int) -> Prefix:
    """Sum a value over the lanes of a warp."""
    running = value
    for step in unrolled(WARP_BITS):
        lower = shuffle_up(running, 1 << step)
        if lane_index() >= 1 << step:
            running += lower
    return Prefix(running - value, shuffle(running, WARP - 1))


def warp_minimum(value: int) -> int:
    least = value
    for step in unrolled(WARP_BITS):
        least = min(least, shuffle_xor(least, 1 << step))
    return least


def block_prefix(value: int, scratch: IntPointer) -> Prefix:
    """Sum a value over the threads of a block. `scratch` is WARP shared int64, free on return."""
    warp = thread_index() >> WARP_BITS
    in_warp = warp_prefix(value)
    if lane_index() == 0:
        scratch[warp] = in_warp.total
    sync_block()
    warp_total = 0
    if lane_index() < block_size() >> WARP_BITS:
        warp_total = scratch[lane_index()]
    sync_block()
    of_warps = warp_prefix(warp_total)
    return Prefix(shuffle(of_warps.before, warp) + in_warp.before, of_warps.total)


def add_over_block(total: IntPointer, value: int) -> None:
    """Add the values of a block's threads to an int64 in global memory."""
    in_block = block_prefix(value, shared_array(np.int64, WARP)).total
    if thread_index() == 0:
        atomic_add(total, 0, in_block)


def reserve_rows(chosen: int, cursor: IntPointer, direction: int) -> int:
    """The first place for some of a warp's chunk, at a cursor that moves up (1) or down (-1).

    Each lane passes a bit for each of its ROWS_PER_LANE rows, which says whether it is chosen.
    """
    count = warp_prefix(int32(count_bits(chosen))).total
    place = int32(0)
    if lane_index() == 0 and count > 0:
        place = atomic_add(cursor, 0, direction * count)
    return int32(shuffle(place, 0) + min(direction * count, 0))


def append_rows(
    rows: IntPointer, chosen: int, out: IntPointer, cursor: IntPointer, direction: int
) -> None:
    """Write the chosen rows to `out`, at the places of `reserve_rows`."""
    place = reserve_rows(chosen, cursor, direction)
    lower_lanes = (1 << lane_index()) - 1
    for k in unrolled(ROWS_PER_LANE):
        is_chosen = (chosen >> k) & 1 != 0
        lanes = ballot(is_chosen)
        if is_chosen:
            out[place + count_bits(lanes & lower_lanes)] = rows[k]
        place += count_bits(lanes)
