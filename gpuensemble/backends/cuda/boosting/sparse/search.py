"""The host's side of searching a sparse matrix."""

import numpy as np

from gpuensemble.backends.cuda.binning.sparse import SparseBins
from gpuensemble.backends.cuda.boosting.gradients import Statistics
from gpuensemble.backends.cuda.boosting.screen import SCREEN_FIELDS
from gpuensemble.backends.cuda.boosting.sparse import entries, scan
from gpuensemble.backends.cuda.boosting.sparse.entries import Entries, Move, RowStates
from gpuensemble.backends.cuda.boosting.state import Candidates, Tree, TreeShape
from gpuensemble.backends.cuda.runtime.buffers import StructArray, empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import WARP
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime.threads import CHUNK_ROWS

# A node's bounds among the entries are int32.
MAX_ENTRIES = (1 << 31) - 1


class SparseSearch:
    """As `DenseSearch`. Even and odd levels have a list of entries each."""

    n_groups = 1
    n_kept = 0

    def __init__(
        self, gpu: Gpu, binned: SparseBins, statistics: Statistics, shape: TreeShape
    ) -> None:
        self._gpu, self._binned, self._statistics, self._shape = gpu, binned, statistics, shape
        self._n_entries = n_entries = binned.bins.shape[0]
        if n_entries > MAX_ENTRIES:
            raise ValueError(
                f"X has {n_entries:,} stored entries; a fit on CUDA takes at most {MAX_ENTRIES:,}."
            )
        keys = empty(gpu, n_entries, "int64")
        launch_over(gpu, entries.write_entry_keys, n_entries, binned, keys)()
        keys = gpu.xp.sort(keys, stable=False)
        whole = Entries(keys, gpu.upload(np.array([n_entries], dtype=np.int64)))
        self._lists = even, odd = [
            Entries(empty(gpu, n_entries, "int64"), empty(gpu, 1, "int64")) for _ in range(2)
        ]
        self._rows = RowStates(
            empty(gpu, binned.n_rows, "int32"), empty(gpu, 2 * binned.n_rows, "int64")
        )
        self._in_tree = empty(gpu, binned.n_columns, "bool")
        self._score_bits = empty(gpu, n_entries, "int64")
        # Moving entries and summing them take turns with these two arrays.
        n_chunks = n_entries // CHUNK_ROWS + 1
        self._totals, self._before = (zeros(gpu, 1 + 2 * n_chunks, "int64") for _ in range(2))
        chunks = self._totals, self._before, n_chunks
        self._running = scan.Running(empty(gpu, 2 * (n_entries + 1), "int64"), *chunks)
        self._moves = [
            Move(odd, even, None, *chunks),
            Move(even, odd, None, *chunks),
            Move(whole, even, self._in_tree, *chunks),
        ]

    def bind(self, tree: Tree, candidates: Candidates) -> None:
        gpu, binned, rows, options = self._gpu, self._binned, self._rows, self._shape.options
        n_lanes = self._running.n_chunks * WARP
        self._round_rows = launch_over(
            gpu, entries.round_rows, binned.n_rows, tree, rows, self._statistics
        )
        self._step_rows = launch_over(gpu, entries.step_rows, binned.n_rows, tree, rows, binned)
        *self._to_level, self._to_root = (
            [
                launch_over(gpu, entries.count_sides, n_lanes, tree, rows, move),
                launch_over(gpu, entries.move_entries, n_lanes, tree, rows, move),
            ]
            for move in self._moves
        )
        best = StructArray(zeros(gpu, 2 * candidates.width, "int64"), scan.BestSoFar.dtype)
        screens = empty(gpu, candidates.width * SCREEN_FIELDS, "int32")
        buffers = binned.zero_bins, self._running, self._score_bits, best, screens
        levels = [scan.LevelScan(tree, candidates, rows, own, *buffers) for own in self._lists]
        self._searches = [
            [
                launch_over(gpu, scan.sum_entries, n_lanes, level, options),
                launch_over(gpu, scan.score_entries, self._n_entries, level, options),
                launch_over(gpu, scan.break_ties, self._n_entries, level, options),
                launch_over(gpu, scan.write_candidates, candidates.width, level),
            ]
            for level in levels
        ]

    def use_columns(self, columns: np.ndarray) -> None:
        in_tree = np.zeros(self._binned.n_columns, dtype=np.bool_)
        in_tree[columns] = True
        self._in_tree[...] = self._gpu.upload(in_tree)

    def fill_root(self, output: int, row_key: int) -> None:
        self._round_rows(output, row_key)
        self._run(self._to_root)

    def find_candidates(self, level: int, n_summed: int) -> None:
        self._run(self._searches[level % 2])

    def partition(self, level: int) -> None:
        self._step_rows()
        self._run(self._to_level[level % 2])

    def _run(self, launches: list[Launch]) -> None:
        """The first launch writes the chunks' totals, and the others read their cumulative sums."""
        launches[0]()
        self._before[...] = self._gpu.xp.cumulative_sum(self._totals)
        for launch in launches[1:]:
            launch()
