"""Counting streamed values in fine *cells*, and collecting those of the cells that hold a cut."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import DType
from gpuensemble.backends.cpu.binning.cuts import CopyJob, copy_columns
from gpuensemble.backends.cpu.binning.encode import FAN
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, load, put
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.records import Strided
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.rules.ops import maximum, minimum, to_float

# Fields of a cell's tally. Integer weights sum to less than 2**53, so floats hold them.
WEIGHT, LOWEST, HIGHEST = range(3)
TALLY_FIELDS = 3
BLOCK = 256
ROWS_PER_TASK = 16 * BLOCK


class Cells(NamedTuple):
    """A value's cell is the number of its column's edges below it."""

    trees: np.ndarray  # (n_columns, all layers of a search tree with FAN edges a node)
    layers: np.ndarray  # where each layer starts
    columns: np.ndarray  # (n_columns, at least n_rows)
    n_rows: np.ndarray  # one number: how many are there
    scratch: np.ndarray  # int64 (n_threads, BLOCK)


class TallyJob(NamedTuple):
    cells: Cells
    weights: np.ndarray  # empty if all are 1
    tallies: np.ndarray  # (n_columns, n_cells, TALLY_FIELDS)


class PickJob(NamedTuple):
    cells: Cells
    rows: np.ndarray  # int32, of the shape of `Cells.columns`
    n_picked: np.ndarray  # by column


def find_cells(cells: Cells, column: int, begin: int, thread: int) -> int:
    """Leave the cells of a block in the thread's scratch, and return how many rows it has."""
    values, tree, found = cells.columns[column], cells.trees[column], cells.scratch[thread]
    n = minimum(BLOCK, cells.n_rows[0] - begin)
    for i in range(n):
        put(found, i, 0)
    for layer in cells.layers:
        for i in range(n):
            node = FAN * get(found, i)
            edges = load(tree, layer + node, FAN)
            put(found, i, node + count(edges < to_float(get(values, begin + i))))
    return n


@Kernel
def tally_column(job: TallyJob, column: int, thread: int) -> int:
    values, found = job.cells.columns[column], job.cells.scratch[thread]
    tallies, is_weighted = job.tallies[column], len(job.weights) > 0
    for begin in range(0, job.cells.n_rows[0], BLOCK):
        for i in range(find_cells(job.cells, column, begin, thread)):
            value, at = to_float(get(values, begin + i)), get(found, i) * TALLY_FIELDS
            if value == value:
                weight = to_float(get(job.weights, begin + i)) if is_weighted else 1.0
                put(tallies, at + WEIGHT, get(tallies, at + WEIGHT) + weight)
                put(tallies, at + LOWEST, minimum(get(tallies, at + LOWEST), value))
                put(tallies, at + HIGHEST, maximum(get(tallies, at + HIGHEST), value))
    return 0


@Kernel
def pick_rows(job: PickJob, column: int, thread: int) -> int:
    """List the rows in odd cells."""
    found, rows = job.cells.scratch[thread], job.rows[column]
    n_picked = 0
    for begin in range(0, job.cells.n_rows[0], BLOCK):
        for i in range(find_cells(job.cells, column, begin, thread)):
            put(rows, n_picked, begin + i)
            n_picked += get(found, i) & 1
    job.n_picked[column] = n_picked
    return 0


class CellCounter:
    """Some features of a run of blocks, each with ascending float64 edges."""

    def __init__(
        self,
        thread_pool: ThreadPool,
        features: np.ndarray,
        edges: list[np.ndarray],
        dtype: DType,
        n_rows: int,
    ) -> None:
        """It takes in `n_rows` rows at a time, so that a column's tables stay in the cache."""
        self._thread_pool, self._features = thread_pool, features
        self._n_cells = 1 + max(map(len, edges))
        spans = [1]  # the cells below an edge of each layer, from the root down
        while spans[0] * FAN < self._n_cells:
            spans.insert(0, spans[0] * FAN)
        sizes = [FAN * -(-self._n_cells // (span * FAN)) for span in spans]
        layers = np.cumulative_sum(sizes, include_initial=True)
        trees = buffers.empty((len(edges), layers[-1]), np.float64)
        trees[...] = np.inf
        for tree, own in zip(trees, edges, strict=True):
            for start, span in zip(layers, spans, strict=False):
                tree[start : start + len(own) // span] = own[span - 1 :: span]
        # An odd number of cache lines, so that columns use different cache sets.
        columns = buffers.empty((len(edges), (n_rows // 32 * 2 + 3) * 16), dtype)
        scratch = buffers.empty((thread_pool.size, BLOCK), np.int64)
        self._cells = Cells(trees, layers[:-1], columns, np.zeros(1, np.int64), scratch)

    def tally(self, blocks: Iterable[np.ndarray], weights: np.ndarray | None) -> np.ndarray:
        """The tallies of each column's cells. NaN is left out."""
        tallies = np.empty((len(self._features), self._n_cells, TALLY_FIELDS))
        tallies[...] = 0.0, np.inf, -np.inf
        for rows in self._take_in(blocks):
            own = np.empty(0, np.int64) if weights is None else np.ascontiguousarray(weights[rows])
            job = tally_column(TallyJob(self._cells, own, tallies))
            self._thread_pool.run(job, len(self._features))
        return tallies

    def pick(
        self, blocks: Iterable[np.ndarray], weights: np.ndarray | None, expected: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """Each column's values in its odd cells, about as many as `expected`, and their weights."""
        columns = self._cells.columns
        listed, n_picked = np.empty(columns.shape, np.int32), np.empty(len(columns), np.int64)
        job = pick_rows(PickJob(self._cells, listed, n_picked))
        values = _Lists(expected, columns.dtype)
        their_weights = _Lists(expected * (weights is not None), np.int64)
        for rows in self._take_in(blocks):
            self._thread_pool.run(job, len(columns))
            for column, n in enumerate(n_picked.tolist()):
                values.extend(column, columns[column].take(listed[column, :n]))
                if weights is not None:
                    their_weights.extend(column, weights[rows].take(listed[column, :n]))
        return [
            (values[column], None if weights is None else their_weights[column])
            for column in range(len(columns))
        ]

    def _take_in(self, blocks: Iterable[np.ndarray]) -> Iterator[slice]:
        """Fill the columns again and again, and say which rows they hold."""
        columns, n_held = self._cells.columns, self._cells.n_rows
        n_done = n_held[0] = 0
        for block in blocks:
            while len(block):
                n_free = columns.shape[1] - n_held[0]
                part, block = block[:n_free], block[n_free:]
                job = CopyJob(Strided(part), self._features, columns, n_held[0], ROWS_PER_TASK)
                self._thread_pool.run(copy_columns(job), -(-len(part) // ROWS_PER_TASK))
                n_held[0] += len(part)
                if len(part) == n_free:
                    yield slice(n_done, n_done := n_done + n_held[0])
                    n_held[0] = 0
        yield slice(n_done, n_done + n_held[0])


class _Lists:
    """Growing vectors that start in one allocation, which unlike many goes back to the system."""

    def __init__(self, sizes: np.ndarray, dtype: DType) -> None:
        self._buffers = np.split(np.empty(sizes.sum(), dtype), np.cumsum(sizes)[:-1])
        self._lengths = [0] * len(sizes)

    def extend(self, index: int, values: np.ndarray) -> None:
        buffer, begin = self._buffers[index], self._lengths[index]
        self._lengths[index] = end = begin + len(values)
        if end > len(buffer):
            buffer = self._buffers[index] = np.pad(buffer, (0, end // 2 + len(values)))
        buffer[begin:end] = values

    def __getitem__(self, index: int) -> np.ndarray:
        return self._buffers[index][: self._lengths[index]]
