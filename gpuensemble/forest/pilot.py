"""Finding the columns that need more than 256 bins, for `max_bins="auto"`.

Fine bins can double the time of a fit, and do nothing for most columns. So two *pilot* trees are
grown with them, on the halves of a sample, and each predicts the other's rows. A column gets them

- if the error rises when the trees' thresholds in it are moved to a coarse grid; or
- if the residuals are autocorrelated along it, at less than a coarse bin's width. That finds a
  rapid cycle, which trees on all the rows would learn but those on a sample cannot.

A needless finding costs only time, so the limits are low.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw
from gpuensemble.backends.rules.splits import LAST_BIN, LEAF, N_BINS
from gpuensemble.data.binning import find_bins
from gpuensemble.data.copies import Partition
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.hashing import feature_hashes, row_hashes
from gpuensemble.data.matrix import take_rows
from gpuensemble.data.weights import Weights
from gpuensemble.model.structure import by_node
from gpuensemble.model.trees import Trees
from gpuensemble.tree.forest_grower import ForestGrower, ForestParameters, count_features
from gpuensemble.tree.sampling import ColumnSample
from gpuensemble.tree.statistics import RowWeights, ValueStatistics

# The sample has the most of: this many rows, this fraction of them, and this many cells a row.
SAMPLE_ROWS, SAMPLE_FRACTION, CELLS_PER_ROW = 8192, 1 / 8, 2
# A wide table's has about this many cells, or this many rows if that is more.
SAMPLE_CELLS, WIDE_SAMPLE_ROWS = 1 << 21, 2048
# It has at most this many cells for each one that the roots of the model's trees read.
CELLS_PER_ROOT_CELL = 8
# A table of no more rows gets fine bins untested, since they cost no more than the test.
FEW_ROWS = 1024
# In a table of no more columns, trees cut each so often that those that matter always need them.
FEW_COLUMNS = 3
# Coarse bins keep random cuts out of a column's tails, where they would do least harm. With no more
# columns than this, that matters: if one needs fine bins for extra trees, all get them.
FEW_RANDOM_COLUMNS = 8
# The pilot's bins: at most this many a column, and for a wide table about this many in all.
PILOT_BINS, ALL_PILOT_BINS = 4096, 1 << 17
# Its memory, from tracing: for each row, each column of the target, each cell and each bin.
ROW_BYTES, TARGET_BYTES, CELL_BYTES, BIN_BYTES = 350, 150, 18, 32
# Many shallow trees together resolve about as much as one that is this much deeper.
EXTRA_DEPTH = 6
# A forest on all the rows resolves more than a tree on few, so the grid has every fourth edge only.
GRID_STEP = 4
# The rise in squared error that counts, as a fraction: this, and at least 1 / sqrt(rows).
LEAST_RISE = 0.02
# The blame for a rise is less sure than the rise. So once a table needs fine bins, this part of
# that rise is enough for a column, and so is this fraction of the trees' gain.
FURTHER_PART, LEAST_IMPORTANCE = 1 / 4, 0.05
# The autocorrelation that counts, in standard errors.
LEAST_Z = 4.5
BLOCK_CELLS = 1 << 15
# Classes become this many of the last bits of their indices, which tell most pairs apart.
CLASS_BITS = 2


class PilotSample(NamedTuple):
    """What the pilot needs beside the sample's X. It is on the host."""

    target: np.ndarray  # float64 (n_rows, width)
    repeats: np.ndarray  # int64: how often each row was drawn
    is_categorical: np.ndarray


def pilot_bytes(data: Dataset) -> int:
    """The most memory that `needs_fine_bins` takes."""
    n_rows, n_features = data.features.shape
    width = sum(_widths(data.classes)) or data.y.shape[1]
    row_bytes = ROW_BYTES + TARGET_BYTES * width + CELL_BYTES * n_features
    n_bins = n_features * min(_count_bins(n_features), n_rows)
    return min(_sample_size(data.features.shape), n_rows) * row_bytes + BIN_BYTES * n_bins


def _count_bins(n_features: int) -> int:
    return min(max(ALL_PILOT_BINS // n_features, N_BINS), PILOT_BINS)


def _widths(classes: list[np.ndarray]) -> list[int]:
    return [1 if len(labels) <= 2 else CLASS_BITS for labels in classes]


def _sample_size(shape: tuple[int, int]) -> int:
    """The most rows that the pilot holds."""
    n_rows, n_features = shape
    fraction = max(SAMPLE_FRACTION, CELLS_PER_ROW / n_features * (n_features > FEW_COLUMNS))
    wanted = max(SAMPLE_ROWS, int(n_rows * fraction))
    return min(wanted, max(SAMPLE_CELLS // n_features, WIDE_SAMPLE_ROWS))


def needs_fine_bins(
    backend: Backend, data: Dataset, coarse: Bins, params: ForestParameters
) -> np.ndarray:
    """By feature, whether trees with those parameters would lose by the coarse bins."""
    n_rows, n_features = data.features.shape
    may_need = ~_is_exact(coarse) & (np.diff(coarse.start) >= GRID_STEP)
    may_need[np.flatnonzero(data.is_categorical)] = False
    if not may_need.any() or n_features == 1:
        return may_need
    root_cells = n_rows * count_features(params.max_features, n_features)
    size = _sample_size(data.features.shape)
    if (affordable := CELLS_PER_ROOT_CELL * root_cells // n_features) < n_rows:
        if affordable <= FEW_ROWS:  # the trees seldom try any one column
            return np.zeros(n_features, dtype=np.bool_)
        size = min(size, affordable)
    rows, repeats = _draw_rows(backend, data, size)
    on_device = backend.from_host(rows)
    target = backend.to_host(take_rows(backend, data.y, on_device))
    sample = PilotSample(_as_numbers(target, data.classes), repeats, data.is_categorical)
    depth = params.max_depth and params.max_depth + EXTRA_DEPTH
    pilot_params = ForestParameters(max_depth=depth, max_features=params.max_features)
    test = partial(_test_columns, sample, coarse, may_need, pilot_params)
    is_needed = data.features.take(backend, on_device).run(backend, test)
    takes_all = params.splitter == "random" and n_features <= FEW_RANDOM_COLUMNS
    return may_need if takes_all and is_needed.any() else is_needed


def _is_exact(bins: Bins) -> np.ndarray:
    """By feature, whether each value has a bin, as far as the cuts tell."""
    n_wide = np.cumulative_sum(bins.above[:-1] < bins.below[1:], include_initial=True)
    first, last = (np.clip(x, 0, len(n_wide) - 1) for x in (bins.start[:-1], bins.start[1:] - 1))
    return (n_wide[last] <= n_wide[first]) & (np.diff(bins.start) < LAST_BIN - 1)


def _draw_rows(backend: Backend, data: Dataset, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Ascending rows and their draws: one draw in each of `size` even parts of the total weight."""
    weights = data.weights.as_integers()
    ends = None if weights is None else np.cumsum(backend.to_host(weights))
    total = data.n_rows if ends is None else int(ends[-1])
    positions = np.arange(min(size, total))
    if total > size:
        begins, sizes = positions * (total / size), total / size
        positions = np.minimum(begins + draw(0, positions) / DRAW_RANGE * sizes, total - 1).astype(
            int
        )
    rows = positions if ends is None else ends.searchsorted(positions, "right")
    return np.unique(rows, return_counts=True)


def _as_numbers(target: np.ndarray, classes: list[np.ndarray]) -> np.ndarray:
    if not classes:
        return target
    widths = _widths(classes)
    indices = np.repeat(target.astype(np.int64), widths, axis=1)
    return (indices >> np.concatenate([np.arange(width) for width in widths]) & 1) * 1.0


def _test_columns(
    sample: PilotSample,
    coarse: Bins,
    may_need: np.ndarray,
    params: ForestParameters,
    backend: Backend,
    X: Matrix,
) -> np.ndarray:
    rows, repeats = _distinct_rows(X, sample)
    if len(rows) <= FEW_ROWS:
        return may_need
    is_repeated = sample.repeats.max() > 1
    weights = Weights(repeats=backend.from_host(sample.repeats) if is_repeated else None)
    bins = find_bins(backend, X, weights, _count_bins(X.shape[1]), sample.is_categorical)

    half = np.arange(len(rows)) % 2
    counts = np.zeros((2, X.shape[0]), dtype=np.int32)
    counts[half, rows] = repeats
    table = _grow(backend, X, bins, sample, params, counts)
    nodes = table.nodes

    def held_out_leaves(trees: Nodes) -> np.ndarray:
        leaves = backend.to_host(backend.predictor(trees).leaves(backend, X, 0, 2))
        return trees.start[1 - half] + leaves[rows, 1 - half]

    leaves, moved = map(held_out_leaves, (nodes, _on_grid(nodes, coarse, may_need)))
    blamed = nodes.feature[_common_ancestors(nodes, leaves, moved)] - LEAF
    target = sample.target[rows]
    values = np.stack([target, nodes.value[nodes.left[leaves]], nodes.value[nodes.left[moved]]])
    # The ranks show what a few wild targets would hide.
    views = [values / (np.abs(target).max() or 1.0), _ranks(values)]
    by_view = np.array([_rises(view, blamed, len(may_need)) for view in views])
    rises, least = by_view.max(axis=0), max(LEAST_RISE, 1 / math.sqrt(len(rows)))
    is_needed = rises > least

    residuals, features = views[1][0] - views[1][2], np.flatnonzero(may_need)
    residuals -= residuals.mean(axis=0)
    blocks = _host_columns(backend, X, rows, features)
    is_needed[features] |= np.concatenate([_are_autocorrelated(b, residuals) for b in blocks])
    if is_needed.any() or by_view.sum(axis=1).max() > 2 * least or len(may_need) <= FEW_COLUMNS:
        is_needed |= rises > least * FURTHER_PART
        is_needed |= table.importances(len(may_need)) > LEAST_IMPORTANCE
    return is_needed & may_need


def _distinct_rows(X: Matrix, sample: PilotSample) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of equal rows, shuffled, and the draws of the set."""
    rows, repeats = np.arange(X.shape[0]), sample.repeats
    if (hashes := feature_hashes(X)) is not None:
        alike = Partition.by(hashes + np.uint64(3) * row_hashes(sample.target))
        rows = np.sort(alike.first)
        repeats = np.bincount(alike.ids, repeats).astype(np.int64)[alike.ids[rows]]
    order = np.argsort(draw(1, np.arange(len(rows))))
    return rows[order], repeats[order]


def _grow(
    backend: Backend,
    X: Matrix,
    bins: Bins,
    sample: PilotSample,
    params: ForestParameters,
    counts: np.ndarray,
) -> Trees:
    target, equal = backend.from_host(sample.target), RowWeights.of(backend, Weights(), X.shape[0])
    statistics = ValueStatistics(backend, target, "squared_error", equal, int(counts.sum()))
    columns = ColumnSample.whole(0, X.shape[1])
    grower = ForestGrower(backend, X, bins, statistics, params, columns, 2, sample.is_categorical)
    tables = grower.batches(range(2), lambda trees: backend.from_host(counts[list(trees)]))
    return Trees.concatenate(list(tables))


def _on_grid(nodes: Nodes, coarse: Bins, is_moved: np.ndarray) -> Nodes:
    """The trees with their thresholds in those features at the nearest points of the grid."""
    threshold = nodes.threshold.copy()
    splits = np.flatnonzero((nodes.feature != LEAF) & is_moved[nodes.feature])
    splits = splits[np.isfinite(threshold[splits])]
    splits = splits[np.argsort(nodes.feature[splits])]
    features, firsts = np.unique(nodes.feature[splits], return_index=True)
    for feature, own in zip(features, np.split(splits, firsts)[1:], strict=True):
        grid = coarse.edges[slice(*coarse.start[feature : feature + 2])][GRID_STEP - 1 :: GRID_STEP]
        threshold[own] = grid[(grid[:-1] / 2 + grid[1:] / 2).searchsorted(threshold[own])]
    return nodes._replace(threshold=threshold)


def _common_ancestors(nodes: Nodes, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For pairs of nodes of one tree, the last node on the way to both."""
    splits = np.flatnonzero(nodes.feature != LEAF)
    children = (by_node(nodes.start, nodes.start[:-1]) + nodes.left)[splits]
    parent = np.zeros(len(nodes.feature), dtype=np.int64)
    parent[children] = parent[children + 1] = splits
    earlier, later, pairs = np.minimum(ones, others), np.maximum(ones, others), np.arange(len(ones))
    while len(pairs := pairs[earlier[pairs] < later[pairs]]):
        both = earlier[pairs], parent[later[pairs]]
        earlier[pairs], later[pairs] = np.minimum(*both), np.maximum(*both)
    return earlier


def _ranks(values: np.ndarray) -> np.ndarray:
    """Of values (3, n_rows, width), each one's mid-rank in its column."""
    ranks = np.empty_like(values)
    for k in range(values.shape[2]):
        _, ids, counts = np.unique(values[..., k], return_inverse=True, return_counts=True)
        ranks[..., k] = (np.cumsum(counts) - counts / 2)[ids]
    return ranks


def _rises(values: np.ndarray, blamed: np.ndarray, n_features: int) -> np.ndarray:
    """By feature, the rise in squared error as a fraction of it. `blamed` counts from 1."""
    target, before, after = values
    old, new = (np.square(predicted - target).sum(axis=1) for predicted in (before, after))
    return np.bincount(blamed, new - old, n_features + 1)[1:] / max(old.sum(), 1e-290)


def _host_columns(
    backend: Backend, X: Matrix, rows: np.ndarray, features: np.ndarray
) -> Iterator[np.ndarray]:
    """Those rows of those columns, in float64 blocks of shape (some columns, n_rows)."""
    if isinstance(X, Sparse):
        table = csr_array(tuple(map(backend.to_host, X[:3])), X.shape).tocsc()
    else:
        table = backend.to_host(X)
    size = max(BLOCK_CELLS // len(rows), 1)
    for first in range(0, len(features), size):
        block = table[:, features[first : first + size]]
        block = block.toarray() if isinstance(X, Sparse) else block
        yield np.add(block.T.take(rows, axis=1), 0.0, dtype=np.float64)


def _are_autocorrelated(columns: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Whether neighbours in each column agree more in their residuals than rows a bin apart do."""
    n_rows = columns.shape[1]
    np.copyto(columns, np.finfo(np.float64).max, where=~np.isfinite(columns))
    # With a row's number in the last bits of its value, any sort orders ties alike.
    mask, order = (1 << n_rows.bit_length()) - 1, columns.view(np.int64)
    order &= ~mask
    order |= np.arange(n_rows)
    columns.sort()
    order &= mask
    lag = max(n_rows // LAST_BIN, 3)
    ordered = (own.take(order) for own in residuals.T)
    terms: np.ndarray = sum(r[:, lag:] * (r[:, lag - 1 : -1] - r[:, :-lag]) for r in ordered)  # type: ignore[assignment]
    return terms.sum(axis=1) > LEAST_Z * np.sqrt(np.square(terms).sum(axis=1))
