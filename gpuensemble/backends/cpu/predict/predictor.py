"""Prediction. Many rows are binned by the model's own thresholds; a few walk the trees."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning import sparse
from gpuensemble.backends.cpu.binning.columns import BLOCK, padded_length
from gpuensemble.backends.cpu.binning.encode import encode_rows, encode_sparse_rows, make_encoder
from gpuensemble.backends.cpu.predict.binned import (
    BinnedRows,
    add_tree,
    find_exits,
    find_leaves,
    make_scratch,
)
from gpuensemble.backends.cpu.predict.bitvectors import MAX_EXITS
from gpuensemble.backends.cpu.predict.thresholds import EDGES_PER_COLUMN, Binned, bin_model
from gpuensemble.backends.cpu.predict.traversal import (
    Walk,
    add_values,
    dense_value,
    pack_trees,
    walk_rows,
    write_leaves,
)
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Direct, Kernel, inlined
from gpuensemble.backends.cpu.runtime.records import Borrowed, Record, Strided
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.backend import FEW_ROWS
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.losses import identity
from gpuensemble.backends.rules.ops import minimum

# Binning pays for up to this many columns for each step of a walk.
COLUMNS_PER_STEP, SPARSE_COLUMNS_PER_STEP = 1, 8
# A step of a walk takes about as long as this many on binned rows.
WALK_COST = 4
# This many walks of a row down a tree take less time than setting up threads and bins.
FEW_WALKS = 1500
# Laying out this many nodes takes about as long as one row's walk down one tree.
NODES_PER_WALK = 4
# Steps of a row, down a tree or through a column, that are worth starting a thread for.
STEPS_PER_THREAD = 2_000_000
# A task's codes should stay in the second-level cache, beside a tree.
CODES_PER_TASK = 1 << 19
MAX_TASK_ROWS = 64 * BLOCK
# Trees are swept in batches, which share an index if it pays and stays in the second-level cache.
SWEPT_TREES = 64
TESTS_PER_INDEXED_COLUMN, MAX_INDEXED_COLUMNS = 8, 256
NO_BASELINE = Borrowed(np.empty(0))


class Blocks(NamedTuple):
    nodes: Any
    X: Any  # strided, or a packed Sparse
    encode_rows: Callable[..., Any]
    out: np.ndarray
    first: int
    stop: int
    rows_per_task: int
    encoder: Any
    layout: Any
    columns: np.ndarray  # (n_threads, n_columns, padded rows of a task)
    scratch: Any


@inlined
def bin_rows(job: Blocks, begin: int, thread: int) -> BinnedRows:
    n_rows = minimum(job.rows_per_task, job.out.shape[1] - begin)
    job.encode_rows(job.encoder, job.X, begin, begin + n_rows, job.columns[thread], 0)
    return BinnedRows(job.columns[thread], 0, n_rows, job.scratch, thread)


@Kernel
def add_by_blocks(job: Blocks, task: int, thread: int) -> int:
    begin = task * job.rows_per_task
    rows = bin_rows(job, begin, thread)
    for first in range(job.first, job.stop, SWEPT_TREES):
        stop = minimum(first + SWEPT_TREES, job.stop)
        find_exits(job.layout, first, stop, rows)
        for tree in range(first, stop):
            add_tree(job.layout, first, tree, rows, job.out[job.nodes.output[tree] :], begin)
    return 0


@Kernel
def leaves_by_blocks(job: Blocks, task: int, thread: int) -> int:
    begin = task * job.rows_per_task
    rows = bin_rows(job, begin, thread)
    for first in range(job.first, job.stop, SWEPT_TREES):
        stop = minimum(first + SWEPT_TREES, job.stop)
        find_exits(job.layout, first, stop, rows)
        for tree in range(first, stop):
            find_leaves(job.layout, first, tree, rows)
            for i in range(rows.n_rows):
                put(job.out[tree - job.first], begin + i, get(job.scratch.walks[thread], i))
    return 0


class CpuPredictor:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._table = Record(nodes)
        self._encoders: dict[np.dtype, Record] = {}
        self._mean_size = len(nodes.feature) // len(nodes.output)
        self._n_trees = len(nodes.output)
        self._n_walks = 0
        self._adding: dict[np.dtype, Direct] = {}

    def add(self, backend: Any, X: Matrix, raw: np.ndarray, first: int, stop: int) -> None:
        if isinstance(X, Sparse) or (len(X) > FEW_ROWS and len(X) * (stop - first) > FEW_WALKS):
            self._run(add_values, add_by_blocks, backend.thread_pool, X, raw, range(first, stop))
            return
        if X.dtype not in self._adding:
            self._adding[X.dtype] = walk_rows.direct(self._walk(X, add_values, raw, (0, 0, 0)))
        run, pack = self._adding[X.dtype]
        # A name keeps the trees alive, should another thread have packed them at the same time.
        trees, no_baseline = self.trees, id(NO_BASELINE.array)
        run(pack(trees.address, id(X), no_baseline, id(raw), first, stop, len(X)), None, None)

    def leaves(self, backend: Any, X: Matrix, first: int, stop: int) -> np.ndarray:
        out = np.empty((stop - first, X.shape[0]), dtype=np.int32)
        self._run(write_leaves, leaves_by_blocks, backend.thread_pool, X, out, range(first, stop))
        return out.T

    def _run(
        self,
        finish: Callable[..., None],
        by_blocks: Kernel,
        thread_pool: ThreadPool,
        X: Matrix,
        out: np.ndarray,
        trees: range,
    ) -> None:
        n_rows, is_sparse = X.shape[0], isinstance(X, Sparse)
        binned = self._binned_if_worthwhile(n_rows, len(trees), is_sparse)
        n_columns = 0 if binned is None else max(len(binned.edges.features), 1)
        n_steps = n_rows * (
            self._n_steps(len(trees)) * (1 if binned else WALK_COST) + 4 * n_columns
        )
        n_threads = thread_pool.at_most(n_steps // STEPS_PER_THREAD)
        # The larger the trees, the more rows should share each trip to memory for them.
        if binned is None:
            wanted = min(self._mean_size * len(trees) // NODES_PER_WALK, MAX_TASK_ROWS)
        else:
            wanted = min(
                max(8 * BLOCK, self._mean_size), CODES_PER_TASK // n_columns, MAX_TASK_ROWS
            )
        n_tasks = -(-n_rows // (max(wanted, BLOCK) * n_threads)) * n_threads
        rows_per_task = -(-n_rows // (n_tasks * BLOCK)) * BLOCK
        work = trees.start, trees.stop, rows_per_task
        if binned is None:
            job = walk_rows(self._walk(X, finish, out, work))
        else:
            if X.dtype not in self._encoders:
                self._encoders[X.dtype] = make_encoder(binned.edges, X.dtype)
            rows = (sparse.pack(X), encode_sparse_rows) if is_sparse else (Strided(X), encode_rows)
            columns = buffers.empty((n_threads, n_columns, padded_length(rows_per_task)), np.uint8)
            model = self._encoders[X.dtype], binned.layout
            n_swept = min(len(trees), SWEPT_TREES)
            n_tests = n_swept * min(self._mean_size // 2, MAX_EXITS)
            is_indexed = n_columns <= min(n_tests // TESTS_PER_INDEXED_COLUMN, MAX_INDEXED_COLUMNS)
            scratch = (
                columns,
                make_scratch(n_threads, rows_per_task, n_swept, n_columns * is_indexed),
            )
            job = by_blocks(
                Record(Blocks._make((self._table, *rows, out, *work, *model, *scratch)))
            )
        thread_pool.run(job, -(-n_rows // rows_per_task), n_threads)

    def _walk(
        self, X: Matrix, finish: Callable[..., None], out: np.ndarray, work: tuple[int, int, int]
    ) -> Record:
        is_sparse = isinstance(X, Sparse)
        rows: tuple[Any, Any] = (
            (sparse.pack(X), sparse.value_at) if is_sparse else (Borrowed(X), dense_value)
        )
        return Record(Walk(self.trees, *rows, finish, identity, NO_BASELINE, Borrowed(out), *work))

    @cached_property
    def trees(self) -> Record:
        return pack_trees(self._nodes, self._table)

    def _n_steps(self, n_trees: int) -> int:
        """About how many splits a row passes."""
        return n_trees * max(self._mean_size.bit_length() - 1, 1)

    def _binned_if_worthwhile(self, n_rows: int, n_trees: int, is_sparse: bool) -> Binned | None:
        self._n_walks += n_rows * n_trees
        if n_rows <= FEW_ROWS or self._n_walks * NODES_PER_WALK < len(self._nodes.feature):
            return None
        binned = self._binned
        most = self._n_steps(n_trees) * (SPARSE_COLUMNS_PER_STEP if is_sparse else COLUMNS_PER_STEP)
        return binned if binned and len(binned.edges.features) <= most else None

    @cached_property
    def _binned(self) -> Binned | None:
        n_columns = self._n_steps(self._n_trees) * SPARSE_COLUMNS_PER_STEP
        return bin_model(self._nodes, self._table, n_columns * EDGES_PER_COLUMN)
