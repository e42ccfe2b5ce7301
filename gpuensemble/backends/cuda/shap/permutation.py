"""Permutation importance: a thread takes a row and a repeat through the trees.

A swap matters to a tree only where the row's own path tests that column and the donor's value
turns the other way. From the first such split of each column, the thread takes a detour to a leaf.
"""

from typing import NamedTuple

from gpuensemble.aliases import (
    Array,
    BoolPointer,
    FloatPointer,
    IntPointer,
)
from gpuensemble.backends.cuda.runtime import buffers
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import int32, kernel
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import Swaps
from gpuensemble.backends.rules.shap import passes_test
from gpuensemble.backends.rules.splits import LEAF

THREADS = 256


class DeviceNodes(NamedTuple):
    """As in `Nodes`."""

    start: IntPointer
    output: IntPointer
    feature: IntPointer
    threshold: FloatPointer
    missing_left: BoolPointer
    left: IntPointer
    value: FloatPointer
    sets: IntPointer
    bitset_row: IntPointer
    n_words: int  # of a bitset
    width: int
    n_trees: int


class SwappedRows(NamedTuple):
    X: FloatPointer  # as in `Swaps`, like the next two
    donors: IntPointer
    changes: FloatPointer
    counts: IntPointer | None
    stamps: IntPointer  # int32 (n_repeats, n_columns, n_rows): 1 + the last tree with a detour
    n_repeats: int
    n_columns: int
    n_outputs: int
    n_rows: int


def child(trees: DeviceNodes, root: int, node: int, value: float) -> int:
    missing_left = trees.missing_left[node]
    set_row = trees.bitset_row[node]
    is_left = passes_test(
        value, trees.threshold[node], missing_left, trees.sets, set_row, trees.n_words
    )
    return root + trees.left[node] + (not is_left)


def values_below(
    trees: DeviceNodes, root: int, node: int, own: FloatPointer, swapped: int, donated: float
) -> FloatPointer:
    """Those of the leaf that a row reaches from a node, with one column's value replaced."""
    while trees.feature[node] != LEAF:
        column = trees.feature[node]
        node = child(trees, root, node, donated if column == swapped else own[column])
    return trees.value + trees.left[node] * trees.width


def swap_in_tree(trees: DeviceNodes, rows: SwappedRows, tree: int, repeat: int, row: int) -> None:
    own = rows.X + row * rows.n_columns
    donor = rows.X + rows.donors[repeat * rows.n_rows + row] * rows.n_columns
    root = trees.start[tree]
    old = values_below(trees, root, root, own, LEAF, 0.0)
    node = root
    while trees.feature[node] != LEAF:
        column = trees.feature[node]
        turned = child(trees, root, node, donor[column])
        node = child(trees, root, node, own[column])
        plane = repeat * rows.n_columns + column
        if turned != node and rows.stamps[plane * rows.n_rows + row] <= tree:
            rows.stamps[plane * rows.n_rows + row] = int32(tree + 1)
            reached = values_below(trees, root, turned, own, column, donor[column])
            for channel in range(trees.width):
                output = plane * rows.n_outputs + trees.output[tree] + channel
                rows.changes[output * rows.n_rows + row] += reached[channel] - old[channel]


def takes_part(rows: SwappedRows, tree: int, row: int) -> bool:
    if rows.counts is None:
        return True
    return rows.counts[tree * rows.n_rows + row] == 0


@kernel(threads=THREADS)
def swap_rows(trees: DeviceNodes, rows: SwappedRows) -> None:
    for task in range(grid_index(), rows.n_repeats * rows.n_rows, grid_size()):
        repeat = task // rows.n_rows
        row = task - repeat * rows.n_rows
        for tree in range(trees.n_trees):
            if takes_part(rows, tree, row):
                swap_in_tree(trees, rows, tree, repeat, row)


def add_changes(gpu: Gpu, nodes: Nodes, swaps: Swaps, counts: Array | None) -> None:
    tables = (gpu.upload(table.ravel()) for table in (*nodes[:7], nodes.sets, nodes.bitset_row))
    sizes = nodes.sets.shape[1], nodes.value.shape[1], len(nodes.output)
    on_device = DeviceNodes._make((*tables, *sizes))
    n_repeats, n_columns, _, n_rows = swaps.changes.shape
    stamps = buffers.zeros(gpu, n_repeats * n_columns * n_rows, "int32")
    rows = SwappedRows(*swaps, counts, stamps, *swaps.changes.shape)
    launch_over(gpu, swap_rows, n_repeats * n_rows, on_device, rows)()
