"""Finding the leaves of binned rows, and adding their values to raw scores.

A tree's first 255 splits are its *top*, which `bitvectors.py` evaluates. Rows whose leaf of the top
is a split of the whole tree then go on together, a level at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Int
from gpuensemble.backends.cpu.binning.columns import BLOCK
from gpuensemble.backends.cpu.predict import bitvectors
from gpuensemble.backends.cpu.predict.bitvectors import BITMAP_ROWS, MAX_TOP_LEAVES
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.rules.ops import minimum, where
from gpuensemble.backends.rules.splits import is_in_bitset

# Levels that rows descend between two checks for those that have reached a leaf.
STRIDE = 4
# In a packed split, the bit that marks a leaf. The column lies below it.
LEAF_BIT = 1 << 31
# A range of bins that cannot occur marks a split by a category bitset.
BITSET_LOW, BITSET_HIGH = 1, 256


class BinnedTrees(NamedTuple):
    start: np.ndarray  # as in `Nodes`
    splits: np.ndarray  # int64 by node: `pack_split` or `pack_leaf`
    values: np.ndarray  # as `Nodes.value`
    bitsets: np.ndarray  # flat
    bitset_at: np.ndarray  # by node, the first word of its bitset or 0; empty if there are none
    outside_bitset: Callable[..., Int]
    steps: np.ndarray  # int32 (n_trees, most top leaves, STEP_FIELDS)
    top_leaves: np.ndarray  # int32 (n_trees, most top leaves): their nodes
    top_values: np.ndarray  # the first value of those that are leaves of the whole tree
    depth_below: np.ndarray  # by tree: its levels of splits below the top
    scratch: np.ndarray  # int32 (2 * MAX_TOP_LEAVES,)


class Scratch(NamedTuple):
    """Each array has a line for each thread."""

    top_leaves: np.ndarray  # uint8 (n_threads, trees of a batch, rows)
    indexes: np.ndarray  # int8, as in `bitvectors`; the lines may be empty
    bitmaps: np.ndarray  # int8
    paths: np.ndarray  # uint32 (n_threads, 3, rows): leaves, the rows yet to reach one, their nodes


class BinnedRows(NamedTuple):
    """A task's rows, whose bin indices are at columns[:, offset:] in whole blocks."""

    columns: np.ndarray
    offset: int
    n_rows: int
    scratch: Scratch
    thread: int


def make_trees(
    start: np.ndarray, splits: np.ndarray, values: np.ndarray, bitsets: np.ndarray, at: np.ndarray
) -> BinnedTrees:
    """Each tree still needs `plan_top`."""
    shape = len(start) - 1, min(int(np.diff(start).max()) // 2 + 1, MAX_TOP_LEAVES)
    outside = bitvectors.outside_bitset if len(at) else bitvectors.without_bitsets
    steps = np.empty((*shape, bitvectors.STEP_FIELDS), dtype=np.int32)
    top = np.empty(shape, np.int32), np.empty(shape), np.empty(shape[0], np.int64)
    scratch = np.empty(2 * MAX_TOP_LEAVES, dtype=np.int32)
    return BinnedTrees(start, splits, values, bitsets, at, outside, steps, *top, scratch)


def make_scratch(n_threads: int, n_rows: int, n_trees: int = 1, n_indexed: int = 0) -> Record:
    """For tasks of that many rows, and batches of trees with an index of that many columns."""
    scratch = Scratch(
        top_leaves=buffers.empty((n_threads, n_trees, n_rows + -n_rows % BITMAP_ROWS), np.uint8),
        indexes=buffers.empty((n_threads, n_indexed * bitvectors.INDEX_BYTES), np.int8),
        bitmaps=buffers.empty((n_threads, MAX_TOP_LEAVES * bitvectors.BITMAP), np.int8),
        paths=np.empty((n_threads, 3, n_rows), dtype=np.uint32),
    )
    return Record(scratch)


def pack_leaf(value_row: Int) -> Int:
    return (value_row << 32) | LEAF_BIT


def pack_split(column: Int, low: Int, high: Int, left: Int) -> Int:
    return (left << 32) | (column << 9) | (low << 8) | (high - low)


def unpack_split(split: int) -> tuple[int, int, int, int]:
    """Column, low, high - low, and left. At a leaf, three zeros and its row of values."""
    return (split & (LEAF_BIT - 1)) >> 9, (split >> 8) & 1, split & 0xFF, split >> 32


def n_top_splits(trees: BinnedTrees, tree: int) -> int:
    return minimum((trees.start[tree + 1] - trees.start[tree]) // 2, MAX_TOP_LEAVES - 1)


@routine
def plan_top(trees: BinnedTrees, tree: int) -> None:
    root, n_top, slot_of = trees.start[tree], 2 * n_top_splits(trees, tree) + 1, trees.scratch
    slot_of[0] = 0
    for node in range(n_top):
        split, own = trees.splits[root + node], slot_of[node]
        column, low, span, left = unpack_split(split)
        if split & LEAF_BIT or left >= n_top:
            trees.top_leaves[tree, own] = node
            if split & LEAF_BIT:
                trees.top_values[tree, own] = trees.values[left, 0]
            continue
        slot_of[left] = own
        slot_of[left + 1] = left // 2 + 1
        step = trees.steps[tree, left // 2]
        bitvectors.write_step(step, own, column, low, low + span)
        if low + span == BITSET_HIGH:
            step[bitvectors.OFFSET] = -1 - trees.bitset_at[root + node]
    # The children of the nodes before `reached` are those before `following`.
    depth, reached, following = 0, n_top, n_top
    for node in range(trees.start[tree + 1] - root):
        if node == reached:
            depth, reached = depth + 1, following
        if not get(trees.splits, root + node) & LEAF_BIT:
            following = (get(trees.splits, root + node) >> 32) + 2
    trees.depth_below[tree] = depth


@routine
def find_top_leaves(trees: BinnedTrees, first: int, stop: int, task: BinnedRows) -> None:
    """Evaluate the tops of a batch of trees. The functions below take any of them, and `first`."""
    columns, scratch = task.columns.view(np.int8), task.scratch
    index, bitmaps = scratch.indexes[task.thread], scratch.bitmaps[task.thread]
    outside, bitsets = trees.outside_bitset, trees.bitsets
    for row in range(0, task.n_rows, BITMAP_ROWS):
        # A last block that has no second half reads its first twice.
        halves = task.offset + row, task.offset + row + where(row + BLOCK < task.n_rows, BLOCK, 0)
        bitvectors.fill_index(columns, halves, index, bitmaps)
        for tree in range(first, stop):
            out = scratch.top_leaves[task.thread, tree - first][row:].view(np.int8)
            steps = trees.steps[tree][: n_top_splits(trees, tree)]
            bitvectors.evaluate_top(outside, bitsets, steps, columns, halves, index, bitmaps, out)


def descend(trees: BinnedTrees, tree: tuple, node: int, columns: np.ndarray, row: int) -> int:
    """The child that a row goes to, or the node itself if it is a leaf."""
    splits, bitset_at = tree
    split = get(splits, node)
    column, low, span, left = unpack_split(split)
    bin_index = get(columns, column * columns.shape[1] + row)
    child = left + (np.uint8(bin_index - low) > span)
    if len(bitset_at) > 0:
        word = get(trees.bitsets, get(bitset_at, node) + (bin_index >> 6))
        child = where(low + span == BITSET_HIGH, left + 1 - is_in_bitset(word, bin_index), child)
    return where(split & LEAF_BIT != 0, node, child)


@routine
def find_leaves(trees: BinnedTrees, first: int, tree: int, task: BinnedRows) -> None:
    """Leave each row's leaf, counted from the root, in the thread's first line of `paths`."""
    paths, root, depth = task.scratch.paths[task.thread], trees.start[tree], trees.depth_below[tree]
    leaves, rows, nodes, n_rows = paths[0], paths[1], paths[2], task.n_rows
    splits, columns, offset = trees.splits[root:], task.columns, task.offset
    own = splits, trees.bitset_at[root:]
    top_nodes, reached = trees.top_leaves[tree], task.scratch.top_leaves[task.thread, tree - first]
    for row in range(n_rows):
        put(leaves, row, get(top_nodes, get(reached, row)))
    # No load here waits for another row's, so the cache misses of many rows overlap.
    for _ in range(minimum(depth, STRIDE)):
        for row in range(n_rows):
            put(leaves, row, descend(trees, own, get(leaves, row), columns, offset + row))
    n_left = 0
    for row in range(n_rows if depth > STRIDE else 0):
        node = get(leaves, row)
        put(rows, n_left, row)
        put(nodes, n_left, node)
        n_left += get(splits, node) & LEAF_BIT == 0
    while n_left > 0:
        for _ in range(STRIDE):
            for i in range(n_left):
                put(nodes, i, descend(trees, own, get(nodes, i), columns, offset + get(rows, i)))
        n_before, n_left = n_left, 0
        for i in range(n_before):
            row, node = get(rows, i), get(nodes, i)
            put(leaves, row, node)
            put(rows, n_left, row)
            put(nodes, n_left, node)
            n_left += get(splits, node) & LEAF_BIT == 0


def write_leaves(
    trees: BinnedTrees, first: int, tree: int, task: BinnedRows, out: np.ndarray, begin: int
) -> None:
    """Write the rows' leaves to out[0, begin:]."""
    find_leaves(trees, first, tree, task)
    for row in range(task.n_rows):
        put(out, begin + row, get(task.scratch.paths[task.thread], row))


@routine
def add_tree(
    trees: BinnedTrees, first: int, tree: int, task: BinnedRows, raw: np.ndarray, begin: int
) -> None:
    """Add a tree to raw[:, begin:]."""
    splits, width, n_rows = trees.splits[trees.start[tree] :], trees.values.shape[1], task.n_rows
    if width == 1 and trees.depth_below[tree] == 0:
        values, reached = trees.top_values[tree], task.scratch.top_leaves[task.thread, tree - first]
        for row in range(n_rows):
            put(raw, begin + row, get(raw, begin + row) + get(values, get(reached, row)))
        return
    find_leaves(trees, first, tree, task)
    value_at = task.scratch.paths[task.thread, 0]
    for row in range(n_rows):
        value_row = unpack_split(get(splits, get(value_at, row)))[3]
        put(value_at, row, value_row)
        put(raw, begin + row, get(raw, begin + row) + get(trees.values, value_row * width))
    for output in range(1, width):
        scores = raw[output]
        for row in range(n_rows):
            value = get(trees.values, get(value_at, row) * width + output)
            put(scores, begin + row, get(scores, begin + row) + value)
