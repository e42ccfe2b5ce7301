"""HistGradientBoostingClassifier and HistGradientBoostingRegressor, on our booster."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from sklearn.utils import compute_sample_weight

from gpuensemble import boosting
from gpuensemble.aliases import Seed
from gpuensemble.base import parameters as valid
from gpuensemble.base.constraints import MonotonicConstraints
from gpuensemble.base.docstrings import document
from gpuensemble.base.parameters import CategoricalFeatures
from gpuensemble.boosting import parameters
from gpuensemble.boosting.parameters import InteractionConstraints
from gpuensemble.objectives.robust import QUANTILE
from gpuensemble.sklearn.booster import DOC, Rows
from gpuensemble.sklearn.hist_fit import HistBooster, Scoring
from gpuensemble.sklearn.namesake import namesake

_VALID = {
    "learning_rate": valid.POSITIVE,
    "max_iter": valid.integer(1),
    "max_leaf_nodes": valid.integer(2) | valid.NONE,
    "max_depth": valid.integer(1) | valid.NONE,
    "min_samples_leaf": valid.integer(1),
    "l2_regularization": valid.NON_NEGATIVE,
    "max_features": valid.fraction("(]", 0, 1),
    "max_bins": valid.integer(2, 255),
    "early_stopping": valid.BOOLEAN | valid.one_of("auto"),
    "scoring": valid.NONE
    | valid.Valid("a name or a scorer", lambda x: isinstance(x, str) or callable(x)),
    "validation_fraction": valid.fraction("()", 0, 1) | valid.integer(1) | valid.NONE,
    "n_iter_no_change": valid.integer(1),
}
_DOC = """
Parameters
----------
max_iter : int
    The most boosting rounds.
min_samples_leaf : int
    The least rows in a leaf, whatever their weights.
l2_regularization : float
    The L2 penalty on leaf values.
max_features : float
    The fraction of the features that a node tries, rounded up.
max_bins : int
    The bins of a feature, from 2 to 255, beside the one for missing values.
categorical_features : "from_dtype", list of int, of str or of bool, or None
    The columns whose values are unordered categories: by default a frame's category columns.
early_stopping : bool or "auto"
    Whether to stop once the score stalls. All rounds so far are kept. "auto" does so for more than
    10,000 rows, or with `X_val`.
scoring : "loss", str, callable or None
    The score for early stopping: the negated loss, a scorer or its name, or `score`.
validation_fraction : float, int or None
    The fraction or number of rows that early stopping holds out. None scores the training rows.
n_iter_no_change : int
    Stop when none of this many rounds beats the one before them by `tol`.

Attributes
----------
n_iter_ : int
    The number of rounds.
do_early_stopping_ : bool
    Whether the fit could stop early.
train_score_ : ndarray of shape (n_iter_ + 1,)
    The score of the training rows at the start and after each round; empty without early stopping.
validation_score_ : ndarray of shape (n_iter_ + 1,)
    The same for the validation rows; empty if there are none.
is_categorical_ : ndarray of shape (n_features,) or None
    Which features are categorical; None if none is.
"""
_DOCS = parameters.DOC.partition("Attributes")[0], DOC, _DOC


@namesake
@document(*_DOCS)
class HistGradientBoostingClassifier(HistBooster, boosting.GradientBoostingClassifier):
    """scikit-learn's histogram gradient boosting for classes.

    Parameters
    ----------
    loss : "log_loss"
        What to minimise.
    class_weight : dict, "balanced" or None
        A factor on the weight of each class's rows, but for those of `X_val`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The classes, sorted.

    Examples
    --------
    >>> from gpuensemble.sklearn import HistGradientBoostingClassifier
    >>> X, y = [[x] for x in range(60)], ["low"] * 30 + ["high"] * 30
    >>> HistGradientBoostingClassifier(max_iter=5).fit(X, y).predict([[2], [57]]).tolist()
    ['low', 'high']
    """

    _valid: ClassVar = _VALID | {
        "loss": valid.one_of("log_loss"),
        "class_weight": valid.Valid("a dict", lambda x: isinstance(x, Mapping))
        | valid.one_of("balanced")
        | valid.NONE,
    }

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        learning_rate: float = 0.1,
        max_iter: int = 100,
        max_leaf_nodes: int | None = 31,
        max_depth: int | None = None,
        min_samples_leaf: int = 20,
        l2_regularization: float = 0.0,
        max_features: float = 1.0,
        max_bins: int = 255,
        categorical_features: CategoricalFeatures | str = "from_dtype",
        monotonic_cst: MonotonicConstraints = None,
        interaction_cst: InteractionConstraints = None,
        warm_start: bool = False,
        early_stopping: bool | str = "auto",
        scoring: Scoring = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: Seed = None,
        class_weight: Mapping[object, float] | str | None = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _weights_of(self, rows: Rows) -> np.ndarray | None:
        if (class_weight := self.class_weight) is None:
            return rows.weights
        classes, indices = np.unique(rows.y, return_inverse=True)
        # scikit-learn also takes the classes by their indices.
        by_label = isinstance(class_weight, Mapping) and set(class_weight) <= set(classes.tolist())
        factors = compute_sample_weight(class_weight, rows.y if by_label else indices)
        return factors if rows.weights is None else factors * rows.weights


@namesake
@document(*_DOCS)
class HistGradientBoostingRegressor(HistBooster, boosting.GradientBoostingRegressor):
    """scikit-learn's histogram gradient boosting for a numeric target.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "gamma", "poisson", "quantile"}
        What to minimise.
    quantile : float or None
        The quantile of loss="quantile".

    Examples
    --------
    >>> from gpuensemble.sklearn import HistGradientBoostingRegressor
    >>> X, y = [[x] for x in range(60)], [0.0] * 30 + [10.0] * 30
    >>> model = HistGradientBoostingRegressor(max_iter=1, learning_rate=1.0).fit(X, y)
    >>> model.predict([[2], [57]]).round(2).tolist()
    [0.0, 10.0]
    """

    _valid: ClassVar = _VALID | {
        "loss": valid.one_of("squared_error", "absolute_error", "gamma", "poisson", "quantile"),
        "quantile": QUANTILE | valid.NONE,
    }

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        quantile: float | None = None,
        learning_rate: float = 0.1,
        max_iter: int = 100,
        max_leaf_nodes: int | None = 31,
        max_depth: int | None = None,
        min_samples_leaf: int = 20,
        l2_regularization: float = 0.0,
        max_features: float = 1.0,
        max_bins: int = 255,
        categorical_features: CategoricalFeatures | str = "from_dtype",
        monotonic_cst: MonotonicConstraints = None,
        interaction_cst: InteractionConstraints = None,
        warm_start: bool = False,
        early_stopping: bool | str = "auto",
        scoring: Scoring = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: Seed = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.loss == "quantile":
            valid.check_argument("quantile", self.quantile, QUANTILE)
