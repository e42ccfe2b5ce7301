"""The attributes of ONNX's `TreeEnsemble`, whose leaves each add one weight to one target."""

from collections import defaultdict

import numpy as np

from gpuensemble.aliases import ArrayLike
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.export.category_lists import CategoryLists, category_lists
from gpuensemble.export.models import each_tree, leaf_values
from gpuensemble.export.onnx_inputs import set_members
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.structure import Layers, add_up, layers_of

BRANCH_LEQ, BRANCH_MEMBER = 0, 6
# A protobuf message holds less than 2 GiB, and lists of integers cannot be stored outside it.
MOST_BYTES = 2**31 - 1
# The most that a split with a leaf takes, and a member of a set.
SPLIT_BYTES, MEMBER_BYTES = 41, 8
# onnxruntime loads a tree by recursion, and overflows a stack of 8 MB at a depth of 12,000.
MAX_DEPTH = 5000

_TENSORS = {
    "nodes_modes": np.uint8,
    "nodes_splits": np.float64,
    "membership_values": np.float64,
    "leaf_weights": np.float64,
}


def tree_attributes(ensemble: TreeEnsemble, bytes_taken: int) -> dict[str, ArrayLike]:
    """Each tree is written once for each value of its fullest leaf, zeros aside.

    So a classification tree with pure leaves is written once, however many classes there are. For
    a median, each tree has a target of its own.
    """
    nodes, by_tree = ensemble.trees.nodes, ensemble.is_median
    layers = layers_of(nodes)
    if (depth := len(layers)) > MAX_DEPTH:
        raise ValueError(
            f"The model has a tree of depth {depth:,}, and one deeper than {MAX_DEPTH:,} can crash "
            "onnxruntime. Set max_depth, or use to_treelite or to_xgboost."
        )
    categories = ensemble.columns.encoding.categories
    members = {f: set_members(one)[:-1] for f, one in categories.items() if one.is_native}
    lists = category_lists(ensemble.columns, nodes, members)
    is_leaf = nodes.is_leaf
    n_values = np.count_nonzero(nodes.value, axis=1)[nodes.value_row] * is_leaf
    n_copies = np.maximum(np.maximum.reduceat(n_values, nodes.start[:-1]), 1)
    _check_size(nodes.start, lists, n_copies, bytes_taken)

    # Two unused leaves keep a root's leaf and its split from having the same index, which older
    # releases of onnxruntime take for a tree that is only a leaf.
    parts = defaultdict(list, leaf_weights=[np.zeros(2)], leaf_targetids=[np.zeros(2)])
    n_splits, n_leaves, rank = 0, 2, _preorder(layers, is_leaf, lists.has_list & lists.missing_left)
    for number, (own, tree) in enumerate(each_tree(nodes)):
        tests, branches, values = _tree(nodes, tree, lists, own, rank[own])
        ranked = np.argsort(values == 0.0, axis=1, kind="stable")
        for column in ranked.T[: n_copies[number]]:
            for name, part in tests.items():
                parts[name].append(part)
            for side, (ends, index) in branches.items():
                parts[f"nodes_{side}leafs"].append(ends)
                parts[f"nodes_{side}nodeids"].append(index + np.where(ends, n_leaves, n_splits))
            parts["tree_roots"].append(np.array([n_splits]))
            parts["leaf_weights"].append(values[np.arange(len(values)), column])
            parts["leaf_targetids"].append(column + (number if by_tree else nodes.output[number]))
            n_splits, n_leaves = n_splits + len(values) - 1, n_leaves + len(values)
    if not lists.has_list.any():
        del parts["membership_values"]
    attributes: dict[str, ArrayLike] = {
        name: np.concatenate(part).astype(_TENSORS[name], copy=False) if name in _TENSORS else part
        for name, part in parts.items()
    }
    return attributes | {"n_targets": ensemble.trees.n_trees if by_tree else ensemble.n_outputs}


def _check_size(start: np.ndarray, lists: CategoryLists, n_copies: np.ndarray, taken: int) -> None:
    n_members = np.diff(lists.start[start]) + np.add.reduceat(lists.has_list, start[:-1], dtype=int)
    by_tree = (np.diff(start) // 2 + 2) * SPLIT_BYTES + n_members * MEMBER_BYTES
    if (size := taken + int(by_tree @ n_copies)) > MOST_BYTES:
        raise ValueError(
            f"The model would take about {size / 2**30:.1f} GiB in ONNX, which holds less than 2. "
            "Use to_treelite, or fit fewer or smaller trees."
        )


def _preorder(layers: Layers, is_leaf: np.ndarray, is_true_right: np.ndarray) -> np.ndarray:
    """Each split's index among its tree's, depth first and with the true branch first.

    onnxruntime deals out the lists' members in the order of the nodes, and ONNX's reference
    evaluator in this one, so the two must be the same.
    """
    n_splits, rank = add_up(layers, (~is_leaf).astype(np.int64)), np.zeros(len(is_leaf), np.int64)
    for splits, left in layers:
        true, false = left + is_true_right[splits], left + ~is_true_right[splits]
        rank[true] = rank[splits] + 1
        rank[false] = rank[true] + n_splits[true]
    return rank


def _tree(
    nodes: Nodes, tree: Nodes, lists: CategoryLists, own: slice, rank: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """A tree's tests; for either outcome whether it is a leaf, and which; the leaves' values."""
    is_leaf, left, values = tree.is_leaf, tree.left, leaf_values(tree)
    if len(is_leaf) == 1:
        # A lone leaf becomes a split between two alike, as onnxruntime misreads ONNX's own way.
        splits, is_leaf, left = np.array([own.start]), np.array([False, True, True]), np.array([1])
        values = np.repeat(values, 3, axis=0)
    else:
        splits = np.flatnonzero(~is_leaf)[np.argsort(rank[~is_leaf])]
        splits, left = own.start + splits, left[splits]
    has_list, missing_left = lists.has_list[splits], lists.missing_left[splits]
    listed, sizes = lists.of_nodes(splits[has_list])
    tests = {
        "nodes_featureids": np.maximum(nodes.feature[splits], 0),
        "nodes_modes": np.where(has_list, BRANCH_MEMBER, BRANCH_LEQ),
        "nodes_splits": np.where(has_list, 0.0, nodes.threshold[splits]),
        "nodes_missing_value_tracks_true": missing_left & ~has_list,
        "membership_values": np.insert(listed.astype(np.float64), np.cumsum(sizes), np.nan),
    }
    index = np.where(is_leaf, np.cumsum(is_leaf) - 1, rank)
    is_true_right = has_list & missing_left
    children = {"true": left + is_true_right, "false": left + ~is_true_right}
    branches = {side: (is_leaf[child], index[child]) for side, child in children.items()}
    return tests, branches, values[is_leaf]
