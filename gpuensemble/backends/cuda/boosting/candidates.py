"""What every search for a boosted split shares: the columns to try, the score, and the result."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.boosting.state import START, STOP, Plan, Tree
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    block_count,
    block_index,
    block_size,
    kernel,
    shared_array,
    thread_index,
)
from gpuensemble.backends.cuda.runtime.threads import block_prefix
from gpuensemble.backends.rules import record, splits
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.record import FLOAT_FIELDS, NODE_FIELDS
from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw
from gpuensemble.backends.rules.splits import BITSET_WORDS, N_BINS

# Fields of `Candidates.details`.
RANK = 0  # (column * 2 + low) * N_BINS + high: the lowest wins a tie
LEFT_GRADIENT = 1
LEFT_HESSIAN = 2
MISSING_HESSIAN = 3
DETAIL_FIELDS = 4
COLUMN_RANKS = 2 * N_BINS
BOTH_SETS = 2 * BITSET_WORDS


class Candidates(NamedTuple):
    """The best candidate of each group of columns, for each node of the frontier."""

    scores: Pointer  # float64 (n_groups, width)
    details: Pointer  # int64 (n_groups, width, DETAIL_FIELDS)
    sets: Pointer  # int64 (n_groups, width, BOTH_SETS), for `write_bitset`; empty if none is needed
    cutoffs: Pointer  # int64 (width,), for `may_try`
    n_groups: int
    width: int


class Options(NamedTuple):
    """What the search is compiled for, so that a plain fit pays for none of it."""

    is_monotone: bool
    counts_rows: bool
    has_sets: bool

    @property
    def is_plain(self) -> bool:
        """Whether the search makes do with few registers."""
        return not (self.is_monotone or self.has_sets)


class Sums(NamedTuple):
    gradient: int
    hessian: int


class Scoring(NamedTuple):
    """What the candidates of one node and column are scored by."""

    terms: Pointer
    total: Sums
    bounds: Pointer  # the node's floats
    feature_metadata: Pointer  # the column's


def plus(a: Sums, b: Sums) -> Sums:
    return Sums(a.gradient + b.gradient, a.hessian + b.hessian)


def minus(a: Sums, b: Sums) -> Sums:
    return Sums(a.gradient - b.gradient, a.hessian - b.hessian)


def total_of(tree: Tree, node: int) -> Sums:
    fields = tree.nodes + node * NODE_FIELDS
    return Sums(fields[record.GRADIENT], fields[record.HESSIAN])


def traits_of(plan: Plan, column: int) -> Pointer:
    return plan.feature_metadata + column * (record.GROUPS + plan.n_words)


def is_open(tree: Tree, plan: Plan, candidates: Candidates, node: int, column: int) -> bool:
    """Whether a node of the frontier may split on one of its tree's columns."""
    if plan.n_words == 0 and plan.n_node_features == plan.n_tree_features:
        return True
    cutoff = candidates.cutoffs[node - tree.state[START]]
    return record.may_try(
        tree.nodes, plan.feature_metadata, tree.groups, plan.n_words, node, column, cutoff
    )


def scoring_of(tree: Tree, plan: Plan, node: int, column: int, total: Sums) -> Scoring:
    return Scoring(tree.terms, total, tree.floats + node * FLOAT_FIELDS, traits_of(plan, column))


def score_of(scoring: Scoring, plan: Plan, options: Options, left: Sums) -> float:
    left_gradient = to_float(left.gradient)
    left_hessian = to_float(left.hessian)
    gradient = to_float(scoring.total.gradient)
    hessian = to_float(scoring.total.hessian)
    lambda_ = scoring.terms[record.LAMBDA]
    alpha = scoring.terms[record.ALPHA]
    min_hessian = scoring.terms[record.MIN_HESSIAN]
    if options.is_monotone:
        score = splits.monotone_gain(
            left_gradient,
            left_hessian,
            gradient,
            hessian,
            lambda_,
            alpha,
            min_hessian,
            scoring.bounds[record.LOWER],
            scoring.bounds[record.UPPER],
            to_float(scoring.feature_metadata[record.DIRECTION]),
        )
    else:
        score = splits.split_score(
            left_gradient, left_hessian, gradient, hessian, lambda_, alpha, min_hessian
        )
    if not options.counts_rows:
        return score
    return splits.with_enough_rows(
        score, left.hessian, scoring.total.hessian, plan.count_bits, plan.min_rows
    )


def write_details(candidates: Candidates, at: int, rank: int, left: Sums, missing: Sums) -> None:
    details = candidates.details + at * DETAIL_FIELDS
    details[RANK] = rank
    details[LEFT_GRADIENT] = left.gradient
    details[LEFT_HESSIAN] = left.hessian
    details[MISSING_HESSIAN] = missing.hessian


@kernel(threads=128)
def choose_features(tree: Tree, plan: Plan, features: Pointer, cutoffs: Pointer) -> None:
    """A block per node looks for a bound with exactly `n_node_features` draws below it.

    Draws are uniform and distinct, so interpolating takes a few steps, and each one narrows.
    """
    scratch = shared_array(np.int64, WARP)
    start = tree.state[START]
    for node in range(start + block_index(), tree.state[STOP], block_count()):
        key = tree.nodes[node * NODE_FIELDS + record.KEY]
        low = 0
        high = DRAW_RANGE
        n_below_low = 0
        n_below_high = plan.n_tree_features
        while n_below_high != plan.n_node_features:
            n_lacking = plan.n_node_features - n_below_low
            bound = low + (high - low) * n_lacking // (n_below_high - n_below_low)
            n_below = 0
            for position in range(thread_index(), plan.n_tree_features, block_size()):
                n_below += draw(key, features[position]) < bound
            n_below = block_prefix(n_below, scratch).total
            if n_below >= plan.n_node_features:
                high = bound
                n_below_high = n_below
            else:
                low = bound
                n_below_low = n_below
        if thread_index() == 0:
            cutoffs[node - start] = high - 1
