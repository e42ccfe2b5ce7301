"""The grower: trees grow level by level, on whichever backend made the workspace."""

import numpy as np

from gpuensemble.backends.protocol import Sample, Workspace
from gpuensemble.backends.rules.sampling import draw


def grow(workspace: Workspace, max_depth: int) -> None:
    """Grow the planted roots until no node is worth splitting, or `max_depth` is reached."""
    for depth in range(1, max_depth + 1):
        workspace.find_splits()
        if not workspace.split() or depth == max_depth:
            return
        workspace.partition()


def draw_sample(seed: int, tree: int, n_features: int, n_columns: int) -> Sample:
    """The random choices of a tree, which depend on the seed and its number alone."""
    key = draw(seed, tree)
    columns = np.arange(n_features, dtype=np.int64)
    if n_columns < n_features:
        draws = draw(draw(key, 2), columns)
        columns = np.sort(np.argpartition(draws, n_columns)[:n_columns])
    return Sample(row_key=draw(key, 0), root_key=draw(key, 1), columns=columns)
