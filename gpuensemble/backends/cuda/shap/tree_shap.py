"""The walk of `rules.shap`, with a warp for each block of rows and item, and a lane for each row.

The lanes never diverge, and all their loads are either one address or neighbouring ones.
"""

from typing import NamedTuple

from gpuensemble.aliases import (
    Array,
    FloatPointer,
    IntPointer,
)
from gpuensemble.backends.cuda.runtime import buffers
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import (
    atomic_add,
    ballot,
    block_count,
    block_index,
    dynamic_shared,
    kernel,
    thread_index,
)
from gpuensemble.backends.cuda.runtime.launch import Launch
from gpuensemble.backends.protocol.shap import ShapProblem, walks
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.shap import (
    COLUMN,
    LANES,
    RowBlock,
    Walk,
    field,
    one_goes_left,
    walk_tree,
)

# A batch's terms take at most one part in this many of the free memory, or two while made.
TERMS_DIVISOR = 8
TERM_BYTES = 32
# Scratch lies in shared memory if a processor can hold that of this many warps.
MIN_SHARED_WARPS = 4
# Warps in the grid for each processor: as many as can run, or with shared scratch enough to even
# out trees of different sizes.
GLOBAL_WARPS = 16
SHARED_WARPS = 256


class RowBlocks(NamedTuple):
    blocks: FloatPointer
    contributions: IntPointer
    scratch: FloatPointer | None  # for each warp of the grid; None if it is in shared memory
    n_blocks: int
    n_contributions: int
    n_slots: int


def read(array: FloatPointer, slot: int) -> float:
    return array[slot * LANES]


def write(array: FloatPointer, slot: int, number: float) -> None:
    array[slot * LANES] = number


def add(contributions: IntPointer, slot: int, number: float) -> None:
    atomic_add(contributions, slot * LANES, to_int(number))


def fill(block: RowBlock, number: float) -> float:
    return number


def any_lane(is_true: bool) -> bool:
    return ballot(is_true) != 0


def goes_left(walk: Walk, block: RowBlock, split: int) -> float:
    return to_float(one_goes_left(walk, split, read(block.columns, field(walk, split, COLUMN))))


def scratch_of(rows: RowBlocks) -> FloatPointer:
    if rows.scratch is None:
        return dynamic_shared(rows.blocks)
    return rows.scratch + block_index() * rows.n_slots * LANES


@kernel(threads=LANES, registers=128)
def walk_blocks(walk: Walk, rows: RowBlocks) -> None:
    # Warps that run together are on the same tree, and add to different rows.
    for task in range(block_index(), rows.n_blocks * walk.n_items, block_count()):
        item = task // rows.n_blocks
        number = task - item * rows.n_blocks
        columns = rows.blocks + (number * walk.n_columns * LANES + thread_index())
        sums = rows.contributions + (number * rows.n_contributions * LANES + thread_index())
        walk_tree(walk, RowBlock(columns, scratch_of(rows) + thread_index(), sums), item)


def contributions(gpu: Gpu, problem: ShapProblem, blocks: Array) -> Array:
    n_blocks, n_slots = blocks.shape[0], problem.n_slots
    sums = buffers.zeros(gpu, n_blocks * problem.n_contributions * LANES, "int64")
    budget = gpu.free_bytes() // TERMS_DIVISOR
    shared_bytes = warp_bytes = n_slots * LANES * 8
    n_warps, scratch = gpu.capacity.processors * SHARED_WARPS, None
    if warp_bytes * MIN_SHARED_WARPS > gpu.capacity.shared_bytes:
        n_warps = max(min(gpu.capacity.processors * GLOBAL_WARPS, budget // warp_bytes), 1)
        shared_bytes, scratch = 0, buffers.empty(gpu, n_warps * n_slots * LANES, "float64")
    rows = RowBlocks(
        gpu.contiguous(blocks), sums, scratch, n_blocks, problem.n_contributions, n_slots
    )
    lanes = read, write, add, read, fill, any_lane, goes_left
    for walk in walks(problem, lanes, gpu.upload, budget // TERM_BYTES):
        grid = min(n_warps, n_blocks * walk.n_items)
        Launch(gpu, walk_blocks, grid, walk, rows, shared_bytes=shared_bytes)()
    return gpu.xp.reshape(sums, (n_blocks, problem.n_contributions, LANES))
