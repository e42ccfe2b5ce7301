"""Finding the leaves of binned rows, and adding their values to scores.

A tree's first 255 splits are *swept*: each is tested on a whole block of rows at once. Number the
exits of that top part from left to right, and let each row hold the first exit of the subtree it
has reached, 0 at the root. A row is at a node exactly when it holds that node's first exit,
provided that ancestors are tested first. Going left changes nothing; going right sets the right
child's first exit. For the tree ((a, b), c), the steps are "0 becomes 2" and then "0 becomes 1".

Rows whose exit is not a leaf *walk* on, all together and a level at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.columns import BLOCK
from gpuensemble.backends.cpu.intrinsics import get, load, look_up, put, splat
from gpuensemble.backends.cpu.jit import inlined, routine
from gpuensemble.backends.rules.ops import Number, minimum, where
from gpuensemble.backends.rules.splits import SET_WORDS, is_in_set

MAX_EXITS = 256
# Levels that rows walk between two checks for those that have arrived.
STRIDE = 4
# In a packed test, the bit that marks a leaf. The column lies below it.
LEAF_BIT = 1 << 31
# A range of bins that cannot occur marks a test by set.
SET_LOW, SET_HIGH = 1, 256
SET_BYTES = 8 * SET_WORDS

# Fields of a step of a sweep: unless a row's bin in COLUMN is from LOW to LOW + SPAN, exit SOURCE
# becomes exit TARGET. A test by set has the place of its set, negated and less 1, as its LOW.
COLUMN, LOW, SPAN, SOURCE, TARGET = range(5)
STEP_FIELDS = 5


class Layout(NamedTuple):
    start: np.ndarray  # as in Nodes
    tests: np.ndarray  # int64 by node: `pack_test` or `pack_leaf`
    values: np.ndarray  # as `Nodes.value`
    sets: np.ndarray  # flat
    set_at: np.ndarray  # by node, the first word of its set or 0; empty if there are no sets
    outside_set: Callable[..., Any]
    bits: np.ndarray  # uint8 (SET_BYTES,): 1 << (i % 8)
    steps: np.ndarray  # int32 (n_trees, most exits, STEP_FIELDS)
    exits: np.ndarray  # int32 (n_trees, most exits): their nodes
    exit_values: np.ndarray  # the first value of those that are leaves
    scratch: np.ndarray  # int32 (2, 2 * MAX_EXITS)


@routine
def outside_set(layout: Layout, at: int, codes: Any) -> Any:
    """For a block of codes, whether each is missing from the set that starts at that word."""
    members = load(layout.sets.view(np.uint8), 8 * at, SET_BYTES)
    return look_up(members, codes >> 3) & look_up(load(layout.bits, 0, SET_BYTES), codes & 7) == 0


@inlined
def never_by_set(layout: Layout, at: int, codes: Any) -> Any:
    """Stands in for `outside_set`, which is slow to compile, in a model that has no sets."""
    return codes < 0


def make_layout(
    start: np.ndarray, tests: np.ndarray, values: np.ndarray, sets: np.ndarray, set_at: np.ndarray
) -> Layout:
    """Each tree still needs `plan_sweep`."""
    shape = len(start) - 1, min(int(np.diff(start).max()) // 2 + 1, MAX_EXITS)
    steps = np.empty((*shape, STEP_FIELDS), dtype=np.int32)
    scratch = np.empty((2, 2 * MAX_EXITS), dtype=np.int32)
    by_set = outside_set if len(set_at) else never_by_set
    bits = np.uint8(1) << (np.arange(SET_BYTES, dtype=np.uint8) % 8)
    exits = np.empty(shape, np.int32), np.empty(shape)
    return Layout(start, tests, values, sets, set_at, by_set, bits, steps, *exits, scratch)


def walk_scratch(n_threads: int, n_rows: int) -> np.ndarray:
    """For each thread: the rows' leaves, and the rows that are still walking with their nodes."""
    return np.empty((n_threads, 3, n_rows), dtype=np.uint32)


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
    n_exits, first_exit = layout.scratch[0], layout.scratch[1]
    for node in range(n_top - 1, -1, -1):
        test = layout.tests[root + node]
        left = unpack_test(test)[3]
        n_exits[node] = 1 if test & LEAF_BIT or left >= n_top else n_exits[left] + n_exits[left + 1]
    first_exit[0] = 0
    for node in range(n_top):
        column, low, span, left = unpack_test(layout.tests[root + node])
        if n_exits[node] == 1:
            layout.exits[tree, first_exit[node]] = node
            if layout.tests[root + node] & LEAF_BIT:
                layout.exit_values[tree, first_exit[node]] = layout.values[left, 0]
            continue
        first_exit[left] = first_exit[node]
        first_exit[left + 1] = first_exit[node] + n_exits[left]
        step = layout.steps[tree, left // 2]
        step[COLUMN] = column
        step[LOW] = -1 - layout.set_at[root + node] if low + span == SET_HIGH else low
        step[SPAN] = span
        step[SOURCE] = first_exit[node]
        step[TARGET] = first_exit[left + 1]


@routine
def sweep(
    layout: Layout, tree: int, columns: np.ndarray, offset: int, n_rows: int, exits: np.ndarray
) -> None:
    """Find the exits of the rows whose codes are at columns[:, offset:], in whole blocks."""
    steps, stride = layout.steps[tree], columns.shape[1]
    for block in range(0, n_rows, BLOCK):
        reached = splat(np.uint8(0), BLOCK)
        for at in range(0, n_steps_of(layout, tree) * STEP_FIELDS, STEP_FIELDS):
            codes = load(columns, get(steps, at + COLUMN) * stride + offset + block, BLOCK)
            low = get(steps, at + LOW)
            # Bytes wrap around, so one comparison tests both ends of the range.
            goes_right = codes - low > get(steps, at + SPAN)
            if low < 0:
                goes_right = layout.outside_set(layout, -1 - low, codes)
            moves = goes_right & (reached == get(steps, at + SOURCE))
            reached = where(moves, get(steps, at + TARGET), reached)
        put(exits, block, reached)


@routine
def find_leaves(
    layout: Layout, tree: int, columns: np.ndarray, offset: int, n_rows: int, scratch: np.ndarray
) -> None:
    """Leave each row's leaf, counted from the root, in scratch[0]."""
    leaves, rows, nodes = scratch[0], scratch[1], scratch[2]
    tests, stride = layout.tests[layout.start[tree] : layout.start[tree + 1]], columns.shape[1]
    exits, set_at = rows.view(np.uint8), layout.set_at[layout.start[tree] :]
    sweep(layout, tree, columns, offset, n_rows, exits)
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
                    child = where(low + span == SET_HIGH, left + 1 - is_in_set(word, code), child)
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
    layout: Layout,
    tree: int,
    columns: np.ndarray,
    offset: int,
    n_rows: int,
    raw: np.ndarray,
    begin: int,
    scratch: np.ndarray,
) -> None:
    """Add a tree to raw[:, begin:], for the rows whose codes are at columns[:, offset:]."""
    root, width = layout.start[tree], layout.values.shape[1]
    if width == 1 and layout.start[tree + 1] - root < 2 * MAX_EXITS:
        values, exits = layout.exit_values[tree], scratch[0].view(np.uint8)
        sweep(layout, tree, columns, offset, n_rows, exits)
        for row in range(n_rows):
            put(raw, begin + row, get(raw, begin + row) + get(values, get(exits, row)))
        return
    find_leaves(layout, tree, columns, offset, n_rows, scratch)
    value_rows = scratch[0]
    for row in range(n_rows):
        put(value_rows, row, unpack_test(get(layout.tests, root + get(value_rows, row)))[3])
    for output in range(width):
        scores = raw[output]
        for row in range(n_rows):
            value = get(layout.values, get(value_rows, row) * width + output)
            put(scores, begin + row, get(scores, begin + row) + value)
