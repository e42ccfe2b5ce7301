"""What is kept of another library's objective that is not among our losses: its link."""

import math
from dataclasses import replace

import numpy as np

from gpuensemble.aliases import Float
from gpuensemble.backends.rules.elementary import softplus
from gpuensemble.backends.rules.ops import where
from gpuensemble.model.links import EXP, IDENTITY, SIGMOID, SOFTMAX, SORT, Link
from gpuensemble.objectives.base import BaseLoss, ByName


def signed_square(raw: Float) -> Float:
    return raw * where(raw < 0.0, 0.0 - raw, raw)


def step(raw: Float) -> Float:
    return where(raw > 0.0, 1.0, 0.0 * raw + 0.0)


LINKS = {link.name: link for link in (IDENTITY, SIGMOID, EXP, SOFTMAX, SORT)}
LINKS |= {rule.__name__: Link(rule.__name__, rule) for rule in (softplus, signed_square, step)}


class ImportedLoss(BaseLoss):
    """It predicts, but no fit can go on from it."""

    def __init__(self, link: Link, task: str, n_outputs: int) -> None:
        self.link, self.task = link, task
        super().__init__(np.zeros(n_outputs))

    @classmethod
    def saved_name(cls) -> str:
        return "imported"

    def state(self) -> dict[str, object]:
        return super().state() | {"link": self.link.name, "scale": self.link.scale}

    @classmethod
    def restored(cls, task: str, state: ByName) -> "ImportedLoss":
        name, scale = state.get("link"), state.get("scale")
        if name not in list(LINKS) or type(scale) is not float or not 0.0 < scale < math.inf:
            raise ValueError("the link is bad")
        return cls(replace(LINKS[str(name)], scale=scale), task, len(state["parameters"]))
