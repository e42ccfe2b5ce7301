"""How many rounds a model gets: a given number, or until its validation rows stop improving."""

from typing import Any, NamedTuple

from gpuensemble.aliases import Array
from gpuensemble.base.progress import Progress
from gpuensemble.boosting import auto
from gpuensemble.boosting.hold_out import Folds, HoldOut
from gpuensemble.boosting.loop import Task, make_booster
from gpuensemble.boosting.memory import held_out_bytes
from gpuensemble.boosting.model import Model
from gpuensemble.boosting.monitor import Monitor
from gpuensemble.boosting.settings import Settings
from gpuensemble.data.categories.encoder import CategoryEncoder
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import Encoding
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
    data: Dataset,
    validation: Dataset | None,
    progress: Progress,
) -> Outcome:
    """For a whole number of rounds."""
    encoding = None
    if stopping.hold_out is not None:
        (fold,) = folds_of(task, stopping, data)
        task, data, validation, encoding = divide(task, stopping, data, *fold)
    return boost(task, settings, stopping, data, validation, progress)._replace(encoding=encoding)


def folds_of(task: Task, stopping: Stopping, data: Dataset) -> Folds:
    assert stopping.hold_out is not None
    folds = stopping.hold_out.folds(task.backend, data, task.seed)
    if not folds and data.groups is not None:
        raise ValueError(
            "groups has a single group, so no rows can be held out. Pass X_val and y_val to fit, "
            "or set n_estimators to a number, without early_stopping_rounds."
        )
    if not folds and stopping.insists:
        raise ValueError(
            f"Early stopping needs rows to hold out, and {data.n_rows} sample(s) are too few "
            f"for validation_fraction={stopping.hold_out.share}. Pass X_val and y_val to fit."
        )
    return folds


def divide(
    task: Task, stopping: Stopping, data: Dataset, kept: Array, held: Array
) -> tuple[Task, Dataset, Dataset, Encoding | None]:
    """The rows to train on and those held out, with categories coded by the former alone."""
    backend, encoding = task.backend, None
    if stopping.encoder is not None:
        data = data._replace(features=data.features.for_recoding())
        encoding, orders = stopping.encoder.encode(data.features, kept)
        task = task._replace(categories=task.categories.with_orders(orders))
    training, held_out = data.take(backend, kept), data.take(backend, held)
    if (budget := data.features.budget).limit is not None:
        limit = held_out_bytes(backend, (held_out.n_rows, len(task.edges.features)))
        features = held_out.features.with_budget(budget.with_limit(limit))
        held_out = held_out._replace(features=features)
    return task, training, held_out, encoding


def boost(
    task: Task,
    settings: Settings,
    stopping: Stopping,
    data: Dataset,
    validation: Dataset | None,
    progress: Progress,
) -> Outcome:
    booster, monitor = make_booster(task, settings, data, validation), None
    if validation is not None:
        monitor = Monitor(
            task.backend, task.loss, validation, stopping.metrics, stopping.loss_metric
        )
        if task.earlier is not None:  # it stays the best unless a new round beats it
            monitor.record(booster.validation_raw, booster.n_rounds)
            monitor.history = {name: [] for name in monitor.history}

    def metrics() -> dict[str, float]:
        return {"train_loss": booster.train_scores()[-1], **(monitor.latest() if monitor else {})}

    rate = settings.learning_rate
    most = stopping.n_rounds or auto.most_rounds(data.n_rows, rate)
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
