"""Prediction: a thread takes its row through the trees in order.

Leaves of one value are added on the way. For wider ones the traversal only notes the leaves, and a
second kernel takes a thread for each raw score.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import (
    Array,
    FloatPointer,
    IntPointer,
)
from gpuensemble.backends.cuda.pointwise import Scores
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import Kernel, dynamic_shared, kernel, thread_index
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime.matrix import Matrix, cell, dtype_of, matrix_of, round_down
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.splits import bitset_bin, is_in_bitset, value_goes_left

THREADS = 256
# A node's link is one int64, negative at a leaf. From the top: column, `left`, missing left.
COLUMN_SHIFT = 32
LEFT_MASK = (1 << 31) - 1
# Pairs of row and tree whose leaves are noted at once, and the most of the free memory they take.
BATCH_LEAVES = 1 << 26
LEAVES_FRACTION = 1 / 4


class DeviceTrees(NamedTuple):
    start: IntPointer  # as in `Nodes`, like `output` and `value`
    output: IntPointer
    value: FloatPointer
    width: int
    links: IntPointer
    thresholds: FloatPointer  # of the dtype of X
    # The features that the trees use, if each thread first copies them to shared memory. A link's
    # column is then a position among these.
    staged: IntPointer | None
    n_staged: int
    sets: IntPointer | None  # as in `Nodes`; None if no split has a bitset, like the next
    bitset_row: IntPointer
    n_words: int  # of a bitset


class CudaPredictor:
    def __init__(self, gpu: Gpu, nodes: Nodes) -> None:
        self._gpu, self._nodes = gpu, nodes
        self._trees: dict[np.dtype, tuple[DeviceTrees, Callable[[], None]]] = {}

    def add(self, backend: Backend, X: Array, raw: Array, first: int, stop: int) -> None:
        trees = self.trees_for(dtype_of(X))
        if trees.width == 1:
            if first < stop:
                self._traverse(add_leaf_values, X, raw, first, stop)
            return
        n_leaves = min(BATCH_LEAVES, int(self._gpu.free_bytes() * LEAVES_FRACTION) // 4)
        batch = max(n_leaves // X.shape[0], 1)
        for begin in range(first, stop, batch):
            end = min(begin + batch, stop)
            leaves = self.leaves(backend, X, begin, end)
            scores = Scores(raw, *raw.shape)
            launch_over(self._gpu, add_leaf_vectors, raw.size, trees, leaves, scores)(begin, end)

    def leaves(self, backend: Backend, X: Array, first: int, stop: int) -> Array:
        xp = backend.xp
        out = xp.empty((X.shape[0], stop - first), dtype=xp.int32, device=backend.device)
        self._traverse(write_leaves, X, out, first, stop)
        return out

    def trees_for(self, dtype: np.dtype) -> DeviceTrees:
        """The trees on the device, for values of that dtype."""
        if dtype not in self._trees:
            self._trees[dtype] = self._lay_out(dtype), self._gpu.record()
        trees, wait_for_upload = self._trees[dtype]
        wait_for_upload()  # it may be under way on another thread's stream
        return trees

    def _traverse(self, traversal: Kernel, X: Array, *arguments: object) -> None:
        trees = self.trees_for(dtype_of(X))
        n_blocks, rows = -(-X.shape[0] // THREADS), matrix_of(self._gpu, X)
        size = trees.n_staged * THREADS * dtype_of(X).itemsize
        Launch(self._gpu, traversal, n_blocks, trees, rows, *arguments, shared_bytes=size)()

    def _lay_out(self, dtype: np.dtype) -> DeviceTrees:
        nodes, upload = self._nodes, self._gpu.upload
        inner, column = ~nodes.is_leaf, nodes.feature.astype(np.int64)
        used = np.flatnonzero(np.bincount(column[inner]))
        # Two blocks should fit on a processor, with some cache left for the nodes.
        fits = len(used) * THREADS * dtype.itemsize <= self._gpu.capacity.shared_bytes // 2
        if fits:
            column[inner] = np.searchsorted(used, column[inner])
        links = (column << COLUMN_SHIFT) + (nodes.left.astype(np.int64) << 1) + nodes.missing_left
        return DeviceTrees(
            start=upload(nodes.start),
            output=upload(nodes.output),
            value=upload(np.ascontiguousarray(nodes.value)),
            width=nodes.value.shape[1],
            links=upload(links),
            thresholds=upload(round_down(nodes.threshold, dtype)),
            staged=upload(used) if fits else None,
            n_staged=len(used) if fits else 0,
            sets=upload(np.ascontiguousarray(nodes.sets)) if len(nodes.sets) else None,
            bitset_row=upload(nodes.bitset_row) if len(nodes.sets) else None,
            n_words=nodes.sets.shape[1],
        )


def take_row(trees: DeviceTrees, X: Matrix, row: int) -> Matrix:
    """A matrix whose first row has the values that the links refer to."""
    if trees.staged is not None:
        return stage_row(trees.staged, trees.n_staged, X, row)
    if X.indptr is None:
        return Matrix(
            X.origin + row * X.row_step, 1, X.n_columns, 0, X.column_step, None, None, None
        )
    return Matrix(X.origin, 1, X.n_columns, 0, 0, X.indices, X.indptr + row, X.unstored)


def stage_row(features: IntPointer, n_features: int, X: Matrix, row: int) -> Matrix:
    # Each thread has a bank to itself, whichever columns the lanes of its warp ask for.
    own = dynamic_shared(X.origin) + thread_index()
    for position in range(n_features):
        own[position * THREADS] = cell(X, row, features[position])
    return Matrix(own, 1, n_features, 0, THREADS, None, None, None)


def find_leaf(trees: DeviceTrees, root: int, values: Matrix) -> int:
    """The leaf that a row reaches, counted from the root."""
    links = trees.links + root
    thresholds = trees.thresholds + root
    node = 0
    link = links[0]
    while link >= 0:
        value = cell(values, 0, link >> COLUMN_SHIFT)
        is_left = value_goes_left(value, thresholds[node], link & 1 != 0)
        if trees.sets is not None:
            bitset = trees.bitset_row[root + node]
            if bitset >= 0:
                bin_index = bitset_bin(to_float(value), trees.n_words)
                is_left = is_in_bitset(
                    trees.sets[bitset * trees.n_words + (bin_index >> 6)], bin_index
                )
        node = ((link >> 1) & LEFT_MASK) + (not is_left)
        link = links[node]
    return node


def value_row(trees: DeviceTrees, leaf: int) -> int:
    return (trees.links[leaf] >> 1) & LEFT_MASK


@kernel(threads=THREADS)
def add_leaf_values(
    trees: DeviceTrees, X: Matrix, raw: FloatPointer, first: int, stop: int
) -> None:
    row = grid_index()
    if row >= X.n_rows:
        return
    values = take_row(trees, X, row)
    # The score stays in a register for as long as the trees are of one output.
    output = trees.output[first]
    score = raw[output * X.n_rows + row]
    for tree in range(first, stop):
        if trees.output[tree] != output:
            raw[output * X.n_rows + row] = score
            output = trees.output[tree]
            score = raw[output * X.n_rows + row]
        root = trees.start[tree]
        score += trees.value[value_row(trees, root + find_leaf(trees, root, values))]
    raw[output * X.n_rows + row] = score


@kernel(threads=THREADS)
def write_leaves(trees: DeviceTrees, X: Matrix, out: IntPointer, first: int, stop: int) -> None:
    row = grid_index()
    if row >= X.n_rows:
        return
    values = take_row(trees, X, row)
    for tree in range(first, stop):
        out[row * (stop - first) + tree - first] = find_leaf(trees, trees.start[tree], values)


@kernel(threads=THREADS)
def add_leaf_vectors(
    trees: DeviceTrees, leaves: IntPointer, scores: Scores, first: int, stop: int
) -> None:
    """Neighbouring threads take one row's outputs, so they read neighbouring values of a leaf."""
    for item in range(grid_index(), scores.n_rows * scores.n_outputs, grid_size()):
        row = item // scores.n_outputs
        output = item - row * scores.n_outputs
        score = scores.raw[output * scores.n_rows + row]
        for tree in range(first, stop):
            offset = output - trees.output[tree]
            if offset >= 0 and offset < trees.width:
                leaf = trees.start[tree] + leaves[row * (stop - first) + tree - first]
                score += trees.value[value_row(trees, leaf) * trees.width + offset]
        scores.raw[output * scores.n_rows + row] = score
