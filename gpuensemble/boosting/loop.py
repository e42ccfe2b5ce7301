"""Friedman's algorithm, with Newton steps for leaves."""

import math
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.protocol import Array, Backend, Limits
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.boosting.monitor import Monitor
from gpuensemble.boosting.problem import Problem
from gpuensemble.data.dataset import Dataset
from gpuensemble.tree.binning import byte_columns, find_bins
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
    edges = byte_columns(find_bins(backend, data.X, data.weights, int(settings.max_bins)))
    limits = _limits(settings, data, problem, edges.features)
    validation = None
    if monitor is not None:
        validation_raw = start_scores(backend, problem.baseline, monitor.data.X.shape[0])
        validation = backend.encode(monitor.data.X, edges), validation_raw
    raw = start_scores(backend, problem.baseline, n_rows)
    workspace = backend.boosting_workspace(
        backend.encode(data.X, edges),
        raw,
        problem.objective._replace(scores=raw),
        limits,
        validation,
    )

    for this_round in range(settings.n_estimators):
        workspace.take_gradients()
        for output in range(n_outputs):
            tree = this_round * n_outputs + output
            workspace.plant(output, draw_sample(seed, tree, edges.features, limits))
            grow(workspace, limits.max_depth)
            workspace.finish_tree()
            workspace.keep_tree(None)
        if monitor is not None and monitor.should_stop(backend, validation_raw, this_round):
            break

    n_rounds = settings.n_estimators if monitor is None else monitor.best_round + 1
    trees = workspace.trees()[: n_rounds * n_outputs]
    del workspace, validation, raw  # the table's temporaries should not add to the peak
    return TreeTable.from_grown(trees, edges, np.zeros(n_features, dtype=np.bool_), n_outputs)


def start_scores(backend: Backend, baseline: np.ndarray, n_rows: int) -> Array:
    """Raw scores before the first tree."""
    xp = backend.xp
    raw = xp.empty((len(baseline), n_rows), dtype=xp.float64, device=backend.device)
    raw[...] = backend.from_host(baseline[:, None])
    return raw


def _limits(settings: Settings, data: Dataset, problem: Problem, sources: np.ndarray) -> Limits:
    n_rows, n_features = data.X.shape
    weight, gradient = data.weights.scale, problem.gradient_scale
    penalties = np.zeros(record.GRADIENT_UNIT)
    penalties[record.MAX_STEP] = np.inf
    penalties[record.LAMBDA] = float(settings.reg_lambda) / weight
    penalties[record.ALPHA] = float(settings.reg_alpha) / weight / gradient
    penalties[record.MIN_HESSIAN] = float(settings.min_child_weight) / weight
    penalties[record.MIN_GAIN] = float(settings.gamma) / weight / gradient / gradient
    penalties[record.STEP] = float(settings.learning_rate) * gradient
    traits = np.zeros((len(sources), record.GROUPS), dtype=np.int64)
    traits[:, record.SOURCE] = sources
    n_tree_features = _share_of(n_features, settings.colsample_bytree)
    return Limits(
        penalties=penalties,
        traits=traits,
        max_depth=int(min(settings.max_depth or n_rows, n_rows)),
        max_leaves=0,
        min_rows=1,
        count_bits=0,
        row_threshold=math.ceil(float(settings.subsample) * DRAW_RANGE),
        n_tree_columns=int(np.sort(np.bincount(sources))[-n_tree_features:].sum()),
        n_tree_features=n_tree_features,
        n_node_features=_share_of(n_tree_features, settings.colsample_bynode),
    )


def _share_of(count: int, share: float) -> int:
    # Rounded first, since 0.29 * 100 falls just short of 29.
    return max(int(round(count * float(share), 6)), 1)
