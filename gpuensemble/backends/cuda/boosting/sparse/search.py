"""The host's side of searching a sparse matrix."""

import numpy as np

from gpuensemble.backends.cuda.binning.sparse import SparseCodes
from gpuensemble.backends.cuda.boosting.candidates import Candidates
from gpuensemble.backends.cuda.boosting.gradients import Statistics
from gpuensemble.backends.cuda.boosting.grower import Shape
from gpuensemble.backends.cuda.boosting.screen import SCREEN_FIELDS
from gpuensemble.backends.cuda.boosting.sparse import entries, scan
from gpuensemble.backends.cuda.boosting.sparse.entries import Entries, Move, RowStates
from gpuensemble.backends.cuda.boosting.state import Plan, Tree
from gpuensemble.backends.cuda.runtime.buffers import empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import WARP
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.cuda.runtime.threads import CHUNK_ROWS

# A node's bounds among the entries are int32.
MAX_ENTRIES = (1 << 31) - 1


class SparseSearch:
    """A `Search`. Even and odd levels have a list of entries each."""

    n_groups = 1
    n_kept = 0

    def __init__(self, gpu: Gpu, codes: SparseCodes, statistics: Statistics, shape: Shape) -> None:
        self._gpu, self._codes, self._statistics, self._shape = gpu, codes, statistics, shape
        self._n_entries = n_entries = codes.bins.shape[0]
        if n_entries > MAX_ENTRIES:
            raise ValueError(
                f"X has {n_entries:,} stored entries; a fit on CUDA takes at most {MAX_ENTRIES:,}."
            )
        keys = empty(gpu, n_entries, "int64")
        launch_over(gpu, entries.write_entry_keys, n_entries, codes, keys)()
        keys = gpu.xp.sort(keys, stable=False)
        whole = Entries(keys, gpu.upload(np.array([n_entries], dtype=np.int64)))
        self._lists = even, odd = [
            Entries(empty(gpu, n_entries, "int64"), empty(gpu, 1, "int64")) for _ in range(2)
        ]
        self._rows = RowStates(
            empty(gpu, codes.n_rows, "int32"), empty(gpu, 2 * codes.n_rows, "int64")
        )
        self._in_tree = empty(gpu, codes.n_columns, "bool")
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

    def bind(self, tree: Tree, plan: Plan, candidates: Candidates) -> None:
        gpu, codes, rows, options = self._gpu, self._codes, self._rows, self._shape.options
        n_lanes = self._running.n_chunks * WARP
        self._round_rows = launch_over(
            gpu, entries.round_rows, codes.n_rows, tree, plan, rows, self._statistics
        )
        self._step_rows = launch_over(gpu, entries.step_rows, codes.n_rows, tree, rows, codes)
        *self._to_level, self._to_root = (
            [
                launch_over(gpu, entries.count_sides, n_lanes, tree, rows, move),
                launch_over(gpu, entries.move_entries, n_lanes, tree, rows, move),
            ]
            for move in self._moves
        )
        best = zeros(gpu, candidates.width * scan.BEST_FIELDS, "int64")
        screens = empty(gpu, candidates.width * SCREEN_FIELDS, "int32")
        buffers = codes.zero_bins, self._running, self._score_bits, best, screens
        levels = [scan.Level(tree, plan, candidates, rows, own, *buffers) for own in self._lists]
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
        in_tree = np.zeros(self._codes.n_columns, dtype=np.bool_)
        in_tree[columns] = True
        self._in_tree[...] = self._gpu.upload(in_tree)

    def fill_root(self, output: int, row_key: int) -> None:
        self._round_rows(output, row_key)
        self._run(self._to_root)

    def find_candidates(self, level: int, n_builds: int) -> None:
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
