"""Sorting each query by score, and the gradients of its pairs. A thread takes whole queries."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Float
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import (
    count,
    fetch_add,
    get,
    lane,
    load,
    on_stack,
    put,
    splat,
)
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.cpu.runtime.thread_pool import Threaded
from gpuensemble.backends.protocol.ranking import PairWeights, QueryLayout
from gpuensemble.backends.rules import ranking
from gpuensemble.backends.rules.ops import minimum, to_float, to_int, where
from gpuensemble.backends.rules.ranking import LOWEST_KEY, Item

ROWS_PER_TASK = 4096
# Up to this many rows are sorted by comparing each with all, which takes no branch.
RUN_ROWS, RUN_LANES = 256, 32
RUN_BUFFER = RUN_ROWS + RUN_LANES
LANES = 8
# What a thread holds of a query, by rank.
SCORES, ODDS, GAINS, LOWER, RANKS, GRADIENTS, HESSIANS, N_COLUMNS = range(8)


class Sorting(NamedTuple):
    layout: QueryLayout
    firsts: np.ndarray  # each task's first query, and then the number of queries
    scores: np.ndarray
    keys: np.ndarray  # (n_threads, 2, largest), scratch
    rows: np.ndarray  # likewise
    ranked: np.ndarray


class Pairing(NamedTuple):
    layout: QueryLayout
    firsts: np.ndarray
    scores: np.ndarray
    weights: PairWeights
    columns: np.ndarray  # (n_threads, N_COLUMNS, largest in whole vectors), scratch
    gradients: np.ndarray
    hessians: np.ndarray
    credit: np.ndarray


@routine
def sort_run(scores: np.ndarray, given: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> None:
    """Write the given rows and their keys in descending order."""
    own, n_placed = on_stack(np.float64, RUN_BUFFER), on_stack(np.int32, RUN_ROWS)
    n = len(given)
    for i in range(n):
        put(own, i, ranking.sort_key(get(scores, get(given, i))))
        put(n_placed, i, 0)
    put(own, n, splat(LOWEST_KEY, RUN_LANES))
    for i in range(n):
        key, n_above = get(own, i), 0
        for j in range(0, n, RUN_LANES):
            n_above += count(load(own, j, RUN_LANES) > key)
        n_equal = get(n_placed, n_above)
        put(n_placed, n_above, n_equal + 1)
        put(keys, n_above + n_equal, key)
        put(rows, n_above + n_equal, get(given, i))


@routine
def merge_runs(keys: np.ndarray, rows: np.ndarray, side: int, n: int, width: int) -> None:
    """Merge each two runs of that width, from one side of the buffers to the other."""
    old_keys, old_rows, new_keys, new_rows = keys[side], rows[side], keys[1 - side], rows[1 - side]
    for begin in range(0, n, 2 * width):
        middle, end = minimum(begin + width, n), minimum(begin + 2 * width, n)
        left, right = begin, middle
        for place in range(begin, end):
            is_greater = get(old_keys, minimum(right, end - 1)) > get(old_keys, left)
            takes_right = (left == middle) | ((right < end) & is_greater)
            source = where(takes_right, right, left)
            put(new_keys, place, get(old_keys, source))
            put(new_rows, place, get(old_rows, source))
            right += takes_right
            left += 1 - takes_right


@Kernel
def sort_task(job: Sorting, task: int, thread: int) -> int:
    keys, rows, starts = job.keys[thread], job.rows[thread], job.layout.starts
    for query in range(job.firsts[task], job.firsts[task + 1]):
        given = job.layout.rows[starts[query] : starts[query + 1]]
        for run in range(0, len(given), RUN_ROWS):
            sort_run(job.scores, given[run : run + RUN_ROWS], keys[0][run:], rows[0][run:])
        side, width = 0, RUN_ROWS
        while width < len(given):
            merge_runs(keys, rows, side, len(given), width)
            side, width = 1 - side, 2 * width
        for i in range(len(given)):
            put(job.ranked, starts[query] + i, get(rows[side], i))
    return 0


def sum_lanes(v: Float) -> Float:
    low = (lane(v, 0) + lane(v, 4)) + (lane(v, 2) + lane(v, 6))
    return low + ((lane(v, 1) + lane(v, 5)) + (lane(v, 3) + lane(v, 7)))


def gather_query(job: Pairing, begin: int, n: int, columns: np.ndarray) -> int:
    """Fill the columns, up to a whole vector, and return the query's credit."""
    scores, credit = columns[SCORES], 0
    for column in range(N_COLUMNS):
        put(columns[column], (n - 1) & -LANES, splat(0.0, LANES))
    for i in range(n):
        row = get(job.layout.rows, begin + i)
        put(scores, i, get(job.scores, row))
        put(columns[GAINS], i, get(job.weights.gains, row))
    for i in range(n):
        credit += to_int(get(columns[GAINS], i) * get(job.weights.credits, begin + i))
        put(columns[LOWER], i, get(job.weights.lower, begin + i))
        put(columns[RANKS], i, to_float(i))
        put(columns[GRADIENTS], i, 0.0)
        put(columns[HESSIANS], i, 0.0)
    highest = get(scores, 0)
    for i in range(n + -n % LANES):
        put(columns[ODDS], i, ranking.odds_against(get(scores, i), highest))
    return credit


def add_pairs(job: Pairing, begin: int, n: int, resolution: float, columns: np.ndarray) -> int:
    """Sum the derivatives of each row, and return the sum of the pairs' absolute gradients."""
    scores, odds, gains = columns[SCORES], columns[ODDS], columns[GAINS]
    gradients, hessians, total = columns[GRADIENTS], columns[HESSIANS], 0
    least = ranking.least_distance(get(scores, 0), get(scores, n - 1))
    for i in range(minimum(job.weights.truncation, n - 1)):
        upper = Item(get(scores, i), get(odds, i), get(gains, i))
        worth = get(job.weights.upper, begin + i)
        gradient_sum = hessian_sum = size_sum = splat(0.0, LANES)
        for j in range((i + 1) & -LANES, n, LANES):
            lower = Item(load(scores, j, LANES), load(odds, j, LANES), load(gains, j, LANES))
            stake = (worth - load(columns[LOWER], j, LANES)) * resolution
            pair = ranking.pair_derivatives(upper, lower, stake, least)
            is_below = load(columns[RANKS], j, LANES) > to_float(i)
            gradient = where(is_below, pair.gradient, 0.0)
            hessian = where(is_below, pair.hessian, 0.0)
            put(gradients, j, load(gradients, j, LANES) - gradient)
            put(hessians, j, load(hessians, j, LANES) + hessian)
            gradient_sum = gradient_sum + gradient
            hessian_sum = hessian_sum + hessian
            size_sum = size_sum + abs(gradient)
        put(gradients, i, get(gradients, i) + sum_lanes(gradient_sum))
        put(hessians, i, get(hessians, i) + sum_lanes(hessian_sum))
        total += to_int(sum_lanes(size_sum))
    return total


@Kernel
def pair_task(job: Pairing, task: int, thread: int) -> int:
    columns, starts, credit = job.columns[thread], job.layout.starts, 0
    for query in range(job.firsts[task], job.firsts[task + 1]):
        begin, n = starts[query], starts[query + 1] - starts[query]
        credit += gather_query(job, begin, n, columns)
        resolution = ranking.resolution(n, job.weights.truncation)
        total = add_pairs(job, begin, n, resolution, columns)
        factor = ranking.query_factor(total, job.weights.scales[query] / resolution)
        for i in range(n):
            row = get(job.layout.rows, begin + i)
            put(job.gradients, row, get(columns[GRADIENTS], i) * factor)
            put(job.hessians, row, get(columns[HESSIANS], i) * factor)
    fetch_add(job.credit, 0, credit)
    return 0


def _tasks(backend: Threaded, layout: QueryLayout) -> tuple[np.ndarray, int]:
    """Return the `firsts` of a job, and its number of threads."""
    bounds = np.arange(0, len(layout.rows) + ROWS_PER_TASK, ROWS_PER_TASK)
    firsts = np.unique(np.searchsorted(layout.starts[:-1], bounds))
    return firsts, backend.thread_pool.at_most(len(firsts) - 1)


def sort_queries(backend: Threaded, layout: QueryLayout, scores: np.ndarray) -> np.ndarray:
    firsts, n_threads = _tasks(backend, layout)
    shape = n_threads, 2, layout.largest + LANES  # no two threads share a cache line
    scratch, ranked = (np.empty(shape), np.empty(shape, np.int64)), np.empty_like(layout.rows)
    job = sort_task(Sorting(layout, firsts, np.ascontiguousarray(scores), *scratch, ranked))
    backend.thread_pool.run(job, len(firsts) - 1, n_threads)
    return ranked


def lambdas(
    backend: Threaded,
    ranked: QueryLayout,
    scores: np.ndarray,
    weights: PairWeights,
    gradients: np.ndarray,
    hessians: np.ndarray,
) -> np.ndarray:
    firsts, n_threads = _tasks(backend, ranked)
    shape = n_threads, N_COLUMNS, ranked.largest + -ranked.largest % LANES
    columns, credit = buffers.empty(shape, np.float64), np.zeros(1, dtype=np.int64)
    job = pair_task(Pairing(ranked, firsts, scores, weights, columns, gradients, hessians, credit))
    backend.thread_pool.run(job, len(firsts) - 1, n_threads)
    return credit
