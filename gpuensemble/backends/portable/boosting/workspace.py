"""Growing boosted trees. Rows stay on the device; the nodes are recorded on the host.

A small first fit runs here (`cpu.startup`), and its time goes by the number of array
operations. So they take all columns at once, and the record is kept in Python's own numbers.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.boosting import GrownTree, Objective, Sample, TreeParameters
from gpuensemble.backends.rules import best_first, fixed_point, record, splits
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.record import FLOAT_FIELDS, NODE_FIELDS
from gpuensemble.backends.rules.sampling import draw, is_sampled
from gpuensemble.backends.rules.splits import N_BINS

# Cells, of histograms or of rows, that are held at once.
BATCH_SIZE = 1 << 20


class Candidate(NamedTuple):
    score: float
    details: tuple[int, ...]  # the arguments of `write_split` from `column` on
    sets: list[int] | None  # for `write_bitset`


class PortableBoosting:
    def __init__(
        self,
        backend: Backend,
        codes: Array,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: tuple[Array, Array] | None,
    ) -> None:
        self.backend = backend
        self.xp = xp = backend.xp
        self.codes, self.objective, self.params = codes, objective, params
        self.n_rows = codes.shape[0]
        self.n_bins = int(xp.max(codes)) + 1 if self.n_rows else 1
        self.rows = xp.arange(self.n_rows, device=backend.device)
        self.raws = [raw]
        if validation is not None:  # they move through the tree behind the training rows
            self.codes = xp.concat([codes, validation[0]])
            self.raws.append(validation[1])
        self.all_rows = xp.arange(self.codes.shape[0], device=backend.device)
        self.repeats = xp.ones_like(self.rows) if objective.repeats is None else objective.repeats
        self.feature_metadata, self.n_words = (
            params.feature_metadata.ravel(),
            params.feature_metadata.shape[1] - record.GROUPS,
        )
        self.has_categories = bool(params.feature_metadata[:, record.IS_CATEGORICAL].any())
        self.kept: list[GrownTree] = []
        self.logged: list[int] = []

    def take_gradients(self) -> None:
        xp, objective, loss = self.xp, self.objective, self.objective.loss
        target = to_float(objective.target)
        if loss.inverse_link is None:
            prediction = self.backend.softmax(objective.scores)
            classes = to_float(xp.arange(prediction.shape[0], device=self.backend.device))
            target = to_float(target == classes[:, None])
        else:
            prediction = loss.inverse_link(objective.scores)
        at = prediction, target, objective.parameters[:, None]
        weight = 1.0 if objective.weights is None else objective.weights
        self.gradients = fixed_point.to_statistic(
            loss.gradient(*at), weight * objective.gradient_factor
        )
        self.hessians = fixed_point.to_statistic(
            loss.hessian(*at), weight * objective.hessian_factor
        )
        values = fixed_point.fixed_loss(loss.value(*at, objective.loss_factor), weight)
        high = int(xp.sum((values >> fixed_point.LOSS_LOW_BITS) * self.repeats))
        low = int(xp.sum((values & fixed_point.LOSS_LOW_MASK) * self.repeats))
        sums = self._add_over_shards(np.append(self._count_magnitudes(), [high, low]))
        self.counts = sums[:-2].reshape(-1, 2, fixed_point.N_MAGNITUDES)
        self.logged.append((int(sums[-2]) << fixed_point.LOSS_LOW_BITS) + int(sums[-1]))

    def _count_magnitudes(self) -> np.ndarray:
        """By output, then by statistic, then by magnitude."""
        xp, step = self.xp, fixed_point.N_MAGNITUDES
        statistics = xp.stack([self.gradients, self.hessians], axis=1)
        magnitudes = fixed_point.magnitude(
            xp.reshape(statistics, (2 * statistics.shape[0], self.n_rows))
        )
        n_keys = magnitudes.shape[0] * step
        keys = magnitudes + xp.arange(0, n_keys, step, device=self.backend.device)[:, None]
        return self.backend.to_host(sum_by_key(keys, self.repeats[:, None], n_keys))

    def _add_over_shards(self, sums: np.ndarray) -> np.ndarray:
        return sums

    def _unit(self, counts: np.ndarray, spare_bits: int) -> float:
        return fixed_point.choose_unit(counts.tolist(), 0, self.objective.extra_bits, spare_bits)

    def init_root(self, output: int, sample: Sample) -> None:
        xp, params = self.xp, self.params
        self.output, self.sample = output, sample
        gradient, hessian = self.gradients[output, :], self.hessians[output, :]
        gradient_unit = float(self._unit(self.counts[output, 0], 0))
        hessian_unit = float(self._unit(self.counts[output, 1], params.count_bits))
        self.terms = [0.0] * record.PENALTY_FIELDS
        counting_unit = float(fixed_point.counting_unit(hessian_unit, params.count_bits))
        dispersion = fixed_point.dispersion(self.counts[output].ravel().tolist())
        penalties = params.penalties.tolist()
        record.write_penalties(self.terms, penalties, gradient_unit, counting_unit, dispersion)
        gradient = fixed_point.fixed_gradient(gradient, 1.0 / gradient_unit)
        hessian = fixed_point.fixed_hessian(hessian, 1.0 / hessian_unit, params.count_bits)
        self.in_sample = is_sampled(sample.row_key, self.rows, params.row_threshold)
        count = self.repeats * to_int(self.in_sample)
        self.statistics = xp.stack([gradient * count, hessian * count], axis=1)
        columns = self.backend.from_host(sample.columns)
        self.by_column = xp.take(self.codes, columns, axis=1)[: self.n_rows, :].T
        self.nodes, self.floats = [0] * NODE_FIELDS, [0.0] * FLOAT_FIELDS
        self.groups = [0] * self.n_words
        gradient, hessian = self.backend.to_host(xp.sum(self.statistics, axis=0)).tolist()
        tables = self.nodes, self.floats, self.terms, self.groups, self.n_words
        record.write_root(*tables, gradient, hessian, int(sample.root_key))
        self.frontier = range(1)
        self.node_of_row = xp.zeros_like(self.all_rows)

    def find_splits(self) -> None:
        batch = max(BATCH_SIZE // (len(self.sample.columns) * self.n_bins), 1)
        self.candidates = [
            candidate
            for begin in range(0, len(self.frontier), batch)
            for candidate in self._best_candidates(self.frontier[begin : begin + batch])
        ]

    def _sums(self, nodes: range) -> Array:
        """Of shape (n_nodes, columns of the sample, n_bins, 2)."""
        xp, n_bins, n_rows = self.xp, self.n_bins, self.n_rows
        n_columns, batch = len(self.sample.columns), max(BATCH_SIZE // max(n_rows, 1), 1)
        place, parts = self.node_of_row[:n_rows] - nodes.start, []
        for begin in range(0, n_columns, batch):
            codes = to_int(self.by_column[begin : min(begin + batch, n_columns), :])
            width = codes.shape[0] * n_bins
            firsts = xp.arange(0, width, n_bins, device=self.backend.device)[:, None]
            sums = sum_by_key(codes + firsts + place * width, self.statistics, len(nodes) * width)
            parts.append(xp.reshape(sums, (len(nodes), -1, n_bins, 2)))
        return xp.concat(parts, axis=1)

    def _by_rank(self, sums: Array) -> tuple[Array, Array]:
        """The `_sums` with categorical columns rearranged, and the place to which each bin went."""
        xp, backend = self.xp, self.backend
        total = xp.sum(sums, axis=2, keepdims=True)
        smoothing, noise = self.terms[record.CATEGORY_SMOOTHING], self.terms[record.CATEGORY_NOISE]
        levels = sums[..., 0], sums[..., 1], total[..., 0], total[..., 1], smoothing
        evidence = xp.sum(splits.category_evidence(*levels, noise), axis=2, keepdims=True)
        key = xp.where(evidence > 0, splits.category_key(*levels, 1.0), splits.UNRANKED)
        key[..., splits.MISSING_BIN] = splits.UNRANKED
        rank = xp.argsort(xp.argsort(key, axis=2, stable=True), axis=2) + 1
        rank = xp.where(key == splits.UNRANKED, splits.MISSING_BIN, rank)
        has_categories = (
            self.params.feature_metadata[self.sample.columns, record.IS_CATEGORICAL, None] != 0
        )
        cells = xp.reshape(xp.arange(math.prod(key.shape), device=backend.device), key.shape)
        places = xp.where(backend.from_host(has_categories), cells[..., :1] + rank, cells)
        places = xp.reshape(places, (-1,))
        moved = sum_by_key(places, xp.reshape(sums, (-1, 2)), places.shape[0])
        return xp.reshape(moved, sums.shape), rank

    def _scores(self, nodes: range, left: Array, total: Array) -> Array:
        params, from_host, terms = self.params, self.backend.from_host, self.terms
        sums = [to_float(part[..., statistic]) for part in (left, total) for statistic in (0, 1)]
        penalties = [terms[field] for field in (record.LAMBDA, record.ALPHA, record.MIN_HESSIAN)]
        if terms[record.IS_MONOTONE]:
            floats = np.reshape(self.floats, (-1, FLOAT_FIELDS))[nodes.start : nodes.stop]
            bounds = (
                from_host(floats[:, end, None, None, None]) for end in (record.LOWER, record.UPPER)
            )
            direction = from_host(
                params.feature_metadata[self.sample.columns, record.DIRECTION, None, None] * 1.0
            )
            scores = splits.monotone_gain(*sums, *penalties, *(*bounds, direction))
        else:
            scores = splits.split_score(*sums, *penalties)
        if params.count_bits:
            counting = params.count_bits, params.min_rows
            scores = splits.with_enough_rows(scores, left[..., 1], total[..., 1], *counting)
        allowed = from_host(self._allowed_columns(nodes))
        return self.xp.where(allowed[:, :, None, None], scores, splits.NO_SPLIT)

    def _allowed_columns(self, nodes: range) -> np.ndarray:
        """Of shape (n_nodes, columns of the sample)."""
        sample, keys = self.sample, self.nodes[record.KEY :: NODE_FIELDS][nodes.start : nodes.stop]
        draws = draw(np.array(keys)[:, None], sample.features)
        cutoffs = np.sort(draws)[:, self.params.n_node_features - 1, None]
        if self.n_words == 0:  # all that is left of `may_try` is its draw, which has been made
            sources = self.params.feature_metadata[sample.columns, record.SOURCE]
            return (draws <= cutoffs)[:, sample.features.searchsorted(sources)]
        tables = self.nodes, self.feature_metadata, self.groups, self.n_words
        return np.array(
            [
                [record.may_try(*tables, node, column, cutoff) for column in sample.columns]
                for node, (cutoff,) in zip(nodes, cutoffs, strict=True)
            ]
        )

    def _best_candidates(self, nodes: range) -> list[Candidate]:
        xp, backend, sums = self.xp, self.backend, self._sums(nodes)
        if self.has_categories:
            sums, ranks = self._by_rank(sums)
        running = xp.cumulative_sum(sums, axis=2)
        # Axes: node, column, low, high, statistic. Their order is the order of the tie-break.
        left = xp.concat(
            [running[:, :, None, ...], (running - sums[:, :, :1, :])[:, :, None, ...]], axis=2
        )
        scores = self._scores(nodes, left, running[:, :1, None, -1:, :])
        best = backend.to_host(xp.argmax(xp.reshape(scores, (len(nodes), -1)), axis=1))
        candidates = []
        for i, place in enumerate(best.tolist()):
            side, high = divmod(place, self.n_bins)
            c, low = divmod(side, 2)
            column, sets = int(self.sample.columns[c]), None
            gradient, hessian = int(left[i, c, low, high, 0]), int(left[i, c, low, high, 1])
            details = column, low, high, gradient, hessian, int(sums[i, c, splits.MISSING_BIN, 1])
            if self.has_categories and self.params.feature_metadata[column, record.IS_CATEGORICAL]:
                rank = np.pad(backend.to_host(ranks[i, c, :]), (0, N_BINS - self.n_bins))
                members = np.concatenate([rank > 0, (rank > 0) & (rank <= high)])
                sets = np.packbits(members, bitorder="little").view("<i8").tolist()
            candidates.append(Candidate(float(scores[i, c, low, high]), details, sets))
        return candidates

    def split(self) -> bool:
        nodes, floats, n_nodes = self.nodes, self.floats, self.frontier.stop
        for node, candidate in zip(self.frontier, self.candidates, strict=True):
            record.write_gain(nodes, floats, self.terms, node, candidate.score)
        if self.params.max_leaves:
            best_first.choose_best_first(nodes, floats, [0] * n_nodes, self.params.max_leaves)
        for node, candidate in zip(self.frontier, self.candidates, strict=True):
            if floats[node * FLOAT_FIELDS + record.GAIN] != record.NO_GAIN:
                nodes += [0] * (2 * NODE_FIELDS)
                floats += [0.0] * (2 * FLOAT_FIELDS)
                self.groups += [0] * (2 * self.n_words)
                record.write_split(nodes, floats, node, n_nodes, *candidate.details)
                if candidate.sets is not None:
                    record.write_bitset(nodes, node, candidate.sets, 0)
                record.constrain_children(
                    nodes,
                    floats,
                    self.terms,
                    self.feature_metadata,
                    self.groups,
                    self.n_words,
                    node,
                )
                n_nodes += 2
        self.frontier = range(self.frontier.stop, n_nodes)
        self.has_arrived = not self.frontier
        return len(self.frontier) > 0

    def partition(self) -> None:
        """Move each row that stands at a split node to its child."""
        xp, node = self.xp, self.node_of_row
        table = self.backend.from_host(np.array(self.nodes, np.int64).reshape(-1, NODE_FIELDS))
        fields = xp.take(table, node, axis=0)
        column, high = fields[:, record.FEATURE], fields[:, record.HIGH]
        code = to_int(self.codes[self.all_rows, xp.maximum(column, 0)])
        left = splits.goes_left(code, fields[:, record.LOW], high)
        if self.has_categories:
            word = table[node, record.SET + (code >> 6)]
            left = xp.where(high == record.BY_SET, splits.is_in_bitset(word, code), left)
        child = fields[:, record.LEFT] + to_int(~left)
        self.node_of_row = xp.where(column == splits.LEAF, node, child)
        self.has_arrived = True

    def finish_tree(self) -> None:
        n_nodes = self.frontier.stop
        if self.params.max_leaves:
            n_nodes = best_first.undo_unchosen(self.nodes, self.floats)
            self._descend_again()
        elif not self.has_arrived:
            self.partition()
        nodes, floats = np.array(self.nodes, np.int64), np.array(self.floats)
        steps = record.step_of_node(nodes, floats, self.terms, np.arange(n_nodes))
        self.tree = GrownTree(
            nodes=nodes.reshape(-1, NODE_FIELDS)[:n_nodes],
            gains=floats[record.GAIN :: FLOAT_FIELDS][:n_nodes],
            values=steps * self.terms[record.STEP],
            terms=np.array(self.terms),
        )

    def _descend_again(self) -> None:
        before = self.node_of_row = self.xp.zeros_like(self.all_rows)
        self.partition()
        while self.xp.any(self.node_of_row != before):
            before = self.node_of_row
            self.partition()

    def current_tree(self) -> GrownTree:
        return self.tree

    def leaves(self) -> Array:
        xp = self.xp
        return xp.astype(xp.where(self.in_sample, self.node_of_row[: self.n_rows], -1), xp.int32)

    def keep_tree(self, values: Array | None) -> None:
        own = self.tree.values if values is None else self.backend.to_host(values)
        self.kept.append(self.tree._replace(values=own))
        added = self.xp.take(self.backend.from_host(self.kept[-1].values), self.node_of_row)
        first = 0
        for raw in self.raws:
            raw[self.output, :] += added[first : first + raw.shape[1]]
            first += raw.shape[1]

    def trees(self) -> list[GrownTree]:
        return self.kept

    def losses(self) -> list[int]:
        return self.logged
