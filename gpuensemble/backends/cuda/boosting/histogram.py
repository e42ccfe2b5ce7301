"""Sum the histograms of a batch of nodes.

A thread block sums one feature block at a time in shared memory, where only 32-bit atomics are
native. A cell that wraps around carries to the int64 histogram at once, so the sums are exact for
any number of rows.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.binning.encode import (
    BIN_CELLS,
    BLOCK_CELLS,
    BLOCK_COLUMNS,
    BLOCK_WORDS,
    WORD_COLUMNS,
    FeatureBlocks,
)
from gpuensemble.backends.cuda.boosting import state
from gpuensemble.backends.cuda.boosting.state import Pool, RowBuffers, Tree
from gpuensemble.backends.cuda.runtime.language import (
    Pointer,
    atomic_add,
    block_count,
    block_index,
    byte_of,
    computed,
    dynamic_shared,
    int32,
    kernel,
    quotient,
    register_array,
    rotate_bytes,
    sync_block,
    thread_index,
    unrolled,
    wrapping_add,
)
from gpuensemble.backends.cuda.runtime.threads import block_prefix
from gpuensemble.backends.rules.ops import where

THREADS = 1024
SHARED_BYTES = 4 * BLOCK_CELLS
PAIRS_PER_THREAD = BLOCK_CELLS // 2 // THREADS
# The plan of a batch takes a thread per node.
MAX_BATCH_SIZE = THREADS

# A row's words go to neighbouring lanes, so a thread block takes this many rows side by side.
ROWS_ABREAST = THREADS // BLOCK_WORDS
# Each thread fetches this many rows before it adds any, to hide the time that the gathers take.
ROWS_IN_FLIGHT = 6
# Emptying the shared histogram is estimated to cost as much as adding this many rows.
FLUSH_ROWS = 2048


class Pass(NamedTuple):
    """One digit of some rows, to be added to one feature block's histogram."""

    order: Pointer
    n_rows: int
    words: Pointer
    digits: Pointer
    are_ordered: bool  # whether the digits lie like `order`, and not by row
    histogram: Pointer  # where cells carry to; None if none can overflow
    shift: int  # the digit's place, in bits


def overflow(before: int, term: int) -> int:
    """Negative if the sum of two int32 overflows."""
    after = wrapping_add(before, term)
    return (before ^ after) & (term ^ after)


def add_small_word(word: int, digits: int, columns: Pointer, cells: Pointer) -> None:
    """`add_word` where no cell can overflow."""
    for byte in unrolled(WORD_COLUMNS):
        place = int32(byte_of(word, byte) * BIN_CELLS + columns[byte])
        atomic_add(cells, place, int32(digits))
        atomic_add(cells + BLOCK_COLUMNS, place, int32(digits >> 32))


def add_word(word: int, digits: int, columns: Pointer, job: Pass) -> None:
    """Add a row's digits to the bins in the bytes of `word`, which belong to these columns."""
    cells = dynamic_shared(job.words)
    places = register_array(np.int32, WORD_COLUMNS)
    overflows = register_array(np.int32, 2 * WORD_COLUMNS)
    addends = register_array(np.int32, 2)
    addends[0] = digits
    addends[1] = digits >> 32
    any_overflow = int32(0)
    for byte in unrolled(WORD_COLUMNS):
        places[byte] = byte_of(word, byte) * BIN_CELLS + columns[byte]
        for k in unrolled(2):
            before = atomic_add(cells + k * BLOCK_COLUMNS, places[byte], addends[k])
            overflows[2 * byte + k] = overflow(before, int32(addends[k]))
            any_overflow |= overflows[2 * byte + k]
    if any_overflow < 0:
        for byte in unrolled(WORD_COLUMNS):
            for k in unrolled(2):
                if overflows[2 * byte + k] < 0:
                    sign = (addends[k] >> 31) | 1
                    carry = sign * (1 << 32) << job.shift
                    atomic_add(job.histogram + k * BLOCK_COLUMNS, places[byte], carry)


def clear_cells(pairs: Pointer) -> None:
    """Zero the shared histogram, given as int64."""
    for k in unrolled(PAIRS_PER_THREAD):
        pairs[k * THREADS + thread_index()] = 0
    sync_block()


def add_rows(job: Pass) -> None:
    """Add a pass to the shared histogram."""
    # A warp holds four rows, and each turns its words by another number of bytes. The lanes are
    # then always on 32 different columns, hence on different banks, however skewed the bins are.
    word = thread_index() % BLOCK_WORDS
    turn = int32(thread_index() // BLOCK_WORDS % WORD_COLUMNS)
    columns = register_array(np.int32, WORD_COLUMNS)
    for byte in unrolled(WORD_COLUMNS):
        columns[byte] = word * WORD_COLUMNS + (byte + turn) % WORD_COLUMNS
    own_words = computed(job.words + word)
    all_digits = computed(job.digits)
    order = computed(job.order)
    words = register_array(np.int32, ROWS_IN_FLIGHT)
    digits = register_array(np.int64, ROWS_IN_FLIGHT)
    last = int32(job.n_rows - 1)
    first = int32(thread_index() // BLOCK_WORDS)
    while first <= last:
        for k in unrolled(ROWS_IN_FLIGHT):
            place = min(int32(first + k * ROWS_ABREAST), last)
            row = int32(order[place])
            words[k] = own_words[row * BLOCK_WORDS]
            digits[k] = all_digits[where(job.are_ordered, place, row)]
        for k in unrolled(ROWS_IN_FLIGHT):
            present = int32(first + k * ROWS_ABREAST) <= last
            turned = rotate_bytes(words[k], turn)
            if job.histogram is not None:
                # Adding zeros past the end is cheaper than a branch for every row.
                add_word(turned, digits[k] if present else 0, columns, job)
            elif present:
                add_small_word(turned, digits[k], columns, dynamic_shared(job.words))
        first += ROWS_IN_FLIGHT * ROWS_ABREAST
    sync_block()


def flush_cells(job: Pass) -> None:
    """Move the shared histogram to the global one, and leave zeros."""
    cells = dynamic_shared(job.words)
    for place in range(thread_index(), BLOCK_CELLS, THREADS):
        if cells[place] != 0:
            atomic_add(job.histogram, place, cells[place] << job.shift)
            cells[place] = 0
    sync_block()


def length_of(tree: Tree, pool: Pool, node: int) -> int:
    return 0 if state.is_fused(tree, pool, node) else FLUSH_ROWS + state.count_rows(tree, node)


@kernel(threads=THREADS)
def sum_histograms(
    tree: Tree, rows: RowBuffers, blocks: FeatureBlocks, pool: Pool, level: int, first_summed: int
) -> None:
    """Each node needs a pass over its rows per feature block and digit.

    The passes lie end to end on a line, each FLUSH_ROWS longer than its rows, and thread blocks
    take equal parts of that line. Fused nodes have none.
    """
    n_summed = state.count_summed(tree, pool, first_summed)
    if n_summed <= 0:
        return
    n_passes = blocks.n_blocks * tree.state.n_digits
    length = 0
    if thread_index() < n_summed:
        length = length_of(tree, pool, state.summed_node(tree, pool, first_summed + thread_index()))
    # The plan borrows the histogram's shared memory: some GPUs have none to spare.
    scratch = dynamic_shared(pool.summed)
    line = block_prefix(n_passes * length, scratch)
    part = max(line.total // block_count() + 1, FLUSH_ROWS)
    start = part * block_index()
    remaining = min(part, line.total - start)
    if remaining <= 0:
        return
    if line.before <= start and start < line.before + n_passes * length:
        scratch[0] = thread_index() * n_passes + (start - line.before) // length
        scratch[1] = (start - line.before) % length
    sync_block()
    # With 1024 threads, each has only 64 registers: one int32 stands for node, block and digit.
    index = int32(scratch[0])
    done = scratch[1]
    sync_block()
    clear_cells(scratch)

    while remaining > 0:
        n_digits = tree.state.n_digits
        histogram = quotient(index, n_digits)
        digit = index - histogram * n_digits
        slot = quotient(histogram, blocks.n_blocks)
        block = histogram - slot * blocks.n_blocks
        node = state.summed_node(tree, pool, first_summed + slot)
        length = length_of(tree, pool, node)
        if length == 0:
            index += blocks.n_blocks * n_digits
            continue
        taken = min(length - done, remaining)
        skipped = max(done - FLUSH_ROWS, 0)
        begin = tree.begin[node] + skipped
        are_ordered = level > 0 and state.digits_move(tree, rows)
        digits = rows.digits + digit * rows.n_rows
        if are_ordered:
            digits = state.ordered_digits(rows, level) + begin
        job = Pass(
            state.row_order(rows, level) + begin,
            done + taken - FLUSH_ROWS - skipped,
            blocks.words + block * rows.n_rows * BLOCK_WORDS,
            digits,
            are_ordered,
            pool.summed + histogram * BLOCK_CELLS,
            int32(digit * state.DIGIT_BITS),
        )
        remaining -= taken
        done = 0
        index += 1
        if job.n_rows > 0:
            add_rows(job)
            flush_cells(job)
