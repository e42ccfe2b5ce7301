"""Sums and quantiles by group."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import (
    Array,
)
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import Threaded
from gpuensemble.backends.protocol.backend import Clipping
from gpuensemble.backends.rules.fixed_point import clipped_amount
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, where
from gpuensemble.backends.rules.sampling import draw

ROWS_PER_THREAD = 20_000


class Summing(NamedTuple):
    groups: np.ndarray
    amounts: np.ndarray
    sums: np.ndarray  # for no group, and then for each


class Clipped(NamedTuple):
    groups: np.ndarray
    values: np.ndarray
    centres: np.ndarray  # for no group, and then for each
    limit: float
    weights: np.ndarray  # empty if there are none
    repeats: np.ndarray  # likewise
    sums: np.ndarray  # (n_parts, like `centres` or longer)


class Selecting(NamedTuple):
    groups: np.ndarray
    values: np.ndarray
    weights: np.ndarray  # empty if all are 1
    quantile: float
    places: np.ndarray  # (n_parts, n_groups + 1): a part's count of each group, then its next place
    start: np.ndarray  # of no group, and then of each
    grouped_values: np.ndarray
    grouped_weights: np.ndarray
    quantiles: np.ndarray


@Kernel
def sum_groups(job: Summing, task: int, thread: int) -> int:
    for row in range(len(job.groups)):
        place = get(job.groups, row) + 1
        put(job.sums, place, get(job.sums, place) + get(job.amounts, row))
    return 0


def rows_of_part(n_rows: int, part: int, n_parts: int) -> range:
    return range(n_rows * part // n_parts, n_rows * (part + 1) // n_parts)


@Kernel
def sum_clipped(job: Clipped, part: int, thread: int) -> int:
    sums = job.sums[part]
    for row in rows_of_part(len(job.groups), part, len(job.sums)):
        place = get(job.groups, row) + 1
        weight = get(job.weights, row) if len(job.weights) > 0 else 1.0
        times = get(job.repeats, row) if len(job.repeats) > 0 else 1
        amount = clipped_amount(get(job.values, row), get(job.centres, place), job.limit, weight)
        put(sums, place, get(sums, place) + amount * times)
    return 0


@Kernel
def count_part(job: Selecting, part: int, thread: int) -> int:
    counts = job.places[part]
    for row in rows_of_part(len(job.groups), part, len(job.places)):
        put(counts, get(job.groups, row) + 1, get(counts, get(job.groups, row) + 1) + 1)
    return 0


@Kernel
def scatter_part(job: Selecting, part: int, thread: int) -> int:
    places = job.places[part]
    for row in rows_of_part(len(job.groups), part, len(job.places)):
        place = get(places, get(job.groups, row) + 1)
        put(places, get(job.groups, row) + 1, place + 1)
        put(job.grouped_values, place, get(job.values, row))
        if len(job.weights) > 0:
            put(job.grouped_weights, place, get(job.weights, row))
    return 0


def move_forward(
    values: np.ndarray, weights: np.ndarray, begin: int, end: int, pivot: float, or_equal: bool
) -> tuple[int, int]:
    """Move the values below the pivot to the front, and return their end and weight."""
    middle = begin
    moved = 0
    for i in range(begin, end):
        value = get(values, i)
        is_before = (value < pivot) | (or_equal & (value == pivot))
        put(values, i, get(values, middle))
        put(values, middle, value)
        weight = 1
        if len(weights) > 0:
            weight = get(weights, i)
            put(weights, i, get(weights, middle))
            put(weights, middle, weight)
        moved += where(is_before, weight, 0)
        middle += is_before
    return middle, moved


@routine
def select_quantile(
    values: np.ndarray, weights: np.ndarray, begin: int, end: int, q: float
) -> float:
    """Of the values from `begin` to `end`, which it reorders. Empty weights stand for ones."""
    if begin == end:
        return 0.0
    stop = end
    total = end - begin
    if len(weights) > 0:
        total = 0
        for i in range(begin, end):
            total += get(weights, i)
    wanted = q * to_float(total)
    passed = 0
    while True:
        a = get(values, begin + draw(begin, end) % (end - begin))
        b, c = get(values, begin), get(values, end - 1)
        pivot = maximum(minimum(a, b), minimum(maximum(a, b), c))
        middle, weight = move_forward(values, weights, begin, end, pivot, False)
        if to_float(passed + weight) >= wanted:
            end = middle
            continue
        if middle == begin:  # the pivot is the least value left: take all its copies
            middle, weight = move_forward(values, weights, begin, end, pivot, True)
        passed += weight
        begin = middle
        if to_float(passed) >= wanted:
            break
    following = pivot
    if to_float(passed) == wanted and begin < stop:
        following = np.inf
        for i in range(begin, stop):
            following = minimum(following, get(values, i))
    return pivot / 2 + following / 2 + 0.0


@Kernel
def select_group(job: Selecting, group: int, thread: int) -> int:
    values, begin, end = job.grouped_values, job.start[group + 1], job.start[group + 2]
    job.quantiles[group] = select_quantile(values, job.grouped_weights, begin, end, job.quantile)
    return 0


def group_sums(backend: Threaded, groups: Array, amounts: Array, n_groups: int) -> np.ndarray:
    sums = np.zeros(n_groups + 1, dtype=np.int64)
    sum_groups(Summing(np.ascontiguousarray(groups), np.ascontiguousarray(amounts), sums))()
    return sums[1:]


def clipped_sums(backend: Threaded, groups: Array, values: Array, clipping: Clipping) -> np.ndarray:
    centres, limit, weights, repeats = clipping
    n_parts = backend.thread_pool.at_most(len(groups) // ROWS_PER_THREAD)
    job = Clipped(
        np.ascontiguousarray(groups),
        np.ascontiguousarray(values),
        np.append(0.0, centres),
        float(limit),
        np.empty(0) if weights is None else np.ascontiguousarray(weights),
        np.empty(0, np.int64) if repeats is None else np.ascontiguousarray(repeats),
        # Spare words keep the parts' sums on different cache lines.
        np.zeros((n_parts, len(centres) + 9), dtype=np.int64),
    )
    backend.thread_pool.run(sum_clipped(job), n_parts, n_parts)
    return job.sums.sum(axis=0)[1 : len(centres) + 1]


def group_quantiles(
    backend: Threaded, groups: Array, values: Array, weights: Array | None, n_groups: int, q: float
) -> np.ndarray:
    n_parts = backend.thread_pool.at_most(len(groups) // ROWS_PER_THREAD)
    weights = np.empty(0, dtype=np.int64) if weights is None else weights
    # Spare words keep the parts' counters on different cache lines.
    places, start = np.zeros((n_parts, n_groups + 9), np.int64), np.zeros(n_groups + 10, np.int64)
    rows = map(np.ascontiguousarray, (groups, values, weights))
    grouped = np.empty(len(values)), np.empty(len(weights), dtype=np.int64)
    job = Selecting._make((*rows, float(q), places, start, *grouped, np.zeros(n_groups)))
    record = Record(job)
    backend.thread_pool.run(count_part(record), n_parts, n_parts)
    start[1:] = places.sum(axis=0).cumsum()
    places[:] = start[:-1] + places.cumsum(axis=0) - places
    backend.thread_pool.run(scatter_part(record), n_parts, n_parts)
    backend.thread_pool.run(select_group(record), n_groups, n_parts)
    return job.quantiles
