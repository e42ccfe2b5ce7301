"""A member of an automatic ensemble: derived features, and then one model of the portfolio."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import issparse

from gpuensemble.aliases import EstimatorLike
from gpuensemble.automl.inputs import fit_inputs
from gpuensemble.automl.linear import LinearSettings, train_linear
from gpuensemble.automl.mlp import BATCH_ROWS, Batch, MlpSettings, train_mlp
from gpuensemble.automl.network import Layer, Network
from gpuensemble.automl.recipes import Recipe, to_sources, with_derived
from gpuensemble.automl.screening import choose_recipes, rank_columns
from gpuensemble.automl.table import Rows, Schema
from gpuensemble.automl.trees import fit_booster, fit_forest, refit_settings
from gpuensemble.base.estimator import Classifier, Estimator, Regressor

# What linear models and networks take at most: the most important columns, and samples of rows.
MOST_COLUMNS, MOST_CELLS, MOST_LINEAR_ROWS, MOST_HELD_OUT_ROWS = 160, 4_000_000, 20_000, 3_000


class MemberState(NamedTuple):
    recipes: list[Recipe]
    model: EstimatorLike | Network  # of the matrix with the recipes' columns
    importances: np.ndarray  # of the columns without them


class Member(Estimator):
    """It takes the ensemble's matrix as it is, with classes as their indices.

    `kind` is "booster", "extra_trees", "random_forest", "linear" or "mlp", and `settings` are that
    model's. `n_derived` is the number of derived features, or None for not even calendar parts.
    """

    state_: MemberState
    penalty_: float  # that a linear model has chosen

    def __init__(
        self,
        kind: str = "booster",
        settings: Mapping[str, Any] | None = None,
        n_derived: int | None = None,
        categorical: Sequence[int] = (),
        dates: Sequence[tuple[int, int]] = (),
        random_state: int = 0,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self.kind, self.settings, self.n_derived = kind, settings, n_derived
        self.categorical, self.dates = categorical, dates
        self.random_state, self.n_jobs, self.device = random_state, n_jobs, device

    def fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        sample_weight: np.ndarray | None = None,
        *,
        groups: np.ndarray | None = None,
        held_out: Rows | None = None,
        seconds_left: Callable[[], float] = lambda: math.inf,
    ) -> Self:
        """The held-out rows tell when to stop, as does the time."""
        self.n_features_in_, seed = X.shape[1], self.random_state
        if isinstance(self, Classifier):
            self.classes_ = np.flatnonzero(np.bincount(y))
            if held_out is not None:
                held_out = held_out.take(np.flatnonzero(np.isin(held_out.y, self.classes_)))
                held_out = held_out._replace(y=self.classes_.searchsorted(held_out.y))
            y = self.classes_.searchsorted(y)
        rows, recipes = Rows(X, y, sample_weight), []
        if self.kind in ("linear", "mlp"):  # before the derived columns take time and memory
            rows = rows.sample(self._most_rows(X.shape[1]), seed)
        if self.n_derived is not None and not issparse(X):
            schema = Schema(list(self.categorical), dict(self.dates))
            recipes = choose_recipes(rows, schema, self.n_derived, -math.inf, seed)
        rows = rows._replace(X=with_derived(rows.X, recipes))
        if held_out is not None:
            held_out = held_out._replace(X=with_derived(held_out.X, recipes))
            held_out = held_out if len(held_out.y) else None
        pairs = (j for j, recipe in enumerate(recipes, X.shape[1]) if recipe.is_categorical)
        categorical, settings = [*self.categorical, *pairs], dict(self.settings or {})
        model: EstimatorLike | Network
        if self.kind in ("linear", "mlp"):
            model = self._fit_network(rows, held_out, categorical, seconds_left)
            importances = model.importances(rows, seed)
        else:
            shared = {name: getattr(self, name) for name in ("random_state", "n_jobs", "device")}
            settings |= shared | {"categorical_features": categorical or None}
            if self.kind == "booster":
                model = fit_booster(rows, held_out, groups, settings, seconds_left)
            else:
                model = fit_forest(self.kind, rows, settings, seconds_left)
            importances = model.feature_importances_
        self.state_ = MemberState(recipes, model, to_sources(importances, recipes))
        return self

    def _most_rows(self, n_columns: int) -> int:
        most = MOST_LINEAR_ROWS
        if self.kind == "mlp":
            most = MlpSettings(**self.settings or {}).most_steps * BATCH_ROWS // 3
        return min(most, MOST_CELLS // min(n_columns, MOST_COLUMNS))

    def _fit_network(
        self,
        rows: Rows,
        held_out: Rows | None,
        categorical: list[int],
        seconds_left: Callable[[], float],
    ) -> Network:
        given, seed, n_columns = self.settings or {}, self.random_state, rows.X.shape[1]
        settings = MlpSettings(**given) if self.kind == "mlp" else LinearSettings(**given)
        importances = np.ones(n_columns)
        if n_columns > MOST_COLUMNS or getattr(settings, "n_components", 0):
            importances = rank_columns(rows, seed)
        columns = sorted(np.argsort(-importances, kind="stable")[:MOST_COLUMNS].tolist())
        inputs, values = fit_inputs(rows, columns, categorical, settings.n_ramps, seed)
        centre, scale = rows.centre_and_scale()

        def batch(own: Rows, values: np.ndarray) -> Batch:
            target = own.y if rows.n_classes else (own.y - centre) / (scale or 1.0)
            return Batch(values, target, own.relative_weights())

        train, held = batch(rows, values), None
        if held_out is not None:
            held_out = held_out.sample(MOST_HELD_OUT_ROWS, seed)
            held = batch(held_out, inputs.compute(held_out.X))
        began = time.perf_counter()

        def time_used() -> float:
            used = time.perf_counter() - began
            return used / (used + max(seconds_left(), 0.0))

        if isinstance(settings, MlpSettings):
            layers = train_mlp(train, held, rows.n_classes, settings, time_used, seed)
            return Network(inputs, _stored(layers), settings.activation, None, centre, scale)
        relevance = np.sqrt(
            importances / np.maximum(np.bincount(inputs.sources, None, n_columns), 1)
        )
        problem = train, held, rows.n_classes, settings, relevance[inputs.sources]
        layers, direct, self.penalty_ = train_linear(*problem, time_used, seed)
        return Network(inputs, _stored(layers), "cosine", direct, centre, scale)

    def learn_settings(self, by_fold: Sequence["Member"], rows: Rows, is_leisurely: bool) -> None:
        """Take what the folds' models have found, for a fit that holds out no rows."""
        found = {}
        if self.kind == "booster":
            found = refit_settings([one.state_.model for one in by_fold], rows, is_leisurely)
        elif self.kind == "linear":
            found = {"penalty": statistics.median_low(one.penalty_ for one in by_fold)}
        self.settings = {**(self.settings or {}), **found}

    def use_threads(self, n_jobs: int | None) -> None:
        """For prediction, as a fit may have had only its share."""
        self.n_jobs = n_jobs
        if not isinstance(self.state_.model, Network):
            self.state_.model.n_jobs = n_jobs

    def _call(self, method: str, X: np.ndarray) -> np.ndarray:
        recipes, model, _ = self.state_
        if issparse(X) and (recipes or isinstance(model, Network)):
            X = X.toarray()  # type: ignore[attr-defined]
        return getattr(model, method)(with_derived(X, recipes))


def _stored(layers: list[Layer]) -> list[Layer]:
    return [(weights.astype(np.float32), biases.astype(np.float64)) for weights, biases in layers]


class MemberClassifier(Classifier, Member):
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self._call("predict_proba", X)[:, : len(self.classes_)]


class MemberRegressor(Regressor, Member):
    def predict(self, X: np.ndarray) -> np.ndarray:
        return self._call("predict", X)
