"""The workspace for sparse data. Each row knows its node, and a level is one pass over the entries.

A group's entries are sorted into lists by node. Each list makes a histogram with a slot for every
bin that occurs in it, and one more for the bin of 0.0, which gets the rest of the node's sums.
Columns with many entries for each bin go another way, in `frequent.py`.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.sparse import SparseBins
from gpuensemble.backends.cpu.boosting.frequent import FrequentColumns
from gpuensemble.backends.cpu.boosting.scan import Group, Scanner, make_scanner, scan_group
from gpuensemble.backends.cpu.boosting.split import is_heavy_enough
from gpuensemble.backends.cpu.boosting.state import LANES, LOW_HALF, WIDE, GrowingTree
from gpuensemble.backends.cpu.boosting.workspace import CpuBoosting
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, lane, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, routine
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.boosting import Objective, Sample, TreeParameters
from gpuensemble.backends.rules.ops import maximum, minimum, to_int, where
from gpuensemble.backends.rules.record import SOURCE, Node
from gpuensemble.backends.rules.splits import LEAF, MISSING_BIN, N_BINS, goes_left

BLOCKS_PER_THREAD = 8
# An item of a list: the next item, its lane and bin, and the row's statistics.
NEXT, CELL, ITEM_GRADIENT, ITEM_HESSIAN, ITEM_WORDS = range(5)
END = -1


class SparseSearch(NamedTuple):
    """The scratch arrays have a line for each thread."""

    scanner: Scanner
    binned: SparseBins
    columns: np.ndarray  # the tree's, with the frequent ones last
    n_columns: np.ndarray  # (1,): that are searched on this level
    node_of_row: np.ndarray
    items: np.ndarray
    heads: np.ndarray  # by frontier node, and one for all other nodes: all END between uses
    touched: np.ndarray  # the frontier nodes whose lists are not empty
    bin_of_slot: np.ndarray  # [slot][lane]
    zeros: np.ndarray  # by lane: the bin of 0.0, and then its slot


class Descent(NamedTuple):
    tree: GrowingTree
    binned: SparseBins
    node_of_row: np.ndarray
    zero_child: np.ndarray  # by node: where a row without an entry goes, or the node itself
    is_pending: np.ndarray  # by column: all False between uses


def list_entries(job: SparseSearch, columns: np.ndarray, thread: int) -> int:
    """Make the lists of a group, each by lane and bin, and return how many nodes have one."""
    tree, binned = job.scanner.tree, job.binned
    items, heads, touched = job.items[thread], job.heads[thread], job.touched[thread]
    first, n_nodes = tree.state.first, tree.state.stop - tree.state.first
    statistics, packed = tree.statistics[tree.state.output], tree.state.is_packed == 1
    n_touched = at = 0
    for i in range(len(columns) - 1, -1, -1):
        for entry in range(binned.start[columns[i] + 1] - 1, binned.start[columns[i]] - 1, -1):
            row = get(binned.rows, entry)
            place = get(job.node_of_row, row) - first
            place = where(place < 0, n_nodes, place)
            word = get(statistics, row)
            put(items, at + NEXT, get(heads, place))
            put(items, at + CELL, i * N_BINS + get(binned.bins, entry))
            put(items, at + ITEM_GRADIENT, word >> 32 if packed else word)
            put(items, at + ITEM_HESSIAN, word & LOW_HALF if packed else get(tree.hessians, row))
            put(touched, n_touched, place)
            n_touched += get(heads, place) == END
            put(heads, place, at)
            at += ITEM_WORDS
    return n_touched


def fill_slots(job: SparseSearch, node: int, at: int, columns: np.ndarray, thread: int) -> int:
    """Make a histogram of the list that starts at `at`, and return its number of slots."""
    items, histogram = job.items[thread], job.scanner.histogram[thread]
    bin_of_slot, zeros = job.bin_of_slot[thread], job.zeros[thread]
    for i in range(LANES):
        put(zeros, LANES + i, 1)
    n_slots, n_bins, previous = 2, 0, -1
    while at != END:
        cell = get(items, at + CELL)
        i, bin_ = cell >> 8, cell & (N_BINS - 1)
        n_bins = where(i == previous >> 8, n_bins, 0) + (cell != previous)
        previous = cell
        is_after_zero = bin_ > get(zeros, i)
        slot = where(bin_ == MISSING_BIN, 0, n_bins + is_after_zero)
        put(zeros, LANES + i, where(is_after_zero | (slot == 0), get(zeros, LANES + i), slot + 1))
        put(bin_of_slot, slot * LANES + i, bin_)
        place = slot * WIDE + i
        put(histogram, place, get(histogram, place) + get(items, at + ITEM_GRADIENT))
        put(histogram, place + LANES, get(histogram, place + LANES) + get(items, at + ITEM_HESSIAN))
        n_slots = maximum(n_slots, slot + 2)
        at = get(items, at + NEXT)
    n_slots = minimum(n_slots, N_BINS)
    stored = splat(0, WIDE)
    for slot in range(n_slots):
        stored = stored + load(histogram, slot * WIDE, WIDE)
    total = job.scanner.tree.nodes[node]
    for i in range(len(columns)):
        slot = get(zeros, LANES + i)
        put(bin_of_slot, slot * LANES + i, get(zeros, i))
        put(histogram, slot * WIDE + i, total.gradient - lane(stored, i))
        put(histogram, slot * WIDE + LANES + i, total.hessian - lane(stored, LANES + i))
    return n_slots


@Kernel
def search_block(job: SparseSearch, block: int, thread: int) -> int:
    tree, heads, histogram = job.scanner.tree, job.heads[thread], job.scanner.histogram[thread]
    first, n_blocks = tree.state.first, tree.scores.shape[1]
    for begin in range(block * LANES, job.n_columns[0], n_blocks * LANES):
        columns = job.columns[begin : minimum(begin + LANES, job.n_columns[0])]
        for i in range(len(columns)):
            job.zeros[thread, i] = job.binned.zero_bins[columns[i]]
        for k in range(list_entries(job, columns, thread)):
            place = job.touched[thread, k]
            head, node = heads[place], first + place
            heads[place] = END
            if node == tree.state.stop or not is_heavy_enough(tree, node):
                continue
            n_slots = fill_slots(job, node, head, columns, thread)
            group = Group(node, block, columns, histogram, WIDE, n_slots)
            winner, best = scan_group(job.scanner, group, thread), tree.candidates[place, block]
            if winner >= 0 and best.high != MISSING_BIN:
                best.high = job.bin_of_slot[thread, best.high * LANES + winner]
            for slot in range(n_slots):
                put(histogram, slot * WIDE, splat(0, WIDE))
    return 0


def child_for(node: Node, bin_: int) -> int:
    return node.left + 1 - goes_left(bin_, node.low, node.high)


@routine
def descend(job: Descent, first: int, stop: int) -> int:
    """Move the rows of a level to the next, and return where that ends."""
    nodes, binned, node_of_row = job.tree.nodes, job.binned, job.node_of_row
    end = stop
    for node in range(first, stop):
        column = nodes[node].feature
        job.zero_child[node] = node
        if column != LEAF:
            job.zero_child[node] = child_for(nodes[node], binned.zero_bins[column])
            job.zero_child[end], job.zero_child[end + 1] = end, end + 1
            job.is_pending[column] = True
            end += 2
    for node in range(first, stop):
        column = nodes[node].feature
        if column != LEAF and job.is_pending[column]:
            job.is_pending[column] = False
            for entry in range(binned.start[column], binned.start[column + 1]):
                own = to_int(node_of_row[binned.rows[entry]])
                if own < stop and nodes[own].feature == column:
                    node_of_row[binned.rows[entry]] = child_for(nodes[own], binned.bins[entry])
    for row in range(len(node_of_row)):
        put(node_of_row, row, get(job.zero_child, get(node_of_row, row)))
    return end


@Kernel
def descend_level(job: Descent, task: int, thread: int) -> int:
    return descend(job, job.tree.state.first_parent, job.tree.state.first)


@Kernel
def descend_tree(job: Descent, task: int, thread: int) -> int:
    for row in range(len(job.node_of_row)):
        put(job.node_of_row, row, 0)
    first, stop = 0, 1
    while stop < job.tree.state.stop:
        first, stop = stop, descend(job, first, stop)
    return 0


class SparseBoosting(CpuBoosting):
    def __init__(
        self,
        thread_pool: ThreadPool,
        binned: SparseBins,
        raw: np.ndarray,
        objective: Objective,
        params: TreeParameters,
        validation: list[tuple[SparseBins, np.ndarray]],
    ) -> None:
        self._lengths = np.diff(binned.start)
        n_groups = -(-params.n_tree_columns // LANES)
        self._n_blocks = min(thread_pool.size * BLOCKS_PER_THREAD, n_groups)
        super().__init__(thread_pool, objective, params, 8 * int(binned.start[-1]), self._n_blocks)
        n_threads, n_searched = self._n_threads, len(self._tree.scores)
        scratch = np.empty(len(self._tree.nodes), np.int32), np.zeros(len(self._lengths), np.bool_)
        self._scorings = []
        for rows, scores in [(binned, raw), *validation]:
            descent = Descent(self._record.nested, rows, np.empty(rows.n_rows, np.int32), *scratch)
            self._scorings.append((descend_tree(descent), scores))
        training = self._scorings[0][0].record
        self._descend_level = descend_level(training)
        self._node_of_row = training.fields.node_of_row
        self._columns = np.empty(params.n_tree_columns, np.int64)
        self._n_columns = np.empty(1, np.int64)
        longest_group = LANES * int(self._lengths.max())
        scanner = make_scanner(self._record, np.empty(0, np.int64))
        search = SparseSearch(
            scanner.nested,
            binned,
            self._columns,
            self._n_columns,
            self._node_of_row,
            items=buffers.empty((n_threads, (longest_group + 2) * ITEM_WORDS), np.int64),
            heads=np.full((n_threads, n_searched + 9), END, dtype=np.int64),
            touched=np.empty((n_threads, n_searched + 9), dtype=np.int64),
            bin_of_slot=buffers.empty((n_threads, N_BINS * LANES), np.uint8),
            zeros=buffers.empty((n_threads, 2 * LANES), np.int64),
        )
        self._search = search_block(search)
        self._frequent = FrequentColumns(thread_pool, scanner, binned, self._node_of_row)
        self._is_sorted = False

    def init_root(self, output: int, sample: Sample) -> None:
        if not self._is_sorted:
            # Columns of like length share a group, so that few slots are scanned in vain.
            columns = sample.columns[np.argsort(-self._lengths[sample.columns])]
            is_frequent = self._frequent.is_frequent[columns]
            self._columns[:] = np.append(columns[~is_frequent], columns[is_frequent])
            self._n_rare = np.count_nonzero(~is_frequent)
            self._frequent.select(columns)
            self._is_sorted = len(sample.features) == self._params.feature_metadata[-1, SOURCE] + 1
        self._node_of_row.fill(0)
        super().init_root(output, sample)

    def find_splits(self) -> None:
        n_left = self._n_rare if self._frequent.search() else len(self._columns)
        self._n_columns[0] = n_left
        self._run(self._search, self._n_blocks if n_left else 0)

    def partition(self) -> None:
        self._descend_level()
        self._open_frontier()

    def _find_leaves(self) -> np.ndarray:
        self._scorings[0][0]()
        return self._node_of_row.copy()

    def _add_to_scores(self) -> None:
        for descent, raw in self._scorings:
            descent()
            raw[self._output] += self._tree.values[:, 0].take(descent.record.fields.node_of_row)
