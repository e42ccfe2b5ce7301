"""Exact weighted quantiles, for a batch of columns at a time.

The values become integer keys, which CuPy sorts by radix. A block per column then finds the cuts
by binary searches alone, so it never lists the distinct values. A value's rows are a *run* of
equal keys.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.jit.language import (
    WARP,
    Pointer,
    atomic_add,
    bits_of_float,
    block_index,
    float_of_bits,
    kernel,
    shared_array,
    sync_block,
    thread_index,
)
from gpuensemble.backends.cuda.jit.launch import Launch, launch_over
from gpuensemble.backends.cuda.matrix import Matrix, cell, matrix_of
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.cuda.threads import (
    block_prefix,
    first_above,
    grid_index,
    grid_size,
    ordered_bits,
)
from gpuensemble.backends.matrices import Cuts
from gpuensemble.backends.protocol import Array
from gpuensemble.backends.rules.cuts import CAP_ROUNDS, WEIGHT_BITS, quantile_weight, weight_cap
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.splits import N_BINS

# A batch has at most this many cells, or one for this many bytes of the GPU's memory. Sorting
# takes about 24 bytes a cell, and 56 with weights.
BATCH_CELLS = 1 << 26
MEMORY_PER_CELL = 512
# Weights are accumulated across the columns of a batch.
BATCH_COLUMNS = 1 << (62 - WEIGHT_BITS)

NAN_BITS = 0x7FF8 << 48
# A float32 leaves this many low bits of its float64 clear. Shifting them out makes room for the
# column's number in the key, so that one sort orders the whole batch.
SINGLE_SPARE_BITS = 29


class Batch(NamedTuple):
    keys: Pointer  # int64 (n_columns, n_rows)
    n_rows: int
    spare_bits: int
    column_step: int  # from one column's keys to the next one's


class Column(NamedTuple):
    """A sorted column without its missing values."""

    keys: Pointer
    running: Pointer | None  # the cumulative weight before each position; None for weights of 1
    length: int


class Heavy(NamedTuple):
    """The heavy values found so far, in any order."""

    begin: Pointer  # the weight before the value's run
    end: Pointer  # the weight up to the end of its run
    n_values: int


def find_cuts(gpu: Gpu, X: Array, weights: Array | None, n_bins: int) -> Cuts:
    xp = gpu.xp
    n_rows, n_features = X.shape
    n_cells = min(BATCH_CELLS, gpu.capacity.memory_bytes // MEMORY_PER_CELL)
    batch_size = min(max(n_cells // n_rows, 1), BATCH_COLUMNS)
    sides = xp.zeros((n_features, 2, n_bins - 1), dtype=xp.float64, device=gpu.device)
    count = xp.empty(n_features, dtype=xp.int64, device=gpu.device)
    for first in range(0, n_features, batch_size):
        stop = min(first + batch_size, n_features)
        batch, running = _sort(gpu, X[:, first:stop], weights)
        found = sides[first:stop, ...], count[first:stop]
        Launch(gpu, cut_columns, stop - first, batch, running, n_bins, *found)()
        del batch, running
    on_host, n_cuts = gpu.download(sides), gpu.download(count)
    used = np.arange(n_bins - 1) < n_cuts[:, None]
    start = np.cumulative_sum(n_cuts, include_initial=True)
    return Cuts(on_host[:, 0][used], on_host[:, 1][used], start)


def _sort(gpu: Gpu, X: Array, weights: Array | None) -> tuple[Batch, Array | None]:
    """The sorted keys of some columns, and the cumulative weight before each key."""
    xp = gpu.xp
    n_rows, n_cells = X.shape[0], X.size
    keys = xp.empty(n_cells, dtype=xp.int64, device=gpu.device)
    if X.dtype == xp.float32:
        batch = Batch(keys, n_rows, SINGLE_SPARE_BITS, 1 << (64 - SINGLE_SPARE_BITS))
        parts = [slice(0, n_cells)]
    else:
        batch = Batch(keys, n_rows, 0, 0)
        parts = [slice(begin, begin + n_rows) for begin in range(0, n_cells, n_rows)]
    launch_over(gpu, write_keys, n_rows, matrix_of(gpu, X), batch)()
    if weights is None:
        for part in parts:
            keys[part] = xp.sort(keys[part], stable=False)
        return batch, None
    in_order = xp.zeros(n_cells + 1, dtype=xp.int64, device=gpu.device)
    for part in parts:
        order = xp.argsort(keys[part], stable=False)
        keys[part] = xp.take(keys[part], order)
        in_order[1:][part] = xp.take(weights, order % n_rows)
    return batch, xp.cumulative_sum(in_order)


def key_of_bits(batch: Batch, column: int, bits: int) -> int:
    return (ordered_bits(bits) >> batch.spare_bits) + column * batch.column_step


def value_of_key(batch: Batch, column: int, key: int) -> float:
    ordered = key - column * batch.column_step
    size = float_of_bits(abs(ordered) << batch.spare_bits)
    return -size if ordered < 0 else size


@kernel(threads=256)
def write_keys(X: Matrix, batch: Batch) -> None:
    for row in range(grid_index(), X.n_rows, grid_size()):
        for column in range(X.n_columns):
            value = to_float(cell(X, row, column))
            bits = bits_of_float(value) if value == value else NAN_BITS
            batch.keys[column * X.n_rows + row] = key_of_bits(batch, column, bits)


def weight_before(column: Column, position: int) -> int:
    if column.running is None:
        return position
    return column.running[position] - column.running[0]


def capped(weight: int, heavy: Heavy, cap: int) -> int:
    """What is left of a cumulative weight when each heavy value counts for at most `cap`."""
    left = weight
    for k in range(heavy.n_values):
        left -= max(min(weight, heavy.end[k]) - heavy.begin[k] - cap, 0)
    return left


def first_reaching(column: Column, heavy: Heavy, cap: int, wanted: int) -> int:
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


def end_of_run(column: Column, position: int) -> int:
    return first_above(column.keys, position, column.length, column.keys[position])


def list_few_runs(column: Column, n_bins: int, cuts: Pointer) -> int:
    """Count the runs after the first, up to n_bins or a few more; if fewer, list their starts."""
    n_found = shared_array(np.int32, 1)
    if thread_index() == 0:
        n_found[0] = 0
    sync_block()
    # Each thread looks for the runs that start in its own stretch, just after `position`.
    position = column.length * thread_index() // N_BINS
    stop = min(column.length * (thread_index() + 1) // N_BINS + 1, column.length)
    while position < stop:
        position = first_above(column.keys, position, stop, column.keys[position])
        if position < stop:
            place = atomic_add(n_found, 0, 1)
            if place >= n_bins:
                break
            cuts[place] = position
    sync_block()
    return n_found[0]


def quantile_cut(column: Column, n_bins: int, scratch: Pointer) -> int:
    """For thread k, the position after quantile k + 1; the column's length if there is none."""
    heavy = Heavy(shared_array(np.int64, N_BINS), shared_array(np.int64, N_BINS), 0)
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
        new_values = block_prefix(is_new, scratch)
        if is_new == 1:
            heavy.begin[heavy.n_values + new_values.before] = begin
            heavy.end[heavy.n_values + new_values.before] = end
        heavy = Heavy(heavy.begin, heavy.end, heavy.n_values + new_values.total)
        sync_block()
    if k >= n_bins:
        return column.length
    wanted = quantile_weight(k, capped(total, heavy, cap), n_bins)
    return end_of_run(column, first_reaching(column, heavy, cap, wanted))


@kernel(threads=N_BINS)
def cut_columns(
    batch: Batch, running: Pointer | None, n_bins: int, sides: Pointer, count: Pointer
) -> None:
    """A block per column. A cut is the position of the first key above it."""
    cuts = shared_array(np.int64, N_BINS)
    scratch = shared_array(np.int64, WARP)
    number = block_index()
    thread = thread_index()
    keys = batch.keys + number * batch.n_rows
    length = first_above(keys, 0, batch.n_rows, key_of_bits(batch, number, NAN_BITS) - 1)
    if running is None:
        column = Column(keys, None, length)
    else:
        column = Column(keys, running + number * batch.n_rows, length)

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
        below[rank] = value_of_key(batch, number, keys[cut - 1])
        below[n_bins - 1 + rank] = value_of_key(batch, number, keys[cut])
    if thread == 0:
        count[number] = n_cuts
