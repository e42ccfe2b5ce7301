"""The Poisson, gamma and Tweedie deviances under the log link. Each rule gives half of one."""

from functools import partial
from typing import ClassVar, Self

import numpy as np

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.rules.elementary import exp
from gpuensemble.backends.rules.losses import LossRules, identity, residual, safe_log
from gpuensemble.backends.rules.ops import where
from gpuensemble.base import parameters as valid
from gpuensemble.data.categories.responses import Response, Responses
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.links import EXP
from gpuensemble.objectives.base import BaseLoss, ByName, InitialScores
from gpuensemble.objectives.robust import MOST_UPSCALING

# A row at this quantile of the positive targets has at least that Hessian.
LOW_QUANTILE = 0.05
LEAST_HESSIAN = 1 / 64


def poisson_hessian(mean: Float, target: Float, power: Float) -> Float:
    return mean


def poisson_loss(mean: Float, target: Float, power: Float, factor: Float) -> Float:
    return (target * safe_log(target / mean) - target + mean) * factor


def gamma_gradient(mean: Float, target: Float, power: Float) -> Float:
    return 1.0 - target / mean


def gamma_hessian(mean: Float, target: Float, power: Float) -> Float:
    return target / mean


def gamma_loss(mean: Float, target: Float, power: Float, factor: Float) -> Float:
    return target / mean - 1.0 - safe_log(target / mean)


def tweedie_gradient(raw: Float, target: Float, power: Float) -> Float:
    """For a power between 1 and 2, on the raw score: the logarithm of the mean."""
    return exp((2.0 - power) * raw) - target * exp((1.0 - power) * raw)


def tweedie_hessian(raw: Float, target: Float, power: Float) -> Float:
    rising = (2.0 - power) * exp((2.0 - power) * raw)
    return rising + (power - 1.0) * target * exp((1.0 - power) * raw)


def tweedie_loss(raw: Float, target: Float, power: Float, factor: Float) -> Float:
    at_target = exp((2.0 - power) * safe_log(target)) / ((1.0 - power) * (2.0 - power))
    rising = exp((2.0 - power) * raw) / (2.0 - power)
    falling = target * exp((1.0 - power) * raw) / (power - 1.0)
    return (where(target > 0.0, at_target, 0.0) + rising + falling) * factor


class Tweedie(BaseLoss):
    """Its parameter is the power, from 1 for Poisson to 2 for gamma."""

    name, link, needs_positive_target = "tweedie", EXP, True
    rules = LossRules(identity, tweedie_gradient, tweedie_hessian, tweedie_loss)
    options: ClassVar = {"tweedie_power": valid.number("[]", 1, 2)}
    power = 1.5
    # The Hessian can be next to nothing where the prediction is far off. At the default power no
    # Newton step exceeds 2, and a lower limit would only slow the way to a distant mean.
    max_step = 2.0

    def __init__(self, parameters: np.ndarray) -> None:
        super().__init__(parameters)
        self.power = float(parameters[0])
        if self.power == 2.0:
            self.rules = LossRules(exp, gamma_gradient, gamma_hessian, gamma_loss)
            self.is_scale_free = False
            return
        if self.power == 1.0:
            self.rules, self.max_step = LossRules(exp, residual, poisson_hessian, poisson_loss), 1.0
        power = {"tweedie_variance_power": str(self.power)}
        self.xgboost_objective = {"name": "reg:tweedie", "tweedie_regression_param": power}

    @classmethod
    def create(cls, n_outputs: int, options: ByName) -> Self:
        return cls(np.full(n_outputs, float(options.get("tweedie_power", cls.power))))

    @classmethod
    def saved_name(cls) -> str:
        return "tweedie"

    def check(self, backend: Backend, data: Dataset, name: str) -> None:
        smallest = float(backend.xp.min(data.target))
        if self.power == 2.0 and smallest <= 0.0:
            raise ValueError(f"The gamma loss needs {name} > 0; it has {smallest:g}.")
        if smallest < 0.0:
            raise ValueError(f"Poisson and Tweedie losses need {name} >= 0; it has {smallest:g}.")
        if name == "y" and data.means(data.target).min() == 0.0:
            raise ValueError("y is all zero, so its mean has no logarithm.")

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        ratio = means = data.means(data.target)
        if data.offset is not None:
            observed = data.target * EXP(backend, (1.0 - self.power) * data.offset)
            expected = EXP(backend, (2.0 - self.power) * data.offset)
            ratio = data.means(observed) / data.means(expected)
        lows = [_low_target(backend, data, output) for output in range(self.n_outputs)]
        size = float(exp((2.0 - self.power) * safe_log(means)).max())
        divisor = loss_divisor(means, np.array(lows), self.power)
        return InitialScores(safe_log(ratio), 1.0, divisor, 1 / size, 2 * size)

    def deferred_mean(self, backend: Backend, raw: Array, data: Dataset) -> Deferred[float]:
        half = super().deferred_mean(backend, raw, data)
        return lambda: 2 * half()

    def spans_scales(self, backend: Backend, data: Dataset) -> bool:
        means = enumerate(data.means(data.target).tolist())
        return any(_low_target(backend, data, k) < LEAST_HESSIAN * mean for k, mean in means)

    def category_responses(self, backend: Backend, data: Dataset) -> Responses:
        """With the expected Hessian, so that a step is the category's rate less 1."""
        raw = self._initial_raw(backend, data)

        def response(output: int) -> Response:
            target, own = data.target[output, :], raw[output, :]
            factor, expected = (backend.map(exp, (k - self.power) * own) for k in (1.0, 2.0))
            hessian = backend.xp.broadcast_to(expected, target.shape)
            return Response(target * factor - expected, hessian)

        return [partial(response, output) for output in range(self.n_outputs)]


class Poisson(Tweedie):
    name, power = "poisson", 1.0
    options: ClassVar = {}


class Gamma(Tweedie):
    name, power = "gamma", 2.0
    options: ClassVar = {}


def loss_divisor(means: np.ndarray, lows: np.ndarray, power: float) -> float:
    """What gives a row at the mean a Hessian of 1, unless the penalties would drown low targets."""
    sizes, low_sizes = exp((2.0 - power) * safe_log(np.array([means, lows]))).tolist()
    return min(*sizes, max(min(low_sizes) / LEAST_HESSIAN, min(sizes) / MOST_UPSCALING))


def _low_target(backend: Backend, data: Dataset, output: int) -> float:
    """A low quantile of the positive targets; 0 if there is none."""
    target, weights = data.target[output, :], data.weights.as_integers()
    groups = -backend.xp.astype(target == 0.0, backend.xp.int32)
    return float(backend.group_quantiles(groups, target, weights, 1, LOW_QUANTILE)[0])
