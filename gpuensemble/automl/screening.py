"""Which derived features to keep: those that best explain the residuals of an additive model.

Boosted stumps take out the main effects. Each candidate is then cut into quantile bins, and scored
by a chi-squared test of the residuals' sums in those bins.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from gpuensemble.automl.recipes import CALENDAR, Recipe, with_derived
from gpuensemble.automl.table import Rows, Schema
from gpuensemble.boosting import GradientBoostingClassifier, GradientBoostingRegressor
from gpuensemble.forest import ExtraTreesClassifier, ExtraTreesRegressor

# The samples for the test, for ranking the columns, and for the candidates' bin edges.
TEST_ROWS, RANKING_ROWS, EDGE_ROWS, MOST_CELLS = 10_000, 2_000, 1_000, 1_000_000
# How many of the most important columns are operands: of arithmetic, of pairs, and of counts.
MOST_NUMBERS, MOST_PAIRED, MOST_COUNTED = 14, 5, 15
FEW_VALUES = 32  # a number with no more of them can be paired like a category
MOST_OUTPUTS = 3  # the classes whose residuals are tested
N_BINS, PRIOR_ROWS = 12, 5.0
ALIKE_SCALES = 4.0  # within this ratio of deviations, columns are added as they are
# A pair costs the trees more than a number does, so it always needs this score.
LEAST_PAIR_SCORE = 3.0
# The part of a chosen feature's effect that leaves the residuals, so that the next differs.
SHRINKAGE = 0.5


def rank_columns(rows: Rows, seed: int) -> np.ndarray:
    """Each column's importance to a few extra trees, which also see interactions."""
    sample = rows.sample(min(RANKING_ROWS, MOST_CELLS // rows.X.shape[1] + 1), seed)
    kind = ExtraTreesClassifier if rows.n_classes else ExtraTreesRegressor
    forest = kind(16, max_features=0.5, min_samples_leaf=4, random_state=seed, n_jobs=1)
    return forest.fit(*sample).feature_importances_


def calendar_recipes(rows: Rows, schema: Schema) -> list[Recipe]:
    """The parts of the dates that vary."""
    recipes = []
    for column, origin in schema.dates.items():
        dates = rows.X[:: len(rows.y) // TEST_ROWS + 1, column].astype(np.float64)
        for recipe in (Recipe(part, column, column, float(origin)) for part in CALENDAR):
            if _n_distinct(recipe.compute(dates, dates)) > 1:
                recipes.append(recipe)
    return recipes


def choose_recipes(
    rows: Rows, schema: Schema, most: int, least_score: float, seed: int
) -> list[Recipe]:
    """The calendar parts, and up to `most` others whose scores reach that many deviations."""
    recipes = calendar_recipes(rows, schema)
    if most == 0 or rows.y.min() == rows.y.max():
        return recipes
    sample = rows.sample(min(TEST_ROWS, MOST_CELLS // rows.X.shape[1] + 1), seed)
    sample = sample._replace(X=with_derived(sample.X, recipes).astype(np.float64, order="F"))
    test = ResidualTest(sample, schema, seed)
    order = np.argsort(-(test.importances + rank_columns(sample, seed)), kind="stable")
    candidates = list(_candidates(rows.X, sample.X, order.tolist(), schema))
    bins = [_bins(one, sample.X) for one in candidates]
    least = [
        max(least_score, LEAST_PAIR_SCORE) if x.is_categorical else least_score for x in candidates
    ]
    scores, chosen = np.array([test.score(own) for own in bins]), list[Recipe]()
    is_fresh = np.ones(len(bins), dtype=np.bool_)
    while len(chosen) < most and scores.max(initial=-np.inf) > -np.inf:
        best = int(scores.argmax())
        if not is_fresh[best]:  # scores mostly fall, so only the leader's is brought up to date
            scores[best], is_fresh[best] = test.score(bins[best]), True
            continue
        if scores[best] >= least[best]:
            chosen.append(candidates[best])
            test.remove(bins[best])
            is_fresh[:] = False
        scores[best] = -np.inf

    def whole(j: int) -> np.ndarray:
        recipe = recipes[j - rows.X.shape[1]] if j >= rows.X.shape[1] else None
        values = rows.X[:, recipe.left if recipe else j].astype(np.float64)
        return recipe.compute(values, values) if recipe else values

    return recipes + [one.with_keys(whole(one.left), whole(one.right)) for one in chosen]


class ResidualTest:
    """The residuals of boosted stumps, in units in which a sum's variance is its Hessians' sum."""

    residuals: np.ndarray  # these two have a row for each output
    hessians: np.ndarray
    priors: np.ndarray
    importances: np.ndarray

    def __init__(self, rows: Rows, schema: Schema, seed: int) -> None:
        kind = GradientBoostingClassifier if rows.n_classes else GradientBoostingRegressor
        pilot = kind(n_estimators=40, learning_rate=0.3, max_depth=1, colsample_bynode=0.6)
        pilot.set_params(categorical_features=schema.categorical or None)
        pilot.set_params(random_state=seed, n_jobs=1)
        target = rows.outputs(MOST_OUTPUTS)
        if rows.n_classes:  # the other classes count as one
            y = np.where(target.any(axis=0), target.argmax(axis=0), len(target))
            fitted = pilot.fit(rows.X, y, rows.weights).predict_proba(rows.X).T[: len(target)]
            residuals = target - fitted
            hessians = np.maximum(fitted * (1.0 - fitted), 1e-3)
        else:
            residuals = target - pilot.fit(rows.X, target[0], rows.weights).predict(rows.X)
            residuals = residuals.clip(*np.quantile(residuals, [0.005, 0.995]))
            hessians = np.ones_like(residuals)
        weights = rows.relative_weights()
        residuals, self.hessians = residuals * weights, hessians * weights
        variances = (residuals**2).sum(axis=1) / self.hessians.sum(axis=1)
        self.residuals = residuals / np.sqrt(np.maximum(variances, 1e-300))[:, None]
        self.priors = PRIOR_ROWS * self.hessians.mean(axis=1)
        self.importances = pilot.feature_importances_

    def score(self, bins: np.ndarray) -> float:
        """By how many deviations the statistic exceeds what chance gives."""
        excess, variance = 0.0, 1e-9
        for residual, hessian, prior in zip(
            self.residuals, self.hessians, self.priors, strict=True
        ):
            sums, sizes = np.bincount(bins, residual), np.bincount(bins, hessian)
            excess += ((sums * sums - sizes) / (sizes + prior)).sum()
            variance += 2.0 * ((sizes / (sizes + prior)) ** 2).sum()
        return float(excess / np.sqrt(variance))

    def remove(self, bins: np.ndarray) -> None:
        for residual, hessian, prior in zip(
            self.residuals, self.hessians, self.priors, strict=True
        ):
            effects = np.bincount(bins, residual) / (np.bincount(bins, hessian) + prior)
            residual -= SHRINKAGE * hessian * effects[bins]


def _n_distinct(values: np.ndarray) -> int:
    return len(np.unique(values[np.isfinite(values)]))


def _candidates(
    whole: np.ndarray, X: np.ndarray, order: list[int], schema: Schema
) -> Iterator[Recipe]:
    """`X` is a sample of the `whole` matrix, with the calendar parts."""
    sizes = {j: _n_distinct(X[:, j]) for j in order[: 3 * MOST_NUMBERS]}
    numbers = [j for j, n in sizes.items() if n > 2 and j not in schema.categorical]
    numbers = sorted(numbers[:MOST_NUMBERS])
    with np.errstate(all="ignore"):
        spreads = {j: _spread(X[np.isfinite(X[:, j]), j]) for j in numbers}
    divisors = {j for j in numbers if j < whole.shape[1] and whole[:, j].all()}
    for a, b in combinations(numbers, 2):
        if a in schema.dates or b in schema.dates:
            if a in schema.dates and b in schema.dates:
                yield Recipe("difference", a, b)
            continue
        ratio = spreads[a] / spreads[b]
        is_alike = 1 / ALIKE_SCALES < ratio < ALIKE_SCALES or not 0.0 < ratio < np.inf
        factor = 1.0 if is_alike else float(f"{ratio:.2g}")
        yield from (Recipe("difference", a, b, factor), Recipe("sum", a, b, factor))
        yield Recipe("product", a, b)
        if a in divisors or b in divisors:
            yield Recipe("ratio", a, b) if b in divisors else Recipe("ratio", b, a)
    paired = [j for j, n in sizes.items() if n > 1 and (j in schema.categorical or n <= FEW_VALUES)]
    yield from (Recipe("pair", a, b) for a, b in combinations(sorted(paired[:MOST_PAIRED]), 2))
    counted = (j for j in order[:MOST_COUNTED] if FEW_VALUES / 2 < sizes[j] < len(X) / 2)
    yield from (Recipe("count", j, j) for j in counted)


def _spread(values: np.ndarray) -> float:
    unit = np.abs(values).max()
    return max(float(np.std(values / unit) * unit), 1e-300)


def _bins(recipe: Recipe, X: np.ndarray) -> np.ndarray:
    left, right = X[:, recipe.left], X[:, recipe.right]
    values = recipe.with_keys(left, right).compute(left, right)
    if recipe.is_categorical:
        return np.nan_to_num(values + 1.0).astype(np.intp)
    few = np.sort(values[:: len(values) // EDGE_ROWS + 1])
    bins = np.zeros(len(values), dtype=np.uint8)
    for edge in few[np.arange(1, N_BINS) * len(few) // N_BINS]:  # faster than a binary search
        bins += values >= edge
    return bins
