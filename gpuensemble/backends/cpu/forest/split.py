"""Searching the frontier's nodes. Each one's items are partitioned at once, while in the cache.

A thread stops when it has spent its budget, even within a node, so that Python can answer Ctrl-C.
The next run takes each task up where it stopped.
"""

import numpy as np

from gpuensemble.backends.cpu.forest.feature_groups import (
    ABOVE_ALL,
    finish_threshold,
    positions_left,
)
from gpuensemble.backends.cpu.forest.histogram import drawn_amount
from gpuensemble.backends.cpu.forest.state import (
    AMOUNT,
    CHANNEL,
    FIRST,
    GAIN,
    HIGH,
    ITEM_WORDS,
    LOW,
    N_DONE,
    POSITION,
    ROW,
    STOP,
    WEIGHT_PLANE,
    Forest,
    Search,
    Visit,
)
from gpuensemble.backends.cpu.runtime.intrinsics import get, keep_scalar, prefetch, put
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined
from gpuensemble.backends.rules.impurity import in_common_unit
from gpuensemble.backends.rules.ops import maximum, minimum, to_int, where
from gpuensemble.backends.rules.splits import MISSING_BIN, NO_SPLIT

# While a node is searched, this many rows are fetched for the one that lies this far ahead.
FETCHED_ROWS = 8
NODES_AHEAD = 2


@inlined
def look_ahead(w: Search, tree: int, node: int, last: int) -> None:
    """A small node would spend much of its time waiting for its items and then for their rows."""
    items, begin, target = w.forest.items[tree], w.forest.nodes.begin[tree], w.forest.batch.target
    later = get(begin, minimum(node + 3 * NODES_AHEAD, last)) * ITEM_WORDS
    sooner = get(begin, minimum(node + NODES_AHEAD, last)) * ITEM_WORDS
    for i in range(FETCHED_ROWS):
        prefetch(items, later + i * ITEM_WORDS)
        row = get(items, sooner + i * ITEM_WORDS + ROW)
        prefetch(target, row * target.shape[1])
        w.fetch_row(w, row)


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
def rescale_items(forest: Forest, tree: int, items: np.ndarray, n: int) -> int:
    """Bring the items' amounts to their node's unit, and return its exponent."""
    exponents = forest.batch.exponents
    if len(exponents) == 0:
        return 0
    exponent = get(exponents, get(items, ROW))
    for at in range(0, n * ITEM_WORDS, ITEM_WORDS):
        keep_scalar()
        exponent = maximum(exponent, get(exponents, get(items, at + ROW)))
    for at in range(0, n * ITEM_WORDS, ITEM_WORDS):
        keep_scalar()
        put(items, at + AMOUNT, drawn_amount(forest.batch, tree, exponent, get(items, at + ROW), 0))
    return exponent


@inlined
def assign_planes(
    w: Search, tree: int, node: int, items: np.ndarray, n: int, exponent: int, thread: int
) -> int:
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
            keep_scalar()
            total += get(items, i * ITEM_WORDS + AMOUNT)
        totals[0] = total
        plane_of[0] = 1
        plane_totals[1] = total
        plane_totals[2] = n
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
            totals[batch.channels[row, output]] += drawn_amount(batch, tree, exponent, row, output)
            plane_of[batch.channels[row, output]] |= batch.amounts[row, output]
    n_planes = 1
    for channel in range(w.forest.n_channels):
        is_present = get(plane_of, channel) != 0
        put(plane_totals, n_planes, get(totals, channel))
        put(plane_of, channel, where(is_present, n_planes, 0))
        n_planes += is_present
    plane_totals[n_planes] = n
    return n_planes + (w.min_rows_leaf > 1)


@inlined
def is_open(w: Search, tree: int, node: int, items: np.ndarray, n: int) -> bool:
    """Whether a node is to be searched. A pure one gets its constant."""
    if n > 0 and is_pure(w.forest, items, n):
        w.forest.nodes.constant[tree, node] = w.forest.batch.target[items[0, ROW], 0] + 0.0
        return False
    return n >= w.min_rows_split and n >= 2 * w.min_rows_leaf


@inlined
def take_winner(w: Search, v: Visit) -> None:
    floats = v.progress.view(np.float64)
    put(floats, GAIN, in_common_unit(get(floats, GAIN), v.exponent, w.forest.batch.gain_power))
    if get(floats, GAIN) >= w.forest.batch.min_gain[v.tree]:
        if get(v.progress, HIGH) == MISSING_BIN:
            # The missing values are alone on the left, so the sides change places.
            put(v.progress, LOW, 1)
            put(v.progress, HIGH, ABOVE_ALL)
        w.apply_split(w, v)


@inlined
def first_node_of_part(forest: Forest, tree: int, part: int) -> int:
    """Parts hold about equally many of a frontier's items; a node goes by its middle one."""
    nodes, node, stop = forest.nodes, forest.levels[tree, FIRST], forest.levels[tree, STOP]
    if node == stop:
        return node
    begin, end = nodes.begin[tree, node], nodes.begin[tree, stop - 1] + nodes.n_rows[tree, stop - 1]
    boundary = begin + (end - begin) * part // forest.n_parts
    while node < stop:
        middle = (node + stop) // 2
        if nodes.begin[tree, middle] + nodes.n_rows[tree, middle] // 2 < boundary:
            node = middle + 1
        else:
            stop = middle
    return node


@Kernel
def search_part(w: Search, task: int, thread: int) -> int:
    forest, progress = w.forest, w.forest.progress[task]
    tree, part = task // forest.n_parts, task % forest.n_parts
    first, stop = first_node_of_part(forest, tree, part), first_node_of_part(forest, tree, part + 1)
    for node in range(first + get(progress, N_DONE), stop):
        look_ahead(w, tree, node, stop - 1)
        n, key = to_int(forest.nodes.n_rows[tree, node]), to_int(forest.nodes.key[tree, node])
        items = forest.items[tree][forest.nodes.begin[tree, node] :]
        if is_open(w, tree, node, items, n):
            if get(progress, POSITION) == 0:
                put(progress.view(np.float64), GAIN, NO_SPLIT)
            exponent = rescale_items(forest, tree, items, n)
            n_planes = assign_planes(w, tree, node, items, n, exponent, thread)
            visit = Visit(tree, node, key, items, n, n_planes, exponent, progress, thread)
            w.try_columns(w, visit)
            if positions_left(w, visit) > 0:
                break
            take_winner(w, visit)
            put(progress, POSITION, 0)
        put(progress, N_DONE, node + 1 - first)
    finish_threshold(w, thread)
    return 0
