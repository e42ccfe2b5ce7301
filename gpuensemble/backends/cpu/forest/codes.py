"""A forest's bins: bytes or 16 bits, by row or by column."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu import encoding, memory
from gpuensemble.backends.cpu.intrinsics import get, put
from gpuensemble.backends.cpu.jit import Kernel
from gpuensemble.backends.cpu.records import Record, Strided
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.forest_protocol import ForestPlan
from gpuensemble.backends.matrices import Edges
from gpuensemble.backends.rules.ops import minimum, where
from gpuensemble.backends.rules.splits import LAST_BIN, MISSING_BIN

BLOCK = 256


class Matrix(NamedTuple):
    codes: np.ndarray  # flat
    row_step: int
    column_step: int


class WideEncoding(NamedTuple):
    X: Any
    edges: np.ndarray
    start: np.ndarray
    columns: np.ndarray
    scratch: np.ndarray  # (n_threads, BLOCK)


class Transposing(NamedTuple):
    columns: np.ndarray
    rows: np.ndarray


@Kernel
def encode_wide_column(job: WideEncoding, column: int, thread: int) -> int:
    edges, values = job.edges[job.start[column] : job.start[column + 1]], job.scratch[thread]
    for begin in range(0, len(job.X), BLOCK):
        n = minimum(BLOCK, len(job.X) - begin)
        codes = job.columns[column][begin:]
        for i in range(n):
            put(values, i, job.X[np.uint64(begin + i), column])
            put(codes, i, 1)
        # A block's binary searches advance together, so that their cache misses overlap.
        length = len(edges) + 1
        while length > 1:
            half = length >> 1
            for i in range(n):
                is_past = get(edges, get(codes, i) + half - 2) < get(values, i)
                put(codes, i, get(codes, i) + where(is_past, half, 0))
            length -= half
        for i in range(n):
            put(codes, i, where(get(values, i) == get(values, i), get(codes, i), MISSING_BIN))
    return 0


@Kernel
def transpose_block(job: Transposing, task: int, thread: int) -> int:
    n_rows, row_step = job.rows.shape
    for column in range(len(job.columns)):
        for row in range(task * BLOCK, minimum((task + 1) * BLOCK, n_rows)):
            put(job.rows, row * row_step + column, get(job.columns[column], row))
    return 0


def encode(team: Team, X: np.ndarray, edges: Edges, plan: ForestPlan) -> Matrix:
    n_rows, n_features = X.shape
    n_threads = max(X.size // encoding.CELLS_PER_TASK, 1)
    if np.diff(edges.start).max() < LAST_BIN:
        columns = encoding.encode(team, X, edges).columns
    else:
        columns = np.empty((n_features, n_rows), dtype=np.uint16)
        scratch = memory.empty((team.size, BLOCK), np.float64)
        job = encode_wide_column(
            Record(WideEncoding(Strided(X), edges.values, edges.start, columns, scratch))
        )
        team.run(job, n_features, n_threads)
    # By row, unless a row has more cache lines than a node tries columns.
    per_line = memory.CACHE_LINE // columns.itemsize
    if n_features > per_line * plan.n_node_columns:
        return Matrix(columns.reshape(-1), 1, columns.shape[1])
    row_step = min(1 << (n_features - 1).bit_length(), -(-n_features // per_line) * per_line)
    rows = memory.empty((n_rows, row_step), columns.dtype)
    team.run(transpose_block(Record(Transposing(columns, rows))), -(-n_rows // BLOCK), n_threads)
    return Matrix(rows.reshape(-1), row_step, 1)
