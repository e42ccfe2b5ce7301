"""Export to XGBoost, through its model file."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuensemble.aliases import EstimatorLike, TableLike
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.base import parameters as valid
from gpuensemble.data.encoding import CategoryEncoding
from gpuensemble.export import float32, ubjson
from gpuensemble.export.category_lists import CategoryLists, category_lists
from gpuensemble.export.codes import (
    OWN_CODES,
    are_whole,
    check_numeric_categories,
    codes_by_feature,
    codes_of,
    describe,
    read_dense,
)
from gpuensemble.export.missing_splits import with_infinity_splits
from gpuensemble.export.models import check_link, each_tree, exported, leaf_values
from gpuensemble.extras import needs_extra
from gpuensemble.model.ensemble import Columns, TreeEnsemble
from gpuensemble.model.trees import Trees

if TYPE_CHECKING:
    import xgboost

Json = dict[str, Any]

LINKS = "identity", "sigmoid", "softmax", "exp", "sort"
VERSION = [3, 1, 0]
NO_PARENT = 2**31 - 1
INT64_CATEGORIES = 15  # XGBoost's number for the type of an array
# Scores of this size, and their sums, keep all of float32's digits.
SMALLEST_SCORE, LARGEST_SCORE = 2.0**-100, 2.0**127


def to_xgboost(
    model: EstimatorLike,
    X: TableLike | None = None,
    *,
    exact_for: str = "float32",
    raw: bool = False,
    feature_names: Sequence[str] | None = None,
    use_codes: bool = False,
) -> "xgboost.Booster":
    """Export a model to XGBoost, where it computes in float32.

    It predicts a regressor's values, a classifier's probabilities (of two classes, the second's),
    or an isolation forest's `-score_samples`. XGBoost rounds a float64 row to float32, which can
    move it across a threshold.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features), default=None
        Rows like those that the booster will get. The export is refused if rounding moves any of
        them. Without X, the thresholds alone decide on a refusal or a warning.
    exact_for : {"float32", "decimals"}, default="float32"
        The rows that are sure to reach the same leaves as in the model: those in float32, or those
        in float64 whose values have up to six digits. Whole numbers up to 2^24 suit either.
    raw : bool, default=False
        Whether the booster predicts the scores before the link.
    feature_names : list of str, default=None
        In place of the model's, for those that XGBoost does not allow.
    use_codes : bool, default=False
        Whether the booster will get the `category_codes` of numeric categories such as -1, 0.5 or
        100000, as `as_matrix` gives them, or a frame that it can recode. It cannot read those
        numbers, so they are otherwise refused.

    Returns
    -------
    booster : xgboost.Booster
        It takes the rows of `as_matrix`, or a frame whose categories it can recode.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, export
    >>> model = DecisionTreeRegressor().fit([[0], [1]], [1, 2])
    >>> export.to_xgboost(model).num_boosted_rounds()  # doctest: +SKIP
    1
    """
    with needs_extra("xgboost", "to_xgboost"):
        import xgboost

    valid.check_argument("exact_for", exact_for, valid.one_of("float32", "decimals"))
    ensemble = exported(model, raw)
    columns, is_recent = ensemble.columns, [*map(int, xgboost.__version__.split(".")[:2])] >= [3, 4]
    check_link(ensemble, f"XGBoost {xgboost.__version__}", LINKS if is_recent else LINKS[:-1])
    texts = (x for one in columns.encoding.categories.values() for x in one.names)
    if not is_recent and any(isinstance(x, str) and not x.isascii() for x in texts):
        message = "Before 3.4, XGBoost misreads a pandas category that is not ASCII"
        warnings.warn(f"{message}. Upgrade it, or predict on as_matrix(model, X).", stacklevel=2)
    names = _check_names(model, feature_names)
    check_numeric_categories(columns, use_codes, "XGBoost")
    _check_scores(ensemble)
    trees, decimals = ensemble.trees, exact_for == "decimals"
    may_be_infinite = np.ones(columns.n_features, dtype=np.bool_)
    if X is None:
        float32.check_thresholds(columns, trees.nodes, decimals)
    else:
        float32.check_rows(columns, trees, decimals, rows := read_dense(model, X), model.n_jobs)
        may_be_infinite = np.asarray((rows < float32.SINGLE.min).any(axis=0))
    may_be_infinite[list(columns.encoding.categories)] = False
    cover, gain = map(_within_range, trees.cover_and_gain())
    trees = Trees(trees.nodes, cover, gain)
    ensemble = replace(ensemble, trees=with_infinity_splits(trees, np.flatnonzero(may_be_infinite)))
    learner = _learner(ensemble, float32.cuts_of(columns, ensemble.trees.nodes, decimals))
    learner |= {"attributes": {"gpuensemble": _escaped(describe(model))}, "feature_names": names}
    document = {"learner": learner, "version": VERSION}
    return xgboost.Booster(model_file=bytearray().join(ubjson.encode(document)))


def _check_names(model: EstimatorLike, given: Sequence[str] | None) -> list[str]:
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


def _check_scores(ensemble: TreeEnsemble) -> None:
    with np.errstate(over="ignore"):
        step = (
            np.abs(ensemble.trees.nodes.value).max() * abs(ensemble.scale) / ensemble.total_weight
        )
        reach = np.abs(ensemble.baseline).max() + step * ensemble.trees.n_trees
    is_tiny = 0.0 < reach < SMALLEST_SCORE and ensemble.link.name in ("identity", "sort")
    is_beyond_exp = ensemble.link.name == "exp" and np.abs(ensemble.baseline).max() > np.log(
        LARGEST_SCORE
    )
    if reach > LARGEST_SCORE or is_tiny or is_beyond_exp:
        raise ValueError(
            "The model's predictions are too large or too small for XGBoost's float32. Rescale y, "
            "or use to_onnx or to_treelite."
        )


def _learner(ensemble: TreeEnsemble, cuts: np.ndarray) -> Json:
    trees = [tree | {"id": number} for number, tree in enumerate(_trees(ensemble, cuts))]
    width, columns = ensemble.n_outputs, ensemble.columns
    categories = columns.encoding.categories
    # `XGBClassifier` picks the best of several classes, but takes several targets for labels.
    is_multiclass = width > 1 and len(columns.classes) == 1
    # The baseline is in the first trees, since a base score is a rounded prediction, which may
    # not lead back to it. This way `base_margin` also does what `offset` does.
    neutral = {"sigmoid": "0.5", "exp": "1"}.get(ensemble.link.name, "0")
    types = ["c" if feature in categories else "float" for feature in range(columns.n_features)]
    return {
        "feature_types": types if categories else [],
        "gradient_booster": {
            "name": "gbtree",
            "model": {
                "cats": _categories(columns),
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
            "num_feature": str(columns.n_features),
            "num_target": str(1 if is_multiclass else width),
        },
        "objective": _objective(ensemble),
    }


def _escaped(json_text: str) -> str:
    """XGBoost's JSON writer does not escape a backslash before a "u", so that "u" is escaped."""
    return re.sub(r"\\\\(u?)", lambda match: r"\\" + r"\u0075" * len(match[1]), json_text)


def _objective(ensemble: TreeEnsemble) -> Json:
    """One that has the model's link."""
    plain = {"reg_loss_param": {"scale_pos_weight": "1"}}
    if ensemble.link.name != "identity" and ensemble.xgboost_objective:
        return ensemble.xgboost_objective
    match ensemble.link.name:
        case "sigmoid":
            return {"name": "binary:logistic", **plain}
        case "softmax":
            classes = {"num_class": str(ensemble.n_outputs)}
            return {"name": "multi:softprob", "softmax_multiclass_param": classes}
        case "exp":
            return {"name": "reg:gamma", **plain}
    return {"name": "reg:squarederror", **plain}


def _trees(ensemble: TreeEnsemble, cuts: np.ndarray) -> Iterator[Json]:
    """A tree for each value of a leaf, since XGBoost's vector leaves differ between releases."""
    nodes, codes = ensemble.trees.nodes, codes_by_feature(ensemble.columns)
    # XGBoost refuses an empty list, which a split beyond all the categories' mean targets has.
    spare_code = max([OWN_CODES, *map(len, codes.values())])
    lists = category_lists(ensemble.columns, nodes, codes).never_empty(spare_code)
    n_values = nodes.value.shape[1]
    cover, gain = ensemble.trees.cover, ensemble.trees.gain
    for number, (own, tree) in enumerate(each_tree(nodes)):
        order, shape, cut = _shape(tree, lists, cuts, own)
        shape["tree_param"]["num_feature"] = str(ensemble.columns.n_features)
        shape["sum_hessian"] = cover[own][order].astype(np.float32)
        shape["loss_changes"] = (gain[own][order] / n_values).astype(np.float32)
        is_leaf = shape["left_children"] < 0
        values = leaf_values(tree)[order] * (ensemble.scale / ensemble.total_weight)
        if (first := number * n_values) < ensemble.n_outputs:
            values[is_leaf] += ensemble.baseline[first : first + n_values]
        for value in values.T.astype(np.float32):
            yield shape | {"base_weights": value, "split_conditions": np.where(is_leaf, value, cut)}


def _within_range(statistic: np.ndarray) -> np.ndarray:
    """Covers and gains count by their ratios, so those that float32 cannot hold are rescaled."""
    largest = statistic.max() or 1.0
    return statistic if SMALLEST_SCORE < largest < 1 / SMALLEST_SCORE else statistic / largest


def _shape(
    tree: Nodes, lists: CategoryLists, cuts: np.ndarray, own: slice
) -> tuple[np.ndarray, Json, np.ndarray]:
    """The order of a tree's nodes in XGBoost, the fields that route a row, and the thresholds.

    XGBoost sends listed codes right, and no float32 is above +inf. Where that is in the way, the
    two children of a split are swapped. JSON has no -inf, so the lowest float32 stands for it.
    """
    feature, threshold, left = tree.feature, tree.threshold, tree.left
    is_split, has_list = ~tree.is_leaf, lists.has_list[own]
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


def _categories(features: Columns) -> Json:
    """The categories in the order of their codes, by which XGBoost recodes a frame's categories."""
    categories, columns, orders = features.encoding.categories, [], []
    for feature in range(features.n_features if categories else 0):
        names = _category_names(categories[feature]) if feature in categories else []
        if isinstance(names, np.ndarray):
            columns.append({"type": INT64_CATEGORIES, "values": names})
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
        "sorted_idx": np.array([i for order in orders for i in order], dtype=np.int32),
    }


def _category_names(categories: CategoryEncoding) -> list[bytes] | np.ndarray:
    """XGBoost knows text and integers. Other categories are known by their codes."""
    names = categories.names
    if not are_whole(names, 0, OWN_CODES):
        if are_whole(names, -(2**63), 2**63):
            return np.array(list(map(int, names)), dtype=np.int64)
        if all(isinstance(name, str) for name in names):
            return [name.encode() for name in names]
        if all(isinstance(name, bytes) for name in names):
            return names
    return np.arange(codes_of(categories).max(initial=0) + 1)
