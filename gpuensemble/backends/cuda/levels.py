"""The host's side of growing a tree: buffers, and four launches a level."""

import numpy as np

from gpuensemble.backends.cuda import frontier, histogram, scan
from gpuensemble.backends.cuda.encode import (
    TILE_COLUMNS,
    TILE_WORDS,
    ColumnCodes,
    Tiles,
    fill_tiles,
)
from gpuensemble.backends.cuda.frontier import MAX_DIGITS, TILE_CELLS, Pool, Rows, Tree
from gpuensemble.backends.cuda.jit.language import WARP, Kernel
from gpuensemble.backends.cuda.jit.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.cuda.split import partition_rows, split_nodes
from gpuensemble.backends.cuda.threads import CHUNK_ROWS
from gpuensemble.backends.protocol import Array, Limits
from gpuensemble.backends.rules.splits import NODE_FIELDS, TERM_FIELDS

# Down to this level, buffers and launches provide for a full tree and the host never waits.
# Deeper, it reads the size of each frontier.
BLIND_LEVELS = 10
# Histograms take at most this part of the GPU's memory, but one always has room.
POOL_SHARE = 1 / 8


class Levels:
    """A `Workspace`. A subclass calls `_allocate`, and for each tree writes the root and `rows`."""

    def __init__(self, gpu: Gpu, codes: ColumnCodes, limits: Limits) -> None:
        self.gpu, self.codes, self.limits = gpu, codes, limits
        n_rows, n_columns = codes.n_rows, limits.n_tree_columns
        n_tiles = -(-n_columns // TILE_COLUMNS)
        self.rows = Rows(
            orders=self._empty(2 * n_rows, "int32"),
            digits=self._empty(MAX_DIGITS * n_rows, "int64"),
            n_rows=n_rows,
        )
        self.tiles = Tiles(
            words=self._empty(n_tiles * n_rows * TILE_WORDS, "int32"),
            columns=self._empty(n_columns, "int64"),
            n_columns=n_columns,
            n_tiles=n_tiles,
        )
        self._fill_tiles = self._launch(fill_tiles, n_tiles * n_rows, codes, self.tiles)
        self._columns = np.empty(0, dtype=np.int64)
        self.pool = self._make_pool()
        self.blind_capacity = 2 << min(limits.max_depth, BLIND_LEVELS)

    def restart(self, columns: np.ndarray) -> None:
        """Go back to the root, for a tree on these columns."""
        self._level = 0
        # Upper bounds, as far as the host knows.
        self.n_nodes = self._width = self._n_builds = 1
        if not np.array_equal(columns, self._columns):
            self._columns = columns
            self.tiles.columns[...] = self.gpu.queue_upload(columns)
            self._fill_tiles()

    def find_splits(self) -> None:
        if self.n_nodes + 2 * self._width > self.capacity:
            self._enlarge(self.n_nodes + 2 * self._width)
        if self._choose_columns is not None:
            self._choose_columns()
        for first_build in range(0, self._n_builds, self.pool.batch_size):
            self._sum_histograms(self._level, first_build)
            self._scan_histograms(self._level, first_build)

    def split(self) -> bool:
        self._split_nodes()
        self._level += 1
        self._n_builds = self._width if self._width <= self.pool.n_kept else 2 * self._width
        self._width *= 2
        self.n_nodes += self._width
        if BLIND_LEVELS <= self._level < self.limits.max_depth:
            state = self.gpu.download(self.tree.state).tolist()
            self.n_nodes = state[frontier.STOP]
            self._width = state[frontier.STOP] - state[frontier.START]
            self._n_builds = self._width - state[frontier.N_DERIVED]
        return self._width > 0

    def partition(self) -> None:
        self._partition_rows(self._level)

    def _empty(self, length: int, dtype: str) -> Array:
        return self.gpu.xp.empty(length, dtype=getattr(self.gpu.xp, dtype), device=self.gpu.device)

    def _zeros(self, length: int) -> Array:
        return self.gpu.xp.zeros(length, dtype=self.gpu.xp.int64, device=self.gpu.device)

    def _launch(self, kernel: Kernel, n_threads: int, *arguments: object) -> Launch:
        return launch_over(self.gpu, kernel, n_threads, *arguments)

    def _make_pool(self) -> Pool:
        size = self.tiles.n_tiles * TILE_CELLS
        affordable = int(self.gpu.capacity.memory_bytes * POOL_SHARE) // (8 * size)
        # The last level to be searched keeps no histograms, and builds one for each parent.
        most_parents = (1 << min(self.limits.max_depth, 32)) // 4
        n_kept = min(most_parents, self.codes.n_rows, affordable // 3, histogram.MAX_BATCH_SIZE)
        batch_size = max(n_kept, 1)
        kept = self._empty(2 * n_kept * size, "int64")
        return Pool(self._zeros(batch_size * size), kept, batch_size, n_kept)

    def _enlarge(self, n_nodes: int) -> None:
        smaller = self.tree
        self._allocate(max(n_nodes, 2 * self.capacity))
        for old, new in zip(smaller, self.tree, strict=True):
            new[: old.shape[0]] = old

    def _allocate(self, capacity: int) -> None:
        """Make room for that many nodes, and bind the launches to it."""
        gpu, tiles, rows, pool = self.gpu, self.tiles, self.rows, self.pool
        self.capacity = capacity
        self.tree = tree = Tree(
            state=self._empty(frontier.STATE_FIELDS, "int64"),
            terms=self._empty(TERM_FIELDS, "float64"),
            nodes=self._empty(capacity * NODE_FIELDS, "int64"),
            begin=self._empty(capacity, "int32"),
            end=self._empty(capacity, "int32"),
            parents=self._empty(capacity // 2, "int32"),
            first_chunk=self._empty(capacity // 2, "int32"),
        )
        # A frontier has room for its children, so it is at most a third of the nodes.
        width = capacity // 3
        n_groups = -(-tiles.n_columns // scan.GROUP_COLUMNS)
        last_draws = self._choose_columns = None
        if self.limits.n_node_columns < tiles.n_columns:
            last_draws = self._empty(width, "int64")
            arguments = tree, tiles, last_draws, self.limits.n_node_columns
            self._choose_columns = self._launch(scan.choose_columns, width * WARP, *arguments)
        candidates = scan.Candidates(
            scores=self._empty(n_groups * width, "float64"),
            details=self._empty(n_groups * width * scan.DETAIL_FIELDS, "int64"),
            last_draws=last_draws,
            n_groups=n_groups,
            width=width,
        )
        self._sum_histograms = Launch(
            gpu,
            histogram.sum_histograms,
            gpu.capacity.processors,
            *(tree, rows, tiles, pool),
            shared_bytes=histogram.SHARED_BYTES,
        )
        self._scan_histograms = self._launch(
            scan.scan_histograms,
            pool.batch_size * n_groups * scan.THREADS,
            *(tree, tiles, pool, candidates, self.limits.max_depth - 1),
        )
        self._split_nodes = Launch(gpu, split_nodes, 1, tree, tiles, candidates, pool.n_kept)
        n_chunks = rows.n_rows // CHUNK_ROWS + width
        self._partition_rows = self._launch(partition_rows, n_chunks * WARP, tree, rows, self.codes)
