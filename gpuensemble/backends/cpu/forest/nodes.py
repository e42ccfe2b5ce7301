"""Writing nodes: the roots, the children of each level, and the finished trees."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.forest.state import ForestState, NodeTable
from gpuensemble.backends.cpu.runtime.intrinsics import get, load, put
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.protocol.forest import GrownNodes
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.sampling import child_key
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF


class CollectJob(NamedTuple):
    forest: ForestState
    grown: GrownNodes


def write_leaf(nodes: NodeTable, node: int, begin: int, n_rows: int, weight: int, key: int) -> None:
    i = np.uint64(node)
    nodes.begin[i], nodes.n_rows[i], nodes.weight[i], nodes.key[i] = begin, n_rows, weight, key
    nodes.feature[i], nodes.threshold[i], nodes.missing_left[i] = LEAF, 0.0, False
    nodes.left[i], nodes.gain[i], nodes.constant[i] = 0, 0.0, np.nan


@Kernel
def write_root(forest: ForestState, tree: int, thread: int) -> int:
    rows, items, counts = forest.rows, forest.items[tree], forest.trees.counts[tree]
    n_items = total = 0
    for row in range(len(counts)):
        item, weight = items[np.uint64(n_items)], rows.weights[row] * counts[row]
        item.row, item.weight, item.channel = row, weight, rows.channels[row, 0]
        item.amount = rows.amounts[row, 0] * counts[row]
        total += weight
        n_items += weight > 0
    root, frontier = tree * forest.max_nodes, forest.frontiers[tree]
    write_leaf(forest.nodes, root, to_int(0), n_items, total, forest.trees.keys[tree])
    frontier.first, frontier.stop, frontier.end = root, root + 1, root + 1
    return 0


@Kernel
def write_children(forest: ForestState, tree: int, thread: int) -> int:
    nodes, frontier = forest.nodes, forest.frontiers[tree]
    left = frontier.end
    for node in range(frontier.first, frontier.stop):
        if get(nodes.feature, node) == LEAF:
            continue
        begin, key = to_int(get(nodes.begin, node)), get(nodes.key, node)
        n_rows, weight = to_int(get(forest.left_rows, node)), get(forest.left_weight, node)
        write_leaf(nodes, left, begin, n_rows, weight, child_key(key, 0))
        begin += n_rows
        n_rows, weight = get(nodes.n_rows, node) - n_rows, get(nodes.weight, node) - weight
        write_leaf(nodes, left + 1, begin, n_rows, weight, child_key(key, 1))
        put(nodes.left, node, left - tree * forest.max_nodes)
        put(nodes.constant, node, np.nan)
        left += 2
    frontier.last_first, frontier.last_stop = frontier.first, frontier.stop
    frontier.first, frontier.stop, frontier.end = frontier.end, left, left
    return 0


@Kernel
def collect_tree(job: CollectJob, tree: int, thread: int) -> int:
    nodes, grown, root = job.forest.nodes, job.grown, tree * job.forest.max_nodes
    for node in range(job.forest.frontiers[tree].end - root):
        i, k = np.uint64(root + node), np.uint64(grown.start[tree] + node)
        grown.feature[k], grown.threshold[k] = nodes.feature[i], nodes.threshold[i]
        grown.missing_left[k], grown.left[k] = nodes.missing_left[i], nodes.left[i]
        grown.n_rows[k], grown.weight[k] = nodes.n_rows[i], nodes.weight[i]
        grown.gain[k], grown.constant[k] = nodes.gain[i], nodes.constant[i]
        may_have_bitset = grown.bitsets.shape[1] > 0 and nodes.feature[i] != LEAF
        if may_have_bitset and job.forest.plan.is_categorical[nodes.feature[i]]:
            put(grown.bitsets[k], 0, load(nodes.bitsets[i], 0, BITSET_WORDS))
    return 0
