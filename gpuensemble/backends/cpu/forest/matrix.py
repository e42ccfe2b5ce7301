"""A forest's binned matrix: one byte a value or two, by row or by column."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning import columns, encode
from gpuensemble.backends.cpu.binning.columns import BLOCK
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.forest import ForestPlan
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.rules.ops import minimum, to_int

# Columns that are copied side by side.
COPIED_COLUMNS = 8
# Rows of up to this size are read as one vector, so the last is followed by as much padding.
SHORT_ROW_BYTES = 32
LONG_ROW_BYTES = 512


class DenseMatrix(NamedTuple):
    """Both widths have this one type, so that the search is compiled only once."""

    data: np.ndarray  # flat uint8
    wide_data: np.ndarray  # the same memory as uint16
    itemsize: int
    row_step: int  # in bin indices, like `column_step`
    column_step: int

    @classmethod
    def of(cls, values: np.ndarray, row_step: int, column_step: int) -> "DenseMatrix":
        data = values.reshape(-1).view(np.uint8)
        return cls(
            data, data[: len(data) & ~1].view(np.uint16), values.itemsize, row_step, column_step
        )


class CopyJob(NamedTuple):
    columns: np.ndarray
    rows: np.ndarray  # int64: those to take from the columns
    out: np.ndarray  # flat, from the first cell to write
    row_step: int
    column_step: int
    first_task: int = 0


def bin_at(matrix: DenseMatrix, cell: int) -> int:
    return to_int(get(matrix.data, cell) if matrix.itemsize == 1 else get(matrix.wide_data, cell))


@Kernel
def copy_block(job: CopyJob, task: int, thread: int) -> int:
    begin, (n_columns, length) = (job.first_task + task) * BLOCK, job.columns.shape
    for first in range(0, n_columns, COPIED_COLUMNS):
        for i in range(begin, minimum(begin + BLOCK, len(job.rows))):
            source = first * length + get(job.rows, i)
            target = i * job.row_step + first * job.column_step
            for k in range(COPIED_COLUMNS):  # a fixed length, so that the loop is unrolled
                if first + k < n_columns:
                    put(
                        job.out, target + k * job.column_step, get(job.columns, source + k * length)
                    )
    return 0


def copy_rows(
    thread_pool: ThreadPool, source: np.ndarray, rows: np.ndarray, to: DenseMatrix, start: int
) -> None:
    """Copy those rows of some columns to consecutive rows and columns, from that cell on."""
    out = (to.data if to.itemsize == 1 else to.wide_data)[start:]
    job, n_tasks = CopyJob(source, rows, out, to.row_step, to.column_step), -(-len(rows) // BLOCK)
    n_cells = len(source) * len(rows)
    encode.run_in_parts(thread_pool, copy_block, job, n_tasks, n_cells, encode.CELLS_PER_TASK)


def row_length(n_features: int, itemsize: int, plan: ForestPlan) -> int:
    """The padded length of a row; 0 if it has more cache lines than a node tries columns."""
    per_line = buffers.CACHE_LINE // itemsize
    if n_features > per_line * plan.n_node_columns:
        return 0
    return min(1 << (n_features - 1).bit_length(), -(-n_features // per_line) * per_line)


def by_column(values: np.ndarray) -> DenseMatrix:
    return DenseMatrix.of(values, 1, values.shape[1])


def empty_matrix(
    shape: tuple[int, int],
    dtype: np.dtype,
    plan: ForestPlan,
    allocate: Callable[..., np.ndarray] = buffers.empty,
) -> DenseMatrix:
    if row_step := row_length(shape[1], dtype.itemsize, plan):
        return DenseMatrix.of(
            allocate((shape[0] * row_step + SHORT_ROW_BYTES,), dtype), row_step, 1
        )
    return by_column(allocate(shape[::-1], dtype))


def bin_matrix(
    thread_pool: ThreadPool, X: np.ndarray | Pages, edges: Edges, plan: ForestPlan, in_file: bool
) -> DenseMatrix:
    (n_rows, n_features), dtype = X.shape, edges.bin_dtype()
    # The rows of a node share the few cache lines of a short column, but none of long rows.
    is_wide = n_features * dtype.itemsize > LONG_ROW_BYTES and n_rows <= 2 * n_features
    if is_wide or not row_length(n_features, dtype.itemsize, plan):
        return by_column(encode.encode_columns(thread_pool, X, edges, in_file).columns)
    allocate: Callable[..., np.ndarray] = buffers.empty
    if isinstance(X, Pages) and in_file:
        from gpuensemble.backends import spill

        allocate = partial(spill.mapped, folder=X.budget.folder)
    matrix = empty_matrix((n_rows, n_features), dtype, plan, allocate)
    stage = columns.make_stage(n_features, n_rows, dtype, columns.STAGE_BYTES)
    for begin, end in columns.staged(X, encode.make_binner(thread_pool, edges), stage):
        copy_rows(thread_pool, stage, np.arange(end - begin), matrix, begin * matrix.row_step)
    return matrix
