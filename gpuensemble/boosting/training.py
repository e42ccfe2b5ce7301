"""How many rounds a model gets: a given number, until validation stalls, or as a search finds."""

import math
from typing import Any, NamedTuple

from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.base.progress import Progress
from gpuensemble.boosting.loop import Booster, Part, Task
from gpuensemble.boosting.metrics import Metric
from gpuensemble.boosting.model import Model
from gpuensemble.boosting.monitor import Monitor
from gpuensemble.boosting.rows import hold_out
from gpuensemble.boosting.settings import Settings
from gpuensemble.data.examples import take_rows

MAX_AUTO_ROUNDS = 5000
HELD_OUT_SHARE = 0.15
# Rounds between two looks at the held-out rows in a search.
SEARCH_STRIDE = 5
# For tables too small to hold out a row: the rounds, times the learning rate.
BLIND_DISTANCE = 3.0


class Stopping(NamedTuple):
    n_rounds: int | None  # None for "auto"
    patience: int | None
    metrics: dict[str, Metric]
    share: float | None  # of the rows to hold out; None for "auto"
    holds_out_last: bool


class Outcome(NamedTuple):
    model: Model
    settings: Settings
    evals: dict[str, dict[str, list[Any]]]


def train(
    task: Task,
    settings: Settings,
    stopping: Stopping,
    data: Part,
    validation: Part | None,
    progress: Progress,
) -> Outcome:
    if validation is None and stopping.n_rounds is None:
        return _search_and_refit(task, settings, stopping, data, progress)
    if validation is None and stopping.patience is not None:
        share = stopping.share or HELD_OUT_SHARE
        folds = hold_out(task.backend, data.rows, share, 1, stopping.holds_out_last, task.seed)
        if not folds:
            raise ValueError(
                f"early_stopping_rounds needs rows to hold out, and {data.rows.n_rows} sample(s) "
                f"are too few for validation_fraction={share}. Pass X_val and y_val to fit."
            )
        data, validation = (_take(task.backend, data, rows) for rows in folds[0])
    return _boost(task, settings, stopping, data, validation, progress)


def _take(backend: Backend, part: Part, rows: Array) -> Part:
    return Part(take_rows(backend, part.X, rows), part.rows.take(backend, rows))


def _has_stalled(monitor: Monitor, n_rounds: int, stopping: Stopping, settings: Settings) -> bool:
    patience = stopping.patience
    if patience is None and stopping.n_rounds is None:
        patience = math.ceil(1.5 / settings.learning_rate) + monitor.best_rounds // 10
    return patience is not None and n_rounds - monitor.best_rounds >= patience


def _boost(
    task: Task,
    settings: Settings,
    stopping: Stopping,
    data: Part,
    validation: Part | None,
    progress: Progress,
) -> Outcome:
    booster, monitor = Booster(task, settings, data, validation), None
    if validation is not None:
        monitor = Monitor(task.backend, task.loss, validation.rows, stopping.metrics)
        if task.earlier is not None:  # it stays the best unless a new round beats it
            monitor.record(booster.validation_raw, booster.n_rounds)
            monitor.history = {name: [] for name in monitor.history}

    def metrics() -> dict[str, float]:
        return {"train_loss": booster.train_scores()[-1], **(monitor.latest() if monitor else {})}

    progress.start(stopping.n_rounds and stopping.n_rounds - booster.n_rounds, "round")
    while booster.n_rounds < (stopping.n_rounds or MAX_AUTO_ROUNDS):
        booster.add_round()
        if monitor:
            monitor.record(booster.validation_raw, booster.n_rounds)
        if progress.advance(1, metrics):
            break
        if monitor and _has_stalled(monitor, booster.n_rounds, stopping, settings):
            break
    keeps_all = stopping.n_rounds is not None and stopping.patience is None
    model = booster.finish(booster.n_rounds if keeps_all or not monitor else monitor.best_rounds)
    return Outcome(model, settings, {"validation": monitor.history} if monitor else {})


def _search_and_refit(
    task: Task, settings: Settings, stopping: Stopping, data: Part, progress: Progress
) -> Outcome:
    backend, xp = task.backend, task.backend.xp
    share = stopping.share or HELD_OUT_SHARE
    folds = hold_out(backend, data.rows, share, 1, stopping.holds_out_last, task.seed)
    if not folds:
        blind = stopping._replace(n_rounds=math.ceil(BLIND_DISTANCE / settings.learning_rate))
        return _boost(task, settings, blind, data, None, progress)
    boosters = [
        Booster(task, settings, _take(backend, data, kept), _take(backend, data, held))
        for kept, held in folds
    ]
    held_out = data.rows.take(backend, xp.concat([held for _, held in folds]))
    monitor = Monitor(backend, task.loss, held_out, stopping.metrics)
    progress.start(None, "round", "search")
    for n_rounds in range(1, MAX_AUTO_ROUNDS + 1):
        for booster in boosters:
            booster.add_round()
        if n_rounds % SEARCH_STRIDE == 0:
            monitor.record(xp.concat([b.validation_raw for b in boosters], axis=1), n_rounds)
        if progress.advance(1, monitor.latest):
            break
        if _has_stalled(monitor, n_rounds, stopping, settings):
            break
    best, evals = monitor.best_rounds or n_rounds, {"search": monitor.history}
    if progress.is_over:
        return Outcome(boosters[0].finish(best), settings, evals)
    del boosters, booster
    fixed = stopping._replace(n_rounds=round(best / (1 - share)), patience=None)
    return _boost(task, settings, fixed, data, None, progress)._replace(evals=evals)
