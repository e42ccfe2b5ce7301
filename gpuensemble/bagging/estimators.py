"""The scikit-learn face of bagging."""

from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from gpuensemble.aliases import Array
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.bagging.fitting import fit_members
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import AveragingClassifier, AveragingRegressor
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.foreign import ForeignMembers
from gpuensemble.base.progress import Progress
from gpuensemble.data.examples import Examples
from gpuensemble.data.streams.sources import LocalSource, Source
from gpuensemble.distributed.source import ClusterSource
from gpuensemble.forest import parameters
from gpuensemble.forest.bag import Bag
from gpuensemble.forest.members import MemberBatch
from gpuensemble.forest.meta import ESTIMATOR, ESTIMATOR_DOC, MetaEnsemble, is_grown
from gpuensemble.forest.trees import DecisionTreeClassifier, DecisionTreeRegressor
from gpuensemble.tree.sampling import ColumnSample

_VALID = {
    "estimator": ESTIMATOR,
    "max_samples": valid.NONE | parameters.COUNT_OR_SHARE,
    "max_features": parameters.COUNT_OR_SHARE,
    "bootstrap_features": valid.BOOLEAN,
}
_DOC = f"""

    The parameters and attributes are scikit-learn's, but for those below.

    Parameters
    ----------
    {ESTIMATOR_DOC}
    """


class _Bagging(MetaEnsemble, Bag):
    max_features: float
    bootstrap_features: bool

    def _make_template(self) -> Any:
        if self._member_batches and is_grown(self._given_estimator()) == self._is_foreign:
            raise ValueError("warm_start cannot mix gpuensemble's trees with other estimators.")
        return super()._make_template()

    def _source_of(self, X: Any, y: Any, sample_weight: Any) -> Source | None:
        if not self._is_foreign:
            return super()._source_of(X, y, sample_weight)
        if isinstance(X, LocalSource | ClusterSource):
            raise ValueError(
                f"{type(self.estimator).__name__} needs all its rows in memory. "
                "Only gpuensemble's decision trees are bagged from batches or from Dask."
            )
        return None

    @property
    def _merges_copies(self) -> bool:
        return super()._merges_copies and not self._is_foreign

    def _column_sample(self, seed: int) -> ColumnSample:
        return self._choose_columns(seed, self.max_features, bool(self.bootstrap_features))

    def _fit_batch(
        self, backend: Backend, data: Examples, lot: MemberBatch, progress: Progress
    ) -> None:
        if not self._is_foreign:
            super()._fit_batch(backend, data, lot, progress)
            return
        fitted = list(self._members.estimators) if self._member_batches else []
        fitted += fit_members(backend, data, lot, self.n_jobs, progress)
        self._keep_batch(lot, len(fitted))
        self._members = ForeignMembers(
            fitted,
            self._outputs,
            labels=np.arange(len(data.classes[0])) if data.classes else None,
            votes=self.voting == "hard" or not all(hasattr(m, "predict_proba") for m in fitted),
            n_jobs=self.n_jobs,
            columns=self.estimators_features_,
        )


class BaggingClassifier(AveragingClassifier, _Bagging):
    __doc__ = f"""Classifiers on random rows and columns, by default decision trees.{_DOC}\
{parameters.VOTING_DOC}
    {parameters.BAG_DOC}"""

    _valid = parameters.BAG_OF_CLASSIFIERS | _VALID

    def __init__(
        self,
        estimator: Any = None,
        n_estimators: int = 10,
        *,
        max_samples: float | None = None,
        max_features: float = 1.0,
        bootstrap: bool | str = True,
        bootstrap_features: bool = False,
        oob_score: Any = False,
        warm_start: bool = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        callbacks: Any = None,
        time_limit: float | None = None,
        voting: str = "soft",
        categorical_features: Any = None,
        max_bins: int | str = "auto",
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def _is_multi_output(self) -> bool:
        return False

    def _default_estimator(self) -> Any:
        return DecisionTreeClassifier()

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))
    @by_rows
    def decision_function(self, X: Any) -> Array:
        """The mean of the members' decision functions."""
        backend, table = self._prepare(X)
        members = self._members
        if any(len(member.classes_) < len(self.classes_) for member in members.estimators):
            raise ValueError(
                "decision_function needs every member to have seen every class. "
                "Fit with bootstrap='stratified'."
            )
        total = sum(members.answers("decision_function", table, range(len(members))))
        with backend.active():
            return like(backend.from_host(np.asarray(total) / len(members)), X)


class BaggingRegressor(AveragingRegressor, _Bagging):
    __doc__ = f"""Regressors on random rows and columns, by default decision trees.{_DOC}\
{parameters.BAG_DOC}"""

    _valid = parameters.BAG | _VALID

    def __init__(
        self,
        estimator: Any = None,
        n_estimators: int = 10,
        *,
        max_samples: float | None = None,
        max_features: float = 1.0,
        bootstrap: bool = True,
        bootstrap_features: bool = False,
        oob_score: Any = False,
        warm_start: bool = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        callbacks: Any = None,
        time_limit: float | None = None,
        categorical_features: Any = None,
        max_bins: int | str = "auto",
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def _is_multi_output(self) -> bool:
        member = self._foreign_tags()
        return member is None or member.target_tags.multi_output

    def _default_estimator(self) -> Any:
        return DecisionTreeRegressor()
