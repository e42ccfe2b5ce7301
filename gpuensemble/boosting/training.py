"""How many rounds a model gets: a given number, or until its validation rows stop improving."""

from typing import Any, NamedTuple

from gpuensemble.aliases import Array
from gpuensemble.base.progress import Progress
from gpuensemble.boosting import auto
from gpuensemble.boosting.hold_out import Folds, HoldOut
from gpuensemble.boosting.loop import Part, Task
from gpuensemble.boosting.memory import held_out_bytes
from gpuensemble.boosting.model import Model
from gpuensemble.boosting.monitor import Monitor
from gpuensemble.boosting.settings import Settings
from gpuensemble.data.categories.encoder import CategoryEncoder
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.examples import take_rows
from gpuensemble.data.streams.memory import has_limit, with_limit
from gpuensemble.distributed.boosting import make_booster
from gpuensemble.distributed.source import cluster_of
from gpuensemble.objectives.metrics import Metric


class Stopping(NamedTuple):
    n_rounds: int | None  # None for "auto"
    sets_rate: bool  # whether "auto" rounds may lower the learning rate
    patience: int | None
    metrics: dict[str, Metric]
    loss_metric: Metric | None  # the default metric, if "auto" rounds are to be steered by it
    hold_out: HoldOut | None = None  # None unless training rows are held out
    insists: bool = False  # whether the user has asked for that
    encoder: CategoryEncoder | None = None  # of the categorical columns, if there are any
    least_distance: float = 0.0  # before which "auto" rounds do not stall

    def has_stalled(self, n_rounds: int, best_rounds: int, learning_rate: float) -> bool:
        patience = self.patience
        if patience is None and self.n_rounds is None:
            if n_rounds * learning_rate < self.least_distance:
                return False
            patience = auto.patience(best_rounds, learning_rate)
        return patience is not None and 0 < best_rounds <= n_rounds - patience


class Outcome(NamedTuple):
    model: Model
    settings: Settings
    evals: dict[str, dict[str, list[Any]]]
    encoding: Encoding | None = None  # if the model's categories were coded without held-out rows
    monitor: Monitor | None = None
    search_rate: float | None = None  # the learning rate behind evals["search"]


def train(
    task: Task,
    settings: Settings,
    stopping: Stopping,
    data: Part,
    validation: Part | None,
    progress: Progress,
) -> Outcome:
    """For a whole number of rounds."""
    encoding = None
    if stopping.hold_out is not None:
        (fold,) = folds_of(task, stopping, data)
        task, data, validation, encoding = divide(task, stopping, data, *fold)
    return boost(task, settings, stopping, data, validation, progress)._replace(encoding=encoding)


def folds_of(task: Task, stopping: Stopping, data: Part) -> Folds:
    assert stopping.hold_out is not None
    folds = stopping.hold_out.folds(task.backend, data.rows, task.seed)
    if not folds and data.rows.groups is not None:
        raise ValueError(
            "groups has a single group, so no rows can be held out. Pass X_val and y_val to fit, "
            "or set n_estimators to a number, without early_stopping_rounds."
        )
    if not folds and stopping.insists:
        raise ValueError(
            f"Early stopping needs rows to hold out, and {data.rows.n_rows} sample(s) are too few "
            f"for validation_fraction={stopping.hold_out.share}. Pass X_val and y_val to fit."
        )
    return folds


def divide(
    task: Task, stopping: Stopping, part: Part, kept: Array, held: Array
) -> tuple[Task, Part, Part, Encoding | None]:
    """The rows to train on and those held out, with categories coded by the former alone."""
    backend, n_columns, X, encoding = task.backend, len(task.edges.features), part.X, None
    if stopping.encoder is not None:
        if cluster_of(X) is not None:  # workers read the codes later, and again if one is lost
            X = X.with_own_columns()
        encoding, orders = stopping.encoder.encode(X, kept)
        task = task._replace(categories=task.categories.with_orders(orders))
    X, X_held = (take_rows(backend, X, rows) for rows in (kept, held))
    if has_limit(X_held):
        X_held = with_limit(X_held, held_out_bytes(backend, (X_held.shape[0], n_columns)))
    rows, rows_held = (part.rows.take(backend, own) for own in (kept, held))
    return task, Part(X, rows), Part(X_held, rows_held), encoding


def boost(
    task: Task,
    settings: Settings,
    stopping: Stopping,
    data: Part,
    validation: Part | None,
    progress: Progress,
) -> Outcome:
    booster, monitor = make_booster(task, settings, data, validation), None
    if validation is not None:
        monitor = Monitor(
            task.backend, task.loss, validation.rows, stopping.metrics, stopping.loss_metric
        )
        if task.earlier is not None:  # it stays the best unless a new round beats it
            monitor.record(booster.validation_raw, booster.n_rounds)
            monitor.history = {name: [] for name in monitor.history}

    def metrics() -> dict[str, float]:
        return {"train_loss": booster.train_scores()[-1], **(monitor.latest() if monitor else {})}

    rate = settings.learning_rate
    most = stopping.n_rounds or auto.most_rounds(data.rows.n_rows, rate)
    progress.start(stopping.n_rounds and most - booster.n_rounds, "round")
    while booster.n_rounds < most:
        booster.add_round()
        if monitor:
            monitor.record(booster.validation_raw, booster.n_rounds)
        if progress.advance(1, metrics):
            break
        if monitor and stopping.has_stalled(booster.n_rounds, monitor.best_rounds, rate):
            break
    keeps_all = stopping.n_rounds is not None and stopping.patience is None
    model = booster.finish(booster.n_rounds if keeps_all or not monitor else monitor.best_rounds)
    return Outcome(
        model, settings, {"validation": monitor.history} if monitor else {}, None, monitor
    )
