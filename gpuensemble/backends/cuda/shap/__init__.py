"""SHAP values and permutation importance."""
