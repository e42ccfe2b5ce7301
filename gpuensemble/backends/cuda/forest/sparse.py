"""Large nodes of a sparse matrix, which are summed by a column's entries.

A block first claims its node's rows, and then knows them among the entries. The rows without one
lie in the bin of zero, whose sums are what the entries leave of the node's.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.binning.encode import EdgeTable, bin_of, edge_table
from gpuensemble.backends.cuda.forest.state import (
    FIRST_CHANNEL,
    HALF_BITS,
    HALF_MASK,
    ROWS,
    WEIGHT,
    Batch,
    Group,
    SparseColumns,
    amount_of,
    bin_at,
    count_of,
    row_of,
    weight_of,
)
from gpuensemble.backends.cuda.forest.summary import add_merged
from gpuensemble.backends.cuda.runtime.buffers import empty
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import (
    Intrinsic,
    Pointer,
    atomic_load,
    atomic_store,
    block_index,
    block_size,
    kernel,
    sync_block,
    thread_index,
)
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.matrix import Matrix, dtype_of, matrix_of
from gpuensemble.backends.cuda.runtime.threads import first_above, grid_index, grid_size, lane_index
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Sparse

# A column with more entries than this for each of a node's rows is searched for those instead.
LOOKUP_COST = 16

uint16 = Intrinsic("((unsigned short)({0}))", np.uint16)


class Found(NamedTuple):
    item: int  # drawn 0 times if it is not the node's
    code: int


def encode_columns(gpu: Gpu, X: Sparse, bins: Bins) -> SparseColumns:
    """All but `homes` and `totals`, which depend on the batch."""
    xp, (n_rows, n_features), n_stored = gpu.xp, X.shape, X.data.shape[0]
    order = xp.argsort(X.indices, stable=True)
    features = xp.arange(n_features + 1, dtype=xp.int32, device=gpu.device)
    columns = SparseColumns(
        start=xp.searchsorted(xp.take(X.indices, order), features),
        rows=empty(gpu, n_stored, "int32"),
        codes=empty(gpu, n_stored, "uint16"),
        zero_codes=gpu.upload(bins.zero_codes().astype(np.uint16)),
        n_rows=n_rows,
        homes=None,
        totals=None,
    )
    table = edge_table(gpu, bins.as_edges(), dtype_of(X))
    launch_over(gpu, write_columns, n_stored, matrix_of(gpu, X), table, order, columns, n_stored)()
    return columns


@kernel(threads=256)
def write_columns(
    X: Matrix, table: EdgeTable, order: Pointer, columns: SparseColumns, n_stored: int
) -> None:
    for entry in range(grid_index(), n_stored, grid_size()):
        stored = order[entry]
        columns.rows[entry] = first_above(X.indptr, 0, X.n_rows, stored) - 1
        columns.codes[entry] = uint16(bin_of(table, X.indices[stored], X.origin[stored]))


def node_totals(batch: Batch, sparse: SparseColumns) -> Pointer:
    return sparse.totals + block_index() * (FIRST_CHANNEL + batch.n_channels)


def claim_rows(
    batch: Batch, sparse: SparseColumns, tree: int, node: int, items: Pointer, n_items: int
) -> None:
    """Make the node its rows' home, and sum them. Both may be read after a barrier."""
    totals = node_totals(batch, sparse)
    for plane in range(thread_index(), FIRST_CHANNEL + batch.n_channels, block_size()):
        totals[plane] = n_items if plane == ROWS else 0
    sync_block()
    for first in range(thread_index() - lane_index(), n_items, block_size()):
        item = 0
        if first + lane_index() < n_items:
            item = items[first + lane_index()]
            home = (node << HALF_BITS) + count_of(item)
            atomic_store(sparse.homes, tree * sparse.n_rows + row_of(item), home)
        add_merged(totals, WEIGHT, weight_of(batch.rows, item))
        for output in range(batch.n_outputs):
            entry = row_of(item) * batch.n_outputs + output
            amount = amount_of(batch, node, item, entry)
            add_merged(totals, FIRST_CHANNEL + batch.rows.channels[entry], amount)


def count_visits(batch: Batch, group: Group, feature: int) -> int:
    """The steps to a node's bins in a column: one for each entry, or one for each item."""
    if batch.columns.sparse is None:
        return group.n_items
    start = batch.columns.sparse.start
    n_entries = start[feature + 1] - start[feature]
    return group.n_items if n_entries > LOOKUP_COST * group.n_items else n_entries


def look_up(batch: Batch, group: Group, feature: int, index: int) -> Found:
    item = group.items[index]
    return Found(item, bin_at(batch.columns, row_of(item), feature))


def visit(batch: Batch, group: Group, feature: int, index: int) -> Found:
    if batch.columns.sparse is None:
        return look_up(batch, group, feature, index)
    sparse = batch.columns.sparse
    if count_visits(batch, group, feature) < sparse.start[feature + 1] - sparse.start[feature]:
        return look_up(batch, group, feature, index)
    entry = sparse.start[feature] + index
    row = sparse.rows[entry]
    # Other blocks claim other rows meanwhile, but never for this node.
    home = atomic_load(sparse.homes, group.tree * sparse.n_rows + row)
    count = home & HALF_MASK if home >> HALF_BITS == group.node else 0
    return Found((count << HALF_BITS) + row, sparse.codes[entry])
