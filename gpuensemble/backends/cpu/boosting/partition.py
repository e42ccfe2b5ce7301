"""Moving the rows of dense data down a tree: to the children of a level, or to their leaves."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Int
from gpuensemble.backends.cpu.binning.columns import RowRange
from gpuensemble.backends.cpu.boosting.state import (
    PARTITION_ROWS,
    PREFETCH_ROWS,
    ROW_LANES,
    DenseTree,
    GrowingTree,
)
from gpuensemble.backends.cpu.predict import binned
from gpuensemble.backends.cpu.runtime.intrinsics import (
    SHUFFLE_BYTES,
    add_to_field,
    as_bits,
    count_bits,
    get,
    load,
    look_up,
    prefetch,
    put,
)
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.rules.ops import maximum, minimum
from gpuensemble.backends.rules.record import BITSET, BY_BITSET, Node
from gpuensemble.backends.rules.splits import LEAF, goes_left, is_in_bitset

# Below this depth, the rows of a node lie too far apart for the processor to foresee.
NEAR_DEPTH = 3
# Only AVX-512 can move chosen lanes to the front of a vector, but all can shuffle bytes. So rows
# move in fours, and a table has the shuffle for each choice among four.
SHUFFLED_ROWS = SHUFFLE_BYTES // 4
ALL_ROWS = (1 << SHUFFLED_ROWS) - 1
_CHOSEN = np.arange(ALL_ROWS + 1)[:, None] >> np.arange(SHUFFLE_BYTES) // 4 & 1
CHOSEN_FIRST = np.argsort(1 - _CHOSEN, stable=True).astype(np.uint8)
NODES_PER_TASK = 32
NODE_WORDS = Node.dtype.itemsize // 8


def append_chosen(out: np.ndarray, n_out: int, rows: Int, chosen: int) -> None:
    """Write those of four rows whose bits are set to out[n_out:], and the others after them."""
    shuffle = load(CHOSEN_FIRST, chosen * SHUFFLE_BYTES, SHUFFLE_BYTES)
    put(out, 4 * n_out, look_up(rows, shuffle))


@Kernel
def plan_partition(dense: DenseTree, task: int, thread: int) -> int:
    """Return the number of chunks. Those that test one column come together, so it is read once.

    `by_column` is left with the end of each column's chunks.
    """
    tree, state, by_column = dense.tree, dense.tree.state, dense.by_column
    for column in range(len(by_column)):
        by_column[column] = 0
    for parent in range(state.first_parent, state.first):
        node, place = tree.nodes[parent], tree.places[parent]
        if node.feature != LEAF:
            # The children start empty at the two ends of their parent's rows, and grow inwards.
            left, right = tree.places[node.left], tree.places[node.left + 1]
            left.begin = left.end = place.begin
            right.begin = right.end = place.end
            left.side = right.side = state.depth % 2
            by_column[node.feature + 1] += -((place.begin - place.end) // PARTITION_ROWS)
    for column in range(1, len(by_column)):
        by_column[column] += by_column[column - 1]
    for parent in range(state.first_parent, state.first):
        column, end = tree.nodes[parent].feature, tree.places[parent].end
        if column != LEAF:
            for begin in range(tree.places[parent].begin, end, PARTITION_ROWS):
                chunk = dense.chunks[by_column[column]]
                chunk.node, chunk.begin = parent, begin
                chunk.end = minimum(begin + PARTITION_ROWS, end)
                by_column[column] += 1
    return by_column[-1]


@Kernel
def partition_chunk(dense: DenseTree, task: int, thread: int) -> int:
    """Chunks land in whatever order they finish: exact sums make the order of rows irrelevant."""
    tree, chunk = dense.tree, dense.chunks[dense.first_chunk[0] + task]
    node, depth = tree.nodes[chunk.node], tree.state.depth
    column, low, span = dense.columns[node.feature], node.low, node.high - node.low
    rows = tree.rows[1 - depth % 2][chunk.begin : chunk.end]
    lefts, rights = tree.row_scratch[thread, 0], tree.row_scratch[thread, 1]
    bins = tree.row_scratch[thread, 2].view(np.uint8)
    n_prefetched = maximum(len(rows) - PREFETCH_ROWS, 0) if depth > NEAR_DEPTH else 0
    for i in range(n_prefetched):
        prefetch(column, get(rows, i + PREFETCH_ROWS))
        put(bins, i, get(column, get(rows, i)))
    for i in range(n_prefetched, len(rows)):
        put(bins, i, get(column, get(rows, i)))
    if node.high == BY_BITSET:
        low, span = 1, 0
        for i in range(len(rows)):
            put(bins, i, is_in_bitset(get(node.bitset, get(bins, i) >> 6), get(bins, i)))
    n_left, n_whole = 0, len(rows) - len(rows) % ROW_LANES
    row_bytes = rows.view(np.uint8)
    left_bytes, right_bytes = lefts.view(np.uint8), rights.view(np.uint8)
    for first in range(0, n_whole, ROW_LANES):
        # Bytes wrap around, so one comparison tests both ends of the range.
        go_left = as_bits(load(bins, first, ROW_LANES) - low <= span)
        for i in range(0, ROW_LANES, SHUFFLED_ROWS):
            four, chosen = load(row_bytes, 4 * (first + i), SHUFFLE_BYTES), go_left >> i & ALL_ROWS
            append_chosen(left_bytes, n_left, four, chosen)
            append_chosen(right_bytes, first + i - n_left, four, chosen ^ ALL_ROWS)
            n_left += count_bits(chosen)
    for i in range(n_whole, len(rows)):
        put(lefts, n_left, get(rows, i))
        put(rights, i - n_left, get(rows, i))
        n_left += goes_left(get(bins, i), low, low + span)
    n_right, out = len(rows) - n_left, tree.rows[depth % 2]
    left_at = add_to_field(tree.places[node.left], "end", n_left)
    right_at = add_to_field(tree.places[node.left + 1], "begin", -n_right) - n_right
    for i in range(n_left):
        put(out, left_at + i, get(lefts, i))
    for i in range(n_right):
        put(out, right_at + i, get(rights, i))
    return 0


class LeafJob(NamedTuple):
    """Some rows on their way through the finished tree, by the kernels that predict."""

    tree: GrowingTree
    layout: binned.BinnedTrees
    source: RowRange
    raw: np.ndarray
    leaves: np.ndarray
    scratch: binned.Scratch


@Kernel
def lay_out_tree(job: LeafJob, task: int, thread: int) -> int:
    tree, layout = job.tree, job.layout
    layout.start[1] = tree.state.stop
    for i in range(tree.state.stop):
        node = tree.nodes[i]
        low, high = node.low, node.high
        if high == BY_BITSET:
            low, high = binned.BITSET_LOW, binned.BITSET_HIGH
        if node.feature == LEAF:
            layout.splits[i] = binned.pack_leaf(i)
        else:
            layout.splits[i] = binned.pack_split(
                job.source.places[node.feature], low, high, node.left
            )
        if len(layout.bitset_at) > 0:
            layout.bitset_at[i] = i * NODE_WORDS + BITSET
    binned.plan_top(layout, 0)
    return 0


def swept_rows(job: LeafJob, task: int, thread: int) -> tuple[binned.BinnedRows, int]:
    """A task's rows, with their leaves in the top of the tree found, and the first of them."""
    source, skipped = job.source, task * job.tree.rows_per_task
    n_rows = minimum(job.tree.rows_per_task, source.end - source.begin - skipped)
    rows = binned.BinnedRows(source.columns, source.offset + skipped, n_rows, job.scratch, thread)
    binned.find_top_leaves(job.layout, 0, 1, rows)
    return rows, source.begin + skipped


@Kernel
def add_to_scores(job: LeafJob, task: int, thread: int) -> int:
    rows, begin = swept_rows(job, task, thread)
    binned.add_tree(job.layout, 0, 0, rows, job.raw[job.tree.state.output :], begin)
    return 0


@Kernel
def add_by_lists(job: LeafJob, task: int, thread: int) -> int:
    """Add some leaves' values to the scores of the rows that are listed for them."""
    tree, raw, first = job.tree, job.raw[job.tree.state.output], task * NODES_PER_TASK
    for node in range(first, minimum(first + NODES_PER_TASK, tree.state.stop)):
        if tree.nodes[node].feature == LEAF:
            place = tree.places[node]
            rows, value = tree.rows[place.side], tree.values[node, 0]
            for i in range(place.begin, place.end):
                prefetch(raw, get(rows, i + PREFETCH_ROWS))
                put(raw, get(rows, i), get(raw, get(rows, i)) + value)
    return 0


@Kernel
def write_leaves(job: LeafJob, task: int, thread: int) -> int:
    rows, begin = swept_rows(job, task, thread)
    binned.find_leaves(job.layout, 0, 0, rows)
    for i in range(rows.n_rows):
        put(job.leaves, begin + i, get(job.scratch.paths[thread], i))
    return 0
