"""Sparse columns with many entries for each bin, as word counts have, are summed row by row.

Only the lighter of two children is summed, and its sibling takes what is left of their parent's
histograms. Those hold the entries alone: the bin of 0.0 is filled in when a strip is scanned.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.sparse import SparseCodes
from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.feature_blocks import LANES
from gpuensemble.backends.cpu.boosting.histogram import LOW_HALF, STRIP_WORDS, read_bin
from gpuensemble.backends.cpu.boosting.nodes import is_heavy_enough
from gpuensemble.backends.cpu.boosting.scan import NO_COLUMN, WIDE, scan_strip
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, load, prefetch, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined, routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.rules.ops import to_int, where
from gpuensemble.backends.rules.record import (
    FEATURE,
    GRADIENT,
    HESSIAN,
    LEFT,
    MIN_HESSIAN,
    NODE_FIELDS,
)
from gpuensemble.backends.rules.splits import LEAF

MIN_ENTRIES = 20_000
ENTRIES_PER_BIN = 2
# Kept histograms may take this much. Columns are taken while that leaves so many slots, or
# as many as a tree needs. Levels that need more are searched like the other columns.
POOL_BYTES = 128 << 20
LEAST_SLOTS = 32
# Rows whose entries are asked for ahead of their turn, and the entries of a cache line.
ROWS_AHEAD = 4
LINE_ENTRIES = buffers.CACHE_LINE // 4


class Summing(NamedTuple):
    scanner: Any
    codes: Any
    node_of_row: np.ndarray
    # Strips are numbered tile by tile.
    first_strip: np.ndarray  # (n_tiles + 1,)
    first_bin: np.ndarray  # (n_strips + 1,): histograms are [bin of any strip][lane]
    columns: np.ndarray  # by lane; NO_COLUMN for one that the tree lacks
    zeros: np.ndarray  # by lane: the code of 0.0
    start: np.ndarray  # (n_tiles * n_rows + 2,): of a row's cells in a tile
    cells: np.ndarray  # uint32 by entry: bin * LANES + lane
    n_slots: int
    pool: np.ndarray  # a line for each slot, and then for each thread
    n_taken: np.ndarray  # (1,): slots
    rows: np.ndarray  # uint32 (2, n_rows + 2 * ROWS_AHEAD): those that are summed, and scratch
    strips: np.ndarray  # (n_threads, STRIP_WORDS), scratch


@Kernel
def list_cells(job: Summing, tile: int, thread: int) -> int:
    """Deal a tile's entries to their rows. This moves each row's start one place down."""
    codes, next_place = job.codes, job.start[1 + tile * len(job.node_of_row) :]
    for i in range(job.first_strip[tile] * LANES, job.first_strip[tile + 1] * LANES):
        column, first = job.columns[i], job.first_bin[i // LANES] * LANES + i % LANES
        if column != NO_COLUMN:
            for entry in range(codes.start[column], codes.start[column + 1]):
                place = get(next_place, get(codes.rows, entry))
                put(next_place, get(codes.rows, entry), place + 1)
                put(job.cells, place, first + get(codes.codes, entry) * LANES)
    return 0


@Kernel
def count_cells(job: Summing, tile: int, thread: int) -> int:
    codes, counts = job.codes, job.start[2 + tile * len(job.node_of_row) :]
    for i in range(job.first_strip[tile] * LANES, job.first_strip[tile + 1] * LANES):
        if job.columns[i] != NO_COLUMN:
            for entry in range(codes.start[job.columns[i]], codes.start[job.columns[i] + 1]):
                put(counts, get(codes.rows, entry), get(counts, get(codes.rows, entry)) + 1)
    return 0


@Kernel
def plan_sums(job: Summing, task: int, thread: int) -> int:
    """List the rows of the nodes that are summed. Return how many nodes, or 0 to give up."""
    w = job.scanner.growth
    places, first, stop = w.places, w.state[g.FIRST], w.state[g.STOP]
    rows, chosen = job.rows[0], job.rows[1]
    if first == 0:
        job.n_taken[0], places[0, g.SLOT], places[0, g.IS_DERIVED] = 1, 0, False
        places[0, g.BEGIN], places[0, g.END] = 0, len(job.node_of_row)
        for row in range(len(job.node_of_row)):
            put(rows, row, row)
        return 1
    n_new = (stop - first) // 2 if w.state[g.DEPTH] + 1 < w.max_depth else 0
    # A bin of a strip costs a pair of nodes about as much as an entry costs the other search.
    is_dearer = (stop - first) // 2 * job.first_bin[-1] > len(job.cells)
    if is_dearer or job.n_taken[0] + n_new > job.n_slots:
        job.n_taken[0] = job.n_slots + 1  # the levels below have no parents' histograms
        return 0
    for parent in range(w.state[g.PARENTS], first):
        places[parent, g.IS_DERIVED] = True  # so that the rows of leaves are not listed
        if w.nodes[parent * NODE_FIELDS + FEATURE] != LEAF:
            left = w.nodes[parent * NODE_FIELDS + LEFT]
            hessians = w.nodes[left * NODE_FIELDS + HESSIAN :]
            is_right = to_int(hessians[NODE_FIELDS] < hessians[0])
            light, heavy = places[left + is_right], places[left + 1 - is_right]
            heavy[g.SLOT], heavy[g.IS_DERIVED] = places[parent, g.SLOT], True
            light[g.SLOT], light[g.IS_DERIVED] = where(n_new > 0, job.n_taken[0], g.NOWHERE), False
            light[g.END] = heavy[g.END] = 0
            job.n_taken[0] += n_new > 0
    n_rows = 0
    for row in range(len(job.node_of_row)):
        put(chosen, n_rows, row)
        n_rows += 1 - get(places, get(job.node_of_row, row) * g.PLACE_FIELDS + g.IS_DERIVED)
    for i in range(n_rows):
        places[get(job.node_of_row, get(chosen, i)), g.END] += 1
    begin = 0
    for node in range(first, stop):
        size = places[node, g.END]
        places[node, g.BEGIN] = places[node, g.END] = begin
        begin += size
    for i in range(n_rows):
        at = get(job.node_of_row, get(chosen, i)) * g.PLACE_FIELDS + g.END
        put(rows, get(places, at), get(chosen, i))
        put(places, at, get(places, at) + 1)
    return (stop - first) // 2


@inlined
def sum_entries(job: Summing, node: int, tile: int, out: np.ndarray) -> None:
    w, rows, cells = job.scanner.growth, job.rows[0], job.cells
    start, statistics = job.start[tile * len(job.node_of_row) :], w.statistics[w.state[g.OUTPUT]]
    packed, is_wide = w.state[g.PACKED] == 1, w.state[g.BIN_WORDS] == WIDE
    for i in range(w.places[node, g.BEGIN], w.places[node, g.END]):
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
        hessian = word & LOW_HALF if packed else get(w.hessians, row)
        for entry in range(get(start, row), get(start, row + 1)):
            cell = get(cells, entry) + (get(cells, entry) & -LANES)
            put(out, cell, get(out, cell) + gradient)
            put(out, cell + LANES, get(out, cell + LANES) + hessian)


@routine
def scan_entries(job: Summing, node: int, tile: int, sums: np.ndarray, thread: int) -> None:
    w, histogram = job.scanner.growth, job.strips[thread]
    record, bin_words = w.nodes[node * NODE_FIELDS :], w.state[g.BIN_WORDS]
    least, zero = to_int(w.terms[MIN_HESSIAN]), splat(0, LANES)
    for strip in range(job.first_strip[tile], job.first_strip[tile + 1]):
        first, stop = get(job.first_bin, strip), get(job.first_bin, strip + 1)
        gradient, hessian = zero, zero
        for at in range(first, stop):
            bin_gradient, bin_hessian = read_bin(sums, at, bin_words)
            gradient, hessian = gradient + bin_gradient, hessian + bin_hessian
        # One side of any split has nothing but entries.
        if count(hessian >= least) == 0:
            continue
        gradient, hessian = record[GRADIENT] - gradient, record[HESSIAN] - hessian
        zeros = load(job.zeros, strip * LANES, LANES)
        for code in range(stop - first):
            bin_gradient, bin_hessian = read_bin(sums, first + code, bin_words)
            put(histogram, code * WIDE, where(zeros == code, gradient, bin_gradient))
            put(histogram, code * WIDE + LANES, where(zeros == code, hessian, bin_hessian))
        columns = job.columns[strip * LANES :]
        scan_strip(job.scanner, node, tile, columns, histogram, WIDE, stop - first, thread)


@Kernel
def search_siblings(job: Summing, task: int, thread: int) -> int:
    w, n_tiles = job.scanner.growth, len(job.first_strip) - 1
    left, tile = w.state[g.FIRST] + task // n_tiles * 2, task % n_tiles
    light, heavy = left + w.places[left, g.IS_DERIVED], left + 1 - w.places[left, g.IS_DERIVED]
    slot = w.places[light, g.SLOT]
    own = job.pool[where(slot == g.NOWHERE, job.n_slots + thread, slot)]
    begin = job.first_bin[job.first_strip[tile]] * w.state[g.BIN_WORDS]
    end = job.first_bin[job.first_strip[tile + 1]] * w.state[g.BIN_WORDS]
    for cell in range(begin, end, LANES):
        put(own, cell, splat(0, LANES))
    sum_entries(job, light, tile, own)
    if is_heavy_enough(w, light):
        scan_entries(job, light, tile, own, thread)
    if left > 0 and is_heavy_enough(w, heavy):
        parent = job.pool[w.places[heavy, g.SLOT]]
        for cell in range(begin, end, LANES):
            put(parent, cell, load(parent, cell, LANES) - load(own, cell, LANES))
        scan_entries(job, heavy, tile, parent, thread)
    return 0


class FrequentColumns:
    def __init__(
        self, thread_pool: ThreadPool, scanner: Record, codes: Record, node_of_row: np.ndarray
    ) -> None:
        growth = scanner.fields.growth.fields
        self._thread_pool, self._n_threads = thread_pool, growth.n_threads
        n_needed = max(len(growth.cutoffs) // 2, 1)
        bin_bytes = WIDE * 8
        most_bins = POOL_BYTES // (bin_bytes * (min(n_needed, LEAST_SLOTS) + self._n_threads))
        columns, n_bins = _choose(codes.fields, most_bins * LANES)
        self.is_frequent = np.zeros(len(codes.fields.zero_code), np.bool_)
        self.is_frequent[columns] = True
        self._n_tiles = min(self._n_threads, growth.scores.shape[1], -(-len(columns) // LANES))
        if self._n_tiles == 0:
            return
        # The strips are dealt to the tiles in turn.
        lanes = np.pad(columns, (0, -len(columns) % LANES), constant_values=NO_COLUMN)
        tiles = np.arange(len(lanes) // LANES) % self._n_tiles
        order = np.argsort(tiles, stable=True)
        self._columns = lanes.reshape(-1, LANES)[order].ravel()
        first_bin = np.cumulative_sum(n_bins[::LANES][order], include_initial=True)
        n_words, n_rows = int(first_bin[-1]) * WIDE, len(node_of_row)
        n_slots = max(
            min(len(growth.places) // 2, POOL_BYTES // (8 * n_words) - self._n_threads), 1
        )
        self._job = job = Summing(
            scanner,
            codes,
            node_of_row,
            first_strip=np.cumulative_sum(np.bincount(tiles), include_initial=True),
            first_bin=first_bin,
            columns=self._columns.copy(),
            zeros=codes.fields.zero_code[self._columns],
            start=np.zeros(self._n_tiles * n_rows + 2, np.int64),
            cells=np.empty(np.diff(codes.fields.start)[columns].sum(), np.uint32),
            n_slots=n_slots,
            pool=buffers.empty((n_slots + self._n_threads, n_words), np.int64),
            n_taken=np.empty(1, np.int64),
            rows=np.zeros((2, n_rows + 2 * ROWS_AHEAD), np.uint32),
            strips=buffers.empty((self._n_threads, STRIP_WORDS), np.int64),
        )
        record = Record(job)
        thread_pool.run(count_cells(record), self._n_tiles, self._n_threads)
        job.start.cumsum(out=job.start)
        thread_pool.run(list_cells(record), self._n_tiles, self._n_threads)
        self._plan, self._search = plan_sums(record), search_siblings(record)

    def select(self, columns: np.ndarray) -> None:
        """All columns are summed, and the scan leaves out those that a tree has not drawn."""
        if self._n_tiles > 0:
            kept = np.full(len(self.is_frequent) + 1, NO_COLUMN)
            kept[columns] = columns
            self._job.columns[:] = kept[self._columns]

    def search(self) -> bool:
        """Search the frontier, unless it has too many nodes. Say whether it did."""
        if self._n_tiles == 0 or (n_summed := self._plan()) == 0:
            return False
        self._thread_pool.run(self._search, n_summed * self._n_tiles, self._n_threads)
        return True


def _choose(codes: SparseCodes, most_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns with the most entries for each bin, from the most bins down, and their bins."""
    stored = np.flatnonzero(lengths := np.diff(codes.start))
    if codes.start[-1] < MIN_ENTRIES:
        return stored[:0], stored[:0]
    n_bins = codes.zero_code + 1
    highest = np.maximum.reduceat(codes.codes[: codes.start[-1]], codes.start[stored])
    n_bins[stored] = np.maximum(n_bins[stored], highest.astype(np.int64) + 1)
    columns = np.flatnonzero(lengths >= ENTRIES_PER_BIN * n_bins)
    columns = columns[np.argsort(-lengths[columns] / n_bins[columns], stable=True)]
    columns = columns[n_bins[columns].cumsum() <= most_cells]
    if lengths[columns].sum() < codes.n_rows:  # a pass over the rows would cost more than it saves
        columns = columns[:0]
    columns = columns[np.argsort(-n_bins[columns], stable=True)]
    return columns, n_bins[columns]
