"""Each row's gradient and Hessian as float32, and the count of their magnitudes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.pointwise import SOFTMAX_ROWS, softmax_rows
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, join_floats, load, put
from gpuensemble.backends.cpu.runtime.jit import Job, Kernel, routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.boosting import Objective
from gpuensemble.backends.rules.fixed_point import (
    LOSS_LOW_BITS,
    LOSS_LOW_MASK,
    N_MAGNITUDES,
    fixed_loss,
    magnitude,
    to_statistic,
)
from gpuensemble.backends.rules.losses import identity
from gpuensemble.backends.rules.ops import maximum, minimum, to_float

BLOCK = 2048
BYTE_LANES = 64


class Gradients(NamedTuple):
    inverse_link: Callable[..., Any]
    gradient: Callable[..., Any]
    hessian: Callable[..., Any]
    value: Callable[..., Any]
    raw: np.ndarray
    target: np.ndarray
    parameters: np.ndarray
    weights: np.ndarray  # empty if there are none
    repeats: np.ndarray  # likewise
    gradient_factor: float
    hessian_factor: float
    loss_factor: float
    rows_per_task: int
    statistics: np.ndarray  # int64 (n_outputs, n_rows): gradient and Hessian by join_floats
    loss: (
        np.ndarray
    )  # a line for each thread: the sums of the high and the low part of `fixed_loss`
    counts: np.ndarray  # (n_threads, n_outputs, 2 * N_MAGNITUDES)
    predictions: np.ndarray  # (n_threads, BLOCK), scratch
    magnitudes: np.ndarray  # uint8 (n_threads, 2, BLOCK), scratch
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


@routine
def write_statistics(
    job: Gradients, output: int, begin: int, scores: np.ndarray, target: np.ndarray, thread: int
) -> None:
    """Handle the rows from `begin` on, whose scores and targets are given."""
    statistics = job.statistics[output][begin:]
    of_gradients, of_hessians = job.magnitudes[thread, 0], job.magnitudes[thread, 1]
    weighted, repeated, parameter = (
        len(job.weights) > 0,
        len(job.repeats) > 0,
        job.parameters[output],
    )
    # Each loop is short, so that the processor overlaps the long chains of many rows.
    predictions = job.predictions[thread]
    for i in range(len(scores)):
        put(predictions, i, job.inverse_link(get(scores, i)))
    for i in range(len(scores)):
        weight = get(job.weights, begin + i) if weighted else 1.0
        prediction, y = get(predictions, i), to_float(get(target, i))
        gradient = to_statistic(
            job.gradient(prediction, y, parameter), weight * job.gradient_factor
        )
        hessian = to_statistic(job.hessian(prediction, y, parameter), weight * job.hessian_factor)
        put(statistics, i, join_floats(gradient, hessian))
        put(of_gradients, i, magnitude(gradient))
        put(of_hessians, i, magnitude(hessian))
    for i in range(len(scores)):
        y = to_float(get(target, i))
        put(predictions, i, job.value(get(predictions, i), y, parameter, job.loss_factor))
    loss_high = 0
    loss_low = 0
    for i in range(len(scores)):
        loss = fixed_loss(get(predictions, i), get(job.weights, begin + i) if weighted else 1.0)
        times = get(job.repeats, begin + i) if repeated else 1
        loss_high += (loss >> LOSS_LOW_BITS) * times
        loss_low += (loss & LOSS_LOW_MASK) * times
    job.loss[thread, 0] += loss_high
    job.loss[thread, 1] += loss_low
    for which in range(2):
        counts = job.counts[thread, output][which * N_MAGNITUDES :]
        count_magnitudes(job.magnitudes[thread, which], len(scores), job.repeats[begin:], counts)


@Kernel
def pointwise_gradients(job: Gradients, task: int, thread: int) -> int:
    last = minimum((task + 1) * job.rows_per_task, job.raw.shape[1])
    for begin in range(task * job.rows_per_task, last, BLOCK):
        for output in range(len(job.raw)):
            scores = job.raw[output][begin : minimum(begin + BLOCK, last)]
            target = job.target[minimum(output, len(job.target) - 1)]
            write_statistics(job, output, begin, scores, target[begin:], thread)
    return 0


@Kernel
def softmax_gradients(job: Gradients, task: int, thread: int) -> int:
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


def gradient_job(objective: Objective, n_threads: int, rows_per_task: int) -> Job:
    loss, raw, weights, repeats = (
        objective.loss,
        objective.scores,
        objective.weights,
        objective.repeats,
    )
    n_outputs = len(raw)
    fields = Gradients(
        inverse_link=loss.inverse_link or identity,
        gradient=loss.gradient,
        hessian=loss.hessian,
        value=loss.value,
        raw=raw,
        target=objective.target,
        parameters=objective.parameters,
        weights=np.empty(0) if weights is None else weights,
        repeats=np.empty(0, dtype=np.int64) if repeats is None else repeats,
        gradient_factor=float(objective.gradient_factor),
        hessian_factor=float(objective.hessian_factor),
        loss_factor=float(objective.loss_factor),
        rows_per_task=rows_per_task,
        statistics=buffers.empty(raw.shape, np.int64),
        loss=buffers.zeros((n_threads, buffers.CACHE_LINE // 8), np.int64),
        counts=buffers.zeros((n_threads, n_outputs, 2 * N_MAGNITUDES), np.int64),
        predictions=buffers.empty((n_threads, BLOCK), np.float64),
        magnitudes=buffers.empty((n_threads, 2, BLOCK), np.uint8),
        scratch=buffers.empty((n_threads, n_outputs + 1, SOFTMAX_ROWS), np.float64),
    )
    return (pointwise_gradients if loss.inverse_link else softmax_gradients)(Record(fields))
