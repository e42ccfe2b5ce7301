"""What the searches of small and large nodes share: the rules, applied to a node of the table."""

from typing import NamedTuple

from gpuensemble.backends.cuda.forest import state
from gpuensemble.backends.cuda.forest.state import ForestState, Frontier, NodeTable, row_of
from gpuensemble.backends.rules import monotonic, thresholds
from gpuensemble.backends.rules.impurity import (
    Criterion,
    allowed_gain,
    category_order,
    in_common_unit,
)
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.sampling import column_at
from gpuensemble.backends.rules.splits import MISSING_BIN

# A candidate's rank, which breaks ties, is its `low` above its `high`.
LOW_SHIFT = 16
HIGH_MASK = (1 << LOW_SHIFT) - 1


class Sums(NamedTuple):
    """Over a candidate's left side, and over the whole node."""

    left: int
    total: int


class Gap(NamedTuple):
    """The occupied bins between which a threshold goes; ABOVE_ALL where there is none."""

    first: int
    last: int


class NodeColumn(NamedTuple):
    """The column that a node tries at some position."""

    node: int
    position: int
    feature: int


class Candidate(NamedTuple):
    column: NodeColumn
    gain: float
    low: int
    gap: Gap
    has_missing: bool
    rows: Sums
    weight: Sums


def feature_at(forest: ForestState, nodes: NodeTable, node: int, position: int) -> int:
    n_columns = forest.plan.n_tree_columns
    column = column_at(nodes.key[node], position, n_columns, forest.plan.n_node_columns)
    return forest.trees.columns[nodes.tree[node] * n_columns + column]


def order_of(
    forest: ForestState, nodes: NodeTable, column: NodeColumn, index: int, sums: Sums, weight: Sums
) -> float:
    """`category_order` of a bin, whose sums are the left ones."""
    at = nodes.tree[column.node] * forest.n_features + column.feature
    least = forest.trees.min_category_weight[at]
    is_random = forest.plan.is_random
    key = nodes.key[column.node]
    return category_order(
        index,
        sums.left,
        weight.left,
        sums.total,
        weight.total,
        least,
        is_random,
        key,
        column.position,
    )


def is_tried(forest: ForestState, position: int, best_gain: float) -> bool:
    """Whether a search goes on to that position."""
    return position < (
        forest.plan.n_tree_columns if best_gain < 0.0 else forest.plan.n_node_columns
    )


def targets_differ(forest: ForestState, item: int, other: int) -> bool:
    own = forest.rows.target + row_of(item) * forest.plan.n_outputs
    others = forest.rows.target + row_of(other) * forest.plan.n_outputs
    n_different = 0
    for output in range(forest.plan.n_outputs):
        n_different += own[output] != others[output]
    return n_different > 0


def mark_pure(forest: ForestState, nodes: NodeTable, node: int, item: int) -> None:
    # Adding 0.0 hides whether this item, which may be any of the node's, has -0.0.
    nodes.constant[node] = forest.rows.target[row_of(item) * forest.plan.n_outputs] + 0.0


def left_weight(weight: Sums) -> float:
    return to_float(max(weight.left, 1))


def right_weight(weight: Sums) -> float:
    return to_float(max(weight.total - weight.left, 1))


def channel_term(criterion: Criterion, sums: Sums, weight: Sums) -> float:
    right = to_float(sums.total - sums.left)
    return criterion.term(to_float(sums.left), right, left_weight(weight), right_weight(weight))


def finish_gain(
    forest: ForestState, criterion: Criterion, tree: int, terms: float, rows: Sums, weight: Sums
) -> float:
    gain = criterion.finish(terms, left_weight(weight), right_weight(weight))
    lighter = min(weight.left, weight.total - weight.left)
    fewer = min(rows.left, rows.total - rows.left)
    return allowed_gain(
        gain, lighter, fewer, forest.trees.min_weight[tree], forest.plan.min_rows_leaf
    )


def side_value(forest: ForestState, node: int, total: int, weight: int) -> float:
    i = node - forest.first_node
    if forest.medians is not None:
        unit = forest.medians.radius[i] / forest.medians.scale[i]
        return monotonic.side_value(total, weight, forest.medians.median[i], unit)
    if forest.exponents is not None:
        return monotonic.side_value(total, weight, 0.0, in_common_unit(1.0, forest.exponents[i], 1))
    return monotonic.side_value(total, weight, 0.0, 1.0)


def constrain(
    forest: ForestState, column: NodeColumn, gain: float, sums: Sums, weight: Sums
) -> float:
    """A candidate's gain under monotonic constraints. `sums` are of the last channel."""
    left = side_value(forest, column.node, sums.left, weight.left)
    right = side_value(forest, column.node, sums.total - sums.left, weight.total - weight.left)
    lower = forest.bounds.lower[column.node - forest.first_node]
    upper = forest.bounds.upper[column.node - forest.first_node]
    direction = forest.plan.monotonic_cst[column.feature]
    return monotonic.constrained_gain(gain, left, right, direction, lower, upper)


def record_middle(forest: ForestState, node: int, sums: Sums, weight: Sums) -> None:
    left = side_value(forest, node, sums.left, weight.left)
    right = side_value(forest, node, sums.total - sums.left, weight.total - weight.left)
    forest.bounds.middle[node - forest.first_node] = monotonic.middle_of(left, right)


def random_rank(forest: ForestState, nodes: NodeTable, column: NodeColumn, extremes: Gap) -> int:
    """A random splitter's candidate, given the node's extreme bins of values."""
    if extremes.first >= extremes.last:
        return MISSING_BIN
    bins = forest.bins
    at = bins.start[column.feature]
    key = nodes.key[column.node]
    point = thresholds.random_point(bins, at, extremes.first, extremes.last, key, column.position)
    high = thresholds.last_bin_below(bins, at, extremes.first, extremes.last, point)
    return (thresholds.random_low(key, column.position) << LOW_SHIFT) + high


def leaves_missing(best: Candidate, rank: int, high: int) -> bool:
    """Whether the category of that rank goes to the other side than the missing values."""
    weight = best.weight
    is_left = thresholds.missing_go_left(best.has_missing, best.low, weight.left, weight.total)
    return (rank <= high) != is_left


def is_worth_taking(forest: ForestState, nodes: NodeTable, node: int, gain: float) -> bool:
    return state.recorded_gain(forest, node, gain) >= forest.trees.min_gain[nodes.tree[node]]


def record_split(forest: ForestState, frontier: Frontier, best: Candidate) -> None:
    """Keep a node's best candidate so far, which is worth taking. For one thread."""
    node = best.column.node
    frontier.nodes.feature[node] = best.column.feature
    frontier.nodes.gain[node] = state.recorded_gain(forest, node, best.gain)
    splits = frontier.splits
    i = node - frontier.first
    splits.position[i] = best.column.position
    splits.has_missing[i] = best.has_missing
    splits.first[i] = best.gap.first
    # Where the missing values are alone on the left, the sides change places.
    is_swapped = best.gap.first == MISSING_BIN or best.gap.first == best.gap.last
    splits.low[i] = 1 if is_swapped else best.low
    splits.last[i] = state.ABOVE_ALL if is_swapped else best.gap.last
    splits.left_rows[i] = best.rows.total - best.rows.left if is_swapped else best.rows.left
    splits.left_weight[i] = best.weight.total - best.weight.left if is_swapped else best.weight.left
