"""From categories to the numbers that trees see.

`effects` finds what each category does to the targets, and `pooling` turns that into at most
255 codes. Trees split them into sets, or at thresholds in the order of the strongest effect.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.splits import LAST_BIN
from gpuensemble.data.categories import pooling
from gpuensemble.data.categories.effects import EffectEstimator, Effects, Statistic, significant
from gpuensemble.data.categories.pooling import FEW_CATEGORIES, CategoryCodes
from gpuensemble.data.categories.random_effects import total
from gpuensemble.data.categories.responses import Responses, of_targets
from gpuensemble.data.categories.sums import Categories
from gpuensemble.data.copies import Copies, copies_in
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import CategoryEncoding, Encoding
from gpuensemble.data.groups import with_groups
from gpuensemble.data.matrix import Features

# Whom the codes are for. A forest splits a column into sets or at thresholds, and a booster can do
# both. A single tree has to reproduce its training rows, so beyond 255 categories it gets ranks.
Purpose = Literal["boosting", "forest", "tree"]

# The share of the strongest effect's variance from which another counts. In a forest, a second
# effect takes the place of thresholds by sets, which fit more noise.
LEAST_VARIANCE = {"boosting": 0.02, "forest": 0.2}
# The rows that a category needs for a code of its own. A forest that has to find several effects by
# sets needs more, also in a shared code, since it ranks only codes that have some rows in the node.
LEAST_ROWS, LEAST_SET_ROWS = 20.0, 100.0
LEAST_POOLS = 24
# Fewer groups than this, such as years, would leave the folds of a category's rows too few.
LEAST_GROUPS = 16
# Below this reliability, the order of categories that saw their own targets is mostly noise.
LEAST_RELIABILITY = 0.4


class ColumnPlan(NamedTuple):
    """What all the training rows decide for a column, and the codes of each hold-out share."""

    statistics: list[Statistic]  # the first orders the codes; with none, they are as they came
    is_native: bool  # as in `CategoryEncoding`
    has_order: bool = True  # whether thresholds are worth trying beside sets
    is_pooled: np.ndarray | None = None  # by category
    most_pools: int = 0

    def codes(self, effects: Effects, n_categories: int) -> CategoryCodes:
        if not self.statistics:
            return CategoryCodes.in_order_of(np.arange(n_categories))
        own = [effects[statistic] for statistic in self.statistics]
        if self.is_pooled is not None:
            return pooling.make_codes(own, self.is_pooled, self.most_pools)
        return CategoryCodes.in_order_of(own[0].means if self.is_native else own[0].predicted())

    def orders(self, effects: Effects, codes: CategoryCodes) -> list[np.ndarray]:
        if not self.has_order:
            return []
        others = (pooling.ranks_by(effects[one], codes) for one in self.statistics[1:])
        return [np.arange(LAST_BIN), *others]


class Coding(NamedTuple):
    encoding: Encoding
    # By feature, for those that are split into sets: each code's rank by each effect whose order
    # is worth trying too. The first is the codes' own order.
    orders: dict[int, list[np.ndarray]]


def encode_categories(
    backend: Backend,
    data: Dataset,
    encoding: Encoding,
    purpose: Purpose,
    copies: Callable[[], Copies | None] | None = None,
) -> tuple[Dataset, Encoding]:
    """Write the codes into the features. `copies` is a cached `copies_in(data)`."""
    if not encoding.categories:
        return data, encoding
    has_many = any(len(known.names) > FEW_CATEGORIES for known in encoding.categories.values())
    rows = data
    if has_many and purpose == "forest":
        rows = with_groups(backend, data, None, copies() if copies else copies_in(data))
    encoder = CategoryEncoder(backend, rows, encoding, of_targets(backend, data), purpose)
    encoding = encoder.encode(data.features).encoding
    is_native = encoding.is_native(data.features.shape[1])
    return data._replace(is_categorical=is_native if is_native.any() else is_native[:0]), encoding


def encode_frequencies(backend: Backend, data: Dataset, encoding: Encoding) -> Encoding:
    """Without targets: a category becomes its share of the rows, as do the missing values."""
    xp, fitted = backend.xp, {}
    for feature, known in encoding.categories.items():
        known, categories = _read_column(backend, data.features, feature, known)
        groups, numbers = xp.astype(categories + 1, xp.int32), known.numbers
        if numbers is None:
            if (weights := data.weights.as_integers()) is None:
                weights = xp.ones_like(categories)
            sizes = backend.group_sums(groups, weights, len(known.names) + 1)
            numbers = np.roll(sizes / sizes.sum(), -1).astype(np.float32)
        values = xp.take(backend.from_host(np.roll(numbers, 1)), groups)
        data.features.set_categorical(backend, feature, values)
        fitted[feature] = replace(known, numbers=numbers)
    return replace(encoding, categories=fitted)


def encode_ordinals(backend: Backend, data: Dataset, encoding: Encoding) -> Encoding:
    """Without targets: a category becomes its index among those of the fit."""
    xp, fitted = backend.xp, {}
    for feature, known in encoding.categories.items():
        known, categories = _read_column(backend, data.features, feature, known)
        values = xp.where(categories < 0, np.nan, xp.astype(categories, xp.float32))
        data.features.set_categorical(backend, feature, values)
        fitted[feature] = replace(known, numbers=CategoryEncoding.ordered(known.names).numbers)
    return replace(encoding, categories=fitted)


class CategoryEncoder:
    """The categorical columns of the training rows. Known categories keep their codes."""

    def __init__(
        self,
        backend: Backend,
        data: Dataset,
        encoding: Encoding,
        responses: Responses,
        purpose: Purpose,
    ) -> None:
        self._backend, self._n_rows, self._columns = backend, data.n_rows, {}
        if data.groups is not None and int(backend.xp.max(data.groups)) < LEAST_GROUPS:
            data = data._replace(groups=None)
        fitted = dict(encoding.categories)
        for feature, known in encoding.categories.items():
            fitted[feature], categories = _read_column(backend, data.features, feature, known)
            # Other columns' slopes may follow this one, so it must not depend on its names.
            values = backend.xp.astype(categories, backend.xp.float32)
            values = backend.xp.where(values < 0.0, np.nan, values)
            data.features.set_categorical(backend, feature, values)
            if not known.is_ordered:
                n_categories = len(fitted[feature].names)
                self._columns[feature] = Categories(backend, categories, n_categories, data.groups)
        self._encoding = replace(encoding, categories=fitted)
        self._estimator = EffectEstimator(backend, self._columns, responses, data.weights)
        self._plans: dict[int, ColumnPlan] = {}
        self._effects: dict[int, Effects] = {}
        self._codes: dict[int, CategoryCodes] = {}
        self._plan(data, purpose)

    def _effective_sizes(self, groups: Array | None) -> dict[int, np.ndarray]:
        """By feature, for the columns that have more than a few categories."""
        many = {f: column for f, column in self._columns.items() if column.n > FEW_CATEGORIES}
        if not many:
            return {}
        weights = self._estimator.weights()
        return {f: column.effective_sizes(weights, groups) for f, column in many.items()}

    def _plan(self, data: Dataset, purpose: Purpose) -> None:
        columns, estimator = self._columns, self._estimator
        sizes = {} if purpose == "tree" else self._effective_sizes(data.groups)
        if purpose == "forest":  # its sets need no order
            sizes = {
                feature: own
                for feature, own in sizes.items()
                if len(own) > LAST_BIN or own.min() < LEAST_SET_ROWS
            }
        most_unordered = 2 if purpose == "boosting" else LAST_BIN
        means = estimator.means(
            [f for f, c in columns.items() if c.n > most_unordered or f in sizes]
        )
        found = means | estimator.with_features(data.features, {f: means[f] for f in sizes})
        for feature, column in columns.items():
            effects = found.get(feature, {})
            if not effects:
                plan = ColumnPlan([], is_native=column.n > 0)
            elif feature in sizes:
                plan = _pooling_plan(effects, sizes[feature], purpose)
            else:
                strongest = max(effects, key=lambda one: np.float32(effects[one].explained))
                plan = ColumnPlan([strongest], is_native=column.n <= LAST_BIN)
            self._effects[feature], self._codes[feature] = effects, plan.codes(effects, column.n)
            self._plans[feature] = plan._replace(most_pools=self._codes[feature].n_pools)

    def encode(self, X: Features, training: Array | None = None) -> Coding:
        """Write all rows' codes into X, from the targets of the `training` rows alone.

        Those are ascending, and by default all. The others get their codes as new rows would.
        """
        xp, effects, codes, is_training = self._backend.xp, self._effects, self._codes, None
        if training is not None:
            every = xp.arange(self._n_rows, device=self._backend.device)
            places = xp.minimum(xp.searchsorted(training, every), training.shape[0] - 1)
            is_training = xp.take(training, places) == every
            wanted = {feature: plan.statistics for feature, plan in self._plans.items()}
            effects = self._estimator.estimate(wanted, is_training)
            codes = {f: self._plans[f].codes(effects[f], c.n) for f, c in self._columns.items()}
        fitted, orders = dict(self._encoding.categories), {}
        for feature, column in self._columns.items():
            known, own = fitted[feature], codes[feature]
            if known.numbers is None:
                numbers = np.append(own.by_category, np.float32(np.nan))
                is_native = self._plans[feature].is_native
                fitted[feature] = CategoryEncoding(known.names, numbers, is_native)
            else:
                own = pooling.translated(own, known.numbers[:-1])
            if fitted[feature].is_native and column.n > 2:
                orders[feature] = self._plans[feature].orders(effects[feature], own)
            values = column.spread(own.by_fold, np.nan)
            if is_training is not None and own.n_pools:
                values = xp.where(is_training, values, column.spread(own.by_category, np.nan))
            X.set_categorical(self._backend, feature, values)
        return Coding(replace(self._encoding, categories=fitted), orders)


def _share(sizes: np.ndarray, factors: np.ndarray) -> float:
    return total(sizes * factors) / (total(sizes) or 1.0)


def _pooling_plan(effects: Effects, sizes: np.ndarray, purpose: Purpose) -> ColumnPlan:
    effects = significant(effects, LEAST_VARIANCE[purpose])
    first, *others = effects.values()
    only_sets = purpose == "forest" and bool(others)
    least_rows = LEAST_SET_ROWS if only_sets else LEAST_ROWS
    is_pooled = pooling.choose_pooled(sizes, [first, *others], least_rows)
    pooled_share, n_own = _share(sizes, is_pooled), int(np.count_nonzero(~is_pooled))
    needs_sets = n_own > 0 if purpose == "boosting" else pooled_share < 0.25
    has_order = pooled_share >= 0.5 or _share(sizes, first.reliability) >= LEAST_RELIABILITY
    most_pools = LAST_BIN - n_own
    if only_sets:
        most_pools = min(max(int(total(sizes[is_pooled]) / least_rows), LEAST_POOLS), most_pools)
    return ColumnPlan(list(effects), needs_sets or bool(others), has_order, is_pooled, most_pools)


def _read_column(
    backend: Backend, X: Features, feature: int, known: CategoryEncoding
) -> tuple[CategoryEncoding, Array]:
    """Return the categories, and each row's place among them or -1.

    A first fit keeps the categories that have rows, in an order that their names do not affect.
    """
    xp, places = backend.xp, to_int(X.categorical(backend, feature))
    if known.numbers is not None:
        return known, places
    groups, n_groups = places + 1, len(known.names) + 1
    sizes = backend.group_sums(xp.astype(groups, xp.int32), xp.ones_like(groups), n_groups)
    present = np.flatnonzero(sizes[1:]) + 1
    # Short keys are sorted by radix.
    order = xp.argsort(xp.astype(groups, xp.uint16) if n_groups <= 2**16 else groups, stable=True)
    firsts = xp.take(order, backend.from_host((np.cumsum(sizes) - sizes)[present]))
    present = present[np.argsort(backend.to_host(firsts))]
    renumbered = np.full(n_groups, -1)
    renumbered[present] = np.arange(len(present))
    names = [known.names[group - 1] for group in present.tolist()]
    return CategoryEncoding(names), xp.take(backend.from_host(renumbered), groups)
