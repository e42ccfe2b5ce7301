"""Export to XGBoost, through its model file."""

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.base import parameters as valid
from gpuensemble.data.encoding import CategoryEncoding
from gpuensemble.export import float32, ubjson
from gpuensemble.export.category_lists import CategoryLists, level_lists
from gpuensemble.export.codes import (
    OWN_CODES,
    are_whole,
    check_numeric_levels,
    codes_of,
    describe,
    read_dense,
)
from gpuensemble.export.formula import (
    Formula,
    classes_of,
    formula_of,
    node_statistics,
    refuse_median,
)
from gpuensemble.export.missing_splits import with_infinity_splits
from gpuensemble.export.trees import tree_slices
from gpuensemble.extras import needs_extra
from gpuensemble.inspection.arguments import check_argument
from gpuensemble.model.table import TreeTable

VERSION = [3, 1, 0]
NO_PARENT = 2**31 - 1
INT64_LEVELS = 15  # XGBoost's number for the type of an array
# Scores of this size, and their sums, keep all of float32's digits.
SMALLEST_SCORE, LARGEST_SCORE = 2.0**-100, 2.0**127


def to_xgboost(
    model: Any,
    X: Any = None,
    *,
    exact_for: str = "float32",
    raw: bool = False,
    feature_names: Sequence[str] | None = None,
    use_codes: bool = False,
) -> Any:
    """The model as an `xgboost.Booster`, which computes in float32.

    It predicts a regressor's values, a classifier's probabilities (of two classes, the second's),
    or an isolation forest's `-score_samples`. XGBoost rounds a float64 row to float32, which can
    move it across a threshold.

    Parameters
    ----------
    model : fitted estimator
    X : whatever `model.predict` takes, optional
        Rows like those that the booster will get. The export is refused if rounding moves any of
        them. Without X, the thresholds alone decide on a refusal or a warning.
    exact_for : {"float32", "decimals"}, default="float32"
        The rows that are sure to reach the same leaves as in the model: those in float32, or those
        in float64 whose values have up to six digits. Whole numbers up to 2^24 suit either.
    raw : bool, default=False
        Whether the booster predicts the scores before the link.
    feature_names : list of str, optional
        In place of the model's, for those that XGBoost does not allow.
    use_codes : bool, default=False
        Whether the booster will get the `category_codes` of numeric levels such as -1, 0.5 or
        100000, as `as_matrix` gives them, or a frame that it can recode. It cannot read those
        numbers, so they are otherwise refused.
    """
    with needs_extra("xgboost", "to_xgboost"):
        import xgboost

    check_argument("exact_for", exact_for, valid.one_of("float32", "decimals"))
    formula = formula_of(model, raw)
    refuse_median(formula, "XGBoost")
    if tuple(map(int, xgboost.__version__.split(".")[:2])) < (3, 4):
        _check_for_older_release(model, formula)
    names = _check_names(model, feature_names)
    check_numeric_levels(model, use_codes, "XGBoost")
    _check_scores(formula)
    table, decimals = formula.table, exact_for == "decimals"
    may_be_infinite = np.ones(model.n_features_in_, dtype=np.bool_)
    if X is None:
        float32.check_thresholds(model, table.nodes, decimals)
    else:
        float32.check_rows(model, table, decimals, rows := read_dense(model, X))
        may_be_infinite = np.asarray((rows < float32.SINGLE.min).any(axis=0))
    may_be_infinite[list(model._encoding.categories)] = False
    table = TreeTable(table.nodes, *map(_within_range, node_statistics(model)))
    formula = formula._replace(table=with_infinity_splits(table, np.flatnonzero(may_be_infinite)))
    cuts = float32.cuts_of(model, formula.table.nodes, decimals)
    document = {"learner": _learner(model, formula, cuts, names), "version": VERSION}
    return xgboost.Booster(model_file=bytearray().join(ubjson.encode(document)))


def _check_for_older_release(model: Any, formula: Formula) -> None:
    if formula.link == "sort":
        raise ValueError(
            "A model of several quantiles sorts them in each row, which XGBoost does from 3.4 on. "
            "Upgrade it, use to_onnx, or export with raw=True and sort the answers."
        )
    levels = (name for names in model.categories_.values() for name in names)
    if level := next((x for x in levels if isinstance(x, str) and not x.isascii()), None):
        warnings.warn(
            f"Before 3.4, XGBoost misreads a pandas column with a level such as {level!r}, which "
            "is not ASCII. Upgrade it, or predict on as_matrix(model, X).",
            stacklevel=3,
        )


def _check_names(model: Any, given: Sequence[str] | None) -> list[str]:
    names = list(getattr(model, "feature_names_in_", []) if given is None else given)
    if given is not None and (
        isinstance(given, str)
        or not all(isinstance(name, str) for name in names)
        or not len(names) == len(set(names)) == model.n_features_in_
    ):
        raise ValueError(
            f"feature_names must be {model.n_features_in_} distinct strings; got {given!r}."
        )
    if refused := [name for name in names if re.search(r"[][<\0]", name)]:
        raise ValueError(
            f"XGBoost allows no '[', ']', '<' or NUL in a column's name; got {refused}. Pass other "
            "feature_names, or use to_onnx or to_treelite."
        )
    return names


def _check_scores(formula: Formula) -> None:
    with np.errstate(over="ignore"):
        step = np.abs(formula.table.nodes.value).max() * abs(formula.slope) / formula.total
        reach = np.abs(formula.baseline).max() + step * formula.table.n_trees
    is_tiny = 0.0 < reach < SMALLEST_SCORE and formula.link in ("identity", "sort")
    is_beyond_exp = formula.link == "exp" and np.abs(formula.baseline).max() > np.log(LARGEST_SCORE)
    if reach > LARGEST_SCORE or is_tiny or is_beyond_exp:
        raise ValueError(
            "The model's predictions are too large or too small for XGBoost's float32. Rescale y, "
            "or use to_onnx or to_treelite."
        )


def _learner(model: Any, formula: Formula, cuts: np.ndarray, names: list[str]) -> dict[str, Any]:
    trees = [tree | {"id": number} for number, tree in enumerate(_trees(model, formula, cuts))]
    width, levels = formula.width, model._encoding.categories
    # `XGBClassifier` picks the best of several classes, but takes several targets for labels.
    is_multiclass = width > 1 and len(classes_of(model)) == 1
    # The baseline is in the first trees, since a base score is a rounded prediction, which may
    # not lead back to it. This way `base_margin` also does what `offset` does.
    neutral = {"sigmoid": "0.5", "exp": "1"}.get(formula.link, "0")
    types = ["c" if feature in levels else "float" for feature in range(model.n_features_in_)]
    return {
        "attributes": {"gpuensemble": _escaped(describe(model))},
        "feature_names": names,
        "feature_types": types if levels else [],
        "gradient_booster": {
            "name": "gbtree",
            "model": {
                "cats": _categories(model),
                "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
                "iteration_indptr": list(range(0, len(trees) + 1, width)),
                "tree_info": [number % width for number in range(len(trees))],
                "trees": trees,
            },
        },
        "learner_model_param": {
            "base_score": f"[{','.join([neutral] * width)}]",
            "boost_from_average": "0",
            "num_class": str(width if is_multiclass else 0),
            "num_feature": str(model.n_features_in_),
            "num_target": str(1 if is_multiclass else width),
        },
        "objective": _objective(model, formula),
    }


def _escaped(json_text: str) -> str:
    """XGBoost's JSON writer does not escape a backslash before a "u", so that "u" is escaped."""
    return re.sub(r"\\\\(u?)", lambda match: r"\\" + r"\u0075" * len(match[1]), json_text)


def _objective(model: Any, formula: Formula) -> dict[str, Any]:
    """One that has the model's link."""
    plain = {"reg_loss_param": {"scale_pos_weight": "1"}}
    if (
        formula.link != "identity"
        and hasattr(model, "_model")
        and model._model.loss.xgboost_objective
    ):
        return model._model.loss.xgboost_objective
    match formula.link:
        case "sigmoid":
            return {"name": "binary:logistic", **plain}
        case "softmax":
            classes = {"num_class": str(formula.width)}
            return {"name": "multi:softprob", "softmax_multiclass_param": classes}
        case "exp":
            return {"name": "reg:gamma", **plain}
    return {"name": "reg:squarederror", **plain}


def _trees(model: Any, formula: Formula, cuts: np.ndarray) -> Iterator[dict[str, Any]]:
    """A tree for each value of a leaf, since XGBoost's vector leaves differ between releases."""
    nodes = formula.table.nodes
    codes = {feature: codes_of(levels) for feature, levels in model._encoding.categories.items()}
    # XGBoost refuses an empty list, which a split beyond all the levels' mean targets has.
    lists = level_lists(model, nodes, codes).never_empty(
        max([OWN_CODES, *map(len, codes.values())])
    )
    n_values = nodes.value.shape[1]
    cover, gain = formula.table.cover, formula.table.gain
    for number, own in enumerate(tree_slices(nodes)):
        order, shape, cut = _shape(formula, lists, cuts, own)
        shape["tree_param"]["num_feature"] = str(model.n_features_in_)
        shape["sum_hessian"] = cover[own][order].astype(np.float32)
        shape["loss_changes"] = (gain[own][order] / n_values).astype(np.float32)
        is_leaf = shape["left_children"] < 0
        values = formula.leaf_values(own)[order] * (formula.slope / formula.total)
        if (first := number * n_values) < formula.width:
            values[is_leaf] += formula.baseline[first : first + n_values]
        for value in values.T.astype(np.float32):
            yield shape | {"base_weights": value, "split_conditions": np.where(is_leaf, value, cut)}


def _within_range(statistic: np.ndarray) -> np.ndarray:
    """Covers and gains count by their ratios, so those that float32 cannot hold are rescaled."""
    largest = statistic.max() or 1.0
    return statistic if SMALLEST_SCORE < largest < 1 / SMALLEST_SCORE else statistic / largest


def _shape(
    formula: Formula, lists: CategoryLists, cuts: np.ndarray, own: slice
) -> tuple[np.ndarray, dict[str, Any], np.ndarray]:
    """The order of a tree's nodes in XGBoost, the fields that route a row, and the thresholds.

    XGBoost sends listed codes right, and no float32 is above +inf. Where that is in the way, the
    two children of a split change places. JSON has no -inf, so the lowest float32 stands for it.
    """
    nodes = formula.table.nodes
    feature, threshold, left = nodes.feature[own], nodes.threshold[own], nodes.left[own]
    is_split, has_list = feature != LEAF, lists.has_list[own]
    is_mirrored = is_split & np.where(has_list, ~lists.missing_left[own], threshold == np.inf)
    order = np.arange(len(feature))
    order[left[is_mirrored]] += 1
    order[left[is_mirrored] + 1] -= 1
    cut = np.where(is_mirrored, float32.SINGLE.min, cuts[own])
    cut[has_list] = 0.0
    default_left = is_split & (lists.missing_left[own] != is_mirrored)

    is_split, has_list, left = is_split[order], has_list[order], left[order]
    parents = np.full(len(order), NO_PARENT, dtype=np.int32)
    parents[left[is_split]] = parents[left[is_split] + 1] = np.flatnonzero(is_split)
    listed, sizes = lists.of_nodes(own.start + order[has_list])
    fields = {
        "tree_param": {"num_deleted": "0", "num_nodes": str(len(order)), "size_leaf_vector": "1"},
        "parents": parents,
        "left_children": np.where(is_split, left, -1),
        "right_children": np.where(is_split, left + 1, -1),
        "split_indices": np.where(is_split, feature[order], 0),
        "default_left": default_left[order].astype(np.uint8),
        "split_type": has_list.astype(np.uint8),
        "categories_nodes": np.flatnonzero(has_list).astype(np.int32),
        "categories_segments": np.cumsum(sizes) - sizes,
        "categories_sizes": sizes,
        "categories": listed,
    }
    return order, fields, cut[order]


def _categories(model: Any) -> dict[str, Any]:
    """The levels in the order of their codes, by which XGBoost recodes a frame's categories."""
    levels, columns, orders = model._encoding.categories, [], []
    for feature in range(model.n_features_in_ if levels else 0):
        names = _level_names(levels[feature]) if feature in levels else []
        if isinstance(names, np.ndarray):
            columns.append({"type": INT64_LEVELS, "values": names})
            orders.append(np.argsort(names).tolist())
            continue
        ends = np.cumsum([0, *map(len, names)] if names else [], dtype=np.int32)
        columns.append({"offsets": ends, "values": np.frombuffer(b"".join(names), dtype=np.int8)})
        # XGBoost searches them as signed bytes.
        keys = [np.frombuffer(name, dtype=np.int8).tolist() for name in names]
        orders.append(sorted(range(len(keys)), key=keys.__getitem__))
    return {
        "enc": columns,
        "feature_segments": np.cumsum([0, *map(len, orders)] if orders else [], dtype=np.int32),
        "sorted_idx": np.array([place for order in orders for place in order], dtype=np.int32),
    }


def _level_names(levels: CategoryEncoding) -> list[bytes] | np.ndarray:
    """XGBoost knows text and integers. Other levels are known by their codes."""
    names = levels.names
    if not are_whole(names, 0, OWN_CODES):
        if are_whole(names, -(2**63), 2**63):
            return np.array(list(map(int, names)), dtype=np.int64)
        if all(isinstance(name, str) for name in names):
            return [name.encode() for name in names]
        if all(isinstance(name, bytes) for name in names):
            return names
    return np.arange(codes_of(levels).max(initial=0) + 1)
