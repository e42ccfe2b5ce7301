"""From raw scores to the root of a tree: statistics, their units, and their integer digits."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda import frontier
from gpuensemble.backends.cuda.frontier import DIGIT_BITS, MAX_DIGITS, N_DIGITS, Rows, Tree
from gpuensemble.backends.cuda.jit.language import (
    WARP,
    Pointer,
    atomic_add,
    atomic_max,
    int32,
    kernel,
    register_array,
    shared_array,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.pointwise import Scores, probability
from gpuensemble.backends.cuda.threads import (
    CHUNK_ROWS,
    ROWS_PER_LANE,
    WARP_BITS,
    append_rows,
    grid_index,
    grid_size,
    lane_index,
)
from gpuensemble.backends.protocol import Objective
from gpuensemble.backends.rules import fixed_point, splits
from gpuensemble.backends.rules.fixed_point import MAGNITUDE_BIAS, N_MAGNITUDES
from gpuensemble.backends.rules.ops import exponent_of, to_float
from gpuensemble.backends.rules.sampling import is_sampled

N_COUNTS = 2 * N_MAGNITUDES
LOW_HALF = (1 << 32) - 1
HALF_DIGIT = 1 << (DIGIT_BITS - 1)


class Statistics(NamedTuple):
    """One output's statistics before rounding."""

    gradients: Pointer  # float32 (n_rows,), like `hessians`
    hessians: Pointer
    counts: Pointer  # int64 (2, N_MAGNITUDES), of gradients and Hessians; zero between trees


def repeats_of(objective: Objective, row: int) -> int:
    if objective.repeats is None:
        return 1
    return objective.repeats[row]


@kernel(threads=N_COUNTS)
def take_statistics(
    objective: Objective, scores: Scores, normalisers: Pointer, statistics: Statistics, output: int
) -> None:
    loss = objective.loss
    counts = shared_array(np.int32, N_COUNTS)
    counts[thread_index()] = 0
    sync_block()
    for row in range(grid_index(), scores.n_rows, grid_size()):
        target = to_float(objective.target[row])
        if loss.inverse_link is None:
            prediction = probability(scores, normalisers, output, row)
            target = to_float(target == to_float(output))
        else:
            prediction = loss.inverse_link(scores.raw[output * scores.n_rows + row])
        weight = 1.0
        if objective.weights is not None:
            weight = objective.weights[row]
        factor = weight * objective.gradient_factor
        gradient = fixed_point.to_statistic(loss.gradient(prediction, target), factor)
        hessian = fixed_point.to_statistic(loss.hessian(prediction, target), weight)
        statistics.gradients[row] = gradient
        statistics.hessians[row] = hessian
        repeats = repeats_of(objective, row)
        atomic_add(counts, fixed_point.magnitude(gradient), repeats)
        atomic_add(counts, fixed_point.magnitude(hessian) + N_MAGNITUDES, repeats)
    sync_block()
    if counts[thread_index()] != 0:
        # Read as unsigned, since the repeats may sum to 2**31.
        atomic_add(statistics.counts, thread_index(), counts[thread_index()] & LOW_HALF)


@kernel(threads=N_COUNTS)
def start_tree(
    tree: Tree,
    statistics: Statistics,
    penalties: Pointer,
    extra_bits: int,
    repeat_bits: int,
    root_key: int,
) -> None:
    """One block chooses the units and plants an empty root. No repeat exceeds 2**repeat_bits."""
    counts = shared_array(np.int64, N_COUNTS)
    units = shared_array(np.float64, 2)
    most_bits = shared_array(np.int32, 1)
    thread = thread_index()
    counts[thread] = statistics.counts[thread]
    statistics.counts[thread] = 0
    if thread == 0:
        most_bits[0] = 1
    sync_block()
    if thread < 2:
        units[thread] = fixed_point.choose_unit(counts, thread * N_MAGNITUDES, extra_bits)
    sync_block()
    if counts[thread] > 0:
        ceiling = thread % N_MAGNITUDES - MAGNITUDE_BIAS + 1
        atomic_max(most_bits, 0, int32(ceiling - exponent_of(units[thread // N_MAGNITUDES])))
    sync_block()
    if thread == 0:
        splits.write_terms(tree.terms, penalties, units[0], units[1])
        # The root's sums are filled in from its histogram.
        splits.write_leaf(tree.nodes, 0, 0, 0, root_key)
        tree.begin[0] = 0
        tree.end[0] = 0
        tree.state[frontier.START] = 0
        tree.state[frontier.STOP] = 1
        tree.state[frontier.N_DERIVED] = 0
        n_digits = (most_bits[0] + repeat_bits + DIGIT_BITS - 1) // DIGIT_BITS
        tree.state[N_DIGITS] = min(n_digits, MAX_DIGITS)


def lowest_digit(value: int) -> int:
    """Digits take either sign, so that their sums seldom leave the range of an int32."""
    return ((value + HALF_DIGIT) & (2 * HALF_DIGIT - 1)) - HALF_DIGIT


def pair_of(gradient: int, hessian: int) -> int:
    return hessian * (1 << 32) + (gradient & LOW_HALF)


def write_digits(rows: Rows, row: int, n_digits: int, gradient: int, hessian: int) -> None:
    for digit in unrolled(MAX_DIGITS - 1):
        if digit == n_digits - 1:
            break
        gradient_digit = lowest_digit(gradient)
        hessian_digit = lowest_digit(hessian)
        rows.digits[digit * rows.n_rows + row] = pair_of(gradient_digit, hessian_digit)
        gradient = (gradient - gradient_digit) >> DIGIT_BITS
        hessian = (hessian - hessian_digit) >> DIGIT_BITS
    rows.digits[(n_digits - 1) * rows.n_rows + row] = pair_of(gradient, hessian)


@kernel(threads=256, registers=128)
def round_statistics(
    tree: Tree,
    rows: Rows,
    objective: Objective,
    statistics: Statistics,
    row_threshold: int,
    row_key: int,
) -> None:
    """A warp per chunk writes the rows' digits, and gives the sampled rows to the root."""
    own_rows = register_array(np.int32, ROWS_PER_LANE)
    gradients = register_array(np.float32, ROWS_PER_LANE)
    hessians = register_array(np.float32, ROWS_PER_LANE)
    per_gradient_unit = 1.0 / tree.terms[splits.GRADIENT_UNIT]
    per_hessian_unit = 1.0 / tree.terms[splits.HESSIAN_UNIT]
    n_digits = tree.state[N_DIGITS]
    n_chunks = (rows.n_rows + CHUNK_ROWS - 1) // CHUNK_ROWS
    for chunk in range(grid_index() >> WARP_BITS, n_chunks, grid_size() >> WARP_BITS):
        first = chunk * CHUNK_ROWS + lane_index()
        # All loads come before the first store, so that they overlap.
        for k in unrolled(ROWS_PER_LANE):
            own_rows[k] = min(first + k * WARP, rows.n_rows - 1)
            gradients[k] = statistics.gradients[own_rows[k]]
            hessians[k] = statistics.hessians[own_rows[k]]
        sampled = 0
        for k in unrolled(ROWS_PER_LANE):
            row = first + k * WARP
            if row < rows.n_rows:
                repeats = repeats_of(objective, row)
                gradient = fixed_point.fixed_gradient(gradients[k], per_gradient_unit)
                hessian = fixed_point.fixed_hessian(hessians[k], per_hessian_unit)
                write_digits(rows, row, n_digits, gradient * repeats, hessian * repeats)
                sampled |= is_sampled(row_key, row, row_threshold) << k
        append_rows(own_rows, sampled, rows.orders, tree.end, 1)
