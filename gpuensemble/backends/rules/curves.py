"""Areas under the curves of a binary classifier, as its threshold falls.

A rule gives the area that a run of equal scores adds, from the weights of the true and the false
positives before the run and at its end.
"""

from collections.abc import Callable

from gpuensemble.aliases import Float, Int
from gpuensemble.backends.rules.ops import to_float

AreaRule = Callable[[Int, Int, Int, Int], Float]


def roc_area(true_before: Int, false_before: Int, true: Int, false: Int) -> Float:
    """A trapezoid. In all they have the positives' weight times the negatives', at most."""
    return to_float(false - false_before) * to_float(true_before + true) * 0.5


def precision_area(true_before: Int, false_before: Int, true: Int, false: Int) -> Float:
    """A step of the precision over the recall. In all they have the positives' weight, at most."""
    return to_float(true - true_before) * (to_float(true) / to_float(true + false))
