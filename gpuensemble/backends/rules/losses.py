"""A loss as kernels take it, and the rules that several share. The losses are in objectives/."""

from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.aliases import Float
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.ops import maximum, minimum, where

MIN_HESSIAN = 1e-16
# Keeps a logarithm's argument in range.
TINY = 1e-290
HUGE = 1e290


class LossRules(NamedTuple):
    """A pointwise loss by its derivatives with respect to the raw score.

    `inverse_link(raw)` gives the prediction that the other rules take, with the target and the
    output's parameter. None stands for the softmax over all outputs; the target of output k is
    then 1.0 where the label is k and 0.0 elsewhere.

    `value` also takes a factor that undoes the target's scale, so that the loss starts at about 1
    or less.
    """

    inverse_link: Callable[[Float], Float] | None
    gradient: Callable[[Float, Float, Float], Float]
    hessian: Callable[[Float, Float, Float], Float]
    value: Callable[[Float, Float, Float, Float], Float]


def identity(raw: Float) -> Float:
    return raw


def safe_log(x: Float) -> Float:
    return log(minimum(maximum(x, TINY), HUGE))


def residual(prediction: Float, target: Float, parameter: Float) -> Float:
    """The gradient under a canonical link."""
    return prediction - target


def unit_hessian(prediction: Float, target: Float, parameter: Float) -> Float:
    return where(prediction == prediction, 1.0, prediction)
