"""n_estimators="auto": held-out rows choose the settings and the rounds, and all rows are then fit.

The first candidate suits most tables. Its shallow trees and staggered grids can miss an interaction
or a sharp rule, though, so a few deep trees probe what it leaves unexplained. Only if they find
something are the other candidates tried.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial

from sklearn.exceptions import ConvergenceWarning

from gpuensemble.base.progress import Progress
from gpuensemble.boosting import auto
from gpuensemble.boosting.candidates import Candidate
from gpuensemble.boosting.hold_out import Folds
from gpuensemble.boosting.loop import Task, make_booster
from gpuensemble.boosting.model import Model, start_scores
from gpuensemble.boosting.monitor import Monitor
from gpuensemble.boosting.settings import Settings
from gpuensemble.boosting.training import Outcome, Stopping, boost, divide, folds_of
from gpuensemble.data.dataset import Dataset

# Rounds between two looks at the held-out rows in a search. A look costs as much as a small round.
SEARCH_STRIDE = 5

PROBE_RATE = 0.3
PROBE_PATIENCE = 3  # rounds
PROBE_ROUNDS = 20
# The least that counts as an improvement, as a share of the loss.
LEAST_GAIN = 0.01


def search_and_fit(
    candidates: list[Candidate],
    stopping: Stopping,
    data: Dataset,
    validation: Dataset | None,
    progress: Progress,
) -> Outcome:
    """The second candidate, if there is one, is that of the probe."""
    if validation is not None:  # this fit is search and model in one
        candidates = [
            Candidate(
                task, own._replace(learning_rate=own.learning_rate / (1 + stopping.sets_rate))
            )
            for task, own in candidates
        ]
        run = partial(boost, data=data, validation=validation, progress=progress)
        return _choose(candidates, stopping, progress, run, lambda task: (task, data, validation))[
            1
        ]
    task, settings = candidates[0]
    if not (folds := folds_of(task, stopping, data)):  # not one row can be spared
        fixed = stopping._replace(n_rounds=auto.most_rounds(data.n_rows, settings.learning_rate))
        return boost(task, settings, fixed, data, None, progress)
    run = partial(_search, data=data, folds=folds, progress=progress)
    task, found = _choose(
        candidates,
        stopping,
        progress,
        run,
        lambda task: divide(task, stopping, data, *folds[0])[:3],
    )
    found = found._replace(search_rate=float(found.settings.learning_rate))
    return found if progress.is_over else _refit(task, found, stopping, data, progress)


def _choose(
    candidates: list[Candidate],
    stopping: Stopping,
    progress: Progress,
    run: Callable[[Task, Settings, Stopping], Outcome],
    first_fold: Callable[[Task], tuple[Task, Dataset, Dataset]],
) -> tuple[Task, Outcome]:
    """The best outcome of `run`, whose model is trained and validated on the `first_fold`."""
    (task, settings), *others = candidates
    best = run(task, settings, stopping)
    if progress.is_over and not progress.is_cancelled and len(_monitor(best).losses) < 2:
        message = "time_limit ended the fit as its search began, so the model has learned little."
        warnings.warn(message, ConvergenceWarning, stacklevel=6)
    if progress.is_over or not others:
        others = []
    elif _starts_slowly(best) or _spans_scales(best):
        stopping = stopping._replace(least_distance=auto.PLAIN_DISTANCE / 2)
    elif _has_gone_deep(best) or not _probe(
        best.model, others[0].settings, stopping, progress, *first_fold(others[0].task)
    ):
        others = []
    for place, candidate in enumerate(others):
        outcome, lowest = run(*candidate, stopping), _monitor(best).lowest
        gain, margin = lowest - _monitor(outcome).lowest, _noise(_monitor(best).rows) * abs(lowest)
        if gain > margin:
            task, best = candidate.task, outcome
        if progress.is_over or (place == 0 and gain < 0.0):  # a false alarm
            break
    return task, _calibrated(best)._replace(monitor=None)


def _monitor(outcome: Outcome) -> Monitor:
    assert outcome.monitor is not None
    return outcome.monitor


def _noise(rows: Dataset) -> float:
    """The share by which the loss of those rows may well fall by luck."""
    return max(0.35 / math.sqrt(auto.n_distinct(rows.n_rows, rows.n_copies)), 1.5 * LEAST_GAIN)


def _loss_of_baseline(model: Model, monitor: Monitor) -> float:
    rows = monitor.rows
    return monitor.loss_at(start_scores(monitor.backend, model.baseline, rows.n_rows, rows.offset))


def _starts_slowly(found: Outcome) -> bool:
    """Whether shallow first trees explain next to nothing, or little of what later ones do."""
    monitor, settings = _monitor(found), found.settings
    if settings.start_depth is None or settings.start_depth >= auto.PLAIN["max_depth"]:
        return False
    whole, losses = _loss_of_baseline(found.model, monitor), list(monitor.losses.values())
    n_early = sum(not auto.added_levels((n - 1) * settings.learning_rate) for n in monitor.losses)
    early, final = (whole - min(own, default=whole) for own in (losses[: n_early or 1], losses))
    return early < max(_noise(monitor.rows) * abs(whole), final / 4)


def _spans_scales(found: Outcome) -> bool:
    """Sampled trees may then apply the steps of small targets to large ones, at a great loss."""
    loss, monitor = found.model.loss, _monitor(found)
    return loss.spans_scales(monitor.backend, monitor.rows)


def _has_gone_deep(found: Outcome) -> bool:
    """Whether the model has as many trees of the plain depth and bins as a plain one."""
    settings, distance = found.settings, found.model.n_rounds * found.settings.learning_rate
    if settings.max_bins == "staggered" or distance < auto.PLAIN_DISTANCE:
        return False
    added = auto.added_levels(distance - auto.PLAIN_DISTANCE)
    return settings.start_depth is None or settings.start_depth + added >= auto.PLAIN["max_depth"]


def _probe(
    model: Model,
    deep: Settings,
    stopping: Stopping,
    progress: Progress,
    task: Task,
    data: Dataset,
    held: Dataset,
) -> bool:
    """Whether deep trees soon improve on the model."""
    depth = min(filter(None, (deep.start_depth, deep.max_depth)), default=None)
    settings = deep._replace(learning_rate=PROBE_RATE, start_depth=None, max_depth=depth)
    booster = make_booster(task._replace(earlier=model), settings, data, held)
    monitor = Monitor(task.backend, task.loss, held, {}, stopping.loss_metric)
    monitor.record(booster.validation_raw, model.n_rounds)
    # Where next to nothing is left, a share of that is no gain to speak of.
    left, whole = monitor.lowest, _loss_of_baseline(model, monitor)
    wanted = left - max(_noise(held) * abs(left), LEAST_GAIN * abs(whole))
    for _ in range(PROBE_ROUNDS):
        has_stalled = booster.n_rounds >= monitor.best_rounds + PROBE_PATIENCE
        if monitor.lowest < wanted or has_stalled or progress.is_late:
            break
        booster.add_round()
        monitor.record(booster.validation_raw, booster.n_rounds)
    booster.discard()
    return monitor.lowest < wanted


def _search(
    task: Task,
    settings: Settings,
    stopping: Stopping,
    data: Dataset,
    folds: Folds,
    progress: Progress,
) -> Outcome:
    """Boost the folds side by side. The model is the first fold's, at the best round of all."""
    backend, xp, rate = task.backend, task.backend.xp, settings.learning_rate
    boosters, encodings = [], []
    for fold in folds:
        own_task, *parts, encoding = divide(task, stopping, data, *fold)
        boosters.append(make_booster(own_task, settings, *parts))
        encodings.append(encoding)
        del parts
    held_out = data.without_features().take(backend, xp.concat([held for _, held in folds]))
    monitor = Monitor(backend, task.loss, held_out, stopping.metrics, stopping.loss_metric)
    progress.start(None, "round", "search")
    for n_rounds in range(1, auto.most_rounds(data.n_rows, rate) + 1):
        for booster in boosters:
            booster.add_round()
        if n_rounds % SEARCH_STRIDE == 0:
            monitor.record(xp.concat([b.validation_raw for b in boosters], axis=1), n_rounds)
        if progress.advance(1, monitor.latest):
            break
        if stopping.has_stalled(n_rounds, monitor.best_rounds, rate):
            break
    model = boosters[0].finish(monitor.best_rounds or n_rounds)
    return Outcome(model, settings, {"search": monitor.history}, encodings[0], monitor)


def _calibrated(found: Outcome) -> Outcome:
    """With the `quantile_shift` under which each quantile has its share of the held-out rows."""
    loss, monitor = found.model.loss, _monitor(found)
    if found.settings.quantile_shift is not None or not loss.predicts_quantiles:
        return found
    if monitor.best_raw is None:
        return found
    shifts = loss.quantile_shifts(monitor.backend, monitor.best_raw, monitor.rows)
    return found._replace(settings=found.settings._replace(quantile_shift=shifts.tolist()))


def _holds_out_at_random(stopping: Stopping) -> bool:
    """Whether the held-out rows are few and like the others, so that a model can do without."""
    hold_out = stopping.hold_out
    assert hold_out is not None
    return hold_out.share <= 0.05 and not hold_out.is_last and hold_out.chosen is None


def _refit(
    task: Task, found: Outcome, stopping: Stopping, data: Dataset, progress: Progress
) -> Outcome:
    settings, n_rows = found.settings, auto.n_distinct(data.n_rows, data.n_copies)
    n_rounds = coarse = auto.rounds_for_all_rows(found.model.n_rounds)
    if stopping.sets_rate:
        if _holds_out_at_random(stopping) and not auto.is_worth_a_final_fit(coarse, n_rows):
            return found
        n_rounds = auto.finer_rounds(coarse, n_rows)
        settings = settings._replace(learning_rate=settings.learning_rate * coarse / n_rounds)
    if stopping.encoder is not None:
        stopping.encoder.encode(data.features)
    fixed = stopping._replace(n_rounds=n_rounds, patience=None)
    refit = boost(task, settings, fixed, data, None, progress)
    ran_out_of_time = refit.model.n_rounds < n_rounds and not progress.is_cancelled
    return (
        found
        if ran_out_of_time
        else refit._replace(evals=found.evals, search_rate=found.search_rate)
    )
