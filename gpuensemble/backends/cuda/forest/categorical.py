"""A large node's categorical columns: their running sums, rearranged by the categories' ranks."""

import numpy as np

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.cuda.forest import state
from gpuensemble.backends.cuda.forest.histogram import THREADS, Histogram, Slots, bin_of_slot
from gpuensemble.backends.cuda.forest.split import NodeColumn, Sums, order_of
from gpuensemble.backends.cuda.forest.state import ForestState, NodeTable
from gpuensemble.backends.cuda.runtime import language, threads
from gpuensemble.backends.cuda.runtime.argmax import Choice, best_in_block, better
from gpuensemble.backends.cuda.runtime.language import int32, sync_block, thread_index, uint8
from gpuensemble.backends.cuda.runtime.threads import WARP_BITS
from gpuensemble.backends.rules.impurity import lead_score
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS, UNRANKED

RANKS_PER_LANE = N_BINS // language.WARP


def sum_at(running: IntPointer, slot: int) -> int:
    return running[slot] - running[slot - 1] if slot > 0 else running[slot]


def leading_plane(cells: IntPointer, n_planes: int, size: int) -> int:
    weight = cells[(state.WEIGHT + 1) * size - 1]
    choice = Choice(0.0, int32(state.FIRST_CHANNEL))
    for plane in range(state.FIRST_CHANNEL + thread_index(), n_planes, THREADS):
        score = lead_score(cells[(plane + 1) * size - 1], weight)
        choice = better(choice, Choice(score, int32(plane)))
    return best_in_block(choice).rank


def sort_slots(
    forest: ForestState, nodes: NodeTable, column: NodeColumn, own: Histogram, ranked: IntPointer
) -> int:
    """List the column's slots by rank, missing values first and empty ones last. Counts them."""
    orders = language.shared_array(np.float64, N_BINS)
    size = own.slots.size
    n_used = min(state.count_bins(forest, column.feature), size)
    weights = own.cells + state.WEIGHT * size
    sums = own.cells + leading_plane(own.cells, state.count_planes(forest), size) * size
    for slot in range(thread_index(), n_used, THREADS):
        order = -UNRANKED if slot == MISSING_BIN else UNRANKED
        if slot != MISSING_BIN and sum_at(weights, slot) > 0:
            weight = Sums(sum_at(weights, slot), weights[size - 1])
            amount = Sums(sum_at(sums, slot), sums[size - 1])
            order = order_of(forest, nodes, column, bin_of_slot(own.slots, slot), amount, weight)
        orders[slot] = order
    sync_block()
    for slot in range(thread_index(), n_used, THREADS):
        order = orders[slot]
        rank = 0
        for other in range(n_used):
            rank += orders[other] < order or (orders[other] == order and other < slot)
        ranked[rank] = uint8(slot)
    sync_block()
    return n_used


def rearrange(cells: IntPointer, n_planes: int, size: int, n_used: int, ranked: IntPointer) -> None:
    """Sum each plane anew in the order of the ranks, a warp for each."""
    own = language.register_array(np.int64, RANKS_PER_LANE)
    first = threads.lane_index() * RANKS_PER_LANE
    for plane in range(thread_index() >> WARP_BITS, n_planes, THREADS >> WARP_BITS):
        running = cells + plane * size
        total = 0
        for k in language.unrolled(RANKS_PER_LANE):
            if first + k < n_used:
                total += sum_at(running, ranked[first + k])
            own[k] = total
        before = threads.warp_prefix(total).before
        language.sync_warp()  # lanes overwrite what others have just read
        for k in language.unrolled(RANKS_PER_LANE):
            if first + k < n_used:
                running[first + k] = before + own[k]
    sync_block()


def rank_group(
    forest: ForestState,
    nodes: NodeTable,
    group: state.FeatureGroup,
    position: int,
    histogram: Histogram,
    by_rank: IntPointer,
) -> Histogram:
    """Give each categorical column its ranks for slots and bins. `by_rank` gets each rank's bin."""
    slots = histogram.slots
    for k in range(group.n_columns):
        column = NodeColumn(group.node, position + k, group.features[k])
        if state.is_categorical(forest, column.feature):
            cells = histogram.cells + k * state.count_planes(forest) * slots.size
            ranked = by_rank + k * N_BINS
            n_used = sort_slots(forest, nodes, column, Histogram(cells, slots), ranked)
            rearrange(cells, state.count_planes(forest), slots.size, n_used, ranked)
            for rank in range(thread_index(), n_used, THREADS):
                ranked[rank] = uint8(bin_of_slot(slots, ranked[rank]))
    sync_block()
    # Where slots are not bins, a group has one column.
    n_words = 0 if state.is_categorical(forest, group.features[0]) else slots.n_words
    return Histogram(histogram.cells, Slots(slots.size, slots.occupied, slots.before, n_words))
