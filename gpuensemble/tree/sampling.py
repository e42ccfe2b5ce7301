"""The rows and columns of each member of an ensemble: functions of the seed and its number."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import BootstrapSampler
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw, random_index

# What a member's keys are for.
ROWS, ROOT, COLUMNS, ESTIMATOR, FOLDS = range(5)
# With at most one row in this many wanted, skipping repeated draws beats ranking all rows.
SPARSE_RATIO = 8
# A row that a bootstrap draws more often than this, on average, is *frequent*. It would be out of
# bag for fewer than one member in N_FOLDS, so each fold of them is held out of that many.
FREQUENT_DRAWS = 2.3
N_FOLDS = 10
NO_FOLD = -1


def tree_keys(seed: int, trees: range, purpose: int) -> np.ndarray:
    if len(trees) == 1:  # far quicker in Python's integers
        return np.array([draw(draw(seed, trees[0]), purpose)])
    return draw(draw(seed, np.arange(trees.start, trees.stop)), purpose)


class ColumnSample(NamedTuple):
    """How each member's features are drawn."""

    seed: int
    n_features: int
    n_chosen: int
    replace: bool = False

    @classmethod
    def whole(cls, seed: int, n_features: int) -> "ColumnSample":
        return cls(seed, n_features, n_features)

    def of(self, trees: range) -> np.ndarray:
        """Each tree's features, ascending: int64 (n_trees, n_chosen)."""
        features = np.arange(self.n_features)
        if self.n_chosen == self.n_features and not self.replace:
            return features[None].repeat(len(trees), axis=0)
        keys = tree_keys(self.seed, trees, COLUMNS)[:, None]
        if self.replace:
            return np.sort(random_index(keys, features[: self.n_chosen], self.n_features))
        return np.sort(np.argpartition(draw(keys, features), self.n_chosen)[:, : self.n_chosen])


class RowSample(NamedTuple):
    """How each member's rows are drawn. It is on the host, so that a model can redraw them."""

    seed: int
    n_rows: int
    n_draws: int
    replace: bool
    weights: np.ndarray | None = None  # int64; None if they are equal
    order: np.ndarray | None = None  # as in `BootstrapSampler`
    strata: np.ndarray | None = None  # as in `BootstrapSampler`; None for a single one
    holds_out: bool = False  # whether a bootstrap holds out its frequent rows, a fold a member

    @classmethod
    def whole(cls, n_rows: int) -> "RowSample":
        return cls(0, n_rows, n_rows, replace=False)

    @property
    def is_whole(self) -> bool:
        """Whether every member has every row once."""
        return self.n_draws == self.n_rows and not self.replace

    def by_class(self, labels: np.ndarray, balanced: bool, n_draws: int | None) -> "RowSample":
        """Draw from each class apart: in proportion but at least one, or equally many.

        Without `n_draws`, a balanced sample has as many of each class as the rarest has rows.
        """
        order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
        sizes = sizes[sizes > 0]
        totals = sizes
        if self.weights is not None:
            totals = np.add.reduceat(self.weights[order], np.cumsum(sizes) - sizes)
        ends = np.cumsum(totals)
        if balanced:
            if self.weights is not None:  # a row of weight 0 is a copy
                sizes = np.add.reduceat(self.weights[order] > 0, np.cumsum(sizes) - sizes)
            draws = np.full(len(sizes), sizes.min() if n_draws is None else n_draws // len(sizes))
        else:
            draws = np.diff(np.rint(ends / ends[-1] * self.n_draws).astype(np.int64), prepend=0)
        draws = np.maximum(draws, 1)
        strata = np.stack([ends - totals, ends, draws], axis=1)
        return self._replace(n_draws=int(draws.sum()), order=order, strata=strata)


class _Bootstrap:
    """Draws with replacement. Member m holds out fold m % N_FOLDS of any frequent rows."""

    def __init__(self, backend: Backend, sample: RowSample) -> None:
        self._backend, self._folds = backend, None
        weights, order, strata = sample.weights, sample.order, sample.strata
        if weights is not None and order is not None:
            weights = weights[order]
        ends = None if weights is None else np.cumsum(weights)
        if strata is None:
            strata = np.array([[0, sample.n_rows if ends is None else ends[-1], sample.n_draws]])
        if sample.holds_out:
            # Where each stratum begins and ends among the rows.
            bounds = strata[:, :2] if ends is None else ends.searchsorted(strata[:, :2], "right")
            weights = np.ones(sample.n_rows, np.int64) if weights is None else weights
            self._assign_folds(sample.seed, weights, strata, bounds)
        ends = ends if self._folds is None else None  # each fold has its own
        order, ends = (None if x is None else backend.from_host(x) for x in (order, ends))
        self._sampler = BootstrapSampler(sample.n_rows, order, ends, strata)

    def _assign_folds(
        self, seed: int, weights: np.ndarray, strata: np.ndarray, bounds: np.ndarray
    ) -> None:
        folds, key = np.full(len(weights), NO_FOLD, dtype=np.int8), draw(seed, FOLDS)
        for (begin, end, n_draws), (first, stop) in zip(strata.tolist(), bounds, strict=True):
            own = weights[first:stop]
            if np.count_nonzero(own) > 1:  # a stratum's only row cannot be spared
                rows = first + np.flatnonzero(own * float(n_draws) > FREQUENT_DRAWS * (end - begin))
                folds[rows[np.argsort(draw(key, rows))]] = np.arange(len(rows)) % N_FOLDS
        if (folds == NO_FOLD).all():
            return
        # A frequent row makes up for its absence in the other members.
        weights = weights * np.where(folds == NO_FOLD, np.int8(N_FOLDS - 1), np.int8(N_FOLDS))
        self._strata = []
        for fold in range(N_FOLDS):
            ends = np.cumulative_sum(weights * (folds != fold), include_initial=True)
            self._strata.append(np.column_stack([ends[bounds], strata[:, 2]]))
        self._weights, self._folds = map(self._backend.from_host, (weights, folds))

    def counts(self, trees: range, keys: np.ndarray) -> Array:
        backend, xp = self._backend, self._backend.xp
        if self._folds is None:
            return backend.count_draws(self._sampler, keys)
        parts = []
        for first, tree in enumerate(trees[:N_FOLDS]):
            ends = xp.cumulative_sum(xp.where(self._folds == tree % N_FOLDS, 0, self._weights))
            sampler = self._sampler._replace(ends=ends, strata=self._strata[tree % N_FOLDS])
            parts.append(backend.count_draws(sampler, keys[first::N_FOLDS]))
        return xp.stack([parts[i % N_FOLDS][i // N_FOLDS, :] for i in range(len(trees))])


class RowSampler:
    """Carries out a `RowSample` on a device."""

    def __init__(self, backend: Backend, sample: RowSample) -> None:
        self.backend, self.sample = backend, sample
        if sample.replace:
            self._bootstrap = _Bootstrap(backend, sample)
        elif sample.weights is not None:
            self._weights = to_float(backend.from_host(sample.weights))

    def counts(self, trees: range) -> Array:
        """How often each tree has each row: int32 (n_trees, n_rows)."""
        backend, sample, xp = self.backend, self.sample, self.backend.xp
        if sample.is_whole:
            return xp.ones((len(trees), sample.n_rows), dtype=xp.int32, device=backend.device)
        keys = tree_keys(sample.seed, trees, ROWS)
        if sample.replace:
            return self._bootstrap.counts(trees, keys)
        if self._is_sparse:
            return backend.from_host(count_rows(self._by_rejection(keys), sample.n_rows))
        return xp.astype(xp.stack([self._by_waiting_time(key) for key in keys.tolist()]), xp.int32)

    def rows(self, trees: range) -> list[np.ndarray]:
        """Each tree's rows on the host, ascending, as often as they were drawn."""
        if self._is_sparse:
            return list(self._by_rejection(tree_keys(self.sample.seed, trees, ROWS)))
        every = np.arange(self.sample.n_rows)
        counts = (self.counts(range(tree, tree + 1))[0, :] for tree in trees)
        return [np.repeat(every, self.backend.to_host(count)) for count in counts]

    @property
    def _is_sparse(self) -> bool:
        sample = self.sample
        is_plain = not sample.replace and sample.weights is None
        return is_plain and sample.n_draws * SPARSE_RATIO <= sample.n_rows

    def _by_rejection(self, keys: np.ndarray) -> np.ndarray:
        """Draw with replacement, and draw again for every repeat: (n_trees, n_draws)."""
        n_rows, wanted = self.sample.n_rows, self.sample.n_draws
        rows = np.sort(random_index(keys[:, None], np.arange(wanted), n_rows))
        while (repeats := rows[:, 1:] == rows[:, :-1]).any():
            keys = draw(keys, DRAW_RANGE - 1)
            tree, position = np.nonzero(repeats)
            rows[tree, position] = random_index(keys[tree], position, n_rows)
            rows.sort()
        return rows

    def _by_waiting_time(self, key: int) -> Array:
        """A mask of the rows with the shortest waiting times, whose rates are the weights."""
        backend, sample, xp = self.backend, self.sample, self.backend.xp
        times = draw(key, xp.arange(sample.n_rows, device=backend.device))
        if sample.weights is not None:
            times = -backend.map(log, (to_float(times) + 0.5) / DRAW_RANGE) / self._weights
        return times <= xp.sort(times, stable=False)[sample.n_draws - 1]


def count_rows(rows: np.ndarray, n_rows: int) -> np.ndarray:
    """How often each tree lists each row, on the host."""
    counts = np.zeros((len(rows), n_rows), dtype=np.int32)
    np.add.at(counts, (np.arange(len(rows))[:, None], rows), np.int32(1))
    return counts


def member_seed(seed: int, member: int, index: int = 0) -> int:
    """A `random_state` for a member, or for its part of that index. C libraries take 31 bits."""
    return int(draw(draw(draw(seed, member), ESTIMATOR), index)) >> 1
