"""Splits on missingness alone, for a format whose test is `x < threshold` with finite thresholds.

No value is below the lowest float32 but -inf, so such a test tells the missing values from all
others but that one. A split on -inf goes before it, and leads to a copy of the others' subtree.
"""

import numpy as np

from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.model.structure import left_children
from gpuensemble.model.trees import Trees

# The fraction of a split's cover that its copied subtree gets: too little to move a SHAP value.
COPY_COVER = 2.0**-24
# Copies of copies keep a cover that float32 can divide by.
LEAST_COVER = COPY_COVER**2
# Copies hold copies, so a table can double with each depth.
MOST_GROWTH, FEW_NODES = 16, 2**20


def with_infinity_splits(trees: Trees, features: np.ndarray) -> Trees:
    """A table that predicts the same, where -inf in those features meets no such split."""
    nodes = trees.nodes
    needs_split = (nodes.threshold == np.inf) & np.isin(nodes.feature, features)
    if not needs_split.any():
        return trees
    left = nodes.left_child
    # By depth: the node that each new one stands for, and whether -inf has been split off.
    source, is_past = nodes.start[:-1], np.zeros(trees.n_trees, dtype=np.bool_)
    fraction, layers, n_nodes = np.ones(trees.n_trees), [], 0
    while len(source):
        is_added = needs_split[source] & ~is_past
        layers.append((source, is_added, fraction))
        if (n_nodes := n_nodes + len(source)) > max(MOST_GROWTH * len(left), FEW_NODES):
            raise ValueError(
                "Telling -inf from missing values would make the trees more than "
                f"{MOST_GROWTH} times as large in XGBoost. Pass an X without -inf, or use to_onnx "
                "or to_treelite."
            )
        is_split = nodes.feature[source] != LEAF
        source, is_added, fraction = source[is_split], is_added[is_split], fraction[is_split]
        source = _pairs(left[source], np.where(is_added, source, left[source] + 1))
        is_past = _pairs(np.zeros_like(is_added), is_added)
        fraction = _pairs(np.where(is_added, fraction * COPY_COVER, fraction), fraction)
    source, is_added, fraction = map(np.concatenate, zip(*layers, strict=True))
    tree = np.searchsorted(nodes.start, source, "right") - 1
    order = np.argsort(tree, kind="stable")
    source, is_added, fraction = source[order], is_added[order], fraction[order]
    start = np.cumulative_sum(np.bincount(tree), include_initial=True)
    is_split = nodes.feature[source] != LEAF
    grown = nodes._replace(
        start=start,
        feature=nodes.feature[source],
        threshold=np.where(is_added, -np.inf, nodes.threshold[source]),
        missing_left=nodes.missing_left[source] & ~is_added,
        left=np.where(is_split, left_children(start, is_split), nodes.left[source]),
    )
    gain = np.where(is_added | (fraction < 1.0), 0.0, trees.gain[source])
    return Trees(grown, trees.cover[source] * np.maximum(fraction, LEAST_COVER), gain)


def _pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.column_stack([left, right]).ravel()
