"""The CPU's workspace for boosting: its buffers, and the order of its kernels."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu import growth as g
from gpuensemble.backends.cpu import memory, planting, scoring, search
from gpuensemble.backends.cpu.encoding import BLOCK, Codes
from gpuensemble.backends.cpu.gradients import Gradients, gradient_job
from gpuensemble.backends.cpu.histograms import PREFETCH_ROWS, STRIP_WORDS
from gpuensemble.backends.cpu.jit import Kernel
from gpuensemble.backends.cpu.partition import (
    PARTITION_ROWS,
    ROW_LANES,
    partition_piece,
    split_frontier,
)
from gpuensemble.backends.cpu.records import Record
from gpuensemble.backends.cpu.scoring import add_tree, pack_leaf, pack_test, plan_sweep
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.cpu.tiles import LANES, MAX_STRIPS, Tiler
from gpuensemble.backends.protocol import GrownTree, Limits, Objective, Sample
from gpuensemble.backends.rules import splits
from gpuensemble.backends.rules.ops import minimum
from gpuensemble.backends.rules.splits import (
    FEATURE,
    HIGH,
    LEAF,
    LEFT,
    LOW,
    N_BINS,
    NODE_FIELDS,
    value_of_node,
)

# Work per tree, in cells and bins, that keeps one more thread busy.
CELLS_PER_THREAD = 40_000
# Kept histograms may take this many bytes, or two for each cell of X if that is more.
POOL_BYTES = 128 << 20


class Scoring(NamedTuple):
    state: np.ndarray
    nodes: np.ndarray
    terms: np.ndarray
    layout: Any
    columns: np.ndarray
    raw: np.ndarray
    scratch: np.ndarray
    rows_per_task: int


@Kernel
def lay_out_tree(job: Scoring, task: int, thread: int) -> int:
    layout, n_nodes = job.layout, job.state[g.STOP]
    layout.start[1] = n_nodes
    for node in range(n_nodes):
        record = job.nodes[node * NODE_FIELDS :]
        test = pack_test(record[FEATURE], record[LOW], record[HIGH], record[LEFT])
        layout.tests[node] = pack_leaf(node) if record[FEATURE] == LEAF else test
        layout.values[node, 0] = value_of_node(job.nodes, node, job.terms)
    plan_sweep(layout, 0)
    return n_nodes


@Kernel
def add_to_scores(job: Scoring, task: int, thread: int) -> int:
    begin = task * job.rows_per_task
    n_rows = minimum(job.rows_per_task, job.raw.shape[1] - begin)
    raw = job.raw[job.state[g.OUTPUT] :]
    add_tree(job.layout, 0, job.columns, begin, n_rows, raw, begin, job.scratch[thread])
    return 0


class CpuBoosting:
    def __init__(
        self,
        team: Team,
        codes: Codes,
        raw: np.ndarray,
        objective: Objective,
        limits: Limits,
        validation: tuple[Codes, np.ndarray] | None,
    ) -> None:
        n_rows = codes.n_rows
        self._team = team
        work = (n_rows + 4 * N_BINS) * limits.n_tree_columns
        self._n_threads = min(max(work // CELLS_PER_THREAD, 1), team.size)
        blocks_per_task = -(-n_rows // (BLOCK * self._n_threads * 4))
        rows_per_task = BLOCK * min(max(blocks_per_task, 8), 64)
        self._n_row_tasks = -(-n_rows // rows_per_task)

        self._tiler = Tiler(codes, limits.n_tree_columns)
        self._gradients = gradient_job(objective, raw, self._n_threads, rows_per_task)
        gradients = self._gradients.record.fields
        self._growth = growth = _allocate(
            self._tiler, gradients, objective, limits, self._n_threads
        )
        record = Record(growth)
        self._choose_units = planting.choose_units(record)
        self._round_statistics = planting.round_statistics(record)
        self._write_root = planting.write_root(record)
        self._plan_level = search.plan_level(record)
        self._search = search.search_piece(record)
        self._split = split_frontier(record)
        self._partition = partition_piece(record)

        n_nodes = len(growth.places)
        layout = scoring.make_layout(
            np.array([0, n_nodes]), np.empty(n_nodes, np.int64), np.empty((n_nodes, 1))
        )
        tree = growth.state, growth.nodes, growth.terms, Record(layout)
        scratch = scoring.walk_scratch(self._n_threads, rows_per_task)
        self._scorings = []
        for rows, scores in [(codes, raw)] if validation is None else [(codes, raw), validation]:
            record = Record(Scoring(*tree, rows.columns, scores, scratch, rows_per_task))
            self._scorings.append((add_to_scores(record), -(-rows.n_rows // rows_per_task)))
        self._lay_out = lay_out_tree(record)
        self._kept: list[GrownTree] = []

    def take_gradients(self) -> None:
        self._team.run(self._gradients, self._n_row_tasks, self._n_threads)

    def plant(self, output: int, sample: Sample) -> None:
        self._tiler.select(self._team, sample.columns, self._n_threads)
        state = self._growth.state
        state[g.OUTPUT] = output
        state[g.ROW_KEY] = sample.row_key
        state[g.ROOT_KEY] = sample.root_key
        self._choose_units()
        self._team.run(self._round_statistics, self._n_row_tasks, self._n_threads)
        self._write_root()

    def find_splits(self) -> None:
        self._team.run(self._search, self._plan_level(), self._n_threads)

    def split(self) -> bool:
        self._n_pieces = self._split()
        return self._n_pieces > 0

    def partition(self) -> None:
        self._team.run(self._partition, self._n_pieces, self._n_threads)

    def keep_tree(self) -> None:
        n_nodes = self._lay_out()
        for job, n_tasks in self._scorings:
            self._team.run(job, n_tasks, self._n_threads)
        nodes = self._growth.nodes[: n_nodes * NODE_FIELDS].reshape(n_nodes, NODE_FIELDS)
        self._kept.append(GrownTree(nodes.copy(), self._growth.terms.copy()))

    def trees(self) -> list[GrownTree]:
        return self._kept


def _allocate(
    tiler: Tiler,
    gradients: Gradients,
    objective: Objective,
    limits: Limits,
    n_threads: int,
) -> g.Growth:
    """Buffers for the largest tree possible. Pages that no node reaches are never touched."""
    n_rows = len(gradients.target)
    n_tiles, n_strips = len(tiler.tiles.words), len(tiler.tiles.strip_bins)
    n_leaves = min(1 << min(limits.max_depth, 62), n_rows)
    n_searched = min(1 << min(limits.max_depth - 1, 62), n_rows)
    pool_bytes = max(POOL_BYTES, 2 * n_rows * limits.n_tree_columns)
    n_slots = min(n_searched // 2, pool_bytes // (n_strips * STRIP_WORDS * 8))
    n_partials = 3 * n_threads * search.TASKS_PER_THREAD
    n_pieces = n_searched + max(n_partials, n_rows // PARTITION_ROWS)

    def words(*shape: int) -> np.ndarray:
        return memory.empty(shape, np.int64)

    return g.Growth(
        state=memory.zeros((g.STATE_WORDS,), np.int64),
        penalties=limits.penalties,
        terms=np.empty(splits.TERM_FIELDS),
        nodes=words(2 * n_leaves * NODE_FIELDS),
        places=words(2 * n_leaves, g.PLACE_FIELDS),
        max_depth=limits.max_depth,
        row_threshold=limits.row_threshold,
        n_node_columns=limits.n_node_columns,
        extra_bits=objective.extra_bits,
        n_threads=n_threads,
        rows_per_task=gradients.rows_per_task,
        tiles=tiler.record,
        statistics=gradients.statistics,
        hessians=np.empty(n_rows, dtype=np.int64),
        counts=gradients.counts,
        repeats=gradients.repeats,
        max_repeats=int(gradients.repeats.max(initial=1)),
        rows=memory.empty((2, n_rows + PREFETCH_ROWS), np.uint32),
        row_scratch=memory.empty((n_threads, 3, PARTITION_ROWS + ROW_LANES), np.uint32),
        pieces=words(n_pieces, g.PIECE_FIELDS),
        pool=words(n_slots, n_strips * STRIP_WORDS),
        slot_is_taken=np.empty(n_slots, dtype=np.bool_),
        partials=words(n_partials, MAX_STRIPS * STRIP_WORDS),
        n_arrived=np.zeros(n_partials, dtype=np.int64),
        own_histograms=words(n_threads, MAX_STRIPS * STRIP_WORDS),
        accumulators=memory.zeros((n_threads, MAX_STRIPS * N_BINS * LANES), np.int64),
        draws=np.empty(limits.n_tree_columns, dtype=np.uint32),
        by_feature=np.empty(len(tiler.tiles.columns) + 1, dtype=np.int64),
        cutoffs=words(n_searched),
        scores=np.empty((n_searched, n_tiles)),
        candidates=words(n_searched, n_tiles, g.CANDIDATE_FIELDS),
    )
