"""Cumulative histograms in registers.

A block holds a *group* of columns, and a thread a *segment* of one column's bins.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.candidates import Sums, minus, plus
from gpuensemble.backends.cuda.jit.language import (
    Pointer,
    shared_array,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.rules.splits import LAST_BIN, N_BINS

GROUP_COLUMNS = 8
SEGMENT_BINS = 8
N_SEGMENTS = N_BINS // SEGMENT_BINS
THREADS = GROUP_COLUMNS * N_SEGMENTS


class Column(NamedTuple):
    """One column of a histogram that is indexed [bin][gradient or Hessian][column]."""

    cells: Pointer
    n_columns: int


class Segment(NamedTuple):
    """A thread's part of a cumulative histogram."""

    gradients: Pointer  # in registers, like `hessians`
    hessians: Pointer
    missing: Sums  # of the whole column, like `total`
    total: Sums


def first_bin() -> int:
    return thread_index() // GROUP_COLUMNS * SEGMENT_BINS


def sums_at(column: Column, bin_: int) -> Sums:
    cells = column.cells + 2 * bin_ * column.n_columns
    return Sums(cells[0], cells[column.n_columns])


def store_sums(column: Column, bin_: int, gradient: int, hessian: int) -> None:
    cells = column.cells + 2 * bin_ * column.n_columns
    cells[0] = gradient
    cells[column.n_columns] = hessian


def store_segment(column: Column, segment: Segment) -> None:
    for k in unrolled(SEGMENT_BINS):
        store_sums(column, first_bin() + k, segment.gradients[k], segment.hessians[k])


def take_sums(column: Column, gradients: Pointer, hessians: Pointer) -> Segment:
    """Accumulate a histogram into registers, and leave zeros for its next use."""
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


def derive_sibling(parent: Column, built: Segment) -> Segment:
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
