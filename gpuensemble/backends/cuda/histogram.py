"""Sum the histograms of a batch of builds.

A block sums one tile of columns at a time in shared memory, where only 32-bit atomics are native.
A cell that wraps around carries to the int64 histogram at once, so the sums are exact for any
number of rows.
"""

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
    WARP,
    Pointer,
    atomic_add,
    block_count,
    block_index,
    byte_of,
    dynamic_shared,
    int32,
    kernel,
    register_array,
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
ROWS_IN_FLIGHT = 8
# Emptying the shared histogram is estimated to cost as much as adding this many rows.
FLUSH_ROWS = 2048


def wrapped(before: int, term: int) -> int:
    """Negative if the sum of two int32 overflows."""
    after = wrapping_add(before, term)
    return (before ^ after) & (term ^ after)


def add_word(word: int, digits: int, cells: Pointer, histogram: Pointer, scale: int) -> None:
    """Add a row's digits to the bins of the four columns in one of its words."""
    places = register_array(np.int32, WORD_COLUMNS)
    before = register_array(np.int32, 2 * WORD_COLUMNS)
    terms = register_array(np.int32, 2)
    terms[0] = digits
    terms[1] = digits >> 32
    first_column = (thread_index() % TILE_WORDS) * WORD_COLUMNS
    any_wrapped = int32(0)
    for step in unrolled(WORD_COLUMNS):
        # A warp holds four rows, and each starts at another byte. Its lanes are then on 32
        # different columns, hence on different banks, however skewed the bins are.
        byte = (step + thread_index() // TILE_WORDS) % WORD_COLUMNS
        places[step] = byte_of(int32(word), byte) * BIN_CELLS + first_column + byte
        for k in unrolled(2):
            before[2 * step + k] = atomic_add(cells + k * TILE_COLUMNS, places[step], terms[k])
            any_wrapped |= wrapped(int32(before[2 * step + k]), int32(terms[k]))
    if any_wrapped < 0:
        for step in unrolled(WORD_COLUMNS):
            for k in unrolled(2):
                if wrapped(int32(before[2 * step + k]), int32(terms[k])) < 0:
                    carry = 1 << 32 if terms[k] > 0 else -(1 << 32)
                    atomic_add(histogram + k * TILE_COLUMNS, places[step], carry * scale)


def add_rows(
    order: Pointer, n_rows: int, words: Pointer, digits: Pointer, histogram: Pointer, scale: int
) -> None:
    """Add one digit of some rows to one tile's histogram. Shared memory is zero before and after."""
    cells = dynamic_shared(words)
    row_words = register_array(np.int32, ROWS_IN_FLIGHT)
    row_digits = register_array(np.int64, ROWS_IN_FLIGHT)
    for first in range(thread_index() // TILE_WORDS, n_rows, ROWS_IN_FLIGHT * ROWS_ABREAST):
        for k in unrolled(ROWS_IN_FLIGHT):
            row = order[min(first + k * ROWS_ABREAST, n_rows - 1)]
            row_words[k] = words[row * TILE_WORDS + thread_index() % TILE_WORDS]
            row_digits[k] = digits[row]
        for k in unrolled(ROWS_IN_FLIGHT):
            if first + k * ROWS_ABREAST < n_rows:
                add_word(row_words[k], row_digits[k], cells, histogram, scale)
    sync_block()
    for place in range(thread_index(), TILE_CELLS, THREADS):
        if cells[place] != 0:
            atomic_add(histogram, place, cells[place] * scale)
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
        node = built_node(tree, first_build + thread_index())
        length = n_passes * (FLUSH_ROWS + count_rows(tree, node))
    # The plan borrows the histogram's shared memory: some GPUs have none to spare.
    scratch = dynamic_shared(pool.built)
    line = block_prefix(length, scratch)
    share = max(line.total // block_count() + 1, FLUSH_ROWS)
    start = share * block_index()
    remaining = min(share, line.total - start)
    if remaining <= 0:
        return
    if line.before <= start and start < line.before + length:
        scratch[WARP] = thread_index()
        scratch[WARP + 1] = start - line.before
    sync_block()
    slot = scratch[WARP]
    position = scratch[WARP + 1]
    sync_block()
    for place in range(thread_index(), TILE_CELLS // 2, THREADS):
        scratch[place] = 0
    sync_block()

    while remaining > 0:
        node = built_node(tree, first_build + slot)
        length = FLUSH_ROWS + count_rows(tree, node)
        current = position // length
        done = position - current * length
        taken = min(length - done, remaining)
        skipped = max(done - FLUSH_ROWS, 0)
        n_rows = done + taken - FLUSH_ROWS - skipped
        if n_rows > 0:
            digit = current // tiles.n_tiles
            tile = current - digit * tiles.n_tiles
            add_rows(
                row_order(rows, level) + tree.begin[node] + skipped,
                n_rows,
                tiles.words + tile * rows.n_rows * TILE_WORDS,
                rows.digits + digit * rows.n_rows,
                pool.built + (slot * tiles.n_tiles + tile) * TILE_CELLS,
                1 << (digit * DIGIT_BITS),
            )
        remaining -= taken
        position += taken
        if position == n_passes * length:
            slot += 1
            position = 0
