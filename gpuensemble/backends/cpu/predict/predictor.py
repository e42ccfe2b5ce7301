"""Prediction. Many rows are binned by the model's own thresholds; a few traverse the trees."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import FloatPointer
from gpuensemble.backends.cpu.binning import sparse
from gpuensemble.backends.cpu.binning.columns import BLOCK, padded_length
from gpuensemble.backends.cpu.binning.encode import (
    Encoder,
    encode_rows,
    encode_sparse_rows,
    make_encoder,
)
from gpuensemble.backends.cpu.predict import binned, traversal, wide
from gpuensemble.backends.cpu.predict.bitvectors import BITMAP_ROWS, MAX_TOP_LEAVES
from gpuensemble.backends.cpu.predict.thresholds import EDGES_PER_COLUMN, BinnedModel, bin_model
from gpuensemble.backends.cpu.predict.traversal import PackedTrees, Traversal, traverse_rows
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.jit import Direct, Kernel
from gpuensemble.backends.cpu.runtime.records import Borrowed, Record
from gpuensemble.backends.cpu.runtime.thread_pool import Threaded, ThreadPool
from gpuensemble.backends.protocol.backend import FEW_ROWS
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.ops import minimum

# Binning pays for up to this many columns for each split that a row passes.
COLUMNS_PER_STEP, SPARSE_COLUMNS_PER_STEP = 1, 8
# A step on raw values takes about as long as this many on binned rows.
RAW_STEP_COST = 4
# This many paths of a row through a tree take less time than binning the rows.
FEW_PATHS = 1500
# Laying out this many nodes takes about as long as one such path.
NODES_PER_PATH = 4
# Steps of a row, down a tree or through a column, that are worth starting a thread for.
STEPS_PER_THREAD = 2_000_000
# A task's bin indices should stay in the second-level cache, beside a tree.
CELLS_PER_TASK, MAX_TASK_ROWS = 1 << 19, 64 * BLOCK
# Trees go in batches, which share a bitmap index if it pays and stays in the second-level cache.
TREES_PER_BATCH, SPLITS_PER_INDEXED_COLUMN, MAX_INDEXED_COLUMNS = 64, 8, 256
NO_BASELINE = Borrowed(np.empty(0))


class BinnedPlan(NamedTuple):
    """What calls with alike rows have in common."""

    encode_rows: Callable[..., None]
    finish: Callable[..., None]  # `binned.add_tree` or `binned.write_leaves`
    encoder: Encoder
    trees: binned.BinnedTrees
    first_output: np.ndarray  # by tree: the first line of `out` that it changes
    rows_per_task: int
    columns: np.ndarray  # (n_threads, n_columns, padded rows of a task)
    scratch: binned.Scratch


class BinnedPrediction(NamedTuple):
    plan: BinnedPlan
    X: FloatPointer  # borrowed, or a packed sparse matrix
    out: FloatPointer  # borrowed and C-contiguous
    first: int
    stop: int


@Kernel
def predict_binned(job: BinnedPrediction, task: int, thread: int) -> int:
    plan, begin = job.plan, task * job.plan.rows_per_task
    n_rows = minimum(plan.rows_per_task, job.out.shape[1] - begin)
    plan.encode_rows(plan.encoder, job.X, begin, begin + n_rows, plan.columns[thread], 0)
    rows = binned.BinnedRows(plan.columns[thread], 0, n_rows, plan.scratch, thread)
    for first in range(job.first, job.stop, TREES_PER_BATCH):
        stop = minimum(first + TREES_PER_BATCH, job.stop)
        binned.find_top_leaves(plan.trees, first, stop, rows)
        for tree in range(first, stop):
            plan.finish(plan.trees, first, tree, rows, job.out[plan.first_output[tree] :], begin)
    return 0


class CpuPredictor:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self.n_trees = nodes, len(nodes.output)
        self._mean_size = len(nodes.feature) // self.n_trees
        self._n_paths = 0
        self._encoders: dict[np.dtype, Record] = {}
        self._traversals: dict[np.dtype, Direct] = {}
        # Making a plan takes as long as predicting a small batch, so the last one is kept.
        self._idle_plan: dict[tuple, tuple[Record[BinnedPlan], Direct]] = {}

    def add(self, backend: Threaded, X: Matrix, raw: np.ndarray, first: int, stop: int) -> None:
        if isinstance(X, Sparse) or (len(X) > FEW_ROWS and len(X) * (stop - first) > FEW_PATHS):
            self._predict(backend.thread_pool, X, raw, range(first, stop), adds=True)
            return
        if X.dtype not in self._traversals:
            like = self.traversal(X, traversal.add_values, raw, range(0), 0)
            self._traversals[X.dtype] = traverse_rows.direct(like)
        run, pack = self._traversals[X.dtype]
        # A name keeps the trees alive, should another thread have packed them at the same time.
        trees, no_baseline = self.trees, id(NO_BASELINE.array)
        run(pack(trees.address, id(X), no_baseline, id(raw), first, stop, len(X)), None, None)

    def leaves(self, backend: Threaded, X: Matrix, first: int, stop: int) -> np.ndarray:
        out = np.empty((stop - first, X.shape[0]), dtype=np.int32)
        self._predict(backend.thread_pool, X, out, range(first, stop), adds=False)
        return out.T

    @cached_property
    def trees(self) -> Record[PackedTrees]:
        return traversal.pack_trees(self._nodes)

    def traversal(
        self, X: Matrix, finish: Callable, out: np.ndarray, trees: range, rows_per_task: int
    ) -> Traversal:
        rows: tuple = Borrowed(X), traversal.dense_value, traversal.fetch_dense_row
        if isinstance(X, Sparse):
            rows = sparse.pack(X), sparse.value_at, traversal.fetch_nothing
        ends = finish, traversal.no_link, NO_BASELINE, Borrowed(out)
        return Traversal._make((self.trees, *rows, *ends, trees.start, trees.stop, rows_per_task))

    def _predict(
        self, pool: ThreadPool, X: Matrix, out: np.ndarray, trees: range, adds: bool
    ) -> None:
        n_rows, n_steps, is_sparse = X.shape[0], self._n_steps(len(trees)), isinstance(X, Sparse)
        if (model := self._binned_if_worthwhile(n_rows, len(trees), is_sparse)) is None:
            n_threads = pool.at_most(n_rows * n_steps * RAW_STEP_COST // STEPS_PER_THREAD)
            size = _task_rows(n_rows, self._mean_size * len(trees) // NODES_PER_PATH, n_threads)
            finish = traversal.add_values if adds else traversal.write_leaves
            job = traverse_rows(self.traversal(X, finish, out, trees, size))
            pool.run(job, -(-n_rows // size), n_threads)
            return
        key = X.dtype, trees, adds
        is_small = n_rows <= BITMAP_ROWS and not is_sparse
        # A thread takes the plan out while it uses the plan's buffers.
        if is_small and (idle := self._idle_plan.pop(key, None)):
            plan, (run, pack) = idle
            run(pack(plan.address, id(X), id(out), trees.start, trees.stop), None, None)
            self._idle_plan = {key: idle}
            return
        n_columns = max(len(model.edges.features), 1)
        n_threads = pool.at_most(n_rows * (n_steps + 4 * n_columns) // STEPS_PER_THREAD)
        # The larger the trees, the more rows should share each trip to memory for them.
        wanted = min(max(8 * BLOCK, self._mean_size), CELLS_PER_TASK // n_columns)
        is_kept = is_small and n_threads == 1 and wanted >= BITMAP_ROWS
        size = BITMAP_ROWS if is_kept else _task_rows(n_rows, wanted, n_threads)
        plan = self._plan(model, X, trees, adds, (n_threads, n_columns, size))
        rows = sparse.pack(X) if is_sparse else Borrowed(X)
        job = predict_binned(
            BinnedPrediction(plan.nested, rows, Borrowed(out), trees.start, trees.stop)
        )
        pool.run(job, -(-n_rows // size), n_threads)
        if is_kept:
            self._idle_plan = {key: (plan, predict_binned.direct(job.record))}

    def _plan(
        self, model: BinnedModel, X: Matrix, trees: range, adds: bool, shape: tuple[int, int, int]
    ) -> Record[BinnedPlan]:
        n_threads, n_columns, n_rows = shape
        encode, lookups = (
            encode_sparse_rows if isinstance(X, Sparse) else encode_rows,
            model.lookups,
        )
        if X.dtype not in self._encoders:
            self._encoders[X.dtype] = (
                make_encoder(model.edges, X.dtype)
                if lookups is None
                else wide.make_wide_encoder(model.edges, lookups, X.dtype)
            )
        n_batched = min(len(trees), TREES_PER_BATCH)
        n_splits = n_batched * min(self._mean_size // 2, MAX_TOP_LEAVES)
        is_indexed = n_columns <= min(n_splits // SPLITS_PER_INDEXED_COLUMN, MAX_INDEXED_COLUMNS)
        lines = self._nodes.output if adds else np.arange(trees.stop, dtype=np.int32) - trees.start
        plan = BinnedPlan(
            encode_rows=encode if lookups is None else wide.encode_wide_rows,
            finish=binned.add_tree if adds else binned.write_leaves,
            encoder=self._encoders[X.dtype].nested,
            trees=model.trees.nested,
            first_output=lines,
            rows_per_task=n_rows,
            columns=buffers.empty((n_threads, n_columns, padded_length(n_rows)), np.uint8),
            scratch=binned.make_scratch(
                n_threads, n_rows, n_batched, n_columns * is_indexed
            ).nested,
        )
        return Record(plan)

    def _n_steps(self, n_trees: int) -> int:
        """About how many splits a row passes."""
        return n_trees * max(self._mean_size.bit_length() - 1, 1)

    def _binned_if_worthwhile(
        self, n_rows: int, n_trees: int, is_sparse: bool
    ) -> BinnedModel | None:
        self._n_paths += n_rows * n_trees
        if n_rows <= FEW_ROWS or self._n_paths * NODES_PER_PATH < len(self._nodes.feature):
            return None
        model = self._binned
        most = self._n_steps(n_trees) * (SPARSE_COLUMNS_PER_STEP if is_sparse else COLUMNS_PER_STEP)
        return model if model and len(model.edges.features) <= most else None

    @cached_property
    def _binned(self) -> BinnedModel | None:
        n_columns = self._n_steps(self.n_trees) * SPARSE_COLUMNS_PER_STEP
        return bin_model(self._nodes, n_columns * EDGES_PER_COLUMN)


def _task_rows(n_rows: int, wanted: int, n_threads: int) -> int:
    """Whole blocks, about as many rows as wanted, so that each thread gets as many tasks."""
    n_tasks = -(-n_rows // (max(min(wanted, MAX_TASK_ROWS), BLOCK) * n_threads)) * n_threads
    return -(-n_rows // (n_tasks * BLOCK)) * BLOCK
