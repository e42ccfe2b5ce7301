"""The record of a growing boosted tree. These are table rules, over flat arrays.

`nodes` (int64) and `floats` hold a fixed number of fields for each node. `terms` holds the fit's
penalties in the tree's own units. `feature_metadata` describes the columns, and `groups` says which
interaction groups each node's path lies in; both have `n_words` words of bits an entry for that.
"""

from gpuensemble.backends.rules.ops import Number, maximum, minimum, to_float
from gpuensemble.backends.rules.sampling import child_key, draw
from gpuensemble.backends.rules.splits import (
    BITSET_WORDS,
    GAIN_TOLERANCE,
    LAST_BIN,
    LEAF,
    MISSING_BIN,
    newton_step,
    node_score,
)

# Fields of `nodes`. Rows whose bin in column FEATURE lies from LOW to HIGH go to node LEFT, the
# others to LEFT + 1. Where HIGH is BY_SET, the bins that go left are the set from SET on.
FEATURE = 0
LOW = 1
HIGH = 2
LEFT = 3
GRADIENT = 4
HESSIAN = 5
KEY = 6
SET = 7
NODE_FIELDS = SET + BITSET_WORDS
BY_SET = -1

# Fields of `floats`: the bounds on the node's step, and the gain of its best candidate.
LOWER = 0
UPPER = 1
GAIN = 2
FLOAT_FIELDS = 3
NO_GAIN = -1.0  # the node is not worth splitting, or has not been searched

# Fields of `terms`. A fit's `penalties` are those before GRADIENT_UNIT, for units of 1.
LAMBDA = 0
ALPHA = 1
MIN_HESSIAN = 2
MIN_GAIN = 3
STEP = 4  # the factor from a step to a leaf's value
MAX_STEP = 5
CATEGORY_SMOOTHING = 6  # for `category_key`
CATEGORY_NOISE = 7  # for `category_evidence`; as a penalty, the factor on the `dispersion`
IS_MONOTONE = 8  # 1.0 if candidates are scored by `monotone_gain`, 0.0 if by `split_score`
GRADIENT_UNIT = 9
HESSIAN_UNIT = 10
PENALTY_FIELDS = 11
# Keeps products of terms finite.
LARGEST_TERM = 2.0**200

# Fields of a column's GROUPS + n_words entries in `feature_metadata`.
SOURCE = 0  # the feature behind it; one with many bins has several columns
DIRECTION = 1  # 1, 0 or -1
IS_CATEGORICAL = 2
GROUPS = 3


def write_penalties(
    terms: Number,
    penalties: Number,
    gradient_unit: Number,
    hessian_unit: Number,
    dispersion: Number,
) -> None:
    """Convert a fit's penalties to one tree's units."""
    terms[LAMBDA] = minimum(penalties[LAMBDA] / hessian_unit, LARGEST_TERM)
    terms[ALPHA] = minimum(penalties[ALPHA] / gradient_unit, LARGEST_TERM)
    terms[MIN_HESSIAN] = maximum(penalties[MIN_HESSIAN] / hessian_unit, 1.0)
    terms[MIN_GAIN] = penalties[MIN_GAIN] * (hessian_unit / (gradient_unit * gradient_unit))
    terms[STEP] = penalties[STEP] * (gradient_unit / hessian_unit)
    terms[MAX_STEP] = minimum(penalties[MAX_STEP] * (hessian_unit / gradient_unit), LARGEST_TERM)
    terms[CATEGORY_SMOOTHING] = minimum(penalties[CATEGORY_SMOOTHING] / hessian_unit, LARGEST_TERM)
    noise = (
        penalties[CATEGORY_NOISE] * dispersion * (hessian_unit / (gradient_unit * gradient_unit))
    )
    terms[CATEGORY_NOISE] = minimum(maximum(noise, 1.0 / LARGEST_TERM), LARGEST_TERM)
    terms[IS_MONOTONE] = penalties[IS_MONOTONE]
    terms[GRADIENT_UNIT] = gradient_unit
    terms[HESSIAN_UNIT] = hessian_unit


def clear_test(nodes: Number, node: Number) -> None:
    """Make a node a leaf."""
    at = node * NODE_FIELDS
    nodes[at + FEATURE] = LEAF
    nodes[at + LOW] = 0
    nodes[at + HIGH] = 0
    nodes[at + LEFT] = 0
    for word in range(BITSET_WORDS):
        nodes[at + SET + word] = 0


def write_leaf(
    nodes: Number,
    floats: Number,
    node: Number,
    gradient: Number,
    hessian: Number,
    key: Number,
    lower: Number,
    upper: Number,
) -> None:
    clear_test(nodes, node)
    nodes[node * NODE_FIELDS + GRADIENT] = gradient
    nodes[node * NODE_FIELDS + HESSIAN] = hessian
    nodes[node * NODE_FIELDS + KEY] = key
    floats[node * FLOAT_FIELDS + LOWER] = lower
    floats[node * FLOAT_FIELDS + UPPER] = upper
    floats[node * FLOAT_FIELDS + GAIN] = NO_GAIN


def write_root(
    nodes: Number,
    floats: Number,
    terms: Number,
    groups: Number,
    n_words: Number,
    gradient: Number,
    hessian: Number,
    key: Number,
) -> None:
    write_leaf(nodes, floats, 0, gradient, hessian, key, -terms[MAX_STEP], terms[MAX_STEP])
    for word in range(n_words):
        groups[word] = -1


def step_of_node(nodes: Number, floats: Number, terms: Number, node: Number) -> Number:
    """`newton_step` of a recorded node. Times terms[STEP], it is the node's value as a leaf."""
    return newton_step(
        to_float(nodes[node * NODE_FIELDS + GRADIENT]),
        to_float(nodes[node * NODE_FIELDS + HESSIAN]),
        terms[LAMBDA],
        terms[ALPHA],
        floats[node * FLOAT_FIELDS + LOWER],
        floats[node * FLOAT_FIELDS + UPPER],
    )


def may_try(
    nodes: Number,
    feature_metadata: Number,
    groups: Number,
    n_words: Number,
    node: Number,
    column: Number,
    cutoff: Number,
) -> Number:
    """Whether a node may split on a column. `cutoff` is its largest draw of a feature to try."""
    at = column * (GROUPS + n_words)
    is_compatible = n_words == 0
    for word in range(n_words):
        if (feature_metadata[at + GROUPS + word] & groups[node * n_words + word]) != 0:
            is_compatible = True
    return (
        is_compatible
        and draw(nodes[node * NODE_FIELDS + KEY], feature_metadata[at + SOURCE]) <= cutoff
    )


def write_gain(nodes: Number, floats: Number, terms: Number, node: Number, score: Number) -> None:
    """Record what a node's best score gains over leaving it, if that is enough to split it."""
    gradient = to_float(nodes[node * NODE_FIELDS + GRADIENT])
    hessian = to_float(nodes[node * NODE_FIELDS + HESSIAN])
    unsplit = node_score(gradient, hessian, terms[LAMBDA], terms[ALPHA])
    gain = score - unsplit * (1.0 - terms[IS_MONOTONE])
    if gain >= terms[MIN_GAIN] and gain > unsplit * GAIN_TOLERANCE:
        floats[node * FLOAT_FIELDS + GAIN] = gain


def write_split(
    nodes: Number,
    floats: Number,
    node: Number,
    left: Number,
    column: Number,
    low: Number,
    high: Number,
    left_gradient: Number,
    left_hessian: Number,
    missing_hessian: Number,
) -> None:
    """Record a node's split, and its children at `left` and `left + 1`.

    The candidate sends bins `low` (0 or 1) to `high` left, and their sums are given.
    `missing_hessian` is the node's sum in the missing bin of that column.
    """
    at = node * NODE_FIELDS
    gradient = nodes[at + GRADIENT]
    hessian = nodes[at + HESSIAN]
    if high == MISSING_BIN:
        # Missing against all values: mirrored, so that it has a threshold (infinity).
        low = 1
        high = LAST_BIN
        left_gradient = gradient - left_gradient
        left_hessian = hessian - left_hessian
    if missing_hessian == 0:
        # Nothing to learn from: a missing value will follow the heavier child.
        low = 1
        if left_hessian >= hessian - left_hessian:
            low = MISSING_BIN
    nodes[at + FEATURE] = column
    nodes[at + LOW] = low
    nodes[at + HIGH] = high
    nodes[at + LEFT] = left
    left_key = child_key(nodes[at + KEY], 0)
    right_key = child_key(nodes[at + KEY], 1)
    lower = floats[node * FLOAT_FIELDS + LOWER]
    upper = floats[node * FLOAT_FIELDS + UPPER]
    right_gradient = gradient - left_gradient
    right_hessian = hessian - left_hessian
    write_leaf(nodes, floats, left, left_gradient, left_hessian, left_key, lower, upper)
    write_leaf(nodes, floats, left + 1, right_gradient, right_hessian, right_key, lower, upper)


def write_bitset(nodes: Number, node: Number, sets: Number, at: Number) -> None:
    """After `write_split` on the ranks of a categorical column, put the test in terms of bins.

    From sets[at] on stand two sets: the bins that have a rank, and those of rank 1 to `high`.
    """
    record = node * NODE_FIELDS
    for word in range(BITSET_WORDS):
        ranked = sets[at + word]
        going_left = sets[at + BITSET_WORDS + word]
        if nodes[record + HIGH] == LAST_BIN:
            going_left = ranked
        if nodes[record + LOW] == MISSING_BIN:
            going_left = going_left | ~ranked
        nodes[record + SET + word] = going_left
    nodes[record + HIGH] = BY_SET


def constrain_children(
    nodes: Number,
    floats: Number,
    terms: Number,
    feature_metadata: Number,
    groups: Number,
    n_words: Number,
    node: Number,
) -> None:
    """After `write_split`, narrow the children's interaction groups and bounds."""
    left = nodes[node * NODE_FIELDS + LEFT]
    at = nodes[node * NODE_FIELDS + FEATURE] * (GROUPS + n_words)
    for word in range(n_words):
        shared = groups[node * n_words + word] & feature_metadata[at + GROUPS + word]
        groups[left * n_words + word] = shared
        groups[(left + 1) * n_words + word] = shared
    if feature_metadata[at + DIRECTION] != 0:
        left_step = step_of_node(nodes, floats, terms, left)
        middle = 0.5 * left_step + 0.5 * step_of_node(nodes, floats, terms, left + 1)
        lesser = left
        greater = left + 1
        if feature_metadata[at + DIRECTION] < 0:
            lesser = left + 1
            greater = left
        floats[lesser * FLOAT_FIELDS + UPPER] = middle
        floats[greater * FLOAT_FIELDS + LOWER] = middle
