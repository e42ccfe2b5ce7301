"""The walk of `rules.shap`, with a block's rows as the lanes of SIMD vectors."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from gpuensemble.backends.cpu import memory
from gpuensemble.backends.cpu.intrinsics import count, get, load, put, splat
from gpuensemble.backends.cpu.jit import Kernel, inlined
from gpuensemble.backends.cpu.lowering import like
from gpuensemble.backends.cpu.records import Record
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.rules.ops import to_float, where
from gpuensemble.backends.rules.shap import (
    COLUMN,
    LANES,
    MISSING_LEFT,
    ROW,
    field,
    one_goes_left,
    walk_tree,
)
from gpuensemble.backends.rules.splits import value_goes_left
from gpuensemble.backends.shap_protocol import Block, Game, Lanes, Walk, walks

# A batch's terms take 2 MiB, so they are still in the cache for the next block.
BATCH_TERMS = 1 << 16
# Pairs of a block and an edge that are worth starting a thread for.
EDGES_PER_THREAD = 10_000


class Job(NamedTuple):
    walk: Any
    blocks: np.ndarray
    scratch: np.ndarray  # for each thread
    credits: np.ndarray  # (n_parts, n_blocks, ...): few blocks share their items out among parts


@intrinsic
def truncate(typing: Any, numbers: Any) -> Any:
    """A vector of float64 as int64."""
    whole = like(numbers, types.int64)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fptosi(args[0], context.get_value_type(whole))

    return whole(numbers), emit


@inlined
def read(array: np.ndarray, slot: int) -> Any:
    return load(array, slot * LANES, LANES)


@inlined
def write(array: np.ndarray, slot: int, numbers: Any) -> None:
    put(array, slot * LANES, numbers)


@inlined
def add(credits: np.ndarray, slot: int, numbers: Any) -> None:
    write(credits, slot, read(credits, slot) + truncate(numbers))


@inlined
def peek(array: np.ndarray, slot: int) -> float:
    return get(array, slot * LANES)


@inlined
def fill(block: Block, number: float) -> Any:
    return splat(number, LANES)


@inlined
def any_lane(booleans: Any) -> bool:
    return count(booleans) > 0


@inlined
def goes_left(walk: Walk, block: Block, split: int) -> Any:
    column = field(walk, split, COLUMN)
    if field(walk, split, ROW) < 0:
        missing_left = splat(field(walk, split, MISSING_LEFT), LANES) == 1
        values = read(block.columns, column)
        return where(value_goes_left(values, walk.threshold[split], missing_left), 1.0, 0.0)
    spare = len(block.scratch) - 1
    for lane in range(LANES):
        is_left = one_goes_left(walk, split, get(block.columns, column * LANES + lane))
        put(block.scratch, spare * LANES + lane, to_float(is_left))
    return read(block.scratch, spare)


@Kernel
def walk_block(job: Job, task: int, thread: int) -> int:
    n_parts, walk = len(job.credits), job.walk
    number, part = task // n_parts, task % n_parts
    block = Block(job.blocks[number], job.scratch[thread], job.credits[part, number])
    for item in range(part, walk.n_items, n_parts):
        walk_tree(walk, block, item)
    return 0


def credits(team: Team, game: Game, blocks: np.ndarray) -> np.ndarray:
    n_blocks, tour = len(blocks), game.tour
    n_edges = n_blocks * len(tour.nodes) * tour.value.shape[1] * max(len(game.background), 1)
    n_threads = min(n_edges // EDGES_PER_THREAD + 1, team.size)
    n_parts = -(-n_threads // n_blocks)
    sums = memory.zeros((n_parts, n_blocks, game.n_credits, LANES), np.int64)
    scratch = memory.empty((n_threads, tour.n_slots + 1, LANES), np.float64)
    lanes = Lanes(read, write, add, peek, fill, any_lane, goes_left)
    for walk in walks(game, lanes, np.asarray, BATCH_TERMS * n_parts):
        job = walk_block(Record(Job(Record(walk), blocks, scratch, sums)))
        team.run(job, n_blocks * n_parts, n_threads)
    return sums[0] if n_parts == 1 else sums.sum(axis=0)
