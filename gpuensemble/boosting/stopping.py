"""When a fit ends: after a given number of rounds, or once its validation rows stop improving."""

import math
from functools import partial
from typing import NamedTuple

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Deferred
from gpuensemble.base.progress import Progress
from gpuensemble.boosting import auto
from gpuensemble.boosting.loop import Plan
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.metrics import Metric, default_metric
from gpuensemble.objectives.outliers import ClippedTargets


class StoppingRule(NamedTuple):
    n_rounds: int | None  # None for "auto"
    patience: int | None
    metrics: dict[str, Metric]  # the last one decides which round is best
    progress: Progress  # whose callbacks and time limit can end the fit too
    least_distance: float = 0.0  # before which "auto" rounds do not stall


class ValidationMonitor:
    """Records the metrics as the rounds go by.

    For a search it also keeps the default metric in `losses`, and the best scores of quantiles.
    """

    def __init__(self, plan: Plan, data: Dataset, stopping: StoppingRule) -> None:
        self.backend, self.loss, self.data = plan.backend, plan.loss, data.without_features()
        self.stopping, self.learning_rate = stopping, plan.settings.learning_rate
        self.history: dict[str, list[float]] = {name: [] for name in stopping.metrics}
        self.losses: dict[int, float] = {}  # by the number of rounds
        self.best_rounds = 0  # how many rounds the best model so far has
        self.lowest = math.inf  # its metric, negated if greater is better
        self.best_raw: Array | None = None
        self._default = default_metric(self.loss)
        self._deciding = [self._default, *stopping.metrics.values()][-1]
        self._clipped = ClippedTargets.of(self.backend, self.data) if self.loss.is_robust else None

    def record(self, raw: Array, n_rounds: int) -> None:
        metrics, is_search = self.stopping.metrics, self.stopping.n_rounds is None
        results = {m: m.measure(self.backend, self.loss, raw, self.data) for m in metrics.values()}
        steering = {self._deciding, self._default} if is_search else {self._deciding}
        robust = {m: self._without_outliers(m, raw, results.get(m)) for m in steering}
        values = {metric: result() for metric, result in results.items()}
        for name, metric in metrics.items():
            if math.isnan(values[metric]):
                raise ValueError(f"eval_metric {name!r} is NaN after {n_rounds} round(s).")
            self.history[name].append(values[metric])
        values |= {m: result() for m, result in robust.items() if result is not results.get(m)}
        if is_search:
            self.losses[n_rounds] = values[self._default]
        badness = values[self._deciding] * (-1.0 if self._deciding.greater_is_better else 1.0)
        if badness < self.lowest or self.best_rounds == 0:
            self.lowest, self.best_rounds = badness, n_rounds
            if is_search and self.loss.predicts_quantiles:
                self.best_raw = self.backend.xp.asarray(raw, copy=True)

    def has_stalled(self, n_rounds: int) -> bool:
        patience = self.stopping.patience
        if patience is None and self.stopping.n_rounds is None:
            if n_rounds * self.learning_rate < self.stopping.least_distance:
                return False
            patience = auto.patience(self.best_rounds, self.learning_rate)
        return patience is not None and 0 < self.best_rounds <= n_rounds - patience

    def loss_at(self, raw: Array) -> float:
        """As it would stand in `losses`."""
        return self._without_outliers(self._default, raw, None)()

    def _without_outliers(
        self, metric: Metric, raw: Array, plain: Deferred[float] | None
    ) -> Deferred[float]:
        """The metric, less what outliers add to it whatever the model."""
        measure = partial(metric.measure, self.backend, self.loss)
        if self._clipped is not None and metric.is_linear:
            return self._clipped.measure(self.backend, raw, measure)
        return plain or measure(raw, self.data)

    def latest(self) -> dict[str, float]:
        return {name: values[-1] for name, values in self.history.items() if values}
