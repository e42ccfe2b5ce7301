"""Searching the small nodes: a warp for each, and a lane for each row.

There is no histogram. A lane's candidate ends at its own row's bin, and its left side is a mask
of lanes, so the work follows the rows and the channels that the node has.
"""

from typing import NamedTuple

from gpuensemble.backends.cuda.forest import split, state
from gpuensemble.backends.cuda.forest.split import HIGH_MASK, LOW_SHIFT, Gap, NodeColumn, Sums
from gpuensemble.backends.cuda.forest.state import ForestState, Frontier, NodeTable
from gpuensemble.backends.cuda.runtime import language, threads
from gpuensemble.backends.cuda.runtime.argmax import Choice, best_in_warp, better
from gpuensemble.backends.cuda.runtime.language import WARP, ballot, int32, lowest_bit, shuffle
from gpuensemble.backends.cuda.runtime.threads import lane_index, warp_minimum, warp_prefix
from gpuensemble.backends.rules.impurity import Criterion, lead_score
from gpuensemble.backends.rules.splits import BITSET_WORDS, MISSING_BIN, NO_SPLIT, goes_left


class Lane(NamedTuple):
    """A lane's row. Those past the node's end repeat its last, and are never counted."""

    node: int
    n_rows: int
    item: int
    weight: int


class Entry(NamedTuple):
    channel: int  # int32
    amount: int


def present_lanes(own: Lane) -> int:
    return (1 << own.n_rows) - 1


def sum_lanes(value: int, lanes: int, side: int) -> Sums:
    """Sum over `lanes`, a mask that the warp agrees on. `side` is the mask of the left ones."""
    left = 0
    total = 0
    while lanes != 0:
        lane = lowest_bit(lanes)
        term = shuffle(value, lane)
        total += term
        if (side >> lane) & 1 != 0:
            left += term
        lanes &= lanes - 1
    return Sums(left, total)


def lanes_within(own: Lane, index: int, low: int, high: int) -> int:
    """The mask of the rows whose bin index lies from `low` to `high`."""
    side = 0
    for lane in range(own.n_rows):
        side |= goes_left(shuffle(index, lane), low, high) << lane
    return side


def entry_after(forest: ForestState, own: Lane, channel: int) -> Entry:
    """What a lane adds to the first of its channels after this one; `n_channels` if none."""
    first = state.row_of(own.item) * forest.plan.n_outputs
    found = forest.plan.n_channels
    amount = 0
    for entry in range(first, first + forest.plan.n_outputs):
        other = forest.rows.channels[entry]
        if other > channel and other < found:
            found = other
            amount = state.amount_of(forest, own.node, own.item, entry)
    return Entry(int32(found), amount)


def gain_of(
    forest: ForestState, criterion: Criterion, tree: int, column: NodeColumn, own: Lane, side: int
) -> float:
    weight = sum_lanes(own.weight, present_lanes(own), side)
    terms = 0.0
    entry = entry_after(forest, own, -1)
    channel = warp_minimum(entry.channel)
    while channel < forest.plan.n_channels:
        sums = sum_lanes(entry.amount, ballot(entry.channel == channel) & present_lanes(own), side)
        terms += split.channel_term(criterion, sums, weight)
        if entry.channel == channel:
            entry = entry_after(forest, own, channel)
        channel = warp_minimum(entry.channel)
    rows = Sums(language.count_bits(side), own.n_rows)
    gain = split.finish_gain(forest, criterion, tree, terms, rows, weight)
    if forest.bounds is None:
        return gain
    return split.constrain(forest, column, gain, last_channel(forest, own, side), weight)


def last_channel(forest: ForestState, own: Lane, side: int) -> Sums:
    """Where there is one output."""
    entry = entry_after(forest, own, -1)
    amount = entry.amount if entry.channel == forest.plan.n_channels - 1 else 0
    return sum_lanes(amount, present_lanes(own), side)


def leading_amount(forest: ForestState, own: Lane, weight: int) -> int:
    """A lane's amount in the node's leading channel."""
    leading = 0
    best_score = 0.0
    entry = entry_after(forest, own, -1)
    channel = warp_minimum(entry.channel)
    while channel < forest.plan.n_channels:
        amount = entry.amount if entry.channel == channel else 0
        score = lead_score(warp_prefix(amount if lane_index() < own.n_rows else 0).total, weight)
        if channel == 0 or score > best_score:
            leading = amount
            best_score = score
        if entry.channel == channel:
            entry = entry_after(forest, own, channel)
        channel = warp_minimum(entry.channel)
    return leading


def rank_category(
    forest: ForestState, nodes: NodeTable, own: Lane, column: NodeColumn, index: int, alike: int
) -> int:
    """The rank of a lane's category, which the lanes `alike` have."""
    weight = sum_lanes(own.weight, present_lanes(own), alike)
    sums = sum_lanes(leading_amount(forest, own, weight.total), present_lanes(own), alike)
    order = split.order_of(forest, nodes, column, index, sums, weight)
    firsts = ballot(lowest_bit(alike) == lane_index() and index != MISSING_BIN)
    rank = 1
    while firsts != 0:
        other_order = shuffle(order, lowest_bit(firsts))
        other_index = shuffle(index, lowest_bit(firsts))
        rank += other_order < order or (other_order == order and other_index < index)
        firsts &= firsts - 1
    return MISSING_BIN if index == MISSING_BIN else rank


def write_bitset(nodes: NodeTable, node: int, index: int, is_listed: bool) -> None:
    """Of the listed lanes' bins, which all differ."""
    for word in range(BITSET_WORDS):
        bits = warp_prefix(1 << (index & 63) if is_listed and index >> 6 == word else 0).total
        if lane_index() == 0:
            nodes.bitsets[node * BITSET_WORDS + word] = bits


def bin_after(index: int, high: int) -> int:
    return warp_minimum(index if index > high else state.ABOVE_ALL)


def try_column(
    forest: ForestState,
    criterion: Criterion,
    frontier: Frontier,
    own: Lane,
    column: NodeColumn,
    best_gain: float,
) -> float:
    """Record the column's best candidate if it beats `best_gain`, and return the better gain."""
    nodes = frontier.nodes
    own_bin = state.bin_at(forest, own.item, column.feature)
    if ballot(own_bin != shuffle(own_bin, 0)) == 0:
        return best_gain
    index = own_bin
    is_first = False  # of the lanes that have its category
    if nodes.bitsets is not None:  # noqa: SIM102  (this one is decided at compile time)
        if state.is_categorical(forest, column.feature):
            alike = lanes_within(own, own_bin, own_bin, own_bin)
            index = rank_category(forest, nodes, own, column, own_bin, alike)
            is_first = lowest_bit(alike) == lane_index() and own_bin != MISSING_BIN
    missing = ballot(index == MISSING_BIN) & present_lanes(own)
    first_low = 0
    last_low = min(missing, 1)
    high = index
    gap = Gap(0, 0)
    if forest.plan.is_random != 0:
        gap = Gap(bin_after(index, MISSING_BIN), -warp_minimum(-index))
        rank = split.random_rank(forest, nodes, column, gap)
        first_low = rank >> LOW_SHIFT
        last_low = first_low
        high = rank & HIGH_MASK
    through = lanes_within(own, int32(index), MISSING_BIN, high)
    choice = Choice(NO_SPLIT, int32(0))
    for low in range(first_low, last_low + 1):
        side = through & ~(missing * low)
        gain = gain_of(forest, criterion, nodes.tree[own.node], column, own, side)
        choice = better(choice, Choice(gain, int32((low << LOW_SHIFT) + high)))
    if ballot(choice.score > best_gain) == 0:
        return best_gain

    choice = best_in_warp(choice)
    if not split.is_worth_taking(forest, nodes, own.node, choice.score):
        return choice.score
    low = choice.rank >> LOW_SHIFT
    high = choice.rank & HIGH_MASK
    if forest.plan.is_random == 0:
        gap = Gap(high, bin_after(index, high))
    side = ballot(goes_left(index, low, high)) & present_lanes(own)
    rows = Sums(language.count_bits(side), own.n_rows)
    weight = sum_lanes(own.weight, present_lanes(own), side)
    best = split.Candidate(column, choice.score, low, gap, missing != 0, rows, weight)
    if lane_index() == 0:
        split.record_split(forest, frontier, best)
    if forest.bounds is not None:
        sums = last_channel(forest, own, side)
        if lane_index() == 0:
            split.record_middle(forest, own.node, sums, weight)
    if nodes.bitsets is not None:
        write_bitset(nodes, own.node, own_bin, is_first and split.leaves_missing(best, index, high))
    return choice.score


@language.kernel(threads=128, registers=168)
def search_small(forest: ForestState, criterion: Criterion, frontier: Frontier) -> None:
    for node in range(frontier.first + threads.warp_index(), frontier.stop, threads.warp_count()):
        n_rows = frontier.nodes.n_rows[node]
        if n_rows == 0 or n_rows > state.SMALL_ROWS:
            continue
        item = frontier.items[frontier.nodes.begin[node] + min(lane_index(), n_rows - 1)]
        if ballot(split.targets_differ(forest, item, shuffle(item, 0))) == 0:
            if lane_index() == 0:
                split.mark_pure(forest, frontier.nodes, node, item)
            continue
        own = Lane(node, n_rows, item, state.weight_of(forest, item))
        best_gain = NO_SPLIT
        position = 0
        features = 0
        while n_rows >= forest.plan.min_rows_split and split.is_tried(forest, position, best_gain):
            lane = position & (WARP - 1)
            if lane == 0:
                # The lanes draw the next 32 columns side by side.
                ahead = min(position + lane_index(), forest.plan.n_tree_columns - 1)
                features = split.feature_at(forest, frontier.nodes, node, ahead)
            column = NodeColumn(node, position, shuffle(features, lane))
            best_gain = try_column(forest, criterion, frontier, own, column, best_gain)
            position += 1
