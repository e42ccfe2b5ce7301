"""Finding the frontier's best splits: planning a level, and scanning histograms.

A task sums one *piece* of a node's rows over one tile. Large nodes have several pieces; whichever
finishes last adds them up. That task goes on to subtract the result from the parent's histograms,
which gives the sibling's, and to scan both while they are in its cache.
"""

import numpy as np

from gpuensemble.backends.cpu import growth as g
from gpuensemble.backends.cpu.growth import NOWHERE, Growth
from gpuensemble.backends.cpu.histograms import read_bin, sum_rows
from gpuensemble.backends.cpu.intrinsics import count, fetch_add, get, lane, load, put, splat
from gpuensemble.backends.cpu.jit import Kernel, routine
from gpuensemble.backends.cpu.tiles import LANES
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, where
from gpuensemble.backends.rules.sampling import DRAW_MASK, draw
from gpuensemble.backends.rules.splits import (
    ALPHA,
    FEATURE,
    GRADIENT,
    HESSIAN,
    KEY,
    LAMBDA,
    LEAF,
    LEFT,
    MIN_HESSIAN,
    MISSING_BIN,
    N_BINS,
    NO_SPLIT,
    NODE_FIELDS,
    split_score,
)

# Below this many rows, summing a child is as cheap as keeping histograms to subtract from.
MIN_KEPT_ROWS = 256
MIN_PIECE_ROWS = 4096
TASKS_PER_THREAD = 6


@routine
def can_split(w: Growth, node: int) -> bool:
    heavy_enough = to_float(w.nodes[node * NODE_FIELDS + HESSIAN]) >= 2.0 * w.terms[MIN_HESSIAN]
    return heavy_enough and w.places[node, g.END] - w.places[node, g.BEGIN] > 1


@routine
def column_cutoff(w: Growth, node: int) -> int:
    """The n_node_columns-th smallest of a node's draws for its tree's columns, bit by bit."""
    features, draws = w.tiles.features, w.draws
    if w.n_node_columns == len(features):
        return DRAW_MASK
    key = w.nodes[node * NODE_FIELDS + KEY]
    for i in range(len(features)):
        put(draws, i, draw(key, get(features, i)))
    cutoff = DRAW_MASK
    for bit in range(31, -1, -1):
        trial = np.uint32(cutoff - (1 << bit))
        n_within = 0
        for i in range(len(features)):
            n_within += get(draws, i) <= trial
        if n_within >= w.n_node_columns:
            cutoff -= 1 << bit
        if n_within == w.n_node_columns:
            break
    return cutoff


@Kernel
def plan_level(w: Growth, task: int, thread: int) -> int:
    """Decide which nodes are summed and where, and return the number of tasks."""
    state, places, pieces = w.state, w.places, w.pieces
    first, stop, n_tiles = state[g.FIRST], state[g.STOP], w.scores.shape[1]
    for slot in range(len(w.slot_is_taken)):
        w.slot_is_taken[slot] = False
    for node in range(first, stop):
        places[node, g.SLOT] = NOWHERE
        places[node, g.IS_DERIVED] = False
        w.cutoffs[node - first] = column_cutoff(w, node)
        for tile in range(n_tiles):
            w.scores[node - first, tile] = NO_SPLIT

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
                w.slot_is_taken[slot] = True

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
        while free < len(w.slot_is_taken) and w.slot_is_taken[free]:
            free += 1
        if has_grandchildren and size >= MIN_KEPT_ROWS and free < len(w.slot_is_taken):
            places[node, g.SLOT] = free
            free += 1
        n = 1 if w.n_threads == 1 else (size + piece_rows // 2) // piece_rows
        n = maximum(minimum(n, (len(w.partials) - n_partials) // n_tiles), 1)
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
    return n_pieces * n_tiles


@routine
def scan_strip(w: Growth, node: int, tile: int, strip: int, sums: np.ndarray) -> None:
    """Update the node's best candidate of this tile from a strip's histogram, all lanes at once."""
    place = node - w.state[g.FIRST]
    record, candidate = w.nodes[node * NODE_FIELDS :], w.candidates[place, tile]
    features = w.tiles.features[strip * LANES :]
    gradient, hessian = to_float(record[GRADIENT]), to_float(record[HESSIAN])
    lambda_, alpha, min_hessian = w.terms[LAMBDA], w.terms[ALPHA], w.terms[MIN_HESSIAN]
    bin_words = w.state[g.BIN_WORDS]
    # Without missing values, sending them right is the same candidate as sending them left.
    n_directions = 2 if count(read_bin(sums, MISSING_BIN, bin_words)[1] > 0) else 1
    for low in range(n_directions):
        left_gradient = splat(0, LANES)
        left_hessian = splat(0, LANES)
        best = splat(NO_SPLIT, LANES)
        best_high = splat(0, LANES)
        for high in range(low, w.tiles.strip_bins[strip]):
            bin_gradient, bin_hessian = read_bin(sums, high, bin_words)
            left_gradient = left_gradient + bin_gradient
            left_hessian = left_hessian + bin_hessian
            score = split_score(
                to_float(left_gradient),
                to_float(left_hessian),
                gradient,
                hessian,
                lambda_,
                alpha,
                min_hessian,
            )
            best_high = where(score > best, high, best_high)
            best = maximum(score, best)
        for i in range(minimum(LANES, len(features))):
            score_so_far = w.scores[place, tile]
            is_better = lane(best, i) > score_so_far or (
                lane(best, i) == score_so_far and features[i] < candidate[0]
            )
            if is_better and draw(record[KEY], features[i]) <= w.cutoffs[place]:
                w.scores[place, tile] = lane(best, i)
                candidate[0] = features[i]
                candidate[1] = low
                candidate[2] = lane(best_high, i)
                candidate[3] = strip * LANES + i  # until its sums are known


@routine
def add_left_sums(w: Growth, node: int, tile: int, histograms: np.ndarray) -> None:
    """Complete the node's best candidate of this tile, from the tile's histograms."""
    place = node - w.state[g.FIRST]
    if w.scores[place, tile] == NO_SPLIT:
        return
    candidate = w.candidates[place, tile]
    strip = candidate[3] // LANES - tile * w.tiles.strips_per_tile
    bin_words, i = w.state[g.BIN_WORDS], candidate[3] % LANES
    sums = histograms[strip * N_BINS * bin_words :]
    gradient = splat(0, LANES)
    hessian = splat(0, LANES)
    for code in range(candidate[1], candidate[2] + 1):
        bin_gradient, bin_hessian = read_bin(sums, code, bin_words)
        gradient = gradient + bin_gradient
        hessian = hessian + bin_hessian
    candidate[3] = lane(gradient, i)
    candidate[4] = lane(hessian, i)
    candidate[5] = lane(read_bin(sums, MISSING_BIN, bin_words)[1], i)


@Kernel
def search_piece(w: Growth, task: int, thread: int) -> int:
    n_tiles, bin_words = w.scores.shape[1], w.state[g.BIN_WORDS]
    index, tile = task // n_tiles, task % n_tiles
    piece = w.pieces[index]
    node, sibling, n_pieces = piece[g.NODE], piece[g.SIBLING], piece[g.N_PIECES]
    first_strip, strip_words = tile * w.tiles.strips_per_tile, N_BINS * bin_words
    strip_bins = w.tiles.strip_bins[first_strip : first_strip + w.tiles.strips_per_tile]
    slot = w.places[node, g.SLOT]
    own = w.own_histograms[thread] if slot == NOWHERE else w.pool[slot][first_strip * strip_words :]
    first_partial = piece[g.FIRST_PARTIAL] + tile * n_pieces
    out = own if n_pieces == 1 else w.partials[first_partial + index - piece[g.FIRST_PIECE]]
    sum_rows(w, tile, piece[g.PIECE_BEGIN], piece[g.PIECE_END], out, thread)
    if n_pieces > 1:
        if fetch_add(w.n_arrived, first_partial, 1) < n_pieces - 1:
            return 0
        w.n_arrived[first_partial] = 0
        for strip in range(len(strip_bins)):
            at = strip * strip_words
            for cell in range(at, at + strip_bins[strip] * bin_words, LANES):
                total = splat(0, LANES)
                for partial in range(first_partial, first_partial + n_pieces):
                    total = total + load(w.partials[partial], cell, LANES)
                put(own, cell, total)

    if can_split(w, node):
        for strip in range(len(strip_bins)):
            scan_strip(w, node, tile, first_strip + strip, own[strip * strip_words :])
        add_left_sums(w, node, tile, own)
    if sibling != NOWHERE:
        parent = w.pool[w.places[sibling, g.SLOT]][first_strip * strip_words :]
        # On the last level nothing is kept, and the thread's own buffer is nearer at hand.
        derived = parent if w.state[g.DEPTH] + 1 < w.max_depth else own
        for strip in range(len(strip_bins)):
            at = strip * strip_words
            for cell in range(at, at + strip_bins[strip] * bin_words, LANES):
                put(derived, cell, load(parent, cell, LANES) - load(own, cell, LANES))
            scan_strip(w, sibling, tile, first_strip + strip, derived[at:])
        add_left_sums(w, sibling, tile, derived)
    return 0
