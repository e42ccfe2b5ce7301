"""Adding a node's items to a thread's histogram, which is int64 [slot][plane][lane]."""

import numpy as np

from gpuensemble.backends.cpu.forest.state import (
    AMOUNT,
    CHANNEL,
    ITEM_WORDS,
    LANES,
    ROW,
    WEIGHT,
    Batch,
    Search,
    Visit,
)
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import inlined
from gpuensemble.backends.rules.impurity import in_node_unit


@inlined
def add(histogram: np.ndarray, cell: int, amount: int) -> None:
    put(histogram, cell, get(histogram, cell) + amount)


@inlined
def drawn_amount(batch: Batch, tree: int, exponent: int, row: int, output: int) -> int:
    """What all of a row's draws add to a node that has that exponent."""
    amount = batch.amounts[row, output]
    if len(batch.exponents) > 0:
        amount = in_node_unit(amount, get(batch.exponents, row), exponent)
    return amount * batch.counts[tree, row]


@inlined
def further_amount(w: Search, v: Visit, row: int, output: int) -> int:
    """A row's amount for an output after the first, which its item does not carry."""
    return drawn_amount(w.forest.batch, v.tree, v.exponent, row, output)


@inlined
def add_item(w: Search, v: Visit, cell: int, items: np.ndarray, i: int) -> None:
    """Add one item to all planes of one lane's slot, whose first plane has that cell."""
    batch, scratch, at = w.forest.batch, w.forest.scratch, i * ITEM_WORDS
    histogram, plane_of = scratch.histogram[v.thread], scratch.plane_of[v.thread]
    add(histogram, cell, get(items, at + WEIGHT))
    add(histogram, cell + get(plane_of, get(items, at + CHANNEL)) * LANES, get(items, at + AMOUNT))
    if w.min_rows_leaf > 1:
        add(histogram, cell + (v.n_planes - 1) * LANES, 1)
    for output in range(1, batch.amounts.shape[1]):
        row = get(items, at + ROW)
        plane = get(plane_of, batch.channels[row, output])
        add(histogram, cell + plane * LANES, further_amount(w, v, row, output))


@inlined
def add_to_plane(
    w: Search, v: Visit, slots: np.ndarray, lanes: int, i: int, plane: int, amount: int
) -> None:
    histogram, slot_words = w.forest.scratch.histogram[v.thread], v.n_planes * LANES
    for j in range(LANES):
        if lanes >> j & 1:
            add(histogram, get(slots, i * LANES + j) * slot_words + plane * LANES + j, amount)


@inlined
def fill_histogram(w: Search, v: Visit, slots: np.ndarray, lanes: int) -> None:
    """Add all items to the lanes whose bits are set. `slots` is [item][lane]."""
    batch, scratch, items = w.forest.batch, w.forest.scratch, v.items
    histogram, plane_of = scratch.histogram[v.thread], scratch.plane_of[v.thread]
    slot_words = v.n_planes * LANES
    for i in range(v.n):
        weight, amount = get(items, i * ITEM_WORDS + WEIGHT), get(items, i * ITEM_WORDS + AMOUNT)
        # A channel that this node lacks maps to the first plane, where its zeros do no harm.
        plane = get(plane_of, get(items, i * ITEM_WORDS + CHANNEL))
        for j in range(LANES):  # a fixed length, so that the loop is unrolled
            if lanes >> j == 0:
                break
            if lanes >> j & 1:
                cell = get(slots, i * LANES + j) * slot_words + j
                add(histogram, cell, weight)
                add(histogram, cell + plane * LANES, amount)
    for i in range(v.n if w.min_rows_leaf > 1 else 0):
        add_to_plane(w, v, slots, lanes, i, v.n_planes - 1, 1)
    for output in range(1, batch.amounts.shape[1]):
        for i in range(v.n):
            row = get(items, i * ITEM_WORDS + ROW)
            plane = plane_of[batch.channels[row, output]]
            add_to_plane(w, v, slots, lanes, i, plane, further_amount(w, v, row, output))
