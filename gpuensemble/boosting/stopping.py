"""When a fit ends: after a given number of rounds, or once its validation rows stop improving."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Deferred
from gpuensemble.base.progress import Progress
from gpuensemble.boosting import auto
from gpuensemble.boosting.loop import Plan
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.metrics import Measure, Metric, default_metric
from gpuensemble.objectives.outliers import ClippedTargets

# The validation sets, by their names in `evals_result_`.
Sets = dict[str, Dataset]


class StoppingRule(NamedTuple):
    n_rounds: int | None  # None for "auto"
    patience: int | None
    metrics: dict[str, Metric]  # the last one decides which round is best
    progress: Progress  # whose callbacks and time limit can end the fit too
    training_sets: Collection[str] = ()  # the validation sets that are the training rows
    least_distance: float = 0.0  # before which "auto" rounds do not stall
    rival: Mapping[int, float] | None = None  # another search's `losses`, to be overtaken early

    def deciding_set(self, sets: Sets) -> str:
        """The last that is not the training rows, or else the last."""
        return [*sets, *(name for name in sets if name not in self.training_sets)][-1]


class ValidationMonitor:
    """Records the metrics as the rounds go by.

    For a search it also keeps the default metric in `losses`, and the best scores of quantiles.
    """

    def __init__(self, plan: Plan, sets: Sets, stopping: StoppingRule) -> None:
        self.backend, self.loss = plan.backend, plan.loss
        self.learning_rate, self._name = plan.settings.learning_rate, stopping.deciding_set(sets)
        self.data = sets[self._name].without_features()
        self.stopping = stopping = stopping._replace(metrics=self._resolve(stopping))
        self.losses: dict[int, float] = {}  # by the number of rounds; lower is better
        self.best_rounds = 0  # how many rounds the best model so far has
        self.lowest = math.inf  # its metric without outliers, negated if greater is better
        self.best_score: float | None = None  # its metric as in `history`
        self.last_score: float | None = None
        self.best_raw: Array | None = None
        self._has_moved = False  # whether the deciding metric has left its first value
        self._default = default_metric(self.loss)
        self._deciding = [self._default, *stopping.metrics.values()][-1]
        self._steering = {self._deciding, self._default if self._is_search else self._deciding}
        self._clipped = ClippedTargets.of(self.backend, self.data) if self.loss.is_robust else None
        self._measures = {name: self._prepare(name, data) for name, data in sets.items()}
        self.clear_history()

    @property
    def _is_search(self) -> bool:
        return self.stopping.n_rounds is None

    def _resolve(self, stopping: StoppingRule) -> dict[str, Metric]:
        """The metrics, once the plain functions among them have been tried."""
        stops = stopping.n_rounds is None or stopping.patience is not None
        last, at = next(reversed(stopping.metrics), None), (self.backend, self.loss, self.data)
        return {
            name: metric.resolve(*at, stops and name == last) if metric.resolve else metric
            for name, metric in stopping.metrics.items()
        }

    def _prepare(self, name: str, data: Dataset) -> dict[Metric, Measure]:
        metrics = [*self.stopping.metrics.values(), *(self._steering if name == self._name else ())]
        try:
            at = self.backend, self.loss, data.without_features()
            return {metric: metric.prepare(*at) for metric in dict.fromkeys(metrics)}
        except ValueError as error:
            error.add_note(f"The rows are those of evals_result_[{name!r}].")
            raise

    def clear_history(self) -> None:
        self.history: dict[str, dict[str, list[float]]] = {
            own: {name: [] for name in self.stopping.metrics} for own in self._measures
        }

    def record(self, raws: list[Array], n_rounds: int) -> None:
        """Take each set's raw scores. All metrics are launched before any is waited for."""
        by_set = dict(zip(self._measures, raws, strict=True))
        raw = by_set[self._name]
        robust = {m: self._without_outliers(m, raw) for m in self._steering if self._clips(m)}
        results = {
            (own, metric): measure(by_set[own])
            for own, measures in self._measures.items()
            for metric, measure in measures.items()
        }
        values = {key: result() for key, result in results.items()}
        for own, history in self.history.items():
            for name, metric in self.stopping.metrics.items():
                if math.isnan(values[own, metric]):
                    raise ValueError(
                        f"eval_metric {name!r} is NaN after {n_rounds} round(s), for the set "
                        f"{own!r}. It may be undefined on those rows, as for a single class."
                    )
                history[name].append(values[own, metric])
        steering = {
            m: robust[m]() if m in robust else values[self._name, m] for m in self._steering
        }
        if self._is_search:
            self.losses[n_rounds] = steering[self._default] * self._default.sign
        self.last_score = values[self._name, self._deciding]
        badness = steering[self._deciding] * self._deciding.sign
        self._has_moved |= self.best_rounds > 0 and badness != self.lowest
        # The F1 of a rare class may be slow to move. Until then, a search goes by the loss.
        is_learning = not self._has_moved and self._is_search
        is_learning = is_learning and self.losses[n_rounds] < self.losses.get(self.best_rounds, 0.0)
        if badness < self.lowest or self.best_rounds == 0 or is_learning:
            self.lowest, self.best_rounds, self.best_score = badness, n_rounds, self.last_score
            if self._is_search and self.loss.predicts_quantiles:
                self.best_raw = self.backend.xp.asarray(raw, copy=True)

    def has_stalled(self, n_rounds: int) -> bool:
        if self._trails_rival(n_rounds):
            return True
        patience = self.stopping.patience
        if patience is None and self._is_search:
            if n_rounds * self.learning_rate < self.stopping.least_distance:
                return False
            patience = auto.patience(self.best_rounds, self.learning_rate)
        return patience is not None and 0 < self.best_rounds <= n_rounds - patience

    def _trails_rival(self, n_rounds: int) -> bool:
        rival, distance = self.stopping.rival, n_rounds * self.learning_rate
        if not rival or n_rounds not in self.losses or distance < auto.TRIAL_DISTANCE:
            return False
        return self.losses[n_rounds] > min(x for n, x in rival.items() if n <= n_rounds)

    def loss_at(self, raw: Array) -> float:
        """As it would stand in `losses`."""
        if self._clips(self._default):
            return self._without_outliers(self._default, raw)() * self._default.sign
        return self._measures[self._name][self._default](raw)() * self._default.sign

    def _clips(self, metric: Metric) -> bool:
        return self._clipped is not None and metric.is_linear

    def _without_outliers(self, metric: Metric, raw: Array) -> Deferred[float]:
        """The metric, less what outliers add to it whatever the model."""
        assert self._clipped is not None
        at = self.backend, self.loss
        return self._clipped.measure(self.backend, raw, lambda x, on: metric.prepare(*at, on)(x))

    def latest(self) -> dict[str, float]:
        """The sets of `eval_set` put their names first, as in XGBoost's log."""
        return {
            name if own in ("validation", "search") else f"{own}-{name}": values[-1]
            for own, history in self.history.items()
            for name, values in history.items()
            if values
        }
