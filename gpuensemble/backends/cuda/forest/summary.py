"""Sums and samples over the items of finished nodes: a thread per item, whatever their sizes."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, IntPointer
from gpuensemble.backends.cuda.forest import state
from gpuensemble.backends.cuda.forest.state import ForestState, row_of
from gpuensemble.backends.cuda.runtime import language, threads
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import atomic_load, atomic_max, kernel
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size, lane_index
from gpuensemble.backends.protocol.forest import RowStatistics, Summary
from gpuensemble.backends.rules.sampling import arrival, draw

# A warp sums this many distinct cells itself, so that a huge node's few are not fought over.
MERGED_CELLS = 3
LEAST = np.iinfo(np.int64).min


class Selection(NamedTuple):
    """Some nodes, whose items are numbered through them in order."""

    table: state.NodeTable
    items: IntPointer
    nodes: IntPointer
    items_through: IntPointer
    n_nodes: int


class SelectedItem(NamedTuple):
    selected: int  # the number of its node in the selection
    item: int


class Arrivals(NamedTuple):
    """For each node and sample, the least arrival's bits and its row, both negated."""

    times: IntPointer
    rows: IntPointer
    n_samples: int


def summarise(
    gpu: Gpu, forest: ForestState, selection: Selection, extra: Array | None, n_samples: int
) -> Summary:
    """With its arrays still on the device."""

    def filled(width: int, value: int) -> Array:
        return gpu.xp.full((selection.n_nodes, width), value, dtype=gpu.xp.int64, device=gpu.device)

    most_items = selection.items.size
    sums, extra_sums = filled(forest.plan.n_channels, 0), filled(1, 0)
    amounts = None if extra is None else gpu.contiguous(extra)
    launch_over(gpu, sum_nodes, most_items, forest, selection, sums, amounts, extra_sums)()
    earliest = Arrivals(filled(n_samples, LEAST), filled(n_samples, LEAST), n_samples)
    if n_samples > 0:
        sample = launch_over(gpu, sample_nodes, most_items, forest, selection, earliest)
        sample(0)
        sample(1)
    return Summary(sums, extra_sums[:, 0], gpu.xp.where(earliest.rows == LEAST, 0, -earliest.rows))


def node_exponents(gpu: Gpu, rows: RowStatistics, selection: Selection) -> Array:
    """The largest of each node's rows' exponents."""
    largest = gpu.xp.full(selection.n_nodes, LEAST, dtype=gpu.xp.int64, device=gpu.device)
    launch_over(gpu, find_exponents, selection.items.size, rows, selection, largest)()
    return largest


def count_items(selection: Selection) -> int:
    return selection.items_through[selection.n_nodes - 1]


def selected_item(selection: Selection, number: int) -> SelectedItem:
    index = threads.first_above(selection.items_through, 0, selection.n_nodes - 1, number)
    node = selection.nodes[index]
    end = selection.table.begin[node] + selection.table.n_rows[node]
    return SelectedItem(index, selection.items[end - (selection.items_through[index] - number)])


def add_merged(sums: IntPointer, cell: int, term: int) -> None:
    """An atomic addition that the whole warp makes together."""
    for _ in range(MERGED_CELLS):
        waiting = language.ballot(term != 0)
        if waiting == 0:
            break
        leader = language.lowest_bit(waiting)
        is_merged = cell == language.shuffle(cell, leader)
        total = threads.warp_prefix(term if is_merged else 0).total
        if lane_index() == leader:
            language.atomic_add(sums, cell, total)
        if is_merged:
            term = 0
    if term != 0:
        language.atomic_add(sums, cell, term)


@kernel(threads=256)
def sum_nodes(
    forest: ForestState,
    selection: Selection,
    sums: IntPointer,
    extra: IntPointer,
    extra_sums: IntPointer,
) -> None:
    n_items = count_items(selection)
    for first in range(grid_index() - lane_index(), n_items, grid_size()):
        number = first + lane_index()
        found = selected_item(selection, min(number, n_items - 1))
        row = row_of(found.item)
        count = state.count_of(found.item) if number < n_items else 0
        for output in range(forest.plan.n_outputs):
            entry = row * forest.plan.n_outputs + output
            cell = found.selected * forest.plan.n_channels + forest.rows.channels[entry]
            add_merged(sums, cell, forest.rows.amounts[entry] * count)
        if extra is not None:
            add_merged(extra_sums, found.selected, extra[row] * count)


@kernel(threads=256)
def find_exponents(rows: RowStatistics, selection: Selection, largest: IntPointer) -> None:
    for number in range(grid_index(), count_items(selection), grid_size()):
        found = selected_item(selection, number)
        exponent = rows.exponents[row_of(found.item)]
        if exponent > atomic_load(largest, found.selected):
            atomic_max(largest, found.selected, exponent)


@kernel(threads=256)
def sample_nodes(forest: ForestState, selection: Selection, earliest: Arrivals, stage: int) -> None:
    """Stage 0 finds the least arrivals, and stage 1 the lowest rows that have them."""
    for number in range(grid_index(), count_items(selection), grid_size()):
        found = selected_item(selection, number)
        key = selection.table.key[selection.nodes[found.selected]]
        row = row_of(found.item)
        weight = state.weight_of(forest, found.item)
        for sample in range(earliest.n_samples):
            cell = found.selected * earliest.n_samples + sample
            # Positive floats are ordered as their bits are.
            time = -language.bits_of_float(arrival(draw(key, sample), row, weight))
            # In stage 0 this may read an old time, which only costs an atomic.
            if time >= atomic_load(earliest.times, cell):
                if stage == 0:
                    atomic_max(earliest.times, cell, time)
                else:
                    atomic_max(earliest.rows, cell, -row)
