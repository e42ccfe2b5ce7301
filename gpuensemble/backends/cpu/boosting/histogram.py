"""Summing rows into histograms.

Rows are added to an accumulator of one int64 a cell, [strip][bin][lane]. Usually that word holds
the gradient in its high half and the Hessian in its low half, so a cell costs one addition.
Statistics too large for that take a pass each.

If the sums over all rows fit their halves, histograms have the same form. Otherwise they are
[strip][bin][gradient, Hessian][lane], and the accumulator is emptied into them before it overflows.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.feature_blocks import LANES, MAX_STRIPS
from gpuensemble.backends.cpu.boosting.state import PREFETCH_ROWS, Dense
from gpuensemble.backends.cpu.runtime.intrinsics import (
    INT64,
    address,
    get,
    load,
    prefetch,
    put,
    splat,
)
from gpuensemble.backends.cpu.runtime.jit import inlined, routine
from gpuensemble.backends.rules.ops import minimum
from gpuensemble.backends.rules.splits import N_BINS

STRIP_WORDS = N_BINS * 2 * LANES  # at most
LOW_HALF = (1 << 32) - 1
HALF_CAPACITY = (1 << 31) - 1


@intrinsic
def add_row(typing: Any, accumulator: Any, words: Any, index: Any, width: Any, value: Any) -> Any:
    """Add `value` to the cell of each of the `width` codes that start at words.flat[index].

    The loop is unrolled in full and entered at lane `width - 1`, so that every address is a
    constant plus the code.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes = address(context, builder, words, args[1], args[2])
        codes = builder.bitcast(codes, ir.IntType(8).as_pointer())
        done = builder.append_basic_block()
        entry = builder.switch(args[3], done)
        following = done
        for column in range(MAX_STRIPS * LANES):
            block = builder.append_basic_block()
            entry.add_case(INT64(column + 1), block)
            builder.position_at_end(block)
            code = builder.zext(builder.load(builder.gep(codes, [INT64(column)])), INT64)
            first = column // LANES * N_BINS * LANES + column % LANES
            cell = builder.add(builder.mul(code, INT64(LANES)), INT64(first))
            pointer = address(context, builder, accumulator, args[0], cell)
            builder.store(builder.add(builder.load(pointer), args[4]), pointer)
            builder.branch(following)
            following = block
        builder.position_at_end(done)

    return types.void(accumulator, words, types.int64, types.int64, types.int64), emit


@inlined
def read_bin(histogram: np.ndarray, code: int, bin_words: int) -> tuple[Any, Any]:
    """The gradient and Hessian sums of a bin in all lanes of a strip."""
    first = load(histogram, code * bin_words, LANES)
    if bin_words == LANES:
        return first >> 32, first & LOW_HALF
    return first, load(histogram, code * bin_words + LANES, LANES)


@routine
def sum_rows(d: Dense, tile: int, begin: int, end: int, out: np.ndarray, thread: int) -> None:
    """Write a tile's histograms over rows `begin` to `end` of the frontier to `out`."""
    w, tiles = d.growth, d.tiles
    first_strip = tile * tiles.strips_per_tile
    width = minimum(tiles.strips_per_tile * LANES, len(tiles.features) - first_strip * LANES)
    words, row_words = tiles.words[tile], tiles.words.shape[2]
    rows, accumulator = w.rows[w.state[g.DEPTH] % 2], d.accumulators[thread]
    packed, bin_words = w.state[g.PACKED] == 1, w.state[g.BIN_WORDS]
    capacity = HALF_CAPACITY if packed else (1 << 63) - 1
    statistics = w.statistics[w.state[g.OUTPUT]]
    zero = splat(0, LANES)
    n_passes = 0
    i = begin
    while True:
        room = capacity
        while i < end:
            row = get(rows, i)
            value = get(statistics, row)
            room -= abs(value >> 32) + (value & LOW_HALF)
            if room < 0:
                break
            ahead = get(rows, i + PREFETCH_ROWS)
            prefetch(words, ahead * row_words)
            prefetch(statistics, ahead)
            add_row(accumulator, words, row * row_words, width, value)
            i += 1
        for strip in range((width + LANES - 1) // LANES):
            for code in range(tiles.strip_bins[first_strip + strip]):
                cell = (strip * N_BINS + code) * LANES
                sums = load(accumulator, cell, LANES)
                put(accumulator, cell, zero)
                if bin_words == LANES:
                    put(out, cell, sums)
                elif not packed:
                    put(out, 2 * cell + n_passes * LANES, sums)
                elif n_passes == 0:
                    put(out, 2 * cell, sums >> 32)
                    put(out, 2 * cell + LANES, sums & LOW_HALF)
                else:
                    put(out, 2 * cell, load(out, 2 * cell, LANES) + (sums >> 32))
                    put(
                        out,
                        2 * cell + LANES,
                        load(out, 2 * cell + LANES, LANES) + (sums & LOW_HALF),
                    )
        n_passes += 1
        if not packed and n_passes == 1:
            statistics = w.hessians
            i = begin
        elif i == end:
            return
