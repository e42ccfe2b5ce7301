"""Liu, Ting and Zhou's isolation forest: random splits cut an anomaly off sooner."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from gpuensemble.aliases import Array, ArrayLike, Seed, TableLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import Bins, ForestWorkspace, RowStatistics
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.rules.elementary import exp, log
from gpuensemble.backends.rules.impurity import VARIANCE
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import zero_scores
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.base.parameters import CategoricalFeatures
from gpuensemble.base.progress import Callbacks, Progress
from gpuensemble.base.streaming import takes_dask
from gpuensemble.data.binning import MAX_BINS, find_bins
from gpuensemble.data.categories.encoder import encode_frequencies
from gpuensemble.data.categories.order import settle_orders
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.matrix import Features
from gpuensemble.data.weights import Weights
from gpuensemble.forest import parameters
from gpuensemble.forest.ensemble import BaseEnsemble
from gpuensemble.forest.members import MemberBatch
from gpuensemble.forest.memory import within_limit
from gpuensemble.forest.trees import DecisionTreeRegressor
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.links import EXP
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.structure import depths, layers_of
from gpuensemble.model.trees import Leaves, Trees
from gpuensemble.tree.forest_grower import ForestGrower
from gpuensemble.tree.sampling import ColumnSample, RowSample, RowSampler, count_rows
from gpuensemble.tree.statistics import LN_2, GrownLeaves

AUTO_SAMPLES = 256
# Trees are binned together up to about this many rows, whose tables stay in a core's cache.
GROUP_ROWS = 6400


@document(parameters.TREE_DOC, parameters.ENSEMBLE_DOC)
class IsolationForest(OutlierMixin, BaseEnsemble):
    """Anomaly detection by how soon random splits isolate a row.

    Each of `estimators_` predicts the length of a row's path. A category is encoded as its
    frequency.

    Parameters
    ----------
    max_samples : int, float or "auto"
        The rows drawn for each tree: a count, or a fraction. "auto" is 256, or all if fewer.
    contamination : float or "auto"
        The fraction of the training rows to call anomalies, up to 0.5. "auto" puts the threshold
        at a score of -0.5.
    max_features : int or float
        The features drawn for each tree: a count, or a fraction.
    max_bins : int
        Bins per feature, from 2 to 65,535. A feature with no more values is split exactly.

    Attributes
    ----------
    max_samples_ : int
        The number of rows that each tree drew.
    offset_ : float
        The threshold: `decision_function` is `score_samples` less this.

    Examples
    --------
    >>> from gpuensemble import IsolationForest
    >>> X = [[-1.1], [0.3], [0.5], [0.4], [100.0]]
    >>> IsolationForest(n_estimators=10, random_state=0).fit(X).predict([[0.4], [90.0]])
    array([ 1, -1])
    """

    _valid = parameters.ENSEMBLE | {
        "max_samples": valid.one_of("auto") | parameters.COUNT_OR_FRACTION,
        "max_features": parameters.COUNT_OR_FRACTION,
        "max_bins": valid.integer(2, MAX_BINS),
        "contamination": valid.one_of("auto") | valid.number("(]", 0, 0.5),
    }
    _outputs, _is_multi_output = Outputs(1), False

    max_bins: int
    max_samples: Any
    max_features: float
    contamination: Any

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        max_samples: float | str = "auto",
        contamination: float | str = "auto",
        max_features: float = 1.0,
        bootstrap: bool = False,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
        callbacks: Callbacks = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        categorical_features: CategoricalFeatures = None,
        handle_unknown: str = "missing",
        max_bins: int = MAX_BINS,
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: str | PathLike[str] | None = None,
    ) -> None:
        self._keep_parameters(locals())

    @document()
    @all_or_nothing
    @takes_dask
    def fit(
        self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Grow the trees. If that fails, the estimator stays as it was.

        Parameters
        ----------
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,)
            Rows are drawn with probabilities in proportion to their weights.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        valid.check_parameters(self, self._valid)
        numbers, seed = self._resume()
        progress = Progress(self)
        is_warm = bool(self._member_batches)
        X, _, sample_weight = self._read_training_rows(X, None, sample_weight, is_warm)
        backend = X.choose_backend(self.device, self.n_jobs)
        with progress, backend.active():
            backend = X.for_work(backend, "forest", len(numbers))
            data = read_dataset(backend, X, None, sample_weight)
            data = within_limit(backend, data, self._encoding, self._outputs)
            encoding = settle_orders(backend, data, self._encoding)
            X, self._encoding = data.features, encode_frequencies(backend, data, encoding)
            if numbers:
                batch = self._plan(backend, data, numbers, seed)
                grown = map(with_path_lengths, _grow(backend, X, data.weights, batch, progress))
                self._keep_trees(grown, batch, progress, [])
                self._note_device(X.device_name(backend))
                self.max_samples_ = batch.rows.n_draws
            self.offset_ = -0.5
            if self.contamination != "auto":
                total, trees = zero_scores(backend, 1, data.n_rows), range(len(self._members))
                X.add_scores(backend, self._members.add, total, trees)
                scores = self._normality(backend, total / float(len(trees)))
                self.offset_ = float(np.quantile(backend.to_host(scores), self.contamination))
        return self

    def _plan(self, backend: Backend, data: Dataset, numbers: range, seed: int) -> MemberBatch:
        n_rows, n_draws = data.n_rows, self._count_draws(data.n_rows)
        tree = DecisionTreeRegressor(
            splitter="random",
            max_features=1,
            max_depth=max(n_draws - 1, 1).bit_length(),
            max_bins=self.max_bins,
        )
        if (weights := data.weights.as_integers()) is not None:
            weights = backend.to_host(weights)
        rows = RowSample(seed, n_rows, n_draws, bool(self.bootstrap), weights)
        kept = data.kept_on_host()
        columns = self._choose_columns(seed, self.max_features, replace=False)
        return MemberBatch(numbers, tree, rows, columns, kept, backend.name, self._encoding)

    def _count_draws(self, n_rows: int) -> int:
        if self.max_samples == "auto":
            return min(AUTO_SAMPLES, n_rows)
        if not valid.is_integer(self.max_samples):
            return max(int(self.max_samples * n_rows), 1)
        if self.max_samples > n_rows:
            message = f"max_samples={self.max_samples} is more than X has; using all {n_rows} rows."
            warnings.warn(message, stacklevel=2)
        return min(int(self.max_samples), n_rows)

    def _describe(self, n_outputs: int, classes: object) -> None:
        """There is no target."""

    @property
    def tree_ensemble_(self) -> TreeEnsemble:
        """The fitted trees. They sum to a path's length, and predict `-score_samples`."""
        ensemble = super().tree_ensemble_
        typical = float(average_path_length(np.array(self.max_samples_))) or 1.0
        return replace(ensemble, link=replace(EXP, scale=-LN_2 / typical), names=["path length"])

    def _normality(self, backend: Backend, path_lengths: Array) -> Array:
        if self.max_samples_ == 1:
            return backend.xp.full_like(path_lengths[0, :], -0.5)
        typical = float(average_path_length(np.array(self.max_samples_)))
        return -backend.map(exp, path_lengths[0, :] / typical * -LN_2)

    @document()
    @by_rows
    def score_samples(self, X: TableLike) -> Array:
        """Compute the anomaly score of Liu, Ting and Zhou, negated.

        Returns
        -------
        scores : array of shape (n_samples,)
            From -1 for an anomaly up to 0, on the device of X.
        """
        return self._predict_with(X, self._normality)

    @document()
    @by_rows
    def decision_function(self, X: TableLike) -> Array:
        """Compute `score_samples` less `offset_`.

        Returns
        -------
        scores : array of shape (n_samples,)
            Negative for an anomaly, on the device of X.
        """
        return self._predict_with(X, self._margin)

    @document()
    @by_rows
    def predict(self, X: TableLike) -> Array:
        """Predict which rows are anomalies.

        Returns
        -------
        is_inlier : array of shape (n_samples,)
            1 for an ordinary row and -1 for an anomaly, on the device of X.
        """
        return self._predict_with(X, lambda *both: 1 - 2 * to_int(self._margin(*both) < 0.0))

    def _margin(self, backend: Backend, path_lengths: Array) -> Array:
        return self._normality(backend, path_lengths) - self.offset_


class _NoTarget:
    """Statistics under which no two rows agree and no split gains anything."""

    n_channels, criterion, outputs = 1, VARIANCE, Outputs(1)
    weight_unit = impurity_unit = 1.0
    extra = None

    def __init__(self, backend: Backend, n_rows: int) -> None:
        xp = backend.xp
        number = xp.arange(n_rows, device=backend.device)[:, None]
        channels, ones = xp.zeros_like(number, dtype=xp.int32), xp.ones_like(number[:, 0])
        self.rows = RowStatistics(ones, channels, xp.zeros_like(number), to_float(number))

    def leaves(self, workspace: ForestWorkspace, grown: GrownLeaves) -> tuple[np.ndarray, Leaves]:
        n_leaves = len(grown.nodes)
        return np.arange(n_leaves, dtype=np.int32), Leaves.of(np.zeros((n_leaves, 1)))


def _grow(
    backend: Backend, X: Features, weights: Weights, batch: MemberBatch, progress: Progress
) -> Iterator[Trees]:
    sample, max_bins = batch.rows, int(batch.template.max_bins)
    sampler = RowSampler(backend, sample)
    size = max(GROUP_ROWS // sample.n_draws, 1)
    if max_bins < MAX_BINS or sample.n_draws > MAX_BINS // 2 or sample.n_rows <= GROUP_ROWS:
        bins = find_bins(backend, X, weights, max_bins)
        prepare = partial(_prepare, batch, bins)
        batches = progress.batches(batch.numbers, size)
        yield from X.grow_trees(backend, bins, prepare, batch.numbers, batches)
        return
    # Only the drawn rows are binned. Each value has a bin, so the grouping changes no threshold.
    for first in range(0, len(batch.numbers), size):
        group = batch.numbers[first : first + size]
        union, inverse = np.unique(sampler.rows(group), return_inverse=True)
        counts = count_rows(inverse.reshape(len(group), -1), len(union))
        grow = partial(_grow_group, batch.template, batch.columns, group, counts)
        yield from X.take(backend, backend.from_host(union)).run(backend, grow)


def _prepare(
    batch: MemberBatch, bins: Bins, backend: Backend, X: Matrix
) -> Callable[[range], Iterable[Trees]]:
    statistics, params = _NoTarget(backend, X.shape[0]), batch.template._parameters()
    grower = ForestGrower(backend, X, bins, statistics, params, batch.columns, len(batch.numbers))
    return partial(grower.batches, counts_of=RowSampler(backend, batch.rows).counts)


def _grow_group(
    tree: DecisionTreeRegressor,
    columns: ColumnSample,
    group: range,
    counts: np.ndarray,
    backend: Backend,
    rows: Array,
) -> list[Trees]:
    bins = find_bins(backend, rows, Weights(), int(tree.max_bins))
    statistics = _NoTarget(backend, rows.shape[0])
    grower = ForestGrower(backend, rows, bins, statistics, tree._parameters(), columns, len(group))
    drawn = backend.from_host(counts)

    def counts_of(trees: range) -> Array:
        return drawn[trees.start - group.start : trees.stop - group.start, :]

    return list(grower.batches(group, counts_of))


def with_path_lengths(table: Trees) -> Trees:
    is_leaf = table.nodes.feature == LEAF
    depth = depths(layers_of(table.nodes), len(is_leaf))[is_leaf]
    n_rows = table.n_rows[is_leaf]
    table.nodes.value[:, 0] = depth + average_path_length(np.arange(n_rows.max() + 1))[n_rows]
    return table


def average_path_length(n_rows: np.ndarray) -> np.ndarray:
    """The mean number of further splits that would isolate one of that many rows."""
    others = np.maximum(n_rows - 1.0, 1.0)
    harmonic = log(others) + np.euler_gamma
    length = np.where(n_rows > 2, 2.0 * (harmonic - others / (others + 1.0)), n_rows == 2)
    # Rounded, so that sums over trees are exact: equal rows score -0.5, and are no anomalies.
    return np.rint(length * 2.0**30) / 2.0**30
