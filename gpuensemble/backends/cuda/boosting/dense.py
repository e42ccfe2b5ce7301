"""The host's side of searching a dense matrix by histograms."""

import numpy as np

from gpuensemble.backends.cuda.binning.encode import (
    TILE_COLUMNS,
    TILE_WORDS,
    ColumnCodes,
    Tiles,
    fill_tiles,
)
from gpuensemble.backends.cuda.binning.streamed import Room
from gpuensemble.backends.cuda.boosting import fused, histogram, scan, segments
from gpuensemble.backends.cuda.boosting.candidates import Candidates
from gpuensemble.backends.cuda.boosting.gradients import Statistics, round_statistics
from gpuensemble.backends.cuda.boosting.grower import Shape
from gpuensemble.backends.cuda.boosting.partition import partition_rows
from gpuensemble.backends.cuda.boosting.split import Scan
from gpuensemble.backends.cuda.boosting.state import MAX_DIGITS, TILE_CELLS, Plan, Pool, Rows, Tree
from gpuensemble.backends.cuda.runtime.buffers import allocate, empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import WARP
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime.threads import CHUNK_ROWS

# Histograms take at most this part of the memory that the rows leave free, but one always has room.
POOL_SHARE = 1 / 4
# Builds are fused if this many give every processor a tile.
FILLING_BUILDS = 16
# A fused build is no longer than a processor's share of the root, divided by this.
FUSED_SHARES = 8
# Keeping a histogram and fetching it again is estimated to cost as much as summing the larger
# child of a node with this many rows. A row of a tile is 32 bytes, and that round trip 128 KiB.
RESUMMED_ROWS = 4096


class DenseSearch:
    """A `Search`."""

    def __init__(
        self, gpu: Gpu, codes: ColumnCodes, statistics: Statistics, shape: Shape, room: Room
    ) -> None:
        self._room = room
        self._gpu, self._codes, self._statistics, self._shape = gpu, codes, statistics, shape
        n_rows, n_columns = codes.n_rows, shape.n_tree_columns
        n_tiles = -(-n_columns // TILE_COLUMNS)
        self._rows = Rows(
            orders=empty(gpu, 2 * n_rows, "int32"),
            digits=empty(gpu, MAX_DIGITS * n_rows, "int64"),
            n_rows=n_rows,
            n_tiles=n_tiles,
        )
        self._tiles = Tiles(
            words=allocate(gpu, (n_tiles * n_rows * TILE_WORDS,), "int32", room.pins_tiles),
            columns=empty(gpu, n_columns, "int64"),
            n_columns=n_columns,
            n_tiles=n_tiles,
        )
        self._fill_tiles = launch_over(gpu, fill_tiles, n_tiles * n_rows, codes, self._tiles)
        self._pool = self._make_pool()
        self.n_kept = self._pool.n_kept
        self.n_groups = -(-n_columns // segments.GROUP_COLUMNS)

    def bind(self, tree: Tree, plan: Plan, candidates: Candidates) -> None:
        gpu, tiles, rows, pool, shape = self._gpu, self._tiles, self._rows, self._pool, self._shape
        options = shape.options
        n_chunks = -(-rows.n_rows // CHUNK_ROWS)
        self._round_statistics = launch_over(
            gpu, round_statistics, n_chunks * WARP, tree, plan, rows, self._statistics
        )
        self._sum_histograms = Launch(
            gpu,
            histogram.sum_histograms,
            gpu.capacity.processors,
            *(tree, rows, tiles, pool),
            shared_bytes=histogram.SHARED_BYTES,
        )
        search = Scan(tree, plan, tiles, pool, candidates, options, shape.max_depth - 1)
        self._scan_histograms = launch_over(
            gpu,
            scan.scan_histograms if options.is_plain else scan.scan_with_options,
            pool.batch_size * self.n_groups * segments.THREADS,
            search,
        )
        # For up to 1, 2, 4 and so on builds.
        self._sum_and_scan = [
            Launch(
                gpu,
                fused.sum_and_scan,
                tiles.n_tiles << bits,
                *(search, rows),
                shared_bytes=fused.SHARED_BYTES,
            )
            for bits in range(pool.batch_size.bit_length() + 1 if pool.fused_rows else 0)
        ]
        self._partition_rows = launch_over(
            gpu,
            partition_rows,
            (n_chunks + candidates.width) * WARP,
            *(tree, rows, self._codes, options.has_sets),
        )

    def use_columns(self, columns: np.ndarray) -> None:
        self._tiles.columns[...] = self._gpu.upload(columns)
        self._fill_tiles()

    def fill_root(self, output: int, row_key: int) -> None:
        self._round_statistics(output, row_key)

    def find_candidates(self, level: int, n_builds: int) -> None:
        for first_build in range(0, n_builds, self._pool.batch_size):
            self._sum_histograms(level, first_build)
            self._scan_histograms(level, first_build)
            # The root is not narrow, so its children are not fused.
            if self._sum_and_scan and level > 1:
                size = min(n_builds - first_build, self._pool.batch_size)
                self._sum_and_scan[(size - 1).bit_length()](level, first_build)

    def partition(self, level: int) -> None:
        self._partition_rows(level)

    def _count_kept(self, n_rows: int) -> int:
        size = self._tiles.n_tiles * TILE_CELLS
        share = int(self._gpu.free_bytes() * POOL_SHARE)
        affordable = min(share, self._room.pool_bytes) // (8 * size)
        # The last level to be searched keeps no histograms, and builds one for each parent.
        most_parents = min((1 << min(self._shape.max_depth, 32)) // 4, self._shape.max_width)
        return min(most_parents, n_rows, affordable // 3, histogram.MAX_BATCH_SIZE)

    def _most_fused_rows(self) -> int:
        n_tiles, processors = self._tiles.n_tiles, self._gpu.capacity.processors
        is_wide = n_tiles > 1 and n_tiles * FILLING_BUILDS >= processors
        has_room = self._gpu.capacity.shared_bytes >= fused.SHARED_BYTES
        # Counts of rows in the Hessians' low bits leave no node narrow.
        options = self._shape.options
        if not (is_wide and has_room and options.is_plain) or options.counts_rows:
            return 0
        return max(self._codes.n_rows * n_tiles // (processors * FUSED_SHARES), RESUMMED_ROWS)

    def _make_pool(self) -> Pool:
        gpu, size = self._gpu, self._tiles.n_tiles * TILE_CELLS
        n_kept = self._count_kept(self._codes.n_rows)
        batch_size = max(n_kept, 1)
        fused_rows = self._most_fused_rows()
        return Pool(
            built=zeros(gpu, batch_size * size, "int64"),
            kept=empty(gpu, 2 * n_kept * size, "int64"),
            used=zeros(gpu, self._tiles.n_tiles * TILE_COLUMNS * segments.N_SEGMENTS, "bool"),
            batch_size=batch_size,
            n_kept=n_kept,
            fused_rows=fused_rows,
            resummed_rows=min(fused_rows, RESUMMED_ROWS),
        )
