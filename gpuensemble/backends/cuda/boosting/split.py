"""What every search shares: the columns to try, the score, and splitting the frontier."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.boosting.state import Candidates, Options, Sums, Tree, count_rows
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    block_count,
    block_index,
    block_size,
    kernel,
    shared_array,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import CHUNK_ROWS, block_prefix
from gpuensemble.backends.rules import best_first, record, splits
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.record import CANDIDATE_BITSETS, Candidate, Node, TreeParameters
from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw
from gpuensemble.backends.rules.splits import LAST_BIN, N_BINS, Penalties

THREADS = 256


class Scoring(NamedTuple):
    """What the candidates of one node and column are scored by."""

    params: TreeParameters
    penalties: Penalties
    total: Sums
    node: Node
    direction: Pointer  # of the column's monotonic constraint


def is_open(tree: Tree, node: int, column: int) -> bool:
    """Whether a node of the frontier may split on one of its tree's columns."""
    if tree.n_words == 0 and tree.params.n_node_features == tree.params.n_tree_features:
        return True
    return record.may_try(tree, node, column)


def scoring_of(tree: Tree, node: int, column: int, total: Sums) -> Scoring:
    metadata = tree.params.feature_metadata + column * (record.GROUPS + tree.n_words)
    return Scoring(
        tree.params, tree.penalties, total, tree.nodes[node], metadata + record.DIRECTION
    )


def with_enough_rows(scoring: Scoring, options: Options, left: Sums, score: float) -> float:
    if not options.counts_rows:
        return score
    params = scoring.params
    hessian = scoring.total.hessian
    return splits.with_enough_rows(
        score, left.hessian, hessian, params.count_bits, params.min_rows, params.count_by_hessian
    )


def score_of(scoring: Scoring, options: Options, left: Sums) -> float:
    left_gradient = to_float(left.gradient)
    left_hessian = to_float(left.hessian)
    gradient = to_float(scoring.total.gradient)
    hessian = to_float(scoring.total.hessian)
    penalties = scoring.penalties
    if options.is_monotone:
        lower = scoring.node.lower
        upper = scoring.node.upper
        direction = to_float(scoring.direction[0])
        score = splits.monotone_gain(
            left_gradient, left_hessian, gradient, hessian, penalties, lower, upper, direction
        )
    else:
        score = splits.split_score(left_gradient, left_hessian, gradient, hessian, penalties)
    return with_enough_rows(scoring, options, left, score)


def write_candidate(out: Candidate, column: int, rank: int, left: Sums, missing: Sums) -> None:
    out.column = column
    out.low = (rank & N_BINS) != 0
    out.high = rank & LAST_BIN
    out.left_gradient = left.gradient
    out.left_hessian = left.hessian
    out.missing_hessian = missing.hessian


def find_cutoff(params: TreeParameters, node: Node, stage: int, features: Pointer) -> int:
    """Draws are uniform and distinct, so interpolating takes a few steps, and each one narrows."""
    scratch = shared_array(np.int64, WARP)
    n_kept = record.n_drawn(params, stage + 1)
    low = 0
    high = DRAW_RANGE
    n_below_low = 0
    n_below_high = record.n_drawn(params, stage)
    while n_below_high != n_kept:
        bound = low + (high - low) * (n_kept - n_below_low) // (n_below_high - n_below_low)
        n_below = 0
        for position in range(thread_index(), params.n_tree_features, block_size()):
            if record.is_drawn(node, features[position], stage):
                n_below += draw(record.stage_key(node, stage), features[position]) < bound
        n_below = block_prefix(n_below, scratch).total
        if n_below >= n_kept:
            high = bound
            n_below_high = n_below
        else:
            low = bound
            n_below_low = n_below
    return high - 1


@kernel(threads=128)
def choose_features(tree: Tree, features: Pointer) -> None:
    """A thread block per node sets the cutoff of each stage of feature sampling."""
    for node in range(tree.state.first + block_index(), tree.state.stop, block_count()):
        for stage in unrolled(record.N_STAGES):
            cutoff = find_cutoff(tree.params, tree.nodes[node], stage, features)
            if thread_index() == 0:
                tree.nodes[node].cutoffs[stage] = cutoff
            sync_block()


def best_candidate(candidates: Candidates, index: int) -> int:
    """Where in `candidates` the best one for node `index` of the frontier is."""
    best = index
    best_score = candidates.scores[index]
    for group in range(1, candidates.n_groups):
        score = candidates.scores[group * candidates.width + index]
        if score > best_score:
            best = group * candidates.width + index
            best_score = score
    return best


def limit_leaves(tree: Tree, candidates: Candidates, heap: Pointer) -> None:
    """Write the frontier's gains, but for the nodes that best-first growth leaves out."""
    start = tree.state.first
    stop = tree.state.stop
    for node in range(start + thread_index(), stop, THREADS):
        score = candidates.scores[best_candidate(candidates, node - start)]
        record.write_gain(tree, tree.nodes[node], score)
    sync_block()
    if thread_index() == 0:
        best_first.choose_best_first(tree.nodes, heap, tree.params.max_leaves)
    sync_block()


@kernel(threads=THREADS, registers=128)
def split_nodes(tree: Tree, candidates: Candidates, heap: Pointer, n_kept: int) -> None:
    """One thread block numbers the children in order, and lists the chunks of rows to partition."""
    scratch = shared_array(np.int64, WARP)
    start = tree.state.first
    stop = tree.state.stop
    most_leaves = (stop + 1) // 2 + stop - start
    max_leaves = tree.params.max_leaves
    is_limited = start < stop and max_leaves > 0 and most_leaves > max_leaves
    if is_limited:
        limit_leaves(tree, candidates, heap)
    n_pairs = 0
    n_chunks = 0
    for first in range(start, stop, THREADS):
        node = first + thread_index()
        best = 0
        own_pairs = 0
        own_chunks = 0
        if node < stop:
            best = best_candidate(candidates, node - start)
            if not is_limited:
                record.write_gain(tree, tree.nodes[node], candidates.scores[best])
            if tree.nodes[node].gain != record.NO_GAIN:
                own_pairs = 1
                own_chunks = (count_rows(tree, node) + CHUNK_ROWS - 1) // CHUNK_ROWS
        pairs = block_prefix(own_pairs, scratch)
        chunks = block_prefix(own_chunks, scratch)
        pair = n_pairs + pairs.before
        if own_pairs == 1:
            left = stop + 2 * pair
            bitsets = candidates.bitsets + best * CANDIDATE_BITSETS
            record.split_node(tree, node, left, candidates.splits[best], bitsets)
            tree.parents[left >> 1] = node
            # The children start empty at either end of the parent's rows, and grow inward.
            tree.begin[left] = tree.begin[node]
            tree.end[left] = tree.begin[node]
            tree.begin[left + 1] = tree.end[node]
            tree.end[left + 1] = tree.end[node]
            tree.norms[left] = 0
            tree.norms[left + 1] = 0
            tree.first_chunk[pair] = n_chunks + chunks.before
        if node + 1 == min(start + n_kept, stop):
            tree.state.n_derived = pair + own_pairs
        n_pairs += pairs.total
        n_chunks += chunks.total
    sync_block()
    if thread_index() == 0:
        tree.state.first_parent = start
        tree.state.first = stop
        tree.state.stop = stop + 2 * n_pairs
        tree.state.n_chunks = n_chunks


@kernel(threads=WARP)
def undo_splits(tree: Tree) -> None:
    if thread_index() == 0:
        tree.state.stop = best_first.undo_unchosen(tree.nodes)
