"""Permutation importance: the changes that swapped values cause, by predicting anew."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import Swaps


def add_changes(backend: Backend, nodes: Nodes, swaps: Swaps, counts: Array | None) -> None:
    xp, predictor, (X, donors, changes) = backend.xp, backend.predictor(nodes), swaps
    columns = xp.arange(X.shape[1], device=backend.device)
    for tree in range(len(nodes.output)):
        own = xp.zeros_like(changes[0, 0, ...])
        predictor.add(backend, X, own, tree, tree + 1)
        for repeat in range(donors.shape[0]):
            donated = xp.take(X, donors[repeat, :], axis=0)
            for column in np.unique(nodes.feature[slice(*nodes.start[tree : tree + 2])])[1:]:
                swapped = xp.where(columns == int(column), donated, X)
                other = xp.zeros_like(own)
                predictor.add(backend, swapped, other, tree, tree + 1)
                change = other - own
                if counts is not None:
                    change = xp.where(counts[tree, :] == 0, change, 0.0)
                changes[repeat, int(column), ...] += change
