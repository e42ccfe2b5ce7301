"""What a fitted model computes, in terms that no format has a say in."""

import math
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from gpuensemble.adaboost import AdaBoostClassifier, AdaBoostRegressor
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import Averager
from gpuensemble.base.estimator import Estimator
from gpuensemble.base.foreign import ForeignMembers
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.forest import IsolationForest
from gpuensemble.forest.isolation import average_path_length
from gpuensemble.inspection.arguments import check_argument
from gpuensemble.inspection.models import tree_sum, trees_of
from gpuensemble.model.structure import by_node
from gpuensemble.model.table import TreeTable
from gpuensemble.objectives import BaseLoss

Link = Literal["identity", "sigmoid", "softmax", "exp", "sort", "median"]
PREDICTION_METHODS = "predict", "predict_proba", "decision_function", "score_samples"


class Formula(NamedTuple):
    """`link(baseline + slope * mean)`, where `mean` is the sum of the trees over `total`.

    Under the link "median" the trees are not added: the answer is their weighted median.
    """

    table: TreeTable
    baseline: np.ndarray  # (width,)
    slope: float = 1.0
    total: float = 1.0
    link: Link = "identity"

    @property
    def width(self) -> int:
        return len(self.baseline)

    def through(self, link: Link, factor: float = 1.0) -> "Formula":
        """With a link, before which the scores are multiplied by a factor."""
        return self._replace(baseline=self.baseline * factor, slope=self.slope * factor, link=link)

    def leaf_values(self, own: slice) -> np.ndarray:
        """What each of those nodes adds to the sum, which at a split is 0: (n_nodes, n_values)."""
        nodes = self.table.nodes
        is_leaf = nodes.feature[own] == LEAF
        return nodes.value[nodes.left[own] * is_leaf] * is_leaf[:, None]


def check_model(model: Any) -> None:
    kind = type(model)
    if not isinstance(model, GradientBoosting | Averager):
        raise TypeError(
            "Only gpuensemble's boosters, forests and trees, and bagging or AdaBoost over its "
            f"trees, can be exported; got {kind.__module__}.{kind.__name__}. Of a stack, a "
            "pipeline or a search, pass the fitted estimators inside."
        )
    model._check_fitted()
    if isinstance(getattr(model, "_members", None), ForeignMembers):
        member = type(model.estimator_)
        raise TypeError(
            f"This {kind.__name__} is made of {member.__module__}.{member.__name__}. Only "
            "ensembles of gpuensemble's own decision trees can be exported."
        )


def formula_of(model: Any, raw: bool) -> Formula:
    """With `raw`, the scores before the link, which are those that SHAP values add up to."""
    check_model(model)
    check_argument("raw", raw, valid.BOOLEAN)
    if not raw:
        _refuse_overrides(model)
    if isinstance(model, AdaBoostRegressor):
        if raw:
            raise ValueError("AdaBoostRegressor takes a median of its trees: it has no raw scores.")
        table = trees_of(model)
        return Formula(table, np.zeros(1), link="median" if table.n_trees > 1 else "identity")
    table, baseline, factor, _ = tree_sum(model)
    if isinstance(model, GradientBoosting):
        scores = Formula(table, baseline)
        return scores if raw else _through_loss(scores, model._model.loss)
    mean = Formula(table, np.zeros_like(baseline), total=model._total_weight(table.n_trees))
    if isinstance(model, AdaBoostClassifier):
        margins = mean._replace(baseline=baseline, slope=factor * mean.total)
        n_others = len(model.classes_) - 1
        if raw:
            return margins
        if not n_others:
            return mean
        return margins.through("softmax" if n_others > 1 else "sigmoid", 1.0 / n_others)
    if isinstance(model, IsolationForest) and not raw:
        # The paper's anomaly score, which is the negative of `score_samples`.
        if model.max_samples_ == 1:
            return mean._replace(baseline=np.log([0.5]), link="exp")
        typical = float(average_path_length(np.array(model.max_samples_)))
        return mean.through("exp", math.log(0.5) / typical)
    return mean


def _refuse_overrides(model: Any) -> None:
    for name in PREDICTION_METHODS:
        holders = (x for x in (model, *type(model).__mro__) if name in vars(x))
        owner = next(holders, Estimator)
        if owner is model or not owner.__module__.startswith("gpuensemble."):
            raise ValueError(
                f"This {type(model).__name__} has a {name} of its own, which is Python code that "
                "no format can hold. Export with raw=True, and finish the answers yourself."
            )


def _through_loss(scores: Formula, loss: BaseLoss) -> Formula:
    if loss.link.name not in get_args(Link):
        raise ValueError(
            f"{loss.link.name} is Python code, which no format can hold. Export with raw=True, "
            "and apply it to the answers."
        )
    return scores.through(cast(Link, loss.link.name), loss.link.scale)


def refuse_median(formula: Formula, target: str) -> None:
    if formula.link == "median":
        raise ValueError(
            f"AdaBoostRegressor takes a weighted median of its trees, and {target} can only add "
            "trees. Use to_onnx."
        )


def classes_of(model: Any) -> list[np.ndarray]:
    """Each output's classes; none for a model that is no classifier."""
    return model._classes_by_output() if hasattr(model, "classes_") else []


def node_statistics(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each node's cover and gain, in units that all the trees share."""
    table = trees_of(model)
    if table.is_boosted:
        return table.cover, table.gain
    weight, impurity = (by_node(table.nodes.start, unit) for unit in table.units.T)
    gain = table.gain * weight
    with np.errstate(over="ignore"):
        return table.cover * weight, np.multiply(gain, impurity, out=gain, where=gain > 0.0)
