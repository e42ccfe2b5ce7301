"""Feature blocks of streamed rows, whose columns or blocks lie in files."""

from collections.abc import Callable

import numpy as np

from gpuensemble.backends import spill
from gpuensemble.backends.cpu.binning import columns
from gpuensemble.backends.cpu.binning.columns import BLOCK, BinnedMatrix
from gpuensemble.backends.cpu.boosting.feature_blocks import BlockStore, blocks_shape
from gpuensemble.backends.cpu.boosting.memory import MemoryPlan
from gpuensemble.backends.cpu.boosting.state import LANES
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.jit import BoundKernel
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool


class PagedBlockStore(BlockStore):
    def __init__(
        self, pool: ThreadPool, n_threads: int, binned: BinnedMatrix, width: int, plan: MemoryPlan
    ) -> None:
        shape = n_blocks, n_rows, row_words = blocks_shape(binned.n_rows, width, plan.max_groups)
        block_bytes = max(n_rows * row_words * LANES, 1)
        if plan.in_file:
            words = spill.mapped(shape, np.int64, plan.folder)
            at_once = min(max(plan.search_bytes // block_bytes, 1), n_blocks)
            self._n_resident = plan.resident_bytes // block_bytes
        else:
            words, at_once, self._n_resident = buffers.empty(shape, np.int64), n_blocks, n_blocks
        super().__init__(pool, n_threads, binned, width, words, at_once)

    def search(self, job: BoundKernel, n_chunks: int) -> None:
        blocks = self.blocks
        for first in range(0, len(blocks.words), blocks.blocks_at_once):
            stop = min(first + blocks.blocks_at_once, len(blocks.words))
            blocks.searched[:] = first, stop - first
            self._thread_pool.run(job, n_chunks * (stop - first), self._n_threads)
            spill.release(blocks.words[max(first, self._n_resident) : stop])

    def planned_search(self, plan: BoundKernel, job: BoundKernel) -> Callable[[], object]:
        return lambda: self.search(job, plan())

    def _fill(self) -> None:
        width = self.blocks.groups_per_block * LANES
        for block in range(len(self.blocks.words)):
            words = self.blocks.words[block : block + 1]
            length = max(columns.STAGE_BYTES // (BLOCK * words.strides[1]), 1) * BLOCK
            stage = buffers.empty(words[:, :length].shape, np.int64)
            used = np.unique(self.blocks.columns[block * width : (block + 1) * width])
            for source in self._binned.row_ranges(used):
                for begin in range(source.begin, source.end, length):
                    end = min(begin + length, -(-source.end // BLOCK) * BLOCK)
                    part = source._replace(offset=source.offset + begin - source.begin)
                    out = stage[:, : end - begin] if spill.is_mapped(words) else words[:, begin:end]
                    self._thread_pool.run(*self._fill_job(part, block, out), self._n_threads)
                    if spill.is_mapped(words):
                        spill.write(words[:, begin:end], out)
