"""Moving a node's items to the sides of its best split, and recording that split."""

import numpy as np

from gpuensemble.backends.cpu.forest import state
from gpuensemble.backends.cpu.forest.state import ITEM_WORDS, LANES, ForestState, OpenNode
from gpuensemble.backends.cpu.runtime.intrinsics import get, lane, load, prefetch, put, splat
from gpuensemble.backends.rules import thresholds
from gpuensemble.backends.rules.ops import minimum, where
from gpuensemble.backends.rules.splits import MISSING_BIN, goes_left


def swap_items(words: np.ndarray, one: int, other: int) -> None:
    item = load(words, one * ITEM_WORDS, ITEM_WORDS)
    put(words, one * ITEM_WORDS, load(words, other * ITEM_WORDS, ITEM_WORDS))
    put(words, other * ITEM_WORDS, item)


def partition_by_lane(forest: ForestState, node: OpenNode, j: int) -> None:
    """Move the items that go left by lane j's bin indices to the front, and record the split."""
    bins, words = forest.scratch.bins[node.thread], forest.item_words[node.tree]
    low, high = node.progress.best.low, node.progress.best.high
    n_left = left_weight = 0
    least = gap = splat(np.uint16(state.LARGEST_UINT16), LANES)
    for i in range(node.n_rows):
        is_left = goes_left(get(bins, i * LANES + j), low, high)
        left_weight += where(is_left, node.items[i].weight, 0)
        least = minimum(least, load(bins, i * LANES, LANES))
        # Indices up to `high` wrap around, to gaps that end at ABOVE_ALL or beyond.
        gap = minimum(gap, load(bins, i * LANES, LANES) - (high + 1))
        # Swapping with the first item that goes right is harmless if this one does too.
        swap_items(words, node.begin + i, node.begin + n_left)
        n_left += is_left
    record_split(forest, node, n_left, left_weight, lane(least, j), high + 1 + lane(gap, j))


def record_split(
    forest: ForestState, node: OpenNode, n_left: int, left_weight: int, least: int, following: int
) -> None:
    """Write the best split, given the node's least bin and the one that follows `high`.

    The best splitter's threshold needs two entries of tables that may be far larger than the cache.
    They are only prefetched here, and `write_pending_threshold` reads them a node later.
    """
    nodes, bins, best, number = forest.nodes, forest.bins, node.progress.best, node.number
    threshold, at = np.inf, get(bins.start, best.feature)
    if following < state.ABOVE_ALL:
        if forest.plan.is_random:
            threshold = thresholds.threshold_after(bins, at, best.high, best.point)
        else:
            write_pending_threshold(forest, node.thread)
            own = forest.scratch.threads[node.thread]
            own.is_pending, own.node, own.first, own.last = 1, number, best.high, following
            prefetch(bins.below, at + best.high - 1)
            prefetch(bins.above, at + following - 2)
    nodes.feature[number], nodes.gain[number] = best.feature, best.gain
    nodes.threshold[number] = threshold
    nodes.missing_left[number] = thresholds.missing_go_left(
        least == MISSING_BIN, best.low, left_weight, nodes.weight[number]
    )
    forest.left_rows[number], forest.left_weight[number] = n_left, left_weight


def write_pending_threshold(forest: ForestState, thread: int) -> None:
    own, bins, nodes = forest.scratch.threads[thread], forest.bins, forest.nodes
    if own.is_pending:
        at = get(bins.start, get(nodes.feature, own.node))
        put(nodes.threshold, own.node, thresholds.threshold_between(bins, at, own.first, own.last))
        own.is_pending = 0
