"""Splits on missingness alone, for a format whose test is `x < threshold` with finite thresholds.

No value is below the lowest float32 but -inf, so such a test tells the missing values from all
others but that one. A split on -inf goes before it, and leads to a copy of the others' subtree.
"""

import numpy as np

from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.model.structure import by_node, left_children
from gpuensemble.model.table import TreeTable

# The share of a split's cover that its copied subtree gets: too little to move a SHAP value.
COPY_COVER = 2.0**-24
# Copies of copies keep a cover that float32 can divide by.
LEAST_COVER = COPY_COVER**2
# Copies hold copies, so a table can double with each level.
MOST_GROWTH, FEW_NODES = 16, 2**20


def with_infinity_splits(table: TreeTable, features: np.ndarray) -> TreeTable:
    """A table that predicts the same, where -inf in those features meets no such split."""
    nodes = table.nodes
    needs_split = (nodes.threshold == np.inf) & np.isin(nodes.feature, features)
    if not needs_split.any():
        return table
    left = by_node(nodes.start, nodes.start[:-1]) + nodes.left
    # Level by level: the node that each new one stands for, and whether -inf has been split off.
    source, is_past = nodes.start[:-1], np.zeros(table.n_trees, dtype=np.bool_)
    share, levels, n_nodes = np.ones(table.n_trees), [], 0
    while len(source):
        is_added = needs_split[source] & ~is_past
        levels.append((source, is_added, share))
        if (n_nodes := n_nodes + len(source)) > max(MOST_GROWTH * len(left), FEW_NODES):
            raise ValueError(
                "Telling -inf from missing values would make the trees more than "
                f"{MOST_GROWTH} times as large in XGBoost. Pass an X without -inf, or use to_onnx "
                "or to_treelite."
            )
        is_split = nodes.feature[source] != LEAF
        source, is_added, share = source[is_split], is_added[is_split], share[is_split]
        source = _pairs(left[source], np.where(is_added, source, left[source] + 1))
        is_past = _pairs(np.zeros_like(is_added), is_added)
        share = _pairs(np.where(is_added, share * COPY_COVER, share), share)
    source, is_added, share = map(np.concatenate, zip(*levels, strict=True))
    tree = np.searchsorted(nodes.start, source, "right") - 1
    order = np.argsort(tree, kind="stable")
    source, is_added, share = source[order], is_added[order], share[order]
    start = np.cumulative_sum(np.bincount(tree), include_initial=True)
    is_split = nodes.feature[source] != LEAF
    grown = nodes._replace(
        start=start,
        feature=nodes.feature[source],
        threshold=np.where(is_added, -np.inf, nodes.threshold[source]),
        missing_left=nodes.missing_left[source] & ~is_added,
        left=np.where(is_split, left_children(start, is_split), nodes.left[source]),
    )
    gain = np.where(is_added | (share < 1.0), 0.0, table.gain[source])
    return TreeTable(grown, table.cover[source] * np.maximum(share, LEAST_COVER), gain)


def _pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.column_stack([left, right]).ravel()
