"""Breiman's permutation importance."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, Seed, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import FREE_BYTES_PER_VALUE, Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.shap import Swaps
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.base import parameters as valid
from gpuensemble.base import prediction
from gpuensemble.base.averaging import zero_scores
from gpuensemble.base.parameters import check_argument
from gpuensemble.data.arrays import as_finite
from gpuensemble.data.frames import warn_if_misaligned
from gpuensemble.forest.bag import BaseBagging
from gpuensemble.forest.members import MemberBatch
from gpuensemble.inspection.columns import dense_columns, on_own_columns
from gpuensemble.inspection.models import ensemble_of
from gpuensemble.inspection.results import Importances
from gpuensemble.inspection.scores import Scoring, choose_measure
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.tree.sampling import RowSampler

# Changes of scores that are held at once, unless a single repeat has more.
MOST_CHANGES = 1 << 25
# Out-of-bag counts that are held at once, unless a single tree has more.
MOST_COUNTS = 1 << 24

# A feature, a repeat, and the scores with that feature shuffled.
Shuffled = Iterator[tuple[int, int, Array]]


def permutation_importance(
    model: EstimatorLike,
    X: TableLike,
    y: ArrayLike,
    *,
    scoring: Scoring = None,
    n_repeats: int = 5,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    out_of_bag: bool = False,
    random_state: Seed = None,
) -> Importances:
    """Measure how far a model's score falls when one feature's values are shuffled.

    The work is done where X is.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        Rows that the model has not seen; with `out_of_bag`, those of its fit, in the same order.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        Their targets.
    scoring : str or callable, default=None
        A scikit-learn scorer, which gets the predictions on the host. By default `model.score`.
        For a ranker, one of its metrics, such as "ndcg@5".
    n_repeats : int, default=5
        The number of shuffles.
    sample_weight : array-like of shape (n_samples,), default=None
        The rows' weights in the score.
    groups : array-like of shape (n_samples,), default=None
        The rows' query ids, which a ranker needs.
    out_of_bag : bool, default=False
        Whether each row is predicted only by the members that did not draw it.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the shuffles.

    Returns
    -------
    importances : Importances
        The mean fall by feature, and each shuffle's in `repeats`.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, inspection
    >>> X, y = [[0, 5], [1, 5]], [1, 3]
    >>> model = DecisionTreeRegressor().fit(X, y)
    >>> inspection.permutation_importance(model, X, y, random_state=0).ranking()[-1]
    ('x1', 0.0)
    """
    check_argument("n_repeats", n_repeats, valid.integer(1))
    check_argument("out_of_bag", out_of_bag, valid.BOOLEAN)
    check_argument("random_state", random_state, valid.RANDOM_STATE)
    ensemble = ensemble_of(model)
    if out_of_bag and not (
        isinstance(model, BaseBagging) and any(batch.rows.replace for batch in model.state_[1])
    ):
        raise ValueError("out_of_bag needs a forest or bagging fitted with bootstrap=True.")
    warn_if_misaligned(X, {"y": y, "sample_weight": sample_weight, "groups": groups})
    matrix = prediction.read(model, X)
    backend = backend_of(matrix, model.n_jobs)
    seed = valid.draw_seed(random_state)
    falls = np.zeros((matrix.shape[1], n_repeats))
    with backend.active():
        source: _Sum | _Median
        if out_of_bag:
            source = _OutOfBag(backend, ensemble, matrix, model.state_[1])
            sample_weight = source.weigh(sample_weight)
        elif ensemble.is_median:
            source = _Median(backend, model, matrix)
        else:
            source = _Sum(backend, ensemble, matrix)
        measure = choose_measure(backend, model, source.scores, y, sample_weight, scoring, groups)
        unshuffled = measure(source.scores)
        for feature, repeat, scores in source.shuffled(seed, range(n_repeats)):
            falls[feature, repeat] = unshuffled - measure(scores)
    kind = "out-of-bag permutation" if out_of_bag else "permutation"
    return Importances(kind, ensemble.columns.feature_names, falls.mean(axis=1), falls)


def shuffle(backend: Backend, seed: int, repeat: int, n_rows: int) -> Array:
    """A random order of the rows, which is the same on every backend."""
    xp = backend.xp
    keys = draw(draw(seed, repeat), xp.arange(n_rows, device=backend.device))
    return xp.argsort(keys, stable=False)


class _Sum:
    """A sum of trees, of which a shuffle changes only those paths that test its feature."""

    def __init__(self, backend: Backend, ensemble: TreeEnsemble, X: Matrix) -> None:
        self.backend, self.trees, self.X = backend, ensemble.trees, X
        self.sums, self.divisor = self._start(ensemble)
        self.scores = self.sums / self.divisor

    def _start(self, ensemble: TreeEnsemble) -> tuple[Array, Array]:
        start = ensemble.baseline if self.trees.is_boosted else None
        return ensemble.sum_of_trees(self.backend, self.X, start), ensemble.total_weight

    def _batches(self) -> Iterator[tuple[range, Array | None]]:
        """Trees, and how often they drew each row if that matters."""
        yield range(self.trees.n_trees), None

    def shuffled(self, seed: int, repeats: range) -> Shuffled:
        backend, xp, n_rows = self.backend, self.backend.xp, self.X.shape[0]
        nodes, features = on_own_columns(self.trees.nodes)
        columns = dense_columns(backend, self.X, features)
        most_changes = min(MOST_CHANGES, backend.free_bytes() // FREE_BYTES_PER_VALUE)
        size = max(most_changes // (len(features) * self.sums.size), 1)
        for first in range(0, len(repeats), size):
            some = repeats[first : first + size]
            donors = xp.stack([shuffle(backend, seed, repeat, n_rows) for repeat in some])
            shape = len(some), len(features), *self.sums.shape
            changes = xp.zeros(shape, dtype=xp.float64, device=backend.device)
            for trees, counts in self._batches():
                backend.explainer().add_changes(
                    nodes, Swaps(columns, donors, changes), trees, counts
                )
            for position, column in np.ndindex(shape[:2]):
                sums = self.sums + changes[position, column, ...]
                yield int(features[column]), some[position], sums / self.divisor


class _OutOfBag(_Sum):
    """The mean of the trees that did not draw a row."""

    def __init__(
        self, backend: Backend, ensemble: TreeEnsemble, X: Matrix, batches: list[MemberBatch]
    ) -> None:
        self.batches = batches
        super().__init__(backend, ensemble, X)

    def _start(self, ensemble: TreeEnsemble) -> tuple[Array, Array]:
        backend, xp, n_rows = self.backend, self.backend.xp, self.X.shape[0]
        for batch in self.batches:
            if n_rows != batch.rows.n_rows if batch.kept is None else n_rows <= batch.kept[-1]:
                raise ValueError(
                    f"out_of_bag needs the rows that the model was fitted to; X has {n_rows:,}."
                )
        sums = zero_scores(backend, ensemble.n_outputs, n_rows)
        self.n_predictions = zero_scores(backend, 1, n_rows)[0, :]
        for tree, counts in enumerate(self._counts()):
            scores = xp.zeros_like(sums)
            self.trees.add(backend, self.X, scores, tree, tree + 1)
            sums += xp.where(counts == 0, scores, 0.0)
            self.n_predictions += to_float(counts == 0)
        if not xp.any(self.n_predictions > 0.0):
            raise ValueError("No row was ever out of bag. Fit more trees, or to more rows.")
        return sums, xp.maximum(self.n_predictions, 1.0)

    def weigh(self, sample_weight: ArrayLike | None) -> ArrayLike | None:
        """A row that was never out of bag is left out."""
        if self.backend.xp.all(is_predicted := self.n_predictions > 0.0):
            return sample_weight
        if sample_weight is None:
            return to_float(is_predicted)
        weights = as_finite(sample_weight, "sample_weight", self.X.shape[0], self.backend)
        return weights * to_float(is_predicted)

    def _counts(self) -> Iterator[Array]:
        """By tree. A row that the fit dropped for its weight of 0 counts as drawn."""
        backend, xp = self.backend, self.backend.xp
        for batch in self.batches:
            position = np.full(self.X.shape[0], batch.rows.n_rows)
            position[slice(None) if batch.kept is None else batch.kept] = np.arange(
                batch.rows.n_rows
            )
            position, sampler = backend.from_host(position), RowSampler(backend, batch.rows)
            for number in batch.numbers:
                counts = sampler.counts(range(number, number + 1))[0, :]
                yield xp.take(xp.concat([counts, xp.ones_like(counts[:1])]), position)

    def _batches(self) -> Iterator[tuple[range, Array | None]]:
        counts, size = self._counts(), max(MOST_COUNTS // self.X.shape[0], 1)
        for first in range(0, self.trees.n_trees, size):
            batch = list(islice(counts, size))
            yield range(first, first + len(batch)), self.backend.xp.stack(batch)


class _Median:
    """AdaBoost's median of trees, which has to be predicted anew."""

    def __init__(self, backend: Backend, model: EstimatorLike, X: Matrix) -> None:
        self.backend, self.model = backend, model
        self.X = dense_columns(backend, X, np.arange(X.shape[1]))
        self.scores = prediction.scores(model, backend, self.X)

    def shuffled(self, seed: int, repeats: range) -> Shuffled:
        backend, X, xp = self.backend, self.X, self.backend.xp
        features = on_own_columns(self.model.tree_ensemble_.trees.nodes)[1].tolist()
        for repeat in repeats:
            donors = shuffle(backend, seed, repeat, X.shape[0])
            for feature in features:
                own = xp.asarray(X[:, feature], copy=True)
                X[:, feature] = xp.take(own, donors)
                yield feature, repeat, prediction.scores(self.model, backend, X)
                X[:, feature] = own
