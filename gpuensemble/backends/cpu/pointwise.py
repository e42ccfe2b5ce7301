"""Rules over whole arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu import memory
from gpuensemble.backends.cpu.intrinsics import get, put
from gpuensemble.backends.cpu.jit import Kernel, routine
from gpuensemble.backends.cpu.records import Record
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.rules.elementary import exp
from gpuensemble.backends.rules.ops import maximum, minimum

SOFTMAX_ROWS = 256
VALUES_PER_TASK = 1 << 15
VALUES_PER_THREAD = 1 << 18


class Mapping(NamedTuple):
    rule: Callable[[Any], Any]
    x: np.ndarray
    out: np.ndarray


class Softmax(NamedTuple):
    raw: np.ndarray
    out: np.ndarray
    scratch: np.ndarray  # (n_threads, 2, SOFTMAX_ROWS)


@Kernel
def map_task(job: Mapping, task: int, thread: int) -> int:
    begin = task * VALUES_PER_TASK
    for i in range(begin, minimum(begin + VALUES_PER_TASK, len(job.x))):
        put(job.out, i, job.rule(get(job.x, i)))
    return 0


@routine
def softmax_rows(
    raw: np.ndarray, begin: int, n: int, out: np.ndarray, offset: int, scratch: np.ndarray
) -> None:
    """Write the probabilities of n rows from `begin` on to out[:, offset:]."""
    largest, total = scratch[0], scratch[1]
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
    softmax_rows(job.raw, begin, n, job.out, begin, job.scratch[thread])
    return 0


def map_rule(team: Team, rule: Callable[[Any], Any], x: np.ndarray) -> np.ndarray:
    out = np.empty(len(x))
    job = map_task(Record(Mapping(rule, np.ascontiguousarray(x), out)))
    team.run(job, -(-len(x) // VALUES_PER_TASK), max(len(x) // VALUES_PER_THREAD, 1))
    return out


def softmax(team: Team, raw: np.ndarray) -> np.ndarray:
    out = np.empty(raw.shape)
    n_threads = max(raw.size // VALUES_PER_THREAD, 1)
    scratch = memory.empty((1 if n_threads == 1 else team.size, 2, SOFTMAX_ROWS), np.float64)
    job = softmax_task(Record(Softmax(raw, out, scratch)))
    team.run(job, -(-raw.shape[1] // SOFTMAX_ROWS), n_threads)
    return out
