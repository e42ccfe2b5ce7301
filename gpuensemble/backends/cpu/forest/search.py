"""Searching the frontier's nodes. Each one's items are partitioned at once, while in the cache.

A thread stops when it has spent its budget, even within a node, so that Python can answer Ctrl-C.
The next run takes each task up where it stopped.
"""

import numpy as np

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
from gpuensemble.backends.cpu.forest.strips import ABOVE_ALL, positions_left
from gpuensemble.backends.cpu.intrinsics import get, put
from gpuensemble.backends.cpu.jit import Kernel, inlined
from gpuensemble.backends.rules.ops import where
from gpuensemble.backends.rules.splits import MISSING_BIN, NO_SPLIT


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
    plane_totals[n_planes] = n
    return n_planes + (w.min_rows_leaf > 1)


@inlined
def search_node(w: Search, tree: int, node: int, progress: np.ndarray, thread: int) -> bool:
    """Returns whether the node is done."""
    forest, nodes = w.forest, w.forest.nodes
    n, key = np.int64(nodes.n_rows[tree, node]), np.int64(nodes.key[tree, node])
    items = forest.items[tree][nodes.begin[tree, node] :]
    if n > 0 and is_pure(forest, items, n):
        nodes.constant[tree, node] = forest.batch.target[items[0, ROW], 0] + 0.0
        return True
    if n < w.min_rows_split or n < 2 * w.min_rows_leaf:
        return True
    if get(progress, POSITION) == 0:
        put(progress.view(np.float64), GAIN, NO_SPLIT)
    n_planes = assign_planes(w, tree, node, items, n, thread)
    visit = Visit(tree, node, key, items, n, n_planes, progress, thread)
    w.try_columns(w, visit)
    if positions_left(w, visit) > 0:
        return False
    if get(progress.view(np.float64), GAIN) >= forest.batch.min_gain[tree]:
        if get(progress, HIGH) == MISSING_BIN:
            # The missing values are alone on the left, so the sides change places.
            put(progress, LOW, 1)
            put(progress, HIGH, ABOVE_ALL)
        w.apply_split(w, visit)
    put(progress, POSITION, 0)
    return True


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
    forest, progress = w.forest, w.forest.progress[task]
    tree, part = task // forest.n_parts, task % forest.n_parts
    first, stop = first_node_of_part(forest, tree, part), first_node_of_part(forest, tree, part + 1)
    for node in range(first + get(progress, N_DONE), stop):
        if not search_node(w, tree, node, progress, thread):
            break
        put(progress, N_DONE, node + 1 - first)
    return 0
