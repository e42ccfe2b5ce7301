"""The host's side of growing a batch of trees: buffers, launches, and two waits a level."""

import sys

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.binning import streamed
from gpuensemble.backends.cuda.binning.encode import encode_for_gathers
from gpuensemble.backends.cuda.forest import (
    histogram,
    large,
    nodes,
    partition,
    preallocated,
    state,
    summary,
)
from gpuensemble.backends.cuda.forest.medians import frontier_medians
from gpuensemble.backends.cuda.forest.small import search_small
from gpuensemble.backends.cuda.forest.sparse import encode_columns
from gpuensemble.backends.cuda.forest.state import (
    Bounds,
    ForestState,
    Frontier,
    NodeTable,
    Queue,
    Splits,
)
from gpuensemble.backends.cuda.runtime.buffers import empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import WARP, Kernel
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime.threads import CHUNK_ROWS
from gpuensemble.backends.cuda.runtime.transfers import Downloads
from gpuensemble.backends.protocol.backend import Deferred
from gpuensemble.backends.protocol.forest import (
    NODE_DTYPES,
    Bins,
    ForestPlan,
    GrownNodes,
    NodeMedians,
    RowStatistics,
    Summary,
    TreeBatch,
)
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.rules.splits import LEAF

# Items and nodes are numbered in int32, and a tree has fewer than two nodes an item.
MAX_ITEMS = 1 << 30
# The parts of the free memory that the trees may take, and each kind of histogram.
TREES_FRACTION = 2 / 3
HISTOGRAM_FRACTION = 1 / 16
# A count and two items; for a sparse matrix, the row's node too.
ROW_BYTES = 20
SPARSE_ROW_BYTES = 28
# With medians, for each row while they are found, and for each output of a row or a node.
SORTED_BYTES, MEDIAN_BYTES = 160, 80
# A node's record, as much again while the table grows or is sorted, and its part of a level's.
NODE_BYTES = 160
# A level is cut into about this many tasks for each processor, of at least so many rows.
TASKS_PER_PROCESSOR = 16
MIN_PIECE_ROWS = 2048
TABLE_DTYPES = NODE_DTYPES | {"tree": "int32", "key": "int64", "begin": "int32"}


class CudaForest:
    def __init__(
        self, gpu: Gpu, X: Matrix, bins: Bins, plan: ForestPlan, downloads: Downloads
    ) -> None:
        self._gpu, self._plan, self._downloads, edges = gpu, plan, downloads, bins.as_edges()
        (self._n_rows, self._n_features), self._is_sparse = X.shape, isinstance(X, Sparse)
        if self._n_rows > MAX_ITEMS:
            raise ValueError(
                f"X has {self._n_rows:,} rows; a forest on CUDA takes at most {MAX_ITEMS:,}."
            )
        is_pinned, most_bytes = self._plan_memory(X, edges.bin_dtype().itemsize)
        self._dense: Array = (
            None if self._is_sparse else encode_for_gathers(gpu, X, edges, is_pinned)
        )
        self._sparse: Array = encode_columns(gpu, X, bins) if self._is_sparse else None
        # A `bool` or a function would have every kernel compiled anew for each of its values.
        self._bins = Bins._make((*map(self._upload, bins[:-1]), int(bins.exact_thresholds)))
        self._device_plan = plan._replace(
            criterion=None,  # type: ignore[arg-type]
            is_random=int(plan.is_random),
            monotonic_cst=self._upload(plan.monotonic_cst if plan.is_monotonic else None),
            is_categorical=self._upload(plan.is_categorical if plan.bitset_words else None),
        )
        self._shape = histogram.choose_shape(plan.n_channels, int(edges.n_bins().max()), X.shape[0])
        self._n_tasks = gpu.capacity.processors * TASKS_PER_PROCESSOR
        free_bytes = min(gpu.free_bytes(), most_bytes)
        self._histogram_cells = int(free_bytes * HISTOGRAM_FRACTION) // 8
        affordable = int(free_bytes * TREES_FRACTION) // self._tree_bytes()
        self.batch_size = max(min(affordable, MAX_ITEMS // self._n_rows, plan.n_trees), 1)
        n_items = self.batch_size * self._n_rows
        self._items, self._moved = empty(gpu, n_items, "int64"), empty(gpu, n_items, "int64")
        self._n_preallocated = preallocated.count_nodes(plan)
        self._table = self._make_table(self._n_preallocated or self.batch_size)

    def _plan_memory(self, X: Matrix, itemsize: int) -> tuple[bool, int]:
        """Whether the bins stay on the host, and the most bytes that are left for growing trees."""
        if not isinstance(X, Pages):
            return False, sys.maxsize
        X.budget.require(streamed.least_memory(X.shape, self._plan.n_outputs, "forest"))
        free = max(streamed.usable_bytes(self._gpu, X.budget) - streamed.FIXED_BYTES, 0)
        rest = free - X.shape[0] * X.shape[1] * itemsize
        return (True, free) if rest * TREES_FRACTION < self._tree_bytes() else (False, rest)

    def _tree_bytes(self) -> int:
        """What the largest possible tree takes, with a summary of its leaves."""
        plan, n_rows = self._plan, self._n_rows
        leaf_bytes = 2 * (NODE_BYTES + 2 * 8 * plan.bitset_words) + 8 * plan.n_channels
        row_bytes = SPARSE_ROW_BYTES if self._is_sparse else ROW_BYTES
        if plan.uses_medians:
            row_bytes += SORTED_BYTES + MEDIAN_BYTES * plan.n_outputs
            leaf_bytes += 2 * MEDIAN_BYTES * plan.n_outputs
        return n_rows * row_bytes + plan.max_leaves(n_rows) * leaf_bytes + 8 * plan.n_tree_columns

    def _make_table(self, n_nodes: int) -> NodeTable:
        fields = {name: empty(self._gpu, n_nodes, dtype) for name, dtype in TABLE_DTYPES.items()}
        n_words = self._plan.bitset_words
        bitsets = (
            zeros(self._gpu, n_nodes * n_words, "int64").reshape(-1, n_words) if n_words else None
        )
        return NodeTable(**fields, bitsets=bitsets)

    def init_root(self, rows: RowStatistics, trees: TreeBatch) -> None:
        n_trees, n_rows, sparse = len(trees.keys), self._n_rows, self._sparse
        rows = RowStatistics._make((*map(self._gpu.contiguous, rows[:4]), *rows[4:]))
        if sparse is not None:
            sparse = sparse._replace(
                node_of_row=zeros(self._gpu, n_trees * n_rows, "int64"),
                totals=empty(self._gpu, self._n_tasks * self._shape.n_planes, "int64"),
            )
        if self._table.bitsets is not None:
            self._table.bitsets.fill(0)
        self._n_trees, self._first, self._stop, self._extra = n_trees, 0, n_trees, trees.extra
        self._order: Array | None = None
        self._early_sums: Summary | None = None
        keys, columns = self._upload(trees.keys), self._upload(trees.columns)
        trees = trees._replace(keys=keys, columns=columns, extra=None)
        self._forest = forest = ForestState(
            self._device_plan, self._bins, self._dense, sparse, self._n_features, rows, trees
        )
        size, n_chunks = self._n_preallocated or n_trees, n_trees * -(-n_rows // CHUNK_ROWS)
        self._launch(nodes.write_roots, size, self._table, keys, n_trees, n_rows, size)
        roots = forest, self._table, self._items, n_trees, n_rows
        self._launch(partition.fill_roots, n_chunks * WARP, *roots)
        if self._plan.is_monotonic:
            unbounded = np.repeat([[-np.inf], [np.inf], [0.0]], n_trees, axis=1)
            self._forest = forest._replace(bounds=Bounds(*self._upload(unbounded)))
        self._medians: list[NodeMedians] = []
        if self._plan.uses_medians:
            self._find_medians(self._upload(np.zeros((n_trees, self._plan.n_outputs))))

    def _select_frontier(self) -> summary.Selection:
        first, stop = self._first, self._stop
        return self._select(self._gpu.xp.arange(first, stop), self._table.n_rows[first:stop])

    def _find_medians(self, of_parents: Array) -> None:
        found = frontier_medians(self._forest.rows, self._select_frontier(), of_parents)
        self._medians.append(found)
        self._forest = self._forest._replace(medians=found)

    def find_splits(self) -> None:
        first, stop, n_fields = self._first, self._stop, len(Splits._fields)
        splits = empty(self._gpu, n_fields * (stop - first), "int64").reshape(n_fields, -1)
        self._frontier = frontier = Frontier(self._table, first, stop, self._items, Splits(*splits))
        if self._forest.rows.exponents is not None:
            exponents = summary.node_exponents(
                self._gpu, self._forest.rows, self._select_frontier()
            )
            self._forest = self._forest._replace(exponents=exponents)
        forest, criterion, shape = self._forest, self._plan.criterion, self._shape
        pool, n_large, n_pieces = self._queue_nodes()
        if n_pieces > 0:
            n_groups = -(-self._plan.n_node_columns // shape.group_size)
            arguments = forest, shape, frontier, pool, n_groups
            self._launch_blocks(histogram.sum_huge, n_pieces * n_groups, *arguments)
        if n_large > 0:
            n_blocks = min(n_large, self._n_tasks) if self._is_sparse else n_large
            if shape.spill_cells > 0:
                affordable = max(self._histogram_cells // shape.spill_cells, 1)
                n_blocks = min(n_blocks, self._n_tasks, affordable)
            spill = empty(self._gpu, n_blocks * shape.spill_cells, "int64")
            options = forest.sparse, forest.bounds, forest.medians, self._table.bitsets
            is_plain = all(option is None for option in options)
            kernel = large.search_large if is_plain else large.search_large_with_options
            inputs = forest, criterion, shape, frontier, self._large, pool
            self._launch_blocks(kernel, n_blocks, *inputs, spill)
        self._has_small = self._n_preallocated > 0 or n_large < stop - first
        if self._has_small:
            self._launch(search_small, (stop - first) * WARP, forest, criterion, frontier)

    def _queue_nodes(self) -> tuple[histogram.Pool, int, int]:
        """List the large nodes, and make a pool of empty histograms for the huge ones.

        Also returns the numbers of large nodes and of pieces of huge ones. In a preallocated tree
        those are upper bounds.
        """
        gpu, shape = self._gpu, self._shape
        width, most_items = self._stop - self._first, self._n_trees * self._n_rows
        piece_rows = max(most_items // self._n_tasks, MIN_PIECE_ROWS)
        # Too few nodes can have more than `huge_rows` for them to overfill the pool.
        entry_cells = self._plan.n_node_columns * shape.n_planes * shape.n_bins
        n_entries = self._histogram_cells // entry_cells
        huge_rows = max(piece_rows, shape.n_bins, most_items // (n_entries + 1))
        if self._is_sparse:
            huge_rows = self._n_rows  # one block keeps up with a column's entries

        sizes, n_large = zeros(gpu, 2, "int64"), min(width, most_items // state.SMALL_ROWS + 1)
        lists = empty(gpu, 7 * n_large, "int32").reshape(7, -1)
        queue, huge = Queue(sizes[:1], *lists[0:2]), Queue(sizes[1:], *lists[2:4])
        self._large = large.LargeNodes(queue, pool_entries=lists[4], cursors=lists[5:])
        self._launch(
            large.queue_nodes, width, self._frontier, self._large, huge, huge_rows, piece_rows
        )
        if self._n_preallocated:
            n_huge = min(width, most_items // (huge_rows + 1))
            n_pieces = n_huge and most_items // piece_rows + n_huge
            self._n_chunks = most_items // CHUNK_ROWS + width
        else:
            counts = (divmod(size, 1 << state.HALF_BITS) for size in gpu.download(sizes).tolist())
            (n_large, self._n_chunks), (n_huge, n_pieces) = counts
        cells = zeros(gpu, n_huge * entry_cells, "int64")
        return histogram.Pool(huge, cells, piece_rows), n_large, n_pieces

    def split(self) -> bool:
        xp, first, stop, forest = self._gpu.xp, self._first, self._stop, self._forest
        is_split = xp.astype(self._table.feature[first:stop] != LEAF, xp.int64)
        splits_through = xp.cumulative_sum(is_split)
        n_splits = stop - first if self._n_preallocated else int(splits_through[-1])
        if n_splits == 0:
            return False
        if (n_nodes := stop + 2 * n_splits) > len(self._table.tree):
            filled, self._table = self._table, self._make_table(n_nodes + n_nodes // 2)
            for new, old in zip(self._table, filled, strict=True):
                if old is not None:
                    new[:stop] = old[:stop]
        frontier, moved = self._frontier._replace(nodes=self._table), self._moved
        bounds = forest.bounds and Bounds(*empty(self._gpu, 6 * n_splits, "float64").reshape(3, -1))
        self._launch(nodes.write_children, stop - first, forest, frontier, splits_through, bounds)
        # The items move at once, since a summary needs them after the last level too.
        if self._has_small:
            self._launch(partition.move_small, (stop - first) * WARP, forest, frontier, moved)
        if n_threads := self._n_chunks * WARP:
            self._launch(partition.move_large, n_threads, forest, frontier, self._large, moved)
        self._items, self._moved, self._first, self._stop = moved, self._items, stop, n_nodes
        self._forest = forest._replace(first_node=stop, bounds=bounds)
        if self._plan.uses_medians:
            parents = xp.searchsorted(splits_through, xp.arange(2 * n_splits) // 2, side="right")
            self._find_medians(xp.take(forest.medians.median, parents, axis=0))
        return True

    def partition(self) -> None:
        """`split` has moved the rows."""

    def _table_order(self) -> Array:
        """Where the table has each node of `nodes()`."""
        if self._order is None:
            self._order = self._gpu.xp.argsort(self._table.tree[: self._stop], stable=True)
        return self._order

    def nodes(self) -> GrownNodes:
        xp, table, stop = self._gpu.xp, self._table, self._stop
        bitsets = xp.empty((stop, 0), dtype=xp.int64) if table.bitsets is None else table.bitsets
        fields = [field[:stop] for field in (*table[: len(NODE_DTYPES)], bitsets)]
        on_device = GrownNodes(np.array([0, stop]), *fields)
        if self._n_trees > 1:
            order = self._table_order()
            index = xp.argsort(order, stable=False)
            # A tree's root is first among its nodes, and has the tree's number in the table.
            from_root = xp.astype(index - xp.take(index, table.tree[:stop]), xp.int32)
            on_device = on_device._replace(left=xp.take(from_root, on_device.left))
            # One field at a time, as a batch may fill the device.
            in_order = (self._gpu.download(xp.take(x, order, axis=0)) for x in on_device[1:])
            return GrownNodes(
                np.append(self._gpu.download(index[: self._n_trees]), stop), *in_order
            )
        if self._n_preallocated:  # the leaves' sums come in the same wait
            sizes = xp.where(on_device.feature == LEAF, on_device.n_rows, 0)
            sums = self._summarise(self._select(xp.arange(stop), sizes), self._extra, 0)
        grown = GrownNodes(on_device.start, *(x() for x in [*map(self._downloads.defer, fields)]))
        if self._n_preallocated:
            grown, self._early_sums, self._used = preallocated.compact(grown, sums())
        return grown

    def medians(self) -> NodeMedians:
        xp, fields, order = self._gpu.xp, zip(*self._medians, strict=True), self._table_order()
        return NodeMedians(
            *(self._gpu.download(xp.take(xp.concat(x), order, axis=0)) for x in fields)
        )

    def summarise(self, nodes: np.ndarray, extra: Array | None, n_samples: int) -> Summary:
        if len(nodes) == 0:
            return Summary.zeros(0, self._plan.n_channels, n_samples)
        if self._early_sums is not None and extra is self._extra and n_samples == 0:
            return Summary(*(by_node[nodes] for by_node in self._early_sums))
        xp, wanted = (
            self._gpu.xp,
            self._upload(self._used[nodes] if self._n_preallocated else nodes),
        )
        if self._n_trees > 1:
            wanted = xp.take(self._table_order(), wanted)
        selection = self._select(wanted, xp.take(self._table.n_rows, wanted))
        return self._summarise(selection, extra, n_samples)()

    def _select(self, wanted: Array, sizes: Array) -> summary.Selection:
        items_through = self._gpu.xp.cumulative_sum(sizes, dtype=np.int64)
        return summary.Selection(self._table, self._items, wanted, items_through, len(wanted))

    def _summarise(
        self, selection: summary.Selection, extra: Array | None, n_samples: int
    ) -> Deferred[Summary]:
        on_device = summary.summarise(self._gpu, self._forest, selection, extra, n_samples)
        fields = [*map(self._downloads.defer, on_device)]
        return lambda: Summary(*(field() for field in fields))

    def _upload(self, host: Array | None) -> Array:
        return None if host is None else self._gpu.upload(np.ascontiguousarray(host))

    def _launch(self, kernel: Kernel, n_threads: int, *arguments: object) -> None:
        launch_over(self._gpu, kernel, n_threads, *arguments)()

    def _launch_blocks(self, kernel: Kernel, blocks: int, *arguments: object) -> None:
        """For a kernel whose blocks hold histograms."""
        shared_bytes = histogram.shared_bytes(self._shape)
        Launch(self._gpu, kernel, blocks, *arguments, shared_bytes=shared_bytes)()
