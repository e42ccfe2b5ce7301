"""Importances that are read off the trees."""

import numpy as np

from gpuensemble.aliases import EstimatorLike
from gpuensemble.base.parameters import check_argument, one_of
from gpuensemble.forest import IsolationForest
from gpuensemble.inspection.models import ensemble_of
from gpuensemble.inspection.results import Importances


def feature_importances(model: EstimatorLike, kind: str = "gain") -> Importances:
    """Measure how much a fitted model's trees use each feature.

    These favour features with many values, which offer more splits. `permutation_importance` on
    held-out or out-of-bag rows does not.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.
    kind : {"gain", "split", "cover"}, default="gain"
        The feature's fraction of the gain, as in `feature_importances_`; its number of splits; or
        its fraction of all splits' cover, which is a sum of Hessians in boosting, else of weights.

    Returns
    -------
    importances : Importances
        A value for each feature.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, inspection
    >>> X, y = [[0, 5], [1, 5]], [1, 3]
    >>> model = DecisionTreeRegressor().fit(X, y)
    >>> inspection.feature_importances(model).ranking()
    [('x0', 1.0), ('x1', 0.0)]
    """
    check_argument("kind", kind, one_of("gain", "split", "cover"))
    ensemble = ensemble_of(model)
    trees, n_features = ensemble.trees, ensemble.columns.n_features
    is_split = ~trees.nodes.is_leaf
    values: np.ndarray
    if kind == "split":
        values = np.bincount(trees.nodes.feature[is_split], minlength=n_features)
    elif kind == "cover":
        cover = trees.cover_and_gain()[0]
        values = np.bincount(trees.nodes.feature[is_split], cover[is_split], n_features)
        values = values / (values.sum() or 1.0)
    elif isinstance(model, IsolationForest):
        raise ValueError("IsolationForest splits at random and has no gain; use another kind.")
    else:
        values = trees.importances(n_features, ensemble.tree_weights)
    return Importances(kind, ensemble.columns.feature_names, values)
