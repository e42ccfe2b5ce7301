"""The parameters that all boosters have: their defaults, valid values and descriptions."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import make_dataclass
from os import PathLike
from typing import TypeVar, dataclass_transform

from sklearn.model_selection import BaseCrossValidator

from gpuensemble.aliases import Seed
from gpuensemble.base import parameters as valid
from gpuensemble.base.constraints import MonotonicConstraints
from gpuensemble.base.progress import Report
from gpuensemble.data.binning import MAX_BINS
from gpuensemble.objectives.custom import CustomLoss, CustomMetric

Callbacks = Sequence[Callable[[Report], bool | None]] | None
OneMetric = str | CustomMetric | Callable[..., float]
EvalMetric = OneMetric | Sequence[OneMetric] | Mapping[str, OneMetric] | None
InteractionConstraints = Collection[Collection[int | str]] | str | None

AUTO = valid.one_of("auto")
CUSTOM_LOSS = valid.Valid("an instance of CustomLoss", lambda x: isinstance(x, CustomLoss))
SPLITTER = valid.Valid(
    "a scikit-learn splitter",
    lambda x: hasattr(x, "split") and not isinstance(x, str | bytes | type),
)
FINITE = valid.number("()", -math.inf, math.inf)
SHIFTS = FINITE | valid.Valid(
    "a list of those", lambda x: isinstance(x, list | tuple) and all(map(FINITE.holds, x))
)

Kind = TypeVar("Kind", bound=type)


@dataclass_transform(kw_only_default=True, eq_default=False)
def constructor(kind: Kind) -> Kind:
    """Write `__init__` from the annotated attributes of a class and of its bases so decorated.

    The class itself must not become a dataclass. Dask would take two with the same parameters for
    one model, and rebuild them without their fitted state.
    """
    hints = inspect.get_annotations(kind).items()
    own = {name: (name, hint, vars(kind).get(name)) for name, hint in hints if name[0] != "_"}
    fields = getattr(kind, "_declared", {}) | own
    twin = make_dataclass(kind.__name__, fields.values(), kw_only=True, eq=False, repr=False)
    kind._declared, kind.__init__ = fields, twin.__init__  # type: ignore[attr-defined, misc]
    return kind


@constructor
class BoostingParameters:
    """The parameters that both boosters take."""

    loss: str | CustomLoss
    n_estimators: int | str = "auto"
    learning_rate: float | str = "auto"
    learning_rate_schedule: Callable[[int], float] | None = None
    max_depth: int | str | None = "auto"
    start_depth: int | str | None = "auto"
    max_leaf_nodes: int | None = None
    min_samples_leaf: int = 1
    count_by_hessian: bool = False
    min_child_weight: float | str = "auto"
    reg_lambda: float | str = "auto"
    reg_alpha: float = 0.0
    gamma: float = 0.0
    max_delta_step: float | None = None
    subsample: float | str = "auto"
    subsample_freq: int = 1
    colsample_bytree: float = 1.0
    colsample_bylevel: float = 1.0
    colsample_bynode: float | str = "auto"
    max_bins: int | str = "auto"
    initial_score: float | Sequence[float] | None = None
    linear_start: float | str = "auto"
    categorical_features: valid.CategoricalFeatures = None
    handle_unknown: str = "missing"
    monotonic_cst: MonotonicConstraints = None
    interaction_cst: InteractionConstraints = None
    early_stopping_rounds: int | None = None
    eval_metric: EvalMetric = None
    validation_fraction: float | str = "auto"
    validation_split: str | BaseCrossValidator = "stratified"
    warm_start: bool = False
    verbose: int = 0
    callbacks: Callbacks = None
    time_limit: float | None = None
    random_state: Seed = None
    n_jobs: int | None = None
    device: str = "auto"
    memory_limit: float | str | None = None
    temp_folder: str | PathLike[str] | None = None


VALID = {
    "n_estimators": valid.integer(1) | AUTO,
    "learning_rate": valid.POSITIVE | AUTO,
    "learning_rate_schedule": valid.NONE | valid.Valid("a function", callable),
    "max_depth": valid.integer(1) | valid.NONE | AUTO,
    "start_depth": valid.integer(1) | valid.NONE | AUTO,
    "max_leaf_nodes": valid.integer(2) | valid.NONE,
    "min_samples_leaf": valid.integer(1),
    "count_by_hessian": valid.BOOLEAN,
    "min_child_weight": valid.NON_NEGATIVE | AUTO,
    "reg_lambda": valid.NON_NEGATIVE | AUTO,
    "reg_alpha": valid.NON_NEGATIVE,
    "gamma": valid.NON_NEGATIVE,
    "max_delta_step": valid.NONE | valid.number("(]", 0, math.inf),
    "subsample_freq": valid.integer(1),
    "initial_score": valid.NONE | SHIFTS,
    "linear_start": valid.number("[]", 0, 1) | AUTO,
    "subsample": valid.PROPORTION | AUTO,
    "colsample_bytree": valid.PROPORTION,
    "colsample_bylevel": valid.PROPORTION,
    "colsample_bynode": valid.PROPORTION | AUTO,
    "max_bins": valid.integer(2, MAX_BINS) | valid.one_of("staggered", "auto"),
    "early_stopping_rounds": valid.integer(1) | valid.NONE,
    "validation_fraction": valid.number("()", 0, 1) | AUTO,
    "validation_split": valid.one_of("stratified", "last") | SPLITTER,
    "warm_start": valid.BOOLEAN,
    "random_state": valid.RANDOM_STATE,
    "n_jobs": valid.N_JOBS,
}

DOC = """
Parameters
----------
n_estimators : int or "auto"
    Boosting rounds. "auto" finds the best number on `X_val`, or else on held-out rows and then
    fits all rows; the other parameters at "auto" then follow the data. A whole number means
    exactly that many unless `early_stopping_rounds` is set, and makes them the plain values
    given below.
learning_rate : float or "auto"
    The factor on every leaf value. Plain: 0.1.
learning_rate_schedule : callable or None
    Gives a further factor for each round, of its number from 0. It needs a whole number for
    `n_estimators`.
max_depth : int, None or "auto"
    The most splits from root to leaf. Plain: 6. None sets no limit, nor does "auto" beside
    `max_leaf_nodes`.
start_depth : int, None or "auto"
    The depth of the first trees. It grows by one where rounds times `learning_rate` reach 2.5,
    7.5, 17.5, 37.5 and so on, up to `max_depth`. Plain: None, which starts at `max_depth`, as
    does "auto" if you set that or `max_leaf_nodes`.
max_leaf_nodes : int or None
    Grow each tree best split first, up to this many leaves.
min_samples_leaf : int
    The least rows in a leaf. Whole weights count as repeated rows.
count_by_hessian : bool
    Whether `min_samples_leaf` shares a node's rows out in proportion to its children's Hessians,
    as LightGBM does. A few rows that are still in doubt can then have a leaf.
min_child_weight : float or "auto"
    The least sum of Hessians in a leaf. Plain: 1.
reg_lambda : float or "auto"
    The L2 penalty on leaf values. Plain: 1.
reg_alpha : float
    The L1 penalty on leaf values.
gamma : float
    The least gain for which a node is split, on XGBoost's scale.
max_delta_step : float or None
    The largest size of a leaf's step, before `learning_rate`. None means no limit, or under a log
    link 2, and 1 for Poisson.
subsample_freq : int
    The rounds for which a sample of the rows is kept.
initial_score : float, list of floats or None
    The raw score that boosting starts from, or one for each output. None finds the best constant.
linear_start : float or "auto"
    The fraction of a ridge regression that is added to that constant before the first round. It
    is kept as one more tree for each feature, after those of the rounds. It takes the squared
    error or the log loss, one raw score, and up to 256 features. Plain: 0.
subsample : float or "auto"
    Each row's probability of being used for a tree. Plain: 1.
colsample_bytree : float
    The fraction of the columns that a tree may use.
colsample_bylevel : float
    The fraction of its tree's columns that each depth level may use.
colsample_bynode : float or "auto"
    The fraction of its level's columns that a node may use. Plain: 1.
max_bins : int, "staggered" or "auto"
    Bins per column, from 2 to 65,535. Plain: 256, of which missing values take one. Each
    further 254 bins of a column cost the time and memory of another column. "staggered" deals
    168 thresholds out to grids of seven, of which each tree draws one.
monotonic_cst : list, dict or None
    1 where predictions may only rise with a feature, -1 where only fall, else 0: an entry for
    each feature, or a dict by position or name. Of categories, only ordered ones take one.
interaction_cst : list of lists, "pairwise", "no_interactions" or None
    Groups of features, by position or name. The splits on a path all come from one group.
    The features that are not listed form a group too.
early_stopping_rounds : int or None
    Stop after this many rounds without improvement, and keep the best round. Without `X_val`,
    some of the training rows are held out.
eval_metric : str, scorer, callable, CustomMetric, list or dict of those, or None
    What to measure on the validation rows; by default it follows the loss. The last one
    decides when to stop. Classifiers and regressors also take scikit-learn's scorers, their
    names, and functions ``f(y_true, y_pred)``, whose direction is found by trying them.
validation_fraction : float or "auto"
    The fraction of the rows to hold out.
validation_split : "stratified", "last" or a scikit-learn splitter
    Which rows to hold out: a sample stratified by `y`, the last (for data in time order), or
    a splitter's. The search for `n_estimators` takes all its folds, and early stopping the
    one with the most training rows.
warm_start : bool
    Whether `fit` adds rounds to the fitted model, up to `n_estimators` in all.
random_state : int, RandomState, Generator or None
    Seeds the sampling of rows and columns, and the hold-out.
offset : array-like of shape (n_samples,) or (n_samples, n_outputs)
    A known part of the raw scores, such as the logarithm of an exposure. None means 0.


Attributes
----------
n_estimators_ : int
    The rounds that the model keeps.
best_iteration_ : int
    The last of them, counted from 0.
best_score_ : float or None
    The last metric on the deciding validation rows, at `best_iteration_`; after a search, on
    the held-out rows at its best round. None if there were no such rows.
auto_parameters_ : dict
    The value that each parameter at "auto" took. With these, the same `random_state` and
    ``n_estimators=n_estimators_``, a fit repeats the final stage exactly.
train_score_ : ndarray of shape (n_estimators_,)
    The mean loss of the training rows after each round.
evals_result_ : dict
    ``{"validation": {metric: [value after each round]}}``, if there were validation rows,
    and likewise under each name of `eval_set`.
    After a search for the number of rounds, the key is "search", with every fifth round.
search_learning_rate_ : float or None
    The learning rate of that search; None if there was none.
feature_importances_ : ndarray of shape (n_features,)
    Each feature's fraction of the total gain.
device_ : str
    Where the model was fitted.
"""
