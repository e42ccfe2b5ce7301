"""Each frontier node's best split.

The items are sorted by node and bin, so that cumulative sums give every candidate's left side.
"""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.forest.histogram import FIRST_CHANNEL, N_ROWS, WEIGHT, Frontier
from gpuensemble.backends.portable.reductions import first_of_largest
from gpuensemble.backends.rules.impurity import allowed_gain, in_common_unit
from gpuensemble.backends.rules.monotonic import constrained_gain
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.sampling import column_at
from gpuensemble.backends.rules.splits import MISSING_BIN, NO_SPLIT, goes_left
from gpuensemble.backends.rules.thresholds import last_bin_below, random_low, random_point

ABOVE_ALL = 1 << 16
# The bins from `low` to `high` go left. `point` is a random splitter's.
CANDIDATE = np.dtype(
    [("gain", "f8"), ("point", "f8")] + [(x, "i8") for x in ("feature", "position", "low", "high")]
)


def find_best_splits(frontier: Frontier) -> np.ndarray:
    forest, plan, nodes = frontier.forest, frontier.forest.plan, frontier.nodes
    best = np.zeros(len(nodes), CANDIDATE)
    best["gain"] = NO_SPLIT
    if not nodes["n_rows"].any():
        return best
    is_open = ~_mark_pure(frontier) & (nodes["n_rows"] >= plan.min_rows_split)
    for position in range(plan.n_tree_columns):
        if position >= plan.n_node_columns:
            is_open &= best["gain"] < 0
        if not is_open.any():
            break
        found = np.zeros_like(best)
        columns = column_at(nodes["key"], position, plan.n_tree_columns, plan.n_node_columns)
        found["feature"], found["position"] = forest.trees.columns[nodes["tree"], columns], position
        indices, _ = frontier.bins_in(found["feature"], found["position"])
        (_try_random if plan.is_random else _try_all)(frontier, indices, found)
        np.copyto(best, found, where=is_open & (found["gain"] > best["gain"]))
    with np.errstate(under="ignore"):
        best["gain"] = in_common_unit(best["gain"], frontier.exponents, forest.rows.gain_power)
    return best


def _mark_pure(frontier: Frontier) -> np.ndarray:
    xp, nodes = frontier.backend.xp, frontier.nodes
    outputs = xp.unstack(xp.take(frontier.forest.rows.target, frontier.items.row, axis=0), axis=1)
    highest = np.array([frontier.largest(output) for output in outputs])
    is_pure = (highest == [-frontier.largest(-output) for output in outputs]).all(axis=0)
    np.copyto(nodes["constant"], highest[0] + 0.0, where=is_pure & (nodes["n_rows"] > 0))
    return is_pure


def _try_all(frontier: Frontier, indices: Array, found: np.ndarray) -> None:
    """Every item stands for two candidates, whose `high` is its bin."""
    xp, n_items = frontier.backend.xp, indices.shape[0]
    keys = frontier.items.node * ABOVE_ALL + indices
    order = xp.argsort(keys)
    keys, node = xp.take(keys, order), xp.take(frontier.items.node, order)
    in_order = xp.take(frontier.statistics, order, axis=0)
    running = xp.cumulative_sum(in_order, axis=0, include_initial=True)
    through = xp.take(running, xp.searchsorted(keys, keys, side="right"), axis=0)
    before = (xp.take(running, xp.searchsorted(keys, node * ABOVE_ALL + x), axis=0) for x in (0, 1))
    gains = xp.concat([_gains(frontier, found, node, through - skipped) for skipped in before])
    best = first_of_largest(xp.concat([node, node]), gains, len(found))
    parts = xp.take(gains, best), best // n_items, xp.take(keys, best % n_items) % ABOVE_ALL
    found["gain"], found["low"], found["high"] = map(frontier.backend.to_host, parts)


def _try_random(frontier: Frontier, indices: Array, found: np.ndarray) -> None:
    xp, bins = frontier.backend.xp, frontier.forest.bins
    firsts = -frontier.largest(-xp.where(indices == MISSING_BIN, ABOVE_ALL, indices))
    lasts = frontier.largest(indices)
    cut = np.flatnonzero(firsts < lasts)
    ranges = bins.start[found["feature"][cut]], firsts[cut], lasts[cut]
    draws = frontier.nodes["key"][cut], found["position"][cut]
    with np.errstate(invalid="ignore", over="ignore", under="ignore"):
        found["point"][cut] = points = random_point(bins, *ranges, *draws)
    by_node = zip(*(part.tolist() for part in (*ranges, points)), strict=True)
    found["high"][cut] = [last_bin_below(bins, *own) for own in by_node]
    found["low"][cut] = random_low(*draws)
    is_left = goes_left(indices, frontier.by_item(found["low"]), frontier.by_item(found["high"]))
    node = xp.arange(len(found), device=frontier.backend.device)
    gains = _gains(frontier, found, node, frontier.sums_where(is_left))
    found["gain"] = frontier.backend.to_host(gains)


def _gains(frontier: Frontier, found: np.ndarray, node: Array, left: Array) -> Array:
    """Of candidates of those nodes, given the sums of their left sides."""
    backend, forest, xp = frontier.backend, frontier.forest, frontier.backend.xp
    term, finish = forest.plan.criterion
    right = xp.take(frontier.totals, node, axis=0) - left
    weights = [to_float(xp.maximum(side[:, WEIGHT], 1)) for side in (left, right)]
    channels = [to_float(side[:, FIRST_CHANNEL:]) for side in (left, right)]
    terms = term(*channels, *(weight[:, None] for weight in weights))
    gain = finish(sum(xp.unstack(terms, axis=1), start=0.0), *weights)
    if forest.plan.is_monotonic:
        direction, nodes = forest.plan.monotonic_cst[found["feature"]], frontier.nodes
        limits = (backend.from_host(x.copy()) for x in (direction, nodes["lower"], nodes["upper"]))
        values = frontier.side_values(node, left)
        gain = constrained_gain(gain, *values, *(xp.take(x, node) for x in limits))
    least = xp.minimum(left[:, :FIRST_CHANNEL], right[:, :FIRST_CHANNEL])
    min_weight = xp.take(backend.from_host(forest.trees.min_weight[frontier.nodes["tree"]]), node)
    min_rows = forest.plan.min_rows_leaf
    return allowed_gain(gain, least[:, WEIGHT], least[:, N_ROWS], min_weight, min_rows)
