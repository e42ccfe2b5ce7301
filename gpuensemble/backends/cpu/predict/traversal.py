"""Rows that walk down the trees by their own values, where binning them would not pay.

A *walker* is a pair of a row and a tree. Many move side by side, a level at a time, so that no load
waits on another walker's and nothing branches on the data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.predict.thresholds import is_by_set
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, keep_scalar, on_stack, put
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, to_int, where
from gpuensemble.backends.rules.splits import LEAF, category_bin, is_in_bitset, value_goes_left

WALKERS = 256
# Levels between two checks for walkers that have arrived.
STRIDE = 2
# Small trees share each trip to memory for a row, and many rows share those for a large tree.
NODES_TOGETHER, TREES_TOGETHER = 2048, 32

# A packed node has these two uint32, and then its threshold. The test is twice the feature, and 1
# more if missing values go left. The jump leads to the left child. A leaf sends everything there,
# with a jump of 0.
TEST, JUMP = 0, 1


class Trees(NamedTuple):
    nodes: Any
    packed: np.ndarray  # float64 (n_nodes, 2)
    goes_left: Callable[..., Any]
    least_depth: int  # of the largest tree
    n_together: int  # trees that a row goes down before the next row's turn


class Walk(NamedTuple):
    trees: Any
    X: Any  # borrowed, or a packed Sparse
    value_at: Callable[..., Any]
    finish: Callable[..., Any]  # `add_values` or `write_leaves`
    link: Callable[..., Any]  # applied to all of `out` at the end of a task
    baseline: Any  # borrowed: what `out` starts from, unless it is empty
    out: Any  # borrowed and C-contiguous: (n_outputs or n_trees, n_rows)
    first: int
    stop: int
    rows_per_task: int


@Kernel
def pack_nodes(trees: Trees, task: int, thread: int) -> int:
    nodes, parts = trees.nodes, trees.packed.view(np.uint32)
    for tree in range(len(nodes.output)):
        root = get(nodes.start, tree)
        for node in range(root, get(nodes.start, tree + 1)):
            is_leaf = get(nodes.feature, node) == LEAF
            test = 2 * get(nodes.feature, node) + get(nodes.missing_left.view(np.uint8), node)
            put(parts, 4 * node + TEST, where(is_leaf, 1, test))
            put(parts, 4 * node + JUMP, where(is_leaf, 0, root + get(nodes.left, node) - node))
            put(trees.packed, 2 * node + 1, where(is_leaf, np.inf, get(nodes.threshold, node)))
    return 0


def pack_trees(nodes: Nodes, table: Record) -> Record:
    """`table` is the record of `nodes`."""
    packed = buffers.empty((len(nodes.feature), 2), np.float64)
    size = int(np.diff(nodes.start).max())
    n_together = min(max(NODES_TOGETHER // size, 1), TREES_TOGETHER)
    goes_left = by_any_test if len(nodes.sets) else by_threshold
    trees = Record(Trees(table, packed, goes_left, size.bit_length() - 1, n_together))
    pack_nodes(trees)()
    return trees


@inlined
def part_of(trees: Trees, node: int, part: int) -> int:
    return to_int(get(trees.packed.view(np.uint32), 4 * node + part))


@inlined
def by_threshold(trees: Trees, node: int, value: float) -> bool:
    missing_left = part_of(trees, node, TEST) & 1 == 1
    return value_goes_left(value, get(trees.packed, 2 * node + 1), missing_left)


@inlined
def by_any_test(trees: Trees, node: int, value: float) -> bool:
    if is_by_set(trees.nodes, part_of(trees, node, TEST) >> 1) and part_of(trees, node, JUMP) > 0:
        code, set_row = category_bin(to_float(value)), to_int(get(trees.packed, 2 * node + 1))
        return is_in_bitset(trees.nodes.sets[set_row, code >> 6], code)
    return by_threshold(trees, node, value)


@inlined
def dense_value(X: np.ndarray, row: int, feature: int) -> float:
    return X[np.uint64(row), np.uint64(feature)]


@inlined
def step(job: Walk, node: int, row: int) -> int:
    keep_scalar()
    trees = job.trees
    value = job.value_at(job.X, row, part_of(trees, node, TEST) >> 1)
    return node + part_of(trees, node, JUMP) + 1 - trees.goes_left(trees, node, value)


@inlined
def find_leaves(job: Walk, first: int, stop: int, begin: int, end: int, places: np.ndarray) -> None:
    """Write the places in the table of some rows' leaves in some trees, row by row."""
    rows, walking = on_stack(np.int64, WALKERS), on_stack(np.int64, WALKERS)
    n_walkers = 0
    for row in range(begin, end):
        for tree in range(first, stop):
            put(places, n_walkers, step(job, get(job.trees.nodes.start, tree), row))
            put(rows, n_walkers, row)
            n_walkers += 1
    for _ in range(1, job.trees.least_depth):
        for walker in range(n_walkers):
            put(places, walker, step(job, get(places, walker), get(rows, walker)))
    n_walking = 0
    for walker in range(n_walkers):
        put(walking, n_walking, walker)
        n_walking += part_of(job.trees, get(places, walker), JUMP) > 0
    while n_walking > 0:
        for _ in range(STRIDE):
            for i in range(n_walking):
                walker = get(walking, i)
                put(places, walker, step(job, get(places, walker), get(rows, walker)))
        n_before, n_walking = n_walking, 0
        for i in range(n_before):
            walker = get(walking, i)
            put(walking, n_walking, walker)
            n_walking += part_of(job.trees, get(places, walker), JUMP) > 0


@inlined
def add_values(job: Walk, tree: int, row: int, leaf: int) -> None:
    nodes, n_rows = job.trees.nodes, job.out.shape[1]
    width, at = nodes.value.shape[1], get(nodes.output, tree) * n_rows + row
    value_at = get(nodes.left, leaf) * width
    put(job.out, at, get(job.out, at) + get(nodes.value, value_at))
    channel = 1
    while channel < width:
        at += n_rows
        put(job.out, at, get(job.out, at) + get(nodes.value, value_at + channel))
        channel += 1


@inlined
def write_leaves(job: Walk, tree: int, row: int, leaf: int) -> None:
    node = leaf - get(job.trees.nodes.start, tree)
    put(job.out, (tree - job.first) * job.out.shape[1] + row, node)


@Kernel
def walk_rows(job: Walk, task: int, thread: int) -> int:
    leaves, first_row = on_stack(np.int64, WALKERS), task * job.rows_per_task
    last_row = minimum(first_row + job.rows_per_task, job.out.shape[1])
    for output in range(len(job.baseline)):
        for row in range(first_row, last_row):
            put(job.out, output * job.out.shape[1] + row, job.baseline[output])
    n_trees = maximum(WALKERS // maximum(last_row - first_row, 1), job.trees.n_together)
    for first in range(job.first, job.stop, n_trees):
        stop = minimum(first + n_trees, job.stop)
        n_rows = WALKERS // (stop - first)
        for begin in range(first_row, last_row, n_rows):
            end = minimum(begin + n_rows, last_row)
            find_leaves(job, first, stop, begin, end, leaves)
            walker = 0
            for row in range(begin, end):
                for tree in range(first, stop):
                    job.finish(job, tree, row, get(leaves, walker))
                    walker += 1
    job.link(job.out)
    return 0
