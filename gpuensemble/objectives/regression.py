"""Squared error, and what the losses of a residual share."""

import numpy as np

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.losses import LossRules, identity, residual, unit_hessian
from gpuensemble.data.categories.responses import Responses, clipped
from gpuensemble.data.dataset import LARGEST_TARGET, Dataset
from gpuensemble.objectives.base import BaseLoss, InitialScores, residual_of


class ResidualLoss(BaseLoss):
    """A function of the target less the raw score."""

    def _centre(self, backend: Backend, data: Dataset, residual: Array, output: int) -> float:
        return data.weights.mean(residual)

    def _centres_and_scale(self, backend: Backend, data: Dataset) -> tuple[np.ndarray, float]:
        """Each output's best constant, and the largest distance from those."""
        centres, scale = [], 1 / LARGEST_TARGET
        for output in range(self.n_outputs):
            values = residual_of(data, output)
            low, high = float(backend.xp.min(values)), float(backend.xp.max(values))
            if max(-low, high) > LARGEST_TARGET:
                raise ValueError(f"y - offset has values beyond ±{LARGEST_TARGET:g}. Rescale it.")
            centres.append(min(max(self._centre(backend, data, values, output), low), high))
            scale = max(scale, high - centres[-1], centres[-1] - low)
        return np.array(centres), scale


def half_square(prediction: Float, target: Float, parameter: Float, factor: Float) -> Float:
    error = (prediction - target) * factor
    return 0.5 * error * error


class SquaredError(ResidualLoss):
    name, metric, loss_as_metric = "squared_error", "rmse", np.sqrt
    rules = LossRules(identity, residual, unit_hessian, half_square)

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        centres, scale = self._centres_and_scale(backend, data)
        return InitialScores(centres, scale, loss_factor=1 / scale, loss_unit=2 * scale * scale)

    def category_responses(self, backend: Backend, data: Dataset) -> Responses:
        return [
            lambda k=k: clipped(backend, residual_of(data, k), data.weights)
            for k in range(self.n_outputs)
        ]
