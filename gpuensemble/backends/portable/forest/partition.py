"""Recording the frontier's splits, and finding the side that each item takes."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.forest.histogram import WEIGHT, Frontier
from gpuensemble.backends.portable.forest.split import ABOVE_ALL
from gpuensemble.backends.rules import monotonic, thresholds
from gpuensemble.backends.rules.splits import MISSING_BIN, goes_left


def apply_splits(frontier: Frontier, best: np.ndarray, parents: np.ndarray) -> Array:
    """Write the best splits of those nodes into them. Returns whether each item goes left."""
    backend, forest, nodes = frontier.backend, frontier.forest, frontier.nodes
    indices, ranks = frontier.bins_in(best["feature"], best["position"])
    has_missing = frontier.largest(-indices) == MISSING_BIN
    is_above = indices > frontier.by_item(best["high"])
    following = -frontier.largest(-backend.xp.where(is_above, indices, ABOVE_ALL))
    isolates_missing = (best["high"] == MISSING_BIN) | (following == ABOVE_ALL)
    best["low"][isolates_missing], best["high"][isolates_missing] = 1, ABOVE_ALL
    is_left = goes_left(indices, frontier.by_item(best["low"]), frontier.by_item(best["high"]))
    left_weight = backend.to_host(frontier.sums_where(is_left)[:, WEIGHT])
    for i in parents:
        node, split, bins = nodes[i], best[i], forest.bins
        node["feature"], node["gain"] = split["feature"], split["gain"]
        node["missing_left"] = missing_left = thresholds.missing_go_left(
            has_missing[i], split["low"], left_weight[i], node["weight"]
        )
        at, high = int(bins.start[split["feature"]]), int(split["high"])
        if forest.plan.is_categorical[split["feature"]]:
            in_bitset = np.where(ranks[i] > 0, ranks[i] <= high, missing_left)
            node["bitset"] = np.packbits(in_bitset, bitorder="little").view("<i8")
        elif isolates_missing[i]:
            node["threshold"] = np.inf
        elif forest.plan.is_random:
            node["threshold"] = thresholds.threshold_after(bins, at, high, split["point"])
        else:
            with np.errstate(invalid="ignore", over="ignore", under="ignore"):
                node["threshold"] = thresholds.threshold_between(bins, at, high, int(following[i]))
    return is_left


def bound_children(
    frontier: Frontier, is_left: Array, parents: np.ndarray, children: np.ndarray
) -> None:
    """Write the bounds of the children of the nodes that were split."""
    backend, nodes, sides = frontier.backend, frontier.nodes[parents, None], np.arange(2)
    every_node = backend.xp.arange(len(frontier.nodes), device=backend.device)
    values = frontier.side_values(every_node, frontier.sums_where(is_left))
    middle = backend.to_host(monotonic.middle_of(*values))[parents, None]
    constraint = frontier.forest.plan.monotonic_cst[nodes["feature"]]
    direction = monotonic.split_direction(constraint, nodes["threshold"])
    children["lower"] = monotonic.child_lower(nodes["lower"], middle, direction, sides).ravel()
    children["upper"] = monotonic.child_upper(nodes["upper"], middle, direction, sides).ravel()
