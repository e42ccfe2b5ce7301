"""Scanning a strip's histogram for the best candidate, in all lanes at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.feature_blocks import LANES
from gpuensemble.backends.cpu.boosting.histogram import LOW_HALF, STRIP_WORDS, read_bin
from gpuensemble.backends.cpu.boosting.nodes import trait
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import (
    count,
    get,
    keep_scalar,
    lane,
    load,
    put,
    splat,
)
from gpuensemble.backends.cpu.runtime.jit import inlined, routine
from gpuensemble.backends.cpu.runtime.lowering import small_to_float
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, where
from gpuensemble.backends.rules.record import (
    ALPHA,
    CATEGORY_NOISE,
    CATEGORY_SMOOTHING,
    DIRECTION,
    FLOAT_FIELDS,
    GRADIENT,
    HESSIAN,
    IS_CATEGORICAL,
    IS_MONOTONE,
    LAMBDA,
    LOWER,
    MIN_HESSIAN,
    NODE_FIELDS,
    UPPER,
    may_try,
)
from gpuensemble.backends.rules.splits import (
    BITSET_WORDS,
    MISSING_BIN,
    N_BINS,
    NO_SPLIT,
    UNRANKED,
    category_evidence,
    category_key,
    children_score,
    monotone_gain,
    split_score,
    with_enough_rows,
)

# Words of a bin whose gradients and Hessians stand apart.
WIDE = 2 * LANES
# In place of the column of a lane that is not to be scanned.
NO_COLUMN = -1


class Scanner(NamedTuple):
    """The scratch arrays have a line for each thread."""

    growth: Any
    score: Callable[..., Any]
    n_bins: np.ndarray  # as in Codes; needed for categorical columns
    directions: np.ndarray  # by lane
    histogram: np.ndarray  # with WIDE bins
    held: np.ndarray  # one lane's gradients, and then its Hessians
    keys: np.ndarray  # one lane's
    ranks: np.ndarray  # (lane, bin)
    levels: np.ndarray
    columns: np.ndarray  # by lane


class Node(NamedTuple):
    gradient: int
    hessian: int
    lambda_: float
    alpha: float
    min_hessian: float
    lower: float
    upper: float
    is_monotone: bool
    has_small_sums: bool


@inlined
def as_floats(node: Node, gradient: Any, hessian: Any) -> tuple[Any, Any]:
    if node.has_small_sums:
        return small_to_float(gradient), small_to_float(hessian)
    return to_float(gradient), to_float(hessian)


@inlined
def plain_score(w: Any, node: Node, gradient: Any, hessian: Any, directions: Any) -> Any:
    """Without constraints or an L1 penalty."""
    left, left_hessian = as_floats(node, gradient, hessian)
    right, total = to_float(node.gradient) - left, to_float(node.hessian)
    return children_score(left, right, left_hessian, total, node.lambda_, node.min_hessian)


@inlined
def constrained_score(w: Any, node: Node, gradient: Any, hessian: Any, directions: Any) -> Any:
    sums = (*as_floats(node, gradient, hessian), to_float(node.gradient), to_float(node.hessian))
    if node.is_monotone:
        score = monotone_gain(
            sums[0],
            sums[1],
            sums[2],
            sums[3],
            node.lambda_,
            node.alpha,
            node.min_hessian,
            node.lower,
            node.upper,
            directions,
        )
    else:
        score = split_score(
            sums[0], sums[1], sums[2], sums[3], node.lambda_, node.alpha, node.min_hessian
        )
    if w.count_bits > 0:
        score = with_enough_rows(score, hessian, node.hessian, w.count_bits, w.min_rows)
    return score


def make_scanner(growth: Record, n_bins: np.ndarray) -> Record:
    fields = growth.fields
    n_threads = fields.n_threads
    is_constrained = fields.penalties[IS_MONOTONE] or fields.penalties[ALPHA] or fields.count_bits
    scanner = Scanner(
        growth,
        constrained_score if is_constrained else plain_score,
        n_bins,
        directions=buffers.zeros((n_threads, LANES), np.float64),
        histogram=buffers.zeros((n_threads, STRIP_WORDS), np.int64),
        held=buffers.empty((n_threads, 2 * N_BINS), np.int64),
        keys=buffers.empty((n_threads, N_BINS), np.float64),
        ranks=buffers.empty((n_threads, LANES, N_BINS), np.uint8),
        levels=buffers.empty((n_threads, N_BINS), np.int64),
        columns=buffers.empty((n_threads, LANES), np.int64),
    )
    return Record(scanner)


@routine
def scan_strip(
    scanner: Scanner,
    node: int,
    tile: int,
    columns: np.ndarray,
    sums: np.ndarray,
    bin_words: int,
    n_bins: int,
    thread: int,
) -> int:
    """Improve the node's best candidate of this tile. Return the lane that did, or -1."""
    w, terms = scanner.growth, scanner.growth.terms
    place, n_lanes = node - w.state[g.FIRST], minimum(LANES, len(columns))
    candidate, at = w.candidates[place, tile], node * NODE_FIELDS
    whole = Node(
        get(w.nodes, at + GRADIENT),
        get(w.nodes, at + HESSIAN),
        get(terms, LAMBDA),
        get(terms, ALPHA),
        get(terms, MIN_HESSIAN),
        get(w.floats, node * FLOAT_FIELDS + LOWER),
        get(w.floats, node * FLOAT_FIELDS + UPPER),
        get(terms, IS_MONOTONE) > 0,
        get(w.state, g.SMALL_SUMS) > 0,
    )
    for i in range(n_lanes if whole.is_monotone else 0):
        scanner.directions[thread, i] = trait(w, maximum(columns[i], 0), DIRECTION)
    directions = load(scanner.directions[thread], 0, LANES)
    missing_hessian = read_bin(sums, MISSING_BIN, bin_words)[1]
    winner = -1
    # Without missing values, sending them right is the same candidate as sending them left.
    for low in range(2 if count(missing_hessian > 0) else 1):
        gradient, hessian = splat(0, LANES), splat(0, LANES)
        best, best_high = splat(NO_SPLIT, LANES), splat(0, LANES)
        for high in range(low, n_bins):
            bin_gradient, bin_hessian = read_bin(sums, high, bin_words)
            gradient = gradient + bin_gradient
            hessian = hessian + bin_hessian
            score = scanner.score(w, whole, gradient, hessian, directions)
            best_high = where(score > best, high, best_high)
            best = maximum(score, best)
        for i in range(n_lanes if count(best >= w.scores[place, tile]) else 0):
            so_far, column = w.scores[place, tile], columns[i]
            is_better = lane(best, i) > so_far or (
                lane(best, i) == so_far and column < candidate[0]
            )
            if (
                is_better
                and column != NO_COLUMN
                and may_try(
                    w.nodes, w.feature_metadata, w.groups, w.n_words, node, column, w.cutoffs[place]
                )
            ):
                w.scores[place, tile] = lane(best, i)
                candidate[0] = column
                candidate[1] = low
                candidate[2] = lane(best_high, i)
                candidate[5] = lane(missing_hessian, i)
                winner = i
    if winner >= 0:
        # Summing again for the few winners costs less than keeping the best sums of every lane.
        gradient, hessian = splat(0, LANES), splat(0, LANES)
        for code in range(candidate[1], candidate[2] + 1):
            bin_gradient, bin_hessian = read_bin(sums, code, bin_words)
            gradient = gradient + bin_gradient
            hessian = hessian + bin_hessian
        candidate[3] = lane(gradient, winner)
        candidate[4] = lane(hessian, winner)
    return winner


@inlined
def rank_categories(scanner: Scanner, i: int, n_bins: int, thread: int) -> None:
    """Rank a lane's bins by their keys. Comparing all pairs is quick, since it never branches."""
    keys, ranks, levels = scanner.keys[thread], scanner.ranks[thread, i], scanner.levels[thread]
    n_levels = 0
    put(ranks, MISSING_BIN, MISSING_BIN)
    for code in range(1, n_bins):
        put(ranks, code, MISSING_BIN)
        put(levels, n_levels, code)
        put(keys, n_levels, get(keys, code))
        n_levels += get(keys, code) != UNRANKED
    for level in range(n_levels, n_levels + -n_levels % LANES):
        put(keys, level, UNRANKED)
    for first in range(0, n_levels, LANES):
        own, rank = load(keys, first, LANES), splat(1, LANES)
        for other in range(first):
            rank = where(get(keys, other) <= own, rank + 1, rank)
        for other in range(first, n_levels):
            rank = where(get(keys, other) < own, rank + 1, rank)
        for j in range(minimum(LANES, n_levels - first)):
            n_equal = count(own == lane(own, j)) - 1
            earlier = 0
            for other in range(first, first + j if n_equal else first):
                earlier += get(keys, other) == lane(own, j)
            put(ranks, get(levels, first + j), lane(rank, j) + earlier)


@inlined
def hold_lane(held: np.ndarray, sums: np.ndarray, bin_words: int, i: int, n_bins: int) -> None:
    """Copy a lane's sums, and fill their last vector with empty bins."""
    last = (n_bins - 1) // LANES * LANES
    put(held, last, splat(0, LANES))
    put(held, N_BINS + last, splat(0, LANES))
    for code in range(n_bins):
        keep_scalar()
        word, is_packed = get(sums, code * bin_words + i), bin_words == LANES
        put(held, code, word >> 32 if is_packed else word)
        hessian = word & LOW_HALF if is_packed else get(sums, code * WIDE + LANES + i)
        put(held, N_BINS + code, hessian)


@inlined
def has_evidence(w: Any, node: int, held: np.ndarray, n_bins: int) -> bool:
    """Whether a node ranks the levels whose sums are held. Empty bins add nothing."""
    record, evidence = w.nodes[node * NODE_FIELDS :], splat(0, LANES)
    smoothing, noise = w.terms[CATEGORY_SMOOTHING], w.terms[CATEGORY_NOISE]
    for code in range(0, n_bins, LANES):
        gradient, hessian = load(held, code, LANES), load(held, N_BINS + code, LANES)
        evidence = evidence + category_evidence(
            gradient, hessian, record[GRADIENT], record[HESSIAN], smoothing, noise
        )
    total = 0
    for i in range(LANES):
        total += lane(evidence, i)
    return total > 0


@routine
def scan_with_categories(
    scanner: Scanner,
    node: int,
    tile: int,
    columns: np.ndarray,
    sums: np.ndarray,
    bin_words: int,
    n_bins: int,
    thread: int,
) -> int:
    """As `scan_strip`, with the bins of categorical columns put in the order of their ranks."""
    w = scanner.growth
    place, n_lanes = node - w.state[g.FIRST], minimum(LANES, len(columns))
    histogram, keys, ranks = scanner.histogram[thread], scanner.keys[thread], scanner.ranks[thread]
    held, tried = scanner.held[thread], scanner.columns[thread][:n_lanes]
    record, smoothing = w.nodes[node * NODE_FIELDS :], w.terms[CATEGORY_SMOOTHING]
    by_set = 0
    for i in range(n_lanes):
        tried[i] = column = columns[i]
        if column == NO_COLUMN or not trait(w, column, IS_CATEGORICAL):
            continue
        tried[i], n_own = NO_COLUMN, scanner.n_bins[column]
        if not may_try(
            w.nodes, w.feature_metadata, w.groups, w.n_words, node, column, w.cutoffs[place]
        ):
            continue
        hold_lane(held, sums, bin_words, i, n_own)
        if not has_evidence(w, node, held, n_own):
            continue
        for code in range(0 if by_set else n_bins):
            bin_gradient, bin_hessian = read_bin(sums, code, bin_words)
            put(histogram, code * WIDE, bin_gradient)
            put(histogram, code * WIDE + LANES, bin_hessian)
        tried[i] = column
        by_set |= 1 << i
        for code in range(0, n_own, LANES):
            gradient, hessian = load(held, code, LANES), load(held, N_BINS + code, LANES)
            key = category_key(gradient, hessian, record[GRADIENT], record[HESSIAN], smoothing, 1.0)
            put(keys, code, key)
        rank_categories(scanner, i, n_own, thread)
        for code in range(n_own):
            put(histogram, code * WIDE + i, 0)
            put(histogram, code * WIDE + LANES + i, 0)
        for code in range(n_own):
            cell = get(ranks[i], code) * WIDE + i
            put(histogram, cell, get(histogram, cell) + get(held, code))
            put(histogram, cell + LANES, get(histogram, cell + LANES) + get(held, N_BINS + code))
    if by_set == 0:
        return scan_strip(scanner, node, tile, tried, sums, bin_words, n_bins, thread)

    winner = scan_strip(scanner, node, tile, tried, histogram, WIDE, n_bins, thread)
    if winner >= 0 and by_set >> winner & 1:
        candidate = w.candidates[place, tile]
        sets = candidate[g.CANDIDATE_SETS :]
        for word in range(2 * BITSET_WORDS):
            sets[word] = 0
        for code in range(scanner.n_bins[columns[winner]]):
            rank = np.int64(ranks[winner, code])
            sets[code >> 6] |= np.int64(rank > 0) << (code & 63)
            sets[BITSET_WORDS + (code >> 6)] |= np.int64(0 < rank <= candidate[2]) << (code & 63)
    return winner
