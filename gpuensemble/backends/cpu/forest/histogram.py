"""Summing a node's items: its totals, and a thread's histogram of int64 [slot][plane][lane]."""

import numpy as np

from gpuensemble.aliases import Int
from gpuensemble.backends.cpu.forest import state
from gpuensemble.backends.cpu.forest.state import LANES, ForestState, OpenNode
from gpuensemble.backends.cpu.runtime import intrinsics as simd
from gpuensemble.backends.cpu.runtime.intrinsics import get, keep_scalar, load, put
from gpuensemble.backends.cpu.runtime.jit import routine
from gpuensemble.backends.rules.impurity import in_node_unit
from gpuensemble.backends.rules.ops import maximum, minimum, where
from gpuensemble.backends.rules.splits import MISSING_BIN

# Items whose ranks are counted at once, in two vectors.
VECTOR_ITEMS = 4
RANKED_ITEMS = 2 * VECTOR_ITEMS
RANKED_LANES = VECTOR_ITEMS * LANES


def add(histogram: np.ndarray, cell: int, amount: int) -> None:
    put(histogram, cell, get(histogram, cell) + amount)


def amount_of(forest: ForestState, tree: int, exponent: int, row: int, output: int) -> int:
    """What all of a row's draws add to a node that has that exponent."""
    amount = forest.rows.amounts[tree * forest.amount_rows + row, output]
    if len(forest.rows.exponents) > 0:
        amount = in_node_unit(amount, get(forest.rows.exponents, row), exponent)
    return amount * forest.trees.counts[tree, row]


def node_exponent(forest: ForestState, items: np.ndarray, n: int) -> int:
    exponents = forest.rows.exponents
    if len(exponents) == 0:
        return 0
    exponent = get(exponents, items[0].row)
    for i in range(n):
        keep_scalar()
        exponent = maximum(exponent, get(exponents, items[i].row))
    return exponent


def rescale_items(forest: ForestState, tree: int, items: np.ndarray, n: int) -> int:
    """Bring the items' amounts to their node's unit, and return its exponent."""
    exponent = node_exponent(forest, items, n)
    for i in range(n if len(forest.rows.exponents) > 0 else 0):
        keep_scalar()
        items[i].amount = amount_of(forest, tree, exponent, items[i].row, 0)
    return exponent


def assign_planes(
    forest: ForestState, tree: int, number: int, items: np.ndarray, exponent: int, thread: int
) -> int:
    """Give a plane, in order, to each channel that the node has. Returns the number of planes."""
    plan, rows, scratch, n = forest.plan, forest.rows, forest.scratch, forest.nodes.n_rows[number]
    totals, plane_of = scratch.totals[thread], scratch.plane_of[thread]
    plane_totals = scratch.plane_totals[thread]
    plane_totals[state.WEIGHT_PLANE] = forest.nodes.weight[number]
    if plan.n_channels == 1:
        total = 0
        for i in range(n):
            keep_scalar()
            total += items[i].amount
        totals[0], plane_of[0], plane_totals[1], plane_totals[2] = total, 1, total, n
        return 2 + (plan.min_rows_leaf > 1)
    for channel in range(plan.n_channels):
        totals[channel] = plane_of[channel] = 0
    for i in range(n):
        row, channel, amount = items[i].row, items[i].channel, items[i].amount
        add(totals, channel, amount)
        put(plane_of, channel, get(plane_of, channel) | amount)
        for output in range(1, plan.n_outputs):
            amount = amount_of(forest, tree, exponent, row, output)
            totals[rows.channels[row, output]] += amount
            plane_of[rows.channels[row, output]] |= amount
    n_planes = 1
    for channel in range(plan.n_channels):
        is_present = plane_of[channel] != 0
        put(plane_totals, n_planes, totals[channel])
        # An absent channel maps to the first plane, where its zeros do no harm.
        plane_of[channel] = where(is_present, n_planes, 0)
        n_planes += is_present
    plane_totals[n_planes] = n
    return n_planes + (plan.min_rows_leaf > 1)


def add_item(forest: ForestState, node: OpenNode, cell: int, item: np.record) -> None:
    """Add an item to all planes of one lane's slot, whose first plane has that cell."""
    histogram, plane_of = (
        forest.scratch.histogram[node.thread],
        forest.scratch.plane_of[node.thread],
    )
    add(histogram, cell, item.weight)
    add(histogram, cell + get(plane_of, item.channel) * LANES, item.amount)
    if forest.plan.min_rows_leaf > 1:
        add(histogram, cell + (node.n_planes - 1) * LANES, 1)
    for output in range(1, forest.plan.n_outputs):
        amount = amount_of(forest, node.tree, node.exponent, item.row, output)
        add(histogram, cell + get(plane_of, forest.rows.channels[item.row, output]) * LANES, amount)


def fill_histogram(forest: ForestState, node: OpenNode, slots: np.ndarray, lanes: int) -> None:
    """Add all items to the lanes whose bits are set. `slots` is [item][lane]."""
    histogram, plane_of = (
        forest.scratch.histogram[node.thread],
        forest.scratch.plane_of[node.thread],
    )
    items, slot_words = node.items, node.n_planes * LANES
    for i in range(node.n_rows):
        weight, amount, plane = items[i].weight, items[i].amount, get(plane_of, items[i].channel)
        for j in range(LANES):  # a fixed length, so that the loop is unrolled
            if lanes >> j == 0:
                break
            if lanes >> j & 1:
                cell = get(slots, i * LANES + j) * slot_words + j
                add(histogram, cell, weight)
                add(histogram, cell + plane * LANES, amount)
    # The first output is done, so its turn serves to count the rows.
    for output in range(where(forest.plan.min_rows_leaf > 1, 0, 1), forest.plan.n_outputs):
        for i in range(node.n_rows):
            plane, amount = node.n_planes - 1, 1
            if output > 0:
                plane = plane_of[forest.rows.channels[items[i].row, output]]
                amount = amount_of(forest, node.tree, node.exponent, items[i].row, output)
            for j in range(LANES):
                if lanes >> j & 1:
                    add(
                        histogram,
                        get(slots, i * LANES + j) * slot_words + plane * LANES + j,
                        amount,
                    )


def value_range(bins: np.ndarray, n: int) -> tuple[Int, Int]:
    """By lane, the bin before the first that holds a value, and the last."""
    before = simd.splat(np.uint16(state.LARGEST_UINT16), LANES)
    last = simd.splat(np.uint16(0), LANES)
    for i in range(0, n * LANES, LANES):
        # Less one, the missing bin wraps around, and so never is the least.
        before = minimum(before, load(bins, i, LANES) - 1)
        last = maximum(last, load(bins, i, LANES))
    return before, last


def rank_by_comparing(bins: np.ndarray, n: int, slots: np.ndarray) -> None:
    """Give each bin index the slot 1 + the number of smaller ones: n * n steps, but no branch."""
    for i in range(0, n * LANES, 2 * RANKED_LANES):
        one, other = load(bins, i, RANKED_LANES), load(bins, i + RANKED_LANES, RANKED_LANES)
        rank = other_rank = simd.splat(np.uint16(1), RANKED_LANES)
        for j in range(n):
            compared = simd.repeat(load(bins, j * LANES, LANES), VECTOR_ITEMS)
            rank = where(compared < one, rank + 1, rank)
            other_rank = where(compared < other, other_rank + 1, other_rank)
        put(slots, i, where(one == MISSING_BIN, one, rank))
        put(slots, i + RANKED_LANES, where(other == MISSING_BIN, other, other_rank))


@routine
def rank_by_marking(
    forest: ForestState, bins: np.ndarray, j: int, n: int, n_bins: int, thread: int
) -> int:
    """Give lane j's bin indices a slot for each occupied bin and the missing one. Counts the slots.

    `bins` may be the thread's slots, which this writes.
    """
    scratch, slots = forest.scratch, forest.scratch.slots[thread]
    occupied, n_before = scratch.occupied[thread], scratch.n_before[thread]
    n_words, n_occupied = n_bins // 64 + 1, 0
    for word in range(n_words):
        put(occupied, word, word == 0)
    for i in range(n):
        index = get(bins, i * LANES + j)
        put(occupied, index >> 6, get(occupied, index >> 6) | (1 << (index & 63)))
    for word in range(n_words):
        keep_scalar()
        put(n_before, word, n_occupied)
        n_occupied += simd.count_bits(get(occupied, word))
    for i in range(n):
        keep_scalar()
        index = get(bins, i * LANES + j)
        within = simd.count_bits(get(occupied, index >> 6) & ((1 << (index & 63)) - 1))
        put(slots, i * LANES + j, get(n_before, index >> 6) + within)
    return n_occupied
