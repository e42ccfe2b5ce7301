"""Sparse matrices: looking up a value, cutting columns, and binning them entry by entry."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.cuts import cut_values
from gpuensemble.backends.cpu.runtime.intrinsics import get
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.matrices import Cuts, Edges, Sparse
from gpuensemble.backends.rules.ops import where
from gpuensemble.backends.rules.splits import MISSING_BIN


class CsrArrays(NamedTuple):
    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    unstored: float


class SortedColumns(NamedTuple):
    """The entries feature by feature, each feature's by value and NaN last."""

    start: np.ndarray
    rows: np.ndarray  # uint32
    values: np.ndarray


class SparseBins(NamedTuple):
    """The entries of each column that are not in the bin of 0.0, by bin but the missing last."""

    start: np.ndarray
    rows: np.ndarray  # uint32
    bins: np.ndarray  # uint8
    zero_bins: np.ndarray  # by column
    n_rows: int


class TransposeJob(NamedTuple):
    matrix: CsrArrays
    columns: SortedColumns
    order: np.ndarray
    row_of_entry: np.ndarray
    next_place: np.ndarray


class CutJob(NamedTuple):
    columns: SortedColumns
    cuts: Cuts
    weights: np.ndarray  # by row
    total_weight: int
    n_bins: int
    values: np.ndarray  # scratch for the longest column and one more
    scratch: np.ndarray  # int64: two such


class EncodeJob(NamedTuple):
    columns: SortedColumns
    edges: Edges
    out: SparseBins


def pack(X: Sparse) -> Record:
    return Record(CsrArrays(X.data, X.indices, X.indptr, X.unstored))


def value_at(X: CsrArrays, row: int, feature: int) -> float:
    entry, length = get(X.indptr, row), get(X.indptr, row + 1) - get(X.indptr, row)
    if length == 0:
        return X.unstored
    while length > 1:
        half = length >> 1
        entry += where(get(X.indices, entry + half) <= feature, half, 0)
        length -= half
    return where(get(X.indices, entry) == feature, get(X.data, entry), X.unstored)


@Kernel
def scatter_to_columns(job: TransposeJob, task: int, thread: int) -> int:
    for i in range(len(job.order)):
        entry = job.order[i]
        place = job.next_place[job.matrix.indices[entry]]
        job.next_place[job.matrix.indices[entry]] = place + 1
        job.columns.rows[place] = job.row_of_entry[entry]
        job.columns.values[place] = job.matrix.data[entry]
    return 0


def _order_of(values: np.ndarray) -> np.ndarray:
    """Counts take a radix sort, which is several times faster."""
    with np.errstate(invalid="ignore"):
        counts = values.astype(np.uint16)
    return np.argsort(counts, stable=True) if np.array_equal(counts, values) else np.argsort(values)


def by_column(X: Sparse) -> SortedColumns:
    """One sort of all the values, scattered in that order, sorts every column."""
    start = np.cumulative_sum(np.bincount(X.indices, minlength=X.shape[1]), include_initial=True)
    columns = SortedColumns(start, np.empty(len(X.data), dtype=np.uint32), np.empty_like(X.data))
    row_of_entry = np.repeat(np.arange(X.shape[0], dtype=np.uint32), np.diff(X.indptr))
    job = TransposeJob(pack(X).nested, columns, _order_of(X.data), row_of_entry, start.copy())
    scatter_to_columns(job)()
    return columns


@Kernel
def cut_columns(job: CutJob, task: int, thread: int) -> int:
    columns, cuts, values, weights = job.columns, job.cuts, job.values, job.scratch[0]
    for feature in range(len(columns.start) - 1):
        begin, end = columns.start[feature], columns.start[feature + 1]
        unstored = job.total_weight
        for entry in range(begin, end):
            unstored -= job.weights[columns.rows[entry]]
        # The unstored entries go in as one zero, before the first value that is not negative.
        n = 0
        for entry in range(begin, end + 1):
            if unstored > 0 and not (entry < end and columns.values[entry] < 0):
                values[n], weights[n] = 0, unstored
                unstored = 0
                n += 1
            if entry < end:
                values[n], weights[n] = columns.values[entry], job.weights[columns.rows[entry]]
                n += 1
        at = cuts.start[feature]
        n_cuts = cut_values(
            values[:n], weights, job.scratch[1], job.n_bins, cuts.below[at:], cuts.above[at:]
        )
        cuts.start[feature + 1] = at + n_cuts
    return 0


def find_cuts(X: Sparse, weights: np.ndarray | None, n_bins: int) -> Cuts:
    columns = by_column(X)
    lengths = np.diff(columns.start)
    weights = np.ones(X.shape[0], dtype=np.int64) if weights is None else weights
    size, longest = np.minimum(lengths, n_bins - 1).sum(), lengths.max() + 1
    cuts = Cuts(np.empty(size), np.empty(size), np.zeros(len(columns.start), dtype=np.int64))
    scratch = np.empty(longest, dtype=X.dtype), np.empty((2, longest), dtype=np.int64)
    cut_columns(CutJob(columns, cuts, weights, int(weights.sum()), n_bins, *scratch))()
    return Cuts(cuts.below[: cuts.start[-1]], cuts.above[: cuts.start[-1]], cuts.start)


@Kernel
def encode_columns(job: EncodeJob, task: int, thread: int) -> int:
    columns, out = job.columns, job.out
    n = 0
    for column in range(len(job.edges.features)):
        edges = job.edges.values[job.edges.start[column] : job.edges.start[column + 1]]
        n_below = 0
        while n_below < len(edges) and edges[n_below] < 0:
            n_below += 1
        out.zero_bins[column] = n_below + 1
        feature = job.edges.features[column]
        n_below = 0
        for entry in range(columns.start[feature], columns.start[feature + 1]):
            value = columns.values[entry]
            while n_below < len(edges) and edges[n_below] < value:
                n_below += 1
            index = n_below + 1 if value == value else MISSING_BIN
            out.rows[n], out.bins[n] = columns.rows[entry], index
            n += index != out.zero_bins[column]
        out.start[column + 1] = n
    return 0


def encode(X: Sparse, edges: Edges) -> SparseBins:
    columns, n_columns = by_column(X), len(edges.features)
    size = np.diff(columns.start)[edges.features].sum()
    start, zero_bins = np.zeros(n_columns + 1, dtype=np.int64), np.empty(n_columns, dtype=np.int64)
    rows, indices = np.empty(size, np.uint32), np.empty(size, np.uint8)
    binned = SparseBins(start, rows, indices, zero_bins, X.shape[0])
    encode_columns(EncodeJob(columns, edges, binned))()
    return binned
