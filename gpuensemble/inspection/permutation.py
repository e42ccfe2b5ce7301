"""Breiman's permutation importance."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from gpuensemble.adaboost import AdaBoostRegressor
from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import FREE_BYTES_PER_VALUE, Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.shap import Swaps
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.base import parameters as valid
from gpuensemble.base.averaging import zero_scores
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.data.arrays import as_finite
from gpuensemble.data.frames import warn_if_misaligned
from gpuensemble.forest.bag import BaseBagging
from gpuensemble.inspection.arguments import check_argument
from gpuensemble.inspection.columns import dense_columns, on_own_columns
from gpuensemble.inspection.models import feature_names, tree_sum, trees_of
from gpuensemble.inspection.results import Importances
from gpuensemble.inspection.scores import choose_measure

# Changes of scores that are held at once, unless a single repeat has more.
MOST_CHANGES = 1 << 25
# Out-of-bag counts that are held at once, unless a single tree has more.
MOST_COUNTS = 1 << 24

# A feature, a repeat, and the scores with that feature shuffled.
Shuffled = Iterator[tuple[int, int, Array]]


def permutation_importance(
    model: Any,
    X: Any,
    y: Any,
    *,
    scoring: Any = None,
    n_repeats: int = 5,
    sample_weight: Any = None,
    out_of_bag: bool = False,
    random_state: Any = None,
) -> Importances:
    """How far a model's score falls when the values of one feature are shuffled among the rows.

    The work is done where X is.

    Parameters
    ----------
    model : a fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees
    X, y, sample_weight
        Rows that the model has not seen; with `out_of_bag`, those of its fit, in the same order.
    scoring : str or callable, optional
        A scikit-learn scorer, which gets the predictions on the host. By default `model.score`.
    n_repeats : int, default=5
        The number of shuffles.
    out_of_bag : bool, default=False
        Whether each row is predicted only by the members that did not draw it.
    random_state : int, RandomState, Generator or None, default=None
    """
    check_argument("n_repeats", n_repeats, valid.integer(1))
    check_argument("out_of_bag", out_of_bag, valid.BOOLEAN)
    check_argument("random_state", random_state, valid.RANDOM_STATE)
    trees_of(model)
    if out_of_bag and not (
        isinstance(model, BaseBagging) and any(lot.rows.replace for lot in model._member_batches)
    ):
        raise ValueError("out_of_bag needs a forest or bagging fitted with bootstrap=True.")
    warn_if_misaligned(X, {"y": y, "sample_weight": sample_weight})
    matrix = model._read_features(X)
    backend = backend_of(matrix, model.n_jobs)
    seed = valid.draw_seed(random_state)
    falls = np.zeros((matrix.shape[1], n_repeats))
    with backend.active():
        source: _Sum | _Median
        if out_of_bag:
            source = _OutOfBag(backend, model, matrix)
            sample_weight = source.weigh(sample_weight)
        elif isinstance(model, AdaBoostRegressor):
            source = _Median(backend, model, matrix)
        else:
            source = _Sum(backend, model, matrix)
        measure = choose_measure(backend, model, source.scores, y, sample_weight, scoring)
        unshuffled = measure(source.scores)
        for feature, repeat, scores in source.shuffled(seed, range(n_repeats)):
            falls[feature, repeat] = unshuffled - measure(scores)
    kind = "out-of-bag permutation" if out_of_bag else "permutation"
    return Importances(kind, feature_names(model), falls.mean(axis=1), falls)


def shuffle(backend: Backend, seed: int, repeat: int, n_rows: int) -> Array:
    """A random order of the rows, which is the same on every backend."""
    xp = backend.xp
    keys = draw(draw(seed, repeat), xp.arange(n_rows, device=backend.device))
    return xp.argsort(keys, stable=False)


class _Sum:
    """A sum of trees, of which a shuffle changes only those paths that test its feature."""

    def __init__(self, backend: Backend, model: Any, X: Matrix) -> None:
        self.backend, self.model, self.X, self.trees = backend, model, X, tree_sum(model)
        self.sums, self.divisor = self._start()
        self.scores = self.sums / self.divisor

    def _start(self) -> tuple[Array, Any]:
        if isinstance(self.model, GradientBoosting):
            return self.model._model.raw_scores(self.backend, self.X, None), 1.0
        total_weight = self.model._total_weight(self.trees.table.n_trees)
        return self.trees.of(self.backend, self.X), total_weight

    def _batches(self) -> Iterator[tuple[range, Array | None]]:
        """Trees, and how often they drew each row if that matters."""
        yield range(self.trees.table.n_trees), None

    def shuffled(self, seed: int, repeats: range) -> Shuffled:
        backend, xp, n_rows = self.backend, self.backend.xp, self.X.shape[0]
        nodes, features = on_own_columns(self.trees.table.nodes)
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
            for place, column in np.ndindex(shape[:2]):
                sums = self.sums + changes[place, column, ...]
                yield int(features[column]), some[place], sums / self.divisor


class _OutOfBag(_Sum):
    """The mean of the trees that did not draw a row."""

    def _start(self) -> tuple[Array, Any]:
        backend, model, xp, n_rows = self.backend, self.model, self.backend.xp, self.X.shape[0]
        for lot in model._member_batches:
            if n_rows != lot.rows.n_rows if lot.kept is None else n_rows <= lot.kept[-1]:
                raise ValueError(
                    f"out_of_bag needs the rows that the model was fitted to; X has {n_rows:,}."
                )
        sums = zero_scores(backend, len(self.trees.baseline), n_rows)
        self.n_answers = zero_scores(backend, 1, n_rows)[0, :]
        for tree, counts in enumerate(self._counts()):
            scores = xp.zeros_like(sums)
            model._members.add(backend, self.X, scores, tree, tree + 1)
            sums += xp.where(counts == 0, scores, 0.0)
            self.n_answers += to_float(counts == 0)
        if not xp.any(self.n_answers > 0.0):
            raise ValueError("No row was ever out of bag. Fit more trees, or to more rows.")
        return sums, xp.maximum(self.n_answers, 1.0)

    def weigh(self, sample_weight: Any) -> Any:
        """A row that was never out of bag is left out."""
        if self.backend.xp.all(is_answered := self.n_answers > 0.0):
            return sample_weight
        if sample_weight is None:
            return to_float(is_answered)
        weights = as_finite(sample_weight, "sample_weight", self.X.shape[0], self.backend)
        return weights * to_float(is_answered)

    def _counts(self) -> Iterator[Array]:
        """By tree. A row that the fit dropped for its weight of 0 counts as drawn."""
        backend, xp = self.backend, self.backend.xp
        by_member = self.model._counts_by_member(backend)
        for lot in self.model._member_batches:
            place = np.full(self.X.shape[0], lot.rows.n_rows)
            place[slice(None) if lot.kept is None else lot.kept] = np.arange(lot.rows.n_rows)
            place = backend.from_host(place)
            for counts in islice(by_member, len(lot.numbers)):
                yield xp.take(xp.concat([counts, xp.ones_like(counts[:1])]), place)

    def _batches(self) -> Iterator[tuple[range, Array | None]]:
        counts, size = self._counts(), max(MOST_COUNTS // self.X.shape[0], 1)
        for first in range(0, self.trees.table.n_trees, size):
            batch = list(islice(counts, size))
            yield range(first, first + len(batch)), self.backend.xp.stack(batch)


class _Median:
    """AdaBoost's median of trees, which has to be predicted anew."""

    def __init__(self, backend: Backend, model: Any, X: Matrix) -> None:
        self.backend, self.model = backend, model
        self.X = dense_columns(backend, X, np.arange(X.shape[1]))
        self.scores = model._mean_scores(backend, self.X)

    def shuffled(self, seed: int, repeats: range) -> Shuffled:
        backend, X, xp = self.backend, self.X, self.backend.xp
        features = on_own_columns(trees_of(self.model).nodes)[1].tolist()
        for repeat in repeats:
            donors = shuffle(backend, seed, repeat, X.shape[0])
            for feature in features:
                own = xp.asarray(X[:, feature], copy=True)
                X[:, feature] = xp.take(own, donors)
                yield feature, repeat, self.model._mean_scores(backend, X)
                X[:, feature] = own
