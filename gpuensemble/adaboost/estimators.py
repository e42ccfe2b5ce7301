"""AdaBoostClassifier and AdaBoostRegressor."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
from sklearn.utils.validation import has_fit_parameter

from gpuensemble.adaboost import variants
from gpuensemble.adaboost.learners import ForeignLearner, Learner, TreeLearner
from gpuensemble.adaboost.loop import boost
from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, Seed, TableLike
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import (
    AveragingClassifier,
    AveragingRegressor,
    Postprocess,
    zero_scores,
)
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.base.foreign import ForeignMembers
from gpuensemble.base.parameters import CategoricalFeatures
from gpuensemble.base.progress import Callbacks, Progress
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.matrix import row_chunks
from gpuensemble.forest import parameters
from gpuensemble.forest.members import TreeMembers
from gpuensemble.forest.meta import ESTIMATOR, ESTIMATOR_DOC, MetaEnsemble
from gpuensemble.forest.trees import DecisionTreeClassifier, DecisionTreeRegressor, constraints_of
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.links import IDENTITY, SIGMOID, SOFTMAX

_VALID = {
    "estimator": ESTIMATOR,
    "n_estimators": valid.integer(1),
    "learning_rate": valid.POSITIVE,
    "random_state": valid.RANDOM_STATE,
    "keep_sample_weights": valid.BOOLEAN,
    "n_jobs": valid.N_JOBS,
    "max_bins": parameters.BINS,
}
_DOC = """
Parameters
----------
n_estimators : int
    The most rounds. A perfect or useless member ends the fit sooner.
learning_rate : float
    The factor on each member's weight.
keep_sample_weights : bool
    Whether to record `sample_weights_`.

Attributes
----------
estimator_ : estimator
    The unfitted template of the members.
estimators_ : sequence of estimators
    The fitted members.
estimator_weights_ : ndarray of shape (n_estimators,)
    Each member's weight; 0 for rounds that did not run.
estimator_errors_ : ndarray of shape (n_estimators,)
    Each member's weighted error; 1 for rounds that did not run.
sample_weights_ : ndarray of shape (len(estimators_), n_samples)
    With `keep_sample_weights`, the weights that each member was fitted to. Each round's sum to 1.
feature_importances_ : ndarray of shape (n_features,)
    The members' importances, averaged by their weights.
"""
_DOCS = parameters.TREE_DOC, parameters.OUTPUTS_DOC, ESTIMATOR_DOC, _DOC


class _AdaBoost(MetaEnsemble):
    learning_rate: float
    keep_sample_weights: bool

    _is_multi_output = False

    @property
    def _votes(self) -> bool:
        """Whether labels are counted, rather than probabilities averaged."""
        return getattr(self, "algorithm", None) == "SAMME"

    def _variant(self, backend: Backend, data: Dataset) -> variants.Variant:
        raise NotImplementedError

    def _stages(self, backend: Backend, X: Array) -> Iterator[Array]:
        """`_mean_scores` after each round. Each step is taken with the backend active."""
        raise NotImplementedError

    @document()
    @all_or_nothing
    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Boost until a member is perfect or useless, or for `n_estimators` rounds.

        If that fails, the estimator stays as it was.

        Parameters
        ----------
        y : array-like of shape (n_samples,)
            The class labels or numeric targets.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        valid.check_parameters(self, self._valid)
        progress = Progress(self)
        self.estimator_ = self._make_template()
        X = self._read_training_features(X, y)
        backend = self._choose_backend(X, self.estimator_)
        with progress, backend.active():
            data = self._read(backend, X, y, sample_weight)
            backend = self._for_trees(backend, data, self.n_estimators)
            data = self._encode_categories(
                backend, data, monotonic_cst=constraints_of(self.estimator_)
            )
            learner, variant = self._learner(backend, data), self._variant(backend, data)
            settings = self.n_estimators, float(self.learning_rate), self.keep_sample_weights
            rounds = boost(backend, data, learner, variant, progress, *settings)
        n_kept = len(rounds.alphas)
        self._members = learner.members(n_kept, np.array(rounds.alphas) if data.classes else None)
        unused = 0, self.n_estimators - n_kept
        self.estimator_weights_ = np.pad(rounds.alphas, unused, constant_values=0.0)
        self.estimator_errors_ = np.pad(rounds.errors, unused, constant_values=1.0)
        self.device_ = backend.name
        self.__dict__.pop("sample_weights_", None)
        if self.keep_sample_weights:
            self.sample_weights_ = np.stack(rounds.sample_weights)
        return self

    def _learner(self, backend: Backend, data: Dataset) -> Learner:
        seed = valid.draw_seed(self.random_state)
        if not self._is_foreign:
            return TreeLearner(backend, data, self.estimator_, seed, self._votes, self._encoding)
        labels = data.classes[0] if data.classes else None
        empty = ForeignMembers([], self._outputs, labels, self._votes, self.n_jobs)
        return ForeignLearner(backend, data, self.estimator_, seed, empty)

    @property
    def feature_importances_(self) -> np.ndarray:
        """The members' importances, averaged by their weights."""
        self._check_fitted()
        weights = self.estimator_weights_[: len(self._members)]
        if not self._is_foreign:
            return self._members.table.importances(self.n_features_in_, weights)
        by_member = [member.feature_importances_ for member in self.estimators_]
        return np.average(by_member, axis=0, weights=weights)

    def _staged(self, X: TableLike, postprocess: Postprocess) -> Iterator[Array]:
        backend, matrix = self._prepare(X)
        stages = self._stages(backend, matrix)
        for _ in range(len(self._members)):
            with backend.active():
                prediction = like(postprocess(backend, next(stages)), X)
            yield prediction


@document(parameters.CLASSIFIER_DOC, *_DOCS)
class AdaBoostClassifier(AveragingClassifier, _AdaBoost):
    """A weighted vote of classifiers, by default stumps, each fitted to the earlier ones' errors.

    Parameters
    ----------
    algorithm : {"SAMME", "M2"}
        SAMME counts wrong labels, and is discrete AdaBoost for two classes. AdaBoost.M2 measures
        the pseudo-loss of the members' probabilities, and adds those up.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuensemble import AdaBoostClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = AdaBoostClassifier(n_estimators=10, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    _valid = _VALID | {"algorithm": valid.one_of(*variants.ALGORITHMS)}
    _default_estimator = partial(DecisionTreeClassifier, max_depth=1)

    algorithm: str

    def __init__(
        self,
        estimator: EstimatorLike | None = None,
        *,
        n_estimators: int = 50,
        learning_rate: float = 1.0,
        algorithm: str = "SAMME",
        random_state: Seed = None,
        keep_sample_weights: bool = False,
        n_jobs: int | None = None,
        verbose: int = 0,
        callbacks: Callbacks = None,
        time_limit: float | None = None,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        max_bins: int | str = "auto",
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _make_template(self) -> EstimatorLike:
        template = super()._make_template()
        name = type(template).__name__
        if self._is_foreign and not has_fit_parameter(template, "sample_weight"):
            raise ValueError(f"estimator must take sample_weight in fit, and {name} does not.")
        if not self._votes and not hasattr(template, "predict_proba"):
            raise ValueError(f"algorithm='M2' needs predict_proba, which {name} lacks.")
        return template

    def _variant(self, backend: Backend, data: Dataset) -> variants.Variant:
        return variants.ALGORITHMS[self.algorithm](backend, data.y, self._outputs)

    def _total_weight(self, n_members: int) -> float:
        return math.fsum(self.estimator_weights_[:n_members].tolist())

    def _stages(self, backend: Backend, X: Array) -> Iterator[Array]:
        raw = zero_scores(backend, self._outputs.width, X.shape[0])
        numbers = range(len(self._members))
        if isinstance(self._members, TreeMembers):
            steps = self._members.scoring.add_in_turn(backend, X, raw, 1)
        else:
            steps = (self._members.add(backend, X, raw, k, k + 1) for k in numbers)
        for member, _ in enumerate(steps):
            yield raw / self._total_weight(member + 1)

    @property
    def tree_ensemble_(self) -> TreeEnsemble:
        """The fitted trees. They sum to the margins, which are linear in a class's votes."""
        ensemble, n_others = super().tree_ensemble_, len(self.classes_) - 1
        at_zero, at_one = -2.0, 2.0
        if n_others != 1:
            at_zero, at_one = -1.0 / max(n_others, 1), 1.0
        link = (IDENTITY, SIGMOID, SOFTMAX)[min(n_others, 2)]
        return replace(
            ensemble,
            baseline=ensemble.baseline + at_zero,
            scale=at_one - at_zero,
            link=replace(link, scale=1.0 / max(n_others, 1)),
            tree_weights=self._members.factors,
        )

    def _margins(self, scores: Array) -> Array:
        """Each class's fraction of the vote, less the mean fraction of the others."""
        (votes,) = self._outputs.by_output(scores)
        return votes - (1.0 - votes) / float(max(len(self.classes_) - 1, 1))

    def _decisions(self, backend: Backend, scores: Array) -> Array:
        return 4.0 * scores[0, :] - 2.0 if self._outputs.is_binary else self._margins(scores).T

    def _probabilities(self, backend: Backend, scores: Array) -> Array:
        return backend.softmax(self._margins(scores) / float(max(len(self.classes_) - 1, 1))).T

    @document()
    @by_rows
    def decision_function(self, X: TableLike) -> Array:
        """Compute the margins of the vote, on scikit-learn's scale.

        Returns
        -------
        scores : array of shape (n_samples, n_classes), or (n_samples,) for two classes
            In the order of `classes_`, on the device of X.
        """
        return self._predict_with(X, self._decisions)

    @document()
    def staged_predict(self, X: TableLike) -> Iterator[Array]:
        """Predict after each round.

        Yields
        ------
        y : array of shape (n_samples,)
            `predict` of the members so far.
        """
        return self._staged(X, self._labels)

    @document()
    def staged_predict_proba(self, X: TableLike) -> Iterator[Array]:
        """Predict class probabilities after each round.

        Yields
        ------
        proba : array of shape (n_samples, n_classes)
            `predict_proba` of the members so far.
        """
        return self._staged(X, self._probabilities)

    @document()
    def staged_decision_function(self, X: TableLike) -> Iterator[Array]:
        """Compute the margins after each round.

        Yields
        ------
        scores : array of shape (n_samples, n_classes), or (n_samples,) for two classes
            `decision_function` of the members so far.
        """
        return self._staged(X, self._decisions)

    @document()
    def staged_score(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Iterator[float]:
        """Score the given rows after each round.

        Yields
        ------
        score : float
            `score` of the members so far.
        """
        return self._staged(
            X, lambda on, raw: self._score(on, self._outputs.best(raw), y, sample_weight)
        )


@document(*_DOCS)
class AdaBoostRegressor(AveragingRegressor, _AdaBoost):
    """AdaBoost.R2: the weighted median of regressors, by default trees of depth 3.

    Each member is fitted to rows drawn by weight, so it need not take weights.

    Parameters
    ----------
    loss : {"linear", "square", "exponential"}
        The function of a row's error, as a fraction of the largest, that raises its weight.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuensemble import AdaBoostRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = AdaBoostRegressor(n_estimators=10, random_state=0).fit(X[:350], y[:350])
    >>> round(model.score(X[350:], y[350:]), 2)
    0.48
    """

    _valid = _VALID | {"loss": valid.one_of(*variants.R2_LOSSES)}
    _default_estimator = partial(DecisionTreeRegressor, max_depth=3)

    loss: str

    def __init__(
        self,
        estimator: EstimatorLike | None = None,
        *,
        n_estimators: int = 50,
        learning_rate: float = 1.0,
        loss: str = "linear",
        random_state: Seed = None,
        keep_sample_weights: bool = False,
        n_jobs: int | None = None,
        verbose: int = 0,
        callbacks: Callbacks = None,
        time_limit: float | None = None,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        max_bins: int | str = "auto",
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _variant(self, backend: Backend, data: Dataset) -> variants.Variant:
        return variants.r2(backend, data.y, self.loss)

    @property
    def tree_ensemble_(self) -> TreeEnsemble:
        """The fitted trees, and their weights in the median."""
        ensemble = super().tree_ensemble_
        weights = self.estimator_weights_[: len(ensemble.trees)]
        return replace(ensemble, total_weight=1.0, tree_weights=weights, is_median=True)

    def _predictions(self, backend: Backend, X: Array) -> Array:
        """Each member's: (n_rows, n_members)."""
        raw = zero_scores(backend, len(self._members), X.shape[0])
        if isinstance(self._members, TreeMembers):
            self._members.apart.predictor(backend).add(backend, X, raw, 0, len(self._members))
            return raw.T
        for member in range(len(self._members)):
            self._members.add(backend, X, raw[member : member + 1, :], member, member + 1)
        return raw.T

    def _median(self, backend: Backend, predictions: Array) -> Array:
        """The weighted median of the first members' predictions: (1, n_rows)."""
        xp, alphas = backend.xp, self.estimator_weights_[: predictions.shape[1]]
        # In integers, so that no device's order of summing can move a median.
        whole = (alphas / alphas.max() * 2.0 ** (61 - len(alphas).bit_length())).astype(np.int64)
        order = xp.argsort(predictions, axis=1, stable=False)
        weights = xp.take(backend.from_host(whole), xp.reshape(order, (-1,)))
        running = xp.cumulative_sum(xp.reshape(weights, order.shape), axis=1)
        median = xp.count_nonzero(running < (int(whole.sum()) + 1) // 2, axis=1, keepdims=True)
        return xp.take_along_axis(predictions, xp.take_along_axis(order, median, axis=1), axis=1).T

    def _mean_scores(self, backend: Backend, X: Array) -> Array:
        chunks = row_chunks(backend, X, len(self._members))
        medians = [self._median(backend, self._predictions(backend, rows)) for rows in chunks]
        return backend.xp.concat(medians, axis=1)

    def _stages(self, backend: Backend, X: Array) -> Iterator[Array]:
        predictions = self._predictions(backend, X)
        for stop in range(1, len(self._members) + 1):
            yield self._median(backend, predictions[:, :stop])

    @document()
    def staged_predict(self, X: TableLike) -> Iterator[Array]:
        """Predict after each round.

        Yields
        ------
        y : array of shape (n_samples,)
            `predict` of the members so far.
        """
        return self._staged(X, lambda backend, scores: scores[0, :])

    @document()
    def staged_score(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Iterator[float]:
        """Score the given rows after each round.

        Yields
        ------
        score : float
            `score` of the members so far.
        """
        return self._staged(X, lambda on, raw: self._score(on, raw.T, y, sample_weight))
