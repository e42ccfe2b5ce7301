"""Liu, Ting and Zhou's isolation forest: random splits cut an anomaly off sooner."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import Bins, ForestWorkspace, RowStatistics
from gpuensemble.backends.rules.elementary import exp, log
from gpuensemble.backends.rules.impurity import VARIANCE
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.base import parameters as valid
from gpuensemble.base import streaming
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.estimator import CATEGORICAL_DOC, all_or_nothing
from gpuensemble.base.progress import DOC as PROGRESS_DOC
from gpuensemble.base.progress import Progress
from gpuensemble.base.streaming import takes_dask
from gpuensemble.data.binning import MAX_BINS, find_bins
from gpuensemble.data.categories.encoder import encode_frequencies
from gpuensemble.data.categories.order import settle_orders
from gpuensemble.data.examples import Examples, take_rows
from gpuensemble.data.weights import Weights, read_weights
from gpuensemble.distributed.forest import Grow, grow_on_few_rows, grow_trees
from gpuensemble.distributed.source import backend_for, device_name
from gpuensemble.forest import parameters
from gpuensemble.forest.ensemble import Ensemble
from gpuensemble.forest.members import MemberBatch
from gpuensemble.forest.memory import within_limit
from gpuensemble.forest.trees import DecisionTreeRegressor
from gpuensemble.model.forest_table import ForestTable, Leaves
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.structure import depths, levels_of
from gpuensemble.tree.forest_grower import Grower
from gpuensemble.tree.sampling import ColumnSample, Draws, RowSample, count_rows
from gpuensemble.tree.statistics import LN_2, Ends

AUTO_SAMPLES = 256
# Trees are binned together up to about this many rows, whose tables stay in a core's cache.
GROUP_ROWS = 6400


class IsolationForest(OutlierMixin, Ensemble):
    __doc__ = f"""Anomaly detection by how soon random splits isolate a row.

    The parameters and attributes are scikit-learn's, but for those below. Each of `estimators_`
    predicts the length of a row's path.

    Parameters
    ----------
    n_jobs : int or None, default=None
        None and -1 take all the cores that the process may use.
    {CATEGORICAL_DOC} Each level stands as its share of the rows.{PROGRESS_DOC}
    {parameters.BINS_DOC.replace("default=256", "default=65535")}
    {parameters.DEVICE_DOC}
    {streaming.DOC}
    """

    _valid = parameters.ENSEMBLE | {
        "max_samples": valid.one_of("auto") | parameters.COUNT_OR_SHARE,
        "max_features": parameters.COUNT_OR_SHARE,
        "max_bins": valid.integer(2, MAX_BINS),
        "contamination": valid.one_of("auto") | valid.number("(]", 0, 0.5),
    }
    _outputs = Outputs(1)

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
        random_state: Any = None,
        verbose: int = 0,
        callbacks: Any = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        categorical_features: Any = None,
        max_bins: int = MAX_BINS,
        device: str = "auto",
        memory_limit: float | str | None = None,
        temp_folder: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    @property
    def _is_multi_output(self) -> bool:
        return False

    @all_or_nothing
    @takes_dask
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Grow the trees. Weights are the rows' chances of being drawn, and y is not used."""
        valid.check_parameters(self, self._valid)
        numbers, seed = self._resume()
        progress = Progress(self)
        X, _, sample_weight = self._read_training_rows(
            X, None, sample_weight, bool(self._member_batches)
        )
        backend = backend_for(self.device, X, self.n_jobs)
        with progress, backend.active():
            weights, kept = read_weights(sample_weight, "sample_weight", X.shape[0], backend)
            data = Examples(take_rows(backend, X, kept), None, weights, [], None, X.shape[0])
            data = within_limit(backend, data, self._outputs, by_class=False, out_of_bag=False)
            encoding = settle_orders(backend, data, self._encoding)
            X, self._encoding = data.X, encode_frequencies(backend, data, encoding)
            if numbers:
                lot = self._plan(backend, X, weights, kept, numbers, seed)
                batches = map(_with_path_lengths, _grow(backend, X, weights, lot, progress))
                self._keep_trees(batches, lot, progress, [])
                self._note_device(device_name(backend, X))
                self.max_samples_ = lot.rows.n_draws
            self.offset_ = -0.5
            if self.contamination != "auto":
                scores = self._normality(backend, self._mean_scores(backend, X))
                self.offset_ = float(np.quantile(backend.to_host(scores), self.contamination))
        return self

    def _plan(
        self,
        backend: Backend,
        X: Array,
        weights: Weights,
        kept: Array | None,
        numbers: range,
        seed: int,
    ) -> MemberBatch:
        n_rows = X.shape[0]
        n_draws = self._count_draws(n_rows)
        tree = DecisionTreeRegressor(
            splitter="random",
            max_features=1,
            max_depth=max(n_draws - 1, 1).bit_length(),
            max_bins=self.max_bins,
        )
        chances, kept = (
            x if x is None else backend.to_host(x) for x in (weights.as_integers(), kept)
        )
        rows = RowSample(seed, n_rows, n_draws, bool(self.bootstrap), chances)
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

    def _normality(self, backend: Backend, path_lengths: Array) -> Array:
        if self.max_samples_ == 1:
            return backend.xp.full_like(path_lengths[0, :], -0.5)
        typical = float(_unfinished_path(np.array(self.max_samples_)))
        return -backend.map(exp, path_lengths[0, :] / typical * -LN_2)

    @by_rows
    def score_samples(self, X: Any) -> Array:
        """The paper's anomaly score, negated: from -1 for an anomaly up to 0."""
        return self._answer(X, self._normality)

    @by_rows
    def decision_function(self, X: Any) -> Array:
        """`score_samples` less `offset_`: negative for an anomaly."""
        return self._answer(X, self._margin)

    @by_rows
    def predict(self, X: Any) -> Array:
        """1 for an ordinary row and -1 for an anomaly, on the device of X."""
        return self._answer(X, lambda *both: 1 - 2 * to_int(self._margin(*both) < 0.0))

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

    def leaves(self, workspace: ForestWorkspace, ends: Ends) -> tuple[np.ndarray, Leaves]:
        n_leaves = len(ends.places)
        return np.arange(n_leaves, dtype=np.int32), Leaves.of(np.zeros((n_leaves, 1)))


def _grow(
    backend: Backend, X: Array, weights: Weights, lot: MemberBatch, progress: Progress
) -> Iterator[ForestTable]:
    draws, sample, max_bins = Draws(backend, lot.rows), lot.rows, int(lot.template.max_bins)
    size = max(GROUP_ROWS // sample.n_draws, 1)
    if max_bins < MAX_BINS or sample.n_draws > MAX_BINS // 2 or sample.n_rows <= GROUP_ROWS:
        bins = find_bins(backend, X, weights, max_bins)
        prepare = partial(_prepare, lot, bins)
        yield from grow_trees(backend, X, bins, prepare, lot.numbers, progress, least=size)
        return
    # Only the drawn rows are binned. Each value has a bin, so the grouping changes no threshold.
    for first in range(0, len(lot.numbers), size):
        group = lot.numbers[first : first + size]
        union, places = np.unique(draws.rows(group), return_inverse=True)
        counts = count_rows(places.reshape(len(group), -1), len(union))
        rows = take_rows(backend, X, backend.from_host(union))
        grow = partial(_grow_group, lot.template, lot.columns, group, counts)
        yield from grow_on_few_rows(backend, rows, grow)


def _prepare(lot: MemberBatch, bins: Bins, backend: Backend, X: Any) -> Grow:
    statistics, growth = _NoTarget(backend, X.shape[0]), lot.template._growth()
    grower = Grower(backend, X, bins, statistics, growth, lot.columns, len(lot.numbers))
    return partial(grower.batches, counts_of=Draws(backend, lot.rows).counts)


def _grow_group(
    tree: DecisionTreeRegressor,
    columns: ColumnSample,
    group: range,
    counts: np.ndarray,
    backend: Backend,
    rows: Array,
) -> list[ForestTable]:
    bins = find_bins(backend, rows, Weights(), int(tree.max_bins))
    statistics = _NoTarget(backend, rows.shape[0])
    grower = Grower(backend, rows, bins, statistics, tree._growth(), columns, len(group))
    return list(grower.batches(group, _among(backend.from_host(counts), group)))


def _among(counts: Array, group: range) -> Callable[[range], Array]:
    return lambda trees: counts[trees.start - group.start : trees.stop - group.start, :]


def _with_path_lengths(table: ForestTable) -> ForestTable:
    is_leaf = table.nodes.feature == LEAF
    depth = depths(levels_of(table.nodes), len(is_leaf))[is_leaf]
    n_rows = table.n_rows[is_leaf]
    table.nodes.value[:, 0] = depth + _unfinished_path(np.arange(n_rows.max() + 1))[n_rows]
    return table


def _unfinished_path(n_rows: np.ndarray) -> np.ndarray:
    """The mean number of further splits that would isolate one of that many rows."""
    others = np.maximum(n_rows - 1.0, 1.0)
    harmonic = log(others) + np.euler_gamma
    length = np.where(n_rows > 2, 2.0 * (harmonic - others / (others + 1.0)), n_rows == 2)
    # Rounded, so that sums over trees are exact: equal rows score -0.5, and are no anomalies.
    return np.rint(length * 2.0**30) / 2.0**30
