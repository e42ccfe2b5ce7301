"""The CPU's workspace for trees grown by impurity. A task is part of one tree's frontier."""

from types import ModuleType

import numpy as np

from gpuensemble.backends.cpu import memory
from gpuensemble.backends.cpu.forest import codes, dense, levels, records, sparse, state
from gpuensemble.backends.cpu.forest.dense import GROUP, PREFETCH_ITEMS
from gpuensemble.backends.cpu.forest.search import search_part
from gpuensemble.backends.cpu.forest.state import FIRST, LANES, STOP
from gpuensemble.backends.cpu.records import Record
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.forest_protocol import (
    Bins,
    ForestPlan,
    GrownNodes,
    RowStatistics,
    Seedlings,
    Summary,
)
from gpuensemble.backends.matrices import Matrix, Sparse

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
    def __init__(self, team: Team, X: Matrix, bins: Bins, plan: ForestPlan) -> None:
        n_rows = X.shape[0]
        self._team, self._plan, self._bins = team, plan, bins
        n_bins = 2 + int(np.diff(bins.start).max())
        cells = n_rows * plan.n_node_columns * plan.n_trees
        self._n_threads = min(max(cells // CELLS_PER_THREAD, 1), team.size)
        is_light = isinstance(X, Sparse) or plan.n_node_columns == 1
        batch_rows = LIGHT_ROWS_PER_THREAD if is_light else ROWS_PER_THREAD
        tree_rows = n_rows + plan.n_tree_columns // COLUMNS_PER_ROW
        self.batch_size = min(self._n_threads * max(batch_rows // tree_rows, 1), plan.n_trees)
        self._matrix, self._routines = self._encode(X)

        # Room for the largest trees possible. Pages that no node reaches are never touched.
        n_leaves = min(1 << min(plan.max_depth, 62), max(n_rows // plan.min_rows_leaf, 1))
        shape = self.batch_size, 2 * n_leaves
        begin, key = np.empty(shape, np.int32), np.empty(shape, np.uint32)
        self._nodes = Record(state.Records(*self._grown_fields(shape), begin, key))  # type: ignore[call-arg]
        self._items = memory.empty(
            (self.batch_size, n_rows + PREFETCH_ITEMS, state.ITEM_WORDS), np.int64
        )
        self._levels = memory.empty((self.batch_size, memory.CACHE_LINE // 8), np.int64)
        self._scratch = Record(_scratch(self._n_threads, n_rows, n_bins, plan))

    def _encode(self, X: Matrix) -> tuple[Record, ModuleType]:
        """The binned rows, and the module that searches them."""
        team, bins, plan, n_threads = self._team, self._bins, self._plan, self._n_threads
        if isinstance(X, Sparse):
            return Record(sparse.encode(team, X, bins, plan, self.batch_size, n_threads)), sparse
        matrix = codes.encode(team, X, bins.as_edges(), plan)
        if plan.set_words:
            return Record(levels.with_levels(matrix, plan, n_threads)), levels
        return Record(matrix), dense

    def _grown_fields(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        sets = np.zeros((*shape, self._plan.set_words), dtype=np.int64)
        return [*(np.empty(shape, dtype) for dtype in GROWN_DTYPES), sets]

    def plant(self, rows: RowStatistics, trees: Seedlings) -> None:
        plan, bins = self._plan, self._bins
        self._n_trees = len(trees.keys)
        n_parts = (
            1 if self._n_threads == 1 else -(-self._n_threads * TASKS_PER_THREAD // self._n_trees)
        )
        self._n_tasks = self._n_trees * n_parts
        self._progress = memory.empty((self._n_tasks, state.PROGRESS_WORDS), np.int64)
        arrays = map(np.ascontiguousarray, (*rows, *trees))
        batch = Record(state.Batch(*arrays))
        self._forest = Record(
            state.Forest(
                batch,
                self._nodes,
                self._scratch,
                self._items,
                self._levels,
                self._progress,
                plan.n_channels,
                n_parts,
            )
        )
        search = state.Search(
            self._forest,
            self._matrix,
            self._routines.try_columns,
            self._routines.apply_split,
            *bins,
            *plan.criterion,
            plan.is_random,
            plan.min_rows_split,
            plan.min_rows_leaf,
            plan.n_node_columns,
        )
        self._search = search_part(Record(search))
        self._write_children = records.write_children(self._forest)
        self._team.run(records.plant_tree(self._forest), self._n_trees, self._n_threads)
        if self._routines is sparse:
            placing = Record(sparse.Placing(self._forest, self._matrix.fields.places))
            self._team.run(sparse.place_rows(placing), self._n_trees, self._n_threads)

    def find_splits(self) -> None:
        budgets = self._scratch.fields.budget[:, 0]
        self._progress.fill(0)
        while True:
            budgets.fill(BUDGET)
            self._team.run(self._search, self._n_tasks, self._n_threads)
            if min(budgets.tolist()) > 0:
                return

    def split(self) -> bool:
        self._team.run(self._write_children, self._n_trees, self._n_threads)
        frontiers = self._levels[: self._n_trees]
        return bool((frontiers[:, STOP] > frontiers[:, FIRST]).any())

    def partition(self) -> None:
        """`find_splits` has moved the items."""

    def _starts(self) -> np.ndarray:
        return np.cumulative_sum(self._levels[: self._n_trees, STOP], include_initial=True)

    def nodes(self) -> GrownNodes:
        start = self._starts()
        grown = GrownNodes(start, *self._grown_fields((start[-1],)))
        flags = self._plan.is_categorical.astype(np.uint8)
        job = records.collect_tree(Record(records.Collecting(self._nodes, Record(grown), flags)))
        self._team.run(job, self._n_trees, self._n_threads)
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
        self._team.run(records.sum_nodes(Record(job)), -(-n // nodes_per_task), self._n_threads)
        return summary


def _scratch(n_threads: int, n_rows: int, n_bins: int, plan: ForestPlan) -> state.Scratch:
    def lines(length: int, dtype: type = np.int64) -> np.ndarray:
        return memory.zeros((n_threads, -(-length // memory.CACHE_LINE) * memory.CACHE_LINE), dtype)

    n_planes = plan.n_channels + 2
    return state.Scratch(
        codes=lines((n_rows + GROUP) * LANES, np.uint16),
        slots=lines((n_rows + GROUP + 2) * LANES, np.uint16),
        histogram=lines((3 if plan.is_random else n_bins + 1) * n_planes * LANES),
        running=lines(n_planes * LANES),
        totals=lines(plan.n_channels),
        plane_totals=lines(n_planes),
        plane_of=lines(plan.n_channels),
        positions=lines(LANES),
        features=lines(LANES),
        highs=lines(LANES),
        points=lines(LANES, np.float64),
        occupied=lines(2 * (n_bins // 64 + 1)).reshape(n_threads, 2, -1),
        budget=lines(1),
    )
