"""Staggered grids: each tree sees a few of a feature's thresholds, and the ensemble all of them.

On a small table the best threshold is mostly noise, and every tree would pick the same one. Trees
that must use different ones add up to a slope instead of a step.
"""

import numpy as np

from gpuensemble.backends.protocol.boosting import Sample, TreeParameters
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.rules.record import SOURCE
from gpuensemble.backends.rules.sampling import DRAW_MASK, draw

N_GRIDS = 24
GRID_EDGES = 7
MAX_BINS = N_GRIDS * GRID_EDGES + 1
# The index of the grids' key under the seed. Trees take those from 0 up.
GRIDS_INDEX = DRAW_MASK - 1


def staggered(bins: Bins, is_categorical: np.ndarray) -> Edges:
    """A column for each grid: a feature's edges are dealt out to its grids in turn."""
    counts = np.where(is_categorical, 1, np.maximum(-(-np.diff(bins.start) // GRID_EDGES), 1))
    grids = [
        edges[grid::count]
        for edges, count in zip(np.split(bins.edges, bins.start[1:-1]), counts, strict=True)
        for grid in range(count)
    ]
    start = np.cumulative_sum([len(grid) for grid in grids], include_initial=True)
    return Edges(np.concatenate(grids), start, np.repeat(np.arange(len(counts)), counts))


class GridSampler:
    """Draws one grid of each of a tree's features. A categorical one keeps all its columns."""

    # Trees whose draws are made at once, since a small tree takes less time than its own would.
    BATCH = 64

    def __init__(self, edges: Edges, is_categorical: np.ndarray, key: int) -> None:
        n_columns, self.key = np.bincount(edges.features), key
        self.firsts = np.cumsum(n_columns) - n_columns
        self.counts = np.where(is_categorical, 1, n_columns)  # of the grids to draw from
        self.widths = np.where(is_categorical, n_columns, 1)  # the columns of each grid
        self.is_kept, self.features = is_categorical[edges.features], edges.features
        self.trees = range(0)

    def adapt(self, params: TreeParameters) -> TreeParameters:
        """To the kernels each grid is a feature, and a tree samples one for each of its own."""
        feature_metadata = params.feature_metadata.copy()
        feature_metadata[:, SOURCE] = np.where(
            self.is_kept, self.firsts[self.features], range(len(feature_metadata))
        )
        self.n_tree_columns = int(np.sort(self.widths)[-params.n_tree_features :].sum())
        return params._replace(
            feature_metadata=feature_metadata, n_tree_columns=self.n_tree_columns
        )

    def narrow(self, sample: Sample, tree: int) -> Sample:
        if tree not in self.trees:
            self.trees = range(tree, tree + self.BATCH)
            keys = draw(self.key, np.array(self.trees))[:, None]
            self.columns = self.firsts + draw(keys, np.arange(len(self.counts))) % self.counts
        features = columns = self.columns[tree - self.trees.start][sample.features]
        if self.n_tree_columns > len(features):
            ends = np.cumsum(widths := self.widths[sample.features])
            shifts = np.repeat(features - (ends - widths), widths)
            places = np.minimum(np.arange(self.n_tree_columns), ends[-1] - 1)
            columns = shifts[places] + places
        return sample._replace(features=features, columns=columns)
