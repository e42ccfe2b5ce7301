"""How scikit-learn's histogram booster is fitted: our loop, with its settings and its stopping."""

import copy
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Self

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.utils import check_random_state, resample

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.losses import safe_log
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.base import parameters as valid
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.base.parameters import CategoricalFeatures
from gpuensemble.base.prediction import with_scores
from gpuensemble.boosting.hold_out import HoldOut
from gpuensemble.boosting.loop import Booster, Plan, make_booster
from gpuensemble.boosting.model import Checkpoint
from gpuensemble.boosting.stopping import Sets, StoppingRule
from gpuensemble.boosting.training import FitResult
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.weights import Weights
from gpuensemble.objectives.metrics import default_metric
from gpuensemble.sklearn.booster import DOC, BaseBooster, Rows, without_trees

Scoring = str | Callable[..., float] | None

# scikit-learn's constants: the least Hessian of a leaf, the rows above which it stops early
# unasked, and the training rows that a scorer gets.
MIN_HESSIAN, LARGE_TABLE, SCORED_ROWS = 1e-3, 10_000, 10_000
# As `min_samples_leaf`, this is 1, but has the Hessians carry the nodes' counts of rows.
COUNTED = 1.5
# The losses of which it reports half of what we do.
HALVED = "squared_error", "poisson", "gamma"


class HistBooster(BaseBooster):
    _rounds_parameter = "max_iter"
    __metadata_request__fit: ClassVar = {"X_val": True, "y_val": True, "sample_weight_val": True}

    max_iter: int
    l2_regularization: float
    max_features: float
    early_stopping: bool | str
    scoring: Scoring
    n_iter_no_change: int

    @property
    def n_estimators(self) -> int:  # type: ignore[override]
        """`max_iter`, by the name that gpuensemble's boosters give it."""
        return self.max_iter

    @property
    def n_iter_(self) -> int:
        """The number of rounds."""
        return self.state_.n_rounds

    @document(DOC)
    @all_or_nothing
    def fit(  # type: ignore[override]
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        X_val: TableLike = None,
        y_val: ArrayLike = None,
        sample_weight_val: ArrayLike = None,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X_val : array-like or data frame of shape (n_val, n_features)
            Validation rows for early stopping, in place of held-out ones.
        y_val : array-like of shape (n_val,)
            Their targets.
        sample_weight_val : array-like of shape (n_val,)
            Their weights.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_parameters()
        rows, earlier = self._read_rows(X, y, sample_weight), self._earlier_model()
        rows = rows._replace(weights=self._weights_of(rows))
        validation, is_given = (X_val, y_val, sample_weight_val), X_val is not None
        is_automatic = isinstance(self.early_stopping, str)
        if is_given and not self.early_stopping:
            raise ValueError("X_val is for early stopping, but early_stopping is False.")
        stops = is_given or len(rows.y) > LARGE_TABLE if is_automatic else self.early_stopping
        self.do_early_stopping_, seed = bool(stops), self.random_state
        seed = check_random_state(seed) if valid.is_integer(seed) else seed
        self._seed = valid.draw_seed(seed) if earlier is None else earlier.seed
        if stops and self.validation_fraction is not None and not is_given and y_val is None:
            rows, validation = self._split(rows, self._seed)
        self._total_weight = len(rows.y) if rows.weights is None else float(rows.weights.sum())
        if earlier is None:
            self.train_score_, self.validation_score_ = np.empty(0), np.empty(0)
        names = "X_val", "y_val", "sample_weight_val"
        super().fit(*rows, **dict(zip(names, validation, strict=True)))
        del self._seed, self._total_weight
        return self

    def _weights_of(self, rows: Rows) -> np.ndarray | None:
        return rows.weights

    def _weigh(self, backend: Backend, data: Dataset, training: Dataset) -> Dataset:
        """`_weights_of` has weighed the classes."""
        return data

    def _check_validation_parameters(self, has_rows: bool) -> None:
        """`fit` has held out the rows."""

    @property
    def _categorical_features(self) -> CategoricalFeatures:
        given = self.categorical_features
        return None if isinstance(given, str) and given == "from_dtype" else given

    def _learn_table(self, X: TableLike) -> tuple[TableLike, Encoding]:
        """A pandas category column has no order, and if it is not listed may hold numbers."""
        dtypes = dict(X.dtypes.items()) if hasattr(getattr(X, "dtypes", None), "items") else {}
        kinds = {name: one for name, one in dtypes.items() if hasattr(one, "categories")}
        X = X.copy(deep=False) if kinds else X
        for name, kind in kinds.items():
            is_number = kind.categories.dtype.kind in "iuf"
            if isinstance(self.categorical_features, str) or not is_number:
                X[name] = X[name].cat.as_unordered()
            else:  # `categorical_features` decides
                X[name] = np.asarray(X[name])
        return super()._learn_table(X)

    def _train(
        self,
        plans: list[Plan],
        stopping: StoppingRule,
        data: Dataset,
        validation: Sets,
        hold_out: HoldOut | None,
    ) -> FitResult:
        plan, progress = self._translated(plans[0], data), stopping.progress
        data = data._replace(weights=_as_values(plan.backend, data.weights))
        booster = make_booster(plan, data, *validation.values())
        scorers = self._scorers(booster, data, validation) if self.do_early_stopping_ else []
        histories = self.train_score_.tolist(), self.validation_score_.tolist()

        def score() -> dict[str, float]:
            for history, scorer in zip(histories, scorers, strict=False):
                history.append(scorer())
            return dict(zip(("train", "validation"), (x[-1] for x in histories if x), strict=False))

        if plan.earlier is None:
            score()
        progress.start(self.max_iter - booster.n_rounds, "round")
        while booster.n_rounds < self.max_iter:
            booster.add_round()
            progress.advance(1, score().copy)
            if scorers and self._has_stalled(histories[len(scorers) - 1]):
                break
        self.train_score_, self.validation_score_ = map(np.array, histories)
        return FitResult(_finish(booster), plan, {})

    def _translated(self, plan: Plan, data: Dataset) -> Plan:
        # Our Hessians of the softmax are doubled. We rescale small weights, and some losses.
        ratio, n_features = 2.0 if plan.loss.is_softmax else 1.0, self.n_features_in_
        unit = ratio * data.weights.total(data.n_rows) / self._total_weight
        start = plan.loss.initial_scores(plan.backend, data)
        unit /= start.divisor
        if plan.loss.is_softmax:
            plan.loss.initial_score = start.baseline - statistics.fmean(start.baseline)
        settings = plan.settings._replace(
            learning_rate=ratio * float(self.learning_rate),
            reg_lambda=unit * self.l2_regularization,
            min_child_weight=unit * MIN_HESSIAN,
            colsample_bynode=math.ceil(self.max_features * n_features) / n_features,
            max_delta_step=math.inf,
            min_samples_leaf=max(self.min_samples_leaf, COUNTED),  # type: ignore[arg-type]
        )
        return plan._replace(settings=settings, seed=self._seed)

    def _has_stalled(self, scores: list[float]) -> bool:
        patience = self.n_iter_no_change
        return len(scores) > patience and not any(
            score > scores[-patience - 1] + self.tol for score in scores[-patience:]
        )

    def _scorers(
        self, booster: Booster, data: Dataset, validation: Sets
    ) -> list[Callable[[], float]]:
        """What scores the model as it stands, on the training rows and on any validation rows."""
        backend, loss = booster.plan.backend, booster.plan.loss
        held_out = list(zip(validation.values(), booster.validation_raws, strict=True))
        if self.scoring != "loss":
            scorer = partial(self._scorer, booster)
            training = scorer(data, booster.steps.raw, SCORED_ROWS)
            return [training, *(scorer(rows, raw, rows.n_rows) for rows, raw in held_out)]

        def negated(rows: Dataset, measure: Callable[[], float], power: int) -> Callable[[], float]:
            constant = _deviance_constant(loss.name, rows)
            return lambda: constant - measure() ** power / (2 if loss.name in HALVED else 1)

        def training_loss() -> float:
            return booster.steps.mean_losses(booster.workspace, booster.loss_unit)[-1]

        def validation_loss(rows: Dataset, raw: Array) -> Callable[[], float]:
            measure = default_metric(loss).prepare(backend, loss, rows)
            return lambda: measure(raw)()

        scorers = [negated(data, training_loss, 1)]
        for rows, raw in held_out:
            scorers.append(negated(rows, validation_loss(rows, raw), 1 + (loss.metric == "rmse")))
        return scorers

    def _scorer(
        self, booster: Booster, data: Dataset, raw: Array, most_rows: int
    ) -> Callable[[], float]:
        """`scoring` gets a copy of the estimator, which answers from the rows' raw scores."""
        backend, loss, model = booster.plan.backend, booster.plan.loss, copy.copy(self)
        model._model = without_trees(loss, booster.baseline, self._seed)
        y, rows = backend.to_host(data.target[0, :]), np.arange(data.n_rows)
        y = self.classes_[y.astype(np.intp)] if data.classes else y
        if len(rows) > most_rows:
            how = {"random_state": self._seed, "stratify": y if data.classes else None}
            rows = np.sort(resample(rows, n_samples=most_rows, replace=False, **how))
        X, keywords = data.features.host_rows(rows), {}
        if data.is_weighted:
            weights = data.weights.times(backend.xp.ones_like(raw[0, :]))
            keywords["sample_weight"] = backend.to_host(weights)[rows]
        scorer, host = check_scoring(self, self.scoring), backend_of(rows, self.n_jobs)

        def score() -> float:
            answering = with_scores(model, host, np.take(backend.to_host(raw), rows, axis=1))
            return float(scorer(answering, X, y[rows], **keywords))

        return score


def _as_values(backend: Backend, weights: Weights) -> Weights:
    """Weights that do not count as repeated rows."""
    if weights.repeats is None:
        return weights
    scale = math.ldexp(0.5, math.frexp(int(backend.xp.max(weights.repeats)))[1])
    return Weights(values=to_float(weights.repeats) / scale, scale=scale)


def _deviance_constant(loss: str, data: Dataset) -> float:
    """What half a deviance has beyond scikit-learn's loss."""
    y = data.target[0, :]
    if loss == "poisson":
        return data.weights.mean(y * safe_log(y) - y)
    return -data.weights.mean(safe_log(y) + 1.0) if loss == "gamma" else 0.0


def _finish(booster: Booster) -> Checkpoint:
    """The model, with counts of rows for its covers."""
    mask, grown = (1 << booster.params.count_bits) - 1, booster.workspace.trees()
    model = booster.finish(booster.n_rounds)
    if mask and grown:
        counts = np.concatenate([tree.nodes[:, record.HESSIAN] & mask for tree in grown])
        model.trees.cover[-len(counts) :] = counts / booster.units[0]
    return model
