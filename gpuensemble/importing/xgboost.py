"""XGBoost's model files, from release 1.0 on."""

import json
from itertools import pairwise
from typing import Any

import numpy as np

from gpuensemble.aliases import EstimatorLike
from gpuensemble.data.columns import Cell
from gpuensemble.data.encoding import Conventions, Encoding
from gpuensemble.importing import ubjson
from gpuensemble.importing.boosters import Booster, Objective, Wrapper, make_booster
from gpuensemble.importing.categories import Names
from gpuensemble.importing.trees import (
    SourceTree,
    UnsupportedError,
    last_rounding_below,
    last_rounding_to,
    require,
)
from gpuensemble.model.ensemble import Columns

Json = dict[str, Any]

# By its number for the type of an array.
UNSIGNED_BITS = {10: 8, 12: 16, 14: 32}
LEAST_PROBABILITY = np.float32(1e-6)  # of a base score
OBJECTIVES = {
    "reg:squarederror": Objective(loss="squared_error"),
    "reg:linear": Objective(loss="squared_error"),
    "reg:absoluteerror": Objective(loss="absolute_error"),
    "reg:quantileerror": Objective(loss="quantile"),
    "reg:squaredlogerror": Objective(),
    "reg:pseudohubererror": Objective(),
    "reg:expectileerror": Objective(),
    "reg:logistic": Objective("sigmoid", "log_loss"),
    "binary:logistic": Objective("sigmoid", "log_loss", has_classes=True),
    "binary:logitraw": Objective(loss="log_loss"),
    "binary:hinge": Objective("step", "hinge", has_classes=True),
    "multi:softmax": Objective("softmax", "log_loss"),
    "multi:softprob": Objective("softmax", "log_loss"),
    "count:poisson": Objective("exp", "poisson"),
    "reg:gamma": Objective("exp", "gamma"),
    "reg:tweedie": Objective("exp", "tweedie"),
    "survival:cox": Objective("exp"),
    "survival:aft": Objective("exp", "aft", task="survival"),
    "rank:pairwise": Objective(loss="pairwise", task="ranking"),
    "rank:ndcg": Objective(loss="ndcg", task="ranking"),
    "rank:map": Objective(loss="map", task="ranking"),
}


def read(data: bytes, wrapper: Wrapper | None, rounds: str, missing: float | None) -> EstimatorLike:
    is_text = data.lstrip()[1:].lstrip()[:1] == b'"'
    document: Any = json.loads(data) if is_text else ubjson.decode(data)
    if "tree_info" in document:
        raise UnsupportedError("it is LightGBM's dump_model. Write it with save_model.")
    document = document.get("Model", document)  # a snapshot also has the configuration
    learner, version = document["learner"], [*map(int, document["version"])]
    sizes, attributes = learner["learner_model_param"], learner.get("attributes", {})
    saved = json.loads(attributes.get("scikit_learn", "{}"))
    if saved:
        wrapper = wrapper or _saved_wrapper(saved)
        missing = saved.get("missing") if missing is None else missing

    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise UnsupportedError("it is a linear model, not one of trees.")
    model, n_features = booster.get("gbtree", booster)["model"], int(sizes["num_feature"])
    n_outputs = max(int(sizes["num_class"]), int(sizes.get("num_target", 1)), 1)
    n_parallel = int(model["gbtree_model_param"].get("num_parallel_tree", 1))
    best = attributes.get("best_iteration")
    # Before release 1.6, only this limit tells how many parallel trees a round has.
    limit = attributes.get("best_ntree_limit") or saved.get("best_ntree_limit")
    n_best = int(limit or (int(best) + 1) * n_parallel) if best else None
    weights = booster.get("weight_drop", model.get("weight_drop"))
    trees = _trees_by_output(model, weights, n_outputs)
    require(n_best is None or 0 < n_best <= len(trees[0]), "best_iteration is out of range")
    if rounds == "best" or (rounds == "auto" and wrapper):
        trees = [own[:n_best] for own in trees]

    objective = _objective(learner["objective"], version)
    conventions = Conventions("XGBoost", _rounding_to(missing))
    names = list(learner.get("feature_names", [])) or None
    source = Booster(
        trees,
        np.broadcast_to(_baseline(sizes["base_score"], objective, version), n_outputs),
        objective,
        Columns(n_features, names, encoding=Encoding(conventions=conventions)),
        _category_names(learner.get("feature_types", []), model, version),
    )
    estimator = make_booster(source, wrapper)
    if any(source.categories.values()):
        estimator.handle_unknown = "error"  # as XGBoost does where it knows the names
    if n_best is not None:
        estimator.best_iteration_ = n_best * estimator.n_estimators_ // len(trees[0]) - 1
    if "best_score" in attributes:
        estimator.best_score_ = float(attributes["best_score"])
    return estimator


def _saved_wrapper(saved: Json) -> Wrapper:
    """Releases before 2.0 also kept the classes."""
    kind = saved.get("_estimator_type") or saved.get("type", "")
    is_classifier = "classifier" in kind.lower()
    classes = np.array(saved.get("classes_", []))
    require(classes.ndim == 1 and len(set(classes.tolist())) == len(classes), "classes_ is bad")
    return Wrapper(classes if is_classifier else None)


def _rounding_to(missing: float | None) -> tuple[float, float] | None:
    """The range of the values that XGBoost takes for that one."""
    if missing is None or np.isnan(missing):
        return None
    with np.errstate(over="ignore"):
        single = np.array([-missing, missing], dtype=np.float32)
    negated_low, high = last_rounding_to(single).tolist()
    return -negated_low, high


def _objective(record: Json, version: list[int]) -> Objective:
    if (name := record["name"]) not in OBJECTIVES:
        raise UnsupportedError(f"its objective, {name[:100]!r}, is not known.")
    objective = OBJECTIVES[name]
    if name == "reg:tweedie":
        power = record["tweedie_regression_param"]["tweedie_variance_power"]
        return objective._replace(options={"tweedie_power": _numbers(power)[0]})
    if name == "survival:aft":
        own = record["aft_loss_param"]
        scale = _numbers(own["aft_loss_distribution_scale"])[0]
        options = {"aft_distribution": own["aft_loss_distribution"], "aft_scale": scale}
        return objective._replace(options=options)
    if name == "reg:expectileerror" and "," in record["expectile_loss_param"]["expectile_alpha"]:
        raise UnsupportedError("each of its expectiles is computed from the one before.")
    if name == "reg:quantileerror":
        alphas = _numbers(record["quantile_loss_param"]["quantile_alpha"])
        if len(alphas) == 1:
            return objective._replace(options={"quantile": alphas[0]})
        link = "sort" if version >= [3, 4] else "identity"
        return objective._replace(link=link, options={"quantile": alphas})
    return objective


def _numbers(text: str) -> list[float]:
    """A number or a list of them, each as the shortest decimal of its float32."""
    with np.errstate(over="ignore"):
        return [float(str(np.float32(part))) for part in text.strip("[]() ").split(",")]


def _baseline(text: str, objective: Objective, version: list[int]) -> np.ndarray:
    """The base score is a prediction, but under the softmax a raw score."""
    score = np.array(_numbers(text), dtype=np.float32)
    with np.errstate(all="ignore"):
        was_logistic = objective == OBJECTIVES["binary:logitraw"] and version < [1, 3]
        if objective.link == "sigmoid" or was_logistic:
            if version >= [3, 2]:
                score = np.clip(score, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
            # In float32 as there, which matters for a score near 1.
            return -np.log(np.float32(1.0) / score - np.float32(1.0), dtype=np.float64)
        return np.log(score, dtype=np.float64) if objective.link == "exp" else score


def _integers(values: object) -> np.ndarray:
    array = np.asarray(values)
    require(array.ndim == 1 and (array.dtype.kind in "biu" or not len(array)), "an index is bad")
    return array.astype(np.int64)


def _singles(values: object) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        array = np.asarray(values, dtype=np.float32)
    require(array.ndim == 1, "a list of numbers is nested")
    return array


def _trees_by_output(model: Json, weights: object, n_outputs: int) -> list[list[SourceTree]]:
    """A tree with vectors as leaves gives one for each output. `weights` are those of DART."""
    records, outputs = model["trees"], _integers(model["tree_info"]).tolist()
    factors = _singles(np.ones(len(records)) if weights is None else weights).tolist()
    n_trees = int(model["gbtree_model_param"]["num_trees"])
    require(n_trees == len(records) == len(outputs) == len(factors), "trees are missing")
    if not records:
        raise UnsupportedError("it has no trees.")
    by_output: dict[int, list[SourceTree]] = {}
    for record, first, factor in zip(records, outputs, factors, strict=True):
        tree = _tree(record)
        gain = tree.gain / tree.value.shape[1]
        for output, value in enumerate(tree.value.T.astype(np.float64) * factor, first):
            by_output.setdefault(output, []).append(tree._replace(value=value[:, None], gain=gain))
    is_whole = len(by_output) == n_outputs and sorted(by_output) == list(range(n_outputs))
    require(is_whole, "its trees do not match the number of outputs")
    return [by_output[output] for output in range(n_outputs)]


def _tree(record: Json) -> SourceTree:
    left, right = _integers(record["left_children"]), _integers(record["right_children"])
    cuts, n_nodes = _singles(record["split_conditions"]), int(record["tree_param"]["num_nodes"])
    require(n_nodes == len(left) == len(right) == len(cuts), "num_nodes is wrong")
    width, value = int(record["tree_param"]["size_leaf_vector"]), cuts[:, None]
    if width > 1 and "leaf_weights" in record:
        rows = np.where(left == -1, right, 0)
        require(rows.min() >= 0, "a leaf is out of range")
        value = _singles(record["leaf_weights"]).reshape(-1, width)[rows]
    elif width > 1:
        value = _singles(record["base_weights"]).reshape(-1, width)[:n_nodes]
    # Older releases keep no statistics for vector leaves.
    cover = _singles(record.get("sum_hessian", np.ones(n_nodes)))
    gain = _singles(record.get("loss_changes", np.zeros(n_nodes)))

    lists = (record.get(f"categories{part}", []) for part in ("", "_nodes", "_segments", "_sizes"))
    codes, nodes, begins, sizes = map(_integers, lists)
    are_inside = (begins >= 0) & (sizes >= 0) & (sizes <= len(codes) - begins)
    has_list = np.flatnonzero(_integers(record.get("split_type", []))[:n_nodes] == 1)
    is_sound = set(has_list[left[has_list] != -1]) <= set(nodes) <= set(has_list)
    require(are_inside.all() and is_sound, "a list of categories is bad")
    listed = {n: codes[at : at + size] for n, at, size in zip(nodes, begins, sizes, strict=True)}
    feature, missing_left = _integers(record["split_indices"]), _integers(record["default_left"])
    threshold = last_rounding_below(cuts)
    return SourceTree(left, right, feature, threshold, missing_left, value, cover, gain, listed)


def _category_names(types: list[str], model: Json, version: list[int]) -> Names:
    """From release 3.1 on, a model that was fitted on a frame has them."""
    columns = model.get("cats", {}).get("enc", [])
    features = (feature for feature, kind in enumerate(types) if kind == "c")
    return {f: _names(columns[f], version) if len(columns) else None for f in features}


def _names(column: Json, version: list[int]) -> list[Cell] | None:
    if "offsets" not in column:
        values = np.asarray(column["values"])
        require(values.ndim == 1 and values.dtype.kind in "iuf", "a category's name is bad")
        if bits := UNSIGNED_BITS.get(column["type"]):  # it saves those as signed
            values = values.astype(np.int64) % 2**bits
        return values.tolist()
    text, ends = (
        _integers(column["values"]).astype(np.uint8).tobytes(),
        _integers(column["offsets"]),
    )
    # Before 3.4, names are cut at the wrong places unless they are ASCII.
    if not len(ends) or (version < [3, 4] and not text.isascii()):
        return None
    require((np.diff(ends, prepend=0, append=len(text)) >= 0).all(), "a category's name is bad")
    return [text[begin:end].decode() for begin, end in pairwise(ends.tolist())]
