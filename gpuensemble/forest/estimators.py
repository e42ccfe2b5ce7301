"""Random forests and extra trees: bagged trees that the ensemble's own parameters describe."""

from os import PathLike
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array, hstack

from gpuensemble.aliases import Array, ArrayLike, Seed, TableLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import AveragingClassifier, AveragingRegressor
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.constraints import MonotonicConstraints
from gpuensemble.base.docstrings import document
from gpuensemble.base.parameters import CategoricalFeatures, ClassWeight, OobScore
from gpuensemble.base.progress import Callbacks
from gpuensemble.data.class_weights import weigh_classes
from gpuensemble.data.dataset import Dataset
from gpuensemble.forest import parameters
from gpuensemble.forest.bag import BaseBagging
from gpuensemble.forest.quantiles import LEAF_SAMPLES, predict_quantiles
from gpuensemble.forest.trees import BaseDecisionTree, DecisionTreeClassifier, DecisionTreeRegressor

_DOC = """
Parameters
----------
class_weight : dict, list of dicts or {"balanced", "balanced_subsample"}
    Factors on the sample weights by label, with a dict for each output. "balanced" gives all
    classes the same total weight, and "balanced_subsample" does so within each tree's sample.

Attributes
----------
feature_importances_ : ndarray of shape (n_features,)
    Each feature's fraction of a tree's decrease in impurity, averaged over the trees.
"""
_CLASSIFIER_DOCS = *parameters.BAGGED_CLASSIFIER_DOCS, _DOC
_REGRESSOR_DOCS = *parameters.BAGGED_REGRESSOR_DOCS, _DOC
_CLASSIFIER = parameters.BAGGING_CLASSIFIER | parameters.TREE
_CLASSIFIER["criterion"] = parameters.CLASS_CRITERION
_CLASSIFIER["class_weight"] = parameters.CLASS_WEIGHT | valid.one_of("balanced_subsample")


class BaseForest(BaseBagging):
    _splitter: ClassVar[str] = "best"
    class_weight: ClassWeight = None

    def _make_template(self) -> BaseDecisionTree:
        if self.max_samples is not None and not self.bootstrap:
            raise ValueError("max_samples must be None unless bootstrap=True.")
        has_classes = isinstance(self, AveragingClassifier)
        tree = DecisionTreeClassifier if has_classes else DecisionTreeRegressor
        names = *parameters.TREE, "criterion", "categorical_features", "device"
        return tree(splitter=self._splitter, **{name: getattr(self, name) for name in names})

    @property
    def _balances_each_tree(self) -> bool:
        return self.class_weight == "balanced_subsample" and bool(self.bootstrap)

    def _read(self, backend: Backend, X: Array, y: ArrayLike, sample_weight: ArrayLike) -> Dataset:
        data = super()._read(backend, X, y, sample_weight)
        if not self._balances_each_tree:
            return weigh_classes(backend, data, self.class_weight)
        if self.n_outputs_ > 1:
            raise ValueError("class_weight='balanced_subsample' needs y to have a single output.")
        return data

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's fraction of a tree's decrease in impurity, averaged over the trees."""
        self._check_fitted()
        return self._members.table.importances(self.n_features_in_)

    @document()
    @by_rows
    def apply(self, X: TableLike) -> Array:
        """Find the leaf that each row reaches in each tree.

        Returns
        -------
        leaves : array of shape (n_samples, n_estimators)
            Their node numbers, on the device of X.
        """
        return self._compute(X, self._leaves)

    def _leaves(self, backend: Backend, X: Array) -> Array:
        return self._members.scoring.predictor(backend).leaves(backend, X, 0, len(self._members))

    @document()
    def decision_path(self, X: TableLike) -> tuple[csr_array, np.ndarray]:
        """Find the nodes that each row passes in each tree.

        Returns
        -------
        indicator : sparse matrix of shape (n_samples, n_nodes)
            1 where the row passes the node, on the host.
        n_nodes_ptr : ndarray of shape (n_estimators + 1,)
            Tree i has the columns from ``n_nodes_ptr[i]`` up to ``n_nodes_ptr[i + 1]``.
        """
        backend, matrix = self._prepare(X)
        with backend.active():
            leaves = backend.to_host(self._leaves(backend, matrix))
        by_tree = zip(self.estimators_, leaves.T, strict=True)
        paths = hstack([tree.tree_.paths_to(reached) for tree, reached in by_tree], format="csr")
        return paths, self._members.table.nodes.start.copy()


class QuantileForest(AveragingRegressor, BaseForest):
    """A regression forest whose leaves keep a few of their targets."""

    _valid = parameters.BAGGING | parameters.TREE | {"criterion": parameters.VALUE_CRITERION}
    _n_leaf_samples = LEAF_SAMPLES

    @document()
    @by_rows
    def predict_quantiles(self, X: TableLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)) -> Array:
        """Predict conditional quantiles of a single target.

        Parameters
        ----------
        quantiles : float or array-like of shape (n_quantiles,)
            From 0 to 1.

        Returns
        -------
        y : array of shape (n_samples, n_quantiles), or (n_samples,) for a single number
            On the device of X. Each is a training target, and quantiles never cross.
        """
        self._check_fitted()
        if self.n_outputs_ > 1:
            raise ValueError("predict_quantiles needs a model of a single output.")
        table = self._members.table
        return self._compute(X, lambda on, rows: predict_quantiles(on, table, rows, quantiles))


@document(*_CLASSIFIER_DOCS)
class RandomForestClassifier(AveragingClassifier, BaseForest):
    """Classification trees on bootstrap samples, with random features at each node.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuensemble import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = RandomForestClassifier(n_estimators=10, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    _valid = _CLASSIFIER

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
        oob_score: OobScore = False,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
        callbacks: Callbacks = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        class_weight: ClassWeight = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: MonotonicConstraints = None,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        voting: str = "soft",
        max_bins: int | str = "auto",
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: str | PathLike[str] | None = None,
    ) -> None:
        self._keep_parameters(locals())


@document(*_CLASSIFIER_DOCS)
class ExtraTreesClassifier(AveragingClassifier, BaseForest):
    """Classification trees that choose among random thresholds.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuensemble import ExtraTreesClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = ExtraTreesClassifier(n_estimators=10, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    _valid, _splitter = _CLASSIFIER, "random"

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
        oob_score: OobScore = False,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
        callbacks: Callbacks = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        class_weight: ClassWeight = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: MonotonicConstraints = None,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        voting: str = "soft",
        max_bins: int | str = "auto",
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: str | PathLike[str] | None = None,
    ) -> None:
        self._keep_parameters(locals())


@document(*_REGRESSOR_DOCS)
class RandomForestRegressor(QuantileForest):
    """Regression trees on bootstrap samples, with random features at each node.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuensemble import RandomForestRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = RandomForestRegressor(n_estimators=10, random_state=0).fit(X[:350], y[:350])
    >>> round(model.score(X[350:], y[350:]), 2)
    0.49
    """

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
        oob_score: OobScore = False,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
        callbacks: Callbacks = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: MonotonicConstraints = None,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        max_bins: int | str = "auto",
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: str | PathLike[str] | None = None,
    ) -> None:
        self._keep_parameters(locals())


@document(*_REGRESSOR_DOCS)
class ExtraTreesRegressor(QuantileForest):
    """Regression trees that choose among random thresholds.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuensemble import ExtraTreesRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = ExtraTreesRegressor(n_estimators=10, random_state=0).fit(X[:350], y[:350])
    >>> round(model.score(X[350:], y[350:]), 2)
    0.46
    """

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
        oob_score: OobScore = False,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
        callbacks: Callbacks = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: MonotonicConstraints = None,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        max_bins: int | str = "auto",
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: str | PathLike[str] | None = None,
    ) -> None:
        self._keep_parameters(locals())
