"""What validation metrics take in every round: exact sums, and areas under curves.

NumPy sorts integers three times as fast as it finds an order. So a row's key is the leading bits of
its score and then its index, and an insertion sort settles the few rows that those bits leave open.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cpu.runtime.intrinsics import bits_of, get, keep_scalar, prefetch, put
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import Threaded
from gpuensemble.backends.portable import reductions
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.reductions import exact_sum, join_parts, part_bits
from gpuensemble.backends.rules.curves import AreaRule
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, to_int

# Fewer rows are not worth compiling for.
LEAST_ROWS = 2048
# Beyond this many moves a row, the insertion sort gives way to NumPy's.
MOST_MOVES = 8
ROWS_PER_THREAD = 40_000
SIGNLESS = (1 << 63) - 1


class Sum(NamedTuple):
    values: np.ndarray
    first_factor: float
    second_factor: float
    rest_factor: float
    parts: np.ndarray


class Curve(NamedTuple):
    rule: AreaRule
    scores: np.ndarray
    weights: np.ndarray
    row_mask: int  # the bits of a key that hold its row
    n_parts: int
    keys: np.ndarray  # and then the weights, in order
    areas: np.ndarray  # before that the scores, in order


@Kernel
def sum_parts(job: Sum, task: int, thread: int) -> int:
    whole = 0
    rest = 0
    for i in range(len(job.values)):
        scaled = get(job.values, i) * job.first_factor * job.second_factor
        whole += to_int(scaled)
        rest += to_int((scaled - to_float(to_int(scaled))) * job.rest_factor)
    job.parts[0] = whole
    job.parts[1] = rest
    return 0


@Kernel
def write_keys(job: Curve, task: int, thread: int) -> int:
    keys, scores, mask = job.keys, job.scores, job.row_mask
    for row in range(len(keys)):
        bits = bits_of(0.0 - get(scores, row))
        in_order = bits ^ ((bits >> 63) & SIGNLESS)
        put(keys, row, (in_order & ~mask) | row)
    return 0


@Kernel
def gather_part(job: Curve, part: int, thread: int) -> int:
    keys, areas, scores, weights, mask = job.keys, job.areas, job.scores, job.weights, job.row_mask
    begin, end = len(keys) * part // job.n_parts, len(keys) * (part + 1) // job.n_parts
    for i in range(begin, end):
        keep_scalar()
        prefetch(weights, i)  # a round has pushed them out of the cache
        put(areas, i, get(scores, get(keys, i) & mask))
    for i in range(begin, end):
        keep_scalar()
        put(keys, i, get(weights, get(keys, i) & mask))
    return 0


@Kernel
def settle_order(job: Curve, task: int, thread: int) -> int:
    """Finish the sort, or return 1 if that takes too many moves."""
    weights, scores, moves = job.keys, job.areas, 0
    for i in range(1, len(scores)):
        if get(scores, i - 1) < get(scores, i):
            score, weight, place = get(scores, i), get(weights, i), i
            while place > 0 and get(scores, place - 1) < score:
                put(scores, place, get(scores, place - 1))
                put(weights, place, get(weights, place - 1))
                place -= 1
            put(scores, place, score)
            put(weights, place, weight)
            moves += i - place
            if moves > MOST_MOVES * len(scores):
                return 1
    return 0


@Kernel
def write_areas(job: Curve, task: int, thread: int) -> int:
    weights, areas, last = job.keys, job.areas, len(job.keys) - 1
    true, false, true_before, false_before = 0, 0, 0, 0
    for i in range(last + 1):
        positive = maximum(get(weights, i), 0)
        true += positive
        false += positive - get(weights, i)
        # As a mask of bits, since ties come too irregularly for a branch.
        ends_run = -to_int((i == last) | (get(areas, minimum(i + 1, last)) != get(areas, i)))
        put(areas, i, job.rule(true_before, false_before, true, false) * to_float(-ends_run))
        true_before += (true - true_before) & ends_run
        false_before += (false - false_before) & ends_run
    return 0


def deferred_sum(backend: Backend, x: Array) -> Deferred[float]:
    largest = max(float(x.max()), -float(x.min())) if len(x) >= LEAST_ROWS else 0.0
    if not 0.0 < largest < math.inf:
        total = exact_sum(x)
        return lambda: total
    bits, parts = part_bits(len(x)), np.empty(2, np.int64)
    shift = bits - math.frexp(largest)[1]
    factors = 2.0 ** (shift // 2), 2.0 ** (shift - shift // 2), 2.0**bits
    sum_parts(Sum(np.ascontiguousarray(x), *factors, parts))()
    return lambda: join_parts(parts.item(0), parts.item(1), largest, bits)


def curve_areas(backend: Threaded, rule: AreaRule, scores: Array, weights: Array) -> Array:
    if (n_rows := len(scores)) < LEAST_ROWS:
        return reductions.curve_areas(cast(Backend, backend), rule, scores, weights)
    keys, areas, pool = np.empty(n_rows, np.int64), np.empty(n_rows), backend.thread_pool
    rows = np.ascontiguousarray(scores), np.ascontiguousarray(weights)
    n_parts = pool.at_most(n_rows // ROWS_PER_THREAD)
    job = Record(Curve(rule, *rows, (1 << n_rows.bit_length()) - 1, n_parts, keys, areas))
    write_keys(job)()
    keys.sort()
    pool.run(gather_part(job), n_parts, n_parts)
    if settle_order(job)():
        keys[:] = np.argsort(-scores)
        pool.run(gather_part(job), n_parts, n_parts)
    write_areas(job)()
    return areas
