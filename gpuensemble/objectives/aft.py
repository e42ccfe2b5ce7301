"""Accelerated failure time: the logarithm of the time is the raw score plus a scaled error.

The loss is the negative log-likelihood of the standardised error, which no unit of time changes.
Its derivatives are multiplied by the squared scale, so that a row's Hessian is about 1.
"""

import math
from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.rules.elementary import exp, log
from gpuensemble.backends.rules.losses import MIN_HESSIAN, safe_log
from gpuensemble.backends.rules.ops import maximum, minimum, to_float, where
from gpuensemble.backends.rules.survival import IntervalLoss, Terms
from gpuensemble.base import parameters as valid
from gpuensemble.data.categories.responses import Response
from gpuensemble.data.censoring import Times
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import ByName, InitialScores
from gpuensemble.objectives.distributions import DISTRIBUTIONS, Tail
from gpuensemble.objectives.survival import SurvivalLoss, deferred_total, saved_vector

Errors = Callable[[Float, Float], Tail]

# The logarithm of an open bound, and the standardised error that stands for it.
OPEN, FARTHEST = 1e30, 1e6
# A narrower interval, in units of the scale, counts as its middle. Its mass would cancel.
NARROW = 1e-4
# Those that may be given, and those that may be estimated.
SCALES, LEAST_SCALE, LARGEST_SCALE = valid.number("[]", 1e-6, 1e6), 1e-3, 100.0
# In the logarithm of the scale: the spacing of finite differences, and the longest step.
SPACING, LONGEST_STEP = 0.1, 0.7
N_DEFAULT_TIMES = 100


def standardise(bound: Float, raw: Float, scale: Float) -> Float:
    return minimum(maximum((bound - raw) * (1.0 / scale), -FARTHEST), FARTHEST)


def right_censored(errors: Errors, raw: Float, lower: Float, upper: Float, scale: Float) -> Terms:
    """For times that are exact or have no upper bound."""
    z = standardise(lower, raw, scale)
    at = errors(z, 0.0 * z + 1.0)
    is_exact = upper < OPEN
    slope = where(is_exact, at.slope, at.hazard)
    curvature = where(is_exact, at.curvature, at.hazard * (at.hazard - at.slope))
    value = where(is_exact, at.log_density, at.log_mass)
    return Terms(-value, -scale * slope, maximum(curvature, MIN_HESSIAN))


def any_censored(errors: Errors, raw: Float, lower: Float, upper: Float, scale: Float) -> Terms:
    """An interval's mass is the difference of two tails, on the side where they are smaller."""
    low = standardise(lower, raw, scale)
    high = standardise(upper, raw, scale)
    side = where(low + high > 0.0, 1.0, -1.0)
    is_point = high - low < NARROW
    near = errors(where(is_point, 0.5 * (low + high), where(side > 0.0, low, high)), side)
    far = errors(where(side > 0.0, high, low), side)
    gap = far.log_mass - near.log_mass
    ratio = where(is_point | (gap < -100.0), 0.0, exp(maximum(gap, -100.0)))
    kept = maximum(1.0 - ratio, MIN_HESSIAN)
    # The densities at the two bounds, over the mass between them.
    at_near = near.hazard / kept
    at_far = far.hazard * ratio / kept
    slope = side * (at_near - at_far)
    curvature = slope * slope - side * (near.slope * at_near - far.slope * at_far)
    factor = safe_log(where(is_point, where(high > low, high - low, 1.0), kept))
    value = where(is_point, near.log_density, near.log_mass) + factor
    hessian = maximum(where(is_point, near.curvature, curvature), MIN_HESSIAN)
    return Terms(-value, -scale * where(is_point, near.slope, slope), hessian)


class CensoredErrors:
    """The likelihood, and the constant and the scale that maximise it."""

    def __init__(self, backend: Backend, data: Dataset, errors: Errors, scale: float) -> None:
        xp, times = backend.xp, Times.of(data.target)
        lower, upper = backend.map(safe_log, times.lower), backend.map(safe_log, times.upper)
        lower = xp.where(times.lower > 0.0, lower, -OPEN)[None, :]
        upper = xp.where(times.event == 1.0, upper, OPEN)[None, :]
        rule = right_censored if xp.all(times.lower == times.upper) else any_censored
        self.backend, self.data = backend, data
        self.loss = IntervalLoss(rule, errors, scale, lower, upper)
        self.weights = None if (whole := data.weights.integers) is None else to_float(whole)
        self.total_weight = data.n_rows if whole is None else int(xp.sum(whole))

    def _mean(self, x: Array) -> Deferred[float]:
        """Of an array (1, n_rows), which is spent."""
        terms = x[0, :] if self.weights is None else x[0, :] * self.weights
        total, weight = deferred_total(self.backend, terms), self.total_weight
        return lambda: total() / weight

    def _terms(self, raw: Array, scale: float, out: tuple[Array, Array] | None = None) -> Terms:
        empty = self.backend.xp.empty_like
        terms = Terms(empty(raw), *(out or (empty(raw), empty(raw))))
        self.backend.interval_terms(self.loss._replace(scale=scale), raw, terms)
        return terms

    def __call__(self, raw: Array, out: tuple[Array, Array] | None = None) -> Deferred[float]:
        return self._mean(self._terms(raw, self.loss.scale, out).value)

    def _raw(self, constant: float) -> Array:
        offset = self.data.offset
        return (
            self.backend.xp.full_like(self.loss.lower, constant)
            if offset is None
            else offset + constant
        )

    def _residuals(self) -> Array:
        """The logarithm of each row's last known time, less its offset."""
        _, _, _, lower, upper = self.loss
        known = self.backend.xp.where(upper < OPEN, upper, lower)
        known = self.backend.xp.where(known > -OPEN, known, self.backend.xp.max(known))
        return known - self._raw(0.0)

    def spread(self) -> float:
        """The residuals' standard deviation, from which to look for the scale."""
        errors = self._residuals() - self._mean(self._residuals())()
        return math.sqrt(self._mean(errors * errors)())

    def best_constant(self, scale: float) -> float:
        from scipy.optimize import brentq

        slopes: dict[float, float] = {}

        def slope(constant: float) -> float:
            if constant not in slopes:
                slopes[constant] = self._mean(self._terms(self._raw(constant), scale).gradient)()
            return slopes[constant]

        residuals = self._residuals()
        highest, near = float(self.backend.xp.max(residuals)), self._mean(residuals)()
        step = -math.copysign(scale, slope(near))
        while slope(near + step) * step < 0.0 and abs(step) < FARTHEST * scale:
            near, step = near + step, 2 * step
        if slope(near + step) * step >= 0.0:
            near = brentq(slope, near, near + step, xtol=scale * 2.0**-20, disp=False)
        # Rounded, so that the last bits of the sums do not reach the model.
        unit = math.ldexp(1.0, math.frexp(scale)[1] - 16)
        return highest + round((near - highest) / unit) * unit

    def best_scale(self, scale: float, constant: float | None = None) -> float:
        """By Newton's method on the profile likelihood, from that start, to three digits."""
        n_exact = self._mean(to_float(self.loss.lower == self.loss.upper))()

        def profile(constant: float, log_scale: float) -> tuple[float, float]:
            """The least loss at that scale, and the step of the constant that leads to it."""
            own = float(exp(log_scale))
            means = list(map(self._mean, self._terms(self._raw(constant), own)))
            value, gradient, hessian = (mean() for mean in means)
            step = -gradient / hessian
            return value + n_exact * log_scale + 0.5 * step * gradient / (own * own), step

        low, high = float(log(LEAST_SCALE)), float(log(LARGEST_SCALE))
        at = min(max(float(safe_log(scale)), low), high)
        for _ in range(30):
            scale = float(exp(at))
            if constant is None or abs((middle := profile(constant, at))[1]) > 0.3 * scale:
                middle = profile(constant := self.best_constant(scale), at)
            below, above = profile(constant, at - SPACING), profile(constant, at + SPACING)
            slope = (above[0] - below[0]) / (2 * SPACING)
            curvature = (above[0] - 2 * middle[0] + below[0]) / (SPACING * SPACING)
            step = -slope / max(curvature, abs(slope) / LONGEST_STEP, 1e-3)
            step = min(max(at + step, low), high) - at
            at += step
            constant += middle[1] + step * (above[1] - below[1]) / (2 * SPACING)
            if abs(step) < SPACING:
                break
        return float(f"{exp(at):.3g}")


class AcceleratedFailureTime(SurvivalLoss):
    """Its parameter is the scale."""

    name, risk_sign = "aft", -1.0
    options: ClassVar = {"aft_distribution": valid.one_of(*DISTRIBUTIONS), "aft_scale": SCALES}

    def __init__(self, parameters: np.ndarray, distribution: str) -> None:
        super().__init__(parameters)
        self.scale, self.distribution = float(parameters[0]), distribution
        self.errors = DISTRIBUTIONS[distribution]
        if distribution != "normal":  # the others have a tail with next to no Hessian
            self.max_step = max(2.0, 1.0 / self.scale)
        own = {
            "aft_loss_distribution": distribution,
            "aft_loss_distribution_scale": str(self.scale),
        }
        self.xgboost_objective = {"name": "survival:aft", "aft_loss_param": own}

    @classmethod
    def create(cls, n_outputs: int, options: ByName) -> Self:
        scale = np.array([float(options.get("aft_scale", 1.0))])
        return cls(scale, options.get("aft_distribution", "normal"))

    def with_scale(self, scale: float) -> Self:
        return type(self)(np.array([scale]), self.distribution)

    def is_like(self, other: object) -> bool:
        is_same_kind = isinstance(other, AcceleratedFailureTime) and self.errors is other.errors
        return is_same_kind and self.scale == getattr(other, "scale", None)

    def check(self, backend: Backend, data: Dataset, name: str) -> None:
        super().check(backend, data, name)
        if not backend.xp.any(Times.of(data.target).lower > 0.0):
            raise ValueError(f"Every time in {name} is left-censored: all lower bounds are 0.")

    def likelihood(self, backend: Backend, data: Dataset) -> CensoredErrors:
        return CensoredErrors(backend, data, self.errors, self.scale)

    def without_features(self, backend: Backend, data: Dataset) -> Self:
        """With the scale that suits a constant raw score."""
        likelihood = self.likelihood(backend, data)
        return self.with_scale(likelihood.best_scale(likelihood.spread() or 1.0))

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        constant = self.likelihood(backend, data).best_constant(self.scale)
        return InitialScores(np.array([constant]), gradient_scale=self.scale)

    def _response(self, backend: Backend, data: Dataset) -> Response:
        return SurvivalLoss._response(self.without_features(backend, data), backend, data)

    def fitted(
        self, backend: Backend, data: Dataset, raw: Callable[[], Array], n_rounds: int
    ) -> Self:
        times, loss = Times.of(data.target), self.with_scale(self.scale)
        distinct = np.unique(backend.to_host(times.upper[times.event == 1.0]))
        places = np.arange(N_DEFAULT_TIMES) * (len(distinct) - 1) // (N_DEFAULT_TIMES - 1)
        loss.times = distinct[np.unique(places)]
        return loss

    def survival(self, backend: Backend, raw: Array, times: np.ndarray) -> Array:
        """The loss of a time that is censored there is its cumulative hazard."""
        xp = backend.xp
        logs = np.where(times > 0.0, np.where(times < np.inf, safe_log(times), OPEN), -OPEN)
        errors = xp.reshape(backend.from_host(logs) - raw.T, (1, -1))
        loss = IntervalLoss(
            right_censored, self.errors, self.scale, errors, xp.full_like(errors, OPEN)
        )
        terms = Terms(*(xp.empty_like(errors) for _ in Terms._fields))
        backend.interval_terms(loss, xp.zeros_like(errors), terms)
        hazards = terms.value[0, :]
        survival = xp.where(hazards < 700.0, backend.map(exp, -hazards), 0.0)
        return xp.reshape(survival, (raw.shape[1], len(times)))

    def state(self) -> dict[str, object]:
        return super().state() | {"distribution": self.distribution, "times": self.times}

    @classmethod
    def from_state(cls, state: ByName) -> Self:
        scales, distribution = state["parameters"], state.get("distribution")
        is_known = cls.options["aft_distribution"].holds(distribution)
        if not is_known or len(scales) != 1 or not SCALES.holds(scales[0]):
            raise ValueError("the distribution of the errors is bad")
        loss = cls(scales, str(distribution))
        if len(state.get("times", [0.0])):  # an imported model has none
            loss.times = saved_vector(state, "times")
        return loss
