"""Split the frontier's nodes."""

import numpy as np

from gpuensemble.backends.cuda.boosting.candidates import (
    BOTH_SETS,
    COLUMN_RANKS,
    DETAIL_FIELDS,
    LEFT_GRADIENT,
    LEFT_HESSIAN,
    MISSING_HESSIAN,
    RANK,
    Candidates,
    traits_of,
)
from gpuensemble.backends.cuda.boosting.state import (
    N_CHUNKS,
    N_DERIVED,
    PARENTS_START,
    START,
    STOP,
    Plan,
    Tree,
    count_rows,
)
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    kernel,
    shared_array,
    sync_block,
    thread_index,
)
from gpuensemble.backends.cuda.runtime.threads import CHUNK_ROWS, block_prefix
from gpuensemble.backends.rules import best_first, record
from gpuensemble.backends.rules.record import FLOAT_FIELDS, GAIN, NO_GAIN
from gpuensemble.backends.rules.splits import N_BINS

THREADS = 256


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


def has_gain(tree: Tree, node: int) -> bool:
    return tree.floats[node * FLOAT_FIELDS + GAIN] != NO_GAIN


def limit_leaves(tree: Tree, candidates: Candidates, heap: Pointer, max_leaves: int) -> None:
    """Write the frontier's gains, but for the nodes that best-first growth leaves out."""
    start = tree.state[START]
    stop = tree.state[STOP]
    for node in range(start + thread_index(), stop, THREADS):
        score = candidates.scores[best_candidate(candidates, node - start)]
        record.write_gain(tree.nodes, tree.floats, tree.terms, node, score)
    sync_block()
    if thread_index() == 0:
        best_first.choose_best_first(tree.nodes, tree.floats, heap, max_leaves)
    sync_block()


def record_split(
    tree: Tree, plan: Plan, candidates: Candidates, best: int, node: int, left: int
) -> None:
    details = candidates.details + best * DETAIL_FIELDS
    rank = details[RANK]
    column = rank // COLUMN_RANKS
    record.write_split(
        tree.nodes,
        tree.floats,
        node,
        left,
        column,
        rank // N_BINS % 2,
        rank % N_BINS,
        details[LEFT_GRADIENT],
        details[LEFT_HESSIAN],
        details[MISSING_HESSIAN],
    )
    if traits_of(plan, column)[record.IS_CATEGORICAL] != 0:
        record.write_bitset(tree.nodes, node, candidates.sets, best * BOTH_SETS)
    record.constrain_children(
        tree.nodes, tree.floats, tree.terms, plan.feature_metadata, tree.groups, plan.n_words, node
    )
    tree.parents[left >> 1] = node


@kernel(threads=THREADS, registers=128)
def split_nodes(tree: Tree, plan: Plan, candidates: Candidates, heap: Pointer, n_kept: int) -> None:
    """One block numbers the children in order, and lists the chunks of rows to partition."""
    scratch = shared_array(np.int64, WARP)
    start = tree.state[START]
    stop = tree.state[STOP]
    most_leaves = (stop + 1) // 2 + stop - start
    is_limited = start < stop and plan.max_leaves > 0 and most_leaves > plan.max_leaves
    if is_limited:
        limit_leaves(tree, candidates, heap, plan.max_leaves)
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
                record.write_gain(
                    tree.nodes, tree.floats, tree.terms, node, candidates.scores[best]
                )
            if has_gain(tree, node):
                own_pairs = 1
                own_chunks = (count_rows(tree, node) + CHUNK_ROWS - 1) // CHUNK_ROWS
        pairs = block_prefix(own_pairs, scratch)
        chunks = block_prefix(own_chunks, scratch)
        pair = n_pairs + pairs.before
        if own_pairs == 1:
            left = stop + 2 * pair
            record_split(tree, plan, candidates, best, node, left)
            # The children start empty at either end of the parent's rows, and grow inward.
            tree.begin[left] = tree.begin[node]
            tree.end[left] = tree.begin[node]
            tree.begin[left + 1] = tree.end[node]
            tree.end[left + 1] = tree.end[node]
            tree.norms[left] = 0
            tree.norms[left + 1] = 0
            tree.first_chunk[pair] = n_chunks + chunks.before
        if node + 1 == min(start + n_kept, stop):
            tree.state[N_DERIVED] = pair + own_pairs
        n_pairs += pairs.total
        n_chunks += chunks.total
    sync_block()
    if thread_index() == 0:
        tree.state[PARENTS_START] = start
        tree.state[START] = stop
        tree.state[STOP] = stop + 2 * n_pairs
        tree.state[N_CHUNKS] = n_chunks
