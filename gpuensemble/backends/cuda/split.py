"""Split the frontier's nodes, and hand their rows to their children."""

import numpy as np

from gpuensemble.backends.cuda import scan
from gpuensemble.backends.cuda.encode import ColumnCodes, Tiles
from gpuensemble.backends.cuda.frontier import (
    N_CHUNKS,
    N_DERIVED,
    PARENTS_START,
    START,
    STOP,
    Rows,
    Tree,
    count_rows,
    row_order,
)
from gpuensemble.backends.cuda.jit.language import (
    WARP,
    computed,
    int32,
    kernel,
    register_array,
    shared_array,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.threads import (
    CHUNK_ROWS,
    ROWS_PER_LANE,
    append_rows,
    block_prefix,
    first_above,
    lane_index,
    warp_count,
    warp_index,
)
from gpuensemble.backends.rules import splits
from gpuensemble.backends.rules.splits import N_BINS, NODE_FIELDS

THREADS = 256


def best_candidate(candidates: scan.Candidates, index: int) -> int:
    """Where in `candidates` the best one for node `index` of the frontier is."""
    best = index
    best_score = candidates.scores[index]
    for group in range(1, candidates.n_groups):
        score = candidates.scores[group * candidates.width + index]
        if score > best_score:
            best = group * candidates.width + index
            best_score = score
    return best


@kernel(threads=THREADS)
def split_nodes(tree: Tree, tiles: Tiles, candidates: scan.Candidates, n_kept: int) -> None:
    """One block numbers the children in order, and lists the chunks of rows to partition."""
    scratch = shared_array(np.int64, WARP)
    start = tree.state[START]
    stop = tree.state[STOP]
    n_pairs = 0
    n_chunks = 0
    for first in range(start, stop, THREADS):
        node = first + thread_index()
        best = 0
        own_chunks = 0
        if node < stop:
            best = best_candidate(candidates, node - start)
            if splits.is_worth_splitting(tree.nodes, node, candidates.scores[best], tree.terms):
                own_chunks = (count_rows(tree, node) + CHUNK_ROWS - 1) // CHUNK_ROWS
        own_pairs = min(own_chunks, 1)
        pairs = block_prefix(own_pairs, scratch)
        chunks = block_prefix(own_chunks, scratch)
        pair = n_pairs + pairs.before
        if own_pairs == 1:
            left = stop + 2 * pair
            details = candidates.details + best * scan.DETAIL_FIELDS
            rank = details[scan.RANK]
            splits.write_split(
                tree.nodes,
                node,
                left,
                tiles.columns[rank // scan.COLUMN_RANKS],
                rank // N_BINS % 2,
                rank % N_BINS,
                details[scan.LEFT_GRADIENT],
                details[scan.LEFT_HESSIAN],
                details[scan.MISSING_HESSIAN],
            )
            # The children start empty at either end of the parent's rows, and grow inward.
            tree.begin[left] = tree.begin[node]
            tree.end[left] = tree.begin[node]
            tree.begin[left + 1] = tree.end[node]
            tree.end[left + 1] = tree.end[node]
            tree.parents[pair] = node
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


@kernel(threads=THREADS, registers=128)
def partition_rows(tree: Tree, rows: Rows, codes: ColumnCodes, level: int) -> None:
    """A warp per chunk moves rows to the order of `level`. Exact sums make any order as good."""
    own_rows = register_array(np.int32, ROWS_PER_LANE)
    source = computed(row_order(rows, level - 1))
    target = computed(row_order(rows, level))
    n_pairs = (tree.state[STOP] - tree.state[START]) >> 1
    for chunk in range(warp_index(), tree.state[N_CHUNKS], warp_count()):
        pair = first_above(tree.first_chunk, 0, n_pairs, chunk) - 1
        node = tree.parents[pair]
        record = tree.nodes + node * NODE_FIELDS
        column = computed(codes.bins + record[splits.FEATURE] * codes.n_rows)
        first = tree.begin[node] + (chunk - tree.first_chunk[pair]) * CHUNK_ROWS + lane_index()
        last = int32(tree.end[node] - 1)
        present = 0
        going_left = 0
        for k in unrolled(ROWS_PER_LANE):
            # Lanes past the end read the last row again: with no branch, all the loads overlap.
            place = int32(first + k * WARP)
            own_rows[k] = source[min(place, last)]
            present |= (place <= last) << k
            code = column[own_rows[k]]
            going_left |= splits.goes_left(code, record[splits.LOW], record[splits.HIGH]) << k
        left = record[splits.LEFT]
        append_rows(own_rows, present & going_left, target, tree.end + left, 1)
        append_rows(own_rows, present & ~going_left, target, tree.begin + left + 1, -1)
