"""Growing a batch of trees by impurity: the buffers, and the kernels that run on them."""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

import numpy as np

from gpuensemble.backends.cpu.forest import (
    categorical,
    dense,
    medians,
    monotonic,
    nodes,
    sparse,
    state,
    summary,
)
from gpuensemble.backends.cpu.forest.histogram import RANKED_ITEMS
from gpuensemble.backends.cpu.forest.matrix import DenseMatrix, bin_matrix
from gpuensemble.backends.cpu.forest.memory import MemoryPlan, count_slots
from gpuensemble.backends.cpu.forest.split import search_part
from gpuensemble.backends.cpu.forest.state import LANES, ForestState, NodeTable, Scratch, Splitter
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.jit import BoundKernel
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import Step, ThreadPool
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
from gpuensemble.backends.rules.impurity import VARIANCE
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
# A thread's work between returns to Python, in rows or slots: about a tenth of a second.
BUDGET = 1 << 22
ABSENT = np.zeros(0, dtype=np.int64)


class CpuForest:
    def __init__(
        self, thread_pool: ThreadPool, X: Matrix, bins: Bins, plan: ForestPlan, memory: MemoryPlan
    ) -> None:
        n_rows, is_sparse = X.shape[0], isinstance(X, Sparse)
        self._thread_pool, self._plan, self._memory = thread_pool, plan, memory
        cells = n_rows * plan.n_node_columns * plan.n_trees
        self._n_threads = n_threads = thread_pool.at_most(cells // CELLS_PER_THREAD)
        is_light = is_sparse or plan.n_node_columns == 1
        batch_rows = LIGHT_ROWS_PER_THREAD if is_light else ROWS_PER_THREAD
        per_thread = max(batch_rows // (n_rows + plan.n_tree_columns // COLUMNS_PER_ROW), 1)
        self.batch_size = min(n_threads * per_thread, plan.n_trees, memory.n_trees)
        self._routines = sparse if is_sparse else categorical if plan.bitset_words else dense
        self._matrix = self._encode(X, bins)
        if len(bins.below) == 0:  # `draw_cuts` reads the first entries even if there is no cut
            bins = bins._replace(below=np.zeros(1), above=np.zeros(1))
        # The `Splitter` has the real criterion, so that only what takes it is compiled for each.
        self._packed_plan = Record(plan._replace(criterion=VARIANCE))
        self._packed_bins = Record(bins)

        self._allocate_trees(n_rows)
        # Under a limit, the threads together may have scratch for only a few trees' rows.
        self._shares_scratch = memory.n_trees < n_threads
        self._thread_rows = -(-n_rows * min(memory.n_trees, n_threads) // n_threads)
        n_bins = int(bins.as_edges().n_bins().max())
        self._all_scratch = _make_scratch(n_threads, self._thread_rows, is_sparse, n_bins, plan)
        self._scratch, self._budgets = (
            Record(self._all_scratch),
            self._all_scratch.threads["budget"],
        )

    def _allocate_trees(self, n_rows: int) -> None:
        """For the largest trees possible. Pages that no node reaches are never touched."""
        plan, n_trees = self._plan, self.batch_size
        self._max_nodes = 2 * plan.max_leaves(n_rows)
        size = n_trees * self._max_nodes
        begin, key = np.empty(size, np.int32), np.empty(size, np.uint32)
        bounds = np.empty((size, int(plan.is_monotonic)), state.BOUNDS)
        by_output = np.empty((size, plan.n_outputs * plan.uses_medians), state.MEDIANS)
        fields = *self._node_fields(size), begin, key, bounds, by_output
        self._nodes = Record(NodeTable._make(fields))
        self._items = buffers.empty((n_trees, n_rows + state.PREFETCH_ITEMS), state.ITEM)
        if plan.uses_medians:
            self._selected = np.empty(self._items.shape), np.empty(self._items.shape, np.int64)
        self._frontiers = buffers.empty((n_trees,), state.FRONTIER)
        self._least_tasks = 1 if self._n_threads == 1 else self._n_threads * TASKS_PER_THREAD
        self._progress = buffers.empty((n_trees + self._least_tasks,), state.PROGRESS)
        self._item_words, self._progress_words = (
            x.view("i8") for x in (self._items, self._progress)
        )

    def _encode(self, X: Matrix, bins: Bins) -> Record:
        pool, plan = self._thread_pool, self._plan
        if isinstance(X, Sparse):
            return Record(sparse.encode(pool, X, bins, plan, self.batch_size, self._n_threads))
        return self._pack(bin_matrix(pool, X, bins.as_edges(), plan, self._memory.in_file))

    def _pack(self, matrix: DenseMatrix) -> Record:
        if self._plan.bitset_words:
            return Record(categorical.with_categories(matrix, self._n_threads))
        return Record(matrix)

    def _node_fields(self, n_nodes: int) -> list[np.ndarray]:
        bitsets = np.zeros((n_nodes, self._plan.bitset_words), dtype=np.int64)
        return [*(np.empty(n_nodes, dtype) for dtype in NODE_DTYPES.values()), bitsets]

    def init_root(self, rows: RowStatistics, trees: TreeBatch) -> None:
        self._n_trees = n_trees = len(trees.keys)
        self._n_parts = -(-self._least_tasks // n_trees)
        self._firsts, self._stops = (self._frontiers[x][:n_trees] for x in ("first", "stop"))
        exponents = ABSENT if rows.exponents is None else rows.exponents
        by_row = map(np.ascontiguousarray, (*rows[:4], exponents))
        rows = RowStatistics._make((*by_row, rows.gain_power))
        trees = TreeBatch._make((*map(np.ascontiguousarray, trees[:-1]), 0))  # without `extra`
        plan, table, self._amount_rows = self._plan, self._nodes.fields, 0
        if plan.is_monotonic:
            table.bounds[:: self._max_nodes] = -np.inf, np.inf
        if plan.uses_medians:
            table.medians["median"][:: self._max_nodes] = 0.0
            if plan.n_outputs > 1:  # items carry the first output only
                self._amount_rows = len(rows.amounts)
                rows = rows._replace(amounts=np.tile(rows.amounts, (n_trees, 1)))
        self._bind(rows, trees, self._matrix)
        jobs = [nodes.write_root(self._forest)]
        if self._routines is sparse:
            jobs.append(sparse.index_rows(self._splitter))
        self._new_level(jobs)()

    def _new_level(self, jobs: list[BoundKernel]) -> Callable[[], int]:
        """A function that runs the jobs with a task for each tree, and then finds any medians."""
        steps = [Step(job, self._n_trees) for job in jobs]
        if self._plan.uses_medians:
            job = medians.find_medians(medians.MedianJob(self._forest.nested, *self._selected))
            steps.append(Step(job, self._n_trees * self._n_parts))
        return self._thread_pool.chain(self._n_threads, *steps)

    def _bind(self, rows: RowStatistics, trees: TreeBatch, matrix: Record) -> None:
        """Make the kernels' arguments for those rows."""
        self._rows, self._trees, self._matrix, plan = rows, trees, matrix, self._plan
        table, own = self._nodes.fields, self._routines
        forest = ForestState(
            plan=self._packed_plan.nested,
            bins=self._packed_bins.nested,
            rows=rows,
            trees=trees,
            nodes=self._nodes.nested,
            scratch=self._scratch.nested,
            left_rows=table.left,
            left_weight=table.constant.view(np.int64),
            items=self._items,
            item_words=self._item_words,
            frontiers=self._frontiers,
            progress=self._progress,
            max_nodes=self._max_nodes,
            n_parts=self._n_parts,
            amount_rows=self._amount_rows,
        )
        self._forest = Record(forest)
        constrain = monotonic.constrain if plan.is_monotonic else monotonic.allow_all
        term, finish = plan.criterion
        routines = own.prefetch_row, own.try_columns, own.apply_split
        self._splitter = Splitter(self._forest.nested, term, finish, constrain, matrix, *routines)
        search = Step(search_part(self._splitter), self._n_trees * self._n_parts)
        self._search = self._thread_pool.chain(len(self._scratch.fields.bins), search)
        kernels = [nodes.write_children] + [monotonic.bound_children] * plan.is_monotonic
        kernels += [medians.pass_down_medians] * plan.uses_medians
        self._write_children = self._new_level([kernel(self._forest) for kernel in kernels])

    def find_splits(self) -> None:
        for _ in self._search_in_runs(BUDGET):
            pass

    def _search_in_runs(self, budget: int) -> Iterator[None]:
        """Search the frontier, with a pause whenever a thread has spent its budget."""
        if self._shares_scratch:
            self._share_scratch()
        self._progress_words.fill(0)
        while True:
            self._budgets.fill(budget)
            self._search()
            if min(self._budgets.tolist()) > 0:
                return
            yield

    def _share_scratch(self) -> None:
        """Use as many threads as can each have scratch for the frontier's largest node."""
        sizes, frontiers = self._nodes.fields.n_rows, zip(self._firsts, self._stops, strict=True)
        largest = max(sizes[first:stop].max(initial=1) for first, stop in frontiers)
        n_joined = -(-int(largest) // self._thread_rows)
        n_threads, scratch = self._n_threads // n_joined, self._all_scratch
        bins, slots = (
            x[: n_threads * n_joined].reshape(n_threads, -1) for x in (scratch.bins, scratch.slots)
        )
        self._scratch = Record(scratch._replace(bins=bins, slots=slots))
        self._bind(self._rows, self._trees, self._matrix)

    def split(self) -> bool:
        self._write_children()
        # A deep tree has hundreds of levels, and lists compare in a third of NumPy's time.
        return bool(self._firsts.tolist() != self._stops.tolist())

    def partition(self) -> None:
        """`find_splits` has moved the items."""

    def _starts(self) -> np.ndarray:
        """Where each tree begins among the finished nodes, and their number."""
        ends = self._frontiers["end"][: self._n_trees].tolist()
        return np.array([0, *accumulate(end % self._max_nodes for end in ends)])

    def nodes(self) -> GrownNodes:
        start = self._starts()
        grown = GrownNodes(start, *self._node_fields(start[-1]))
        job = nodes.collect_tree(nodes.CollectJob(self._forest.nested, grown))
        self._thread_pool.run(job, self._n_trees, self._n_threads)
        return grown

    def medians(self) -> NodeMedians:
        table, ends = self._nodes.fields.medians, self._frontiers["end"][: self._n_trees].tolist()
        used = np.concatenate([table[end - end % self._max_nodes : end] for end in ends])
        return NodeMedians(*(used[name] for name in NodeMedians._fields))

    def summarise(self, nodes: np.ndarray, extra: np.ndarray | None, n_samples: int) -> Summary:
        start, n = self._starts(), len(nodes)
        trees = np.searchsorted(start, nodes, side="right") - 1
        numbers = nodes - start[trees] + trees * self._max_nodes
        extra = ABSENT if extra is None else np.ascontiguousarray(extra, np.int64)
        sums = Summary.zeros(n, self._plan.n_channels, n_samples)
        per_task = n // (self._n_threads * TASKS_PER_THREAD) + 1
        job = summary.SummaryJob(self._forest.nested, sums, numbers, extra, per_task)
        self._thread_pool.run(summary.sum_nodes(job), -(-n // per_task), self._n_threads)
        return sums


def _make_scratch(
    n_threads: int, n_rows: int, is_sparse: bool, n_bins: int, plan: ForestPlan
) -> Scratch:
    def padded(length: int) -> int:
        return -(-length // buffers.CACHE_LINE) * buffers.CACHE_LINE

    n_planes = plan.n_channels + 2
    n_slots = 3 if plan.is_random else n_bins + 1 if is_sparse else count_slots(n_bins)
    lengths = {"histogram": n_slots * n_planes * LANES, "running": n_planes * LANES}
    lengths |= dict.fromkeys(("totals", "plane_of", "plane_totals"), n_planes)
    lengths |= dict.fromkeys(("positions", "features", "highs", "points"), LANES)
    lengths |= dict.fromkeys(("occupied", "n_before"), n_bins // 64 + 1)
    bounds = [0, *accumulate(n_threads * padded(length) for length in lengths.values())]
    block = buffers.zeros((bounds[-1],), np.int64)
    arrays = (block[begin:end].reshape(n_threads, -1) for begin, end in pairwise(bounds))
    tables = dict(zip(lengths, arrays, strict=True))
    tables["points"] = tables["points"].view(np.float64)
    n_ranked = n_rows if is_sparse or n_bins > N_BINS else n_bins
    for name, n in (("bins", n_rows), ("slots", n_ranked + 2)):
        tables[name] = buffers.zeros((n_threads, padded((n + RANKED_ITEMS) * LANES)), np.uint16)
    return Scratch(buffers.zeros((n_threads,), state.THREAD), **tables)
