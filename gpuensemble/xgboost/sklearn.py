"""XGBoost's scikit-learn estimators."""

from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import narwhals.stable.v2 as nw
import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from gpuensemble.aliases import ArrayLike, Seed, TableLike
from gpuensemble.compat.booster import File
from gpuensemble.compat.estimator import (
    PeerEstimator,
    both_columns,
    class_indices,
    classes_of,
    entry,
)
from gpuensemble.compat.objectives import LINKS, Pair
from gpuensemble.compat.parameters import Parameters, as_list
from gpuensemble.data.frames import column_names, is_frame
from gpuensemble.xgboost.callback import EvalsLog, TrainingCallback
from gpuensemble.xgboost.core import Booster, DMatrix
from gpuensemble.xgboost.parameters import TABLE, objective_of
from gpuensemble.xgboost.training import train

Objective = str | Callable[..., Pair] | None
EvalSet = Sequence[tuple[TableLike, ArrayLike]] | None
BySet = Sequence[ArrayLike] | None
Rounds = tuple[int, int] | None

# The parameters that are not those of `train`.
OWN = (
    "n_estimators",
    "missing",
    "importance_type",
    "enable_categorical",
    "feature_types",
    "early_stopping_rounds",
    "callbacks",
)


class XGBModel(PeerEstimator):
    """The base of the estimators. The parameters are those of `xgboost.XGBModel`.

    None means XGBoost's default. Further keywords are parameters of `train`.
    """

    _Booster: Booster
    objective: Objective
    n_estimators: int | None
    missing: float
    importance_type: str | None
    feature_types: Sequence[str] | None
    eval_metric: Any
    early_stopping_rounds: int | None
    callbacks: Sequence[TrainingCallback] | None

    def __init__(
        self,
        *,
        objective: Objective = None,
        n_estimators: int | None = None,
        learning_rate: float | None = None,
        max_depth: int | None = None,
        max_leaves: int | None = None,
        max_bin: int | None = None,
        grow_policy: str | None = None,
        min_child_weight: float | None = None,
        gamma: float | None = None,
        reg_alpha: float | None = None,
        reg_lambda: float | None = None,
        max_delta_step: float | None = None,
        subsample: float | None = None,
        colsample_bytree: float | None = None,
        colsample_bylevel: float | None = None,
        colsample_bynode: float | None = None,
        scale_pos_weight: float | None = None,
        base_score: float | Sequence[float] | None = None,
        monotone_constraints: str | Sequence[int] | dict[str, int] | None = None,
        interaction_constraints: str | Sequence[Sequence[int | str]] | None = None,
        missing: float = np.nan,
        enable_categorical: bool = True,
        feature_types: Sequence[str] | None = None,
        importance_type: str | None = None,
        eval_metric: str | Callable[..., float] | Sequence[str] | None = None,
        early_stopping_rounds: int | None = None,
        callbacks: Sequence[TrainingCallback] | None = None,
        booster: str | None = None,
        tree_method: str | None = None,
        verbosity: int | None = None,
        random_state: Seed = None,
        n_jobs: int | None = None,
        device: str | None = None,
        **kwargs: object,
    ) -> None:
        self._keep_parameters(dict(locals()))

    def get_xgb_params(self) -> Parameters:
        """The parameters for `train`."""
        given = self.get_params().items()
        return {name: value for name, value in given if name not in OWN and not callable(value)}

    def get_num_boosting_rounds(self) -> int:
        """The most rounds of a fit."""
        return 100 if self.n_estimators is None else self.n_estimators

    def get_booster(self) -> Booster:
        """The fitted `Booster`."""
        return cast(Booster, self._fitted_booster())

    def _matrix(self, X: TableLike, y: ArrayLike = None, **more: ArrayLike) -> DMatrix:
        return DMatrix(X, y, missing=self.missing, feature_types=self.feature_types, **more)

    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        base_margin: ArrayLike = None,
        eval_set: EvalSet = None,
        verbose: bool | int | None = True,
        xgb_model: "File | Booster | XGBModel | None" = None,
        sample_weight_eval_set: BySet = None,
        base_margin_eval_set: BySet = None,
    ) -> Self:
        """Fit the model. The arguments are those of XGBoost's method."""
        given = {"weight": sample_weight, "base_margin": base_margin}
        by_set = {"weight": sample_weight_eval_set, "base_margin": base_margin_eval_set}
        return self._fit(X, y, given, eval_set, by_set, verbose, xgb_model)

    def _fit(
        self,
        X: TableLike,
        y: ArrayLike,
        given: Parameters,
        eval_set: EvalSet,
        by_set: Parameters,
        verbose: bool | int | None,
        earlier: "File | Booster | XGBModel | None",
        **settled: object,
    ) -> Self:
        """`settled` has the parameters that follow from the labels."""
        eval_set = list(eval_set or ())
        for name, values in by_set.items():
            if values is not None and len(values) != len(eval_set):
                raise ValueError(f"The {name}s of eval_set must have an entry for each set.")
        evals = [
            (self._matrix(*pair, **{n: entry(v, k) for n, v in by_set.items()}), f"validation_{k}")
            for k, pair in enumerate(eval_set)
        ]
        metrics, log = as_list(self.eval_metric), cast(EvalsLog, {})
        named = {"eval_metric": [metric for metric in metrics if not callable(metric)]}
        functions = [metric for metric in metrics if callable(metric)]

        def objective(raw: np.ndarray, data: DMatrix) -> Pair:
            return _call(self.objective, raw, data)

        def measure(prediction: np.ndarray, data: DMatrix) -> list[tuple[str, float]]:
            return [(one.__name__, self._measure(one, prediction, data)) for one in functions]

        self._Booster = train(
            self.get_xgb_params() | named | settled,
            self._matrix(X, y, **given),
            self.get_num_boosting_rounds(),
            evals,
            objective if callable(self.objective) else None,
            early_stopping_rounds=self.early_stopping_rounds,
            evals_result=log,
            verbose_eval=verbose,
            xgb_model=earlier.get_booster() if isinstance(earlier, XGBModel) else earlier,
            callbacks=self.callbacks,
            custom_metric=measure if functions else None,
        )
        self.evals_result_ = log
        return self

    def _measure(self, metric: Callable[..., float], p: np.ndarray, data: DMatrix) -> float:
        return _call(metric, p, data)

    def _predict(
        self, X: TableLike, base_margin: ArrayLike, rounds: Rounds, **options: bool
    ) -> np.ndarray:
        booster = self.get_booster()
        if rounds is None or rounds[1] == 0:
            rounds = 0, int(booster.attr("best_iteration") or -1) + 1
        data = self._matrix(X, base_margin=base_margin)
        return booster.predict(data, iteration_range=rounds, **options)

    def predict(
        self,
        X: TableLike,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: ArrayLike = None,
        iteration_range: Rounds = None,
    ) -> np.ndarray:
        """Predict, by default with the rounds up to the best."""
        options = {"output_margin": output_margin, "validate_features": validate_features}
        return self._predict(X, base_margin, iteration_range, **options)

    def apply(self, X: TableLike, iteration_range: Rounds = None) -> np.ndarray:
        """The number of the leaf that each row reaches in each tree."""
        return self._predict(X, None, iteration_range, pred_leaf=True)

    def evals_result(self) -> EvalsLog:
        """By validation set and metric, the value after each round."""
        if not getattr(self, "evals_result_", None):
            raise ValueError("There are no results, since fit has had no eval_set.")
        return self.evals_result_

    @property
    def best_iteration(self) -> int:
        """The best round under early stopping, counted from 0."""
        return self.get_booster().best_iteration

    @property
    def best_score(self) -> float:
        """The metric in the best round under early stopping."""
        return self.get_booster().best_score

    @property
    def feature_importances_(self) -> np.ndarray:
        """The fractions of `importance_type`, by default of the mean gain."""
        booster = self.get_booster()
        scores = booster.get_score(importance_type=self.importance_type or "gain")
        names = booster.feature_names or [f"f{k}" for k in range(self.n_features_in_)]
        return np.array([scores.get(name, 0.0) for name in names]) / (sum(scores.values()) or 1.0)

    @property
    def intercept_(self) -> np.ndarray:
        """The base score."""
        booster = self.get_booster()
        link = objective_of(TABLE.read(booster.params)).link
        return LINKS[link](booster._baseline) if link in ("sigmoid", "exp") else booster._baseline

    def save_model(self, fname: File) -> None:
        """Save the model for `load_model`. XGBoost itself cannot read the file."""
        self.get_booster().save_model(fname)

    def load_model(self, fname: File | bytes | bytearray) -> None:
        """Load a model that gpuensemble or XGBoost has saved."""
        self._Booster = Booster(model_file=fname)
        self.objective = self._Booster.params.get("objective")


def _classes_of(booster: Booster) -> np.ndarray:
    return np.array(booster._classes or range(max(int(booster.params.get("num_class", 0)), 2)))


def _call(function: Any, prediction: np.ndarray, data: DMatrix) -> Any:
    weights = {} if data.weight is None else {"sample_weight": data.weight}
    return function(data.label, prediction, **weights)


class XGBRegressor(RegressorMixin, XGBModel):
    """Gradient boosting for quantities, with the parameters of `xgboost.XGBRegressor`.

    Examples
    --------
    >>> from gpuensemble.xgboost import XGBRegressor
    >>> XGBRegressor().fit([[0], [1]], [0, 10]).predict([[1]]).round(1).tolist()
    [10.0]
    """

    def __init__(self, *, objective: Objective = "reg:squarederror", **kwargs: Any) -> None:
        super().__init__(objective=objective, **kwargs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class XGBClassifier(ClassifierMixin, XGBModel):
    """Gradient boosting for classes or labels, with the parameters of `xgboost.XGBClassifier`.

    Unlike XGBoost's, it takes classes of any values.

    Examples
    --------
    >>> from gpuensemble.xgboost import XGBClassifier
    >>> X, y = [[x] for x in range(20)], [0] * 10 + [1] * 10
    >>> XGBClassifier(max_depth=2).fit(X, y).predict([[2], [17]]).tolist()
    [0, 1]
    """

    def __init__(self, *, objective: Objective = "binary:logistic", **kwargs: Any) -> None:
        super().__init__(objective=objective, **kwargs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit(  # type: ignore[override]
        self, X: TableLike, y: ArrayLike, given: Parameters, eval_set: EvalSet, *more: Any
    ) -> Self:
        classes, name = classes_of(y), self.objective
        earlier = more[-1].get_booster() if isinstance(more[-1], XGBModel) else more[-1]
        if earlier is not None:  # these rows may lack some of its classes
            earlier = Booster(model_file=earlier)
            known = _classes_of(earlier)
            classes, more = (
                known if np.isin(classes, known).all() else classes,
                (*more[:-1], earlier),
            )
        settled: Parameters = {"objective": name if isinstance(name, str) else "binary:logistic"}
        if len(classes) > 2:
            kind = name if name == "multi:softmax" else "multi:softprob"
            settled = {"objective": kind, "num_class": len(classes)}
        sets = [(X_val, class_indices(y_val, classes)) for X_val, y_val in eval_set or ()]
        super()._fit(X, class_indices(y, classes), given, sets, *more, **settled)
        self.classes_, self.n_classes_ = classes, len(classes)
        self._Booster._classes = classes.tolist()
        return self

    def load_model(self, fname: File | bytes | bytearray) -> None:
        """Load a model that gpuensemble or XGBoost has saved."""
        super().load_model(fname)
        self.classes_ = _classes_of(self._Booster)
        self.n_classes_ = len(self.classes_)

    def predict_proba(
        self,
        X: TableLike,
        validate_features: bool = True,
        base_margin: ArrayLike = None,
        iteration_range: Rounds = None,
    ) -> np.ndarray:
        """Predict a probability for each class, or for each label's being 1."""
        is_raw = self.get_booster().params.get("objective") == "multi:softmax"
        p = super().predict(X, is_raw, validate_features, base_margin, iteration_range)
        return softmax(p, axis=1) if is_raw else both_columns(p)

    def predict(
        self,
        X: TableLike,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: ArrayLike = None,
        iteration_range: Rounds = None,
    ) -> np.ndarray:
        """Predict the classes or the raw scores, by default with the rounds up to the best."""
        p = super().predict(X, output_margin, validate_features, base_margin, iteration_range)
        if output_margin:
            return p
        name = self._Booster.params.get("objective")
        if name == "multi:softprob":
            return self.classes_[p.argmax(axis=1)]
        return self.classes_.take((p if name == "multi:softmax" else p > 0.5).astype(np.intp))


class XGBRanker(XGBModel):
    """LambdaMART, with the parameters of `xgboost.XGBRanker`.

    Examples
    --------
    >>> from gpuensemble.xgboost import XGBRanker
    >>> X, y = [[0], [1]] * 20, [0, 1] * 20
    >>> XGBRanker().fit(X, y, group=[4] * 10).predict([[0], [1]]).argmax().item()
    1
    """

    def __init__(self, *, objective: Objective = "rank:ndcg", **kwargs: Any) -> None:
        super().__init__(objective=objective, **kwargs)

    def _matrix(self, X: TableLike, y: ArrayLike = None, **more: ArrayLike) -> DMatrix:
        if is_frame(X) and "qid" in column_names(X):
            frame = nw.from_native(X, eager_only=True)
            X, more["qid"] = frame.drop("qid").to_native(), frame["qid"].to_numpy()
        if y is not None and more.get("qid") is None and more.get("group") is None:
            raise ValueError("Ranking needs group, qid, or a column of X named qid.")
        return super()._matrix(X, y, **more)

    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        group: ArrayLike = None,
        qid: ArrayLike = None,
        base_margin: ArrayLike = None,
        eval_set: EvalSet = None,
        eval_group: BySet = None,
        eval_qid: BySet = None,
        verbose: bool | int | None = True,
        xgb_model: File | Booster | XGBModel | None = None,
        sample_weight_eval_set: BySet = None,
        base_margin_eval_set: BySet = None,
    ) -> Self:
        """Fit the model. The arguments are those of XGBoost's method; weights are by query."""
        given = {"weight": sample_weight, "base_margin": base_margin, "group": group, "qid": qid}
        others = sample_weight_eval_set, base_margin_eval_set, eval_group, eval_qid
        by_set = dict(zip(given, others, strict=True))
        return self._fit(X, y, given, eval_set, by_set, verbose, xgb_model)

    def _measure(self, metric: Callable[..., float], p: np.ndarray, data: DMatrix) -> float:
        ends = np.cumsum(data.group)[:-1]
        queries = zip(np.split(data.label, ends), np.split(p, ends), strict=True)
        scores = [metric(y, own) if len(y) > 1 else 1.0 for y, own in queries]
        return float(np.average(scores, weights=data.group))

    def score(self, X: TableLike, y: ArrayLike) -> float:
        """The last metric, for a frame that has a column named qid."""
        data = self._matrix(X, y)
        if callable(self.eval_metric):
            return self._measure(self.eval_metric, self.get_booster().predict(data), data)
        return list(self.get_booster()._evaluate(data).values())[-1]
