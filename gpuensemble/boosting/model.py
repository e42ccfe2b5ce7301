"""A boosted model."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.links import Link
from gpuensemble.model.trees import Trees
from gpuensemble.objectives.base import BaseLoss


@dataclass(frozen=True, eq=False, kw_only=True)
class Checkpoint(TreeEnsemble):
    """Boosted trees, with one for each round and output, and what a warm start needs to go on."""

    loss: BaseLoss
    train_score: np.ndarray  # (n_rounds,)
    seed: int
    loss_parameters: np.ndarray  # as the last round left them
    link: Link = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "link", self.loss.link)

    @property
    def n_rounds(self) -> int:
        return len(self.train_score)

    @property
    def round_trees(self) -> range:
        return range(self.n_rounds * self.n_outputs)

    @property
    def start_trees(self) -> range:
        """Those of a linear start. They come last, so that a tree's number tells its round."""
        return range(self.round_trees.stop, self.trees.n_trees)

    def raw_scores(self, backend: Backend, X: Matrix, offset: Array | None) -> Array:
        raw = start_scores(backend, self.baseline, X.shape[0], offset)
        self.trees.add(backend, X, raw, 0, self.trees.n_trees)
        return raw

    def add(self, backend: Backend, X: Matrix, raw: Array, first: int, stop: int) -> None:
        """Add the scores of the trees from `first` to `stop - 1` to `raw`."""
        self.trees.add(backend, X, raw, first, stop)

    def after(self, earlier: "Checkpoint") -> Self:
        """The earlier model's rounds, and then these."""
        trees = Trees.concatenate([earlier.trees, self.trees])
        if earlier.start_trees:
            new = range(earlier.trees.n_trees, trees.n_trees)
            trees = trees.select([earlier.round_trees, new, earlier.start_trees])
        scores = np.concatenate([earlier.train_score, self.train_score])
        return replace(self, trees=trees, train_score=scores)


def start_scores(
    backend: Backend, baseline: np.ndarray, n_rows: int, offset: Array | None
) -> Array:
    """Raw scores before the first tree."""
    xp = backend.xp
    raw = xp.empty((len(baseline), n_rows), dtype=xp.float64, device=backend.device)
    raw[...] = backend.from_host(baseline[:, None])
    if offset is not None:
        raw += offset
    return raw
