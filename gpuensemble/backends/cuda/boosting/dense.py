"""The host's side of searching a dense matrix by histograms."""

import numpy as np

from gpuensemble.backends.cuda.binning.encode import (
    BLOCK_CELLS,
    BLOCK_COLUMNS,
    BLOCK_WORDS,
    MAX_DIGITS,
    FeatureBlocks,
    fill_blocks,
)
from gpuensemble.backends.cuda.binning.streamed import MemoryPlan
from gpuensemble.backends.cuda.boosting import fused, histogram, scan, segments
from gpuensemble.backends.cuda.boosting.candidates import Scan
from gpuensemble.backends.cuda.boosting.gradients import Statistics, round_statistics
from gpuensemble.backends.cuda.boosting.partition import partition_rows
from gpuensemble.backends.cuda.boosting.state import Candidates, Pool, RowBuffers, Tree, TreeShape
from gpuensemble.backends.cuda.runtime.buffers import allocate, empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import WARP
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime.threads import CHUNK_ROWS
from gpuensemble.backends.protocol.backend import BinnedMatrix

# Histograms take at most this part of the memory that the rows leave free, but one always fits.
POOL_FRACTION = 1 / 4
# Nodes are fused if this many give every processor a feature block.
FILLING_NODES = 16
# A fused node has no more rows than a processor's part of the root, divided by this.
FUSED_DIVISOR = 8
# Keeping a histogram and fetching it again is estimated to cost as much as summing the larger
# child of a node with this many rows. A row of a block is 32 bytes, and that trip 128 KiB.
RESUMMED_ROWS = 4096


class DenseSearch:
    """The launches that depend on the form of the matrix. `SparseSearch` has the same methods."""

    def __init__(
        self,
        gpu: Gpu,
        binned: BinnedMatrix,
        statistics: Statistics,
        shape: TreeShape,
        memory: MemoryPlan,
    ) -> None:
        self._memory = memory
        self._gpu, self._binned, self._statistics, self._shape = gpu, binned, statistics, shape
        n_rows, n_columns = binned.n_rows, shape.n_tree_columns
        n_blocks = -(-n_columns // BLOCK_COLUMNS)
        orders, digits = empty(gpu, 2 * n_rows, "int32"), empty(gpu, MAX_DIGITS * n_rows, "int64")
        self._rows = RowBuffers(orders, digits, n_rows, n_blocks)
        words = allocate(gpu, (n_blocks * n_rows * BLOCK_WORDS,), "int32", memory.pins_blocks)
        self._blocks = FeatureBlocks(words, empty(gpu, n_columns, "int64"), n_columns, n_blocks)
        self._fill_blocks = launch_over(gpu, fill_blocks, n_blocks * n_rows, binned, self._blocks)
        self._pool = self._make_pool()
        self.n_kept = self._pool.n_kept
        self.n_groups = -(-n_columns // segments.GROUP_COLUMNS)

    def bind(self, tree: Tree, candidates: Candidates) -> None:
        """Work on these arrays from now on."""
        gpu, blocks, rows, pool = self._gpu, self._blocks, self._rows, self._pool
        options, n_chunks = self._shape.options, -(-rows.n_rows // CHUNK_ROWS)
        self._round_statistics = launch_over(
            gpu, round_statistics, n_chunks * WARP, tree, rows, self._statistics
        )
        summing = histogram.sum_histograms, gpu.capacity.processors, tree, rows, blocks, pool
        self._sum_histograms = Launch(gpu, *summing, shared_bytes=histogram.SHARED_BYTES)
        search = Scan(tree, blocks, pool, candidates, options, self._shape.max_depth - 1)
        scanning = scan.scan_histograms if options.is_plain else scan.scan_with_options
        n_threads = pool.batch_size * self.n_groups * segments.THREADS
        self._scan_histograms = launch_over(gpu, scanning, n_threads, search)
        # For up to 1, 2, 4 and so on nodes.
        kernel, shared_bytes = fused.sum_and_scan, fused.SHARED_BYTES
        self._sum_and_scan = [
            Launch(gpu, kernel, blocks.n_blocks << bits, search, rows, shared_bytes=shared_bytes)
            for bits in range(pool.batch_size.bit_length() + 1 if pool.fused_rows else 0)
        ]
        n_threads = (n_chunks + candidates.width) * WARP
        arguments = tree, rows, self._binned, options.has_categories
        self._partition_rows = launch_over(gpu, partition_rows, n_threads, *arguments)

    def use_columns(self, columns: np.ndarray) -> None:
        self._blocks.columns[...] = self._gpu.upload(columns)
        self._fill_blocks()

    def fill_root(self, output: int, row_key: int) -> None:
        """Round an output's statistics, and give the sampled rows to the root."""
        self._round_statistics(output, row_key)

    def find_candidates(self, level: int, n_summed: int) -> None:
        """Write the candidates of the frontier, of which at most that many nodes are summed."""
        for first_summed in range(0, n_summed, self._pool.batch_size):
            self._sum_histograms(level, first_summed)
            self._scan_histograms(level, first_summed)
            # The root is not narrow, so its children are not fused.
            if self._sum_and_scan and level > 1:
                size = min(n_summed - first_summed, self._pool.batch_size)
                self._sum_and_scan[(size - 1).bit_length()](level, first_summed)

    def partition(self, level: int) -> None:
        self._partition_rows(level)

    def _count_kept(self, n_rows: int) -> int:
        size = self._blocks.n_blocks * BLOCK_CELLS
        allowed = int(self._gpu.free_bytes() * POOL_FRACTION)
        affordable = min(allowed, self._memory.pool_bytes) // (8 * size)
        # The last level to be searched keeps no histograms, and sums one for each parent.
        most_parents = min((1 << min(self._shape.max_depth, 32)) // 4, self._shape.max_width)
        return min(most_parents, n_rows, affordable // 3, histogram.MAX_BATCH_SIZE)

    def _most_fused_rows(self) -> int:
        n_blocks, processors = self._blocks.n_blocks, self._gpu.capacity.processors
        is_wide = n_blocks > 1 and n_blocks * FILLING_NODES >= processors
        fits = self._gpu.capacity.shared_bytes >= fused.SHARED_BYTES
        # Counts of rows in the Hessians' low bits leave no node narrow.
        options = self._shape.options
        if not (is_wide and fits and options.is_plain) or options.counts_rows:
            return 0
        return max(self._binned.n_rows * n_blocks // (processors * FUSED_DIVISOR), RESUMMED_ROWS)

    def _make_pool(self) -> Pool:
        gpu, size = self._gpu, self._blocks.n_blocks * BLOCK_CELLS
        n_kept = self._count_kept(self._binned.n_rows)
        batch_size = max(n_kept, 1)
        fused_rows = self._most_fused_rows()
        return Pool(
            summed=zeros(gpu, batch_size * size, "int64"),
            kept=empty(gpu, 2 * n_kept * size, "int64"),
            used=zeros(gpu, self._blocks.n_blocks * BLOCK_COLUMNS * segments.N_SEGMENTS, "bool"),
            batch_size=batch_size,
            n_kept=n_kept,
            fused_rows=fused_rows,
            resummed_rows=min(fused_rows, RESUMMED_ROWS),
        )
