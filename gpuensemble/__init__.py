"""Fast tree ensembles that give the same model on every CPU and CUDA GPU."""

from gpuensemble.boosting import GradientBoostingClassifier, GradientBoostingRegressor

__all__ = ["GradientBoostingClassifier", "GradientBoostingRegressor"]
