"""Friedman's algorithm, with Newton steps for leaves."""

import math
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.protocol import Array, Backend, Limits
from gpuensemble.backends.rules import splits
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.boosting.monitor import Monitor
from gpuensemble.boosting.problem import Problem
from gpuensemble.data.dataset import Dataset
from gpuensemble.tree.binning import find_bins
from gpuensemble.tree.grower import draw_sample, grow
from gpuensemble.tree.table import TreeTable


class Settings(NamedTuple):
    """The estimators' parameters of the same names."""

    n_estimators: int
    learning_rate: float
    max_depth: int | None
    min_child_weight: float
    reg_lambda: float
    reg_alpha: float
    gamma: float
    subsample: float
    colsample_bytree: float
    colsample_bynode: float
    max_bins: int


def boost(
    backend: Backend,
    data: Dataset,
    problem: Problem,
    settings: Settings,
    seed: int,
    monitor: Monitor | None,
) -> TreeTable:
    """The trees up to the best round, one for each output and round."""
    n_rows, n_features = data.X.shape
    n_outputs = len(problem.baseline)
    limits = _limits(settings, data, problem)
    edges = find_bins(backend, data.X, data.weights, int(settings.max_bins)).edges
    validation = None
    if monitor is not None:
        validation_raw = start_scores(backend, problem.baseline, monitor.data.X.shape[0])
        validation = backend.encode(monitor.data.X, edges), validation_raw
    raw = start_scores(backend, problem.baseline, n_rows)
    workspace = backend.boosting_workspace(
        backend.encode(data.X, edges), raw, problem.objective, limits, validation
    )

    for this_round in range(settings.n_estimators):
        workspace.take_gradients()
        for output in range(n_outputs):
            tree = this_round * n_outputs + output
            workspace.plant(output, draw_sample(seed, tree, n_features, limits.n_tree_columns))
            grow(workspace, limits.max_depth)
            workspace.keep_tree()
        if monitor is not None and monitor.should_stop(backend, validation_raw, this_round):
            break

    n_rounds = settings.n_estimators if monitor is None else monitor.best_round + 1
    trees = workspace.trees()[: n_rounds * n_outputs]
    del workspace, validation, raw  # the table's temporaries should not add to the peak
    return TreeTable.from_grown(trees, edges, n_outputs)


def start_scores(backend: Backend, baseline: np.ndarray, n_rows: int) -> Array:
    """Raw scores before the first tree."""
    xp = backend.xp
    raw = xp.empty((len(baseline), n_rows), dtype=xp.float64, device=backend.device)
    raw[...] = backend.from_host(baseline[:, None])
    return raw


def _limits(settings: Settings, data: Dataset, problem: Problem) -> Limits:
    n_rows, n_features = data.X.shape
    weight, gradient = data.weights.scale, problem.gradient_scale
    penalties = np.empty(splits.STEP + 1)
    penalties[splits.LAMBDA] = float(settings.reg_lambda) / weight
    penalties[splits.ALPHA] = float(settings.reg_alpha) / weight / gradient
    penalties[splits.MIN_HESSIAN] = float(settings.min_child_weight) / weight
    penalties[splits.MIN_GAIN] = float(settings.gamma) / weight / gradient / gradient
    penalties[splits.STEP] = float(settings.learning_rate) * gradient
    n_tree_columns = _share_of(n_features, settings.colsample_bytree)
    return Limits(
        penalties=penalties,
        max_depth=int(min(settings.max_depth or n_rows, n_rows)),
        row_threshold=math.ceil(float(settings.subsample) * DRAW_RANGE),
        n_tree_columns=n_tree_columns,
        n_node_columns=_share_of(n_tree_columns, settings.colsample_bynode),
    )


def _share_of(count: int, share: float) -> int:
    # Rounded first, since 0.29 * 100 falls just short of 29.
    return max(int(round(count * float(share), 6)), 1)
