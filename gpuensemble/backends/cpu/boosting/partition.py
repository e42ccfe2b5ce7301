"""Handing the rows of dense data to the children."""

from typing import Any

import numpy as np

from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.state import PARTITION_ROWS, PREFETCH_ROWS, ROW_LANES, Dense
from gpuensemble.backends.cpu.runtime.intrinsics import (
    SHUFFLE_BYTES,
    as_bits,
    count_bits,
    fetch_add,
    get,
    load,
    look_up,
    prefetch,
    put,
)
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined
from gpuensemble.backends.rules.ops import maximum, minimum
from gpuensemble.backends.rules.record import BY_SET, FEATURE, HIGH, LEFT, LOW, NODE_FIELDS, SET
from gpuensemble.backends.rules.splits import LEAF, goes_left, is_in_bitset

# Below this depth, the rows of a node lie too far apart for the processor to foresee.
NEAR_DEPTH = 3
# Only AVX-512 can move chosen lanes to the front of a vector, but all can shuffle bytes. So rows
# move in fours, and a table has the shuffle for each choice among four.
SHUFFLED_ROWS = SHUFFLE_BYTES // 4
ALL_ROWS = (1 << SHUFFLED_ROWS) - 1
_CHOSEN = np.arange(ALL_ROWS + 1)[:, None] >> np.arange(SHUFFLE_BYTES) // 4 & 1
CHOSEN_FIRST = np.argsort(1 - _CHOSEN, stable=True).astype(np.uint8)


@inlined
def append_chosen(out: np.ndarray, n_out: int, rows: Any, chosen: int) -> None:
    """Write those of four rows whose bits are set to out[n_out:], and the others after them."""
    shuffle = load(CHOSEN_FIRST, chosen * SHUFFLE_BYTES, SHUFFLE_BYTES)
    put(out, 4 * n_out, look_up(rows, shuffle))


@Kernel
def plan_partition(d: Dense, task: int, thread: int) -> int:
    """Return the number of pieces. Those that test one column come together, to share its trip.

    `by_column` is left with the end of each column's pieces.
    """
    w, by_column = d.growth, d.by_column
    for column in range(len(by_column)):
        by_column[column] = 0
    for node in range(w.state[g.PARENTS], w.state[g.FIRST]):
        column, left = w.nodes[node * NODE_FIELDS + FEATURE], w.nodes[node * NODE_FIELDS + LEFT]
        if column != LEAF:
            # The children start empty at the two ends of their parent's rows, and grow inwards.
            begin, end = w.places[node, g.BEGIN], w.places[node, g.END]
            w.places[left, g.BEGIN] = w.places[left, g.END] = begin
            w.places[left + 1, g.BEGIN] = w.places[left + 1, g.END] = end
            w.places[left, g.SIDE] = w.places[left + 1, g.SIDE] = w.state[g.DEPTH] % 2
            by_column[column + 1] += (end - begin + PARTITION_ROWS - 1) // PARTITION_ROWS
    for column in range(1, len(by_column)):
        by_column[column] += by_column[column - 1]
    for node in range(w.state[g.PARENTS], w.state[g.FIRST]):
        column, end = w.nodes[node * NODE_FIELDS + FEATURE], w.places[node, g.END]
        if column != LEAF:
            for begin in range(w.places[node, g.BEGIN], end, PARTITION_ROWS):
                piece = d.pieces[by_column[column]]
                piece[g.NODE] = node
                piece[g.PIECE_BEGIN] = begin
                piece[g.PIECE_END] = minimum(begin + PARTITION_ROWS, end)
                by_column[column] += 1
    return by_column[-1]


@Kernel
def partition_piece(d: Dense, task: int, thread: int) -> int:
    """Pieces land in whatever order they finish: exact sums make the order of rows irrelevant."""
    w, piece = d.growth, d.pieces[d.first_piece[0] + task]
    record = w.nodes[piece[g.NODE] * NODE_FIELDS :]
    column, low, span = d.columns[record[FEATURE]], record[LOW], record[HIGH] - record[LOW]
    depth = w.state[g.DEPTH]
    rows = w.rows[1 - depth % 2][piece[g.PIECE_BEGIN] : piece[g.PIECE_END]]
    lefts, rights = w.row_scratch[thread, 0], w.row_scratch[thread, 1]
    codes = w.row_scratch[thread, 2].view(np.uint8)
    n_asked = maximum(len(rows) - PREFETCH_ROWS, 0) if depth > NEAR_DEPTH else 0
    for i in range(n_asked):
        prefetch(column, get(rows, i + PREFETCH_ROWS))
        put(codes, i, get(column, get(rows, i)))
    for i in range(n_asked, len(rows)):
        put(codes, i, get(column, get(rows, i)))
    if record[HIGH] == BY_SET:
        low, span = 1, 0
        for i in range(len(rows)):
            put(codes, i, is_in_bitset(get(record, SET + (get(codes, i) >> 6)), get(codes, i)))
    n_left = 0
    n_whole = len(rows) - len(rows) % ROW_LANES
    row_bytes, left_bytes, right_bytes = (
        rows.view(np.uint8),
        lefts.view(np.uint8),
        rights.view(np.uint8),
    )
    for first in range(0, n_whole, ROW_LANES):
        # Bytes wrap around, so one comparison tests both ends of the range.
        go_left = as_bits(load(codes, first, ROW_LANES) - low <= span)
        for i in range(0, ROW_LANES, SHUFFLED_ROWS):
            four, chosen = load(row_bytes, 4 * (first + i), SHUFFLE_BYTES), go_left >> i & ALL_ROWS
            append_chosen(left_bytes, n_left, four, chosen)
            append_chosen(right_bytes, first + i - n_left, four, chosen ^ ALL_ROWS)
            n_left += count_bits(chosen)
    for i in range(n_whole, len(rows)):
        put(lefts, n_left, get(rows, i))
        put(rights, i - n_left, get(rows, i))
        n_left += goes_left(get(codes, i), low, low + span)
    n_right = len(rows) - n_left
    place = record[LEFT] * g.PLACE_FIELDS
    left_at = fetch_add(w.places, place + g.END, n_left)
    right_at = fetch_add(w.places, place + g.PLACE_FIELDS + g.BEGIN, -n_right) - n_right
    out = w.rows[depth % 2]
    for i in range(n_left):
        put(out, left_at + i, get(lefts, i))
    for i in range(n_right):
        put(out, right_at + i, get(rights, i))
    return 0
