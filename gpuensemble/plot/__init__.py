"""Pictures of fitted models. Each function draws on `ax`, or on a new figure, and returns axes."""

from gpuensemble.extras import needs_extra

with needs_extra("plot", "gpuensemble.plot"):
    import matplotlib  # noqa: F401

from gpuensemble.plot.boundaries import decision_boundary
from gpuensemble.plot.features import importances, shap_summary
from gpuensemble.plot.rounds import (
    adaboost_errors,
    member_weights,
    out_of_bag,
    sample_weights,
    training_curves,
)
from gpuensemble.plot.trees import tree

__all__ = [
    "adaboost_errors",
    "decision_boundary",
    "importances",
    "member_weights",
    "out_of_bag",
    "sample_weights",
    "shap_summary",
    "training_curves",
    "tree",
]
