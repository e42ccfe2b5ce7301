"""Search the large nodes: a block for each, which takes its columns a group at a time."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.boosting.argmax import Choice, best_in_block, better
from gpuensemble.backends.cuda.forest import split
from gpuensemble.backends.cuda.forest.categorical import rank_categories
from gpuensemble.backends.cuda.forest.histogram import (
    MAX_GROUP_SIZE,
    THREADS,
    Histogram,
    Pool,
    Shape,
    accumulate,
    add_zeros,
    code_of,
    load_group,
    pooled_cells,
    slot_of,
    sum_group,
    take_group,
)
from gpuensemble.backends.cuda.forest.sparse import claim_rows
from gpuensemble.backends.cuda.forest.split import HIGH_MASK, LOW_SHIFT, Gap, Part, Winner
from gpuensemble.backends.cuda.forest.state import (
    FIRST_CHANNEL,
    ROWS,
    WEIGHT,
    Batch,
    Group,
    Level,
    Queue,
    bin_at,
    count_entries,
    has_categories,
    row_of,
)
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    block_count,
    block_index,
    int32,
    kernel,
    quotient,
    shared_array,
    thread_index,
)
from gpuensemble.backends.cuda.runtime.threads import block_prefix, first_above
from gpuensemble.backends.rules.impurity import Criterion
from gpuensemble.backends.rules.splits import BITSET_WORDS, MISSING_BIN, N_BINS, NO_SPLIT

# Here a candidate's rank has a slot for its `high`, and its place in the group above its `low`.
COLUMN_SHIFT = LOW_SHIFT + 1
NOT_POOLED = -1


class LargeNodes(NamedTuple):
    queue: Queue  # its pieces are chunks of rows to move
    pool_entries: Pointer  # each one's entry among the huge nodes, or NOT_POOLED
    cursors: Pointer  # int32 (entries, 2): where its left and right children's items go next


class Search(NamedTuple):
    """A node's running sums for a group of columns."""

    position: int  # of the group's first column
    group: Group
    histogram: Histogram
    n_planes: int


def plane_of(search: Search, column: int, plane: int) -> Pointer:
    histogram = search.histogram
    return histogram.cells + (column * search.n_planes + plane) * histogram.slots.size


def part_of(search: Search, rank: int, plane: int) -> Part:
    running = plane_of(search, rank >> COLUMN_SHIFT, plane)
    left = running[rank & HIGH_MASK]
    if (rank >> LOW_SHIFT) & 1 != 0:
        left -= running[MISSING_BIN]
    return Part(left, running[search.histogram.slots.size - 1])


def evaluate(batch: Batch, criterion: Criterion, search: Search, rank: int) -> Choice:
    weight = part_of(search, rank, WEIGHT)
    terms = 0.0
    for plane in range(FIRST_CHANNEL, search.n_planes):
        sums = part_of(search, rank, plane)
        if sums.left != 0 or sums.total != 0:
            terms += split.channel_term(criterion, sums, weight)
    rows = part_of(search, rank, ROWS)
    gain = split.finish_gain(batch, criterion, search.group.tree, terms, rows, weight)
    return Choice(gain, int32(rank))


def bin_holding(search: Search, column: int, n_before: int) -> int:
    """The bin of the row that has that many before it, in the order of their bins."""
    slots = search.histogram.slots
    return code_of(slots, first_above(plane_of(search, column, ROWS), 0, slots.size, n_before))


def extreme_bins(search: Search, column: int) -> Gap:
    first = bin_holding(search, column, plane_of(search, column, ROWS)[MISSING_BIN])
    return Gap(first, bin_holding(search, column, search.group.n_items - 1))


def own_random_choice(batch: Batch, criterion: Criterion, level: Level, search: Search) -> Choice:
    column = thread_index()
    if column >= search.group.n_columns:
        return Choice(NO_SPLIT, int32(0))
    drawn = split.random_rank(
        batch,
        level.table.key[search.group.node],
        search.position + column,
        search.group.features[column],
        extreme_bins(search, column),
    )
    slot = slot_of(search.histogram.slots, drawn & HIGH_MASK)
    rank = (column << COLUMN_SHIFT) + (drawn & ~HIGH_MASK) + slot
    return evaluate(batch, criterion, search, rank)


def own_best_choice(batch: Batch, criterion: Criterion, search: Search) -> Choice:
    """A thread tries each slot; or, where the items are fewer, each item's slot."""
    group = search.group
    slots = search.histogram.slots
    n_tries = int32(min(group.n_items, slots.size))
    choice = Choice(NO_SPLIT, int32(0))
    for task in range(thread_index(), group.n_columns * n_tries, THREADS):
        column = quotient(task, n_tries)
        slot = task - column * n_tries
        # Ranks leave no gaps, so the first slots are all that a categorical column needs.
        if n_tries < slots.size and not has_categories(batch.columns, group.features[column]):
            row = row_of(group.items[slot])
            slot = slot_of(slots, bin_at(batch.columns, row, group.features[column]))
        # Without missing values, both choices of `low` are the same candidate.
        n_lows = 2 if plane_of(search, column, ROWS)[MISSING_BIN] > 0 else 1
        for low in range(n_lows):
            # An empty slot ties with the last occupied one before it, and so never wins.
            rank = (column << COLUMN_SHIFT) + (low << LOW_SHIFT) + slot
            choice = better(choice, evaluate(batch, criterion, search, rank))
    return choice


def note_levels(level: Level, search: Search, winner: Winner, high: int, levels: Pointer) -> None:
    column = winner.position - search.position
    words = level.sets + search.group.node * BITSET_WORDS
    for word in range(BITSET_WORDS):
        words[word] = 0
    for rank in range(1, extreme_bins(search, column).last + 1):
        code = levels[column * N_BINS + rank]
        words[code >> 6] |= split.leaves_missing(winner, rank, high) << (code & 63)


def note_choice(
    batch: Batch, level: Level, search: Search, choice: Choice, levels: Pointer
) -> None:
    column = choice.rank >> COLUMN_SHIFT
    slot = choice.rank & HIGH_MASK
    rows = plane_of(search, column, ROWS)
    if batch.is_random != 0:
        gap = extreme_bins(search, column)
    else:
        gap = Gap(code_of(search.histogram.slots, slot), bin_holding(search, column, rows[slot]))
    winner = Winner(
        choice.score,
        search.group.features[column],
        search.position + column,
        (choice.rank >> LOW_SHIFT) & 1,
        gap,
        rows[MISSING_BIN] > 0,
        part_of(search, choice.rank, ROWS),
        part_of(search, choice.rank, WEIGHT),
    )
    split.note_winner(batch, level, search.group.node, winner)
    if level.sets is not None:  # noqa: SIM102  (this one is decided at compile time)
        if has_categories(batch.columns, winner.feature):
            note_levels(level, search, winner, slot, levels)


def any_differs(batch: Batch, items: Pointer, n_items: int, scratch: Pointer) -> bool:
    n_different = 0
    for place in range(thread_index(), n_items, THREADS):
        n_different += split.targets_differ(batch, items[place], items[0])
    return block_prefix(n_different, scratch).total > 0


def is_pure(batch: Batch, items: Pointer, n_items: int, scratch: Pointer) -> bool:
    # The first few items nearly always settle it.
    if any_differs(batch, items, min(n_items, THREADS), scratch):
        return False
    return not any_differs(batch, items, n_items, scratch)


@kernel(threads=THREADS, registers=128)
def search_large(
    batch: Batch,
    criterion: Criterion,
    shape: Shape,
    level: Level,
    large: LargeNodes,
    pool: Pool,
    spill: Pointer,
) -> None:
    scratch = shared_array(np.int64, WARP)
    levels = shared_array(np.uint8, MAX_GROUP_SIZE * N_BINS)
    for entry in range(block_index(), count_entries(large.queue), block_count()):
        node = large.queue.nodes[entry]
        items = level.items + level.table.begin[node]
        if is_pure(batch, items, level.table.n_rows[node], scratch):
            if thread_index() == 0:
                split.note_pure(batch, level, node, items[0])
            continue
        if level.table.n_rows[node] < batch.min_rows_split:
            continue
        if batch.columns.sparse is not None:
            tree = level.table.tree[node]
            claim_rows(batch, batch.columns.sparse, tree, node, items, level.table.n_rows[node])
        best_gain = NO_SPLIT
        position = 0
        while split.is_tried(batch, position, best_gain):
            group = take_group(batch, shape, level, node, position)
            pool_entry = large.pool_entries[entry]
            if pool_entry != NOT_POOLED and position < batch.n_node_columns:
                pooled = pooled_cells(batch, shape, pool, pool_entry, position)
                histogram = load_group(batch, shape, group, pooled)
            else:
                histogram = sum_group(batch, shape, group, spill, scratch)
            accumulate(histogram, group.n_columns * shape.n_planes)
            if batch.columns.sparse is not None:
                add_zeros(batch, batch.columns.sparse, shape, group, histogram)
            if level.sets is not None:
                histogram = rank_categories(batch, shape, group, histogram, level, position, levels)
            search = Search(position, group, histogram, shape.n_planes)
            if batch.is_random != 0:
                choice = own_random_choice(batch, criterion, level, search)
            else:
                choice = own_best_choice(batch, criterion, search)
            choice = best_in_block(choice)
            if choice.score > best_gain:
                best_gain = choice.score
                is_taken = split.is_worth_taking(batch, level, node, best_gain)
                if is_taken and thread_index() == 0:
                    note_choice(batch, level, search, choice, levels)
            position += group.n_columns


# For levels or sparse columns, whose code would spill out of fewer registers.
search_large_roomy = replace(search_large, registers=168)
