"""Upper bounds in float32 on the scores of candidates, so that few need a float64 score.

Most GPUs run float64 at 1/64 of the rate. A bound never decides a split: it only spares the
candidates that cannot reach a score which another one is known to have.

Why a bound holds, with u = 2**-24:

- Both sides' sums are taken as integers, and converted with a relative error of at most 4u. While
  the node's sums are below 2**52, float64 has them to 2**-51 as well.
- Every input then moves by 16u in the direction that raises the score: |G| up, and alpha and
  H + lambda down. That outweighs the conversion, the 4u of a fast division, the few other
  roundings, and all those of float64. It comes before alpha is subtracted, so cancellation there
  does no harm.
- With |G| < 2**62 and 1 <= H + lambda < 2**71, no term of a plain score overflows or underflows.

A node whose sums or lambda lie outside these ranges is not screened.
"""

from typing import NamedTuple

from gpuensemble.backends.cuda.boosting.split import Scoring, with_enough_rows
from gpuensemble.backends.cuda.boosting.state import Options, Sums, minus
from gpuensemble.backends.cuda.runtime.language import (
    Pointer,
    bits_of_single,
    fast_divide,
    int32,
    single_of_bits,
)
from gpuensemble.backends.rules import splits
from gpuensemble.backends.rules.ops import to_float, to_int, to_single

LARGEST_SUM = 1 << 52
LARGEST_LAMBDA = to_single(2.0**70)
MARGIN = to_single(2.0**-20)
UP = to_single(1 + 2.0**-20)
DOWN = to_single(1 - 2.0**-20)
# A float32 step is this close to the float64 one, relative to (|G| + alpha) / (H + lambda).
STEP_MARGIN = to_single(2.0**-16)
# More than a gain can lose where a step's bound underflows.
TINY_GAIN = to_single(2.0**-60)
ZERO = to_single(0.0)
TWO_TO_32 = to_single(2.0**32)
INFINITY_BITS = 0x7F800000

# Fields of a `Screen` in memory, as int32.
LAMBDA, ALPHA, MIN_HESSIAN, UNSPLIT, LOWER, UPPER, SCREEN_FIELDS = range(7)


class Screen(NamedTuple):
    """A node's penalties and bounds as float32."""

    lambda_: float
    alpha: float  # moved down, like `min_hessian`
    min_hessian: float
    unsplit: float  # the node's own score
    lower: float
    upper: float


class Side(NamedTuple):
    """A child's sums as float32."""

    gradient: float
    hessian: float


class Step(NamedTuple):
    """A child's part in `monotone_gain`."""

    score: float  # an upper bound on `step_score`
    free: float  # the step if there were no bounds
    error: float  # of `free`


def write_screen(scoring: Scoring, options: Options, cells: Pointer) -> None:
    """One thread converts a node's penalties for all that search it."""
    penalties = scoring.penalties
    gradient = to_float(scoring.total.gradient)
    hessian = to_float(scoring.total.hessian)
    if options.is_monotone:
        lower = scoring.node.lower
        upper = scoring.node.upper
        step = splits.newton_step(gradient, hessian, penalties, lower, upper)
        unsplit = splits.step_score(gradient, hessian, penalties, step)
        cells[LOWER] = bits_of_single(to_single(lower))
        cells[UPPER] = bits_of_single(to_single(upper))
    else:
        unsplit = splits.node_score(gradient, hessian, penalties)
        cells[LOWER] = 0
        cells[UPPER] = 0
    cells[LAMBDA] = bits_of_single(to_single(penalties.reg_lambda))
    cells[ALPHA] = bits_of_single(to_single(penalties.reg_alpha) * DOWN)
    cells[MIN_HESSIAN] = bits_of_single(to_single(penalties.min_hessian) * DOWN)
    cells[UNSPLIT] = bits_of_single(to_single(unsplit))


def read_screen(cells: Pointer) -> Screen:
    return Screen(
        single_of_bits(cells[LAMBDA]),
        single_of_bits(cells[ALPHA]),
        single_of_bits(cells[MIN_HESSIAN]),
        single_of_bits(cells[UNSPLIT]),
        single_of_bits(cells[LOWER]),
        single_of_bits(cells[UPPER]),
    )


def can_screen(screen: Screen, total: Sums) -> bool:
    largest = max(abs(to_int(total.gradient)), total.hessian)
    return largest < LARGEST_SUM and screen.lambda_ < LARGEST_LAMBDA


def single_of(value: int) -> float:
    """By halves, since converting 64 bits is as slow as float64 on some GPUs."""
    low = int32(value)
    return to_single(int32((value - low) >> 32)) * TWO_TO_32 + to_single(low)


def side_of(sums: Sums) -> Side:
    return Side(single_of(sums.gradient), single_of(sums.hessian))


def score_bound(screen: Screen, side: Side) -> float:
    shrunk = max(abs(side.gradient) * UP - screen.alpha, ZERO)
    return fast_divide(shrunk * shrunk, (side.hessian + screen.lambda_) * DOWN)


def step_bound(screen: Screen, side: Side) -> Step:
    """The best step within the node's bounds, for the moved inputs. No other step scores more."""
    size = abs(side.gradient)
    divisor = (side.hessian + screen.lambda_) * DOWN
    slope = size * UP - screen.alpha
    free = fast_divide(max(slope, ZERO), divisor)
    if side.gradient > ZERO:
        free = -free
    step = min(max(free, screen.lower), screen.upper)
    if step * side.gradient > ZERO:
        # The bounds force a step uphill.
        slope = -(size * DOWN + screen.alpha)
    score = abs(step) * (slope + slope - divisor * abs(step))
    return Step(score, free, fast_divide(size + screen.alpha, divisor) * STEP_MARGIN)


def gain_bound(screen: Screen, left_side: Side, right_side: Side, direction: float) -> float:
    """The bound on `monotone_gain`: zero if the steps surely break the constraint or are equal."""
    left = step_bound(screen, left_side)
    right = step_bound(screen, right_side)
    error = left.error + right.error
    is_barred = (
        ((right.free - left.free) * direction < -error)
        | (min(left.free, right.free) - error > screen.upper)
        | (max(left.free, right.free) + error < screen.lower)
    )
    # The three scores may cancel, so the margin follows their sizes.
    margin = (abs(left.score) + abs(right.score) + abs(screen.unsplit)) * MARGIN + TINY_GAIN
    gain = left.score + right.score - screen.unsplit + margin
    # What overflowed to NaN becomes infinite.
    return ZERO if is_barred else min(gain, single_of_bits(INFINITY_BITS))


def bound_of(screen: Screen, scoring: Scoring, options: Options, left: Sums) -> int:
    """The bits of a float32 that `score_of` does not exceed. Positive floats sort as their bits.

    They are not positive if the candidate is surely not allowed, or gains nothing.
    """
    left_side = side_of(left)
    right_side = side_of(minus(scoring.total, left))
    is_allowed = min(left_side.hessian, right_side.hessian) >= screen.min_hessian
    if options.counts_rows:
        is_allowed &= with_enough_rows(scoring, options, left, 0.0) != splits.NO_SPLIT
    if options.is_monotone:
        direction = to_single(int32(scoring.direction[0]))
        bound = gain_bound(screen, left_side, right_side, direction)
    else:
        bound = score_bound(screen, left_side) + score_bound(screen, right_side)
        is_allowed &= bound >= screen.unsplit
    return bits_of_single(bound if is_allowed else ZERO)
