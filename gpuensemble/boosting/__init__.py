"""Gradient boosting."""

from gpuensemble.boosting.classifier import GradientBoostingClassifier
from gpuensemble.boosting.custom import CustomLoss, CustomMetric
from gpuensemble.boosting.regressor import GradientBoostingRegressor

__all__ = [
    "CustomLoss",
    "CustomMetric",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
]
