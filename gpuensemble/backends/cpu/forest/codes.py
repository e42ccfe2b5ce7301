"""A forest's bins: bytes or 16 bits, by row or by column."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu import encoding, memory
from gpuensemble.backends.cpu.intrinsics import get, load, put
from gpuensemble.backends.cpu.jit import Kernel
from gpuensemble.backends.cpu.records import Record, Strided
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.forest_protocol import ForestPlan
from gpuensemble.backends.matrices import Edges
from gpuensemble.backends.pages import Pages, blocks_of
from gpuensemble.backends.rules.ops import minimum, where
from gpuensemble.backends.rules.splits import LAST_BIN, MISSING_BIN

BLOCK = 256
VECTOR = 8
# A task bins this many rows of a column in 16 bits.
TASK_ROWS = 64 * BLOCK
WIDE_CELLS_PER_THREAD = 10_000
# What a thread bins or transposes between returns to Python, which answers Ctrl-C.
CELLS_PER_RUN = 1 << 23
# Rows of up to this size are read as one vector. There is room for that after the last.
SHORT_ROW_BYTES = 32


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


class Transposing(NamedTuple):
    columns: np.ndarray
    rows: np.ndarray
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
def transpose_block(job: Transposing, task: int, thread: int) -> int:
    n_rows, row_step = job.rows.shape
    begin = (job.first_task + task) * BLOCK
    for column in range(len(job.columns)):
        for row in range(begin, minimum(begin + BLOCK, n_rows)):
            put(job.rows, row * row_step + column, get(job.columns[column], row))
    return 0


def encode(team: Team, X: np.ndarray | Pages, edges: Edges, plan: ForestPlan) -> Matrix:
    n_rows, n_features = X.shape

    def run(kernel: Kernel, job: Any, n_tasks: int, n_cells: int, cells_per_thread: int) -> None:
        n_threads = min(max(n_cells // cells_per_thread, 1), team.size)
        step = max(n_tasks * CELLS_PER_RUN // n_cells, 1) * n_threads
        for first in range(0, n_tasks, step):
            some = kernel(Record(job._replace(first_task=first)))
            team.run(some, min(step, n_tasks - first), n_threads)

    if np.diff(edges.start).max() < LAST_BIN:
        columns = encoding.encode(team, X, edges).columns
    else:
        columns = np.empty((n_features, n_rows), dtype=np.uint16)
        scratch = memory.zeros((team.size, 3, BLOCK), np.float64)
        for first, block in blocks_of(X, np.asarray):
            job = WideEncoding(Strided(block), edges.values, edges.start, columns, scratch, first)
            n_tasks = n_features * -(-len(block) // TASK_ROWS)
            run(encode_wide, job, n_tasks, block.size, WIDE_CELLS_PER_THREAD)
    # By row, unless a row has more cache lines than a node tries columns.
    per_line = memory.CACHE_LINE // columns.itemsize
    if n_features > per_line * plan.n_node_columns:
        return Matrix(columns.reshape(-1), 1, columns.shape[1])
    row_step = min(1 << (n_features - 1).bit_length(), -(-n_features // per_line) * per_line)
    padded = memory.empty((n_rows + SHORT_ROW_BYTES, row_step), columns.dtype)
    rows = padded[:n_rows]
    run(
        transpose_block,
        Transposing(columns, rows),
        -(-n_rows // BLOCK),
        n_rows * n_features,
        encoding.CELLS_PER_TASK,
    )
    return Matrix(padded.reshape(-1), row_step, 1)
