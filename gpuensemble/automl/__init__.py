"""Automatic ensembles: a portfolio of members, cross-validated and stacked within a time limit."""

from gpuensemble.automl.estimators import AutoEnsembleClassifier, AutoEnsembleRegressor
from gpuensemble.automl.transformer import DerivedFeatures

__all__ = ["AutoEnsembleClassifier", "AutoEnsembleRegressor", "DerivedFeatures"]
