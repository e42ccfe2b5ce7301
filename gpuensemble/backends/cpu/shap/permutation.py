"""Permutation importance: the changes that swapped values cause, found without predicting anew.

A swap matters to a tree only if the row's path tests that column and the donor's value turns the
other way. So a block of rows goes down a tree a level at a time, and tests the donors of several
repeats as one vector. Those that turn away for the first time in that column start one *detour*
together, which forks if it meets the column again. Only detours are traversed. The loops hardly
branch on the data, so the cache misses of many rows overlap.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.predict import traversal
from gpuensemble.backends.cpu.predict.traversal import JUMP, TEST, PackedTrees, part_of
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import as_bits, get, load, put
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import Swaps
from gpuensemble.backends.rules.ops import minimum, to_int, where

# Repeats that are tested at once. Each cell of a block has a vector of them.
REPEATS = 8
ALL_REPEATS = (1 << REPEATS) - 1
# For each bitmask of repeats, 1.0 for those in it.
INDICATORS = (np.arange(ALL_REPEATS + 1)[:, None] >> np.arange(REPEATS) & 1).astype(np.float64)

# A block has as many cells as a tree has nodes, within these limits, so that more rows share each
# trip to memory for a larger tree. It has at least MIN_ROWS if they fit in MAX_CELLS.
USUAL_CELLS = 1 << 10, 1 << 12
MIN_ROWS, MAX_CELLS = 32, 1 << 17
# Detours that have ended are set aside from this level on, and then after this many steps each.
FIRST_CHECK, STRIDE = 9, 3
# Pairs of a row and a tree that are worth starting a thread for.
PATHS_PER_THREAD = 20_000

NODE_MASK = (1 << 32) - 1
# Fields of a row or a detour on its way: the node, the row's first cell, the swapped cell, and the
# bitmask of repeats.
FIELDS = 4
NODE, ORIGIN, CELL, WHICH = range(FIELDS)


class Permuting(NamedTuple):
    trees: PackedTrees
    swaps: Swaps  # of at most REPEATS repeats
    donors_go_left: Callable[..., int]
    indicators: np.ndarray
    counts: np.ndarray  # empty if all rows count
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


def donors_by_threshold(trees: PackedTrees, node: int, values: np.ndarray, at: int) -> int:
    """Which of a cell's donors go left, as bits. Both comparisons are false of NaN."""
    donated, threshold = load(values, at, REPEATS), get(trees.packed, 2 * node + 1)
    is_not_above = as_bits(donated > threshold) ^ ALL_REPEATS
    return as_bits(donated <= threshold) | (is_not_above & -(part_of(trees, node, TEST) & 1))


def donors_by_any_split(trees: PackedTrees, node: int, values: np.ndarray, at: int) -> int:
    if not traversal.has_bitset(trees, node):
        return donors_by_threshold(trees, node, values, at)
    bits = 0
    for repeat in range(REPEATS):
        bits |= traversal.by_any_split(trees, node, get(values, at + repeat)) << repeat
    return bits


def note(entries: np.ndarray, at: int, node: int, origin: int, cell: int, which: int) -> None:
    put(entries, at + NODE, node)
    put(entries, at + ORIGIN, origin)
    put(entries, at + CELL, cell)
    put(entries, at + WHICH, which)


def list_rows(job: Permuting, thread: int, tree: int, begin: int, n_rows: int) -> int:
    """Put the rows that count at the root. Lengths of lists are in int32, not in entries."""
    rows, root, end = job.rows[thread], job.trees.nodes.start[tree], 0
    for row in range(n_rows):
        put(rows, end + NODE, root)
        put(rows, end + ORIGIN, row * job.swaps.X.shape[1])
        end += FIELDS * (len(job.counts) == 0 or job.counts[tree, begin + row] == 0)
    return end


def step_rows(
    job: Permuting, thread: int, X: np.ndarray, stamp: int, rows_end: int, end: int
) -> tuple[int, int]:
    """Take the rows down a level, and start detours at the children that they do not take."""
    rows, detours, own_leaves = job.rows[thread], job.detours[thread], job.own_leaves[thread]
    trees, donated, turned = job.trees, job.donated[thread], job.turned[thread]
    for at in range(0, rows_end, FIELDS):
        node, origin = get(rows, at + NODE), get(rows, at + ORIGIN)
        cell, left = origin + (part_of(trees, node, TEST) >> 1), node + part_of(trees, node, JUMP)
        is_left = to_int(trees.goes_left(trees, node, get(X, cell)))
        turns = (job.donors_go_left(trees, node, donated, cell * REPEATS) ^ -is_left) & ALL_REPEATS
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
        kept += FIELDS * (part_of(trees, node, JUMP) > 0)
    return kept, end


def step_detours(job: Permuting, thread: int, X: np.ndarray, end: int) -> int:
    """Take the detours down a level. Those on their own column are put right afterwards."""
    trees, detours, forks, n_forks = job.trees, job.detours[thread], job.forks[thread], 0
    for at in range(0, end, FIELDS):
        node = get(detours, at + NODE)
        cell = get(detours, at + ORIGIN) + (part_of(trees, node, TEST) >> 1)
        is_left = trees.goes_left(trees, node, get(X, cell))
        put(detours, at + NODE, node + part_of(trees, node, JUMP) + 1 - is_left)
        put(forks, n_forks, (at << 32) | node)
        n_forks += cell == get(detours, at + CELL)
    for i in range(n_forks):
        at, node = get(forks, i) >> 32, get(forks, i) & NODE_MASK
        cell, which = get(detours, at + CELL), get(detours, at + WHICH)
        left = node + part_of(trees, node, JUMP)
        going_left = job.donors_go_left(trees, node, job.donated[thread], cell * REPEATS) & which
        put(detours, at + NODE, left + (going_left == 0))
        put(detours, at + WHICH, where(going_left == 0, which, going_left))
        note(detours, end, left + 1, get(detours, at + ORIGIN), cell, which ^ going_left)
        end += FIELDS * ((going_left != 0) & (going_left != which))
    return end


def set_aside(job: Permuting, thread: int, end: int, ends_end: int) -> tuple[int, int]:
    """Move the detours that have reached a leaf to the ends."""
    detours, ends, kept = job.detours[thread], job.ends[thread], 0
    for at in range(0, end, FIELDS):
        detour = load(detours, at, FIELDS)
        ended = FIELDS * (part_of(job.trees, get(detours, at + NODE), JUMP) == 0)
        put(ends, ends_end, detour)
        put(detours, kept, detour)
        ends_end += ended
        kept += FIELDS - ended
    return kept, ends_end


def add_ends(job: Permuting, thread: int, tree: int, end: int) -> None:
    ends, changes, own_leaves = job.ends[thread], job.changes[thread], job.own_leaves[thread]
    nodes, width = job.trees.nodes, job.trees.nodes.value.shape[1]
    for channel in range(width):
        output = nodes.output[tree] + channel
        for at in range(0, end, FIELDS):
            new = get(nodes.left, get(ends, at + NODE)) * width + channel
            old = get(nodes.left, get(own_leaves, get(ends, at + ORIGIN))) * width + channel
            change = get(nodes.value, new) - get(nodes.value, old)
            indicators = load(job.indicators, get(ends, at + WHICH) * REPEATS, REPEATS)
            place = (get(ends, at + CELL) * changes.shape[1] + output) * REPEATS
            put(changes, place, load(changes, place, REPEATS) + indicators * change)


@routine
def swap_in_tree(job: Permuting, thread: int, tree: int, begin: int, n_rows: int) -> None:
    X, rows_end = job.swaps.X[begin:], list_rows(job, thread, tree, begin, n_rows)
    end = ends_end = depth = to_int(0)
    while rows_end > 0 or end > 0:
        end = step_detours(job, thread, X, end)
        rows_end, end = step_rows(job, thread, X, tree << REPEATS, rows_end, end)
        depth += 1
        if rows_end == 0 or (depth >= FIRST_CHECK and depth % STRIDE == 0):
            end, ends_end = set_aside(job, thread, end, ends_end)
    add_ends(job, thread, tree, ends_end)


def take_donors(job: Permuting, thread: int, begin: int, n_rows: int) -> None:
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
def copy_changes(job: Permuting, thread: int, begin: int, n_rows: int, inwards: bool) -> None:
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
def swap_block(job: Permuting, task: int, thread: int) -> int:
    begin = task * job.block_rows
    n_rows = minimum(job.block_rows, len(job.swaps.X) - begin)
    take_donors(job, thread, begin, n_rows)
    copy_changes(job, thread, begin, n_rows, True)
    for tree in range(len(job.trees.nodes.output)):
        swap_in_tree(job, thread, tree, begin, n_rows)
    copy_changes(job, thread, begin, n_rows, False)
    return 0


def add_changes(pool: ThreadPool, nodes: Nodes, swaps: Swaps, counts: np.ndarray | None) -> None:
    n_trees, (n_repeats, n_columns, n_outputs, n_rows) = len(nodes.output), swaps.changes.shape
    n_threads = min(n_rows * n_trees // PATHS_PER_THREAD + 1, pool.size)
    cells = int(np.clip(len(nodes.feature) // n_trees, *USUAL_CELLS))
    cells = max(cells, min(MIN_ROWS * n_columns, MAX_CELLS))
    block_rows = max(min(cells // n_columns, -(-n_rows // n_threads)), 1)
    # Whole cache lines for each thread. A list is written one entry past its end.
    n_cells = (block_rows * n_columns // buffers.CACHE_LINE + 1) * buffers.CACHE_LINE
    job = Permuting(
        traversal.pack_trees(nodes).nested,
        swaps,
        donors_by_any_split if len(nodes.sets) else donors_by_threshold,
        INDICATORS,
        np.empty((0, 0), np.int32) if counts is None else counts,
        block_rows,
        buffers.empty((n_threads, n_cells, REPEATS), np.float64),
        buffers.zeros((n_threads, n_cells, n_outputs, REPEATS), np.float64),
        buffers.empty((n_threads, n_cells), np.int64),
        buffers.empty((n_threads, n_cells), np.int32),
        buffers.empty((n_threads, n_cells * REPEATS), np.int64),
        *buffers.empty((3, n_threads, n_cells * REPEATS, FIELDS), np.int32),
    )
    for first in range(0, n_repeats, REPEATS):
        some = Swaps(swaps.X, *(part[first : first + REPEATS] for part in swaps[1:]))
        pool.run(swap_block(job._replace(swaps=some)), -(-n_rows // block_rows), n_threads)
