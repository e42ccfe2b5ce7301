"""Exclusive feature bundling, without loss: columns with few values share a byte.

A *bundle* has a code for each combination of its columns' bins that occurs. It grows by a column
at a time. Rows in that column's most common bin keep their code; the others get a new one, whose
*parent* is the code they had. So exclusive columns, such as dummies, cost one code each. Passing
sums from codes to their parents gives back each column's histogram, and the common bin is the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.columns import BinnedMatrix
from gpuensemble.backends.cpu.boosting.histogram import read_cell
from gpuensemble.backends.cpu.boosting.scan import Group, Scanner, select_lanes
from gpuensemble.backends.cpu.boosting.state import LANES, NO_COLUMN, WIDE
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import as_bits, count_bits, get, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.rules.ops import maximum, minimum, where
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS

# A column may join a bundle if it has no more bins, and a table if it has this many rows.
MAX_MEMBER_BINS = 17
MIN_ROWS = 4096
# Bundles are used if they leave no more than this fraction of a tree's columns.
MAX_FRACTION = 0.75
# At every node, a code costs about as much as a column costs for this many rows of the table.
ROWS_PER_CODE = 4
# The code of rows that are in the common bin of every column.
ROOT = MISSING_BIN + 1
SAMPLED_ROWS = 255
ROW_BATCH = 64


class JoinJob(NamedTuple):
    """A column joins the open bundle. The tables by code are as in `Bundles`."""

    columns: np.ndarray  # as in `BinnedMatrix`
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
    """By *lane* of the feature blocks, which holds a bundle or a single column."""

    n_codes: np.ndarray
    singles: np.ndarray  # its column, or NO_COLUMN for a bundle
    start: np.ndarray  # a bundle's columns are members[start[lane] : start[lane + 1]]
    members: np.ndarray
    member_bins: np.ndarray  # no bin of a lane's columns is this high
    common: np.ndarray  # the most common bin of each member; LANES longer
    parents: np.ndarray  # (n_lanes, N_BINS), by code
    cells: np.ndarray  # the same: where a code's sums go in its bundle's histograms


Bundled = tuple[BinnedMatrix, Bundles]


class Unbundling(NamedTuple):
    """The scratch arrays have a line for each thread."""

    scanner: Scanner
    scan: Callable[..., object]
    drawn: Bundles  # with NO_COLUMN for what the tree lacks
    sums: np.ndarray  # [code][gradient, Hessian]
    histograms: np.ndarray  # [group][MAX_MEMBER_BINS][WIDE]: all zero between uses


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
def join_bundle(job: JoinJob, task: int, thread: int) -> int:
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


def find_bundles(binned: BinnedMatrix, n_tree_columns: int, n_nodes: int) -> Bundled | None:
    """None if they would not pay, in trees that search that many columns and nodes."""
    most_lanes = MAX_FRACTION * n_tree_columns
    is_wide = binned.n_bins > MAX_MEMBER_BINS
    if np.count_nonzero(is_wide) + 1 > most_lanes:
        return None
    job = JoinJob(
        binned.columns,
        binned.n_rows,
        max_new_codes=binned.n_rows // (ROWS_PER_CODE * n_nodes),
        bundle=np.empty(binned.columns.shape[1], np.uint8),
        sizes=np.empty(2, np.int64),
        parents=np.zeros(N_BINS, np.int64),
        cells=np.zeros(N_BINS, np.int64),
        common=np.empty(len(is_wide), np.int64),
        rows=np.empty(binned.n_rows, np.uint32),
        children=np.empty(N_BINS * MAX_MEMBER_BINS, np.uint8),
    )

    def single(column: int) -> _Lane:
        return _Lane(binned.columns[column], int(binned.n_bins[column]), [column])

    join, lanes = join_bundle(job), list(map(single, np.flatnonzero(is_wide).tolist()))
    # Neighbours stay together, as the dummies of one feature are.
    waiting = np.argsort(binned.n_bins, stable=True)[: len(is_wide) - len(lanes)].tolist()[::-1]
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
    return _in_order(binned, lanes, job.common)


def _in_order(binned: BinnedMatrix, lanes: list[_Lane], common: np.ndarray) -> Bundled:
    """From the most codes to the fewest, which is how blocks take their columns."""
    lanes = sorted(lanes, key=lambda lane: -lane.n_codes)
    columns = buffers.empty((len(lanes), binned.columns.shape[1]), np.uint8)
    parents, cells = np.empty((2, len(lanes), N_BINS), np.int64)
    for i, lane in enumerate(lanes):
        columns[i], parents[i], cells[i] = lane.codes, lane.parents, lane.cells
    bundled = [lane.columns if len(lane.columns) > 1 else [] for lane in lanes]
    members = np.array([column for own in bundled for column in own], np.int64)
    n_codes = np.array([lane.n_codes for lane in lanes])
    return binned.with_columns(columns, n_codes), Bundles(
        n_codes,
        np.array([NO_COLUMN if len(lane.columns) > 1 else lane.columns[0] for lane in lanes]),
        np.cumulative_sum(list(map(len, bundled)), include_initial=True),
        members,
        np.array([binned.n_bins[lane.columns].max() for lane in lanes]),
        np.pad(common[members], (0, LANES)),
        parents,
        cells,
    )


def make_unbundling(bundles: Bundles, scanner: Record, scan: Callable[..., object]) -> Unbundling:
    n_threads, n_groups = len(scanner.fields.histogram), -(-np.diff(bundles.start).max() // LANES)
    drawn = bundles._replace(singles=bundles.singles.copy(), members=bundles.members.copy())
    sums = buffers.empty((n_threads, 2 * N_BINS), np.int64)
    histograms = buffers.zeros((n_threads, int(n_groups) * MAX_MEMBER_BINS * WIDE), np.int64)
    return Unbundling(scanner.nested, scan, drawn, sums, histograms)


def select_columns(job: Unbundling, bundles: Bundles, columns: np.ndarray) -> None:
    """The blocks hold all columns, and the scan leaves out those that a tree has not drawn."""
    kept = select_lanes(len(bundles.members) + len(bundles.singles), columns)
    job.drawn.singles[:], job.drawn.members[:] = kept[bundles.singles], kept[bundles.members]


def unbundle(job: Unbundling, group: Group, lane: int, thread: int) -> None:
    """Fill the histograms of a bundle's columns from its own, but for their common bins."""
    own, histograms, bin_words = job.sums[thread], job.histograms[thread], group.bin_words
    parents, cells = job.drawn.parents[lane], job.drawn.cells[lane]
    for code in range(job.drawn.n_codes[lane]):
        gradient, hessian = read_cell(group.sums, code * bin_words + lane % LANES, bin_words)
        put(own, 2 * code, gradient)
        put(own, 2 * code + 1, hessian)
    for code in range(job.drawn.n_codes[lane] - 1, ROOT, -1):
        parent, cell = get(parents, code), get(cells, code)
        put(own, 2 * parent, load(own, 2 * parent, 2) + load(own, 2 * code, 2))
        put(histograms, cell, get(histograms, cell) + get(own, 2 * code))
        put(histograms, cell + LANES, get(histograms, cell + LANES) + get(own, 2 * code + 1))


@routine
def scan_members(job: Unbundling, node: int, block: int, lane: int, thread: int) -> None:
    total, zero = job.scanner.tree.nodes[node], splat(0, LANES)
    begin, end = job.drawn.start[lane], job.drawn.start[lane + 1]
    n_bins = job.drawn.member_bins[lane]
    for first in range(begin, end, LANES):
        columns = job.drawn.members[first : minimum(first + LANES, end)]
        histogram = job.histograms[thread][(first - begin) * MAX_MEMBER_BINS * 2 :]
        gradient, hessian = zero + total.gradient, zero + total.hessian
        for bin_ in range(n_bins):
            gradient = gradient - load(histogram, bin_ * WIDE, LANES)
            hessian = hessian - load(histogram, bin_ * WIDE + LANES, LANES)
        common = load(job.drawn.common, first, LANES)
        for bin_ in range(n_bins):
            at = bin_ * WIDE
            put(histogram, at, where(common == bin_, gradient, load(histogram, at, LANES)))
            at += LANES
            put(histogram, at, where(common == bin_, hessian, load(histogram, at, LANES)))
        job.scan(job.scanner, Group(node, block, columns, histogram, WIDE, n_bins), thread)
        for at in range(0, n_bins * WIDE, LANES):
            put(histogram, at, zero)


@routine
def scan_bundles(job: Unbundling, group: Group, thread: int) -> None:
    """As `scan_group`, for a feature group whose lanes may hold bundles."""
    first, n_lanes, n_bins = group.columns[0], minimum(LANES, len(group.columns)), 0
    for lane in range(first, first + n_lanes):
        if job.drawn.start[lane] < job.drawn.start[lane + 1]:
            unbundle(job, group, lane, thread)
            scan_members(job, group.node, group.block, lane, thread)
        elif job.drawn.singles[lane] != NO_COLUMN:
            n_bins = maximum(n_bins, job.drawn.n_codes[lane])
    if n_bins > 0:
        columns = job.drawn.singles[first : first + n_lanes]
        singles = Group(group.node, group.block, columns, group.sums, group.bin_words, n_bins)
        job.scan(job.scanner, singles, thread)
