"""The changes that swapped values cause, found without predicting anew.

A swap matters to a tree only if the row's path tests that column and the donor's value turns the
other way. So a block of rows walks a tree once and notes its *visits* to splits. For each repeat,
the first such turn of each row and column starts a *detour*, and only those are walked. No loop
branches on the data, so the cache misses of many rows overlap.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu import memory
from gpuensemble.backends.cpu.intrinsics import get, put
from gpuensemble.backends.cpu.jit import Kernel, inlined, routine
from gpuensemble.backends.cpu.records import Record
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.protocol import Nodes
from gpuensemble.backends.rules.ops import minimum, to_float, where
from gpuensemble.backends.rules.shap import passes_test
from gpuensemble.backends.rules.splits import LEAF, value_goes_left
from gpuensemble.backends.shap_protocol import Swaps, set_rows

# A block has at most this many cells, or one row, unless its trees are larger still.
BLOCK_CELLS = 1 << 12
MOST_BLOCK_CELLS = 1 << 15
# Visits that are noted at once, if a row does not have more.
MOST_VISITS = 1 << 20
# Pairs of a row and a tree that are worth starting a thread for.
WALKS_PER_THREAD = 20_000

# A packed node is two int64. The second is its threshold; the first has, as int32, these two.
PACKED_COLUMN, PACKED_LINK = 0, 1  # the link is twice `left`, and 1 more if missing values go left
# Fields of a visit or a detour. ORIGIN is the row's first cell in the block.
NODE, ORIGIN, ROW, COLUMN = range(4)
FIELDS = 4


class Job(NamedTuple):
    nodes: Any
    swaps: Any
    packed: np.ndarray  # float64 (n_nodes, 2), from the first tree on
    goes_left: Any
    set_rows: np.ndarray
    sets: np.ndarray
    counts: np.ndarray  # empty if all rows count
    first: int
    stop: int
    block_rows: int
    # For each thread:
    donated: np.ndarray  # (n_repeats, block_rows, n_columns)
    stamps: np.ndarray  # int64 by cell: the last tree and repeat in which it has turned away
    visits: np.ndarray  # int32 (most visits, FIELDS)
    detours: np.ndarray
    ends: np.ndarray
    own_values: np.ndarray  # int32 (block_rows,): rows of `nodes.value`


@inlined
def by_threshold(job: Job, node: int, link: int, value: float) -> bool:
    return value_goes_left(value, get(job.packed, 2 * node + 1), link & 1 == 1)


@inlined
def by_threshold_or_set(job: Job, node: int, link: int, value: float) -> bool:
    threshold = get(job.packed, 2 * node + 1)
    return passes_test(to_float(value), threshold, link & 1 == 1, job.sets, job.set_rows[node])


@inlined
def part_of(job: Job, node: int, part: int) -> int:
    return get(job.packed.view(np.int32), 4 * node + part)


@inlined
def child(job: Job, root: int, node: int, value: float) -> int:
    link = part_of(job, node, PACKED_LINK)
    return root + (link >> 1) + 1 - job.goes_left(job, node, link, value)


@inlined
def note(entries: np.ndarray, at: int, node: int, origin: int, row: int, column: int) -> None:
    put(entries, at + NODE, node)
    put(entries, at + ORIGIN, origin)
    put(entries, at + ROW, row)
    put(entries, at + COLUMN, column)


@routine
def visit(job: Job, thread: int, tree: int, root: int, begin: int, n_rows: int) -> int:
    """Walk the rows, level by level. A visit's COLUMN becomes the child that its row took."""
    X, visits, own_values = job.swaps.X[begin:], job.visits[thread], job.own_values[thread]
    end = 0
    for row in range(n_rows):
        note(visits, end, root, row * X.shape[1], row, 0)
        end += FIELDS * (len(job.counts) == 0 or job.counts[tree - job.first, begin + row] == 0)
    at = 0
    while at < end:
        node, origin, row = get(visits, at + NODE), get(visits, at + ORIGIN), get(visits, at + ROW)
        taken = child(job, root, node, get(X, origin + part_of(job, node, PACKED_COLUMN)))
        put(visits, at + COLUMN, taken)
        put(own_values, row, part_of(job, taken, PACKED_LINK) >> 1)
        note(visits, end, taken, origin, row, 0)
        end += FIELDS * (part_of(job, taken, PACKED_COLUMN) != LEAF)
        at += FIELDS
    return end


@routine
def turn_away(job: Job, thread: int, root: int, n_visits: int, repeat: int, stamp: int) -> int:
    """Start the detours, each at the child that its row did not take."""
    visits, detours = job.visits[thread], job.detours[thread]
    donated, stamps = job.donated[thread, repeat], job.stamps[thread]
    end = 0
    for at in range(0, n_visits, FIELDS):
        node, origin = get(visits, at + NODE), get(visits, at + ORIGIN)
        column = part_of(job, node, PACKED_COLUMN)
        taken = child(job, root, node, get(donated, origin + column))
        last = get(stamps, origin + column)
        turns = taken != get(visits, at + COLUMN)
        put(stamps, origin + column, last + (stamp - last) * turns)
        note(detours, end, taken, origin, get(visits, at + ROW), column)
        end += FIELDS * (turns & (last != stamp))
    return end


@routine
def follow(job: Job, thread: int, root: int, begin: int, n_detours: int, repeat: int) -> None:
    """Walk the detours until all are among the ends."""
    X, donated = job.swaps.X[begin:], job.donated[thread, repeat]
    detours, ends = job.detours[thread], job.ends[thread]
    n_ends = 0
    while n_detours > 0:
        n_before = n_detours
        n_detours = 0
        for at in range(0, n_before, FIELDS):
            node, origin = get(detours, at + NODE), get(detours, at + ORIGIN)
            row, swapped = get(detours, at + ROW), get(detours, at + COLUMN)
            column = part_of(job, node, PACKED_COLUMN)
            is_leaf = column == LEAF
            cell = origin + column + is_leaf
            value = where(column == swapped, get(donated, cell), get(X, cell))
            note(ends, n_ends, node, origin, row, swapped)
            note(detours, n_detours, child(job, root, node, value), origin, row, swapped)
            n_ends += FIELDS * is_leaf
            n_detours += FIELDS - FIELDS * is_leaf


@routine
def add_ends(job: Job, thread: int, tree: int, begin: int, n_ends: int, repeat: int) -> None:
    changes, values, ends = job.swaps.changes[repeat], job.nodes.value, job.ends[thread]
    _, n_outputs, n_rows = changes.shape
    own_values, width, output = job.own_values[thread], values.shape[1], job.nodes.output[tree]
    for at in range(0, n_ends, FIELDS):
        row = get(ends, at + ROW)
        new = (part_of(job, get(ends, at + NODE), PACKED_LINK) >> 1) * width
        old = get(own_values, row) * width
        place = (get(ends, at + COLUMN) * n_outputs + output) * n_rows + begin + row
        for channel in range(width):
            change = get(values, new + channel) - get(values, old + channel)
            put(changes, place, get(changes, place) + change)
            place += n_rows


@Kernel
def swap_block(job: Job, task: int, thread: int) -> int:
    X, donors, begin = job.swaps.X, job.swaps.donors, task * job.block_rows
    n_rows, n_columns = minimum(job.block_rows, len(X) - begin), X.shape[1]
    for repeat in range(len(donors)):
        donated = job.donated[thread, repeat]
        for row in range(n_rows):
            origin = donors[repeat, begin + row] * n_columns
            for column in range(n_columns):
                put(donated, row * n_columns + column, get(X, origin + column))
    stamp = task * (job.stop - job.first) * len(donors)
    for tree in range(job.first, job.stop):
        root = job.nodes.start[tree] - job.nodes.start[job.first]
        if part_of(job, root, PACKED_COLUMN) == LEAF:
            continue
        n_visits = visit(job, thread, tree, root, begin, n_rows)
        for repeat in range(len(donors)):
            stamp += 1
            n_detours = turn_away(job, thread, root, n_visits, repeat, stamp)
            follow(job, thread, root, begin, n_detours, repeat)
            add_ends(job, thread, tree, begin, n_detours, repeat)
    return 0


def greatest_depth(nodes: Nodes, trees: range) -> int:
    """The last node of a tree is a deepest one, and the k-th split has children 2k + 1, 2k + 2."""
    deepest = 0
    for tree in trees:
        splits = np.flatnonzero(nodes.feature[nodes.start[tree] : nodes.start[tree + 1]] != LEAF)
        node, depth = 2 * len(splits), 0
        while node > 0:
            node, depth = splits[(node - 1) // 2], depth + 1
        deepest = max(deepest, depth)
    return deepest


def add_changes(
    team: Team, nodes: Nodes, swaps: Swaps, trees: range, counts: np.ndarray | None
) -> None:
    own = slice(nodes.start[trees.start], nodes.start[trees.stop])
    part = nodes._replace(feature=nodes.feature[own], threshold=nodes.threshold[own])
    packed = memory.empty((len(part.feature), 2), np.float64)
    packed[:, 1] = part.threshold
    packed.view(np.int32)[:, PACKED_COLUMN] = part.feature
    packed.view(np.int32)[:, PACKED_LINK] = 2 * nodes.left[own] + nodes.missing_left[own]
    tests = by_threshold, np.empty(0, np.int32)
    if len(nodes.sets):
        tests = by_threshold_or_set, set_rows(part)

    (n_rows, n_columns), n_repeats = swaps.X.shape, len(swaps.donors)
    depth = max(greatest_depth(nodes, trees), 1)
    n_threads = min(n_rows * len(trees) * n_repeats // WALKS_PER_THREAD + 1, team.size)
    # The larger the trees, the more rows should share each trip to memory for them.
    cells = min(max(len(packed) // len(trees), BLOCK_CELLS), MOST_BLOCK_CELLS)
    block_rows = max(min(cells // n_columns, MOST_VISITS // depth, -(-n_rows // n_threads)), 1)
    job = Job(
        Record(nodes),
        Record(swaps),
        packed,
        *tests,
        nodes.sets.ravel(),
        np.empty((0, 0), np.int32) if counts is None else counts,
        trees.start,
        trees.stop,
        block_rows,
        memory.empty((n_threads, n_repeats, block_rows, n_columns), np.float64),
        memory.zeros((n_threads, block_rows * n_columns), np.int64),
        # Each list is written one entry past its end.
        *memory.empty((3, n_threads, block_rows * depth + 1, FIELDS), np.int32),
        memory.empty((n_threads, block_rows), np.int32),
    )
    team.run(swap_block(Record(job)), -(-n_rows // block_rows), n_threads)
