"""Finding the best candidates in histograms, and splitting the frontier."""

import math
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.boosting import Sample, TreeParameters
from gpuensemble.backends.rules import best_first, record, splits
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.record import Candidate, Node, Tree
from gpuensemble.backends.rules.sampling import DRAW_MASK, draw
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS, UNRANKED


class BestSplit(NamedTuple):
    score: float
    candidate: Candidate
    bitsets: list[int]


class SplitFinder:
    """Scores every candidate of some nodes in the columns of a tree's sample."""

    def __init__(self, backend: Backend, tree: Tree, params: TreeParameters, sample: Sample):
        self.backend, self.tree, self.sample = backend, tree, sample
        self.metadata = params.feature_metadata[sample.columns]
        self.is_categorical = self.metadata[:, record.IS_CATEGORICAL] != 0

    def best_splits(self, nodes: range, histograms: Array) -> list[BestSplit]:
        xp, backend, n_bins = self.backend.xp, self.backend, histograms.shape[2]
        if self.is_categorical.any():
            histograms, ranks = self._by_rank(histograms)
        running = xp.cumulative_sum(histograms, axis=2)
        # Axes: node, column, low, high, statistic. Their order is the order of the tie-break.
        left = running[:, :, None, ...]
        if xp.any(histograms[:, :, MISSING_BIN, 1]):  # or else low = 1 repeats low = 0
            left = xp.concat([left, left - histograms[:, :, None, :1, :]], axis=2)
        scores = self._scores(nodes, left, running[:, :1, None, -1:, :])
        best = backend.to_host(xp.argmax(xp.reshape(scores, (len(nodes), -1)), axis=1))
        found = []
        for i, place in enumerate(best.tolist()):
            side, high = divmod(place, n_bins)
            position, low = divmod(side, left.shape[2])
            candidate = Candidate(column=int(self.sample.columns[position]), low=low, high=high)
            candidate.left_gradient = int(left[i, position, low, high, 0])
            candidate.left_hessian = int(left[i, position, low, high, 1])
            candidate.missing_hessian = int(histograms[i, position, MISSING_BIN, 1])
            bitsets = []
            if self.is_categorical[position]:
                rank = np.pad(backend.to_host(ranks[i, position, :]), (0, N_BINS - n_bins))
                members = np.concatenate([rank > 0, (rank > 0) & (rank <= high)])
                bitsets = np.packbits(members, bitorder="little").view("<i8").tolist()
            found.append(BestSplit(float(scores[i, position, low, high]), candidate, bitsets))
        return found

    def _by_rank(self, histograms: Array) -> tuple[Array, Array]:
        """The histograms with categorical columns in the order of ranks, and each bin's rank."""
        xp, backend, penalties = self.backend.xp, self.backend, self.tree.penalties
        total = xp.sum(histograms, axis=2, keepdims=True)
        sums = histograms[..., 0], histograms[..., 1], total[..., 0], total[..., 1]
        evidence = xp.sum(splits.category_evidence(*sums, penalties), axis=2, keepdims=True)
        key = splits.category_key(*sums, penalties.category_smoothing, 1.0)
        key = xp.where(evidence > 0, key, UNRANKED)
        key[..., MISSING_BIN] = UNRANKED
        rank = xp.argsort(xp.argsort(key, axis=2, stable=True), axis=2) + 1
        rank = xp.where(key == UNRANKED, MISSING_BIN, rank)
        cells = xp.reshape(xp.arange(math.prod(key.shape), device=backend.device), key.shape)
        is_categorical = backend.from_host(self.is_categorical[:, None])
        places = xp.reshape(xp.where(is_categorical, cells[..., :1] + rank, cells), (-1,))
        moved = sum_by_key(places, xp.reshape(histograms, (-1, 2)), places.shape[0])
        return xp.reshape(moved, histograms.shape), rank

    def _scores(self, nodes: range, left: Array, total: Array) -> Array:
        tree, params, from_host = self.tree, self.tree.params, self.backend.from_host
        sums = [to_float(part[..., statistic]) for part in (left, total) for statistic in (0, 1)]
        if params.is_monotone:
            bounds = np.array([(tree.nodes[node].lower, tree.nodes[node].upper) for node in nodes])
            lower, upper = (from_host(end[:, None, None, None]) for end in bounds.T)
            direction = from_host(self.metadata[:, record.DIRECTION, None, None] * 1.0)
            scores = splits.monotone_gain(*(*sums, tree.penalties, lower, upper, direction))
        else:
            scores = splits.split_score(*(*sums, tree.penalties))
        if params.count_bits:
            counting = params.count_bits, params.min_rows, params.count_by_hessian
            scores = splits.with_enough_rows(scores, left[..., 1], total[..., 1], *counting)
        allowed = from_host(self._allowed_columns(nodes))
        return self.backend.xp.where(allowed[:, :, None, None], scores, splits.NO_SPLIT)

    def _allowed_columns(self, nodes: range) -> np.ndarray:
        """`may_try`, of shape (n_nodes, columns of the sample)."""
        tree, features, own = self.tree, self.sample.features, self.tree.nodes[nodes.start :]
        is_drawn = np.ones((len(nodes), len(features)), dtype=np.bool_)
        for stage in range(record.N_STAGES):
            n_kept = record.n_drawn(tree.params, stage + 1)
            if n_kept < record.n_drawn(tree.params, stage):
                keys = np.array([[record.stage_key(node, stage)] for node in own[: len(nodes)]])
                draws = np.where(is_drawn, draw(keys, features), DRAW_MASK)
                cutoffs = np.sort(draws)[:, n_kept - 1]
                is_drawn = draws <= cutoffs[:, None]
                for node, cutoff in zip(own, cutoffs.tolist(), strict=False):
                    node.cutoffs[stage] = cutoff
        if tree.n_words == 0:  # all that is left of the rule is its draws, which have been made
            return is_drawn[:, features.searchsorted(self.metadata[:, record.SOURCE])]
        columns = self.sample.columns.tolist()
        return np.array([[record.may_try(tree, node, c) for c in columns] for node in nodes])


def split_frontier(tree: Tree, frontier: range, found: list[BestSplit]) -> range:
    """Split the nodes that are worth it, and return their children."""
    nodes = tree.nodes
    for node, best in zip(frontier, found, strict=True):
        record.write_gain(tree, nodes[node], best.score)
    if tree.params.max_leaves:
        best_first.choose_best_first(nodes, [0] * len(nodes), tree.params.max_leaves)
    for node, best in zip(frontier, found, strict=True):
        if nodes[node].gain != record.NO_GAIN:
            nodes += Node(), Node()
            tree.interactions.extend([0] * (2 * tree.n_words))
            record.split_node(tree, node, len(nodes) - 2, best.candidate, best.bitsets)
    return range(frontier.stop, len(nodes))
