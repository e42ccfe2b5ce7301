"""The search of one shard among several. `backends.shards` says what they exchange.

The host waits at each level, since the sums travel through its memory.
"""

import numpy as np

from gpuensemble.backends.cuda.binning.encode import TILE_COLUMNS, ColumnCodes
from gpuensemble.backends.cuda.binning.streamed import Room
from gpuensemble.backends.cuda.boosting import state as frontier
from gpuensemble.backends.cuda.boosting.candidates import Candidates
from gpuensemble.backends.cuda.boosting.dense import DenseSearch
from gpuensemble.backends.cuda.boosting.gradients import Statistics
from gpuensemble.backends.cuda.boosting.grower import Shape
from gpuensemble.backends.cuda.boosting.state import BIN_CELLS, TILE_CELLS, Plan, Pool, Tree
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.splits import N_BINS


class ShardSearch(DenseSearch):
    def __init__(
        self,
        gpu: Gpu,
        codes: ColumnCodes,
        statistics: Statistics,
        shape: Shape,
        room: Room,
        shard: Shard,
    ) -> None:
        self._shard = shard
        super().__init__(gpu, codes, statistics, shape, room)

    def _count_kept(self, n_rows: int) -> int:
        return self._shard.agree_on_kept(super()._count_kept(self._shard.n_rows))

    def _make_pool(self) -> Pool:
        return super()._make_pool()._replace(is_shared=True)

    def _most_fused_rows(self) -> int:
        return 0

    def bind(self, tree: Tree, plan: Plan, candidates: Candidates) -> None:
        super().bind(tree, plan, candidates)
        self._state = tree.state

    def use_columns(self, columns: np.ndarray) -> None:
        """Also find the cell of a histogram that each word of a message is, and the reverse."""
        super().use_columns(columns)
        positions, codes = np.nonzero(np.arange(N_BINS) < self._shard.n_bins[columns, None])
        tiles, lanes = np.divmod(positions, TILE_COLUMNS)
        gradients = tiles * TILE_CELLS + codes * BIN_CELLS + lanes
        cells = np.stack([gradients, gradients + TILE_COLUMNS], axis=1).reshape(-1)
        # The cells that no word is for take a zero, which is put after the last word.
        words = np.full(self._tiles.n_tiles * TILE_CELLS, len(cells))
        words[cells] = np.arange(len(cells))
        self._cells, self._words = self._gpu.upload(cells), self._gpu.upload(words)

    def find_candidates(self, level: int, n_builds: int) -> None:
        state = self._gpu.download(self._state).tolist()
        n_builds = state[frontier.STOP] - state[frontier.START] - state[frontier.N_DERIVED]
        for first_build in range(0, n_builds, self._pool.batch_size):
            self._sum_histograms(level, first_build)
            self._add_over_shards(min(self._pool.batch_size, n_builds - first_build))
            self._scan_histograms(level, first_build)

    def _add_over_shards(self, n_builds: int) -> None:
        gpu, xp, n_cells = self._gpu, self._gpu.xp, n_builds * self._words.shape[0]
        built = xp.reshape(self._pool.built[:n_cells], (n_builds, -1))
        total = gpu.upload(self._shard.sum(gpu.download(xp.take(built, self._cells, axis=1))))
        padded = xp.concat([total, xp.zeros_like(total[:, :1])], axis=1)
        self._pool.built[:n_cells] = xp.reshape(xp.take(padded, self._words, axis=1), (-1,))
