"""Summing rows into histograms.

Rows are added to an accumulator of one int64 a cell, [group][bin][lane]. Usually that word holds
the gradient in its high half and the Hessian in its low half, so a cell costs one addition.
Statistics too large for that take a pass each.

If the sums over all rows fit their halves, histograms have the same form. Otherwise they are
[group][bin][gradient, Hessian][lane], and the accumulator is emptied into them before it overflows.
"""

import numpy as np
from llvmlite.ir import IntType, IRBuilder, Value
from numba.core.types import Array, Type, int64, void
from numba.extending import intrinsic

from gpuensemble.aliases import Int
from gpuensemble.backends.cpu.boosting.state import (
    HALF_CAPACITY,
    LANES,
    LOW_HALF,
    MAX_GROUPS,
    PREFETCH_ROWS,
    DenseTree,
)
from gpuensemble.backends.cpu.runtime import intrinsics
from gpuensemble.backends.cpu.runtime.compiler import Context, Signature
from gpuensemble.backends.cpu.runtime.intrinsics import (
    INT64,
    Typed,
    get,
    load,
    prefetch,
    put,
    splat,
)
from gpuensemble.backends.cpu.runtime.jit import routine
from gpuensemble.backends.rules.ops import minimum
from gpuensemble.backends.rules.splits import N_BINS


@intrinsic
def add_row(typing: object, sums: Array, words: Array, at: Type, width: Type, term: Type) -> Typed:
    """Add `term` to the cell of each of the `width` bins that start at words.flat[at].

    The loop is unrolled in full and entered at lane `width - 1`, so that every address is a
    constant plus the bin.
    """

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: list[Value]) -> None:
        bins = intrinsics.address(context, builder, words, args[1], args[2])
        bins = builder.bitcast(bins, IntType(8).as_pointer())
        following = done = builder.append_basic_block()
        entry = builder.switch(args[3], done)
        for column in range(MAX_GROUPS * LANES):
            block = builder.append_basic_block()
            entry.add_case(INT64(column + 1), block)
            builder.position_at_end(block)
            bin_ = builder.zext(builder.load(builder.gep(bins, [INT64(column)])), INT64)
            first = column // LANES * N_BINS * LANES + column % LANES
            cell = builder.add(builder.mul(bin_, INT64(LANES)), INT64(first))
            pointer = intrinsics.address(context, builder, sums, args[0], cell)
            builder.store(builder.add(builder.load(pointer), args[4]), pointer)
            builder.branch(following)
            following = block
        builder.position_at_end(done)

    return void(sums, words, int64, int64, int64), emit


def read_bin(histogram: np.ndarray, bin_: int, bin_words: int) -> tuple[Int, Int]:
    """The gradient and Hessian sums of a bin, in all lanes of a feature group."""
    first = load(histogram, bin_ * bin_words, LANES)
    if bin_words == LANES:
        return first >> 32, first & LOW_HALF
    return first, load(histogram, bin_ * bin_words + LANES, LANES)


def read_cell(histogram: np.ndarray, cell: int, bin_words: int) -> tuple[int, int]:
    """The same in one lane."""
    first, is_packed = get(histogram, cell), bin_words == LANES
    hessian = first & LOW_HALF if is_packed else get(histogram, cell + LANES)
    return first >> 32 if is_packed else first, hessian


def subtract(parent: np.ndarray, child: np.ndarray, out: np.ndarray, begin: int, end: int) -> None:
    for cell in range(begin, end, LANES):
        put(out, cell, load(parent, cell, LANES) - load(child, cell, LANES))


@routine
def sum_rows(
    dense: DenseTree, block: int, begin: int, end: int, out: np.ndarray, thread: int
) -> None:
    """Write a feature block's histograms over rows `begin` to `end` of the frontier to `out`."""
    tree, blocks, state = dense.tree, dense.blocks, dense.tree.state
    first_group = block * blocks.groups_per_block
    width = minimum(blocks.groups_per_block * LANES, len(blocks.columns) - first_group * LANES)
    words, row_words = blocks.words[block], blocks.words.shape[2]
    rows, accumulator = tree.rows[state.depth % 2], dense.accumulators[thread]
    statistics, is_packed = tree.statistics[state.output], state.is_packed == 1
    bin_words, n_passes, i = state.bin_words, 0, begin
    while True:
        capacity = HALF_CAPACITY if is_packed else (1 << 63) - 1
        while i < end:
            row = get(rows, i)
            value = get(statistics, row)
            capacity -= abs(value >> 32) + (value & LOW_HALF)
            if capacity < 0:
                break
            ahead = get(rows, i + PREFETCH_ROWS)
            prefetch(words, ahead * row_words)
            prefetch(statistics, ahead)
            add_row(accumulator, words, row * row_words, width, value)
            i += 1
        for group in range((width + LANES - 1) // LANES):
            for bin_ in range(blocks.group_bins[first_group + group]):
                cell = (group * N_BINS + bin_) * LANES
                gradients, hessians = 2 * cell, 2 * cell + LANES
                sums = load(accumulator, cell, LANES)
                put(accumulator, cell, splat(0, LANES))
                if bin_words == LANES:
                    put(out, cell, sums)
                elif not is_packed:
                    put(out, gradients + n_passes * LANES, sums)
                elif n_passes == 0:
                    put(out, gradients, sums >> 32)
                    put(out, hessians, sums & LOW_HALF)
                else:
                    put(out, gradients, load(out, gradients, LANES) + (sums >> 32))
                    put(out, hessians, load(out, hessians, LANES) + (sums & LOW_HALF))
        n_passes += 1
        if not is_packed and n_passes == 1:
            statistics, i = tree.hessians, begin
        elif i == end:
            return
