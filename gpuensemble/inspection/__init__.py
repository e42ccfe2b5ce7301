"""Why a fitted model predicts as it does."""

from gpuensemble.inspection.decomposition import bias_variance
from gpuensemble.inspection.explainer import TreeExplainer
from gpuensemble.inspection.importances import feature_importances
from gpuensemble.inspection.permutation import permutation_importance
from gpuensemble.inspection.results import BiasVariance, Importances, NodeTable, ShapValues
from gpuensemble.inspection.shapley import shap_interaction_values, shap_values
from gpuensemble.inspection.trees import tree_table, tree_text

__all__ = [
    "BiasVariance",
    "Importances",
    "NodeTable",
    "ShapValues",
    "TreeExplainer",
    "bias_variance",
    "feature_importances",
    "permutation_importance",
    "shap_interaction_values",
    "shap_values",
    "tree_table",
    "tree_text",
]
