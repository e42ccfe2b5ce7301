"""Quantile loss, absolute error and Huber's loss, whose leaves are set by a line search."""

from itertools import pairwise
from typing import ClassVar, Self

import numpy as np

from gpuensemble.aliases import Array, ArrayLike, Float
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.boosting import Objective
from gpuensemble.backends.rules.losses import LossRules, identity, unit_hessian
from gpuensemble.backends.rules.ops import maximum, minimum, where
from gpuensemble.base import parameters as valid
from gpuensemble.data.categories.responses import Responses
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.links import SORT
from gpuensemble.objectives.base import ByName, InitialScores, NewtonSteps, rank_responses
from gpuensemble.objectives.line_search import HuberLineSearch, QuantileLineSearch
from gpuensemble.objectives.outliers import Outliers
from gpuensemble.objectives.regression import ResidualLoss

# The most by which gradients are scaled up for the sake of small targets.
MOST_UPSCALING = 2.0**40
QUANTILE = valid.number("()", 0, 1)


def is_quantile_list(x: ArrayLike) -> bool:
    if not isinstance(x, list | tuple) and not (isinstance(x, np.ndarray) and x.ndim == 1):
        return False
    return len(x) > 0 and all(map(QUANTILE.holds, x)) and all(a < b for a, b in pairwise(x))


def _quantile(backend: Backend, data: Dataset, x: Array, q: float) -> float:
    one_group, weights = (
        backend.xp.zeros_like(x, dtype=backend.xp.int32),
        data.weights.as_integers(),
    )
    return float(backend.group_quantiles(one_group, x, weights, 1, q)[0])


class RobustLoss(ResidualLoss):
    is_robust, bytes_per_row = True, 56

    def category_responses(self, backend: Backend, data: Dataset) -> Responses:
        # The gradient is the same for all categories that lie far on one side.
        return rank_responses(backend, data)


def pinball_gradient(prediction: Float, target: Float, q: Float) -> Float:
    """0 where the prediction is exact, so that such rows pull neither way."""
    return where(prediction == target, 0.0, where(prediction > target, 1.0 - q, 0.0 - q))


def pinball_loss(prediction: Float, target: Float, q: Float, factor: Float) -> Float:
    return (prediction - target) * factor * pinball_gradient(prediction, target, q)


class PinballLoss(RobustLoss):
    """Its parameters are the quantiles: several of one target, or one for every target."""

    rules, is_scale_free = LossRules(identity, pinball_gradient, unit_hessian, pinball_loss), False

    @classmethod
    def from_state(cls, state: ByName) -> Self:
        if not all(map(QUANTILE.holds, state["parameters"])):
            raise ValueError("a quantile is bad")
        return cls(state["parameters"])

    def _centre(self, backend: Backend, data: Dataset, residual: Array, output: int) -> float:
        return _quantile(backend, data, residual, float(self.parameters[output]))

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        centres, scale = self._centres_and_scale(backend, data)
        return InitialScores(centres, loss_factor=1 / scale, loss_unit=scale)

    def steps(self, backend: Backend, data: Dataset, objective: Objective) -> NewtonSteps:
        return QuantileLineSearch(backend, data, objective)


class AbsoluteError(PinballLoss):
    name, metric, loss_as_metric = "absolute_error", "mae", np.asarray

    @classmethod
    def create(cls, n_outputs: int, options: ByName) -> Self:
        return cls(np.full(n_outputs, 0.5))

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        initial = super().initial_scores(backend, data)
        return initial._replace(loss_unit=2 * initial.loss_unit)


class Quantile(PinballLoss):
    name, predicts_quantiles = "quantile", True
    options: ClassVar = {
        "quantile": QUANTILE | valid.Valid("an ascending list of those", is_quantile_list)
    }

    def __init__(self, parameters: np.ndarray) -> None:
        super().__init__(parameters)
        self.output_names = [f"quantile {q:g}" for q in parameters]
        if parameters[0] != parameters[-1]:
            self.link = SORT  # which never raises the quantiles' summed loss
            alphas = {"quantile_alpha": str(parameters.tolist())}
            self.xgboost_objective = {"name": "reg:quantileerror", "quantile_loss_param": alphas}

    @classmethod
    def create(cls, n_outputs: int, options: ByName) -> Self:
        quantiles = np.asarray(options.get("quantile", 0.5), dtype=np.float64)
        if quantiles.ndim and n_outputs > 1:
            raise ValueError(f"A list for quantile needs a single target; y has {n_outputs}.")
        return cls(np.tile(quantiles, n_outputs))

    def value(self, backend: Backend, raw: Array, data: Dataset) -> Array:
        return super().value(backend, self.link(backend, raw), data)

    def quantile_shifts(self, backend: Backend, raw: Array, data: Dataset) -> np.ndarray:
        # A new row is as likely to fall into any of the n + 1 gaps around n errors.
        errors, margin = data.target - raw, 0.5 / data.n_rows
        wanted = np.clip(self.parameters + (2 * self.parameters - 1) * margin, margin, 1 - margin)
        return np.array(
            [_quantile(backend, data, errors[k, :], q) for k, q in enumerate(wanted.tolist())]
        )


def huber_gradient(prediction: Float, target: Float, delta: Float) -> Float:
    return minimum(maximum(prediction - target, -delta), delta)


def huber_loss(prediction: Float, target: Float, delta: Float, factor: Float) -> Float:
    clipped = huber_gradient(prediction, target, delta) * factor
    return clipped * ((prediction - target) * factor - 0.5 * clipped)


class Huber(RobustLoss):
    """Its parameters are the deltas, which the line search sets to a quantile of the errors."""

    name, metric, adapts_parameters = "huber", "mae", True
    rules = LossRules(identity, huber_gradient, unit_hessian, huber_loss)
    options: ClassVar = {"huber_quantile": QUANTILE}

    def __init__(self, n_outputs: int, quantile: float) -> None:
        super().__init__(np.zeros(n_outputs))
        self.quantile = quantile

    @classmethod
    def create(cls, n_outputs: int, options: ByName) -> Self:
        return cls(n_outputs, float(options.get("huber_quantile", 0.9)))

    def state(self) -> dict[str, object]:
        return super().state() | {"quantile": self.quantile}

    @classmethod
    def from_state(cls, state: ByName) -> Self:
        if not QUANTILE.holds(state.get("quantile")):
            raise ValueError("quantile is bad")
        return cls(len(state["parameters"]), state["quantile"])

    def _centre(self, backend: Backend, data: Dataset, residual: Array, output: int) -> float:
        return _quantile(backend, data, residual, 0.5)

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        centres, scale = self._centres_and_scale(backend, data)
        # In the unit of an outlier, the other rows' gradients would vanish in float32.
        fence = max(Outliers.of(backend, data, k).fence for k in range(self.n_outputs))
        unit = min(scale, MOST_UPSCALING * fence) or scale
        return InitialScores(centres, unit, loss_factor=1 / scale, loss_unit=scale * scale)

    def steps(self, backend: Backend, data: Dataset, objective: Objective) -> NewtonSteps:
        return HuberLineSearch(backend, data, objective, self.quantile)
