"""Growing boosted trees. Rows stay on the device; the nodes are recorded on the host."""

import numpy as np

from gpuensemble.backends.portable.sums import sum_by_key
from gpuensemble.backends.protocol import Array, Backend, GrownTree, Limits, Objective, Sample
from gpuensemble.backends.rules import fixed_point, splits
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.sampling import draw, is_sampled
from gpuensemble.backends.rules.splits import N_BINS, NODE_FIELDS

# Histogram cells that are held at once.
BATCH_SIZE = 1 << 20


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
        self.codes, self.raw, self.objective, self.limits = codes, raw, objective, limits
        self.scored = [(codes, raw)] if validation is None else [(codes, raw), validation]
        self.rows = xp.arange(codes.shape[0], device=backend.device)
        self.repeats = xp.ones_like(self.rows) if objective.repeats is None else objective.repeats
        self.kept: list[GrownTree] = []

    def take_gradients(self) -> None:
        loss, target, weights, _, gradient_factor, _ = self.objective
        if loss.inverse_link is None:
            prediction = self.backend.softmax(self.raw)
            classes = to_float(self.xp.arange(self.raw.shape[0], device=self.backend.device))
            target = to_float(to_float(target) == classes[:, None])
        else:
            prediction = loss.inverse_link(self.raw)
            target = to_float(target)[None, :]
        weight = 1.0 if weights is None else weights
        self.gradients = fixed_point.to_statistic(
            loss.gradient(prediction, target), weight * gradient_factor
        )
        self.hessians = fixed_point.to_statistic(loss.hessian(prediction, target), weight)

    def _unit(self, statistic: Array) -> float:
        magnitudes = fixed_point.magnitude(statistic)
        counts = sum_by_key(magnitudes, self.repeats[:, None], fixed_point.N_MAGNITUDES)
        on_host = self.backend.to_host(counts[:, 0])
        return float(fixed_point.choose_unit(on_host, 0, self.objective.extra_bits))

    def plant(self, output: int, sample: Sample) -> None:
        xp = self.xp
        self.output, self.columns = output, sample.columns
        gradient, hessian = self.gradients[output, :], self.hessians[output, :]
        gradient_unit, hessian_unit = self._unit(gradient), self._unit(hessian)
        self.terms = np.empty(splits.TERM_FIELDS)
        splits.write_terms(self.terms, self.limits.penalties, gradient_unit, hessian_unit)
        gradient = fixed_point.fixed_gradient(gradient, 1.0 / gradient_unit)
        hessian = fixed_point.fixed_hessian(hessian, 1.0 / hessian_unit)
        count = self.repeats * to_int(
            is_sampled(sample.row_key, self.rows, self.limits.row_threshold)
        )
        self.statistics = xp.stack([gradient * count, hessian * count], axis=1)
        self.nodes = np.empty(NODE_FIELDS, dtype=np.int64)
        totals = self.backend.to_host(xp.sum(self.statistics, axis=0))
        splits.write_leaf(self.nodes, 0, totals[0], totals[1], sample.root_key)
        self.frontier = range(1)
        self.node_of_row = xp.zeros_like(self.rows)

    def find_splits(self) -> None:
        batch = max(BATCH_SIZE // (len(self.columns) * N_BINS), 1)
        self.candidates = [
            candidate
            for begin in range(0, len(self.frontier), batch)
            for candidate in self._best_candidates(self.frontier[begin : begin + batch])
        ]

    def _histograms(self, nodes: range) -> Array:
        """Sums of shape (n_nodes, n_columns, N_BINS, 2)."""
        xp = self.xp
        first_key = (self.node_of_row - nodes.start) * N_BINS
        by_column = [
            sum_by_key(first_key + to_int(self.codes[:, c]), self.statistics, len(nodes) * N_BINS)
            for c in self.columns.tolist()
        ]
        return xp.stack([xp.reshape(sums, (-1, N_BINS, 2)) for sums in by_column], axis=1)

    def _best_candidates(self, nodes: range) -> list[tuple[float, tuple[int, ...]]]:
        """For each node, its best score and the arguments of `write_split` that describe it."""
        xp, backend = self.xp, self.backend
        running = xp.cumulative_sum(self._histograms(nodes), axis=2)
        missing = running[:, :, :1, :]
        # Axes: node, column, low, high, statistic. Their order is the order of the tie-break.
        left = xp.stack([running, running - missing], axis=2)
        total = to_float(running[:, :1, None, -1:, :])
        scores = splits.split_score(
            to_float(left[..., 0]),
            to_float(left[..., 1]),
            total[..., 0],
            total[..., 1],
            *self.terms[[splits.LAMBDA, splits.ALPHA, splits.MIN_HESSIAN]].tolist(),
        )
        keys = self.nodes.reshape(-1, NODE_FIELDS)[nodes.start : nodes.stop, splits.KEY]
        draws = draw(keys[:, None], self.columns)
        chosen = draws <= np.sort(draws, axis=1)[:, [self.limits.n_node_columns - 1]]
        scores = xp.where(backend.from_host(chosen)[:, :, None, None], scores, splits.NO_SPLIT)
        best = backend.to_host(xp.argmax(xp.reshape(scores, (len(nodes), -1)), axis=1))
        candidates = []
        for i, place in enumerate(best):
            column, low, high = map(int, np.unravel_index(place, scores.shape[1:]))
            sums = backend.to_host(left[i, column, low, high, :])
            details = (self.columns[column], low, high, *sums, int(missing[i, column, 0, 1]))
            candidates.append((float(scores[i, column, low, high]), details))
        return candidates

    def split(self) -> bool:
        n_nodes = self.frontier.stop
        room = np.empty(2 * len(self.frontier) * NODE_FIELDS, dtype=np.int64)
        nodes = np.concatenate([self.nodes, room])
        for node, (score, details) in zip(self.frontier, self.candidates, strict=True):
            if splits.is_worth_splitting(nodes, node, score, self.terms):
                splits.write_split(nodes, node, n_nodes, *details)
                n_nodes += 2
        self.nodes = nodes[: n_nodes * NODE_FIELDS]
        self.frontier = range(self.frontier.stop, n_nodes)
        return len(self.frontier) > 0

    def _step(self, codes: Array, node: Array) -> Array:
        """Move each row that stands at a split node to its child."""
        xp = self.xp
        record = xp.take(self.backend.from_host(self.nodes.reshape(-1, NODE_FIELDS)), node, axis=0)
        feature = record[:, splits.FEATURE]
        code = to_int(xp.take_along_axis(codes, xp.maximum(feature, 0)[:, None], axis=1)[:, 0])
        left = splits.goes_left(code, record[:, splits.LOW], record[:, splits.HIGH])
        return xp.where(feature == splits.LEAF, node, record[:, splits.LEFT] + to_int(~left))

    def partition(self) -> None:
        self.node_of_row = self._step(self.codes, self.node_of_row)

    def keep_tree(self) -> None:
        xp = self.xp
        self.kept.append(GrownTree(self.nodes.reshape(-1, NODE_FIELDS), self.terms))
        values = splits.value_of_node(self.nodes, np.arange(self.frontier.stop), self.terms)
        for codes, raw in self.scored:
            node = xp.zeros(codes.shape[0], dtype=xp.int64, device=self.backend.device)
            while xp.any((child := self._step(codes, node)) != node):
                node = child
            raw[self.output, :] += xp.take(self.backend.from_host(values), node)

    def trees(self) -> list[GrownTree]:
        return self.kept
