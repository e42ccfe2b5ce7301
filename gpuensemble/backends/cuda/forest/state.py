"""A growing batch as kernels see it.

An *item* is a row in one tree: an int64 with the number of its draws above the row's number. A
node's items are consecutive, in any order. Each level moves them from one buffer to the other.
"""

from typing import Any, NamedTuple

from gpuensemble.backends.cuda.binning.encode import code_at
from gpuensemble.backends.cuda.runtime.language import WARP, Pointer, atomic_add
from gpuensemble.backends.cuda.runtime.matrix import entry_at
from gpuensemble.backends.cuda.runtime.threads import first_above
from gpuensemble.backends.protocol.forest import RowStatistics
from gpuensemble.backends.rules.impurity import in_common_unit, in_node_unit

HALF_BITS = 32
HALF_MASK = (1 << HALF_BITS) - 1
# A *small* node has a lane for each of its rows. The others are *large*, and *huge* if several
# blocks share their rows.
SMALL_ROWS = WARP
# Above every bin.
NO_CODE = 1 << 16

# Fields of `Level.splits`. The threshold goes between the bins FIRST and LAST; if LAST is
# NO_CODE, the missing values go right and all others left.
POSITION, LOW, HIGH, FIRST, LAST, HAS_MISSING, LEFT_ROWS, LEFT_WEIGHT = range(8)
SPLIT_FIELDS = 8

# The planes of a histogram.
ROWS, WEIGHT, FIRST_CHANNEL = range(3)


class Table(NamedTuple):
    """The batch's nodes, level by level; within a level, tree by tree. See `GrownNodes`."""

    tree: Pointer
    key: Pointer
    begin: Pointer  # of the node's items
    feature: Pointer
    threshold: Pointer
    missing_left: Pointer
    left: Pointer  # a place in this table
    n_rows: Pointer
    weight: Pointer
    gain: Pointer
    constant: Pointer


TABLE_DTYPES = Table(
    tree="int32",
    key="int64",
    begin="int32",
    feature="int32",
    threshold="float64",
    missing_left="bool",
    left="int32",
    n_rows="int32",
    weight="int64",
    gain="float64",
    constant="float64",
)


class SparseColumns(NamedTuple):
    """The bins of a sparse matrix, column by column."""

    start: Pointer  # int64: where each feature's entries begin
    rows: Pointer  # int32, ascending within a feature
    codes: Pointer  # uint16
    zero_codes: Pointer  # by feature
    n_rows: int
    # int64 (n_trees, n_rows): the last large node that had the row, above the number of its draws.
    homes: Pointer
    totals: Pointer  # int64 (blocks, planes): the sums of the node that a block is searching


class Columns(NamedTuple):
    """The binned rows, with the tables of `Bins`. Code for what is None is not compiled."""

    dense: Any  # StridedCodes, or None
    sparse: SparseColumns | None
    is_categorical: Pointer  # or None
    below: Pointer
    above: Pointer
    edges: Pointer
    start: Pointer
    exact_thresholds: int


class Exponents(NamedTuple):
    """Those of the frontier's nodes, as in `RowStatistics`."""

    by_node: Pointer
    first_node: int


class Batch(NamedTuple):
    """From `ForestPlan` and `TreeBatch`. Flags are integers, which specialise no kernel."""

    columns: Columns
    rows: RowStatistics
    features: Pointer  # `TreeBatch.columns`
    min_weight: Pointer
    min_gain: Pointer
    min_category_weight: Pointer
    n_features: int
    is_random: int
    n_outputs: int
    n_channels: int
    min_rows_split: int
    min_rows_leaf: int
    n_tree_columns: int
    n_node_columns: int
    exponents: Exponents | None  # None if the rows have none


class Level(NamedTuple):
    """The frontier: the table's nodes from `first` to `stop`."""

    table: Table
    first: int
    stop: int
    items: Pointer
    splits: Pointer  # int64 (stop - first, SPLIT_FIELDS), written for nodes that have a feature
    # int64 (table's nodes, SET_WORDS), or None without categorical features. Between searching and
    # splitting, a set has the node's levels that do not go with the missing values.
    sets: Pointer


class Group(NamedTuple):
    """Some of a node's items, and the columns that they are summed for."""

    tree: int
    node: int
    items: Pointer
    n_items: int
    features: Pointer  # in shared memory
    n_columns: int


class Queue(NamedTuple):
    """Nodes in any order, each cut into pieces that are numbered through the queue."""

    size: Pointer  # one int64: the number of entries above the number of pieces
    nodes: Pointer
    first_piece: Pointer


def bin_at(columns: Columns, row: int, feature: int) -> int:
    if columns.sparse is None:
        return code_at(columns.dense, row, feature)
    sparse = columns.sparse
    entry = entry_at(sparse.start, sparse.rows, feature, row)
    return sparse.codes[entry] if entry >= 0 else sparse.zero_codes[feature]


def has_categories(columns: Columns, feature: int) -> bool:
    if columns.is_categorical is None:
        return False
    return columns.is_categorical[feature]


def row_of(item: int) -> int:
    return item & HALF_MASK


def count_of(item: int) -> int:
    return item >> HALF_BITS


def weight_of(rows: RowStatistics, item: int) -> int:
    return rows.weights[row_of(item)] * count_of(item)


def amount_of(batch: Batch, node: int, item: int, entry: int) -> int:
    """What an item adds to its node for one of its row's entries in `amounts`."""
    if batch.exponents is None:
        return batch.rows.amounts[entry] * count_of(item)
    exponent = batch.exponents.by_node[node - batch.exponents.first_node]
    amount = in_node_unit(batch.rows.amounts[entry], batch.rows.exponents[row_of(item)], exponent)
    return amount * count_of(item)


def recorded_gain(batch: Batch, node: int, gain: float) -> float:
    if batch.exponents is None:
        return gain
    exponent = batch.exponents.by_node[node - batch.exponents.first_node]
    return in_common_unit(gain, exponent, batch.rows.gain_power)


def split_of(level: Level, node: int) -> Pointer:
    return level.splits + (node - level.first) * SPLIT_FIELDS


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
