"""Moving the rows of dense data down a tree: to the children of a level, or to their leaves."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.columns import RowRange
from gpuensemble.backends.cpu.boosting.state import (
    BYTE_LANES,
    MIN_CHUNK_ROWS,
    PREFETCH_ROWS,
    SCRATCH_ROWS,
    DenseTree,
    GrowingTree,
)
from gpuensemble.backends.cpu.predict import binned
from gpuensemble.backends.cpu.runtime.intrinsics import (
    SHUFFLE_BYTES,
    add_to_field,
    count_bits,
    get,
    load,
    look_up,
    on_stack,
    prefetch,
    put,
    splat,
)
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.rules.ops import maximum, minimum, where
from gpuensemble.backends.rules.record import BITSET, BY_BITSET, Node
from gpuensemble.backends.rules.splits import LEAF, N_BINS, is_in_bitset

# Only AVX-512 can move chosen lanes to the front of a vector, but all can shuffle bytes. So rows
# move in fours. For each choice among four, a table has the shuffle that puts the chosen first, and
# then the others in reverse.
SHUFFLED_ROWS = SHUFFLE_BYTES // 4
_LANES = np.arange(SHUFFLE_BYTES) // 4
_CHOSEN = np.arange(1 << SHUFFLED_ROWS)[:, None] >> _LANES & 1
CHOSEN_FIRST = np.argsort(np.where(_CHOSEN, -SHUFFLED_ROWS, -_LANES), stable=True).astype(np.uint8)
ALL_BINS = np.arange(N_BINS, dtype=np.uint8)
# Below this depth, the rows of a node lie too far apart for the processor to foresee. A row takes
# under a nanosecond, so its bin is prefetched many rows ahead.
NEAR_DEPTH = 4
BINS_AHEAD = 256
# Few, since a node of several chunks costs a copy.
TASKS_PER_THREAD = 3
NODES_PER_TASK = 32
NODE_WORDS = Node.dtype.itemsize // 8


def chunk_rows(tree: GrowingTree, node: int) -> int:
    """How many of a node's rows one task partitions."""
    size = tree.places[node].end - tree.places[node].begin
    most = maximum(tree.places[0].end // (tree.n_threads * TASKS_PER_THREAD), MIN_CHUNK_ROWS)
    is_whole = tree.n_threads == 1 or size <= most
    return maximum(size, 1) if is_whole else minimum(most, SCRATCH_ROWS)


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
            by_column[node.feature + 1] += -((place.begin - place.end) // chunk_rows(tree, parent))
    for column in range(1, len(by_column)):
        by_column[column] += by_column[column - 1]
    for parent in range(state.first_parent, state.first):
        column, end = tree.nodes[parent].feature, tree.places[parent].end
        if column != LEAF:
            step = chunk_rows(tree, parent)
            for begin in range(tree.places[parent].begin, end, step):
                chunk = dense.chunks[by_column[column]]
                chunk.node, chunk.begin = parent, begin
                chunk.end = minimum(begin + step, end)
                by_column[column] += 1
    return by_column[-1]


def partition_rows(dense: DenseTree, node: Node, rows: np.ndarray, out: np.ndarray) -> int:
    """Fill `out` from the front with the rows that go left, and return their number.

    The others fill it from the back. So rows that are sorted, up or down, stay so in both children,
    and the processor can foresee what is read next.
    """
    column, is_left = dense.columns[node.feature], on_stack(np.uint8, N_BINS)
    if node.high == BY_BITSET:
        for bin_ in range(N_BINS):
            put(is_left, bin_, is_in_bitset(get(node.bitset, bin_ >> 6), bin_))
    else:
        low, span = np.uint8(node.low), np.uint8(node.high - node.low)
        for first in range(0, N_BINS, BYTE_LANES):
            # Bytes wrap around, so one comparison tests both ends of the range.
            goes = load(ALL_BINS, first, BYTE_LANES) - low <= span
            put(is_left, first, where(goes, splat(np.uint8(1), BYTE_LANES), 0))
    # Each row is written at both ends of the gap, which then closes over the wrong one.
    n_left, n_single = 0, len(rows) % SHUFFLED_ROWS
    for i in range(n_single):
        put(out, n_left, get(rows, i))
        put(out, n_left + len(rows) - i - 1, get(rows, i))
        n_left += get(is_left, get(column, get(rows, i)))
    row_bytes, out_bytes = rows.view(np.uint8), out.view(np.uint8)
    last, is_far = len(rows) - SHUFFLED_ROWS, dense.tree.state.depth > NEAR_DEPTH
    for first in range(n_single, len(rows), SHUFFLED_ROWS):
        if is_far:
            for i in range(SHUFFLED_ROWS):
                prefetch(column, get(rows, minimum(first + BINS_AHEAD, last) + i))
        chosen = 0
        for i in range(SHUFFLED_ROWS):
            chosen += get(is_left, get(column, get(rows, first + i))) << i
        shuffle = load(CHOSEN_FIRST, chosen * SHUFFLE_BYTES, SHUFFLE_BYTES)
        four = look_up(load(row_bytes, 4 * first, SHUFFLE_BYTES), shuffle)
        put(out_bytes, 4 * n_left, four)
        put(out_bytes, 4 * (n_left + last - first), four)
        n_left += count_bits(chosen)
    return n_left


@Kernel
def partition_chunk(dense: DenseTree, task: int, thread: int) -> int:
    """Chunks land in whatever order they finish: exact sums make the order of rows irrelevant."""
    tree, chunk = dense.tree, dense.chunks[dense.first_chunk[0] + task]
    node, place, side = tree.nodes[chunk.node], tree.places[chunk.node], tree.state.depth % 2
    rows, out = tree.rows[1 - side][chunk.begin : chunk.end], tree.rows[side]
    is_whole = len(rows) == place.end - place.begin
    own = out[chunk.begin :] if is_whole else tree.row_scratch[thread]
    n_left = partition_rows(dense, node, rows, own)
    left_at = add_to_field(tree.places[node.left], "end", n_left)
    right_at = add_to_field(tree.places[node.left + 1], "begin", n_left - len(rows)) - len(rows)
    if not is_whole:
        for i in range(n_left):
            put(out, left_at + i, get(own, i))
        for i in range(n_left, len(rows)):
            put(out, right_at + i, get(own, i))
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
