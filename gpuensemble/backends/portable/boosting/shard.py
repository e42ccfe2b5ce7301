"""The workspace of one shard among several. `protocol.shards` says what they exchange."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.boosting.histogram import BATCH_SIZE
from gpuensemble.backends.portable.boosting.workspace import PortableBoosting
from gpuensemble.backends.protocol.boosting import Sample
from gpuensemble.backends.protocol.shards import NO_NODE, Shard, nodes_to_sum
from gpuensemble.backends.rules.splits import N_BINS


class PortableShard(PortableBoosting):
    def __init__(self, shard: Shard, *arguments: Array) -> None:
        super().__init__(*arguments)
        self.shard, self.rows = shard, self.backend.from_host(shard.rows)
        self.n_bins = N_BINS  # this shard's rows need not reach the last bin
        self.n_kept = shard.agree_on_kept(BATCH_SIZE // (self.params.n_tree_columns * N_BINS))

    def _add_over_shards(self, sums: np.ndarray) -> np.ndarray:
        return self.shard.sum(sums)

    def init_root(self, output: int, sample: Sample) -> None:
        super().init_root(output, sample)
        self.exists = np.arange(N_BINS) < self.shard.n_bins[sample.columns, None]
        self.parents = range(0)
        self.histograms = np.empty(0, dtype=np.int64)  # the frontier's, over all shards

    def find_splits(self) -> None:
        frontier, above, batch = self.frontier, self.histograms, max(self.n_kept, 1)
        self.histograms = histograms = self.backend.to_host(super()._histograms(frontier))
        summed = nodes_to_sum(self.tree.node_array(), self.parents, frontier, self.n_kept)
        for begin in range(0, len(summed), batch):
            places = summed[begin : begin + batch, 0]
            own = histograms[places]
            own[:, self.exists] = self.shard.sum(own[:, self.exists])
            histograms[places] = own
        for place, parent in summed[summed[:, 1] != NO_NODE]:
            histograms[place ^ 1] = above[parent] - histograms[place]
        if frontier.start == 0:
            root = self.tree.nodes[0]
            root.gradient, root.hessian = histograms[0, 0].sum(axis=0).tolist()
        self.parents = frontier
        super().find_splits()

    def _histograms(self, nodes: range) -> Array:
        first = nodes.start - self.frontier.start
        return self.backend.from_host(self.histograms[first : first + len(nodes)])
