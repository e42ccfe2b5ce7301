"""A boosted model."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.model.table import TreeTable
from gpuensemble.objectives.base import BaseLoss


class Model(NamedTuple):
    loss: BaseLoss
    baseline: np.ndarray  # (n_outputs,)
    trees: TreeTable  # one for each round and output, the outputs taking turns
    train_score: np.ndarray  # (n_rounds,)
    # What it takes to go on as if the fit had never paused.
    seed: int
    loss_parameters: np.ndarray

    @property
    def n_rounds(self) -> int:
        return len(self.train_score)

    def raw_scores(self, backend: Backend, X: Matrix, offset: Array | None) -> Array:
        raw = start_scores(backend, self.baseline, X.shape[0], offset)
        self.add(backend, X, raw, 0, self.trees.n_trees)
        return raw

    def add(self, backend: Backend, X: Matrix, raw: Array, first: int, stop: int) -> None:
        """Add the scores of the trees from `first` to `stop - 1` to `raw`."""
        self.trees.predictor(backend).add(backend, X, raw, first, stop)

    def after(self, earlier: "Model") -> "Model":
        """The earlier model's rounds, and then these."""
        return self._replace(
            trees=_joined(earlier.trees, self.trees),
            train_score=np.concatenate([earlier.train_score, self.train_score]),
        )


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


def _joined(first: TreeTable, second: TreeTable) -> TreeTable:
    old, new = first.nodes, second.nodes
    is_leaf = new.feature == LEAF
    by_set = np.isin(new.feature, np.flatnonzero(new.is_categorical))
    shifted = new._replace(
        start=new.start[1:] + old.start[-1],
        threshold=np.where(by_set, new.threshold + len(old.sets), new.threshold),
        left=np.where(is_leaf, new.left + len(old.value), new.left),
        is_categorical=new.is_categorical[:0],
    )
    return TreeTable(
        Nodes(*map(np.concatenate, zip(old, shifted, strict=True))),
        np.concatenate([first.cover, second.cover]),
        np.concatenate([first.gain, second.gain]),
    )
