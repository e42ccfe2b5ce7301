"""Sum the histograms of a batch of builds.

A block sums one tile of columns at a time in shared memory, where only 32-bit atomics are native.
A cell that wraps around carries to the int64 histogram at once, so the sums are exact for any
number of rows.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.encode import TILE_COLUMNS, TILE_WORDS, WORD_COLUMNS, Tiles
from gpuensemble.backends.cuda.frontier import (
    BIN_CELLS,
    DIGIT_BITS,
    N_DIGITS,
    TILE_CELLS,
    Pool,
    Rows,
    Tree,
    built_node,
    count_builds,
    count_rows,
    row_order,
)
from gpuensemble.backends.cuda.jit.language import (
    Pointer,
    atomic_add,
    block_count,
    block_index,
    byte_of,
    computed,
    dynamic_shared,
    int32,
    kernel,
    register_array,
    rotate_bytes,
    sync_block,
    thread_index,
    unrolled,
    wrapping_add,
)
from gpuensemble.backends.cuda.threads import block_prefix

THREADS = 1024
SHARED_BYTES = 4 * TILE_CELLS
# The plan of a batch takes a thread per build.
MAX_BATCH_SIZE = THREADS

# A row's words go to neighbouring lanes, so a block takes this many rows side by side.
ROWS_ABREAST = THREADS // TILE_WORDS
# Each thread fetches this many rows before it adds any, to hide the time that the gathers take.
ROWS_IN_FLIGHT = 6
# Emptying the shared histogram is estimated to cost as much as adding this many rows.
FLUSH_ROWS = 2048


class Pass(NamedTuple):
    """One digit of some rows, to be added to one tile's histogram."""

    order: Pointer
    n_rows: int
    words: Pointer
    digits: Pointer
    histogram: Pointer
    shift: int  # the digit's place, in bits


def overflow(before: int, term: int) -> int:
    """Negative if the sum of two int32 overflows."""
    after = wrapping_add(before, term)
    return (before ^ after) & (term ^ after)


def add_word(word: int, digits: int, columns: Pointer, job: Pass) -> None:
    """Add a row's digits to the bins in the bytes of `word`, which belong to these columns."""
    cells = dynamic_shared(job.words)
    places = register_array(np.int32, WORD_COLUMNS)
    overflows = register_array(np.int32, 2 * WORD_COLUMNS)
    terms = register_array(np.int32, 2)
    terms[0] = digits
    terms[1] = digits >> 32
    any_overflow = int32(0)
    for byte in unrolled(WORD_COLUMNS):
        places[byte] = byte_of(word, byte) * BIN_CELLS + columns[byte]
        for k in unrolled(2):
            before = atomic_add(cells + k * TILE_COLUMNS, places[byte], terms[k])
            overflows[2 * byte + k] = overflow(before, int32(terms[k]))
            any_overflow |= overflows[2 * byte + k]
    if any_overflow < 0:
        for byte in unrolled(WORD_COLUMNS):
            for k in unrolled(2):
                if overflows[2 * byte + k] < 0:
                    lost = (1 << 32) << job.shift
                    carry = lost if terms[k] > 0 else -lost
                    atomic_add(job.histogram + k * TILE_COLUMNS, places[byte], carry)


def add_rows(job: Pass) -> None:
    """Do a pass. Shared memory is zero before and after."""
    # A warp holds four rows, and each turns its words by another number of bytes. The lanes are
    # then always on 32 different columns, hence on different banks, however skewed the bins are.
    word = thread_index() % TILE_WORDS
    turn = int32(thread_index() // TILE_WORDS % WORD_COLUMNS)
    columns = register_array(np.int32, WORD_COLUMNS)
    for byte in unrolled(WORD_COLUMNS):
        columns[byte] = word * WORD_COLUMNS + (byte + turn) % WORD_COLUMNS
    own_words = computed(job.words + word)
    all_digits = computed(job.digits)
    order = computed(job.order)
    words = register_array(np.int32, ROWS_IN_FLIGHT)
    digits = register_array(np.int64, ROWS_IN_FLIGHT)
    last = int32(job.n_rows - 1)
    first = int32(thread_index() // TILE_WORDS)
    while first <= last:
        for k in unrolled(ROWS_IN_FLIGHT):
            row = order[min(int32(first + k * ROWS_ABREAST), last)]
            words[k] = own_words[row * TILE_WORDS]
            digits[k] = all_digits[row]
        for k in unrolled(ROWS_IN_FLIGHT):
            # Adding zeros past the end is cheaper than a branch for every row.
            present = int32(first + k * ROWS_ABREAST) <= last
            add_word(rotate_bytes(words[k], turn), digits[k] if present else 0, columns, job)
        first += ROWS_IN_FLIGHT * ROWS_ABREAST
    cells = dynamic_shared(job.words)
    sync_block()
    for place in range(thread_index(), TILE_CELLS, THREADS):
        if cells[place] != 0:
            atomic_add(job.histogram, place, cells[place] * (1 << job.shift))
            cells[place] = 0
    sync_block()


@kernel(threads=THREADS)
def sum_histograms(
    tree: Tree, rows: Rows, tiles: Tiles, pool: Pool, level: int, first_build: int
) -> None:
    """Each build needs a pass over its rows per tile and digit. Blocks take equal shares of them.

    The passes lie end to end on a line, each FLUSH_ROWS longer than its rows.
    """
    n_builds = count_builds(tree, pool, first_build)
    if n_builds <= 0:
        return
    n_passes = tiles.n_tiles * tree.state[N_DIGITS]
    length = 0
    if thread_index() < n_builds:
        node = built_node(tree, pool, first_build + thread_index())
        length = FLUSH_ROWS + count_rows(tree, node)
    # The plan borrows the histogram's shared memory: some GPUs have none to spare.
    scratch = dynamic_shared(pool.built)
    line = block_prefix(n_passes * length, scratch)
    share = max(line.total // block_count() + 1, FLUSH_ROWS)
    start = share * block_index()
    remaining = min(share, line.total - start)
    if remaining <= 0:
        return
    if line.before <= start and start < line.before + n_passes * length:
        scratch[0] = thread_index()
        scratch[1] = (start - line.before) // length
        scratch[2] = (start - line.before) % length
    sync_block()
    # Narrow where they can be: with 1024 threads, each has only 64 registers.
    slot = int32(scratch[0])
    tile = int32(scratch[1] // tree.state[N_DIGITS])
    digit = int32(scratch[1] % tree.state[N_DIGITS])
    done = scratch[2]
    sync_block()
    for place in range(thread_index(), TILE_CELLS // 2, THREADS):
        scratch[place] = 0
    sync_block()

    while remaining > 0:
        node = built_node(tree, pool, first_build + slot)
        length = FLUSH_ROWS + count_rows(tree, node)
        taken = min(length - done, remaining)
        skipped = max(done - FLUSH_ROWS, 0)
        job = Pass(
            row_order(rows, level) + tree.begin[node] + skipped,
            done + taken - FLUSH_ROWS - skipped,
            tiles.words + tile * rows.n_rows * TILE_WORDS,
            rows.digits + digit * rows.n_rows,
            pool.built + (slot * tiles.n_tiles + tile) * TILE_CELLS,
            int32(digit * DIGIT_BITS),
        )
        remaining -= taken
        done = 0
        digit += 1
        if digit == tree.state[N_DIGITS]:
            digit = 0
            tile += 1
        if tile == tiles.n_tiles:
            tile = 0
            slot += 1
        if job.n_rows > 0:
            add_rows(job)
