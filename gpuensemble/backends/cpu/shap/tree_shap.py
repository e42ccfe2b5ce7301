"""The walk of `rules.shap`, with a block's rows as the lanes of SIMD vectors."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined
from gpuensemble.backends.cpu.runtime.lowering import has_avx512
from gpuensemble.backends.cpu.runtime.records import Pointer, Record
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.shap import Block, Lanes, ShapProblem, Walk, walks
from gpuensemble.backends.rules.ops import to_float, to_int, where
from gpuensemble.backends.rules.shap import (
    COLUMN,
    LANES,
    MISSING_LEFT,
    ROW,
    edge_terms,
    field,
    one_goes_left,
    walk_tree,
)

# A batch's terms take 2 MiB, so they are still in the cache for the next block.
BATCH_TERMS = 1 << 16
# Pairs of a block and an edge that are worth starting a thread for.
EDGES_PER_THREAD = 20_000
# The rows of a narrow vector, and the depth beyond which a background's walks are better for it.
NARROW, DEEP = 8, 10
# With fewer or shorter registers, a vector of a whole block would not stay in them.
WIDE = LANES if has_avx512() else LANES // 2


class Job(NamedTuple):
    walk: Any
    blocks: np.ndarray  # (n_blocks, n_columns * LANES)
    scratch: np.ndarray  # (n_threads, n_slots + 1, rows of a vector)
    contributions: (
        np.ndarray
    )  # (n_parts, n_blocks, ...): few blocks share their items out among parts


class Terms(NamedTuple):
    before: np.ndarray
    shares: np.ndarray
    points: np.ndarray
    terms: np.ndarray


@inlined
def any_lane(booleans: Any) -> bool:
    return count(booleans) > 0


def lanes_of(width: int) -> Lanes:
    """For vectors of that many rows. Only the slots of the scratch are that narrow."""

    def read(scratch: np.ndarray, slot: int) -> Any:
        return load(scratch, slot * width, width)

    def write(scratch: np.ndarray, slot: int, numbers: Any) -> None:
        put(scratch, slot * width, numbers)

    def add(contributions: np.ndarray, slot: int, numbers: Any) -> None:
        put(contributions, slot * LANES, load(contributions, slot * LANES, width) + to_int(numbers))

    def peek(scratch: np.ndarray, slot: int) -> float:
        return get(scratch, slot * width)

    def fill(block: Block, number: float) -> Any:
        return splat(number, width)

    def goes_left(walk: Walk, block: Block, split: int) -> Any:
        at = field(walk, split, COLUMN) * LANES
        if field(walk, split, ROW) < 0:
            # `value_goes_left`, without the logic on booleans for which AVX2 would repack them.
            values = load(block.columns, at, width)
            if_missing = where(values != values, to_float(field(walk, split, MISSING_LEFT)), 0.0)
            return where(values <= walk.threshold[split], 1.0, if_missing)
        spare = (len(block.scratch) - 1) * width
        for lane in range(width):
            is_left = one_goes_left(walk, split, get(block.columns, at + lane))
            put(block.scratch, spare + lane, to_float(is_left))
        return load(block.scratch, spare, width)

    for function in (read, write, add, peek, fill, goes_left):
        # A kernel is known by the names of its functions.
        function.__name__ = function.__qualname__ = f"{function.__name__}_{width}"
        inlined(function)
    return Lanes(read, write, add, peek, fill, any_lane, goes_left)


WIDTHS = {width: lanes_of(width) for width in (NARROW, WIDE)}


@Kernel
def walk_block(job: Job, task: int, thread: int) -> int:
    n_parts, walk, scratch = len(job.contributions), job.walk, job.scratch[thread]
    first_row, part = task // n_parts * scratch.shape[1], task % n_parts
    number, lane = first_row // LANES, first_row % LANES
    block = Block(job.blocks[number][lane:], scratch, job.contributions[part, number][lane:])
    for item in range(part, walk.n_items, n_parts):
        walk_tree(walk, block, item)
    return 0


@Kernel
def write_penalties(job: Terms, task: int, thread: int) -> int:
    n_points, n_edges = len(job.points), len(job.shares)
    for point in range(n_points):
        known, unknown = job.points[point], job.points[n_points - 1 - point]
        for edge in range(n_edges):
            before = get(job.before, edge)
            terms = edge_terms(before, before * get(job.shares, edge), known, unknown)
            at, step = point * n_edges + edge, n_points * n_edges
            put(job.terms, at, terms[0])
            put(job.terms, at + step, terms[1])
            put(job.terms, at + 2 * step, terms[2])
            put(job.terms, at + 3 * step, terms[3])
    return 0


def all_terms(before: np.ndarray, shares: np.ndarray, points: np.ndarray) -> np.ndarray:
    terms = np.empty(4 * len(points) * len(shares))
    write_penalties(Record(Terms(before, shares, points, terms)))()
    return terms


def contributions(
    thread_pool: ThreadPool, problem: ShapProblem, blocks: np.ndarray, n_rows: int
) -> np.ndarray:
    preorder, n_background = problem.preorder, len(problem.background)
    # Against a background row, rows that go together visit every node that one of them needs.
    is_narrow = n_rows <= NARROW or (n_background and preorder.depth > DEEP)
    width = NARROW if is_narrow else WIDE
    n_groups = -(-n_rows // width)
    n_edges = n_groups * len(preorder.nodes) * preorder.value.shape[1] * max(n_background, 1)
    n_threads = thread_pool.at_most(n_edges // EDGES_PER_THREAD + 1)
    n_parts = -(-n_threads // n_groups)
    sums = buffers.zeros((n_parts, len(blocks), problem.n_contributions * LANES), np.int64)
    scratch = buffers.empty((n_threads, problem.n_slots + 1, width), np.float64)
    blocks = blocks.reshape(len(blocks), -1)
    for walk in walks(problem, WIDTHS[width], np.asarray, BATCH_TERMS * n_parts, all_terms):
        packed = Record(Walk._make(Pointer(x) if isinstance(x, np.ndarray) else x for x in walk))
        job = walk_block(Record(Job(packed, blocks, scratch, sums)))
        thread_pool.run(job, n_groups * n_parts, n_threads)
    return (sums[0] if n_parts == 1 else sums.sum(axis=0)).reshape(len(blocks), -1, LANES)
