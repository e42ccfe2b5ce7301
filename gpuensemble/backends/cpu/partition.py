"""Splitting the frontier, and handing rows to the children."""

import numpy as np

from gpuensemble.backends.cpu import growth as g
from gpuensemble.backends.cpu.growth import Growth
from gpuensemble.backends.cpu.intrinsics import fetch_add, get, put
from gpuensemble.backends.cpu.jit import Kernel
from gpuensemble.backends.rules.ops import minimum
from gpuensemble.backends.rules.splits import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    NODE_FIELDS,
    is_worth_splitting,
    write_split,
)

PARTITION_ROWS = 4096


@Kernel
def split_frontier(w: Growth, task: int, thread: int) -> int:
    """Record the splits, and return the number of pieces that `partition_piece` has to do."""
    first, stop = w.state[g.FIRST], w.state[g.STOP]
    left = stop
    n_pieces = 0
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
        for piece_begin in range(begin, end, PARTITION_ROWS):
            w.pieces[n_pieces, g.NODE] = node
            w.pieces[n_pieces, g.PIECE_BEGIN] = piece_begin
            w.pieces[n_pieces, g.PIECE_END] = minimum(piece_begin + PARTITION_ROWS, end)
            n_pieces += 1
    w.state[g.PARENTS] = first
    w.state[g.FIRST] = stop
    w.state[g.STOP] = left
    w.state[g.DEPTH] += 1
    return n_pieces


@Kernel
def partition_piece(w: Growth, task: int, thread: int) -> int:
    """Pieces land in whatever order they finish: exact sums make the order of rows irrelevant."""
    record = w.nodes[w.pieces[task, g.NODE] * NODE_FIELDS :]
    column, low, span = w.tiles.columns[record[FEATURE]], record[LOW], record[HIGH] - record[LOW]
    depth = w.state[g.DEPTH]
    rows = w.rows[1 - depth % 2][w.pieces[task, g.PIECE_BEGIN] : w.pieces[task, g.PIECE_END]]
    lefts, rights = w.row_scratch[thread, 0], w.row_scratch[thread, 1]
    n_left = 0
    for i in range(len(rows)):
        row = get(rows, i)
        # Writing to both sides and counting one is faster than a branch that cannot be predicted.
        put(lefts, n_left, row)
        put(rights, i - n_left, row)
        n_left += np.uint8(get(column, row) - low) <= np.uint8(span)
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
