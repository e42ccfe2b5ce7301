"""Importances that are read off the trees."""

from typing import Any

import numpy as np

from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.forest import IsolationForest
from gpuensemble.inspection.models import feature_names, trees_of
from gpuensemble.inspection.results import Importances
from gpuensemble.model.structure import by_node
from gpuensemble.model.table import TreeTable

KINDS = ("gain", "split", "cover")


def feature_importances(model: Any, kind: str = "gain") -> Importances:
    """How much a fitted model's trees use each feature.

    These favour features with many values, which offer more splits. `permutation_importance` on
    held-out or out-of-bag rows does not.

    Parameters
    ----------
    kind : {"gain", "split", "cover"}, default="gain"
        The feature's share of the gain, as in `feature_importances_`; its number of splits; or its
        share of the cover of all splits. Cover is the sum of Hessians in boosting, else of weights.
    """
    if not isinstance(kind, str) or kind not in KINDS:
        raise ValueError(f"kind must be {' or '.join(map(repr, KINDS))}; got {kind!r}.")
    table, n_features = trees_of(model), model.n_features_in_
    tested = table.nodes.feature
    values: np.ndarray
    if kind == "split":
        values = np.bincount(tested[tested != LEAF], minlength=n_features)
    elif kind == "cover":
        values = np.bincount(tested[tested != LEAF], cover_of(table)[tested != LEAF], n_features)
        values = values / (values.sum() or 1.0)
    elif isinstance(model, IsolationForest):
        raise ValueError("IsolationForest splits at random and has no gain; use another kind.")
    elif not table.is_boosted:
        values = table.importances(n_features, getattr(model, "estimator_weights_", None))
    else:
        values = table.gain_importances(n_features)
    return Importances(kind, feature_names(model), values)


def cover_of(table: TreeTable) -> np.ndarray:
    """Each node's cover, on a scale that all the trees share."""
    if not table.is_boosted:
        return table.cover * by_node(table.nodes.start, table.units[:, 0])
    return table.cover
