"""The workspace for dense data: its buffers, and adding a finished tree to the scores."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.columns import BinnedMatrix, Stretch
from gpuensemble.backends.cpu.boosting import bundles, partition, split
from gpuensemble.backends.cpu.boosting import scan as scanning
from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.feature_blocks import LANES, MAX_STRIPS, Tiler, tile_shape
from gpuensemble.backends.cpu.boosting.histogram import STRIP_WORDS
from gpuensemble.backends.cpu.boosting.memory import make_room
from gpuensemble.backends.cpu.boosting.workspace import CpuBoosting
from gpuensemble.backends.cpu.predict import binned
from gpuensemble.backends.cpu.predict.binned import (
    BinnedRows,
    add_tree,
    find_leaves,
    find_top_leaves,
    pack_leaf,
    pack_split,
    plan_top,
)
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, prefetch, put
from gpuensemble.backends.cpu.runtime.jit import Job, Kernel, inlined
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import Step, ThreadPool
from gpuensemble.backends.protocol.boosting import Objective, Sample, TreeParameters
from gpuensemble.backends.rules.ops import minimum
from gpuensemble.backends.rules.record import (
    BY_SET,
    FEATURE,
    HIGH,
    IS_CATEGORICAL,
    LEFT,
    LOW,
    NODE_FIELDS,
    SET,
)
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.backends.rules.splits import LEAF, N_BINS

# Kept histograms may take this many bytes, or two for each cell of X if that is more.
POOL_BYTES = 128 << 20
# Rows would have to walk down a tree of this many nodes, so it is added by its leaves' lists.
MIN_LISTED_NODES = 2 * binned.MAX_TOP_LEAVES
NODES_PER_TASK = 32


class Scoring(NamedTuple):
    growth: Any
    layout: Any
    stretch: Any
    raw: np.ndarray
    leaves: np.ndarray
    scratch: Any


@Kernel
def lay_out_tree(job: Scoring, task: int, thread: int) -> int:
    w, layout = job.growth, job.layout
    layout.start[1] = w.state[g.STOP]
    for node in range(w.state[g.STOP]):
        record = w.nodes[node * NODE_FIELDS :]
        low, high = record[LOW], record[HIGH]
        if high == BY_SET:
            low, high = binned.BITSET_LOW, binned.BITSET_HIGH
        if record[FEATURE] == LEAF:
            layout.splits[node] = pack_leaf(node)
        else:
            place = job.stretch.places[record[FEATURE]]
            layout.splits[node] = pack_split(place, low, high, record[LEFT])
        if len(layout.bitset_at) > 0:
            layout.bitset_at[node] = node * NODE_FIELDS + SET
    plan_top(layout, 0)
    return 0


@inlined
def swept_rows(job: Scoring, task: int, thread: int) -> tuple[BinnedRows, int]:
    """A task's rows, with their exits found, and the first of them."""
    stretch, skipped = job.stretch, task * job.growth.rows_per_task
    n_rows = minimum(job.growth.rows_per_task, stretch.end - stretch.begin - skipped)
    rows = BinnedRows(stretch.columns, stretch.offset + skipped, n_rows, job.scratch, thread)
    find_top_leaves(job.layout, 0, 1, rows)
    return rows, stretch.begin + skipped


@Kernel
def add_to_scores(job: Scoring, task: int, thread: int) -> int:
    rows, begin = swept_rows(job, task, thread)
    add_tree(job.layout, 0, 0, rows, job.raw[job.growth.state[g.OUTPUT] :], begin)
    return 0


@Kernel
def add_by_lists(job: Scoring, task: int, thread: int) -> int:
    """Add some leaves' values to the scores of the rows that are listed for them."""
    w = job.growth
    raw = job.raw[w.state[g.OUTPUT]]
    for node in range(task * NODES_PER_TASK, minimum((task + 1) * NODES_PER_TASK, w.state[g.STOP])):
        if w.nodes[node * NODE_FIELDS + FEATURE] == LEAF:
            rows, value = w.rows[w.places[node, g.SIDE]], w.values[node, 0]
            for i in range(w.places[node, g.BEGIN], w.places[node, g.END]):
                prefetch(raw, get(rows, i + g.PREFETCH_ROWS))
                put(raw, get(rows, i), get(raw, get(rows, i)) + value)
    return 0


@Kernel
def write_leaves(job: Scoring, task: int, thread: int) -> int:
    rows, begin = swept_rows(job, task, thread)
    find_leaves(job.layout, 0, 0, rows)
    for i in range(rows.n_rows):
        put(job.leaves, begin + i, get(job.scratch.paths[thread], i))
    return 0


class DenseBoosting(CpuBoosting):
    _POOL_LEVELS = 1  # how many times the histograms of a level are held
    _MAY_BUNDLE = True

    def __init__(
        self,
        thread_pool: ThreadPool,
        codes: BinnedMatrix,
        raw: np.ndarray,
        objective: Objective,
        params: TreeParameters,
        validation: tuple[BinnedMatrix, np.ndarray] | None,
    ) -> None:
        self._codes, n_columns = codes, params.n_tree_columns
        pool_bytes = max(POOL_BYTES, 2 * codes.n_rows * n_columns)
        n_kept = min(1 << min(params.max_depth, 62) >> 2, params.max_leaves or pool_bytes)
        level_bytes = n_kept * -(-n_columns // LANES) * STRIP_WORDS * 8
        pool_bytes = min(pool_bytes, self._POOL_LEVELS * level_bytes)
        room = make_room(codes, len(raw), n_columns, pool_bytes, thread_pool.size)
        self._pool_bytes = min(pool_bytes, room.pool_bytes)
        self._bundles, tiled = None, codes
        is_in_memory = codes.window is None and not room.tiling.in_file
        has_room = is_in_memory and room.pool_bytes >= pool_bytes + codes.columns.nbytes
        if self._MAY_BUNDLE and has_room:
            self._bundles = bundles.find_bundles(codes, n_columns, max(2 * n_kept, 1))
        if self._bundles is not None:
            tiled = self._bundles.codes
            n_columns = len(tiled.n_bins)
        n_tiles = tile_shape(codes.n_rows, n_columns, room.tiling.max_strips)[0]
        super().__init__(
            thread_pool, objective, params, (codes.n_rows + 4 * N_BINS) * n_columns, n_tiles
        )
        self._tiler = Tiler(thread_pool, self._n_threads, tiled, n_columns, room.tiling)
        growth, has_sets = self._growth, params.feature_metadata[:, IS_CATEGORICAL].any()
        dense = Record(self._allocate(codes))
        scan = scanning.scan_with_categories if has_sets else scanning.scan_strip
        scanner = scanning.make_scanner(self._record, codes.n_bins)
        if self._bundles is None:
            self._bind_search(dense, scanner, scan)
        else:
            self._unbundling = bundles.make_unbundling(self._bundles, scanner, scan)
            self._bind_search(dense, Record(self._unbundling), bundles.scan_bundles)
            self._tiler.select(np.arange(n_columns))
        self._plan_partition = partition.plan_partition(dense)
        self._partition = partition.partition_piece(dense)
        self._partition_all = self._chain(
            Step(self._plan_partition), Step(self._partition, planned=True)
        )

        n_nodes = len(growth.places)
        tests, set_at = np.empty(n_nodes, np.int64), np.empty(n_nodes * has_sets, np.int64)
        self._layout = Record(
            binned.make_trees(np.array([0, n_nodes]), tests, growth.values, growth.nodes, set_at)
        )
        self._scratch = binned.make_scratch(self._n_threads, growth.rows_per_task)
        # A finished tree no longer needs its lists of rows.
        self._leaves = growth.rows[0, : codes.n_rows].view(np.int32)
        self._scored = [
            (rows, scores, self._scoring(rows.whole(), scores))
            for rows, scores in (
                [(codes, raw)] if validation is None else [(codes, raw), validation]
            )
        ]
        self._add_to_all = self._chain(
            *(
                step
                for _, _, (lay_out, add, n_tasks) in self._scored
                for step in (Step(lay_out), Step(add, n_tasks))
            )
        )
        self._is_in_view = all(rows.window is None for rows, _, _ in self._scored)

    def _bind_search(self, dense: Record, scanner: Record, scan: Callable[..., Any]) -> None:
        job = split.search_piece(Record(split.Search(dense, scanner, scan)))
        self._search = self._tiler.searching(split.plan_level(dense), job)

    def _allocate(self, codes: BinnedMatrix) -> g.Dense:
        n_threads, n_searched = self._n_threads, len(self._growth.cutoffs)
        slot_words = len(self._tiler.tiles.strip_bins) * STRIP_WORDS
        n_slots = min(n_searched // 2, self._pool_bytes // (8 * slot_words))
        n_partials = 3 * n_threads * split.TASKS_PER_THREAD
        n_pieces = n_searched + max(n_partials, codes.n_rows // g.PARTITION_ROWS)
        return g.Dense(
            growth=self._record,
            tiles=self._tiler.record,
            pieces=np.empty((n_pieces, g.PIECE_FIELDS), dtype=np.int64),
            by_column=np.empty(len(codes.columns) + 1, dtype=np.int64),
            columns=codes.columns,
            first_piece=np.zeros(1, dtype=np.int64),
            pool=buffers.empty((n_slots, slot_words), np.int64),
            slot_is_taken=np.empty(n_slots, dtype=np.bool_),
            partials=buffers.empty((n_partials, MAX_STRIPS * STRIP_WORDS), np.int64),
            n_arrived=np.zeros(n_partials, dtype=np.int64),
            own_histograms=buffers.empty((n_threads, MAX_STRIPS * STRIP_WORDS), np.int64),
            accumulators=buffers.zeros((n_threads, MAX_STRIPS * N_BINS * LANES), np.int64),
        )

    def init_root(self, output: int, sample: Sample) -> None:
        if self._bundles is None:
            self._tiler.select(sample.columns)
        else:
            bundles.select_columns(self._unbundling, self._bundles, sample.columns)
        # Whether all rows are listed, under the numbers that the finished tree gives its nodes.
        self._has_lists = self._params.row_threshold >= DRAW_RANGE and not self._params.max_leaves
        super().init_root(output, sample)

    def find_splits(self) -> None:
        self._search()

    def partition(self) -> None:
        if self._codes.window is None:
            self._partition_all()
            return
        self._plan_partition()
        dense = self._partition.record.fields
        bounds = np.append(0, dense.by_column[:-1])
        for group in self._codes.groups(np.flatnonzero(np.diff(bounds))):
            dense.first_piece[0] = first = bounds[group[0]]
            self._thread_pool.run(
                self._partition, int(bounds[group[-1] + 1] - first), self._n_threads
            )

    def _find_leaves(self) -> np.ndarray:
        self._has_lists = False
        for job, n_tasks in self._laid_out(*self._scored[0]):
            self._thread_pool.run(write_leaves(job.record), n_tasks, self._n_threads)
        return self._leaves

    def _add_to_scores(self) -> None:
        to_sweep = self._scored
        if self._has_lists and self._n_nodes >= MIN_LISTED_NODES:
            (_, _, (_, add, _)), *to_sweep = to_sweep
            self.partition()  # of the last level, which growth had no need for
            n_tasks = -(-self._n_nodes // NODES_PER_TASK)
            self._thread_pool.run(add_by_lists(add.record), n_tasks, self._n_threads)
        elif self._is_in_view:
            self._add_to_all()
            return
        for scored in to_sweep:
            for job, n_tasks in self._laid_out(*scored):
                self._thread_pool.run(job, n_tasks, self._n_threads)

    def _laid_out(
        self, codes: BinnedMatrix, scores: np.ndarray, whole: tuple[Job, Job, int]
    ) -> Iterator[tuple[Job, int]]:
        """For each stretch of the rows, the job that adds the finished tree, and its tasks."""
        scorings: Iterable[tuple[Job, Job, int]] = (whole,)
        if codes.window is not None:
            features = self._growth.nodes[FEATURE : self._n_nodes * NODE_FIELDS : NODE_FIELDS]
            # Rows that walk on from a leaf read the first line.
            stretches = codes.stretches(np.unique(np.append(features[features != LEAF], 0)))
            scorings = (self._scoring(stretch, scores) for stretch in stretches)
        for lay_out, add, n_tasks in scorings:
            lay_out()
            yield add, n_tasks

    def _scoring(self, stretch: Stretch, scores: np.ndarray) -> tuple[Job, Job, int]:
        job = Record(
            Scoring(
                self._record, self._layout, Record(stretch), scores, self._leaves, self._scratch
            )
        )
        n_tasks = -(-(stretch.end - stretch.begin) // self._growth.rows_per_task)
        return lay_out_tree(job), add_to_scores(job), n_tasks
