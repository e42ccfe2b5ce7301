"""The log loss, for two classes, labels or many classes, and AdaBoost's exponential loss."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.elementary import exp, log, sigmoid
from gpuensemble.backends.rules.losses import MIN_HESSIAN, LossRules, identity, residual, safe_log
from gpuensemble.backends.rules.ops import maximum, to_float, to_int, where
from gpuensemble.data.categories.responses import Response, Responses
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.links import Link
from gpuensemble.objectives.base import BaseLoss, InitialScores, of_output

# The probability at which a class without rows starts.
ABSENT_PRIOR = 1e-12
# Passes that match the classes' mean probabilities to their priors, given offsets.
SCALING_PASSES = 12


def class_totals(backend: Backend, labels: Array, weights: Array | None, n: int) -> np.ndarray:
    """The int64 weight of each of n classes."""
    xp = backend.xp
    weights = xp.ones_like(labels, dtype=xp.int64) if weights is None else weights
    return backend.group_sums(xp.astype(labels, xp.int32), weights, n)


def binary_hessian(probability: Float, target: Float, parameter: Float) -> Float:
    return maximum(probability * (1.0 - probability), MIN_HESSIAN)


def binary_log_loss(probability: Float, target: Float, parameter: Float, factor: Float) -> Float:
    return -log(maximum(where(target > 0.5, probability, 1.0 - probability), MIN_HESSIAN))


class BinaryLogLoss(BaseLoss):
    """For one label or several: each raw score is the log odds of its own."""

    name, task, metric = "log_loss", "binary", "log_loss"
    loss_as_metric: Callable[..., np.ndarray] | None = np.asarray
    rules, is_scale_free = LossRules(sigmoid, residual, binary_hessian, binary_log_loss), False

    def _priors(self, backend: Backend, data: Dataset) -> np.ndarray:
        weights = data.weights.as_integers()
        labels = (data.target[k, :] for k in range(self.n_outputs))
        totals = np.array([class_totals(backend, label, weights, 2) for label in labels])
        return totals[:, 1] / totals.sum(axis=1)

    def _raw_of(self, p: np.ndarray) -> np.ndarray:
        odds = np.maximum(p, ABSENT_PRIOR) / np.maximum(1.0 - p, ABSENT_PRIOR)
        return log(odds) / self.link.scale

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        baseline = wanted = self._raw_of(self._priors(backend, data))
        for _ in range(0 if data.offset is None else SCALING_PASSES):
            raw = backend.from_host(baseline[:, None]) + data.offset
            baseline = baseline + wanted - self._raw_of(data.means(self.link(backend, raw)))
        # The classes' values add up to one loss, where those of labels are averaged.
        return InitialScores(baseline, loss_unit=self.n_outputs if self.is_softmax else 1.0)

    def category_responses(self, backend: Backend, data: Dataset) -> Responses:
        xp, probabilities = backend.xp, self.link(backend, self._initial_raw(backend, data))

        def response(output: int) -> Response:
            target = of_output(data.target, output)
            target = to_float(target == output if self.is_softmax else target)
            p = xp.broadcast_to(probabilities[output, :], target.shape)
            return Response(target - p, xp.maximum(p * (1.0 - p), MIN_HESSIAN))

        return [partial(response, output) for output in range(self.n_outputs)]


def softmax_hessian(probability: Float, target: Float, parameter: Float) -> Float:
    """Twice the Hessian's diagonal bounds the whole Hessian, so all classes can step at once."""
    return 2.0 * binary_hessian(probability, target, parameter)


def softmax_loss(probability: Float, target: Float, parameter: Float, factor: Float) -> Float:
    return -target * safe_log(probability)


class MulticlassLogLoss(BinaryLogLoss):
    name, task = "log_loss", "multiclass"
    rules = LossRules(None, residual, softmax_hessian, softmax_loss)

    @classmethod
    def saved_name(cls) -> str:
        return "softmax"

    def _priors(self, backend: Backend, data: Dataset) -> np.ndarray:
        weights = data.weights.as_integers()
        totals = class_totals(backend, to_int(data.target[0, :]), weights, self.n_outputs)
        return totals / totals.sum()

    def _raw_of(self, p: np.ndarray) -> np.ndarray:
        return log(np.maximum(p, ABSENT_PRIOR))


def exponential_hessian(raw: Float, target: Float, parameter: Float) -> Float:
    return exp((1.0 - 2.0 * target) * raw)


def exponential_gradient(raw: Float, target: Float, parameter: Float) -> Float:
    return (1.0 - 2.0 * target) * exponential_hessian(raw, target, parameter)


def exponential_loss(raw: Float, target: Float, parameter: Float, factor: Float) -> Float:
    return exponential_hessian(raw, target, parameter)


class Exponential(BinaryLogLoss):
    """AdaBoost's loss, which is its own second derivative. The raw score is half the log odds."""

    name, metric, loss_as_metric = "exponential", "loss", None
    rules = LossRules(identity, exponential_gradient, exponential_hessian, exponential_loss)
    link = Link("sigmoid", sigmoid, scale=2.0)
