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
    x: FloatPointer  # borrowed and C-contiguous, like `out`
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
def softmax_task(job: Mapping, task: int, thread: int) -> int:
    begin = task * SOFTMAX_ROWS
    softmax_rows(job.x, begin, minimum(SOFTMAX_ROWS, job.x.shape[1] - begin), job.out, begin)
    return 0


@cache
def _direct(kernel: Kernel, rule: Rule, ndim: int) -> Direct:
    return kernel.direct(Mapping(rule, *[Borrowed(np.empty((0,) * ndim))] * 2))


def _apply(backend: Threaded, kernel: Kernel, rule: Rule, x: Array, out: Array, last: int) -> Array:
    """Run the tasks from 0 to `last`."""
    x = np.ascontiguousarray(x, np.float64)
    if last <= 0:
        run, pack = _direct(kernel, rule, out.ndim)
        run(pack(id(x), id(out)), None, None)
    else:
        job = kernel(Mapping(rule, Borrowed(x), Borrowed(out)))
        backend.thread_pool.run(job, last + 1, max(x.size // VALUES_PER_THREAD, 1))
    return out


def map_rule(backend: Threaded, rule: Rule, x: Array) -> Array:
    return _apply(backend, map_task, rule, x, np.empty(len(x)), (len(x) - 1) // VALUES_PER_TASK)


def complements(backend: Threaded, rule: Rule, raw: Array) -> Array:
    out = np.empty((raw.size, 2))
    return _apply(backend, complement_task, rule, raw, out, (raw.size - 1) // VALUES_PER_TASK)


def softmax(backend: Threaded, raw: Array) -> Array:
    last_task = (raw.shape[1] - 1) // SOFTMAX_ROWS
    return _apply(backend, softmax_task, exp, raw, np.empty(raw.shape), last_task)
