"""Clusters of weighted points, as the leaves of a k-d tree."""

import numpy as np

# Of the largest gain, the share from which leaves are split in the same pass.
NEARLY_BEST = 0.25


def cluster(points: np.ndarray, weights: np.ndarray, slack: np.ndarray, most: int) -> np.ndarray:
    """Each point's cluster, from 0 to less than `most`. Every cluster has some weight.

    `points` and `slack` are (n_axes, n_points). A leaf is split at its mean, along the axis where
    its variance exceeds its mean slack by most, until it does so along none. Points of weight 0
    shape no cluster.
    """
    n_leaves, every = 1, np.arange(len(weights))
    leaf = np.zeros(len(weights), dtype=np.intp)

    def sums(values: np.ndarray) -> np.ndarray:
        return np.bincount(leaf, weights * values, n_leaves)

    while n_leaves < most:
        totals = np.bincount(leaf, weights, n_leaves)
        gaps = np.stack([x - (sums(x) / totals)[leaf] for x in points])
        gains = np.stack([sums(gap * gap - own) for gap, own in zip(gaps, slack, strict=True)])
        is_right = gaps[gains.argmax(axis=0)[leaf], every] > 0.0
        has_two_sides = np.minimum(sums(is_right), sums(~is_right)) > 0.0
        gain = np.where(has_two_sides, gains.max(axis=0), 0.0)
        n_new = min(int(np.count_nonzero(gain > NEARLY_BEST * gain.max())), most - n_leaves)
        if n_new == 0:
            break
        right_leaf = np.arange(n_leaves)
        right_leaf[np.argsort(-gain, kind="stable")[:n_new]] = n_leaves + np.arange(n_new)
        leaf = np.where(is_right, right_leaf[leaf], leaf)
        n_leaves += n_new
    return leaf
