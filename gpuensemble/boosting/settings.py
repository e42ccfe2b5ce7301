"""The settings of a fit, and their form for the backends."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.protocol.boosting import TreeParameters
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import BaseLoss, InitialScores

# In rows' worth of Hessian: what draws a category towards its node's mean.
CATEGORY_SMOOTHING = 50.0
# Whole weights up to this mean are taken for counts of rows, and larger ones for survey weights.
LARGEST_COUNT = 4.0
# The mean of a value, and of its square, over those of the bottom of its octave.
OCTAVE_MEAN, OCTAVE_MEAN_SQUARE = 1.44, 2.16


class Settings(NamedTuple):
    """The estimators' parameters of the same names."""

    learning_rate: float
    max_depth: int | None
    max_leaf_nodes: int | None
    min_samples_leaf: int
    min_child_weight: float
    reg_lambda: float
    reg_alpha: float
    gamma: float
    subsample: float
    colsample_bytree: float
    colsample_bylevel: float
    colsample_bynode: float
    start_depth: int | None
    max_bins: int | str
    linear_start: float = 0.0
    max_delta_step: float | None = None
    subsample_freq: int = 1
    learning_rate_schedule: Callable[[int], float] | None = None
    count_by_hessian: bool = False
    quantile_shift: float | list[float] | None = None  # None for none, or one still to be found


def tree_parameters(
    settings: Settings,
    feature_metadata: np.ndarray,
    loss: BaseLoss,
    start: InitialScores,
    rows: Dataset,
) -> TreeParameters:
    """`feature_metadata` has a row for each column of bins."""
    weight, gradient = rows.weights.scale, start.gradient_scale
    min_hessian, min_rows, count_bits = float(settings.min_child_weight) / weight, 1, 0
    hessians_count_rows = rows.weights.values is None and loss.has_constant_hessian
    if settings.min_samples_leaf > 1:
        n_rows = rows.weights.count(rows.n_rows)
        least = min(int(settings.min_samples_leaf), n_rows)
        if hessians_count_rows:
            min_hessian = max(min_hessian, least)
        else:
            min_rows, count_bits = least, n_rows.bit_length()
    smoothing = noise = 0.0
    if feature_metadata[:, record.IS_CATEGORICAL].any():
        mean_weight = rows.weights.total(rows.n_rows) / rows.n_rows
        per_row = max(mean_weight * rows.n_copies - (LARGEST_COUNT - 1.0), 1.0)
        smoothing = CATEGORY_SMOOTHING * per_row / weight
        # The rule `dispersion` squares fractional weights, but counts whole ones as rows.
        noise = per_row if rows.weights.values is None else rows.n_copies
        hessian_bias = 1.0 if hessians_count_rows else OCTAVE_MEAN
        noise = noise * OCTAVE_MEAN_SQUARE / hessian_bias
    n_columns = np.bincount(feature_metadata[:, record.SOURCE])
    n_tree_features = _fraction_of(len(n_columns), settings.colsample_bytree)
    n_level_features = _fraction_of(n_tree_features, settings.colsample_bylevel)
    max_leaves = int(min(settings.max_leaf_nodes or 0, max(rows.n_rows, 2)))
    max_step = settings.max_delta_step
    is_bounded = (max_step or math.inf) < math.inf  # then gains are those of the bounded steps
    most_splits = max_leaves - 1 if max_leaves else math.inf
    return TreeParameters(
        feature_metadata=feature_metadata,
        max_depth=int(min(settings.max_depth or rows.n_rows, most_splits, rows.n_rows)),
        max_leaves=max_leaves,
        min_rows=min_rows,
        count_bits=count_bits,
        count_by_hessian=int(settings.count_by_hessian),
        row_threshold=math.ceil(float(settings.subsample) * DRAW_RANGE),
        n_tree_columns=int(np.sort(n_columns)[-n_tree_features:].sum()),
        n_tree_features=n_tree_features,
        n_level_features=n_level_features,
        n_node_features=_fraction_of(n_level_features, settings.colsample_bynode),
        is_monotone=int(is_bounded or feature_metadata[:, record.DIRECTION].any()),
        reg_lambda=float(settings.reg_lambda) / weight,
        reg_alpha=float(settings.reg_alpha) / weight / gradient,
        min_hessian=float(min_hessian),
        min_gain=float(settings.gamma) / weight / gradient / gradient,
        learning_rate=float(settings.learning_rate) * gradient,
        max_step=float(loss.max_step if max_step is None else max_step / gradient),
        category_smoothing=smoothing,
        category_noise=noise,
    )


def _fraction_of(count: int, fraction: float) -> int:
    # Rounded first, since 0.29 * 100 falls just short of 29.
    return max(int(round(count * float(fraction), 6)), 1)
