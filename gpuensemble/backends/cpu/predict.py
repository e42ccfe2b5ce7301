"""Prediction. Many rows are binned by the model's own thresholds; a few walk the table as it is."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu import memory, sparse
from gpuensemble.backends.cpu.columns import BLOCK, padded_length
from gpuensemble.backends.cpu.encoding import (
    encode_rows,
    encode_sparse_rows,
    make_encoder,
)
from gpuensemble.backends.cpu.intrinsics import get, put
from gpuensemble.backends.cpu.jit import Kernel, inlined, routine
from gpuensemble.backends.cpu.records import Record, Strided
from gpuensemble.backends.cpu.scoring import add_tree, find_leaves, walk_scratch
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.cpu.thresholds import EDGES_PER_COLUMN, Binned, bin_model, is_by_set
from gpuensemble.backends.matrices import Matrix, Sparse
from gpuensemble.backends.protocol import Nodes
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, to_int, where
from gpuensemble.backends.rules.splits import LEAF, is_in_set, level_code, value_goes_left

# Binning pays from this many rows on, and from one tree for this many columns.
MIN_BINNED_ROWS = 32
COLUMNS_PER_TREE = 16
# Laying out this many nodes takes about as long as one row's walk down one tree.
NODES_PER_WALK = 4
# Steps of a row, down a tree or through a column, that are worth starting a thread for.
STEPS_PER_THREAD = 2_000_000
# A task's codes should stay in the second-level cache, beside a tree.
CODES_PER_TASK = 1 << 19
MAX_TASK_ROWS = 64 * BLOCK


class Rows(NamedTuple):
    nodes: Any
    X: Any  # strided, or a packed Sparse
    value_at: Callable[..., Any]
    n_rows: int
    out: np.ndarray
    first: int
    stop: int
    rows_per_task: int
    scratch: np.ndarray


class Blocks(NamedTuple):
    rows: Any
    encode_rows: Callable[..., Any]
    encoder: Any
    layout: Any
    columns: np.ndarray  # (n_threads, n_columns, padded rows of a task)


@inlined
def dense_value(X: np.ndarray, row: int, feature: int) -> float:
    return X[np.uint64(row), np.uint64(feature)]


@routine
def walk(job: Rows, tree: int, begin: int, n_rows: int, scratch: np.ndarray) -> None:
    """Leave the leaf of each row from `begin` on in scratch[0], moving all a level at a time."""
    nodes = job.nodes
    root, places = nodes.start[tree], scratch[0]
    for i in range(n_rows):
        put(places, i, 0)
        put(scratch[1], i, i)
    n_walking = n_rows
    turn = 0
    while n_walking > 0:
        walking, still_walking = scratch[1 + turn], scratch[2 - turn]
        n_before = n_walking
        n_walking = 0
        for i in range(n_before):
            row = get(walking, i)
            node = root + get(places, row)
            feature = get(nodes.feature, node)
            value = job.value_at(job.X, begin + row, maximum(feature, 0))
            missing_left = get(nodes.missing_left.view(np.uint8), node) == 1
            left = value_goes_left(value, get(nodes.threshold, node), missing_left)
            if is_by_set(nodes, maximum(feature, 0)) and feature != LEAF:
                code = level_code(to_float(value))
                left = is_in_set(nodes.sets[to_int(get(nodes.threshold, node)), code >> 6], code)
            put(places, row, where(feature == LEAF, node - root, get(nodes.left, node) + 1 - left))
            put(still_walking, n_walking, row)
            n_walking += feature != LEAF
        turn = 1 - turn


@Kernel
def add_by_walking(job: Rows, task: int, thread: int) -> int:
    nodes, scratch, begin = job.nodes, job.scratch[thread], task * job.rows_per_task
    n_rows, width = minimum(job.rows_per_task, job.n_rows - begin), nodes.value.shape[1]
    for tree in range(job.first, job.stop):
        walk(job, tree, begin, n_rows, scratch)
        for output in range(width):
            scores = job.out[nodes.output[tree] + output]
            for i in range(n_rows):
                value_row = get(nodes.left, nodes.start[tree] + get(scratch, i))
                value = get(nodes.value, value_row * width + output)
                put(scores, begin + i, get(scores, begin + i) + value)
    return 0


@Kernel
def leaves_by_walking(job: Rows, task: int, thread: int) -> int:
    scratch, begin = job.scratch[thread], task * job.rows_per_task
    n_rows = minimum(job.rows_per_task, job.n_rows - begin)
    for tree in range(job.first, job.stop):
        walk(job, tree, begin, n_rows, scratch)
        for i in range(n_rows):
            put(job.out[tree - job.first], begin + i, get(scratch, i))
    return 0


@Kernel
def add_by_blocks(job: Blocks, task: int, thread: int) -> int:
    rows, columns, begin = job.rows, job.columns[thread], task * job.rows.rows_per_task
    n_rows = minimum(rows.rows_per_task, rows.n_rows - begin)
    job.encode_rows(job.encoder, rows.X, begin, begin + n_rows, columns, 0)
    for tree in range(rows.first, rows.stop):
        raw = rows.out[rows.nodes.output[tree] :]
        add_tree(job.layout, tree, columns, 0, n_rows, raw, begin, rows.scratch[thread])
    return 0


@Kernel
def leaves_by_blocks(job: Blocks, task: int, thread: int) -> int:
    rows, columns, begin = job.rows, job.columns[thread], task * job.rows.rows_per_task
    n_rows, scratch = minimum(rows.rows_per_task, rows.n_rows - begin), rows.scratch[thread]
    job.encode_rows(job.encoder, rows.X, begin, begin + n_rows, columns, 0)
    for tree in range(rows.first, rows.stop):
        find_leaves(job.layout, tree, columns, 0, n_rows, scratch)
        for i in range(n_rows):
            put(rows.out[tree - rows.first], begin + i, get(scratch, i))
    return 0


class CpuPredictor:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._table = Record(nodes)
        self._encoders: dict[np.dtype, Record] = {}
        self._mean_size = len(nodes.feature) // len(nodes.output)
        self._n_walks = 0

    def add(self, backend: Any, X: Matrix, raw: np.ndarray, first: int, stop: int) -> None:
        self._run(add_by_walking, add_by_blocks, backend.team, X, raw, range(first, stop))

    def leaves(self, backend: Any, X: Matrix, first: int, stop: int) -> np.ndarray:
        out = np.empty((stop - first, X.shape[0]), dtype=np.int32)
        self._run(leaves_by_walking, leaves_by_blocks, backend.team, X, out, range(first, stop))
        return out.T

    def _run(
        self,
        by_walking: Kernel,
        by_blocks: Kernel,
        team: Team,
        X: Matrix,
        out: np.ndarray,
        trees: range,
    ) -> None:
        n_rows = X.shape[0]
        binned = self._binned_if_worthwhile(n_rows, len(trees))
        n_columns = X.shape[1] if binned is None else max(len(binned.edges.features), 1)
        n_steps = n_rows * (len(trees) * self._mean_size.bit_length() + 4 * n_columns)
        n_threads = (
            min(n_steps // STEPS_PER_THREAD, team.size) if n_steps >= 2 * STEPS_PER_THREAD else 1
        )
        # The larger the trees, the more rows should share each trip to memory for them.
        wanted = min(max(8 * BLOCK, self._mean_size), CODES_PER_TASK // n_columns, MAX_TASK_ROWS)
        n_tasks = -(-n_rows // (max(wanted, BLOCK) * n_threads)) * n_threads
        rows_per_task = -(-n_rows // (n_tasks * BLOCK)) * BLOCK
        scratch = walk_scratch(n_threads, rows_per_task)
        is_sparse = isinstance(X, Sparse)
        matrix: tuple[Any, Any] = (
            (sparse.pack(X), sparse.value_at) if is_sparse else (Strided(X), dense_value)
        )
        rows = Record(
            Rows(self._table, *matrix, n_rows, out, trees.start, trees.stop, rows_per_task, scratch)
        )
        if binned is None:
            job = by_walking(rows)
        else:
            if X.dtype not in self._encoders:
                self._encoders[X.dtype] = make_encoder(binned.edges, X.dtype)
            columns = memory.empty((n_threads, n_columns, padded_length(rows_per_task)), np.uint8)
            encoding = encode_sparse_rows if is_sparse else encode_rows, self._encoders[X.dtype]
            job = by_blocks(Record(Blocks(rows, *encoding, binned.layout, columns)))
        team.run(job, -(-n_rows // rows_per_task), n_threads)

    def _binned_if_worthwhile(self, n_rows: int, n_trees: int) -> Binned | None:
        self._n_walks += n_rows * n_trees
        if n_rows < MIN_BINNED_ROWS or self._n_walks * NODES_PER_WALK < len(self._nodes.feature):
            return None
        binned = self._binned
        return (
            binned if binned and len(binned.edges.features) <= n_trees * COLUMNS_PER_TREE else None
        )

    @cached_property
    def _binned(self) -> Binned | None:
        n_columns = len(self._nodes.output) * COLUMNS_PER_TREE
        return bin_model(self._nodes, self._table, n_columns * EDGES_PER_COLUMN)
