"""Finding the leaves of binned rows, and adding their values to scores.

A tree's first 255 splits are *swept* (`sweeping.py`). Rows whose exit from that top part is not a
leaf *walk* on, all together and a level at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.columns import BLOCK
from gpuensemble.backends.cpu.predict import bitvectors
from gpuensemble.backends.cpu.predict.bitvectors import (
    MAX_EXITS,
    SWEPT_ROWS,
    fill_index,
    sweep,
    write_step,
)
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import inlined, routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.rules.ops import Number, minimum, where
from gpuensemble.backends.rules.splits import is_in_bitset

# Levels that rows walk between two checks for those that have arrived.
STRIDE = 4
# In a packed test, the bit that marks a leaf. The column lies below it.
LEAF_BIT = 1 << 31
# A range of bins that cannot occur marks a test by set.
SET_LOW, SET_HIGH = 1, 256


class Layout(NamedTuple):
    start: np.ndarray  # as in Nodes
    tests: np.ndarray  # int64 by node: `pack_test` or `pack_leaf`
    values: np.ndarray  # as `Nodes.value`
    sets: np.ndarray  # flat
    set_at: np.ndarray  # by node, the first word of its set or 0; empty if there are no sets
    outside_set: Callable[..., Any]
    steps: np.ndarray  # int32 (n_trees, most exits, STEP_FIELDS)
    exits: np.ndarray  # int32 (n_trees, most exits): their nodes
    exit_values: np.ndarray  # the first value of those that are leaves
    scratch: np.ndarray  # int32 (2 * MAX_EXITS,)


class Scratch(NamedTuple):
    """Each array has a line for each thread."""

    exits: np.ndarray  # uint8 (n_threads, trees swept together, rows)
    indexes: np.ndarray  # int8, as in `sweeping`; the lines may be empty
    bitmaps: np.ndarray  # int8
    walks: np.ndarray  # uint32 (n_threads, 3, rows): leaves, the rows still walking, their nodes


def make_layout(
    start: np.ndarray, tests: np.ndarray, values: np.ndarray, sets: np.ndarray, set_at: np.ndarray
) -> Layout:
    """Each tree still needs `plan_sweep`."""
    shape = len(start) - 1, min(int(np.diff(start).max()) // 2 + 1, MAX_EXITS)
    steps = np.empty((*shape, bitvectors.STEP_FIELDS), dtype=np.int32)
    scratch = np.empty(2 * MAX_EXITS, dtype=np.int32)
    by_set = bitvectors.outside_set if len(set_at) else bitvectors.never_by_set
    exits = np.empty(shape, np.int32), np.empty(shape)
    return Layout(start, tests, values, sets, set_at, by_set, steps, *exits, scratch)


def make_scratch(n_threads: int, n_rows: int, n_trees: int = 1, n_indexed: int = 0) -> Record:
    """For tasks of that many rows, which sweep that many trees with an index of all the columns."""
    scratch = Scratch(
        exits=buffers.empty((n_threads, n_trees, n_rows + -n_rows % SWEPT_ROWS), np.uint8),
        indexes=buffers.empty((n_threads, n_indexed * bitvectors.INDEX_BYTES), np.int8),
        bitmaps=buffers.empty((n_threads, MAX_EXITS * bitvectors.BITMAP), np.int8),
        walks=np.empty((n_threads, 3, n_rows), dtype=np.uint32),
    )
    return Record(scratch)


@inlined
def pack_leaf(value_row: Number) -> Number:
    return (value_row << 32) | LEAF_BIT


@inlined
def pack_test(column: Number, low: Number, high: Number, left: Number) -> Number:
    return (left << 32) | (column << 9) | (low << 8) | (high - low)


@inlined
def unpack_test(test: int) -> tuple[int, int, int, int]:
    """Column, low, high - low, and left. At a leaf, three zeros and its row of values."""
    return (test & (LEAF_BIT - 1)) >> 9, (test >> 8) & 1, test & 0xFF, test >> 32


@inlined
def n_steps_of(layout: Layout, tree: int) -> int:
    return minimum((layout.start[tree + 1] - layout.start[tree]) // 2, MAX_EXITS - 1)


@routine
def plan_sweep(layout: Layout, tree: int) -> None:
    root = layout.start[tree]
    n_top = 2 * n_steps_of(layout, tree) + 1
    exit_of = layout.scratch
    exit_of[0] = 0
    for node in range(n_top):
        test, own = layout.tests[root + node], exit_of[node]
        column, low, span, left = unpack_test(test)
        if test & LEAF_BIT or left >= n_top:
            layout.exits[tree, own] = node
            if test & LEAF_BIT:
                layout.exit_values[tree, own] = layout.values[left, 0]
            continue
        exit_of[left] = own
        exit_of[left + 1] = left // 2 + 1
        step = layout.steps[tree, left // 2]
        write_step(step, own, column, low, low + span)
        if low + span == SET_HIGH:
            step[bitvectors.OFFSET] = -1 - layout.set_at[root + node]


class BinnedRows(NamedTuple):
    """A task's rows, whose codes are at columns[:, offset:] in whole blocks, and its scratch."""

    columns: np.ndarray
    offset: int
    n_rows: int
    scratch: Any
    thread: int


@routine
def find_exits(layout: Layout, first: int, stop: int, task: BinnedRows) -> None:
    """Sweep those trees. Then `find_leaves` and `add_tree` take any of them, and `first`."""
    columns, scratch = task.columns.view(np.int8), task.scratch
    index, bitmaps = scratch.indexes[task.thread], scratch.bitmaps[task.thread]
    for row in range(0, task.n_rows, SWEPT_ROWS):
        # A last block that has no second half reads its first twice.
        halves = task.offset + row, task.offset + row + where(row + BLOCK < task.n_rows, BLOCK, 0)
        fill_index(columns, halves, index, bitmaps)
        for tree in range(first, stop):
            exits = scratch.exits[task.thread, tree - first][row:].view(np.int8)
            sweep(layout, tree, n_steps_of(layout, tree), columns, halves, index, bitmaps, exits)


@routine
def find_leaves(layout: Layout, first: int, tree: int, task: BinnedRows) -> None:
    """Leave each row's leaf, counted from the root, in the thread's first line of `walks`."""
    columns, offset, n_rows, scratch, thread = task
    leaves, rows, nodes = (
        scratch.walks[thread, 0],
        scratch.walks[thread, 1],
        scratch.walks[thread, 2],
    )
    tests, stride = layout.tests[layout.start[tree] : layout.start[tree + 1]], columns.shape[1]
    exits, set_at = scratch.exits[thread, tree - first], layout.set_at[layout.start[tree] :]
    for row in range(n_rows):
        put(leaves, row, get(layout.exits[tree], get(exits, row)))
    n_walking = n_rows if len(tests) >= 2 * MAX_EXITS else 0
    for row in range(n_walking):
        put(rows, row, row)
        put(nodes, row, get(leaves, row))
    while n_walking > 0:
        # No load here waits on another row's, so the cache misses of many rows overlap.
        for _ in range(STRIDE):
            for i in range(n_walking):
                node = get(nodes, i)
                test = get(tests, node)
                column, low, span, left = unpack_test(test)
                code = get(columns, column * stride + offset + get(rows, i))
                child = left + (np.uint8(code - low) > span)
                if len(set_at) > 0:
                    word = get(layout.sets, get(set_at, node) + (code >> 6))
                    child = where(
                        low + span == SET_HIGH, left + 1 - is_in_bitset(word, code), child
                    )
                put(nodes, i, where(test & LEAF_BIT != 0, node, child))
        n_before = n_walking
        n_walking = 0
        for i in range(n_before):
            row, node = get(rows, i), get(nodes, i)
            put(leaves, row, node)
            put(rows, n_walking, row)
            put(nodes, n_walking, node)
            n_walking += get(tests, node) & LEAF_BIT == 0


@routine
def add_tree(
    layout: Layout, first: int, tree: int, task: BinnedRows, raw: np.ndarray, begin: int
) -> None:
    """Add a tree to raw[:, begin:]."""
    root, width, n_rows = layout.start[tree], layout.values.shape[1], task.n_rows
    if width == 1 and layout.start[tree + 1] - root < 2 * MAX_EXITS:
        values, exits = layout.exit_values[tree], task.scratch.exits[task.thread, tree - first]
        for row in range(n_rows):
            put(raw, begin + row, get(raw, begin + row) + get(values, get(exits, row)))
        return
    find_leaves(layout, first, tree, task)
    value_rows = task.scratch.walks[task.thread, 0]
    for row in range(n_rows):
        put(value_rows, row, unpack_test(get(layout.tests, root + get(value_rows, row)))[3])
    for output in range(width):
        scores = raw[output]
        for row in range(n_rows):
            value = get(layout.values, get(value_rows, row) * width + output)
            put(scores, begin + row, get(scores, begin + row) + value)
