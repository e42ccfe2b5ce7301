"""Ensembles whose members are fitted independently, each to its own rows and columns."""

import warnings
from collections.abc import Iterable

import numpy as np

from gpuensemble.backends import backend_of
from gpuensemble.base import parameters as valid
from gpuensemble.base.foreign import ForeignMembers
from gpuensemble.base.progress import Progress
from gpuensemble.base.streaming import Streaming
from gpuensemble.forest.members import IMPORTED, MemberBatch, MemberEnsemble, TreeMembers
from gpuensemble.model.trees import Trees
from gpuensemble.tree.forest_grower import count_features
from gpuensemble.tree.sampling import ColumnSample, RowSampler


class BaseEnsemble(MemberEnsemble, Streaming):
    """What bagging and the isolation forest share: warm starts, and the record of each draw."""

    bootstrap: bool | str
    warm_start: bool
    _member_batches: list[MemberBatch]

    def _resume(self) -> tuple[range, int]:
        """The numbers of the members to fit and their seed. A cold start forgets the old ones."""
        if not self.warm_start or not hasattr(self, "_member_batches"):
            self._member_batches = []
            return range(self.n_estimators), valid.draw_seed(self.random_state)
        n_fitted = len(self._members)
        if self.n_estimators < n_fitted:
            raise ValueError(
                f"n_estimators must be at least the {n_fitted} already fitted when "
                f"warm_start=True; got {self.n_estimators}."
            )
        if self.n_estimators == n_fitted:
            message = "warm_start fits nothing new unless n_estimators is raised."
            warnings.warn(message, stacklevel=2)
        # A generator has moved on since the first fit, so its first seed is kept.
        is_fixed = valid.is_integer(self.random_state)
        seed = self.random_state if is_fixed else self._member_batches[-1].columns.seed
        return range(n_fitted, self.n_estimators), valid.draw_seed(seed)

    def _choose_columns(self, seed: int, max_features: float, replace: bool) -> ColumnSample:
        n_features = self.n_features_in_
        if max_features > n_features:
            raise ValueError(
                f"max_features must be at most n_features={n_features}; got {max_features}."
            )
        return ColumnSample(seed, n_features, count_features(max_features, n_features), replace)

    def _keep_trees(
        self,
        grown: Iterable[Trees],
        batch: MemberBatch,
        progress: Progress,
        classes: list[np.ndarray],
        votes: bool = False,
    ) -> None:
        """Add to the earlier trees those of the batch, until `progress` says to stop."""
        tables = [self._members.table] if self._member_batches else []
        progress.start(len(batch.numbers), "tree")
        for trees in grown:
            tables.append(trees)
            if progress.advance(len(trees)):
                break
        table = Trees.concatenate(tables)
        views = dict(self._members._views) if self._member_batches else {}
        self._keep_batch(batch, len(table))
        self._members = TreeMembers(table, self._member_batches, classes, votes)
        self._members._views = views  # the earlier members stay the same objects

    def _keep_batch(self, batch: MemberBatch, n_members: int) -> None:
        fitted = batch._replace(numbers=range(batch.numbers.start, n_members))
        self._member_batches = [*self._member_batches, fitted]
        self.estimator_, self.device_ = batch.template, batch.device

    def _set_members(
        self, members: TreeMembers | ForeignMembers, batches: list[MemberBatch]
    ) -> None:
        super()._set_members(members, batches)
        self._member_batches, self.estimator_ = batches, batches[-1].template

    def _note_device(self, name: str) -> None:
        """Of the newest batch. A cluster's devices are known only once its trees are grown."""
        self._member_batches[-1] = self._member_batches[-1]._replace(device=name)
        self.device_ = name

    @property
    def estimators_features_(self) -> list[np.ndarray]:
        """The columns of X that each member takes."""
        self._check_fitted()
        return [own for batch in self._member_batches for own in batch.columns.of(batch.numbers)]

    @property
    def estimators_samples_(self) -> list[np.ndarray]:
        """The rows that each member drew, ascending. They are drawn again at each access."""
        self._check_fitted()
        if self._member_batches[0].device == IMPORTED:
            raise AttributeError("An imported model does not know the rows that its members drew.")
        backend = backend_of(np.empty(0), self.n_jobs)
        with backend.active():
            return [
                rows if batch.kept is None else batch.kept[rows]
                for batch in self._member_batches
                for rows in RowSampler(backend, batch.rows).rows(batch.numbers)
            ]
