"""Values to bins, one byte each, column by column."""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning import columns as storage
from gpuensemble.backends.cpu.binning.columns import BLOCK, BinnedMatrix, Binner
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import (
    count,
    get,
    keep_scalar,
    load,
    on_stack,
    prefetch,
    put,
    splat,
)
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined, routine
from gpuensemble.backends.cpu.runtime.records import Record, Strided
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.rules.ops import minimum, where
from gpuensemble.backends.rules.splits import LAST_BIN, N_BINS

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


class Encoder(NamedTuple):
    features: np.ndarray  # int64, ascending: the column of X behind each column of codes
    first_column: np.ndarray  # by feature, up to one past the last of those
    tables: np.ndarray  # (n_columns, TABLE_SIZE), of X's dtype


class Encoding(NamedTuple):
    X: Any
    encoder: Any
    columns: np.ndarray
    first_row: int  # of `columns`, for the first of X
    rows_per_task: int


def make_encoder(edges: Edges, dtype: Any) -> Record:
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


@inlined
def code_after(tables: np.ndarray, table: int, skipped: int, value: float) -> int:
    """The second step of a search."""
    below = skipped + count(load(tables, table + FAN + skipped, FAN) < value)
    # NaN is above no edge and unequal to itself, which makes it bin 0.
    return below + (value == value)


@inlined
def code_of(tables: np.ndarray, column: int, value: float) -> int:
    table = column * TABLE_SIZE
    return code_after(tables, table, FAN * count(load(tables, table, FAN) < value), value)


@inlined
def codes_among_few(tables: np.ndarray, table: int, values: Any) -> Any:
    """The codes of ROW_BATCH values in a column with fewer than FAN edges."""
    codes, edge = splat(np.uint8(0), ROW_BATCH), table + FAN
    codes = where(values == values, codes + 1, codes)
    while get(tables, edge) < np.inf:
        codes = where(values > get(tables, edge), codes + 1, codes)
        edge += 1
    return codes


@routine
def encode_sparse_rows(
    encoder: Encoder, X: Any, begin: int, end: int, columns: np.ndarray, offset: int
) -> None:
    """As `encode_rows`, for a packed Sparse."""
    for column in range(len(encoder.features)):
        zero = code_of(encoder.tables, column, 0.0)
        for i in range(end - begin):
            put(columns, column * columns.shape[1] + offset + i, zero)
    for row in range(begin, end):
        for entry in range(X.indptr[row], X.indptr[row + 1]):
            feature = X.indices[entry]
            if feature + 1 < len(encoder.first_column):
                for column in range(
                    encoder.first_column[feature], encoder.first_column[feature + 1]
                ):
                    columns[column, offset + row - begin] = code_of(
                        encoder.tables, column, X.data[entry]
                    )


@routine
def encode_rows(
    encoder: Encoder, X: Any, begin: int, end: int, columns: np.ndarray, offset: int
) -> None:
    """Write the codes of rows `begin` to `end` to columns[:, offset:]."""
    tables, n_columns = encoder.tables, len(encoder.features)
    values, skipped = on_stack(tables.dtype, ROW_BATCH), on_stack(np.int32, ROW_BATCH)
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
                        keep_scalar()
                        prefetch(X, ahead + i * row_step)
                        put(values, i, X[np.uint64(row + i), feature])
                together, n_above = load(values, 0, ROW_BATCH), splat(np.int32(0), ROW_BATCH)
                if n_rows == ROW_BATCH and get(tables, table) == np.inf:
                    put(columns, place, codes_among_few(tables, table, together))
                    continue
                for edge in range(FAN - 1):
                    n_above = where(together > get(tables, table + edge), n_above + 1, n_above)
                put(skipped, 0, n_above * FAN)
                for i in range(n_rows):
                    put(
                        columns,
                        place + i,
                        code_after(tables, table, get(skipped, i), get(values, i)),
                    )


@Kernel
def encode_task(job: Encoding, task: int, thread: int) -> int:
    begin = task * job.rows_per_task
    end = minimum(begin + job.rows_per_task, job.X.shape[0])
    encode_rows(job.encoder, job.X, begin, end, job.columns, job.first_row + begin)
    return 0


def byte_binner(thread_pool: ThreadPool, edges: Edges) -> Binner:
    encoder_for = cache(partial(make_encoder, edges))
    n_blocks = max(CELLS_PER_TASK // (BLOCK * len(edges.features)), 1)

    def bin_rows(X: np.ndarray, columns: np.ndarray, first_row: int) -> None:
        n_contiguous = len(X) // (BLOCK * 4 * thread_pool.size) if X.strides[0] == X.itemsize else 0
        rows_per_task = BLOCK * max(n_blocks, min(n_contiguous, CONTIGUOUS_BLOCKS))
        job = Encoding(Strided(X), encoder_for(X.dtype), columns, first_row, rows_per_task)
        thread_pool.run(encode_task(Record(job)), -(-len(X) // rows_per_task))

    return bin_rows


def encode(thread_pool: ThreadPool, X: np.ndarray | Pages, edges: Edges) -> BinnedMatrix:
    n_columns, binner, n_bins = (
        len(edges.features),
        byte_binner(thread_pool, edges),
        count_bins(edges),
    )
    if not isinstance(X, Pages):
        return BinnedMatrix(X, binner, n_bins, np.uint8, in_file=False)
    limit, fixed = X.budget.limit, storage.fixed_bytes(n_columns)
    X.budget.require(fixed)
    free = storage.UNLIMITED_BYTES if limit is None else limit - fixed
    # Training rows will need as much again for their tiles.
    codes = BinnedMatrix(X, binner, n_bins, np.uint8, in_file=2 * X.shape[0] * n_columns > free)
    if limit is not None:
        codes.keep_within(free)
    return codes


def count_bins(edges: Edges) -> np.ndarray:
    return 2 + np.diff(edges.start)
