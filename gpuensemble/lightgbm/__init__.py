"""LightGBM's interface on gpuensemble's boosters: `import gpuensemble.lightgbm as lgb`."""

from gpuensemble.lightgbm.basic import Booster, Dataset
from gpuensemble.lightgbm.callback import (
    EarlyStopException,
    early_stopping,
    log_evaluation,
    record_evaluation,
    reset_parameter,
)
from gpuensemble.lightgbm.engine import CVBooster, cv, train
from gpuensemble.lightgbm.plotting import plot_importance, plot_metric, plot_tree
from gpuensemble.lightgbm.sklearn import LGBMClassifier, LGBMModel, LGBMRanker, LGBMRegressor

__all__ = [
    "Booster",
    "CVBooster",
    "Dataset",
    "EarlyStopException",
    "LGBMClassifier",
    "LGBMModel",
    "LGBMRanker",
    "LGBMRegressor",
    "cv",
    "early_stopping",
    "log_evaluation",
    "plot_importance",
    "plot_metric",
    "plot_tree",
    "record_evaluation",
    "reset_parameter",
    "train",
]
# The release whose defaults and meanings these follow.
__version__ = "4.7.0"
