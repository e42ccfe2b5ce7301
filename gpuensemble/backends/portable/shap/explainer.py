"""The `Explainer` protocol by whole arrays."""

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.shap import permutation, tree_shap
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import ShapProblem, Swaps


class PortableExplainer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def contributions(self, problem: ShapProblem, blocks: Array, n_rows: int) -> Array:
        return tree_shap.contributions(self._backend, problem, blocks)

    def add_changes(self, nodes: Nodes, swaps: Swaps, trees: range, counts: Array | None) -> None:
        permutation.add_changes(self._backend, nodes.slice(trees), swaps, counts)
