"""XGBoost's regularised objective, and the tests at a node. These are pointwise rules.

Sums G (gradient) and H (Hessian) are in a tree's own fixed-point units, and so are the penalties.
"""

from gpuensemble.backends.rules.ops import Number, maximum, minimum, to_float, to_int, where

# Bin 0 of every column holds its missing values, and bins 1 to LAST_BIN its values in order.
MISSING_BIN = 0
LAST_BIN = 255
N_BINS = 256
# A set of bins is this many int64, with bin b at bit b % 64 of word b // 64.
BITSET_WORDS = 4

LEAF = -1  # in place of a node's feature
NO_SPLIT = -1.0  # the score of a candidate that is not allowed
# A gain below this share of the parent's score is rounding error.
GAIN_TOLERANCE = 2.0**-40
# Sorts after every level that has a place of its own.
UNRANKED = 1e300
# `category_evidence` counts in these parts of a noise variance, up to as many variances.
EVIDENCE_PARTS = 2.0**24
# The noise variances that each of k equal levels is charged: LEAST + k * PER_LEVEL, up to MOST.
LEAST_CHARGE = 0.5
CHARGE_PER_CATEGORY = 1 / 16
MOST_CHARGE = 8.0


def shrink(gradient: Number, alpha: Number) -> Number:
    """|G| after the L1 penalty."""
    return maximum(abs(gradient) - alpha, 0.0)


def node_score(gradient: Number, hessian: Number, lambda_: Number, alpha: Number) -> Number:
    """G**2 / (H + lambda): twice the fall in the objective when the node takes its best value."""
    shrunk = shrink(gradient, alpha)
    return shrunk * shrunk / (maximum(hessian, 1.0) + lambda_)


def newton_step(
    gradient: Number, hessian: Number, lambda_: Number, alpha: Number, lower: Number, upper: Number
) -> Number:
    """-G / (H + lambda), held within the node's bounds."""
    size = shrink(gradient, alpha) / (maximum(hessian, 1.0) + lambda_)
    return minimum(maximum(where(gradient > 0.0, 0.0 - size, size), lower), upper)


def step_score(
    gradient: Number, hessian: Number, lambda_: Number, alpha: Number, step: Number
) -> Number:
    """Twice the fall in the objective when the node takes that step, which may be negative."""
    return 0.0 - (step * (2.0 * gradient + (hessian + lambda_) * step) + 2.0 * alpha * abs(step))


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
    left = shrink(left_gradient, alpha)
    right = shrink(gradient - left_gradient, alpha)
    return children_score(left, right, left_hessian, hessian, lambda_, min_hessian)


def children_score(
    left: Number,
    right: Number,
    left_hessian: Number,
    hessian: Number,
    lambda_: Number,
    min_hessian: Number,
) -> Number:
    """`split_score`, given the children's gradients after any L1 penalty, with either sign."""
    right_hessian = hessian - left_hessian
    left_divisor = left_hessian + lambda_
    right_divisor = right_hessian + lambda_
    # Over one denominator, since division is the slowest step of a scan.
    numerator = left * left * right_divisor + right * right * left_divisor
    score = numerator / maximum(left_divisor * right_divisor, 1.0)
    return where(minimum(left_hessian, right_hessian) >= min_hessian, score, NO_SPLIT)


def monotone_gain(
    left_gradient: Number,
    left_hessian: Number,
    gradient: Number,
    hessian: Number,
    lambda_: Number,
    alpha: Number,
    min_hessian: Number,
    lower: Number,
    upper: Number,
    direction: Number,
) -> Number:
    """What takes the place of split_score where a fit has monotonic constraints.

    It is the gain over the unsplit node, with all steps within its bounds. The column's direction
    is 1.0 if the right child's step may not be the smaller, -1.0 if not the larger, else 0.0.
    """
    right_gradient = gradient - left_gradient
    right_hessian = hessian - left_hessian
    left = newton_step(left_gradient, left_hessian, lambda_, alpha, lower, upper)
    right = newton_step(right_gradient, right_hessian, lambda_, alpha, lower, upper)
    whole = newton_step(gradient, hessian, lambda_, alpha, lower, upper)
    gain = (
        step_score(left_gradient, left_hessian, lambda_, alpha, left)
        + step_score(right_gradient, right_hessian, lambda_, alpha, right)
    ) - step_score(gradient, hessian, lambda_, alpha, whole)
    is_allowed = (minimum(left_hessian, right_hessian) >= min_hessian) & (
        (right - left) * direction >= 0.0
    )
    return where(is_allowed & (left != right), gain, NO_SPLIT)


def with_enough_rows(
    score: Number, left_hessian: Number, hessian: Number, count_bits: Number, min_rows: Number
) -> Number:
    """The score, or NO_SPLIT if a side has too few rows. The integer Hessians carry the counts."""
    mask = (1 << count_bits) - 1
    fewer = minimum(left_hessian & mask, (hessian - left_hessian) & mask)
    return where(fewer >= min_rows, score, NO_SPLIT)


def category_key(
    category_gradient: Number,
    category_hessian: Number,
    gradient: Number,
    hessian: Number,
    smoothing: Number,
    min_hessian: Number,
) -> Number:
    """What a node sorts the levels of a categorical column by. The four sums are integers.

    It is how far a level's mean gradient lies from the node's, drawn towards 0 for a light level.
    One that is lighter still is UNRANKED, and goes with the missing values.
    """
    weight = to_float(category_hessian)
    mean = to_float(gradient) / maximum(to_float(hessian), 1.0)
    key = (to_float(category_gradient) - weight * mean) / (maximum(weight, 1.0) + smoothing)
    return where(weight >= min_hessian, key, UNRANKED)


def category_evidence(
    category_gradient: Number,
    category_hessian: Number,
    gradient: Number,
    hessian: Number,
    smoothing: Number,
    noise: Number,
) -> Number:
    """A level's term in the score test for a random effect, as an integer. So are the four sums.

    It is the square of its gradients' distance from the node's mean, less a charge. `noise` is the
    variance of a gradient sum for each unit of Hessian. The best set of k levels gains about 0.64 k
    such variances by chance, and crowds out simpler splits that would explain the rest. So a node
    ranks a column's levels only if the terms of all its bins have a positive sum.
    """
    weight = to_float(category_hessian)
    share = weight / maximum(to_float(hessian), 1.0)
    distance = to_float(category_gradient) - share * to_float(gradient)
    charge = LEAST_CHARGE * weight + CHARGE_PER_CATEGORY * to_float(hessian)
    charge = minimum(charge, MOST_CHARGE * weight) * (1.0 - share)
    excess = distance * distance - noise * charge
    variances = excess / (noise * (maximum(weight, 1.0) + smoothing))
    return to_int(minimum(variances, EVIDENCE_PARTS) * EVIDENCE_PARTS)


def goes_left(code: Number, low: Number, high: Number) -> Number:
    """The test at a node of a growing tree, on a row's bin."""
    return (code >= low) & (code <= high)


def is_in_bitset(word: Number, code: Number) -> Number:
    """The test on a categorical column, given word `code >> 6` of the set that goes left."""
    return ((word >> (code & 63)) & 1) == 1


def value_goes_left(value: Number, threshold: Number, missing_left: Number) -> Number:
    """The test at a node of a fitted tree, on a row's value. `missing_left` is boolean."""
    return (value <= threshold) | ((value != value) & missing_left)


def category_bin(value: Number) -> Number:
    """The bin of a float64 in a categorical column, which holds 0.0 to LAST_BIN - 1, or NaN."""
    return to_int(where((value >= 0.0) & (value < 255.0), value + 1.0, 0.0))
