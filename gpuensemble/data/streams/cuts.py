"""The cuts of streamed columns, exactly as if they had been sorted, usually in two passes.

The first tallies each column in some thousand cells, whose edges come from a sample. Cut the
cells as if each were one value with its rows' weight. If every cell that is cut after, and the
last, does hold a single value, those are the true cuts: a cell that reaches the weight cap is
always among them, so the others add up as their values would. The next pass picks out the values
of the cells that fail the test, which then take their cell's place.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuensemble.backends import backend_of
from gpuensemble.backends.cpu.binning.streamed import CellCounter
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.matrices import Cuts
from gpuensemble.data.streams.stream import Stream

# A cell's edge and tally take about as much memory as this many values that are picked out.
VALUES_PER_CELL = 8
LEAST_CELLS_PER_BIN = 8
# The bins do not exist yet, so the columns that are worked on together may take most of the budget.
BUDGET_SHARE = 0.8
TALLY_BLOCKS = 5


def streamed_cuts(
    X: Stream, weights: np.ndarray | None, n_bins: int, chosen: np.ndarray | None = None
) -> Cuts:
    """As `Backend.find_cuts`, on the processors that the rows are with: of all or some features."""
    chosen = np.arange(X.shape[1]) if chosen is None else chosen
    n_rows, n_features = X.shape[0], len(chosen)
    wanted = max(math.isqrt(n_rows * n_bins // VALUES_PER_CELL), LEAST_CELLS_PER_BIN * n_bins)
    n_cells = max(min(wanted, len(X.sampled.rows)), 1)
    n_picked = min(2 * n_rows * n_bins // n_cells, n_rows)
    per_value = X.dtype.itemsize + (0 if weights is None else 8)
    per_column = 8 * VALUES_PER_CELL * n_cells + per_value * n_picked
    n_groups = min(
        math.ceil(n_features * per_column / X.budget.working_bytes(BUDGET_SHARE)), n_features
    )
    cuts: list[Cuts] = []
    for features in np.array_split(chosen, n_groups):
        edges = [_edges(X.sample(feature), n_cells) for feature in features.tolist()]
        cuts += _cut_columns(X, weights, features, edges, n_bins)
    below, above, _ = map(np.concatenate, zip(*cuts, strict=True))
    return Cuts(below, above, np.cumulative_sum([len(c.below) for c in cuts], include_initial=True))


def _edges(sample: np.ndarray, n_cells: int) -> np.ndarray:
    """Evenly spaced among the sample. A value that is frequent there gets a cell to itself."""
    values, counts = np.unique(sample[~np.isnan(sample)].astype(np.float64), return_counts=True)
    step = max(round(len(values) / n_cells), 1)
    frequent = values[counts > step]
    return np.unique(np.concatenate([values[::step], frequent, _just_below(frequent)]))


def _just_below(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.nextafter(values, -np.inf)


class _ColumnCuts:
    """What is known of a column: the cells that were not looked into, and the others' values."""

    def __init__(self, tallies: np.ndarray, n_bins: int) -> None:
        self.n_bins = n_bins
        weights, self.lowest, self.highest = tallies[tallies[:, 0] > 0].T
        self.weights = weights.astype(np.int64)
        self.picked: list[tuple[np.ndarray, np.ndarray | None]] = []

    def cut(self) -> np.ndarray:
        """Set `cuts`. Returns edges between which every other cell is one that is in doubt."""
        values = np.concatenate([self.lowest, [np.nan], *(part for part, _ in self.picked)])
        parts = [np.ones(len(part), np.int64) if w is None else w for part, w in self.picked]
        weights = np.concatenate([self.weights, [1], *parts])
        self.cuts = backend_of(values, 1).find_cuts(values[:, None], weights, self.n_bins)
        is_decisive = np.isin(self.lowest, self.cuts.below)
        is_decisive[-1:] |= not self.picked  # later, the last cell is exact or gone
        in_doubt = is_decisive & (self.lowest < self.highest)
        self.weight_in_doubt = int(self.weights[in_doubt].sum())
        lowest, highest = self.lowest[in_doubt], self.highest[in_doubt]
        self.lowest, self.highest, self.weights = (
            x[~in_doubt] for x in (self.lowest, self.highest, self.weights)
        )
        return np.column_stack([_just_below(lowest), highest]).ravel()


def _cut_columns(
    X: Stream,
    weights: np.ndarray | None,
    features: np.ndarray,
    edges: list[np.ndarray],
    n_bins: int,
) -> list[Cuts]:
    longest = max(part.n_rows for part in X.parts)

    def sieve(features: np.ndarray, edges: list[np.ndarray], n_bytes: int) -> "_Pass":
        n_rows = n_bytes // (len(features) * X.dtype.itemsize)
        return _Pass(X.n_jobs, features, edges, X.dtype, min(n_rows, longest))

    # Minus infinity gets a cell to itself, since no edge could set it apart later.
    edges = [np.append(-np.inf, own) for own in edges]
    # A column's cells are fetched from memory once for all the rows that are taken in together.
    fine = sieve(features, edges, TALLY_BLOCKS * X.budget.block_bytes)
    tallies = X.reduce(fine.tally, _join_tallies, weights)
    columns = [_ColumnCuts(own, n_bins) for own in tallies]
    del tallies, fine, edges
    total = X.shape[0] if weights is None else int(weights.sum())
    doubts = dict.fromkeys(range(len(columns)), np.empty(0))
    while doubts := {i: own for i in doubts if len(own := columns[i].cut())}:
        expected = np.ceil([columns[i].weight_in_doubt * longest / total for i in doubts])
        coarse = sieve(features[list(doubts)], list(doubts.values()), X.budget.block_bytes)
        for picked in X.map(partial(coarse.pick, expected.astype(int)), weights):
            for i, part in zip(doubts, picked, strict=True):
                columns[i].picked.append(part)
    return [column.cuts for column in columns]


def _join_tallies(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    joins = enumerate([np.add, np.minimum, np.maximum])
    return np.stack([join(one[..., field], other[..., field]) for field, join in joins], axis=-1)


class _Pass(NamedTuple):
    """The arguments of a `CellCounter`, which is made where the rows are."""

    n_jobs: int | None
    features: np.ndarray
    edges: list[np.ndarray]
    dtype: np.dtype
    n_rows: int

    def tally(self, blocks: Iterable[np.ndarray], weights: np.ndarray | None) -> np.ndarray:
        with ThreadPool(self.n_jobs) as thread_pool:
            return CellCounter(thread_pool, *self[1:]).tally(blocks, weights)

    def pick(
        self, expected: np.ndarray, blocks: Iterable[np.ndarray], weights: np.ndarray | None
    ) -> list[tuple[np.ndarray, np.ndarray | None]]:
        with ThreadPool(self.n_jobs) as thread_pool:
            return CellCounter(thread_pool, *self[1:]).pick(blocks, weights, expected)
