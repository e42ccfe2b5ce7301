"""Filling the `FeatureBlocks` with the columns of the tree being grown."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.columns import BLOCK, BinnedMatrix, RowRange
from gpuensemble.backends.cpu.boosting.state import LANES, MAX_GROUPS, FeatureBlocks
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, lane, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import BoundKernel, Kernel
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import Step, ThreadPool
from gpuensemble.backends.rules.ops import minimum, to_int

ROWS_PER_TASK = 16 * BLOCK


class FillJob(NamedTuple):
    blocks: FeatureBlocks
    source: RowRange
    first_block: int
    out: np.ndarray  # like `words`, from that block and the first row of the source on
    starts: np.ndarray  # int64 (n_threads, LANES), scratch


def blocks_shape(n_rows: int, n_columns: int, max_groups: int = MAX_GROUPS) -> tuple[int, int, int]:
    """Of `FeatureBlocks.words`."""
    n_groups = -(-n_columns // LANES)
    n_blocks = -(-n_groups // max_groups)
    row_words = 1 << (-(-n_groups // n_blocks) - 1).bit_length()  # no row straddles two cache lines
    return n_blocks, -(-n_rows // BLOCK) * BLOCK, row_words


def chunk_and_block(blocks: FeatureBlocks, task: int) -> tuple[int, int]:
    """There is a task for each chunk of rows and each of the blocks being searched."""
    return task // blocks.searched[1], blocks.searched[0] + task % blocks.searched[1]


@Kernel
def fill_blocks(job: FillJob, task: int, thread: int) -> int:
    blocks, source = job.blocks, job.source
    n_blocks, n_rows, row_words = job.out.shape
    out, begin = job.out[task % n_blocks], task // n_blocks * ROWS_PER_TASK
    first_group = (job.first_block + task % n_blocks) * blocks.groups_per_block
    stop_group = minimum(first_group + blocks.groups_per_block, len(blocks.group_bins))
    for first_row in range(begin, minimum(begin + ROWS_PER_TASK, n_rows), BLOCK):
        for group in range(first_group, stop_group):
            # A last group that is not full repeats its last column.
            for i in range(LANES):
                column = get(blocks.columns, minimum(group * LANES + i, len(blocks.columns) - 1))
                put(job.starts[thread], i, get(source.places, column) * source.columns.shape[1])
            starts = load(job.starts[thread], 0, LANES) + source.offset
            for row in range(first_row, first_row + BLOCK, LANES):
                words = splat(0, LANES)
                for i in range(LANES):
                    bins = load(source.columns, lane(starts, i) + row, LANES)
                    words = words | (to_int(bins) << (8 * i))
                for i in range(LANES):
                    put(out, (row + i) * row_words + group - first_group, lane(words, i))
    return 0


class BlockStore:
    """Holds the feature blocks in memory, in `words` of their `blocks_shape`."""

    def __init__(
        self,
        thread_pool: ThreadPool,
        n_threads: int,
        binned: BinnedMatrix,
        n_columns: int,
        words: np.ndarray,
        blocks_at_once: int,
    ) -> None:
        self._thread_pool, self._n_threads, self._binned = thread_pool, n_threads, binned
        n_groups, n_blocks = -(-n_columns // LANES), len(words)
        self.blocks = FeatureBlocks(
            words=words,
            columns=np.empty(n_columns, dtype=np.int64),
            group_bins=np.empty(n_groups, dtype=np.int64),
            groups_per_block=-(-n_groups // n_blocks),
            blocks_at_once=blocks_at_once,
            searched=np.array([0, n_blocks]),
        )
        self.packed = Record(self.blocks).nested
        self._starts = buffers.empty((n_threads, LANES), np.int64)
        self._fill_all = self._fill_job(binned.whole(), 0, words)
        self._has_all_columns = False

    def select(self, columns: np.ndarray) -> None:
        if not self._has_all_columns:
            blocks, n_bins = self.blocks, self._binned.n_bins
            blocks.columns[:] = columns[np.argsort(-n_bins[columns], kind="stable")]
            blocks.group_bins[:] = n_bins[blocks.columns[::LANES]]
            self._fill()
            self._has_all_columns = np.array_equal(columns, np.arange(len(n_bins)))

    def search(self, job: BoundKernel, n_chunks: int) -> None:
        """Run a task for each chunk and each block, as `chunk_and_block` numbers them."""
        self._thread_pool.run(job, n_chunks * len(self.blocks.words), self._n_threads)

    def planned_search(self, plan: BoundKernel, job: BoundKernel) -> Callable[[], object]:
        """A function that does `search` for as many chunks as the plan returns."""
        every_block = Step(job, len(self.blocks.words), planned=True)
        return self._thread_pool.chain(self._n_threads, Step(plan), every_block)

    def _fill(self) -> None:
        self._thread_pool.run(*self._fill_all, self._n_threads)

    def _fill_job(
        self, source: RowRange, first_block: int, out: np.ndarray
    ) -> tuple[BoundKernel, int]:
        job = fill_blocks(FillJob(self.packed, source, first_block, out, self._starts))
        return job, len(out) * -(-out.shape[1] // ROWS_PER_TASK)
