"""The parameters that trees and their ensembles share: valid values and numpydoc entries."""

import math
from collections.abc import Collection, Mapping

from gpuensemble.base import parameters as valid
from gpuensemble.data.binning import MAX_BINS
from gpuensemble.tree.statistics import CLASS_CRITERIA, VALUE_CRITERIA


def _is_dicts(x: object) -> bool:
    return all(isinstance(item, Mapping) for item in (x if isinstance(x, list) else [x]))


BINS = valid.integer(2, MAX_BINS) | valid.one_of("auto")
COUNT_OR_FRACTION = valid.integer(1) | valid.fraction("(]", 0, 1)
CLASS_CRITERION = valid.one_of(*CLASS_CRITERIA)
VALUE_CRITERION = valid.one_of(*VALUE_CRITERIA, "absolute_error")
CLASS_WEIGHT = (
    valid.NONE | valid.one_of("balanced") | valid.Valid("a dict, or a list of dicts", _is_dicts)
)
TREE = {
    "max_depth": valid.integer(1) | valid.NONE,
    "min_samples_split": valid.integer(2) | valid.fraction("(]", 0, 1),
    "min_samples_leaf": valid.integer(1) | valid.fraction("()", 0, 1),
    "min_weight_fraction_leaf": valid.number("[]", 0, 0.5),
    "max_features": COUNT_OR_FRACTION | valid.one_of("sqrt", "log2") | valid.NONE,
    "max_leaf_nodes": valid.integer(2) | valid.NONE,
    "min_impurity_decrease": valid.NON_NEGATIVE,
    "ccp_alpha": valid.NON_NEGATIVE,
    "monotonic_cst": valid.NONE
    | valid.Valid("a list or a dict", lambda x: isinstance(x, Collection)),
    "max_bins": BINS,
}
ENSEMBLE = {
    "n_estimators": valid.integer(1),
    "bootstrap": valid.BOOLEAN,
    "max_bins": BINS,
    "n_jobs": valid.N_JOBS,
    "random_state": valid.RANDOM_STATE,
    "warm_start": valid.BOOLEAN,
}
BAGGING = ENSEMBLE | {
    "oob_score": valid.BOOLEAN | valid.Valid("a function of (y_true, y_pred)", callable),
    "max_samples": valid.NONE | valid.integer(1) | valid.fraction("()", 0, math.inf),
}
BAGGING_CLASSIFIER = BAGGING | {
    "bootstrap": valid.BOOLEAN | valid.one_of("stratified", "balanced"),
    "voting": valid.one_of("soft", "hard"),
}

TREE_DOC = """
Parameters
----------
criterion : {"squared_error", "friedman_mse", "poisson", "absolute_error"}
    The impurity that splits reduce. The first two give the same trees. With "absolute_error",
    leaves hold weighted medians, and splits are searched on clipped residuals about the median.
splitter : {"best", "random"}
    Whether each feature tries all its thresholds, or one random threshold.
max_depth : int
    The most splits from the root to a leaf. None sets no limit.
min_samples_split : int or float
    The fewest rows in a node that is split: a count, or a fraction of all rows.
min_samples_leaf : int or float
    The fewest rows in a leaf: a count, or a fraction of all rows.
min_weight_fraction_leaf : float
    The smallest fraction of a tree's total weight in a leaf, from 0 to 0.5.
max_features : int, float, {"sqrt", "log2"} or None
    How many features each node tries: a count, a fraction, a function of their number, or all.
max_leaf_nodes : int
    Keep the best splits first, up to this many leaves. None sets no limit.
min_impurity_decrease : float
    The smallest fall in the tree's weighted impurity for which a node is split.
ccp_alpha : float
    The cost of a leaf in minimal cost-complexity pruning. 0 does not prune.
monotonic_cst : list, dict or None
    For each feature, whether the prediction may only rise with it (1), only fall (-1), or do
    either (0). A dict names features by position or column name. It needs a single output, and
    holds for the probability of the second of two classes.
max_bins : int or "auto"
    Bins per feature, from 2 to 65,535. A feature with no more values is split exactly. "auto"
    gives 65,535 to the features in which pilot trees find them useful, and 256 to the rest.

Attributes
----------
device_ : str
    Where the model was fitted.
"""
OUTPUTS_DOC = """
Attributes
----------
n_outputs_ : int
    The number of columns of `y`.
"""
CLASSIFIER_DOC = """
Parameters
----------
criterion : {"gini", "entropy", "log_loss"}
    The impurity that splits reduce. The last two are the same.
class_weight : dict, list of dicts or "balanced"
    Factors on the sample weights by label, with a dict for each output. "balanced" gives all
    classes the same total weight.
bootstrap : bool or {"stratified", "balanced"}
    Whether rows are drawn with replacement. "stratified" draws each class in proportion, and at
    least one row. "balanced" draws equally many of each: as many as the rarest has, unless
    `max_samples` is set.
voting : {"soft", "hard"}
    Whether the members' probabilities are averaged, or their labels counted.

Attributes
----------
classes_ : ndarray of shape (n_classes,), or a list of them by output
    The sorted labels.
n_classes_ : int or list of int
    Their number.
"""
ENSEMBLE_DOC = """
Parameters
----------
n_estimators : int
    The number of members.
bootstrap : bool
    Whether rows are drawn with replacement.
max_samples : int or float
    The rows drawn for each member: a count, or a fraction. None draws as many as there are.
oob_score : bool or callable
    Whether to score each row by the members that did not draw it. The score is accuracy or R²,
    or ``oob_score(y_true, y_pred)``. It needs a bootstrap.
warm_start : bool
    Whether `fit` adds members to the fitted ones, up to `n_estimators` in all.

Attributes
----------
estimator_ : estimator
    The unfitted template of the members.
estimators_ : sequence of estimators
    The fitted members.
estimators_samples_ : list of ndarray
    The rows that each member drew.
estimators_features_ : list of ndarray
    The features that each member takes.
"""
_OOB_SCORES = """
Attributes
----------
oob_score_ : float
    With `oob_score`, the out-of-bag score.
oob_scores_ : ndarray of shape (n_estimators,)
    With `oob_score`, the out-of-bag accuracy or R² after each member.
"""
_OOB_PREDICTION = """oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
    With `oob_score`, each row's out-of-bag prediction; NaN if it has none.
"""
_OOB_DECISION = """oob_decision_function_ : ndarray of shape (n_samples, n_classes[, n_outputs])
    With `oob_score`, each row's out-of-bag probabilities; NaN if it has none.
"""
_BAGGED = TREE_DOC, OUTPUTS_DOC, ENSEMBLE_DOC
BAGGED_REGRESSOR_DOCS = *_BAGGED, _OOB_SCORES + _OOB_PREDICTION
BAGGED_CLASSIFIER_DOCS = *_BAGGED, _OOB_SCORES + _OOB_DECISION, CLASSIFIER_DOC
