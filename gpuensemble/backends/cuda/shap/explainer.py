"""The `Explainer` protocol on a GPU."""

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.shap import permutation, tree_shap
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import ShapProblem, Swaps


class CudaExplainer:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def contributions(self, problem: ShapProblem, blocks: Array, n_rows: int) -> Array:
        return tree_shap.contributions(self._gpu, problem, blocks)

    def add_changes(self, nodes: Nodes, swaps: Swaps, trees: range, counts: Array | None) -> None:
        permutation.add_changes(self._gpu, nodes.slice(trees), swaps, counts)
