"""A categorical column as at most 255 codes, in the order of their effect on the targets.

A frequent category has a code of its own. The rest are pooled with those whose effects are alike.
A training row of a pooled category gets its code from the other folds, so it never sees its target.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.rules.splits import LAST_BIN
from gpuensemble.data.categories.kd_tree import cluster
from gpuensemble.data.categories.random_effects import N_FOLDS, RandomEffect, total

# Up to this many categories are never pooled, so that whole weights stay equal to repeated rows.
FEW_CATEGORIES = 16
# A category with this share of the rows keeps its code however many the pooled ones could use.
HEAVY_SHARE = 1 / 128
# A pool is as wide as this share of its effects' error variance. Narrower ones would add nothing
# but to tell folds apart, whose codes fall as their own targets rise.
POOL_VARIANCE = 0.05
POOL_VARIANCE_OF_SEVERAL = 0.3  # effects, whose pools would else be too many


class CategoryCodes(NamedTuple):
    """Float32, and NaN for a category of which nothing is known."""

    by_category: np.ndarray  # (n_categories,): for new rows
    by_fold: np.ndarray  # (N_FOLDS, n_categories): for the training rows
    n_pools: int = 0
    is_pooled: np.ndarray | bool = False  # by category

    @classmethod
    def in_order_of(cls, keys: np.ndarray) -> "CategoryCodes":
        """A code for each category. Rounding lets keys that should be equal be so."""
        ranks = _ranks(keys.astype(np.float32)).astype(np.float32)
        return cls(ranks, np.broadcast_to(ranks, (N_FOLDS, len(ranks))))


def _ranks(keys: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(keys, kind="stable"))


def choose_pooled(sizes: np.ndarray, effects: list[RandomEffect], least_rows: float) -> np.ndarray:
    """Which categories share codes, given their effective numbers of rows.

    Codes that the pools do not need go to the most frequent of those that have `least_rows`.
    """
    is_rare = sizes < least_rows
    if len(sizes) <= LAST_BIN or is_rare.all():
        return is_rare
    is_light = is_rare | (sizes < HEAVY_SHARE * total(sizes))
    n_pools = make_codes(effects, is_light, LAST_BIN - int(np.count_nonzero(~is_light))).n_pools
    return is_rare | (_ranks(np.where(is_rare, 0.0, -sizes)) >= LAST_BIN - max(n_pools, 1))


def make_codes(
    effects: list[RandomEffect], is_pooled: np.ndarray, most_pools: int
) -> CategoryCodes:
    """The first of the effects orders the codes."""
    first = effects[0]
    folds, categories = np.nonzero(
        is_pooled & (first.hessians > 0.0) & (first.hessians < first.hessian)
    )
    (known,) = np.nonzero(is_pooled & (first.hessian > 0.0) & (len(folds) > 0))
    pools, centres = np.zeros(0, dtype=np.intp), np.zeros(0)
    if len(folds) > 0:
        points = np.stack(
            [np.append(e.cross_fitted()[folds, categories], e.predicted()[known]) for e in effects]
        )
        weights = np.append(first.hessians[folds, categories], np.zeros(len(known)))
        errors = np.stack([e.error_variance()[np.append(categories, known)] for e in effects])
        slack = errors * (POOL_VARIANCE if len(effects) == 1 else POOL_VARIANCE_OF_SEVERAL)
        pools = cluster(points, weights, slack, min(most_pools, len(known)))
        centres = np.bincount(pools, weights * points[0]) / np.bincount(pools, weights)
    ranks = _ranks(np.append(centres, first.predicted()[~is_pooled]))
    by_category = np.full(len(is_pooled), np.nan, dtype=np.float32)
    by_category[~is_pooled] = ranks[len(centres) :]
    by_fold = np.tile(by_category, (N_FOLDS, 1))
    by_fold[folds, categories], by_category[known] = np.split(ranks[pools], [len(folds)])
    return CategoryCodes(by_category, by_fold, len(centres), is_pooled)


def ranks_by(effect: RandomEffect, codes: CategoryCodes) -> np.ndarray:
    """The rank of each of LAST_BIN codes, by the mean effect of its rows. Unused ones come last."""
    is_used = ~np.isnan(codes.by_fold) & (effect.hessians > 0.0)
    members, weights = codes.by_fold[is_used].astype(np.intp), effect.hessians[is_used]
    values = np.where(codes.is_pooled, effect.cross_fitted(), effect.predicted())[is_used]
    totals, sums = (np.bincount(members, weights * x, LAST_BIN) for x in (1.0, values))
    unused = np.where(np.arange(LAST_BIN) > members.max(initial=0), np.inf, 0.0)
    return _ranks(np.where(totals > 0.0, sums / np.where(totals > 0.0, totals, 1.0), unused))


def translated(codes: CategoryCodes, numbers: np.ndarray) -> CategoryCodes:
    """For a fit that goes on: the codes in terms of the `numbers` that the model has already."""
    if np.array_equal(codes.by_category, numbers, equal_nan=True):
        return codes
    by_fold = np.tile(numbers, (N_FOLDS, 1))
    if codes.n_pools == 0:
        return CategoryCodes(numbers, by_fold)
    for code in np.unique(codes.by_category[~np.isnan(numbers)]).tolist():
        is_member = (codes.by_category == code) & ~np.isnan(numbers)
        if len(theirs := np.sort(numbers[is_member])) > 0:
            by_fold[(codes.by_fold == code) & ~is_member] = theirs[len(theirs) // 2]
    return codes._replace(by_category=numbers, by_fold=by_fold)
