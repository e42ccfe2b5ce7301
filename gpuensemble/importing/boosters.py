"""A fitted booster of ours, from the parts that the readers find."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from gpuensemble import boosting
from gpuensemble.aliases import EstimatorLike
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.boosting.model import Checkpoint
from gpuensemble.data.encoding import Encoding
from gpuensemble.importing.categories import Names, with_categories
from gpuensemble.importing.trees import SourceTree, Table, UnsupportedError, make_table, require
from gpuensemble.model.ensemble import Columns
from gpuensemble.model.trees import Trees
from gpuensemble.objectives.base import LOSSES, BaseLoss, task_of
from gpuensemble.objectives.imported import LINKS, ImportedLoss

MOST_FEATURES = 2**31 - 1
# SHAP values divide by covers, of which other libraries allow 0.
LEAST_COVER = 2.0**-100
_KINDS: dict[str, EstimatorLike] = {
    "regression": boosting.GradientBoostingRegressor,
    "ranking": boosting.GradientBoostingRanker,
    "survival": boosting.GradientBoostingSurvival,
}


class Wrapper(NamedTuple):
    """What a scikit-learn estimator adds to the booster inside it."""

    classes: np.ndarray | None  # None unless it is a classifier


class Objective(NamedTuple):
    """What another library's objective means for predictions."""

    link: str = "identity"  # one of `LINKS`
    loss: str | None = None  # the same loss among ours, if there is one
    has_classes: bool = False  # unless a wrapper says otherwise
    options: Mapping[str, str | float | list[float]] = MappingProxyType(
        {}
    )  # the parameters of that loss
    scale: float = 1.0  # of the raw scores, before the link
    task: str | None = None  # "ranking" or "survival", which have estimators of their own


class Booster(NamedTuple):
    trees: Sequence[Sequence[SourceTree]]  # by raw score, in the order of the rounds
    baseline: np.ndarray
    objective: Objective
    columns: Columns  # without classes or categories
    categories: Names


def make_booster(source: Booster, wrapper: Wrapper | None) -> EstimatorLike:
    by_output, baseline, objective, columns = source[:4]
    require(0 < columns.n_features <= MOST_FEATURES, "the number of features is wrong")
    if (names := columns.names) is not None:
        are_names = len(names) == columns.n_features and all(isinstance(x, str) for x in names)
        require(are_names, "it does not have a name for each feature")
    require(len(set(map(len, by_output))) == 1, "its last round is not whole")
    require(np.isfinite(baseline).all(), "the base score is out of range")
    classes = _classes(objective, wrapper, len(baseline))
    if objective.link == "softmax" and len(baseline) == 2:
        # Our two classes have one score, the difference of theirs.
        negated = [tree._replace(value=-tree.value) for tree in by_output[0]]
        by_output, baseline = [negated, by_output[1]], np.diff(baseline)
        objective = objective._replace(link="sigmoid")
    trees = [tree for one_round in zip(*by_output, strict=True) for tree in one_round]

    table = make_table(trees, columns.n_features)
    nodes, encoding = _encode(table, columns, source.categories)
    nodes = nodes._replace(output=np.arange(len(trees), dtype=np.int32) % len(baseline))
    task = objective.task if objective.task and not classes else task_of(classes)
    require(len(baseline) == 1 or not objective.task, "it has too many outputs")
    kind = _KINDS.get(task, boosting.GradientBoostingClassifier)
    model = kind(n_estimators=len(trees) // len(baseline))
    loss = _choose_loss(model, objective, task, len(baseline))
    model.columns_ = columns._replace(classes=classes, encoding=encoding)
    model.state_ = Checkpoint(
        Trees(nodes, np.maximum(table.cover, LEAST_COVER), table.gain),
        baseline.astype(np.float64),
        keeps_axis=loss.predicts_quantiles and len(baseline) > 1,
        loss=loss,
        train_score=np.full(model.n_estimators, np.nan),
        seed=0,
        loss_parameters=loss.parameters,
    )
    model.auto_parameters_, model.evals_result_, model.device_ = {}, {}, "cpu"
    model.best_score_ = model.search_learning_rate_ = None
    return model


def _classes(objective: Objective, wrapper: Wrapper | None, n_outputs: int) -> list[np.ndarray]:
    if objective.link == "softmax" and n_outputs < 2:
        raise UnsupportedError("it has only one class.")
    given = None if wrapper is None else wrapper.classes
    if given is None and objective.link != "softmax" and (wrapper or not objective.has_classes):
        return []
    if n_outputs == 1 or objective.link == "softmax":
        n_classes = max(n_outputs, 2)
    elif objective.loss is not None:  # each score is that of a label
        return [np.arange(2)] * n_outputs
    elif (n_classes := n_outputs) == 2:  # two probabilities that need not add up to 1
        return []
    return [
        np.array(given) if given is not None and len(given) == n_classes else np.arange(n_classes)
    ]


def _choose_loss(model: EstimatorLike, objective: Objective, task: str, n_outputs: int) -> BaseLoss:
    """Our own if it predicts the same, so that a fit can go on. The model gets its parameters."""
    link = replace(LINKS[objective.link], scale=objective.scale)
    if (kind := LOSSES[task].get(objective.loss or "")) and all(
        kind.options[name].holds(value) for name, value in objective.options.items()
    ):
        is_list = any(isinstance(value, list) for value in objective.options.values())
        options = {name: x for name, x in vars(model).items() if x is not None}
        loss = kind.create(1 if is_list else n_outputs, options | dict(objective.options))
        if loss.link == link and loss.n_outputs == n_outputs:
            model.set_params(loss=objective.loss, **objective.options)
            return loss
    require(task not in ("ranking", "survival"), "a parameter of its objective is bad")
    return ImportedLoss(link, task, n_outputs)


def _encode(table: Table, columns: Columns, names: Names) -> tuple[Nodes, Encoding]:
    conventions = columns.encoding.conventions
    is_xgboost = conventions is not None and conventions.library == "XGBoost"
    nodes, categories = with_categories(table, names, columns.n_features, is_xgboost)
    if conventions is None:
        return nodes, Encoding(categories)
    unnamed = tuple(feature for feature in categories if names.get(feature) is None)
    if is_xgboost and conventions.missing:  # which it also finds among a frame's codes
        low, high = conventions.missing
        for feature, one in categories.items():
            codes = np.array(one.names if feature in unnamed else range(len(one.names)))
            np.asarray(one.numbers)[:-1][(low <= codes) & (codes <= high)] = np.nan
    conventions = conventions._replace(unnamed=unnamed)
    return nodes, Encoding(categories, identifiers=frozenset(unnamed), conventions=conventions)
