"""The grower: trees grow level by level, on whichever backend made the workspace."""

import numpy as np

from gpuensemble.backends.protocol import Limits, Sample, Workspace
from gpuensemble.backends.rules.sampling import draw


def grow(workspace: Workspace, max_depth: int) -> None:
    """Grow the planted roots until no node is worth splitting, or `max_depth` is reached."""
    for depth in range(1, max_depth + 1):
        workspace.find_splits()
        if not workspace.split() or depth == max_depth:
            return
        workspace.partition()


def draw_sample(seed: int, tree: int, sources: np.ndarray, limits: Limits) -> Sample:
    """The random choices of a tree, which depend on the seed and its number alone.

    `sources` is the feature behind each column.
    """
    key = draw(seed, tree)
    features, columns = np.arange(sources[-1] + 1), np.arange(len(sources))
    if limits.n_tree_features < len(features):
        draws = draw(draw(key, 2), features)
        is_drawn = draws < np.partition(draws, limits.n_tree_features)[limits.n_tree_features]
        features, columns = features[is_drawn], columns[is_drawn[sources]]
        columns = columns[np.minimum(np.arange(limits.n_tree_columns), len(columns) - 1)]
    return Sample(draw(key, 0), draw(key, 1), features, columns)
