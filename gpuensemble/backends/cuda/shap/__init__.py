"""Explanations on a GPU."""

from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.cuda.shap import swapping, walking
from gpuensemble.backends.protocol import Array, Nodes
from gpuensemble.backends.shap_protocol import Game, Swaps


class CudaExplainer:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def credits(self, game: Game, blocks: Array, n_rows: int) -> Array:
        return walking.credits(self._gpu, game, blocks)

    def add_changes(self, nodes: Nodes, swaps: Swaps, trees: range, counts: Array | None) -> None:
        swapping.add_changes(self._gpu, nodes, swaps, trees, counts)
