"""From a fit's parameters to its plans, and from a plan to a model."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.record import IS_CATEGORICAL
from gpuensemble.boosting import grids
from gpuensemble.boosting.auto import Choices
from gpuensemble.boosting.categories import CategoryColumns, Orders
from gpuensemble.boosting.hold_out import HoldOut
from gpuensemble.boosting.loop import Plan, make_booster
from gpuensemble.boosting.model import Checkpoint
from gpuensemble.boosting.settings import Settings
from gpuensemble.boosting.stopping import Sets, StoppingRule, ValidationMonitor
from gpuensemble.data.binning import byte_columns, find_bins
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import Encoding
from gpuensemble.objectives.base import BaseLoss

# The settings that limit every tree, with the values at which they do not. The trees of a linear
# start would break such a limit.
TREE_LIMITS: Choices = {
    "max_depth": None,
    "max_leaf_nodes": None,
    "min_samples_leaf": 1,
    "min_child_weight": 0.0,
    "reg_alpha": 0.0,
    "gamma": 0.0,
    "max_delta_step": None,
    "max_bins": "staggered",
}


class FitResult(NamedTuple):
    model: Checkpoint
    plan: Plan
    evals: dict[str, dict[str, list[float]]]
    monitor: ValidationMonitor | None = None
    encoding: Encoding | None = None  # if the model's categories were coded without held-out rows
    search_rate: float | None = None  # the learning rate behind evals["search"]
    best_score: float | None = None  # the deciding metric, at the last round that is kept


def fill_in(given: Choices, defaults: list[Choices]) -> list[Settings]:
    """The distinct settings that complete the user's by each of the defaults."""
    if given["max_leaf_nodes"] is not None:
        given = {"max_depth": None, **given}
    if any(given.get(name, free) != free for name, free in TREE_LIMITS.items()):
        given = {"linear_start": 0.0, **given}
    if "max_depth" in given:
        given = {"start_depth": None, **given}
    start_depth = given.get("start_depth") or 0
    if start_depth > (given.get("max_depth") or start_depth):
        raise ValueError(f"start_depth must be at most max_depth; got {start_depth}.")
    distinct: list[Settings] = []
    for default in defaults:
        max_depth = default["max_depth"] and max(default["max_depth"], start_depth)
        if (settings := Settings(**{**default, "max_depth": max_depth, **given})) not in distinct:
            distinct.append(settings)
    if distinct[0].subsample_freq > 1 and distinct[0].subsample == 1:
        raise ValueError("subsample_freq has no effect unless subsample is below 1.")
    return distinct


def make_plans(
    backend: Backend,
    loss: BaseLoss,
    data: Dataset,
    candidates: list[Settings],
    orders: Orders,
    metadata: np.ndarray,
    seed: int,
    earlier: Checkpoint | None,
) -> list[Plan]:
    """Find the bins of each candidate."""
    is_categorical, plans = metadata[:, IS_CATEGORICAL] != 0, {}
    for settings in candidates:
        if settings.max_bins not in plans:
            is_staggered = settings.max_bins == "staggered"
            n_bins = grids.MAX_BINS if is_staggered else int(settings.max_bins)
            bins = find_bins(backend, data.features, data.weights, n_bins, is_categorical)
            edges = grids.staggered(bins, is_categorical) if is_staggered else byte_columns(bins)
            edges, categories = CategoryColumns.added(edges, orders) if orders else (edges, None)
            plan = Plan(backend, loss, settings, edges, categories, metadata, seed, earlier)
            plans[settings.max_bins] = plan
    return [plans[settings.max_bins]._replace(settings=settings) for settings in candidates]


def boost_with_hold_out(
    plan: Plan, stopping: StoppingRule, data: Dataset, hold_out: HoldOut
) -> FitResult:
    (fold,) = hold_out.folds(plan, data)
    plan, training, held_out, encoding = hold_out.divide(plan, data, *fold)
    return boost(plan, stopping, training, {"validation": held_out})._replace(encoding=encoding)


def boost(
    plan: Plan, stopping: StoppingRule, data: Dataset, validation: Sets | None = None
) -> FitResult:
    """Add rounds until there are enough, or the validation rows stop improving."""
    booster = make_booster(plan, data, *(validation or {}).values())
    monitor, progress = None, stopping.progress
    if validation:
        monitor = ValidationMonitor(plan, validation, stopping)
        if plan.earlier is not None:  # it stays the best unless a new round beats it
            monitor.record(booster.validation_raws, booster.n_rounds)
            monitor.clear_history()

    def metrics() -> dict[str, float]:
        return {"train_loss": booster.train_scores()[-1], **(monitor.latest() if monitor else {})}

    n_rounds = stopping.n_rounds or plan.most_rounds(data)
    progress.start(stopping.n_rounds and n_rounds - booster.n_rounds, "round")
    while booster.n_rounds < n_rounds:
        booster.add_round()
        if monitor:
            monitor.record(booster.validation_raws, booster.n_rounds)
        if progress.advance(1, metrics) or (monitor and monitor.has_stalled(booster.n_rounds)):
            break
    if monitor is None:
        return FitResult(booster.finish(booster.n_rounds), plan, {})
    n_rounds, score = monitor.best_rounds, monitor.best_score
    if stopping.n_rounds is not None and stopping.patience is None:
        n_rounds, score = booster.n_rounds, monitor.last_score
    return FitResult(booster.finish(n_rounds), plan, monitor.history, monitor, best_score=score)
