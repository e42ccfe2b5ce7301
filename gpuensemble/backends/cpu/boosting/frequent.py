"""Sparse columns with many entries for each bin, as word counts have, are summed row by row.

Only the lighter of two children is summed, and its sibling takes what is left of their parent's
histograms. Those hold the entries alone: the bin of 0.0 is filled in when a group is scanned.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.sparse import SparseBins
from gpuensemble.backends.cpu.boosting.histogram import read_bin, subtract
from gpuensemble.backends.cpu.boosting.scan import Group, Scanner, scan_group, select_lanes
from gpuensemble.backends.cpu.boosting.split import is_heavy_enough
from gpuensemble.backends.cpu.boosting.state import (
    GROUP_WORDS,
    LANES,
    LOW_HALF,
    NO_COLUMN,
    NOWHERE,
    WIDE,
)
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, load, prefetch, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.rules.ops import to_int, where
from gpuensemble.backends.rules.splits import LEAF

MIN_ENTRIES = 20_000
# A column needs this many entries for each bin. Shallow trees have few histograms to scan, so there
# one entry pays for about BINS_PER_ENTRY of their bins at each level.
ENTRIES_PER_BIN, BINS_PER_ENTRY = 2, 6
# Kept histograms may take this much. Columns are taken while that leaves so many slots, or
# as many as a tree needs. Levels that need more are searched like the other columns.
POOL_BYTES = 128 << 20
LEAST_SLOTS = 32
# Rows whose entries are asked for ahead of their turn, and the entries of a cache line.
ROWS_AHEAD = 4
LINE_ENTRIES = buffers.CACHE_LINE // 4


class FrequentJob(NamedTuple):
    scanner: Scanner
    binned: SparseBins
    node_of_row: np.ndarray
    # Groups are numbered block by block.
    first_group: np.ndarray  # (n_blocks + 1,)
    first_bin: np.ndarray  # (n_groups + 1,): histograms are [bin of any group][lane]
    columns: np.ndarray  # by lane; NO_COLUMN for one that the tree lacks
    zeros: np.ndarray  # by lane: the bin of 0.0
    start: np.ndarray  # (n_blocks * n_rows + 2,): of a row's cells in a block
    cells: np.ndarray  # uint32 by entry: bin * LANES + lane
    n_slots: int
    pool: np.ndarray  # a line for each slot, and then for each thread
    n_taken: np.ndarray  # (1,): slots
    rows: np.ndarray  # uint32 (2, n_rows + 2 * ROWS_AHEAD): those that are summed, and scratch
    groups: np.ndarray  # (n_threads, GROUP_WORDS), scratch


@Kernel
def list_cells(job: FrequentJob, block: int, thread: int) -> int:
    """Deal a block's entries to their rows. This moves each row's start one place down."""
    binned, next_place = job.binned, job.start[1 + block * len(job.node_of_row) :]
    for i in range(job.first_group[block] * LANES, job.first_group[block + 1] * LANES):
        column, first = job.columns[i], job.first_bin[i // LANES] * LANES + i % LANES
        if column != NO_COLUMN:
            for entry in range(binned.start[column], binned.start[column + 1]):
                place = get(next_place, get(binned.rows, entry))
                put(next_place, get(binned.rows, entry), place + 1)
                put(job.cells, place, first + get(binned.bins, entry) * LANES)
    return 0


@Kernel
def count_cells(job: FrequentJob, block: int, thread: int) -> int:
    binned, counts = job.binned, job.start[2 + block * len(job.node_of_row) :]
    for i in range(job.first_group[block] * LANES, job.first_group[block + 1] * LANES):
        if job.columns[i] != NO_COLUMN:
            for entry in range(binned.start[job.columns[i]], binned.start[job.columns[i] + 1]):
                put(counts, get(binned.rows, entry), get(counts, get(binned.rows, entry)) + 1)
    return 0


@Kernel
def plan_sums(job: FrequentJob, task: int, thread: int) -> int:
    """List the rows of the nodes that are summed. Return how many nodes, or 0 to give up."""
    tree = job.scanner.tree
    places, first, stop = tree.places, tree.state.first, tree.state.stop
    rows, chosen = job.rows[0], job.rows[1]
    if first == 0:
        job.n_taken[0], places[0].slot, places[0].is_derived = 1, 0, False
        places[0].begin, places[0].end = 0, len(job.node_of_row)
        for row in range(len(job.node_of_row)):
            put(rows, row, row)
        return 1
    n_new = (stop - first) // 2 if tree.state.depth + 1 < tree.params.max_depth else 0
    # A bin of a group costs a pair of nodes about as much as an entry costs the other search.
    is_dearer = (stop - first) // 2 * job.first_bin[-1] > len(job.cells)
    if is_dearer or job.n_taken[0] + n_new > job.n_slots:
        job.n_taken[0] = job.n_slots + 1  # the levels below have no parents' histograms
        return 0
    for parent in range(tree.state.first_parent, first):
        places[parent].is_derived = True  # so that the rows of leaves are not listed
        if tree.nodes[parent].feature != LEAF:
            left = tree.nodes[parent].left
            is_right = to_int(tree.nodes[left + 1].hessian < tree.nodes[left].hessian)
            light, heavy = places[left + is_right], places[left + 1 - is_right]
            heavy.slot, heavy.is_derived = places[parent].slot, True
            light.slot, light.is_derived = where(n_new > 0, job.n_taken[0], NOWHERE), False
            light.end = heavy.end = 0
            job.n_taken[0] += n_new > 0
    n_rows = 0
    for row in range(len(job.node_of_row)):
        put(chosen, n_rows, row)
        n_rows += 1 - places[np.uint32(get(job.node_of_row, row))].is_derived
    for i in range(n_rows):
        places[np.uint32(get(job.node_of_row, get(chosen, i)))].end += 1
    begin = 0
    for node in range(first, stop):
        size = places[node].end
        places[node].begin = places[node].end = begin
        begin += size
    for i in range(n_rows):
        place = places[np.uint32(get(job.node_of_row, get(chosen, i)))]
        put(rows, place.end, get(chosen, i))
        place.end += 1
    return (stop - first) // 2


def sum_entries(job: FrequentJob, node: int, block: int, out: np.ndarray) -> None:
    tree, rows, cells = job.scanner.tree, job.rows[0], job.cells
    start = job.start[block * len(job.node_of_row) :]
    statistics = tree.statistics[tree.state.output]
    packed, is_wide = tree.state.is_packed == 1, tree.state.bin_words == WIDE
    for i in range(tree.places[node].begin, tree.places[node].end):
        prefetch(start, get(rows, i + 2 * ROWS_AHEAD))
        prefetch(statistics, get(rows, i + 2 * ROWS_AHEAD))
        for line in range(4):
            prefetch(cells, get(start, get(rows, i + ROWS_AHEAD)) + line * LINE_ENTRIES)
        row = get(rows, i)
        word = get(statistics, row)
        if not is_wide:
            for entry in range(get(start, row), get(start, row + 1)):
                put(out, get(cells, entry), get(out, get(cells, entry)) + word)
            continue
        gradient = word >> 32 if packed else word
        hessian = word & LOW_HALF if packed else get(tree.hessians, row)
        for entry in range(get(start, row), get(start, row + 1)):
            cell = get(cells, entry) + (get(cells, entry) & -LANES)
            put(out, cell, get(out, cell) + gradient)
            put(out, cell + LANES, get(out, cell + LANES) + hessian)


@routine
def scan_entries(job: FrequentJob, node: int, block: int, sums: np.ndarray, thread: int) -> None:
    tree, histogram = job.scanner.tree, job.groups[thread]
    total, bin_words = tree.nodes[node], tree.state.bin_words
    least, zero = to_int(tree.penalties.min_hessian), splat(0, LANES)
    for group in range(job.first_group[block], job.first_group[block + 1]):
        first, stop = get(job.first_bin, group), get(job.first_bin, group + 1)
        gradient, hessian = zero, zero
        for at in range(first, stop):
            bin_gradient, bin_hessian = read_bin(sums, at, bin_words)
            gradient, hessian = gradient + bin_gradient, hessian + bin_hessian
        # One side of any split has nothing but entries.
        if count(hessian >= least) == 0:
            continue
        gradient, hessian = total.gradient - gradient, total.hessian - hessian
        zeros = load(job.zeros, group * LANES, LANES)
        for bin_ in range(stop - first):
            bin_gradient, bin_hessian = read_bin(sums, first + bin_, bin_words)
            put(histogram, bin_ * WIDE, where(zeros == bin_, gradient, bin_gradient))
            put(histogram, bin_ * WIDE + LANES, where(zeros == bin_, hessian, bin_hessian))
        columns = job.columns[group * LANES :]
        scan_group(job.scanner, Group(node, block, columns, histogram, WIDE, stop - first), thread)


@Kernel
def search_siblings(job: FrequentJob, task: int, thread: int) -> int:
    tree, n_blocks = job.scanner.tree, len(job.first_group) - 1
    left, block = tree.state.first + task // n_blocks * 2, task % n_blocks
    light, heavy = left + tree.places[left].is_derived, left + 1 - tree.places[left].is_derived
    slot = tree.places[light].slot
    own = job.pool[where(slot == NOWHERE, job.n_slots + thread, slot)]
    begin = job.first_bin[job.first_group[block]] * tree.state.bin_words
    end = job.first_bin[job.first_group[block + 1]] * tree.state.bin_words
    for cell in range(begin, end, LANES):
        put(own, cell, splat(0, LANES))
    sum_entries(job, light, block, own)
    if is_heavy_enough(tree, light):
        scan_entries(job, light, block, own, thread)
    if left > 0 and is_heavy_enough(tree, heavy):
        parent = job.pool[tree.places[heavy].slot]
        subtract(parent, own, parent, begin, end)
        scan_entries(job, heavy, block, parent, thread)
    return 0


class FrequentColumns:
    def __init__(
        self, thread_pool: ThreadPool, scanner: Record, binned: SparseBins, node_of_row: np.ndarray
    ) -> None:
        tree = scanner.fields.tree.fields
        self._thread_pool, self._n_threads = thread_pool, tree.n_threads
        n_needed = max(len(tree.scores) // 2, 1)
        most_bins = POOL_BYTES // (WIDE * 8 * (min(n_needed, LEAST_SLOTS) + self._n_threads))
        n_nodes = len(tree.scores)  # of the widest level
        density = min(ENTRIES_PER_BIN, n_nodes / (BINS_PER_ENTRY * n_nodes.bit_length()))
        columns, n_bins = _choose(binned, most_bins * LANES, density)
        self.is_frequent = np.zeros(len(binned.zero_bins), np.bool_)
        self.is_frequent[columns] = True
        self._n_blocks = min(self._n_threads, tree.scores.shape[1], -(-len(columns) // LANES))
        if self._n_blocks == 0:
            return
        # The groups are dealt to the blocks in turn.
        lanes = np.pad(columns, (0, -len(columns) % LANES), constant_values=NO_COLUMN)
        blocks = np.arange(len(lanes) // LANES) % self._n_blocks
        order = np.argsort(blocks, stable=True)
        self._columns = lanes.reshape(-1, LANES)[order].ravel()
        first_bin = np.cumulative_sum(n_bins[::LANES][order], include_initial=True)
        n_words, n_rows = int(first_bin[-1]) * WIDE, len(node_of_row)
        n_slots = max(min(len(tree.nodes) // 2, POOL_BYTES // (8 * n_words) - tree.n_threads), 1)
        self._job = job = FrequentJob(
            scanner.nested,
            binned,
            node_of_row,
            first_group=np.cumulative_sum(np.bincount(blocks), include_initial=True),
            first_bin=first_bin,
            columns=self._columns.copy(),
            zeros=binned.zero_bins[self._columns],
            start=np.zeros(self._n_blocks * n_rows + 2, np.int64),
            cells=np.empty(np.diff(binned.start)[columns].sum(), np.uint32),
            n_slots=n_slots,
            pool=buffers.empty((n_slots + self._n_threads, n_words), np.int64),
            n_taken=np.empty(1, np.int64),
            rows=np.zeros((2, n_rows + 2 * ROWS_AHEAD), np.uint32),
            groups=buffers.empty((self._n_threads, GROUP_WORDS), np.int64),
        )
        record = Record(job)
        thread_pool.run(count_cells(record), self._n_blocks, self._n_threads)
        job.start.cumsum(out=job.start)
        thread_pool.run(list_cells(record), self._n_blocks, self._n_threads)
        self._plan, self._search = plan_sums(record), search_siblings(record)

    def select(self, columns: np.ndarray) -> None:
        """All columns are summed, and the scan leaves out those that a tree has not drawn."""
        if self._n_blocks > 0:
            self._job.columns[:] = select_lanes(len(self.is_frequent), columns)[self._columns]

    def search(self) -> bool:
        """Search the frontier, unless it has too many nodes. Say whether it did."""
        if self._n_blocks == 0 or (n_summed := self._plan()) == 0:
            return False
        self._thread_pool.run(self._search, n_summed * self._n_blocks, self._n_threads)
        return True


def _choose(binned: SparseBins, most_cells: int, density: float) -> tuple[np.ndarray, np.ndarray]:
    """The columns with the most entries for each bin, from the most bins down, and their bins."""
    stored = np.flatnonzero(lengths := np.diff(binned.start))
    if binned.start[-1] < MIN_ENTRIES:
        return stored[:0], stored[:0]
    n_bins = binned.zero_bins + 1
    highest = np.maximum.reduceat(binned.bins[: binned.start[-1]], binned.start[stored])
    n_bins[stored] = np.maximum(n_bins[stored], highest.astype(np.int64) + 1)
    columns = np.flatnonzero(lengths >= np.maximum(density * n_bins, 1))
    columns = columns[np.argsort(-lengths[columns] / n_bins[columns], stable=True)]
    columns = columns[n_bins[columns].cumsum() <= most_cells]
    if lengths[columns].sum() < binned.n_rows:  # a pass over the rows would cost more than it saves
        columns = columns[:0]
    columns = columns[np.argsort(-n_bins[columns], stable=True)]
    return columns, n_bins[columns]
