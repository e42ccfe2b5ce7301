"""Handing the rows of dense data to the children."""

import numpy as np

from gpuensemble.backends.cpu.boosting import growth as g
from gpuensemble.backends.cpu.boosting.growth import PARTITION_ROWS, ROW_LANES, Dense
from gpuensemble.backends.cpu.intrinsics import compress, count, fetch_add, get, load, put
from gpuensemble.backends.cpu.jit import Kernel
from gpuensemble.backends.rules.ops import minimum
from gpuensemble.backends.rules.record import BY_SET, FEATURE, HIGH, LEFT, LOW, NODE_FIELDS, SET
from gpuensemble.backends.rules.splits import LEAF, goes_left, is_in_set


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
    for i in range(len(rows)):
        put(codes, i, get(column, get(rows, i)))
    if record[HIGH] == BY_SET:
        low, span = 1, 0
        for i in range(len(rows)):
            put(codes, i, is_in_set(get(record, SET + (get(codes, i) >> 6)), get(codes, i)))
    n_left = 0
    n_whole = len(rows) - len(rows) % ROW_LANES
    for i in range(0, n_whole, ROW_LANES):
        some_rows = load(rows, i, ROW_LANES)
        # Bytes wrap around, so one comparison tests both ends of the range.
        offsets = load(codes, i, ROW_LANES) - low
        put(lefts, n_left, compress(some_rows, offsets <= span))
        put(rights, i - n_left, compress(some_rows, offsets > span))
        n_left += count(offsets <= span)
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
