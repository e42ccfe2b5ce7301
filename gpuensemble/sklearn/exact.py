"""GradientBoostingClassifier and GradientBoostingRegressor, whose trees split on exact values."""

from collections.abc import Iterator
from typing import ClassVar

from gpuensemble import boosting
from gpuensemble.aliases import Array, EstimatorLike, Seed, TableLike
from gpuensemble.base import parameters as valid
from gpuensemble.base.docstrings import document
from gpuensemble.data.binning import MAX_BINS
from gpuensemble.forest import parameters
from gpuensemble.objectives.robust import QUANTILE
from gpuensemble.sklearn.booster import DOC
from gpuensemble.sklearn.exact_fit import TREE, ExactBooster
from gpuensemble.sklearn.namesake import namesake

_VALID = TREE | {
    "learning_rate": valid.NON_NEGATIVE,
    "n_estimators": valid.integer(1),
    "subsample": valid.PROPORTION,
    "criterion": valid.one_of("deprecated", "friedman_mse", "squared_error"),
    "validation_fraction": valid.number("()", 0, 1),
    "n_iter_no_change": valid.integer(1) | valid.NONE,
}
_DOC = """
Parameters
----------
n_estimators : int
    The most boosting rounds.
subsample : float
    The fraction of the rows that each round draws.
criterion : str
    Has no effect, and scikit-learn is about to drop it.
init : estimator, "zero" or None
    What gives the raw scores to start from. It is cloned. None takes the best constant.
validation_fraction : float
    The fraction of the rows that early stopping holds out.
n_iter_no_change : int or None
    Stop when a round beats none of this many before it by `tol`. All rounds so far are kept.

Attributes
----------
n_estimators_ : int
    The number of rounds.
estimators_ : ndarray of shape (n_estimators_, n_trees_per_iteration_)
    Copies of the trees, whose leaves have their steps before `learning_rate`.
init_ : estimator or "zero"
    What gives the first raw scores.
max_features_ : int
    The number of features that each node tries.
train_score_ : ndarray of shape (n_estimators_,)
    The loss of each round's sample, after that round.
oob_scores_ : ndarray of shape (n_estimators_,)
    With `subsample` below 1, the loss of the other rows.
oob_improvement_ : ndarray of shape (n_estimators_,)
    By how much each of those is below the one before.
oob_score_ : float
    The last of `oob_scores_`.
node_statistics_ : ndarray of shape (n_nodes, 2)
    Each node's rows and, at a leaf, the squared error of its gradients. `estimators_` reads it.
"""
_DOCS = parameters.TREE_DOC, DOC, _DOC


def _valid_init(method: str) -> valid.Valid:
    has_both = valid.Valid(
        f"an estimator with fit and {method}", lambda x: hasattr(x, "fit") and hasattr(x, method)
    )
    return has_both | valid.one_of("zero") | valid.NONE


@namesake
@document(*_DOCS)
class GradientBoostingClassifier(ExactBooster, boosting.GradientBoostingClassifier):
    """scikit-learn's gradient boosting for classes, with exact splits.

    Parameters
    ----------
    loss : {"log_loss", "exponential"}
        What to minimise. "exponential" is for two classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The classes, sorted.
    n_classes_ : int
        Their number.

    Examples
    --------
    >>> from gpuensemble.sklearn import GradientBoostingClassifier
    >>> X, y = [[x] for x in range(20)], ["low"] * 10 + ["high"] * 10
    >>> GradientBoostingClassifier(n_estimators=5).fit(X, y).predict([[2], [17]]).tolist()
    ['low', 'high']
    """

    _valid: ClassVar = _VALID | {
        "loss": valid.one_of("log_loss", "exponential"),
        "init": _valid_init("predict_proba"),
    }

    def __init__(
        self,
        *,
        loss: str = "log_loss",
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample: float = 1.0,
        criterion: str = "deprecated",
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_depth: int | None = 3,
        min_impurity_decrease: float = 0.0,
        init: EstimatorLike = None,
        random_state: Seed = None,
        max_features: float | str | None = None,
        verbose: int = 0,
        max_leaf_nodes: int | None = None,
        warm_start: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        ccp_alpha: float = 0.0,
        max_bins: int | str = MAX_BINS,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def n_classes_(self) -> int:
        """The number of classes."""
        return len(self.classes_)

    @document()
    def staged_decision_function(self, X: TableLike) -> Iterator[Array]:  # type: ignore[override]
        """Compute the raw scores after each round.

        Yields
        ------
        array of shape (n_samples, n_trees_per_iteration_)
            Those of the rounds so far.
        """
        return self._answer_by_round(X, None, lambda _, raw: raw.T)

    @document()
    def apply(self, X: TableLike) -> Array:
        """Find the leaf that each row reaches in each tree.

        Returns
        -------
        array of shape (n_samples, n_estimators_, n_trees_per_iteration_)
            The node numbers.
        """
        leaves = super().apply(X)
        return leaves if leaves.ndim == 3 else leaves[..., None]


@namesake
@document(*_DOCS)
class GradientBoostingRegressor(ExactBooster, boosting.GradientBoostingRegressor):
    """scikit-learn's gradient boosting for a numeric target, with exact splits.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "huber", "quantile"}
        What to minimise.
    alpha : float
        The quantile of loss="quantile", or the fraction of the residuals that "huber" squares.

    Examples
    --------
    >>> from gpuensemble.sklearn import GradientBoostingRegressor
    >>> X, y = [[x] for x in range(20)], [0.0] * 10 + [10.0] * 10
    >>> model = GradientBoostingRegressor(n_estimators=1, learning_rate=1.0).fit(X, y)
    >>> model.predict([[2], [17]]).tolist()
    [0.0, 10.0]
    """

    _valid: ClassVar = _VALID | {
        "loss": valid.one_of("squared_error", "absolute_error", "huber", "quantile"),
        "init": _valid_init("predict"),
        "alpha": QUANTILE,
    }
    alpha: float
    quantile = huber_quantile = property(lambda self: self.alpha, doc="`alpha`, by our name.")

    def __init__(
        self,
        *,
        loss: str = "squared_error",
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample: float = 1.0,
        criterion: str = "deprecated",
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_depth: int | None = 3,
        min_impurity_decrease: float = 0.0,
        init: EstimatorLike = None,
        random_state: Seed = None,
        max_features: float | str | None = None,
        alpha: float = 0.9,
        verbose: int = 0,
        max_leaf_nodes: int | None = None,
        warm_start: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        ccp_alpha: float = 0.0,
        max_bins: int | str = MAX_BINS,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())
