"""The CPU's workspace for trees grown by impurity. A task is part of one tree's frontier."""

import numpy as np

from gpuensemble.backends.cpu import memory
from gpuensemble.backends.cpu.forest import codes, records, state
from gpuensemble.backends.cpu.forest.search import search_part
from gpuensemble.backends.cpu.forest.state import FIRST, LANES, STOP
from gpuensemble.backends.cpu.forest.strips import GROUP, PREFETCH_ITEMS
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

# A batch of small trees has about this many rows for each thread.
ROWS_PER_THREAD = 1 << 15
TASKS_PER_THREAD = 8
# Rows times columns tried that keep one more thread busy.
CELLS_PER_THREAD = 10_000
RECORD_DTYPES = state.Records(*["i4", "f8", "?", "i4", "i4", "i8", "f8", "f8", "i4", "u4"])  # type: ignore[arg-type]


class CpuForest:
    def __init__(self, team: Team, X: np.ndarray, bins: Bins, plan: ForestPlan) -> None:
        n_rows = len(X)
        self._team, self._plan, self._bins = team, plan, bins
        self._matrix = codes.encode(team, X, bins.as_edges(), plan)
        n_bins = 2 + int(np.diff(bins.start).max())
        cells = n_rows * plan.n_node_columns * plan.n_trees
        self._n_threads = min(max(cells // CELLS_PER_THREAD, 1), team.size)
        self.batch_size = min(self._n_threads * max(ROWS_PER_THREAD // n_rows, 1), plan.n_trees)

        # Room for the largest trees possible. Pages that no node reaches are never touched.
        n_leaves = min(1 << min(plan.max_depth, 62), max(n_rows // plan.min_rows_leaf, 1))
        shape = self.batch_size, 2 * n_leaves
        self._nodes = Record(state.Records(*(np.empty(shape, dtype) for dtype in RECORD_DTYPES)))
        self._items = memory.empty(
            (self.batch_size, n_rows + PREFETCH_ITEMS, state.ITEM_WORDS), np.int64
        )
        self._levels = memory.empty((self.batch_size, memory.CACHE_LINE // 8), np.int64)
        self._scratch = Record(_scratch(self._n_threads, n_rows, n_bins, plan))

    def plant(self, rows: RowStatistics, trees: Seedlings) -> None:
        plan, bins = self._plan, self._bins
        self._n_trees = len(trees.keys)
        n_parts = (
            1 if self._n_threads == 1 else -(-self._n_threads * TASKS_PER_THREAD // self._n_trees)
        )
        self._n_tasks = self._n_trees * n_parts
        arrays = map(np.ascontiguousarray, (*rows, *trees))
        batch = Record(state.Batch(*arrays))
        self._forest = Record(
            state.Forest(
                batch,
                self._nodes,
                self._scratch,
                self._items,
                self._levels,
                plan.n_channels,
                n_parts,
            )
        )
        search = state.Search(
            self._forest,
            *self._matrix,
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

    def find_splits(self) -> None:
        self._team.run(self._search, self._n_tasks, self._n_threads)

    def split(self) -> bool:
        self._team.run(self._write_children, self._n_trees, self._n_threads)
        levels = self._levels[: self._n_trees]
        return bool((levels[:, STOP] > levels[:, FIRST]).any())

    def partition(self) -> None:
        """`find_splits` has moved the items."""

    def _starts(self) -> np.ndarray:
        return np.cumulative_sum(self._levels[: self._n_trees, STOP], include_initial=True)

    def nodes(self) -> GrownNodes:
        start = self._starts()
        fields = self._nodes.fields[: len(GrownNodes._fields) - 1]
        grown = GrownNodes(start, *(np.empty(start[-1], field.dtype) for field in fields))
        job = records.collect_tree(Record(records.Collecting(self._nodes, Record(grown))))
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
        features=lines(LANES),
        highs=lines(LANES),
        points=lines(LANES, np.float64),
        occupied=np.empty((n_threads, 2, n_bins // 64 + 1), dtype=np.int64),
    )
