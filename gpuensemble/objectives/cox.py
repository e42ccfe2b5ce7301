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
from gpuensemble.backends.rules.ops import to_float, to_int, where
from gpuensemble.backends.rules.survival import RiskSets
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

# Beyond this many event times, the baseline keeps one wherever its logarithm has risen by a step.
# No survival probability then errs by more than the step over e, which is less than 0.001.
MOST_EXACT_TIMES, LOG_STEP = 4096, 1 / 400


def survival_at(log_hazard: Float) -> Float:
    """Of the logarithm of the cumulative hazard."""
    hazard = exp(log_hazard)
    return where(hazard < 700.0, exp(-hazard), 0.0)


class PartialLikelihood:
    """The rows need an event."""

    def __init__(self, backend: Backend, data: Dataset) -> None:
        xp, (event, time, _) = backend.xp, Times.of(data.target)
        order, weights = xp.argsort(-time, stable=True), integer_weights(backend, data)
        ordered, event_weights = xp.take(time, order), weights * to_int(event)
        (ends,) = xp.nonzero(xp.concat([ordered[1:] != ordered[:-1], ordered[:1] >= 0.0]))
        n_events = xp.take(xp.cumulative_sum(xp.take(event_weights, order)), ends)
        n_events = xp.concat([n_events[:1], n_events[1:] - n_events[:-1]])
        earliest_first = xp.flip(xp.nonzero(n_events)[0])
        ends, n_events = xp.take(ends, earliest_first), to_float(xp.take(n_events, earliest_first))
        self.backend, self.event, self.times = backend, event, xp.take(ordered, ends)
        n_passed, weights = xp.searchsorted(self.times, time, side="right"), xp.take(weights, order)
        self.sets = RiskSets(
            order, to_float(weights), ends, n_events, n_passed, to_float(event_weights)
        )
        # The loss is 1 an event where all risks are equal, however many rows there are.
        at_risk = xp.cumulative_sum(weights)
        logs = backend.map(log, to_float(xp.take(at_risk, ends)))
        self.constant, self.total_weight = (
            deferred_total(backend, n_events * (1.0 - logs)),
            int(at_risk[-1]),
        )

    def __call__(self, raw: Array, out: tuple[Array, Array] | None = None) -> Deferred[float]:
        terms = self.backend.cox_terms(self.sets, raw)
        if out is not None:
            gradients, hessians = out
            gradients[0, :] = hessians[0, :] = terms.expected
            gradients -= self.event
        loss = self.backend.deferred_to_host(terms.loss)
        return lambda: (float(loss()[0]) + self.constant()) / self.total_weight


class Cox(SurvivalLoss):
    name, risk_sign = "cox", 1.0
    # An early event has next to no Hessian.
    max_step = 2.0
    xgboost_objective: dict[str, object] | None = {"name": "survival:cox"}  # noqa: RUF012
    hazards, score = np.zeros(0), 0.0  # the cumulative hazard at `times`, of that raw score
    n_rounds = 0  # of the model that they belong to

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        return InitialScores(np.zeros(1))  # only ratios of risks count

    def likelihood(self, backend: Backend, data: Dataset) -> PartialLikelihood:
        return PartialLikelihood(backend, data)

    def fitted(
        self, backend: Backend, data: Dataset, raw: Callable[[], Array], n_rounds: int
    ) -> "Cox":
        likelihood, scores, loss = self.likelihood(backend, data), raw(), Cox(self.parameters)
        times, loss.score = backend.to_host(likelihood.times), float(backend.xp.max(scores))
        hazards = backend.to_host(backend.cox_terms(likelihood.sets, scores).hazards)
        hazards = np.maximum.accumulate(hazards[1:])  # whatever the order of their sums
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
