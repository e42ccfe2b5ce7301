"""Tree traversal on raw feature values, for rows that are too few or too wide to be worth binning.

Many paths, each of one row through one tree, advance side by side, a level at a time. So no load
waits for another path's, and nothing branches on the data.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import FloatPointer
from gpuensemble.backends.cpu.predict.thresholds import is_categorical
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, keep_scalar, on_stack, prefetch, put
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, to_int, where
from gpuensemble.backends.rules.splits import LEAF, bitset_bin, is_in_bitset, value_goes_left

PATHS = 256
# Levels between two checks for paths that have reached a leaf.
STRIDE = 2
# Small trees share each trip to memory for a row, and many rows share those for a large tree.
NODES_TOGETHER, TREES_TOGETHER = 4096, 32

# A packed node has these two uint32, and then its threshold. The test is twice the feature, plus 1
# if missing values go left. The jump leads to the left child. A leaf sends everything left, with a
# jump of 0.
TEST, JUMP = 0, 1


class PackedTrees(NamedTuple):
    nodes: Nodes
    packed: np.ndarray  # float64 (n_nodes, 2)
    goes_left: Callable[..., bool]
    min_depth: int  # of the largest tree
    n_together: int  # trees that a row goes down before the next row's turn


class Traversal(NamedTuple):
    trees: PackedTrees
    X: FloatPointer  # borrowed, or a packed sparse matrix
    value_at: Callable[..., float]
    fetch_row: Callable[..., None]
    finish: Callable[..., None]  # `add_values` or `write_leaves`
    link: Callable[..., object]  # applied to all of `out` at the end of a task
    baseline: FloatPointer  # borrowed: what `out` starts from, unless it is empty
    out: FloatPointer  # borrowed and C-contiguous: (n_outputs or n_trees, n_rows)
    first: int
    stop: int
    rows_per_task: int


@Kernel
def pack_nodes(trees: PackedTrees, task: int, thread: int) -> int:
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


def pack_trees(nodes: Nodes) -> Record[PackedTrees]:
    packed = buffers.empty((len(nodes.feature), 2), np.float64)
    size = int(np.diff(nodes.start).max())
    n_together = min(max(NODES_TOGETHER // size, 1), TREES_TOGETHER)
    goes_left = by_any_split if len(nodes.sets) else by_threshold
    trees = Record(PackedTrees(nodes, packed, goes_left, size.bit_length() - 1, n_together))
    pack_nodes(trees)()
    return trees


def part_of(trees: PackedTrees, node: int, part: int) -> int:
    return to_int(get(trees.packed.view(np.uint32), 4 * node + part))


def by_threshold(trees: PackedTrees, node: int, value: float) -> bool:
    missing_left = part_of(trees, node, TEST) & 1 == 1
    return value_goes_left(value, get(trees.packed, 2 * node + 1), missing_left)


def has_bitset(trees: PackedTrees, node: int) -> bool:
    feature = part_of(trees, node, TEST) >> 1
    return is_categorical(trees.nodes, feature) and part_of(trees, node, JUMP) > 0


def by_any_split(trees: PackedTrees, node: int, value: float) -> bool:
    if has_bitset(trees, node):
        bin_index = bitset_bin(to_float(value), trees.nodes.sets.shape[1])
        bitset = to_int(get(trees.packed, 2 * node + 1))
        return is_in_bitset(trees.nodes.sets[bitset, bin_index >> 6], bin_index)
    return by_threshold(trees, node, value)


def dense_value(X: np.ndarray, row: int, feature: int) -> float:
    return X[np.uint64(row), np.uint64(feature)]


def fetch_dense_row(X: np.ndarray, row: int, n_reads: int) -> None:
    """Prefetch a contiguous row, if it has fewer cache lines than will be read from it."""
    per_line = buffers.CACHE_LINE // X.itemsize
    if X.strides[1] == X.itemsize and X.shape[1] <= n_reads * per_line and row < len(X):
        for column in range(0, X.shape[1], per_line):
            prefetch(X[row], column)


def fetch_nothing(X: object, row: int, n_reads: int) -> None:
    pass


def step(job: Traversal, node: int, row: int) -> int:
    keep_scalar()
    trees = job.trees
    value = job.value_at(job.X, row, part_of(trees, node, TEST) >> 1)
    return node + part_of(trees, node, JUMP) + 1 - trees.goes_left(trees, node, value)


def find_leaves(
    job: Traversal, first: int, stop: int, begin: int, end: int, at: np.ndarray
) -> None:
    """Write to `at` the table's index of some rows' leaves in some trees, row by row."""
    rows, unfinished = on_stack(np.int64, PATHS), on_stack(np.int64, PATHS)
    n_paths = 0
    for row in range(begin, end):
        if first == job.first:
            job.fetch_row(job.X, row + end - begin, job.stop - first)
        for tree in range(first, stop):
            put(at, n_paths, step(job, get(job.trees.nodes.start, tree), row))
            put(rows, n_paths, row)
            n_paths += 1
    for _ in range(1, job.trees.min_depth):
        for path in range(n_paths):
            put(at, path, step(job, get(at, path), get(rows, path)))
    n_left = 0
    for path in range(n_paths):
        put(unfinished, n_left, path)
        n_left += part_of(job.trees, get(at, path), JUMP) > 0
    while n_left > 0:
        for _ in range(STRIDE):
            for i in range(n_left):
                path = get(unfinished, i)
                put(at, path, step(job, get(at, path), get(rows, path)))
        n_before, n_left = n_left, 0
        for i in range(n_before):
            path = get(unfinished, i)
            put(unfinished, n_left, path)
            n_left += part_of(job.trees, get(at, path), JUMP) > 0


def add_values(job: Traversal, tree: int, row: int, leaf: int) -> None:
    nodes, n_rows = job.trees.nodes, job.out.shape[1]
    width, at = nodes.value.shape[1], get(nodes.output, tree) * n_rows + row
    value_at = get(nodes.left, leaf) * width
    put(job.out, at, get(job.out, at) + get(nodes.value, value_at))
    channel = 1
    while channel < width:
        at += n_rows
        put(job.out, at, get(job.out, at) + get(nodes.value, value_at + channel))
        channel += 1


def write_leaves(job: Traversal, tree: int, row: int, leaf: int) -> None:
    node = leaf - get(job.trees.nodes.start, tree)
    put(job.out, (tree - job.first) * job.out.shape[1] + row, node)


def no_link(raw: np.ndarray) -> None:
    pass


@Kernel
def traverse_rows(job: Traversal, task: int, thread: int) -> int:
    leaves, first_row = on_stack(np.int64, PATHS), task * job.rows_per_task
    last_row = minimum(first_row + job.rows_per_task, job.out.shape[1])
    for output in range(len(job.baseline)):
        for row in range(first_row, last_row):
            put(job.out, output * job.out.shape[1] + row, job.baseline[output])
    n_trees = maximum(PATHS // maximum(last_row - first_row, 1), job.trees.n_together)
    for first in range(job.first, job.stop, n_trees):
        stop = minimum(first + n_trees, job.stop)
        n_rows = PATHS // (stop - first)
        for begin in range(first_row, last_row, n_rows):
            end = minimum(begin + n_rows, last_row)
            find_leaves(job, first, stop, begin, end, leaves)
            path = 0
            for row in range(begin, end):
                for tree in range(first, stop):
                    job.finish(job, tree, row, get(leaves, path))
                    path += 1
    job.link(job.out)
    return 0
