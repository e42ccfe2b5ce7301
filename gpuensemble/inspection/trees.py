"""One tree, in the names of the user's features and levels."""

import math
from typing import Any

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import some_trees
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.base import parameters as valid
from gpuensemble.data.columns import MOMENTS
from gpuensemble.data.encoding import DatetimeEncoding
from gpuensemble.inspection.arguments import check_argument
from gpuensemble.inspection.models import feature_names, output_names, trees_of
from gpuensemble.inspection.results import NodeTable
from gpuensemble.model.structure import depths, levels_of
from gpuensemble.model.table import TreeTable

DIGITS = 6
# Levels that a condition spells out.
MOST_LEVELS = 12


def tree_table(model: Any, index: int = 0) -> NodeTable:
    """A tree's nodes: `pandas.DataFrame(tree_table(model).to_dict())` makes a frame of them.

    A booster with several raw scores has a tree for each in turn, so `index` is
    `round * n_outputs + output`. Its values are what a tree adds to the raw score.
    """
    table, index, nodes = _one_tree(model, index)
    own = slice(*table.nodes.start[index : index + 2])
    is_leaf, levels = nodes.feature == LEAF, levels_of(nodes)

    weight_unit, impurity_unit = table.units[index] if not table.is_boosted else (1.0, 1.0)
    cover = table.cover[own] * weight_unit
    value = nodes.value[nodes.left * is_leaf]
    for splits, left in reversed(levels):
        right_share = cover[left + 1] / (cover[left] + cover[left + 1])
        value[splits] = value[left] + (value[left + 1] - value[left]) * right_share[:, None]

    names = feature_names(model)
    conditions, left_levels = _describe(model, names, nodes)
    has_threshold = ~is_leaf & ~np.isin(nodes.feature, list(model.categories_))
    return NodeTable(
        depth=depths(levels, len(is_leaf)),
        left=np.where(is_leaf, -1, nodes.left),
        right=np.where(is_leaf, -1, nodes.left + 1),
        feature=[None if feature == LEAF else names[feature] for feature in nodes.feature.tolist()],
        threshold=np.where(has_threshold, nodes.threshold, np.nan),
        levels=left_levels,
        missing_left=nodes.missing_left & ~is_leaf,
        condition=conditions,
        gain=table.gain[own].astype(np.float64) * weight_unit * impurity_unit,
        cover=cover,
        value=value,
        output_names=output_names(model)[nodes.output[0] :][: value.shape[1]],
    )


def tree_text(model: Any, index: int = 0, *, max_depth: int | None = None) -> str:
    """A tree as indented lines, down to `max_depth`. `index` is as in `tree_table`."""
    check_argument("max_depth", max_depth, valid.NONE | valid.integer(0))
    nodes = _one_tree(model, index)[2]
    conditions = _describe(model, feature_names(model), nodes)[0]
    lefts, names = nodes.left.tolist(), output_names(model)[nodes.output[0] :]
    # Only a tree that is cut short shows the values of splits.
    values = nodes.value[nodes.left * (nodes.feature == LEAF)]
    rows = (values if max_depth is None else tree_table(model, index).value).tolist()
    labels = [f"{name.replace('%', '%%')}: %.{DIGITS}g" for name in names[: values.shape[1]]]
    shown = f"[{', '.join(labels)}]"
    lines, waiting = [], [(0, 0, "")]
    while waiting:
        node, depth, start = waiting.pop()
        if (text := conditions[node]) is None:
            text = shown % tuple(rows[node])
        elif depth == max_depth:
            text = f"{shown % tuple(rows[node])} ..."
        else:
            left, indent = lefts[node], "    " * (depth + 1)
            waiting += (left + 1, depth + 1, f"{indent}no:  "), (left, depth + 1, f"{indent}yes: ")
        lines.append(start + text)
    return "\n".join(lines)


def _one_tree(model: Any, index: int) -> tuple[TreeTable, int, Nodes]:
    """The model's trees, the index counted from the first, and that tree's nodes."""
    table = trees_of(model)
    check_argument("index", index, valid.integer(-table.n_trees, table.n_trees - 1))
    index = range(table.n_trees)[index]
    return table, index, some_trees(table.nodes, range(index, index + 1))


def _describe(model: Any, names: list[str], nodes: Nodes) -> tuple[list[Any], list[Any]]:
    """Each node's condition for going left, and the levels that meet it."""
    encoding, splits = model._encoding, np.flatnonzero(nodes.feature != LEAF)
    conditions: list[str | None] = [None] * len(nodes.feature)
    levels: list[list[Any] | None] = [None] * len(nodes.feature)
    tests = (part[splits].tolist() for part in (nodes.feature, nodes.threshold, nodes.missing_left))
    for node, feature, threshold, missing_left in zip(splits.tolist(), *tests, strict=True):
        name, or_missing = names[feature], " or missing" if missing_left else ""
        if feature in encoding.categories:
            left = levels[node] = encoding.sides(nodes, node).left
            shown = list(map(str, left[:MOST_LEVELS]))
            if len(left) > MOST_LEVELS:
                shown.append(f"and {len(left) - MOST_LEVELS} more")
            conditions[node] = f"{name} in {{{', '.join(shown)}}}{or_missing}"
        elif threshold == math.inf and not missing_left:
            conditions[node] = f"{name} is not missing"
        else:
            bound = _bound(threshold, encoding.datetimes.get(feature))
            conditions[node] = f"{name} <= {bound}{or_missing}"
    return conditions, levels


def _bound(threshold: float, clock: DatetimeEncoding | None) -> str:
    if clock is None and abs(threshold) < 10 ** (DIGITS - 1):
        return f"{threshold:.{DIGITS}g}"
    if not math.isfinite(threshold):
        return str(threshold)
    if clock is None:
        # Large numbers are often stamps or keys, of which the last digit matters.
        whole_digits = len(str(int(abs(threshold))))
        return f"{threshold:.{min(max(DIGITS, whole_digits + 1), 17)}g}"
    if clock.kind != MOMENTS:
        return f"{_bound(clock.origin + threshold, None)} s"
    seconds, fraction = divmod(threshold, 1.0)
    decimals = f"{min(fraction, 1 - 1e-9):.9f}".strip("0").rstrip(".")
    return f"{np.datetime64(clock.origin + int(seconds), 's')}{decimals}"
