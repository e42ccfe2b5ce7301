"""The workspace for dense data: its buffers, and adding a finished tree to the scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu import memory, scoring
from gpuensemble.backends.cpu.boosting import growth as g
from gpuensemble.backends.cpu.boosting import partition, scanning, search
from gpuensemble.backends.cpu.boosting.histograms import STRIP_WORDS
from gpuensemble.backends.cpu.boosting.tiles import LANES, MAX_STRIPS, Tiler
from gpuensemble.backends.cpu.boosting.workspace import CpuBoosting
from gpuensemble.backends.cpu.encoding import Codes
from gpuensemble.backends.cpu.intrinsics import get, put
from gpuensemble.backends.cpu.jit import Kernel
from gpuensemble.backends.cpu.records import Record
from gpuensemble.backends.cpu.scoring import add_tree, find_leaves, pack_leaf, pack_test, plan_sweep
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.protocol import Limits, Objective, Sample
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
from gpuensemble.backends.rules.splits import LEAF, N_BINS

# Kept histograms may take this many bytes, or two for each cell of X if that is more.
POOL_BYTES = 128 << 20


class Scoring(NamedTuple):
    growth: Any
    layout: Any
    columns: np.ndarray
    raw: np.ndarray
    leaves: np.ndarray
    scratch: np.ndarray


@Kernel
def lay_out_tree(job: Scoring, task: int, thread: int) -> int:
    w, layout = job.growth, job.layout
    layout.start[1] = w.state[g.STOP]
    for node in range(w.state[g.STOP]):
        record = w.nodes[node * NODE_FIELDS :]
        low, high = record[LOW], record[HIGH]
        if high == BY_SET:
            low, high = scoring.SET_LOW, scoring.SET_HIGH
        test = pack_test(record[FEATURE], low, high, record[LEFT])
        layout.tests[node] = pack_leaf(node) if record[FEATURE] == LEAF else test
        if len(layout.set_at) > 0:
            layout.set_at[node] = node * NODE_FIELDS + SET
    plan_sweep(layout, 0)
    return 0


@Kernel
def add_to_scores(job: Scoring, task: int, thread: int) -> int:
    begin = task * job.growth.rows_per_task
    n_rows = minimum(job.growth.rows_per_task, job.raw.shape[1] - begin)
    raw = job.raw[job.growth.state[g.OUTPUT] :]
    add_tree(job.layout, 0, job.columns, begin, n_rows, raw, begin, job.scratch[thread])
    return 0


@Kernel
def write_leaves(job: Scoring, task: int, thread: int) -> int:
    begin = task * job.growth.rows_per_task
    n_rows = minimum(job.growth.rows_per_task, len(job.leaves) - begin)
    find_leaves(job.layout, 0, job.columns, begin, n_rows, job.scratch[thread])
    for i in range(n_rows):
        put(job.leaves, begin + i, get(job.scratch[thread], i))
    return 0


class DenseBoosting(CpuBoosting):
    def __init__(
        self,
        team: Team,
        codes: Codes,
        raw: np.ndarray,
        objective: Objective,
        limits: Limits,
        validation: tuple[Codes, np.ndarray] | None,
    ) -> None:
        self._tiler = Tiler(codes, limits.n_tree_columns)
        n_cells = (codes.n_rows + 4 * N_BINS) * limits.n_tree_columns
        super().__init__(team, objective, limits, n_cells, len(self._tiler.tiles.words))
        growth, has_sets = self._growth, limits.traits[:, IS_CATEGORICAL].any()
        dense = Record(self._allocate(codes))
        scan = scanning.scan_with_levels if has_sets else scanning.scan_strip
        scanner = scanning.make_scanner(self._record, codes.n_bins)
        self._bind_search(dense, scanner, scan)
        self._plan_partition = partition.plan_partition(dense)
        self._partition = partition.partition_piece(dense)

        n_nodes = len(growth.places)
        tests, set_at = np.empty(n_nodes, np.int64), np.empty(n_nodes * has_sets, np.int64)
        layout = Record(
            scoring.make_layout(np.array([0, n_nodes]), tests, growth.values, growth.nodes, set_at)
        )
        scratch = scoring.walk_scratch(self._n_threads, growth.rows_per_task)
        self._leaves = np.empty(codes.n_rows, dtype=np.int32)
        self._scorings = []
        for rows, scores in [(codes, raw)] if validation is None else [(codes, raw), validation]:
            record = Record(
                Scoring(self._record, layout, rows.columns, scores, self._leaves, scratch)
            )
            self._scorings.append((add_to_scores(record), -(-rows.n_rows // growth.rows_per_task)))
        self._lay_out = lay_out_tree(record)

    def _bind_search(self, dense: Record, scanner: Record, scan: Callable[..., Any]) -> None:
        self._plan_level = search.plan_level(dense)
        self._search = search.search_piece(Record(search.Search(dense, scanner, scan)))

    def _allocate(self, codes: Codes) -> g.Dense:
        n_threads, n_searched = self._n_threads, len(self._growth.cutoffs)
        slot_words = len(self._tiler.tiles.strip_bins) * STRIP_WORDS
        pool_bytes = max(POOL_BYTES, 2 * codes.n_rows * self._limits.n_tree_columns)
        n_slots = min(n_searched // 2, pool_bytes // (8 * slot_words))
        n_partials = 3 * n_threads * search.TASKS_PER_THREAD
        n_pieces = n_searched + max(n_partials, codes.n_rows // g.PARTITION_ROWS)
        return g.Dense(
            growth=self._record,
            tiles=self._tiler.record,
            pieces=np.empty((n_pieces, g.PIECE_FIELDS), dtype=np.int64),
            by_column=np.empty(len(codes.columns) + 1, dtype=np.int64),
            pool=memory.empty((n_slots, slot_words), np.int64),
            slot_is_taken=np.empty(n_slots, dtype=np.bool_),
            partials=memory.empty((n_partials, MAX_STRIPS * STRIP_WORDS), np.int64),
            n_arrived=np.zeros(n_partials, dtype=np.int64),
            own_histograms=memory.empty((n_threads, MAX_STRIPS * STRIP_WORDS), np.int64),
            accumulators=memory.zeros((n_threads, MAX_STRIPS * N_BINS * LANES), np.int64),
        )

    def plant(self, output: int, sample: Sample) -> None:
        self._tiler.select(self._team, sample.columns, self._n_threads)
        super().plant(output, sample)

    def find_splits(self) -> None:
        self._team.run(self._search, self._plan_level(), self._n_threads)

    def partition(self) -> None:
        self._team.run(self._partition, self._plan_partition(), self._n_threads)

    def _find_leaves(self) -> np.ndarray:
        self._lay_out()
        training, n_tasks = self._scorings[0]
        self._team.run(write_leaves(training.record), n_tasks, self._n_threads)
        return self._leaves

    def _add_to_scores(self) -> None:
        self._lay_out()
        for job, n_tasks in self._scorings:
            self._team.run(job, n_tasks, self._n_threads)
