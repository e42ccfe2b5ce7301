"""Cutting columns into bins: NumPy's SIMD sort, then a pass over the sorted values.

Columns of two values need no sort.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, load, put
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.cpu.runtime.records import Record, Strided
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.matrices import Cuts
from gpuensemble.backends.rules.cuts import CAP_ROUNDS, quantile_weight, weight_cap
from gpuensemble.backends.rules.ops import minimum, where

# Columns are copied out together, since each pass over a row-major X reads whole cache lines.
MAX_BATCH = 16
ROW_BLOCK = 256
CELLS_PER_THREAD = 50_000
# Columns of two values are looked for in tables of this many rows.
MIN_TESTED_ROWS = 4096
# A task's columns, and the rows that it tests together.
TESTED_COLUMNS = 32
TESTED_ROWS = 32
# What is copied between returns to Python, which answers Ctrl-C.
CUTS_PER_RUN = 1 << 20
# Of a float32.
MAGNITUDE_BITS = 0x7FFFFFFF
INFINITY_BITS = 0x7F800000


class CopyJob(NamedTuple):
    X: Array
    features: np.ndarray
    columns: np.ndarray  # (n_features, at least n_rows)
    first_row: int  # of `columns`, for the first of X
    rows_per_task: int


class CutJob(NamedTuple):
    values: np.ndarray  # (n_columns, n_rows): ascending, then NaN
    weights: np.ndarray  # of the same shape, in the same order; without columns if all are 1
    totals: np.ndarray  # (n_rows,), scratch: the weight of each distinct value
    n_bins: int
    columns: np.ndarray  # their rows of the next three
    below: np.ndarray
    above: np.ndarray
    n_cuts: np.ndarray


class PairJob(NamedTuple):
    X: Array
    values: np.ndarray  # (n_columns, 2), of X's dtype: the first two distinct ones, or NaN
    has_more: np.ndarray  # by column


class KeyJob(NamedTuple):
    """A float32 and its row fit one int64, and sorting those is much faster than argsort."""

    bits: np.ndarray  # the column's, as int32
    weights: np.ndarray
    keys: np.ndarray  # afterwards, the weights in the order of the values


def in_order(bits: int) -> int:
    """Between a float32's bits and an integer that sorts as it does, in either direction."""
    return bits ^ where(bits < 0, MAGNITUDE_BITS, 0)


@Kernel
def pack_keys(job: KeyJob, task: int, thread: int) -> int:
    for row in range(len(job.bits)):
        bits = get(job.bits, row)
        is_nan = bits & MAGNITUDE_BITS > INFINITY_BITS
        put(job.keys, row, in_order(where(is_nan, MAGNITUDE_BITS, bits)) << 32 | row)
    return 0


@Kernel
def unpack_keys(job: KeyJob, task: int, thread: int) -> int:
    for i in range(len(job.bits)):
        key = get(job.keys, i)
        put(job.bits, i, in_order(key >> 32))
        put(job.keys, i, get(job.weights, key & MAGNITUDE_BITS))
    return 0


@Kernel
def copy_columns(job: CopyJob, task: int, thread: int) -> int:
    stop = minimum((task + 1) * job.rows_per_task, len(job.X))
    for begin in range(task * job.rows_per_task, stop, ROW_BLOCK):
        for column in range(len(job.features)):
            feature, out = np.uint64(job.features[column]), job.columns[column]
            for row in range(begin, minimum(begin + ROW_BLOCK, stop)):
                put(out, job.first_row + row, job.X[np.uint64(row), feature])
    return 0


def has_third_value(column: np.ndarray, begin: int, end: int, pair: np.ndarray) -> bool:
    """Whether those rows have a value beside the pair, once that is filled up from them."""
    one, other = pair[0], pair[1]
    for first in range(begin, end, TESTED_ROWS):
        stop = minimum(first + TESTED_ROWS, end)
        if stop - first == TESTED_ROWS and column.strides[0] == column.itemsize:
            values = load(column, first, TESTED_ROWS)
            if count((values != one) & (values != other) & (values == values)) == 0:
                continue
        for row in range(first, stop):
            value = column[np.uint64(row)]
            if (value != one) & (value != other) & (value == value):
                if other == other:
                    return True
                pair[0], pair[1] = one, other = value, one
    return False


@Kernel
def find_pairs(job: PairJob, task: int, thread: int) -> int:
    X, first = job.X, task * TESTED_COLUMNS
    n_rows, stop = len(X), minimum(first + TESTED_COLUMNS, X.shape[1])
    step, n_left = n_rows if X.strides[0] == X.itemsize else TESTED_ROWS, stop - first
    for begin in range(0, n_rows, step):
        for column in range(first, stop):
            end, pair = minimum(begin + step, n_rows), job.values[column]
            if not job.has_more[column] and has_third_value(X[:, column], begin, end, pair):
                job.has_more[column] = True
                n_left -= 1
        if n_left == 0:
            break
    return 0


@routine
def cut_values(
    values: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    n_bins: int,
    below: np.ndarray,
    above: np.ndarray,
) -> int:
    """Cut sorted values, which are overwritten, and return the number of cuts."""
    weighted = len(weights) > 0

    # Gather the distinct values at the front, each with its weight.
    n_values, total, previous = 0, 0, np.nan
    for row in range(len(values)):
        value = get(values, row)
        if value != value:
            break
        weight = get(weights, row) if weighted else 1
        is_new = value != previous
        n_values += is_new
        total = where(is_new, 0, total) + weight
        put(values, n_values - 1, value)
        put(totals, n_values - 1, total)
        previous = value

    cap, capped_total = 1, n_values
    if n_values <= n_bins:
        n_bins = n_values  # with weights capped at 1, every value then fills a bin
    else:
        cap = 1 << 62
        for _ in range(CAP_ROUNDS):
            light_weight = n_heavy = 0
            for i in range(n_values):
                light_weight += where(get(totals, i) < cap, get(totals, i), 0)
                n_heavy += get(totals, i) >= cap
            tried, cap = cap, weight_cap(light_weight, n_heavy, n_bins)
            if cap == tried:
                break
        capped_total = 0
        for i in range(n_values):
            capped_total += minimum(get(totals, i), cap)

    n_cuts = n_passed = running = 0
    for k in range(1, n_bins):
        wanted = quantile_weight(k, capped_total, n_bins)
        if running < wanted:
            while running < wanted:
                running += minimum(get(totals, n_passed), cap)
                n_passed += 1
            if n_passed < n_values:
                below[n_cuts] = values[n_passed - 1]
                above[n_cuts] = values[n_passed]
                n_cuts += 1
    return n_cuts


@Kernel
def cut_column(job: CutJob, column: int, thread: int) -> int:
    values, weights = job.values[column], job.weights[column]
    feature = job.columns[column]
    job.n_cuts[feature] = cut_values(
        values, weights, job.totals, job.n_bins, job.below[feature], job.above[feature]
    )
    return 0


def find_cuts(
    X: np.ndarray, weights: np.ndarray | None, n_bins: int, thread_pool: ThreadPool
) -> Cuts:
    n_rows, n_features = X.shape
    below, above = np.empty((2, n_features, n_bins - 1))
    n_cuts = np.empty(n_features, dtype=np.int64)
    to_sort = np.arange(n_features)
    if n_rows >= MIN_TESTED_ROWS and n_bins > 1:
        unknown = np.full((n_features, 2), np.nan, X.dtype)
        pairs = PairJob(Strided(X), unknown, np.zeros(n_features, np.bool_))
        thread_pool.run(find_pairs(pairs), -(-n_features // TESTED_COLUMNS))
        below[:, 0], above[:, 0] = np.sort(pairs.values).T
        n_cuts[:], to_sort = ~np.isnan(above[:, 0]), np.flatnonzero(pairs.has_more)
    if (n_sorted := len(to_sort)) == 0:
        return _joined(below, above, n_cuts)
    # Each thread holds a few copies of a column: together, about the size of X at most.
    n_threads = thread_pool.at_most(
        min(n_rows * n_sorted // CELLS_PER_THREAD, max(n_features // 4, 2))
    )
    width = max(n_sorted // (3 * n_threads), CELLS_PER_THREAD // max(n_rows, 1), 1)
    width = min(width, n_sorted, MAX_BATCH)

    # One block for all threads: memory that a thread allocates itself stays with the process.
    block = np.empty((n_threads, 1 + -(-width * X.itemsize // 8), n_rows), dtype=np.int64)
    batches = iter(range(0, n_sorted, width))

    def cut_batches(memory: np.ndarray) -> None:
        totals, buffer = memory[0], memory[1:].reshape(-1).view(X.dtype)
        for first in batches:
            columns = to_sort[first : first + width]
            values = buffer[: len(columns) * n_rows].reshape(-1, n_rows)
            copy_columns(CopyJob(Strided(X), columns, values, 0, n_rows))()
            in_order = values, _sort(values, weights)
            job = cut_column(CutJob(*in_order, totals, n_bins, columns, below, above, n_cuts))
            for column in range(len(values)):
                job(column)

    if n_threads == 1:
        cut_batches(block[0])
    else:
        with ThreadPoolExecutor(n_threads) as pool:
            try:
                list(pool.map(cut_batches, block))
            finally:
                list(batches)  # after Ctrl-C, this leaves the threads nothing more to start
    return _joined(below, above, n_cuts)


def _joined(below: np.ndarray, above: np.ndarray, n_cuts: np.ndarray) -> Cuts:
    """The first cuts of each row, end to end."""
    start = np.zeros(len(n_cuts) + 1, dtype=np.int64)
    n_cuts.cumsum(out=start[1:])
    cuts = Cuts(np.empty(start[-1]), np.empty(start[-1]), start)
    step = max(CUTS_PER_RUN // max(below.shape[1], 1), 1)
    for first in range(0, len(n_cuts), step):
        stop = min(first + step, len(n_cuts))
        used = np.arange(below.shape[1]) < n_cuts[first:stop, None]
        cuts.below[start[first] : start[stop]] = below[first:stop][used]
        cuts.above[start[first] : start[stop]] = above[first:stop][used]
    return cuts


def _sort(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Sort each row of `values` in place, NaN last, and return the weights in that order."""
    if weights is None:
        values.sort()
        return np.empty((len(values), 0), dtype=np.int64)
    sorted_weights = np.empty(values.shape, dtype=np.int64)
    for column, out in zip(values, sorted_weights, strict=True):
        if column.dtype == np.float32:
            job = Record(KeyJob(column.view(np.int32), weights, out))
            pack_keys(job)()
            out.sort()
            unpack_keys(job)()
            continue
        # One NaN would take argsort off its SIMD route.
        present = ~np.isnan(column)
        kept = slice(None) if present.all() else present
        values_kept = column[kept]
        order = np.argsort(values_kept)
        out[: len(order)], column[: len(order)] = weights[kept][order], values_kept[order]
        column[len(order) :] = np.nan
    return sorted_weights
