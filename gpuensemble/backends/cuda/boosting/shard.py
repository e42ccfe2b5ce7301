"""The search of one shard among several. `protocol.shards` says what they exchange.

The host waits at each level, since the sums travel through its memory.
"""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.binning.encode import BIN_CELLS, BLOCK_CELLS, BLOCK_COLUMNS
from gpuensemble.backends.cuda.boosting.dense import DenseSearch
from gpuensemble.backends.cuda.boosting.state import Candidates, Pool, State, Tree
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.splits import N_BINS


class ShardSearch(DenseSearch):
    def __init__(self, shard: Shard, *arguments: Array) -> None:
        self._shard = shard
        super().__init__(*arguments)

    def _count_kept(self, n_rows: int) -> int:
        return self._shard.agree_on_kept(super()._count_kept(self._shard.n_rows))

    def _make_pool(self) -> Pool:
        return super()._make_pool()._replace(is_shared=True)

    def _most_fused_rows(self) -> int:
        return 0

    def bind(self, tree: Tree, candidates: Candidates) -> None:
        super().bind(tree, candidates)
        self._state = tree.state

    def use_columns(self, columns: np.ndarray) -> None:
        """Also find the cell of a histogram that each word of a message is, and the reverse."""
        super().use_columns(columns)
        positions, bins = np.nonzero(np.arange(N_BINS) < self._shard.n_bins[columns, None])
        blocks, lanes = np.divmod(positions, BLOCK_COLUMNS)
        gradients = blocks * BLOCK_CELLS + bins * BIN_CELLS + lanes
        cells = np.stack([gradients, gradients + BLOCK_COLUMNS], axis=1).reshape(-1)
        # The cells that no word is for take a zero, which is put after the last word.
        words = np.full(self._blocks.n_blocks * BLOCK_CELLS, len(cells))
        words[cells] = np.arange(len(cells))
        self._cells, self._words = self._gpu.upload(cells), self._gpu.upload(words)

    def find_candidates(self, level: int, n_summed: int) -> None:
        state = self._gpu.download(self._state.words).view(State.dtype)[0]
        n_summed = int(state["stop"] - state["first"] - state["n_derived"])
        for first_summed in range(0, n_summed, self._pool.batch_size):
            self._sum_histograms(level, first_summed)
            self._add_over_shards(min(self._pool.batch_size, n_summed - first_summed))
            self._scan_histograms(level, first_summed)

    def _add_over_shards(self, n_summed: int) -> None:
        gpu, xp, n_cells = self._gpu, self._gpu.xp, n_summed * self._words.shape[0]
        summed = xp.reshape(self._pool.summed[:n_cells], (n_summed, -1))
        total = gpu.upload(self._shard.sum(gpu.download(xp.take(summed, self._cells, axis=1))))
        padded = xp.concat([total, xp.zeros_like(total[:, :1])], axis=1)
        self._pool.summed[:n_cells] = xp.reshape(xp.take(padded, self._words, axis=1), (-1,))
