"""Exact weighted quantiles, for a batch of columns at a time.

The values become integer keys, which CuPy sorts by radix. A block per column then finds the cuts
by binary searches alone, so it never lists the distinct values. A value's rows are a *run* of
equal keys.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, IntPointer
from gpuensemble.backends.cuda.runtime import language, threads
from gpuensemble.backends.cuda.runtime.buffers import empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import shared_array, sync_block, thread_index
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime.matrix import Matrix, cell, matrix_of
from gpuensemble.backends.cuda.runtime.threads import first_above
from gpuensemble.backends.protocol.matrices import Cuts, PendingMatrix, arrived
from gpuensemble.backends.rules.cuts import CAP_ROUNDS, WEIGHT_BITS, quantile_weight, weight_cap
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.splits import N_BINS

# A batch has at most this many cells, unless it is a `PendingMatrix`'s group, and takes at most
# this part of the free memory.
BATCH_CELLS = 1 << 26
MEMORY_FRACTION = 1 / 2
# Beside its key, what a cell takes while it is being sorted. Weights add as much to that, and as
# much to every cell of the batch.
SORT_BYTES = 16
# Weights are accumulated across the columns of a batch.
BATCH_COLUMNS = 1 << (62 - WEIGHT_BITS)
# A float32 column of this many rows has a sort to itself, by 32-bit keys, which moves a quarter of
# the bytes. Shorter ones would leave the GPU idle. They share one sort, with their numbers in the
# upper half of 64-bit keys.
LONG_ROWS = 1 << 19
SHORT_COLUMN_STEP = 1 << 32


class SortKeys(NamedTuple):
    """A key is the bits of a value's size, with the value's sign. NaN comes after infinity."""

    keys: IntPointer  # int32 or int64 (n_columns, n_rows)
    n_rows: int
    size_mask: int
    infinity: int
    column_step: int  # from one column's keys to the next one's; 0 if each is sorted alone


class SortedColumn(NamedTuple):
    """A sorted column without its missing values."""

    keys: IntPointer
    running: IntPointer  # the cumulative weight before each position; None for weights of 1
    length: int


class HeavyValues(NamedTuple):
    """The heavy values found so far, in any order."""

    begin: IntPointer  # the weight before the value's run
    end: IntPointer  # the weight up to the end of its run
    n_values: int


def find_cuts(gpu: Gpu, X: Array | PendingMatrix, weights: Array | None, n_bins: int) -> Cuts:
    n_rows, n_features = X.shape
    sides = gpu.xp.zeros((n_features, 2, n_bins - 1), dtype=np.int64, device=gpu.device)
    count = empty(gpu, n_features, "int64")
    X, blocks = _blocks(gpu, X, weights is not None)
    bits = X.view(f"i{X.itemsize}")
    for rows, columns in blocks:
        n_columns = columns.stop - columns.start
        if rows.start == 0:
            batch = _make_batch(gpu, X.dtype, n_rows, n_columns)
        block = matrix_of(gpu, bits[rows, columns])
        launch_over(gpu, write_keys, block.n_rows, block, batch)(rows.start)
        if rows.stop == n_rows:
            running = _sort(gpu, batch, weights)
            found = sides[columns], count[columns]
            Launch(gpu, cut_columns, n_columns, batch, running, n_bins, *found)()
            del batch, running
    keys, n_cuts = gpu.download(sides), gpu.download(count)
    used = np.arange(n_bins - 1) < n_cuts[:, None]
    below, above = (_values_of(keys[:, side][used], X.dtype) for side in (0, 1))
    return Cuts(below, above, np.cumulative_sum(n_cuts, include_initial=True))


def _blocks(
    gpu: Gpu, X: Array | PendingMatrix, is_weighted: bool
) -> tuple[Array, Iterable[tuple[slice, slice]]]:
    """The matrix, and the blocks in which to read it, as a `PendingMatrix` has them."""
    (n_rows, n_features), dtype = X.shape, X.dtype
    row_bytes = int(gpu.free_bytes() * MEMORY_FRACTION) // n_rows
    sort_bytes = SORT_BYTES << is_weighted
    if _share_a_sort(dtype, n_rows):
        affordable = row_bytes // (8 + SORT_BYTES * is_weighted + sort_bytes)
    else:
        affordable = (row_bytes - sort_bytes) // (dtype.itemsize + SORT_BYTES * is_weighted)
    most_columns = min(max(affordable, 1), BATCH_COLUMNS)
    if isinstance(X, PendingMatrix):
        if X.group_size <= most_columns:
            return X.array, X.blocks
        X = arrived(X)
    size = min(max(BATCH_CELLS // n_rows, 1), most_columns)
    starts = range(0, n_features, size)
    return X, ((slice(0, n_rows), slice(first, min(first + size, n_features))) for first in starts)


def _share_a_sort(dtype: np.dtype, n_rows: int) -> bool:
    return dtype == np.float32 and n_rows < LONG_ROWS


def _make_batch(gpu: Gpu, dtype: np.dtype, n_rows: int, n_columns: int) -> SortKeys:
    integers = np.dtype(f"i{dtype.itemsize}")
    shares_sort = _share_a_sort(dtype, n_rows) and n_columns > 1
    keys = empty(gpu, n_rows * n_columns, "int64" if shares_sort else integers.name)
    infinity = np.array(np.inf, dtype).view(integers).item()
    return SortKeys(keys, n_rows, np.iinfo(integers).max, infinity, SHORT_COLUMN_STEP * shares_sort)


def _sort(gpu: Gpu, batch: SortKeys, weights: Array | None) -> Array | None:
    """Sort the keys in place. With weights, give the cumulative weight before each."""
    xp, keys = gpu.xp, batch.keys
    length = keys.size if batch.column_step else batch.n_rows
    parts = [slice(begin, begin + length) for begin in range(0, keys.size, length)]
    if weights is None:
        for part in parts:
            keys[part].sort()
        return None
    in_order = zeros(gpu, keys.size + 1, "int64")
    for part in parts:
        order = xp.argsort(keys[part], stable=False)
        keys[part] = xp.take(keys[part], order)
        in_order[1:][part] = xp.take(weights, order % batch.n_rows)
    return xp.cumulative_sum(in_order)


def _values_of(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    sizes = np.abs(keys).astype(f"i{dtype.itemsize}").view(dtype)
    return np.copysign(sizes, keys, dtype=np.float64)


@language.kernel(threads=256)
def write_keys(bits: Matrix, batch: SortKeys, first_row: int) -> None:
    for row in range(threads.grid_index(), bits.n_rows, threads.grid_size()):
        for column in range(bits.n_columns):
            word = to_int(cell(bits, row, column))
            key = min(word & batch.size_mask, batch.infinity + 1)
            if word < 0 and key <= batch.infinity:
                key = -key
            batch.keys[column * batch.n_rows + first_row + row] = key + column * batch.column_step


def weight_before(column: SortedColumn, position: int) -> int:
    if column.running is None:
        return position
    return column.running[position] - column.running[0]


def capped(weight: int, heavy: HeavyValues, cap: int) -> int:
    """What is left of a cumulative weight when each heavy value counts for at most `cap`."""
    left = weight
    for k in range(heavy.n_values):
        left -= max(min(weight, heavy.end[k]) - heavy.begin[k] - cap, 0)
    return left


def first_reaching(column: SortedColumn, heavy: HeavyValues, cap: int, wanted: int) -> int:
    """The position at which the capped cumulative weight reaches `wanted`."""
    low = 0
    high = column.length - 1
    while low < high:
        middle = (low + high) >> 1
        if capped(weight_before(column, middle + 1), heavy, cap) >= wanted:
            high = middle
        else:
            low = middle + 1
    return low


def end_of_run(column: SortedColumn, position: int) -> int:
    return first_above(column.keys, position, column.length, column.keys[position])


def list_few_runs(column: SortedColumn, n_bins: int, cuts: IntPointer) -> int:
    """Count the runs after the first, up to n_bins or a few more; if fewer, list their starts."""
    n_found = shared_array(np.int32, 1)
    if thread_index() == 0:
        n_found[0] = 0
    sync_block()
    # Each thread looks for the runs that start in its own part, just after `position`.
    position = column.length * thread_index() // N_BINS
    stop = min(column.length * (thread_index() + 1) // N_BINS + 1, column.length)
    while position < stop:
        position = first_above(column.keys, position, stop, column.keys[position])
        if position < stop:
            place = language.atomic_add(n_found, 0, 1)
            if place >= n_bins:
                break
            cuts[place] = position
    sync_block()
    return n_found[0]


def quantile_cut(column: SortedColumn, n_bins: int, scratch: IntPointer) -> int:
    """For thread k, the position after quantile k + 1; the column's length if there is none."""
    heavy = HeavyValues(shared_array(np.int64, N_BINS), shared_array(np.int64, N_BINS), 0)
    k = thread_index() + 1
    total = weight_before(column, column.length)
    cap = 0
    for _ in range(CAP_ROUNDS):
        light_weight = capped(total, heavy, 0)
        cap = weight_cap(light_weight, heavy.n_values, n_bins)
        # Among the light values, one that reaches the cap must span a multiple of it. The thread
        # of its first multiple reports it.
        begin = 0
        end = 0
        is_new = 0
        if k * cap <= light_weight:
            position = first_reaching(column, heavy, 0, k * cap)
            run = first_above(column.keys, 0, position, column.keys[position] - 1)
            begin = weight_before(column, run)
            end = weight_before(column, end_of_run(column, position))
            if end - begin >= cap and capped(begin, heavy, 0) >= (k - 1) * cap:
                is_new = 1
        new_values = threads.block_prefix(is_new, scratch)
        if is_new == 1:
            heavy.begin[heavy.n_values + new_values.before] = begin
            heavy.end[heavy.n_values + new_values.before] = end
        heavy = HeavyValues(heavy.begin, heavy.end, heavy.n_values + new_values.total)
        sync_block()
    if k >= n_bins:
        return column.length
    wanted = quantile_weight(k, capped(total, heavy, cap), n_bins)
    return end_of_run(column, first_reaching(column, heavy, cap, wanted))


@language.kernel(threads=N_BINS)
def cut_columns(
    batch: SortKeys, running: IntPointer, n_bins: int, sides: IntPointer, count: IntPointer
) -> None:
    """A block per column. A cut is the position of the first key above it."""
    cuts = shared_array(np.int64, N_BINS)
    scratch = shared_array(np.int64, language.WARP)
    number = language.block_index()
    thread = thread_index()
    keys = batch.keys + number * batch.n_rows
    zero = number * batch.column_step
    length = first_above(keys, 0, batch.n_rows, zero + batch.infinity)
    if running is None:
        column = SortedColumn(keys, None, length)
    else:
        column = SortedColumn(keys, running + number * batch.n_rows, length)

    cuts[thread] = length
    if list_few_runs(column, n_bins, cuts) >= n_bins:
        cuts[thread] = quantile_cut(column, n_bins, scratch)
    sync_block()
    cut = cuts[thread]
    if thread > 0 and cuts[thread - 1] == cut:
        cut = length
    sync_block()
    cuts[thread] = cut
    sync_block()

    rank = 0
    n_cuts = 0
    for other in range(n_bins - 1):
        rank += cuts[other] < cut
        n_cuts += cuts[other] < length
    if cut < length:
        below = sides + number * 2 * (n_bins - 1)
        below[rank] = keys[cut - 1] - zero
        below[n_bins - 1 + rank] = keys[cut] - zero
    if thread == 0:
        count[number] = n_cuts
