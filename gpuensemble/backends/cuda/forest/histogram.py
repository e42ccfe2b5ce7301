"""A block's histograms of a *group* of columns, as int64 [column][plane][slot].

The planes are the rows, the weight and the channels. A slot is normally a bin. Where a column's
histogram would not fit in shared memory, it is *ranked*: only the missing bin and those that the
node occupies get a slot. If that still does not fit, the block has a place in global memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.binning.encode import code_at
from gpuensemble.backends.cuda.forest.sparse import count_visits, node_totals, visit
from gpuensemble.backends.cuda.forest.split import feature_at
from gpuensemble.backends.cuda.forest.state import (
    FIRST_CHANNEL,
    NO_CODE,
    ROWS,
    WEIGHT,
    Batch,
    Group,
    Level,
    Queue,
    SparseColumns,
    amount_of,
    count_of,
    count_pieces,
    entry_of_piece,
    row_of,
    weight_of,
)
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    atomic_add,
    atomic_or,
    block_count,
    block_index,
    count_bits,
    dynamic_shared,
    int32,
    kernel,
    lowest_bit,
    register_array,
    shared_add,
    shared_array,
    shuffle,
    sync_block,
    sync_warp,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import (
    WARP_BITS,
    block_prefix,
    first_above,
    lane_index,
    warp_prefix,
)
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS

THREADS = 128
# 40 KiB: five columns of two classes.
SHARED_CELLS = 5120
MAX_GROUP_SIZE = SHARED_CELLS // ((FIRST_CHANNEL + 1) * N_BINS)
# A lane accumulates this many neighbouring slots. As it is odd, the lanes meet no bank conflict.
SLOTS_PER_LANE = N_BINS // WARP + 1
WORD_BITS = 5
WORD_MASK = (1 << WORD_BITS) - 1


class Shape(NamedTuple):
    n_planes: int
    n_codes: int
    group_size: int  # 1 if histograms are ranked
    n_words: int  # of the mask of occupied bins; 0 unless histograms are ranked
    spill_cells: int  # of a block's place in global memory; 0 if it needs none


class Slots(NamedTuple):
    """Which bin has which slot. With `n_words` 0, each has the slot of its own number."""

    size: int
    occupied: Pointer  # int32: a bit for each bin
    before: Pointer  # int32: the bits that are set in earlier words
    n_words: int


class Histogram(NamedTuple):
    cells: Pointer
    slots: Slots


class Pool(NamedTuple):
    """The unranked histograms of huge nodes, for the columns that every search tries."""

    queue: Queue
    cells: Pointer  # (entries, n_node_columns, n_planes, n_codes)
    piece_rows: int


def choose_shape(n_channels: int, n_codes: int, n_rows: int) -> Shape:
    n_planes = FIRST_CHANNEL + n_channels
    if group_size := SHARED_CELLS // (n_planes * n_codes):
        return Shape(n_planes, n_codes, min(group_size, MAX_GROUP_SIZE), 0, 0)
    most_cells = n_planes * min(n_codes, n_rows + 2)  # with slots for missing values and for zero
    n_words = (n_codes + WORD_MASK) >> WORD_BITS
    return Shape(n_planes, n_codes, 1, n_words, most_cells if most_cells > SHARED_CELLS else 0)


def shared_bytes(shape: Shape) -> int:
    """The cells come first, then the two arrays of `Slots`."""
    return 8 * (SHARED_CELLS + shape.n_words)


def slot_of(slots: Slots, code: int) -> int:
    """The slot of the last bin up to this one that has any."""
    if slots.n_words == 0:
        return code
    word = code >> WORD_BITS
    return (
        slots.before[word] + count_bits(slots.occupied[word] & ((2 << (code & WORD_MASK)) - 1)) - 1
    )


def code_of(slots: Slots, slot: int) -> int:
    if slot >= slots.size:
        return NO_CODE
    if slots.n_words == 0:
        return slot
    word = first_above(slots.before, 0, slots.n_words, slot) - 1
    bits = slots.occupied[word]
    for _ in range(slot - slots.before[word]):
        bits &= bits - 1
    return (word << WORD_BITS) + lowest_bit(bits)


def make_slots(batch: Batch, count: int, n_words: int) -> Slots:
    occupied = dynamic_shared(batch.rows.channels) + 2 * SHARED_CELLS
    return Slots(count, occupied, occupied + n_words, n_words)


def occupy(slots: Slots, code: int) -> None:
    atomic_or(slots.occupied, code >> WORD_BITS, int32(1 << (code & WORD_MASK)))


def rank_bins(batch: Batch, group: Group, scratch: Pointer) -> Slots:
    """The slots of a group of one column, to be read after a barrier."""
    feature = group.features[0]
    # Beside a column of many bins, the others may have few.
    last_code = batch.columns.start[feature + 1] - batch.columns.start[feature] + 1
    n_words = (last_code >> WORD_BITS) + 1
    slots = make_slots(batch, 0, n_words)
    for word in range(thread_index(), n_words, THREADS):
        slots.occupied[word] = 1 << MISSING_BIN if word == 0 else 0
    sync_block()
    for index in range(thread_index(), count_visits(batch, group, feature), THREADS):
        found = visit(batch, group, feature, index)
        if count_of(found.item) > 0:
            occupy(slots, found.code)
    if batch.columns.sparse is not None:
        occupy(slots, batch.columns.sparse.zero_codes[feature])
    sync_block()
    count = 0
    for first in range(0, n_words, THREADS):
        word = first + thread_index()
        n_bits = 0
        if word < n_words:
            n_bits = count_bits(slots.occupied[word])
        bits = block_prefix(n_bits, scratch)
        if word < n_words:
            slots.before[word] = count + bits.before
        count += bits.total
    return make_slots(batch, count, n_words)


def take_group(batch: Batch, shape: Shape, level: Level, node: int, position: int) -> Group:
    """The node's columns from that position on. Past `n_node_columns`, they come one by one."""
    features = shared_array(np.int32, MAX_GROUP_SIZE)
    n_columns = max(min(shape.group_size, batch.n_node_columns - position), 1)
    # The first barrier also ends every use of the previous group's histogram.
    sync_block()
    if thread_index() < n_columns:
        features[thread_index()] = feature_at(batch, level, node, position + thread_index())
    sync_block()
    table = level.table
    items = level.items + table.begin[node]
    return Group(table.tree[node], node, items, table.n_rows[node], features, n_columns)


def clear(cells: Pointer, n_cells: int) -> None:
    for place in range(thread_index(), n_cells, THREADS):
        cells[place] = 0
    sync_block()


def add_items(
    batch: Batch, shape: Shape, group: Group, histogram: Histogram, add: Callable[..., None]
) -> None:
    """`add` is the atomic that suits the histogram's kind of memory."""
    places = register_array(np.int32, MAX_GROUP_SIZE)
    n_slots = histogram.slots.size
    for index in range(thread_index(), group.n_items, THREADS):
        item = group.items[index]
        row = row_of(item)
        weight = weight_of(batch.rows, item)
        # All the bins are fetched before any is used, so that the gathers overlap.
        for k in unrolled(MAX_GROUP_SIZE):
            feature = group.features[min(k, group.n_columns - 1)]
            places[k] = code_at(batch.columns.dense, row, feature)
        for k in unrolled(MAX_GROUP_SIZE):
            if k < group.n_columns:
                places[k] = k * shape.n_planes * n_slots + slot_of(histogram.slots, places[k])
                add(histogram.cells + ROWS * n_slots, places[k], 1)
                add(histogram.cells + WEIGHT * n_slots, places[k], weight)
        for entry in range(row * batch.n_outputs, (row + 1) * batch.n_outputs):
            plane = histogram.cells + (FIRST_CHANNEL + batch.rows.channels[entry]) * n_slots
            amount = amount_of(batch, group.node, item, entry)
            for k in unrolled(MAX_GROUP_SIZE):
                if k < group.n_columns:
                    add(plane, places[k], amount)
    sync_block()


def add_entries(
    batch: Batch, shape: Shape, group: Group, histogram: Histogram, add: Callable[..., None]
) -> None:
    """As `add_items`, for a sparse matrix. It may leave out rows in the bin of zero."""
    n_slots = histogram.slots.size
    for column in range(group.n_columns):
        feature = group.features[column]
        for index in range(thread_index(), count_visits(batch, group, feature), THREADS):
            found = visit(batch, group, feature, index)
            if count_of(found.item) == 0:
                continue
            place = column * shape.n_planes * n_slots + slot_of(histogram.slots, found.code)
            add(histogram.cells + ROWS * n_slots, place, 1)
            add(histogram.cells + WEIGHT * n_slots, place, weight_of(batch.rows, found.item))
            first = row_of(found.item) * batch.n_outputs
            for entry in range(first, first + batch.n_outputs):
                plane = histogram.cells + (FIRST_CHANNEL + batch.rows.channels[entry]) * n_slots
                add(plane, place, amount_of(batch, group.node, found.item, entry))
    sync_block()


def fill(
    batch: Batch, shape: Shape, group: Group, histogram: Histogram, add: Callable[..., None]
) -> None:
    clear(histogram.cells, group.n_columns * shape.n_planes * histogram.slots.size)
    if batch.columns.sparse is None:
        add_items(batch, shape, group, histogram, add)
    else:
        add_entries(batch, shape, group, histogram, add)


def pooled_cells(batch: Batch, shape: Shape, pool: Pool, entry: int, position: int) -> Pointer:
    return pool.cells + (entry * batch.n_node_columns + position) * shape.n_planes * shape.n_codes


def sum_group(
    batch: Batch, shape: Shape, group: Group, spill: Pointer, scratch: Pointer
) -> Histogram:
    slots = make_slots(batch, shape.n_codes, 0)
    if shape.n_words > 0:
        slots = rank_bins(batch, group, scratch)
    n_cells = group.n_columns * shape.n_planes * slots.size
    if n_cells <= SHARED_CELLS:
        in_shared = Histogram(dynamic_shared(spill), slots)
        fill(batch, shape, group, in_shared, shared_add)
        return in_shared
    spilled = Histogram(spill + block_index() * shape.spill_cells, slots)
    fill(batch, shape, group, spilled, atomic_add)
    return spilled


def load_group(batch: Batch, shape: Shape, group: Group, pooled: Pointer) -> Histogram:
    """A huge node's histogram: in shared memory if it fits, or else where it lies."""
    slots = make_slots(batch, shape.n_codes, 0)
    if shape.n_words > 0:
        return Histogram(pooled, slots)
    cells = dynamic_shared(pooled)
    for place in range(thread_index(), group.n_columns * shape.n_planes * shape.n_codes, THREADS):
        cells[place] = pooled[place]
    sync_block()
    return Histogram(cells, slots)


def accumulate(histogram: Histogram, n_planes: int) -> None:
    """Turn planes into their running sums, a warp for each."""
    own = register_array(np.int64, SLOTS_PER_LANE)
    n_slots = histogram.slots.size
    for plane in range(thread_index() >> WARP_BITS, n_planes, THREADS >> WARP_BITS):
        cells = histogram.cells + plane * n_slots
        earlier = 0
        for stretch in range(0, n_slots, WARP * SLOTS_PER_LANE):
            first = stretch + lane_index() * SLOTS_PER_LANE
            running = 0
            for k in unrolled(SLOTS_PER_LANE):
                if first + k < n_slots:
                    running += cells[first + k]
                own[k] = running
            sums = warp_prefix(running)
            for k in unrolled(SLOTS_PER_LANE):
                if first + k < n_slots:
                    cells[first + k] = earlier + sums.before + own[k]
            earlier += sums.total
    sync_block()


def add_zeros(
    batch: Batch, sparse: SparseColumns, shape: Shape, group: Group, histogram: Histogram
) -> None:
    """Add what running sums lack of the node's totals, from the slot of zero on."""
    n_slots = histogram.slots.size
    for column in range(group.n_columns):
        zero_slot = slot_of(histogram.slots, sparse.zero_codes[group.features[column]])
        for plane in range(thread_index() >> WARP_BITS, shape.n_planes, THREADS >> WARP_BITS):
            cells = histogram.cells + (column * shape.n_planes + plane) * n_slots
            rest = 0
            if lane_index() == 0:
                rest = node_totals(batch, sparse)[plane] - cells[n_slots - 1]
            rest = shuffle(rest, 0)
            sync_warp()  # another lane may add to the cell that the first has just read
            for slot in range(zero_slot + lane_index(), n_slots, WARP):
                cells[slot] += rest
    sync_block()


@kernel(threads=THREADS, registers=96)
def sum_huge(batch: Batch, shape: Shape, level: Level, pool: Pool, n_groups: int) -> None:
    """A block adds one piece of a huge node's items to the pool, for one group of columns."""
    for task in range(block_index(), count_pieces(pool.queue) * n_groups, block_count()):
        piece = task // n_groups
        position = (task - piece * n_groups) * shape.group_size
        entry = entry_of_piece(pool.queue, piece)
        whole = take_group(batch, shape, level, pool.queue.nodes[entry], position)
        skipped = (piece - pool.queue.first_piece[entry]) * pool.piece_rows
        n_items = min(whole.n_items - skipped, pool.piece_rows)
        group = Group(
            whole.tree, whole.node, whole.items + skipped, n_items, whole.features, whole.n_columns
        )
        pooled = pooled_cells(batch, shape, pool, entry, position)
        slots = make_slots(batch, shape.n_codes, 0)
        if shape.n_words > 0:
            add_items(batch, shape, group, Histogram(pooled, slots), atomic_add)
        else:
            cells = dynamic_shared(pooled)
            n_cells = group.n_columns * shape.n_planes * shape.n_codes
            fill(batch, shape, group, Histogram(cells, slots), shared_add)
            for place in range(thread_index(), n_cells, THREADS):
                if cells[place] != 0:
                    atomic_add(pooled, place, cells[place])
