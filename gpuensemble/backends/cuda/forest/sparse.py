"""Large nodes of a sparse matrix, which are summed by a column's entries.

A block first claims its node's rows, and then knows them among the entries. The rows without one
lie in the bin of zero, whose sums are what the entries leave of the node's.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.cuda.binning.encode import EdgeTable, bin_of, edge_table
from gpuensemble.backends.cuda.forest import state
from gpuensemble.backends.cuda.forest.state import HALF_BITS, FeatureGroup, ForestState, row_of
from gpuensemble.backends.cuda.forest.summary import add_merged
from gpuensemble.backends.cuda.runtime import language, threads
from gpuensemble.backends.cuda.runtime.buffers import empty
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import block_size, thread_index
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.matrix import Matrix, dtype_of, matrix_of
from gpuensemble.backends.cuda.runtime.threads import lane_index
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Sparse

# A column with more entries than this for each of a node's rows is searched for those instead.
LOOKUP_COST = 16

uint16 = language.Intrinsic("((unsigned short)({0}))", np.uint16)


class BinnedItem(NamedTuple):
    item: int  # drawn 0 times if it is not the node's
    bin_index: int


def encode_columns(gpu: Gpu, X: Sparse, bins: Bins) -> state.SparseColumns:
    """All but `node_of_row` and `totals`, which depend on the batch."""
    xp, (n_rows, n_features), n_stored = gpu.xp, X.shape, X.data.shape[0]
    order = xp.argsort(X.indices, stable=True)
    features = xp.arange(n_features + 1, dtype=xp.int32, device=gpu.device)
    columns = state.SparseColumns(
        start=xp.searchsorted(xp.take(X.indices, order), features),
        rows=empty(gpu, n_stored, "int32"),
        bins=empty(gpu, n_stored, "uint16"),
        zero_bins=gpu.upload(bins.zero_bins().astype(np.uint16)),
        n_rows=n_rows,
    )
    table = edge_table(gpu, bins.as_edges(), dtype_of(X))
    launch_over(gpu, write_columns, n_stored, matrix_of(gpu, X), table, order, columns, n_stored)()
    return columns


@language.kernel(threads=256)
def write_columns(
    X: Matrix, table: EdgeTable, order: IntPointer, columns: state.SparseColumns, n_stored: int
) -> None:
    for entry in range(threads.grid_index(), n_stored, threads.grid_size()):
        stored = order[entry]
        columns.rows[entry] = threads.first_above(X.indptr, 0, X.n_rows, stored) - 1
        columns.bins[entry] = uint16(bin_of(table, X.indices[stored], X.origin[stored]))


def node_totals(forest: ForestState) -> IntPointer:
    return forest.sparse.totals + language.block_index() * state.count_planes(forest)


def claim_rows(forest: ForestState, tree: int, node: int, items: IntPointer, n_items: int) -> None:
    """Mark the node's rows as its own, and sum them. Both may be read after a barrier."""
    totals = node_totals(forest)
    node_of_row = forest.sparse.node_of_row + tree * forest.sparse.n_rows
    for plane in range(thread_index(), state.count_planes(forest), block_size()):
        totals[plane] = n_items if plane == state.ROWS else 0
    language.sync_block()
    for first in range(thread_index() - lane_index(), n_items, block_size()):
        item = 0
        if first + lane_index() < n_items:
            item = items[first + lane_index()]
            language.atomic_store(
                node_of_row, row_of(item), (node << HALF_BITS) + state.count_of(item)
            )
        add_merged(totals, state.WEIGHT, state.weight_of(forest, item))
        for output in range(forest.plan.n_outputs):
            entry = row_of(item) * forest.plan.n_outputs + output
            amount = state.amount_of(forest, node, item, entry)
            add_merged(totals, state.FIRST_CHANNEL + forest.rows.channels[entry], amount)


def count_steps(forest: ForestState, group: FeatureGroup, feature: int) -> int:
    """The steps to a node's bins in a column: one for each entry, or one for each item."""
    if forest.sparse is None:
        return group.n_items
    n_entries = forest.sparse.start[feature + 1] - forest.sparse.start[feature]
    return group.n_items if n_entries > LOOKUP_COST * group.n_items else n_entries


def item_at_step(forest: ForestState, group: FeatureGroup, feature: int, step: int) -> BinnedItem:
    if forest.sparse is None:
        return BinnedItem(group.items[step], state.bin_at(forest, group.items[step], feature))
    sparse = forest.sparse
    if count_steps(forest, group, feature) < sparse.start[feature + 1] - sparse.start[feature]:
        return BinnedItem(group.items[step], state.bin_at(forest, group.items[step], feature))
    entry = sparse.start[feature] + step
    row = sparse.rows[entry]
    # Other blocks claim other rows meanwhile, but never for this node.
    claim = language.atomic_load(sparse.node_of_row, group.tree * sparse.n_rows + row)
    count = claim & state.HALF_MASK if claim >> HALF_BITS == group.node else 0
    return BinnedItem((count << HALF_BITS) + row, sparse.bins[entry])
