"""Estimators that answer with the mean of their members' scores."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import Tags

from gpuensemble.aliases import Array
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.elementary import log
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.estimator import Classifier, Estimator, Regressor
from gpuensemble.base.metrics import SMALLEST_PROBABILITY
from gpuensemble.data.examples import Examples, read_examples
from gpuensemble.data.labels import labels_at
from gpuensemble.model.outputs import Outputs

# Turns mean scores into what a method returns.
Finish = Callable[[Backend, Array], Any]


class Members(Protocol):
    """Fitted models whose scores are laid out as `Outputs` says."""

    def __len__(self) -> int: ...

    def add(self, backend: Backend, X: Array, raw: Array, first: int, stop: int) -> None:
        """Add the scores of members `first` to `stop - 1` to `raw`, in that order."""


def zero_scores(backend: Backend, width: int, n_rows: int) -> Array:
    return backend.xp.zeros((width, n_rows), dtype=backend.xp.float64, device=backend.device)


class Averager(Estimator):
    _members: Members
    _outputs: Outputs

    @property
    def _is_multi_output(self) -> bool:
        """Whether y may have several columns."""
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._is_multi_output
        return tags

    def _read(self, backend: Backend, X: Array, y: Any, sample_weight: Any) -> Examples:
        kind = {"labelled": is_classifier(self), "multi_output": self._is_multi_output}
        data = read_examples(backend, X, y, sample_weight, **kind)
        self._describe(data.target.shape[1], data.classes)
        return data

    def _describe(self, n_outputs: int, classes: list[np.ndarray]) -> None:
        """Set the attributes that tell of the target."""
        self._outputs = Outputs(n_outputs, tuple(map(len, classes)))
        self.n_outputs_ = n_outputs
        if classes:
            self.classes_ = classes if n_outputs > 1 else classes[0]
            self.n_classes_ = list(map(len, classes)) if n_outputs > 1 else len(classes[0])

    def _mean_scores(self, backend: Backend, X: Array) -> Array:
        raw = zero_scores(backend, self._outputs.width, X.shape[0])
        self._members.add(backend, X, raw, 0, len(self._members))
        raw /= self._total_weight(len(self._members))
        return raw

    def _total_weight(self, n_members: int) -> float:
        """The weight of the first members together."""
        return float(n_members)

    def _answer(self, X: Any, finish: Finish) -> Any:
        backend, matrix = self._prepare(X)
        with backend.active():
            return like(finish(backend, self._mean_scores(backend, matrix)), X)


class AveragingClassifier(Classifier, Averager):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self._is_multi_output
        return tags

    def _predict_indices(self, backend: Backend, X: Array) -> Array:
        return self._outputs.best(self._mean_scores(backend, X))

    def _labels(self, backend: Backend, scores: Array) -> Array:
        best = self._outputs.best(scores)
        by_output = enumerate(self._classes_by_output())
        labels = [labels_at(classes, best[:, i], backend) for i, classes in by_output]
        if len(labels) == 1:
            return labels[0]
        return (np if isinstance(labels[0], np.ndarray) else backend.xp).stack(labels, axis=1)

    def _probabilities(self, backend: Backend, scores: Array) -> Array | list[Array]:
        by_output = [shares.T for shares in self._outputs.by_output(scores)]
        return by_output if len(by_output) > 1 else by_output[0]

    def _log_probabilities(self, backend: Backend, scores: Array) -> Array | list[Array]:
        xp = backend.xp

        def logarithm(shares: Array) -> Array:
            logs = backend.map(log, xp.maximum(xp.reshape(shares, (-1,)), SMALLEST_PROBABILITY))
            return xp.where(shares > 0.0, xp.reshape(logs, shares.shape), -math.inf)

        shares = self._probabilities(backend, scores)
        return list(map(logarithm, shares)) if isinstance(shares, list) else logarithm(shares)

    @by_rows
    def predict(self, X: Any) -> Array:
        """The likeliest label of each row, on the device of X; text comes as a NumPy array."""
        return self._answer(X, self._labels)

    @by_rows
    def predict_proba(self, X: Any) -> Array | list[Array]:
        """Probabilities (n_rows, n_classes) in the order of `classes_`, or a list by output."""
        return self._answer(X, self._probabilities)

    @by_rows
    def predict_log_proba(self, X: Any) -> Array | list[Array]:
        """The logarithm of `predict_proba`."""
        return self._answer(X, self._log_probabilities)


class AveragingRegressor(Regressor, Averager):
    @by_rows
    def predict(self, X: Any) -> Array:
        """The predicted target, on the device of X: (n_rows,), or (n_rows, n_outputs)."""
        return self._answer(X, lambda backend, scores: by_row(scores))


def by_row(scores: Array) -> Array:
    return scores[0, :] if scores.shape[0] == 1 else scores.T
