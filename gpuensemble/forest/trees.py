"""Single decision trees. One that is not fitted also describes the trees of an ensemble."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils import Bunch

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of, choose_backend
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.rules.splits import N_BINS
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import Averager, AveragingClassifier, AveragingRegressor
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.estimator import CATEGORICAL_DOC, all_or_nothing
from gpuensemble.data.binning import MAX_BINS, find_bins, refine_bins
from gpuensemble.data.class_weights import weigh_classes
from gpuensemble.data.examples import Examples
from gpuensemble.data.features import read_features
from gpuensemble.forest import parameters
from gpuensemble.forest.pilot import needs_fine_bins
from gpuensemble.model.forest_table import ForestTable
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.tree_arrays import TreeArrays
from gpuensemble.tree.forest_grower import Grower, Growth, count_features
from gpuensemble.tree.pruning import weakest_links
from gpuensemble.tree.sampling import ColumnSample, Draws, RowSample
from gpuensemble.tree.statistics import ClassStatistics, RowWeights, Statistics, ValueStatistics

_TREE = parameters.TREE | {
    "splitter": valid.one_of("best", "random"),
    "random_state": valid.RANDOM_STATE,
}
_DOC = f"""

    The parameters and attributes are scikit-learn's, and those below. `monotonic_cst` and the
    criterion "absolute_error" are refused. The nodes of `tree_` are numbered level by level.

    Parameters
    ----------
    {CATEGORICAL_DOC}
    {parameters.BINS_DOC.replace('default="auto"', "default=65535")}
    {parameters.DEVICE_DOC}
    """


class DecisionTree(Averager):
    _valid: ClassVar[dict[str, valid.Valid]]
    _twin: ClassVar[str]  # the name of scikit-learn's class

    criterion: str
    max_features: float | str | None
    max_bins: int | str
    random_state: Any
    device: str
    class_weight: Any = None

    _members: ForestTable

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # `plot_tree` and `export_text` take only instances of scikit-learn's classes. Importing
        # those takes as long as importing this whole package, so it waits for the first tree.
        import sklearn.tree

        getattr(sklearn.tree, cls._twin).register(cls)
        return super().__new__(cls)

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the tree. If that fails, the estimator stays as it was."""
        self._check_parameters()
        X = self._read_training_features(X, y)
        backend = choose_backend(self.device, X, None)
        with backend.active():
            data = self._read(backend, X, y, sample_weight)
            data = weigh_classes(backend, data, self.class_weight)
            data = self._encode_categories(backend, data, "tree")
            n_rows, n_features = data.X.shape
            statistics = self._statistics(
                backend, data, RowWeights.of(backend, data.weights, n_rows)
            )
            columns = ColumnSample.whole(valid.draw_seed(self.random_state), n_features)
            grower = self._grower(backend, data, statistics, columns, 1)
            table = grower.grow(range(1), Draws(backend, RowSample.whole(n_rows)).counts(range(1)))
        self._adopt(table, n_features, data.classes, backend.name)
        return self

    def _check_parameters(self) -> None:
        valid.check_parameters(self, self._valid)

    def _statistics(
        self,
        backend: Backend,
        data: Examples,
        weights: RowWeights,
        n_draws: int | None = None,
        n_samples: int = 0,
    ) -> Statistics:
        """The last two arguments are those of `ValueStatistics`."""
        if not data.classes:
            return ValueStatistics(
                backend, data.target, self.criterion, weights, n_draws, n_samples
            )
        outputs = Outputs(len(data.classes), tuple(map(len, data.classes)))
        return ClassStatistics(backend, data.target, outputs, self.criterion, weights)

    def _grower(
        self,
        backend: Backend,
        data: Examples,
        statistics: Statistics,
        columns: ColumnSample,
        n_trees: int,
        bins: Bins | None = None,
    ) -> Grower:
        """Bin the rows, for growing trees with this one's parameters."""
        bins, growth = bins or self._bins(backend, data), self._growth()
        return Grower(
            backend, data.X, bins, statistics, growth, columns, n_trees, data.is_categorical
        )

    def _bins(self, backend: Backend, data: Examples) -> Bins:
        max_bins = N_BINS if self.max_bins == "auto" else int(self.max_bins)
        bins = find_bins(backend, data.X, data.weights, max_bins, data.is_categorical)
        if self.max_bins != "auto":
            return bins
        features = np.flatnonzero(needs_fine_bins(backend, data, bins, self._growth()))
        return refine_bins(backend, data.X, data.weights, bins, features)

    def _growth(self) -> Growth:
        return Growth(*(getattr(self, name) for name in Growth._fields))

    def _adopt(
        self, table: ForestTable, n_features: int, classes: list[np.ndarray], device: str
    ) -> None:
        """Become the fitted estimator of a table's one tree."""
        self._members, self.n_features_in_, self.device_ = table, n_features, device
        self._describe(table.outputs.n_outputs, classes)
        self.max_features_ = count_features(self.max_features, n_features)
        self.tree_ = TreeArrays(table, n_features, self.criterion)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the fall in impurity."""
        self._check_fitted()
        return self._members.importances(self.n_features_in_)

    def get_depth(self) -> int:
        self._check_fitted()
        return self.tree_.max_depth

    def get_n_leaves(self) -> int:
        self._check_fitted()
        return self.tree_.n_leaves

    @by_rows
    def apply(self, X: Any) -> Array:
        """The node number of the leaf that each row reaches, on the device of X."""
        return like(self._leaves(X), X)

    def _leaves(self, X: Any) -> Array:
        backend, X = self._prepare(X)
        with backend.active():
            return self._members.predictor(backend).leaves(backend, X, 0, 1)[:, 0]

    def decision_path(self, X: Any) -> Any:
        """A sparse matrix (n_rows, n_nodes) on the host that marks the nodes each row passes."""
        leaves = self._leaves(X)
        return self.tree_.paths_to(backend_of(leaves).to_host(leaves))

    def cost_complexity_pruning_path(self, X: Any, y: Any, sample_weight: Any = None) -> Bunch:
        """The `ccp_alphas` at which a branch is cut, and the `impurities` of the leaves then."""
        tree = clone(self).set_params(ccp_alpha=0.0).fit(X, y, sample_weight).tree_
        loss = tree.impurity * (tree.weighted_n_node_samples / tree.weighted_n_node_samples[0])
        alphas, impurities = weakest_links(tree.levels, loss)
        return Bunch(ccp_alphas=alphas, impurities=impurities)


class DecisionTreeClassifier(AveragingClassifier, DecisionTree):
    __doc__ = f"A classification tree.{_DOC}"

    _twin = "DecisionTreeClassifier"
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
        random_state: Any = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: None = None,
        categorical_features: Any = None,
        max_bins: int | str = MAX_BINS,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())


class DecisionTreeRegressor(AveragingRegressor, DecisionTree):
    __doc__ = f"A regression tree.{_DOC}"

    _twin = "DecisionTreeRegressor"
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
        random_state: Any = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: None = None,
        categorical_features: Any = None,
        max_bins: int | str = MAX_BINS,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _compute_partial_dependence_recursion(self, grid: Any, features: Any) -> np.ndarray:
        """What `sklearn.inspection.partial_dependence` asks of a regression tree."""
        encoding = self._encoding.of_columns(list(features))
        grid = read_features(np.asarray(grid), "The grid", encoding)
        return np.array([self.tree_.mean_given(features, values) for values in grid])
