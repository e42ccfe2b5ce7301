"""Categorical columns in a group: their bins are put in the order of `category_key`."""

import numpy as np

from gpuensemble.backends.cuda.boosting.segments import (
    GROUP_COLUMNS,
    N_SEGMENTS,
    SEGMENT_BINS,
    Column,
    Segment,
    first_bin,
    store_segment,
    store_sums,
    sums_at,
    take_sums,
)
from gpuensemble.backends.cuda.boosting.state import Sums, minus, plus
from gpuensemble.backends.cuda.runtime.language import (
    Pointer,
    bits_of_float,
    register_array,
    shared_add,
    shared_array,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import ordered_bits
from gpuensemble.backends.rules.record import CANDIDATE_BITSETS
from gpuensemble.backends.rules.splits import (
    MISSING_BIN,
    N_BINS,
    UNRANKED,
    Penalties,
    category_evidence,
    category_key,
)

GROUP_CELLS = 2 * N_BINS * GROUP_COLUMNS
WORD_SEGMENTS = 64 // SEGMENT_BINS


def key_of(own: Sums, total: Sums, penalties: Penalties) -> int:
    """`category_key` as an integer of the same order: most GPUs compare float64 slowly."""
    smoothing = penalties.category_smoothing
    key = category_key(own.gradient, own.hessian, total.gradient, total.hessian, smoothing, 1.0)
    return ordered_bits(bits_of_float(key))


def evidence_of(own: Sums, total: Sums, penalties: Penalties) -> int:
    return category_evidence(own.gradient, own.hessian, total.gradient, total.hessian, penalties)


def column_sum(column: Column, own: int) -> int:
    """The sum of a number over the threads of each column. The column's cells are overwritten."""
    column.cells[first_bin() * GROUP_COLUMNS] = own
    sync_block()
    total = 0
    for other in range(0, N_BINS, SEGMENT_BINS):
        total += column.cells[other * GROUP_COLUMNS]
    sync_block()
    return total


def count_earlier(all_keys: Pointer, keys: Pointer, ranks: Pointer) -> None:
    """Rank a thread's bins from 1 among the keys of their column."""
    for k in unrolled(SEGMENT_BINS):
        ranks[k] = 1
    for other in range(1, N_BINS):
        other_key = all_keys[other * GROUP_COLUMNS]
        if other_key != bits_of_float(UNRANKED):
            for k in unrolled(SEGMENT_BINS):
                ranks[k] += other_key < keys[k] + (other < first_bin() + k)


def rearrange(
    segment: Segment, penalties: Penalties, is_categorical: bool, ranks: Pointer
) -> Segment:
    """The cumulative sums by rank, in the segment's registers. Other columns stay as they are."""
    cells = shared_array(np.int64, GROUP_CELLS)
    keys = register_array(np.int64, SEGMENT_BINS)
    column = Column(cells + thread_index() % GROUP_COLUMNS, GROUP_COLUMNS)
    gradients = segment.gradients
    hessians = segment.hessians
    store_segment(column, segment)
    sync_block()
    before = Sums(0, 0)
    if first_bin() > 0:
        before = sums_at(column, first_bin() - 1)
    sync_block()

    evidence = 0
    for k in unrolled(SEGMENT_BINS):
        category = minus(Sums(gradients[k], hessians[k]), before)
        before = plus(before, category)
        gradients[k] = category.gradient
        hessians[k] = category.hessian
        if is_categorical and category.hessian != 0:
            evidence += evidence_of(category, segment.total, penalties)
    evidence = column_sum(column, evidence)

    has_rank = False
    for k in unrolled(SEGMENT_BINS):
        keys[k] = bits_of_float(UNRANKED)
        if evidence > 0 and hessians[k] != 0 and first_bin() + k != MISSING_BIN:
            keys[k] = key_of(Sums(gradients[k], hessians[k]), segment.total, penalties)
        has_rank |= keys[k] != bits_of_float(UNRANKED)
        column.cells[(first_bin() + k) * GROUP_COLUMNS] = keys[k]
    sync_block()
    if has_rank:
        count_earlier(column.cells, keys, ranks)
    sync_block()

    for k in unrolled(SEGMENT_BINS):
        store_sums(column, first_bin() + k, 0, 0)
    sync_block()
    unranked = Sums(0, 0)
    for k in unrolled(SEGMENT_BINS):
        if keys[k] == bits_of_float(UNRANKED):
            ranks[k] = MISSING_BIN if is_categorical else first_bin() + k
        if ranks[k] == MISSING_BIN:
            unranked = plus(unranked, Sums(gradients[k], hessians[k]))
        else:
            store_sums(column, ranks[k], gradients[k], hessians[k])
    if unranked.hessian != 0:
        shared_add(column.cells, 0, unranked.gradient)
        shared_add(column.cells, GROUP_COLUMNS, unranked.hessian)
    sync_block()
    return take_sums(column, True, gradients, hessians)


def write_bitsets(ranks: Pointer, in_group: int, high: int, bitsets: Pointer) -> None:
    """The thread block writes the two bitsets of a `Candidate`, for one column of its group."""
    parts = shared_array(np.int32, 2 * N_SEGMENTS)
    thread = thread_index()
    if thread % GROUP_COLUMNS == in_group:
        ranked = 0
        going_left = 0
        for k in unrolled(SEGMENT_BINS):
            ranked |= (ranks[k] != MISSING_BIN) << k
            going_left |= (ranks[k] <= high) << k
        parts[thread // GROUP_COLUMNS] = ranked
        parts[N_SEGMENTS + thread // GROUP_COLUMNS] = ranked & going_left
    sync_block()
    if thread < CANDIDATE_BITSETS:
        word = 0
        for k in unrolled(WORD_SEGMENTS):
            word |= parts[thread * WORD_SEGMENTS + k] << (k * SEGMENT_BINS)
        bitsets[thread] = word
    sync_block()
