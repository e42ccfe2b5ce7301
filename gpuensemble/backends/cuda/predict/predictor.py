"""Prediction: a thread walks its row through the trees in order.

Leaves of one value are added on the way. For wider ones the walk only notes the leaves, and a
second kernel takes a thread for each raw score.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.pointwise import Scores
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import (
    Kernel,
    Pointer,
    dynamic_shared,
    kernel,
    thread_index,
)
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime.matrix import Matrix, cell, dtype_of, matrix_of, round_down
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.splits import (
    BITSET_WORDS,
    LEAF,
    category_bin,
    is_in_bitset,
    value_goes_left,
)

THREADS = 256
# A node's link is one int64, negative at a leaf. From the top: column, `left`, missing left.
COLUMN_SHIFT = 32
LEFT_MASK = (1 << 31) - 1
# Pairs of row and tree whose leaves are noted at once, and the most of the free memory they take.
BATCH_LEAVES = 1 << 26
LEAVES_SHARE = 1 / 4


class Forest(NamedTuple):
    start: Pointer  # as in `Nodes`, like `output` and `value`
    output: Pointer
    value: Pointer
    width: int
    links: Pointer
    thresholds: Pointer  # of the dtype of X
    # The features that the trees use, if each thread first copies them to shared memory. A link's
    # column is then a position among these.
    staged: Pointer | None
    n_staged: int
    sets: Pointer | None  # as in `Nodes`; None if no split has one, like `set_rows`
    set_rows: Pointer  # int32: each node's row of `sets`, or -1


class CudaPredictor:
    def __init__(self, gpu: Gpu, nodes: Nodes) -> None:
        self._gpu, self._nodes = gpu, nodes
        self._forests: dict[np.dtype, tuple[Forest, Callable[[], None]]] = {}

    def add(self, backend: Backend, X: Array, raw: Array, first: int, stop: int) -> None:
        forest = self.forest_for(dtype_of(X))
        if forest.width == 1:
            if first < stop:
                self._walk(add_leaf_values, X, raw, first, stop)
            return
        n_leaves = min(BATCH_LEAVES, int(self._gpu.free_bytes() * LEAVES_SHARE) // 4)
        batch = max(n_leaves // X.shape[0], 1)
        for begin in range(first, stop, batch):
            end = min(begin + batch, stop)
            leaves = self.leaves(backend, X, begin, end)
            scores = Scores(raw, *raw.shape)
            launch_over(self._gpu, add_leaf_vectors, raw.size, forest, leaves, scores)(begin, end)

    def leaves(self, backend: Backend, X: Array, first: int, stop: int) -> Array:
        xp = backend.xp
        out = xp.empty((X.shape[0], stop - first), dtype=xp.int32, device=backend.device)
        self._walk(write_leaves, X, out, first, stop)
        return out

    def forest_for(self, dtype: np.dtype) -> Forest:
        """The trees on the device, for values of that dtype."""
        if dtype not in self._forests:
            self._forests[dtype] = self._lay_out(dtype), self._gpu.record()
        forest, wait_for_upload = self._forests[dtype]
        wait_for_upload()  # it may be under way on another thread's stream
        return forest

    def _walk(self, walk: Kernel, X: Array, *arguments: object) -> None:
        forest = self.forest_for(dtype_of(X))
        Launch(
            self._gpu,
            walk,
            -(-X.shape[0] // THREADS),
            *(forest, matrix_of(self._gpu, X), *arguments),
            shared_bytes=forest.n_staged * THREADS * dtype_of(X).itemsize,
        )()

    def _lay_out(self, dtype: np.dtype) -> Forest:
        nodes, upload = self._nodes, self._gpu.upload
        inner = nodes.feature != LEAF
        column = nodes.feature.astype(np.int64)
        used = np.flatnonzero(np.bincount(column[inner]))
        # Two blocks should fit on a processor, with some cache left for the nodes.
        fits = len(used) * THREADS * dtype.itemsize <= self._gpu.capacity.shared_bytes // 2
        if fits:
            column[inner] = np.searchsorted(used, column[inner])
        links = (column << COLUMN_SHIFT) + (nodes.left.astype(np.int64) << 1) + nodes.missing_left
        sets = set_rows = None
        if len(nodes.sets) > 0:
            by_set = inner & nodes.is_categorical[nodes.feature]
            sets = upload(np.ascontiguousarray(nodes.sets))
            set_rows = upload(np.where(by_set, nodes.threshold, -1).astype(np.int32))
        return Forest(
            start=upload(nodes.start),
            output=upload(nodes.output),
            value=upload(np.ascontiguousarray(nodes.value)),
            width=nodes.value.shape[1],
            links=upload(links),
            thresholds=upload(round_down(nodes.threshold, dtype)),
            staged=upload(used) if fits else None,
            n_staged=len(used) if fits else 0,
            sets=sets,
            set_rows=set_rows,
        )


def take_row(forest: Forest, X: Matrix, row: int) -> Matrix:
    """A matrix whose first row has the values that the links refer to."""
    if forest.staged is not None:
        return stage_row(forest.staged, forest.n_staged, X, row)
    if X.indptr is None:
        return Matrix(X.origin + row * X.row_step, 1, X.n_columns, 0, X.column_step, None, None)
    return Matrix(X.origin, 1, X.n_columns, 0, 0, X.indices, X.indptr + row)


def stage_row(features: Pointer, n_features: int, X: Matrix, row: int) -> Matrix:
    # Each thread has a bank to itself, whichever columns the lanes of its warp ask for.
    own = dynamic_shared(X.origin) + thread_index()
    for position in range(n_features):
        own[position * THREADS] = cell(X, row, features[position])
    return Matrix(own, 1, n_features, 0, THREADS, None, None)


def find_leaf(forest: Forest, root: int, values: Matrix) -> int:
    """The leaf that a row reaches, counted from the root."""
    links = forest.links + root
    thresholds = forest.thresholds + root
    node = 0
    link = links[0]
    while link >= 0:
        value = cell(values, 0, link >> COLUMN_SHIFT)
        is_left = value_goes_left(value, thresholds[node], link & 1 != 0)
        if forest.sets is not None:
            set_row = forest.set_rows[root + node]
            if set_row >= 0:
                code = category_bin(to_float(value))
                is_left = is_in_bitset(forest.sets[set_row * BITSET_WORDS + (code >> 6)], code)
        node = ((link >> 1) & LEFT_MASK) + (not is_left)
        link = links[node]
    return node


def value_row(forest: Forest, leaf: int) -> int:
    return (forest.links[leaf] >> 1) & LEFT_MASK


@kernel(threads=THREADS)
def add_leaf_values(forest: Forest, X: Matrix, raw: Pointer, first: int, stop: int) -> None:
    row = grid_index()
    if row >= X.n_rows:
        return
    values = take_row(forest, X, row)
    # The score stays in a register for as long as the trees are of one output.
    output = forest.output[first]
    score = raw[output * X.n_rows + row]
    for tree in range(first, stop):
        if forest.output[tree] != output:
            raw[output * X.n_rows + row] = score
            output = forest.output[tree]
            score = raw[output * X.n_rows + row]
        root = forest.start[tree]
        score += forest.value[value_row(forest, root + find_leaf(forest, root, values))]
    raw[output * X.n_rows + row] = score


@kernel(threads=THREADS)
def write_leaves(forest: Forest, X: Matrix, out: Pointer, first: int, stop: int) -> None:
    row = grid_index()
    if row >= X.n_rows:
        return
    values = take_row(forest, X, row)
    for tree in range(first, stop):
        out[row * (stop - first) + tree - first] = find_leaf(forest, forest.start[tree], values)


@kernel(threads=THREADS)
def add_leaf_vectors(
    forest: Forest, leaves: Pointer, scores: Scores, first: int, stop: int
) -> None:
    """Neighbouring threads take one row's outputs, so they read neighbouring values of a leaf."""
    for item in range(grid_index(), scores.n_rows * scores.n_outputs, grid_size()):
        row = item // scores.n_outputs
        output = item - row * scores.n_outputs
        score = scores.raw[output * scores.n_rows + row]
        for tree in range(first, stop):
            offset = output - forest.output[tree]
            if offset >= 0 and offset < forest.width:
                leaf = forest.start[tree] + leaves[row * (stop - first) + tree - first]
                score += forest.value[value_row(forest, leaf) * forest.width + offset]
        scores.raw[output * scores.n_rows + row] = score
