"""Stacked generalisation: a model that learns from other models' predictions."""

from gpuensemble.stacking.combiners import (
    DynamicSelectionClassifier,
    DynamicSelectionRegressor,
    FeatureWeightedClassifier,
    FeatureWeightedRegressor,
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
