"""n_estimators="auto": held-out rows choose the settings and the rounds, and all rows are then fit.

The first candidate suits most tables. Its shallow trees and staggered grids can miss an interaction
or a sharp rule, though, so a few deep trees probe what it leaves unexplained. Only if they find
something are the other candidates tried. A linear start can harm too, so the first candidate is
also tried without it, for as long as that is ahead.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial

from sklearn.exceptions import ConvergenceWarning

from gpuensemble.boosting import auto
from gpuensemble.boosting.hold_out import Folds, HoldOut
from gpuensemble.boosting.loop import Plan, make_booster
from gpuensemble.boosting.model import Checkpoint, start_scores
from gpuensemble.boosting.stopping import Sets, StoppingRule, ValidationMonitor
from gpuensemble.boosting.training import FitResult, boost
from gpuensemble.data.dataset import Dataset

# Rounds between two looks at the held-out rows in a search. A look costs as much as a small round.
SEARCH_STRIDE = 5

PROBE_RATE = 0.3
PROBE_PATIENCE = 3  # rounds
PROBE_ROUNDS = 20
# The least that counts as an improvement, as a fraction of the loss.
LEAST_GAIN = 0.01


def search_on_validation(
    plans: list[Plan], stopping: StoppingRule, data: Dataset, validation: Sets, sets_rate: bool
) -> FitResult:
    """The user's validation rows make the search and the final fit one."""
    plans = [plan.at_rate(plan.settings.learning_rate / (1 + sets_rate)) for plan in plans]
    run = partial(boost, data=data, validation=validation)
    held_out = validation[stopping.deciding_set(validation)]
    return _choose(plans, stopping, run, lambda plan: (plan, data, held_out))


def search_and_refit(
    plans: list[Plan], stopping: StoppingRule, data: Dataset, hold_out: HoldOut, sets_rate: bool
) -> FitResult:
    """If it `sets_rate`, the final fit may take shorter steps than the search."""
    if not (folds := hold_out.folds(plans[0], data)):  # not one row can be spared
        return boost(plans[0], stopping._replace(n_rounds=plans[0].most_rounds(data)), data)
    run = partial(_cross_validate, data=data, hold_out=hold_out, folds=folds)
    found = _choose(plans, stopping, run, lambda plan: hold_out.divide(plan, data, *folds[0])[:3])
    if stopping.progress.is_over:
        return found
    plan, n_rows = found.plan, auto.n_distinct(data.n_rows, data.n_copies)
    n_rounds = coarse = auto.rounds_for_all_rows(found.model.n_rounds)
    if sets_rate:
        if hold_out.is_dispensable and not auto.is_worth_a_final_fit(coarse, n_rows):
            return found
        n_rounds = auto.finer_rounds(coarse, n_rows)
        plan = plan.at_rate(plan.settings.learning_rate * coarse / n_rounds)
    if hold_out.encoder is not None:
        hold_out.encoder.encode(data.features)
    refit = boost(plan, stopping._replace(n_rounds=n_rounds, patience=None), data)
    if refit.model.n_rounds < n_rounds and not stopping.progress.is_cancelled:  # out of time
        return found
    return refit._replace(
        evals=found.evals, search_rate=found.search_rate, best_score=found.best_score
    )


def _choose(
    plans: list[Plan],
    stopping: StoppingRule,
    run: Callable[[Plan, StoppingRule], FitResult],
    first_fold: Callable[[Plan], tuple[Plan, Dataset, Dataset]],
) -> FitResult:
    """The best result of `run`, whose model is trained and validated on the `first_fold`.

    The second plan, if there is one, is that of the probe.
    """
    best, others, progress = run(plans[0], stopping), plans[1:], stopping.progress
    monitor = _monitor(best)
    if progress.is_over and not progress.is_cancelled and len(monitor.losses) < 2:
        message = "time_limit ended the fit as its search began, so the model has learned little."
        warnings.warn(message, ConvergenceWarning, stacklevel=7)
    is_optional = any(not plan.settings.linear_start for plan in others)
    if best.model.start_trees and is_optional and not progress.is_over:
        plain = plans[0]._replace(settings=plans[0].settings._replace(linear_start=0.0))
        result = run(plain, stopping._replace(rival=monitor.losses))
        if monitor.lowest - _monitor(result).lowest > LEAST_GAIN * abs(monitor.lowest):
            best, monitor = result, _monitor(result)
    if progress.is_over or not others:
        others = []
    # Where targets span scales, sampled trees may apply the steps of small ones to large ones.
    elif _starts_slowly(best) or monitor.loss.spans_scales(monitor.backend, monitor.data):
        stopping = stopping._replace(least_distance=auto.PLAIN_DISTANCE / 2)
    elif _has_gone_deep(best) or not _probe(best.model, stopping, *first_fold(others[0])):
        others = []
    for place, plan in enumerate(others):
        result = run(plan, stopping)
        gain = monitor.lowest - _monitor(result).lowest
        if gain > _noise(monitor.data) * abs(monitor.lowest):
            best, monitor = result, _monitor(result)
        if progress.is_over or (place == 0 and gain < 0.0):  # a false alarm
            break
    if best.plan.settings.quantile_shift is None and monitor.best_raw is not None:
        shifts = monitor.loss.quantile_shifts(monitor.backend, monitor.best_raw, monitor.data)
        settings = best.plan.settings._replace(quantile_shift=shifts.tolist())
        best = best._replace(plan=best.plan._replace(settings=settings))
    return best._replace(monitor=None)


def _monitor(result: FitResult) -> ValidationMonitor:
    assert result.monitor is not None
    return result.monitor


def _noise(data: Dataset) -> float:
    """The fraction by which the loss of those rows may well fall by luck."""
    return max(0.35 / math.sqrt(auto.n_distinct(data.n_rows, data.n_copies)), 1.5 * LEAST_GAIN)


def _loss_of_baseline(model: Checkpoint, monitor: ValidationMonitor) -> float:
    data = monitor.data
    return monitor.loss_at(start_scores(monitor.backend, model.baseline, data.n_rows, data.offset))


def _starts_slowly(found: FitResult) -> bool:
    """Whether shallow first trees explain next to nothing, or little of what later ones do."""
    monitor, settings = _monitor(found), found.plan.settings
    if settings.start_depth is None or settings.start_depth >= auto.PLAIN["max_depth"]:
        return False
    whole, losses = _loss_of_baseline(found.model, monitor), list(monitor.losses.values())
    n_early = sum(not auto.added_depth((n - 1) * settings.learning_rate) for n in monitor.losses)
    early, final = (whole - min(own, default=whole) for own in (losses[: n_early or 1], losses))
    return early < max(_noise(monitor.data) * abs(whole), final / 4)


def _has_gone_deep(found: FitResult) -> bool:
    """Whether the model has as many trees of the plain depth and bins as a plain one."""
    settings = found.plan.settings
    distance = found.model.n_rounds * settings.learning_rate
    if settings.max_bins == "staggered" or distance < auto.PLAIN_DISTANCE:
        return False
    added = auto.added_depth(distance - auto.PLAIN_DISTANCE)
    return settings.start_depth is None or settings.start_depth + added >= auto.PLAIN["max_depth"]


def _probe(
    model: Checkpoint, stopping: StoppingRule, deep: Plan, data: Dataset, held: Dataset
) -> bool:
    """Whether deep trees soon improve on the model."""
    depth = min(filter(None, (deep.settings.start_depth, deep.settings.max_depth)), default=None)
    settings = deep.settings._replace(learning_rate=PROBE_RATE, start_depth=None, max_depth=depth)
    booster = make_booster(deep._replace(settings=settings, earlier=model), data, held)
    monitor = ValidationMonitor(deep, {"probe": held}, stopping._replace(metrics={}))
    monitor.record(booster.validation_raws, model.n_rounds)
    # Where next to nothing is left, a fraction of that is no gain to speak of.
    left, whole = monitor.lowest, _loss_of_baseline(model, monitor)
    wanted = left - max(_noise(held) * abs(left), LEAST_GAIN * abs(whole))
    for _ in range(PROBE_ROUNDS):
        has_stalled = booster.n_rounds >= monitor.best_rounds + PROBE_PATIENCE
        if monitor.lowest < wanted or has_stalled or stopping.progress.is_late:
            break
        booster.add_round()
        monitor.record(booster.validation_raws, booster.n_rounds)
    booster.discard()
    return monitor.lowest < wanted


def _cross_validate(
    plan: Plan, stopping: StoppingRule, data: Dataset, hold_out: HoldOut, folds: Folds
) -> FitResult:
    """Boost the folds side by side. The model is the first fold's, at the best round of all."""
    xp, boosters, encodings = plan.backend.xp, [], []
    for fold in folds:
        own_plan, *parts, encoding = hold_out.divide(plan, data, *fold)
        boosters.append(make_booster(own_plan, *parts))
        encodings.append(encoding)
        del parts
    held_out = data.without_features().take(plan.backend, xp.concat([held for _, held in folds]))
    monitor = ValidationMonitor(plan, {"search": held_out}, stopping)
    stopping.progress.start(None, "round", "search")
    for n_rounds in range(1, plan.most_rounds(data) + 1):
        for booster in boosters:
            booster.add_round()
        if n_rounds % SEARCH_STRIDE == 0:
            monitor.record([xp.concat([b.validation_raws[0] for b in boosters], axis=1)], n_rounds)
        if stopping.progress.advance(1, monitor.latest) or monitor.has_stalled(n_rounds):
            break
    model = boosters[0].finish(monitor.best_rounds or n_rounds)
    rate = float(plan.settings.learning_rate)
    return FitResult(model, plan, monitor.history, monitor, encodings[0], rate, monitor.best_score)
