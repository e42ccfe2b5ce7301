"""GradientBoostingClassifier and GradientBoostingRegressor, whose trees split on exact values."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from gpuensemble import boosting
from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, Seed, TableLike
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
from gpuensemble.data.binning import MAX_BINS
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.matrix import as_features
from gpuensemble.forest import parameters
from gpuensemble.forest.trees import DecisionTreeRegressor
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.trees import Trees
from gpuensemble.objectives.base import BaseLoss
from gpuensemble.objectives.robust import QUANTILE
from gpuensemble.sklearn.booster import DOC, BaseBooster, Rows
from gpuensemble.sklearn.friedman import Stages, as_grown
from gpuensemble.sklearn.namesake import namesake
from gpuensemble.tree.forest_grower import count_features
from gpuensemble.tree.sampling import RowSample, RowSampler

Monitor = Callable[[int, EstimatorLike, dict[str, object]], object] | None

OUT_OF_BAG = "oob_improvement_", "oob_scores_", "oob_score_"
# A model's `estimators_`, made when they are first asked for.
_ESTIMATORS: WeakKeyDictionary[Checkpoint, np.ndarray] = WeakKeyDictionary()

_TREE = {name: one for name, one in parameters.TREE.items() if name != "monotonic_cst"}
_VALID = _TREE | {
    "learning_rate": valid.NON_NEGATIVE,
    "n_estimators": valid.integer(1),
    "subsample": valid.PROPORTION,
    "criterion": valid.one_of("deprecated", "friedman_mse", "squared_error"),
    "validation_fraction": valid.number("()", 0, 1),
    "n_iter_no_change": valid.integer(1) | valid.NONE,
}
_DOC = """
Parameters
----------
n_estimators : int
    The most boosting rounds.
subsample : float
    The fraction of the rows that each round draws.
criterion : str
    Has no effect, and scikit-learn is about to drop it.
init : estimator, "zero" or None
    What gives the raw scores to start from. It is cloned. None takes the best constant.
validation_fraction : float
    The fraction of the rows that early stopping holds out.
n_iter_no_change : int or None
    Stop when a round beats none of this many before it by `tol`. All rounds so far are kept.

Attributes
----------
n_estimators_ : int
    The number of rounds.
estimators_ : ndarray of shape (n_estimators_, n_trees_per_iteration_)
    Copies of the trees, whose leaves have their steps before `learning_rate`.
init_ : estimator or "zero"
    What gives the first raw scores.
max_features_ : int
    The number of features that each node tries.
train_score_ : ndarray of shape (n_estimators_,)
    The loss of each round's sample, after that round.
oob_scores_ : ndarray of shape (n_estimators_,)
    With `subsample` below 1, the loss of the other rows.
oob_improvement_ : ndarray of shape (n_estimators_,)
    By how much each of those is below the one before.
oob_score_ : float
    The last of `oob_scores_`.
node_statistics_ : ndarray of shape (n_nodes, 2)
    Each node's rows and, at a leaf, the squared error of its gradients. `estimators_` reads it.
"""
_DOCS = parameters.TREE_DOC, DOC, _DOC


def _valid_init(method: str) -> valid.Valid:
    has_both = valid.Valid(
        f"an estimator with fit and {method}", lambda x: hasattr(x, "fit") and hasattr(x, method)
    )
    return has_both | valid.one_of("zero") | valid.NONE


class _GradientBoosting(MemberSequence, BaseBooster):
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
        return DecisionTreeRegressor(**{name: getattr(self, name) for name in _TREE})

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
        self._model = Checkpoint(
            None,  # type: ignore[arg-type]
            baseline,
            loss=loss,
            train_score=self.train_score_,
            seed=valid.draw_seed(self.random_state),
            loss_parameters=loss.parameters,
        )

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


@namesake
@document(*_DOCS)
class GradientBoostingClassifier(_GradientBoosting, boosting.GradientBoostingClassifier):
    """scikit-learn's gradient boosting for classes, with exact splits.

    Parameters
    ----------
    loss : {"log_loss", "exponential"}
        What to minimise. "exponential" is for two classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The classes, sorted.
    n_classes_ : int
        Their number.

    Examples
    --------
    >>> from gpuensemble.sklearn import GradientBoostingClassifier
    >>> X, y = [[x] for x in range(20)], ["low"] * 10 + ["high"] * 10
    >>> GradientBoostingClassifier(n_estimators=5).fit(X, y).predict([[2], [17]]).tolist()
    ['low', 'high']
    """

    _valid: ClassVar = _VALID | {
        "loss": valid.one_of("log_loss", "exponential"),
        "init": _valid_init("predict_proba"),
    }

    def __init__(
        self,
        *,
        loss: str = "log_loss",
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample: float = 1.0,
        criterion: str = "deprecated",
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_depth: int | None = 3,
        min_impurity_decrease: float = 0.0,
        init: EstimatorLike = None,
        random_state: Seed = None,
        max_features: float | str | None = None,
        verbose: int = 0,
        max_leaf_nodes: int | None = None,
        warm_start: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        ccp_alpha: float = 0.0,
        max_bins: int | str = MAX_BINS,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def n_classes_(self) -> int:
        """The number of classes."""
        return len(self.classes_)

    @document()
    def staged_decision_function(self, X: TableLike) -> Iterator[Array]:  # type: ignore[override]
        """Compute the raw scores after each round.

        Yields
        ------
        array of shape (n_samples, n_trees_per_iteration_)
            Those of the rounds so far.
        """
        return self._answer_by_round(X, None, lambda _, raw: raw.T)

    @document()
    def apply(self, X: TableLike) -> Array:
        """Find the leaf that each row reaches in each tree.

        Returns
        -------
        array of shape (n_samples, n_estimators_, n_trees_per_iteration_)
            The node numbers.
        """
        leaves = super().apply(X)
        return leaves if leaves.ndim == 3 else leaves[..., None]


@namesake
@document(*_DOCS)
class GradientBoostingRegressor(_GradientBoosting, boosting.GradientBoostingRegressor):
    """scikit-learn's gradient boosting for a numeric target, with exact splits.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "huber", "quantile"}
        What to minimise.
    alpha : float
        The quantile of loss="quantile", or the fraction of the residuals that "huber" squares.

    Examples
    --------
    >>> from gpuensemble.sklearn import GradientBoostingRegressor
    >>> X, y = [[x] for x in range(20)], [0.0] * 10 + [10.0] * 10
    >>> model = GradientBoostingRegressor(n_estimators=1, learning_rate=1.0).fit(X, y)
    >>> model.predict([[2], [17]]).tolist()
    [0.0, 10.0]
    """

    _valid: ClassVar = _VALID | {
        "loss": valid.one_of("squared_error", "absolute_error", "huber", "quantile"),
        "init": _valid_init("predict"),
        "alpha": QUANTILE,
    }
    alpha: float
    quantile = huber_quantile = property(lambda self: self.alpha, doc="`alpha`, by our name.")  # type: ignore[assignment]

    def __init__(
        self,
        *,
        loss: str = "squared_error",
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample: float = 1.0,
        criterion: str = "deprecated",
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_depth: int | None = 3,
        min_impurity_decrease: float = 0.0,
        init: EstimatorLike = None,
        random_state: Seed = None,
        max_features: float | str | None = None,
        alpha: float = 0.9,
        verbose: int = 0,
        max_leaf_nodes: int | None = None,
        warm_start: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        ccp_alpha: float = 0.0,
        max_bins: int | str = MAX_BINS,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())
