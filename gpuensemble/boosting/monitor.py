"""Watching the validation rows."""

import math

from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.boosting.losses import BoostingLoss
from gpuensemble.boosting.metrics import Metric
from gpuensemble.boosting.rows import Rows


class Monitor:
    """Records metrics as the rounds go by. The last metric decides which round is best."""

    def __init__(
        self, backend: Backend, loss: BoostingLoss, rows: Rows, metrics: dict[str, Metric]
    ) -> None:
        self.backend, self.loss, self.rows, self.metrics = backend, loss, rows, metrics
        self.history: dict[str, list[float]] = {name: [] for name in metrics}
        self.best_rounds = 0  # how many rounds the best model so far has
        self.lowest = math.inf  # its metric, negated if greater is better

    def record(self, raw: Array, n_rounds: int) -> None:
        arguments = self.backend, self.loss, raw, self.rows
        results = {name: metric.measure(*arguments) for name, metric in self.metrics.items()}
        for name, result in results.items():
            value = result()
            if math.isnan(value):
                raise ValueError(f"eval_metric {name!r} is NaN after {n_rounds} round(s).")
            self.history[name].append(value)
        badness = -value if self.metrics[name].greater_is_better else value
        if badness < self.lowest or self.best_rounds == 0:
            self.lowest, self.best_rounds = badness, n_rounds

    def latest(self) -> dict[str, float]:
        return {name: values[-1] for name, values in self.history.items() if values}
