"""The `BoostingWorkspace`: its buffers, and the order of its kernels."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.columns import BLOCK, BinnedMatrix, RowRange
from gpuensemble.backends.cpu.boosting import bundles, gradients, partition, scan, split, state
from gpuensemble.backends.cpu.boosting.feature_blocks import BlockStore, blocks_shape
from gpuensemble.backends.cpu.boosting.memory import MemoryPlan, plan_memory
from gpuensemble.backends.cpu.boosting.state import GROUP_WORDS, LANES, MAX_GROUPS, GrowingTree
from gpuensemble.backends.cpu.predict.binned import MAX_TOP_LEAVES, make_scratch, make_trees
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import BoundKernel, Kernel
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import Step, ThreadPool
from gpuensemble.backends.protocol.boosting import GrownTree, Objective, Sample, TreeParameters
from gpuensemble.backends.rules.fixed_point import join_loss
from gpuensemble.backends.rules.ops import where
from gpuensemble.backends.rules.record import CANDIDATE_BITSETS, Candidate, Node
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.backends.rules.splits import LEAF, N_BINS, Penalties

# Work per tree, in cells and bins, that keeps one more thread busy.
CELLS_PER_THREAD = 40_000
# Kept histograms may take this many bytes, or two for each cell of X if that is more.
POOL_BYTES = 128 << 20
# Rows would have to walk down a tree of this many nodes, so it is added by its leaves' lists.
MIN_LISTED_NODES = 2 * MAX_TOP_LEAVES


class RowLeaves(NamedTuple):
    tree: GrowingTree
    leaves: np.ndarray


@Kernel
def mask_unsampled(job: RowLeaves, task: int, thread: int) -> int:
    row_key = job.tree.state.row_key
    for row in range(len(job.leaves)):
        is_in = gradients.is_in_sample(job.tree, row_key, row)
        put(job.leaves, row, where(is_in, get(job.leaves, row), -1))
    return 0


class CpuBoosting:
    """What does not depend on the form of the data: all but searching and moving rows."""

    def __init__(
        self,
        thread_pool: ThreadPool,
        objective: Objective,
        params: TreeParameters,
        n_cells: int,
        n_blocks: int,
    ) -> None:
        n_rows = objective.scores.shape[1]
        self._thread_pool, self._params = thread_pool, params
        self._n_threads = thread_pool.at_most(n_cells // CELLS_PER_THREAD)
        rows_per_task = BLOCK * min(max(-(-n_rows // (BLOCK * self._n_threads * 4)), 8), 64)
        n_tasks = -(-n_rows // rows_per_task)
        job = gradients.gradient_job(objective, self._n_threads, rows_per_task)
        self._gradients = job.record.fields
        self._tree = self._allocate_tree(objective, n_blocks)
        self._record = tree = Record(self._tree)
        self._take_gradients = self._chain(Step(job, n_tasks))
        self._open_frontier = split.open_frontier(tree)
        self._init_root = self._chain(
            Step(gradients.choose_units(tree)),
            Step(gradients.round_statistics(tree), n_tasks),
            Step(gradients.init_root(tree)),
            Step(self._open_frontier),
        )
        splitting, finishing = [split.write_gains, split.split_frontier], [split.write_values]
        if params.max_leaves:
            splitting.insert(1, split.limit_leaves)
            finishing.insert(0, split.undo_splits)
        self._split, self._finish = (
            thread_pool.chain(1, *(Step(kernel(tree)) for kernel in kernels))
            for kernels in (splitting, finishing)
        )
        self._kept: list[GrownTree] = []
        self._losses: list[int] = []

    def _allocate_tree(self, objective: Objective, n_blocks: int) -> GrowingTree:
        """Buffers for the largest tree possible. Pages that no node reaches are never touched."""
        params, n_threads, n_rows = self._params, self._n_threads, objective.scores.shape[1]
        row_numbers, n_all_rows = self._numbering(n_rows)
        n_leaves = min(1 << min(params.max_depth, 62), n_all_rows)
        n_searched = min(1 << min(params.max_depth - 1, 62), n_all_rows)
        if params.max_leaves:
            n_leaves = min(n_leaves, params.max_leaves * min(params.max_leaves, params.max_depth))
            n_searched = min(n_searched, 2 * params.max_leaves)
        n_nodes = 2 * n_leaves
        return GrowingTree(
            params=params.for_rules(np.asarray),
            penalties=np.empty((), Penalties.dtype),
            nodes=np.empty(n_nodes, Node.dtype),
            interactions=np.empty(n_nodes * params.n_words, np.int64),
            n_words=params.n_words,
            state=buffers.zeros((), state.State.dtype),
            places=np.empty(n_nodes, state.Place.dtype),
            values=np.empty((n_nodes, 1)),
            heap=np.empty(min(params.max_leaves, n_nodes), np.int64),
            extra_bits=objective.extra_bits,
            n_threads=n_threads,
            rows_per_task=self._gradients.rows_per_task,
            n_rows=n_all_rows,
            row_numbers=row_numbers,
            statistics=self._gradients.statistics,
            hessians=np.empty(n_rows, np.int64),
            counts=self._gradients.counts,
            repeats=self._gradients.repeats,
            max_repeats=int(self._gradients.repeats.max(initial=1)),
            rows=buffers.empty((2, n_rows + state.PREFETCH_ROWS), np.uint32),
            row_scratch=buffers.empty((n_threads, state.SCRATCH_ROWS), np.uint32),
            features=np.empty(params.n_tree_features, np.int64),
            draws=np.empty(params.n_tree_features, np.uint32),
            scores=np.empty((n_searched, n_blocks)),
            candidates=np.empty((n_searched, n_blocks), Candidate.dtype),
            bitsets=np.empty((n_searched, n_blocks, CANDIDATE_BITSETS), np.int64),
        )

    def _chain(self, *steps: Step) -> Callable[[], int]:
        return self._thread_pool.chain(self._n_threads, *steps)

    def _run(self, job: BoundKernel, n_tasks: int) -> None:
        self._thread_pool.run(job, n_tasks, self._n_threads)

    def take_gradients(self) -> None:
        self._take_gradients()
        parts = self._gradients.loss
        self._add_over_shards(self._tree.counts, parts)
        self._losses.append(sum(join_loss(line[0], line[1]) for line in parts.tolist()))
        parts.fill(0)

    def init_root(self, output: int, sample: Sample) -> None:
        own = self._tree.state[()]
        own["output"], own["row_key"], own["root_key"] = output, sample.row_key, sample.root_key
        self._tree.features[:], self._output = sample.features, output
        self._init_root()

    def split(self) -> bool:
        return self._split() > 0

    def finish_tree(self) -> None:
        self._n_nodes = self._finish()

    def current_tree(self) -> GrownTree:
        tree, n, penalties = self._tree, self._n_nodes, self._tree.penalties[()]
        units = penalties["gradient_unit"], penalties["hessian_unit"]
        return GrownTree.of(tree.nodes[:n], tree.values[:n, 0], *units)

    def leaves(self) -> np.ndarray:
        leaves = self._find_leaves()
        if self._params.row_threshold < DRAW_RANGE:
            mask_unsampled(RowLeaves(self._record.nested, leaves))()
        return leaves

    def keep_tree(self, values: np.ndarray | None) -> None:
        if values is not None:
            self._tree.values[: len(values), 0] = values
        self._kept.append(self.current_tree())
        self._add_to_scores()

    def trees(self) -> list[GrownTree]:
        return self._kept

    def losses(self) -> list[int]:
        return self._losses

    def _numbering(self, n_rows: int) -> tuple[np.ndarray, int]:
        """`row_numbers` and `n_rows` for the `GrowingTree`."""
        return np.empty(0, dtype=np.int64), n_rows

    def _add_over_shards(self, counts: np.ndarray, loss: np.ndarray) -> None:
        """Add what other shards have counted to these arrays of the `GradientJob`."""

    def _find_leaves(self) -> np.ndarray:
        raise NotImplementedError

    def _add_to_scores(self) -> None:
        raise NotImplementedError


class DenseBoosting(CpuBoosting):
    _POOL_LEVELS = 1  # how many times the histograms of a level are held
    _MAY_BUNDLE = True

    def __init__(
        self,
        thread_pool: ThreadPool,
        binned: BinnedMatrix,
        raw: np.ndarray,
        objective: Objective,
        params: TreeParameters,
        validation: list[tuple[BinnedMatrix, np.ndarray]],
    ) -> None:
        self._binned, n_columns, plan = binned, params.n_tree_columns, MemoryPlan()
        pool_bytes = max(POOL_BYTES, 2 * binned.n_rows * n_columns)
        n_kept = min(1 << min(params.max_depth, 62) >> 2, params.max_leaves or pool_bytes)
        level_bytes = n_kept * -(-n_columns // LANES) * GROUP_WORDS * 8
        pool_bytes = min(pool_bytes, self._POOL_LEVELS * level_bytes)
        if binned.budget is not None:
            plan = plan_memory(binned, len(raw), n_columns, pool_bytes, thread_pool.size)
        self._pool_bytes = min(pool_bytes, plan.pool_bytes)
        is_paged = binned.window is not None or plan.in_file
        self._bundles, searched = None, binned
        has_space = not is_paged and plan.pool_bytes >= pool_bytes + binned.columns.nbytes
        is_large = binned.n_rows >= bundles.MIN_ROWS and n_columns > LANES
        may_bundle, n_nodes = self._MAY_BUNDLE and has_space and is_large, max(2 * n_kept, 1)
        if may_bundle and (found := bundles.find_bundles(binned, n_columns, n_nodes)):
            (searched, self._bundles), n_columns = found, len(found[0].n_bins)
        shape = blocks_shape(binned.n_rows, n_columns, plan.max_groups)
        n_cells = (binned.n_rows + 4 * N_BINS) * n_columns
        super().__init__(thread_pool, objective, params, n_cells, shape[0])
        store = thread_pool, self._n_threads, searched, n_columns
        if is_paged:
            from gpuensemble.backends.cpu.boosting.paged import PagedBlockStore

            self._store: BlockStore = PagedBlockStore(*store, plan)
        else:
            self._store = BlockStore(*store, buffers.empty(shape, np.int64), shape[0])

        self._dense = dense = Record(self._allocate_dense())
        scanner = scan.make_scanner(self._record, binned.n_bins)
        scan_group = scan.scan_with_categories if params.has_categories else scan.scan_group
        search = split.DenseSearch(dense.nested, scanner.nested, scan_group)
        if self._bundles is not None:
            self._unbundling = bundles.make_unbundling(self._bundles, scanner, scan_group)
            search = split.DenseSearch(dense.nested, self._unbundling, bundles.scan_bundles)
            self._store.select(np.arange(n_columns))
        self._bind_search(search)
        self._plan_partition = partition.plan_partition(dense)
        self._partition = partition.partition_chunk(dense)
        moving = Step(self._plan_partition), Step(self._partition, planned=True)
        self._partition_all = self._chain(*moving, Step(self._open_frontier))
        self._bind_scoring([(binned, raw), *validation])

    def _allocate_dense(self) -> state.DenseTree:
        n_threads, n_searched, binned = self._n_threads, len(self._tree.scores), self._binned
        slot_words = len(self._store.blocks.group_bins) * GROUP_WORDS
        n_slots = min(n_searched // 2, self._pool_bytes // (8 * slot_words))
        n_partials = 3 * n_threads * split.TASKS_PER_THREAD
        n_chunks = n_searched + max(n_partials, binned.n_rows // state.MIN_CHUNK_ROWS)
        return state.DenseTree(
            tree=self._record.nested,
            blocks=self._store.packed,
            chunks=np.empty(n_chunks, state.Chunk.dtype),
            by_column=np.empty(len(binned.columns) + 1, np.int64),
            columns=binned.columns,
            first_chunk=np.zeros(1, np.int64),
            pool=buffers.empty((n_slots, slot_words), np.int64),
            slot_is_taken=np.empty(n_slots, np.bool_),
            partials=buffers.empty((n_partials, MAX_GROUPS * GROUP_WORDS), np.int64),
            n_finished=np.zeros(n_partials, np.int64),
            own_histograms=buffers.empty((n_threads, MAX_GROUPS * GROUP_WORDS), np.int64),
            accumulators=buffers.zeros((n_threads, MAX_GROUPS * N_BINS * LANES), np.int64),
        )

    def _bind_search(self, search: split.DenseSearch) -> None:
        plan = split.plan_level(self._dense)
        self._search = self._store.planned_search(plan, split.search_chunk(search))

    def _bind_scoring(self, scored: list[tuple[BinnedMatrix, np.ndarray]]) -> None:
        """Lay out the finished tree for prediction, on the training and the validation rows."""
        tree, n_nodes = self._tree, len(self._tree.nodes)
        tests, words = np.empty(n_nodes, np.int64), tree.nodes.view(np.int64)
        bitset_at = np.empty(n_nodes * self._params.has_categories, np.int64)
        layout = make_trees(np.array([0, n_nodes]), tests, tree.values, words, bitset_at)
        self._layout = Record(layout)
        self._scratch = make_scratch(tree.n_threads, tree.rows_per_task)
        # A finished tree no longer needs its lists of rows.
        self._leaves = tree.rows[0, : self._binned.n_rows].view(np.int32)
        self._scored = [(rows, raw, self._leaf_steps(rows.whole(), raw)) for rows, raw in scored]
        self._add_to_all = self._chain(*(step for _, _, steps in self._scored for step in steps))
        self._all_are_resident = all(rows.window is None for rows, _ in scored)

    def init_root(self, output: int, sample: Sample) -> None:
        if self._bundles is None:
            self._store.select(sample.columns)
        else:
            bundles.select_columns(self._unbundling, self._bundles, sample.columns)
        # Whether all rows are listed, under the numbers that the finished tree gives its nodes.
        self._has_lists = self._params.row_threshold >= DRAW_RANGE and not self._params.max_leaves
        super().init_root(output, sample)

    def find_splits(self) -> None:
        self._search()

    def partition(self) -> None:
        if self._binned.window is None:
            self._partition_all()
        else:
            self._move_rows()
            self._open_frontier()

    def _move_rows(self) -> None:
        """Partition by as many columns at a time as may be read."""
        n_chunks = self._plan_partition()
        if self._binned.window is None:
            self._run(self._partition, n_chunks)
            return
        bounds = np.append(0, self._dense.fields.by_column[:-1])
        for columns in self._binned.groups(np.flatnonzero(np.diff(bounds))):
            self._dense.fields.first_chunk[0] = first = bounds[columns[0]]
            self._run(self._partition, int(bounds[columns[-1] + 1] - first))

    def _find_leaves(self) -> np.ndarray:
        self._has_lists = False
        for add in self._laid_out(*self._scored[0]):
            self._run(partition.write_leaves(add.job.record), add.n_tasks)
        return self._leaves

    def _add_to_scores(self) -> None:
        to_sweep = self._scored
        if self._has_lists and self._n_nodes >= MIN_LISTED_NODES:
            (_, _, (_, add)), *to_sweep = to_sweep
            self._move_rows()  # of the last level, which growth had no need for
            n_tasks = -(-self._n_nodes // partition.NODES_PER_TASK)
            self._run(partition.add_by_lists(add.job.record), n_tasks)
        elif self._all_are_resident:
            self._add_to_all()
            return
        for scored in to_sweep:
            for add in self._laid_out(*scored):
                self._run(add.job, add.n_tasks)

    def _laid_out(self, rows: BinnedMatrix, raw: np.ndarray, whole: list[Step]) -> Iterator[Step]:
        """For as many rows at a time as may be read, the step that adds the finished tree."""
        parts = iter([whole])
        if rows.window is not None:
            features = self._tree.nodes["feature"][: self._n_nodes]
            # Rows that walk on from a leaf read the first column.
            sources = rows.row_ranges(np.unique(np.append(features[features != LEAF], 0)))
            parts = (self._leaf_steps(source, raw) for source in sources)
        for lay_out, add in parts:
            lay_out.job()
            yield add

    def _leaf_steps(self, source: RowRange, raw: np.ndarray) -> list[Step]:
        tree, layout, scratch = self._record.nested, self._layout.nested, self._scratch.nested
        job = Record(partition.LeafJob(tree, layout, source, raw, self._leaves, scratch))
        n_tasks = -(-(source.end - source.begin) // self._tree.rows_per_task)
        return [Step(partition.lay_out_tree(job)), Step(partition.add_to_scores(job), n_tasks)]
