"""From raw scores to the root of a tree: statistics, their units, and their integer digits."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.binning.encode import MAX_DIGITS
from gpuensemble.backends.cuda.boosting import state
from gpuensemble.backends.cuda.boosting.state import DIGIT_BITS, RowBuffers, Sums, Tree
from gpuensemble.backends.cuda.pointwise import Scores, probability
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    atomic_add,
    atomic_max,
    bits_of_single,
    int32,
    kernel,
    register_array,
    shared_array,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import (
    CHUNK_ROWS,
    ROWS_PER_LANE,
    WARP_BITS,
    add_over_block,
    append_rows,
    grid_index,
    grid_size,
    lane_index,
)
from gpuensemble.backends.protocol.boosting import Objective
from gpuensemble.backends.rules import fixed_point, record
from gpuensemble.backends.rules.fixed_point import LOSS_LOW_BITS, LOSS_LOW_MASK, N_MAGNITUDES
from gpuensemble.backends.rules.ops import exponent_of, to_float, to_single
from gpuensemble.backends.rules.sampling import is_sampled

N_COUNTS = 2 * N_MAGNITUDES
LARGEST_STATISTIC = to_single(fixed_point.LARGEST_STATISTIC)
MANTISSA_BITS = 23
HALF_DIGIT = 1 << (DIGIT_BITS - 1)


class Statistics(NamedTuple):
    """A round's statistics before rounding."""

    gradients: Pointer  # float32 (n_outputs, n_rows), like `hessians`
    hessians: Pointer
    # int64 (n_outputs, 2, N_MAGNITUDES), of gradients and Hessians; zeroed by the output's tree
    counts: Pointer
    repeats: Pointer | None
    n_rows: int
    row_numbers: Pointer | None  # int64, as in `Shard`


class Units(NamedTuple):
    """What rounds a tree's statistics."""

    per_gradient: float
    per_hessian: float
    count_bits: int


def number_of(row_numbers: Pointer | None, row: int) -> int:
    if row_numbers is None:
        return row
    return row_numbers[row]


def repeats_of(statistics: Statistics, row: int) -> int:
    if statistics.repeats is None:
        return 1
    return statistics.repeats[row]


def to_statistic(derivative: float, factor: float) -> float:
    """The rule of that name, clipped after rounding, since its limit is a float32."""
    return min(max(to_single(derivative * factor), -LARGEST_STATISTIC), LARGEST_STATISTIC)


def magnitude(statistic: float) -> int:
    """The rule of that name, without a conversion to float64."""
    return (bits_of_single(statistic) >> MANTISSA_BITS) & (N_MAGNITUDES - 1)


@kernel(threads=N_COUNTS, registers=128)
def take_statistics(
    objective: Objective,
    scores: Scores,
    normalisers: Pointer | None,
    target_step: int,
    statistics: Statistics,
    losses: Pointer,
    entry: int,
) -> None:
    """Also add the two parts of the loss to `losses`, from `entry` on."""
    loss = objective.loss
    counts = shared_array(np.int32, N_COUNTS)
    high_loss = 0
    low_loss = 0
    for output in range(scores.n_outputs):
        counts[thread_index()] = 0
        sync_block()
        parameter = objective.parameters[output]
        for row in range(grid_index(), scores.n_rows, grid_size()):
            at = output * scores.n_rows + row
            target = to_float(objective.target[output * target_step + row])
            if loss.inverse_link is None:
                prediction = probability(scores, normalisers, output, row)
                target = to_float(target == to_float(output))
            else:
                prediction = loss.inverse_link(scores.raw[at])
            weight = 1.0
            if objective.weights is not None:
                weight = objective.weights[row]
            slope = loss.gradient(prediction, target, parameter)
            curvature = loss.hessian(prediction, target, parameter)
            gradient = to_statistic(slope, weight * objective.gradient_factor)
            hessian = to_statistic(curvature, weight * objective.hessian_factor)
            statistics.gradients[at] = gradient
            statistics.hessians[at] = hessian
            repeats = repeats_of(statistics, row)
            atomic_add(counts, magnitude(gradient), repeats)
            atomic_add(counts, magnitude(hessian) + N_MAGNITUDES, repeats)
            value = loss.value(prediction, target, parameter, objective.loss_factor)
            fixed = fixed_point.fixed_loss(value, weight)
            high_loss += (fixed >> LOSS_LOW_BITS) * repeats
            low_loss += (fixed & LOSS_LOW_MASK) * repeats
        sync_block()
        # Read as unsigned, since the repeats may sum to 2**31.
        count = counts[thread_index()] & state.LOW_HALF
        if count != 0:
            atomic_add(statistics.counts, output * N_COUNTS + thread_index(), count)
    add_over_block(losses + entry, high_loss)
    add_over_block(losses + entry + 1, low_loss)


@kernel(threads=N_COUNTS)
def start_tree(
    tree: Tree,
    statistics: Statistics,
    extra_bits: int,
    repeat_bits: int,
    output: int,
    root_key: int,
) -> None:
    """One thread block chooses units and writes an empty root. No repeat exceeds 2**repeat_bits."""
    counts = shared_array(np.int64, N_COUNTS)
    units = shared_array(np.float64, 2)
    most_bits = shared_array(np.int32, 1)
    thread = thread_index()
    counts[thread] = statistics.counts[output * N_COUNTS + thread]
    statistics.counts[output * N_COUNTS + thread] = 0
    if thread == 0:
        most_bits[0] = 1 + tree.params.count_bits
    sync_block()
    if thread < 2:
        spare_bits = thread * tree.params.count_bits
        unit = fixed_point.choose_unit(counts, thread * N_MAGNITUDES, extra_bits, spare_bits)
        units[thread] = fixed_point.counting_unit(unit, spare_bits)
    sync_block()
    if counts[thread] > 0:
        ceiling = thread % N_MAGNITUDES - fixed_point.MAGNITUDE_BIAS + 1
        atomic_max(most_bits, 0, int32(ceiling - exponent_of(units[thread // N_MAGNITUDES])))
    sync_block()
    if thread == 0:
        record.write_penalties(tree, units[0], units[1], fixed_point.dispersion(counts))
        # The search fills in the root's sums.
        record.write_root(tree, 0, 0, root_key)
        tree.begin[0] = 0
        tree.end[0] = 0
        tree.norms[0] = 0
        tree.state.first = 0
        tree.state.stop = 1
        tree.state.n_derived = 0
        n_digits = (most_bits[0] + repeat_bits + DIGIT_BITS - 1) // DIGIT_BITS
        tree.state.n_digits = min(n_digits, MAX_DIGITS)


def units_of(tree: Tree) -> Units:
    count_bits = tree.params.count_bits
    hessian_unit = fixed_point.counting_unit(tree.penalties.hessian_unit, -count_bits)
    return Units(1.0 / tree.penalties.gradient_unit, 1.0 / hessian_unit, count_bits)


def rounded(units: Units, gradient: float, hessian: float, repeats: int) -> Sums:
    return Sums(
        fixed_point.fixed_gradient(gradient, units.per_gradient) * repeats,
        fixed_point.fixed_hessian(hessian, units.per_hessian, units.count_bits) * repeats,
    )


def lowest_digit(value: int) -> int:
    """Digits take either sign, so that their sums seldom leave the range of an int32."""
    return ((value + HALF_DIGIT) & (2 * HALF_DIGIT - 1)) - HALF_DIGIT


def write_digits(rows: RowBuffers, row: int, n_digits: int, gradient: int, hessian: int) -> None:
    for digit in unrolled(MAX_DIGITS - 1):
        if digit == n_digits - 1:
            break
        gradient_digit = lowest_digit(gradient)
        hessian_digit = lowest_digit(hessian)
        rows.digits[digit * rows.n_rows + row] = state.pair_of(gradient_digit, hessian_digit)
        gradient = (gradient - gradient_digit) >> DIGIT_BITS
        hessian = (hessian - hessian_digit) >> DIGIT_BITS
    rows.digits[(n_digits - 1) * rows.n_rows + row] = state.pair_of(gradient, hessian)


@kernel(threads=256, registers=128)
def round_statistics(
    tree: Tree, rows: RowBuffers, statistics: Statistics, output: int, row_key: int
) -> None:
    """A warp per chunk writes the rows' digits, and gives the sampled rows to the root."""
    own_rows = register_array(np.int32, ROWS_PER_LANE)
    gradients = register_array(np.float32, ROWS_PER_LANE)
    hessians = register_array(np.float32, ROWS_PER_LANE)
    units = units_of(tree)
    n_digits = tree.state.n_digits
    n_chunks = (rows.n_rows + CHUNK_ROWS - 1) // CHUNK_ROWS
    for chunk in range(grid_index() >> WARP_BITS, n_chunks, grid_size() >> WARP_BITS):
        first = chunk * CHUNK_ROWS + lane_index()
        # All loads come before the first store, so that they overlap.
        for k in unrolled(ROWS_PER_LANE):
            at = output * rows.n_rows + min(first + k * WARP, rows.n_rows - 1)
            gradients[k] = statistics.gradients[at]
            hessians[k] = statistics.hessians[at]
        for k in unrolled(ROWS_PER_LANE):
            row = first + k * WARP
            if row < rows.n_rows:
                whole = rounded(units, gradients[k], hessians[k], repeats_of(statistics, row))
                write_digits(rows, row, n_digits, whole.gradient, whole.hessian)
        sampled = 0
        for row in range(first, min(first + CHUNK_ROWS, rows.n_rows), WARP):
            number = number_of(statistics.row_numbers, row)
            is_in = is_sampled(row_key, number, tree.params.row_threshold)
            sampled |= is_in << ((row - first) >> WARP_BITS)
        for k in unrolled(ROWS_PER_LANE):
            own_rows[k] = first + k * WARP
        append_rows(own_rows, sampled, rows.orders, tree.end, 1)
