"""Evaluating a tree's first 255 splits, its *top*, on 512 rows at once, with a bit for each row.

Each leaf of the top has a bitmap of its rows. At first all rows are in leaf 0. Step k applies one
split: of the rows in its leaf, those that go right move to leaf k + 1. The bitmaps are then folded
into the eight bits of each row's leaf.

A block's bin indices are eight vectors of bytes, and bit j of a bitmap's byte i stands for byte i
of vector j. So bytes and bitmaps turn into each other by shifts and masks, on every processor.

A split compares all eight vectors, unless many trees share a bitmap *index*. For each column and
each k, that has the rows whose high hexadecimal digit is at least k, and likewise the low digit.
"""

from collections.abc import Callable

import numpy as np

from gpuensemble.aliases import Int
from gpuensemble.backends.cpu.binning.columns import BLOCK
from gpuensemble.backends.cpu.runtime.intrinsics import (
    SHUFFLE_BYTES,
    get,
    load,
    look_up,
    prefetch,
    put,
    splat,
)
from gpuensemble.backends.cpu.runtime.jit import routine
from gpuensemble.backends.rules.ops import minimum, where

MAX_TOP_LEAVES = 256
BITMAP_ROWS = 2 * BLOCK
BITMAP = BITMAP_ROWS // 8  # bytes

# Where a column's bitmaps start in an index. A digit has them for k from 0 to 16, but the missing
# values take the place of the low digit's first, which no split needs.
HIGH_DIGIT, NO_ROWS, LOW_DIGIT, MISSING = 0, 16 * BITMAP, 17 * BITMAP, 17 * BITMAP
INDEX_BYTES = 34 * BITMAP

# Fields of a step. SOURCE is where the bitmap of the split's leaf starts.
SOURCE = 0
# A row goes right if its bin in COLUMN plus OFFSET, as a signed byte, is above LIMIT. Bytes wrap
# around, so that tests both ends of a range. A categorical split's OFFSET is -1 less the place
# of its bitset.
COLUMN, OFFSET, LIMIT = 1, 2, 3
# The same split as places in an index.
HIGH_AT, LOW_AT, MISSING_AT = 4, 5, 6
STEP_FIELDS = 7

BIT_OF_BYTE = (1 << np.arange(SHUFFLE_BYTES) % 8).astype(np.int8)


def write_step(step: np.ndarray, source: int, column: int, low: int, high: int) -> None:
    """A step whose rows go left if their bins are from `low`, which is 0 or 1, to `high`."""
    step[SOURCE] = source * BITMAP
    step[COLUMN] = column
    step[OFFSET] = 128 - low
    step[LIMIT] = high - low - 128
    step[HIGH_AT] = column * INDEX_BYTES + HIGH_DIGIT + (high >> 4) * BITMAP
    step[LOW_AT] = column * INDEX_BYTES + LOW_DIGIT + ((high & 15) + 1) * BITMAP
    step[MISSING_AT] = column * INDEX_BYTES + where(low == 0, NO_ROWS, MISSING)


def filled(byte: int) -> Int:
    return splat(np.int8(byte), BITMAP)


def bins_of(columns: np.ndarray, halves: tuple[int, int], column: int, j: int) -> Int:
    """Vector j of a block, whose two halves start at those rows."""
    first = column * columns.shape[1] + where(j < 4, halves[0], halves[1])
    return load(columns, first + (j & 3) * BITMAP, BITMAP)


def swap_bits(vectors: np.ndarray, at: int, distance: int, mask: int) -> None:
    for j in range(8):
        if j & distance == 0:
            first, second = at + j * BITMAP, at + (j + distance) * BITMAP
            a, b = load(vectors, first, BITMAP), load(vectors, second, BITMAP)
            change = ((a >> distance) ^ b) & mask
            put(vectors, first, a ^ (change << distance))
            put(vectors, second, b ^ change)


@routine
def transpose_bits(vectors: np.ndarray, at: int) -> None:
    """Among eight vectors, bit b of a byte of vector j becomes bit j of that byte of vector b."""
    swap_bits(vectors, at, 4, 0x0F)
    swap_bits(vectors, at, 2, 0x33)
    swap_bits(vectors, at, 1, 0x55)


def index_digit(bits: np.ndarray, first_bit: int, index: np.ndarray, at: int) -> None:
    """From the bitmaps of a digit's four bits, those of the rows where it is at least k."""
    put(index, at, filled(-1))
    for bit in range(4):
        is_set = load(bits, (first_bit + bit) * BITMAP, BITMAP)
        for k in range(1 << bit):
            by_lower_bits = load(index, at + k * BITMAP, BITMAP)
            put(index, at + k * BITMAP, is_set | by_lower_bits)
            put(index, at + (k + (1 << bit)) * BITMAP, is_set & by_lower_bits)
    put(index, at + NO_ROWS, filled(0))


@routine
def fill_index(
    columns: np.ndarray, halves: tuple[int, int], index: np.ndarray, scratch: np.ndarray
) -> None:
    for column in range(len(index) // INDEX_BYTES):
        for j in range(8):
            put(scratch, j * BITMAP, bins_of(columns, halves, column, j))
        transpose_bits(scratch, 0)
        high, low = column * INDEX_BYTES + HIGH_DIGIT, column * INDEX_BYTES + LOW_DIGIT
        index_digit(scratch, 4, index, high)
        index_digit(scratch, 0, index, low)
        is_present = load(index, high + BITMAP, BITMAP) | load(index, low + BITMAP, BITMAP)
        put(index, column * INDEX_BYTES + MISSING, is_present ^ -1)


def outside_bitset(
    bitsets: np.ndarray, at: int, columns: np.ndarray, halves: tuple[int, int], column: int
) -> Int:
    """The bitmap of the rows whose bins are not in the bitset that starts at word `at`."""
    bitset_bytes, outside = bitsets.view(np.int8), filled(0)
    for j in range(8):
        bins = bins_of(columns, halves, column, j)
        byte = (bins >> 3) & (SHUFFLE_BYTES - 1)
        lower = look_up(load(bitset_bytes, 8 * at, SHUFFLE_BYTES), byte)
        upper = look_up(load(bitset_bytes, 8 * at + SHUFFLE_BYTES, SHUFFLE_BYTES), byte)
        bit = look_up(load(BIT_OF_BYTE, 0, SHUFFLE_BYTES), bins & 7)
        outside = outside | where(where(bins < 0, upper, lower) & bit == 0, filled(1 << j), 0)
    return outside


def without_bitsets(
    bitsets: np.ndarray, at: int, columns: np.ndarray, halves: tuple[int, int], column: int
) -> Int:
    """Stands in for `outside_bitset`, which is slow to compile, in a model without bitsets."""
    return filled(0)


@routine
def evaluate_top(
    outside: Callable[..., Int],
    bitsets: np.ndarray,
    steps: np.ndarray,
    columns: np.ndarray,
    halves: tuple[int, int],
    index: np.ndarray,
    bitmaps: np.ndarray,
    leaves: np.ndarray,
) -> None:
    """Write the top leaves of a block's rows. The index may be empty, and `bitmaps` is scratch."""
    put(bitmaps, 0, filled(-1))
    for step in range(len(steps)):
        at = step * STEP_FIELDS
        column, offset = get(steps, at + COLUMN), get(steps, at + OFFSET)
        # No boolean vector may leave its branch: without AVX-512, it would do so lane by lane.
        if offset < 0:
            right = outside(bitsets, -1 - offset, columns, halves, column)
        elif len(index) > 0:
            high = get(steps, at + HIGH_AT)
            right = load(index, high, BITMAP) & load(index, get(steps, at + LOW_AT), BITMAP)
            right = right | load(index, high + BITMAP, BITMAP)
            right = right | load(index, get(steps, at + MISSING_AT), BITMAP)
        else:
            right = filled(0)
            for j in range(8):
                prefetch(columns, column * columns.shape[1] + halves[0] + BITMAP_ROWS + j * BITMAP)
                is_above = bins_of(columns, halves, column, j) + offset > get(steps, at + LIMIT)
                right = right | where(is_above, filled(1 << j), 0)
        source = get(steps, at + SOURCE)
        rows = load(bitmaps, source, BITMAP)
        put(bitmaps, source, rows & (right ^ -1))
        put(bitmaps, (step + 1) * BITMAP, rows & right)

    # The upper half of the leaves have the highest bit set. Then they join the lower half.
    n_leaves = len(steps) + 1
    for bit in range(7, -1, -1):
        half, is_set = BITMAP << bit, filled(0)
        for upper in range(half, n_leaves * BITMAP, BITMAP):
            rows = load(bitmaps, upper, BITMAP)
            is_set = is_set | rows
            put(bitmaps, upper - half, load(bitmaps, upper - half, BITMAP) | rows)
        put(leaves, bit * BITMAP, is_set)
        n_leaves = minimum(n_leaves, 1 << bit)
    transpose_bits(leaves, 0)
