"""XGBoost's regularised objective, and the record of a growing tree.

Sums G (gradient) and H (Hessian) are in a tree's own fixed-point units. Its *terms* are the
penalties converted to those units.
"""

from gpuensemble.backends.rules.ops import Number, maximum, minimum, to_float, where
from gpuensemble.backends.rules.sampling import child_key

# Bin 0 of every column holds its missing values, and bins 1 to LAST_BIN its values in order.
MISSING_BIN = 0
LAST_BIN = 255
N_BINS = 256

# Fields of a node in the flat int64 array `nodes`, at node * NODE_FIELDS + field. Rows whose bin
# in column FEATURE lies from LOW to HIGH go to node LEFT, the others to LEFT + 1.
FEATURE = 0
LOW = 1
HIGH = 2
LEFT = 3
GRADIENT = 4
HESSIAN = 5
KEY = 6
NODE_FIELDS = 7
LEAF = -1  # as FEATURE

# Fields of the float64 array `terms`. A fit's `penalties` are its first five, for units of 1.
LAMBDA = 0
ALPHA = 1
MIN_HESSIAN = 2
MIN_GAIN = 3
STEP = 4
GRADIENT_UNIT = 5
HESSIAN_UNIT = 6
TERM_FIELDS = 7

NO_SPLIT = -1.0  # the score of a candidate that is not allowed
# A gain below this share of the parent's score is rounding error.
GAIN_TOLERANCE = 2.0**-40
# Keeps the products in split_score finite.
LARGEST_LAMBDA = 2.0**200


def shrink(gradient: Number, alpha: Number) -> Number:
    """|G| after the L1 penalty."""
    return maximum(abs(gradient) - alpha, 0.0)


def node_score(gradient: Number, hessian: Number, lambda_: Number, alpha: Number) -> Number:
    """G**2 / (H + lambda): twice the fall in the objective when the node takes its best value."""
    shrunk = shrink(gradient, alpha)
    return shrunk * shrunk / (maximum(hessian, 1.0) + lambda_)


def leaf_value(
    gradient: Number, hessian: Number, lambda_: Number, alpha: Number, step: Number
) -> Number:
    """-G / (H + lambda), times the step: what the leaf adds to the raw score."""
    size = shrink(gradient, alpha) / (maximum(hessian, 1.0) + lambda_) * step
    return where(gradient > 0.0, -size, size)


def split_score(
    left_gradient: Number,
    left_hessian: Number,
    gradient: Number,
    hessian: Number,
    lambda_: Number,
    alpha: Number,
    min_hessian: Number,
) -> Number:
    """The sum of both children's node_score, or NO_SPLIT if one is too light. All are floats."""
    right_hessian = hessian - left_hessian
    left = shrink(left_gradient, alpha)
    right = shrink(gradient - left_gradient, alpha)
    left_divisor = left_hessian + lambda_
    right_divisor = right_hessian + lambda_
    # Over one denominator, since division is the slowest step of a scan.
    numerator = left * left * right_divisor + right * right * left_divisor
    score = numerator / maximum(left_divisor * right_divisor, 1.0)
    return where(minimum(left_hessian, right_hessian) >= min_hessian, score, NO_SPLIT)


def goes_left(code: Number, low: Number, high: Number) -> Number:
    """The test at a node of a growing tree, on a row's bin."""
    return (code >= low) & (code <= high)


def value_goes_left(value: Number, threshold: Number, missing_left: Number) -> Number:
    """The test at a node of a fitted tree, on a row's value. `missing_left` is boolean."""
    return (value <= threshold) | ((value != value) & missing_left)


def write_terms(
    terms: Number, penalties: Number, gradient_unit: Number, hessian_unit: Number
) -> None:
    """Convert a fit's penalties to one tree's units (a table rule)."""
    terms[LAMBDA] = minimum(penalties[LAMBDA] / hessian_unit, LARGEST_LAMBDA)
    terms[ALPHA] = penalties[ALPHA] / gradient_unit
    terms[MIN_HESSIAN] = maximum(penalties[MIN_HESSIAN] / hessian_unit, 1.0)
    terms[MIN_GAIN] = penalties[MIN_GAIN] * (hessian_unit / (gradient_unit * gradient_unit))
    terms[STEP] = penalties[STEP] * (gradient_unit / hessian_unit)
    terms[GRADIENT_UNIT] = gradient_unit
    terms[HESSIAN_UNIT] = hessian_unit


def write_leaf(nodes: Number, node: Number, gradient: Number, hessian: Number, key: Number) -> None:
    """Record a new node (a table rule)."""
    at = node * NODE_FIELDS
    nodes[at + FEATURE] = LEAF
    nodes[at + LOW] = 0
    nodes[at + HIGH] = 0
    nodes[at + LEFT] = 0
    nodes[at + GRADIENT] = gradient
    nodes[at + HESSIAN] = hessian
    nodes[at + KEY] = key


def value_of_node(nodes: Number, node: Number, terms: Number) -> Number:
    """leaf_value of a recorded node (a table rule)."""
    gradient = to_float(nodes[node * NODE_FIELDS + GRADIENT])
    hessian = to_float(nodes[node * NODE_FIELDS + HESSIAN])
    return leaf_value(gradient, hessian, terms[LAMBDA], terms[ALPHA], terms[STEP])


def is_worth_splitting(nodes: Number, node: Number, score: Number, terms: Number) -> Number:
    """Whether the best split_score of a node gains enough over leaving it (a table rule)."""
    gradient = to_float(nodes[node * NODE_FIELDS + GRADIENT])
    hessian = to_float(nodes[node * NODE_FIELDS + HESSIAN])
    unsplit = node_score(gradient, hessian, terms[LAMBDA], terms[ALPHA])
    gain = score - unsplit
    return (gain >= terms[MIN_GAIN]) & (gain > unsplit * GAIN_TOLERANCE)


def write_split(
    nodes: Number,
    node: Number,
    left: Number,
    feature: Number,
    low: Number,
    high: Number,
    left_gradient: Number,
    left_hessian: Number,
    missing_hessian: Number,
) -> None:
    """Record a node's split, and its children at `left` and `left + 1` (a table rule).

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
    nodes[at + FEATURE] = feature
    nodes[at + LOW] = low
    nodes[at + HIGH] = high
    nodes[at + LEFT] = left
    key = nodes[at + KEY]
    write_leaf(nodes, left, left_gradient, left_hessian, child_key(key, 0))
    write_leaf(nodes, left + 1, gradient - left_gradient, hessian - left_hessian, child_key(key, 1))
