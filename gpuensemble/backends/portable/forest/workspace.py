"""Growing trees by impurity. Rows stay on the device; the nodes are recorded on the host.

An *item* is a row in one tree. To search a level, its items are sorted by node and bin, so that
cumulative sums give every candidate's left side.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import first_of_largest, sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import (
    Bins,
    ForestPlan,
    GrownNodes,
    RowStatistics,
    Summary,
    TreeBatch,
)
from gpuensemble.backends.rules import thresholds
from gpuensemble.backends.rules.impurity import (
    allowed_gain,
    category_order,
    in_common_unit,
    in_node_unit,
    lead_score,
)
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.sampling import arrival, child_key, column_at, draw
from gpuensemble.backends.rules.splits import LEAF, MISSING_BIN, N_BINS, NO_SPLIT, goes_left

# Items times channels that are held at once.
BATCH_SIZE = 1 << 20
# Above every bin.
N_CODES = 1 << 16
# Columns of an item's statistics.
ROWS, WEIGHT, FIRST_CHANNEL = range(3)


class Candidate(NamedTuple):
    gain: float = NO_SPLIT
    feature: int = LEAF
    low: int = 0
    high: int = 0
    point: float = np.nan  # a random splitter's
    position: int = 0


@dataclass
class Node:
    tree: int
    key: int
    parent: int
    n_rows: int = 0
    weight: int = 0
    constant: float = np.nan
    feature: int = LEAF
    threshold: float = 0.0
    missing_left: bool = False
    left: int = 0  # among the batch's nodes
    gain: float = 0.0
    levels: np.ndarray | None = None  # at a categorical split, whether each bin goes left


class PortableForest:
    def __init__(self, backend: Backend, codes: Array, bins: Bins, plan: ForestPlan) -> None:
        self.backend, self.xp, self.codes, self.plan = backend, backend.xp, codes, plan
        self.below, self.above, self.edges = bins[:3]
        self.bins = bins
        self.is_categorical = np.isin(range(codes.shape[1]), np.flatnonzero(plan.is_categorical))
        cells = codes.shape[0] * (FIRST_CHANNEL + plan.n_channels)
        self.batch_size = min(max(BATCH_SIZE // cells, 1), plan.n_trees)

    def init_root(self, rows: RowStatistics, trees: TreeBatch) -> None:
        xp = self.xp
        limits = "min_weight", "min_gain", "min_category_weight"
        self.trees = trees._replace(**{x: self.backend.to_host(getattr(trees, x)) for x in limits})
        self.node_of_item, self.row = map(to_int, xp.nonzero(trees.counts))
        self.count = to_int(trees.counts[trees.counts != 0])
        self.target = xp.take(rows.target, self.row, axis=0)
        channels = xp.arange(self.plan.n_channels, dtype=xp.int32, device=self.backend.device)
        amounts = xp.sum(
            xp.where(rows.channels[..., None] == channels, rows.amounts[..., None], 0), axis=1
        )
        self.amounts, self.gain_power = xp.take(amounts, self.row, axis=0), rows.gain_power
        self.exponents = None if rows.exponents is None else xp.take(rows.exponents, self.row)
        drawn = xp.take(xp.concat([rows.weights[:, None], amounts], axis=1), self.row, axis=0)
        ones = xp.ones_like(self.row)[:, None]
        self.statistics = xp.concat([ones, drawn * self.count[:, None]], axis=1)
        self.records = [Node(tree, key, -1) for tree, key in enumerate(trees.keys.tolist())]
        self._advance(0)

    def _advance(self, first: int) -> None:
        """Make the nodes from `first` on the frontier, and count their rows."""
        self.first, self.frontier = first, self.records[first:]
        (self.items,) = self.xp.nonzero(self.node_of_item >= first)
        self.place = self.xp.take(self.node_of_item, self.items) - first
        self.active = self.xp.take(self.statistics, self.items, axis=0)
        self.node_exponents = np.zeros(len(self.frontier), dtype=np.int64)
        if self.exponents is not None and self.items.shape[0] > 0:
            self._rescale(self.xp.take(self.exponents, self.items))
        self.totals = sum_by_key(self.place, self.active, len(self.frontier))
        sizes = self.backend.to_host(self.totals[:, :FIRST_CHANNEL]).tolist()
        for node, (n_rows, weight) in zip(self.frontier, sizes, strict=True):
            node.n_rows, node.weight = n_rows, weight

    def _rescale(self, exponents: Array) -> None:
        xp, self.node_exponents = self.xp, self._largest(exponents)
        amounts, counts = (xp.take(x, self.items, axis=0) for x in (self.amounts, self.count))
        by_item = exponents[:, None], self._by_item(self.node_exponents)[:, None]
        self.active[:, FIRST_CHANNEL:] = in_node_unit(amounts, *by_item) * counts[:, None]

    def _by_item(self, by_node: np.ndarray) -> Array:
        return self.xp.take(self.backend.from_host(by_node), self.place)

    def _largest(self, values: Array) -> np.ndarray:
        """The largest of each frontier node's items' values."""
        best = first_of_largest(self.place, values, len(self.frontier))
        return self.backend.to_host(self.xp.take(values, best))

    def _codes(self, features: np.ndarray, positions: np.ndarray) -> tuple[Array, np.ndarray]:
        """Each item's bin or rank in its node's feature, and each node's ranks of levels."""
        xp, has_categories = self.xp, self.is_categorical[features]
        codes = to_int(self.codes[xp.take(self.row, self.items), self._by_item(features)])
        if not has_categories.any():
            return codes, np.zeros((len(features), 0))
        is_level = self._by_item(has_categories)
        cells = self.place * N_BINS + xp.where(is_level, codes, MISSING_BIN)
        ranks = self._rank_levels(cells, features, positions)
        ranked = xp.take(self.backend.from_host(ranks.ravel()), cells)
        return xp.where(is_level, ranked, codes), ranks

    def _rank_levels(self, cells: Array, features: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """For each frontier node and bin, its rank; 0 if it is no level that the node has."""
        xp, plan, n_nodes = self.xp, self.plan, len(self.frontier)
        totals = self.backend.to_host(self.totals)
        weight = totals[:, WEIGHT, None]
        lead = FIRST_CHANNEL + lead_score(totals[:, FIRST_CHANNEL:], weight).argmax(axis=1)
        amounts = xp.take_along_axis(self.active, self._by_item(lead)[:, None], axis=1)[:, 0]
        sums = sum_by_key(
            cells, xp.stack([amounts, self.active[:, WEIGHT]], axis=1), n_nodes * N_BINS
        )
        category_sum, category_weight = self.backend.to_host(sums).T.reshape(2, n_nodes, N_BINS)
        total, codes = np.take_along_axis(totals, lead[:, None], axis=1), np.arange(N_BINS)
        keys, trees = np.array([(node.key, node.tree) for node in self.frontier]).T
        min_weight = self.trees.min_category_weight[trees, features, None]
        order = category_order(
            *(codes, category_sum, category_weight, total, weight),
            *(min_weight, plan.is_random, keys[:, None], positions[:, None]),
        )
        is_held = (category_weight > 0) & (codes != MISSING_BIN)
        ranks = np.where(is_held, order, np.inf).argsort(axis=1, stable=True).argsort(axis=1)
        return np.where(is_held, ranks + 1, 0)

    def find_splits(self) -> None:
        plan = self.plan
        self.best = [Candidate()] * len(self.frontier)
        if self.items.shape[0] == 0:
            return
        is_open = self._find_impure() & [n.n_rows >= plan.min_rows_split for n in self.frontier]
        keys, trees = np.array([(node.key, node.tree) for node in self.frontier]).T
        for position in range(plan.n_tree_columns):
            if position >= plan.n_node_columns:
                is_open &= [candidate.gain < 0 for candidate in self.best]
            if not is_open.any():
                break
            columns = column_at(keys, position, plan.n_tree_columns, plan.n_node_columns)
            found = self._candidates(self.trees.columns[trees, columns], keys, trees, position)
            for i in np.flatnonzero(is_open):
                if found[i].gain > self.best[i].gain:
                    self.best[i] = found[i]._replace(position=position)
        if self.exponents is not None:
            self.best = [
                best._replace(gain=in_common_unit(best.gain, exponent, self.gain_power))
                for best, exponent in zip(self.best, self.node_exponents.tolist(), strict=True)
            ]

    def _find_impure(self) -> np.ndarray:
        target = self.xp.unstack(self.xp.take(self.target, self.items, axis=0), axis=1)
        highest = np.array([self._largest(output) for output in target])
        is_pure = (highest == [-self._largest(-output) for output in target]).all(axis=0)
        for node, constant, pure in zip(self.frontier, highest[0], is_pure, strict=True):
            if pure and node.n_rows > 0:
                node.constant = constant + 0.0
        return ~is_pure

    def _candidates(
        self, features: np.ndarray, keys: np.ndarray, trees: np.ndarray, position: int
    ) -> list[Candidate]:
        """Each frontier node's best candidate on its feature."""
        xp, n_nodes = self.xp, len(self.frontier)
        codes, _ = self._codes(features, np.full(n_nodes, position))
        if self.plan.is_random:
            ranges = self._random_ranges(features, codes, keys, position)
            low, high = (self._by_item(np.array([r[end] for r in ranges])) for end in (0, 1))
            is_left = goes_left(codes, low, high)
            left = sum_by_key(xp.where(is_left, self.place, -1), self.active, n_nodes)
            gains = self._gains(
                left, self.totals, self.backend.from_host(self.trees.min_weight[trees])
            )
            pairs = zip(self.backend.to_host(gains), features, ranges, strict=True)
            return [Candidate(gain, feature, *chosen) for gain, feature, chosen in pairs]

        # Every item stands for two candidates, whose `high` is its bin.
        sort_keys = self.place * N_CODES + codes
        order = xp.argsort(sort_keys)
        sort_keys, place = xp.take(sort_keys, order), xp.take(self.place, order)
        running = xp.cumulative_sum(
            xp.take(self.active, order, axis=0), axis=0, include_initial=True
        )
        through = xp.take(running, xp.searchsorted(sort_keys, sort_keys, side="right"), axis=0)
        totals = xp.take(self.totals, place, axis=0)
        min_weight = xp.take(self.backend.from_host(self.trees.min_weight[trees]), place)
        by_low = []
        for low in (0, 1):
            before = xp.take(running, xp.searchsorted(sort_keys, place * N_CODES + low), axis=0)
            by_low.append(self._gains(through - before, totals, min_weight))
        gains = xp.concat(by_low)
        best = first_of_largest(xp.concat([place, place]), gains, n_nodes)
        n_items = place.shape[0]
        found = xp.take(gains, best), best // n_items, xp.take(sort_keys, best % n_items) % N_CODES
        gain, lows, highs = (self.backend.to_host(part).tolist() for part in found)
        return list(map(Candidate, gain, features.tolist(), lows, highs))

    def _random_ranges(
        self, features: np.ndarray, codes: Array, keys: np.ndarray, position: int
    ) -> list[tuple[int, int, float]]:
        """Each frontier node's random `low`, `high` and point."""
        firsts = -self._largest(-self.xp.where(codes == MISSING_BIN, N_CODES, codes))
        columns = keys, features, firsts, self._largest(codes)
        ranges = []
        for key, feature, first, last in zip(*(c.tolist() for c in columns), strict=True):
            if first >= last:
                ranges.append((MISSING_BIN, MISSING_BIN, np.nan))
                continue
            high, point = self._cut(feature, first, last, thresholds.random_share(key, position))
            ranges.append((thresholds.random_low(key, position), high, point))
        return ranges

    def _cut(self, feature: int, first: int, last: int, share: float) -> tuple[int, float]:
        at = int(self.bins.start[feature])
        with np.errstate(invalid="ignore", over="ignore", under="ignore"):
            point = thresholds.point_between(self.below, self.above, at, first, last, share)
        return int(thresholds.last_bin_below(self.below, at, first, last, point)), point

    def _gains(self, left: Array, totals: Array, min_weight: Array) -> Array:
        xp, (term, finish) = self.xp, self.plan.criterion
        right = totals - left
        weights = [to_float(xp.maximum(side[:, WEIGHT], 1)) for side in (left, right)]
        channels = [to_float(side[:, FIRST_CHANNEL:]) for side in (left, right)]
        terms = term(*channels, *(w[:, None] for w in weights))
        gain = finish(sum(xp.unstack(terms, axis=1), start=0.0), *weights)
        least = xp.minimum(left[:, :FIRST_CHANNEL], right[:, :FIRST_CHANNEL])
        return allowed_gain(
            gain, least[:, WEIGHT], least[:, ROWS], min_weight, self.plan.min_rows_leaf
        )

    def split(self) -> bool:
        xp, frontier = self.xp, self.frontier
        taken = [
            c.gain >= self.trees.min_gain[n.tree] for c, n in zip(self.best, frontier, strict=True)
        ]
        if not any(taken):
            return False
        features, lows, highs = np.array([c[1:4] for c in self.best]).T
        codes, ranks = self._codes(
            np.maximum(features, 0), np.array([c.position for c in self.best])
        )
        has_missing = self._largest(-codes) == MISSING_BIN
        following = -self._largest(-xp.where(codes > self._by_item(highs), codes, N_CODES))
        first_child, parents = len(self.records), self.first + np.flatnonzero(taken)
        for i in np.flatnonzero(taken):
            node, best = frontier[i], self.best[i]
            node.feature, node.gain, node.left = best.feature, best.gain, len(self.records)
            if best.high == MISSING_BIN or following[i] == N_CODES:
                lows[i], highs[i], node.threshold = 1, N_CODES, np.inf
            else:
                node.threshold = self._threshold(best, int(following[i]))
            self.records += [
                Node(node.tree, child_key(node.key, s), self.first + int(i)) for s in (0, 1)
            ]

        # The rows move at once, since their weights decide where unforeseen missing values go.
        is_left = goes_left(codes, self._by_item(lows), self._by_item(highs))
        child = self._by_item(np.array([node.left for node in frontier])) + to_int(~is_left)
        moved = xp.where(self._by_item(np.array(taken)), child, self.place + self.first)
        self.node_of_item[self.node_of_item >= self.first] = moved
        for_missing = zip(
            parents, has_missing[taken], lows[taken], highs[taken], ranks[taken], strict=True
        )
        self._advance(first_child)
        for parent, was_seen, low, high, rank in for_missing:
            node = self.records[parent]
            left_weight = self.records[node.left].weight
            node.missing_left = low == 0 if was_seen else left_weight >= node.weight - left_weight
            if self.is_categorical[node.feature]:
                node.threshold = 0.0
                node.levels = np.where(rank > 0, rank <= high, node.missing_left)
        return True

    def _threshold(self, best: Candidate, following: int) -> float:
        column = self.below, self.above, self.edges, int(self.bins.start[best.feature])
        is_exact = self.bins.exact_thresholds
        if self.plan.is_random:
            return thresholds.threshold_after(*column, best.high, best.point, is_exact)
        with np.errstate(invalid="ignore", over="ignore", under="ignore"):
            return thresholds.threshold_between(*column, best.high, following, is_exact)

    def partition(self) -> None:
        """`split` has moved the rows."""

    def _table_order(self) -> np.ndarray:
        return np.argsort([node.tree for node in self.records], kind="stable")

    def nodes(self) -> GrownNodes:
        order = self._table_order()
        ordered = [self.records[i] for i in order]

        def field(name: str, dtype: type) -> np.ndarray:
            return np.array([getattr(node, name) for node in ordered], dtype=dtype)

        tree, left = field("tree", np.int64), field("left", np.int64)
        start = np.searchsorted(tree, np.arange(len(self.trees.keys) + 1))
        sets = np.zeros((len(ordered), self.plan.bitset_words), dtype=np.int64)
        for words, node in zip(sets, ordered, strict=True):
            if node.levels is not None:
                words[:] = np.packbits(node.levels, bitorder="little").view("<i8")
        return GrownNodes(
            start=start,
            feature=field("feature", np.int32),
            threshold=field("threshold", np.float64),
            missing_left=field("missing_left", np.bool_),
            left=np.where(left > 0, np.argsort(order)[left] - start[tree], 0).astype(np.int32),
            n_rows=field("n_rows", np.int32),
            weight=field("weight", np.int64),
            gain=field("gain", np.float64),
            constant=field("constant", np.float64),
            sets=sets,
        )

    def summarise(self, nodes: np.ndarray, extra: Array | None, n_samples: int) -> Summary:
        xp, backend = self.xp, self.backend
        wanted = self._table_order()[nodes]
        group_of_node = np.full(len(self.records), -1)
        group_of_node[wanted] = np.arange(len(nodes))
        for i, node in enumerate(self.records):
            if node.parent >= 0 and group_of_node[i] < 0:
                group_of_node[i] = group_of_node[node.parent]
        group = xp.take(backend.from_host(group_of_node), self.node_of_item)
        extras = xp.zeros_like(self.row) if extra is None else xp.take(extra, self.row) * self.count
        both = xp.concat([self.statistics[:, FIRST_CHANNEL:], extras[:, None]], axis=1)
        sums = backend.to_host(sum_by_key(group, both, len(nodes)))

        samples = np.zeros((len(nodes), n_samples), dtype=np.int64)
        has_rows = np.array([self.records[i].n_rows > 0 for i in wanted], dtype=bool)
        for sample in range(n_samples if has_rows.any() else 0):
            keys = draw(np.array([self.records[i].key for i in wanted]), sample)
            key = xp.take(backend.from_host(keys), xp.maximum(group, 0))
            times = arrival(key, self.row, self.statistics[:, WEIGHT])
            first = xp.take(self.row, first_of_largest(group, -times, len(nodes)))
            samples[has_rows, sample] = backend.to_host(first)[has_rows]
        return Summary(sums[:, :-1], sums[:, -1], samples)
