"""Gradient boosting."""

from gpuensemble.boosting.classifier import GradientBoostingClassifier
from gpuensemble.boosting.ranker import GradientBoostingRanker
from gpuensemble.boosting.regressor import GradientBoostingRegressor
from gpuensemble.objectives.custom import CustomLoss, CustomMetric

__all__ = [
    "CustomLoss",
    "CustomMetric",
    "GradientBoostingClassifier",
    "GradientBoostingRanker",
    "GradientBoostingRegressor",
]
