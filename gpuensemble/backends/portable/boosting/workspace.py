"""The `BoostingWorkspace`. Rows stay on the device, and the nodes are recorded on the host.

A small first fit on the CPU runs here, and its time goes by the number of array operations. So they
take all columns at once, and the nodes hold Python's own numbers.
"""

from operator import attrgetter

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.boosting.gradients import round_statistics, take_statistics
from gpuensemble.backends.portable.boosting.histogram import BATCH_SIZE, sum_histograms
from gpuensemble.backends.portable.boosting.partition import descend
from gpuensemble.backends.portable.boosting.split import SplitFinder, split_frontier
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.boosting import GrownTree, Objective, Sample, TreeParameters
from gpuensemble.backends.rules.best_first import undo_unchosen
from gpuensemble.backends.rules.fixed_point import N_MAGNITUDES, join_loss
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.record import Node, step_of, write_root
from gpuensemble.backends.rules.sampling import is_sampled
from gpuensemble.backends.rules.splits import Penalties


class GrowingTree:
    """The rules' `Tree`, in lists."""

    def __init__(self, params: TreeParameters, n_words: int) -> None:
        self.params, self.n_words, self.penalties = params, n_words, Penalties()
        self.nodes, self.interactions = [Node()], [0] * n_words

    def node_array(self) -> np.ndarray:
        return np.array(list(map(attrgetter(*Node.dtype.names or ()), self.nodes)), Node.dtype)


class PortableBoosting:
    def __init__(
        self,
        backend: Backend,
        binned: Array,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: list[tuple[Array, Array]],
    ) -> None:
        self.backend, self.xp = backend, (xp := backend.xp)
        self.binned, self.objective, self.params = binned, objective, params
        self.rule_params = params.for_rules(np.ndarray.tolist)
        self.n_rows = binned.shape[0]
        self.n_bins = int(xp.max(binned)) + 1 if self.n_rows else 1
        self.rows = xp.arange(self.n_rows, device=backend.device)
        self.raws = [raw, *(own for _, own in validation)]
        if validation:  # they move through the tree behind the training rows
            self.binned = xp.concat([binned, *(rows for rows, _ in validation)])
        self.at_root = xp.zeros(self.binned.shape[0], dtype=xp.int64, device=backend.device)
        self.repeats = xp.ones_like(self.rows) if objective.repeats is None else objective.repeats
        self.kept: list[GrownTree] = []
        self.logged: list[int] = []

    def take_gradients(self) -> None:
        self.floats, sums = take_statistics(self.backend, self.objective, self.repeats)
        sums = self._add_over_shards(sums)
        self.counts = sums[:-2].reshape(-1, 2 * N_MAGNITUDES)
        self.logged.append(join_loss(*sums[-2:].tolist()))

    def _add_over_shards(self, sums: np.ndarray) -> np.ndarray:
        return sums

    def init_root(self, output: int, sample: Sample) -> None:
        xp, backend, counts = self.xp, self.backend, self.counts[output].tolist()
        self.output, self.tree = output, GrowingTree(self.rule_params, self.params.n_words)
        self.finder = SplitFinder(backend, self.tree, self.params, sample)
        floats, extra_bits = self.floats[output, ...], self.objective.extra_bits
        gradients, hessians = round_statistics(self.tree, floats, counts, extra_bits)
        self.in_sample = is_sampled(sample.row_key, self.rows, self.params.row_threshold)
        count = self.repeats * to_int(self.in_sample)
        self.statistics = xp.stack([gradients * count, hessians * count], axis=1)
        columns = backend.from_host(sample.columns)
        self.by_column = xp.take(self.binned, columns, axis=1)[: self.n_rows, :].T
        gradient, hessian = backend.to_host(xp.sum(self.statistics, axis=0)).tolist()
        write_root(self.tree, gradient, hessian, int(sample.root_key))
        self.frontier, self.node_of_row = range(1), self.at_root

    def find_splits(self) -> None:
        batch, self.found = max(BATCH_SIZE // (self.by_column.shape[0] * self.n_bins), 1), []
        for begin in range(0, len(self.frontier), batch):
            nodes = self.frontier[begin : begin + batch]
            self.found += self.finder.best_splits(nodes, self._histograms(nodes))

    def _histograms(self, nodes: range) -> Array:
        rows = self.statistics, self.node_of_row[: self.n_rows]
        return sum_histograms(self.backend, self.by_column, self.n_bins, *rows, nodes)

    def split(self) -> bool:
        self.frontier = split_frontier(self.tree, self.frontier, self.found)
        self.rows_are_at_leaves = not self.frontier
        return len(self.frontier) > 0

    def partition(self) -> None:
        self.node_of_row = descend(self.backend, self.tree.nodes, self.binned, self.node_of_row)
        self.rows_are_at_leaves = True

    def finish_tree(self) -> None:
        tree, penalties = self.tree, self.tree.penalties
        if self.params.max_leaves:
            del tree.nodes[undo_unchosen(tree.nodes) :]
            before, self.node_of_row = self.at_root - 1, self.at_root
            while self.xp.any(self.node_of_row != before):
                before = self.node_of_row
                self.partition()
        elif not self.rows_are_at_leaves:
            self.partition()
        nodes = tree.node_array()
        all_nodes = Node(**{name: nodes[name] for name in Node.dtype.names or ()})
        values = step_of(all_nodes, penalties) * penalties.learning_rate
        self.finished = GrownTree.of(nodes, values, penalties.gradient_unit, penalties.hessian_unit)

    def current_tree(self) -> GrownTree:
        return self.finished

    def leaves(self) -> Array:
        xp = self.xp
        return xp.astype(xp.where(self.in_sample, self.node_of_row[: self.n_rows], -1), xp.int32)

    def keep_tree(self, values: Array | None) -> None:
        own = self.finished.values if values is None else self.backend.to_host(values)
        self.kept.append(self.finished._replace(values=own))
        added, first = self.xp.take(self.backend.from_host(own), self.node_of_row), 0
        for raw in self.raws:
            raw[self.output, :] += added[first : first + raw.shape[1]]
            first += raw.shape[1]

    def trees(self) -> list[GrownTree]:
        return self.kept

    def losses(self) -> list[int]:
        return self.logged
