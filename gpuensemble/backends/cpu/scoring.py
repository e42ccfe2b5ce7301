"""Adding trees' leaf values to the scores of a block of binned rows.

A tree of up to 256 leaves is *swept*: every node is tested on all rows of the block at once. Number
the leaves from left to right, and let each row hold the first leaf of the subtree it has reached,
0 at the root. A row is at a node exactly when it holds that node's first leaf, provided that
ancestors are tested first. Going left changes nothing; going right sets the right child's first
leaf. With leaves a, b, c under ((a, b), c), the tests are "0 becomes 2" and then "0 becomes 1".

Larger trees are *walked*, all rows a level at a time.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu import memory
from gpuensemble.backends.cpu.encoding import BLOCK
from gpuensemble.backends.cpu.intrinsics import get, load, put, splat
from gpuensemble.backends.cpu.jit import routine
from gpuensemble.backends.rules.ops import to_int, where
from gpuensemble.backends.rules.splits import LAST_BIN, LEAF

MAX_SWEPT_NODES = 2 * 256 - 1

# Fields of a step. Bins from LOW to LOW + SPAN of COLUMN go left. A walk has a step for each node,
# and goes on to node TARGET or TARGET + 1. A sweep has one for each split, and turns SOURCE into
# TARGET.
COLUMN, LOW, SPAN, TARGET, SOURCE = range(5)
STEP_FIELDS = 5


class Layout(NamedTuple):
    """Trees, each from its own `start` on. Values are by node if walked, and by leaf if swept."""

    steps: np.ndarray  # int32 (n_nodes, STEP_FIELDS)
    values: np.ndarray
    scratch: np.ndarray  # (3, MAX_SWEPT_NODES)


def empty_layout(n_nodes: int) -> Layout:
    steps = np.empty((n_nodes, STEP_FIELDS), dtype=np.int32)
    return Layout(steps, np.empty(n_nodes), np.empty((3, MAX_SWEPT_NODES)))


def block_scratch(n_threads: int) -> np.ndarray:
    """For each thread, where the rows of a block stand."""
    return memory.empty((n_threads, BLOCK), np.int32)


@routine
def finish_layout(layout: Layout, start: int, n_nodes: int) -> None:
    """Prepare a tree whose steps and values were written by node, with COLUMN == LEAF at leaves."""
    steps, values = layout.steps[start:], layout.values[start:]
    if n_nodes > MAX_SWEPT_NODES:
        for node in range(n_nodes):
            if steps[node, COLUMN] == LEAF:  # every bin "goes left", to the leaf itself
                steps[node, COLUMN] = 0
                steps[node, LOW] = 0
                steps[node, SPAN] = LAST_BIN
                steps[node, TARGET] = node
        return
    n_leaves, first_leaf, by_node = layout.scratch[0], layout.scratch[1], layout.scratch[2]
    for node in range(n_nodes - 1, -1, -1):
        left = steps[node, TARGET]
        n_leaves[node] = 1.0 if steps[node, COLUMN] == LEAF else n_leaves[left] + n_leaves[left + 1]
        by_node[node] = values[node]
    first_leaf[0] = 0
    n_steps = 0
    for node in range(n_nodes):
        if steps[node, COLUMN] == LEAF:
            values[to_int(first_leaf[node])] = by_node[node]
            continue
        left = steps[node, TARGET]
        first_leaf[left] = first_leaf[node]
        first_leaf[left + 1] = first_leaf[node] + n_leaves[left]
        for field in range(TARGET):
            steps[n_steps, field] = steps[node, field]
        steps[n_steps, SOURCE] = first_leaf[node]
        steps[n_steps, TARGET] = first_leaf[left + 1]
        n_steps += 1


@routine
def add_tree(
    layout: Layout,
    start: int,
    n_nodes: int,
    columns: np.ndarray,
    offset: int,
    scores: np.ndarray,
    places: np.ndarray,
) -> None:
    """Add a tree to `scores`, for the at most BLOCK rows whose codes are at columns[:, offset:]."""
    steps, values, stride = layout.steps, layout.values, columns.shape[1]
    if n_nodes <= MAX_SWEPT_NODES:
        leaf = splat(np.uint8(0), BLOCK)
        for step in range(start, start + n_nodes // 2):
            at = step * STEP_FIELDS
            codes = load(columns, get(steps, at + COLUMN) * stride + offset, BLOCK)
            # Bytes wrap around, so one comparison tests both ends of the range.
            goes_right = codes - get(steps, at + LOW) > get(steps, at + SPAN)
            leaf = where(
                (leaf == get(steps, at + SOURCE)) & goes_right, get(steps, at + TARGET), leaf
            )
        leaves = places.view(np.uint8)
        put(leaves, 0, leaf)
        for row in range(len(scores)):
            put(scores, row, get(scores, row) + get(values, start + get(leaves, row)))
        return
    for row in range(len(scores)):
        put(places, row, 0)
    moved = 1
    while moved:
        moved = 0
        for row in range(len(scores)):
            node = get(places, row)
            at = (start + node) * STEP_FIELDS
            code = get(columns, get(steps, at + COLUMN) * stride + offset + row)
            right = np.uint8(code - get(steps, at + LOW)) > get(steps, at + SPAN)
            child = get(steps, at + TARGET) + right
            put(places, row, child)
            moved |= child ^ node
    for row in range(len(scores)):
        put(scores, row, get(scores, row) + get(values, start + get(places, row)))
