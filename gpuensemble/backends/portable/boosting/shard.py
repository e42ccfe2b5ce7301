"""The workspace of one shard among several. `backends.shards` says what they exchange."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.boosting.workspace import BATCH_SIZE, PortableBoosting
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.boosting import Objective, Sample, TreeParameters
from gpuensemble.backends.protocol.shards import NO_NODE, Shard, builds
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.splits import N_BINS


class PortableShard(PortableBoosting):
    def __init__(
        self,
        backend: Backend,
        codes: Array,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: tuple[Array, Array] | None,
        shard: Shard,
    ) -> None:
        super().__init__(backend, codes, raw, objective, params, validation)
        self.shard, self.rows = shard, backend.from_host(shard.rows)
        self.n_bins = N_BINS  # this shard's rows need not reach the last bin
        self.n_kept = shard.agree_on_kept(BATCH_SIZE // (params.n_tree_columns * N_BINS))

    def _add_over_shards(self, sums: np.ndarray) -> np.ndarray:
        return self.shard.sum(sums)

    def init_root(self, output: int, sample: Sample) -> None:
        super().init_root(output, sample)
        self.parents = range(0)
        # (nodes of the frontier, columns of the sample, N_BINS, 2), over all shards.
        self.histograms = np.empty(0, dtype=np.int64)

    def find_splits(self) -> None:
        frontier, columns, above = self.frontier, self.sample.columns, self.histograms
        self.histograms = histograms = self.backend.to_host(super()._sums(frontier))
        exists = np.arange(N_BINS) < self.shard.n_bins[columns, None]
        nodes = np.array(self.nodes, np.int64)
        lines, batch = builds(nodes, self.parents, frontier, self.n_kept), max(self.n_kept, 1)
        for begin in range(0, len(lines), batch):
            places = lines[begin : begin + batch, 0]
            built = histograms[places]
            built[:, exists] = self.shard.sum(built[:, exists])
            histograms[places] = built
        for place, parent in lines[lines[:, 1] != NO_NODE]:
            histograms[place ^ 1] = above[parent] - histograms[place]
        if frontier.start == 0:
            totals = histograms[0, 0].sum(axis=0).tolist()
            self.nodes[record.GRADIENT], self.nodes[record.HESSIAN] = totals
        self.parents = frontier
        super().find_splits()

    def _sums(self, nodes: range) -> Array:
        first = nodes.start - self.frontier.start
        return self.backend.from_host(self.histograms[first : first + len(nodes)])
