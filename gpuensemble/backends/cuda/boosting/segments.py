"""Cumulative histograms, spread over a block's threads.

A thread block holds a *feature group*, and a thread a *segment* of one column's bins.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.boosting.state import Sums, minus, plus
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    element,
    shared_array,
    shuffle_up,
    sync_block,
    thread_index,
    thread_index_anew,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import WARP_BITS, lane_index
from gpuensemble.backends.rules.splits import N_BINS

GROUP_COLUMNS = 8
SEGMENT_BINS = 8
N_SEGMENTS = N_BINS // SEGMENT_BINS
THREADS = GROUP_COLUMNS * N_SEGMENTS
N_WARPS = THREADS // WARP
WARP_ENTRIES = N_WARPS * GROUP_COLUMNS
# Of a prefix sum over the segments that one warp has of a column.
WARP_STEPS = (WARP // GROUP_COLUMNS).bit_length() - 1


class Column(NamedTuple):
    """One column of a histogram that is indexed [bin][gradient or Hessian][column]."""

    cells: Pointer
    n_columns: int


class Segment(NamedTuple):
    """A thread's part of a cumulative histogram, all int64 or all int32."""

    gradients: Pointer  # SEGMENT_BINS, like `hessians`
    hessians: Pointer
    missing: Sums  # of the whole column, like `total`
    total: Sums
    in_registers: bool  # or else in shared memory


def first_bin() -> int:
    return (thread_index_anew() & (THREADS - 1)) // GROUP_COLUMNS * SEGMENT_BINS


def sums_at(column: Column, bin_: int) -> Sums:
    cells = column.cells + 2 * bin_ * column.n_columns
    return Sums(cells[0], cells[column.n_columns])


def store_sums(column: Column, bin_: int, gradient: int, hessian: int) -> None:
    cells = column.cells + 2 * bin_ * column.n_columns
    cells[0] = gradient
    cells[column.n_columns] = hessian


def sums_through(segment: Segment, k: int) -> Sums:
    """The cumulative sums at one of a segment's bins, in the segment's own type."""
    return Sums(element(segment.gradients, k), element(segment.hessians, k))


def store_segment(column: Column, segment: Segment) -> None:
    for k in unrolled(SEGMENT_BINS):
        store_sums(column, first_bin() + k, segment.gradients[k], segment.hessians[k])


def take_sums(column: Column, is_used: bool, gradients: Pointer, hessians: Pointer) -> Segment:
    """Accumulate a histogram into registers, and leave zeros. An unused segment is all zero."""
    # One entry per warp and column, and after them each column's missing bin.
    gradient_sums = shared_array(np.int64, WARP_ENTRIES + GROUP_COLUMNS)
    hessian_sums = shared_array(np.int64, WARP_ENTRIES + GROUP_COLUMNS)
    running = Sums(0, 0)
    for k in unrolled(SEGMENT_BINS):
        if is_used:
            running = plus(running, sums_at(column, first_bin() + k))
        gradients[k] = running.gradient
        hessians[k] = running.hessian
    for k in unrolled(SEGMENT_BINS):
        if is_used:
            store_sums(column, first_bin() + k, 0, 0)
    through = running
    for step in unrolled(WARP_STEPS):
        lanes = GROUP_COLUMNS << step
        lower = Sums(shuffle_up(through.gradient, lanes), shuffle_up(through.hessian, lanes))
        if lane_index() >= lanes:
            through = plus(through, lower)
    in_group = thread_index() % GROUP_COLUMNS
    warp = thread_index() >> WARP_BITS
    if lane_index() >= WARP - GROUP_COLUMNS:
        gradient_sums[warp * GROUP_COLUMNS + in_group] = through.gradient
        hessian_sums[warp * GROUP_COLUMNS + in_group] = through.hessian
    if first_bin() == 0:
        gradient_sums[WARP_ENTRIES + in_group] = gradients[0]
        hessian_sums[WARP_ENTRIES + in_group] = hessians[0]
    sync_block()
    before = Sums(0, 0)
    total = Sums(0, 0)
    for other in unrolled(N_WARPS):
        if other == warp:
            before = total
        at = other * GROUP_COLUMNS + in_group
        total = plus(total, Sums(gradient_sums[at], hessian_sums[at]))
    missing = Sums(gradient_sums[WARP_ENTRIES + in_group], hessian_sums[WARP_ENTRIES + in_group])
    sync_block()
    before = plus(before, minus(through, running))
    for k in unrolled(SEGMENT_BINS):
        gradients[k] += before.gradient
        hessians[k] += before.hessian
    return Segment(gradients, hessians, missing, total, True)


def left_of(segment: Segment, rank: int) -> Sums:
    """The sums that go left under one of a segment's candidates, ranked from its first."""
    last = rank & (N_BINS - 1)
    if segment.in_registers:
        # Registers cannot be indexed at run time. With `==` the compiler would try, and spill them.
        left = sums_through(segment, 0)
        for k in unrolled(SEGMENT_BINS):
            if k <= last:
                left = sums_through(segment, k)
    else:
        left = sums_through(segment, last)
    if rank >= N_BINS:
        return minus(left, segment.missing)
    return left
