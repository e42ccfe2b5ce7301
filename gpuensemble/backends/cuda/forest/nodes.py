"""Writing nodes: the roots, and the splits and children of each level."""

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.cuda.forest import state
from gpuensemble.backends.cuda.forest.state import Bounds, ForestState, Frontier, NodeTable
from gpuensemble.backends.cuda.runtime.language import float_of_bits, kernel
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size
from gpuensemble.backends.rules import monotonic, thresholds
from gpuensemble.backends.rules.sampling import child_key
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF

INFINITY_BITS = 0x7FF << 52
NAN_BITS = 0x7FF8 << 48


def write_leaf(
    nodes: NodeTable, node: int, tree: int, key: int, begin: int, n_rows: int, weight: int
) -> None:
    nodes.tree[node] = tree
    nodes.key[node] = key
    nodes.begin[node] = begin
    nodes.n_rows[node] = n_rows
    nodes.weight[node] = weight
    nodes.feature[node] = LEAF
    nodes.threshold[node] = 0.0
    nodes.missing_left[node] = False
    nodes.left[node] = 0
    nodes.gain[node] = 0.0
    nodes.constant[node] = float_of_bits(NAN_BITS)


@kernel(threads=256)
def write_roots(nodes: NodeTable, keys: IntPointer, n_trees: int, n_rows: int, size: int) -> None:
    """The nodes after the roots become leaves without rows, which all kernels pass over."""
    for node in range(grid_index(), size, grid_size()):
        tree = min(node, n_trees - 1)
        write_leaf(nodes, node, tree, keys[tree], tree * n_rows, 0, 0)


def find_threshold(forest: ForestState, frontier: Frontier, node: int) -> float:
    """Also writes the split's `high`."""
    splits = frontier.splits
    i = node - frontier.first
    first = splits.first[i]
    last = splits.last[i]
    at = forest.bins.start[frontier.nodes.feature[node]]
    if last == state.ABOVE_ALL:
        splits.high[i] = state.ABOVE_ALL
        return float_of_bits(INFINITY_BITS)
    if forest.plan.is_random == 0:
        splits.high[i] = first
        return thresholds.threshold_between(forest.bins, at, first, last)
    key = frontier.nodes.key[node]
    point = thresholds.random_point(forest.bins, at, first, last, key, splits.position[i])
    splits.high[i] = thresholds.last_bin_below(forest.bins, at, first, last, point)
    return thresholds.threshold_after(forest.bins, at, splits.high[i], point)


def finish_bitset(forest: ForestState, nodes: NodeTable, node: int) -> None:
    """Turn a node's bitset into the bins that go left, or clear it if a numeric column won."""
    has_bitset = state.is_categorical(forest, nodes.feature[node])
    if has_bitset:
        nodes.threshold[node] = 0.0
    for word in range(node * BITSET_WORDS, (node + 1) * BITSET_WORDS):
        bits = ~nodes.bitsets[word] if nodes.missing_left[node] else nodes.bitsets[word]
        nodes.bitsets[word] = bits if has_bitset else 0


def bound_children(
    forest: ForestState, nodes: NodeTable, node: int, out: Bounds, left: int
) -> None:
    i = node - forest.first_node
    own = forest.bounds
    constraint = forest.plan.monotonic_cst[nodes.feature[node]]
    direction = monotonic.split_direction(constraint, nodes.threshold[node])
    for side in range(2):
        out.lower[left + side] = monotonic.child_lower(own.lower[i], own.middle[i], direction, side)
        out.upper[left + side] = monotonic.child_upper(own.upper[i], own.middle[i], direction, side)


@kernel(threads=256)
def write_children(
    forest: ForestState, frontier: Frontier, splits_through: IntPointer, bounds: Bounds
) -> None:
    """`splits_through` counts the frontier's splits up to and including each node's.

    `bounds` are the children's, or None.
    """
    nodes = frontier.nodes
    for node in range(frontier.first + grid_index(), frontier.stop, grid_size()):
        if nodes.feature[node] == LEAF:
            continue
        i = node - frontier.first
        n_rows = frontier.splits.left_rows[i]
        weight = frontier.splits.left_weight[i]
        nodes.threshold[node] = find_threshold(forest, frontier, node)
        nodes.missing_left[node] = thresholds.missing_go_left(
            frontier.splits.has_missing[i] != 0, frontier.splits.low[i], weight, nodes.weight[node]
        )
        if nodes.bitsets is not None:
            finish_bitset(forest, nodes, node)
        left = frontier.stop + 2 * (splits_through[i] - 1)
        nodes.left[node] = left
        if bounds is not None:
            bound_children(forest, nodes, node, bounds, left - frontier.stop)
        tree = nodes.tree[node]
        begin = nodes.begin[node]
        write_leaf(nodes, left, tree, child_key(nodes.key[node], 0), begin, n_rows, weight)
        begin += n_rows
        n_rows = nodes.n_rows[node] - n_rows
        weight = nodes.weight[node] - weight
        write_leaf(nodes, left + 1, tree, child_key(nodes.key[node], 1), begin, n_rows, weight)
