"""XGBoost's regularised objective, and the tests at a node. These are pointwise rules.

The sums G (gradient) and H (Hessian) are in a tree's own fixed-point units, as are its `Penalties`.
"""

from gpuensemble.aliases import Bool, Float, Int
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, to_int, where
from gpuensemble.backends.rules.structs import Struct

# Bin 0 of every column holds its missing values, and bins 1 to LAST_BIN its values in order.
MISSING_BIN = 0
LAST_BIN = 255
N_BINS = 256
# A bitset of bins is this many int64, with bin b at bit b % 64 of word b // 64.
BITSET_WORDS = 4

LEAF = -1  # in place of a node's feature
NO_SPLIT = -1.0  # the score of a candidate that is not allowed
# A gain below this fraction of the parent's score is rounding error.
GAIN_TOLERANCE = 2.0**-40
# Sorts after every category that has a rank of its own.
UNRANKED = 1e300
# `category_evidence` counts in these parts of a noise variance, up to as many variances.
EVIDENCE_PARTS = 2.0**24
# The noise variances that each of k equal categories is charged: LEAST + k * PER, up to MOST.
LEAST_CHARGE = 0.5
CHARGE_PER_CATEGORY = 1 / 16
MOST_CHARGE = 8.0


class Penalties(Struct):
    """The fit's `TreeParameters`, converted to the units of one tree."""

    reg_lambda: float
    reg_alpha: float
    min_hessian: float
    min_gain: float
    learning_rate: float  # the factor from a step to a leaf's value
    max_step: float
    category_smoothing: float
    category_noise: float
    gradient_unit: float
    hessian_unit: float


def soft_threshold(gradient: Float, penalties: Penalties) -> Float:
    """|G| after the L1 penalty: max(|G| - alpha, 0)."""
    return maximum(abs(gradient) - penalties.reg_alpha, 0.0)


def node_score(gradient: Float, hessian: Float, penalties: Penalties) -> Float:
    """G**2 / (H + lambda): twice the fall in the objective when the node takes its best value."""
    shrunk = soft_threshold(gradient, penalties)
    return shrunk * shrunk / (maximum(hessian, 1.0) + penalties.reg_lambda)


def newton_step(
    gradient: Float, hessian: Float, penalties: Penalties, lower: Float, upper: Float
) -> Float:
    """-G / (H + lambda), clipped to the node's bounds."""
    size = soft_threshold(gradient, penalties) / (maximum(hessian, 1.0) + penalties.reg_lambda)
    return minimum(maximum(where(gradient > 0.0, 0.0 - size, size), lower), upper)


def step_score(gradient: Float, hessian: Float, penalties: Penalties, step: Float) -> Float:
    """-(2 G w + (H + lambda) w**2 + 2 alpha |w|): `node_score` for any step w."""
    quadratic = step * (2.0 * gradient + (hessian + penalties.reg_lambda) * step)
    return 0.0 - (quadratic + 2.0 * penalties.reg_alpha * abs(step))


def split_score(
    left_gradient: Float, left_hessian: Float, gradient: Float, hessian: Float, penalties: Penalties
) -> Float:
    """The sum of both children's `node_score`. Less their parent's, it is the gain of the split."""
    left = soft_threshold(left_gradient, penalties)
    right = soft_threshold(gradient - left_gradient, penalties)
    return children_score(left, left_hessian, right, hessian - left_hessian, penalties)


def children_score(
    left: Float, left_hessian: Float, right: Float, right_hessian: Float, penalties: Penalties
) -> Float:
    """GL**2 / (HL + lambda) + GR**2 / (HR + lambda), or NO_SPLIT if a child is too light.

    `left` and `right` are GL and GR, after any L1 penalty and with either sign.
    """
    left_divisor = left_hessian + penalties.reg_lambda
    right_divisor = right_hessian + penalties.reg_lambda
    # Over one denominator, since division is the slowest step of a scan.
    numerator = left * left * right_divisor + right * right * left_divisor
    score = numerator / maximum(left_divisor * right_divisor, 1.0)
    return where(minimum(left_hessian, right_hessian) >= penalties.min_hessian, score, NO_SPLIT)


def monotone_gain(
    left_gradient: Float,
    left_hessian: Float,
    gradient: Float,
    hessian: Float,
    penalties: Penalties,
    lower: Float,
    upper: Float,
    direction: Float,
) -> Float:
    """What takes the place of `split_score` where a fit has monotonic constraints.

    It is the gain over the unsplit node, with all steps within its bounds. The column's direction
    is 1.0 if the right child's step may not be the smaller, -1.0 if not the larger, else 0.0.
    """
    right_gradient = gradient - left_gradient
    right_hessian = hessian - left_hessian
    left = newton_step(left_gradient, left_hessian, penalties, lower, upper)
    right = newton_step(right_gradient, right_hessian, penalties, lower, upper)
    whole = newton_step(gradient, hessian, penalties, lower, upper)
    gain = (
        step_score(left_gradient, left_hessian, penalties, left)
        + step_score(right_gradient, right_hessian, penalties, right)
    ) - step_score(gradient, hessian, penalties, whole)
    is_heavy_enough = minimum(left_hessian, right_hessian) >= penalties.min_hessian
    is_monotone = (right - left) * direction >= 0.0
    return where(is_heavy_enough & is_monotone & (left != right), gain, NO_SPLIT)


def with_enough_rows(
    score: Float, left_hessian: Int, hessian: Int, count_bits: int, min_rows: int, by_hessian: int
) -> Float:
    """The score, or NO_SPLIT if a side has too few rows. The integer Hessians carry the counts.

    `by_hessian` shares the node's rows out in proportion to the sides' Hessians, as LightGBM does.
    """
    mask = (1 << count_bits) - 1
    if by_hessian != 0:
        lighter = to_float(minimum(left_hessian, hessian - left_hessian))
        least = to_float(hessian) * (min_rows - 0.5)
        return where(lighter * to_float(hessian & mask) >= least, score, NO_SPLIT)
    fewer = minimum(left_hessian & mask, (hessian - left_hessian) & mask)
    return where(fewer >= min_rows, score, NO_SPLIT)


def category_key(
    category_gradient: Int,
    category_hessian: Int,
    gradient: Int,
    hessian: Int,
    smoothing: float,
    min_hessian: float,
) -> Float:
    """What a node sorts the categories of a column by.

    It is how far a category's mean gradient lies from the node's, drawn towards 0 for a light one.
    One that is lighter still is UNRANKED, and goes with the missing values.
    """
    weight = to_float(category_hessian)
    mean = to_float(gradient) / maximum(to_float(hessian), 1.0)
    key = (to_float(category_gradient) - weight * mean) / (maximum(weight, 1.0) + smoothing)
    return where(weight >= min_hessian, key, UNRANKED)


def category_evidence(
    category_gradient: Int, category_hessian: Int, gradient: Int, hessian: Int, penalties: Penalties
) -> Int:
    """A category's term in the score test for a random effect.

    It is the square of its gradients' distance from the node's mean, less a charge. The noise is
    the variance of a gradient sum for each unit of Hessian. The best subset of k categories gains
    about 0.64 k such variances by chance, and crowds out simpler splits that would explain the
    rest. So a node ranks a column's categories only if the terms of its bins have a positive sum.
    """
    noise = penalties.category_noise
    weight = to_float(category_hessian)
    fraction = weight / maximum(to_float(hessian), 1.0)
    distance = to_float(category_gradient) - fraction * to_float(gradient)
    charge = LEAST_CHARGE * weight + CHARGE_PER_CATEGORY * to_float(hessian)
    charge = minimum(charge, MOST_CHARGE * weight) * (1.0 - fraction)
    excess = distance * distance - noise * charge
    variances = excess / (noise * (maximum(weight, 1.0) + penalties.category_smoothing))
    return to_int(minimum(variances, EVIDENCE_PARTS) * EVIDENCE_PARTS)


def goes_left(bin_: Int, low: Int, high: Int) -> Bool:
    """The test at a node of a growing tree, on a row's bin."""
    return (bin_ >= low) & (bin_ <= high)


def is_in_bitset(word: Int, bin_: Int) -> Bool:
    """The test on a categorical column, given word `bin_ >> 6` of the bitset that goes left."""
    return ((word >> (bin_ & 63)) & 1) == 1


def value_goes_left(value: Float, threshold: Float, missing_left: Bool) -> Bool:
    """The test at a node of a fitted tree, on a row's value."""
    return (value <= threshold) | ((value != value) & missing_left)


def bitset_bin(value: Float, n_words: Int) -> Int:
    """The bit of a float64 in a categorical column, which holds whole numbers from 0, or NaN."""
    return to_int(where((value >= 0.0) & (value < 64.0 * n_words - 1.0), value + 1.0, 0.0))


def category_bin(value: Float) -> Int:
    """Its bin in a fit, where the numbers are below LAST_BIN."""
    return bitset_bin(value, BITSET_WORDS)
