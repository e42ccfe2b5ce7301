"""What the searches of small and large nodes share: the rules, applied to a node of the table."""

from typing import NamedTuple

from gpuensemble.backends.cuda.forest import state
from gpuensemble.backends.cuda.forest.state import NO_CODE, Batch, Columns, Level, row_of, split_of
from gpuensemble.backends.rules import thresholds
from gpuensemble.backends.rules.impurity import Criterion, allowed_gain, category_order
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.sampling import column_at
from gpuensemble.backends.rules.splits import MISSING_BIN

# A candidate's rank is its `low` above its `high`.
LOW_SHIFT = 16
HIGH_MASK = (1 << LOW_SHIFT) - 1


class Part(NamedTuple):
    """A sum over a candidate's left side, and over the whole node."""

    left: int
    total: int


class Gap(NamedTuple):
    """The occupied bins between which a threshold goes; NO_CODE where there is none."""

    first: int
    last: int


class Cut(NamedTuple):
    high: int
    point: float


class Ordering(NamedTuple):
    """What a node's order of levels in a column depends on, beside their sums."""

    min_weight: int
    key: int
    position: int


class Winner(NamedTuple):
    gain: float
    feature: int
    position: int
    low: int
    gap: Gap
    has_missing: bool
    rows: Part
    weight: Part


def feature_at(batch: Batch, level: Level, node: int, position: int) -> int:
    key = level.table.key[node]
    column = column_at(key, position, batch.n_tree_columns, batch.n_node_columns)
    return batch.features[level.table.tree[node] * batch.n_tree_columns + column]


def ordering_of(batch: Batch, level: Level, node: int, position: int, feature: int) -> Ordering:
    min_weight = batch.min_category_weight[level.table.tree[node] * batch.n_features + feature]
    return Ordering(min_weight, level.table.key[node], position)


def order_of(batch: Batch, ordering: Ordering, code: int, sums: Part, weight: Part) -> float:
    """`category_order`, with the level's sums as the left parts."""
    return category_order(
        code,
        sums.left,
        weight.left,
        sums.total,
        weight.total,
        ordering.min_weight,
        batch.is_random != 0,
        ordering.key,
        ordering.position,
    )


def is_tried(batch: Batch, position: int, best_gain: float) -> bool:
    """Whether a search goes on to that position."""
    return position < (batch.n_tree_columns if best_gain < 0.0 else batch.n_node_columns)


def targets_differ(batch: Batch, item: int, other: int) -> bool:
    own = batch.rows.target + row_of(item) * batch.n_outputs
    others = batch.rows.target + row_of(other) * batch.n_outputs
    n_different = 0
    for output in range(batch.n_outputs):
        n_different += own[output] != others[output]
    return n_different > 0


def note_pure(batch: Batch, level: Level, node: int, item: int) -> None:
    # Adding 0.0 hides whether this item, which may be any of the node's, has -0.0.
    level.table.constant[node] = batch.rows.target[row_of(item) * batch.n_outputs] + 0.0


def left_weight(weight: Part) -> float:
    return to_float(max(weight.left, 1))


def right_weight(weight: Part) -> float:
    return to_float(max(weight.total - weight.left, 1))


def smaller_side(part: Part) -> int:
    return min(part.left, part.total - part.left)


def channel_term(criterion: Criterion, channel: Part, weight: Part) -> float:
    left = to_float(channel.left)
    right = to_float(channel.total - channel.left)
    return criterion.term(left, right, left_weight(weight), right_weight(weight))


def finish_gain(
    batch: Batch, criterion: Criterion, tree: int, terms: float, rows: Part, weight: Part
) -> float:
    gain = criterion.finish(terms, left_weight(weight), right_weight(weight))
    return allowed_gain(
        gain, smaller_side(weight), smaller_side(rows), batch.min_weight[tree], batch.min_rows_leaf
    )


def cut_gap(columns: Columns, feature: int, gap: Gap, share: float) -> Cut:
    at = columns.start[feature]
    point = thresholds.point_between(columns.below, columns.above, at, gap.first, gap.last, share)
    return Cut(thresholds.last_bin_below(columns.below, at, gap.first, gap.last, point), point)


def random_rank(batch: Batch, key: int, position: int, feature: int, extremes: Gap) -> int:
    """A random splitter's candidate, given the node's extreme bins of values."""
    if extremes.first >= extremes.last:
        return MISSING_BIN
    cut = cut_gap(batch.columns, feature, extremes, thresholds.random_share(key, position))
    return (thresholds.random_low(key, position) << LOW_SHIFT) + cut.high


def missing_go_left(has_missing: bool, low: int, weight: Part) -> bool:
    return low == MISSING_BIN if has_missing else weight.left >= weight.total - weight.left


def leaves_missing(winner: Winner, rank: int, high: int) -> bool:
    """Whether a level goes to the other side than the missing values."""
    return (rank <= high) != missing_go_left(winner.has_missing, winner.low, winner.weight)


def is_worth_taking(batch: Batch, level: Level, node: int, gain: float) -> bool:
    return state.recorded_gain(batch, node, gain) >= batch.min_gain[level.table.tree[node]]


def note_winner(batch: Batch, level: Level, node: int, winner: Winner) -> None:
    """Keep a node's best candidate so far, which is worth taking. For one thread."""
    level.table.feature[node] = winner.feature
    level.table.gain[node] = state.recorded_gain(batch, node, winner.gain)
    split = split_of(level, node)
    split[state.POSITION] = winner.position
    split[state.HAS_MISSING] = winner.has_missing
    split[state.FIRST] = winner.gap.first
    if winner.gap.first == MISSING_BIN or winner.gap.first == winner.gap.last:
        # The missing values are alone on the left, so the sides change places.
        split[state.LOW] = 1
        split[state.LAST] = NO_CODE
        split[state.LEFT_ROWS] = winner.rows.total - winner.rows.left
        split[state.LEFT_WEIGHT] = winner.weight.total - winner.weight.left
    else:
        split[state.LOW] = winner.low
        split[state.LAST] = winner.gap.last
        split[state.LEFT_ROWS] = winner.rows.left
        split[state.LEFT_WEIGHT] = winner.weight.left
