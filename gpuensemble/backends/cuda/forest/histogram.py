"""A block's histograms of a feature group, as int64 [column][plane][slot].

The planes are the rows, the weight and the channels. A slot is normally a bin. Where a column's
histogram would not fit in shared memory, it is *ranked*: only the missing bin and those that the
node occupies get a slot. If that still does not fit, the block has a buffer in global memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.cuda.binning.encode import strided_bin
from gpuensemble.backends.cuda.forest import sparse, state
from gpuensemble.backends.cuda.forest.split import feature_at
from gpuensemble.backends.cuda.forest.state import FIRST_CHANNEL, FeatureGroup, ForestState
from gpuensemble.backends.cuda.runtime import language, threads
from gpuensemble.backends.cuda.runtime.language import WARP, sync_block, thread_index, unrolled
from gpuensemble.backends.cuda.runtime.threads import WARP_BITS, lane_index
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS

THREADS = 128
# 40 KiB: five columns of two classes.
SHARED_CELLS = 5120
MAX_GROUP_SIZE = SHARED_CELLS // ((FIRST_CHANNEL + 1) * N_BINS)
# A lane accumulates this many neighbouring slots. As it is odd, the lanes meet no bank conflict.
SLOTS_PER_LANE = N_BINS // WARP + 1
WORD_BITS = 5
WORD_MASK = (1 << WORD_BITS) - 1

# The atomic addition that suits a histogram's kind of memory.
Add = Callable[..., None]


class HistogramShape(NamedTuple):
    n_planes: int
    n_bins: int
    group_size: int  # 1 if histograms are ranked
    n_words: int  # of the mask of occupied bins; 0 unless histograms are ranked
    spill_cells: int  # of a block's buffer in global memory; 0 if it needs none


class Slots(NamedTuple):
    """Which bin has which slot. With `n_words` 0, each has the slot of its own number."""

    size: int
    occupied: IntPointer  # int32: a bit for each bin
    before: IntPointer  # int32: the bits that are set in earlier words
    n_words: int


class Histogram(NamedTuple):
    cells: IntPointer
    slots: Slots


class Pool(NamedTuple):
    """The unranked histograms of huge nodes, for the columns that every search tries."""

    queue: state.Queue
    cells: IntPointer  # (entries, n_node_columns, n_planes, n_bins)
    piece_rows: int


def choose_shape(n_channels: int, n_bins: int, n_rows: int) -> HistogramShape:
    n_planes = FIRST_CHANNEL + n_channels
    if group_size := SHARED_CELLS // (n_planes * n_bins):
        return HistogramShape(n_planes, n_bins, min(group_size, MAX_GROUP_SIZE), 0, 0)
    most_cells = n_planes * min(n_bins, n_rows + 2)  # with slots for missing values and for zero
    n_words = (n_bins + WORD_MASK) >> WORD_BITS
    return HistogramShape(
        n_planes, n_bins, 1, n_words, most_cells if most_cells > SHARED_CELLS else 0
    )


def shared_bytes(shape: HistogramShape) -> int:
    """The cells come first, then the two arrays of `Slots`."""
    return 8 * (SHARED_CELLS + shape.n_words)


def slot_of(slots: Slots, index: int) -> int:
    """The slot of the last bin up to this one that has any."""
    if slots.n_words == 0:
        return index
    word = index >> WORD_BITS
    bits = slots.occupied[word] & ((2 << (index & WORD_MASK)) - 1)
    return slots.before[word] + language.count_bits(bits) - 1


def bin_of_slot(slots: Slots, slot: int) -> int:
    if slot >= slots.size:
        return state.ABOVE_ALL
    if slots.n_words == 0:
        return slot
    word = threads.first_above(slots.before, 0, slots.n_words, slot) - 1
    bits = slots.occupied[word]
    for _ in range(slot - slots.before[word]):
        bits &= bits - 1
    return (word << WORD_BITS) + language.lowest_bit(bits)


def make_slots(forest: ForestState, count: int, n_words: int) -> Slots:
    occupied = language.dynamic_shared(forest.rows.channels) + 2 * SHARED_CELLS
    return Slots(count, occupied, occupied + n_words, n_words)


def occupy(slots: Slots, index: int) -> None:
    language.atomic_or(slots.occupied, index >> WORD_BITS, language.int32(1 << (index & WORD_MASK)))


def rank_bins(forest: ForestState, group: FeatureGroup, scratch: IntPointer) -> Slots:
    """The slots of a group of one column, to be read after a barrier."""
    feature = group.features[0]
    # Beside a column of many bins, the others may have few.
    n_words = (state.count_bins(forest, feature) + WORD_MASK) >> WORD_BITS
    slots = make_slots(forest, 0, n_words)
    for word in range(thread_index(), n_words, THREADS):
        slots.occupied[word] = 1 << MISSING_BIN if word == 0 else 0
    sync_block()
    for step in range(thread_index(), sparse.count_steps(forest, group, feature), THREADS):
        found = sparse.item_at_step(forest, group, feature, step)
        if state.count_of(found.item) > 0:
            occupy(slots, found.bin_index)
    if forest.sparse is not None:
        occupy(slots, forest.sparse.zero_bins[feature])
    sync_block()
    count = 0
    for first in range(0, n_words, THREADS):
        word = first + thread_index()
        n_bits = 0
        if word < n_words:
            n_bits = language.count_bits(slots.occupied[word])
        bits = threads.block_prefix(n_bits, scratch)
        if word < n_words:
            slots.before[word] = count + bits.before
        count += bits.total
    return make_slots(forest, count, n_words)


def take_group(
    forest: ForestState, shape: HistogramShape, frontier: state.Frontier, node: int, position: int
) -> FeatureGroup:
    """The node's columns from that position on. Past `n_node_columns`, they come one by one."""
    features = language.shared_array(np.int32, MAX_GROUP_SIZE)
    n_columns = max(min(shape.group_size, forest.plan.n_node_columns - position), 1)
    # The first barrier also ends every use of the previous group's histogram.
    sync_block()
    if thread_index() < n_columns:
        features[thread_index()] = feature_at(
            forest, frontier.nodes, node, position + thread_index()
        )
    sync_block()
    nodes = frontier.nodes
    items = frontier.items + nodes.begin[node]
    return FeatureGroup(nodes.tree[node], node, items, nodes.n_rows[node], features, n_columns)


def add_items(forest: ForestState, group: FeatureGroup, histogram: Histogram, add: Add) -> None:
    own = language.register_array(np.int32, MAX_GROUP_SIZE)
    n_slots = histogram.slots.size
    column_cells = state.count_planes(forest) * n_slots
    for i in range(thread_index(), group.n_items, THREADS):
        item = group.items[i]
        row = state.row_of(item)
        weight = state.weight_of(forest, item)
        # All the bins are fetched before any is used, so that the gathers overlap.
        for k in unrolled(MAX_GROUP_SIZE):
            feature = group.features[min(k, group.n_columns - 1)]
            own[k] = strided_bin(forest.dense, row, feature)
        for k in unrolled(MAX_GROUP_SIZE):
            if k < group.n_columns:
                own[k] = k * column_cells + slot_of(histogram.slots, own[k])
                add(histogram.cells + state.ROWS * n_slots, own[k], 1)
                add(histogram.cells + state.WEIGHT * n_slots, own[k], weight)
        for entry in range(row * forest.plan.n_outputs, (row + 1) * forest.plan.n_outputs):
            plane = histogram.cells + (FIRST_CHANNEL + forest.rows.channels[entry]) * n_slots
            amount = state.amount_of(forest, group.node, item, entry)
            for k in unrolled(MAX_GROUP_SIZE):
                if k < group.n_columns:
                    add(plane, own[k], amount)
    sync_block()


def add_entries(forest: ForestState, group: FeatureGroup, histogram: Histogram, add: Add) -> None:
    """As `add_items`, for a sparse matrix. It may leave out rows in the bin of zero."""
    n_slots = histogram.slots.size
    for column in range(group.n_columns):
        feature = group.features[column]
        first_cell = column * state.count_planes(forest) * n_slots
        for step in range(thread_index(), sparse.count_steps(forest, group, feature), THREADS):
            found = sparse.item_at_step(forest, group, feature, step)
            if state.count_of(found.item) == 0:
                continue
            cell = first_cell + slot_of(histogram.slots, found.bin_index)
            add(histogram.cells + state.ROWS * n_slots, cell, 1)
            add(histogram.cells + state.WEIGHT * n_slots, cell, state.weight_of(forest, found.item))
            first = state.row_of(found.item) * forest.plan.n_outputs
            for entry in range(first, first + forest.plan.n_outputs):
                plane = histogram.cells + (FIRST_CHANNEL + forest.rows.channels[entry]) * n_slots
                add(plane, cell, state.amount_of(forest, group.node, found.item, entry))
    sync_block()


def fill(forest: ForestState, group: FeatureGroup, histogram: Histogram, add: Add) -> None:
    n_cells = group.n_columns * state.count_planes(forest) * histogram.slots.size
    for cell in range(thread_index(), n_cells, THREADS):
        histogram.cells[cell] = 0
    sync_block()
    if forest.sparse is None:
        add_items(forest, group, histogram, add)
    else:
        add_entries(forest, group, histogram, add)


def pooled_cells(
    forest: ForestState, shape: HistogramShape, pool: Pool, entry: int, position: int
) -> IntPointer:
    return (
        pool.cells + (entry * forest.plan.n_node_columns + position) * shape.n_planes * shape.n_bins
    )


def sum_group(
    forest: ForestState,
    shape: HistogramShape,
    group: FeatureGroup,
    spill: IntPointer,
    scratch: IntPointer,
) -> Histogram:
    slots = make_slots(forest, shape.n_bins, 0)
    if shape.n_words > 0:
        slots = rank_bins(forest, group, scratch)
    n_cells = group.n_columns * shape.n_planes * slots.size
    if n_cells <= SHARED_CELLS:
        in_shared = Histogram(language.dynamic_shared(spill), slots)
        fill(forest, group, in_shared, language.shared_add)
        return in_shared
    spilled = Histogram(spill + language.block_index() * shape.spill_cells, slots)
    fill(forest, group, spilled, language.atomic_add)
    return spilled


def load_group(
    forest: ForestState, shape: HistogramShape, group: FeatureGroup, pooled: IntPointer
) -> Histogram:
    """A huge node's histogram: in shared memory if it fits, or else where it lies."""
    slots = make_slots(forest, shape.n_bins, 0)
    if shape.n_words > 0:
        return Histogram(pooled, slots)
    cells = language.dynamic_shared(pooled)
    for cell in range(thread_index(), group.n_columns * shape.n_planes * shape.n_bins, THREADS):
        cells[cell] = pooled[cell]
    sync_block()
    return Histogram(cells, slots)


def accumulate(histogram: Histogram, n_planes: int) -> None:
    """Turn planes into their running sums, a warp for each."""
    own = language.register_array(np.int64, SLOTS_PER_LANE)
    n_slots = histogram.slots.size
    for plane in range(thread_index() >> WARP_BITS, n_planes, THREADS >> WARP_BITS):
        cells = histogram.cells + plane * n_slots
        earlier = 0
        for begin in range(0, n_slots, WARP * SLOTS_PER_LANE):
            first = begin + lane_index() * SLOTS_PER_LANE
            running = 0
            for k in unrolled(SLOTS_PER_LANE):
                if first + k < n_slots:
                    running += cells[first + k]
                own[k] = running
            sums = threads.warp_prefix(running)
            for k in unrolled(SLOTS_PER_LANE):
                if first + k < n_slots:
                    cells[first + k] = earlier + sums.before + own[k]
            earlier += sums.total
    sync_block()


def add_zeros(
    forest: ForestState, shape: HistogramShape, group: FeatureGroup, histogram: Histogram
) -> None:
    """Add what running sums lack of the node's totals, from the slot of zero on."""
    n_slots = histogram.slots.size
    for column in range(group.n_columns):
        zero_slot = slot_of(histogram.slots, forest.sparse.zero_bins[group.features[column]])
        for plane in range(thread_index() >> WARP_BITS, shape.n_planes, THREADS >> WARP_BITS):
            cells = histogram.cells + (column * shape.n_planes + plane) * n_slots
            rest = 0
            if lane_index() == 0:
                rest = sparse.node_totals(forest)[plane] - cells[n_slots - 1]
            rest = language.shuffle(rest, 0)
            language.sync_warp()  # another lane may add to the cell that the first has just read
            for slot in range(zero_slot + lane_index(), n_slots, WARP):
                cells[slot] += rest
    sync_block()


@language.kernel(threads=THREADS, registers=96)
def sum_huge(
    forest: ForestState, shape: HistogramShape, frontier: state.Frontier, pool: Pool, n_groups: int
) -> None:
    """A block adds one piece of a huge node's items to the pool, for one group of columns."""
    for task in range(
        language.block_index(), state.count_pieces(pool.queue) * n_groups, language.block_count()
    ):
        piece = task // n_groups
        position = (task - piece * n_groups) * shape.group_size
        entry = state.entry_of_piece(pool.queue, piece)
        whole = take_group(forest, shape, frontier, pool.queue.nodes[entry], position)
        skipped = (piece - pool.queue.first_piece[entry]) * pool.piece_rows
        n_items = min(whole.n_items - skipped, pool.piece_rows)
        group = FeatureGroup(
            whole.tree, whole.node, whole.items + skipped, n_items, whole.features, whole.n_columns
        )
        pooled = pooled_cells(forest, shape, pool, entry, position)
        slots = make_slots(forest, shape.n_bins, 0)
        if shape.n_words > 0:
            add_items(forest, group, Histogram(pooled, slots), language.atomic_add)
        else:
            cells = language.dynamic_shared(pooled)
            n_cells = group.n_columns * shape.n_planes * shape.n_bins
            fill(forest, group, Histogram(cells, slots), language.shared_add)
            for cell in range(thread_index(), n_cells, THREADS):
                if cells[cell] != 0:
                    language.atomic_add(pooled, cell, cells[cell])
