"""Columns with few values share a byte, so that one addition sums a row for all of them.

A *bundle* has a code for each combination of its columns' bins that occurs. It grows by a column
at a time. Rows in that column's most common bin keep their code; the others get a new one, whose
*parent* is the code they had. So exclusive columns, such as dummies, cost one code each. Passing
sums from codes to their parents gives back each column's histogram, and the common bin is the rest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.columns import BinnedMatrix
from gpuensemble.backends.cpu.boosting.feature_blocks import LANES
from gpuensemble.backends.cpu.boosting.histogram import LOW_HALF
from gpuensemble.backends.cpu.boosting.scan import NO_COLUMN, WIDE
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import as_bits, count_bits, get, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined, routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.rules.ops import maximum, minimum, where
from gpuensemble.backends.rules.record import GRADIENT, HESSIAN, NODE_FIELDS
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS

# A column may join a bundle if it has no more bins, and a table if it has this many rows.
MAX_MEMBER_BINS = 17
MIN_ROWS = 4096
# Bundles are used if they leave no more than this share of a tree's columns.
MAX_SHARE = 0.75
# At every node, a code costs about as much as a column costs for this many rows of the table.
ROWS_PER_CODE = 4
# The code of rows that are in the common bin of every column.
ROOT = MISSING_BIN + 1
SAMPLED_ROWS = 255
ROW_BATCH = 64


class Joining(NamedTuple):
    """A column joins the open bundle. The tables by code are as in `Bundles`."""

    columns: np.ndarray  # as in Codes
    n_rows: int
    max_new_codes: int
    bundle: np.ndarray  # uint8 by row
    sizes: np.ndarray  # (2,): its numbers of codes and of columns
    parents: np.ndarray
    cells: np.ndarray
    common: np.ndarray  # by column
    rows: np.ndarray  # uint32 (n_rows,), scratch
    children: np.ndarray  # uint8 [code][bin], scratch


class Bundles(NamedTuple):
    """By *lane* of the tiles, which holds a bundle or a single column."""

    codes: BinnedMatrix
    singles: np.ndarray  # its column, or NO_COLUMN for a bundle
    start: np.ndarray  # a bundle's columns are members[start[lane] : start[lane + 1]]
    members: np.ndarray
    member_bins: np.ndarray  # no bin of a lane's columns is this high
    common: np.ndarray  # the most common bin of each member; LANES longer
    parents: np.ndarray  # (n_lanes, N_BINS), by code
    cells: np.ndarray  # the same: where a code's sums go in its bundle's histograms


class Unbundling(NamedTuple):
    """The scratch arrays have a line for each thread."""

    scanner: Any
    scan: Callable[..., Any]
    n_codes: np.ndarray  # by lane
    singles: np.ndarray  # these seven are as in Bundles, with NO_COLUMN for what the tree lacks
    start: np.ndarray
    members: np.ndarray
    member_bins: np.ndarray
    common: np.ndarray
    parents: np.ndarray
    cells: np.ndarray
    sums: np.ndarray  # [code][gradient, Hessian]
    histograms: np.ndarray  # [strip][MAX_MEMBER_BINS][WIDE]: all zero between uses


@inlined
def common_bin(column: np.ndarray, n_rows: int, tally: np.ndarray) -> int:
    """Of a sample. Any bin would give the same sums."""
    for code in range(MAX_MEMBER_BINS):
        put(tally, code, 0)
    common = 0
    for i in range(SAMPLED_ROWS):
        code = get(column, i * n_rows // SAMPLED_ROWS)
        put(tally, code, get(tally, code) + 1)
        common = where(get(tally, code) > get(tally, common), code, common)
    return common


@Kernel
def join_bundle(job: Joining, task: int, thread: int) -> int:
    """Add column `task` and return 1, or return 0 if it would take too many codes."""
    column, bundle, children = job.columns[task], job.bundle, job.children
    job.common[task] = common = common_bin(column, job.n_rows, children)
    n_codes, member = job.sizes[0], job.sizes[1]
    limit = minimum(n_codes + maximum(job.max_new_codes, MAX_MEMBER_BINS), N_BINS)
    first_cell = member // LANES * MAX_MEMBER_BINS * WIDE + member % LANES
    for pair in range(n_codes * MAX_MEMBER_BINS):
        put(children, pair, 0)
    n_moved = 0
    for first in range(0, job.n_rows, ROW_BATCH):
        differs = as_bits(load(column, first, ROW_BATCH) != common)
        if job.n_rows - first < ROW_BATCH:
            differs &= (1 << (job.n_rows - first)) - 1
        while differs != 0:
            row = first + count_bits(~differs & (differs - 1))
            differs &= differs - 1
            pair = get(bundle, row) * MAX_MEMBER_BINS + get(column, row)
            if get(children, pair) == 0:
                if n_codes == limit:
                    return 0
                put(children, pair, n_codes)
                put(job.parents, n_codes, get(bundle, row))
                put(job.cells, n_codes, first_cell + get(column, row) * WIDE)
                n_codes += 1
            put(job.rows, n_moved, row)
            n_moved += 1
    for i in range(n_moved):
        row = get(job.rows, i)
        put(bundle, row, get(children, get(bundle, row) * MAX_MEMBER_BINS + get(column, row)))
    job.sizes[0], job.sizes[1] = n_codes, member + 1
    return 1


class _Lane(NamedTuple):
    codes: np.ndarray
    n_codes: int
    columns: list[int]
    parents: np.ndarray | int = 0
    cells: np.ndarray | int = 0


def find_bundles(codes: BinnedMatrix, n_tree_columns: int, n_nodes: int) -> Bundles | None:
    """None if they would not pay, in trees that search that many columns and nodes."""
    most_lanes = MAX_SHARE * n_tree_columns
    if codes.n_rows < MIN_ROWS or n_tree_columns <= LANES:
        return None
    is_wide = codes.n_bins > MAX_MEMBER_BINS
    if np.count_nonzero(is_wide) + 1 > most_lanes:
        return None
    job = Joining(
        codes.columns,
        codes.n_rows,
        max_new_codes=codes.n_rows // (ROWS_PER_CODE * n_nodes),
        bundle=np.empty(codes.columns.shape[1], np.uint8),
        sizes=np.empty(2, np.int64),
        parents=np.zeros(N_BINS, np.int64),
        cells=np.zeros(N_BINS, np.int64),
        common=np.empty(len(is_wide), np.int64),
        rows=np.empty(codes.n_rows, np.uint32),
        children=np.empty(N_BINS * MAX_MEMBER_BINS, np.uint8),
    )

    def single(column: int) -> _Lane:
        return _Lane(codes.columns[column], int(codes.n_bins[column]), [column])

    join, lanes = join_bundle(Record(job)), list(map(single, np.flatnonzero(is_wide).tolist()))
    # Neighbours stay together, as the dummies of one feature are.
    waiting = np.argsort(codes.n_bins, stable=True)[: len(is_wide) - len(lanes)].tolist()[::-1]
    while waiting:
        job.bundle.fill(ROOT)
        job.sizes[:] = ROOT + 1, 0
        own: list[int] = []
        while waiting and len(own) < N_BINS and join(waiting[-1]):
            own.append(waiting.pop())
        lane = _Lane(job.bundle.copy(), job.sizes[0], own, job.parents.copy(), job.cells.copy())
        lanes.append(lane if len(own) > 1 else single(own[0]))
        if len(lanes) > most_lanes:
            return None
    return _in_order(codes, lanes, job.common)


def _in_order(codes: BinnedMatrix, lanes: list[_Lane], common: np.ndarray) -> Bundles:
    """From the most codes to the fewest, which is how tiles take their columns."""
    lanes = sorted(lanes, key=lambda lane: -lane.n_codes)
    columns = buffers.empty((len(lanes), codes.columns.shape[1]), np.uint8)
    parents, cells = np.empty((2, len(lanes), N_BINS), np.int64)
    for i, lane in enumerate(lanes):
        columns[i], parents[i], cells[i] = lane.codes, lane.parents, lane.cells
    bundled = [lane.columns if len(lane.columns) > 1 else [] for lane in lanes]
    members = np.array([column for own in bundled for column in own], np.int64)
    return Bundles(
        codes.with_columns(columns, np.array([lane.n_codes for lane in lanes])),
        np.array([NO_COLUMN if len(lane.columns) > 1 else lane.columns[0] for lane in lanes]),
        np.cumulative_sum(list(map(len, bundled)), include_initial=True),
        members,
        np.array([codes.n_bins[lane.columns].max() for lane in lanes]),
        np.pad(common[members], (0, LANES)),
        parents,
        cells,
    )


def make_unbundling(bundles: Bundles, scanner: Record, scan: Callable[..., Any]) -> Unbundling:
    n_threads, n_strips = len(scanner.fields.histogram), -(-np.diff(bundles.start).max() // LANES)
    return Unbundling(
        scanner,
        scan,
        bundles.codes.n_bins,
        bundles.singles.copy(),
        bundles.start,
        bundles.members.copy(),
        bundles.member_bins,
        bundles.common,
        bundles.parents,
        bundles.cells,
        sums=buffers.empty((n_threads, 2 * N_BINS), np.int64),
        histograms=buffers.zeros((n_threads, int(n_strips) * MAX_MEMBER_BINS * WIDE), np.int64),
    )


def select_columns(job: Unbundling, bundles: Bundles, columns: np.ndarray) -> None:
    """The tiles hold all columns, and the scan leaves out those that a tree has not drawn."""
    kept = np.full(len(job.scanner.fields.n_bins) + 1, NO_COLUMN)
    kept[columns] = columns
    job.singles[:], job.members[:] = kept[bundles.singles], kept[bundles.members]


@inlined
def unbundle(job: Unbundling, lane: int, sums: np.ndarray, bin_words: int, thread: int) -> None:
    """Fill the histograms of a bundle's columns from its own, but for their common bins."""
    own, histograms = job.sums[thread], job.histograms[thread]
    for code in range(job.n_codes[lane]):
        cell = code * bin_words + lane % LANES
        word, is_packed = get(sums, cell), bin_words == LANES
        put(own, 2 * code, word >> 32 if is_packed else word)
        put(own, 2 * code + 1, word & LOW_HALF if is_packed else get(sums, cell + LANES))
    for code in range(job.n_codes[lane] - 1, ROOT, -1):
        parent, cell = get(job.parents[lane], code), get(job.cells[lane], code)
        put(own, 2 * parent, load(own, 2 * parent, 2) + load(own, 2 * code, 2))
        put(histograms, cell, get(histograms, cell) + get(own, 2 * code))
        put(histograms, cell + LANES, get(histograms, cell + LANES) + get(own, 2 * code + 1))


@routine
def scan_members(job: Unbundling, node: int, tile: int, lane: int, thread: int) -> None:
    record, zero = job.scanner.growth.nodes[node * NODE_FIELDS :], splat(0, LANES)
    begin, end = job.start[lane], job.start[lane + 1]
    for first in range(begin, end, LANES):
        columns = job.members[first : minimum(first + LANES, end)]
        histogram = job.histograms[thread][(first - begin) * MAX_MEMBER_BINS * 2 :]
        gradient, hessian = zero + record[GRADIENT], zero + record[HESSIAN]
        for code in range(job.member_bins[lane]):
            gradient = gradient - load(histogram, code * WIDE, LANES)
            hessian = hessian - load(histogram, code * WIDE + LANES, LANES)
        common = load(job.common, first, LANES)
        for code in range(job.member_bins[lane]):
            at = code * WIDE
            put(histogram, at, where(common == code, gradient, load(histogram, at, LANES)))
            at += LANES
            put(histogram, at, where(common == code, hessian, load(histogram, at, LANES)))
        job.scan(job.scanner, node, tile, columns, histogram, WIDE, job.member_bins[lane], thread)
        for at in range(0, job.member_bins[lane] * WIDE, LANES):
            put(histogram, at, zero)


@routine
def scan_bundles(
    job: Unbundling,
    node: int,
    tile: int,
    lanes: np.ndarray,
    sums: np.ndarray,
    bin_words: int,
    n_bins: int,
    thread: int,
) -> None:
    """As `scan_strip`, for a strip whose lanes may hold bundles."""
    first, n_lanes = lanes[0], minimum(LANES, len(lanes))
    single_bins = 0
    for lane in range(first, first + n_lanes):
        if job.start[lane] < job.start[lane + 1]:
            unbundle(job, lane, sums, bin_words, thread)
            scan_members(job, node, tile, lane, thread)
        elif job.singles[lane] != NO_COLUMN:
            single_bins = maximum(single_bins, job.n_codes[lane])
    if single_bins > 0:
        columns = job.singles[first : first + n_lanes]
        job.scan(job.scanner, node, tile, columns, sums, bin_words, single_bins, thread)
