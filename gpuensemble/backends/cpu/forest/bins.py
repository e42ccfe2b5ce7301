"""A forest's bins: bytes or 16 bits, by row or by column."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends import spill
from gpuensemble.backends.cpu.binning import columns as storage
from gpuensemble.backends.cpu.binning import encode as encoding
from gpuensemble.backends.cpu.binning.columns import BLOCK, BinnedMatrix, Binner
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, load, put
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.records import Record, Strided
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.forest import ForestPlan
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.rules.ops import minimum, where
from gpuensemble.backends.rules.splits import LAST_BIN, MISSING_BIN

VECTOR = 8
# A task bins this many rows of a column in 16 bits.
TASK_ROWS = 64 * BLOCK
WIDE_CELLS_PER_THREAD = 10_000
# What a thread bins or transposes between returns to Python, which answers Ctrl-C.
CELLS_PER_RUN = 1 << 23
# Columns that are copied side by side.
COPIED_COLUMNS = 8
# Rows of up to this size are read as one vector. There is room for that after the last.
SHORT_ROW_BYTES = 32
LONG_ROW_BYTES = 512


class Matrix(NamedTuple):
    codes: np.ndarray  # flat
    row_step: int
    column_step: int


class WideEncoding(NamedTuple):
    X: Any
    edges: np.ndarray
    start: np.ndarray
    columns: np.ndarray
    scratch: np.ndarray  # (n_threads, 3, BLOCK)
    first_row: int  # of `columns`, for the first of X
    first_task: int = 0


class Copying(NamedTuple):
    columns: np.ndarray
    rows: np.ndarray  # int64: those to take from the columns
    matrix: Any
    start: int  # where the first of those rows has its code of the first of those columns
    first_task: int = 0


@Kernel
def encode_wide(job: WideEncoding, task: int, thread: int) -> int:
    n_pieces = (len(job.X) + TASK_ROWS - 1) // TASK_ROWS
    column, piece = (job.first_task + task) // n_pieces, (job.first_task + task) % n_pieces
    edges, scratch = job.edges[job.start[column] : job.start[column + 1]], job.scratch[thread]
    values, probes, n_below = scratch[0], scratch[1], scratch[2].view(np.int64)
    for begin in range(piece * TASK_ROWS, minimum((piece + 1) * TASK_ROWS, len(job.X)), BLOCK):
        n = minimum(BLOCK, len(job.X) - begin)
        for i in range(n):
            put(values, i, job.X[np.uint64(begin + i), column])
            put(n_below, i, 0)
        # A block's binary searches advance together, so that their cache misses overlap. They
        # compare as vectors, since LLVM would branch on scalars.
        length = len(edges) + 1
        while length > 1:
            half = length >> 1
            for i in range(n):
                put(probes, i, get(edges, get(n_below, i) + half - 1))
            for i in range(0, n, VECTOR):
                is_past = load(probes, i, VECTOR) < load(values, i, VECTOR)
                found = load(n_below, i, VECTOR)
                put(n_below, i, where(is_past, found + half, found))
            length -= half
        for i in range(n):
            code = where(get(values, i) == get(values, i), get(n_below, i) + 1, MISSING_BIN)
            put(job.columns[column], job.first_row + begin + i, code)
    return 0


@Kernel
def copy_block(job: Copying, task: int, thread: int) -> int:
    codes, row_step, column_step = job.matrix.codes, job.matrix.row_step, job.matrix.column_step
    begin = (job.first_task + task) * BLOCK
    n_columns, length = job.columns.shape
    for first in range(0, n_columns, COPIED_COLUMNS):
        for i in range(begin, minimum(begin + BLOCK, len(job.rows))):
            source = first * length + get(job.rows, i)
            target = job.start + i * row_step + first * column_step
            for k in range(COPIED_COLUMNS):  # a fixed length, so that the loop is unrolled
                if first + k < n_columns:
                    put(codes, target + k * column_step, get(job.columns, source + k * length))
    return 0


def code_type(edges: Edges) -> np.dtype[Any]:
    return np.dtype(np.uint8 if np.diff(edges.start).max() < LAST_BIN else np.uint16)


def row_length(n_features: int, code_bytes: int, plan: ForestPlan) -> int:
    """The codes lie by row, unless a row has more cache lines than a node tries columns: then 0."""
    per_line = buffers.CACHE_LINE // code_bytes
    if n_features > per_line * plan.n_node_columns:
        return 0
    return min(1 << (n_features - 1).bit_length(), -(-n_features // per_line) * per_line)


def by_column(columns: np.ndarray) -> Matrix:
    return Matrix(columns.reshape(-1), 1, columns.shape[1])


def make_matrix(
    n_rows: int,
    n_features: int,
    dtype: np.dtype[Any],
    plan: ForestPlan,
    allocate: Any = buffers.empty,
) -> Matrix:
    if row_step := row_length(n_features, dtype.itemsize, plan):
        return Matrix(allocate((n_rows * row_step + SHORT_ROW_BYTES,), dtype), row_step, 1)
    return by_column(allocate((n_features, n_rows), dtype))


def copy_rows(
    thread_pool: ThreadPool,
    columns: np.ndarray,
    rows: np.ndarray,
    to: Matrix,
    first_row: int,
    first_column: int,
) -> None:
    """Copy those rows of the columns to consecutive rows and columns of a matrix."""
    start = first_row * to.row_step + first_column * to.column_step
    job, n_cells = Copying(columns, rows, Record(to), start), len(columns) * len(rows)
    _run(thread_pool, copy_block, job, -(-len(rows) // BLOCK), n_cells, encoding.CELLS_PER_TASK)


def encode_columns(
    thread_pool: ThreadPool, X: np.ndarray | Pages, edges: Edges, in_file: bool
) -> BinnedMatrix:
    return BinnedMatrix(
        X, _binner(thread_pool, edges), encoding.count_bins(edges), code_type(edges), in_file
    )


def encode(
    thread_pool: ThreadPool, X: np.ndarray | Pages, edges: Edges, plan: ForestPlan, in_file: bool
) -> Matrix:
    (n_rows, n_features), dtype = X.shape, code_type(edges)
    # The rows of a node share the few cache lines of a short column, but none of long rows.
    is_wide = n_features * dtype.itemsize > LONG_ROW_BYTES and n_rows <= 2 * n_features
    if is_wide or not row_length(n_features, dtype.itemsize, plan):
        return by_column(encode_columns(thread_pool, X, edges, in_file).columns)
    allocate: Any = buffers.empty
    if isinstance(X, Pages) and in_file:
        allocate = partial(spill.mapped, folder=X.budget.folder)
    matrix = make_matrix(n_rows, n_features, dtype, plan, allocate)
    stage = storage.make_stage(n_features, n_rows, dtype, storage.STAGE_BYTES)
    for begin, end in storage.staged(X, _binner(thread_pool, edges), stage):
        copy_rows(thread_pool, stage, np.arange(end - begin), matrix, begin, 0)
    return matrix


def _binner(thread_pool: ThreadPool, edges: Edges) -> Binner:
    if code_type(edges) == np.uint8:
        return encoding.byte_binner(thread_pool, edges)
    scratch = buffers.zeros((thread_pool.size, 3, BLOCK), np.float64)

    def bin_rows(X: np.ndarray, columns: np.ndarray, first_row: int) -> None:
        job = WideEncoding(Strided(X), edges.values, edges.start, columns, scratch, first_row)
        n_tasks = X.shape[1] * -(-len(X) // TASK_ROWS)
        _run(thread_pool, encode_wide, job, n_tasks, X.size, WIDE_CELLS_PER_THREAD)

    return bin_rows


def _run(
    thread_pool: ThreadPool,
    kernel: Kernel,
    job: Any,
    n_tasks: int,
    n_cells: int,
    cells_per_thread: int,
) -> None:
    n_threads = thread_pool.at_most(n_cells // cells_per_thread)
    step = max(n_tasks * CELLS_PER_RUN // max(n_cells, 1), 1) * n_threads
    for first in range(0, n_tasks, step):
        some = kernel(Record(job._replace(first_task=first)))
        thread_pool.run(some, min(step, n_tasks - first), n_threads)
