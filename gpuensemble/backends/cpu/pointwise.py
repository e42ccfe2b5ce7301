"""Functions of each row's raw scores."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import (
    Array,
    Float,
    FloatPointer,
)
from gpuensemble.backends.cpu.runtime.intrinsics import get, on_stack, put
from gpuensemble.backends.cpu.runtime.jit import Direct, Kernel, routine
from gpuensemble.backends.cpu.runtime.records import Borrowed
from gpuensemble.backends.cpu.runtime.thread_pool import Threaded
from gpuensemble.backends.rules.elementary import exp
from gpuensemble.backends.rules.ops import maximum, minimum

Rule = Callable[[Float], Float]

SOFTMAX_ROWS = 256
VALUES_PER_TASK = 1 << 15
VALUES_PER_THREAD = 1 << 18


class Mapping(NamedTuple):
    rule: Rule
    x: FloatPointer  # borrowed and C-contiguous, like all arrays here
    out: FloatPointer


class Softmax(NamedTuple):
    raw: FloatPointer
    out: FloatPointer


@Kernel
def map_task(job: Mapping, task: int, thread: int) -> int:
    begin = task * VALUES_PER_TASK
    for i in range(begin, minimum(begin + VALUES_PER_TASK, len(job.x))):
        put(job.out, i, job.rule(get(job.x, i)))
    return 0


@Kernel
def complement_task(job: Mapping, task: int, thread: int) -> int:
    begin = task * VALUES_PER_TASK
    for i in range(begin, minimum(begin + VALUES_PER_TASK, len(job.out))):
        positive = job.rule(get(job.x, i))
        put(job.out, 2 * i, 1.0 - positive)
        put(job.out, 2 * i + 1, positive)
    return 0


@routine
def softmax_rows(raw: np.ndarray, begin: int, n: int, out: np.ndarray, offset: int) -> None:
    """Write the probabilities of n rows from `begin` on to out[:, offset:]."""
    largest, total = on_stack(np.float64, SOFTMAX_ROWS), on_stack(np.float64, SOFTMAX_ROWS)
    for i in range(n):
        put(largest, i, -np.inf)
        put(total, i, 0.0)
    for k in range(len(raw)):
        for i in range(n):
            put(largest, i, maximum(get(largest, i), get(raw[k], begin + i)))
    for k in range(len(raw)):
        for i in range(n):
            odds = exp(get(raw[k], begin + i) - get(largest, i))
            put(out[k], offset + i, odds)
            put(total, i, get(total, i) + odds)
    for k in range(len(raw)):
        for i in range(n):
            put(out[k], offset + i, get(out[k], offset + i) / get(total, i))


@Kernel
def softmax_task(job: Softmax, task: int, thread: int) -> int:
    begin = task * SOFTMAX_ROWS
    n = minimum(SOFTMAX_ROWS, job.raw.shape[1] - begin)
    softmax_rows(job.raw, begin, n, job.out, begin)
    return 0


@cache
def _direct_mapping(kernel: Kernel, rule: Rule, ndim: int) -> Direct:
    array = Borrowed(np.empty((0,) * ndim))
    return kernel.direct(Mapping(rule, array, array))


@cache
def _direct_softmax() -> Direct:
    array = Borrowed(np.empty((0, 0)))
    return softmax_task.direct(Softmax(array, array))


def _apply(backend: Threaded, kernel: Kernel, rule: Rule, x: Array, out: Array) -> np.ndarray:
    x, n = np.ascontiguousarray(x, np.float64), len(out)
    if n <= VALUES_PER_TASK:
        run, pack = _direct_mapping(kernel, rule, out.ndim)
        run(pack(id(x), id(out)), None, None)
    else:
        job = kernel(Mapping(rule, Borrowed(x), Borrowed(out)))
        backend.thread_pool.run(job, -(-n // VALUES_PER_TASK), max(n // VALUES_PER_THREAD, 1))
    return out


def map_rule(backend: Threaded, rule: Rule, x: np.ndarray) -> np.ndarray:
    return _apply(backend, map_task, rule, x, np.empty(len(x)))


def complements(backend: Threaded, rule: Rule, raw: np.ndarray) -> np.ndarray:
    return _apply(backend, complement_task, rule, raw, np.empty((raw.size, 2)))


def softmax(backend: Threaded, raw: np.ndarray) -> np.ndarray:
    raw, out = np.ascontiguousarray(raw, np.float64), np.empty(raw.shape)
    if (n_rows := raw.shape[1]) <= SOFTMAX_ROWS:
        run, pack = _direct_softmax()
        run(pack(id(raw), id(out)), None, None)
    else:
        job = softmax_task(Softmax(Borrowed(raw), Borrowed(out)))
        backend.thread_pool.run(
            job, -(-n_rows // SOFTMAX_ROWS), max(raw.size // VALUES_PER_THREAD, 1)
        )
    return out
