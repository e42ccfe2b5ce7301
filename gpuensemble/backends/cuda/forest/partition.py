"""Giving the nodes their items: the roots the drawn rows, and the children their parents'."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.cuda.forest import state
from gpuensemble.backends.cuda.forest.large import LargeNodes
from gpuensemble.backends.cuda.forest.state import ForestState, Frontier, NodeTable
from gpuensemble.backends.cuda.runtime import language, threads
from gpuensemble.backends.cuda.runtime.language import WARP, atomic_add, kernel, unrolled
from gpuensemble.backends.cuda.runtime.threads import CHUNK_ROWS, ROWS_PER_LANE, lane_index
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF, goes_left, is_in_bitset


class NodeTest(NamedTuple):
    node: int
    feature: int
    low: int
    high: int
    has_bitset: int


@kernel(threads=128, registers=168)
def fill_roots(
    forest: ForestState, nodes: NodeTable, items: IntPointer, n_trees: int, n_rows: int
) -> None:
    """A warp per chunk of a tree's rows adds the drawn ones to its root."""
    own_items = language.register_array(np.int64, ROWS_PER_LANE)
    n_chunks = (n_rows + CHUNK_ROWS - 1) // CHUNK_ROWS
    for chunk in range(threads.warp_index(), n_trees * n_chunks, threads.warp_count()):
        tree = chunk // n_chunks
        first = (chunk - tree * n_chunks) * CHUNK_ROWS + lane_index()
        drawn = 0
        weight = 0
        for k in unrolled(ROWS_PER_LANE):
            row = min(first + k * WARP, n_rows - 1)
            count = forest.trees.counts[tree * n_rows + row] * (first + k * WARP < n_rows)
            own_items[k] = (count << state.HALF_BITS) + row
            drawn |= (count != 0) << k
            weight += state.weight_of(forest, own_items[k])
        threads.append_rows(own_items, drawn, items + tree * n_rows, nodes.n_rows + tree, 1)
        weight = threads.warp_prefix(weight).total
        if lane_index() == 0:
            atomic_add(nodes.weight, tree, weight)


def node_test(forest: ForestState, frontier: Frontier, node: int) -> NodeTest:
    """A leaf sends all its items left. They are then in both buffers, and never move again."""
    feature = frontier.nodes.feature[node]
    if feature == LEAF:
        return NodeTest(node, 0, 0, state.ABOVE_ALL, 0)
    i = node - frontier.first
    has_bitset = 1 if state.is_categorical(forest, feature) else 0
    return NodeTest(node, feature, frontier.splits.low[i], frontier.splits.high[i], has_bitset)


def passes(forest: ForestState, nodes: NodeTable, test: NodeTest, item: int) -> bool:
    index = state.bin_at(forest, item, test.feature)
    if nodes.bitsets is None:
        return goes_left(index, test.low, test.high)
    if test.has_bitset != 0:
        return is_in_bitset(nodes.bitsets[test.node * BITSET_WORDS + (index >> 6)], index)
    return goes_left(index, test.low, test.high)


@kernel(threads=256)
def move_small(forest: ForestState, frontier: Frontier, moved: IntPointer) -> None:
    for node in range(frontier.first + threads.warp_index(), frontier.stop, threads.warp_count()):
        n_rows = frontier.nodes.n_rows[node]
        if n_rows == 0 or n_rows > state.SMALL_ROWS:
            continue
        begin = frontier.nodes.begin[node]
        lane = lane_index()
        item = frontier.items[begin + min(lane, n_rows - 1)]
        is_left = passes(forest, frontier.nodes, node_test(forest, frontier, node), item)
        left_before = language.count_bits(language.ballot(is_left) & ((1 << lane) - 1))
        if lane < n_rows:
            moved[begin + (left_before if is_left else n_rows - 1 - (lane - left_before))] = item


@kernel(threads=128, registers=168)
def move_large(
    forest: ForestState, frontier: Frontier, large: LargeNodes, moved: IntPointer
) -> None:
    """A warp per chunk of items."""
    own_items = language.register_array(np.int64, ROWS_PER_LANE)
    for chunk in range(threads.warp_index(), state.count_pieces(large.queue), threads.warp_count()):
        entry = state.entry_of_piece(large.queue, chunk)
        node = large.queue.nodes[entry]
        test = node_test(forest, frontier, node)
        items = frontier.items + frontier.nodes.begin[node]
        last = frontier.nodes.n_rows[node] - 1
        first = (chunk - large.queue.first_piece[entry]) * CHUNK_ROWS + lane_index()
        present = 0
        left = 0
        for k in unrolled(ROWS_PER_LANE):
            own_items[k] = items[min(first + k * WARP, last)]
            present |= (first + k * WARP <= last) << k
            left |= passes(forest, frontier.nodes, test, own_items[k]) << k
        threads.append_rows(own_items, present & left, moved, large.cursors + 2 * entry, 1)
        threads.append_rows(own_items, present & ~left, moved, large.cursors + 2 * entry + 1, -1)
