"""Ensembles over an `estimator`. Our trees are grown on any device, and others fit on the host."""

from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import Tags, get_tags

from gpuensemble.aliases import Array, EstimatorLike, TableLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.rules.splits import N_BINS
from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import Estimator
from gpuensemble.base.foreign import ForeignMembers, member_table
from gpuensemble.base.parameters import CategoricalFeatures
from gpuensemble.data.binning import MAX_BINS
from gpuensemble.data.encoding import PLAIN, Encoding
from gpuensemble.data.matrix import Features, as_features
from gpuensemble.data.records import Records
from gpuensemble.forest.members import MemberBatch, MemberEnsemble, TreeMembers
from gpuensemble.forest.trees import DecisionTreeClassifier, DecisionTreeRegressor

ESTIMATOR = valid.NONE | valid.Valid(
    "an instance of a scikit-learn estimator, with fit and predict",
    lambda x: valid.is_estimator(x) and hasattr(x, "predict"),
)
ESTIMATOR_DOC = """
Parameters
----------
estimator : estimator
    The member to clone; None means a decision tree. This package's trees are grown on rows that
    are binned once, on any device. Any other estimator, scikit-learn's trees included, is fitted
    on the host as it is.
"""


def is_grown(estimator: EstimatorLike) -> bool:
    """Whether it is one of our trees. A subclass may fit in its own way, so it does not count."""
    return type(estimator) in (DecisionTreeClassifier, DecisionTreeRegressor)


class MetaEnsemble(MemberEnsemble):
    """What bagging and AdaBoost share: members of any kind."""

    _default_estimator: ClassVar[Callable[[], EstimatorLike]]

    estimator: EstimatorLike
    _is_foreign: bool

    def _set_members(
        self, members: TreeMembers | ForeignMembers, batches: list[MemberBatch]
    ) -> None:
        super()._set_members(members, batches)
        self._is_foreign = isinstance(members, ForeignMembers)

    @property
    def _estimator(self) -> EstimatorLike:
        """`estimator`, or what a subclass fits in its place."""
        return self.estimator

    def _given_estimator(self) -> EstimatorLike:
        return type(self)._default_estimator() if self.estimator is None else self._estimator

    def _foreign_tags(self) -> Tags | None:
        is_foreign = self.estimator is not None and not is_grown(self._estimator)
        return get_tags(self.estimator) if is_foreign and ESTIMATOR.holds(self.estimator) else None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if member := self._foreign_tags():
            tags.input_tags.allow_nan = member.input_tags.allow_nan
            tags.input_tags.sparse = member.input_tags.sparse
        return tags

    def _make_template(self) -> EstimatorLike:
        template = clone(self._given_estimator())
        if is_regressor(template) if is_classifier(self) else is_classifier(template):
            kind = "classifier" if is_classifier(self) else "regressor"
            raise ValueError(f"estimator must be a {kind}; got {template!r}.")
        self._is_foreign = not is_grown(template)
        if self._is_foreign:
            is_plain = self.max_bins in ("auto", N_BINS) and self.device in ("auto", "cpu")
            if not is_plain or self.categorical_features is not None:
                raise ValueError(
                    "categorical_features, max_bins and device apply only to gpuensemble's "
                    f"decision trees, not to {type(template).__module__}."
                    f"{type(template).__name__}. Leave them unset."
                )
            return template
        valid.check_parameters(template, template._valid)
        if "auto" not in (self.device, template.device) and self.device != template.device:
            raise ValueError(
                f"device={self.device!r} conflicts with the estimator's {template.device!r}."
            )
        if template.categorical_features is not None and self.categorical_features is not None:
            raise ValueError("Set categorical_features on the ensemble or its estimator, not both.")
        # A tree's default asks for no limit.
        limits = [n for n in (template.max_bins, self.max_bins) if n != "auto"]
        is_left_open = self.max_bins == "auto" and template.max_bins in ("auto", MAX_BINS)
        template.max_bins = "auto" if is_left_open else min(limits)
        template.device = template.device if self.device == "auto" else self.device
        return template

    @property
    def _categorical_features(self) -> CategoricalFeatures:
        if self.categorical_features is None and is_grown(self._estimator):
            return self._estimator.categorical_features
        return self.categorical_features

    @property
    def _refuses_unseen(self) -> bool:
        return super()._refuses_unseen or (
            is_grown(self._estimator) and self._estimator._refuses_unseen
        )

    @property
    def _device(self) -> str:
        is_left_open = self.device == "auto" and is_grown(self._estimator)
        return self._estimator.device if is_left_open else self.device

    def _choose_backend(self, X: Array | Features, template: EstimatorLike) -> Backend:
        device = "cpu" if self._is_foreign else template.device
        return as_features(X).choose_backend(device, self.n_jobs)

    def _learn_table(self, X: TableLike) -> tuple[TableLike, Encoding]:
        return (member_table(X), PLAIN) if self._is_foreign else super()._learn_table(X)

    def _as_table(self, X: TableLike, name: str, fitting: bool) -> Array:
        if not self._is_foreign:
            return super()._as_table(X, name, fitting)
        return member_table(X.as_table() if isinstance(X, Records) else X)

    def _read_cells(self, X: TableLike, name: str = "X") -> np.ndarray | None:
        return None if self._is_foreign else super()._read_cells(X, name)

    def _encodings(self) -> Iterator[tuple[Encoding, np.ndarray | None]]:
        yield from super()._encodings()
        for number, member in enumerate(self._members.estimators if self._is_foreign else ()):
            drawn = self._members.columns and self._members.columns[number]
            for encoding, own in member._encodings() if isinstance(member, Estimator) else ():
                yield encoding, own if drawn is None else drawn if own is None else drawn[own]

    def _predicting_backend(self, X: TableLike, matrix: Matrix) -> Backend:
        return self._home(X) if self._is_foreign else super()._predicting_backend(X, matrix)
