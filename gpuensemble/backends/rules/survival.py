"""Running sums in a fixed order, and the arguments of the losses of censored times.

A risk set's sum must keep a small risk beside those that have left it, however large they were.
No integer has that range, so these sums are of floats, added in one order on every backend: in
chunks, then the chunks' totals in chunks, and so on, and back down again.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.aliases import Float, FloatPointer, IntPointer
from gpuensemble.backends.rules.elementary import exp
from gpuensemble.backends.rules.ops import maximum, minimum

CHUNK = 32
# Raw scores count down to this far below the highest, so that no sum of reciprocals overflows.
SCORE_RANGE = 600.0


class Terms(NamedTuple):
    """A loss and its derivatives with respect to the raw score."""

    value: Float
    gradient: Float
    hessian: Float


class IntervalLoss(NamedTuple):
    """A loss of targets that lie between two bounds: `rule(errors, raw, lower, upper, scale)`."""

    rule: Callable[..., Terms]
    errors: Callable[..., tuple[Float, ...]]  # a rule that describes their distribution
    scale: float
    lower: FloatPointer  # float64 (1, n_rows)
    upper: FloatPointer


class RiskSets(NamedTuple):
    """Rows put latest first, so that the risk set of each distinct time of events is a prefix."""

    order: IntPointer
    weights: FloatPointer  # in that order
    ends: IntPointer  # by time, from the earliest: the last place of its set
    n_events: FloatPointer  # by time, their weight
    n_passed: IntPointer  # by row, the times up to its own
    event_weights: FloatPointer  # by row; 0 if it is censored


class CoxTerms(NamedTuple):
    """Risks are relative to the highest."""

    expected: FloatPointer  # by row, its risk times the cumulative hazard at its time
    hazards: FloatPointer  # Breslow's cumulative hazard before the first time, and at each
    loss: FloatPointer  # (1,): the negative log partial likelihood


def relative_risk(below_highest: Float) -> Float:
    return exp(maximum(below_highest, -SCORE_RANGE))


def strides(length: int) -> list[int]:
    """Of each pass: it takes every so-manieth entry, which is the last of an earlier chunk."""
    return [CHUNK**k for k in range(length.bit_length()) if 2 * CHUNK**k <= length]


def sum_chunk(x: FloatPointer, n_entries: int, stride: int, chunk: int) -> None:
    """Turn a chunk of a pass into its own running sums (a table rule)."""
    total = 0.0
    for entry in range(chunk * CHUNK, minimum((chunk + 1) * CHUNK, n_entries)):
        total += x[(entry + 1) * stride - 1]
        x[(entry + 1) * stride - 1] = total


def carry_into_chunk(x: FloatPointer, n_entries: int, stride: int, chunk: int) -> None:
    """Add all that comes before a chunk, which its last entry has already (a table rule)."""
    if chunk > 0:
        before = x[chunk * CHUNK * stride - 1]
        for entry in range(chunk * CHUNK, minimum((chunk + 1) * CHUNK - 1, n_entries)):
            x[(entry + 1) * stride - 1] += before
