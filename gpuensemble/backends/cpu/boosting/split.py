"""Finding the frontier's best splits in dense data.

A task sums one *piece* of a node's rows over one tile. Large nodes have several pieces; whichever
finishes last adds them up. That task goes on to subtract the result from the parent's histograms,
which gives the sibling's, and to scan both while they are in its cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.feature_blocks import LANES, piece_and_tile
from gpuensemble.backends.cpu.boosting.histogram import sum_rows
from gpuensemble.backends.cpu.boosting.nodes import is_heavy_enough, open_frontier
from gpuensemble.backends.cpu.boosting.state import NOWHERE, Dense
from gpuensemble.backends.cpu.runtime.intrinsics import fetch_add, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.rules.ops import maximum, minimum
from gpuensemble.backends.rules.record import FEATURE, LEFT, NODE_FIELDS
from gpuensemble.backends.rules.splits import LEAF, N_BINS

# Below this many rows, summing a child is as cheap as keeping histograms to subtract from.
MIN_KEPT_ROWS = 256
MIN_PIECE_ROWS = 4096
TASKS_PER_THREAD = 6


class Search(NamedTuple):
    dense: Any
    scanner: Any
    scan: Callable[..., Any]  # `scan_strip`, `scan_with_categories` or `scan_bundles`


@routine
def can_split(w: Any, node: int) -> bool:
    return is_heavy_enough(w, node) and w.places[node, g.END] - w.places[node, g.BEGIN] > 1


@Kernel
def plan_level(d: Dense, task: int, thread: int) -> int:
    """Decide which nodes are summed and where, and return the number of pieces."""
    w, pieces = d.growth, d.pieces
    state, places = w.state, w.places
    first, stop, n_tiles = state[g.FIRST], state[g.STOP], d.tiles.tiles_per_turn
    open_frontier(w)
    for slot in range(len(d.slot_is_taken)):
        d.slot_is_taken[slot] = False
    for node in range(first, stop):
        places[node, g.SLOT] = NOWHERE
        places[node, g.IS_DERIVED] = False

    # The larger child takes over its parent's histograms.
    for parent in range(state[g.PARENTS], first):
        slot = places[parent, g.SLOT]
        if w.nodes[parent * NODE_FIELDS + FEATURE] != LEAF and slot != NOWHERE:
            left = w.nodes[parent * NODE_FIELDS + LEFT]
            middle = places[left, g.END]
            larger = left + (places[left + 1, g.END] - middle > middle - places[left, g.BEGIN])
            if can_split(w, larger):
                places[larger, g.SLOT] = slot
                places[larger, g.IS_DERIVED] = True
                d.slot_is_taken[slot] = True

    n_rows = places[0, g.END] // (1 if first == 0 else 3)  # about how many will be summed
    piece_rows = maximum(n_rows * n_tiles // (w.n_threads * TASKS_PER_THREAD), MIN_PIECE_ROWS)
    has_grandchildren = state[g.DEPTH] + 1 < w.max_depth
    n_pieces = 0
    n_partials = 0
    free = 0
    for node in range(first, stop):
        sibling = maximum(node + 1 if node % 2 == 1 else node - 1, 0)
        if not places[sibling, g.IS_DERIVED]:
            sibling = NOWHERE
        if places[node, g.IS_DERIVED] or (sibling == NOWHERE and not can_split(w, node)):
            continue
        begin = places[node, g.BEGIN]
        size = places[node, g.END] - begin
        while free < len(d.slot_is_taken) and d.slot_is_taken[free]:
            free += 1
        if has_grandchildren and size >= MIN_KEPT_ROWS and free < len(d.slot_is_taken):
            places[node, g.SLOT] = free
            free += 1
        n = 1 if w.n_threads == 1 else (size + piece_rows // 2) // piece_rows
        n = maximum(minimum(n, (len(d.partials) - n_partials) // n_tiles), 1)
        for i in range(n):
            piece = pieces[n_pieces + i]
            piece[g.NODE] = node
            piece[g.PIECE_BEGIN] = begin + size * i // n
            piece[g.PIECE_END] = begin + size * (i + 1) // n
            piece[g.SIBLING] = sibling
            piece[g.N_PIECES] = n
            piece[g.FIRST_PIECE] = n_pieces
            piece[g.FIRST_PARTIAL] = n_partials
        n_pieces += n
        if n > 1:
            n_partials += n * n_tiles
    return n_pieces


@Kernel
def search_piece(job: Search, task: int, thread: int) -> int:
    d, w = job.dense, job.dense.growth
    index, tile = piece_and_tile(d.tiles, task)
    piece, bin_words = d.pieces[index], w.state[g.BIN_WORDS]
    node, sibling, n_pieces = piece[g.NODE], piece[g.SIBLING], piece[g.N_PIECES]
    first_strip, strip_words = tile * d.tiles.strips_per_tile, N_BINS * bin_words
    strip_bins = d.tiles.strip_bins[first_strip : first_strip + d.tiles.strips_per_tile]
    slot = w.places[node, g.SLOT]
    own = d.own_histograms[thread] if slot == NOWHERE else d.pool[slot][first_strip * strip_words :]
    first_partial = piece[g.FIRST_PARTIAL] + (tile - d.tiles.turn[0]) * n_pieces
    out = own if n_pieces == 1 else d.partials[first_partial + index - piece[g.FIRST_PIECE]]
    sum_rows(d, tile, piece[g.PIECE_BEGIN], piece[g.PIECE_END], out, thread)
    if n_pieces > 1:
        if fetch_add(d.n_arrived, first_partial, 1) < n_pieces - 1:
            return 0
        d.n_arrived[first_partial] = 0
        for strip in range(len(strip_bins)):
            at = strip * strip_words
            for cell in range(at, at + strip_bins[strip] * bin_words, LANES):
                total = splat(0, LANES)
                for partial in range(first_partial, first_partial + n_pieces):
                    total = total + load(d.partials[partial], cell, LANES)
                put(own, cell, total)

    columns = d.tiles.features[first_strip * LANES :]
    if can_split(w, node):
        for strip in range(len(strip_bins)):
            sums, lanes = own[strip * strip_words :], columns[strip * LANES :]
            job.scan(job.scanner, node, tile, lanes, sums, bin_words, strip_bins[strip], thread)
    if sibling != NOWHERE:
        parent = d.pool[w.places[sibling, g.SLOT]][first_strip * strip_words :]
        # On the last level nothing is kept, and the thread's own buffer is nearer at hand.
        derived = parent if w.state[g.DEPTH] + 1 < w.max_depth else own
        for strip in range(len(strip_bins)):
            at = strip * strip_words
            for cell in range(at, at + strip_bins[strip] * bin_words, LANES):
                put(derived, cell, load(parent, cell, LANES) - load(own, cell, LANES))
            sums, lanes = derived[at:], columns[strip * LANES :]
            job.scan(job.scanner, sibling, tile, lanes, sums, bin_words, strip_bins[strip], thread)
    return 0
