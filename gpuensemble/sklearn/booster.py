"""What scikit-learn's two kinds of booster share. They predict, and are explained, as ours."""

from numbers import Real
from typing import ClassVar, NamedTuple, NoReturn

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.metadata_routing import UNUSED

from gpuensemble.aliases import ArrayLike, Seed, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.base import parameters as valid
from gpuensemble.base.sklearn_private import RecursivePartialDependence
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.boosting.model import Checkpoint
from gpuensemble.data.arrays import as_array, as_finite, on_host
from gpuensemble.model.dependence import partial_dependence
from gpuensemble.objectives.base import BaseLoss
from gpuensemble.stacking.tables import as_table, take

VALID = {
    "tol": valid.NON_NEGATIVE,
    "warm_start": valid.BOOLEAN,
    "random_state": valid.RANDOM_STATE,
    "n_jobs": valid.N_JOBS,
}
DOC = """
Parameters
----------
learning_rate : float
    The factor on every leaf value.
max_depth : int or None
    The most splits from the root to a leaf.
max_leaf_nodes : int or None
    Grow each tree best split first, up to this many leaves.
tol : float
    The least change that counts as an improvement, for early stopping.
warm_start : bool
    Whether `fit` adds rounds to the fitted model.
random_state : int, RandomState or None
    Seeds the sampling. The validation rows are those that scikit-learn holds out for that seed.
y : array-like of shape (n_samples,)
    The class labels or numeric targets.

Attributes
----------
n_trees_per_iteration_ : int
    The number of classes if there are more than two, and else 1.
feature_importances_ : ndarray of shape (n_features,)
    Each feature's fraction of the total gain.
device_ : str
    Where the model was fitted.
"""


class Rows(NamedTuple):
    """X as the user gave it, with the targets and weights on the host."""

    X: TableLike
    y: np.ndarray
    weights: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(*(take(part, np.sort(rows)) for part in self))


def without_trees(loss: BaseLoss, baseline: np.ndarray, seed: int) -> Checkpoint:
    """A model of no rounds, for a fit to start from."""
    rest = {"train_score": np.empty(0), "seed": seed, "loss_parameters": loss.parameters}
    return Checkpoint(None, baseline, loss=loss, **rest)  # type: ignore[arg-type]


class BaseBooster(RecursivePartialDependence, GradientBoosting):
    __metadata_request__fit: ClassVar = {"groups": UNUSED}
    _rounds_parameter: ClassVar[str]

    tol: float

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = False
        return tags

    @property
    def state_(self) -> Checkpoint:
        """The trees, and what a warm start needs. `gpuensemble.io` reads and sets it."""
        self._check_fitted()
        return self._model

    @state_.setter
    def state_(self, model: Checkpoint) -> None:
        self._model, self.n_trees_per_iteration_ = model, model.n_outputs
        self.n_estimators_, self.best_iteration_ = model.n_rounds, model.n_rounds - 1

    def fit_batches(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse: rows in batches are for gpuensemble's own boosters."""
        raise TypeError(f"{type(self).__name__} takes no batches. Use gpuensemble's own booster.")

    def _check_parameters(self) -> None:
        valid.check_parameters(self, VALID | self._valid)

    def _earlier_model(self) -> Checkpoint | None:
        if not self.warm_start or not hasattr(self, "_model"):
            return None
        if int(self.n_estimators) < self._model.n_rounds:
            raise ValueError(
                f"{self._rounds_parameter} must be at least the {self._model.n_rounds} rounds that "
                f"the model has, under warm_start; got {self.n_estimators}."
            )
        return self._model

    def _read_rows(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike) -> Rows:
        self._refuse_dask(X, "X", "fit")
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        X, y = as_table(X, fitting=True), on_host(as_array(y, "y"))
        y = y if y.ndim == 1 else column_or_1d(y, warn=True)
        if len(y) != X.shape[0]:
            raise ValueError(f"y has {len(y)} rows, but X has {X.shape[0]}.")
        if isinstance(sample_weight, Real):
            sample_weight = np.full(len(y), sample_weight)
        if sample_weight is not None:
            sample_weight = as_finite(sample_weight, "sample_weight", len(y), backend_of(y))
        return Rows(X, y, sample_weight)

    def _split(self, rows: Rows, seed: Seed) -> tuple[Rows, Rows]:
        """The training and validation rows, as scikit-learn divides them."""
        training, validation = train_test_split(
            np.arange(len(rows.y)),
            test_size=self.validation_fraction,
            stratify=rows.y if is_classifier(self) else None,
            random_state=valid.draw_seed(seed) if isinstance(seed, np.random.Generator) else seed,
        )
        return rows.take(training), rows.take(validation)

    def _partial_dependence(self, grid: np.ndarray, features: list[int]) -> np.ndarray:
        return partial_dependence(self._trees, self._encoding, grid, features)
