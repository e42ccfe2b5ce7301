"""Single decision trees. One that is not fitted also describes the trees of an ensemble."""

from typing import ClassVar, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.utils import Bunch

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, Seed, TableLike
from gpuensemble.backends import choose_backend
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.rules.splits import N_BINS
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import Averager, AveragingClassifier, AveragingRegressor
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.constraints import MonotonicConstraints
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.base.parameters import CategoricalFeatures, ClassWeight
from gpuensemble.base.sklearn_private import RecursivePartialDependence
from gpuensemble.data.binning import MAX_BINS, find_bins, refine_bins
from gpuensemble.data.class_weights import weigh_classes
from gpuensemble.data.dataset import Dataset
from gpuensemble.forest import parameters
from gpuensemble.forest.pilot import needs_fine_bins
from gpuensemble.model.dependence import partial_dependence
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.tree_arrays import TreeArrays
from gpuensemble.model.trees import Trees
from gpuensemble.tree.forest_grower import ForestGrower, ForestParameters, count_features
from gpuensemble.tree.medians import MedianStatistics
from gpuensemble.tree.pruning import weakest_links
from gpuensemble.tree.sampling import ColumnSample, RowSample, RowSampler
from gpuensemble.tree.statistics import (
    ClassStatistics,
    RowWeights,
    TargetStatistics,
    ValueStatistics,
)

_TREE = parameters.TREE | {
    "splitter": valid.one_of("best", "random"),
    "random_state": valid.RANDOM_STATE,
}
_DOC = """
Attributes
----------
tree_ : object
    The arrays of scikit-learn's `Tree`, with the nodes numbered breadth first.
max_features_ : int
    The number of features that each node tried.
feature_importances_ : ndarray of shape (n_features,)
    Each feature's fraction of the total decrease in impurity.
"""
_DOCS = parameters.TREE_DOC, parameters.OUTPUTS_DOC, _DOC


class BaseDecisionTree(Averager):
    _valid: ClassVar[dict[str, valid.Valid]]

    criterion: str
    max_features: float | str | None
    monotonic_cst: MonotonicConstraints
    max_bins: int | str
    random_state: Seed
    device: str
    class_weight: ClassWeight = None

    _members: Trees

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # `plot_tree` and `export_text` take only instances of scikit-learn's classes. Importing
        # those takes as long as importing this whole package, so it waits for the first tree.
        import sklearn.tree

        kind = "Classifier" if issubclass(cls, AveragingClassifier) else "Regressor"
        getattr(sklearn.tree, f"DecisionTree{kind}").register(cls)
        return super().__new__(cls)

    @document()
    @all_or_nothing
    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Grow the tree. If that fails, the estimator stays as it was.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        valid.check_parameters(self, self._valid)
        X = self._read_training_features(X, y)
        backend = choose_backend(self.device, X, None)
        with backend.active():
            data = self._read(backend, X, y, sample_weight)
            backend = self._for_trees(backend, data, 1)
            data = weigh_classes(backend, data, self.class_weight)
            data = self._encode_categories(backend, data, "tree", None, self.monotonic_cst)
            n_rows, n_features = data.features.shape
            weights = RowWeights.of(backend, data.weights, n_rows)
            statistics = self._statistics(backend, data, weights)
            columns = ColumnSample.whole(valid.draw_seed(self.random_state), n_features)
            grower = self._grower(backend, data, statistics, columns, 1)
            counts = RowSampler(backend, RowSample.whole(n_rows)).counts(range(1))
            table = grower.grow(range(1), counts)
        self._adopt(table, n_features, data.classes, backend.name)
        return self

    def _statistics(
        self,
        backend: Backend,
        data: Dataset,
        weights: RowWeights,
        n_draws: int | None = None,
        n_samples: int = 0,
    ) -> TargetStatistics:
        """The last two arguments are those of `ValueStatistics`."""
        if self.criterion == "absolute_error":
            return MedianStatistics(backend, data.y, weights, n_samples)
        if not data.classes:
            return ValueStatistics(backend, data.y, self.criterion, weights, n_draws, n_samples)
        outputs = Outputs(len(data.classes), tuple(map(len, data.classes)))
        return ClassStatistics(backend, data.y, outputs, self.criterion, weights)

    def _grower(
        self,
        backend: Backend,
        data: Dataset,
        statistics: TargetStatistics,
        columns: ColumnSample,
        n_trees: int,
        bins: Bins | None = None,
    ) -> ForestGrower:
        """Bin the rows, for growing trees with this one's parameters."""
        bins, params = bins or self._bins(backend, data), self._parameters()
        by_feature = data.is_categorical, data.monotonic_cst
        return ForestGrower(
            backend, data.X, bins, statistics, params, columns, n_trees, *by_feature
        )

    def _bins(self, backend: Backend, data: Dataset) -> Bins:
        max_bins = N_BINS if self.max_bins == "auto" else int(self.max_bins)
        bins = find_bins(backend, data.features, data.weights, max_bins, data.is_categorical)
        if self.max_bins != "auto":
            return bins
        features = np.flatnonzero(needs_fine_bins(backend, data, bins, self._parameters()))
        return refine_bins(backend, data.features, data.weights, bins, features)

    def _parameters(self) -> ForestParameters:
        return ForestParameters(*(getattr(self, name) for name in ForestParameters._fields))

    def _adopt(self, table: Trees, n_features: int, classes: list[np.ndarray], device: str) -> None:
        """Become the fitted estimator of a table's one tree."""
        self._members, self.n_features_in_, self.device_ = table, n_features, device
        self._describe(table.outputs.n_outputs, classes)
        self.max_features_ = count_features(self.max_features, n_features)
        self.tree_ = TreeArrays(table, n_features, self.criterion)

    @property
    def state_(self) -> TreeArrays:
        """`tree_`, from which the other attributes follow. `gpuensemble.io` reads and sets it."""
        return self.tree_

    @state_.setter
    def state_(self, tree: TreeArrays) -> None:
        self.tree_, self._members = tree, tree.trees
        self._describe(tree.n_outputs, list(self.columns_.classes))

    @property
    def tree_ensemble_(self) -> TreeEnsemble:
        """The fitted tree, as an ensemble of one."""
        columns = self.columns_
        return TreeEnsemble(self._members, np.zeros(self._outputs.width), columns=columns)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's fraction of the total decrease in impurity."""
        self._check_fitted()
        return self._members.importances(self.n_features_in_)

    def get_depth(self) -> int:
        """The depth of the tree.

        Returns
        -------
        depth : int
            The most splits between the root and a leaf.
        """
        self._check_fitted()
        return self.tree_.max_depth

    def get_n_leaves(self) -> int:
        """The size of the tree.

        Returns
        -------
        n_leaves : int
            The number of leaves.
        """
        self._check_fitted()
        return self.tree_.n_leaves

    @document()
    @by_rows
    def apply(self, X: TableLike) -> Array:
        """Find the leaf that each row reaches.

        Returns
        -------
        leaves : array of shape (n_samples,)
            Their node numbers, on the device of X.
        """
        return self._compute(X, self._leaves)

    def _leaves(self, backend: Backend, X: Array) -> Array:
        return self._members.predictor(backend).leaves(backend, X, 0, 1)[:, 0]

    @document()
    def decision_path(self, X: TableLike) -> csr_array:
        """Find the nodes that each row passes.

        Returns
        -------
        indicator : sparse matrix of shape (n_samples, n_nodes)
            1 where the row passes the node, on the host.
        """
        backend, matrix = self._prepare(X)
        with backend.active():
            return self.tree_.paths_to(backend.to_host(self._leaves(backend, matrix)))

    @document()
    def cost_complexity_pruning_path(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Bunch:
        """Compute the path of minimal cost-complexity pruning, for a tree grown on these rows.

        Returns
        -------
        path : Bunch
            `ccp_alphas`, at each of which a branch is pruned, and the total `impurities` of the
            leaves then.
        """
        tree = clone(self).set_params(ccp_alpha=0.0).fit(X, y, sample_weight).tree_
        loss = tree.impurity * (tree.weighted_n_node_samples / tree.weighted_n_node_samples[0])
        alphas, impurities = weakest_links(tree.layers, loss)
        return Bunch(ccp_alphas=alphas, impurities=impurities)


def constraints_of(template: EstimatorLike) -> MonotonicConstraints:
    """An ensemble's trees name the columns of its X. Other estimators see to their own."""
    return template.monotonic_cst if isinstance(template, BaseDecisionTree) else None


@document(*_DOCS, parameters.CLASSIFIER_DOC)
class DecisionTreeClassifier(AveragingClassifier, BaseDecisionTree):
    """A classification tree.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuensemble import DecisionTreeClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = DecisionTreeClassifier(max_depth=3, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    _valid = _TREE | {
        "criterion": parameters.CLASS_CRITERION,
        "class_weight": parameters.CLASS_WEIGHT,
    }

    def __init__(
        self,
        *,
        criterion: str = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = None,
        random_state: Seed = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        class_weight: ClassWeight = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: MonotonicConstraints = None,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        max_bins: int | str = MAX_BINS,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())


@document(*_DOCS)
class DecisionTreeRegressor(RecursivePartialDependence, AveragingRegressor, BaseDecisionTree):
    """A regression tree.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuensemble import DecisionTreeRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = DecisionTreeRegressor(max_depth=3, random_state=0).fit(X[:350], y[:350])
    >>> round(model.score(X[350:], y[350:]), 2)
    0.38
    """

    _valid = _TREE | {"criterion": parameters.VALUE_CRITERION}

    def __init__(
        self,
        *,
        criterion: str = "squared_error",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = None,
        random_state: Seed = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: MonotonicConstraints = None,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        max_bins: int | str = MAX_BINS,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _partial_dependence(self, grid: np.ndarray, features: list[int]) -> np.ndarray:
        return partial_dependence(self._members, self._encoding, grid, features)
