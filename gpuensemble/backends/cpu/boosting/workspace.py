"""What the CPU's workspaces for dense and for sparse data share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.columns import BLOCK
from gpuensemble.backends.cpu.boosting import nodes as levels
from gpuensemble.backends.cpu.boosting import root
from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.gradients import Gradients, gradient_job
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import Step, ThreadPool
from gpuensemble.backends.protocol.boosting import GrownTree, Objective, Sample, TreeParameters
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.fixed_point import LOSS_LOW_BITS
from gpuensemble.backends.rules.ops import where
from gpuensemble.backends.rules.record import FLOAT_FIELDS, NODE_FIELDS
from gpuensemble.backends.rules.sampling import DRAW_RANGE, is_sampled

# Work per tree, in cells and bins, that keeps one more thread busy.
CELLS_PER_THREAD = 40_000


class Hiding(NamedTuple):
    leaves: np.ndarray
    row_numbers: np.ndarray
    key: int
    threshold: int


@Kernel
def hide_unsampled(job: Hiding, task: int, thread: int) -> int:
    for row in range(len(job.leaves)):
        is_in = is_sampled(job.key, root.number_of(job.row_numbers, row), job.threshold)
        put(job.leaves, row, where(is_in, get(job.leaves, row), -1))
    return 0


class CpuBoosting:
    """All of a BoostingWorkspace but searching, partitioning and finding rows' leaves."""

    def __init__(
        self,
        thread_pool: ThreadPool,
        objective: Objective,
        params: TreeParameters,
        n_cells: int,
        n_tiles: int,
    ) -> None:
        n_rows = objective.scores.shape[1]
        self._thread_pool, self._params = thread_pool, params
        self._n_threads = thread_pool.at_most(n_cells // CELLS_PER_THREAD)
        blocks_per_task = -(-n_rows // (BLOCK * self._n_threads * 4))
        rows_per_task = BLOCK * min(max(blocks_per_task, 8), 64)
        self._n_row_tasks = -(-n_rows // rows_per_task)

        self._gradients = gradient_job(objective, self._n_threads, rows_per_task)
        gradients = self._gradients.record.fields
        self._growth = _allocate(gradients, objective, params, n_tiles, *self._numbering(n_rows))
        self._record = packed = Record(self._growth)
        self._open_root = root.open_root(packed)
        self._take_gradients = self._chain(Step(self._gradients, self._n_row_tasks))
        self._init_root = self._chain(
            Step(root.choose_units(packed)),
            Step(root.round_statistics(packed), self._n_row_tasks),
            Step(self._open_root),
        )
        splitting = [levels.take_best_candidates, levels.split_frontier]
        finishing = [levels.write_values]
        if params.max_leaves:
            splitting.insert(1, levels.limit_leaves)
            finishing.insert(0, levels.drop_unchosen)
        self._split, self._finish = (
            thread_pool.chain(1, *(Step(kernel(packed)) for kernel in kernels))
            for kernels in (splitting, finishing)
        )
        self._kept: list[GrownTree] = []
        self._losses: list[int] = []

    def _chain(self, *steps: Step) -> Callable[[], int]:
        return self._thread_pool.chain(self._n_threads, *steps)

    def take_gradients(self) -> None:
        self._take_gradients()
        parts = self._gradients.record.fields.loss
        self._add_over_shards(self._growth.counts, parts)
        self._losses.append(sum((line[0] << LOSS_LOW_BITS) + line[1] for line in parts.tolist()))
        parts.fill(0)

    def init_root(self, output: int, sample: Sample) -> None:
        state = self._growth.state
        state[g.OUTPUT] = self._output = output
        state[g.ROW_KEY] = sample.row_key
        state[g.ROOT_KEY] = sample.root_key
        self._growth.features[:] = sample.features
        self._init_root()

    def split(self) -> bool:
        return self._split() > 0

    def finish_tree(self) -> None:
        self._n_nodes = self._finish()

    def current_tree(self) -> GrownTree:
        growth, n = self._growth, self._n_nodes
        nodes = growth.nodes[: n * NODE_FIELDS].reshape(n, NODE_FIELDS).copy()
        gains = growth.floats[record.GAIN : n * FLOAT_FIELDS : FLOAT_FIELDS].copy()
        return GrownTree(nodes, gains, growth.values[:n, 0].copy(), growth.terms.copy())

    def leaves(self) -> np.ndarray:
        leaves, threshold = self._find_leaves(), self._params.row_threshold
        if threshold < DRAW_RANGE:
            numbers, key = self._growth.row_numbers, self._growth.state[g.ROW_KEY]
            hide_unsampled(Record(Hiding(leaves, numbers, key, threshold)))()
        return leaves

    def keep_tree(self, values: np.ndarray | None) -> None:
        if values is not None:
            self._growth.values[: len(values), 0] = values
        self._kept.append(self.current_tree())
        self._add_to_scores()

    def trees(self) -> list[GrownTree]:
        return self._kept

    def losses(self) -> list[int]:
        return self._losses

    def _numbering(self, n_rows: int) -> tuple[np.ndarray, int]:
        """`row_numbers` and `n_rows` for `Growth`."""
        return np.empty(0, dtype=np.int64), n_rows

    def _add_over_shards(self, counts: np.ndarray, loss: np.ndarray) -> None:
        """Add what other shards have counted to these arrays of `Gradients`."""

    def _find_leaves(self) -> np.ndarray:
        raise NotImplementedError

    def _add_to_scores(self) -> None:
        raise NotImplementedError


def _allocate(
    gradients: Gradients,
    objective: Objective,
    params: TreeParameters,
    n_tiles: int,
    row_numbers: np.ndarray,
    n_all_rows: int,
) -> g.Growth:
    """Buffers for the largest tree possible. Pages that no node reaches are never touched."""
    n_rows, n_threads = objective.scores.shape[1], len(gradients.counts)
    n_leaves = min(1 << min(params.max_depth, 62), n_all_rows)
    n_searched = min(1 << min(params.max_depth - 1, 62), n_all_rows)
    if params.max_leaves:
        n_leaves = min(n_leaves, params.max_leaves * min(params.max_leaves, params.max_depth))
        n_searched = min(n_searched, 2 * params.max_leaves)
    n_nodes, n_words = 2 * n_leaves, params.feature_metadata.shape[1] - record.GROUPS

    def words(*shape: int) -> np.ndarray:
        return np.empty(shape, dtype=np.int64)

    return g.Growth(
        state=buffers.zeros((g.STATE_WORDS,), np.int64),
        penalties=params.penalties,
        terms=np.empty(record.PENALTY_FIELDS),
        nodes=words(n_nodes * NODE_FIELDS),
        floats=np.empty(n_nodes * FLOAT_FIELDS),
        feature_metadata=params.feature_metadata.ravel(),
        groups=words(n_nodes * n_words),
        n_words=n_words,
        values=np.empty((n_nodes, 1)),
        heap=words(min(params.max_leaves, n_nodes)),
        places=words(n_nodes, g.PLACE_FIELDS),
        max_depth=params.max_depth,
        max_leaves=params.max_leaves,
        min_rows=params.min_rows,
        count_bits=params.count_bits,
        row_threshold=params.row_threshold,
        n_node_features=params.n_node_features,
        extra_bits=objective.extra_bits,
        n_threads=n_threads,
        rows_per_task=gradients.rows_per_task,
        n_rows=n_all_rows,
        row_numbers=row_numbers,
        statistics=gradients.statistics,
        hessians=words(n_rows),
        counts=gradients.counts,
        repeats=gradients.repeats,
        max_repeats=int(gradients.repeats.max(initial=1)),
        rows=buffers.empty((2, n_rows + g.PREFETCH_ROWS), np.uint32),
        row_scratch=buffers.empty((n_threads, 3, g.PARTITION_ROWS + g.ROW_LANES), np.uint32),
        features=words(params.n_tree_features),
        draws=np.empty(params.n_tree_features, dtype=np.uint32),
        cutoffs=words(n_searched),
        scores=np.empty((n_searched, n_tiles)),
        candidates=words(n_searched, n_tiles, g.CANDIDATE_FIELDS),
    )
