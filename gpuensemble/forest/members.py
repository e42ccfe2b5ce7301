"""The trees of an ensemble: one table, and estimators that are made from it on demand."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpuensemble.aliases import Array, EstimatorLike, Seed
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base.averaging import Averager
from gpuensemble.base.foreign import ForeignMembers
from gpuensemble.base.members import MemberSequence
from gpuensemble.base.parameters import Valid
from gpuensemble.data.encoding import Encoding
from gpuensemble.forest.trees import BaseDecisionTree
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.trees import Trees
from gpuensemble.tree.sampling import ColumnSample, RowSample, member_seed

# The `device` of members that another library fitted, on rows that it drew in its own way.
IMPORTED = "imported"


class MemberBatch(NamedTuple):
    """The members that one call of `fit` added."""

    numbers: range
    template: EstimatorLike  # the unfitted estimator that describes them
    rows: RowSample
    columns: ColumnSample
    kept: np.ndarray | None  # the rows of positive weight; None for all
    device: str
    encoding: Encoding


class TreeMembers(Sequence[BaseDecisionTree]):
    """An ensemble's `estimators_`. `votes` and `factors` are those of `Trees.scoring`."""

    def __init__(
        self,
        table: Trees,
        batches: list[MemberBatch],
        classes: list[np.ndarray],
        votes: bool = False,
        factors: np.ndarray | None = None,
    ) -> None:
        self.table, self.batches, self.classes = table, batches, classes
        self.votes, self.factors = votes, factors
        self._views: dict[int, BaseDecisionTree] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TreeMembers, (self.table, self.batches, self.classes, self.votes, self.factors)

    @property
    def outputs(self) -> Outputs:
        return self.table.outputs

    def __len__(self) -> int:
        return self.table.n_trees

    def __repr__(self) -> str:
        return f"<{len(self)} x {self.batches[-1].template!r}>"

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        if chosen not in self._views:
            self._views[chosen] = self._view(chosen)
        return self._views[chosen]

    def _view(self, number: int) -> BaseDecisionTree:
        batch = next(batch for batch in self.batches if number in batch.numbers)
        columns = batch.columns.of(own := range(number, number + 1))[0]
        view = copy.copy(batch.template)
        view.random_state = member_seed(batch.columns.seed, number)
        view._encoding = batch.encoding.of_columns(columns.tolist())
        view.categorical_features = list(view._encoding.categories) or None
        view._adopt(self.table.slice(own, columns), len(columns), self.classes, batch.device)
        return view

    @property
    def estimators(self) -> Sequence[BaseDecisionTree]:
        return self

    @cached_property
    def scoring(self) -> Trees:
        """The trees with the leaf values that the ensemble adds up."""
        return self.table.scoring(self.votes, self.factors)

    @cached_property
    def apart(self) -> Trees:
        """`scoring` with an output for each tree, whose leaves must hold a single value."""
        nodes = self.scoring.nodes._replace(output=np.arange(len(self), dtype=np.int32))
        return Trees(nodes, self.table.cover, self.table.gain)

    def add(self, backend: Backend, X: Array, raw: Array, first: int, stop: int) -> None:
        self.scoring.predictor(backend).add(backend, X, raw, first, stop)


class MemberEnsemble(MemberSequence, Averager):
    """An estimator whose members are `TreeMembers` or `ForeignMembers`."""

    _valid: ClassVar[dict[str, Valid]]

    n_estimators: int
    random_state: Seed
    max_bins: int | str
    device: str
    _members: Any

    @property
    def estimators_(self) -> Sequence[EstimatorLike]:
        """The fitted members. A tree is made when it is first asked for."""
        self._check_fitted()
        return self._members.estimators

    @property
    def state_(self) -> tuple[TreeMembers | ForeignMembers, list[MemberBatch]]:
        """The members, and how they were drawn. `gpuensemble.io` reads and sets it."""
        self._check_fitted()
        batches = getattr(self, "_member_batches", getattr(self._members, "batches", []))
        return self._members, batches

    @state_.setter
    def state_(self, state: tuple[TreeMembers | ForeignMembers, list[MemberBatch]]) -> None:
        self._set_members(*state)

    def _set_members(
        self, members: TreeMembers | ForeignMembers, batches: list[MemberBatch]
    ) -> None:
        self._members = members
        self._describe(members.outputs.n_outputs, list(self.columns_.classes))

    @property
    def tree_ensemble_(self) -> TreeEnsemble:
        """The fitted trees, and how their values are combined."""
        self._check_fitted()
        if not isinstance(members := self._members, TreeMembers):
            kind = type(members.estimators[0])
            raise AttributeError(
                f"This {type(self).__name__} is made of {kind.__module__}.{kind.__name__}, not of "
                "gpuensemble's decision trees."
            )
        return TreeEnsemble(
            members.scoring,
            np.zeros(members.outputs.width),
            total_weight=self._total_weight(len(members)),
            columns=self.columns_,
            grown=members.table,
        )
