"""Values to bin indices, column by column: one byte each, or two beyond 256 bins."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, DType, Float, Int
from gpuensemble.backends.cpu.binning import columns as storage
from gpuensemble.backends.cpu.binning.columns import BLOCK, BinnedMatrix, Binner
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime import intrinsics as simd
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, load, prefetch, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.cpu.runtime.records import Record, Strided
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.rules.ops import minimum, where
from gpuensemble.backends.rules.splits import LAST_BIN, MISSING_BIN, N_BINS

# A search compares a value with every FAN-th edge, and then with the FAN edges it fell in.
FAN = 16
# Dense rows take the first of those steps together.
ROW_BATCH = 32
TABLE_SIZE = FAN + N_BINS
# The tables of this many columns fit in the first-level cache.
COLUMN_BATCH = 16
CELLS_PER_TASK = 1 << 16
# A task reads this many blocks of a contiguous column, if there are that many for each thread.
CONTIGUOUS_BLOCKS = 16
DOUBLES_PER_LINE = buffers.CACHE_LINE // 8
# For two bytes: a task bins this many rows of a column.
WIDE_TASK_ROWS = 64 * BLOCK
WIDE_CELLS_PER_THREAD = 10_000
# What a thread bins or copies between returns to Python, which answers Ctrl-C.
CELLS_PER_RUN = 1 << 23


class Encoder(NamedTuple):
    features: np.ndarray  # int64, ascending: the column of X behind each binned column
    first_column: np.ndarray  # by feature, up to one past the last of those
    tables: np.ndarray  # (n_columns, TABLE_SIZE), of X's dtype


class EncodeJob(NamedTuple):
    X: Array
    encoder: Encoder
    columns: np.ndarray
    first_row: int  # of `columns`, for the first of X
    rows_per_task: int


class WideEncodeJob(NamedTuple):
    X: Array
    edges: Edges
    columns: np.ndarray
    scratch: np.ndarray  # (n_threads, 3, BLOCK)
    first_row: int
    first_task: int = 0


def make_encoder(edges: Edges, dtype: DType) -> Record:
    features, exact = edges.features, edges.padded(LAST_BIN)
    tables = buffers.empty((len(features), TABLE_SIZE), dtype)
    fine = tables[:, FAN:]
    with np.errstate(over="ignore", under="ignore"):
        fine[:, :-1] = exact
        # Rounded down, an edge lies below exactly the same float32 values as before.
        np.nextafter(fine[:, :-1], -np.inf, out=fine[:, :-1], where=fine[:, :-1] > exact)
    fine[:, -1] = np.inf
    tables[:, :FAN] = fine[:, FAN - 1 :: FAN]
    first_column = np.searchsorted(features, np.arange(features.max(initial=0) + 2))
    return Record(Encoder(features.astype(np.int64), first_column, tables))


def bin_after(tables: np.ndarray, table: int, skipped: int, value: float) -> int:
    """The second step of a search."""
    below = skipped + count(load(tables, table + FAN + skipped, FAN) < value)
    # NaN is above no edge and unequal to itself, which makes it bin 0.
    return below + (value == value)


def find_bin(tables: np.ndarray, column: int, value: float) -> int:
    table = column * TABLE_SIZE
    return bin_after(tables, table, FAN * count(load(tables, table, FAN) < value), value)


def bins_among_few(tables: np.ndarray, table: int, values: Float) -> Int:
    """The bin indices of ROW_BATCH values in a column with fewer than FAN edges."""
    indices, edge = splat(np.uint8(0), ROW_BATCH), table + FAN
    indices = where(values == values, indices + 1, indices)
    while get(tables, edge) < np.inf:
        indices = where(values > get(tables, edge), indices + 1, indices)
        edge += 1
    return indices


@routine
def encode_sparse_rows(
    encoder: Encoder, X: Array, begin: int, end: int, columns: np.ndarray, offset: int
) -> None:
    """As `encode_rows`, for a packed Sparse."""
    for column in range(len(encoder.features)):
        unstored = find_bin(encoder.tables, column, X.unstored)
        for i in range(end - begin):
            put(columns, column * columns.shape[1] + offset + i, unstored)
    for row in range(begin, end):
        for entry in range(X.indptr[row], X.indptr[row + 1]):
            feature = X.indices[entry]
            if feature + 1 < len(encoder.first_column):
                for c in range(encoder.first_column[feature], encoder.first_column[feature + 1]):
                    columns[c, offset + row - begin] = find_bin(encoder.tables, c, X.data[entry])


@routine
def encode_rows(
    encoder: Encoder, X: Array, begin: int, end: int, columns: np.ndarray, offset: int
) -> None:
    """Write the bin indices of rows `begin` to `end` to columns[:, offset:]."""
    tables, n_columns = encoder.tables, len(encoder.features)
    values, skipped = simd.on_stack(tables.dtype, ROW_BATCH), simd.on_stack(np.int32, ROW_BATCH)
    row_step, column_step = X.strides[0] // X.itemsize, X.strides[1] // X.itemsize
    put(values, 0, splat(get(tables, 0), ROW_BATCH))
    for first in range(0, n_columns, COLUMN_BATCH):
        for row in range(begin, end, ROW_BATCH):
            n_rows = minimum(ROW_BATCH, end - row)
            for column in range(first, minimum(first + COLUMN_BATCH, n_columns)):
                feature, table = np.uint64(get(encoder.features, column)), column * TABLE_SIZE
                ahead = (row + ROW_BATCH) * row_step + get(encoder.features, column) * column_step
                place = column * columns.shape[1] + offset + row - begin
                if n_rows == ROW_BATCH and X.strides[0] == X.itemsize:
                    for i in range(0, ROW_BATCH, DOUBLES_PER_LINE):
                        prefetch(X, ahead + ROW_BATCH + i)
                    put(values, 0, load(X[:, feature], row, ROW_BATCH))
                else:
                    for i in range(n_rows):
                        simd.keep_scalar()
                        prefetch(X, ahead + i * row_step)
                        put(values, i, X[np.uint64(row + i), feature])
                together, n_above = load(values, 0, ROW_BATCH), splat(np.int32(0), ROW_BATCH)
                if n_rows == ROW_BATCH and get(tables, table) == np.inf:
                    put(columns, place, bins_among_few(tables, table, together))
                    continue
                for edge in range(FAN - 1):
                    n_above = where(together > get(tables, table + edge), n_above + 1, n_above)
                put(skipped, 0, n_above * FAN)
                for i in range(n_rows):
                    index = bin_after(tables, table, get(skipped, i), get(values, i))
                    put(columns, place + i, index)


@Kernel
def encode_task(job: EncodeJob, task: int, thread: int) -> int:
    begin = task * job.rows_per_task
    end = minimum(begin + job.rows_per_task, job.X.shape[0])
    encode_rows(job.encoder, job.X, begin, end, job.columns, job.first_row + begin)
    return 0


@Kernel
def encode_wide(job: WideEncodeJob, task: int, thread: int) -> int:
    n_rows, start, scratch = len(job.X), job.edges.start, job.scratch[thread]
    column, piece = divmod(job.first_task + task, (n_rows + WIDE_TASK_ROWS - 1) // WIDE_TASK_ROWS)
    edges, first = job.edges.values[start[column] : start[column + 1]], piece * WIDE_TASK_ROWS
    values, probes, n_below = scratch[0], scratch[1], scratch[2].view(np.int64)
    for begin in range(first, minimum(first + WIDE_TASK_ROWS, n_rows), BLOCK):
        n = minimum(BLOCK, n_rows - begin)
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
            for i in range(0, n, DOUBLES_PER_LINE):
                is_past = load(probes, i, DOUBLES_PER_LINE) < load(values, i, DOUBLES_PER_LINE)
                found = load(n_below, i, DOUBLES_PER_LINE)
                put(n_below, i, where(is_past, found + half, found))
            length -= half
        for i in range(n):
            index = where(get(values, i) == get(values, i), get(n_below, i) + 1, MISSING_BIN)
            put(job.columns[column], job.first_row + begin + i, index)
    return 0


def run_in_parts(
    thread_pool: ThreadPool, kernel: Kernel, job: Array, n_tasks: int, n_cells: int, per_thread: int
) -> None:
    """Run a job that has a `first_task`, returning to Python now and then."""
    n_threads = thread_pool.at_most(n_cells // per_thread)
    step = max(n_tasks * CELLS_PER_RUN // max(n_cells, 1), 1) * n_threads
    for first in range(0, n_tasks, step):
        some = kernel(job._replace(first_task=first))
        thread_pool.run(some, min(step, n_tasks - first), n_threads)


def make_binner(thread_pool: ThreadPool, edges: Edges) -> Binner:
    """For two bytes, each feature must have one column."""
    encoder_for = cache(partial(make_encoder, edges))
    n_blocks = max(CELLS_PER_TASK // (BLOCK * len(edges.features)), 1)

    def in_one_byte(X: np.ndarray, columns: np.ndarray, first_row: int) -> None:
        n_contiguous = len(X) // (BLOCK * 4 * thread_pool.size) if X.strides[0] == X.itemsize else 0
        n_rows = BLOCK * max(n_blocks, min(n_contiguous, CONTIGUOUS_BLOCKS))
        job = EncodeJob(Strided(X), encoder_for(X.dtype).nested, columns, first_row, n_rows)
        thread_pool.run(encode_task(job), -(-len(X) // n_rows))

    def in_two_bytes(X: np.ndarray, columns: np.ndarray, first_row: int) -> None:
        scratch = buffers.zeros((thread_pool.size, 3, BLOCK), np.float64)
        job = WideEncodeJob(Strided(X), edges, columns, scratch, first_row)
        n_tasks = X.shape[1] * -(-len(X) // WIDE_TASK_ROWS)
        run_in_parts(thread_pool, encode_wide, job, n_tasks, X.size, WIDE_CELLS_PER_THREAD)

    return in_one_byte if edges.bin_dtype() == np.uint8 else in_two_bytes


def encode_columns(
    thread_pool: ThreadPool, X: np.ndarray | Pages, edges: Edges, in_file: bool = False
) -> BinnedMatrix:
    if not isinstance(X, Pages):
        return BinnedMatrix([(0, X)], len(X), make_binner(thread_pool, edges), edges)
    from gpuensemble.backends.cpu.binning.paged import PagedBins

    return PagedBins(X, make_binner(thread_pool, edges), edges, in_file)


def encode(thread_pool: ThreadPool, X: np.ndarray | Pages, edges: Edges) -> BinnedMatrix:
    """For boosting. Streamed rows go to a file if their budget asks for it."""
    if not isinstance(X, Pages):
        return encode_columns(thread_pool, X, edges)
    limit, fixed = X.budget.limit, storage.fixed_bytes(len(edges.features))
    X.budget.require(fixed)
    free = storage.UNLIMITED_BYTES if limit is None else limit - fixed
    # Training rows will need as much again for their feature blocks.
    binned = encode_columns(thread_pool, X, edges, 2 * X.shape[0] * len(edges.features) > free)
    if limit is not None:
        binned.keep_within(free)
    return binned
