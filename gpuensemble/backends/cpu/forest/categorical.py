"""A dense matrix with categorical columns, whose bin indices each node replaces by ranks."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.forest import dense, histogram, partition, split, state
from gpuensemble.backends.cpu.forest.matrix import DenseMatrix
from gpuensemble.backends.cpu.forest.state import LANES, ForestState, OpenNode, Splitter
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import routine
from gpuensemble.backends.rules.impurity import category_order, lead_score
from gpuensemble.backends.rules.ops import to_int, where
from gpuensemble.backends.rules.splits import BITSET_WORDS, MISSING_BIN, N_BINS


class CategoricalMatrix(NamedTuple):
    """Each table has a row for each thread."""

    dense: DenseMatrix
    orders: np.ndarray  # float64, for each of the node's categories, like the next two
    ranks: np.ndarray
    present: np.ndarray  # its bin
    sums: np.ndarray  # by bin, like the next two; zero between uses
    weights: np.ndarray  # zero between uses
    rank_of: np.ndarray


def with_categories(matrix: DenseMatrix, n_threads: int) -> CategoricalMatrix:
    tables = buffers.zeros((6, n_threads, N_BINS + LANES), np.int64)
    return CategoricalMatrix(matrix, tables[0].view(np.float64), *tables[1:])


def prefetch_row(matrix: CategoricalMatrix, row: int) -> None:
    dense.prefetch_row(matrix.dense, row)


def sum_categories(
    forest: ForestState, matrix: CategoricalMatrix, node: OpenNode, j: int, channel: int
) -> int:
    """Sum a channel by lane j's categories, list those that have rows, and return their number."""
    sums, weights = matrix.sums[node.thread], matrix.weights[node.thread]
    n_present = 0
    for i in range(node.n_rows):
        index, item = get(forest.scratch.bins[node.thread], i * LANES + j), node.items[i]
        amount = where(item.channel == channel, item.amount, 0)
        for output in range(1, forest.plan.n_outputs):
            if forest.rows.channels[item.row, output] == channel:
                amount = histogram.amount_of(forest, node.tree, node.exponent, item.row, output)
        put(matrix.present[node.thread], n_present, index)
        n_present += (get(weights, index) == 0) & (index != MISSING_BIN)
        histogram.add(weights, index, item.weight)
        histogram.add(sums, index, amount)
    sums[MISSING_BIN] = weights[MISSING_BIN] = 0
    return n_present


@routine
def rank_categories(
    forest: ForestState,
    matrix: CategoricalMatrix,
    node: OpenNode,
    j: int,
    feature: int,
    position: int,
) -> int:
    """Replace lane j's bin indices by their ranks, and return the number of categories."""
    scratch, thread = forest.scratch, node.thread
    sums, weights, rank_of = matrix.sums[thread], matrix.weights[thread], matrix.rank_of[thread]
    present, ranks, orders = matrix.present[thread], matrix.ranks[thread], matrix.orders[thread]
    totals, weight = scratch.totals[thread], scratch.plane_totals[thread, state.WEIGHT_PLANE]
    lead = 0
    for channel in range(1, forest.plan.n_channels):
        leads = lead_score(get(totals, channel), weight) > lead_score(get(totals, lead), weight)
        lead = where(leads, channel, lead)
    n_present, total = sum_categories(forest, matrix, node, j, lead), get(totals, lead)
    least, is_random = forest.trees.min_category_weight[node.tree, feature], forest.plan.is_random
    for k in range(n_present):
        index = np.uint64(present[k])
        orders[k] = category_order(
            present[k],
            sums[index],
            weights[index],
            total,
            weight,
            least,
            is_random,
            node.key,
            position,
        )
        sums[index] = weights[index] = 0
    for k in range(0, n_present, LANES):
        own_orders, own_bins, rank = (
            load(orders, k, LANES),
            load(present, k, LANES),
            splat(1, LANES),
        )
        for other in range(n_present):
            is_tied_after = (own_orders == orders[other]) & (own_bins > present[other])
            rank = where((own_orders > orders[other]) | is_tied_after, rank + 1, rank)
        put(ranks, k, rank)
    for k in range(n_present):
        put(rank_of, present[k], ranks[k])
    bins = scratch.bins[thread]
    for i in range(j, node.n_rows * LANES, LANES):
        put(bins, i, get(rank_of, get(bins, i)))
    split.spend(forest, thread, node.n_rows // 4 + n_present)
    return n_present


def try_columns(splitter: Splitter, node: OpenNode) -> None:
    forest, scratch, matrix = splitter.forest, splitter.forest.scratch, splitter.matrix
    while split.goes_on(forest, node):
        n_lanes = dense.gather_group(forest, matrix.dense, node)
        for j in range(n_lanes):
            feature, position = scratch.features[node.thread, j], scratch.positions[node.thread, j]
            if forest.plan.is_categorical[feature]:
                rank_categories(forest, matrix, node, j, feature, position)
        dense.search_group(splitter, node, n_lanes)


def apply_split(forest: ForestState, matrix: CategoricalMatrix, node: OpenNode) -> None:
    best, nodes, first_lane = node.progress.best, forest.nodes, to_int(0)
    dense.gather_winner(forest, matrix.dense, node)
    n_present = 0
    if forest.plan.is_categorical[best.feature]:
        n_present = rank_categories(forest, matrix, node, first_lane, best.feature, best.position)
    partition.partition_by_lane(forest, node, first_lane)
    if n_present == 0:
        return
    partition.write_pending_threshold(forest, node.thread)
    nodes.threshold[node.number] = 0.0
    bitset, missing_left = nodes.bitsets[node.number], nodes.missing_left[node.number]
    put(bitset, 0, splat(where(missing_left, -1, 0), BITSET_WORDS))
    for k in range(n_present):
        index, is_left = matrix.present[node.thread, k], matrix.ranks[node.thread, k] <= best.high
        bitset[index >> 6] ^= to_int(is_left != missing_left) << (index & 63)
