"""LightGBM's text format."""

import json
import re

import numpy as np

from gpuensemble.aliases import EstimatorLike
from gpuensemble.data.columns import Cell
from gpuensemble.data.encoding import Conventions, Encoding
from gpuensemble.importing.boosters import Booster, Objective, Wrapper, make_booster
from gpuensemble.importing.categories import Names, codes_in
from gpuensemble.importing.trees import SourceTree, UnsupportedError, require
from gpuensemble.model.ensemble import Columns

Section = dict[str, str]

# LightGBM takes any value up to this size for 0.
ZERO = float(np.float32(1e-35))
# A split's `decision_type` has these two bits, and above them what counts as missing.
IS_CATEGORICAL, DEFAULT_LEFT = 1, 2
NOTHING_MISSING, ZERO_MISSING, NAN_MISSING = range(3)

OBJECTIVES = {
    "regression": Objective(loss="squared_error"),
    "regression_l1": Objective(loss="absolute_error"),
    "quantile": Objective(loss="quantile"),
    "huber": Objective(),
    "fair": Objective(),
    "mape": Objective(),
    "poisson": Objective("exp", "poisson"),
    "gamma": Objective("exp", "gamma"),
    "tweedie": Objective("exp", "tweedie"),
    "binary": Objective("sigmoid", "log_loss", has_classes=True),
    "multiclass": Objective("softmax", "log_loss"),
    "multiclassova": Objective("sigmoid", has_classes=True),
    "cross_entropy": Objective("sigmoid", "log_loss"),
    "cross_entropy_lambda": Objective("softplus"),
    "lambdarank": Objective(loss="ndcg", task="ranking"),
    "rank_xendcg": Objective(loss="ndcg", task="ranking"),
    "custom": Objective(),
}


def read(text: str, wrapper: Wrapper | None) -> EstimatorLike:
    body, has_end, tail = text.replace("\r\n", "\n").partition("\nend of trees\n")
    # The names of the categories come last, so a file that lost its end would misread them.
    last_line = tail.rstrip().rpartition("\n")[2]
    has_lists = last_line.startswith("pandas_categorical:")
    require(has_end and (has_lists or last_line.startswith("end of pa")), "its end is missing")
    lists = json.loads(last_line.partition(":")[2]) if has_lists else None
    header, *sections = map(_section, re.split(r"\nTree=\d+(?=\n)", body))
    parameters = dict(re.findall(r"^\[(\w+): (.*)\]$", tail, re.MULTILINE))
    if not sections:
        raise UnsupportedError("it has no trees.")
    n_features, n_outputs = (
        int(header["max_feature_idx"]) + 1,
        int(header["num_tree_per_iteration"]),
    )
    n_trees = len(header["tree_sizes"].split()) if "tree_sizes" in header else len(sections)
    require(0 < n_outputs <= n_trees == len(sections), "trees are missing")
    names, ranges = header["feature_names"].split(" "), header["feature_infos"].split(" ")
    require(len(names) == len(ranges) == n_features, "it does not describe each feature")

    trees, features_by_missing = zip(*map(_tree, sections), strict=True)
    _, with_zero, with_nan = (set().union(*own) for own in zip(*features_by_missing, strict=True))
    if with_zero and with_nan:
        raise UnsupportedError("zero_as_missing changed between its rounds.")
    objective = _objective(header.get("objective", "custom"), parameters)
    if header.get("objective", "custom") == "custom":
        wrapper = None  # a classifier too predicts raw scores then
    if "average_output" in header:
        objective = objective._replace(scale=objective.scale * n_outputs / n_trees, task=None)
    is_sound = lists is None or all(type(x) in (str, int, float, bool) for y in lists for x in y)
    require(
        is_sound and all(type(x) is list for x in [lists or [], *(lists or [])]),
        "pandas_categorical is bad",
    )
    missing = (-ZERO, ZERO) if with_zero else None
    conventions = Conventions("LightGBM", missing, tuple(sorted(with_zero)), (), lists)
    is_named = names != [f"Column_{feature}" for feature in range(n_features)]
    source = Booster(
        [trees[output::n_outputs] for output in range(n_outputs)],
        np.zeros(n_outputs),
        objective,
        Columns(
            n_features, names if is_named else None, encoding=Encoding(conventions=conventions)
        ),
        _category_names(ranges, parameters.get("categorical_feature", ""), lists or []),
    )
    return make_booster(source, wrapper)


def _section(text: str) -> Section:
    return dict(line.partition("=")[::2] for line in text.split("\n"))


def _objective(text: str, parameters: Section) -> Objective:
    name, *words = text.split(" ")
    if name not in OBJECTIVES:
        raise UnsupportedError(f"its objective, {name[:100]!r}, is not known.")
    objective, given = OBJECTIVES[name], dict(word.partition(":")[::2] for word in words)
    if "sqrt" in given and objective.link == "identity":
        return Objective("signed_square")
    if name == "quantile":
        return objective._replace(options={"quantile": float(parameters.get("alpha", "nan"))})
    if name == "tweedie":
        power = float(parameters.get("tweedie_variance_power", "nan"))
        return objective._replace(options={"tweedie_power": power})
    require(0.0 < (scale := float(given.get("sigmoid", 1.0))) < np.inf, "sigmoid is bad")
    return objective._replace(scale=scale)


def _tree(section: Section) -> tuple[SourceTree, list[set[int]]]:
    """Its splits and then its leaves; and by what counts as missing, the numeric features."""
    if section.get("is_linear", "0") != "0":
        raise UnsupportedError("its leaves are linear models (linear_tree).")

    def numbers(name: str, dtype: type, size: int) -> np.ndarray:
        values: np.ndarray = np.array(section[name].split() if size else [], dtype=dtype)
        require(len(values) == size, f"{name} does not have {size} entries")
        return values

    n_leaves = int(section["num_leaves"])
    value, n_splits = numbers("leaf_value", float, n_leaves), n_leaves - 1
    left, right, feature, decision = (
        numbers(name, int, n_splits)
        for name in ("left_child", "right_child", "split_feature", "decision_type")
    )
    require((np.maximum(left, right) < n_splits).all(), "a child is out of range")
    left, right = (np.where(child < 0, n_splits + ~child, child) for child in (left, right))
    threshold, gain = (numbers(name, float, n_splits) for name in ("threshold", "split_gain"))
    # Its SHAP values go by counts of rows.
    cover = np.ones(1)
    if n_splits:
        counts = numbers("internal_count", float, n_splits), numbers("leaf_count", float, n_leaves)
        cover = np.concatenate(counts)

    has_list, missing, listed = decision & IS_CATEGORICAL != 0, decision >> 2, {}
    require(((missing >= 0) & (missing <= NAN_MISSING)).all(), "a decision_type is unknown")
    if has_list.any():
        ends = numbers("cat_boundaries", int, int(section["num_cat"]) + 1)
        require((np.diff(ends, prepend=0) >= 0).all(), "cat_boundaries do not ascend")
        words = numbers("cat_threshold", np.uint32, ends[-1])
        lists = {float(k): codes_in(own) for k, own in enumerate(np.split(words, ends)[1:-1])}
        require(lists.keys() >= set(threshold[has_list].tolist()), "a bitset is out of range")
        listed = {node: lists[threshold[node]] for node in np.flatnonzero(has_list).tolist()}
    # Where nothing counts as missing, NaN is taken for 0. At a categorical split it goes right.
    missing_left = np.where(missing == NOTHING_MISSING, threshold >= 0.0, decision & DEFAULT_LEFT)
    missing_left[has_list] = False
    beside_zero = np.where(threshold < 0.0, np.nextafter(-ZERO, -1.0), ZERO)
    threshold = np.where(abs(threshold) <= ZERO, beside_zero, threshold)

    splits = left, right, feature, threshold, missing_left, gain
    *fields, gain = (np.append(field, np.full(n_leaves, -1)) for field in splits)
    tree = SourceTree._make(
        (*fields, np.append(np.zeros(n_splits), value)[:, None], cover, gain, listed)
    )
    return tree, [set(feature[~has_list & (missing == kind)].tolist()) for kind in range(3)]


def _category_names(ranges: list[str], declared: str, lists: list[list[Cell]]) -> Names:
    """The lists are those of a frame's categorical columns, but which those were is not saved.

    Mostly they are the categorical features. Otherwise `Conventions` matches them to each frame.
    """
    indices = set(declared.split(","))
    features = [
        feature
        for feature, text in enumerate(ranges)
        if text[0] != "[" and (text != "none" or str(feature) in indices)
    ]
    fits = len(features) == len(lists) and all(
        ranges[feature] == "none" or max(map(int, ranges[feature].split(":"))) < len(names)
        for feature, names in zip(features, lists, strict=True)
    )
    return dict(zip(features, lists, strict=True)) if fits else dict.fromkeys(features)
