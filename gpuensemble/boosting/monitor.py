"""Watching the validation rows."""

import math

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import BaseLoss
from gpuensemble.objectives.metrics import Metric
from gpuensemble.objectives.outliers import ClippedTargets


class Monitor:
    """Records metrics as the rounds go by. The last metric decides which round is best.

    With a `loss_metric`, that is kept in `losses` too, and so are the best scores of quantiles.
    """

    def __init__(
        self,
        backend: Backend,
        loss: BaseLoss,
        rows: Dataset,
        metrics: dict[str, Metric],
        loss_metric: Metric | None = None,
    ) -> None:
        self.backend, self.loss, self.metrics = backend, loss, metrics
        self.rows = rows = rows.without_features()
        self.loss_metric, self.deciding = loss_metric, [loss_metric, *metrics.values()][-1]
        self.history: dict[str, list[float]] = {name: [] for name in metrics}
        self.losses: dict[int, float] = {}  # by the number of rounds
        self.best_rounds = 0  # how many rounds the best model so far has
        self.lowest = math.inf  # its metric, negated if greater is better
        self.best_raw: Array | None = None
        self._fenced = ClippedTargets.of(backend, rows) if loss.is_robust else None

    def record(self, raw: Array, n_rounds: int) -> None:
        arguments = self.backend, self.loss, raw, self.rows
        results = {metric: metric.measure(*arguments) for metric in self.metrics.values()}
        steering = {
            metric: self._steering(metric, raw, results.get(metric))
            for metric in {self.deciding, self.loss_metric}
            if metric is not None
        }
        values = {metric: result() for metric, result in results.items()}
        for name, metric in self.metrics.items():
            if math.isnan(values[metric]):
                raise ValueError(f"eval_metric {name!r} is NaN after {n_rounds} round(s).")
            self.history[name].append(values[metric])
        values |= {m: result() for m, result in steering.items() if result is not results.get(m)}
        if self.loss_metric is not None:
            self.losses[n_rounds] = values[self.loss_metric]
        assert self.deciding is not None
        badness = values[self.deciding] * (-1.0 if self.deciding.greater_is_better else 1.0)
        if badness < self.lowest or self.best_rounds == 0:
            self.lowest, self.best_rounds = badness, n_rounds
            if self.loss_metric is not None and self.loss.predicts_quantiles:
                self.best_raw = self.backend.xp.asarray(raw, copy=True)

    def loss_at(self, raw: Array) -> float:
        """As it would stand in `losses`."""
        assert self.loss_metric is not None
        return self._steering(self.loss_metric, raw, None)()

    def _steering(
        self, metric: Metric, raw: Array, plain: Deferred[float] | None
    ) -> Deferred[float]:
        """The metric, less what wild targets add to it whatever the model."""
        backend, loss = self.backend, self.loss
        if self._fenced is not None and metric.is_linear:
            return self._fenced.measure(
                backend, raw, lambda *at: metric.measure(backend, loss, *at)
            )
        return plain or metric.measure(backend, loss, raw, self.rows)

    def latest(self) -> dict[str, float]:
        return {name: values[-1] for name, values in self.history.items() if values}
