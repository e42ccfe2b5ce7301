"""Forests, bagging, AdaBoost and stacking, where scikit-learn's differ from ours."""

import numpy as np
import sklearn.tree
from sklearn.base import is_classifier

from gpuensemble import adaboost, bagging, forest, stacking
from gpuensemble.aliases import EstimatorLike
from gpuensemble.base import parameters as valid
from gpuensemble.base.sklearn_private import RecursivePartialDependence
from gpuensemble.forest.estimators import BaseForest
from gpuensemble.forest.meta import MetaEnsemble
from gpuensemble.model.dependence import partial_dependence
from gpuensemble.sklearn.namesake import namesake
from gpuensemble.sklearn.routing import RoutingBagging, RoutingBaggingClassifier

OUR_TREES = {
    sklearn.tree.DecisionTreeClassifier: forest.DecisionTreeClassifier,
    sklearn.tree.DecisionTreeRegressor: forest.DecisionTreeRegressor,
    sklearn.tree.ExtraTreeClassifier: forest.DecisionTreeClassifier,
    sklearn.tree.ExtraTreeRegressor: forest.DecisionTreeRegressor,
}


class _GrowsTrees(MetaEnsemble):
    """Grows our trees in place of scikit-learn's."""

    @property
    def _estimator(self) -> EstimatorLike:
        if (kind := OUR_TREES.get(type(self.estimator))) is None:
            return self.estimator
        parameters = self.estimator.get_params()
        if isinstance(categorical := parameters.get("categorical_features"), str):
            valid.check_argument("categorical_features", categorical, valid.one_of("from_dtype"))
            parameters["categorical_features"] = None
        return kind(**parameters)


class _Forest(BaseForest):
    @property
    def estimator(self) -> EstimatorLike:
        """The kind of tree that the forest grows."""
        kinds = forest.DecisionTreeRegressor, forest.DecisionTreeClassifier
        return kinds[is_classifier(self)](splitter=self._splitter)


@namesake
class RandomForestClassifier(_Forest, forest.RandomForestClassifier):
    pass


@namesake
class RandomForestRegressor(RecursivePartialDependence, _Forest, forest.RandomForestRegressor):
    def _partial_dependence(self, grid: np.ndarray, features: list[int]) -> np.ndarray:
        if self.n_outputs_ > 1:
            raise ValueError(
                "Partial dependence by recursion needs one output. Use method='brute'."
            )
        return partial_dependence(self._members.table, self._encoding, grid, features) / len(self)


@namesake
class ExtraTreesClassifier(_Forest, forest.ExtraTreesClassifier):
    pass


@namesake
class ExtraTreesRegressor(_Forest, forest.ExtraTreesRegressor):
    pass


@namesake
class IsolationForest(forest.IsolationForest):
    pass


@namesake
class BaggingClassifier(_GrowsTrees, RoutingBaggingClassifier, bagging.BaggingClassifier):
    pass


@namesake
class BaggingRegressor(_GrowsTrees, RoutingBagging, bagging.BaggingRegressor):
    pass


@namesake
class AdaBoostClassifier(_GrowsTrees, adaboost.AdaBoostClassifier):
    pass


@namesake
class AdaBoostRegressor(_GrowsTrees, adaboost.AdaBoostRegressor):
    pass


@namesake
class StackingClassifier(stacking.StackingClassifier):
    _class_of_label = 0


@namesake
class StackingRegressor(stacking.StackingRegressor):
    pass
