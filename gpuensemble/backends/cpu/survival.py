"""The primitives of survival analysis."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import FloatPointer, IntPointer
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Direct, Kernel, routine
from gpuensemble.backends.cpu.runtime.records import Borrowed
from gpuensemble.backends.cpu.runtime.thread_pool import Threaded
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.ops import maximum, minimum
from gpuensemble.backends.rules.survival import (
    CHUNK,
    CoxTerms,
    IntervalLoss,
    RiskSets,
    Terms,
    carry_into_chunk,
    relative_risk,
    sum_chunk,
)

ROWS_PER_TASK = 1 << 14


class Accumulating(NamedTuple):
    x: FloatPointer  # borrowed


class TakingCoxTerms(NamedTuple):
    """All are borrowed: the raw scores, the `RiskSets`, the `CoxTerms`, and scratch."""

    raw: FloatPointer
    order: IntPointer
    weights: FloatPointer
    ends: IntPointer
    n_events: FloatPointer
    n_passed: IntPointer
    event_weights: FloatPointer
    expected: FloatPointer
    hazards: FloatPointer
    loss: FloatPointer
    by_row: FloatPointer
    by_time: FloatPointer


class TakingTerms(NamedTuple):
    """An `IntervalLoss`, the raw scores and the `Terms`. All arrays are borrowed."""

    rule: Callable[..., Terms]
    errors: Callable[..., object]
    scale: FloatPointer  # (1,)
    lower: FloatPointer
    upper: FloatPointer
    raw: FloatPointer
    value: FloatPointer
    gradient: FloatPointer
    hessian: FloatPointer


class Dominance(NamedTuple):
    ranks: np.ndarray
    weights: np.ndarray
    stops: np.ndarray
    bounds: np.ndarray
    tree: np.ndarray  # Fenwick's, of the weights by rank
    sums: np.ndarray


@routine
def accumulate_vector(x: FloatPointer) -> None:
    stride = 1
    while stride <= len(x):
        n_entries = len(x) // stride
        for chunk in range(n_entries // CHUNK + 1):
            sum_chunk(x, n_entries, stride, chunk)
        stride *= CHUNK
    while stride > 1:
        stride //= CHUNK
        n_entries = len(x) // stride
        for chunk in range(n_entries // CHUNK + 1):
            carry_into_chunk(x, n_entries, stride, chunk)


@Kernel
def accumulate_all(job: Accumulating, task: int, thread: int) -> int:
    accumulate_vector(job.x)
    return 0


@Kernel
def take_cox_terms(job: TakingCoxTerms, task: int, thread: int) -> int:
    risks, by_row, by_time = job.expected, job.by_row, job.by_time
    n_rows, n_times, highest = len(by_row), len(by_time), get(job.raw, 0)
    for i in range(n_rows):
        highest = maximum(highest, get(job.raw, i))
    for i in range(n_rows):
        put(risks, i, relative_risk(get(job.raw, i) - highest))
    for i in range(n_rows):
        put(by_row, i, get(risks, get(job.order, i)) * get(job.weights, i))
    accumulate_vector(by_row)
    for k in range(n_times):
        put(by_time, k, get(by_row, get(job.ends, k)))
    put(job.hazards, 0, 0.0)
    for k in range(n_times):
        put(job.hazards, k + 1, get(job.n_events, k) / get(by_time, k))
        put(by_time, k, log(get(by_time, k)) * get(job.n_events, k))
    accumulate_vector(job.hazards)
    for i in range(n_rows):
        put(job.expected, i, get(risks, i) * get(job.hazards, get(job.n_passed, i)))
        put(by_row, i, (get(job.raw, i) - highest) * get(job.event_weights, i))
    accumulate_vector(by_time)
    accumulate_vector(by_row)
    put(job.loss, 0, get(by_time, n_times - 1) - get(by_row, n_rows - 1))
    return 0


@Kernel
def take_terms(job: TakingTerms, task: int, thread: int) -> int:
    scale, begin = get(job.scale, 0), task * ROWS_PER_TASK
    for i in range(begin, minimum(begin + ROWS_PER_TASK, job.raw.shape[1])):
        terms = job.rule(job.errors, get(job.raw, i), get(job.lower, i), get(job.upper, i), scale)
        put(job.value, i, terms.value)
        put(job.gradient, i, terms.gradient)
        put(job.hessian, i, terms.hessian)
    return 0


@Kernel
def sum_dominated(job: Dominance, task: int, thread: int) -> int:
    tree, item = job.tree, 0
    for query in range(len(job.stops)):
        while item < get(job.stops, query):
            node = get(job.ranks, item) + 1
            while node < len(tree):
                put(tree, node, get(tree, node) + get(job.weights, item))
                node += node & -node
            item += 1
        total, node = 0, get(job.bounds, query)
        while node > 0:
            total += get(tree, node)
            node &= node - 1
        put(job.sums, query, total)
    return 0


_DIRECT: dict[tuple[object, ...], Direct] = {}


def _run_once(kernel: Kernel, kind: type, rules: tuple[object, ...], *arrays: np.ndarray) -> None:
    """Run task 0 without a `Record`. A kernel's arrays are contiguous and always of one type."""
    if (key := (kernel, *rules)) not in _DIRECT:
        _DIRECT[key] = kernel.direct(kind(*rules, *map(Borrowed, arrays)))
    run, pack = _DIRECT[key]
    run(pack(*map(id, arrays)), None, None)


def accumulate(backend: Threaded, x: np.ndarray) -> None:
    _run_once(accumulate_all, Accumulating, (), x)


def cox_terms(backend: Threaded, sets: RiskSets, raw: np.ndarray) -> CoxTerms:
    raw, n_rows, n_times = np.ascontiguousarray(raw), len(sets.order), len(sets.ends)
    terms = CoxTerms(np.empty(n_rows), np.empty(n_times + 1), np.empty(1))
    _run_once(
        take_cox_terms, TakingCoxTerms, (), raw, *sets, *terms, *map(np.empty, (n_rows, n_times))
    )
    return terms


def interval_terms(backend: Threaded, loss: IntervalLoss, raw: np.ndarray, out: Terms) -> None:
    arrays = np.array([loss.scale]), loss.lower, loss.upper, np.ascontiguousarray(raw), *out
    if raw.size <= ROWS_PER_TASK:
        _run_once(take_terms, TakingTerms, (loss.rule, loss.errors), *arrays)
    else:
        job = take_terms(TakingTerms(loss.rule, loss.errors, *map(Borrowed, arrays)))
        backend.thread_pool.run(job, -(-raw.size // ROWS_PER_TASK))


def dominance_sums(
    backend: Threaded, ranks: np.ndarray, weights: np.ndarray, stops: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    tree, sums = np.zeros(len(ranks) + 1, np.int64), np.empty(len(stops), np.int64)
    sum_dominated(Dominance(ranks, weights, stops, bounds, tree, sums))()
    return sums
