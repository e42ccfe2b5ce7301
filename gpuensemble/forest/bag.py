"""Bootstrap aggregation: the fit that random forests, extra trees and bagging share."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache, partial
from typing import Self

import numpy as np

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends.jobs import count_threads
from gpuensemble.backends.portable.reductions import sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.base import parameters as valid
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.base.out_of_bag import score_out_of_bag
from gpuensemble.base.parameters import OobScore
from gpuensemble.base.progress import Progress
from gpuensemble.base.streaming import takes_dask
from gpuensemble.data.class_weights import member_factors
from gpuensemble.data.copies import copies_in
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.matrix import Features, as_features
from gpuensemble.data.weights import Weights, read_weights
from gpuensemble.forest.bootstrap import Duplicates, find_duplicates, row_sample
from gpuensemble.forest.ensemble import BaseEnsemble
from gpuensemble.forest.members import MemberBatch
from gpuensemble.forest.memory import within_limit
from gpuensemble.forest.trees import constraints_of
from gpuensemble.model.trees import Trees
from gpuensemble.tree.sampling import ColumnSample, RowSampler
from gpuensemble.tree.statistics import RowWeights

# What every class of a tree weighs under "balanced_subsample". Counts have 31 bits.
CLASS_TOTAL = 2**30
OUT_OF_BAG = ("oob_score_", "oob_scores_", "oob_decision_function_", "oob_prediction_")


class BaseBagging(BaseEnsemble):
    """Fits the members that `_make_template` describes, and scores them out of bag."""

    oob_score: OobScore
    max_samples: float | None
    voting = "soft"
    _n_leaf_samples = 0  # the targets that an impure leaf keeps, for quantiles

    @document()
    @all_or_nothing
    @takes_dask
    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the members. If that fails, the estimator stays as it was.

        Parameters
        ----------
        sample_weight : array-like of shape (n_samples,)
            Where rows are drawn, their probabilities are in proportion to the weights. Otherwise
            the weights act within each member. A row of weight 0 is dropped.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        valid.check_parameters(self, self._valid)
        if self.oob_score and not self.bootstrap:
            raise ValueError("oob_score needs bootstrap=True.")
        numbers, seed = self._resume()
        with Progress(self) as progress:
            template = self._make_template()
            is_warm = bool(self._member_batches)
            X, y, sample_weight = self._read_training_rows(X, y, sample_weight, is_warm)
            backend = self._choose_backend(X, template)
            with backend.active():
                data = self._read_as_before(backend, X, y, sample_weight)
                backend = self._for_trees(backend, data, len(numbers))
                del y, sample_weight
                by_class = isinstance(self.bootstrap, str) or self._balances_each_tree
                steps = bool(self.oob_score), self._merges_copies, self.max_bins == "auto"
                data = within_limit(backend, data, self._encoding, self._outputs, by_class, *steps)
                data, duplicates = self._encode_and_deduplicate(backend, data, template)
                rows = row_sample(backend, data, duplicates, seed, self.bootstrap, self.max_samples)
                columns = self._column_sample(seed)
                if numbers:
                    origin = data.kept_on_host(), backend.name, self._encoding
                    batch = MemberBatch(numbers, template, rows, columns, *origin)
                    self._fit_batch(backend, data, batch, progress)
                    self._note_device(X.device_name(backend))
                self._score_out_of_bag(backend, data, duplicates)
        return self

    def _encode_and_deduplicate(
        self, backend: Backend, data: Dataset, template: EstimatorLike
    ) -> tuple[Dataset, Duplicates | None]:
        """Both may need the copies among the rows, which are searched for once."""
        copies = cache(partial(copies_in, data))
        duplicates = find_duplicates(backend, data, copies()) if self._merges_copies else None
        data = self._encode_categories(backend, data, "forest", copies, constraints_of(template))
        return data, duplicates

    def _read_as_before(
        self, backend: Backend, X: Features, y: ArrayLike, sample_weight: ArrayLike
    ) -> Dataset:
        targets = self._target_description() if self._member_batches else None
        data = self._read(backend, X, y, sample_weight)
        if targets not in (None, self._target_description()):
            raise ValueError("warm_start needs y to have the outputs and classes it had before.")
        return data

    def _make_template(self) -> EstimatorLike:
        """The unfitted estimator that describes a member."""
        raise NotImplementedError

    def _choose_backend(self, X: Features, template: EstimatorLike) -> Backend:
        return X.choose_backend(self.device, self.n_jobs)

    def _target_description(self) -> tuple[int, list[list[Hashable]]]:
        classes = self._classes_by_output() if self._outputs.n_classes else []
        return self.n_outputs_, [labels.tolist() for labels in classes]

    def _column_sample(self, seed: int) -> ColumnSample:
        return ColumnSample.whole(seed, self.n_features_in_)

    def _fit_batch(
        self, backend: Backend, data: Dataset, batch: MemberBatch, progress: Progress
    ) -> None:
        # As in scikit-learn, the members know the classes by their indices.
        indices = [np.arange(len(classes)) for classes in data.classes]
        grown = self._grow(backend, data, batch, progress)
        self._keep_trees(grown, batch, progress, indices, votes=self.voting == "hard")

    @property
    def _merges_copies(self) -> bool:
        return bool(self.bootstrap)

    @property
    def _balances_each_tree(self) -> bool:
        return False

    def _grow(
        self, backend: Backend, data: Dataset, batch: MemberBatch, progress: Progress
    ) -> Iterator[Trees]:
        bins = batch.template._bins(backend, data)
        n_samples = self._n_leaf_samples if self.n_outputs_ == 1 else 0
        targets = data.without_features()._replace(kept=None)
        prepare = partial(_prepare, targets, bins, batch, n_samples, self._balances_each_tree)
        batches = progress.batches(batch.numbers, count_threads(self.n_jobs))
        return data.features.grow_trees(backend, bins, prepare, batch.numbers, batches)

    def _score_out_of_bag(
        self, backend: Backend, data: Dataset, duplicates: Duplicates | None
    ) -> None:
        for name in OUT_OF_BAG:
            self.__dict__.pop(name, None)
        if not self.oob_score:
            return
        if any(batch.rows.n_rows != data.n_rows for batch in self._member_batches):
            raise ValueError("oob_score needs every fit under warm_start to have the same rows.")
        metric = self.oob_score if callable(self.oob_score) else None
        counts = self._counts_by_member(backend)
        if duplicates is not None:  # duplicates are out of bag together
            rows = backend.from_host(duplicates.first)
            counts = (backend.xp.take(drawn, rows) for drawn in counts)
        result = score_out_of_bag(backend, data, self._outputs, self._members, counts, metric)
        self.oob_score_, self.oob_scores_ = result.score, result.curve
        name = "oob_decision_function_" if data.classes else "oob_prediction_"
        setattr(self, name, result.predictions)

    def _counts_by_member(self, backend: Backend) -> Iterator[Array]:
        for batch in self._member_batches:
            sampler = RowSampler(backend, batch.rows)
            for number in batch.numbers:
                yield sampler.counts(range(number, number + 1))[0, :]


def _prepare(
    data: Dataset,
    bins: Bins,
    batch: MemberBatch,
    n_samples: int,
    balances: bool,
    backend: Backend,
    X: Matrix,
) -> Callable[[range], Iterable[Trees]]:
    """Set up a grower. `data` has no features, and need not be on the backend's device yet."""
    tree, sample = batch.template, batch.rows
    data = data.on(backend)._replace(features=as_features(X))
    weights = data.weights if sample.is_whole else Weights()
    if tree.class_weight is not None:
        product = weights.times(member_factors(backend, data, tree.class_weight))
        weights = read_weights(product, "class_weight", sample.n_rows, backend)[0]
    by_row = RowWeights.of(backend, weights, sample.n_rows)
    n_draws = sample.n_draws if sample.replace else None
    statistics = tree._statistics(backend, data, by_row, n_draws, n_samples)
    grower = tree._grower(backend, data, statistics, batch.columns, len(batch.numbers), bins)
    sampler = RowSampler(backend, sample)

    def counts(trees: range) -> Array:
        drawn = sampler.counts(trees)
        return _balance(backend, data, drawn) if balances else drawn

    def grow(trees: range) -> Iterator[Trees]:
        for table in grower.batches(trees, counts):
            if balances:
                table.units[:, 0] = sample.n_draws / table.cover[table.nodes.start[:-1]]
            yield table

    return grow


def _balance(backend: Backend, data: Dataset, counts: Array) -> Array:
    """The counts times whole factors that make each tree's classes weigh the same."""
    xp, labels = backend.xp, to_int(data.y[:, 0])
    totals = backend.to_host(sum_by_key(labels, to_int(counts).T, len(data.classes[0])))
    factors = backend.from_host((CLASS_TOTAL // np.maximum(totals.T, 1)).astype(np.int32))
    return counts * xp.take(factors, labels, axis=1)
