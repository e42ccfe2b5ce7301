"""The parameters that trees and their ensembles share."""

import math
from collections.abc import Mapping
from typing import Any

from gpuensemble.base import parameters as valid
from gpuensemble.base import progress
from gpuensemble.base.estimator import CATEGORICAL_DOC
from gpuensemble.data.binning import MAX_BINS
from gpuensemble.tree.statistics import CLASS_CRITERIA, VALUE_CRITERIA


def _is_dicts(x: Any) -> bool:
    return all(isinstance(item, Mapping) for item in (x if isinstance(x, list) else [x]))


UNSUPPORTED = valid.Valid("None, as it is not supported", lambda x: x is None)
BINS = valid.integer(2, MAX_BINS) | valid.one_of("auto")
COUNT_OR_SHARE = valid.integer(1) | valid.fraction("(]", 0, 1)
CLASS_CRITERION = valid.one_of(*CLASS_CRITERIA)
VALUE_CRITERION = valid.one_of(*VALUE_CRITERIA)
CLASS_WEIGHT = (
    valid.NONE | valid.one_of("balanced") | valid.Valid("a dict, or a list of dicts", _is_dicts)
)
TREE = {
    "max_depth": valid.integer(1) | valid.NONE,
    "min_samples_split": valid.integer(2) | valid.fraction("(]", 0, 1),
    "min_samples_leaf": valid.integer(1) | valid.fraction("()", 0, 1),
    "min_weight_fraction_leaf": valid.number("[]", 0, 0.5),
    "max_features": COUNT_OR_SHARE | valid.one_of("sqrt", "log2") | valid.NONE,
    "max_leaf_nodes": valid.integer(2) | valid.NONE,
    "min_impurity_decrease": valid.NON_NEGATIVE,
    "ccp_alpha": valid.NON_NEGATIVE,
    "monotonic_cst": UNSUPPORTED,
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
BAG = ENSEMBLE | {
    "oob_score": valid.BOOLEAN | valid.Valid("a function of (y_true, y_pred)", callable),
    "max_samples": valid.NONE | valid.integer(1) | valid.fraction("()", 0, math.inf),
}
BAG_OF_CLASSIFIERS = BAG | {
    "bootstrap": valid.BOOLEAN | valid.one_of("stratified", "balanced"),
    "voting": valid.one_of("soft", "hard"),
}

DEVICE_DOC = """device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to fit; "auto" is where `X` lives. The model is the same everywhere. A named GPU also
        predicts for many host rows."""
BINS_DOC = """max_bins : int or "auto", default="auto"
        Bins per column, from 2 to 65,535. A column with no more values is split exactly. "auto"
        gives 65,535 to the columns in which pilot trees find them useful, and 256 to the rest."""
VOTING_DOC = """bootstrap : bool, "stratified" or "balanced"
        A stratified bootstrap draws each class's share of the rows, and at least one. A balanced
        one draws equally many of each: as many as the rarest has, unless `max_samples` is set.
    voting : {"soft", "hard"}, default="soft"
        Whether the members' probabilities are averaged, or their labels counted."""
BAG_DOC = f"""n_jobs : int or None, default=None
        None and -1 take all the cores that the process may use.
    {CATEGORICAL_DOC}{progress.DOC}
    {BINS_DOC}
    {DEVICE_DOC}

    Attributes
    ----------
    oob_scores_ : ndarray of shape (n_estimators,)
        With `oob_score`, the out-of-bag accuracy or R² after each member.
    device_ : str
        Where the model was fitted.
    """
