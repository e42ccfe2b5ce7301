"""A large node's categorical columns: their running sums, rearranged by the ranks of the levels."""

import numpy as np

from gpuensemble.backends.cuda.boosting.argmax import Choice, best_in_block, better
from gpuensemble.backends.cuda.forest.histogram import THREADS, Histogram, Shape, Slots, code_of
from gpuensemble.backends.cuda.forest.split import Ordering, Part, order_of, ordering_of
from gpuensemble.backends.cuda.forest.state import (
    FIRST_CHANNEL,
    WEIGHT,
    Batch,
    Group,
    Level,
    has_categories,
)
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    int32,
    register_array,
    shared_array,
    sync_block,
    sync_warp,
    thread_index,
    uint8,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import WARP_BITS, lane_index, warp_prefix
from gpuensemble.backends.rules.impurity import lead_score
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS, UNRANKED

RANKS_PER_LANE = N_BINS // WARP


def sum_at(running: Pointer, slot: int) -> int:
    return running[slot] - running[slot - 1] if slot > 0 else running[slot]


def leading_plane(cells: Pointer, n_planes: int, size: int) -> int:
    weight = cells[(WEIGHT + 1) * size - 1]
    choice = Choice(0.0, int32(FIRST_CHANNEL))
    for plane in range(FIRST_CHANNEL + thread_index(), n_planes, THREADS):
        score = lead_score(cells[(plane + 1) * size - 1], weight)
        choice = better(choice, Choice(score, int32(plane)))
    return best_in_block(choice).rank


def sort_slots(
    batch: Batch,
    cells: Pointer,
    slots: Slots,
    n_used: int,
    ordering: Ordering,
    ranked: Pointer,
) -> None:
    """List the first `n_used` slots by rank: the missing values first, and the empty ones last."""
    orders = shared_array(np.float64, N_BINS)
    size = slots.size
    weights = cells + WEIGHT * size
    sums = cells + leading_plane(cells, FIRST_CHANNEL + batch.n_channels, size) * size
    for slot in range(thread_index(), n_used, THREADS):
        order = -UNRANKED if slot == MISSING_BIN else UNRANKED
        if slot != MISSING_BIN and sum_at(weights, slot) > 0:
            weight = Part(sum_at(weights, slot), weights[size - 1])
            amount = Part(sum_at(sums, slot), sums[size - 1])
            order = order_of(batch, ordering, code_of(slots, slot), amount, weight)
        orders[slot] = order
    sync_block()
    for slot in range(thread_index(), n_used, THREADS):
        own = orders[slot]
        rank = 0
        for other in range(n_used):
            rank += orders[other] < own or (orders[other] == own and other < slot)
        ranked[rank] = uint8(slot)
    sync_block()


def rearrange(cells: Pointer, n_planes: int, size: int, n_used: int, ranked: Pointer) -> None:
    """Sum each plane anew in the order of the ranks, a warp for each."""
    own = register_array(np.int64, RANKS_PER_LANE)
    first = lane_index() * RANKS_PER_LANE
    for plane in range(thread_index() >> WARP_BITS, n_planes, THREADS >> WARP_BITS):
        running = cells + plane * size
        total = 0
        for k in unrolled(RANKS_PER_LANE):
            if first + k < n_used:
                total += sum_at(running, ranked[first + k])
            own[k] = total
        before = warp_prefix(total).before
        sync_warp()  # lanes overwrite what others have just read
        for k in unrolled(RANKS_PER_LANE):
            if first + k < n_used:
                running[first + k] = before + own[k]
    sync_block()


def rank_categories(
    batch: Batch,
    shape: Shape,
    group: Group,
    histogram: Histogram,
    level: Level,
    position: int,
    levels: Pointer,
) -> Histogram:
    """Give each categorical column its ranks for slots and bins. `levels` gets each rank's bin."""
    slots = histogram.slots
    for column in range(group.n_columns):
        feature = group.features[column]
        if not has_categories(batch.columns, feature):
            continue
        cells = histogram.cells + column * shape.n_planes * slots.size
        n_used = min(
            batch.columns.start[feature + 1] - batch.columns.start[feature] + 2, slots.size
        )
        ranked = levels + column * N_BINS
        ordering = ordering_of(batch, level, group.node, position + column, feature)
        sort_slots(batch, cells, slots, n_used, ordering, ranked)
        rearrange(cells, shape.n_planes, slots.size, n_used, ranked)
        for rank in range(thread_index(), n_used, THREADS):
            ranked[rank] = uint8(code_of(slots, ranked[rank]))
    sync_block()
    # Where slots are not bins, a group has one column.
    n_words = 0 if has_categories(batch.columns, group.features[0]) else slots.n_words
    return Histogram(histogram.cells, Slots(slots.size, slots.occupied, slots.before, n_words))
