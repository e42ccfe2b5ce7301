"""Final estimators that run on the device of their input, with the same result on each."""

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

__all__ = [
    "DynamicSelectionClassifier",
    "DynamicSelectionRegressor",
    "FeatureWeightedClassifier",
    "FeatureWeightedRegressor",
    "SuperLearnerClassifier",
    "SuperLearnerRegressor",
]
