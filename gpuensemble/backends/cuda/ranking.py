"""Sorting each query by score, and the gradients of its pairs.

Each position has a thread, so a long query is spread over the device like many short ones.
"""

from typing import NamedTuple

from gpuensemble.aliases import Array, FloatPointer, IntPointer
from gpuensemble.backends.cuda.runtime.buffers import empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import atomic_add, kernel, quotient
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import add_over_block, grid_index, grid_size
from gpuensemble.backends.protocol.ranking import PairWeights, QueryLayout
from gpuensemble.backends.rules import ranking
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.ranking import Item

# The sorted runs that a pass merges into one.
FAN_IN = 8


class Runs(NamedTuple):
    """By position."""

    keys: FloatPointer
    rows: IntPointer


class Sums(NamedTuple):
    gradients: IntPointer  # by position
    hessians: IntPointer  # likewise
    totals: IntPointer  # by query, of its pairs' absolute gradients


def sort_queries(gpu: Gpu, layout: QueryLayout, scores: Array) -> Array:
    n_rows, width = layout.rows.shape[0], 1
    runs = Runs(gpu.xp.take(scores, layout.rows), layout.rows)
    while width < layout.largest:
        merged = Runs(empty(gpu, n_rows, "float64"), empty(gpu, n_rows, "int64"))
        launch_over(gpu, merge_runs, n_rows, layout, n_rows, runs, merged)(width)
        runs, width = merged, width * FAN_IN
    return runs.rows


def count_before(keys: FloatPointer, begin: int, end: int, key: float, is_earlier: int) -> int:
    """How many rows of a run go before that key. Equal ones do if the run `is_earlier`."""
    low = begin
    while low < end:
        middle = (low + end) >> 1
        other = ranking.sort_key(keys[middle])
        if other > key or (is_earlier and other == key):
            low = middle + 1
        else:
            end = middle
    return low - begin


@kernel(threads=256)
def merge_runs(layout: QueryLayout, n_rows: int, runs: Runs, merged: Runs, width: int) -> None:
    for position in range(grid_index(), n_rows, grid_size()):
        query = layout.queries[position]
        begin = layout.starts[query]
        run = quotient(position - begin, width)
        own = begin + run * width
        first = own - (run & (FAN_IN - 1)) * width
        end = min(first + FAN_IN * width, layout.starts[query + 1])
        key = ranking.sort_key(runs.keys[position])
        place = first + position - own
        for other in range(first, end, width):
            if other != own:
                place += count_before(runs.keys, other, min(other + width, end), key, other < own)
        merged.keys[place] = key
        merged.rows[place] = runs.rows[position]


def lambdas(
    gpu: Gpu,
    ranked: QueryLayout,
    scores: Array,
    weights: PairWeights,
    gradients: Array,
    hessians: Array,
) -> Array:
    n_rows, credit = ranked.rows.shape[0], zeros(gpu, 1, "int64")
    items = Item(*(empty(gpu, n_rows, "float64") for _ in Item._fields))
    sums = Sums(*(zeros(gpu, n, "int64") for n in (n_rows, n_rows, weights.scales.shape[0])))
    common = ranked, n_rows, weights
    launch_over(gpu, gather_items, n_rows, *common, scores, items, credit)()
    launch_over(gpu, add_pairs, n_rows, *common, items, sums)()
    launch_over(gpu, scale_sums, n_rows, *common, sums, gradients, hessians)()
    return credit


@kernel(threads=256)
def gather_items(
    ranked: QueryLayout,
    n_rows: int,
    weights: PairWeights,
    scores: FloatPointer,
    items: Item,
    credit: IntPointer,
) -> None:
    """`items` has an array for each field, by position."""
    own_credit = 0
    for position in range(grid_index(), n_rows, grid_size()):
        row = ranked.rows[position]
        highest = scores[ranked.rows[ranked.starts[ranked.queries[position]]]]
        items.score[position] = scores[row]
        items.odds[position] = ranking.odds_against(scores[row], highest)
        items.gain[position] = weights.gains[row]
        own_credit += to_int(weights.gains[row] * weights.credits[position])
    add_over_block(credit, own_credit)


def item_at(items: Item, position: int) -> Item:
    return Item(items.score[position], items.odds[position], items.gain[position])


@kernel(threads=256, registers=128)
def add_pairs(
    ranked: QueryLayout, n_rows: int, weights: PairWeights, items: Item, sums: Sums
) -> None:
    """A thread takes the pairs in which its row is the lower one."""
    for position in range(grid_index(), n_rows, grid_size()):
        query = ranked.queries[position]
        begin = ranked.starts[query]
        end = ranked.starts[query + 1]
        lower = item_at(items, position)
        least = ranking.least_distance(items.score[begin], items.score[end - 1])
        resolution = ranking.resolution(end - begin, weights.truncation)
        n_above = min(position - begin, weights.truncation)
        # Neighbours begin at different rows, so that their atomic additions seldom meet.
        above = begin + position - quotient(position, max(n_above, 1)) * max(n_above, 1)
        gradient = 0
        hessian = 0
        total = 0
        for _ in range(n_above):
            above = above + 1 if above + 1 < begin + n_above else begin
            if items.gain[above] != lower.gain:
                stake = (weights.upper[above] - weights.lower[position]) * resolution
                pair = ranking.pair_derivatives(item_at(items, above), lower, stake, least)
                atomic_add(sums.gradients, above, to_int(pair.gradient))
                atomic_add(sums.hessians, above, to_int(pair.hessian))
                gradient -= to_int(pair.gradient)
                hessian += to_int(pair.hessian)
                total += to_int(abs(pair.gradient))
        atomic_add(sums.gradients, position, gradient)
        atomic_add(sums.hessians, position, hessian)
        atomic_add(sums.totals, query, total)


@kernel(threads=256)
def scale_sums(
    ranked: QueryLayout,
    n_rows: int,
    weights: PairWeights,
    sums: Sums,
    gradients: FloatPointer,
    hessians: FloatPointer,
) -> None:
    for position in range(grid_index(), n_rows, grid_size()):
        query = ranked.queries[position]
        size = ranked.starts[query + 1] - ranked.starts[query]
        unit = weights.scales[query] / ranking.resolution(size, weights.truncation)
        factor = ranking.query_factor(sums.totals[query], unit)
        gradients[ranked.rows[position]] = to_float(sums.gradients[position]) * factor
        hessians[ranked.rows[position]] = to_float(sums.hessians[position]) * factor
