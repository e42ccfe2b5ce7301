"""`DMatrix` and `Booster`."""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import gen_batches

from gpuensemble.aliases import ArrayLike, EstimatorLike, TableLike
from gpuensemble.compat.booster import BaseBooster, File
from gpuensemble.compat.data import (
    Data,
    as_floats,
    columns_to_fill,
    on_host,
    run_lengths,
    unstored_as_missing,
    with_nan_for,
)
from gpuensemble.compat.metrics import Metric
from gpuensemble.compat.parameters import Parameters, Plan, as_list
from gpuensemble.compat.training import CustomObjective, Run, boost
from gpuensemble.xgboost.parameters import TABLE, metrics_of, plan_of

GivenParameters = Parameters | Iterable[tuple[str, object]] | None
# The most cells of a sparse matrix that are dense at once.
DENSE_CELLS = 1 << 24
FIELDS = "label", "weight", "base_margin", "group"
BOUNDS = "label_lower_bound", "label_upper_bound"


class DMatrix(Data):
    """Features with their labels and weights. The arguments are those of `xgboost.DMatrix`.

    It refers to `data` and does not copy it. What a sparse matrix does not store is missing.
    """

    def __init__(
        self,
        data: TableLike,
        label: ArrayLike = None,
        *,
        weight: ArrayLike = None,
        base_margin: ArrayLike = None,
        missing: float | None = None,
        silent: bool = False,
        feature_names: Iterable[str] | None = None,
        feature_types: Sequence[str] | None = None,
        nthread: int | None = None,
        group: ArrayLike = None,
        qid: ArrayLike = None,
        label_lower_bound: ArrayLike = None,
        label_upper_bound: ArrayLike = None,
        feature_weights: None = None,
        enable_categorical: bool = True,
    ) -> None:
        TABLE.check({"feature_weights": feature_weights})
        if qid is not None:
            group = run_lengths(qid := on_host(qid).ravel())
            if len(group) != len(np.unique(qid)):
                raise ValueError("The rows of each qid must be consecutive. Sort them by it.")
        super().__init__(data, label, weight, base_margin, group, feature_names)
        self.data, self.feature_types = with_nan_for(missing, self.data), feature_types
        self.set_info(label_lower_bound=label_lower_bound, label_upper_bound=label_upper_bound)

    def set_float_info(self, field: str, data: ArrayLike) -> None:
        """Set the "label", "weight", "base_margin", "group" or a bound of the label."""
        if field in BOUNDS:  # which take the label's place
            is_set = self.label is not None and self.label.shape[1:] == (2,)
            self.label = self.label.copy() if is_set else np.tile([0, np.inf], (self.num_row(), 1))
            self.label[:, BOUNDS.index(field)] = as_floats(data)
        else:
            setters = {name: getattr(self, f"set_{name}") for name in FIELDS}
            TABLE.choose("field", field, setters)(data)

    def set_info(self, **fields: ArrayLike) -> None:
        """Set several of the fields of `set_float_info`."""
        for field, data in fields.items():
            if data is not None:
                self.set_float_info(field, data)

    @property
    def row_weights(self) -> np.ndarray | None:
        """The weight of each row, which in ranking is that of its query."""
        if self.weight is None or self.group is None or len(self.weight) != len(self.group):
            return self.weight
        return np.repeat(self.weight, self.group)

    def get_weight(self) -> np.ndarray:
        """The weights, or an empty array."""
        return np.empty(0) if self.weight is None else self.weight

    def get_base_margin(self) -> np.ndarray:
        """The base margins, or an empty array."""
        return np.empty(0) if self.offset is None else self.offset

    def set_base_margin(self, margin: ArrayLike) -> None:
        """Set the raw scores to which the trees are added."""
        self.offset = as_floats(margin)

    def num_row(self) -> int:
        """The number of rows."""
        return self.data.shape[0]

    def num_col(self) -> int:
        """The number of features."""
        return self.data.shape[1]

    def slice(self, rindex: ArrayLike, allow_groups: bool = False) -> Self:
        """The rows with those indices."""
        return self._take(rindex)


class QuantileDMatrix(DMatrix):
    """A `DMatrix`. Training bins it by the parameter `max_bin`, so it needs no `ref`."""

    def __init__(
        self,
        data: TableLike,
        label: ArrayLike = None,
        *,
        max_bin: int | None = None,
        ref: DMatrix | None = None,
        **kwargs: ArrayLike,
    ) -> None:
        super().__init__(data, label, **kwargs)


def as_dict(params: GivenParameters) -> Parameters:
    """A list of pairs may name several metrics."""
    pairs = list(params.items() if isinstance(params, dict) else params or ())
    metrics = [one for name, value in pairs if name == "eval_metric" for one in as_list(value)]
    given = {name: value for name, value in pairs if value is not None}
    return given | ({"eval_metric": metrics} if metrics else {})


class Booster(BaseBooster):
    """A model, with the common methods of `xgboost.Booster`. `train` makes one.

    Parameters
    ----------
    params : dict, default=None
        XGBoost's parameters.
    cache : sequence of DMatrix, default=None
        Not used.
    model_file : path, bytes or Booster, default=None
        A model that this class or XGBoost has saved.
    """

    _table = TABLE
    _saved = (*BaseBooster._saved, "feature_types", "_filled", "_attributes", "_classes")

    def __init__(
        self,
        params: GivenParameters = None,
        cache: Sequence[DMatrix] | None = None,
        model_file: "File | bytes | bytearray | Booster | None" = None,
    ) -> None:
        super().__init__({})
        self.feature_types: Sequence[str] | None = None
        self._filled: list[int] | None = None  # for `unstored_as_missing`
        self._attributes: dict[str, str] = {}
        self._classes: list[object] = []  # of the XGBClassifier that it belongs to
        if isinstance(model_file, Booster):
            vars(self).update(vars(model_file))
        elif model_file is not None:
            self._load(model_file)
        self.set_param(params)

    def _describe_import(self, model: bytes, estimator: EstimatorLike) -> None:
        parallel = re.findall(rb"num_parallel_tree(?:SL.{8}|\W+)(\d+)", model, re.DOTALL)
        self._step = int(parallel[-1]) if parallel else 1
        objective = re.findall(rb"(?:reg|binary|multi|count|rank|survival):[a-z]+", model)[-1]
        self.params = {"objective": objective.decode()}
        if objective.startswith(b"multi"):
            self.params["num_class"] = len(estimator.classes_)
        if estimator.best_score_ is not None:
            step = self._step * (1 + (self.params.get("num_class") == 2))
            best = estimator.best_iteration_ // step
            self.set_attr(best_iteration=best, best_score=estimator.best_score_)

    def _learn_features(self, train: Data) -> None:
        super()._learn_features(train)
        self.feature_types = getattr(train, "feature_types", None)
        self._filled = columns_to_fill(train.data)

    def _mark_missing(self, X: TableLike) -> TableLike:
        return unstored_as_missing(X, self._filled)

    def _plan(self, train: Data, is_custom: bool) -> Plan:
        plan = plan_of(TABLE.read(self.params), train, is_custom)
        if marked := [k for k, kind in enumerate(self.feature_types or ()) if kind == "c"]:
            plan.parameters["categorical_features"] = marked
        return plan

    def _metrics(self) -> dict[str, Metric]:
        return metrics_of(TABLE.read(self.params))

    def set_param(self, params: GivenParameters | str, value: object = None) -> None:
        """Set parameters, given together or as a name and a value."""
        changes: Parameters = {params: value} if isinstance(params, str) else as_dict(params)
        if int(changes.get("num_class") or 0) > 1 and not (self.params | changes).get("objective"):
            changes["objective"] = "multi:softmax"
        self._update_parameters(changes)

    def update(self, dtrain: DMatrix, iteration: int, fobj: CustomObjective | None = None) -> None:
        """Add a round. It bins the data anew, so `train` is much faster."""
        boost([Run(self, dtrain, (), fobj, None)], 1, lambda k: False, lambda k, results: False)

    def attr(self, key: str) -> str | None:
        """An attribute that is saved with the model, or None."""
        return self._attributes.get(key)

    def attributes(self) -> dict[str, str]:
        """All the attributes that are saved with the model."""
        return dict(self._attributes)

    def set_attr(self, **kwargs: object) -> None:
        """Set attributes, as text. None deletes one."""
        merged = self._attributes | kwargs
        self._attributes = {name: str(value) for name, value in merged.items() if value is not None}

    def _after_early_stopping(self, name: str) -> str:
        if name not in self._attributes:
            raise AttributeError(f"{name} is only set by early stopping.")
        return self._attributes[name]

    @property
    def best_iteration(self) -> int:
        """The best round under early stopping, counted from 0."""
        return int(self._after_early_stopping("best_iteration"))

    @property
    def best_score(self) -> float:
        """The metric in the best round under early stopping."""
        return float(self._after_early_stopping("best_score"))

    def num_boosted_rounds(self) -> int:
        """The number of rounds."""
        return self._n_rounds

    def num_features(self) -> int:
        """The number of features."""
        return self.estimator.n_features_in_

    def copy(self) -> Self:
        """A copy of the model."""
        return copy.copy(self)

    def __getitem__(self, rounds: int | slice) -> Self:
        chosen = range(self._n_rounds)[rounds]
        chosen = range(chosen, chosen + 1) if isinstance(chosen, int) else chosen
        if chosen.step != 1:
            raise ValueError("gpuensemble does not support slicing a Booster with a step.")
        part = self._cut(chosen.start, chosen.stop)
        part.set_attr(best_iteration=None, best_score=None)
        return part

    def predict(
        self,
        data: DMatrix,
        output_margin: bool = False,
        pred_leaf: bool = False,
        pred_contribs: bool = False,
        approx_contribs: bool = False,
        pred_interactions: bool = False,
        validate_features: bool = True,
        training: bool = False,
        iteration_range: tuple[int, int] = (0, 0),
        strict_shape: bool = False,
    ) -> np.ndarray:
        """Predict as XGBoost does, by default with all rounds. Contributions are always exact."""
        if not isinstance(data, DMatrix):
            raise TypeError(f"predict takes a DMatrix; got {type(data)}. See inplace_predict.")
        kinds = {
            "leaves": pred_leaf,
            "interactions": pred_interactions,
            "contributions": pred_contribs,
            "margin": output_margin,
        }
        kind = next((kind for kind, is_wanted in kinds.items() if is_wanted), "value")
        start, stop = iteration_range[0], iteration_range[1] or self._n_rounds
        X, margin = data.data if validate_features else self._by_position(data.data), data.offset
        becomes_dense = issparse(X) and self._filled is None and not self._is_imported
        if becomes_dense and X.shape[0] * X.shape[1] > DENSE_CELLS:
            X, margin = X.tocsr(), margin if margin is None else margin.reshape(X.shape[0], -1)
            parts = [
                self._predict(X[rows], kind, start, stop, None if margin is None else margin[rows])
                for rows in gen_batches(X.shape[0], DENSE_CELLS // X.shape[1] + 1)
            ]
            result = np.concatenate(parts)
        else:
            result = self._predict(X, kind, start, stop, margin)
        if kind == "value" and self.params.get("objective") == "multi:softmax":
            result = result.argmax(axis=1).astype(np.float64)
        if not strict_shape:
            return result
        if kind == "leaves":
            return result.reshape(len(result), stop - start, -1, 1)
        n_last = {"contributions": 1, "interactions": 2}.get(kind, 0)
        return result.reshape(len(result), -1, *result.shape[result.ndim - n_last :])

    def inplace_predict(
        self,
        data: TableLike,
        iteration_range: tuple[int, int] = (0, 0),
        predict_type: str = "value",
        missing: float = np.nan,
        validate_features: bool = True,
        base_margin: ArrayLike = None,
        strict_shape: bool = False,
    ) -> np.ndarray:
        """Predict for a table, without a `DMatrix`."""
        return self.predict(
            DMatrix(data, missing=missing, base_margin=base_margin),
            TABLE.choose("predict_type", predict_type, {"value": False, "margin": True}),
            validate_features=validate_features,
            iteration_range=iteration_range,
            strict_shape=strict_shape,
        )

    def _evaluate(self, data: DMatrix) -> dict[str, float]:
        prediction = self._predict(data.data, "value", 0, self._n_rounds, data.offset)
        return {name: one.function(prediction, data) for name, one in self._metrics().items()}

    def eval(self, data: DMatrix, name: str = "eval", iteration: int = 0) -> str:
        """The metrics on some data, as a line of the training log."""
        scores = (f"{name}-{metric}:{value}" for metric, value in self._evaluate(data).items())
        return "\t".join([f"[{iteration}]", *scores])

    def get_score(self, fmap: str = "", importance_type: str = "weight") -> dict[str, float]:
        """The importance of each feature that has a split, by name."""
        if fmap:
            raise ValueError("gpuensemble does not support fmap. Set feature_names instead.")
        count, gain, cover = self._split_totals(self._n_rounds).values()
        kinds = {"weight": count, "total_gain": gain, "total_cover": cover}
        kinds |= {"gain": gain / np.maximum(count, 1), "cover": cover / np.maximum(count, 1)}
        scores, names = TABLE.choose("importance_type", importance_type, kinds), self.feature_names
        return {names[k] if names else f"f{k}": float(scores[k]) for k in np.flatnonzero(count)}

    def get_fscore(self, fmap: str = "") -> dict[str, float]:
        """The number of splits on each feature that has any, by name."""
        return self.get_score(fmap)

    def save_model(self, fname: File) -> None:
        """Save the model for `load_model`. XGBoost itself cannot read the file."""
        self._save(fname)

    def save_raw(self, raw_format: str = "ubj") -> bytearray:
        """What `save_model` writes."""
        return bytearray(self._dumps(), "utf-8")

    def load_model(self, fname: File | bytes | bytearray) -> None:
        """Load a model that this class or XGBoost has saved."""
        self._load(fname)
