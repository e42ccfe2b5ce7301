"""Prediction. Many rows are binned by the model's own thresholds; a few walk the table as it is."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu import memory, scoring
from gpuensemble.backends.cpu.encoding import BLOCK, encode_rows, make_encoder, padded_length
from gpuensemble.backends.cpu.intrinsics import get, put
from gpuensemble.backends.cpu.jit import Kernel, inlined
from gpuensemble.backends.cpu.records import Record, Strided
from gpuensemble.backends.cpu.scoring import Layout, add_tree, find_leaves, pack_test, plan_sweep
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.protocol import Nodes
from gpuensemble.backends.rules.ops import minimum, to_int
from gpuensemble.backends.rules.splits import LAST_BIN, LEAF, value_goes_left

# Binning pays from this many rows on, and from one tree for this many columns.
MIN_BINNED_ROWS = 32
COLUMNS_PER_TREE = 12
# Pairs of a row and a tree or column that are worth starting a thread for.
PAIRS_PER_THREAD = 400_000
CODES_PER_TASK = 1 << 17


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
    columns: np.ndarray  # (n_threads, n_columns, padded rows of a task)
    scratch: np.ndarray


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
def leaves_by_walking(job: Rows, task: int, thread: int) -> int:
    begin = task * job.rows_per_task
    for tree in range(job.first, job.stop):
        for row in range(begin, minimum(begin + job.rows_per_task, len(job.X))):
            job.out[tree, row] = find_leaf(job.nodes, tree, job.X, row) - job.nodes.start[tree]
    return 0


@Kernel
def add_by_blocks(job: Blocks, task: int, thread: int) -> int:
    rows, columns = job.rows, job.columns[thread]
    begin = task * rows.rows_per_task
    end = minimum(begin + rows.rows_per_task, len(rows.X))
    encode_rows(job.encoder, rows.X, begin, end, columns, 0)
    for tree in range(rows.first, rows.stop):
        scores = rows.out[rows.nodes.output[tree]][begin:end]
        add_tree(job.layout, tree, columns, 0, scores, job.scratch[thread])
    return 0


@Kernel
def leaves_by_blocks(job: Blocks, task: int, thread: int) -> int:
    rows, columns, scratch = job.rows, job.columns[thread], job.scratch[thread]
    begin = task * rows.rows_per_task
    end = minimum(begin + rows.rows_per_task, len(rows.X))
    encode_rows(job.encoder, rows.X, begin, end, columns, 0)
    exits = scratch[0].view(np.uint8)
    for tree in range(rows.first, rows.stop):
        walked = find_leaves(job.layout, tree, columns, 0, end - begin, scratch)
        for i in range(end - begin):
            leaf = get(scratch[1], i) if walked else get(job.layout.exits[tree], get(exits, i))
            put(rows.out[tree], begin + i, leaf)
    return 0


@Kernel
def plan_sweeps(layout: Layout, task: int, thread: int) -> int:
    for tree in range(len(layout.steps)):
        plan_sweep(layout, tree)
    return 0


class CpuPredictor:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._table = Record(nodes)
        self._encoders: dict[np.dtype, Record] = {}

    def add(self, backend: Any, X: np.ndarray, raw: np.ndarray, first: int, stop: int) -> None:
        self._run(add_by_walking, add_by_blocks, backend.team, X, raw, range(first, stop))

    def leaves(self, backend: Any, X: np.ndarray) -> np.ndarray:
        out = np.empty((len(self._nodes.output), len(X)), dtype=np.int32)
        self._run(leaves_by_walking, leaves_by_blocks, backend.team, X, out, range(len(out)))
        return out.T

    def _run(
        self,
        by_walking: Kernel,
        by_blocks: Kernel,
        team: Team,
        X: np.ndarray,
        out: np.ndarray,
        trees: range,
    ) -> None:
        n_threads = max(len(X) * (len(trees) + X.shape[1]) // PAIRS_PER_THREAD, 1)
        is_few = len(X) < MIN_BINNED_ROWS or len(trees) * COLUMNS_PER_TREE < len(self._features)
        n_blocks = min(-(-len(X) // (BLOCK * n_threads)), CODES_PER_TASK // (BLOCK * X.shape[1]))
        rows_per_task = min(BLOCK * max(n_blocks, 1), scoring.MAX_ROWS)
        rows = Record(Rows(self._table, Strided(X), out, trees.start, trees.stop, rows_per_task))
        if is_few:
            job = by_walking(rows)
        else:
            edges, layout = self._binned
            if X.dtype not in self._encoders:
                self._encoders[X.dtype] = make_encoder(self._features, edges, X.dtype)
            n_slots = 1 if n_threads == 1 else team.size
            columns = memory.empty(
                (n_slots, max(len(edges), 1), padded_length(rows_per_task)), np.uint8
            )
            scratch = scoring.walk_scratch(n_slots)
            job = by_blocks(Record(Blocks(rows, self._encoders[X.dtype], layout, columns, scratch)))
        team.run(job, -(-len(X) // rows_per_task), n_threads)

    @cached_property
    def _features(self) -> np.ndarray:
        """The features that some split tests."""
        return np.flatnonzero(np.bincount(self._nodes.feature - LEAF)[1:])

    @cached_property
    def _binned(self) -> tuple[np.ndarray, Record]:
        """Each tested feature's thresholds as edges, and the trees in terms of their bins."""
        nodes = self._nodes
        edges = np.full((len(self._features), LAST_BIN), np.inf)
        tests = np.zeros(len(nodes.feature), dtype=np.int64)
        by_feature = np.argsort(nodes.feature)
        bounds = np.searchsorted(nodes.feature[by_feature], self._features)
        for column, splits in enumerate(np.split(by_feature, bounds)[1:]):
            thresholds, rank = np.unique(nodes.threshold[splits], return_inverse=True)
            edges[column, : len(thresholds)] = thresholds
            low, left = to_int(~nodes.missing_left[splits]), to_int(nodes.left[splits])
            tests[splits] = pack_test(column, low, rank + 1, left)
        layout = Record(scoring.make_layout(nodes.start, tests, nodes.value))
        plan_sweeps(layout)()
        return edges, layout
