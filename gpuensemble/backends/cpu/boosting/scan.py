"""Scanning the histogram of a feature group for the best candidate, in all its lanes at once.

Take one lane of a node with G = 1 and H = 7, and let lambda be 0. The running sums from bin `low`
to bin `high` go left, and score GL**2 / HL + GR**2 / HR:

    high            0 (missing)    1            2            3
    bin's G, H      3, 1           -4, 2        -1, 2        3, 2
    low = 0: left   3, 1           -1, 3        -2, 5        1, 7
             score  9.67           1.33         5.3          none, as the right is empty
    low = 1: left                  -4, 2        -5, 4        -2, 6
             score                 13           18.25        9.67

So bins 1 to 2 go left and the missing values right, for a gain of 18.25 - 1 / 7. A lane keeps only
its best score and that `high`; the sums are found again for the one lane that wins.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Float, Int
from gpuensemble.backends.cpu.boosting.histogram import read_bin, read_cell
from gpuensemble.backends.cpu.boosting.state import GROUP_WORDS, LANES, NO_COLUMN, WIDE, GrowingTree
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
from gpuensemble.backends.cpu.runtime.jit import routine
from gpuensemble.backends.cpu.runtime.lowering import small_to_float
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.rules import record, splits
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, where
from gpuensemble.backends.rules.splits import BITSET_WORDS, MISSING_BIN, N_BINS, NO_SPLIT, UNRANKED


class Scanner(NamedTuple):
    """The scratch arrays have a line for each thread."""

    tree: GrowingTree
    score: Callable[..., Float]
    n_bins: np.ndarray  # by column; needed for categorical ones
    directions: np.ndarray  # by lane
    histogram: np.ndarray  # with WIDE bins
    lane_sums: np.ndarray  # one lane's gradients, and then its Hessians
    keys: np.ndarray  # one lane's
    ranks: np.ndarray  # (lane, bin)
    categories: np.ndarray  # the bins of one lane that get a rank
    columns: np.ndarray  # by lane


class Group(NamedTuple):
    """The histogram of one node and feature group."""

    node: int
    block: int
    columns: np.ndarray  # by lane; the first LANES count
    sums: np.ndarray
    bin_words: int
    n_bins: int


class Parent(NamedTuple):
    """What the scan's inner loop holds in registers."""

    gradient: int
    hessian: int
    lower: float
    upper: float
    directions: Float
    has_small_sums: bool


def as_floats(parent: Parent, gradient: Int, hessian: Int) -> tuple[Float, Float]:
    if parent.has_small_sums:
        return small_to_float(gradient), small_to_float(hessian)
    return to_float(gradient), to_float(hessian)


def plain_score(tree: GrowingTree, parent: Parent, gradient: Int, hessian: Int) -> Float:
    """Without constraints or an L1 penalty."""
    left, left_hessian = as_floats(parent, gradient, hessian)
    right, right_hessian = to_float(parent.gradient) - left, to_float(parent.hessian) - left_hessian
    return splits.children_score(left, left_hessian, right, right_hessian, tree.penalties)


def constrained_score(tree: GrowingTree, parent: Parent, gradient: Int, hessian: Int) -> Float:
    params, (left, left_hessian) = tree.params, as_floats(parent, gradient, hessian)
    total, total_hessian = to_float(parent.gradient), to_float(parent.hessian)
    if params.is_monotone:
        lower, upper, directions = parent.lower, parent.upper, parent.directions
        score = splits.monotone_gain(
            left, left_hessian, total, total_hessian, tree.penalties, lower, upper, directions
        )
    else:
        score = splits.split_score(left, left_hessian, total, total_hessian, tree.penalties)
    if params.count_bits == 0:
        return score
    count_bits, min_rows, by_hessian = params.count_bits, params.min_rows, params.count_by_hessian
    return splits.with_enough_rows(score, hessian, parent.hessian, count_bits, min_rows, by_hessian)


def make_scanner(tree: Record[GrowingTree], n_bins: np.ndarray) -> Record[Scanner]:
    n_threads, params = tree.fields.n_threads, tree.fields.params
    is_constrained = params.is_monotone or params.reg_alpha or params.count_bits
    scanner = Scanner(
        tree.nested,
        constrained_score if is_constrained else plain_score,
        n_bins,
        directions=buffers.zeros((n_threads, LANES), np.float64),
        histogram=buffers.zeros((n_threads, GROUP_WORDS), np.int64),
        lane_sums=buffers.empty((n_threads, 2 * N_BINS), np.int64),
        keys=buffers.empty((n_threads, N_BINS), np.float64),
        ranks=buffers.empty((n_threads, LANES, N_BINS), np.uint8),
        categories=buffers.empty((n_threads, N_BINS), np.int64),
        columns=buffers.empty((n_threads, LANES), np.int64),
    )
    return Record(scanner)


def select_lanes(n_columns: int, drawn: np.ndarray) -> np.ndarray:
    """A table that maps the drawn columns to themselves, and all else to NO_COLUMN."""
    table = np.full(n_columns + 1, NO_COLUMN)
    table[drawn] = drawn
    return table


@routine
def scan_group(scanner: Scanner, group: Group, thread: int) -> int:
    """Improve the node's best candidate of this feature block. Return the lane that did, or -1."""
    tree, sums, bin_words, columns = scanner.tree, group.sums, group.bin_words, group.columns
    node, n_lanes = tree.nodes[group.node], minimum(LANES, len(columns))
    at = group.node - tree.state.first, group.block
    for i in range(n_lanes if tree.params.is_monotone else 0):
        direction = record.metadata(tree, maximum(columns[i], 0), record.DIRECTION)
        scanner.directions[thread, i] = direction
    directions, is_small = load(scanner.directions[thread], 0, LANES), tree.state.has_small_sums > 0
    parent = Parent(node.gradient, node.hessian, node.lower, node.upper, directions, is_small)
    missing_hessian = read_bin(sums, MISSING_BIN, bin_words)[1]
    candidate, winner = tree.candidates[at], -1
    # Without missing values, sending them right is the same candidate as sending them left.
    for low in range(2 if count(missing_hessian > 0) else 1):
        gradient, hessian = splat(0, LANES), splat(0, LANES)
        best, best_high = splat(NO_SPLIT, LANES), splat(0, LANES)
        for high in range(low, group.n_bins):
            bin_gradient, bin_hessian = read_bin(sums, high, bin_words)
            gradient, hessian = gradient + bin_gradient, hessian + bin_hessian
            score = scanner.score(tree, parent, gradient, hessian)
            best_high = where(score > best, high, best_high)
            best = maximum(score, best)
        for i in range(n_lanes if count(best >= tree.scores[at]) else 0):
            own, so_far, column = lane(best, i), tree.scores[at], columns[i]
            is_better = own > so_far or (own == so_far and column < candidate.column)
            if is_better and column != NO_COLUMN and record.may_try(tree, group.node, column):
                tree.scores[at], winner = own, i
                candidate.column, candidate.low, candidate.high = column, low, lane(best_high, i)
                candidate.missing_hessian = lane(missing_hessian, i)
    if winner >= 0:
        gradient, hessian = splat(0, LANES), splat(0, LANES)
        for bin_ in range(candidate.low, candidate.high + 1):
            bin_gradient, bin_hessian = read_bin(sums, bin_, bin_words)
            gradient, hessian = gradient + bin_gradient, hessian + bin_hessian
        candidate.left_gradient = lane(gradient, winner)
        candidate.left_hessian = lane(hessian, winner)
    return winner


def rank_categories(scanner: Scanner, i: int, n_bins: int, thread: int) -> None:
    """Rank a lane's bins by their keys. Comparing all pairs is quick, since it never branches."""
    keys, ranks, bins = scanner.keys[thread], scanner.ranks[thread, i], scanner.categories[thread]
    n_ranked = 0
    put(ranks, MISSING_BIN, MISSING_BIN)
    for bin_ in range(1, n_bins):
        put(ranks, bin_, MISSING_BIN)
        put(bins, n_ranked, bin_)
        put(keys, n_ranked, get(keys, bin_))
        n_ranked += get(keys, bin_) != UNRANKED
    for spare in range(n_ranked, n_ranked + -n_ranked % LANES):
        put(keys, spare, UNRANKED)
    for first in range(0, n_ranked, LANES):
        own, rank = load(keys, first, LANES), splat(1, LANES)
        for other in range(first):
            rank = where(get(keys, other) <= own, rank + 1, rank)
        for other in range(first, n_ranked):
            rank = where(get(keys, other) < own, rank + 1, rank)
        for j in range(minimum(LANES, n_ranked - first)):
            n_equal = count(own == lane(own, j)) - 1
            earlier = 0
            for other in range(first, first + j if n_equal else first):
                earlier += get(keys, other) == lane(own, j)
            put(ranks, get(bins, first + j), lane(rank, j) + earlier)


def copy_lane(group: Group, i: int, n_bins: int, out: np.ndarray) -> None:
    """Copy a lane's sums, and fill their last vector with empty bins."""
    last = (n_bins - 1) // LANES * LANES
    put(out, last, splat(0, LANES))
    put(out, N_BINS + last, splat(0, LANES))
    for bin_ in range(n_bins):
        keep_scalar()
        gradient, hessian = read_cell(group.sums, bin_ * group.bin_words + i, group.bin_words)
        put(out, bin_, gradient)
        put(out, N_BINS + bin_, hessian)


def has_evidence(tree: GrowingTree, node: record.Node, sums: np.ndarray, n_bins: int) -> bool:
    """Whether a node ranks the categories that have these sums. Empty bins add nothing."""
    evidence, penalties = splat(0, LANES), tree.penalties
    for bin_ in range(0, n_bins, LANES):
        gradient, hessian = load(sums, bin_, LANES), load(sums, N_BINS + bin_, LANES)
        own = splits.category_evidence(gradient, hessian, node.gradient, node.hessian, penalties)
        evidence = evidence + own
    total = 0
    for i in range(LANES):
        total += lane(evidence, i)
    return total > 0


@routine
def scan_with_categories(scanner: Scanner, group: Group, thread: int) -> int:
    """As `scan_group`, with the bins of categorical columns put in the order of their ranks."""
    tree, node = scanner.tree, scanner.tree.nodes[group.node]
    histogram, keys, ranks = scanner.histogram[thread], scanner.keys[thread], scanner.ranks[thread]
    own, tried = scanner.lane_sums[thread], scanner.columns[thread][: len(group.columns)]
    total, weight, smoothing = node.gradient, node.hessian, tree.penalties.category_smoothing
    ranked_lanes = 0
    for i in range(len(tried)):
        tried[i] = column = group.columns[i]
        if column == NO_COLUMN or not record.metadata(tree, column, record.IS_CATEGORICAL):
            continue
        tried[i], n_own = NO_COLUMN, scanner.n_bins[column]
        if not record.may_try(tree, group.node, column):
            continue
        copy_lane(group, i, n_own, own)
        if not has_evidence(tree, node, own, n_own):
            continue
        for bin_ in range(0 if ranked_lanes else group.n_bins):
            bin_gradient, bin_hessian = read_bin(group.sums, bin_, group.bin_words)
            put(histogram, bin_ * WIDE, bin_gradient)
            put(histogram, bin_ * WIDE + LANES, bin_hessian)
        tried[i] = column
        ranked_lanes |= 1 << i
        for bin_ in range(0, n_own, LANES):
            gradient, hessian = load(own, bin_, LANES), load(own, N_BINS + bin_, LANES)
            put(keys, bin_, splits.category_key(gradient, hessian, total, weight, smoothing, 1.0))
        rank_categories(scanner, i, n_own, thread)
        for bin_ in range(n_own):
            put(histogram, bin_ * WIDE + i, 0)
            put(histogram, bin_ * WIDE + LANES + i, 0)
        for bin_ in range(n_own):
            cell = get(ranks[i], bin_) * WIDE + i
            put(histogram, cell, get(histogram, cell) + get(own, bin_))
            put(histogram, cell + LANES, get(histogram, cell + LANES) + get(own, N_BINS + bin_))
    sums, bin_words = (histogram, WIDE) if ranked_lanes else (group.sums, group.bin_words)
    by_rank = Group(group.node, group.block, tried, sums, bin_words, group.n_bins)
    winner = scan_group(scanner, by_rank, thread)
    if winner >= 0 and ranked_lanes >> winner & 1:
        at = group.node - tree.state.first, group.block
        bitsets, high = tree.bitsets[at], tree.candidates[at].high
        for word in range(record.CANDIDATE_BITSETS):
            bitsets[word] = 0
        for bin_ in range(scanner.n_bins[tried[winner]]):
            rank = np.int64(ranks[winner, bin_])
            bitsets[bin_ >> 6] |= np.int64(rank > 0) << (bin_ & 63)
            bitsets[BITSET_WORDS + (bin_ >> 6)] |= np.int64(0 < rank <= high) << (bin_ & 63)
    return winner
