"""Weak learners: a classifier is fitted to weighted rows, a regressor to rows drawn by weight."""

import math
from dataclasses import replace
from typing import Protocol

import numpy as np

from gpuensemble.aliases import Array, EstimatorLike
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.protocol.forest import LAST_END, BootstrapSampler
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base.averaging import zero_scores
from gpuensemble.base.foreign import ForeignMembers, fit_to_repeats, seeded_clone
from gpuensemble.data.class_weights import member_factors
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.weights import Weights
from gpuensemble.forest.members import MemberBatch, TreeMembers
from gpuensemble.forest.trees import BaseDecisionTree
from gpuensemble.model.trees import Trees
from gpuensemble.tree.sampling import ROWS, ColumnSample, RowSample, RowSampler, tree_keys
from gpuensemble.tree.statistics import RowWeights


class Learner(Protocol):
    def fit(self, number: int, weights: Array, total: Deferred[np.ndarray]) -> Array:
        """Fit the next member under int64 weights of that total, and give its training scores."""

    def members(self, n_kept: int, factors: np.ndarray | None) -> TreeMembers | ForeignMembers:
        """The first members, with factors on their scores."""


class TreeLearner:
    """Bins the rows once, and leaves them on the device."""

    def __init__(
        self,
        backend: Backend,
        data: Dataset,
        tree: BaseDecisionTree,
        seed: int,
        votes: bool,
        encoding: Encoding,
    ) -> None:
        self.backend, self.data, self.tree, self.votes = backend, data, tree, votes
        self.encoding = encoding
        n_rows, n_features = data.features.shape
        self.rows, self.columns = RowSample.whole(n_rows), ColumnSample.whole(seed, n_features)
        self.once_each = RowSampler(backend, self.rows).counts(range(1))
        equal = RowWeights.of(backend, Weights(), n_rows)
        statistics = tree._statistics(backend, data, equal, n_rows)
        self.grower = tree._grower(backend, data, statistics, self.columns, 1)
        self.class_factors = None
        if tree.class_weight is not None:
            factors = member_factors(backend, data, tree.class_weight)
            self.class_factors = factors / backend.xp.max(factors)
        self.tables: list[Trees] = []

    def fit(self, number: int, weights: Array, total: Deferred[np.ndarray]) -> Array:
        backend, data, counts = self.backend, self.data, self.once_each
        if data.classes:
            if self.class_factors is not None:
                weights = backend.xp.maximum(to_int(to_float(weights) * self.class_factors), 1)
            by_row = RowWeights(weights, math.nan, is_whole=False)
            self.grower.statistics = self.tree._statistics(backend, data, by_row)
        else:
            counts = _draw_by_weight(backend, weights, self.columns.seed, number)
        table = self.grower.grow(range(number, number + 1), counts)
        if data.classes:  # the total has come to the host with the tree
            table.units[:, 0] = 1.0 / int(total())
        self.tables.append(table)
        scores = zero_scores(backend, table.outputs.width, self.rows.n_rows)
        backend.predictor(table.nodes).add(backend, data.X, scores, 0, 1)
        return scores

    def members(self, n_kept: int, factors: np.ndarray | None) -> TreeMembers:
        data, table = self.data, Trees.concatenate(self.tables[:n_kept])
        origin = None, self.backend.name, self.encoding
        batch = MemberBatch(range(n_kept), self.tree, self.rows, self.columns, *origin)
        return TreeMembers(table, [batch], data.classes, self.votes, factors)


class ForeignLearner:
    """Fits clones of any estimator on the host, and appends them to `fitted`."""

    def __init__(
        self,
        backend: Backend,
        data: Dataset,
        template: EstimatorLike,
        seed: int,
        fitted: ForeignMembers,
    ) -> None:
        self.backend, self.X, self.template, self.seed = backend, data.X, template, seed
        self.fitted, self.y = fitted, data.y[:, 0]
        if fitted.labels is not None:
            self.y = fitted.labels[self.y.astype(np.int64)]

    def fit(self, number: int, weights: Array, total: Deferred[np.ndarray]) -> Array:
        member = seeded_clone(self.template, self.seed, number)
        if self.fitted.labels is None:
            counts = _draw_by_weight(self.backend, weights, self.seed, number)
            fit_to_repeats(member, self.X, self.y, counts[0])
        else:
            member.fit(self.X, self.y, sample_weight=weights / int(total()))
        self.fitted.estimators.append(member)
        scores = zero_scores(self.backend, self.fitted.outputs.width, len(self.y))
        self.fitted.add(self.backend, self.X, scores, number, number + 1)
        return scores

    def members(self, n_kept: int, factors: np.ndarray | None) -> ForeignMembers:
        return replace(self.fitted, estimators=self.fitted.estimators[:n_kept], factors=factors)


def _draw_by_weight(backend: Backend, weights: Array, seed: int, number: int) -> Array:
    n_rows, ends = weights.shape[0], backend.xp.cumulative_sum(weights)
    sampler = BootstrapSampler(n_rows, None, ends, np.array([[0, LAST_END, n_rows]]))
    return backend.count_draws(sampler, tree_keys(seed, range(number, number + 1), ROWS))
