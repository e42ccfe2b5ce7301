"""Forests for classes."""

from typing import Any

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import AveragingClassifier
from gpuensemble.data.class_weights import weigh_classes
from gpuensemble.data.examples import Examples
from gpuensemble.forest import parameters
from gpuensemble.forest.forest import FOREST_DOC, Forest
from gpuensemble.forest.trees import DecisionTreeClassifier

_DOC = f"{FOREST_DOC}{parameters.VOTING_DOC}\n    {parameters.BAG_DOC}"


class _ForestClassifier(AveragingClassifier, Forest):
    _tree = DecisionTreeClassifier
    _valid = (
        parameters.BAG_OF_CLASSIFIERS
        | parameters.TREE
        | {
            "criterion": parameters.CLASS_CRITERION,
            "class_weight": parameters.CLASS_WEIGHT | valid.one_of("balanced_subsample"),
        }
    )

    class_weight: Any

    @property
    def _balances_each_tree(self) -> bool:
        return self.class_weight == "balanced_subsample" and bool(self.bootstrap)

    def _read(self, backend: Backend, X: Array, y: Any, sample_weight: Any) -> Examples:
        data = super()._read(backend, X, y, sample_weight)
        if not self._balances_each_tree:
            return weigh_classes(backend, data, self.class_weight)
        if self.n_outputs_ > 1:
            raise ValueError("class_weight='balanced_subsample' needs y to have a single output.")
        return data


class RandomForestClassifier(_ForestClassifier):
    __doc__ = f"Classification trees on bootstrap samples, with random features at each node.{_DOC}"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool | str = True,
        oob_score: Any = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        callbacks: Any = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: None = None,
        categorical_features: Any = None,
        voting: str = "soft",
        max_bins: int | str = "auto",
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: Any = None,
    ) -> None:
        self._keep_parameters(locals())


class ExtraTreesClassifier(_ForestClassifier):
    __doc__ = f"Classification trees that choose among random thresholds.{_DOC}"

    _splitter = "random"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool | str = False,
        oob_score: Any = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        callbacks: Any = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: None = None,
        categorical_features: Any = None,
        voting: str = "soft",
        max_bins: int | str = "auto",
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: Any = None,
    ) -> None:
        self._keep_parameters(locals())
