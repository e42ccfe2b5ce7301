"""`plot_importance` and `plot_tree`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import gpuensemble
from gpuensemble.compat.plot import importance_bars
from gpuensemble.xgboost.core import Booster
from gpuensemble.xgboost.sklearn import XGBModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_importance(
    booster: XGBModel | Booster | Mapping[str, float],
    ax: "Axes | None" = None,
    *,
    importance_type: str = "weight",
    max_num_features: int | None = None,
    show_values: bool = True,
    values_format: str = "{v:g}",
    **kwargs: object,
) -> "Axes":
    """Draw the features' importances. The arguments are those of `xgboost.plot_importance`."""
    model = booster.get_booster() if isinstance(booster, XGBModel) else booster
    scores = model.get_score("", importance_type) if isinstance(model, Booster) else model
    options = {"xlabel": "Importance score"} | kwargs
    return importance_bars(scores, ax, max_num_features, values_format * show_values, options)


def plot_tree(
    booster: XGBModel | Booster,
    *,
    num_trees: int | None = None,
    tree_idx: int = 0,
    ax: "Axes | None" = None,
    **kwargs: object,
) -> "Axes":
    """Draw a tree as `gpuensemble.plot.tree` does. Graphviz's options have no effect."""
    model = booster.get_booster() if isinstance(booster, XGBModel) else booster
    return gpuensemble.plot.tree(model.estimator, num_trees or tree_idx, ax=ax)
