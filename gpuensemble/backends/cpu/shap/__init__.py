"""Explanations on the CPU."""

import numpy as np

from gpuensemble.backends.cpu.shap import swapping, walking
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.protocol import Nodes
from gpuensemble.backends.shap_protocol import Game, Swaps


class CpuExplainer:
    def __init__(self, team: Team) -> None:
        self._team = team

    def credits(self, game: Game, blocks: np.ndarray, n_rows: int) -> np.ndarray:
        return walking.credits(self._team, game, blocks, n_rows)

    def add_changes(
        self, nodes: Nodes, swaps: Swaps, trees: range, counts: np.ndarray | None
    ) -> None:
        swapping.add_changes(self._team, nodes, swaps, trees, counts)
