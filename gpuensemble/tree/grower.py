"""The grower: trees grow level by level, on whichever backend made the workspace."""

from functools import lru_cache

import numpy as np

from gpuensemble.backends.protocol.boosting import Sample, TreeParameters
from gpuensemble.backends.protocol.workspace import Workspace
from gpuensemble.backends.rules.sampling import draw

# Trees whose keys are drawn at once, since those of one take a tenth of a small tree's time.
KEY_BATCH = 64


def grow(workspace: Workspace, max_depth: int) -> None:
    """Grow the roots until no node is worth splitting, or `max_depth` is reached."""
    for depth in range(1, max_depth + 1):
        workspace.find_splits()
        if not workspace.split() or depth == max_depth:
            return
        workspace.partition()


def draw_sample(seed: int, tree: int, sources: np.ndarray, params: TreeParameters) -> Sample:
    """The random choices of a tree, which depend on the seed and its number alone.

    `sources` is the feature behind each column.
    """
    row_key, root_key, column_key = _keys(seed, tree // KEY_BATCH)[tree % KEY_BATCH]
    features, columns = np.arange(int(sources[-1]) + 1), np.arange(len(sources))
    if params.n_tree_features < len(features):
        draws = draw(column_key, features)
        is_drawn = draws < np.partition(draws, params.n_tree_features)[params.n_tree_features]
        features, columns = features[is_drawn], columns[is_drawn[sources]]
        columns = columns[np.minimum(np.arange(params.n_tree_columns), len(columns) - 1)]
    return Sample(row_key, root_key, features, columns)


def row_key_of(seed: int, tree: int) -> int:
    return _keys(seed, tree // KEY_BATCH)[tree % KEY_BATCH][0]


@lru_cache(maxsize=8)
def _keys(seed: int, batch: int) -> list[list[int]]:
    trees = np.arange(batch * KEY_BATCH, (batch + 1) * KEY_BATCH)
    return draw(draw(seed, trees)[:, None], np.arange(3)).tolist()
