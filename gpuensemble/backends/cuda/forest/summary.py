"""Sums and samples over the items of finished nodes: a thread per item, whatever their sizes."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.forest.state import Batch, Table, count_of, row_of, weight_of
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import (
    Pointer,
    atomic_add,
    atomic_load,
    atomic_max,
    ballot,
    bits_of_float,
    kernel,
    lowest_bit,
    shuffle,
)
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import (
    first_above,
    grid_index,
    grid_size,
    lane_index,
    warp_prefix,
)
from gpuensemble.backends.protocol.forest import RowStatistics, Summary
from gpuensemble.backends.rules.sampling import arrival, draw

# A warp sums this many distinct cells itself, so that a huge node's few are not fought over.
MERGED_CELLS = 3
LEAST = np.iinfo(np.int64).min


class Selection(NamedTuple):
    """Some nodes, whose items are numbered through them in order."""

    table: Table
    items: Pointer
    nodes: Pointer
    items_through: Pointer
    n_nodes: int


class Member(NamedTuple):
    place: int  # of its node in the selection
    item: int


class Race(NamedTuple):
    """For each node and sample, the least arrival's bits and its row, both negated."""

    times: Pointer
    rows: Pointer
    n_samples: int


def summarise(
    gpu: Gpu, batch: Batch, selection: Selection, extra: Array | None, n_samples: int
) -> Summary:
    """With its arrays still on the device."""

    def filled(width: int, value: int) -> Array:
        return gpu.xp.full((selection.n_nodes, width), value, dtype=gpu.xp.int64, device=gpu.device)

    most_items = selection.items.size
    sums, extra_sums = filled(batch.n_channels, 0), filled(1, 0)
    amounts = None if extra is None else gpu.contiguous(extra)
    launch_over(gpu, sum_nodes, most_items, batch, selection, sums, amounts, extra_sums)()
    race = Race(filled(n_samples, LEAST), filled(n_samples, LEAST), n_samples)
    if n_samples > 0:
        sample = launch_over(gpu, sample_nodes, most_items, batch, selection, race)
        sample(0)
        sample(1)
    return Summary(sums, extra_sums[:, 0], gpu.xp.where(race.rows == LEAST, 0, -race.rows))


def node_exponents(gpu: Gpu, rows: RowStatistics, selection: Selection) -> Array:
    """The largest of each node's rows' exponents."""
    largest = gpu.xp.full(selection.n_nodes, LEAST, dtype=gpu.xp.int64, device=gpu.device)
    launch_over(gpu, find_exponents, selection.items.size, rows, selection, largest)()
    return largest


def count_members(selection: Selection) -> int:
    return selection.items_through[selection.n_nodes - 1]


def member_at(selection: Selection, number: int) -> Member:
    index = first_above(selection.items_through, 0, selection.n_nodes - 1, number)
    node = selection.nodes[index]
    end = selection.table.begin[node] + selection.table.n_rows[node]
    return Member(index, selection.items[end - (selection.items_through[index] - number)])


def add_merged(sums: Pointer, cell: int, term: int) -> None:
    """An atomic addition that the whole warp makes together."""
    for _ in range(MERGED_CELLS):
        waiting = ballot(term != 0)
        if waiting == 0:
            break
        leader = lowest_bit(waiting)
        is_merged = cell == shuffle(cell, leader)
        total = warp_prefix(term if is_merged else 0).total
        if lane_index() == leader:
            atomic_add(sums, cell, total)
        if is_merged:
            term = 0
    if term != 0:
        atomic_add(sums, cell, term)


@kernel(threads=256)
def sum_nodes(
    batch: Batch, selection: Selection, sums: Pointer, extra: Pointer | None, extra_sums: Pointer
) -> None:
    n_members = count_members(selection)
    for first in range(grid_index() - lane_index(), n_members, grid_size()):
        number = first + lane_index()
        member = member_at(selection, min(number, n_members - 1))
        row = row_of(member.item)
        count = count_of(member.item) if number < n_members else 0
        for output in range(batch.n_outputs):
            entry = row * batch.n_outputs + output
            cell = member.place * batch.n_channels + batch.rows.channels[entry]
            add_merged(sums, cell, batch.rows.amounts[entry] * count)
        if extra is not None:
            add_merged(extra_sums, member.place, extra[row] * count)


@kernel(threads=256)
def find_exponents(rows: RowStatistics, selection: Selection, largest: Pointer) -> None:
    for number in range(grid_index(), count_members(selection), grid_size()):
        member = member_at(selection, number)
        exponent = rows.exponents[row_of(member.item)]
        if exponent > atomic_load(largest, member.place):
            atomic_max(largest, member.place, exponent)


@kernel(threads=256)
def sample_nodes(batch: Batch, selection: Selection, race: Race, stage: int) -> None:
    """Stage 0 finds the least arrivals, and stage 1 the lowest rows that have them."""
    for number in range(grid_index(), count_members(selection), grid_size()):
        member = member_at(selection, number)
        key = selection.table.key[selection.nodes[member.place]]
        row = row_of(member.item)
        weight = weight_of(batch.rows, member.item)
        for sample in range(race.n_samples):
            cell = member.place * race.n_samples + sample
            # Positive floats are ordered as their bits are.
            time = -bits_of_float(arrival(draw(key, sample), row, weight))
            # In stage 0 this may read an old time, which only costs an atomic.
            if time >= atomic_load(race.times, cell):
                if stage == 0:
                    atomic_max(race.times, cell, time)
                else:
                    atomic_max(race.rows, cell, -row)
