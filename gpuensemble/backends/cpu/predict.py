"""Prediction. Many rows are binned by the model's own thresholds; a few walk the table as it is."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu import memory, scoring
from gpuensemble.backends.cpu.encoding import BLOCK, encode_rows, make_encoder, padded_length
from gpuensemble.backends.cpu.jit import Kernel, inlined
from gpuensemble.backends.cpu.records import Record, Strided
from gpuensemble.backends.cpu.scoring import add_tree, finish_layout
from gpuensemble.backends.protocol import Nodes
from gpuensemble.backends.rules.ops import minimum
from gpuensemble.backends.rules.splits import LAST_BIN, LEAF, value_goes_left

# Binning pays from this many rows on, and from one tree for this many columns.
MIN_BINNED_ROWS = 32
COLUMNS_PER_TREE = 12
# Pairs of row and tree that are worth starting a thread for, and that make a task.
PAIRS_PER_THREAD = 400_000
PAIRS_PER_TASK = 100_000


class Rows(NamedTuple):
    nodes: Any
    X: Any
    out: np.ndarray
    first: int
    stop: int
    rows_per_task: int


class Blocks(NamedTuple):
    rows: Any
    encoder: Any
    layout: Any
    columns: np.ndarray  # (n_threads, n_columns, padded BLOCK)
    places: np.ndarray


class Trees(NamedTuple):
    layout: Any
    start: np.ndarray


@inlined
def find_leaf(nodes: Nodes, tree: int, X: Any, row: int) -> int:
    """The place in the table of the leaf that a row reaches."""
    root = nodes.start[tree]
    node = np.uint64(root)
    while nodes.feature[node] != LEAF:
        value = X[np.uint64(row), np.uint64(nodes.feature[node])]
        left = value_goes_left(value, nodes.threshold[node], nodes.missing_left[node])
        node = np.uint64(root + nodes.left[node] + 1 - left)
    return np.int64(node)  # type: ignore[return-value]


@Kernel
def add_by_walking(job: Rows, task: int, thread: int) -> int:
    begin = task * job.rows_per_task
    for tree in range(job.first, job.stop):
        scores = job.out[job.nodes.output[tree]]
        for row in range(begin, minimum(begin + job.rows_per_task, len(scores))):
            scores[row] += job.nodes.value[find_leaf(job.nodes, tree, job.X, row)]
    return 0


@Kernel
def write_leaves(job: Rows, task: int, thread: int) -> int:
    begin = task * job.rows_per_task
    for tree in range(job.first, job.stop):
        for row in range(begin, minimum(begin + job.rows_per_task, len(job.out))):
            job.out[row, tree] = find_leaf(job.nodes, tree, job.X, row) - job.nodes.start[tree]
    return 0


@Kernel
def add_by_blocks(job: Blocks, task: int, thread: int) -> int:
    rows, columns, places = job.rows, job.columns[thread], job.places[thread]
    start = rows.nodes.start
    last = minimum((task + 1) * rows.rows_per_task, rows.X.shape[0])
    for begin in range(task * rows.rows_per_task, last, BLOCK):
        end = minimum(begin + BLOCK, last)
        encode_rows(job.encoder, rows.X, begin, end, columns, 0)
        for tree in range(rows.first, rows.stop):
            scores = rows.out[rows.nodes.output[tree]][begin:end]
            n_nodes = start[tree + 1] - start[tree]
            add_tree(job.layout, start[tree], n_nodes, columns, 0, scores, places)
    return 0


@Kernel
def finish_layouts(trees: Trees, task: int, thread: int) -> int:
    for tree in range(len(trees.start) - 1):
        finish_layout(trees.layout, trees.start[tree], trees.start[tree + 1] - trees.start[tree])
    return 0


class CpuPredictor:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._table = Record(nodes)
        self._encoders: dict[np.dtype, Record] = {}

    def add(self, backend: Any, X: np.ndarray, raw: np.ndarray, first: int, stop: int) -> None:
        rows, n_tasks, n_threads = self._share_out(backend, X, raw, first, stop)
        if len(X) < MIN_BINNED_ROWS or (stop - first) * COLUMNS_PER_TREE < len(self._features):
            job = add_by_walking(rows)
        else:
            edges, layout = self._binned
            if X.dtype not in self._encoders:
                self._encoders[X.dtype] = make_encoder(self._features, edges, X.dtype)
            n_slots = 1 if n_threads == 1 else backend.team.size
            columns = memory.empty((n_slots, len(edges), padded_length(BLOCK)), np.uint8)
            places = scoring.block_scratch(n_slots)
            job = add_by_blocks(
                Record(Blocks(rows, self._encoders[X.dtype], layout, columns, places))
            )
        backend.team.run(job, n_tasks, n_threads)

    def leaves(self, backend: Any, X: np.ndarray) -> np.ndarray:
        out = np.empty((len(X), len(self._nodes.output)), dtype=np.int32)
        rows, n_tasks, n_threads = self._share_out(backend, X, out, 0, out.shape[1])
        backend.team.run(write_leaves(rows), n_tasks, n_threads)
        return out

    def _share_out(
        self, backend: Any, X: np.ndarray, out: np.ndarray, first: int, stop: int
    ) -> tuple[Record, int, int]:
        """The rows' record, and how many tasks and threads they make."""
        n_trees = stop - first
        rows_per_task = BLOCK * max(PAIRS_PER_TASK // (BLOCK * n_trees), 1)
        rows = Record(Rows(self._table, Strided(X), out, first, stop, rows_per_task))
        return rows, -(-len(X) // rows_per_task), max(len(X) * n_trees // PAIRS_PER_THREAD, 1)

    @cached_property
    def _features(self) -> np.ndarray:
        """The features that some split tests."""
        return np.flatnonzero(np.bincount(self._nodes.feature - LEAF)[1:])

    @cached_property
    def _binned(self) -> tuple[np.ndarray, Record]:
        """Each tested feature's thresholds as edges, and the trees in terms of their bins."""
        nodes = self._nodes
        layout = scoring.empty_layout(len(nodes.feature))
        edges = np.full((len(self._features), LAST_BIN), np.inf)
        layout.values[:] = nodes.value
        layout.steps[:, scoring.COLUMN] = LEAF
        layout.steps[:, scoring.LOW] = ~nodes.missing_left
        layout.steps[:, scoring.TARGET] = nodes.left
        by_feature = np.argsort(nodes.feature)
        bounds = np.searchsorted(nodes.feature[by_feature], self._features)
        for column, tests in enumerate(np.split(by_feature, bounds)[1:]):
            thresholds, rank = np.unique(nodes.threshold[tests], return_inverse=True)
            edges[column, : len(thresholds)] = thresholds
            layout.steps[tests, scoring.COLUMN] = column
            layout.steps[tests, scoring.SPAN] = rank + nodes.missing_left[tests]
        packed = Record(layout)
        finish_layouts(Record(Trees(packed, nodes.start)))()
        return edges, packed
