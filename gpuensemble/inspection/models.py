"""What inspection needs to know of each family of estimators."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.adaboost import AdaBoostClassifier, AdaBoostRegressor
from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base.averaging import Averager
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.boosting.model import start_scores
from gpuensemble.forest import IsolationForest
from gpuensemble.forest.members import TreeMembers
from gpuensemble.model.forest_table import ForestTable
from gpuensemble.model.table import TreeTable


class TreeSum(NamedTuple):
    """A model's raw output: `baseline + factor * (the sum of the trees)`."""

    table: TreeTable
    baseline: np.ndarray  # (n_outputs,)
    factor: float = 1.0
    is_sorted: bool = False  # whether each row's outputs are then put in order

    def of(self, backend: Backend, X: Array) -> Array:
        """The sum of the trees: (n_outputs, n_rows)."""
        sums = start_scores(backend, np.zeros_like(self.baseline), X.shape[0], None)
        self.table.predictor(backend).add(backend, X, sums, 0, self.table.n_trees)
        return sums


def trees_of(model: Any) -> TreeTable:
    """A fitted model's trees as they were grown."""
    name = type(model).__name__
    if not isinstance(model, GradientBoosting | Averager):
        raise TypeError(
            "model must be one of gpuensemble's boosters, forests, trees, or bagging or AdaBoost "
            f"over its trees; got {type(model).__module__}.{name}. Of a pipeline or a search, pass "
            "the fitted estimator inside."
        )
    model._check_fitted()
    if isinstance(model, GradientBoosting):
        return model._trees
    members = model._members
    if isinstance(members, TreeMembers):
        return members.table
    if isinstance(members, ForestTable):
        return members
    raise TypeError(
        f"This {name} is not made of gpuensemble's decision trees, so it has none to inspect. "
        "The functions of sklearn.inspection take any model."
    )


def tree_sum(model: Any) -> TreeSum:
    table = trees_of(model)
    if isinstance(model, GradientBoosting):
        loss = model._model.loss
        is_sorted = loss.link.name == "sort"
        return TreeSum(table, model._model.baseline, is_sorted=bool(is_sorted))
    if isinstance(model, AdaBoostRegressor):
        raise TypeError(
            "AdaBoostRegressor predicts a median of its trees, not a sum, so TreeSHAP does not "
            "apply to it. permutation_importance does."
        )
    if isinstance(model._members, TreeMembers):
        table = model._members.scoring
    baseline, factor = np.zeros(model._outputs.width), 1.0 / model._total_weight(table.n_trees)
    if isinstance(model, AdaBoostClassifier):
        # A margin is a straight line in its class's share of the vote.
        at_zero, at_one = (_margin(model, share) for share in (0.0, 1.0))
        return TreeSum(table, baseline + at_zero, factor * (at_one - at_zero))
    return TreeSum(table, baseline, factor)


def _margin(model: Any, share: float) -> float:
    return float(model._decisions(None, np.full((model._outputs.width, 1), share)).flat[0])


def feature_names(model: Any) -> list[str]:
    if hasattr(model, "feature_names_in_"):
        return list(map(str, model.feature_names_in_))
    return [f"x{feature}" for feature in range(model.n_features_in_)]


def output_names(model: Any) -> list[str]:
    """Of the raw outputs. Where every target has two classes, only the second has one."""
    if isinstance(model, IsolationForest):
        return ["path length"]
    if hasattr(model, "classes_"):
        targets = model._classes_by_output()
        skipped = int(all(len(classes) == 2 for classes in targets))
        return [
            f"y{target}={label}" if len(targets) > 1 else str(label)
            for target, classes in enumerate(targets)
            for label in classes.tolist()[skipped:]
        ]
    if getattr(model, "_has_level_axis", False):
        return [f"quantile {level:g}" for level in model._model.loss.parameters]
    is_boosted = isinstance(model, GradientBoosting)
    n_outputs = model._model.loss.n_outputs if is_boosted else model.n_outputs_
    return [f"y{target}" for target in range(n_outputs)] if n_outputs > 1 else ["y"]
