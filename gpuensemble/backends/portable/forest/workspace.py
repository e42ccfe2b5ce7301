"""Growing trees by impurity. The rows stay on the device, and the nodes on the host."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.binning.encode import encode
from gpuensemble.backends.portable.forest.histogram import ForestState, Frontier, Items
from gpuensemble.backends.portable.forest.partition import apply_splits, bound_children
from gpuensemble.backends.portable.forest.split import find_best_splits
from gpuensemble.backends.portable.reductions import first_of_largest, sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import (
    NODE_DTYPES,
    Bins,
    ForestPlan,
    GrownNodes,
    NodeMedians,
    RowStatistics,
    Summary,
    TreeBatch,
)
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.sampling import arrival, child_key, draw
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF

# Items times channels that are held at once.
BATCH_CELLS = 1 << 20
# Here `left` counts through the batch's nodes, level by level.
NODE = np.dtype(
    [*NODE_DTYPES.items(), ("bitset", "i8", BITSET_WORDS), ("tree", "i8"), ("key", "i8")]
    + [(bound, "f8") for bound in ("lower", "upper")]
)


def _leaves(trees: np.ndarray, keys: np.ndarray) -> np.ndarray:
    nodes = np.zeros(len(keys), NODE)
    nodes["tree"], nodes["key"], nodes["feature"], nodes["constant"] = trees, keys, LEAF, np.nan
    nodes["lower"], nodes["upper"] = -np.inf, np.inf
    return nodes


class PortableForest:
    def __init__(self, backend: Backend, X: Array, bins: Bins, plan: ForestPlan) -> None:
        is_categorical = np.isin(range(X.shape[1]), np.flatnonzero(plan.is_categorical))
        self._backend, self._plan = backend, plan._replace(is_categorical=is_categorical)
        self._binned, self._bins = encode(backend, X, bins.as_edges()), bins
        cells = X.shape[0] * (2 + plan.n_channels)
        self.batch_size = min(max(BATCH_CELLS // cells, 1), plan.n_trees)

    def init_root(self, rows: RowStatistics, trees: TreeBatch) -> None:
        backend, xp = self._backend, self._backend.xp
        channels = xp.arange(self._plan.n_channels, dtype=xp.int32, device=backend.device)
        amounts = xp.where(rows.channels[..., None] == channels, rows.amounts[..., None], 0)
        rows = rows._replace(amounts=xp.sum(amounts, axis=1))
        limits = "min_weight", "min_gain", "min_category_weight"
        trees = trees._replace(**{x: backend.to_host(getattr(trees, x)) for x in limits})
        self._forest = ForestState(backend, self._binned, self._bins, self._plan, rows, trees)
        tree, row = map(to_int, xp.nonzero(trees.counts))
        self._items = Items(tree, row, to_int(trees.counts[trees.counts != 0]))
        self._levels: list[np.ndarray] = []
        self._medians: list[NodeMedians] = []
        roots = _leaves(np.arange(len(trees.keys)), trees.keys)
        self._add_level(roots, backend.from_host(np.zeros((len(roots), self._plan.n_outputs))))

    def _add_level(self, nodes: np.ndarray, parent_medians: Array) -> None:
        self._first = sum(map(len, self._levels))
        self._levels.append(nodes)
        node, row, n_draws = (part[self._items.node >= self._first] for part in self._items)
        items = Items(node - self._first, row, n_draws)
        self._frontier = Frontier(self._forest, nodes, items, parent_medians)
        self._medians.append(self._frontier.medians)

    def find_splits(self) -> None:
        self._best = find_best_splits(self._frontier)

    def split(self) -> bool:
        frontier, nodes, first = self._frontier, self._frontier.nodes, self._first
        parents = np.flatnonzero(self._best["gain"] >= self._forest.trees.min_gain[nodes["tree"]])
        if len(parents) == 0:
            return False
        is_left = apply_splits(frontier, self._best, parents)
        nodes["left"][parents] = first + len(nodes) + 2 * np.arange(len(parents))
        left = to_int(frontier.by_item(nodes["left"]))
        moved = self._backend.xp.where(
            left > 0, left + to_int(~is_left), frontier.items.node + first
        )
        self._items.node[self._items.node >= first] = moved
        keys = child_key(nodes["key"][parents, None], np.arange(2))
        children = _leaves(nodes["tree"][parents].repeat(2), keys.ravel())
        if self._plan.is_monotonic:
            bound_children(frontier, is_left, parents, children)
        twice = self._backend.from_host(parents.repeat(2))
        self._add_level(children, self._backend.xp.take(frontier.medians.median, twice, axis=0))
        return True

    def partition(self) -> None:
        """`split` has moved the rows."""

    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The batch's nodes level by level, and their order tree by tree."""
        table = np.concatenate(self._levels)
        return table, np.argsort(table["tree"], stable=True)

    def nodes(self) -> GrownNodes:
        table, order = self._table()
        table = table[order]
        start = np.searchsorted(table["tree"], np.arange(len(self._levels[0]) + 1))
        from_root = np.argsort(order)[table["left"]] - start[table["tree"]]
        table["left"] = np.where(table["feature"] == LEAF, 0, from_root)
        fields = [*(table[x] for x in NODE_DTYPES), table["bitset"][:, : self._plan.bitset_words]]
        return GrownNodes(start, *(field.copy() for field in fields))

    def medians(self) -> NodeMedians:
        backend, order, fields = self._backend, self._table()[1], zip(*self._medians, strict=True)
        return NodeMedians(*(backend.to_host(backend.xp.concat(x))[order] for x in fields))

    def _select(self, nodes: np.ndarray) -> tuple[np.ndarray, Array]:
        """Those nodes, and for each item the number of the one that holds it, or -1."""
        table, order = self._table()
        number = np.full(len(table), -1)
        number[order[nodes]] = np.arange(len(nodes))
        for parent in np.flatnonzero(table["feature"] != LEAF):
            if number[parent] >= 0:
                number[table["left"][parent] + np.arange(2)] = number[parent]
        by_item = self._backend.xp.take(self._backend.from_host(number), self._items.node)
        return table[order[nodes]], by_item

    def summarise(self, nodes: np.ndarray, extra: Array | None, n_samples: int) -> Summary:
        backend, xp, rows = self._backend, self._backend.xp, self._forest.rows
        (wanted, group), (_, row, n_draws) = self._select(nodes), self._items
        extra = xp.zeros_like(rows.weights) if extra is None else extra
        amounts = xp.take(xp.concat([rows.amounts, extra[:, None]], axis=1), row, axis=0)
        sums = backend.to_host(sum_by_key(group, amounts * n_draws[:, None], len(nodes)))
        samples, has_rows = np.zeros((len(nodes), n_samples), np.int64), wanted["n_rows"] > 0
        for sample in range(n_samples if has_rows.any() else 0):
            key = xp.take(backend.from_host(draw(wanted["key"], sample)), xp.maximum(group, 0))
            times = arrival(key, row, xp.take(rows.weights, row) * n_draws)
            earliest = xp.take(row, first_of_largest(group, -times, len(nodes)))
            samples[has_rows, sample] = backend.to_host(earliest)[has_rows]
        return Summary(sums[:, :-1], sums[:, -1], samples)
