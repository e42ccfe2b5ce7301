"""Pruning grown trees, on the host."""

import heapq

import numpy as np

from gpuensemble.backends.protocol.forest import GrownNodes
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.model.structure import Layers, add_up, by_node, layers_of, left_children


def best_first(nodes: GrownNodes, max_leaves: int) -> np.ndarray:
    """The splits that a tree would have if it always split the leaf that gains most."""
    chosen = np.zeros(len(nodes.feature), dtype=bool)
    for root in nodes.start[:-1].tolist():
        heap: list[tuple[float, int]] = []
        newest = [root]
        for _ in range(max_leaves - 1):
            for node in newest:
                if nodes.feature.item(node) != LEAF:
                    heapq.heappush(heap, (-nodes.gain.item(node), node))
            if not heap:
                break
            node = heapq.heappop(heap)[1]
            chosen[node] = True
            left = root + nodes.left.item(node)
            newest = [left, left + 1]
    return chosen


def cost_complexity(nodes: GrownNodes, chosen: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """Of the chosen splits, those that maximise the gain less each tree's `cost` of a leaf."""
    layers = layers_of(nodes)
    profit = np.where(chosen, nodes.gain - by_node(nodes.start, cost), 0.0)
    for parents, children in reversed(layers):
        profit[parents] = np.maximum(profit[parents] + profit[children] + profit[children + 1], 0.0)
    return _reachable(layers, profit > 0.0)


def stop_below(nodes: GrownNodes, min_gain: np.ndarray) -> np.ndarray:
    """The splits that a tree would have if it stopped at those that gain less than its minimum."""
    gains_enough = (nodes.feature != LEAF) & (nodes.gain >= by_node(nodes.start, min_gain))
    return _reachable(layers_of(nodes), gains_enough)


def _reachable(layers: Layers, chosen: np.ndarray) -> np.ndarray:
    for parents, children in layers:
        for side in (0, 1):
            chosen[children + side] &= chosen[parents]
    return chosen


def keep_splits(nodes: GrownNodes, chosen: np.ndarray) -> tuple[GrownNodes, np.ndarray]:
    """The trees with only the chosen splits, and the indices that their nodes had."""
    left = (by_node(nodes.start, nodes.start[:-1]) + nodes.left)[chosen]
    indices = np.sort(np.concatenate([nodes.start[:-1], left, left + 1]))
    start, is_split = np.searchsorted(indices, nodes.start), chosen[indices]
    kept = GrownNodes(start, *(part[indices] for part in nodes[1:]))
    kept.feature[~is_split] = LEAF
    for part in (kept.threshold, kept.missing_left, kept.gain):
        part[~is_split] = 0
    return kept._replace(left=left_children(start, is_split)), indices


def weakest_links(layers: Layers, loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Breiman's pruning sequence of one tree, whose nodes would have that loss as leaves.

    It gives each cost of a leaf at which a branch is cut, from 0, and the leaves' loss then.
    """
    parent, left = np.full((2, len(loss)), -1)
    gain, n_splits = np.zeros((2, len(loss)))
    for parents, children in layers:
        parent[children] = parent[children + 1] = parents
        left[parents], n_splits[parents] = children, 1
        gain[parents] = np.maximum(loss[parents] - loss[children] - loss[children + 1], 0.0)
    gain, n_splits = add_up(layers, gain), add_up(layers, n_splits)
    ratio = np.where(left >= 0, gain / np.maximum(n_splits, 1), np.inf)
    costs, losses = [0.0], [loss[left < 0].sum()]
    while n_splits[0] > 0:
        node = int(ratio.argmin())
        lost_gain, lost_splits, branch = gain[node], n_splits[node], [node]
        costs.append(max(ratio[node], costs[-1]))
        losses.append(losses[-1] + lost_gain)
        while branch:
            if n_splits[below := branch.pop()] > 0:
                ratio[below], n_splits[below] = np.inf, 0
                branch += [left[below], left[below] + 1]
        while (node := parent[node]) >= 0:
            gain[node] -= lost_gain
            n_splits[node] -= lost_splits
            ratio[node] = gain[node] / n_splits[node]
    return np.array(costs), np.array(losses)
