"""The CPU's workspace for trees grown by impurity. A task is part of one tree's frontier."""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from types import ModuleType

import numpy as np

from gpuensemble.backends.cpu.forest import bins as codes
from gpuensemble.backends.cpu.forest import categorical, dense, sparse, state
from gpuensemble.backends.cpu.forest import nodes as records
from gpuensemble.backends.cpu.forest.dense import GROUP, PREFETCH_ITEMS
from gpuensemble.backends.cpu.forest.memory import Room, count_slots, most_nodes
from gpuensemble.backends.cpu.forest.split import search_part
from gpuensemble.backends.cpu.forest.state import FIRST, LANES, N_NODES, STOP
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.jit import Job
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import Step, ThreadPool
from gpuensemble.backends.protocol.forest import (
    Bins,
    ForestPlan,
    GrownNodes,
    RowStatistics,
    Summary,
    TreeBatch,
)
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.backends.rules.splits import N_BINS

# A batch of small trees has about this many rows for each thread.
ROWS_PER_THREAD = 1 << 15
TASKS_PER_THREAD = 8
# Rows times columns tried that keep one more thread busy.
CELLS_PER_THREAD = 10_000
# With sparse rows or one column a node, a level is little work, so batches are larger.
LIGHT_ROWS_PER_THREAD = 1 << 18
# Listing this many of a tree's columns takes the memory of one of its rows.
COLUMNS_PER_ROW = 8
# A thread's work between returns to Python, in rows or slots of a strip: about a tenth of a second.
BUDGET = 1 << 22
# Of `state.Records`, but for the sets.
GROWN_DTYPES = "i4", "f8", "?", "i4", "i4", "i8", "f8", "f8"


class CpuForest:
    def __init__(
        self, thread_pool: ThreadPool, X: Matrix, bins: Bins, plan: ForestPlan, room: Room
    ) -> None:
        n_rows = X.shape[0]
        self._thread_pool, self._plan, self._bins, self._room = thread_pool, plan, bins, room
        # `draw_cuts` reads the tables' first entries even if no column has a cut.
        self._tables = bins
        if len(bins.below) == 0:
            self._tables = bins._replace(below=np.zeros(1), above=np.zeros(1))
        n_bins = 2 + int(np.diff(bins.start).max())
        cells = n_rows * plan.n_node_columns * plan.n_trees
        self._n_threads = thread_pool.at_most(cells // CELLS_PER_THREAD)
        is_light = isinstance(X, Sparse) or plan.n_node_columns == 1
        batch_rows = LIGHT_ROWS_PER_THREAD if is_light else ROWS_PER_THREAD
        tree_rows = n_rows + plan.n_tree_columns // COLUMNS_PER_ROW
        self.batch_size = min(
            self._n_threads * max(batch_rows // tree_rows, 1), plan.n_trees, room.n_trees
        )
        self._routines: ModuleType = categorical if plan.bitset_words else dense
        if isinstance(X, Sparse):
            self._routines = sparse
        self._matrix = self._encode(X)

        # Room for the largest trees possible. Pages that no node reaches are never touched.
        shape = self.batch_size, most_nodes(n_rows, plan)
        begin, key = np.empty(shape, np.int32), np.empty(shape, np.uint32)
        self._nodes = Record(state.Records(*self._grown_fields(shape), begin, key))  # type: ignore[call-arg]
        self._items = buffers.empty(
            (self.batch_size, n_rows + PREFETCH_ITEMS, state.ITEM_WORDS), np.int64
        )
        self._levels = buffers.empty((self.batch_size, buffers.CACHE_LINE // 8), np.int64)
        # Under a limit, the threads together may have scratch for only a few trees' rows.
        self._shares_scratch = room.n_trees < self._n_threads
        self._thread_rows = -(-n_rows * min(room.n_trees, self._n_threads) // self._n_threads)
        is_sparse = isinstance(X, Sparse)
        self._all_scratch = _scratch(self._n_threads, self._thread_rows, is_sparse, n_bins, plan)
        self._scratch = Record(self._all_scratch)

    def _encode(self, X: Matrix) -> Record:
        """The binned rows, as the routines take them."""
        thread_pool, bins, plan = self._thread_pool, self._bins, self._plan
        if isinstance(X, Sparse):
            return Record(
                sparse.encode(thread_pool, X, bins, plan, self.batch_size, self._n_threads)
            )
        return self._searchable(
            codes.encode(thread_pool, X, bins.as_edges(), plan, self._room.in_file)
        )

    def _searchable(self, matrix: codes.Matrix) -> Record:
        if self._plan.bitset_words:
            return Record(categorical.with_categories(matrix, self._plan, self._n_threads))
        return Record(matrix)

    def _grown_fields(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        sets = np.zeros((*shape, self._plan.bitset_words), dtype=np.int64)
        return [*(np.empty(shape, dtype) for dtype in GROWN_DTYPES), sets]

    def init_root(self, rows: RowStatistics, trees: TreeBatch) -> None:
        self._n_trees = len(trees.keys)
        self._n_parts = (
            1 if self._n_threads == 1 else -(-self._n_threads * TASKS_PER_THREAD // self._n_trees)
        )
        self._n_tasks = self._n_trees * self._n_parts
        self._progress = buffers.empty((self._n_tasks, state.PROGRESS_WORDS), np.int64)
        exponents = np.zeros(0, np.int64) if rows.exponents is None else rows.exponents
        by_row, by_tree = (
            map(np.ascontiguousarray, x) for x in ((*rows[:4], exponents), trees[:-1])
        )
        self._bind(state.Batch(*by_row, rows.gain_power, *by_tree), self._matrix)  # type: ignore[arg-type, call-arg]
        self._by_tree(records.plant_tree(self._forest))()
        if self._routines is sparse:
            placing = Record(sparse.Placing(self._forest, self._matrix.fields.places))
            self._by_tree(sparse.place_rows(placing))()

    def _by_tree(self, job: Job) -> Callable[[], int]:
        """A function that runs the job with a task for each tree."""
        return self._thread_pool.chain(self._n_threads, Step(job, self._n_trees))

    def _bind(self, batch: state.Batch, matrix: Record) -> None:
        plan, self._batch, self._matrix = self._plan, batch, matrix
        self._forest = Record(
            state.Forest(
                Record(batch),
                self._nodes,
                self._scratch,
                self._items,
                self._levels,
                self._progress,
                plan.n_channels,
                self._n_parts,
            )
        )
        search = state.Search(
            self._forest,
            matrix,
            self._routines.fetch_row,
            self._routines.try_columns,
            self._routines.apply_split,
            *self._tables,
            *plan.criterion,
            plan.is_random,
            plan.min_rows_split,
            plan.min_rows_leaf,
            plan.n_node_columns,
        )
        n_threads, self._budgets = (
            len(self._scratch.fields.codes),
            self._scratch.fields.budget[:, 0],
        )
        self._frontiers = self._levels[: self._n_trees, FIRST], self._levels[: self._n_trees, STOP]
        self._search = self._thread_pool.chain(
            n_threads, Step(search_part(Record(search)), self._n_tasks)
        )
        self._write_children = self._by_tree(records.write_children(self._forest))

    def find_splits(self) -> None:
        for _ in self._search_in_runs(BUDGET):
            pass

    def _search_in_runs(self, budget: int) -> Iterator[None]:
        """Search the frontier, with a pause whenever a thread has spent its budget."""
        if self._shares_scratch:
            self._deal_scratch()
        self._progress.fill(0)
        while True:
            self._budgets.fill(budget)
            self._search()
            if min(self._budgets.tolist()) > 0:
                return
            yield

    def _deal_scratch(self) -> None:
        """Join lines of scratch until one holds the largest node. Each line gets a thread."""
        sizes, frontiers = self._nodes.fields.n_rows, self._levels[: self._n_trees].tolist()
        largest = max(
            sizes[tree, line[FIRST] : line[STOP]].max(initial=1)
            for tree, line in enumerate(frontiers)
        )
        n_joined = -(-int(largest) // self._thread_rows)
        n_lines, scratch = self._n_threads // n_joined, self._all_scratch
        joined = {
            name: getattr(scratch, name)[: n_lines * n_joined].reshape(n_lines, -1)
            for name in ("codes", "slots")
        }
        self._scratch = Record(scratch._replace(**joined))
        self._bind(self._batch, self._matrix)

    def split(self) -> bool:
        self._write_children()
        # A deep tree has hundreds of levels, and lists compare in a third of NumPy's time.
        return bool(self._frontiers[0].tolist() != self._frontiers[1].tolist())

    def partition(self) -> None:
        """`find_splits` has moved the items."""

    def _starts(self) -> np.ndarray:
        start = np.zeros(self._n_trees + 1, dtype=np.int64)
        self._levels[: self._n_trees, N_NODES].cumsum(out=start[1:])
        return start

    def nodes(self) -> GrownNodes:
        start = self._starts()
        grown = GrownNodes(start, *self._grown_fields((start[-1],)))
        flags = self._plan.is_categorical.astype(np.uint8)
        job = records.collect_tree(Record(records.Collecting(self._nodes, Record(grown), flags)))
        self._by_tree(job)()
        return grown

    def summarise(self, nodes: np.ndarray, extra: np.ndarray | None, n_samples: int) -> Summary:
        start, n = self._starts(), len(nodes)
        trees = np.searchsorted(start, nodes, side="right") - 1
        shapes = (n, self._plan.n_channels), (n,), (n, n_samples)
        summary = Summary(*(np.zeros(shape, dtype=np.int64) for shape in shapes))
        amounts = np.ascontiguousarray([] if extra is None else extra, np.int64)
        nodes_per_task = n // (self._n_threads * TASKS_PER_THREAD) + 1
        job = records.Summing(
            self._forest, trees, nodes - start[trees], amounts, *summary, nodes_per_task
        )
        self._thread_pool.run(
            records.sum_nodes(Record(job)), -(-n // nodes_per_task), self._n_threads
        )
        return summary


def _scratch(
    n_threads: int, n_rows: int, is_sparse: bool, n_bins: int, plan: ForestPlan
) -> state.Scratch:
    n_planes, n_words = plan.n_channels + 2, n_bins // 64 + 1
    n_ranked = n_rows if is_sparse or n_bins > N_BINS else n_bins
    n_held = n_bins + 1 if is_sparse else count_slots(n_bins)
    lengths = {
        "histogram": (3 if plan.is_random else n_held) * n_planes * LANES,
        "running": n_planes * LANES,
        "totals": plan.n_channels,
        "plane_totals": n_planes,
        "plane_of": plan.n_channels,
        "occupied": 2 * n_words,
    } | dict.fromkeys(("positions", "features", "highs", "points", "unfinished", "budget"), LANES)
    widths = [_padded(length) for length in lengths.values()]
    block = buffers.zeros((n_threads * sum(widths),), np.int64)
    bounds = pairwise(accumulate((n_threads * width for width in widths), initial=0))
    lines: dict[str, np.ndarray] = {
        name: block[begin:end].reshape(n_threads, -1)
        for name, (begin, end) in zip(lengths, bounds, strict=True)
    }
    lines["points"] = lines["points"].view(np.float64)
    lines["occupied"] = lines["occupied"].reshape(n_threads, 2, -1)
    n_codes, n_slots = (n_rows + GROUP) * LANES, (n_ranked + GROUP + 2) * LANES
    codes, slots = (buffers.zeros((n_threads, _padded(n)), np.uint16) for n in (n_codes, n_slots))
    return state.Scratch(codes, slots, **lines)


def _padded(length: int) -> int:
    return -(-length // buffers.CACHE_LINE) * buffers.CACHE_LINE
