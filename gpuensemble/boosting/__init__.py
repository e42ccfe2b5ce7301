"""Gradient boosting."""

from gpuensemble.boosting.classifier import GradientBoostingClassifier
from gpuensemble.boosting.ranker import GradientBoostingRanker
from gpuensemble.boosting.regressor import GradientBoostingRegressor
from gpuensemble.boosting.survival import GradientBoostingSurvival
from gpuensemble.objectives.concordance import concordance_index
from gpuensemble.objectives.custom import CustomLoss, CustomMetric

__all__ = [
    "CustomLoss",
    "CustomMetric",
    "GradientBoostingClassifier",
    "GradientBoostingRanker",
    "GradientBoostingRegressor",
    "GradientBoostingSurvival",
    "concordance_index",
]
