"""LightGBM's scikit-learn estimators."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.class_weight import compute_sample_weight

from gpuensemble.aliases import ArrayLike, Seed, TableLike
from gpuensemble.compat.booster import File
from gpuensemble.compat.data import as_floats, on_host
from gpuensemble.compat.estimator import (
    PeerEstimator,
    both_columns,
    class_indices,
    classes_of,
    entry,
)
from gpuensemble.compat.objectives import Pair
from gpuensemble.compat.parameters import Parameters, as_list, weigh
from gpuensemble.lightgbm.basic import Booster, Dataset, Features
from gpuensemble.lightgbm.callback import EvalsLog, record_evaluation
from gpuensemble.lightgbm.engine import Callbacks, train
from gpuensemble.lightgbm.parameters import TABLE, metric_names

BySet = Sequence[ArrayLike] | Mapping[int, ArrayLike] | None
ClassWeight = Mapping[Any, float] | str | None


class LGBMModel(PeerEstimator):
    """The base of the estimators. The parameters are those of `lightgbm.LGBMModel`.

    Further keywords are parameters of `train`.
    """

    n_estimators: int
    class_weight: ClassWeight
    importance_type: str
    _default_objective = "regression"

    def __init__(
        self,
        *,
        boosting_type: str = "gbdt",
        num_leaves: int = 31,
        max_depth: int = -1,
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample_for_bin: int = 200_000,
        objective: str | Callable[..., Pair] | None = None,
        class_weight: ClassWeight = None,
        min_split_gain: float = 0.0,
        min_child_weight: float = 1e-3,
        min_child_samples: int = 20,
        subsample: float = 1.0,
        subsample_freq: int = 0,
        colsample_bytree: float = 1.0,
        reg_alpha: float = 0.0,
        reg_lambda: float = 0.0,
        random_state: Seed = None,
        n_jobs: int | None = None,
        importance_type: str = "split",
        **kwargs: object,
    ) -> None:
        self._keep_parameters(dict(locals()))

    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        init_score: ArrayLike = None,
        eval_set: Sequence[tuple[TableLike, ArrayLike]] | None = None,
        eval_names: Sequence[str] | None = None,
        *,
        group: ArrayLike = None,
        eval_X: TableLike = None,
        eval_y: ArrayLike = None,
        eval_sample_weight: BySet = None,
        eval_class_weight: Sequence[ClassWeight] | None = None,
        eval_init_score: BySet = None,
        eval_group: BySet = None,
        eval_metric: str | Callable[..., object] | Sequence[object] | None = None,
        eval_at: Sequence[int] | None = None,
        feature_name: str | Sequence[str] = "auto",
        categorical_feature: Features = "auto",
        callbacks: Callbacks = None,
        init_model: "File | Booster | LGBMModel | None" = None,
    ) -> Self:
        """Fit the model. The arguments are those of LightGBM's method."""
        if (eval_X is None) != (eval_y is None) or not (eval_X is None or eval_set is None):
            raise ValueError("Pass either eval_set, or both eval_X and eval_y.")
        if eval_X is not None:
            is_several = isinstance(eval_X, tuple)
            eval_set = list(zip(eval_X, eval_y, strict=True)) if is_several else [(eval_X, eval_y)]
        classes = classes_of(y) if isinstance(self, LGBMClassifier) else None

        def dataset(
            X: TableLike, y: ArrayLike, weights: ArrayLike, by_class: ClassWeight, *more: Any
        ) -> Dataset:
            if by_class is not None:
                weights = weigh(as_floats(weights), compute_sample_weight(by_class, on_host(y)))
            labels = y if classes is None else class_indices(y, classes)
            sizes, scores = more
            return Dataset(
                X, labels, None, weights, sizes, scores, feature_name, categorical_feature
            )

        data = dataset(X, y, sample_weight, self.class_weight, group, init_score)
        by_set = eval_sample_weight, eval_class_weight, eval_group, eval_init_score
        sets = [
            data
            if pair[0] is X and pair[1] is y
            else dataset(*pair, *(entry(x, k) for x in by_set))
            for k, pair in enumerate([eval_set] if isinstance(eval_set, tuple) else eval_set or ())
        ]
        params, log = self._parameters(classes, as_list(eval_metric)), EvalsLog()
        objective = params["objective"]
        params["objective"] = _on_dataset(objective) if callable(objective) else objective
        self._Booster = train(
            params | ({"ndcg_eval_at": eval_at} if eval_at else {}),
            data,
            self.n_estimators,
            sets,
            eval_names,
            [_on_dataset(metric) for metric in as_list(eval_metric) if callable(metric)],
            init_model.booster_ if isinstance(init_model, LGBMModel) else init_model,
            callbacks=[*(callbacks or ()), record_evaluation(log)],
        )
        self.objective_, self.evals_result_ = objective, log
        if classes is not None:
            self.classes_, self.n_classes_ = classes, len(classes)
        return self

    def _parameters(self, classes: np.ndarray | None, eval_metrics: list[Any]) -> Parameters:
        params = self.get_params()
        for name in "n_estimators", "class_weight", "importance_type":
            del params[name]
        default, names = self._default_objective, [m for m in eval_metrics if isinstance(m, str)]
        if classes is not None and len(classes) > 2:
            default, params["num_class"] = "multiclass", len(classes)
        if classes is not None:
            kind = "multi" if int(TABLE.read(params)["num_class"]) > 1 else "binary"
            stems = [name.removeprefix("multi_").removeprefix("binary_") for name in names]
            names = [
                f"{kind}_{stem}" if stem in ("logloss", "error") else name
                for name, stem in zip(names, stems, strict=True)
            ]
        aliases = [params.pop(name, None) for name in TABLE.names["loss"].split()]
        objective = params["objective"] = next(filter(None, reversed(aliases)), default)
        metrics = metric_names(TABLE.read(params)["eval_metric"])
        metrics = metrics or [default if callable(objective) else objective]
        return params | {"metric": [name for name in names if name not in metrics] + metrics}

    def predict(
        self,
        X: TableLike,
        raw_score: bool = False,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        **kwargs: Any,
    ) -> np.ndarray:
        """Predict, by default with the rounds up to the best. See `Booster.predict`."""
        return self.booster_.predict(X, start_iteration, num_iteration, raw_score, **kwargs)

    @property
    def booster_(self) -> Booster:
        """The fitted `Booster`."""
        return cast(Booster, self._fitted_booster())

    @property
    def best_iteration_(self) -> int:
        """The best round under early stopping, counted from 1; otherwise 0."""
        return self.booster_.best_iteration

    @property
    def best_score_(self) -> dict[str, dict[str, float]]:
        """By validation set and metric, the value in the best round, or else the last."""
        return self.booster_.best_score

    @property
    def n_estimators_(self) -> int:
        """The number of rounds that the model keeps."""
        return self.booster_.current_iteration()

    n_iter_, n_features_ = n_estimators_, PeerEstimator.n_features_in_

    @property
    def feature_name_(self) -> list[str]:
        """The names of the features."""
        return self.booster_.feature_name()

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's number of splits or total gain, by `importance_type`."""
        return self.booster_.feature_importance(self.importance_type)


def _on_dataset(function: Callable[..., Any]) -> Callable[[np.ndarray, Dataset], Any]:
    """A function of labels, predictions, and perhaps weights and groups, as `train` calls it."""
    count = len(inspect.signature(function).parameters)
    return lambda p, data: function(*[data.label, p, data.weight, data.group][:count])


class LGBMRegressor(RegressorMixin, LGBMModel):
    """Gradient boosting for a quantity, with the parameters of `lightgbm.LGBMRegressor`.

    Examples
    --------
    >>> from gpuensemble.lightgbm import LGBMRegressor
    >>> X, y = [[x] for x in range(40)], [0] * 20 + [10] * 20
    >>> LGBMRegressor().fit(X, y).predict([[30]]).round(1).tolist()
    [10.0]
    """


class LGBMClassifier(ClassifierMixin, LGBMModel):
    """Gradient boosting for classes, with the parameters of `lightgbm.LGBMClassifier`.

    Examples
    --------
    >>> from gpuensemble.lightgbm import LGBMClassifier
    >>> X, y = [[x] for x in range(40)], ["low"] * 20 + ["high"] * 20
    >>> LGBMClassifier().fit(X, y).predict([[2], [37]]).tolist()
    ['low', 'high']
    """

    _default_objective = "binary"

    def _gives_classes(self, raw_score: bool, options: Parameters) -> bool:
        others = raw_score, options.get("pred_leaf"), options.get("pred_contrib")
        return not any(others) and not callable(self.objective_)

    def predict_proba(
        self, X: TableLike, raw_score: bool = False, *args: Any, **kwargs: Any
    ) -> np.ndarray:
        """Predict a probability for each class. A custom objective gives raw scores."""
        p = super().predict(X, raw_score, *args, **kwargs)
        return both_columns(p) if self._gives_classes(raw_score, kwargs) else p

    def predict(
        self, X: TableLike, raw_score: bool = False, *args: Any, **kwargs: Any
    ) -> np.ndarray:
        """Predict the classes. A custom objective gives raw scores."""
        p = self.predict_proba(X, raw_score, *args, **kwargs)
        return self.classes_[p.argmax(axis=1)] if self._gives_classes(raw_score, kwargs) else p

    def decision_function(self, X: TableLike, **kwargs: Any) -> np.ndarray:
        """Compute the raw scores."""
        return super().predict(X, True, **kwargs)


class LGBMRanker(LGBMModel):
    """LambdaMART, with the parameters of `lightgbm.LGBMRanker`. `fit` needs `group`.

    Examples
    --------
    >>> from gpuensemble.lightgbm import LGBMRanker
    >>> X, y = [[0], [1]] * 20, [0, 1] * 20
    >>> LGBMRanker().fit(X, y, group=[4] * 10).predict([[0], [1]]).argmax().item()
    1
    """

    _default_objective = "lambdarank"
