"""Search the small nodes: a warp for each, and a lane for each row.

There is no histogram. A lane's candidate ends at its own row's bin, and its left side is a mask
of lanes, so the work follows the rows and the channels that the node has.
"""

from typing import NamedTuple

from gpuensemble.backends.cuda.boosting.argmax import Choice, best_in_warp, better
from gpuensemble.backends.cuda.forest import split
from gpuensemble.backends.cuda.forest.split import HIGH_MASK, LOW_SHIFT, Gap, Ordering, Part, Winner
from gpuensemble.backends.cuda.forest.state import (
    NO_CODE,
    SMALL_ROWS,
    Batch,
    Level,
    amount_of,
    bin_at,
    has_categories,
    row_of,
    weight_of,
)
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    ballot,
    count_bits,
    int32,
    kernel,
    lowest_bit,
    shuffle,
)
from gpuensemble.backends.cuda.runtime.threads import (
    lane_index,
    warp_count,
    warp_index,
    warp_minimum,
    warp_prefix,
)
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


class Lead(NamedTuple):
    """A lane's amount in the node's leading channel, and the node's."""

    amount: int
    total: int


class Ranked(NamedTuple):
    rank: int
    is_first: bool  # whether no earlier lane has the level; never so for missing values


def present_lanes(own: Lane) -> int:
    return (1 << own.n_rows) - 1


def sum_lanes(value: int, lanes: int, side: int) -> Part:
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
    return Part(left, total)


def left_lanes(own: Lane, code: int, high: int) -> int:
    """The mask of the rows whose bin is at most `high`."""
    side = 0
    for lane in range(own.n_rows):
        side |= (shuffle(code, lane) <= high) << lane
    return side


def entry_after(batch: Batch, own: Lane, channel: int) -> Entry:
    """What a lane adds to the first of its channels after this one; `n_channels` if none."""
    first = row_of(own.item) * batch.n_outputs
    found = batch.n_channels
    amount = 0
    for place in range(first, first + batch.n_outputs):
        other = batch.rows.channels[place]
        if other > channel and other < found:
            found = other
            amount = amount_of(batch, own.node, own.item, place)
    return Entry(int32(found), amount)


def gain_of(batch: Batch, criterion: Criterion, tree: int, own: Lane, side: int) -> float:
    weight = sum_lanes(own.weight, present_lanes(own), side)
    terms = 0.0
    entry = entry_after(batch, own, -1)
    channel = warp_minimum(entry.channel)
    while channel < batch.n_channels:
        holders = ballot(entry.channel == channel) & present_lanes(own)
        sums = sum_lanes(entry.amount, holders, side)
        terms += split.channel_term(criterion, sums, weight)
        if entry.channel == channel:
            entry = entry_after(batch, own, channel)
        channel = warp_minimum(entry.channel)
    rows = Part(count_bits(side), own.n_rows)
    return split.finish_gain(batch, criterion, tree, terms, rows, weight)


def find_lead(batch: Batch, own: Lane, weight: int) -> Lead:
    lead = Lead(0, 0)
    entry = entry_after(batch, own, -1)
    channel = warp_minimum(entry.channel)
    while channel < batch.n_channels:
        amount = entry.amount if entry.channel == channel else 0
        total = warp_prefix(amount if lane_index() < own.n_rows else 0).total
        if channel == 0 or lead_score(total, weight) > lead_score(lead.total, weight):
            lead = Lead(amount, total)
        if entry.channel == channel:
            entry = entry_after(batch, own, channel)
        channel = warp_minimum(entry.channel)
    return lead


def rank_level(batch: Batch, own: Lane, ordering: Ordering, code: int) -> Ranked:
    alike = 0
    for lane in range(own.n_rows):
        alike |= (shuffle(code, lane) == code) << lane
    weight = sum_lanes(own.weight, present_lanes(own), alike)
    lead = find_lead(batch, own, weight.total)
    category_sum = sum_lanes(lead.amount, present_lanes(own), alike).left
    order = split.order_of(batch, ordering, code, Part(category_sum, lead.total), weight)
    is_first = lowest_bit(alike) == lane_index() and code != MISSING_BIN
    firsts = ballot(is_first)
    rank = 1
    while firsts != 0:
        other_order = shuffle(order, lowest_bit(firsts))
        other_code = shuffle(code, lowest_bit(firsts))
        rank += other_order < order or (other_order == order and other_code < code)
        firsts &= firsts - 1
    return Ranked(MISSING_BIN if code == MISSING_BIN else rank, is_first)


def note_levels(level: Level, node: int, code: int, is_listed: bool) -> None:
    """Write the set of the listed lanes' bins, which all differ."""
    for word in range(BITSET_WORDS):
        bits = warp_prefix(1 << (code & 63) if is_listed and code >> 6 == word else 0).total
        if lane_index() == 0:
            level.sets[node * BITSET_WORDS + word] = bits


def bin_after(code: int, high: int) -> int:
    return warp_minimum(code if code > high else NO_CODE)


def try_column(
    batch: Batch,
    criterion: Criterion,
    level: Level,
    own: Lane,
    position: int,
    feature: int,
    best_gain: float,
) -> float:
    """Note the column's best candidate if it beats `best_gain`, and return the better gain."""
    own_bin = bin_at(batch.columns, row_of(own.item), feature)
    if ballot(own_bin != shuffle(own_bin, 0)) == 0:
        return best_gain
    code = own_bin
    is_first = False
    if level.sets is not None:  # noqa: SIM102  (this one is decided at compile time)
        if has_categories(batch.columns, feature):
            ordering = split.ordering_of(batch, level, own.node, position, feature)
            ranked = rank_level(batch, own, ordering, own_bin)
            code = ranked.rank
            is_first = ranked.is_first
    missing = ballot(code == MISSING_BIN) & present_lanes(own)
    first_low = 0
    last_low = min(missing, 1)
    high = code
    gap = Gap(0, 0)
    if batch.is_random != 0:
        gap = Gap(bin_after(code, MISSING_BIN), -warp_minimum(-code))
        rank = split.random_rank(batch, level.table.key[own.node], position, feature, gap)
        first_low = rank >> LOW_SHIFT
        last_low = first_low
        high = rank & HIGH_MASK
    through = left_lanes(own, int32(code), high)
    choice = Choice(NO_SPLIT, int32(0))
    for low in range(first_low, last_low + 1):
        side = through & ~(missing * low)
        gain = gain_of(batch, criterion, level.table.tree[own.node], own, side)
        choice = better(choice, Choice(gain, int32((low << LOW_SHIFT) + high)))
    if ballot(choice.score > best_gain) == 0:
        return best_gain

    choice = best_in_warp(choice)
    if not split.is_worth_taking(batch, level, own.node, choice.score):
        return choice.score
    low = choice.rank >> LOW_SHIFT
    high = choice.rank & HIGH_MASK
    if batch.is_random == 0:
        gap = Gap(high, bin_after(code, high))
    side = ballot(goes_left(code, low, high)) & present_lanes(own)
    rows = Part(count_bits(side), own.n_rows)
    weight = sum_lanes(own.weight, present_lanes(own), side)
    winner = Winner(choice.score, feature, position, low, gap, missing != 0, rows, weight)
    if lane_index() == 0:
        split.note_winner(batch, level, own.node, winner)
    if level.sets is not None:
        is_listed = is_first and split.leaves_missing(winner, code, high)
        note_levels(level, own.node, own_bin, is_listed)
    return choice.score


def search_node(batch: Batch, criterion: Criterion, level: Level, node: int, n_rows: int) -> None:
    item = level.items[level.table.begin[node] + min(lane_index(), n_rows - 1)]
    if ballot(split.targets_differ(batch, item, shuffle(item, 0))) == 0:
        if lane_index() == 0:
            split.note_pure(batch, level, node, item)
        return
    if n_rows < batch.min_rows_split:
        return
    own = Lane(node, n_rows, item, weight_of(batch.rows, item))
    best_gain = NO_SPLIT
    position = 0
    features = 0
    while split.is_tried(batch, position, best_gain):
        lane = position & (WARP - 1)
        if lane == 0:
            # The lanes draw the next 32 columns side by side.
            ahead = min(position + lane_index(), batch.n_tree_columns - 1)
            features = split.feature_at(batch, level, node, ahead)
        feature = shuffle(features, lane)
        best_gain = try_column(batch, criterion, level, own, position, feature, best_gain)
        position += 1


@kernel(threads=128, registers=168)
def search_small(batch: Batch, criterion: Criterion, level: Level) -> None:
    for node in range(level.first + warp_index(), level.stop, warp_count()):
        n_rows = level.table.n_rows[node]
        if n_rows > 0 and n_rows <= SMALL_ROWS:
            search_node(batch, criterion, level, node, n_rows)
