"""Fitted models in the formats of other runtimes."""

from gpuensemble.export.codes import as_matrix, category_codes
from gpuensemble.export.onnx import to_onnx
from gpuensemble.export.onnx_inputs import onnx_inputs
from gpuensemble.export.shap import to_shap
from gpuensemble.export.treelite import to_treelite
from gpuensemble.export.xgboost import to_xgboost

__all__ = [
    "as_matrix",
    "category_codes",
    "onnx_inputs",
    "to_onnx",
    "to_shap",
    "to_treelite",
    "to_xgboost",
]
