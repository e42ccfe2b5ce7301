"""The host's side of growing a batch of trees: buffers, launches, and two waits a level."""

import sys
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.binning import streamed
from gpuensemble.backends.cuda.binning.encode import code_bytes, encode_for_gathers
from gpuensemble.backends.cuda.forest import blind, histogram, nodes, summary
from gpuensemble.backends.cuda.forest.large import LargeNodes, search_large, search_large_roomy
from gpuensemble.backends.cuda.forest.small import search_small
from gpuensemble.backends.cuda.forest.sparse import encode_columns
from gpuensemble.backends.cuda.forest.state import (
    HALF_BITS,
    SMALL_ROWS,
    SPLIT_FIELDS,
    TABLE_DTYPES,
    Batch,
    Columns,
    Exponents,
    Level,
    Queue,
    Table,
)
from gpuensemble.backends.cuda.runtime.buffers import empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import WARP, Kernel
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime.threads import CHUNK_ROWS
from gpuensemble.backends.cuda.runtime.transfers import Downloads
from gpuensemble.backends.protocol.backend import Deferred
from gpuensemble.backends.protocol.forest import (
    Bins,
    ForestPlan,
    GrownNodes,
    RowStatistics,
    Summary,
    TreeBatch,
)
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF

# Items and nodes are numbered in int32, and a tree has fewer than two nodes an item.
MAX_ITEMS = 1 << 30
# The parts of the free memory that the trees may take, and each kind of histogram.
TREES_SHARE = 2 / 3
HISTOGRAM_SHARE = 1 / 16
# A count and two items; for a sparse matrix, a home too.
ROW_BYTES = 20
SPARSE_ROW_BYTES = 28
# A node's record, as much again while the table grows or is sorted, and its share of a level's.
NODE_BYTES = 160
# A level is cut into about this many tasks for each processor, of at least so many rows.
TASKS_PER_PROCESSOR = 16
MIN_PIECE_ROWS = 2048


class _Sizes(NamedTuple):
    """Of a level's two queues; upper bounds in a blind tree."""

    n_large: int
    n_chunks: int
    n_huge: int
    n_pieces: int


class CudaForest:
    def __init__(
        self, gpu: Gpu, X: Matrix, bins: Bins, plan: ForestPlan, downloads: Downloads
    ) -> None:
        self._gpu, self._plan, self._n_rows = gpu, plan, X.shape[0]
        self._downloads = downloads
        if self._n_rows > MAX_ITEMS:
            raise ValueError(
                f"X has {self._n_rows:,} rows; a forest on CUDA takes at most {MAX_ITEMS:,}."
            )
        width = int(np.diff(bins.start).max()) + 1
        self._is_sparse = isinstance(X, Sparse)
        is_pinned, most_bytes = self._make_room(X, bins)
        self._columns = Columns(
            dense=None
            if self._is_sparse
            else encode_for_gathers(gpu, X, bins.as_edges(), is_pinned),
            sparse=encode_columns(gpu, X, bins) if isinstance(X, Sparse) else None,
            is_categorical=self._upload(plan.is_categorical) if plan.bitset_words else None,
            below=self._upload(bins.below),
            above=self._upload(bins.above),
            edges=self._upload(bins.edges),
            start=self._upload(bins.start),
            exact_thresholds=int(bins.exact_thresholds),
        )
        self._shape = histogram.choose_shape(plan.n_channels, width + 1, self._n_rows)
        self._n_tasks = gpu.capacity.processors * TASKS_PER_PROCESSOR
        free_bytes = min(gpu.free_bytes(), most_bytes)
        self._histogram_cells = int(free_bytes * HISTOGRAM_SHARE) // 8
        affordable = int(free_bytes * TREES_SHARE) // self._tree_bytes()
        self.batch_size = max(min(affordable, MAX_ITEMS // self._n_rows, plan.n_trees), 1)
        self._items, self._moved = (
            self._empty(self.batch_size * self._n_rows, "int64") for _ in range(2)
        )
        self._is_blind = blind.count_slots(plan) > 0
        self._n_slots = blind.count_slots(plan) or self.batch_size
        self._table = Table(*(self._empty(self._n_slots, dtype) for dtype in TABLE_DTYPES))

    def _make_room(self, X: Matrix, bins: Bins) -> tuple[bool, int]:
        """Whether the bins stay on the host, and the most bytes that are left for growing trees."""
        if not isinstance(X, Pages):
            return False, sys.maxsize
        X.budget.require(streamed.least_memory(X.shape, self._plan.n_outputs, "forest"))
        free = max(streamed.usable_bytes(self._gpu, X.budget) - streamed.FIXED_BYTES, 0)
        rest = free - X.shape[0] * X.shape[1] * code_bytes(bins.as_edges())
        return (True, free) if rest * TREES_SHARE < self._tree_bytes() else (False, rest)

    def _tree_bytes(self) -> int:
        """What the largest possible tree takes, with a summary of its leaves."""
        plan = self._plan
        n_leaves = min(max(self._n_rows // plan.min_rows_leaf, 1), 1 << min(plan.max_depth, 31))
        leaf_bytes = 2 * (NODE_BYTES + 2 * 8 * plan.bitset_words) + 8 * plan.n_channels
        row_bytes = SPARSE_ROW_BYTES if self._is_sparse else ROW_BYTES
        return self._n_rows * row_bytes + n_leaves * leaf_bytes + 8 * plan.n_tree_columns

    def init_root(self, rows: RowStatistics, trees: TreeBatch) -> None:
        plan, n_trees, n_rows = self._plan, len(trees.keys), self._n_rows
        columns = self._columns
        if columns.sparse is not None:
            homes = zeros(self._gpu, n_trees * n_rows, "int64")
            totals = self._empty(self._n_tasks * self._shape.n_planes, "int64")
            columns = columns._replace(sparse=columns.sparse._replace(homes=homes, totals=totals))
        self._sets = self._no_sets(self._table.tree.shape[0])
        self._batch = Batch(
            columns=columns,
            rows=rows,
            features=self._upload(trees.columns),
            min_weight=trees.min_weight,
            min_gain=trees.min_gain,
            min_category_weight=trees.min_category_weight if plan.bitset_words else None,
            n_features=len(plan.is_categorical),
            is_random=int(plan.is_random),
            n_outputs=plan.n_outputs,
            n_channels=plan.n_channels,
            min_rows_split=plan.min_rows_split,
            min_rows_leaf=plan.min_rows_leaf,
            n_tree_columns=plan.n_tree_columns,
            n_node_columns=plan.n_node_columns,
            exponents=None,
        )
        self._n_trees, self._first, self._stop = n_trees, 0, n_trees
        self._order: Array | None = None
        keys = self._upload(trees.keys)
        self._extra = trees.extra
        self._early_sums: Summary | None = None
        n_slots = self._n_slots if self._is_blind else n_trees
        self._launch(nodes.write_roots, n_slots, self._table, keys, n_trees, n_rows, n_slots)
        self._launch(
            nodes.fill_roots,
            n_trees * -(-n_rows // CHUNK_ROWS) * WARP,
            *(self._table, rows, trees.counts, self._items, n_trees, n_rows),
        )

    def find_splits(self) -> None:
        width = self._stop - self._first
        splits = self._empty(width * SPLIT_FIELDS, "int64")
        self._level = Level(self._table, self._first, self._stop, self._items, splits, self._sets)
        if self._batch.rows.exponents is not None:
            places = self._gpu.xp.arange(self._first, self._stop)
            frontier = self._select(places, self._table.n_rows[self._first : self._stop])
            by_node = summary.node_exponents(self._gpu, self._batch.rows, frontier)
            self._batch = self._batch._replace(exponents=Exponents(by_node, self._first))
        pool = self._queue_nodes()
        if self._sizes.n_pieces > 0:
            n_groups = -(-self._plan.n_node_columns // self._shape.group_size)
            self._launch_blocks(
                histogram.sum_huge,
                self._sizes.n_pieces * n_groups,
                *(self._batch, self._shape, self._level, pool, n_groups),
            )
        if self._sizes.n_large > 0:
            self._search_large(pool)
        if self._is_blind or self._sizes.n_large < width:
            self._launch(search_small, width * WARP, self._batch, self._plan.criterion, self._level)

    def _queue_nodes(self) -> histogram.Pool:
        """List the large nodes, and make a pool of empty histograms for the huge ones."""
        xp, shape = self._gpu.xp, self._shape
        width, most_items = self._stop - self._first, self._n_trees * self._n_rows
        piece_rows = max(most_items // self._n_tasks, MIN_PIECE_ROWS)
        # Too few nodes can have more than `huge_rows` for them to overfill the pool.
        entry_cells = self._plan.n_node_columns * shape.n_planes * shape.n_codes
        n_entries = self._histogram_cells // entry_cells
        huge_rows = max(piece_rows, shape.n_codes, most_items // (n_entries + 1))
        if self._columns.sparse is not None:
            huge_rows = self._n_rows  # one block keeps up with a column's entries

        sizes = xp.zeros(2, dtype=xp.int64, device=self._gpu.device)
        most_large = min(width, most_items // SMALL_ROWS + 1)
        large, huge = (
            Queue(size, self._empty(most_large, "int32"), self._empty(most_large, "int32"))
            for size in (sizes[:1], sizes[1:])
        )
        self._large = LargeNodes(
            large, self._empty(most_large, "int32"), self._empty(2 * most_large, "int32")
        )
        self._launch(
            nodes.queue_nodes, width, self._level, self._large, huge, huge_rows, piece_rows
        )
        if self._is_blind:
            n_huge = min(width, most_items // (huge_rows + 1))
            n_pieces = n_huge and most_items // piece_rows + n_huge
            self._sizes = _Sizes(most_large, most_items // CHUNK_ROWS + width, n_huge, n_pieces)
        else:
            of_large, of_huge = (
                divmod(x, 1 << HALF_BITS) for x in self._gpu.download(sizes).tolist()
            )
            self._sizes = _Sizes(*of_large, *of_huge)
        cells = xp.zeros(self._sizes.n_huge * entry_cells, dtype=xp.int64, device=self._gpu.device)
        return histogram.Pool(huge, cells, piece_rows)

    def _search_large(self, pool: histogram.Pool) -> None:
        blocks, spill_cells = self._sizes.n_large, self._shape.spill_cells
        if self._columns.sparse is not None:
            blocks = min(blocks, self._n_tasks)
        if spill_cells > 0:
            blocks = max(min(blocks, self._n_tasks, self._histogram_cells // spill_cells), 1)
        spill = self._empty(blocks * spill_cells, "int64")
        is_plain = self._columns.sparse is None and self._sets is None
        self._launch_blocks(
            search_large if is_plain else search_large_roomy,
            blocks,
            *(
                self._batch,
                self._plan.criterion,
                self._shape,
                self._level,
                self._large,
                pool,
                spill,
            ),
        )

    def split(self) -> bool:
        xp, first, stop = self._gpu.xp, self._first, self._stop
        is_split = xp.astype(self._table.feature[first:stop] != LEAF, xp.int64)
        splits_through = xp.cumulative_sum(is_split)
        n_splits = stop - first if self._is_blind else int(splits_through[-1])
        if n_splits == 0:
            return False
        self._provide_for(stop + 2 * n_splits)
        level, columns = self._level._replace(table=self._table, sets=self._sets), self._columns
        self._launch(nodes.write_children, stop - first, self._batch, level, splits_through)
        # The items move at once, since a summary needs them after the last level too.
        if self._is_blind or self._sizes.n_large < stop - first:
            self._launch(nodes.move_small, (stop - first) * WARP, columns, level, self._moved)
        if self._sizes.n_chunks > 0:
            self._launch(
                nodes.move_large,
                self._sizes.n_chunks * WARP,
                columns,
                level,
                self._large,
                self._moved,
            )
        self._items, self._moved = self._moved, self._items
        self._first, self._stop = stop, stop + 2 * n_splits
        return True

    def partition(self) -> None:
        """`split` has moved the rows."""

    def _provide_for(self, n_nodes: int) -> None:
        if n_nodes <= self._table.tree.shape[0]:
            return
        larger = Table(*(self._empty(n_nodes + n_nodes // 2, dtype) for dtype in TABLE_DTYPES))
        for new, old in zip(larger, self._table, strict=True):
            new[: self._stop] = old[: self._stop]
        self._table, filled, self._sets = larger, self._sets, self._no_sets(larger.tree.shape[0])
        if self._plan.bitset_words:
            self._sets[: self._stop, :] = filled[: self._stop, :]

    def _no_sets(self, n_nodes: int) -> Array:
        if not self._plan.bitset_words:
            return None
        return self._gpu.xp.reshape(
            zeros(self._gpu, n_nodes * BITSET_WORDS, "int64"), (-1, BITSET_WORDS)
        )

    def _table_order(self) -> Array:
        """Where the table has each node of `nodes()`."""
        if self._order is None:
            self._order = self._gpu.xp.argsort(self._table.tree[: self._stop], stable=True)
        return self._order

    def nodes(self) -> GrownNodes:
        xp, defer = self._gpu.xp, self._downloads.defer
        fields = [getattr(self._table, name)[: self._stop] for name in GrownNodes._fields[1:-1]]
        sets = self._sets if self._plan.bitset_words else xp.empty((self._stop, 0), dtype=xp.int64)
        on_device = GrownNodes._make((np.array([0, self._stop]), *fields, sets[: self._stop]))
        if self._is_blind:
            return self._blind_nodes(on_device)
        if self._n_trees > 1:
            order, tree = self._table_order(), self._table.tree[: self._stop]
            place = xp.argsort(order, stable=False)
            # A tree's root is first among its nodes, and has the tree's number in the table.
            from_root = xp.astype(place - xp.take(place, tree), xp.int32)
            on_device = on_device._replace(left=xp.take(from_root, on_device.left))
            # One field at a time, as a batch may fill the device.
            in_order = (self._gpu.download(xp.take(x, order, axis=0)) for x in on_device[1:])
            start = np.append(self._gpu.download(place[: self._n_trees]), self._stop)
            return GrownNodes(start, *in_order)
        return GrownNodes(on_device.start, *(x() for x in [*map(defer, on_device[1:])]))

    def _blind_nodes(self, slots: GrownNodes) -> GrownNodes:
        """The nodes without the unused slots. Their sums come in the same wait."""
        xp = self._gpu.xp
        sizes = xp.where(slots.feature == LEAF, slots.n_rows, 0)
        sums = self._summarise(xp.arange(self._stop), sizes, self._extra, 0)
        fields = [*map(self._downloads.defer, slots[1:])]
        on_host = GrownNodes(slots.start, *(field() for field in fields))
        grown, self._early_sums, self._used = blind.compact(on_host, sums())
        return grown

    def summarise(self, nodes: np.ndarray, extra: Array | None, n_samples: int) -> Summary:
        if len(nodes) == 0:
            shapes = (0, self._plan.n_channels), (0,), (0, n_samples)
            return Summary(*(np.zeros(shape, dtype=np.int64) for shape in shapes))
        if self._early_sums is not None and extra is self._extra and n_samples == 0:
            return Summary(*(by_node[nodes] for by_node in self._early_sums))
        xp, wanted = self._gpu.xp, self._upload(self._used[nodes] if self._is_blind else nodes)
        if self._n_trees > 1:
            wanted = xp.take(self._table_order(), wanted)
        return self._summarise(wanted, xp.take(self._table.n_rows, wanted), extra, n_samples)()

    def _select(self, places: Array, sizes: Array) -> summary.Selection:
        items_through = self._gpu.xp.cumulative_sum(sizes, dtype=np.int64)
        return summary.Selection(self._table, self._items, places, items_through, len(places))

    def _summarise(
        self, places: Array, sizes: Array, extra: Array | None, n_samples: int
    ) -> Deferred[Summary]:
        selection = self._select(places, sizes)
        on_device = summary.summarise(self._gpu, self._batch, selection, extra, n_samples)
        fields = [*map(self._downloads.defer, on_device)]
        return lambda: Summary(*(field() for field in fields))

    def _empty(self, length: int, dtype: str) -> Array:
        return empty(self._gpu, length, dtype)

    def _upload(self, host: np.ndarray) -> Array:
        return self._gpu.upload(np.ascontiguousarray(host))

    def _launch(self, kernel: Kernel, n_threads: int, *arguments: object) -> None:
        launch_over(self._gpu, kernel, n_threads, *arguments)()

    def _launch_blocks(self, kernel: Kernel, blocks: int, *arguments: object) -> None:
        """For a kernel whose blocks hold histograms."""
        shared_bytes = histogram.shared_bytes(self._shape)
        Launch(self._gpu, kernel, blocks, *arguments, shared_bytes=shared_bytes)()
