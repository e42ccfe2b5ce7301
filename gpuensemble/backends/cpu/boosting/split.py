"""Finding the frontier's best splits in dense data, and recording splits for any data.

A task sums one chunk of a node's rows over one feature block. Large nodes have several chunks;
the task that completes their sum goes on to subtract that from the parent's
histograms, which gives the sibling's, and to scan both while they are in its cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.boosting.feature_blocks import chunk_and_block
from gpuensemble.backends.cpu.boosting.histogram import subtract, sum_rows
from gpuensemble.backends.cpu.boosting.scan import Group
from gpuensemble.backends.cpu.boosting.state import (
    LANES,
    MIN_CHUNK_ROWS,
    NOWHERE,
    DenseTree,
    GrowingTree,
)
from gpuensemble.backends.cpu.runtime.intrinsics import fetch_add, get, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.rules import best_first, record
from gpuensemble.backends.rules.ops import maximum, minimum, to_float
from gpuensemble.backends.rules.sampling import DRAW_MASK, draw
from gpuensemble.backends.rules.splits import LEAF, N_BINS, NO_SPLIT

# Below this many rows, summing a child is as cheap as keeping histograms to subtract from.
MIN_KEPT_ROWS = 256
TASKS_PER_THREAD = 6
FAN_IN = 4  # partial histograms that one task adds up


class DenseSearch(NamedTuple):
    dense: DenseTree
    scanner: tuple  # the first argument of `scan`
    scan: Callable[..., object]  # `scan_group`, `scan_with_categories` or `scan_bundles`


def is_heavy_enough(tree: GrowingTree, node: int) -> bool:
    return to_float(tree.nodes[node].hessian) >= 2.0 * tree.penalties.min_hessian


@routine
def can_split(tree: GrowingTree, node: int) -> bool:
    return is_heavy_enough(tree, node) and tree.places[node].end - tree.places[node].begin > 1


def sample_features(tree: GrowingTree, node: record.Node, stage: int) -> None:
    """Set the cutoff of a stage that drops features, bit by bit."""
    features, draws, key = tree.features, tree.draws, record.stage_key(node, stage)
    for i in range(len(features)):
        put(draws, i, draw(key, get(features, i)))
    for i in range(len(features) if record.n_drawn(tree.params, stage) < len(features) else 0):
        if not record.is_drawn(node, get(features, i), stage):
            put(draws, i, DRAW_MASK)
    cutoff, n_kept = DRAW_MASK, record.n_drawn(tree.params, stage + 1)
    for bit in range(31, -1, -1):
        trial, n_within = np.uint32(cutoff - (1 << bit)), 0
        for i in range(len(features)):
            n_within += get(draws, i) <= trial
        if n_within >= n_kept:
            cutoff -= 1 << bit
        if n_within == n_kept:
            break
    node.cutoffs[stage] = cutoff


@Kernel
def open_frontier(tree: GrowingTree, task: int, thread: int) -> int:
    """Draw each node's features, and forget the last level's candidates."""
    first, params = tree.state.first, tree.params
    for node in range(first, tree.state.stop):
        for stage in range(record.N_STAGES):
            if record.n_drawn(params, stage + 1) < record.n_drawn(params, stage):
                sample_features(tree, tree.nodes[node], stage)
        for block in range(tree.scores.shape[1]):
            tree.scores[node - first, block] = NO_SPLIT
    return 0


@Kernel
def plan_level(dense: DenseTree, task: int, thread: int) -> int:
    """Decide which nodes are summed and where, and return the number of chunks."""
    tree, places, is_taken = dense.tree, dense.tree.places, dense.slot_is_taken
    first, stop, n_blocks = tree.state.first, tree.state.stop, dense.blocks.blocks_at_once
    for slot in range(len(is_taken)):
        is_taken[slot] = False
    for node in range(first, stop):
        places[node].slot, places[node].is_derived = NOWHERE, False

    # The larger child takes over its parent's histograms.
    for parent in range(tree.state.first_parent, first):
        slot, left = places[parent].slot, tree.nodes[parent].left
        if tree.nodes[parent].feature != LEAF and slot != NOWHERE:
            middle = places[left].end
            larger = left + (places[left + 1].end - middle > middle - places[left].begin)
            if can_split(tree, larger):
                places[larger].slot, places[larger].is_derived = slot, True
                is_taken[slot] = True

    n_rows = places[0].end // (1 if first == 0 else 3)  # about how many will be summed
    chunk_rows = maximum(n_rows * n_blocks // (tree.n_threads * TASKS_PER_THREAD), MIN_CHUNK_ROWS)
    has_grandchildren = tree.state.depth + 1 < tree.params.max_depth
    n_chunks = n_partials = free = 0
    for node in range(first, stop):
        place, sibling = places[node], maximum(node + 1 if node % 2 == 1 else node - 1, 0)
        if not places[sibling].is_derived:
            sibling = NOWHERE
        if place.is_derived or (sibling == NOWHERE and not can_split(tree, node)):
            continue
        size = place.end - place.begin
        while free < len(is_taken) and is_taken[free]:
            free += 1
        if has_grandchildren and size >= MIN_KEPT_ROWS and free < len(is_taken):
            place.slot = free
            free += 1
        n = 1 if tree.n_threads == 1 else (size + chunk_rows // 2) // chunk_rows
        n = maximum(minimum(n, (len(dense.partials) - n_partials) // n_blocks), 1)
        for i in range(n):
            chunk = dense.chunks[n_chunks + i]
            chunk.node, chunk.sibling = node, sibling
            chunk.begin, chunk.end = place.begin + size * i // n, place.begin + size * (i + 1) // n
            chunk.n_chunks, chunk.first_chunk, chunk.first_partial = n, n_chunks, n_partials
        n_chunks += n
        if n > 1:
            n_partials += n * n_blocks
    return n_chunks


def add_up_chunks(
    dense: DenseTree, first: int, n: int, position: int, group_bins: np.ndarray, own: np.ndarray
) -> bool:
    """Join a finished chunk to the node's `n` partial histograms. True once `own` has their sum.

    They are added up as a tree, each few by whichever task finishes the last of them. One task
    for all would take longer than the summing itself on many threads.
    """
    bin_words, step = dense.tree.state.bin_words, 1
    while step < n:
        position -= position % (step * FAN_IN)
        begin, end = first + position, first + minimum(position + step * FAN_IN, n)
        if begin + step < end:
            if fetch_add(dense.n_finished, begin + step, 1) < (end - begin - 1) // step:
                return False
            dense.n_finished[begin + step] = 0
            out = own if step * FAN_IN >= n else dense.partials[begin]
            for i in range(len(group_bins)):
                at = i * N_BINS * bin_words
                for cell in range(at, at + group_bins[i] * bin_words, LANES):
                    total = splat(0, LANES)
                    for partial in range(begin, end, step):
                        total = total + load(dense.partials[partial], cell, LANES)
                    put(out, cell, total)
        step *= FAN_IN
    return True


@Kernel
def search_chunk(job: DenseSearch, task: int, thread: int) -> int:
    dense, tree, blocks = job.dense, job.dense.tree, job.dense.blocks
    index, block = chunk_and_block(blocks, task)
    chunk, bin_words = dense.chunks[index], tree.state.bin_words
    first_group, group_words = block * blocks.groups_per_block, N_BINS * bin_words
    group_bins = blocks.group_bins[first_group : first_group + blocks.groups_per_block]
    slot, n_chunks, start = tree.places[chunk.node].slot, chunk.n_chunks, first_group * group_words
    own = dense.own_histograms[thread] if slot == NOWHERE else dense.pool[slot][start:]
    first_partial = chunk.first_partial + (block - blocks.searched[0]) * n_chunks
    out = own if n_chunks == 1 else dense.partials[first_partial + index - chunk.first_chunk]
    sum_rows(dense, block, chunk.begin, chunk.end, out, thread)
    position = index - chunk.first_chunk
    if not add_up_chunks(dense, first_partial, n_chunks, position, group_bins, own):
        return 0

    columns = blocks.columns[first_group * LANES :]
    for i in range(len(group_bins) if can_split(tree, chunk.node) else 0):
        sums, lanes = own[i * group_words :], columns[i * LANES :]
        group = Group(chunk.node, block, lanes, sums, bin_words, group_bins[i])
        job.scan(job.scanner, group, thread)
    if chunk.sibling != NOWHERE:
        parent = dense.pool[tree.places[chunk.sibling].slot][start:]
        # On the last level nothing is kept, and the thread's own buffer is nearer at hand.
        derived = parent if tree.state.depth + 1 < tree.params.max_depth else own
        for i in range(len(group_bins)):
            at, lanes = i * group_words, columns[i * LANES :]
            subtract(parent, own, derived, at, at + group_bins[i] * bin_words)
            group = Group(chunk.sibling, block, lanes, derived[at:], bin_words, group_bins[i])
            job.scan(job.scanner, group, thread)
    return 0


@Kernel
def write_gains(tree: GrowingTree, task: int, thread: int) -> int:
    """Find the best of each frontier node's candidates."""
    first = tree.state.first
    for node in range(first, tree.state.stop):
        scores, candidates, best = tree.scores[node - first], tree.candidates[node - first], 0
        for block in range(1, len(scores)):
            is_earlier = candidates[block].column < candidates[best].column
            if scores[block] > scores[best] or (scores[block] == scores[best] and is_earlier):
                best = block
        record.write_gain(tree, tree.nodes[node], scores[best])
        tree.places[node].best_block = best
    return 0


@Kernel
def limit_leaves(tree: GrowingTree, task: int, thread: int) -> int:
    best_first.choose_best_first(tree.nodes, tree.heap, tree.params.max_leaves)
    return 0


@Kernel
def split_frontier(tree: GrowingTree, task: int, thread: int) -> int:
    """Record the splits, and return the size of the new frontier."""
    state = tree.state
    first, stop, left = state.first, state.stop, state.stop
    for node in range(first, stop):
        if tree.nodes[node].gain != record.NO_GAIN:
            best = node - first, tree.places[node].best_block
            record.split_node(tree, node, left, tree.candidates[best], tree.bitsets[best])
            left += 2
    state.first_parent, state.first, state.stop = first, stop, left
    state.depth += 1
    return left - stop


@Kernel
def undo_splits(tree: GrowingTree, task: int, thread: int) -> int:
    tree.state.stop = best_first.undo_unchosen(tree.nodes)
    return 0


@Kernel
def write_values(tree: GrowingTree, task: int, thread: int) -> int:
    for node in range(tree.state.stop):
        step = record.step_of(tree.nodes[node], tree.penalties)
        tree.values[node, 0] = step * tree.penalties.learning_rate
    return tree.state.stop
