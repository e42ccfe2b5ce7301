"""Make a level's nodes, sort them by size, and give them their items."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.forest import state
from gpuensemble.backends.cuda.forest.large import NOT_POOLED, LargeNodes
from gpuensemble.backends.cuda.forest.split import Gap, Part, cut_gap, missing_go_left
from gpuensemble.backends.cuda.forest.state import (
    HALF_BITS,
    NO_CODE,
    SMALL_ROWS,
    Batch,
    Columns,
    Level,
    Queue,
    Table,
    bin_at,
    count_pieces,
    enqueue,
    entry_of_piece,
    has_categories,
    row_of,
    split_of,
    weight_of,
)
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    atomic_add,
    ballot,
    count_bits,
    float_of_bits,
    kernel,
    register_array,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import (
    CHUNK_ROWS,
    ROWS_PER_LANE,
    append_rows,
    grid_index,
    grid_size,
    lane_index,
    warp_count,
    warp_index,
    warp_prefix,
)
from gpuensemble.backends.protocol.forest import RowStatistics
from gpuensemble.backends.rules import thresholds
from gpuensemble.backends.rules.sampling import child_key
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF, goes_left, is_in_bitset

INFINITY_BITS = 0x7FF << 52
NAN_BITS = 0x7FF8 << 48


class Test(NamedTuple):
    feature: int
    low: int
    high: int
    node: int
    is_by_set: int


def write_leaf(
    table: Table, node: int, tree: int, key: int, begin: int, n_rows: int, weight: int
) -> None:
    table.tree[node] = tree
    table.key[node] = key
    table.begin[node] = begin
    table.n_rows[node] = n_rows
    table.weight[node] = weight
    table.feature[node] = LEAF
    table.threshold[node] = 0.0
    table.missing_left[node] = False
    table.left[node] = 0
    table.gain[node] = 0.0
    table.constant[node] = float_of_bits(NAN_BITS)


@kernel(threads=256)
def write_roots(table: Table, keys: Pointer, n_trees: int, n_rows: int, n_slots: int) -> None:
    """The slots after the roots become leaves without rows, which all kernels pass over."""
    for slot in range(grid_index(), n_slots, grid_size()):
        tree = min(slot, n_trees - 1)
        write_leaf(table, slot, tree, keys[tree], tree * n_rows, 0, 0)


@kernel(threads=128, registers=168)
def fill_roots(
    table: Table, rows: RowStatistics, counts: Pointer, items: Pointer, n_trees: int, n_rows: int
) -> None:
    """A warp per chunk of a tree's rows adds the drawn ones to its root."""
    own_items = register_array(np.int64, ROWS_PER_LANE)
    n_chunks = (n_rows + CHUNK_ROWS - 1) // CHUNK_ROWS
    for chunk in range(warp_index(), n_trees * n_chunks, warp_count()):
        tree = chunk // n_chunks
        first = (chunk - tree * n_chunks) * CHUNK_ROWS + lane_index()
        drawn = 0
        weight = 0
        for k in unrolled(ROWS_PER_LANE):
            row = min(first + k * WARP, n_rows - 1)
            count = counts[tree * n_rows + row] * (first + k * WARP < n_rows)
            own_items[k] = (count << HALF_BITS) + row
            drawn |= (count != 0) << k
            weight += weight_of(rows, own_items[k])
        append_rows(own_items, drawn, items + tree * n_rows, table.n_rows + tree, 1)
        weight = warp_prefix(weight).total
        if lane_index() == 0:
            atomic_add(table.weight, tree, weight)


@kernel(threads=256)
def queue_nodes(
    level: Level, large: LargeNodes, huge: Queue, huge_rows: int, piece_rows: int
) -> None:
    for node in range(level.first + grid_index(), level.stop, grid_size()):
        n_rows = level.table.n_rows[node]
        if n_rows > SMALL_ROWS:
            entry = enqueue(large.queue, node, n_rows, CHUNK_ROWS)
            # The children start empty at either end of the parent's items, and grow inward.
            large.cursors[2 * entry] = level.table.begin[node]
            large.cursors[2 * entry + 1] = level.table.begin[node] + n_rows
            large.pool_entries[entry] = NOT_POOLED
            if n_rows > huge_rows:
                large.pool_entries[entry] = enqueue(huge, node, n_rows, piece_rows)


def place_threshold(batch: Batch, table: Table, node: int, split: Pointer) -> None:
    split[state.HIGH] = NO_CODE
    table.threshold[node] = float_of_bits(INFINITY_BITS)
    if split[state.LAST] == NO_CODE:
        return
    columns = batch.columns
    feature = table.feature[node]
    at = columns.start[feature]
    gap = Gap(split[state.FIRST], split[state.LAST])
    is_exact = columns.exact_thresholds != 0
    if batch.is_random == 0:
        split[state.HIGH] = gap.first
        table.threshold[node] = thresholds.threshold_between(
            columns.below, columns.above, columns.edges, at, gap.first, gap.last, is_exact
        )
        return
    share = thresholds.random_share(table.key[node], split[state.POSITION])
    cut = cut_gap(columns, feature, gap, share)
    split[state.HIGH] = cut.high
    table.threshold[node] = thresholds.threshold_after(
        columns.below, columns.above, columns.edges, at, cut.high, cut.point, is_exact
    )


def finish_set(batch: Batch, level: Level, node: int) -> None:
    """Turn a node's set into the bins that go left, or clear it if a numeric column won."""
    table = level.table
    is_by_set = has_categories(batch.columns, table.feature[node])
    if is_by_set:
        table.threshold[node] = 0.0
    for place in range(node * BITSET_WORDS, (node + 1) * BITSET_WORDS):
        word = ~level.sets[place] if table.missing_left[node] else level.sets[place]
        level.sets[place] = word if is_by_set else 0


@kernel(threads=256)
def write_children(batch: Batch, level: Level, splits_through: Pointer) -> None:
    """`splits_through` counts the frontier's splits up to and including each node's."""
    table = level.table
    for node in range(level.first + grid_index(), level.stop, grid_size()):
        if table.feature[node] == LEAF:
            continue
        split = split_of(level, node)
        place_threshold(batch, table, node, split)
        left_rows = split[state.LEFT_ROWS]
        left_weight = split[state.LEFT_WEIGHT]
        right_rows = table.n_rows[node] - left_rows
        right_weight = table.weight[node] - left_weight
        weight = Part(left_weight, table.weight[node])
        has_missing = split[state.HAS_MISSING] != 0
        table.missing_left[node] = missing_go_left(has_missing, split[state.LOW], weight)
        if level.sets is not None:
            finish_set(batch, level, node)
        left = level.stop + 2 * (splits_through[node - level.first] - 1)
        table.left[node] = left
        tree = table.tree[node]
        key = table.key[node]
        begin = table.begin[node]
        write_leaf(table, left, tree, child_key(key, 0), begin, left_rows, left_weight)
        begin += left_rows
        write_leaf(table, left + 1, tree, child_key(key, 1), begin, right_rows, right_weight)


def node_test(columns: Columns, level: Level, node: int) -> Test:
    """A leaf sends all its items left. They are then in both buffers, and never move again."""
    feature = level.table.feature[node]
    if feature == LEAF:
        return Test(0, 0, NO_CODE, node, 0)
    split = split_of(level, node)
    return Test(
        feature,
        split[state.LOW],
        split[state.HIGH],
        node,
        1 if has_categories(columns, feature) else 0,
    )


def passes(columns: Columns, level: Level, test: Test, item: int) -> bool:
    code = bin_at(columns, row_of(item), test.feature)
    if level.sets is None:
        return goes_left(code, test.low, test.high)
    if test.is_by_set != 0:
        return is_in_bitset(level.sets[test.node * BITSET_WORDS + (code >> 6)], code)
    return goes_left(code, test.low, test.high)


@kernel(threads=256)
def move_small(columns: Columns, level: Level, moved: Pointer) -> None:
    for node in range(level.first + warp_index(), level.stop, warp_count()):
        n_rows = level.table.n_rows[node]
        if n_rows == 0 or n_rows > SMALL_ROWS:
            continue
        begin = level.table.begin[node]
        lane = lane_index()
        item = level.items[begin + min(lane, n_rows - 1)]
        is_left = passes(columns, level, node_test(columns, level, node), item)
        left_before = count_bits(ballot(is_left) & ((1 << lane) - 1))
        if lane < n_rows:
            moved[begin + (left_before if is_left else n_rows - 1 - (lane - left_before))] = item


@kernel(threads=128, registers=168)
def move_large(columns: Columns, level: Level, large: LargeNodes, moved: Pointer) -> None:
    """A warp per chunk of items."""
    own_items = register_array(np.int64, ROWS_PER_LANE)
    queue = large.queue
    for chunk in range(warp_index(), count_pieces(queue), warp_count()):
        entry = entry_of_piece(queue, chunk)
        node = queue.nodes[entry]
        test = node_test(columns, level, node)
        items = level.items + level.table.begin[node]
        last = level.table.n_rows[node] - 1
        first = (chunk - queue.first_piece[entry]) * CHUNK_ROWS + lane_index()
        present = 0
        going_left = 0
        for k in unrolled(ROWS_PER_LANE):
            own_items[k] = items[min(first + k * WARP, last)]
            present |= (first + k * WARP <= last) << k
            going_left |= passes(columns, level, test, own_items[k]) << k
        append_rows(own_items, present & going_left, moved, large.cursors + 2 * entry, 1)
        append_rows(own_items, present & ~going_left, moved, large.cursors + 2 * entry + 1, -1)
