"""AdaBoost: SAMME, M2 and R2."""

from gpuensemble.adaboost.estimators import AdaBoostClassifier, AdaBoostRegressor

__all__ = ["AdaBoostClassifier", "AdaBoostRegressor"]
