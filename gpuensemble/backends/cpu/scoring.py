"""Finding the leaves of binned rows, and adding their values to scores.

A tree's first 255 splits are *swept*: each is tested on a whole block of rows at once. Number the
exits of that top part from left to right, and let each row hold the first exit of the subtree it
has reached, 0 at the root. A row is at a node exactly when it holds that node's first exit,
provided that ancestors are tested first. Going left changes nothing; going right sets the right
child's first exit. For the tree ((a, b), c), the steps are "0 becomes 2" and then "0 becomes 1".

Rows whose exit is not a leaf *walk* on, all together and a level at a time.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu import memory
from gpuensemble.backends.cpu.encoding import BLOCK
from gpuensemble.backends.cpu.intrinsics import get, load, put, splat
from gpuensemble.backends.cpu.jit import inlined, routine
from gpuensemble.backends.rules.ops import Number, minimum, where

MAX_EXITS = 256
# Rows that are handled at once: enough to keep a large tree in the cache while they walk it.
MAX_ROWS = 16 * BLOCK

# Fields of a step of a sweep: unless a row's bin in COLUMN is from LOW to LOW + SPAN, exit SOURCE
# becomes exit TARGET.
COLUMN, LOW, SPAN, SOURCE, TARGET = range(5)
STEP_FIELDS = 5


class Layout(NamedTuple):
    start: np.ndarray  # as in Nodes
    tests: np.ndarray  # int64 by node: `pack_test` of a split, 0 at a leaf
    values: np.ndarray  # by node
    steps: np.ndarray  # int32 (n_trees, most exits, STEP_FIELDS)
    exits: np.ndarray  # int32 (n_trees, most exits): their nodes
    exit_values: np.ndarray
    scratch: np.ndarray  # int32 (2, 2 * MAX_EXITS)


def make_layout(start: np.ndarray, tests: np.ndarray, values: np.ndarray) -> Layout:
    """Each tree still needs `plan_sweep`."""
    shape = len(start) - 1, min(int(np.diff(start).max()) // 2 + 1, MAX_EXITS)
    steps = np.empty((*shape, STEP_FIELDS), dtype=np.int32)
    scratch = np.empty((2, 2 * MAX_EXITS), dtype=np.int32)
    return Layout(start, tests, values, steps, np.empty(shape, np.int32), np.empty(shape), scratch)


def walk_scratch(n_threads: int) -> np.ndarray:
    """For each thread: the rows' exits, their nodes, and the rows that are still walking."""
    return memory.empty((n_threads, 3, MAX_ROWS), np.uint32)


@inlined
def pack_test(column: Number, low: Number, high: Number, left: Number) -> Number:
    return (left << 32) | (column << 9) | (low << 8) | (high - low)


@inlined
def unpack_test(test: int) -> tuple[int, int, int, int]:
    """Column, low, high - low, and left."""
    return (test & 0xFFFFFFFF) >> 9, (test >> 8) & 1, test & 0xFF, test >> 32


@inlined
def n_steps_of(layout: Layout, tree: int) -> int:
    return minimum((layout.start[tree + 1] - layout.start[tree]) // 2, MAX_EXITS - 1)


@routine
def plan_sweep(layout: Layout, tree: int) -> None:
    root = layout.start[tree]
    n_top = 2 * n_steps_of(layout, tree) + 1
    n_exits, first_exit = layout.scratch[0], layout.scratch[1]
    for node in range(n_top - 1, -1, -1):
        left = unpack_test(layout.tests[root + node])[3]
        n_exits[node] = n_exits[left] + n_exits[left + 1] if 0 < left < n_top else 1
    first_exit[0] = 0
    for node in range(n_top):
        column, low, span, left = unpack_test(layout.tests[root + node])
        if n_exits[node] == 1:
            layout.exits[tree, first_exit[node]] = node
            layout.exit_values[tree, first_exit[node]] = layout.values[root + node]
            continue
        first_exit[left] = first_exit[node]
        first_exit[left + 1] = first_exit[node] + n_exits[left]
        step = layout.steps[tree, left // 2]
        step[COLUMN] = column
        step[LOW] = low
        step[SPAN] = span
        step[SOURCE] = first_exit[node]
        step[TARGET] = first_exit[left + 1]


@routine
def find_leaves(
    layout: Layout, tree: int, columns: np.ndarray, offset: int, n_rows: int, scratch: np.ndarray
) -> bool:
    """Take the rows whose codes are at columns[:, offset:] down a tree.

    Their exits are left in the bytes of scratch[0]. If the tree goes on below its exits, the answer
    is True, and their leaves are in scratch[1].
    """
    steps, stride, root = layout.steps[tree], columns.shape[1], layout.start[tree]
    exits, nodes, walking = scratch[0].view(np.uint8), scratch[1], scratch[2]
    for block in range(0, n_rows, BLOCK):
        reached = splat(np.uint8(0), BLOCK)
        for at in range(0, n_steps_of(layout, tree) * STEP_FIELDS, STEP_FIELDS):
            codes = load(columns, get(steps, at + COLUMN) * stride + offset + block, BLOCK)
            # Bytes wrap around, so one comparison tests both ends of the range.
            goes_right = codes - get(steps, at + LOW) > get(steps, at + SPAN)
            moves = goes_right & (reached == get(steps, at + SOURCE))
            reached = where(moves, get(steps, at + TARGET), reached)
        put(exits, block, reached)
    if layout.start[tree + 1] - root < 2 * MAX_EXITS:
        return False

    for row in range(n_rows):
        put(nodes, row, get(layout.exits[tree], get(exits, row)))
        put(walking, row, row)
    n_walking = n_rows
    while n_walking > 0:
        n_before = n_walking
        n_walking = 0
        for i in range(n_before):
            row = get(walking, i)
            node = get(nodes, row)
            column, low, span, left = unpack_test(get(layout.tests, root + node))
            code = get(columns, column * stride + offset + row)
            put(nodes, row, where(left > 0, left + (np.uint8(code - low) > span), node))
            put(walking, n_walking, row)
            n_walking += left > 0
    return True


@routine
def add_tree(
    layout: Layout,
    tree: int,
    columns: np.ndarray,
    offset: int,
    scores: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Add a tree to the scores of at most MAX_ROWS rows."""
    if find_leaves(layout, tree, columns, offset, len(scores), scratch):
        values, leaves = layout.values[layout.start[tree] :], scratch[1]
        for row in range(len(scores)):
            put(scores, row, get(scores, row) + get(values, get(leaves, row)))
    else:
        values, exits = layout.exit_values[tree], scratch[0].view(np.uint8)
        for row in range(len(scores)):
            put(scores, row, get(scores, row) + get(values, get(exits, row)))
