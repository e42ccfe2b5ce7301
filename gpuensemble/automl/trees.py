"""The boosters and forests of the portfolio, sized to their table."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuensemble import boosting, forest
from gpuensemble.aliases import EstimatorLike
from gpuensemble.automl.table import Rows
from gpuensemble.boosting import auto

FOREST_ROWS, FOREST_LEAVES = 60_000, 6_000  # at most in its sample, and about in each tree
FORESTS = {
    "extra_trees": (forest.ExtraTreesRegressor, forest.ExtraTreesClassifier),
    "random_forest": (forest.RandomForestRegressor, forest.RandomForestClassifier),
}
BOOSTERS = boosting.GradientBoostingRegressor, boosting.GradientBoostingClassifier


def fit_booster(
    rows: Rows,
    held_out: Rows | None,
    groups: np.ndarray | None,
    settings: dict[str, Any],
    seconds_left: Callable[[], float],
) -> EstimatorLike:
    """Beside a booster's parameters, `settings` may have some relative to the defaults.

    `deeper` adds to their depth, and `slower` divides their learning rate.
    """
    n_rows, deeper, slower = len(rows.y), settings.pop("deeper", 0), settings.pop("slower", 1.0)
    defaults: dict[str, Any] = {"learning_rate": auto.search_rate(n_rows) / slower}
    if deeper:
        depth = max(auto.start_depth(n_rows) + deeper, 1)
        defaults |= {"start_depth": depth, "max_depth": min(depth + 3, 11)}
    model = BOOSTERS[rows.n_classes > 0](**defaults | settings)
    validation = {}
    if held_out is not None:
        validation = dict(zip(("X_val", "y_val", "sample_weight_val"), held_out, strict=True))
    return _fit_in_time(model, rows, seconds_left, groups=groups, **validation)


def refit_settings(
    by_fold: Sequence[EstimatorLike], rows: Rows, is_leisurely: bool
) -> dict[str, Any]:
    """Those of the fold with the median distance, for a little more than the mean distance."""
    distances = [model.n_estimators_ * model.learning_rate for model in by_fold]
    middle = by_fold[distances.index(statistics.median_low(distances))]
    coarse = auto.rounds_for_all_rows(math.ceil(statistics.fmean(distances) / middle.learning_rate))
    n_rounds = min(auto.finer_rounds(coarse, len(rows.y)), 2 * coarse) if is_leisurely else coarse
    found = {"n_estimators": n_rounds, "learning_rate": middle.learning_rate * coarse / n_rounds}
    if rows.n_classes > 2:  # the fold may have had only two
        found["linear_start"] = 0.0
    return middle.auto_parameters_ | found


def fit_forest(
    kind: str, rows: Rows, settings: dict[str, Any], seconds_left: Callable[[], float]
) -> EstimatorLike:
    rows = rows.sample(FOREST_ROWS, settings["random_state"])
    least = max(settings.pop("min_samples_leaf", 1), len(rows.y) // FOREST_LEAVES)
    model = FORESTS[kind][rows.n_classes > 0](min_samples_leaf=least, **settings)
    return _fit_in_time(model, rows, seconds_left)


def _fit_in_time(
    model: EstimatorLike, rows: Rows, seconds_left: Callable[[], float], **arguments: object
) -> EstimatorLike:
    model.set_params(callbacks=[lambda _: seconds_left() <= 0.0])
    return model.fit(*rows, **arguments).set_params(callbacks=None)
