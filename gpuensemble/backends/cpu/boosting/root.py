"""Starting a tree: choose the units, round the statistics, and sample the rows."""

import numpy as np

from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.feature_blocks import LANES
from gpuensemble.backends.cpu.boosting.histogram import HALF_CAPACITY
from gpuensemble.backends.cpu.boosting.state import PARTITION_ROWS, Growth
from gpuensemble.backends.cpu.runtime.intrinsics import fetch_add, get, low_float, put
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined
from gpuensemble.backends.cpu.runtime.lowering import SMALL_INTEGER
from gpuensemble.backends.rules.fixed_point import (
    MAGNITUDE_BIAS,
    N_MAGNITUDES,
    choose_unit,
    counting_unit,
    dispersion,
    fixed_gradient,
    fixed_hessian,
)
from gpuensemble.backends.rules.ops import maximum, minimum, power_of_two, to_float, where
from gpuensemble.backends.rules.record import (
    GRADIENT_UNIT,
    HESSIAN_UNIT,
    write_penalties,
    write_root,
)
from gpuensemble.backends.rules.sampling import DRAW_RANGE, is_sampled

# Statistics share a word if each fits its half, and if a half holds about a thousand average rows.
LARGEST_PACKED = 2.0**30
LARGEST_PACKED_MEAN = 2.0**21


@inlined
def number_of(row_numbers: np.ndarray, row: int) -> int:
    return get(row_numbers, row) if len(row_numbers) > 0 else row


@Kernel
def choose_units(w: Growth, task: int, thread: int) -> int:
    output = w.state[g.OUTPUT]
    counts = w.counts[0, output]
    for other in range(1, len(w.counts)):
        for m in range(2 * N_MAGNITUDES):
            counts[m] += w.counts[other, output, m]
            w.counts[other, output, m] = 0
    gradient_unit = choose_unit(counts, 0, w.extra_bits, 0)
    hessian_unit = counting_unit(
        choose_unit(counts, N_MAGNITUDES, w.extra_bits, w.count_bits), w.count_bits
    )
    write_penalties(w.terms, w.penalties, gradient_unit, hessian_unit, dispersion(counts))
    largest = 0.0
    total = 0.0
    for m in range(2 * N_MAGNITUDES):
        if counts[m] > 0:
            unit = gradient_unit if m < N_MAGNITUDES else hessian_unit
            bound = power_of_two(m % N_MAGNITUDES - MAGNITUDE_BIAS + 1) / unit
            largest = maximum(largest, bound * to_float(w.max_repeats))
            total += bound * to_float(counts[m])
            counts[m] = 0
    n_rows = to_float(w.n_rows)
    # Rounding adds up to a unit to each of a row's statistics.
    slack = (2.0 + power_of_two(w.count_bits)) * to_float(w.max_repeats)
    sums_fit = total + slack * n_rows <= HALF_CAPACITY
    rows_fit = largest + slack <= LARGEST_PACKED and total <= LARGEST_PACKED_MEAN * n_rows
    w.state[g.PACKED] = sums_fit or rows_fit
    w.state[g.BIN_WORDS] = LANES if sums_fit else 2 * LANES
    w.state[g.SMALL_SUMS] = total + slack * n_rows < SMALL_INTEGER
    w.state[g.N_SAMPLED] = 0
    w.state[g.ROOT_GRADIENT] = 0
    w.state[g.ROOT_HESSIAN] = 0
    return 0


@Kernel
def round_statistics(w: Growth, task: int, thread: int) -> int:
    statistics, hessians, repeats = w.statistics[w.state[g.OUTPUT]], w.hessians, w.repeats
    gradient_factor, count_bits = 1.0 / w.terms[GRADIENT_UNIT], w.count_bits
    hessian_factor = power_of_two(-count_bits) / w.terms[HESSIAN_UNIT]
    packed, key = w.state[g.PACKED], w.state[g.ROW_KEY]
    sampling = w.row_threshold < DRAW_RANGE
    taken, kept = w.row_scratch[thread, 0], w.row_scratch[thread, 1]
    gradient_sum = 0
    hessian_sum = 0
    last = minimum((task + 1) * w.rows_per_task, len(statistics))
    for begin in range(task * w.rows_per_task, last, PARTITION_ROWS):
        n = minimum(PARTITION_ROWS, last - begin)
        if sampling:
            for i in range(n):
                put(taken, i, is_sampled(key, number_of(w.row_numbers, begin + i), w.row_threshold))
            n_kept = 0
            for i in range(n):
                put(kept, n_kept, begin + i)
                n_kept += get(taken, i)
            at = fetch_add(w.state, g.N_SAMPLED, n_kept)
            for i in range(n_kept):
                put(w.rows, at + i, get(kept, i))
        else:
            for i in range(n):
                put(taken, i, 1)
                put(w.rows, begin + i, begin + i)
        if len(repeats) > 0:
            for i in range(n):
                put(taken, i, get(taken, i) * get(repeats, begin + i))
        for i in range(0 if packed else n):
            hessian = fixed_hessian(
                low_float(get(statistics, begin + i)), hessian_factor, count_bits
            )
            put(hessians, begin + i, hessian * get(taken, i))
        for i in range(n):
            word = get(statistics, begin + i)
            gradient = fixed_gradient(low_float(word >> 32), gradient_factor) * get(taken, i)
            hessian = fixed_hessian(low_float(word), hessian_factor, count_bits) * get(taken, i)
            gradient_sum += gradient
            hessian_sum += hessian
            put(statistics, begin + i, where(packed == 1, (gradient << 32) + hessian, gradient))
    fetch_add(w.state, g.ROOT_GRADIENT, gradient_sum)
    fetch_add(w.state, g.ROOT_HESSIAN, hessian_sum)
    return 0


@Kernel
def open_root(w: Growth, task: int, thread: int) -> int:
    state = w.state
    sums = state[g.ROOT_GRADIENT], state[g.ROOT_HESSIAN]
    write_root(w.nodes, w.floats, w.terms, w.groups, w.n_words, sums[0], sums[1], state[g.ROOT_KEY])
    w.places[0, g.BEGIN] = 0
    w.places[0, g.END] = state[g.N_SAMPLED] if w.row_threshold < DRAW_RANGE else len(w.hessians)
    state[g.DEPTH] = 0
    state[g.PARENTS] = 0
    state[g.FIRST] = 0
    state[g.STOP] = 1
    return 0
