"""The losses, as pointwise rules."""

from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.backends.rules.elementary import exp, log, sigmoid
from gpuensemble.backends.rules.ops import Number, maximum, minimum, where

MIN_CURVATURE = 1e-16
# Keeps a logarithm's argument in range.
TINY = 1e-290
HUGE = 1e290


class Loss(NamedTuple):
    """A loss by its derivatives with respect to the raw score.

    `inverse_link(raw)` gives the prediction that the other rules take, with the target and the
    output's parameter. None stands for the softmax over all outputs; the target of output k is
    then 1.0 where the label is k and 0.0 elsewhere.

    `value` also takes a factor that undoes the target's scale, so that the loss starts at about 1
    or less.
    """

    inverse_link: Callable[[Number], Number] | None
    gradient: Callable[[Number, Number, Number], Number]
    hessian: Callable[[Number, Number, Number], Number]
    value: Callable[[Number, Number, Number, Number], Number]
    # Whether small gradients matter as much as large ones. They do where the target has no scale
    # of its own; under log loss they belong to rows that are already right.
    scale_free: bool


def identity(raw: Number) -> Number:
    return raw


def safe_log(x: Number) -> Number:
    return log(minimum(maximum(x, TINY), HUGE))


def residual(prediction: Number, target: Number, parameter: Number) -> Number:
    return prediction - target


def unit_curvature(prediction: Number, target: Number, parameter: Number) -> Number:
    return where(prediction == prediction, 1.0, prediction)


def half_square(prediction: Number, target: Number, parameter: Number, factor: Number) -> Number:
    error = (prediction - target) * factor
    return 0.5 * error * error


def bernoulli_variance(prediction: Number, target: Number, parameter: Number) -> Number:
    return maximum(prediction * (1.0 - prediction), MIN_CURVATURE)


def bernoulli_loss(prediction: Number, target: Number, parameter: Number, factor: Number) -> Number:
    return -log(maximum(where(target > 0.5, prediction, 1.0 - prediction), MIN_CURVATURE))


def softmax_curvature(prediction: Number, target: Number, parameter: Number) -> Number:
    """Twice the Hessian's diagonal bounds the whole Hessian, so all classes can step at once."""
    return 2.0 * bernoulli_variance(prediction, target, parameter)


def softmax_loss(prediction: Number, target: Number, parameter: Number, factor: Number) -> Number:
    return -target * safe_log(prediction)


def pinball_slope(prediction: Number, target: Number, level: Number) -> Number:
    """0 where the prediction is exact, so that such rows pull neither way."""
    return where(prediction == target, 0.0, where(prediction > target, 1.0 - level, 0.0 - level))


def pinball_loss(prediction: Number, target: Number, level: Number, factor: Number) -> Number:
    return (prediction - target) * factor * pinball_slope(prediction, target, level)


def clipped_residual(prediction: Number, target: Number, delta: Number) -> Number:
    return minimum(maximum(prediction - target, -delta), delta)


def huber_loss(prediction: Number, target: Number, delta: Number, factor: Number) -> Number:
    clipped = clipped_residual(prediction, target, delta) * factor
    return clipped * ((prediction - target) * factor - 0.5 * clipped)


def poisson_variance(mean: Number, target: Number, parameter: Number) -> Number:
    return mean


def poisson_loss(mean: Number, target: Number, parameter: Number, factor: Number) -> Number:
    """Half the deviance, as for the next two."""
    return (target * safe_log(target / mean) - target + mean) * factor


def gamma_slope(mean: Number, target: Number, parameter: Number) -> Number:
    return 1.0 - target / mean


def gamma_curvature(mean: Number, target: Number, parameter: Number) -> Number:
    return target / mean


def gamma_loss(mean: Number, target: Number, parameter: Number, factor: Number) -> Number:
    return target / mean - 1.0 - safe_log(target / mean)


def tweedie_slope(raw: Number, target: Number, power: Number) -> Number:
    """For a power between 1 and 2, on the raw score: the logarithm of the mean."""
    return exp((2.0 - power) * raw) - target * exp((1.0 - power) * raw)


def tweedie_curvature(raw: Number, target: Number, power: Number) -> Number:
    rising = (2.0 - power) * exp((2.0 - power) * raw)
    return rising + (power - 1.0) * target * exp((1.0 - power) * raw)


def tweedie_loss(raw: Number, target: Number, power: Number, factor: Number) -> Number:
    at_target = exp((2.0 - power) * safe_log(target)) / ((1.0 - power) * (2.0 - power))
    rising = exp((2.0 - power) * raw) / (2.0 - power)
    falling = target * exp((1.0 - power) * raw) / (power - 1.0)
    return (where(target > 0.0, at_target, 0.0) + rising + falling) * factor


def exponential_curvature(raw: Number, target: Number, parameter: Number) -> Number:
    """AdaBoost's loss, which is its own second derivative. The raw score is half the log odds."""
    return exp((1.0 - 2.0 * target) * raw)


def exponential_slope(raw: Number, target: Number, parameter: Number) -> Number:
    return (1.0 - 2.0 * target) * exponential_curvature(raw, target, parameter)


def exponential_loss(raw: Number, target: Number, parameter: Number, factor: Number) -> Number:
    return exponential_curvature(raw, target, parameter)


def given_gradient(gradient: Number, hessian: Number, parameter: Number) -> Number:
    return gradient


def given_hessian(gradient: Number, hessian: Number, parameter: Number) -> Number:
    return hessian


def no_loss(gradient: Number, hessian: Number, parameter: Number, factor: Number) -> Number:
    return 0.0 * hessian


SQUARED_ERROR = Loss(identity, residual, unit_curvature, half_square, scale_free=True)
BINARY_LOG_LOSS = Loss(sigmoid, residual, bernoulli_variance, bernoulli_loss, scale_free=False)
MULTICLASS_LOG_LOSS = Loss(None, residual, softmax_curvature, softmax_loss, scale_free=False)
PINBALL = Loss(identity, pinball_slope, unit_curvature, pinball_loss, scale_free=False)
HUBER = Loss(identity, clipped_residual, unit_curvature, huber_loss, scale_free=True)
POISSON = Loss(exp, residual, poisson_variance, poisson_loss, scale_free=True)
GAMMA = Loss(exp, gamma_slope, gamma_curvature, gamma_loss, scale_free=False)
TWEEDIE = Loss(identity, tweedie_slope, tweedie_curvature, tweedie_loss, scale_free=True)
EXPONENTIAL = Loss(
    identity, exponential_slope, exponential_curvature, exponential_loss, scale_free=False
)
# For derivatives computed elsewhere: the objective's `scores` and `target` hold them.
GIVEN = Loss(identity, given_gradient, given_hessian, no_loss, scale_free=True)
