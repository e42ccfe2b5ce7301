"""Growing a tree whose bins do not fit in memory.

Level by level, small nodes would read the file at random. So only the few large nodes search the
file, a feature group of whole columns at a time. The rows of the others are loaded, as many as fit,
in one pass over the file, and their subtrees are grown to the end. A node's draws come from its
key alone, so the order changes nothing but the nodes' numbers, which are put right at last.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.encode import encode_columns
from gpuensemble.backends.cpu.forest.matrix import by_column, copy_rows, empty_matrix
from gpuensemble.backends.cpu.forest.workspace import CpuForest
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.rules.splits import LEAF

HALF_BITS = 32


class Subtree(NamedTuple):
    """An open node, with all that is yet to grow below it."""

    n_rows: int
    node: int
    depth: int


class PagedForest(CpuForest):
    def _encode(self, X: Matrix, bins: Bins) -> Record:
        self._file = encode_columns(self._thread_pool, X, bins.as_edges(), in_file=True)
        self._file.keep_within(self._memory.window)
        shape = self._memory.n_loaded, X.shape[1]
        self._loaded = empty_matrix(shape, self._file.columns.dtype, self._plan)
        return self._pack(by_column(self._file.columns))

    def find_splits(self) -> None:
        """Grow the whole tree."""
        on_file = self._rows, self._trees, self._matrix
        waiting = sorted(self._split_large_nodes(), reverse=True)
        while waiting:
            loaded, others, n_free = [], [], self._memory.n_loaded
            for subtree in waiting:
                if subtree.n_rows <= n_free:
                    loaded.append(subtree)
                    n_free -= subtree.n_rows
                else:
                    others.append(subtree)
            self._grow_in_memory(loaded)
            self._bind(*on_file)
            waiting = others
        self._number_by_level()

    def split(self) -> bool:
        return False

    def _split_large_nodes(self) -> list[Subtree]:
        """Split oversized nodes; return those that fit in memory."""
        plan, sizes, n_features = self._plan, self._nodes.fields.n_rows, len(self._file.columns)
        unseen, small = [Subtree(int(sizes[0]), 0, 0)], []
        while unseen:
            n_rows, node, depth = subtree = unseen.pop()
            # A shallow subtree reads fewer columns than a load would.
            n_searched = (1 << min(plan.max_depth - depth, 62)) - 1
            if n_rows <= self._memory.n_loaded and n_searched * plan.n_node_columns > n_features:
                small.append(subtree)
                continue
            self._firsts[0], self._stops[0] = node, node + 1
            for _ in self._search_in_runs(budget=1):
                self._file.release()
            if super().split() and depth + 1 < plan.max_depth:
                children = range(self._firsts[0], self._stops[0])
                unseen += [Subtree(int(sizes[child]), child, depth + 1) for child in children]
        return small

    def _grow_in_memory(self, subtrees: list[Subtree]) -> None:
        """Meanwhile the items name their rows by their numbers among the loaded ones."""
        begin, row_of_item = self._nodes.fields.begin, self._items["row"][0]
        items = np.concatenate([begin[s.node] + np.arange(s.n_rows) for s in subtrees])
        rows = row_of_item[items] << HALF_BITS
        rows |= items
        rows.sort()
        row_of_item[rows & ((1 << HALF_BITS) - 1)] = np.arange(len(rows))
        rows >>= HALF_BITS

        for group in self._file.groups(np.arange(len(self._file.columns))):
            columns, start = self._file.columns[group[0] : group[-1] + 1], int(group[0])
            copy_rows(
                self._thread_pool, columns, rows, self._loaded, start * self._loaded.column_step
            )
        names = ["channels", "amounts", "target"] + ["exponents"] * (len(self._rows.exponents) > 0)
        own = self._rows._replace(**{x: getattr(self._rows, x).take(rows, axis=0) for x in names})
        trees = self._trees._replace(counts=self._trees.counts.take(rows, axis=1))
        self._bind(own, trees, self._pack(self._loaded))
        for _, node, depth in subtrees:
            self._firsts[0], self._stops[0] = node, node + 1
            for _ in range(depth, self._plan.max_depth):
                super().find_splits()
                if not super().split():
                    break
        row_of_item[items] = rows[row_of_item[items]]

    def _number_by_level(self) -> None:
        nodes, n_nodes = self._nodes.fields, self._frontiers["end"][0]
        feature, left = nodes.feature[:n_nodes], nodes.left[:n_nodes]
        levels = [np.zeros(1, dtype=np.int32)]
        while len(parents := levels[-1][feature[levels[-1]] != LEAF]) > 0:
            levels.append(np.stack([left[parents], left[parents] + 1], axis=1).reshape(-1))
        order = np.concatenate(levels)
        for field in nodes:
            field[:n_nodes] = field[order]
        splits = np.flatnonzero(feature != LEAF)
        left[splits] = 1 + 2 * np.arange(len(splits))
