"""Watching the validation rows, and stopping early."""

import math

from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.base.metrics import Metric
from gpuensemble.data.dataset import Dataset


class Monitor:
    """Records metrics after each round. The last metric decides which round is best."""

    def __init__(self, data: Dataset, metrics: dict[str, Metric], patience: int | None) -> None:
        self.data = data
        self.metrics = metrics
        self.patience = patience
        self.history: dict[str, list[float]] = {name: [] for name in metrics}
        self.best_round = 0
        self._lowest = math.inf

    def should_stop(self, backend: Backend, raw: Array, this_round: int) -> bool:
        for name, metric in self.metrics.items():
            value = metric.measure(backend, raw, self.data)
            self.history[name].append(value)
        badness = -value if metric.greater_is_better else value
        if badness < self._lowest or self.patience is None:
            self._lowest, self.best_round = badness, this_round
        return self.patience is not None and this_round - self.best_round >= self.patience
