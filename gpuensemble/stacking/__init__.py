"""Stacked generalisation: a model that learns from other models' predictions."""

from gpuensemble.stacking.combiners.dynamic_selection import (
    DynamicSelectionClassifier,
    DynamicSelectionRegressor,
)
from gpuensemble.stacking.combiners.feature_weighted import (
    FeatureWeightedClassifier,
    FeatureWeightedRegressor,
)
from gpuensemble.stacking.combiners.super_learner import (
    SuperLearnerClassifier,
    SuperLearnerRegressor,
)
from gpuensemble.stacking.estimators import StackingClassifier, StackingRegressor

__all__ = [
    "DynamicSelectionClassifier",
    "DynamicSelectionRegressor",
    "FeatureWeightedClassifier",
    "FeatureWeightedRegressor",
    "StackingClassifier",
    "StackingRegressor",
    "SuperLearnerClassifier",
    "SuperLearnerRegressor",
]
