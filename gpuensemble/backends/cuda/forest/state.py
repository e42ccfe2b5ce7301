"""A growing batch of trees as the kernels see it.

An *item* is a row in one tree: an int64 with the number of its draws above the row's number. A
node's items are consecutive, in any order. Each level moves them from one buffer to the other.
"""

from typing import NamedTuple

from gpuensemble.aliases import BoolPointer, FloatPointer, IntPointer
from gpuensemble.backends.cuda.binning.encode import StridedBins, strided_bin
from gpuensemble.backends.cuda.runtime.language import WARP, atomic_add
from gpuensemble.backends.cuda.runtime.matrix import entry_at
from gpuensemble.backends.cuda.runtime.threads import first_above
from gpuensemble.backends.protocol.forest import (
    Bins,
    ForestPlan,
    NodeMedians,
    RowStatistics,
    TreeBatch,
)
from gpuensemble.backends.rules.impurity import in_common_unit, in_node_unit
from gpuensemble.backends.rules.medians import clipped_residual

HALF_BITS = 32
HALF_MASK = (1 << HALF_BITS) - 1
# A *small* node has a lane for each of its rows. The others are *large*, and *huge* if several
# blocks share their rows.
SMALL_ROWS = WARP
ABOVE_ALL = 1 << 16

# The planes of a histogram.
ROWS, WEIGHT, FIRST_CHANNEL = range(3)


class NodeTable(NamedTuple):
    """The batch's nodes, level by level; within a level, tree by tree. See `GrownNodes`."""

    feature: IntPointer
    threshold: FloatPointer
    missing_left: BoolPointer
    left: IntPointer  # in this table
    n_rows: IntPointer
    weight: IntPointer
    gain: FloatPointer
    constant: FloatPointer
    tree: IntPointer
    key: IntPointer
    begin: IntPointer  # of the node's items
    # None without categorical features. Between searching and splitting, a bitset has the node's
    # categories that do not go with the missing values.
    bitsets: IntPointer


class SparseColumns(NamedTuple):
    """The bin indices of a sparse matrix, column by column."""

    start: IntPointer  # int64: where each feature's entries begin
    rows: IntPointer  # int32, ascending within a feature
    bins: IntPointer  # uint16
    zero_bins: IntPointer  # by feature
    n_rows: int
    # int64 (n_trees, n_rows): the last large node that had the row, above the number of its draws.
    node_of_row: IntPointer = None
    totals: IntPointer = None  # int64 (blocks, planes): of the node that a block is searching


class Bounds(NamedTuple):
    """For monotonic constraints. `middle` is that of the best split so far."""

    lower: FloatPointer
    upper: FloatPointer
    middle: FloatPointer


class ForestState(NamedTuple):
    """All its arrays are on the device. Code for what is None is not compiled."""

    plan: ForestPlan
    bins: Bins
    dense: StridedBins  # or None
    sparse: SparseColumns  # or None
    n_features: int
    rows: RowStatistics
    trees: TreeBatch
    # The rest are by frontier node, from this one on; None where the fit has none.
    first_node: int = 0
    exponents: IntPointer = None
    medians: NodeMedians = None  # type: ignore[assignment]
    bounds: Bounds = None  # type: ignore[assignment]


class Splits(NamedTuple):
    """The best split of each frontier node that has a feature, as int64.

    The threshold goes between the bins `first` and `last`. If `last` is ABOVE_ALL, the missing
    values go right and all others left.
    """

    position: IntPointer
    low: IntPointer
    high: IntPointer
    first: IntPointer
    last: IntPointer
    has_missing: IntPointer
    left_rows: IntPointer
    left_weight: IntPointer


class Frontier(NamedTuple):
    """The table's nodes from `first` to `stop`."""

    nodes: NodeTable
    first: int
    stop: int
    items: IntPointer
    splits: Splits


class FeatureGroup(NamedTuple):
    """Some of a node's items, and the columns that they are summed for."""

    tree: int
    node: int
    items: IntPointer
    n_items: int
    features: IntPointer  # in shared memory
    n_columns: int


class Queue(NamedTuple):
    """Nodes in any order, each cut into pieces that are numbered through the queue."""

    size: IntPointer  # one int64: the number of entries above the number of pieces
    nodes: IntPointer
    first_piece: IntPointer


def bin_at(forest: ForestState, item: int, feature: int) -> int:
    if forest.sparse is None:
        return strided_bin(forest.dense, row_of(item), feature)
    entry = entry_at(forest.sparse.start, forest.sparse.rows, feature, row_of(item))
    return forest.sparse.bins[entry] if entry >= 0 else forest.sparse.zero_bins[feature]


def count_bins(forest: ForestState, feature: int) -> int:
    return forest.bins.start[feature + 1] - forest.bins.start[feature] + 2


def count_planes(forest: ForestState) -> int:
    return FIRST_CHANNEL + forest.plan.n_channels


def is_categorical(forest: ForestState, feature: int) -> bool:
    if forest.plan.is_categorical is None:
        return False
    return forest.plan.is_categorical[feature]


def row_of(item: int) -> int:
    return item & HALF_MASK


def count_of(item: int) -> int:
    return item >> HALF_BITS


def weight_of(forest: ForestState, item: int) -> int:
    return forest.rows.weights[row_of(item)] * count_of(item)


def amount_of(forest: ForestState, node: int, item: int, entry: int) -> int:
    """What an item adds to its node for one of its row's entries in `amounts`."""
    if forest.medians is not None:
        at = entry + (node - forest.first_node - row_of(item)) * forest.plan.n_outputs
        own = forest.medians
        target = forest.rows.target[entry]
        residual = clipped_residual(target, own.median[at], own.radius[at], own.scale[at])
        return residual * weight_of(forest, item)
    if forest.exponents is None:
        return forest.rows.amounts[entry] * count_of(item)
    exponent = forest.exponents[node - forest.first_node]
    amount = in_node_unit(forest.rows.amounts[entry], forest.rows.exponents[row_of(item)], exponent)
    return amount * count_of(item)


def recorded_gain(forest: ForestState, node: int, gain: float) -> float:
    if forest.exponents is None:
        return gain
    exponent = forest.exponents[node - forest.first_node]
    return in_common_unit(gain, exponent, forest.rows.gain_power)


def enqueue(queue: Queue, node: int, n_rows: int, piece_rows: int) -> int:
    """The node's entry. One atomic takes both it and its pieces, so `first_piece` ascends."""
    n_pieces = (n_rows + piece_rows - 1) // piece_rows
    before = atomic_add(queue.size, 0, (1 << HALF_BITS) + n_pieces)
    entry = before >> HALF_BITS
    queue.nodes[entry] = node
    queue.first_piece[entry] = before & HALF_MASK
    return entry


def count_entries(queue: Queue) -> int:
    return queue.size[0] >> HALF_BITS


def count_pieces(queue: Queue) -> int:
    return queue.size[0] & HALF_MASK


def entry_of_piece(queue: Queue, piece: int) -> int:
    return first_above(queue.first_piece, 0, count_entries(queue), piece) - 1
