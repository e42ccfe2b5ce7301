"""One tree, in the names of the user's features and categories."""

import math
from collections.abc import Hashable

import numpy as np

from gpuensemble.aliases import EstimatorLike
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.base import parameters as valid
from gpuensemble.base.parameters import check_argument
from gpuensemble.data.columns import DATETIMES
from gpuensemble.data.encoding import DatetimeEncoding
from gpuensemble.inspection.models import ensemble_of
from gpuensemble.inspection.results import NodeTable
from gpuensemble.model.ensemble import Columns, TreeEnsemble
from gpuensemble.model.structure import depths, layers_of, node_means
from gpuensemble.model.trees import Trees

DIGITS = 6
PLAIN_BELOW = 10.0 ** (DIGITS - 1)
# Categories that a condition spells out.
MOST_CATEGORIES = 12


def tree_table(model: EstimatorLike, index: int = 0) -> NodeTable:
    """List the nodes of one tree. A booster's values are what the tree adds to the raw score.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.
    index : int, default=0
        The tree's number. With several raw scores, a booster's is `round * n_outputs + output`.

    Returns
    -------
    table : NodeTable
        `pandas.DataFrame(table.to_dict())` makes a frame of it.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, inspection
    >>> X, y = [[0, 5], [1, 5]], [1, 3]
    >>> model = DecisionTreeRegressor().fit(X, y)
    >>> inspection.tree_table(model).condition
    ['x0 <= 0.5 or missing', None, None]
    """
    ensemble, trees, index, nodes = _one_tree(model, index)
    own, (weight_unit, impurity_unit) = slice(*trees.nodes.start[index:][:2]), trees.units[index]
    is_leaf, layers, names = nodes.is_leaf, layers_of(nodes), ensemble.columns.feature_names
    cover, left = trees.cover[own] * weight_unit, nodes.left_child
    conditions, categories = _describe(ensemble.columns, nodes)
    has_threshold = ~is_leaf & ~np.isin(nodes.feature, list(ensemble.columns.encoding.categories))
    return NodeTable(
        depth=depths(layers, len(is_leaf)),
        left=left.astype(np.int32),
        right=(left + ~is_leaf).astype(np.int32),
        feature=[None if feature == LEAF else names[feature] for feature in nodes.feature.tolist()],
        threshold=np.where(has_threshold, nodes.threshold, np.nan),
        levels=[categories.get(node) for node in range(len(is_leaf))],
        missing_left=nodes.missing_left & ~is_leaf,
        condition=conditions,
        gain=trees.gain[own].astype(np.float64) * weight_unit * impurity_unit,
        cover=cover,
        value=node_means(nodes, layers, cover),
        output_names=ensemble.output_names[nodes.output[0] :][: nodes.value.shape[1]],
    )


def tree_text(model: EstimatorLike, index: int = 0, *, max_depth: int | None = None) -> str:
    """Write one tree as indented lines.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.
    index : int, default=0
        The tree's number. With several raw scores, a booster's is `round * n_outputs + output`.
    max_depth : int, default=None
        The depth below which nodes are left out.

    Returns
    -------
    text : str
        A line for each node: a split's condition, or a leaf's values.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, inspection
    >>> X, y = [[0, 5], [1, 5]], [1, 3]
    >>> model = DecisionTreeRegressor().fit(X, y)
    >>> print(inspection.tree_text(model))
    x0 <= 0.5 or missing
        yes: [y: 1]
        no:  [y: 3]
    """
    if max_depth is not None:
        check_argument("max_depth", max_depth, valid.NONE | valid.integer(0))
    ensemble, _, _, nodes = _one_tree(model, index)
    conditions, lefts = _describe(ensemble.columns, nodes)[0], nodes.left.tolist()
    # Only a tree that is cut short shows the values of splits.
    values = nodes.value[nodes.value_row] if max_depth is None else tree_table(model, index).value
    names = ensemble.output_names[nodes.output[0] :][: values.shape[1]]
    shown = "[" + ", ".join([f"{name.replace('%', '%%')}: %.{DIGITS}g" for name in names]) + "]"
    rows = values[:, 0].tolist() if len(names) == 1 else list(map(tuple, values.tolist()))
    lines, waiting = [], [(0, 0, "")]
    while waiting:
        node, depth, start = waiting.pop()
        # Down the left branches, leaving the right ones for later.
        while (text := conditions[node]) is not None and depth != max_depth:
            lines.append(start + text)
            node, depth = lefts[node], depth + 1
            start = "    " * depth
            waiting.append((node + 1, depth, start + "no:  "))
            start += "yes: "
        lines.append(start + shown % rows[node] + ("" if text is None else " ..."))
    return "\n".join(lines)


def _one_tree(model: EstimatorLike, index: int) -> tuple[TreeEnsemble, Trees, int, Nodes]:
    """The model, its trees as grown, the index counted from the first, and that tree's nodes."""
    ensemble = ensemble_of(model)
    trees = ensemble.grown or ensemble.trees
    if type(index) is not int or not -len(trees) <= index < len(trees):
        check_argument("index", index, valid.integer(-len(trees), len(trees) - 1))
    index = range(len(trees))[index]
    return ensemble, trees, index, trees.nodes.slice(range(index, index + 1))


def _describe(columns: Columns, nodes: Nodes) -> tuple[list[str | None], dict[int, list[Hashable]]]:
    """Each node's condition for going left, and by categorical split the categories that do."""
    encoding, names, categories = columns.encoding, columns.names, {}
    conditions: list[str | None] = []
    is_plain = encoding.is_plain
    tests = zip(*(part.tolist() for part in nodes[2:5]), strict=True)
    for node, (feature, threshold, missing_left) in enumerate(tests):
        if feature == LEAF:
            conditions.append(None)
            continue
        if is_plain and -PLAIN_BELOW < threshold < PLAIN_BELOW:
            test = f"<= {threshold:.6g}"
        elif feature in encoding.categories:
            left = categories[node] = encoding.sides(nodes, node).left
            more = [f"and {len(left) - MOST_CATEGORIES} more"] * (len(left) > MOST_CATEGORIES)
            test = f"in {{{', '.join([*map(str, left[:MOST_CATEGORIES]), *more])}}}"
        elif threshold == math.inf and not missing_left:
            test = "is not missing"
        else:
            test = f"<= {_bound(threshold, encoding.datetimes.get(feature))}"
        name = f"x{feature}" if names is None else names[feature]
        conditions.append(f"{name} {test} or missing" if missing_left else f"{name} {test}")
    return conditions, categories


def _bound(threshold: float, datetime: DatetimeEncoding | None) -> str:
    if datetime is None and abs(threshold) < PLAIN_BELOW:
        return f"{threshold:.{DIGITS}g}"
    if not math.isfinite(threshold):
        return str(threshold)
    if datetime is None:
        # Large numbers are often stamps or keys, of which the last digit matters.
        whole_digits = len(str(int(abs(threshold))))
        return f"{threshold:.{min(max(DIGITS, whole_digits + 1), 17)}g}"
    if datetime.kind != DATETIMES:
        return f"{_bound(datetime.origin + threshold, None)} s"
    seconds, fraction = divmod(threshold, 1.0)
    decimals = f"{min(fraction, 1 - 1e-9):.9f}".strip("0").rstrip(".")
    return f"{np.datetime64(datetime.origin + int(seconds), 's')}{decimals}"
