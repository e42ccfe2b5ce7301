"""Searching the frontier's nodes. Each one's items are partitioned at once, while in the cache."""

import numpy as np

from gpuensemble.backends.cpu.forest.state import (
    AMOUNT,
    CHANNEL,
    FIRST,
    ITEM_WORDS,
    LANES,
    ROW,
    STOP,
    WEIGHT,
    WEIGHT_PLANE,
    Forest,
    Search,
)
from gpuensemble.backends.cpu.forest.strips import (
    RIGHT_SLOT,
    cut_at_random,
    fill_histogram,
    gather_codes,
    rank_by_comparing,
    rank_by_marking,
    scan,
)
from gpuensemble.backends.cpu.intrinsics import get, lane, load, put
from gpuensemble.backends.cpu.jit import Kernel, inlined, routine
from gpuensemble.backends.rules.ops import maximum, minimum, where
from gpuensemble.backends.rules.sampling import column_at
from gpuensemble.backends.rules.splits import MISSING_BIN, N_BINS, NO_SPLIT, goes_left
from gpuensemble.backends.rules.thresholds import (
    last_bin_below,
    point_between,
    random_low,
    threshold_after,
)

# Up to this many items, ranking their codes is cheaper than scanning or marking all bins.
MAX_COMPARED = 128
MAX_COMPARED_WIDE = 512
ABOVE_ALL = 1 << 16


@inlined
def is_pure(forest: Forest, items: np.ndarray, n: int) -> bool:
    target, n_outputs = forest.batch.target, forest.batch.target.shape[1]
    first = get(items, ROW) * n_outputs
    for i in range(1, n):
        other = get(items, i * ITEM_WORDS + ROW) * n_outputs
        for output in range(n_outputs):
            if get(target, other + output) != get(target, first + output):
                return False
    return True


@inlined
def assign_planes(w: Search, tree: int, node: int, items: np.ndarray, n: int, thread: int) -> int:
    """Give a plane, in order, to each channel in which the node has something; return their number.

    The first plane is for weights. The last counts rows, if leaves need several.
    """
    batch, scratch = w.forest.batch, w.forest.scratch
    totals, plane_of, plane_totals = (
        scratch.totals[thread],
        scratch.plane_of[thread],
        scratch.plane_totals[thread],
    )
    plane_totals[WEIGHT_PLANE] = w.forest.nodes.weight[tree, node]
    if w.forest.n_channels == 1:
        total = 0
        for i in range(n):
            total += get(items, i * ITEM_WORDS + AMOUNT)
        plane_of[0] = 1
        plane_totals[1] = total
        return 2 + (w.min_rows_leaf > 1)
    for channel in range(w.forest.n_channels):
        put(totals, channel, 0)
        put(plane_of, channel, 0)
    for i in range(n):
        channel, amount = get(items, i * ITEM_WORDS + CHANNEL), get(items, i * ITEM_WORDS + AMOUNT)
        put(totals, channel, get(totals, channel) + amount)
        put(plane_of, channel, get(plane_of, channel) | amount)
        row = get(items, i * ITEM_WORDS + ROW)
        for output in range(1, batch.amounts.shape[1]):
            totals[batch.channels[row, output]] += (
                batch.amounts[row, output] * batch.counts[tree, row]
            )
            plane_of[batch.channels[row, output]] |= batch.amounts[row, output]
    n_planes = 1
    for channel in range(w.forest.n_channels):
        is_present = get(plane_of, channel) != 0
        put(plane_totals, n_planes, get(totals, channel))
        put(plane_of, channel, where(is_present, n_planes, 0))
        n_planes += is_present
    return n_planes + (w.min_rows_leaf > 1)


@inlined
def choose_features(
    w: Search, tree: int, key: int, position: int, n_lanes: int, out: np.ndarray
) -> int:
    """Write a strip's features, repeating the last in spare lanes; return their most bins."""
    columns = w.forest.batch.columns[tree]
    for j in range(LANES):
        put(out, j, position + minimum(j, n_lanes - 1))
    chosen = column_at(key, load(out, 0, LANES), len(columns), w.n_node_columns)
    n_bins = 0
    for j in range(LANES):
        put(out, j, get(columns, lane(chosen, j)))
        n_bins = maximum(n_bins, get(w.start, get(out, j) + 1) - get(w.start, get(out, j)) + 2)
    return n_bins


@routine
def apply_split(
    w: Search,
    tree: int,
    node: int,
    items: np.ndarray,
    feature: int,
    low: int,
    high: int,
    point: float,
) -> None:
    """Move the items that go left to the front, and record the test."""
    nodes, n = w.forest.nodes, w.forest.nodes.n_rows[tree, node]
    if high == MISSING_BIN:
        low = 1
        high = ABOVE_ALL
    n_left = 0
    left_weight = 0
    least = ABOVE_ALL
    following = ABOVE_ALL
    for i in range(n):
        code = get(w.codes, get(items, i * ITEM_WORDS + ROW) * w.row_step + feature * w.column_step)
        is_left = goes_left(code, low, high)
        left_weight += where(is_left, get(items, i * ITEM_WORDS + WEIGHT), 0)
        least = minimum(least, code)
        following = minimum(following, where(code > high, code, ABOVE_ALL))
        # Swapping with the first item that goes right is harmless if this one does too.
        item = load(items, i * ITEM_WORDS, ITEM_WORDS)
        put(items, i * ITEM_WORDS, load(items, n_left * ITEM_WORDS, ITEM_WORDS))
        put(items, n_left * ITEM_WORDS, item)
        n_left += is_left

    threshold = np.inf
    if following < ABOVE_ALL:
        below, above, at = w.below, w.above, w.start[feature]
        if not w.is_random:
            point = point_between(below, above, at, high, following, 0.5)
            high = last_bin_below(below, at, high, following, point)
        threshold = threshold_after(below, above, w.edges, at, high, point, w.exact_thresholds)
    left_is_heavier = left_weight >= nodes.weight[tree, node] - left_weight
    nodes.feature[tree, node] = feature
    nodes.threshold[tree, node] = threshold
    nodes.missing_left[tree, node] = low == MISSING_BIN if least == MISSING_BIN else left_is_heavier
    nodes.left[tree, node] = n_left
    nodes.constant[tree].view(np.int64)[node] = left_weight


@inlined
def search_node(w: Search, tree: int, node: int, thread: int) -> None:
    forest, scratch = w.forest, w.forest.scratch
    nodes, n_columns = forest.nodes, forest.batch.columns.shape[1]
    n, key = np.int64(nodes.n_rows[tree, node]), np.int64(nodes.key[tree, node])
    items = forest.items[tree][nodes.begin[tree, node] :]
    if n > 0 and is_pure(forest, items, n):
        nodes.constant[tree, node] = forest.batch.target[items[0, ROW], 0] + 0.0
        return
    if n < w.min_rows_split or n < 2 * w.min_rows_leaf:
        return
    n_planes = assign_planes(w, tree, node, items, n, thread)
    features, codes = scratch.features[thread], scratch.codes[thread]
    best_gain, best_feature, best_low, best_high, best_point = NO_SPLIT, 0, 0, 0, np.nan
    position = 0
    # With two rows, every candidate has the same gain, and so the first one wins.
    n_wanted = w.n_node_columns if n > 2 else 0
    while position < n_wanted or (best_gain < 0 and position < n_columns):
        is_further = position >= n_wanted
        n_lanes = minimum(LANES, (n_columns if is_further else n_wanted) - position)
        n_slots = choose_features(w, tree, key, position, n_lanes, features)
        gather_codes(w, items, n, features, codes)
        slots, is_renumbered = scratch.slots[thread], True
        if w.is_random:
            cut_at_random(w, key, position, n_lanes, n, thread)
            n_slots = RIGHT_SLOT + 1
        elif n < n_slots and n <= (MAX_COMPARED if n_slots <= N_BINS else MAX_COMPARED_WIDE):
            rank_by_comparing(codes, n, slots)
            n_slots = n + 1
        elif n_slots > N_BINS and n_slots > n:
            n_slots = rank_by_marking(codes, n, n_slots, scratch.occupied[thread], slots)
        else:
            slots, is_renumbered = codes, False
        fill_histogram(w, tree, items, n, slots, n_planes, thread)
        gains, places = scan(w, tree, n, n_slots, n_planes, thread)

        winner = -1
        for j in range(n_lanes):
            wins = (lane(gains, j) > best_gain) & ~(is_further & (best_gain >= 0))
            winner = where(wins, j, winner)
            best_gain = where(wins, lane(gains, j), best_gain)
        if winner >= 0:
            best_feature = get(features, winner)
            best_low, slot = lane(places, winner) & 1, lane(places, winner) >> 1
            best_high = slot
            if w.is_random:
                best_low = random_low(key, position + winner)
                best_high, best_point = (
                    scratch.highs[thread, winner],
                    scratch.points[thread, winner],
                )
            elif is_renumbered:
                for i in range(winner, n * LANES, LANES):
                    best_high = where(get(slots, i) == slot, get(codes, i), best_high)
        position += n_lanes
    if best_gain >= forest.batch.min_gain[tree]:
        nodes.gain[tree, node] = best_gain
        apply_split(w, tree, node, items, best_feature, best_low, best_high, best_point)


@inlined
def first_node_of_part(forest: Forest, tree: int, part: int) -> int:
    """Parts hold about equally many of a tree's items, and a node goes by its middle one."""
    nodes, node, stop = forest.nodes, forest.levels[tree, FIRST], forest.levels[tree, STOP]
    boundary = nodes.n_rows[tree, 0] * part // forest.n_parts
    while node < stop:
        middle = (node + stop) // 2
        if nodes.begin[tree, middle] + nodes.n_rows[tree, middle] // 2 < boundary:
            node = middle + 1
        else:
            stop = middle
    return node


@Kernel
def search_part(w: Search, task: int, thread: int) -> int:
    tree, part = task // w.forest.n_parts, task % w.forest.n_parts
    for node in range(
        first_node_of_part(w.forest, tree, part), first_node_of_part(w.forest, tree, part + 1)
    ):
        search_node(w, tree, node, thread)
    return 0
