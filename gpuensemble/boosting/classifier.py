"""Gradient boosting for classes and labels."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np
from sklearn.utils import Tags

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base import parameters as valid
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import Classifier
from gpuensemble.base.log_probabilities import log_probabilities
from gpuensemble.boosting import parameters
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.data.arrays import target_columns
from gpuensemble.data.class_weights import weigh_classes
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.labels import labels_at, require_two_classes
from gpuensemble.data.matrix import Features
from gpuensemble.objectives.base import LOSSES, by_row
from gpuensemble.objectives.classification import class_totals
from gpuensemble.objectives.custom import CustomLoss
from gpuensemble.objectives.metrics import best_classes


def _are_dicts(x: object) -> bool:
    return all(isinstance(item, Mapping) for item in (x if isinstance(x, list) else [x]))


@document(parameters.DOC)
@parameters.constructor
class GradientBoostingClassifier(Classifier, GradientBoosting):
    """Histogram gradient boosting for two or more classes, or for several labels.

    The metrics are "log_loss", "error", "accuracy", "balanced_accuracy", "f1", "auc",
    "average_precision" and, where it is not the log loss, "loss".

    Parameters
    ----------
    loss : {"log_loss", "exponential"} or CustomLoss
        What to minimise. "exponential" is AdaBoost's loss, for two classes or several labels.
    class_weight : dict, list of dicts, "balanced" or None
        A factor on the weight of each class's rows, validation rows included. Several labels take
        a dict each. "balanced" gives all classes the same total.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list of those
        The classes, sorted. For several labels, a list of each one's two.

    Examples
    --------
    >>> from gpuensemble import GradientBoostingClassifier
    >>> X, y = [[x] for x in range(20)], ["low"] * 10 + ["high"] * 10
    >>> model = GradientBoostingClassifier(n_estimators=5).fit(X, y)
    >>> model.predict([[2], [17]]).tolist()
    ['low', 'high']
    """

    _valid: ClassVar = {
        "class_weight": valid.Valid("a dict or a list of dicts", _are_dicts)
        | valid.one_of("balanced")
        | valid.NONE,
    }
    _tasks = "binary", "multiclass"

    loss: str | CustomLoss = "log_loss"
    class_weight: valid.ClassWeight = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        tags.classifier_tags.multi_class = (
            not isinstance(self.loss, str) or self.loss in LOSSES["multiclass"]
        )
        return tags

    def _read(
        self, backend: Backend, X: Features, y: ArrayLike, weights: ArrayLike, goes_on: bool
    ) -> Dataset:
        has_labels = len(target_columns(y)) > 1
        data = read_dataset(backend, X, y, weights, labelled=True, multi_output=has_labels)
        if has_labels:
            data = _as_indicators(backend, data)
        else:
            require_two_classes(data.classes[0])
        if goes_on and not np.array_equal(data.classes, self._classes_by_output()):
            raise ValueError("warm_start needs y to have the classes of the earlier fit.")
        self.classes_ = data.classes if has_labels else data.classes[0]
        return data

    def _weigh(self, backend: Backend, data: Dataset, training: Dataset) -> Dataset:
        if (class_weight := self.class_weight) is None:
            return data
        if isinstance(class_weight, str):  # spelled out, so that validation rows get the same
            class_weight, weights = [], training.weights.as_integers()
            for output, classes in enumerate(training.classes):
                totals = class_totals(backend, training.y[:, output], weights, len(classes))
                factors = totals.sum() / (np.count_nonzero(totals) * np.maximum(totals, 1))
                class_weight.append(dict(zip(classes.tolist(), factors, strict=True)))
        return weigh_classes(backend, data, class_weight)

    def _indices(self, backend: Backend, raw: Array) -> Array:
        return by_row(best_classes(backend, self._model.loss, raw))

    def _labels(self, backend: Backend, raw: Array) -> Array:
        classes, indices = self._classes_by_output()[0], self._indices(backend, raw)
        if indices.ndim == 1:
            return labels_at(classes, indices, backend)
        flat = labels_at(classes, backend.xp.reshape(indices, (-1,)), backend)
        return backend.xp.reshape(flat, indices.shape)

    def _probabilities(self, backend: Backend, raw: Array) -> Array:
        link = self._model.loss.link
        if raw.shape[0] > 1 or link.inverse is None:
            return link(backend, raw).T
        return backend.complements(link.inverse, link.scaled(raw))

    @document(parameters.DOC)
    @by_rows
    def predict(self, X: TableLike, *, offset: ArrayLike = None) -> Array:
        """Predict the likeliest class of each row.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_labels)
            The labels, on the device of `X`. Text comes as a NumPy array.
        """
        return self._answer(X, offset, self._labels)

    @document(parameters.DOC)
    @by_rows
    def predict_proba(self, X: TableLike, *, offset: ArrayLike = None) -> Array:
        """Predict the probabilities of the classes.

        Returns
        -------
        array of shape (n_samples, n_classes) or (n_samples, n_labels)
            A column for each of `classes_`, or for each label's being 1.
        """
        rows = self._as_few_rows(X) if offset is None else None
        if rows is not None and self._model.loss.is_log_odds:
            return self._model.trees.few_rows.probabilities(rows, self._model.baseline)
        return self._answer(X, offset, self._probabilities)

    @document(parameters.DOC)
    @by_rows
    def predict_log_proba(self, X: TableLike, *, offset: ArrayLike = None) -> Array:
        """Predict the logarithms of the probabilities, accurately also near 0 and 1.

        Returns
        -------
        array of shape (n_samples, n_classes) or (n_samples, n_labels)
            The columns are those of `predict_proba`.
        """
        return self._answer(X, offset, lambda on, raw: log_probabilities(on, self._model.link, raw))

    @document(parameters.DOC)
    @by_rows
    def decision_function(self, X: TableLike, *, offset: ArrayLike = None) -> Array:
        """Compute the raw scores, before the link.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_outputs)
            The second class's score, or a column for each class or label.
        """
        return self._answer(X, offset, _raw_by_row)

    @document(parameters.DOC)
    def staged_predict(self, X: TableLike, *, offset: ArrayLike = None) -> Iterator[Array]:
        """Predict the classes after each round.

        Yields
        ------
        array of shape (n_samples,) or (n_samples, n_labels)
            What `predict` gives for the rounds so far.
        """
        return self._answer_by_round(X, offset, self._labels)

    @document(parameters.DOC)
    def staged_predict_proba(self, X: TableLike, *, offset: ArrayLike = None) -> Iterator[Array]:
        """Predict the probabilities after each round.

        Yields
        ------
        array of shape (n_samples, n_classes) or (n_samples, n_labels)
            What `predict_proba` gives for the rounds so far.
        """
        return self._answer_by_round(X, offset, self._probabilities)

    @document(parameters.DOC)
    def staged_decision_function(
        self, X: TableLike, *, offset: ArrayLike = None
    ) -> Iterator[Array]:
        """Compute the raw scores after each round.

        Yields
        ------
        array of shape (n_samples,) or (n_samples, n_outputs)
            What `decision_function` gives for the rounds so far.
        """
        return self._answer_by_round(X, offset, _raw_by_row)

    @document(parameters.DOC)
    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        offset: ArrayLike = None,
    ) -> float:
        """Compute the accuracy.

        Returns
        -------
        float
            The weighted fraction of the rows that are predicted right, in all their labels.
        """

        def accuracy(backend: Backend, raw: Array, y: ArrayLike, weights: ArrayLike) -> float:
            return self._score(backend, self._indices(backend, raw), y, weights)

        return self._judge(X, y, sample_weight, offset, accuracy)


def _raw_by_row(backend: Backend, raw: Array) -> Array:
    return by_row(raw)


def _as_indicators(backend: Backend, data: Dataset) -> Dataset:
    """Several labels, each with the classes 0 and 1 even if it has rows of only one."""
    for output, classes in enumerate(data.classes):
        if not set(classes.tolist()) <= {0, 1}:
            raise ValueError(
                f"A y of several columns must hold labels of 0 and 1; column {output} has "
                f"{classes[:5].tolist()}. For classes, fit a model to each column."
            )
    dtype = data.classes[0].dtype
    both = np.array([0, 1], dtype=dtype if dtype.kind in "biuf" else np.int64)
    firsts = backend.from_host(np.array([float(classes[0]) for classes in data.classes]))
    return data._replace(target=data.target + firsts[:, None], classes=[both] * len(data.classes))
