"""Cox's proportional hazards. The raw score is the logarithm of a row's hazard ratio.

Tied times follow Breslow: all events at a time have the same risk set. The gradient is then a row's
expected events less its own, and the former bound the Hessian, as in a Poisson regression.
"""

from collections.abc import Callable
from typing import Self

import numpy as np

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.rules.elementary import exp, log
from gpuensemble.backends.rules.ops import maximum, to_float, to_int, where
from gpuensemble.data.censoring import Times
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.links import pointwise
from gpuensemble.objectives.base import ByName, InitialScores
from gpuensemble.objectives.survival import (
    SurvivalLoss,
    deferred_total,
    integer_weights,
    saved_vector,
)

# Raw scores count down to this far below the highest, so that no sum of reciprocals overflows.
SCORE_RANGE = 600.0
# Beyond this many event times, the baseline keeps one wherever its logarithm has risen by a step.
# No survival probability then errs by more than the step over e, which is less than 0.001.
MOST_EXACT_TIMES, LOG_STEP = 4096, 1 / 400


def relative_risk(below_highest: Float) -> Float:
    return exp(maximum(below_highest, -SCORE_RANGE))


def survival_at(log_hazard: Float) -> Float:
    """Of the logarithm of the cumulative hazard."""
    hazard = exp(log_hazard)
    return where(hazard < 700.0, exp(-hazard), 0.0)


class RiskSets:
    """The partial likelihood. Rows are put latest first, so that each risk set is a prefix."""

    def __init__(self, backend: Backend, data: Dataset) -> None:
        xp, (event, time, _) = backend.xp, Times.of(data.target)
        self.backend, self.event, self.order = backend, event, xp.argsort(-time, stable=True)
        ordered, weights = xp.take(time, self.order), integer_weights(backend, data)
        by_time, event_weights = xp.take(weights, self.order), weights * to_int(event)
        is_last = xp.concat([ordered[1:] != ordered[:-1], ordered[:1] >= 0.0])
        (ends,) = xp.nonzero(is_last)
        n_events = xp.take(xp.cumulative_sum(xp.take(event_weights, self.order)), ends)
        n_events = xp.concat([n_events[:1], n_events[1:] - n_events[:-1]])
        # By distinct time of events, from the earliest: its set's last row, and its events.
        earliest_first = xp.flip(xp.nonzero(n_events)[0])
        self.ends, self.n_events = xp.take(ends, earliest_first), xp.take(n_events, earliest_first)
        self.times, self.n_events = xp.take(ordered, self.ends), to_float(self.n_events)
        self.n_passed = xp.searchsorted(self.times, time, side="right")  # by row, of those times
        at_risk = xp.cumulative_sum(by_time)
        self.weights = None if data.weights.integers is None else to_float(by_time)
        self.event_weights, self.total_weight = to_float(event_weights), int(at_risk[-1])
        # The loss is 1 an event where all risks are equal, however many rows there are.
        logs = backend.map(log, to_float(xp.take(at_risk, self.ends)))
        self.constant = deferred_total(backend, self.n_events * (1.0 - logs))

    def _sums(self, scores: Array) -> tuple[Array, Array]:
        """Each row's risk, and each risk set's sum. The highest score is 0."""
        backend, risks = self.backend, self.backend.map(relative_risk, scores)
        running = backend.xp.take(risks, self.order)
        if self.weights is not None:
            running *= self.weights
        backend.accumulate(running)
        return risks, backend.xp.take(running, self.ends)

    def _hazards(self, sums: Array) -> Array:
        """Breslow's cumulative hazard before the first event time, and at each."""
        xp = self.backend.xp
        hazards = xp.concat([xp.zeros_like(sums[:1]), self.n_events / sums])
        self.backend.accumulate(hazards)
        return hazards

    def baseline(self, raw: Array) -> tuple[np.ndarray, float]:
        """The cumulative hazard at each of `times`, and the raw score that has it."""
        highest = float(self.backend.xp.max(raw))
        hazards = self.backend.to_host(self._hazards(self._sums(raw[0, :] - highest)[1]))
        return np.maximum.accumulate(hazards[1:]), highest

    def __call__(self, raw: Array, out: tuple[Array, Array] | None = None) -> Deferred[float]:
        backend, scores = self.backend, raw[0, :] - self.backend.xp.max(raw)
        risks, sums = self._sums(scores)
        if out is not None:
            gradients, hessians = out
            risks *= backend.xp.take(self._hazards(sums), self.n_passed)
            hessians[0, :] = risks
            risks -= self.event
            gradients[0, :] = risks
        logs = backend.map(log, sums)
        logs *= self.n_events
        scores *= self.event_weights
        of_sets, own = deferred_total(backend, logs), deferred_total(backend, scores)
        constant, total_weight = self.constant, self.total_weight  # so that it keeps no arrays
        return lambda: (of_sets() - own() + constant()) / total_weight


class Cox(SurvivalLoss):
    name, risk_sign = "cox", 1.0
    # An early event has next to no Hessian.
    max_step = 2.0
    xgboost_objective: dict[str, object] | None = {"name": "survival:cox"}  # noqa: RUF012
    hazards, score = np.zeros(0), 0.0  # the cumulative hazard at `times`, of that raw score
    n_rounds = 0  # of the model that they belong to

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        return InitialScores(np.zeros(1))  # only ratios of risks count

    def likelihood(self, backend: Backend, data: Dataset) -> RiskSets:
        return RiskSets(backend, data)

    def fitted(
        self, backend: Backend, data: Dataset, raw: Callable[[], Array], n_rounds: int
    ) -> "Cox":
        sets, loss = RiskSets(backend, data), Cox(self.parameters)
        times, (hazards, loss.score) = backend.to_host(sets.times), sets.baseline(raw())
        is_kept = np.ones(len(times), dtype=np.bool_)
        if len(times) > MOST_EXACT_TIMES:
            is_kept[1:-1] = np.diff(log(hazards[:-1]) // LOG_STEP) > 0.0
        loss.times, loss.hazards, loss.n_rounds = times[is_kept], hazards[is_kept], n_rounds
        return loss

    def survival(self, backend: Backend, raw: Array, times: np.ndarray) -> Array:
        n_passed = np.searchsorted(self.times, times, side="right")
        logs = np.where(n_passed > 0, log(self.hazards[n_passed - 1]) - self.score, -np.inf)
        return pointwise(backend, survival_at, raw.T + backend.from_host(logs))

    def state(self) -> dict[str, object]:
        names = "times", "hazards", "score", "n_rounds"
        return super().state() | {name: getattr(self, name) for name in names}

    @classmethod
    def from_state(cls, state: ByName) -> Self:
        loss, score = cls(state["parameters"]), state.get("score")
        loss.times, loss.hazards = saved_vector(state, "times"), saved_vector(state, "hazards")
        is_sound = loss.n_outputs == 1 and len(loss.times) == len(loss.hazards)
        if not is_sound or not isinstance(score, float) or not np.isfinite(score):
            raise ValueError("the baseline hazard is bad")
        loss.score, loss.n_rounds = score, state.get("n_rounds", 0)
        return loss
