"""Splitting the frontier, and handing rows to the children."""

import numpy as np

from gpuensemble.backends.cpu import growth as g
from gpuensemble.backends.cpu.growth import Growth
from gpuensemble.backends.cpu.intrinsics import compress, count, fetch_add, get, load, put
from gpuensemble.backends.cpu.jit import Kernel
from gpuensemble.backends.rules.ops import minimum
from gpuensemble.backends.rules.splits import (
    FEATURE,
    HIGH,
    LEAF,
    LEFT,
    LOW,
    NODE_FIELDS,
    goes_left,
    is_worth_splitting,
    write_split,
)

PARTITION_ROWS = 4096
ROW_LANES = 16


@Kernel
def split_frontier(w: Growth, task: int, thread: int) -> int:
    """Record the splits, and return the number of pieces that `partition_piece` has to do."""
    first, stop = w.state[g.FIRST], w.state[g.STOP]
    left = stop
    by_feature = w.by_feature
    for feature in range(len(by_feature)):
        by_feature[feature] = 0
    for node in range(first, stop):
        scores, candidates = w.scores[node - first], w.candidates[node - first]
        best = 0
        for tile in range(1, len(scores)):
            is_earlier = candidates[tile, 0] < candidates[best, 0]
            if scores[tile] > scores[best] or (scores[tile] == scores[best] and is_earlier):
                best = tile
        if not is_worth_splitting(w.nodes, node, scores[best], w.terms):
            continue
        c = candidates[best]
        write_split(w.nodes, node, left, c[0], c[1], c[2], c[3], c[4], c[5])
        # The children start empty at the two ends of their parent's rows, and grow inwards.
        begin, end = w.places[node, g.BEGIN], w.places[node, g.END]
        w.places[left, g.BEGIN] = w.places[left, g.END] = begin
        w.places[left + 1, g.BEGIN] = w.places[left + 1, g.END] = end
        left += 2
        by_feature[c[0] + 1] += (end - begin + PARTITION_ROWS - 1) // PARTITION_ROWS

    # Pieces that test the same column run one after another, while it is in the cache.
    for feature in range(1, len(by_feature)):
        by_feature[feature] += by_feature[feature - 1]
    for node in range(first, stop):
        feature, end = w.nodes[node * NODE_FIELDS + FEATURE], w.places[node, g.END]
        for begin in range(
            end if feature == LEAF else w.places[node, g.BEGIN], end, PARTITION_ROWS
        ):
            piece = w.pieces[by_feature[feature]]
            piece[g.NODE] = node
            piece[g.PIECE_BEGIN] = begin
            piece[g.PIECE_END] = minimum(begin + PARTITION_ROWS, end)
            by_feature[feature] += 1
    w.state[g.PARENTS] = first
    w.state[g.FIRST] = stop
    w.state[g.STOP] = left
    w.state[g.DEPTH] += 1
    return by_feature[-1]


@Kernel
def partition_piece(w: Growth, task: int, thread: int) -> int:
    """Pieces land in whatever order they finish: exact sums make the order of rows irrelevant."""
    record = w.nodes[w.pieces[task, g.NODE] * NODE_FIELDS :]
    column, low, span = w.tiles.columns[record[FEATURE]], record[LOW], record[HIGH] - record[LOW]
    depth = w.state[g.DEPTH]
    rows = w.rows[1 - depth % 2][w.pieces[task, g.PIECE_BEGIN] : w.pieces[task, g.PIECE_END]]
    lefts, rights = w.row_scratch[thread, 0], w.row_scratch[thread, 1]
    codes = w.row_scratch[thread, 2].view(np.uint8)
    for i in range(len(rows)):
        put(codes, i, get(column, get(rows, i)))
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
