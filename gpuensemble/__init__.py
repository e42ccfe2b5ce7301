"""Fast tree ensembles that give the same model on every CPU and CUDA GPU."""

from gpuensemble.adaboost import AdaBoostClassifier, AdaBoostRegressor
from gpuensemble.bagging import BaggingClassifier, BaggingRegressor
from gpuensemble.boosting import GradientBoostingClassifier, GradientBoostingRegressor
from gpuensemble.forest import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)

__all__ = [
    "AdaBoostClassifier",
    "AdaBoostRegressor",
    "BaggingClassifier",
    "BaggingRegressor",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "IsolationForest",
    "RandomForestClassifier",
    "RandomForestRegressor",
]
