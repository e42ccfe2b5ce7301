"""What boosting knows of a loss beyond its pointwise rules: its start, its scale and its link."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.protocol.boosting import Objective
from gpuensemble.backends.rules import losses as rules
from gpuensemble.backends.rules.elementary import exp, log, sigmoid
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.boosting.rows import Rows, of_output
from gpuensemble.data.examples import LARGEST_TARGET
from gpuensemble.objectives.outliers import Tail
from gpuensemble.objectives.steps import HuberSteps, NewtonSteps, QuantileSteps, quantile

# The share at which a class without rows starts.
ABSENT_SHARE = 1e-12
# Passes that match the classes' expected shares to their true ones, given offsets.
SCALING_PASSES = 12
# Under a log link, a row at this quantile of the positive targets has at least that Hessian.
LOW_QUANTILE = 0.05
LEAST_HESSIAN = 1 / 64
# The most by which gradients are scaled up for the sake of small targets.
MOST_UPSCALING = 2.0**40


class Start(NamedTuple):
    """Where a fit begins, and the scale at which it works, so that units do not matter."""

    baseline: np.ndarray  # (n_outputs,): the best constant raw scores
    gradient_scale: float = 1.0  # the engine sees gradients, steps and penalties divided by this
    divisor: float = 1.0  # the loss is divided by this before the penalties are added
    loss_factor: float = 1.0  # as in `Objective`
    loss_unit: float = 1.0  # turns the rule's value, at that factor, into the reported loss


class BoostingLoss:
    """A loss with one or several raw scores a row."""

    metric = "loss"  # the name of its default metric
    is_softmax = False

    def __init__(self, parameters: np.ndarray) -> None:
        self.parameters = parameters  # of each output, for the rule
        self.n_outputs = len(parameters)

    @property
    def rule(self) -> rules.Loss:
        raise NotImplementedError

    @property
    def max_step(self) -> float:
        return math.inf

    @property
    def gives_shares(self) -> bool:
        """Whether the raw scores are the plain log odds of one target's classes."""
        return self.is_softmax or (type(self) is BinaryLogLoss and self.n_outputs == 1)

    def is_like(self, other: "BoostingLoss") -> bool:
        """Whether the raw scores of the two mean the same."""
        return type(self) is type(other) and np.array_equal(self.parameters, other.parameters)

    def check(self, backend: Backend, rows: Rows, name: str) -> None:
        """Refuse a target for which the loss is not defined."""

    def start(self, backend: Backend, rows: Rows) -> Start:
        raise NotImplementedError

    def steps(self, backend: Backend, rows: Rows, objective: Objective) -> NewtonSteps:
        return NewtonSteps(backend, rows, objective)

    def predict(self, backend: Backend, raw: Array) -> Array:
        """Quantities or probabilities, of the shape of `raw`."""
        return raw

    def deferred_mean(self, backend: Backend, raw: Array, rows: Rows) -> Deferred[float]:
        """The mean loss, for a loss whose default metric is "loss"."""
        raise NotImplementedError

    def mean(self, backend: Backend, raw: Array, rows: Rows) -> float:
        return self.deferred_mean(backend, raw, rows)()

    def _mean_value(self, backend: Backend, prediction: Array, rows: Rows) -> Deferred[float]:
        at = prediction, to_float(rows.target), backend.from_host(self.parameters[:, None])
        means = rows.weights.deferred_means(backend, self.rule.value(*at, 1.0))
        return lambda: math.fsum(means()) / self.n_outputs


def pointwise(backend: Backend, rule: Callable[[Any], Any], x: Array) -> Array:
    xp = backend.xp
    return xp.reshape(backend.map(rule, xp.reshape(x, (-1,))), x.shape)


class _Location(BoostingLoss):
    """A loss of the residual."""

    def _residuals(self, backend: Backend, rows: Rows) -> list[Array]:
        residual = rows.target if rows.offset is None else rows.target - rows.offset
        return [of_output(residual, output) for output in range(self.n_outputs)]

    def _centre(self, backend: Backend, rows: Rows, residual: Array, output: int) -> float:
        return rows.weights.mean(residual)

    def _centres_and_scale(self, backend: Backend, rows: Rows) -> tuple[np.ndarray, float]:
        centres, scale = [], 1 / LARGEST_TARGET
        for output, residual in enumerate(self._residuals(backend, rows)):
            low, high = float(backend.xp.min(residual)), float(backend.xp.max(residual))
            if max(-low, high) > LARGEST_TARGET:
                raise ValueError(f"y - offset has values beyond ±{LARGEST_TARGET:g}. Rescale it.")
            centres.append(min(max(self._centre(backend, rows, residual, output), low), high))
            scale = max(scale, high - centres[-1], centres[-1] - low)
        return np.array(centres), scale


class SquaredError(_Location):
    rule, metric = rules.SQUARED_ERROR, "rmse"

    def start(self, backend: Backend, rows: Rows) -> Start:
        centres, scale = self._centres_and_scale(backend, rows)
        return Start(centres, scale, loss_factor=1 / scale, loss_unit=2 * scale * scale)


class Huber(_Location):
    """Its parameters are the deltas, which `HuberSteps` sets."""

    rule, metric = rules.HUBER, "mae"

    def __init__(self, n_outputs: int, level: float) -> None:
        super().__init__(np.zeros(n_outputs))
        self.level = level

    def _centre(self, backend: Backend, rows: Rows, residual: Array, output: int) -> float:
        return quantile(backend, residual, rows.weights.as_integers(), 0.5)

    def start(self, backend: Backend, rows: Rows) -> Start:
        centres, scale = self._centres_and_scale(backend, rows)
        # In the unit of a wild target, the others' gradients would vanish in float32.
        fence = max(Tail.of(backend, rows, output).fence for output in range(self.n_outputs))
        unit = min(scale, MOST_UPSCALING * fence) or scale
        return Start(centres, unit, loss_factor=1 / scale, loss_unit=scale * scale)

    def steps(self, backend: Backend, rows: Rows, objective: Objective) -> NewtonSteps:
        return HuberSteps(backend, rows, objective, self.level)


class Quantile(_Location):
    """The pinball loss. Its parameters are the levels: of one target, or one for every target."""

    rule = rules.PINBALL

    def _centre(self, backend: Backend, rows: Rows, residual: Array, output: int) -> float:
        level = float(self.parameters[output])
        return quantile(backend, residual, rows.weights.as_integers(), level)

    def start(self, backend: Backend, rows: Rows) -> Start:
        centres, scale = self._centres_and_scale(backend, rows)
        return Start(centres, loss_factor=1 / scale, loss_unit=scale)

    def steps(self, backend: Backend, rows: Rows, objective: Objective) -> NewtonSteps:
        return QuantileSteps(backend, rows, objective)

    def shifts(self, backend: Backend, raw: Array, rows: Rows) -> np.ndarray:
        """By output, what to add to these held-out scores for new rows to get their level."""
        errors, weights = rows.target - raw, rows.weights.as_integers()
        # A new row is as likely to fall into any of the n + 1 gaps around n errors.
        margin = 0.5 / rows.n_rows
        levels = np.clip(self.parameters + (2 * self.parameters - 1) * margin, margin, 1 - margin)
        return np.array(
            [quantile(backend, errors[k, :], weights, q) for k, q in enumerate(levels.tolist())]
        )

    @property
    def has_several_levels(self) -> bool:
        return self.parameters[0] != self.parameters[-1]

    def predict(self, backend: Backend, raw: Array) -> Array:
        # Sorting keeps the quantiles from crossing, and never raises their summed loss.
        return backend.xp.sort(raw, axis=0) if self.has_several_levels else raw

    def deferred_mean(self, backend: Backend, raw: Array, rows: Rows) -> Deferred[float]:
        return self._mean_value(backend, self.predict(backend, raw), rows)


class AbsoluteError(Quantile):
    metric = "mae"

    def start(self, backend: Backend, rows: Rows) -> Start:
        start = super().start(backend, rows)
        return start._replace(loss_unit=2 * start.loss_unit)


class Deviance(BoostingLoss):
    """Tweedie's family under the log link. Its parameter is the power: 1 Poisson, 2 gamma."""

    @property
    def max_step(self) -> float:
        # The Hessian can be next to nothing where the prediction is far off. At the default power
        # no Newton step exceeds 2, and a lower limit would only slow the way to a distant mean.
        return 1.0 if self.power == 1.0 else 2.0

    @property
    def power(self) -> float:
        return float(self.parameters[0])

    @property
    def rule(self) -> rules.Loss:
        return {1.0: rules.POISSON, 2.0: rules.GAMMA}.get(self.power, rules.TWEEDIE)

    def check(self, backend: Backend, rows: Rows, name: str) -> None:
        smallest = float(backend.xp.min(rows.target))
        if self.power == 2.0 and smallest <= 0.0:
            raise ValueError(f"The gamma loss needs {name} > 0; it has {smallest:g}.")
        if smallest < 0.0:
            raise ValueError(f"Poisson and Tweedie losses need {name} >= 0; it has {smallest:g}.")
        if name == "y" and rows.means(rows.target).min() == 0.0:
            raise ValueError("y is all zero, so its mean has no logarithm.")

    def start(self, backend: Backend, rows: Rows) -> Start:
        means = rows.means(rows.target)
        ratio = means
        if rows.offset is not None:
            observed = rows.target * pointwise(backend, exp, (1.0 - self.power) * rows.offset)
            expected = pointwise(backend, exp, (2.0 - self.power) * rows.offset)
            ratio = rows.means(observed) / rows.means(expected)
        # A row at the mean gets a Hessian of 1, unless the penalties would drown small targets.
        lows = [self._low_target(backend, rows, output) for output in range(self.n_outputs)]
        sizes, low_sizes = exp(
            (2.0 - self.power) * rules.safe_log(np.array([means, lows]))
        ).tolist()
        divisor = min(*sizes, max(min(low_sizes) / LEAST_HESSIAN, min(sizes) / MOST_UPSCALING))
        return Start(rules.safe_log(ratio), 1.0, divisor, 1 / max(sizes), 2 * max(sizes))

    def spans_scales(self, backend: Backend, rows: Rows) -> bool:
        """Whether many targets are a tiny share of their mean."""
        means = enumerate(rows.means(rows.target).tolist())
        return any(self._low_target(backend, rows, k) < LEAST_HESSIAN * mean for k, mean in means)

    def _low_target(self, backend: Backend, rows: Rows, output: int) -> float:
        """A low quantile of the positive targets; 0 if there is none."""
        target, weights = rows.target[output, :], rows.weights.as_integers()
        groups = -backend.xp.astype(target == 0.0, backend.xp.int32)
        return float(backend.group_quantiles(groups, target, weights, 1, LOW_QUANTILE)[0])

    def predict(self, backend: Backend, raw: Array) -> Array:
        return pointwise(backend, exp, raw)

    def deferred_mean(self, backend: Backend, raw: Array, rows: Rows) -> Deferred[float]:
        prediction = self.predict(backend, raw) if self.rule.inverse_link is exp else raw
        half = self._mean_value(backend, prediction, rows)
        return lambda: 2 * half()


def class_totals(backend: Backend, labels: Array, weights: Array | None, n: int) -> np.ndarray:
    """The int64 weight of each of n classes."""
    xp = backend.xp
    weights = xp.ones_like(labels, dtype=xp.int64) if weights is None else weights
    return backend.group_sums(xp.astype(labels, xp.int32), weights, n)


def _log_odds(share: np.ndarray) -> np.ndarray:
    return log(np.maximum(share, ABSENT_SHARE) / np.maximum(1.0 - share, ABSENT_SHARE))


class BinaryLogLoss(BoostingLoss):
    """For one label or several: each raw score is the log odds of its own."""

    rule, metric = rules.BINARY_LOG_LOSS, "log_loss"

    def log_odds(self, raw: Array) -> Array:
        return raw

    def _logits(self, share: np.ndarray) -> np.ndarray:
        return _log_odds(share)

    def _shares(self, backend: Backend, rows: Rows) -> np.ndarray:
        weights = rows.weights.as_integers()
        labels = (rows.target[k, :] for k in range(self.n_outputs))
        totals = np.array([class_totals(backend, label, weights, 2) for label in labels])
        return totals[:, 1] / totals.sum(axis=1)

    def start(self, backend: Backend, rows: Rows) -> Start:
        baseline = wanted = self._logits(self._shares(backend, rows))
        for _ in range(0 if rows.offset is None else SCALING_PASSES):
            raw = backend.from_host(baseline[:, None]) + rows.offset
            baseline = baseline + wanted - self._logits(rows.means(self.predict(backend, raw)))
        return Start(baseline)

    def predict(self, backend: Backend, raw: Array) -> Array:
        return pointwise(backend, sigmoid, self.log_odds(raw))


class Exponential(BinaryLogLoss):
    """AdaBoost's loss, whose raw score is half the log odds."""

    rule, metric = rules.EXPONENTIAL, "loss"

    def log_odds(self, raw: Array) -> Array:
        return 2.0 * raw

    def _logits(self, share: np.ndarray) -> np.ndarray:
        return _log_odds(share) / 2

    def deferred_mean(self, backend: Backend, raw: Array, rows: Rows) -> Deferred[float]:
        return self._mean_value(backend, raw, rows)


class MulticlassLogLoss(BinaryLogLoss):
    rule, is_softmax = rules.MULTICLASS_LOG_LOSS, True

    def _logits(self, share: np.ndarray) -> np.ndarray:
        return log(np.maximum(share, ABSENT_SHARE))

    def _shares(self, backend: Backend, rows: Rows) -> np.ndarray:
        weights = rows.weights.as_integers()
        totals = class_totals(backend, to_int(rows.target[0, :]), weights, self.n_outputs)
        return totals / totals.sum()

    def start(self, backend: Backend, rows: Rows) -> Start:
        # The outputs' values add up to one loss, where those of other losses are averaged.
        return super().start(backend, rows)._replace(loss_unit=self.n_outputs)

    def predict(self, backend: Backend, raw: Array) -> Array:
        return backend.softmax(raw)
