"""The primitives of survival analysis."""

from functools import cache
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import FloatPointer
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Direct, Kernel
from gpuensemble.backends.cpu.runtime.records import Borrowed
from gpuensemble.backends.cpu.runtime.thread_pool import Threaded
from gpuensemble.backends.rules.ops import minimum
from gpuensemble.backends.rules.survival import (
    CHUNK,
    IntervalLoss,
    Terms,
    carry_into_chunk,
    sum_chunk,
)

ROWS_PER_TASK = 1 << 14


class Accumulating(NamedTuple):
    x: FloatPointer  # borrowed


class TakingTerms(NamedTuple):
    loss: IntervalLoss
    raw: np.ndarray
    out: Terms


class Dominance(NamedTuple):
    ranks: np.ndarray
    weights: np.ndarray
    stops: np.ndarray
    bounds: np.ndarray
    tree: np.ndarray  # Fenwick's, of the weights by rank
    sums: np.ndarray


@Kernel
def accumulate_all(job: Accumulating, task: int, thread: int) -> int:
    stride = 1
    while stride <= len(job.x):
        n_entries = len(job.x) // stride
        for chunk in range(n_entries // CHUNK + 1):
            sum_chunk(job.x, n_entries, stride, chunk)
        stride *= CHUNK
    while stride > 1:
        stride //= CHUNK
        n_entries = len(job.x) // stride
        for chunk in range(n_entries // CHUNK + 1):
            carry_into_chunk(job.x, n_entries, stride, chunk)
    return 0


@Kernel
def take_terms(job: TakingTerms, task: int, thread: int) -> int:
    loss, begin = job.loss, task * ROWS_PER_TASK
    for i in range(begin, minimum(begin + ROWS_PER_TASK, job.raw.shape[1])):
        lower, upper = get(loss.lower, i), get(loss.upper, i)
        terms = loss.rule(loss.errors, get(job.raw, i), lower, upper, loss.scale)
        put(job.out.value, i, terms.value)
        put(job.out.gradient, i, terms.gradient)
        put(job.out.hessian, i, terms.hessian)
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


@cache
def _accumulator() -> Direct:
    return accumulate_all.direct(Accumulating(Borrowed(np.empty(0))))


def accumulate(backend: Threaded, x: np.ndarray) -> None:
    run, pack = _accumulator()
    run(pack(id(x)), None, None)


def interval_terms(backend: Threaded, loss: IntervalLoss, raw: np.ndarray, out: Terms) -> None:
    backend.thread_pool.run(take_terms(TakingTerms(loss, raw, out)), -(-raw.size // ROWS_PER_TASK))


def dominance_sums(
    backend: Threaded, ranks: np.ndarray, weights: np.ndarray, stops: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    tree, sums = np.zeros(len(ranks) + 1, np.int64), np.empty(len(stops), np.int64)
    sum_dominated(Dominance(ranks, weights, stops, bounds, tree, sums))()
    return sums
