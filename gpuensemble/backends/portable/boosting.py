"""Growing boosted trees. Rows stay on the device; the nodes are recorded on the host."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.portable.sums import sum_by_key
from gpuensemble.backends.protocol import Array, Backend, GrownTree, Limits, Objective, Sample
from gpuensemble.backends.rules import best_first, fixed_point, record, splits
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.record import FLOAT_FIELDS, NODE_FIELDS
from gpuensemble.backends.rules.sampling import draw, is_sampled
from gpuensemble.backends.rules.splits import N_BINS

# Histogram cells that are held at once.
BATCH_SIZE = 1 << 20


class Candidate(NamedTuple):
    score: float
    details: tuple[int, ...]  # the arguments of `write_split` from `column` on
    sets: np.ndarray | None  # for `write_set`


class PortableBoosting:
    def __init__(
        self,
        backend: Backend,
        codes: Array,
        raw: Array,
        objective: Objective,
        limits: Limits,
        validation: tuple[Array, Array] | None,
    ) -> None:
        self.backend = backend
        self.xp = xp = backend.xp
        self.codes, self.objective, self.limits = codes, objective, limits
        self.scored = [(codes, raw)] if validation is None else [(codes, raw), validation]
        self.rows = xp.arange(codes.shape[0], device=backend.device)
        self.repeats = xp.ones_like(self.rows) if objective.repeats is None else objective.repeats
        self.traits, self.n_words = limits.traits.ravel(), limits.traits.shape[1] - record.GROUPS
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
        counts = [
            self._count_magnitudes(statistic[output, :])
            for output in range(self.gradients.shape[0])
            for statistic in (self.gradients, self.hessians)
        ]
        sums = self._add_over_shards(np.append(counts, [high, low]))
        self.counts = sums[:-2].reshape(-1, 2, fixed_point.N_MAGNITUDES)
        self.logged.append((int(sums[-2]) << fixed_point.LOSS_LOW_BITS) + int(sums[-1]))

    def _count_magnitudes(self, statistic: Array) -> np.ndarray:
        magnitudes = fixed_point.magnitude(statistic)
        counts = sum_by_key(magnitudes, self.repeats[:, None], fixed_point.N_MAGNITUDES)
        return self.backend.to_host(counts[:, 0])

    def _add_over_shards(self, sums: np.ndarray) -> np.ndarray:
        return sums

    def _unit(self, counts: np.ndarray, spare_bits: int) -> float:
        return float(fixed_point.choose_unit(counts, 0, self.objective.extra_bits, spare_bits))

    def plant(self, output: int, sample: Sample) -> None:
        xp, limits = self.xp, self.limits
        self.output, self.sample = output, sample
        gradient, hessian = self.gradients[output, :], self.hessians[output, :]
        gradient_unit = self._unit(self.counts[output, 0], 0)
        hessian_unit = self._unit(self.counts[output, 1], limits.count_bits)
        self.terms = np.empty(record.TERM_FIELDS)
        counting_unit = fixed_point.counting_unit(hessian_unit, limits.count_bits)
        record.write_terms(self.terms, limits.penalties, gradient_unit, counting_unit)
        gradient = fixed_point.fixed_gradient(gradient, 1.0 / gradient_unit)
        hessian = fixed_point.fixed_hessian(hessian, 1.0 / hessian_unit, limits.count_bits)
        self.in_sample = is_sampled(sample.row_key, self.rows, limits.row_threshold)
        count = self.repeats * to_int(self.in_sample)
        self.statistics = xp.stack([gradient * count, hessian * count], axis=1)
        self.nodes, self.floats = np.empty(NODE_FIELDS, dtype=np.int64), np.empty(FLOAT_FIELDS)
        self.groups = np.empty(self.n_words, dtype=np.int64)
        totals = self.backend.to_host(xp.sum(self.statistics, axis=0))
        tables = self.nodes, self.floats, self.terms, self.groups, self.n_words
        record.write_root(*tables, totals[0], totals[1], sample.root_key)
        self.frontier = range(1)
        self.node_of_row = xp.zeros_like(self.rows)

    def find_splits(self) -> None:
        batch = max(BATCH_SIZE // (len(self.sample.columns) * N_BINS), 1)
        self.candidates = [
            candidate
            for begin in range(0, len(self.frontier), batch)
            for candidate in self._best_candidates(self.frontier[begin : begin + batch])
        ]

    def _sums(self, nodes: range, column: int) -> Array:
        """Of shape (n_nodes, N_BINS, 2)."""
        keys = (self.node_of_row - nodes.start) * N_BINS + to_int(self.codes[:, column])
        sums = sum_by_key(keys, self.statistics, len(nodes) * N_BINS)
        return self.xp.reshape(sums, (-1, N_BINS, 2))

    def _histogram(self, nodes: range, column: int) -> tuple[Array, Array | None]:
        """The `_sums` and, if the column is categorical, the ranks by which its bins then stand."""
        xp, sums = self.xp, self._sums(nodes, column)
        if not self.limits.traits[column, record.IS_CATEGORICAL]:
            return sums, None
        total = xp.sum(sums, axis=1, keepdims=True)
        penalties = self.terms[[record.LEVEL_SMOOTHING, record.MIN_LEVEL_HESSIAN]].tolist()
        key = splits.level_key(sums[..., 0], sums[..., 1], total[..., 0], total[..., 1], *penalties)
        key[:, splits.MISSING_BIN] = splits.UNRANKED
        rank = xp.argsort(xp.argsort(key, axis=1, stable=True), axis=1) + 1
        rank = xp.where(key == splits.UNRANKED, splits.MISSING_BIN, rank)
        places = rank + N_BINS * xp.arange(len(nodes), device=self.backend.device)[:, None]
        moved = sum_by_key(
            xp.reshape(places, (-1,)), xp.reshape(sums, (-1, 2)), len(nodes) * N_BINS
        )
        return xp.reshape(moved, sums.shape), rank

    def _scores(self, nodes: range, left: Array, total: Array) -> Array:
        limits, from_host = self.limits, self.backend.from_host
        sums = [to_float(part[..., statistic]) for part in (left, total) for statistic in (0, 1)]
        penalties = self.terms[[record.LAMBDA, record.ALPHA, record.MIN_HESSIAN]].tolist()
        if self.terms[record.IS_MONOTONE]:
            floats = self.floats.reshape(-1, FLOAT_FIELDS)[nodes.start : nodes.stop]
            bounds = (
                from_host(floats[:, end, None, None, None]) for end in (record.LOWER, record.UPPER)
            )
            direction = from_host(
                limits.traits[self.sample.columns, record.DIRECTION, None, None] * 1.0
            )
            scores = splits.monotone_gain(*sums, *penalties, *(*bounds, direction))
        else:
            scores = splits.split_score(*sums, *penalties)
        if limits.count_bits:
            counting = limits.count_bits, limits.min_rows
            scores = splits.with_enough_rows(scores, left[..., 1], total[..., 1], *counting)
        allowed = from_host(np.array([self._allowed_columns(node) for node in nodes]))
        return self.xp.where(allowed[:, :, None, None], scores, splits.NO_SPLIT)

    def _allowed_columns(self, node: int) -> list[bool]:
        draws = draw(self.nodes[node * NODE_FIELDS + record.KEY], self.sample.features)
        cutoff = np.sort(draws)[self.limits.n_node_features - 1]
        tables = self.nodes, self.traits, self.groups, self.n_words
        return [record.may_try(*tables, node, column, cutoff) for column in self.sample.columns]

    def _best_candidates(self, nodes: range) -> list[Candidate]:
        xp, backend, columns = self.xp, self.backend, self.sample.columns.tolist()
        histograms, ranks = zip(
            *(self._histogram(nodes, column) for column in columns), strict=True
        )
        running = xp.cumulative_sum(xp.stack(histograms, axis=1), axis=2)
        missing = running[:, :, :1, :]
        # Axes: node, column, low, high, statistic. Their order is the order of the tie-break.
        left = xp.stack([running, running - missing], axis=2)
        scores = self._scores(nodes, left, running[:, :1, None, -1:, :])
        best = backend.to_host(xp.argmax(xp.reshape(scores, (len(nodes), -1)), axis=1))
        candidates = []
        for i, place in enumerate(best):
            c, low, high = map(int, np.unravel_index(place, scores.shape[1:]))
            sums = backend.to_host(left[i, c, low, high, :])
            details = (columns[c], low, high, *sums, int(missing[i, c, 0, 1]))
            sets = None
            if (all_ranks := ranks[c]) is not None:
                rank = backend.to_host(all_ranks[i, :])
                members = np.concatenate([rank > 0, (rank > 0) & (rank <= high)])
                sets = np.packbits(members, bitorder="little").view("<i8")
            candidates.append(Candidate(float(scores[i, c, low, high]), details, sets))
        return candidates

    def split(self) -> bool:
        n_nodes, most = self.frontier.stop, self.frontier.stop + 2 * len(self.frontier)
        self.nodes = nodes = np.resize(self.nodes, most * NODE_FIELDS)
        self.floats = floats = np.resize(self.floats, most * FLOAT_FIELDS)
        self.groups = np.resize(self.groups, most * self.n_words)
        for node, candidate in zip(self.frontier, self.candidates, strict=True):
            record.write_gain(nodes, floats, self.terms, node, candidate.score)
        if self.limits.max_leaves:
            heap = np.empty(most, dtype=np.int64)
            best_first.choose_best_first(nodes, floats, heap, self.limits.max_leaves)
        for node, candidate in zip(self.frontier, self.candidates, strict=True):
            if floats[node * FLOAT_FIELDS + record.GAIN] != record.NO_GAIN:
                record.write_split(nodes, floats, node, n_nodes, *candidate.details)
                if candidate.sets is not None:
                    record.write_set(nodes, node, candidate.sets, 0)
                record.constrain_children(
                    nodes, floats, self.terms, self.traits, self.groups, self.n_words, node
                )
                n_nodes += 2
        self.frontier = range(self.frontier.stop, n_nodes)
        return len(self.frontier) > 0

    def _step(self, codes: Array, node: Array) -> Array:
        """Move each row that stands at a split node to its child."""
        xp = self.xp
        fields = xp.take(self.backend.from_host(self.nodes.reshape(-1, NODE_FIELDS)), node, axis=0)
        column, high = fields[:, record.FEATURE], fields[:, record.HIGH]
        code = to_int(xp.take_along_axis(codes, xp.maximum(column, 0)[:, None], axis=1)[:, 0])
        word = xp.take_along_axis(fields, (record.SET + (code >> 6))[:, None], axis=1)[:, 0]
        in_range = splits.goes_left(code, fields[:, record.LOW], high)
        left = xp.where(high == record.BY_SET, splits.is_in_set(word, code), in_range)
        return xp.where(column == splits.LEAF, node, fields[:, record.LEFT] + to_int(~left))

    def _leaves_of(self, codes: Array) -> Array:
        node = self.xp.zeros(codes.shape[0], dtype=self.xp.int64, device=self.backend.device)
        while self.xp.any((child := self._step(codes, node)) != node):
            node = child
        return node

    def partition(self) -> None:
        self.node_of_row = self._step(self.codes, self.node_of_row)

    def finish_tree(self) -> None:
        n_nodes = self.frontier.stop
        if self.limits.max_leaves:
            n_nodes = best_first.undo_unchosen(self.nodes, self.floats)
        steps = record.step_of_node(self.nodes, self.floats, self.terms, np.arange(n_nodes))
        nodes = self.nodes.reshape(-1, NODE_FIELDS)[:n_nodes]
        gains = self.floats[record.GAIN :: FLOAT_FIELDS][:n_nodes]
        self.tree = GrownTree(nodes, gains, steps * self.terms[record.STEP], self.terms)

    def current_tree(self) -> GrownTree:
        return self.tree

    def leaves(self) -> Array:
        return self.xp.astype(
            self.xp.where(self.in_sample, self._leaves_of(self.codes), -1), self.xp.int32
        )

    def keep_tree(self, values: np.ndarray | None) -> None:
        self.kept.append(self.tree if values is None else self.tree._replace(values=values))
        on_device = self.backend.from_host(self.kept[-1].values)
        for codes, raw in self.scored:
            raw[self.output, :] += self.xp.take(on_device, self._leaves_of(codes))

    def trees(self) -> list[GrownTree]:
        return self.kept

    def losses(self) -> list[int]:
        return self.logged
