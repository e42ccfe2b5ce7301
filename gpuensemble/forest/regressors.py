"""Forests for numeric targets."""

from typing import Any

from gpuensemble.aliases import Array
from gpuensemble.backends.dlpack import like
from gpuensemble.base.averaging import AveragingRegressor
from gpuensemble.base.by_rows import by_rows
from gpuensemble.forest import parameters
from gpuensemble.forest.forest import FOREST_DOC, Forest
from gpuensemble.forest.quantiles import LEAF_SAMPLES, predict_quantiles
from gpuensemble.forest.trees import DecisionTreeRegressor

_DOC = FOREST_DOC + parameters.BAG_DOC


class _ForestRegressor(AveragingRegressor, Forest):
    _tree = DecisionTreeRegressor
    _valid = parameters.BAG | parameters.TREE | {"criterion": parameters.VALUE_CRITERION}
    _n_leaf_samples = LEAF_SAMPLES

    @by_rows
    def predict_quantiles(self, X: Any, quantiles: Any = (0.05, 0.5, 0.95)) -> Array:
        """Quantiles of a single target given each row, on the device of X.

        The shape is (n_rows, n_quantiles), or (n_rows,) for a single number. Each answer is a
        training target, and a higher quantile never has a lower one.
        """
        backend, matrix = self._prepare(X)
        if self.n_outputs_ > 1:
            raise ValueError("predict_quantiles needs a model of a single output.")
        with backend.active():
            return like(predict_quantiles(backend, self._members.table, matrix, quantiles), X)


class RandomForestRegressor(_ForestRegressor):
    __doc__ = f"Regression trees on bootstrap samples, with random features at each node.{_DOC}"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: Any = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        callbacks: Any = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: None = None,
        categorical_features: Any = None,
        max_bins: int | str = "auto",
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: Any = None,
    ) -> None:
        self._keep_parameters(locals())


class ExtraTreesRegressor(_ForestRegressor):
    __doc__ = f"Regression trees that choose among random thresholds.{_DOC}"

    _splitter = "random"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = False,
        oob_score: Any = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        callbacks: Any = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: None = None,
        categorical_features: Any = None,
        max_bins: int | str = "auto",
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: Any = None,
    ) -> None:
        self._keep_parameters(locals())
