"""Estimators that predict from the mean of their members' scores."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import Tags

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import Classifier, Estimator, Regressor
from gpuensemble.base.log_probabilities import logarithm
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.labels import labels_at
from gpuensemble.data.matrix import Features
from gpuensemble.model.outputs import Outputs

# Turns mean scores into what a method returns.
Postprocess = Callable[[Backend, Array], Array]


class Members(Protocol):
    """Fitted models whose scores are laid out as `Outputs` says."""

    def __len__(self) -> int: ...

    def add(self, backend: Backend, X: Array, raw: Array, first: int, stop: int) -> None:
        """Add the scores of members `first` to `stop - 1` to `raw`, in that order."""


def zero_scores(backend: Backend, width: int, n_rows: int) -> Array:
    return backend.xp.zeros((width, n_rows), dtype=backend.xp.float64, device=backend.device)


class Averager(Estimator):
    """The base of trees, forests, bagging and AdaBoost. A single tree is its own only member."""

    _members: Members
    _outputs: Outputs
    _is_multi_output = True  # whether y may have several columns

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._is_multi_output
        return tags

    def _read(
        self, backend: Backend, X: Matrix | Features, y: ArrayLike, sample_weight: ArrayLike
    ) -> Dataset:
        data = read_dataset(
            backend,
            X,
            y,
            sample_weight,
            labelled=is_classifier(self),
            multi_output=self._is_multi_output,
        )
        self._describe(data.y.shape[1], data.classes)
        return data

    def _describe(self, n_outputs: int, classes: list[np.ndarray]) -> None:
        """Set `n_outputs_`, `classes_` and `n_classes_`."""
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

    def _predict_with(self, X: TableLike, postprocess: Postprocess) -> Array:
        backend, matrix = self._prepare(X)
        with backend.active():
            return like(postprocess(backend, self._mean_scores(backend, matrix)), X)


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
        by_output = [proba.T for proba in self._outputs.by_output(scores)]
        return by_output if len(by_output) > 1 else by_output[0]

    def _log_probabilities(self, backend: Backend, scores: Array) -> Array | list[Array]:
        proba = self._probabilities(backend, scores)
        if isinstance(proba, list):
            return [logarithm(backend, own) for own in proba]
        return logarithm(backend, proba)

    @document()
    @by_rows
    def predict(self, X: TableLike) -> Array:
        """Predict the most probable class of each row.

        Returns
        -------
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            The labels, on the device of X. Strings come as a NumPy array.
        """
        return self._predict_with(X, self._labels)

    @document()
    @by_rows
    def predict_proba(self, X: TableLike) -> Array | list[Array]:
        """Predict class probabilities.

        Returns
        -------
        proba : array of shape (n_samples, n_classes), or a list of them by output
            In the order of `classes_`, on the device of X.
        """
        return self._predict_with(X, self._probabilities)

    @document()
    @by_rows
    def predict_log_proba(self, X: TableLike) -> Array | list[Array]:
        """Predict the logarithms of the class probabilities.

        Returns
        -------
        log_proba : array of shape (n_samples, n_classes), or a list of them by output
            The logarithm of `predict_proba`.
        """
        return self._predict_with(X, self._log_probabilities)


class AveragingRegressor(Regressor, Averager):
    @document()
    @by_rows
    def predict(self, X: TableLike) -> Array:
        """Predict the target of each row.

        Returns
        -------
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            The predictions, on the device of X.
        """
        return self._predict_with(X, lambda _, raw: raw[0, :] if raw.shape[0] == 1 else raw.T)
