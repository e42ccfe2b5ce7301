"""Growing a tree whose bins do not fit in memory.

Level by level, small nodes would read the file at random. So only the few *large* nodes search
the file, a strip of whole columns at a time. The rows of the others are *loaded*, as many as fit,
in one pass over the file, and their subtrees are grown to the end. A node's draws come from its
key alone, so the order changes nothing but the nodes' numbers, which are put right at last.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends import spill
from gpuensemble.backends.cpu.forest import bins
from gpuensemble.backends.cpu.forest.state import FIRST, N_NODES, ROW, STOP
from gpuensemble.backends.cpu.forest.workspace import CpuForest
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.rules.splits import LEAF

HALF_BITS = 32


class Bud(NamedTuple):
    """A node that has not been searched."""

    n_rows: int
    node: int
    depth: int


class PagedForest(CpuForest):
    def _encode(self, X: Matrix) -> Record:
        thread_pool, plan, room = self._thread_pool, self._plan, self._room
        self._codes = bins.encode_columns(thread_pool, X, self._bins.as_edges(), in_file=True)
        self._codes.keep_within(room.window)
        columns = self._codes.columns
        self._loaded = bins.make_matrix(room.n_loaded, len(columns), columns.dtype, plan)
        return self._searchable(bins.by_column(columns))

    def find_splits(self) -> None:
        """Grow the whole tree."""
        batch, matrix = self._batch, self._matrix
        buds = sorted(self._split_large_nodes(), reverse=True)
        while buds:
            load, waiting, room = [], [], self._room.n_loaded
            for bud in buds:
                if bud.n_rows <= room:
                    load.append(bud)
                    room -= bud.n_rows
                else:
                    waiting.append(bud)
            self._grow_in_memory(load)
            self._bind(batch, matrix)
            buds = waiting
        self._number_by_level()

    def split(self) -> bool:
        return False

    def _split_large_nodes(self) -> list[Bud]:
        """Returns the buds that are left."""
        plan, nodes, n_features = self._plan, self._nodes.fields, len(self._codes.columns)
        buds, small = [Bud(int(nodes.n_rows[0, 0]), 0, 0)], []
        while buds:
            bud = buds.pop()
            # A subtree this shallow reads fewer columns than a load would.
            n_searched = (1 << min(plan.max_depth - bud.depth, 62)) - 1
            if bud.n_rows <= self._room.n_loaded and n_searched * plan.n_node_columns > n_features:
                small.append(bud)
                continue
            self._levels[0, [FIRST, STOP]] = bud.node, bud.node + 1
            for _ in self._search_in_runs(budget=1):
                if self._codes.window is not None:
                    spill.release(self._codes.columns)
            if super().split() and bud.depth + 1 < plan.max_depth:
                children = range(*self._levels[0, [FIRST, STOP]])
                buds += [Bud(int(nodes.n_rows[0, c]), c, bud.depth + 1) for c in children]
        return small

    def _grow_in_memory(self, buds: list[Bud]) -> None:
        """Meanwhile the items name their rows by their places in the load."""
        begin, row_of_item = self._nodes.fields.begin[0], self._items[0, :, ROW]
        runs = [np.arange(begin[bud.node], begin[bud.node] + bud.n_rows) for bud in buds]
        items = np.concatenate(runs)
        del runs
        rows = row_of_item[items] << HALF_BITS
        rows |= items
        rows.sort()
        row_of_item[rows & ((1 << HALF_BITS) - 1)] = np.arange(len(rows))
        rows >>= HALF_BITS

        for group in self._codes.groups(np.arange(len(self._codes.columns))):
            columns = self._codes.columns[group[0] : group[-1] + 1]
            bins.copy_rows(self._thread_pool, columns, rows, self._loaded, 0, int(group[0]))
        batch = self._batch
        batch = batch._replace(
            channels=batch.channels.take(rows, axis=0),
            amounts=batch.amounts.take(rows, axis=0),
            target=batch.target.take(rows, axis=0),
            exponents=batch.exponents.take(rows) if len(batch.exponents) else batch.exponents,
            counts=batch.counts.take(rows, axis=1),
        )
        self._bind(batch, self._searchable(self._loaded))
        for bud in buds:
            self._levels[0, [FIRST, STOP]] = bud.node, bud.node + 1
            for _ in range(bud.depth, self._plan.max_depth):
                super().find_splits()
                if not super().split():
                    break
        row_of_item[items] = rows[row_of_item[items]]

    def _number_by_level(self) -> None:
        nodes, n_nodes = self._nodes.fields, self._levels[0, N_NODES]
        feature, left = nodes.feature[0, :n_nodes], nodes.left[0, :n_nodes]
        levels = [np.zeros(1, dtype=np.int32)]
        while len(parents := levels[-1][feature[levels[-1]] != LEAF]) > 0:
            levels.append(np.stack([left[parents], left[parents] + 1], axis=1).reshape(-1))
        order = np.concatenate(levels)
        for field in nodes:
            field[0, :n_nodes] = field[0, order]
        splits = np.flatnonzero(feature != LEAF)
        left[splits] = 1 + 2 * np.arange(len(splits))
