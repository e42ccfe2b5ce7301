"""Fast tree ensembles that give the same model on every CPU and CUDA GPU."""

import importlib
import types

from gpuensemble.adaboost import AdaBoostClassifier, AdaBoostRegressor
from gpuensemble.automl import AutoEnsembleClassifier, AutoEnsembleRegressor, DerivedFeatures
from gpuensemble.bagging import BaggingClassifier, BaggingRegressor
from gpuensemble.base.progress import Report
from gpuensemble.boosting import (
    CustomLoss,
    CustomMetric,
    GradientBoostingClassifier,
    GradientBoostingRanker,
    GradientBoostingRegressor,
    GradientBoostingSurvival,
    concordance_index,
)
from gpuensemble.forest import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from gpuensemble.importing import import_model
from gpuensemble.io import load, save
from gpuensemble.stacking import (
    DynamicSelectionClassifier,
    DynamicSelectionRegressor,
    FeatureWeightedClassifier,
    FeatureWeightedRegressor,
    StackingClassifier,
    StackingRegressor,
    SuperLearnerClassifier,
    SuperLearnerRegressor,
)

__all__ = [
    "AdaBoostClassifier",
    "AdaBoostRegressor",
    "AutoEnsembleClassifier",
    "AutoEnsembleRegressor",
    "BaggingClassifier",
    "BaggingRegressor",
    "CustomLoss",
    "CustomMetric",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "DerivedFeatures",
    "DynamicSelectionClassifier",
    "DynamicSelectionRegressor",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "FeatureWeightedClassifier",
    "FeatureWeightedRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRanker",
    "GradientBoostingRegressor",
    "GradientBoostingSurvival",
    "IsolationForest",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "Report",
    "StackingClassifier",
    "StackingRegressor",
    "SuperLearnerClassifier",
    "SuperLearnerRegressor",
    "concordance_index",
    "import_model",
    "load",
    "save",
]

_ON_FIRST_USE = "export", "inspection", "plot"


def __getattr__(name: str) -> types.ModuleType:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
