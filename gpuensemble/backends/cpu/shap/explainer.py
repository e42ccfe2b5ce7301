"""The `Explainer` protocol on the CPU."""

from gpuensemble.aliases import Array
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.cpu.shap import permutation, tree_shap
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import ShapProblem, Swaps


class CpuExplainer:
    def __init__(self, thread_pool: ThreadPool) -> None:
        self._thread_pool = thread_pool

    def contributions(self, problem: ShapProblem, blocks: Array, n_rows: int) -> Array:
        return tree_shap.contributions(self._thread_pool, problem, blocks, n_rows)

    def add_changes(self, nodes: Nodes, swaps: Swaps, trees: range, counts: Array | None) -> None:
        permutation.add_changes(self._thread_pool, nodes.slice(trees), swaps, counts)
