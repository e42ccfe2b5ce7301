"""Searching and splitting a node of a sparse matrix, by the entries that it has in a column.

Its other rows all lie in the bin of zero, whose sums are what the entries leave of the node's. Most
columns have no entry in a node, and take no lane.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpuensemble.backends.cpu.forest import histogram, partition, split
from gpuensemble.backends.cpu.forest.state import ABOVE_ALL, LANES, ForestState, OpenNode, Splitter
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, lane, load, prefetch, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.forest import Bins, ForestPlan
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, where
from gpuensemble.backends.rules.sampling import column_at
from gpuensemble.backends.rules.splits import MISSING_BIN, goes_left
from gpuensemble.backends.rules.thresholds import bin_of, count_below

# Positions whose columns are drawn at once.
DRAWN = 32
# Looking a row up in a column takes as long as passing over this many entries.
LOOKUP_COST = 12
# Marking a node's columns pays while it has fewer entries than this for each feature.
MARKS_PER_FEATURE = 4
COLUMNS_PER_TASK = 64


class SparseMatrix(NamedTuple):
    column_start: np.ndarray  # int64: where each feature's entries begin in the next two
    rows: np.ndarray  # int32, ascending within a feature
    bins: np.ndarray  # uint16
    zero_bins: np.ndarray
    row_start: np.ndarray  # int64: where each row's entries begin in the next
    features: np.ndarray  # int32
    item_of_row: np.ndarray  # int32 (n_trees, n_rows), or -1
    most_marked: int  # a node of more rows marks no columns
    # The rest have a row for each thread.
    entries: np.ndarray  # int64: those of one node and column
    lengths: np.ndarray  # int64 by lane: how many bin indices it has
    drawn: np.ndarray  # int64: DRAWN features, and then their positions
    # uint8 by feature: a byte of the key of the last node that had entries there. A stale mark
    # that happens to match only costs a look at the column, so none is ever cleared.
    marks: np.ndarray


class EncodeJob(NamedTuple):
    values: np.ndarray
    column_start: np.ndarray
    edges: np.ndarray
    start: np.ndarray
    bins: np.ndarray


def encode(
    thread_pool: ThreadPool, X: Sparse, bins: Bins, plan: ForestPlan, n_trees: int, n_threads: int
) -> SparseMatrix:
    n_rows, n_features = X.shape
    by_column = csr_array((X.data, X.indices, X.indptr), shape=X.shape).tocsc()
    column_start = by_column.indptr.astype(np.int64, copy=False)
    binned = np.empty(by_column.nnz, dtype=np.uint16)
    job = EncodeJob(by_column.data, column_start, bins.edges, bins.start, binned)
    thread_pool.run(encode_columns(job), -(-n_features // COLUMNS_PER_TASK), n_threads)
    most_marked = min(
        plan.n_node_columns * n_rows // n_features,
        MARKS_PER_FEATURE * n_features * n_rows // max(len(binned), 1),
    )
    return SparseMatrix(
        column_start=column_start,
        rows=by_column.indices.astype(np.int32, copy=False),
        bins=binned,
        zero_bins=bins.zero_bins(),
        row_start=np.ascontiguousarray(X.indptr),
        features=np.ascontiguousarray(X.indices),
        item_of_row=np.empty((n_trees, n_rows), dtype=np.int32),
        most_marked=max(most_marked, 2),
        entries=np.empty((n_threads, n_rows + buffers.CACHE_LINE), dtype=np.int64),
        lengths=buffers.empty((n_threads, LANES), np.int64),
        drawn=buffers.empty((n_threads, 2 * DRAWN), np.int64),
        marks=buffers.zeros((n_threads, n_features + buffers.CACHE_LINE), np.uint8),
    )


@Kernel
def encode_columns(job: EncodeJob, task: int, thread: int) -> int:
    first = task * COLUMNS_PER_TASK
    for feature in range(first, minimum(first + COLUMNS_PER_TASK, len(job.start) - 1)):
        at, n_edges = job.start[feature], job.start[feature + 1] - job.start[feature]
        for entry in range(job.column_start[feature], job.column_start[feature + 1]):
            put(job.bins, entry, bin_of(job.edges, at, n_edges, to_float(get(job.values, entry))))
    return 0


@Kernel
def index_rows(splitter: Splitter, tree: int, thread: int) -> int:
    forest, item_of_row = splitter.forest, splitter.matrix.item_of_row[tree]
    for row in range(len(item_of_row)):
        item_of_row[row] = -1
    for i in range(forest.nodes.n_rows[tree * forest.max_nodes]):
        put(item_of_row, forest.items[tree][i].row, i)
    return 0


def prefetch_row(matrix: SparseMatrix, row: int) -> None:
    prefetch(matrix.row_start, row)


def find_entries(forest: ForestState, matrix: SparseMatrix, node: OpenNode, feature: int) -> int:
    """List the node's entries in a column, and return their number."""
    found, n_found, n = matrix.entries[node.thread], 0, node.n_rows
    begin, end = get(matrix.column_start, feature), get(matrix.column_start, feature + 1)
    if end - begin > LOOKUP_COST * n:
        for i in range(n):
            entry = begin + count_below(matrix.rows, begin, end - begin - 1, node.items[i].row)
            put(found, n_found, entry)
            n_found += get(matrix.rows, entry) == node.items[i].row
    else:
        # Other threads move the rows of other nodes, but never among this one's items.
        item_of_row = matrix.item_of_row[node.tree]
        for entry in range(begin, end):
            put(found, n_found, entry)
            i = get(item_of_row, get(matrix.rows, entry)) - node.begin
            n_found += (i >= 0) & (i < n)
    work = 1 + minimum(end - begin, LOOKUP_COST * n) // LANES + n_found // 2
    split.spend(forest, node.thread, work)
    return n_found


@routine
def cut_at_random(forest: ForestState, node: OpenNode, j: int, length: int) -> None:
    """Draw lane j's cut, and give its bin indices the slots of their sides."""
    scratch, thread = forest.scratch, node.thread
    bins, first, last = scratch.bins[thread], ABOVE_ALL, MISSING_BIN
    # The last index is the bin of zero, which is empty if every row has an entry.
    for i in range(j, minimum(length, node.n_rows) * LANES, LANES):
        first = minimum(first, where(get(bins, i) == MISSING_BIN, ABOVE_ALL, get(bins, i)))
        last = maximum(last, get(bins, i))
    at = get(forest.bins.start, scratch.features[thread, j])
    low, high = split.draw_cuts(forest, node, j, scratch.positions[thread, j], at, first, last)
    for i in range(j, length * LANES, LANES):
        is_left = goes_left(get(bins, i), low, high)
        put(scratch.slots[thread], i, where(is_left, split.LEFT_SLOT, split.RIGHT_SLOT))


def fill_lane(forest: ForestState, matrix: SparseMatrix, node: OpenNode, j: int, n: int) -> int:
    """Sum the n entries just found, and count the slots. The lane has their bins, then zero's."""
    scratch, thread = forest.scratch, node.thread
    found, bins, feature = matrix.entries[thread], scratch.bins[thread], scratch.features[thread, j]
    for k in range(n):
        put(bins, k * LANES + j, get(matrix.bins, get(found, k)))
    put(bins, n * LANES + j, get(matrix.zero_bins, feature))
    matrix.lengths[thread, j], n_slots = n + 1, split.RIGHT_SLOT + 1
    if forest.plan.is_random:
        cut_at_random(forest, node, j, n + 1)
    else:
        n_bins = split.count_bins(forest, feature)
        n_slots = histogram.rank_by_marking(forest, bins, j, n + 1, n_bins, thread)
    for k in range(n):
        i = np.uint64(get(matrix.item_of_row[node.tree], get(matrix.rows, get(found, k))))
        cell = get(scratch.slots[thread], k * LANES + j) * node.n_planes * LANES + j
        histogram.add_item(forest, node, cell, forest.items[node.tree][i])
    return n_slots


@routine
def search_group(splitter: Splitter, node: OpenNode, n_lanes: int, n_slots: int) -> None:
    """Add the rows that have no entries to the histogram, and scan it."""
    forest, scratch, thread = splitter.forest, splitter.forest.scratch, node.thread
    cells, lengths = scratch.histogram[thread], splitter.matrix.lengths[thread]
    for plane in range(node.n_planes):
        rest = splat(scratch.plane_totals[thread, plane], LANES)
        for slot in range(n_slots):
            rest = rest - load(cells, (slot * node.n_planes + plane) * LANES, LANES)
        for j in range(n_lanes):
            slot = get(scratch.slots[thread], (lengths[j] - 1) * LANES + j)
            histogram.add(cells, (slot * node.n_planes + plane) * LANES + j, lane(rest, j))
    gains, choices = split.scan(splitter, node, load(scratch.features[thread], 0, LANES), n_slots)
    winner = split.take_best(forest, node, n_lanes, gains, choices)
    if winner >= 0 and not forest.plan.is_random:
        split.restore_high(forest, node, winner, lengths[winner])


def draw_columns(forest: ForestState, matrix: SparseMatrix, node: OpenNode) -> int:
    """Go on by some positions, list those where the node may have entries, and count them."""
    plan, drawn, marks = forest.plan, matrix.drawn[node.thread], matrix.marks[node.thread]
    position, n_listed = node.progress.position, 0
    n_positions = minimum(DRAWN, split.positions_left(forest, node.n_rows, node.progress))
    node.progress.position += n_positions
    for k in range(DRAWN):
        put(drawn, k, position + minimum(k, n_positions - 1))
    positions = load(drawn, 0, DRAWN)
    put(drawn, 0, column_at(node.key, positions, plan.n_tree_columns, plan.n_node_columns))
    for k in range(n_positions):
        feature = get(forest.trees.columns[node.tree], get(drawn, k))
        put(drawn, n_listed, feature)
        put(drawn, DRAWN + n_listed, position + k)
        n_listed += (get(marks, feature) == node.key & 0xFF) | (node.n_rows > matrix.most_marked)
    for k in range(n_listed):
        entry = get(matrix.column_start, get(drawn, k))
        prefetch(matrix.rows, entry)
        prefetch(matrix.bins, entry)
    split.spend(forest, node.thread, DRAWN // LANES)
    return n_listed


def try_columns(splitter: Splitter, node: OpenNode) -> None:
    forest, scratch, matrix = splitter.forest, splitter.forest.scratch, splitter.matrix
    drawn, marks = matrix.drawn[node.thread], matrix.marks[node.thread]
    for i in range(node.n_rows if node.n_rows <= matrix.most_marked else 0):
        row = node.items[i].row
        for entry in range(get(matrix.row_start, row), get(matrix.row_start, row + 1)):
            put(marks, get(matrix.features, entry), node.key)
    n_lanes = n_slots = 0
    while split.goes_on(forest, node):
        for k in range(draw_columns(forest, matrix, node)):
            n_found = find_entries(forest, matrix, node, get(drawn, k))
            if n_found == 0:
                continue
            put(scratch.features[node.thread], n_lanes, get(drawn, k))
            put(scratch.positions[node.thread], n_lanes, get(drawn, DRAWN + k))
            n_slots = maximum(n_slots, fill_lane(forest, matrix, node, n_lanes, n_found))
            n_lanes += 1
            if n_lanes == LANES:
                search_group(splitter, node, n_lanes, n_slots)
                n_lanes = n_slots = 0
        has_tried_all = node.progress.position >= split.count_tried(forest, node.n_rows)
        if n_lanes > 0 and (has_tried_all or scratch.threads[node.thread].budget <= 0):
            search_group(splitter, node, n_lanes, n_slots)
            n_lanes = n_slots = 0


def apply_split(forest: ForestState, matrix: SparseMatrix, node: OpenNode) -> None:
    """Move the items that do not go where zero does to their end, and record the split."""
    best, items, n = node.progress.best, forest.items[node.tree], node.n_rows
    low, high, item_of_row = best.low, best.high, matrix.item_of_row[node.tree]
    n_found, zero = find_entries(forest, matrix, node, best.feature), matrix.zero_bins[best.feature]
    zero_is_left = goes_left(zero, low, high)
    least = where(n_found < n, zero, ABOVE_ALL)
    following = where(least > high, least, ABOVE_ALL)
    n_moved = moved_weight = 0
    for k in range(n_found):
        entry = get(matrix.entries[node.thread], k)
        index, row = get(matrix.bins, entry), get(matrix.rows, entry)
        least = minimum(least, index)
        following = minimum(following, where(index > high, index, ABOVE_ALL))
        if goes_left(index, low, high) != zero_is_left:
            source = get(item_of_row, row)
            target = node.begin + where(zero_is_left, n - 1 - n_moved, n_moved)
            moved_weight += items[source].weight
            partition.swap_items(forest.item_words[node.tree], source, target)
            put(item_of_row, items[source].row, source)
            put(item_of_row, row, target)
            n_moved += 1
    n_left = where(zero_is_left, n - n_moved, n_moved)
    left_weight = where(zero_is_left, forest.nodes.weight[node.number] - moved_weight, moved_weight)
    partition.record_split(forest, node, n_left, left_weight, least, following)
