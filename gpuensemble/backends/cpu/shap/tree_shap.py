"""The walk of `rules.shap`, with a block's rows as the lanes of SIMD vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Bool, Float
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.lowering import has_avx512
from gpuensemble.backends.cpu.runtime.records import Pointer
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.shap import ShapProblem, walks
from gpuensemble.backends.rules import shap
from gpuensemble.backends.rules.ops import minimum, to_float, to_int, where
from gpuensemble.backends.rules.shap import LANES, RowBlock, Walk, field

# A batch's terms take 2 MiB, so they are still in the cache for the next block.
BATCH_TERMS = 1 << 16
# Pairs of a block and an edge that are worth starting a thread for.
EDGES_PER_THREAD = 20_000
# Up to this many vectors of rows walk a tree in turn, so that the processor learns its branches.
MAX_GROUPS = 32
# The rows of narrower vectors. Beyond the depth DEEP, a background's walks are better for one.
NARROWEST, NARROW, DEEP = 4, 8, 10
# With fewer or shorter registers, a vector of a whole block would not stay in them.
WIDE = LANES if has_avx512() else LANES // 2


class BlockWalk(NamedTuple):
    walk: Walk
    blocks: np.ndarray  # (n_blocks, n_columns * LANES)
    scratch: np.ndarray  # (n_threads, n_slots + 1, rows of a vector)
    contributions: np.ndarray  # (n_parts, n_blocks, ...): few blocks split their items into parts
    n_groups: int  # of a vector's rows
    groups_per_task: int


class EdgeTerms(NamedTuple):
    before: np.ndarray
    fractions: np.ndarray
    points: np.ndarray
    terms: np.ndarray


def any_lane(booleans: Bool) -> bool:
    return count(booleans) > 0


def lanes_of(width: int) -> tuple[Callable, ...]:
    """For vectors of that many rows. Only the slots of the scratch are that narrow."""

    def read(scratch: np.ndarray, slot: int) -> Float:
        return load(scratch, slot * width, width)

    def write(scratch: np.ndarray, slot: int, numbers: Float) -> None:
        put(scratch, slot * width, numbers)

    def add(contributions: np.ndarray, slot: int, numbers: Float) -> None:
        put(contributions, slot * LANES, load(contributions, slot * LANES, width) + to_int(numbers))

    def peek(scratch: np.ndarray, slot: int) -> float:
        return get(scratch, slot * width)

    def fill(block: RowBlock, number: float) -> Float:
        return splat(number, width)

    def goes_left(walk: Walk, block: RowBlock, split: int) -> Float:
        at = field(walk, split, shap.COLUMN) * LANES
        if field(walk, split, shap.ROW) < 0:
            # `value_goes_left`, without the logic on booleans for which AVX2 would repack them.
            values = load(block.columns, at, width)
            if field(walk, split, shap.MISSING_LEFT) == 1:
                return where(values > walk.threshold[split], 0.0, 1.0)
            return where(values <= walk.threshold[split], 1.0, 0.0)
        spare = (len(block.scratch) - 1) * width
        for lane in range(width):
            is_left = shap.one_goes_left(walk, split, get(block.columns, at + lane))
            put(block.scratch, spare + lane, to_float(is_left))
        return load(block.scratch, spare, width)

    for function in (read, write, add, peek, fill, goes_left):
        # A kernel is known by the names of its functions.
        function.__name__ = function.__qualname__ = f"{function.__name__}_{width}"
    return read, write, add, peek, fill, any_lane, goes_left


WIDTHS = {width: lanes_of(width) for width in (NARROWEST, NARROW, WIDE)}


@Kernel
def walk_block(job: BlockWalk, task: int, thread: int) -> int:
    n_parts, walk, scratch = len(job.contributions), job.walk, job.scratch[thread]
    first = task // n_parts * job.groups_per_task
    part, stop = task % n_parts, minimum(first + job.groups_per_task, job.n_groups)
    for item in range(part, walk.n_items, n_parts):
        for group in range(first, stop):
            number, lane = group * scratch.shape[1] // LANES, group * scratch.shape[1] % LANES
            sums = job.contributions[part, number][lane:]
            shap.walk_tree(walk, RowBlock(job.blocks[number][lane:], scratch, sums), item)
    return 0


@Kernel
def write_terms(job: EdgeTerms, point: int, thread: int) -> int:
    n_points, n_edges = len(job.points), len(job.fractions)
    known, unknown, step = job.points[point], job.points[n_points - 1 - point], n_points * n_edges
    for edge in range(n_edges):
        before, at = get(job.before, edge), point * n_edges + edge
        terms = shap.edge_terms(before, before * get(job.fractions, edge), known, unknown)
        put(job.terms, at, terms[0])
        put(job.terms, at + step, terms[1])
        put(job.terms, at + 2 * step, terms[2])
        put(job.terms, at + 3 * step, terms[3])
    return 0


def contributions(
    pool: ThreadPool, problem: ShapProblem, blocks: np.ndarray, n_rows: int
) -> np.ndarray:
    preorder, n_background = problem.preorder, len(problem.background)
    # Against a background row, rows that go together visit every node that one of them needs.
    is_narrow = n_rows <= NARROW or (n_background and preorder.depth > DEEP)
    width = NARROWEST if n_rows <= NARROWEST else NARROW if is_narrow else WIDE
    n_groups = -(-n_rows // width)
    n_edges = n_groups * len(preorder.nodes) * preorder.value.shape[1] * max(n_background, 1)
    n_threads = pool.at_most(n_edges // EDGES_PER_THREAD + 1)
    n_parts = -(-n_threads // n_groups)
    per_task = -(-n_groups // (-(-n_groups // (MAX_GROUPS * n_threads)) * n_threads))
    sums = buffers.zeros((n_parts, len(blocks), problem.n_contributions * LANES), np.int64)
    scratch = buffers.empty((n_threads, problem.n_slots + 1, width), np.float64)
    blocks = blocks.reshape(len(blocks), -1)

    def all_terms(before: np.ndarray, fractions: np.ndarray, points: np.ndarray) -> np.ndarray:
        job = EdgeTerms(before, fractions, points, np.empty(4 * len(points) * len(fractions)))
        pool.run(write_terms(job), len(points), n_threads)
        return job.terms

    for walk in walks(problem, WIDTHS[width], np.asarray, BATCH_TERMS * n_parts, all_terms):
        flat = Walk._make(Pointer(x) if isinstance(x, np.ndarray) else x for x in walk)
        job = walk_block(BlockWalk(flat, blocks, scratch, sums, n_groups, per_task))
        pool.run(job, -(-n_groups // per_task) * n_parts, n_threads)
    return (sums[0] if n_parts == 1 else sums.sum(axis=0)).reshape(len(blocks), -1, LANES)
