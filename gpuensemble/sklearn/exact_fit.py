"""How scikit-learn's exact booster is fitted, and what it then has."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends import choose_backend
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.rules.elementary import log
from gpuensemble.base import parameters as valid
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.base.members import MemberSequence
from gpuensemble.base.progress import Progress
from gpuensemble.boosting.model import Checkpoint, start_scores
from gpuensemble.boosting.predict import Finish
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.matrix import as_features
from gpuensemble.forest import parameters
from gpuensemble.forest.trees import DecisionTreeRegressor
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.trees import Trees
from gpuensemble.objectives.base import BaseLoss
from gpuensemble.sklearn.booster import DOC, BaseBooster, Rows, without_trees
from gpuensemble.sklearn.friedman import Stages, as_grown
from gpuensemble.tree.forest_grower import count_features
from gpuensemble.tree.sampling import RowSample, RowSampler

Monitor = Callable[[int, EstimatorLike, dict[str, object]], object] | None

OUT_OF_BAG = "oob_improvement_", "oob_scores_", "oob_score_"
# A model's `estimators_`, made when they are first asked for.
_ESTIMATORS: WeakKeyDictionary[Checkpoint, np.ndarray] = WeakKeyDictionary()

TREE = {name: one for name, one in parameters.TREE.items() if name != "monotonic_cst"}


class ExactBooster(MemberSequence, BaseBooster):
    _rounds_parameter = "n_estimators"

    n_estimators: int
    learning_rate: float
    subsample: float
    criterion: str
    init: EstimatorLike
    max_features: float | str | None
    n_iter_no_change: int | None
    init_estimator_: EstimatorLike = None  # `init_`, if its scores vary by row

    @document(DOC)
    @all_or_nothing
    def fit(  # type: ignore[override]
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike = None, monitor: Monitor = None
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        monitor : callable
            Called after each round with its number, the model so far, and a dict of `X`, `y`,
            `sample_weight`, `sample_mask` and `raw_predictions`. True ends the fit.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_parameters()
        if self.criterion != "deprecated":
            warnings.warn("The parameter `criterion` is deprecated.", FutureWarning, stacklevel=3)
        rows, held_out, earlier = self._read_rows(X, y, sample_weight), None, self._earlier_model()
        if self.n_iter_no_change is not None:
            rows, held_out = self._split(rows, self.random_state)
        matrix = self._read_training_features(rows.X, rows.y, earlier is not None)
        backend = choose_backend(self.device, matrix, self.n_jobs)
        with Progress(self) as progress, backend.active():
            data = self._read(backend, as_features(matrix), *rows[1:], earlier is not None)
            loss = self._choose_loss(data, earlier)
            backend = data.features.for_work(backend, "forest", self.n_estimators * loss.n_outputs)
            data = self._encode_categories(backend, data)
            self.max_features_ = count_features(self.max_features, self.n_features_in_)
            self.device_, self.auto_parameters_, self.evals_result_ = backend.name, {}, {}
            self.search_learning_rate_ = self.best_score_ = None
            if earlier is None:
                self._begin(backend, loss, data, rows.weights)
            stages = Stages(
                backend, loss, data, self._start(backend, data), self._tree(), self._model.seed
            )
            self._boost(stages, progress, monitor, held_out and self._watch(stages, held_out))
        return self

    def _tree(self) -> DecisionTreeRegressor:
        return DecisionTreeRegressor(**{name: getattr(self, name) for name in TREE})

    def _begin(
        self, backend: Backend, loss: BaseLoss, data: Dataset, weights: np.ndarray | None
    ) -> None:
        """Become a model without trees."""
        for name in (*OUT_OF_BAG, "init_estimator_"):
            self.__dict__.pop(name, None)
        self.train_score_, self.node_statistics_ = np.empty(0), np.empty((0, 2))
        baseline, y, keywords = np.zeros(loss.n_outputs), backend.to_host(data.target[0, :]), {}
        if weights is not None:
            keywords["sample_weight"] = weights[weights > 0]
        if self.init is None:
            X = np.zeros((len(y), 1))
            baseline = _initial_scores(_best_constant(loss).fit(X, y, **keywords), X[:1], loss)[
                :, 0
            ]
        elif not isinstance(self.init, str):
            self.init_estimator_ = clone(self.init, safe=False)
            try:
                self.init_estimator_.fit(backend.to_host(data.X), y, **keywords)
            except (TypeError, ValueError) as error:
                if not keywords or "sample_weight" not in str(error):
                    raise
                name = type(self.init).__name__
                raise ValueError(f"The init estimator {name} takes no sample weights.") from error
        self._model = without_trees(loss, baseline, valid.draw_seed(self.random_state))

    def _start(self, backend: Backend, data: Dataset) -> Array:
        """The raw scores of the model so far."""
        if self._model.n_rounds:
            return self._raw_scores(backend, data.X)
        offset = self._init_offset(backend, data.X, None)
        offset = offset if offset is None else backend.from_host(offset.T.copy())
        return start_scores(backend, self._model.baseline, data.n_rows, offset)

    def _watch(self, stages: Stages, rows: Rows) -> Callable[[Trees], bool]:
        """Return what takes each round's trees, and says whether to stop."""
        backend, features = stages.backend, as_features(self._read_features(rows.X))
        data = read_dataset(backend, features, rows.y, rows.weights, like=stages.data)
        raw, history = self._start(backend, data), [math.inf] * (self.n_iter_no_change or 0)
        weights = backend.to_host(data.weights.times(backend.xp.ones_like(raw[0, :])))

        def has_stalled(trees: Trees) -> bool:
            trees.add(backend, data.X, raw, 0, len(trees))
            loss = _mean(stages.losses(raw, data), weights)
            worst, history[:] = max(history), [*history[1:], loss]
            return not loss + self.tol < worst

        return has_stalled

    def _boost(
        self,
        stages: Stages,
        progress: Progress,
        monitor: Monitor,
        has_stalled: Callable[[Trees], bool] | None,
    ) -> None:
        backend, data, first = stages.backend, stages.data, self._model.n_rounds
        n_drawn, weights = max(int(self.subsample * data.n_rows), 1), stages.host_weights
        sampler = RowSampler(backend, RowSample(self._model.seed, data.n_rows, n_drawn, False))
        pending: list[tuple[Trees, np.ndarray, float, float, float]] = []
        last = self.oob_score_ if hasattr(self, "oob_score_") else 0.0
        progress.start(self.n_estimators - first, "round")
        for number in range(first, self.n_estimators):
            counts = sampler.counts(range(number, number + 1))
            is_drawn = backend.to_host(counts[0, :]) > 0
            inside, outside = weights * is_drawn, weights * ~is_drawn
            before = backend.xp.asarray(stages.raw, copy=True) if number == 0 else None
            trees, statistics = stages.add(number, counts, float(self.learning_rate))
            if before is not None:
                last = _mean(stages.losses(before, data), outside)
            losses = stages.losses(stages.raw, data)
            score, oob = (
                _mean(losses, inside),
                _mean(losses, outside) if self.subsample < 1 else 0.0,
            )
            pending.append((trees, statistics, score, oob, last - oob if self.subsample < 1 else 0))
            last = oob
            progress.advance(1, {"train_loss": score}.copy)
            if monitor is not None:
                self._keep_rounds(pending)
                names = {"X": data.X, "y": data.y[:, 0], "raw_predictions": stages.raw.T}
                names |= {"sample_weight": weights * stages.weights.unit, "sample_mask": is_drawn}
                if monitor(number, self, names | {"i": number, "self": self}):
                    break
            if has_stalled and has_stalled(trees):
                break
        if pending:
            self._keep_rounds(pending)

    def _keep_rounds(self, pending: list[tuple[Trees, np.ndarray, float, float, float]]) -> None:
        """Move rounds into the model: trees, node statistics and the three scores."""
        trees, statistics, scores, oob, improvements = zip(*pending, strict=True)
        pending.clear()
        model = self._model
        if self.subsample < 1 or hasattr(self, "oob_scores_"):
            none = np.zeros(model.n_rounds)
            self.oob_scores_ = np.append(getattr(self, "oob_scores_", none), oob)
            self.oob_improvement_ = np.append(getattr(self, "oob_improvement_", none), improvements)
            self.oob_score_: float = oob[-1]
        self.node_statistics_ = np.concatenate([self.node_statistics_, *statistics])
        self.train_score_ = np.append(model.train_score, scores)
        table = Trees.concatenate([model.trees, *trees] if model.n_rounds else trees)
        self.state_ = replace(model, trees=table, train_score=self.train_score_)

    def _init_offset(self, backend: Backend, X: Matrix, offset: ArrayLike) -> ArrayLike:
        if self.init_estimator_ is None:
            return offset
        if offset is not None:
            raise ValueError("A model with an init estimator takes no offset.")
        X = X if isinstance(X, np.ndarray) or issparse(X) else backend.to_host(X)
        return _initial_scores(self.init_estimator_, X, self._model.loss).T

    def _raw_scores(self, backend: Backend, X: Matrix, offset: ArrayLike = None) -> Array:
        return super()._raw_scores(backend, X, self._init_offset(backend, X, offset))

    def _as_few_rows(self, X: TableLike) -> np.ndarray | None:
        return super()._as_few_rows(X) if self.init_estimator_ is None else None

    def _answer_by_round(self, X: TableLike, offset: ArrayLike, finish: Finish) -> Iterator[Array]:
        if self.init_estimator_ is not None:
            offset = self._init_offset(*self._prepare(X), offset)
        yield from super()._answer_by_round(X, offset, finish)

    def _partial_dependence(self, grid: np.ndarray, features: list[int]) -> np.ndarray:
        if self.init_estimator_ is not None:
            warnings.warn("Partial dependence by recursion leaves out init.", stacklevel=2)
        return super()._partial_dependence(grid, features)

    def slice_rounds(self, start: int, stop: int) -> Self:
        """Make a model of only the rounds from `start` to `stop - 1`."""
        part, model = super().slice_rounds(start, stop), self._model
        first, end = model.trees.nodes.start[[start * model.n_outputs, stop * model.n_outputs]]
        part.node_statistics_ = self.node_statistics_[first:end]
        for name in vars(self).keys() & {"train_score_", "oob_scores_", "oob_improvement_"}:
            setattr(part, name, getattr(self, name)[start:stop])
        return part

    @property
    def tree_ensemble_(self) -> TreeEnsemble:
        """The fitted trees, with their baseline and link."""
        if self.init_estimator_ is not None:
            raise AttributeError("This model is not made of trees alone: it has an init estimator.")
        return super().tree_ensemble_

    @property
    def init_(self) -> EstimatorLike:
        """What gives the first raw scores."""
        model = self.state_
        if self.init is not None:
            return self.init if self.init_estimator_ is None else self.init_estimator_
        start, X = model.baseline[:, None], np.zeros((max(model.n_outputs, 2), 1))
        if not is_classifier(self):
            return _best_constant(model.loss).fit(X[:1], start[0])
        with (host := choose_backend("cpu", X, 1)).active():
            p = model.link(host, start)[:, 0]
        return DummyClassifier().fit(X, np.arange(len(X)), p if len(p) > 1 else [1 - p[0], p[0]])

    @property
    def estimators_(self) -> np.ndarray:
        """Copies of the trees, by round and class."""
        model = self.state_
        if model not in _ESTIMATORS:
            made, every = np.empty(len(model.trees), object), np.arange(self.n_features_in_)
            template, parts = (
                self._tree(),
                np.split(self.node_statistics_, model.trees.nodes.start[1:-1]),
            )
            for number, statistics in enumerate(parts):
                tree = model.trees.slice(range(number, number + 1), every)
                made[number] = view = copy.copy(template)
                view._encoding = self._encoding
                table = as_grown(tree, statistics, float(self.learning_rate))
                view._adopt(table, len(every), [], self.device_)
            _ESTIMATORS[model] = made.reshape(-1, model.n_outputs)
        return _ESTIMATORS[model]


def _mean(losses: np.ndarray, weights: np.ndarray) -> float:
    return float((losses * weights).sum() / (weights.sum() or math.nan))


def _best_constant(loss: BaseLoss) -> EstimatorLike:
    if loss.task != "regression":
        return DummyClassifier()
    quantile = float(loss.parameters[0]) if loss.predicts_quantiles else 0.5
    return (
        DummyRegressor(strategy="quantile", quantile=quantile)
        if loss.is_robust
        else DummyRegressor()
    )


def _initial_scores(estimator: EstimatorLike, X: Matrix, loss: BaseLoss) -> np.ndarray:
    """Its predictions as raw scores: (n_outputs, n_rows)."""
    if loss.task == "regression":
        return np.asarray(estimator.predict(X), np.float64).reshape(1, -1)
    least = np.finfo(np.float64).eps
    p = np.clip(np.asarray(estimator.predict_proba(X), np.float64).T, least, 1 - least)
    if loss.is_softmax:
        return log(p) - log(p).mean(axis=0)
    return log(p[1:] / (1.0 - p[1:])) / loss.link.scale
