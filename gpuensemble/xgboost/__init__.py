"""XGBoost's interface on gpuensemble's boosters: `import gpuensemble.xgboost as xgb`."""

from contextlib import nullcontext

from gpuensemble.xgboost import callback
from gpuensemble.xgboost.core import Booster, DMatrix, QuantileDMatrix
from gpuensemble.xgboost.plotting import plot_importance, plot_tree
from gpuensemble.xgboost.sklearn import XGBClassifier, XGBModel, XGBRanker, XGBRegressor
from gpuensemble.xgboost.training import cv, train

__all__ = [
    "Booster",
    "DMatrix",
    "QuantileDMatrix",
    "XGBClassifier",
    "XGBModel",
    "XGBRanker",
    "XGBRegressor",
    "callback",
    "config_context",
    "cv",
    "plot_importance",
    "plot_tree",
    "set_config",
    "train",
]
# The release whose defaults and meanings these follow.
__version__ = "3.4.1"


def set_config(**options: object) -> None:
    """Do nothing: XGBoost's global options, such as `verbosity`, cannot change a model."""


def config_context(**options: object) -> nullcontext[None]:
    """A context that does nothing, like `set_config`."""
    return nullcontext()
