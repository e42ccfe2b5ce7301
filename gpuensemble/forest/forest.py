"""What random forests and extra trees add to bagging: trees that their own parameters describe."""

from typing import Any, ClassVar

import numpy as np
from scipy.sparse import hstack

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of
from gpuensemble.backends.dlpack import like
from gpuensemble.base import streaming
from gpuensemble.base.by_rows import by_rows
from gpuensemble.forest import parameters
from gpuensemble.forest.bag import Bag
from gpuensemble.forest.trees import DecisionTree

FOREST_DOC = f"""

    The parameters and attributes are scikit-learn's, but for those below. `monotonic_cst` and the
    criterion "absolute_error" are refused.

    Parameters
    ----------
    {streaming.DOC}
    """


class Forest(Bag):
    _tree: ClassVar[type[DecisionTree]]
    _splitter: ClassVar[str] = "best"

    def _make_template(self) -> DecisionTree:
        if self.max_samples is not None and not self.bootstrap:
            raise ValueError("max_samples must be None unless bootstrap=True.")
        names = *parameters.TREE, "criterion", "categorical_features", "device"
        return self._tree(splitter=self._splitter, **{name: getattr(self, name) for name in names})

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of a tree's fall in impurity, averaged over the trees."""
        self._check_fitted()
        return self._members.table.importances(self.n_features_in_)

    @by_rows
    def apply(self, X: Any) -> Array:
        """The node number of the leaf that each row reaches in each tree: (n_rows, n_trees)."""
        return like(self._leaves(X), X)

    def _leaves(self, X: Any) -> Array:
        backend, X = self._prepare(X)
        with backend.active():
            predictor = self._members.scoring.predictor(backend)
            return predictor.leaves(backend, X, 0, len(self._members))

    def decision_path(self, X: Any) -> tuple[Any, np.ndarray]:
        """A sparse matrix that marks the nodes each row passes, and where each tree's begin."""
        leaves = self._leaves(X)
        by_tree = zip(self.estimators_, backend_of(leaves).to_host(leaves).T, strict=True)
        paths = hstack([tree.tree_.paths_to(reached) for tree, reached in by_tree], format="csr")
        return paths, self._members.table.nodes.start.copy()
