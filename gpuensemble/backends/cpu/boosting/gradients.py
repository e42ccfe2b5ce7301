"""From raw scores to the root of a tree: gradients and Hessians, their units, their integers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Float
from gpuensemble.backends.cpu.boosting.state import (
    BYTE_LANES,
    HALF_CAPACITY,
    LANES,
    WIDE,
    GrowingTree,
)
from gpuensemble.backends.cpu.pointwise import SOFTMAX_ROWS, softmax_rows
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import (
    add_to_field,
    count,
    get,
    join_floats,
    load,
    low_float,
    put,
)
from gpuensemble.backends.cpu.runtime.jit import BoundKernel, Kernel, routine
from gpuensemble.backends.cpu.runtime.lowering import SMALL_INTEGER
from gpuensemble.backends.protocol.boosting import Objective
from gpuensemble.backends.rules import fixed_point
from gpuensemble.backends.rules.fixed_point import N_MAGNITUDES, to_statistic
from gpuensemble.backends.rules.losses import identity
from gpuensemble.backends.rules.ops import maximum, minimum, power_of_two, to_float, where
from gpuensemble.backends.rules.record import write_penalties, write_root
from gpuensemble.backends.rules.sampling import DRAW_RANGE, is_sampled

BATCH_ROWS = 2048
# Several registers at once, so that the long chains of exp and log overlap.
RULE_LANES = 16
# Of a float32. The byte above these bits is its `magnitude`.
MANTISSA_BITS = 23
# Row numbers are made from these, since LLVM would count lane by lane.
FIRST_ROWS = np.arange(BATCH_ROWS, dtype=np.uint32)
# Statistics share a word if each fits its half, and if a half holds about a thousand average rows.
LARGEST_PACKED = 2.0**30
LARGEST_PACKED_MEAN = 2.0**21


class GradientJob(NamedTuple):
    inverse_link: Callable[..., Float]
    gradient: Callable[..., Float]
    hessian: Callable[..., Float]
    value: Callable[..., Float]
    raw: np.ndarray
    target: np.ndarray
    parameters: np.ndarray
    weights: np.ndarray  # empty if there are none
    repeats: np.ndarray  # likewise
    gradient_factor: float
    hessian_factor: float
    loss_factor: float
    rows_per_task: int
    statistics: np.ndarray  # int64 (n_outputs, n_rows): gradient and Hessian by `join_floats`
    loss: np.ndarray  # by thread: the sums of the high and the low part of `fixed_loss`
    counts: np.ndarray  # (n_threads, n_outputs, 2 * N_MAGNITUDES)
    predictions: np.ndarray  # (n_threads, 2, BATCH_ROWS), scratch: those, and the targets
    magnitudes: np.ndarray  # uint8 (n_threads, 2, BATCH_ROWS), scratch
    scratch: np.ndarray  # (n_threads, n_outputs + 1, SOFTMAX_ROWS), for the softmax


@routine
def count_magnitudes(
    magnitudes: np.ndarray, n: int, repeats: np.ndarray, counts: np.ndarray
) -> None:
    if len(repeats) > 0:
        for i in range(n):
            counts[get(magnitudes, i)] += get(repeats, i)
        return
    # Few magnitudes occur, so comparing all rows with each in turn beats counting row by row.
    highest = np.uint8(0)
    for i in range(n):
        highest = np.uint8(maximum(highest, get(magnitudes, i)))
    for i in range(n, n + -n % BYTE_LANES):
        put(magnitudes, i, N_MAGNITUDES - 1)  # no statistic is this large
    n_left = n
    for i in range(0, n, BYTE_LANES):
        n_left -= count(load(magnitudes, i, BYTE_LANES) == 0)
    m = np.int64(highest)
    while n_left > 0:
        found = 0
        for i in range(0, n, BYTE_LANES):
            found += count(load(magnitudes, i, BYTE_LANES) == m)
        counts[m] += found
        n_left -= found
        m -= 1


def add_losses(job: GradientJob, begin: int, values: np.ndarray, thread: int, weigh: bool) -> None:
    """`weigh` is a constant, so that plain rows get a loop without masks and products."""
    weighted, repeated = weigh and len(job.weights) > 0, weigh and len(job.repeats) > 0
    loss_high = loss_low = 0
    for i in range(len(values)):
        weight = get(job.weights, begin + i) if weighted else 1.0
        loss = fixed_point.fixed_loss(get(values, i), weight)
        times = get(job.repeats, begin + i) if repeated else 1
        loss_high += (loss >> fixed_point.LOSS_LOW_BITS) * times
        loss_low += (loss & fixed_point.LOSS_LOW_MASK) * times
    job.loss[thread, 0] += loss_high
    job.loss[thread, 1] += loss_low


@routine
def write_statistics(
    job: GradientJob, output: int, begin: int, scores: np.ndarray, target: np.ndarray, thread: int
) -> None:
    """Handle the rows from `begin` on, whose scores and targets are given."""
    statistics = job.statistics[output][begin:]
    of_gradients, of_hessians = job.magnitudes[thread, 0], job.magnitudes[thread, 1]
    weighted, parameter = len(job.weights) > 0, job.parameters[output]
    # Each loop is short, so that the processor overlaps the long chains of many rows.
    predictions, targets, n = job.predictions[thread, 0], job.predictions[thread, 1], len(scores)
    for i in range(n):
        put(predictions, i, get(scores, i))
        put(targets, i, to_float(get(target, i)))
    for i in range(0, n, RULE_LANES):
        put(predictions, i, job.inverse_link(load(predictions, i, RULE_LANES)))
    for i in range(n):
        weight = get(job.weights, begin + i) if weighted else 1.0
        prediction, y = get(predictions, i), get(targets, i)
        slope = job.gradient(prediction, y, parameter)
        gradient = to_statistic(slope, weight * job.gradient_factor)
        hessian = to_statistic(job.hessian(prediction, y, parameter), weight * job.hessian_factor)
        put(statistics, i, join_floats(gradient, hessian))
    for i in range(n):
        put(of_gradients, i, get(statistics, i) >> (32 + MANTISSA_BITS))
        put(of_hessians, i, get(statistics, i) >> MANTISSA_BITS)
    for i in range(0, n, RULE_LANES):
        some, ys = load(predictions, i, RULE_LANES), load(targets, i, RULE_LANES)
        put(predictions, i, job.value(some, ys, parameter, job.loss_factor))
    if weighted or len(job.repeats) > 0:
        add_losses(job, begin, predictions[:n], thread, True)
    else:
        add_losses(job, begin, predictions[:n], thread, False)
    for which in range(2):
        counts = job.counts[thread, output][which * N_MAGNITUDES :]
        count_magnitudes(job.magnitudes[thread, which], len(scores), job.repeats[begin:], counts)


@Kernel
def pointwise_gradients(job: GradientJob, task: int, thread: int) -> int:
    last = minimum((task + 1) * job.rows_per_task, job.raw.shape[1])
    for begin in range(task * job.rows_per_task, last, BATCH_ROWS):
        for output in range(len(job.raw)):
            scores = job.raw[output][begin : minimum(begin + BATCH_ROWS, last)]
            target = job.target[minimum(output, len(job.target) - 1)]
            write_statistics(job, output, begin, scores, target[begin:], thread)
    return 0


@Kernel
def softmax_gradients(job: GradientJob, task: int, thread: int) -> int:
    n_outputs = len(job.raw)
    probabilities, is_class = job.scratch[thread], job.scratch[thread, n_outputs]
    last = minimum((task + 1) * job.rows_per_task, job.raw.shape[1])
    for begin in range(task * job.rows_per_task, last, SOFTMAX_ROWS):
        n = minimum(SOFTMAX_ROWS, last - begin)
        softmax_rows(job.raw, begin, n, probabilities, 0)
        for output in range(n_outputs):
            for i in range(n):
                put(is_class, i, get(job.target, begin + i) == output)
            write_statistics(job, output, begin, probabilities[output][:n], is_class, thread)
    return 0


def gradient_job(objective: Objective, n_threads: int, rows_per_task: int) -> BoundKernel:
    loss, n_outputs = objective.loss, len(objective.scores)
    job = GradientJob(
        inverse_link=loss.inverse_link or identity,
        gradient=loss.gradient,
        hessian=loss.hessian,
        value=loss.value,
        raw=objective.scores,
        target=objective.target,
        parameters=objective.parameters,
        weights=np.empty(0) if objective.weights is None else objective.weights,
        repeats=np.empty(0, dtype=np.int64) if objective.repeats is None else objective.repeats,
        gradient_factor=float(objective.gradient_factor),
        hessian_factor=float(objective.hessian_factor),
        loss_factor=float(objective.loss_factor),
        rows_per_task=rows_per_task,
        statistics=buffers.empty(objective.scores.shape, np.int64),
        loss=buffers.zeros((n_threads, buffers.CACHE_LINE // 8), np.int64),
        counts=buffers.zeros((n_threads, n_outputs, 2 * N_MAGNITUDES), np.int64),
        predictions=buffers.zeros((n_threads, 2, BATCH_ROWS), np.float64),
        magnitudes=buffers.empty((n_threads, 2, BATCH_ROWS), np.uint8),
        scratch=buffers.empty((n_threads, n_outputs + 1, SOFTMAX_ROWS), np.float64),
    )
    return (pointwise_gradients if loss.inverse_link else softmax_gradients)(job)


@Kernel
def choose_units(tree: GrowingTree, task: int, thread: int) -> int:
    """Also decide how tightly the statistics and their sums can be packed."""
    state, count_bits = tree.state, tree.params.count_bits
    counts = tree.counts[0, state.output]
    for other in range(1, len(tree.counts)):
        for m in range(2 * N_MAGNITUDES):
            counts[m] += tree.counts[other, state.output, m]
            tree.counts[other, state.output, m] = 0
    gradient_unit = fixed_point.choose_unit(counts, 0, tree.extra_bits, 0)
    hessian_unit = fixed_point.choose_unit(counts, N_MAGNITUDES, tree.extra_bits, count_bits)
    hessian_unit = fixed_point.counting_unit(hessian_unit, count_bits)
    write_penalties(tree, gradient_unit, hessian_unit, fixed_point.dispersion(counts))
    largest = total = 0.0
    for m in range(2 * N_MAGNITUDES):
        if counts[m] > 0:
            unit = gradient_unit if m < N_MAGNITUDES else hessian_unit
            bound = power_of_two(m % N_MAGNITUDES - fixed_point.MAGNITUDE_BIAS + 1) / unit
            largest = maximum(largest, bound * to_float(tree.max_repeats))
            total += bound * to_float(counts[m])
            counts[m] = 0
    n_rows = to_float(tree.n_rows)
    # Rounding adds up to a unit to each of a row's statistics.
    slack = (2.0 + power_of_two(count_bits)) * to_float(tree.max_repeats)
    sums_fit = total + slack * n_rows <= HALF_CAPACITY
    rows_fit = largest + slack <= LARGEST_PACKED and total <= LARGEST_PACKED_MEAN * n_rows
    state.is_packed = sums_fit or rows_fit
    state.bin_words = LANES if sums_fit else WIDE
    state.has_small_sums = total + slack * n_rows < SMALL_INTEGER
    state.n_sampled = state.root_gradient = state.root_hessian = 0
    return 0


def is_in_sample(tree: GrowingTree, row_key: int, row: int) -> bool:
    number = get(tree.row_numbers, row) if len(tree.row_numbers) > 0 else row
    return is_sampled(row_key, number, tree.params.row_threshold)


@Kernel
def round_statistics(tree: GrowingTree, task: int, thread: int) -> int:
    """Also list the sampled rows. The statistics of the others become 0."""
    state, count_bits, repeats = tree.state, tree.params.count_bits, tree.repeats
    statistics, is_packed, row_key = tree.statistics[state.output], state.is_packed, state.row_key
    per_gradient = 1.0 / tree.penalties.gradient_unit
    per_hessian = power_of_two(-count_bits) / tree.penalties.hessian_unit
    times, sampled = tree.row_scratch[thread], tree.row_scratch[thread, BATCH_ROWS:]
    gradient_sum = hessian_sum = 0
    last = minimum((task + 1) * tree.rows_per_task, len(statistics))
    for begin in range(task * tree.rows_per_task, last, BATCH_ROWS):
        n = minimum(BATCH_ROWS, last - begin)
        if tree.params.row_threshold < DRAW_RANGE:
            for i in range(n):
                put(times, i, is_in_sample(tree, row_key, begin + i))
            n_sampled = 0
            for i in range(n):
                put(sampled, n_sampled, begin + i)
                n_sampled += get(times, i)
            at = add_to_field(state, "n_sampled", n_sampled)
            for i in range(n_sampled):
                put(tree.rows, at + i, get(sampled, i))
        else:
            for i in range(n):
                put(times, i, 1)
                put(tree.rows, begin + i, begin + get(FIRST_ROWS, i))
        if len(repeats) > 0:
            for i in range(n):
                put(times, i, get(times, i) * get(repeats, begin + i))
        for i in range(0 if is_packed else n):
            word = get(statistics, begin + i)
            hessian = fixed_point.fixed_hessian(low_float(word), per_hessian, count_bits)
            put(tree.hessians, begin + i, hessian * get(times, i))
        for i in range(n):
            word, weight = get(statistics, begin + i), get(times, i)
            gradient = fixed_point.fixed_gradient(low_float(word >> 32), per_gradient) * weight
            hessian = fixed_point.fixed_hessian(low_float(word), per_hessian, count_bits) * weight
            gradient_sum += gradient
            hessian_sum += hessian
            put(statistics, begin + i, where(is_packed == 1, (gradient << 32) + hessian, gradient))
    add_to_field(state, "root_gradient", gradient_sum)
    add_to_field(state, "root_hessian", hessian_sum)
    return 0


@Kernel
def init_root(tree: GrowingTree, task: int, thread: int) -> int:
    state, place = tree.state, tree.places[0]
    write_root(tree, state.root_gradient, state.root_hessian, state.root_key)
    place.begin = 0
    place.end = state.n_sampled if tree.params.row_threshold < DRAW_RANGE else len(tree.hessians)
    state.depth = state.first_parent = state.first = 0
    state.stop = 1
    return 0
