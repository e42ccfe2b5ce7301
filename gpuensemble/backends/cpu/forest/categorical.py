"""A dense matrix with categorical columns, whose codes each node replaces by ranks."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.forest import dense
from gpuensemble.backends.cpu.forest.bins import Matrix
from gpuensemble.backends.cpu.forest.feature_groups import (
    budget_left,
    finish_threshold,
    positions_left,
    spend,
)
from gpuensemble.backends.cpu.forest.histogram import further_amount
from gpuensemble.backends.cpu.forest.state import (
    AMOUNT,
    CHANNEL,
    FEATURE,
    HIGH,
    ITEM_WORDS,
    LANES,
    ROW,
    WEIGHT,
    WEIGHT_PLANE,
    WON_AT,
    Search,
    Visit,
)
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import inlined, routine
from gpuensemble.backends.protocol.forest import ForestPlan
from gpuensemble.backends.rules.impurity import category_order, lead_score
from gpuensemble.backends.rules.ops import to_int, where
from gpuensemble.backends.rules.splits import BITSET_WORDS, MISSING_BIN, N_BINS

# Where a thread's tables start in its line. The first three are by bin, and the sums are zero
# between uses. The others follow the list of the node's LEVELS, and ORDERS holds floats.
SUMS, WEIGHTS, RANK_OF, LEVELS, ORDERS, RANKS, LINE_WORDS = range(
    0, 7 * (N_BINS + LANES), N_BINS + LANES
)

fetch_row = dense.fetch_row


class WithCategories(NamedTuple):
    """The fields of `Matrix`, and more."""

    codes: np.ndarray
    row_step: int
    column_step: int
    is_categorical: np.ndarray  # uint8
    tables: np.ndarray  # int64 (n_threads, LINE_WORDS)


def with_categories(matrix: Matrix, plan: ForestPlan, n_threads: int) -> WithCategories:
    tables = buffers.zeros((n_threads, LINE_WORDS), np.int64)
    flags = plan.is_categorical.astype(np.uint8)
    return WithCategories(*matrix, flags, tables)


@inlined
def leading_channel(totals: np.ndarray, n_channels: int, weight: int) -> int:
    lead = 0
    for channel in range(1, n_channels):
        leads = lead_score(get(totals, channel), weight) > lead_score(get(totals, lead), weight)
        lead = where(leads, channel, lead)
    return lead


@inlined
def sum_levels(w: Search, v: Visit, j: int, lead: int) -> int:
    """Sum lane j's bins, and list those but the missing one that have rows. Counts them."""
    batch, tables = w.forest.batch, w.matrix.tables[v.thread]
    codes = w.forest.scratch.codes[v.thread]
    n_levels = 0
    for i in range(v.n):
        code, at = get(codes, i * LANES + j), i * ITEM_WORDS
        amount = where(get(v.items, at + CHANNEL) == lead, get(v.items, at + AMOUNT), 0)
        row = get(v.items, at + ROW)
        for output in range(1, batch.amounts.shape[1]):
            if batch.channels[row, output] == lead:
                amount = further_amount(w, v, row, output)
        weight_so_far = get(tables, WEIGHTS + code)
        put(tables, LEVELS + n_levels, code)
        n_levels += (weight_so_far == 0) & (code != MISSING_BIN)
        put(tables, WEIGHTS + code, weight_so_far + get(v.items, at + WEIGHT))
        put(tables, SUMS + code, get(tables, SUMS + code) + amount)
    put(tables, WEIGHTS + MISSING_BIN, 0)
    put(tables, SUMS + MISSING_BIN, 0)
    return n_levels


@routine
def rank_categories(w: Search, v: Visit, j: int, feature: int, position: int) -> int:
    """Replace lane j's codes by their ranks, and return the number of levels."""
    scratch, tables = w.forest.scratch, w.matrix.tables[v.thread]
    floats, totals = tables.view(np.float64), scratch.totals[v.thread]
    weight = get(scratch.plane_totals[v.thread], WEIGHT_PLANE)
    lead = leading_channel(totals, w.forest.n_channels, weight)
    n_levels = sum_levels(w, v, j, lead)
    for k in range(n_levels):
        code = get(tables, LEVELS + k)
        order = category_order(
            code,
            get(tables, SUMS + code),
            get(tables, WEIGHTS + code),
            get(totals, lead),
            weight,
            w.forest.batch.min_category_weight[v.tree, feature],
            w.is_random,
            v.key,
            position,
        )
        put(floats, ORDERS + k, order)
        put(tables, SUMS + code, 0)
        put(tables, WEIGHTS + code, 0)
    for k in range(0, n_levels, LANES):
        orders, levels = load(floats, ORDERS + k, LANES), load(tables, LEVELS + k, LANES)
        ranks = splat(1, LANES)
        for other in range(n_levels):
            order, level = get(floats, ORDERS + other), get(tables, LEVELS + other)
            is_after = (orders > order) | ((orders == order) & (levels > level))
            ranks = where(is_after, ranks + 1, ranks)
        put(tables, RANKS + k, ranks)
    for k in range(n_levels):
        put(tables, RANK_OF + get(tables, LEVELS + k), get(tables, RANKS + k))
    codes = scratch.codes[v.thread]
    for i in range(j, v.n * LANES, LANES):
        put(codes, i, get(tables, RANK_OF + get(codes, i)))
    spend(w, v, v.n // 4 + n_levels)
    return n_levels


@inlined
def try_columns(w: Search, v: Visit) -> None:
    scratch = w.forest.scratch
    while positions_left(w, v) > 0 and budget_left(w, v) > 0:
        n_lanes = dense.gather_strip(w, v)
        for j in range(n_lanes):
            feature = get(scratch.features[v.thread], j)
            if get(w.matrix.is_categorical, feature):
                rank_categories(w, v, j, feature, get(scratch.positions[v.thread], j))
        dense.search_strip(w, v, n_lanes)


@inlined
def apply_split(w: Search, v: Visit) -> None:
    nodes, feature = w.forest.nodes, get(v.progress, FEATURE)
    dense.gather_winner(w, v)
    n_levels = 0
    if get(w.matrix.is_categorical, feature):
        n_levels = rank_categories(w, v, to_int(0), feature, get(v.progress, WON_AT))
    dense.split_by_lane(w, v, 0)
    if n_levels == 0:
        return
    finish_threshold(w, v.thread)
    nodes.threshold[v.tree, v.node] = 0.0
    words, tables = nodes.sets[v.tree][v.node], w.matrix.tables[v.thread]
    missing_left = nodes.missing_left[v.tree, v.node]
    put(words, 0, splat(where(missing_left, -1, 0), BITSET_WORDS))
    for k in range(n_levels):
        code = get(tables, LEVELS + k)
        differs = (get(tables, RANKS + k) <= get(v.progress, HIGH)) != missing_left
        put(words, code >> 6, get(words, code >> 6) ^ (to_int(differs) << (code & 63)))
