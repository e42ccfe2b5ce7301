"""The changes that swapped values cause, found without predicting anew.

A swap matters to a tree only if the row's path tests that column and the donor's value turns the
other way. So a block of rows goes down a tree a level at a time, and tests the donors of several
repeats as one vector. Those that turn away for the first time in that column start one *detour*
together, which forks if it meets the column again. Only detours are walked. The loops hardly branch
on the data, so the cache misses of many rows overlap.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, load, put
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined, routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import Swaps, set_rows, some_trees
from gpuensemble.backends.rules.ops import minimum, to_int, where
from gpuensemble.backends.rules.shap import passes_test
from gpuensemble.backends.rules.splits import LEAF, value_goes_left

# Repeats that are tested at once. Each cell of a block has a vector of them.
REPEATS = 8
ALL_REPEATS = (1 << REPEATS) - 1
# For each set of repeats as bits, 1.0 for its members.
MEMBERS = (np.arange(ALL_REPEATS + 1)[:, None] >> np.arange(REPEATS) & 1).astype(np.float64)

# A block has as many cells as a tree has nodes, within these limits, so that more rows share each
# trip to memory for a larger tree. It has at least FEWEST_ROWS if they fit in MOST_CELLS.
USUAL_CELLS = 1 << 10, 1 << 12
FEWEST_ROWS, MOST_CELLS = 32, 1 << 17
# Detours that have ended are set aside from this level on, and then after this many steps each.
FIRST_CHECK, STRIDE = 9, 3
# Pairs of a row and a tree that are worth starting a thread for.
WALKS_PER_THREAD = 20_000

# A packed node has these two int32, and then its threshold. The link is twice the left child, and
# 1 more if missing values go left. A leaf sends everything left, to itself.
COLUMN, LINK = 0, 1
NODE_MASK = (1 << 32) - 1
# Fields of a row or a detour on its way: the node, the row's first cell, the swapped cell, and the
# set of repeats.
FIELDS = 4
NODE, ORIGIN, CELL, WHICH = range(FIELDS)


class Job(NamedTuple):
    nodes: Any
    swaps: Any  # of at most REPEATS repeats
    packed: np.ndarray  # float64 (n_nodes, 2), from the first tree on
    goes_left: Callable[..., Any]
    donors_go_left: Callable[..., Any]
    set_rows: np.ndarray
    sets: np.ndarray
    members: np.ndarray
    counts: np.ndarray  # empty if all rows count
    first: int
    stop: int
    block_rows: int
    # For each thread:
    donated: np.ndarray  # (n_cells, REPEATS)
    changes: np.ndarray  # (n_cells, n_outputs, REPEATS)
    turned: np.ndarray  # int64 by cell: the repeats that have turned away, below the tree's stamp
    own_leaves: np.ndarray  # int32, at each row's first cell
    forks: np.ndarray  # int64: a detour's place, above the node that it has just left
    rows: np.ndarray  # int32 (length, FIELDS), like the next two
    detours: np.ndarray
    ends: np.ndarray


@intrinsic
def as_bits(typing: Any, mask: Any) -> Any:
    """A boolean vector as an integer, with the first lane lowest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), emit


@inlined
def part_of(job: Job, node: int, part: int) -> int:
    return get(job.packed.view(np.int32), 4 * node + part)


@inlined
def is_leaf(job: Job, node: int) -> bool:
    return part_of(job, node, LINK) >> 1 == node


@inlined
def by_threshold(job: Job, node: int, value: float) -> bool:
    missing_left = part_of(job, node, LINK) & 1 == 1
    return value_goes_left(value, get(job.packed, 2 * node + 1), missing_left)


@inlined
def donors_by_threshold(job: Job, node: int, values: np.ndarray, at: int) -> int:
    """`by_threshold` for a cell's donors, as bits. Both comparisons are false of NaN."""
    donated, threshold = load(values, at, REPEATS), get(job.packed, 2 * node + 1)
    if_missing = -(part_of(job, node, LINK) & 1)
    return as_bits(donated <= threshold) | (
        (as_bits(donated > threshold) ^ ALL_REPEATS) & if_missing
    )


@inlined
def by_any_test(job: Job, node: int, value: float) -> bool:
    threshold, missing_left = get(job.packed, 2 * node + 1), part_of(job, node, LINK) & 1 == 1
    return passes_test(value, threshold, missing_left, job.sets, get(job.set_rows, node))


@inlined
def donors_by_any_test(job: Job, node: int, values: np.ndarray, at: int) -> int:
    if get(job.set_rows, node) < 0:
        return donors_by_threshold(job, node, values, at)
    bits = 0
    for repeat in range(REPEATS):
        bits |= by_any_test(job, node, get(values, at + repeat)) << repeat
    return bits


@inlined
def note(entries: np.ndarray, at: int, node: int, origin: int, cell: int, which: int) -> None:
    put(entries, at + NODE, node)
    put(entries, at + ORIGIN, origin)
    put(entries, at + CELL, cell)
    put(entries, at + WHICH, which)


@inlined
def list_rows(job: Job, thread: int, tree: int, begin: int, n_rows: int) -> int:
    """Put the rows that count at the root. Lengths of lists are in int32, not in entries."""
    rows, root = job.rows[thread], job.nodes.start[tree] - job.nodes.start[job.first]
    end = 0
    for row in range(n_rows):
        put(rows, end + NODE, root)
        put(rows, end + ORIGIN, row * job.swaps.X.shape[1])
        end += FIELDS * (len(job.counts) == 0 or job.counts[tree - job.first, begin + row] == 0)
    return end


@inlined
def step_rows(
    job: Job, thread: int, X: np.ndarray, stamp: int, rows_end: int, end: int
) -> tuple[int, int]:
    """Take the rows down a level, and start detours at the children that they do not take."""
    rows, detours, own_leaves = job.rows[thread], job.detours[thread], job.own_leaves[thread]
    donated, turned = job.donated[thread], job.turned[thread]
    for at in range(0, rows_end, FIELDS):
        node, origin = get(rows, at + NODE), get(rows, at + ORIGIN)
        cell, left = origin + part_of(job, node, COLUMN), part_of(job, node, LINK) >> 1
        is_left = to_int(job.goes_left(job, node, get(X, cell)))
        turns = (job.donors_go_left(job, node, donated, cell * REPEATS) ^ -is_left) & ALL_REPEATS
        # A mark that an earlier tree left is below the stamp.
        mark = max(get(turned, cell), stamp)
        put(turned, cell, mark | turns)
        note(detours, end, left + is_left, origin, cell, turns & ~mark)
        end += FIELDS * (turns & ~mark != 0)
        put(rows, at + NODE, left + 1 - is_left)
    kept = 0
    for at in range(0, rows_end, FIELDS):
        node, origin = get(rows, at + NODE), get(rows, at + ORIGIN)
        put(own_leaves, origin, node)
        put(rows, kept + NODE, node)
        put(rows, kept + ORIGIN, origin)
        kept += FIELDS * (not is_leaf(job, node))
    return kept, end


@inlined
def step_detours(job: Job, thread: int, X: np.ndarray, end: int) -> int:
    """Take the detours down a level. Those on their own column are put right afterwards."""
    detours, forks, donated = job.detours[thread], job.forks[thread], job.donated[thread]
    n_forks = 0
    for at in range(0, end, FIELDS):
        node = get(detours, at + NODE)
        cell = get(detours, at + ORIGIN) + part_of(job, node, COLUMN)
        is_left = job.goes_left(job, node, get(X, cell))
        put(detours, at + NODE, (part_of(job, node, LINK) >> 1) + 1 - is_left)
        put(forks, n_forks, (at << 32) | node)
        n_forks += cell == get(detours, at + CELL)
    for i in range(n_forks):
        at, node = get(forks, i) >> 32, get(forks, i) & NODE_MASK
        cell, which = get(detours, at + CELL), get(detours, at + WHICH)
        left = part_of(job, node, LINK) >> 1
        going_left = job.donors_go_left(job, node, donated, cell * REPEATS) & which
        put(detours, at + NODE, left + (going_left == 0))
        put(detours, at + WHICH, where(going_left == 0, which, going_left))
        note(detours, end, left + 1, get(detours, at + ORIGIN), cell, which ^ going_left)
        end += FIELDS * ((going_left != 0) & (going_left != which))
    return end


@inlined
def set_aside(job: Job, thread: int, end: int, ends_end: int) -> tuple[int, int]:
    """Move the detours that have reached a leaf to the ends."""
    detours, ends = job.detours[thread], job.ends[thread]
    kept = 0
    for at in range(0, end, FIELDS):
        detour = load(detours, at, FIELDS)
        ended = FIELDS * is_leaf(job, get(detours, at + NODE))
        put(ends, ends_end, detour)
        put(detours, kept, detour)
        ends_end += ended
        kept += FIELDS - ended
    return kept, ends_end


@inlined
def add_ends(job: Job, thread: int, tree: int, end: int) -> None:
    ends, changes, own_leaves = job.ends[thread], job.changes[thread], job.own_leaves[thread]
    values, value_rows = job.nodes.value, job.nodes.left[job.nodes.start[job.first] :]
    width = values.shape[1]
    for channel in range(width):
        output = job.nodes.output[tree] + channel
        for at in range(0, end, FIELDS):
            new = get(value_rows, get(ends, at + NODE))
            old = get(value_rows, get(own_leaves, get(ends, at + ORIGIN)))
            change = get(values, new * width + channel) - get(values, old * width + channel)
            members = load(job.members, get(ends, at + WHICH) * REPEATS, REPEATS)
            place = (get(ends, at + CELL) * changes.shape[1] + output) * REPEATS
            put(changes, place, load(changes, place, REPEATS) + members * change)


@routine
def swap_in_tree(job: Job, thread: int, tree: int, begin: int, n_rows: int) -> None:
    X, rows_end = job.swaps.X[begin:], list_rows(job, thread, tree, begin, n_rows)
    end = ends_end = level = to_int(0)
    while rows_end > 0 or end > 0:
        end = step_detours(job, thread, X, end)
        rows_end, end = step_rows(job, thread, X, tree << REPEATS, rows_end, end)
        level += 1
        if rows_end == 0 or (level >= FIRST_CHECK and level % STRIDE == 0):
            end, ends_end = set_aside(job, thread, end, ends_end)
    add_ends(job, thread, tree, ends_end)


@inlined
def take_donors(job: Job, thread: int, begin: int, n_rows: int) -> None:
    """A repeat that is not in use has the row itself as its donor, and so never turns away."""
    X, donors, donated = job.swaps.X, job.swaps.donors, job.donated[thread]
    n_columns = X.shape[1]
    for row in range(n_rows):
        for repeat in range(REPEATS):
            donor = X[donors[repeat, begin + row] if repeat < len(donors) else begin + row]
            for column in range(n_columns):
                put(donated, (row * n_columns + column) * REPEATS + repeat, get(donor, column))
    for cell in range(n_rows * n_columns):
        put(job.turned[thread], cell, 0)


@routine
def copy_changes(job: Job, thread: int, begin: int, n_rows: int, inwards: bool) -> None:
    n_repeats, n_columns, n_outputs, _ = job.swaps.changes.shape
    by_cell = job.changes[thread]
    for column in range(n_columns):
        for repeat in range(n_repeats):
            for output in range(n_outputs):
                by_row = job.swaps.changes[repeat, column, output, begin:]
                for row in range(n_rows):
                    place = ((row * n_columns + column) * n_outputs + output) * REPEATS + repeat
                    if inwards:
                        put(by_cell, place, get(by_row, row))
                    else:
                        put(by_row, row, get(by_cell, place))


@Kernel
def swap_block(job: Job, task: int, thread: int) -> int:
    begin = task * job.block_rows
    n_rows = minimum(job.block_rows, len(job.swaps.X) - begin)
    take_donors(job, thread, begin, n_rows)
    copy_changes(job, thread, begin, n_rows, to_int(True))
    for tree in range(job.first, job.stop):
        swap_in_tree(job, thread, tree, begin, n_rows)
    copy_changes(job, thread, begin, n_rows, to_int(False))
    return 0


def pack(nodes: Nodes, trees: range) -> tuple[np.ndarray, Callable[..., Any], Any, np.ndarray]:
    """The fields of a `Job` from `packed` to `set_rows`."""
    part = some_trees(nodes, trees)
    leaves = np.flatnonzero(part.feature == LEAF)
    packed = buffers.empty((len(part.feature), 2), np.float64)
    left = part.left + np.repeat(part.start[:-1].astype(np.int32), np.diff(part.start))
    integers = packed.view(np.int32)
    integers[:, COLUMN] = np.maximum(part.feature, 0)
    integers[:, LINK] = 2 * left + part.missing_left
    packed[:, 1] = part.threshold
    integers[leaves, LINK] = 2 * leaves + 1
    packed[leaves, 1] = np.inf
    if len(nodes.sets):
        return packed, by_any_test, donors_by_any_test, set_rows(part)
    return packed, by_threshold, donors_by_threshold, np.empty(0, np.int32)


def add_changes(
    thread_pool: ThreadPool, nodes: Nodes, swaps: Swaps, trees: range, counts: np.ndarray | None
) -> None:
    tests = pack(nodes, trees)
    n_repeats, n_columns, n_outputs, n_rows = swaps.changes.shape
    n_threads = min(n_rows * len(trees) // WALKS_PER_THREAD + 1, thread_pool.size)
    cells = int(np.clip(len(tests[0]) // len(trees), *USUAL_CELLS))
    cells = max(cells, min(FEWEST_ROWS * n_columns, MOST_CELLS))
    block_rows = max(min(cells // n_columns, -(-n_rows // n_threads)), 1)
    # Whole cache lines for each thread. A list is written one entry past its end.
    n_cells = (block_rows * n_columns // buffers.CACHE_LINE + 1) * buffers.CACHE_LINE
    scratch = (
        buffers.empty((n_threads, n_cells, REPEATS), np.float64),
        buffers.zeros((n_threads, n_cells, n_outputs, REPEATS), np.float64),
        buffers.empty((n_threads, n_cells), np.int64),
        buffers.empty((n_threads, n_cells), np.int32),
        buffers.empty((n_threads, n_cells * REPEATS), np.int64),
        *buffers.empty((3, n_threads, n_cells * REPEATS, FIELDS), np.int32),
    )
    tables = nodes.sets.ravel(), MEMBERS, np.empty((0, 0), np.int32) if counts is None else counts
    for first in range(0, n_repeats, REPEATS):
        some = Swaps(swaps.X, *(part[first : first + REPEATS] for part in swaps[1:]))
        job = Job._make(
            (
                Record(nodes),
                Record(some),
                *tests,
                *tables,
                trees.start,
                trees.stop,
                block_rows,
                *scratch,
            )
        )
        thread_pool.run(swap_block(Record(job)), -(-n_rows // block_rows), n_threads)
