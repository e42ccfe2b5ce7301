"""Why a fitted model answers as it does."""

from gpuensemble.inspection.results import BiasVariance, Importances, NodeTable, ShapValues

__all__ = ["BiasVariance", "Importances", "NodeTable", "ShapValues"]
