"""Searching and splitting a node of a sparse matrix, by the entries that it has in a column.

Its other rows all lie in the bin of zero, whose sums are what the entries leave of the node's. Most
columns have no entry in a node, and take no lane.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpuensemble.backends.cpu.forest.feature_groups import (
    ABOVE_ALL,
    LEFT_SLOT,
    RIGHT_SLOT,
    budget_left,
    count_bins,
    count_wanted,
    draw_cuts,
    positions_left,
    rank_by_marking,
    record_split,
    restore_high,
    scan,
    spend,
    swap_items,
    take_best,
)
from gpuensemble.backends.cpu.forest.histogram import add, add_item
from gpuensemble.backends.cpu.forest.state import (
    FEATURE,
    HIGH,
    ITEM_WORDS,
    LANES,
    LOW,
    POSITION,
    ROW,
    WEIGHT,
    Search,
    Visit,
)
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, lane, load, prefetch, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined, routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.forest import Bins, ForestPlan
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, to_int, where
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
    codes: np.ndarray  # uint16
    zero_codes: np.ndarray
    row_start: np.ndarray  # int64: where each row's entries begin in the next
    features: np.ndarray  # int32
    places: np.ndarray  # int32 (n_trees, n_rows): each row's among its tree's items, or -1
    most_marked: int  # a node of more rows marks no columns
    # A line for each thread:
    entries: np.ndarray  # int64: those of one node and column
    lengths: np.ndarray  # int64 by lane: how many codes it has
    drawn: np.ndarray  # int64: DRAWN features, and then their positions
    # uint8 by feature: a byte of the key of the last node that had entries there. A stale mark
    # that happens to match only costs a look at the column, so none is ever cleared.
    marks: np.ndarray


class Encoding(NamedTuple):
    values: np.ndarray
    column_start: np.ndarray
    edges: np.ndarray
    start: np.ndarray
    codes: np.ndarray


class Placing(NamedTuple):
    forest: Any
    places: np.ndarray


def encode(
    thread_pool: ThreadPool, X: Sparse, bins: Bins, plan: ForestPlan, n_trees: int, n_threads: int
) -> SparseMatrix:
    n_rows, n_features = X.shape
    by_column = csr_array((X.data, X.indices, X.indptr), shape=X.shape).tocsc()
    column_start = by_column.indptr.astype(np.int64, copy=False)
    codes = np.empty(by_column.nnz, dtype=np.uint16)
    job = Encoding(by_column.data, column_start, bins.edges, bins.start, codes)
    thread_pool.run(encode_columns(Record(job)), -(-n_features // COLUMNS_PER_TASK), n_threads)
    most_marked = min(
        plan.n_node_columns * n_rows // n_features,
        MARKS_PER_FEATURE * n_features * n_rows // max(len(codes), 1),
    )
    return SparseMatrix(
        column_start=column_start,
        rows=by_column.indices.astype(np.int32, copy=False),
        codes=codes,
        zero_codes=bins.zero_codes(),
        row_start=np.ascontiguousarray(X.indptr),
        features=np.ascontiguousarray(X.indices),
        places=np.empty((n_trees, n_rows), dtype=np.int32),
        most_marked=max(most_marked, 2),
        entries=np.empty((n_threads, n_rows + buffers.CACHE_LINE), dtype=np.int64),
        lengths=buffers.empty((n_threads, LANES), np.int64),
        drawn=buffers.empty((n_threads, 2 * DRAWN), np.int64),
        marks=buffers.zeros((n_threads, n_features + buffers.CACHE_LINE), np.uint8),
    )


@Kernel
def encode_columns(job: Encoding, task: int, thread: int) -> int:
    first = task * COLUMNS_PER_TASK
    for feature in range(first, minimum(first + COLUMNS_PER_TASK, len(job.start) - 1)):
        at, n_edges = job.start[feature], job.start[feature + 1] - job.start[feature]
        for entry in range(job.column_start[feature], job.column_start[feature + 1]):
            put(job.codes, entry, bin_of(job.edges, at, n_edges, to_float(get(job.values, entry))))
    return 0


@Kernel
def place_rows(job: Placing, tree: int, thread: int) -> int:
    places, items = job.places[tree], job.forest.items[tree]
    for row in range(len(places)):
        put(places, row, -1)
    for i in range(job.forest.nodes.n_rows[tree, 0]):
        put(places, get(items, i * ITEM_WORDS + ROW), i)
    return 0


@inlined
def fetch_row(w: Search, row: int) -> None:
    prefetch(w.matrix.row_start, row)


@inlined
def first_place(w: Search, v: Visit) -> int:
    return to_int(w.forest.nodes.begin[v.tree, v.node])


@inlined
def find_entries(w: Search, v: Visit, feature: int) -> int:
    """List the node's entries in a column, and count them."""
    matrix, found = w.matrix, w.matrix.entries[v.thread]
    begin, end = get(matrix.column_start, feature), get(matrix.column_start, feature + 1)
    n_found = 0
    if end - begin > LOOKUP_COST * v.n:
        for i in range(v.n):
            row = get(v.items, i * ITEM_WORDS + ROW)
            entry = begin + count_below(matrix.rows, begin, end - begin - 1, row)
            put(found, n_found, entry)
            n_found += get(matrix.rows, entry) == row
    else:
        # Other threads move the rows of other nodes, but never into this one's places.
        places, first = matrix.places[v.tree], first_place(w, v)
        for entry in range(begin, end):
            put(found, n_found, entry)
            i = get(places, get(matrix.rows, entry)) - first
            n_found += (i >= 0) & (i < v.n)
    spend(w, v, 1 + minimum(end - begin, LOOKUP_COST * v.n) // LANES + n_found // 2)
    return n_found


@routine
def cut_at_random(w: Search, v: Visit, j: int, n_codes: int, n_held: int) -> None:
    """Draw lane j's cut within its first `n_held` codes, and give all the slots of their sides."""
    scratch = w.forest.scratch
    codes, slots = scratch.codes[v.thread], scratch.slots[v.thread]
    first = ABOVE_ALL
    last = MISSING_BIN
    for i in range(j, n_held * LANES, LANES):
        first = minimum(first, where(get(codes, i) == MISSING_BIN, ABOVE_ALL, get(codes, i)))
        last = maximum(last, get(codes, i))
    at = get(w.start, get(scratch.features[v.thread], j))
    low, high = draw_cuts(w, v, j, get(scratch.positions[v.thread], j), at, first, last)
    for i in range(j, n_codes * LANES, LANES):
        put(slots, i, where(goes_left(get(codes, i), low, high), LEFT_SLOT, RIGHT_SLOT))


@inlined
def fill_lane(w: Search, v: Visit, j: int, n_found: int) -> int:
    """Sum the entries just found. The lane's codes are theirs, then zero's. Counts the slots."""
    matrix, scratch = w.matrix, w.forest.scratch
    found, codes = matrix.entries[v.thread], scratch.codes[v.thread]
    for k in range(n_found):
        put(codes, k * LANES + j, get(matrix.codes, get(found, k)))
    put(codes, n_found * LANES + j, get(matrix.zero_codes, get(scratch.features[v.thread], j)))
    put(matrix.lengths[v.thread], j, n_found + 1)
    n_slots = RIGHT_SLOT + 1
    if w.is_random:
        cut_at_random(w, v, j, n_found + 1, minimum(n_found + 1, v.n))
    else:
        n_bins = count_bins(w, get(scratch.features[v.thread], j))
        n_slots = rank_by_marking(w, codes, j, n_found + 1, n_bins, v.thread)
    for k in range(n_found):
        place = get(matrix.places[v.tree], get(matrix.rows, get(found, k)))
        cell = get(scratch.slots[v.thread], k * LANES + j) * v.n_planes * LANES + j
        add_item(w, v, cell, w.forest.items[v.tree], place)
    return n_slots


@routine
def finish_strip(w: Search, v: Visit, n_lanes: int, n_slots: int) -> None:
    """Add the rows that have no entries, and search."""
    scratch, lengths = w.forest.scratch, w.matrix.lengths[v.thread]
    histogram, slots = scratch.histogram[v.thread], scratch.slots[v.thread]
    for plane in range(v.n_planes):
        rest = splat(get(scratch.plane_totals[v.thread], plane), LANES)
        for slot in range(n_slots):
            rest = rest - load(histogram, (slot * v.n_planes + plane) * LANES, LANES)
        for j in range(n_lanes):
            slot = get(slots, (get(lengths, j) - 1) * LANES + j)
            add(histogram, (slot * v.n_planes + plane) * LANES + j, lane(rest, j))
    gains, places = scan(w, v, n_slots)
    winner = take_best(w, v, n_lanes, gains, places)
    if winner >= 0 and not w.is_random:
        restore_high(w, v, winner, get(lengths, winner))


@inlined
def mark_columns(w: Search, v: Visit) -> None:
    matrix, marks = w.matrix, w.matrix.marks[v.thread]
    for i in range(v.n):
        row = get(v.items, i * ITEM_WORDS + ROW)
        for entry in range(get(matrix.row_start, row), get(matrix.row_start, row + 1)):
            put(marks, get(matrix.features, entry), v.key)


@inlined
def draw_columns(w: Search, v: Visit) -> int:
    """Go on by some positions, and list those where the node may have entries. Counts them."""
    matrix, columns = w.matrix, w.forest.batch.columns[v.tree]
    drawn, marks = matrix.drawn[v.thread], matrix.marks[v.thread]
    position, n_positions = get(v.progress, POSITION), minimum(DRAWN, positions_left(w, v))
    put(v.progress, POSITION, position + n_positions)
    for k in range(DRAWN):
        put(drawn, k, position + minimum(k, n_positions - 1))
    put(drawn, 0, column_at(v.key, load(drawn, 0, DRAWN), len(columns), w.n_node_columns))
    n_listed = 0
    for k in range(n_positions):
        feature = get(columns, get(drawn, k))
        put(drawn, n_listed, feature)
        put(drawn, DRAWN + n_listed, position + k)
        n_listed += (get(marks, feature) == v.key & 0xFF) | (v.n > matrix.most_marked)
    for k in range(n_listed):
        entry = get(matrix.column_start, get(drawn, k))
        prefetch(matrix.rows, entry)
        prefetch(matrix.codes, entry)
    spend(w, v, DRAWN // LANES)
    return n_listed


@inlined
def try_columns(w: Search, v: Visit) -> None:
    scratch, drawn = w.forest.scratch, w.matrix.drawn[v.thread]
    if v.n <= w.matrix.most_marked:
        mark_columns(w, v)
    n_lanes = 0
    n_slots = 0
    while positions_left(w, v) > 0 and budget_left(w, v) > 0:
        for k in range(draw_columns(w, v)):
            n_found = find_entries(w, v, get(drawn, k))
            if n_found == 0:
                continue
            put(scratch.features[v.thread], n_lanes, get(drawn, k))
            put(scratch.positions[v.thread], n_lanes, get(drawn, DRAWN + k))
            n_slots = maximum(n_slots, fill_lane(w, v, n_lanes, n_found))
            n_lanes += 1
            if n_lanes == LANES:
                finish_strip(w, v, n_lanes, n_slots)
                n_lanes, n_slots = 0, 0
        is_due = get(v.progress, POSITION) >= count_wanted(w, v) or budget_left(w, v) <= 0
        if n_lanes > 0 and is_due:
            finish_strip(w, v, n_lanes, n_slots)
            n_lanes, n_slots = 0, 0


@inlined
def apply_split(w: Search, v: Visit) -> None:
    """Move the items that do not go where zero does to their end, and record the test."""
    matrix, feature = w.matrix, get(v.progress, FEATURE)
    places, first = matrix.places[v.tree], first_place(w, v)
    low, high = get(v.progress, LOW), get(v.progress, HIGH)
    n_found = find_entries(w, v, feature)
    zero = get(matrix.zero_codes, feature)
    zero_is_left = goes_left(zero, low, high)
    least = where(n_found < v.n, zero, ABOVE_ALL)
    following = where(least > high, least, ABOVE_ALL)
    n_moved = 0
    moved_weight = 0
    for k in range(n_found):
        entry = get(matrix.entries[v.thread], k)
        code, row = get(matrix.codes, entry), get(matrix.rows, entry)
        least = minimum(least, code)
        following = minimum(following, where(code > high, code, ABOVE_ALL))
        if goes_left(code, low, high) != zero_is_left:
            source = get(places, row) - first
            target = where(zero_is_left, v.n - 1 - n_moved, n_moved)
            moved_weight += get(v.items, source * ITEM_WORDS + WEIGHT)
            swap_items(v.items, source, target)
            put(places, get(v.items, source * ITEM_WORDS + ROW), first + source)
            put(places, row, first + target)
            n_moved += 1
    n_left = where(zero_is_left, v.n - n_moved, n_moved)
    weight = w.forest.nodes.weight[v.tree, v.node]
    left_weight = where(zero_is_left, weight - moved_weight, moved_weight)
    record_split(w, v, n_left, left_weight, least, following)
