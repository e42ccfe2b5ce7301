"""The losses, as pointwise rules."""

from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.backends.rules.elementary import sigmoid
from gpuensemble.backends.rules.ops import Number, maximum

MIN_CURVATURE = 1e-16


class Loss(NamedTuple):
    """A loss by its derivatives with respect to the raw score.

    `inverse_link(raw)` gives the prediction that `gradient` and `hessian` take beside the target.
    None stands for the softmax over all outputs; the target of output k is then 1.0 where the
    label is k and 0.0 elsewhere.
    """

    inverse_link: Callable[[Number], Number] | None
    gradient: Callable[[Number, Number], Number]
    hessian: Callable[[Number, Number], Number]
    # Whether small gradients matter as much as large ones. They do where the target has no scale
    # of its own; under log loss they belong to rows that are already right.
    scale_free: bool


def identity(raw: Number) -> Number:
    return raw


def residual(prediction: Number, target: Number) -> Number:
    return prediction - target


def unit_curvature(prediction: Number, target: Number) -> Number:
    return target * 0.0 + 1.0


def bernoulli_variance(prediction: Number, target: Number) -> Number:
    return maximum(prediction * (1.0 - prediction), MIN_CURVATURE)


def softmax_curvature(prediction: Number, target: Number) -> Number:
    """Twice the Hessian's diagonal bounds the whole Hessian, so all classes can step at once."""
    return 2.0 * bernoulli_variance(prediction, target)


SQUARED_ERROR = Loss(identity, residual, unit_curvature, scale_free=True)
BINARY_LOG_LOSS = Loss(sigmoid, residual, bernoulli_variance, scale_free=False)
MULTICLASS_LOG_LOSS = Loss(None, residual, softmax_curvature, scale_free=False)
