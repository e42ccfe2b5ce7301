"""Decision trees, and forests of them."""

from gpuensemble.forest.classifiers import ExtraTreesClassifier, RandomForestClassifier
from gpuensemble.forest.isolation import IsolationForest
from gpuensemble.forest.regressors import ExtraTreesRegressor, RandomForestRegressor
from gpuensemble.forest.trees import DecisionTreeClassifier, DecisionTreeRegressor

__all__ = [
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "IsolationForest",
    "RandomForestClassifier",
    "RandomForestRegressor",
]
