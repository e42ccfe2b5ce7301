"""`plot_importance`, `plot_metric` and `plot_tree`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import gpuensemble
from gpuensemble.compat.plot import decorated_axes, importance_bars
from gpuensemble.lightgbm.basic import Booster
from gpuensemble.lightgbm.callback import EvalsLog
from gpuensemble.lightgbm.sklearn import LGBMModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_importance(
    booster: LGBMModel | Booster,
    ax: "Axes | None" = None,
    *,
    importance_type: str = "auto",
    max_num_features: int | None = None,
    ignore_zero: bool = True,
    precision: int | None = 3,
    **kwargs: object,
) -> "Axes":
    """Draw the features' importances. The arguments are those of `lightgbm.plot_importance`."""
    if importance_type == "auto":
        importance_type = getattr(booster, "importance_type", "split")
    model = booster.booster_ if isinstance(booster, LGBMModel) else booster
    pairs = zip(model.feature_name(), model.feature_importance(importance_type), strict=True)
    scores = {name: score for name, score in pairs if score or not ignore_zero}
    digits = f":.{precision}f" if importance_type == "gain" and precision is not None else ""
    options = {"xlabel": "Feature importance"} | kwargs
    return importance_bars(scores, ax, max_num_features, f"{{v{digits}}}", options)


def plot_metric(
    booster: LGBMModel | EvalsLog,
    metric: str | None = None,
    dataset_names: Iterable[str] | None = None,
    ax: "Axes | None" = None,
    **kwargs: object,
) -> "Axes":
    """Draw a metric by round. The arguments are those of `lightgbm.plot_metric`."""
    log = booster.evals_result_ if isinstance(booster, LGBMModel) else booster
    if not (names := list(dataset_names or log)):
        raise ValueError("There are no metrics to draw, since the fit had no validation set.")
    metric = metric or list(log[names[0]])[-1]
    ax = decorated_axes(ax, {"xlabel": "Iterations", "ylabel": metric} | kwargs)
    for name in names:
        ax.plot(log[name][metric], label=name)
    ax.legend()
    return ax


def plot_tree(
    booster: LGBMModel | Booster, ax: "Axes | None" = None, tree_index: int = 0, **kwargs: object
) -> "Axes":
    """Draw a tree as `gpuensemble.plot.tree` does. Graphviz's options have no effect."""
    model = booster.booster_ if isinstance(booster, LGBMModel) else booster
    return gpuensemble.plot.tree(model.estimator, tree_index, ax=ax)
