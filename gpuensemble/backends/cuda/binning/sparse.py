"""The bins of a sparse matrix, by row."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.cuda.binning.encode import EdgeTable, bin_of, edge_table
from gpuensemble.backends.cuda.runtime.buffers import empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import kernel, uint8
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.matrix import Matrix, dtype_of, entry_at, matrix_of
from gpuensemble.backends.cuda.runtime.threads import first_above, grid_index, grid_size
from gpuensemble.backends.protocol.matrices import Edges, Sparse


class SparseBins(NamedTuple):
    """A binned sparse matrix: an entry for each cell outside its column's bin of 0.0."""

    start: IntPointer  # int64 (n_rows + 1,): where each row's entries start
    rows: IntPointer  # int32, for each entry
    columns: IntPointer  # int32, ascending within a row
    bins: IntPointer  # uint8
    zero_bins: IntPointer  # uint8 (n_columns,)
    n_rows: int
    n_columns: int
    is_sparse: bool = True


class Binning(NamedTuple):
    X: Matrix
    table: EdgeTable
    first_column: IntPointer  # int64 (n_features + 1,)
    zero_bins: IntPointer


def encode_sparse(gpu: Gpu, X: Sparse, edges: Edges) -> SparseBins:
    (n_rows, n_features), n_stored = X.shape, X.data.shape[0]
    first_column = gpu.upload(np.searchsorted(edges.features, np.arange(n_features + 1)))
    table = edge_table(gpu, edges, dtype_of(X))
    zero_bins = empty(gpu, table.n_columns, "uint8")
    launch_over(gpu, write_zero_bins, table.n_columns, table, zero_bins)()
    binning = Binning(matrix_of(gpu, X), table, first_column, zero_bins)
    before = zeros(gpu, n_stored + 1, "int64")
    launch_over(gpu, count_entries, n_stored, binning, n_stored, before)()
    before = gpu.xp.cumulative_sum(before)
    n_entries = int(gpu.download(before[-1:])[0])
    binned = SparseBins(
        start=gpu.xp.take(before, X.indptr),
        rows=empty(gpu, n_entries, "int32"),
        columns=empty(gpu, n_entries, "int32"),
        bins=empty(gpu, n_entries, "uint8"),
        zero_bins=zero_bins,
        n_rows=n_rows,
        n_columns=table.n_columns,
    )
    launch_over(gpu, write_entries, n_stored, binning, n_stored, before, binned)()
    return binned


def sparse_bin(binned: SparseBins, row: int, column: int) -> int:
    entry = entry_at(binned.start, binned.columns, row, column)
    return binned.bins[entry] if entry >= 0 else binned.zero_bins[column]


@kernel(threads=256)
def write_zero_bins(table: EdgeTable, zero_bins: IntPointer) -> None:
    for column in range(grid_index(), table.n_columns, grid_size()):
        zero_bins[column] = uint8(bin_of(table, column, 0.0))


@kernel(threads=256)
def count_entries(binning: Binning, n_stored: int, counts: IntPointer) -> None:
    """Write how many entries each stored value makes, one place after its own."""
    for stored in range(grid_index(), n_stored, grid_size()):
        own = binning.first_column + binning.X.indices[stored]
        count = 0
        for column in range(own[0], own[1]):
            index = bin_of(binning.table, column, binning.X.origin[stored])
            count += index != binning.zero_bins[column]
        counts[stored + 1] = count


@kernel(threads=256)
def write_entries(binning: Binning, n_stored: int, before: IntPointer, binned: SparseBins) -> None:
    for stored in range(grid_index(), n_stored, grid_size()):
        row = first_above(binning.X.indptr, 0, binned.n_rows, stored) - 1
        own = binning.first_column + binning.X.indices[stored]
        entry = before[stored]
        for column in range(own[0], own[1]):
            index = bin_of(binning.table, column, binning.X.origin[stored])
            if index != binning.zero_bins[column]:
                binned.rows[entry] = row
                binned.columns[entry] = column
                binned.bins[entry] = uint8(index)
                entry += 1
