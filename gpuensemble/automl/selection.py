"""Caruana's ensemble selection: add the member that most improves the mean, again and again."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpuensemble.automl.table import host_backend, rows_of
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import BaseLoss
from gpuensemble.objectives.metrics import Measure, Metric

N_STEPS = 20
# Steps by the log loss that come before those by another metric of classes, which is noisier.
SMOOTH_STEPS = 8
LEAST_PROBABILITY = 1e-9
# For classes, the first member is worth this many held-out rows, and at most this weight, a priori.
PRIOR_ROWS, MOST_PRIOR = 100, 0.4
CONFIDENT_MISTAKE = 7.0  # its log loss: that weight may cost the held-out rows no more in total


class Selector:
    """Measures and weighs predictions for some held-out rows.

    A prediction is a stack's columns: the value, the second class's probability, or each class's.
    """

    def __init__(self, data: Dataset, loss: BaseLoss, metrics: dict[str, Metric]) -> None:
        self._data, self._loss, self._metrics = data, loss, metrics
        rows = rows_of(data)
        self._y, self._shares = rows.y, rows.relative_weights() / len(rows.y)
        self._unit = 1.0 if data.classes else np.abs(rows.y).max() or 1.0
        self._measures: dict[str, Measure] = {}
        self.failures: dict[str, str] = {}  # by metric, why it was last undefined

    def scores(self, prediction: np.ndarray) -> dict[str, float]:
        return {name: self._score(name, prediction) for name in self._metrics}

    def _score(self, name: str, prediction: np.ndarray) -> float:
        """NaN if it is undefined for these rows or predictions, which must not cost the search."""
        try:
            if name not in self._measures:
                at = host_backend(), self._loss, self._data
                self._measures[name] = self._metrics[name].prepare(*at)
            return self._measures[name](self._raw(prediction))()
        except ValueError as error:
            self.failures[name] = str(error)
            return math.nan

    def _raw(self, prediction: np.ndarray) -> np.ndarray:
        """The raw scores of a booster that predicts the same."""
        raw = np.ascontiguousarray(prediction.T)
        if not self._data.classes:
            return raw
        raw = raw.clip(LEAST_PROBABILITY, 1.0 - LEAST_PROBABILITY)
        return np.log(raw if self._loss.is_softmax else raw / (1.0 - raw))

    def _errors(self, prediction: np.ndarray) -> np.ndarray:
        """By row, what the loss depends on. That of a mean of predictions is the mean of theirs."""
        if not self._data.classes:
            return (prediction[:, 0] - self._y) / self._unit
        if self._loss.is_softmax:
            return prediction[np.arange(len(self._y)), self._y]
        return np.where(self._y == 1, prediction[:, 0], 1.0 - prediction[:, 0])

    def _losses(self, errors: np.ndarray) -> np.ndarray:
        if self._data.classes:
            return -np.log(np.maximum(errors, LEAST_PROBABILITY)) @ self._shares
        return np.sqrt((errors * errors) @ self._shares)

    def loss(self, prediction: np.ndarray) -> float:
        """The log loss, or the root mean squared error in a unit of its own."""
        return float(self._losses(self._errors(prediction)))

    def weights(
        self,
        predictions: Sequence[np.ndarray],
        by_metric: bool,
        is_late: Callable[[], bool] = lambda: False,
    ) -> np.ndarray:
        """The best that the steps pass through, by the last metric and among equals by the loss."""
        name, metric = list(self._metrics.items())[-1]
        n_smooth = N_STEPS if not by_metric else SMOOTH_STEPS if self._data.classes else 0
        errors, counts = np.array(list(map(self._errors, predictions))), np.zeros(len(predictions))
        best, lowest = counts, (np.inf, np.inf)

        def badness(counts: np.ndarray) -> float:
            value = self._score(name, blend(predictions, counts)) * metric.sign
            return np.inf if np.isnan(value) else value

        for step in range(N_STEPS):
            losses = np.nan_to_num(
                self._losses((counts @ errors + errors) / (step + 1)), nan=np.inf
            )
            trials = counts + np.eye(len(counts))
            tried = range(len(counts)) if step >= n_smooth else [int(losses.argmin())]
            *value, member = min(
                (badness(trials[i]) if by_metric else 0.0, losses[i], i) for i in tried
            )
            counts = trials[member]
            if step == 0 or tuple(value) < lowest:
                best, lowest = counts, (value[0], value[1])
            if step >= n_smooth and is_late():
                break
        return best / best.sum()

    def shrink_to_first(self, predictions: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
        """Few rows may not show a member's rare, confident mistakes, which the first can bound."""
        if not self._data.classes:
            return weights
        share = min(PRIOR_ROWS / (PRIOR_ROWS + len(self._y)), MOST_PRIOR)
        most = self.loss(blend(predictions, weights)) + CONFIDENT_MISTAKE / len(self._y)
        for n_steps in range(round(share * N_STEPS), 0, -1):
            mixed = weights + (np.eye(len(weights))[0] - weights) * n_steps / N_STEPS
            if self.loss(blend(predictions, mixed)) <= most:
                return mixed
        return weights


def blend(predictions: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    used = np.flatnonzero(weights).tolist()
    return np.sum([predictions[i] * (weights[i] / weights.sum()) for i in used], axis=0)
