"""Searching the large nodes: a block for each, which takes its columns a group at a time."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.cuda.forest import categorical, histogram, sparse, split, state
from gpuensemble.backends.cuda.forest.histogram import THREADS, Histogram, HistogramShape, Pool
from gpuensemble.backends.cuda.forest.split import HIGH_MASK, LOW_SHIFT, Gap, NodeColumn, Sums
from gpuensemble.backends.cuda.forest.state import ROWS, WEIGHT, ForestState, Frontier, Queue
from gpuensemble.backends.cuda.runtime import language, threads
from gpuensemble.backends.cuda.runtime.argmax import Choice, best_in_block, better
from gpuensemble.backends.cuda.runtime.language import int32, kernel, shared_array, thread_index
from gpuensemble.backends.rules.impurity import Criterion
from gpuensemble.backends.rules.splits import BITSET_WORDS, MISSING_BIN, N_BINS, NO_SPLIT

# Here a candidate's rank has a slot for its `high`, and its column in the group above its `low`.
COLUMN_SHIFT = LOW_SHIFT + 1
NOT_POOLED = -1


class LargeNodes(NamedTuple):
    queue: Queue  # its pieces are chunks of rows to move
    pool_entries: IntPointer  # each one's entry among the huge nodes, or NOT_POOLED
    cursors: IntPointer  # int32 (entries, 2): where its left and right children's items go next


class GroupSums(NamedTuple):
    """A node's running sums for a feature group."""

    position: int  # of the group's first column
    group: state.FeatureGroup
    running: Histogram
    n_planes: int


@kernel(threads=256)
def queue_nodes(
    frontier: Frontier, large: LargeNodes, huge: Queue, huge_rows: int, piece_rows: int
) -> None:
    for node in range(frontier.first + threads.grid_index(), frontier.stop, threads.grid_size()):
        n_rows = frontier.nodes.n_rows[node]
        if n_rows > state.SMALL_ROWS:
            entry = state.enqueue(large.queue, node, n_rows, threads.CHUNK_ROWS)
            # The children start empty at either end of the parent's items, and grow inward.
            large.cursors[2 * entry] = frontier.nodes.begin[node]
            large.cursors[2 * entry + 1] = frontier.nodes.begin[node] + n_rows
            large.pool_entries[entry] = NOT_POOLED
            if n_rows > huge_rows:
                large.pool_entries[entry] = state.enqueue(huge, node, n_rows, piece_rows)


def column_of(sums: GroupSums, k: int) -> NodeColumn:
    return NodeColumn(sums.group.node, sums.position + k, sums.group.features[k])


def plane_of(sums: GroupSums, k: int, plane: int) -> IntPointer:
    return sums.running.cells + (k * sums.n_planes + plane) * sums.running.slots.size


def sides_of(sums: GroupSums, rank: int, plane: int) -> Sums:
    running = plane_of(sums, rank >> COLUMN_SHIFT, plane)
    left = running[rank & HIGH_MASK]
    if (rank >> LOW_SHIFT) & 1 != 0:
        left -= running[MISSING_BIN]
    return Sums(left, running[sums.running.slots.size - 1])


def evaluate(forest: ForestState, criterion: Criterion, sums: GroupSums, rank: int) -> Choice:
    weight = sides_of(sums, rank, WEIGHT)
    terms = 0.0
    for plane in range(state.FIRST_CHANNEL, sums.n_planes):
        channel = sides_of(sums, rank, plane)
        if channel.left != 0 or channel.total != 0:
            terms += split.channel_term(criterion, channel, weight)
    rows = sides_of(sums, rank, ROWS)
    gain = split.finish_gain(forest, criterion, sums.group.tree, terms, rows, weight)
    if forest.bounds is not None:
        last = sides_of(sums, rank, sums.n_planes - 1)
        gain = split.constrain(forest, column_of(sums, rank >> COLUMN_SHIFT), gain, last, weight)
    return Choice(gain, int32(rank))


def bin_holding(sums: GroupSums, k: int, n_before: int) -> int:
    """The bin of the row that has that many before it, in the order of their bins."""
    slot = threads.first_above(plane_of(sums, k, ROWS), 0, sums.running.slots.size, n_before)
    return histogram.bin_of_slot(sums.running.slots, slot)


def extreme_bins(sums: GroupSums, k: int) -> Gap:
    first = bin_holding(sums, k, plane_of(sums, k, ROWS)[MISSING_BIN])
    return Gap(first, bin_holding(sums, k, sums.group.n_items - 1))


def try_random(
    forest: ForestState, criterion: Criterion, frontier: Frontier, sums: GroupSums
) -> Choice:
    """A thread tries each column."""
    k = thread_index()
    if k >= sums.group.n_columns:
        return Choice(NO_SPLIT, int32(0))
    drawn = split.random_rank(forest, frontier.nodes, column_of(sums, k), extreme_bins(sums, k))
    slot = histogram.slot_of(sums.running.slots, drawn & HIGH_MASK)
    return evaluate(forest, criterion, sums, (k << COLUMN_SHIFT) + (drawn & ~HIGH_MASK) + slot)


def try_all(forest: ForestState, criterion: Criterion, sums: GroupSums) -> Choice:
    """A thread tries each slot; or, where the items are fewer, each item's slot."""
    group = sums.group
    slots = sums.running.slots
    n_tries = int32(min(group.n_items, slots.size))
    choice = Choice(NO_SPLIT, int32(0))
    for task in range(thread_index(), group.n_columns * n_tries, THREADS):
        k = language.quotient(task, n_tries)
        slot = task - k * n_tries
        # Ranks leave no gaps, so the first slots are all that a categorical column needs.
        if n_tries < slots.size and not state.is_categorical(forest, group.features[k]):
            slot = histogram.slot_of(
                slots, state.bin_at(forest, group.items[slot], group.features[k])
            )
        # Without missing values, both choices of `low` are the same candidate.
        for low in range(2 if plane_of(sums, k, ROWS)[MISSING_BIN] > 0 else 1):
            # An empty slot ties with the last occupied one before it, and so never wins.
            rank = (k << COLUMN_SHIFT) + (low << LOW_SHIFT) + slot
            choice = better(choice, evaluate(forest, criterion, sums, rank))
    return choice


def record_choice(
    forest: ForestState, frontier: Frontier, sums: GroupSums, choice: Choice, by_rank: IntPointer
) -> None:
    k = choice.rank >> COLUMN_SHIFT
    slot = choice.rank & HIGH_MASK
    rows = plane_of(sums, k, ROWS)
    if forest.plan.is_random != 0:
        gap = extreme_bins(sums, k)
    else:
        gap = Gap(histogram.bin_of_slot(sums.running.slots, slot), bin_holding(sums, k, rows[slot]))
    column = column_of(sums, k)
    low = (choice.rank >> LOW_SHIFT) & 1
    n_rows = sides_of(sums, choice.rank, ROWS)
    weight = sides_of(sums, choice.rank, WEIGHT)
    best = split.Candidate(column, choice.score, low, gap, rows[MISSING_BIN] > 0, n_rows, weight)
    split.record_split(forest, frontier, best)
    if forest.bounds is not None:
        last = sides_of(sums, choice.rank, sums.n_planes - 1)
        split.record_middle(forest, column.node, last, weight)
    if frontier.nodes.bitsets is not None:  # noqa: SIM102  (this one is decided at compile time)
        if state.is_categorical(forest, column.feature):
            bitset = frontier.nodes.bitsets + column.node * BITSET_WORDS
            for word in range(BITSET_WORDS):
                bitset[word] = 0
            for rank in range(1, extreme_bins(sums, k).last + 1):
                index = by_rank[k * N_BINS + rank]
                bitset[index >> 6] |= split.leaves_missing(best, rank, slot) << (index & 63)


def are_alike(forest: ForestState, items: IntPointer, n_items: int, scratch: IntPointer) -> bool:
    n_different = 0
    for i in range(thread_index(), n_items, THREADS):
        n_different += split.targets_differ(forest, items[i], items[0])
    return threads.block_prefix(n_different, scratch).total == 0


@kernel(threads=THREADS, registers=128)
def search_large(
    forest: ForestState,
    criterion: Criterion,
    shape: HistogramShape,
    frontier: Frontier,
    large: LargeNodes,
    pool: Pool,
    spill: IntPointer,
) -> None:
    scratch = shared_array(np.int64, language.WARP)
    by_rank = shared_array(np.uint8, histogram.MAX_GROUP_SIZE * N_BINS)
    nodes = frontier.nodes
    n_entries = state.count_entries(large.queue)
    for entry in range(language.block_index(), n_entries, language.block_count()):
        node = large.queue.nodes[entry]
        items = frontier.items + nodes.begin[node]
        # The first few items nearly always settle whether it is pure.
        may_be_pure = are_alike(forest, items, min(nodes.n_rows[node], THREADS), scratch)
        if may_be_pure and are_alike(forest, items, nodes.n_rows[node], scratch):
            if thread_index() == 0:
                split.mark_pure(forest, nodes, node, items[0])
            continue
        if nodes.n_rows[node] < forest.plan.min_rows_split:
            continue
        if forest.sparse is not None:
            sparse.claim_rows(forest, nodes.tree[node], node, items, nodes.n_rows[node])
        best_gain = NO_SPLIT
        position = 0
        while split.is_tried(forest, position, best_gain):
            group = histogram.take_group(forest, shape, frontier, node, position)
            pool_entry = large.pool_entries[entry]
            if pool_entry != NOT_POOLED and position < forest.plan.n_node_columns:
                pooled = histogram.pooled_cells(forest, shape, pool, pool_entry, position)
                running = histogram.load_group(forest, shape, group, pooled)
            else:
                running = histogram.sum_group(forest, shape, group, spill, scratch)
            histogram.accumulate(running, group.n_columns * shape.n_planes)
            if forest.sparse is not None:
                histogram.add_zeros(forest, shape, group, running)
            if nodes.bitsets is not None:
                running = categorical.rank_group(forest, nodes, group, position, running, by_rank)
            sums = GroupSums(position, group, running, shape.n_planes)
            if forest.plan.is_random != 0:
                choice = try_random(forest, criterion, frontier, sums)
            else:
                choice = try_all(forest, criterion, sums)
            choice = best_in_block(choice)
            if choice.score > best_gain:
                best_gain = choice.score
                if split.is_worth_taking(forest, nodes, node, best_gain) and thread_index() == 0:
                    record_choice(forest, frontier, sums, choice, by_rank)
            position += group.n_columns


# The code for categories, sparse columns, constraints or medians would spill from fewer registers.
search_large_with_options = replace(search_large, registers=168)
