"""`Dataset` and `Booster`."""

import re
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from scipy.sparse import csr_matrix, issparse

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.compat.booster import BaseBooster, File
from gpuensemble.compat.data import (
    Data,
    as_floats,
    columns_to_fill,
    unstored_as_missing,
    with_nan_for,
)
from gpuensemble.compat.metrics import Metric
from gpuensemble.compat.parameters import Parameters, Plan, as_list, from_text
from gpuensemble.lightgbm.parameters import TABLE, metrics_of, plan_of

Features = str | Sequence[int | str]


class Dataset(Data):
    """Features with their labels and weights. The arguments are those of `lightgbm.Dataset`.

    It refers to `data` and does not copy it. Training bins it, so it needs no `reference`.
    """

    def __init__(
        self,
        data: TableLike,
        label: ArrayLike = None,
        reference: "Dataset | None" = None,
        weight: ArrayLike = None,
        group: ArrayLike = None,
        init_score: ArrayLike = None,
        feature_name: str | Iterable[str] = "auto",
        categorical_feature: Features = "auto",
        params: Parameters | None = None,
        free_raw_data: bool = True,
    ) -> None:
        names = None if isinstance(feature_name, str) else feature_name
        super().__init__(data, label, weight, None, group, names)
        self.set_init_score(init_score)
        self.categorical_feature, self.params = categorical_feature, dict(params or {})

    def construct(self) -> Self:
        """Do nothing: training bins the data."""
        return self

    def create_valid(
        self, data: TableLike, label: ArrayLike = None, **kwargs: ArrayLike
    ) -> "Dataset":
        """A `Dataset` to validate on."""
        return Dataset(data, label, self, **kwargs)

    def subset(self, used_indices: ArrayLike, params: Parameters | None = None) -> Self:
        """The rows with those indices, in their present order."""
        return self._take(np.sort(used_indices))

    def get_weight(self) -> np.ndarray | None:
        """The weights, or None."""
        return self.weight

    def get_init_score(self) -> np.ndarray | None:
        """The raw scores to which training adds the trees, or None."""
        return self.offset

    def set_init_score(self, init_score: ArrayLike) -> Self:
        """Set the raw scores to which training adds the trees. A flat array goes class by class."""
        self.offset = as_floats(init_score)
        if self.offset is not None and self.offset.ndim == 1:
            self.offset = as_floats(self.offset.reshape(-1, self.num_data()).T)
        return self

    def set_categorical_feature(self, categorical_feature: Features) -> Self:
        """Mark features, by name or position, as categorical."""
        self.categorical_feature = categorical_feature
        return self

    def num_data(self) -> int:
        """The number of rows."""
        return self.data.shape[0]

    def num_feature(self) -> int:
        """The number of features."""
        return self.data.shape[1]


class Booster(BaseBooster):
    """A model, with the common methods of `lightgbm.Booster`. `train` makes one.

    Parameters
    ----------
    params : dict, default=None
        LightGBM's parameters.
    model_file : path, default=None
        A model that this class or LightGBM has saved.
    model_str : str, default=None
        The contents of such a file.

    Attributes
    ----------
    best_iteration : int
        The best round under early stopping, counted from 1; otherwise 0, or -1 after loading.
    best_score : dict
        By validation set and metric, the value in the best round, or else the last.
    """

    _table = TABLE
    _saved = (*BaseBooster._saved, "_is_sparse", "_zero_is_missing", "_filled")

    def __init__(
        self,
        params: Parameters | None = None,
        *,
        model_file: File | None = None,
        model_str: str | None = None,
    ) -> None:
        super().__init__(dict(params or {}))
        self.best_iteration = -1
        self.best_score: dict[str, dict[str, float]] = {}
        self._train_data_name = "training"
        self._is_sparse, self._zero_is_missing = True, False
        self._filled: list[int] | None = None  # for `unstored_as_missing`
        if model_file is not None:
            self._load(model_file)
        elif model_str is not None:
            self.model_from_string(model_str)

    def _describe_import(self, model: bytes, estimator: EstimatorLike) -> None:
        header = dict(re.findall(rb"^(objective|num_class)=(\w+)", model, re.MULTILINE))
        objective = header.get(b"objective", b"custom").decode()
        self.params = {"objective": objective, "num_class": int(header[b"num_class"])}

    def _learn_features(self, train: Data) -> None:
        super()._learn_features(train)
        self._is_sparse = issparse(train.data) and not self._categorical(train)
        self._zero_is_missing = bool(from_text(TABLE.read(self.params)["zero_as_missing"]))
        if self._zero_is_missing and self._is_sparse:
            self._filled = columns_to_fill(train.data)

    def _mark_missing(self, X: TableLike) -> TableLike:
        if self._zero_is_missing:
            return unstored_as_missing(with_nan_for(0, X), self._filled)
        return X.toarray() if issparse(X) and not self._is_sparse else X

    def _categorical(self, train: Data) -> list[int]:
        marked = getattr(train, "categorical_feature", "auto")
        if isinstance(marked, str) and marked == "auto":
            marked = TABLE.read(self.params)["categorical_features"]
        if isinstance(marked, str):
            marked = marked[5:].split(",") if marked.startswith("name:") else from_text(marked)
        return [] if isinstance(marked, str) else train.positions(as_list(marked))

    def _plan(self, train: Data, is_custom: bool) -> Plan:
        plan = plan_of(TABLE.read(self.params), train, is_custom)
        if marked := self._categorical(train):
            plan.parameters["categorical_features"] = marked
        return plan

    def _metrics(self) -> dict[str, Metric]:
        return metrics_of(TABLE.read(self.params))

    def reset_parameter(self, params: Parameters) -> Self:
        """Change parameters for the rounds to come."""
        self._update_parameters(params)
        return self

    def current_iteration(self) -> int:
        """The number of rounds."""
        return self._n_rounds

    def num_model_per_iteration(self) -> int:
        """The number of trees in a round."""
        return len(self._baseline) * self._step

    def num_trees(self) -> int:
        """The number of trees."""
        return self._n_rounds * self.num_model_per_iteration()

    def num_feature(self) -> int:
        """The number of features."""
        return self.estimator.n_features_in_

    def feature_name(self) -> list[str]:
        """The names of the features."""
        return self.feature_names or [f"Column_{k}" for k in range(self.num_feature())]

    def _stop(self, start: int, count: int | None) -> int:
        """Where that many rounds from `start` end; by default, at the best."""
        if count is None:
            count = self.best_iteration if start <= 0 else -1
        return min(max(start, 0) + count, self._n_rounds) if count > 0 else self._n_rounds

    def predict(
        self,
        data: TableLike,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        raw_score: bool = False,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        data_has_header: bool = False,
        validate_features: bool = False,
        **kwargs: object,
    ) -> Array:
        """Predict as LightGBM does, by default with the rounds up to the best."""
        if isinstance(data, Dataset):
            raise TypeError("predict takes the table itself, not a Dataset.")
        if kwargs:
            TABLE.check(kwargs)
        X = Data(data).data if validate_features else self._by_position(Data(data).data)
        kinds = {"contributions": pred_contrib, "leaves": pred_leaf, "margin": raw_score}
        kind = next((kind for kind, is_wanted in kinds.items() if is_wanted), "value")
        start, stop = max(start_iteration, 0), self._stop(start_iteration, num_iteration)
        # LightGBM's baseline is part of its first trees.
        margin = np.zeros((X.shape[0], len(self._baseline))) if start else None
        result = self._predict(X, kind, start, stop, margin)
        if kind == "leaves":
            return self._leaf_numbers(result, start, stop)
        if kind == "contributions" and issparse(X):
            is_single = result.ndim == 2
            return csr_matrix(result) if is_single else list(map(csr_matrix, result.swapaxes(0, 1)))
        return result.reshape(len(result), -1) if kind == "contributions" else result

    def _leaf_numbers(self, nodes: np.ndarray, start: int, stop: int) -> np.ndarray:
        """From 0 within each tree, which people rely on to encode them."""
        table = self._slice(start, stop).state_.trees.nodes
        leaves_before = np.cumulative_sum(table.is_leaf, include_initial=True, dtype=np.int32)
        return leaves_before[nodes + table.start[:-1]] - leaves_before[table.start[:-1]]

    def feature_importance(
        self, importance_type: str = "split", iteration: int | None = None
    ) -> np.ndarray:
        """Each feature's number of splits, or their total "gain"."""
        totals = self._split_totals(self._stop(0, iteration))
        del totals["cover"]
        return TABLE.choose("importance_type", importance_type, totals)

    def _kept(self, start: int, count: int | None) -> Self:
        if start > 0:
            raise ValueError("gpuensemble does not support saving from a later start_iteration.")
        return self._cut(0, self._stop(0, count))

    def model_to_string(
        self,
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str = "split",
    ) -> str:
        """What `save_model` writes."""
        return self._kept(start_iteration, num_iteration)._dumps()

    def model_from_string(self, model_str: str) -> Self:
        """Load a model that this class or LightGBM has written."""
        self._load(model_str.encode())
        return self

    def save_model(
        self,
        filename: File,
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str = "split",
    ) -> Self:
        """Save the model, by default up to the best round. LightGBM itself cannot read the file."""
        self._kept(start_iteration, num_iteration)._save(filename)
        return self

    def free_dataset(self) -> Self:
        """Do nothing: a model keeps no data."""
        return self
