"""The parameters and the nodes of a growing boosted tree, and the table rules that record it.

Backends hand `TreeParameters` to these rules whole, and allocate nodes by `Node.dtype`. So a new
parameter, or a new field of a node, that only rules use needs no change to any backend.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple, Protocol

import numpy as np

from gpuensemble.aliases import Array, Float, Int, IntPointer
from gpuensemble.backends.rules.ops import maximum, minimum, to_float
from gpuensemble.backends.rules.sampling import DRAW_MASK, DRAW_RANGE, child_key, draw
from gpuensemble.backends.rules.splits import (
    BITSET_WORDS,
    GAIN_TOLERANCE,
    LAST_BIN,
    LEAF,
    MISSING_BIN,
    Penalties,
    newton_step,
    node_score,
)
from gpuensemble.backends.rules.structs import Struct

# What `feature_metadata` says of each column of bins.
SOURCE = 0  # the feature behind it; one with many bins has several columns
DIRECTION = 1  # of its monotonic constraint: 1, 0 or -1
IS_CATEGORICAL = 2
GROUPS = 3  # from here on, `n_words` words with a bit for each interaction group that it is in

# A node's features are drawn from its tree's in stages, each from those that the last has left.
BY_LEVEL, BY_NODE, N_STAGES = range(3)
# The `side` under which a level's key follows from the one above, or from the root's key.
NEXT_LEVEL = 2
BY_BITSET = -1  # in place of a node's `high`
NO_GAIN = -1.0  # the node is not worth splitting, or has not been searched
# Keeps products of penalties finite.
LARGEST_PENALTY = 2.0**200


class TreeParameters(NamedTuple):
    """What holds for every tree of a fit. Fields are ints, floats or arrays, and never bools."""

    feature_metadata: np.ndarray  # int64 (n_columns, GROUPS + n_words)
    max_depth: int  # at least 1, at most n_rows; for shards, less than `max_leaves` if that is set
    n_tree_columns: int  # the length of every `Sample.columns`
    n_tree_features: int  # the length of every `Sample.features`
    n_level_features: int
    n_node_features: int
    max_leaves: int = 0  # at least 2 for best-first growth
    # For `with_enough_rows`, which applies only if `count_bits` is not 0. Those bits are spare in
    # the Hessians' `choose_unit`, and `write_penalties` gets their `counting_unit`.
    min_rows: int = 1
    count_bits: int = 0
    count_by_hessian: int = 0
    row_threshold: int = DRAW_RANGE  # for `is_sampled`
    is_monotone: int = 0  # 1 if candidates are scored by `monotone_gain`, 0 if by `split_score`
    # The `Penalties` for units of 1.
    reg_lambda: float = 0.0
    reg_alpha: float = 0.0
    min_hessian: float = 0.0
    min_gain: float = 0.0
    learning_rate: float = 1.0
    max_step: float = np.inf
    category_smoothing: float = 0.0
    category_noise: float = 0.0  # the factor on the gradients' `dispersion`

    @property
    def n_words(self) -> int:
        return self.feature_metadata.shape[1] - GROUPS

    @property
    def has_categories(self) -> bool:
        return bool(self.feature_metadata[:, IS_CATEGORICAL].any())

    def for_rules(self, place: Callable[[np.ndarray], Array]) -> "TreeParameters":
        """A copy whose arrays are flat, and lie where `place` puts them."""
        arrays = {name: x for name, x in self._asdict().items() if isinstance(x, np.ndarray)}
        return self._replace(**{name: place(x.ravel()) for name, x in arrays.items()})


class Node(Struct):
    """Rows whose bin in column `feature` lies from `low` to `high` go to the node `left`."""

    feature: int  # LEAF at a leaf
    low: int
    high: int  # or BY_BITSET
    left: int  # the right child is the next node
    gradient: int
    hessian: int
    key: int  # of its random draws
    bitset: Annotated[list[int], BITSET_WORDS]  # the bins of a categorical column that go left
    lower: float  # the bounds on its step
    upper: float
    gain: float  # of its best candidate, or NO_GAIN
    level_key: int  # the same for all nodes of its depth
    cutoffs: Annotated[list[int], N_STAGES]  # for `is_drawn`


# A `GrownTree` has the fields up to `bitset` as the columns of an int64 table.
FEATURE, LOW, HIGH, LEFT, GRADIENT, HESSIAN, KEY, BITSET = range(8)
NODE_FIELDS = BITSET + BITSET_WORDS


class Candidate(Struct):
    """A split that sends a column's bins from `low` (0 or 1) to `high` left."""

    column: int
    low: int
    high: int
    left_gradient: int
    left_hessian: int
    missing_hessian: int  # the node's sum in the missing bin of that column


# In a categorical column, `low` and `high` are ranks. The candidate then comes with two bitsets in
# this many words: the bins that have a rank, and those of rank 1 to `high`.
CANDIDATE_BITSETS = 2 * BITSET_WORDS


class Tree(Protocol):
    """What the rules use of a backend's growing tree."""

    @property
    def params(self) -> TreeParameters: ...  # `for_rules`
    @property
    def penalties(self) -> Penalties: ...
    @property
    def nodes(self) -> list[Node]: ...
    @property
    def interactions(self) -> IntPointer: ...  # for each node, the groups that its path lies in
    @property
    def n_words(self) -> int: ...  # of each entry of `interactions`


def metadata(tree: Tree, column: int, field: int) -> int:
    return tree.params.feature_metadata[column * (GROUPS + tree.n_words) + field]


def write_penalties(
    tree: Tree, gradient_unit: float, hessian_unit: float, dispersion: float
) -> None:
    """Convert the fit's penalties to the tree's units."""
    params = tree.params
    out = tree.penalties
    per_gain = hessian_unit / (gradient_unit * gradient_unit)
    out.reg_lambda = minimum(params.reg_lambda / hessian_unit, LARGEST_PENALTY)
    out.reg_alpha = minimum(params.reg_alpha / gradient_unit, LARGEST_PENALTY)
    out.min_hessian = maximum(params.min_hessian / hessian_unit, 1.0)
    out.min_gain = params.min_gain * per_gain
    out.learning_rate = params.learning_rate * (gradient_unit / hessian_unit)
    out.max_step = minimum(params.max_step * (hessian_unit / gradient_unit), LARGEST_PENALTY)
    out.category_smoothing = minimum(params.category_smoothing / hessian_unit, LARGEST_PENALTY)
    noise = params.category_noise * dispersion * per_gain
    out.category_noise = minimum(maximum(noise, 1.0 / LARGEST_PENALTY), LARGEST_PENALTY)
    out.gradient_unit = gradient_unit
    out.hessian_unit = hessian_unit


def make_leaf(node: Node) -> None:
    node.feature = LEAF
    node.low = 0
    node.high = 0
    node.left = 0
    for word in range(BITSET_WORDS):
        node.bitset[word] = 0


def init_node(
    node: Node, gradient: int, hessian: int, key: int, lower: float, upper: float
) -> None:
    make_leaf(node)
    node.gradient = gradient
    node.hessian = hessian
    node.key = key
    node.lower = lower
    node.upper = upper
    node.gain = NO_GAIN
    for stage in range(N_STAGES):
        node.cutoffs[stage] = DRAW_MASK


def write_root(tree: Tree, gradient: int, hessian: int, key: int) -> None:
    max_step = tree.penalties.max_step
    init_node(tree.nodes[0], gradient, hessian, key, -max_step, max_step)
    tree.nodes[0].level_key = child_key(key, NEXT_LEVEL)
    for word in range(tree.n_words):
        tree.interactions[word] = -1


def step_of(node: Node, penalties: Penalties) -> Float:
    """Times the learning rate, this is the node's value as a leaf."""
    gradient = to_float(node.gradient)
    return newton_step(gradient, to_float(node.hessian), penalties, node.lower, node.upper)


def n_drawn(params: TreeParameters, n_stages: int) -> int:
    """How many features a node has left after that many stages."""
    if n_stages == 0:
        return params.n_tree_features
    return params.n_node_features if n_stages == N_STAGES else params.n_level_features


def stage_key(node: Node, stage: int) -> int:
    return node.level_key if stage == BY_LEVEL else node.key


def is_drawn(node: Node, feature: Int, n_stages: int) -> bool:
    """Whether one of the tree's features is left after that many stages.

    A stage keeps the `n_drawn` features with the lowest `draw(stage_key, feature)`. If that drops
    any, the backend sets the stage's cutoff between the draws that are kept and the others.
    """
    is_left = True
    for stage in range(n_stages):
        cutoff = node.cutoffs[stage]
        if cutoff < DRAW_MASK and draw(stage_key(node, stage), feature) > cutoff:
            is_left = False
    return is_left


def may_try(tree: Tree, node: int, column: int) -> bool:
    """Whether feature sampling and the interaction constraints let a node split on a column."""
    interactions = node * tree.n_words
    is_compatible = tree.n_words == 0
    for word in range(tree.n_words):
        if (metadata(tree, column, GROUPS + word) & tree.interactions[interactions + word]) != 0:
            is_compatible = True
    return is_compatible and is_drawn(tree.nodes[node], metadata(tree, column, SOURCE), N_STAGES)


def write_gain(tree: Tree, node: Node, score: float) -> None:
    """Record the gain of a node's best score, if that is enough to split it."""
    unsplit = node_score(to_float(node.gradient), to_float(node.hessian), tree.penalties)
    gain = score if tree.params.is_monotone != 0 else score - unsplit
    if gain >= tree.penalties.min_gain and gain > unsplit * GAIN_TOLERANCE:
        node.gain = gain


def split_node(tree: Tree, parent: int, left: int, best: Candidate, bitsets: IntPointer) -> None:
    """Record a split, and its children at `left` and `left + 1`."""
    node = tree.nodes[parent]
    node.feature = best.column
    node.low = best.low
    node.high = best.high
    node.left = left
    left_gradient = best.left_gradient
    left_hessian = best.left_hessian
    if best.high == MISSING_BIN:
        # Missing against all values: mirrored, so that it has a threshold (infinity).
        node.low = 1
        node.high = LAST_BIN
        left_gradient = node.gradient - left_gradient
        left_hessian = node.hessian - left_hessian
    right_gradient = node.gradient - left_gradient
    right_hessian = node.hessian - left_hessian
    if best.missing_hessian == 0:
        # Nothing to learn from: a missing value will follow the heavier child.
        node.low = MISSING_BIN if left_hessian >= right_hessian else 1
    if metadata(tree, best.column, IS_CATEGORICAL) != 0:
        write_bitset(node, bitsets)
    init_child(tree.nodes[left], node, 0, left_gradient, left_hessian)
    init_child(tree.nodes[left + 1], node, 1, right_gradient, right_hessian)
    level_key = node.level_key
    if tree.params.n_level_features < tree.params.n_tree_features:
        level_key = child_key(level_key, NEXT_LEVEL)
    tree.nodes[left].level_key = level_key
    tree.nodes[left + 1].level_key = level_key
    constrain_children(tree, parent, left, best.column)


def init_child(child: Node, parent: Node, side: int, gradient: int, hessian: int) -> None:
    init_node(child, gradient, hessian, child_key(parent.key, side), parent.lower, parent.upper)


def write_bitset(node: Node, bitsets: IntPointer) -> None:
    """Turn a test on the ranks of categories into one on their bins."""
    for word in range(BITSET_WORDS):
        ranked = bitsets[word]
        going_left = ranked if node.high == LAST_BIN else bitsets[BITSET_WORDS + word]
        if node.low == MISSING_BIN:
            going_left = going_left | ~ranked
        node.bitset[word] = going_left
    node.high = BY_BITSET


def constrain_children(tree: Tree, parent: int, left: int, column: int) -> None:
    """Narrow the children's interaction groups, and the bounds on their steps."""
    n_words = tree.n_words
    for word in range(n_words):
        shared = tree.interactions[parent * n_words + word] & metadata(tree, column, GROUPS + word)
        tree.interactions[left * n_words + word] = shared
        tree.interactions[(left + 1) * n_words + word] = shared
    direction = metadata(tree, column, DIRECTION)
    if direction != 0:
        left_step = step_of(tree.nodes[left], tree.penalties)
        middle = 0.5 * left_step + 0.5 * step_of(tree.nodes[left + 1], tree.penalties)
        tree.nodes[left + (direction < 0)].upper = middle
        tree.nodes[left + (direction > 0)].lower = middle
