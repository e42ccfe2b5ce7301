"""Searching a large node in a feature group where some column has more than 256 bins.

Each column's slots start at the node's least bin. Those that then have few share a histogram, as
usual. Each of the others has one to itself, with its slots cut into a *segment* for each lane. So
no lane idles, and the histogram is an eighth as long. In a lane, slot 0 has the missing values,
slot 1 the sums of the earlier segments, and the rest the lane's own segment.
"""

from gpuensemble.aliases import Float, Int
from gpuensemble.backends.cpu.forest import histogram, split, state
from gpuensemble.backends.cpu.forest.state import LANES, ForestState, OpenNode, Splitter
from gpuensemble.backends.cpu.runtime.intrinsics import get, lane, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import routine
from gpuensemble.backends.rules.ops import maximum, to_int, where
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS, NO_SPLIT

EARLIER_SLOT, FIRST_OWN_SLOT = 1, 2
# Up to this many slots an item, scanning the empty ones is cheaper than ranking.
SLOTS_PER_ITEM = 3
# A division by a segment's length is a multiplication and this shift.
SHIFT = 40
LOW_RANK = 1 << 20


@routine
def fill_segments(forest: ForestState, node: OpenNode, j: int, last_slot: int) -> int:
    """Sum lane j's column in a segment for each lane, and return their length."""
    cells, slots = forest.scratch.histogram[node.thread], forest.scratch.slots[node.thread]
    n, slot_words = node.n_rows, node.n_planes * LANES
    if last_slot > SLOTS_PER_ITEM * n:
        last_slot = histogram.rank_by_marking(forest, slots, j, n, last_slot + 1, node.thread) - 1
    length = last_slot // LANES + 1
    inverse = (1 << SHIFT) // length + 1
    for i in range(n):
        rank = to_int(get(slots, i * LANES + j)) - 1
        segment = rank * inverse >> SHIFT
        cell = (FIRST_OWN_SLOT + rank - segment * length) * slot_words + segment
        histogram.add_item(forest, node, where(rank < 0, 0, cell), node.items[i])
    for plane in range(0, slot_words, LANES):
        put(cells, plane, splat(get(cells, plane), LANES))
        sums, earlier = splat(0, LANES), 0
        for slot in range(FIRST_OWN_SLOT, FIRST_OWN_SLOT + length):
            sums = sums + load(cells, slot * slot_words + plane, LANES)
        for segment in range(LANES):
            put(cells, EARLIER_SLOT * slot_words + plane + segment, earlier)
            earlier += lane(sums, segment)
    return length


def best_of_segments(gains: Float, choices: Int, length: int) -> tuple[float, int]:
    """What `scan` would have given for their column in one lane."""
    own_slots = load(state.LANE_NUMBERS, 0, LANES) * length + (choices >> 1) - EARLIER_SLOT
    # Of equal gains, the lower `low` wins, and then the earlier slot.
    ranks = (choices & 1) * LOW_RANK + where(choices >> 1 == MISSING_BIN, choices >> 1, own_slots)
    gain, rank = lane(gains, 0), lane(ranks, 0)
    for segment in range(1, LANES):
        own_gain, own_rank = lane(gains, segment), lane(ranks, segment)
        rank = where((own_gain > gain) | ((own_gain == gain) & (own_rank < rank)), own_rank, rank)
        gain = maximum(gain, own_gain)
    return gain, 2 * (rank % LOW_RANK) + rank // LOW_RANK


@routine
def search_wide_group(splitter: Splitter, node: OpenNode, n_lanes: int) -> None:
    forest, features = (
        splitter.forest,
        load(splitter.forest.scratch.features[node.thread], 0, LANES),
    )
    bins, slots = forest.scratch.bins[node.thread], forest.scratch.slots[node.thread]
    before, last = histogram.value_range(bins, node.n_rows)
    for i in range(0, node.n_rows * LANES, LANES):
        own = load(bins, i, LANES)
        put(slots, i, where(own == MISSING_BIN, own, own - before))
    last_slots, shared_lanes, n_slots = to_int(last - before), 0, 0
    for j in range(n_lanes):
        if lane(last_slots, j) < N_BINS:
            shared_lanes |= 1 << j
            n_slots = maximum(n_slots, lane(last_slots, j) + 1)
    gains, choices = splat(NO_SPLIT, LANES), splat(0, LANES)
    if shared_lanes != 0:
        histogram.fill_histogram(forest, node, slots, shared_lanes)
        gains, choices = split.scan(splitter, node, features, n_slots)
    for j in range(n_lanes):
        if lane(last_slots, j) >= N_BINS:
            length = fill_segments(forest, node, j, lane(last_slots, j))
            feature = splat(lane(features, j), LANES)
            by_segment = split.scan(splitter, node, feature, FIRST_OWN_SLOT + length + 1)
            gain, choice = best_of_segments(by_segment[0], by_segment[1], length)
            is_own = load(state.LANE_NUMBERS, 0, LANES) == j
            gains, choices = where(is_own, gain, gains), where(is_own, choice, choices)
    winner = split.take_best(forest, node, n_lanes, gains, choices)
    if winner >= 0:
        split.restore_high(forest, node, winner, node.n_rows)
