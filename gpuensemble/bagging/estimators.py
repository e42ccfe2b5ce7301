"""BaggingClassifier and BaggingRegressor."""

from collections.abc import Mapping

import numpy as np
from sklearn.utils.metaestimators import available_if

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, Seed, TableLike
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.bagging.fitting import fit_members
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import AveragingClassifier, AveragingRegressor
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.docstrings import document
from gpuensemble.base.foreign import ForeignMembers
from gpuensemble.base.parameters import CategoricalFeatures, OobScore
from gpuensemble.base.progress import Callbacks, Progress
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.matrix import Source
from gpuensemble.forest import parameters
from gpuensemble.forest.bag import BaseBagging
from gpuensemble.forest.members import MemberBatch
from gpuensemble.forest.meta import ESTIMATOR, ESTIMATOR_DOC, MetaEnsemble, is_grown
from gpuensemble.forest.trees import DecisionTreeClassifier, DecisionTreeRegressor
from gpuensemble.tree.sampling import ColumnSample

_VALID = {
    "estimator": ESTIMATOR,
    "max_samples": valid.NONE | parameters.COUNT_OR_FRACTION,
    "max_features": parameters.COUNT_OR_FRACTION,
    "bootstrap_features": valid.BOOLEAN,
}
_DOC = """
Parameters
----------
max_features : int or float
    The features drawn for each member: a count, or a fraction.
bootstrap_features : bool
    Whether features are drawn with replacement.
n_jobs : int
    Threads for this package's trees, and processes for other estimators. None takes all cores:
    for processes, only if the fit is long enough to gain by them.
"""


class _Bagging(MetaEnsemble, BaseBagging):
    max_features: float
    bootstrap_features: bool
    _fit_metadata: Mapping[str, ArrayLike] = {}  # for the members' `fit`

    def _make_template(self) -> EstimatorLike:
        if self._member_batches and is_grown(self._given_estimator()) == self._is_foreign:
            raise ValueError("warm_start cannot mix gpuensemble's trees with other estimators.")
        return super()._make_template()

    def _is_streamed(self, X: TableLike) -> bool:
        if not self._is_foreign:
            return super()._is_streamed(X)
        if isinstance(X, Source):
            raise ValueError(
                f"{type(self.estimator).__name__} needs all its rows in memory. "
                "Only gpuensemble's decision trees are bagged from batches or from Dask."
            )
        return False

    @property
    def _merges_copies(self) -> bool:
        return super()._merges_copies and not self._is_foreign

    def _column_sample(self, seed: int) -> ColumnSample:
        return self._choose_columns(seed, self.max_features, bool(self.bootstrap_features))

    def _fit_batch(
        self, backend: Backend, data: Dataset, batch: MemberBatch, progress: Progress
    ) -> None:
        if not self._is_foreign:
            super()._fit_batch(backend, data, batch, progress)
            return
        fitted = list(self._members.estimators) if self._member_batches else []
        fitted += fit_members(backend, data, batch, self.n_jobs, progress, self._fit_metadata)
        self._keep_batch(batch, len(fitted))
        self._members = ForeignMembers(
            fitted,
            self._outputs,
            labels=np.arange(len(data.classes[0])) if data.classes else None,
            votes=self.voting == "hard" or not all(hasattr(m, "predict_proba") for m in fitted),
            n_jobs=self.n_jobs,
            columns=self.estimators_features_,
        )


@document(*parameters.BAGGED_CLASSIFIER_DOCS, ESTIMATOR_DOC, _DOC)
class BaggingClassifier(AveragingClassifier, _Bagging):
    """Classifiers fitted to random rows and features, by default decision trees.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuensemble import BaggingClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BaggingClassifier(random_state=0).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    _valid = parameters.BAGGING_CLASSIFIER | _VALID
    _default_estimator = DecisionTreeClassifier
    _is_multi_output = False

    def __init__(
        self,
        estimator: EstimatorLike | None = None,
        n_estimators: int = 10,
        *,
        max_samples: float | None = None,
        max_features: float = 1.0,
        bootstrap: bool | str = True,
        bootstrap_features: bool = False,
        oob_score: OobScore = False,
        warm_start: bool = False,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
        callbacks: Callbacks = None,
        time_limit: float | None = None,
        voting: str = "soft",
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        max_bins: int | str = "auto",
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))
    @document()
    @by_rows
    def decision_function(self, X: TableLike) -> Array:
        """Average the members' decision functions.

        Returns
        -------
        scores : array of shape (n_samples, n_classes), or (n_samples,) for two classes
            In the order of `classes_`, on the device of X.
        """
        backend, table = self._prepare(X)
        members = self._members
        if any(len(member.classes_) < len(self.classes_) for member in members.estimators):
            raise ValueError(
                "decision_function needs every member to have seen every class. "
                "Fit with bootstrap='stratified'."
            )
        total = sum(members.call("decision_function", table, range(len(members))))
        with backend.active():
            return like(backend.from_host(np.asarray(total) / len(members)), X)


@document(*parameters.BAGGED_REGRESSOR_DOCS, ESTIMATOR_DOC, _DOC)
class BaggingRegressor(AveragingRegressor, _Bagging):
    """Regressors fitted to random rows and features, by default decision trees.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuensemble import BaggingRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = BaggingRegressor(random_state=0).fit(X[:350], y[:350])
    >>> round(model.score(X[350:], y[350:]), 2)
    0.49
    """

    _valid = parameters.BAGGING | _VALID
    _default_estimator = DecisionTreeRegressor

    def __init__(
        self,
        estimator: EstimatorLike | None = None,
        n_estimators: int = 10,
        *,
        max_samples: float | None = None,
        max_features: float = 1.0,
        bootstrap: bool = True,
        bootstrap_features: bool = False,
        oob_score: OobScore = False,
        warm_start: bool = False,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
        callbacks: Callbacks = None,
        time_limit: float | None = None,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        max_bins: int | str = "auto",
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def _is_multi_output(self) -> bool:  # type: ignore[override]
        member = self._foreign_tags()
        return member is None or member.target_tags.multi_output
